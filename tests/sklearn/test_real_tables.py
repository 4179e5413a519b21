"""Text, missing values, codes, skew, constraints, and the floor under every fit."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import kstgp_fast as kg
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor, monotonic

from ..support import oracle, tables

UNPENALISED = {"smoothness": 0, "weight_decay": 0}  # It skips validation, which saves time.


def regressor(**settings):
    return KSTGPRegressor(**{"epochs": 10, "random_state": 0} | settings)


def uniform(rows=300, columns=2):
    return np.random.default_rng(0).uniform(0, 1, (rows, columns))


@pytest.mark.filterwarnings("ignore:.*far outside")
@pytest.mark.parametrize("settings", [{}, {"network": "paper", "epochs": 30, **UNPENALISED}])
def test_categories_and_gaps_have_their_own_values(settings):
    table, y = tables.mixed()
    model = regressor(**settings).fit(table, y)
    assert model.score(table, y) > 0.97
    assert model.history_["train_score"][-1] == pytest.approx(model.score(table, y), abs=1e-4)
    assert model.feature_importances_.shape == (4,)
    inputs = torch.from_numpy(model.scaling_.apply(table))
    np.testing.assert_allclose(model.network_(inputs)[:, 0].detach(), model.predict(table))


def test_an_unseen_category_is_neutral_and_a_new_gap_is_the_median():
    table = pd.DataFrame({"hue": [*"aaaaaabc"] * 10, "size": uniform(80)[:, 0]})
    y = table["hue"].map({"a": 0, "b": 8, "c": 16}) + table["size"]
    model = regressor(epochs=1).fit(table, y)
    new = pd.DataFrame({"hue": ["z", None, "b"], "size": [0, 0, np.nan]})
    np.testing.assert_allclose(model.predict(new), [3, 3, 8 + table["size"].median()], atol=0.02)


def test_every_spelling_of_a_table_gives_one_model():
    table, y = tables.mixed(80)

    def predictions(form, **settings):
        return regressor(epochs=1, **UNPENALISED, **settings).fit(form, y).predict(form)

    want, as_text = predictions(table), table["dose"].map(lambda x: "?" if x != x else repr(x))
    for form in (
        table.assign(hue=table["hue"].astype("category"), dose=as_text),
        table.convert_dtypes(),
        table.convert_dtypes().to_numpy(),
        table.to_numpy().tolist(),
    ):
        assert np.array_equal(predictions(form), want)
    coded = table.assign(hue=table["hue"].astype("category").cat.codes).astype(float)
    assert np.array_equal(predictions(coded, categorical_features=["hue", "smoker"]), want)
    sparse = scipy.sparse.csr_array(coded.to_numpy())
    assert np.array_equal(predictions(sparse, categorical_features=[0, 2]), want)
    with pytest.raises(ValueError, match="column 'hue' is not numeric"):
        predictions(table, categorical_features=None)


def test_a_category_is_known_however_pandas_typed_it():
    table = pd.DataFrame({"floor": ["1", "2", "roof"] * 4})
    model = regressor(epochs=1).fit(table, [1, 2, 9] * 4)
    np.testing.assert_allclose(model.predict(pd.DataFrame({"floor": [2, 1]})), [2, 1], atol=0.01)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"n{i}" for i in range(40)], "looks like identifiers.* ignored"),
        (np.arange(40) + 500, "looks like identifiers, since it numbers the rows"),
    ],
)
def test_a_doubtful_column_is_named(column, message):
    table = pd.DataFrame({"x": uniform(40)[:, 0], "odd": column})
    with pytest.warns(UserWarning, match=f"column 'odd' {message}"):
        regressor(epochs=1).fit(table, table["x"])


def test_a_code_for_unknown_does_not_harm_the_other_rows():
    X = uniform()
    y, unknown = np.sin(6 * X[:, 0]) + X[:, 1], np.arange(300) < 36
    X[unknown, 0], y[unknown] = -1000, 3 + X[unknown, 1]
    model = regressor(epochs=20).fit(X, y)
    assert model.score(X[~unknown], y[~unknown]) > 0.99
    assert abs(model.predict(X[unknown]) - y[unknown]).mean() < 0.1


def test_only_a_skewed_column_is_squeezed():
    X = np.random.default_rng(0).normal(size=(300, 2))
    y, X[:, 0] = np.sin(X[:, 0]), np.exp(2 * X[:, 0])
    model = regressor(**UNPENALISED).fit(X, y)
    assert [column for column, _ in model.scaling_.squeezes] == [0]
    assert model.score(X, y) > 0.95


def test_a_line_goes_on_and_a_clipped_input_is_reported():
    X = uniform(60, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert regressor().fit(X, 2 * X[:, 0]).predict([[50]]) == pytest.approx(100, rel=1e-4)
    with pytest.warns(UserWarning, match="column 0 has values far outside .* such as 50.*clipped"):
        regressor(epochs=1, **UNPENALISED).fit(X, X[:, 0] ** 2).predict([[50]])


def test_the_linear_fit_is_the_floor_and_a_constant_is_reported():
    X, generator = uniform(200, 5), np.random.default_rng(1)
    y = 4 * X[:, 0] + generator.normal(size=200) > 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert KSTGPClassifier(epochs=1, learning_rate=1e-9).fit(X, y).score(X, y) > 0.75
    with pytest.warns(UserWarning, match="no better than a constant"):
        KSTGPClassifier(epochs=5, random_state=0).fit(X, generator.permutation(y))


def test_a_few_distinct_rows_are_validated_as_their_copies():
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 100)
    y = (X[:, 0] != X[:, 1]) ^ (np.arange(400) < 40)
    assert KSTGPClassifier(random_state=0).fit(X, y).score(X, y) == 0.9


@pytest.mark.filterwarnings("ignore:.*far outside")
@pytest.mark.parametrize("settings", [{}, UNPENALISED], ids=["validated", "free"])
def test_monotonic_constraints_hold_against_the_data_and_beyond_it(settings):
    X = uniform(200, 3)
    y = 3 * X[:, 0] + np.sin(12 * X[:, 0]) - 2 * (X[:, 1] > 0.5) + 4 * (X[:, 2] - 0.5) ** 2
    model = regressor(monotonic_cst=[1, -1, 0], **settings).fit(X, y)
    assert model.score(X, y) > 0.65
    grid = np.concatenate([[-1e6, -5], np.linspace(-0.2, 1.2, 300), [5, 1e6]])
    for feature, sign in enumerate((1, -1)):
        rows = np.repeat(np.vstack([X[:4], 6 * X[4:8] - 3])[:, None], len(grid), 1)
        rows[..., feature] = grid
        steps = np.diff(model.predict(rows.reshape(-1, 3)).reshape(8, -1))
        assert (sign * steps).min() > -1e-12


def test_any_curves_are_made_monotonic():
    network = kg.KSTNetwork(2, repetitions=3, init=kg.CurveInit(scale=2), dtype=torch.float64)
    steps = torch.linspace(-1, 1, 5001, dtype=torch.float64)[:, None, None]

    def rises(layer, x):
        return oracle.curves(x, *layer.curve_parameters(), "linear").diff(dim=0)

    assert rises(network.inner, steps)[..., 1].max() > 0
    monotonic.enforce(network, {1: -1}, 1.0)
    assert -1e-5 < rises(network.inner, steps)[..., 1].max() <= 0
    assert rises(network.outer, torch.tan(1.57 * steps)).min() >= 0


@pytest.mark.parametrize("labels", [["90210", "10001", "60601"], ["-", "?", "NA"]])
def test_text_that_could_pass_for_numbers_or_gaps_has_categories(labels):
    table = pd.DataFrame({"code": labels * 20})
    model = regressor(epochs=1).fit(table, [0, 9, 3] * 20)
    new = pd.DataFrame({"code": [*labels, "99999"]})
    np.testing.assert_allclose(model.predict(new), [0, 9, 3, 4], atol=0.02)


def test_columns_that_are_named_by_numbers_must_keep_their_order():
    table = pd.DataFrame(uniform(40))
    model = regressor(epochs=1).fit(table, table[0])
    with pytest.raises(ValueError, match="another order"):
        model.predict(table[[1, 0]])


def test_a_series_of_directions_is_read_by_name():
    table = pd.DataFrame(uniform(40), columns=["a", "b"])
    model = regressor(epochs=1, monotonic_cst=pd.Series({"b": 1, "a": 0}))
    assert model.fit(table, table["b"] - table["a"]).score(table, table["b"] - table["a"]) > 0.99

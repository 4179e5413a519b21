"""Which columns an estimator uses, what it keeps of the others, and frames of every kind."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor

from ..support import tables

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like identifiers")


def regressor(**settings):
    return KSTGPRegressor(**{"epochs": 5, "random_state": 0} | settings)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "copies", "weight", "beside"),
    [
        (50, 100, None, {}),
        (40, 3, None, {}),
        (150, 1, 30.5, {}),
        (50, 100, 1 / 5000, {}),
        (60, 1, 100, {"x": np.sin}),
        (250, 20, None, {"even": lambda k: k % 2}),
        (250, 20, None, {"x": np.sin}),
    ],
)
def test_equal_or_weighted_rows_are_no_identifiers(labels, copies, weight, beside, random):
    state = np.arange(labels * copies) % labels
    X = pd.DataFrame({"state": [f"S{k}" for k in state]} | {n: f(state) for n, f in beside.items()})
    y = random.normal(size=labels)[state]
    assert regressor(epochs=2).fit(X, y, weight).score(X, y) > 0.98


def test_many_counted_rows_may_be_people_or_groups(random):
    X = pd.DataFrame({"who": [f"P{k}" for k in range(250)], "x": random.normal(size=250)})
    y, counts = random.normal(size=250), random.integers(10, 90, 250)
    with pytest.raises(ValueError, match=r"column 'who' .* or groups: row 0 holds 'P0'"):
        regressor().fit(X, y, counts)
    assert regressor(categorical_features=["who"]).fit(X, y, counts).score(X, y) > 0.98


def test_a_named_column_is_never_dropped(random):
    X = pd.DataFrame({"who": [f"P{k}" for k in range(60)], "x": random.normal(size=60)})
    X["noise"] = random.normal(size=60)
    model = regressor(categorical_features=["who"], monotonic_cst={"noise": 1})
    assert model.fit(X, X["x"] + 0.1 * random.normal(size=60)).scaling_.ignored == set()


@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (lambda names: names, None),
        (pd.Categorical, None),
        (lambda names: names, np.linspace(300, 3000, 300)),  # as in a survey
        (lambda names: names[:1] * 300, None),
        (lambda names: names[:150] * 2, None),  # Validation finds these useless.
        (lambda names: names[:20] + ["a", "b"] * 140, np.arange(300) >= 20),
    ],
)
def test_nothing_of_an_ignored_column_is_kept(make, weights, random):
    X = pd.DataFrame({"x": random.normal(size=300), "account": 123456.75})
    X["who"] = make([f"secret {k}" for k in range(300)])
    model = regressor().fit(X, X["x"] + 0.1 * random.normal(size=300), weights)
    explainer = Explainer(model, X)
    for kept in (model, explainer, explainer.formula(), explainer.curves()):
        assert b"secret" not in pickle.dumps(kept)
    assert np.float64(123456.75).tobytes() not in pickle.dumps(model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("share", "low", "high", "settings"),
    [
        (0.08, 200, 1000, {}),
        (0.03, -5000, -1000, {}),
        (0.3, 1e6, 1e6 + 100, {}),
        (0.08, 200, 1000, {"monotonic_cst": [1], "repetitions": 3}),
    ],
)
@pytest.mark.slow
def test_a_far_cluster_is_fitted_and_explained(share, low, high, settings, random):
    is_far = random.random(1000) < share
    x = np.where(is_far, random.uniform(low, high, 1000), random.normal(10, 1, 1000))
    y = np.where(is_far, 5 + 6 * ((x - low) / (high - low)) ** 2, x - 10)
    model = regressor(epochs=40, **settings).fit(x[:, None], y)
    for rows in (is_far, ~is_far):
        assert model.score(x[rows, None], y[rows]) > 0.95
    explainer = Explainer(model, x[:, None])
    assert ((explainer.effect(0).values > low) & (explainer.effect(0).values < high)).sum() > 10
    formula = explainer.formula()
    np.testing.assert_allclose(formula.evaluate(x[:, None])[:, 0], model.predict(x[:, None]), 1e-6)
    assert r"\begin{cases}" in formula.latex()


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("settings", [{}, {"categorical_features": ["shop"]}])
def test_long_codes_stay_apart(frame, settings, random):
    shop = np.arange(90) % 3
    X = frame({"shop": 90000000000000001 + shop, "x": random.normal(size=90)})
    model = regressor(**settings).fit(X, 10.0 * shop)
    explainer = Explainer(model, X)
    for got in (model.predict(X), explainer.formula().evaluate(X)[:, 0]):
        np.testing.assert_allclose(got, 10 * shop, atol=0.01)
    assert len({bar.label for bar in explainer.effect("shop").bars}) == 3


def test_long_codes_that_came_as_floats_are_refused():
    X = pd.DataFrame({"shop": [90000000000000001, 90000000000000002, None]})
    with pytest.raises(ValueError, match="column 'shop' has codes too long for floats"):
        regressor(categorical_features=["shop"]).fit(X, [0, 1, 2])


@pytest.mark.parametrize("pattern", ["{}", "{},5", "{} months"])
def test_a_new_number_is_not_taken_for_an_unseen_category(pattern):
    X, y = pd.DataFrame({"term": [pattern.format(k) for k in (1, 2, 3)] * 10}), [1, 2, 3] * 10
    model, new = regressor().fit(X, y), pd.DataFrame({"term": [pattern.format(97)]})
    np.testing.assert_allclose(model.predict(X), y, atol=0.01)
    with pytest.raises(ValueError, match=f"column 'term' .* row 0 holds '{pattern.format(97)}'"):
        model.predict(new)
    named = regressor(categorical_features=["term"]).fit(X, y)
    assert named.predict(new) == pytest.approx(2)


def test_every_frame_gives_one_model():
    table, y = tables.mixed(100)
    table["code"] = pd.Categorical((np.arange(100) % 20).astype(str))
    table.loc[:9, "hue"] = None
    arrow = pa.Table.from_pandas(table)

    def results(X, y):
        model = regressor(epochs=2, monotonic_cst={"income": 1}).fit(X, y)
        explainer = Explainer(model, X)
        assert list(model.feature_names_in_) == explainer.feature_importance().names == list(table)
        trace, formula = explainer.trace(X[3:4]), explainer.formula()
        return np.r_[model.predict(X), model.predict(table), trace.score, formula.evaluate(X)[:, 0]]

    want = results(table, y)
    for X, targets in (
        (pl.from_arrow(arrow), pl.Series(y.to_numpy())),
        (arrow, pa.chunked_array([y.to_numpy()])),
        (arrow.to_batches()[0], pa.array(y)),
        (arrow.to_pandas(types_mapper=pd.ArrowDtype), y),
    ):
        np.testing.assert_array_equal(results(X, targets), want)


def test_targets_of_every_library_are_checked():
    X = np.arange(4.0)[:, None]
    for y in (pl.Series(["a", None, "b", "a"]), pa.array(["a", None, "b", "a"])):
        with pytest.raises(ValueError, match=r"y has missing values .* row 1"):
            KSTGPClassifier().fit(X, y)
    with pytest.raises(ValueError, match="y holds dates"):
        regressor().fit(X, pl.Series(np.arange(4).astype("datetime64[ms]")))


@pytest.mark.parametrize("kind", [KSTGPRegressor, KSTGPClassifier])
def test_useless_columns_do_not_move_the_predictions(kind, random):
    X = pd.DataFrame({"time": random.uniform(0, 1, 1500), "holiday": random.random(1500) < 0.1})
    X["rain"], X["shop"] = random.exponential(size=1500), random.choice([*"abcde"], 1500)
    y = 2 * np.sin(40 * X["time"]) - 2 * X["holiday"] + 0.3 * random.normal(size=1500)
    model = kind(random_state=0).fit(X, y > 0 if kind is KSTGPClassifier else y)
    assert (model.feature_importances_ > 0).tolist() == [True, True, False, False]
    outputs = getattr(model, "predict_proba", model.predict)
    np.testing.assert_array_equal(outputs(X.assign(rain=5.0, shop="a")), outputs(X))


def test_columns_that_are_each_useless_are_not_dropped_if_they_are_needed_together(
    random, monkeypatch
):
    # That is how two columns look that say the same: neither moves a score beside the other.
    monkeypatch.setattr("kstgp_fast.sklearn.selection.feature_contributions", lambda *_: ())
    has = random.random(800) < 0.3
    X, y = np.column_stack([has, 20 * has, random.normal(size=800)]), has + random.normal(size=800)
    assert regressor().fit(X, y).scaling_.ignored == {2}


def test_weak_columns_that_help_together_and_a_rare_one_are_kept(random):
    X = random.normal(size=(400, 30))
    y = 3 * X[:, 0] + 0.12 * X.sum(1) + random.normal(size=400)
    assert len(regressor().fit(X, y).scaling_.ignored) <= 2
    X = np.column_stack([X[:, :3], np.arange(400) < 3])
    assert (
        3 not in regressor().fit(X, 30 * X[:, 0] + 8 * X[:, 3] + X[:, 1] * y / 9).scaling_.ignored
    )

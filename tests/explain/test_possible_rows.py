"""Explanations rest on rows that could occur, show no real row unasked, and keep names as names."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sympy
import torch
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import kstgp_fast as kg
from kstgp_fast.explain import Explainer, scenes
from kstgp_fast.sklearn import KSTGPRegressor

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like identifiers")


def regressor(**settings):
    quick = {"repetitions": 0, "epochs": 5, "smoothness": 0, "weight_decay": 0, "random_state": 0}
    return KSTGPRegressor(**quick | settings)


@torch.no_grad()
def wild_where_columns_differ():
    """It gives x0, plus a term that is next to 0 unless x0 - x1 is near 1.5."""
    options = {"hidden_domain": (-1, 1), "init": kg.CurveInit(scale=0), "dtype": torch.float64}
    network = kg.GPNetwork([2, 2, 1], 41, **options)
    inner, outer = network.layers
    outer.set_kernel(1.25 * outer.spacing, 1, torch.tensor(0.01))  # The term then stays local.
    inner.control_y.copy_(inner.control_x * torch.tensor([[1, 0], [0.5, -0.5]])[..., None])
    outer.control_y[0, 0] = outer.control_x[0, 0]
    outer.control_y[0, 1] = 20 * torch.exp(-(((outer.control_x[0, 1] - 0.75) / 0.15) ** 2))
    outer.control_y /= outer.gain
    inner.control_y /= inner.gain
    return network


@pytest.mark.parametrize("spread", [0, 0.05])
def test_what_the_model_does_far_from_the_data_counts_for_nothing(spread):
    generator, network = np.random.default_rng(0), wild_where_columns_differ()
    x = generator.uniform(-1, 1, 1000)
    explainer = Explainer(network, np.c_[x, x + spread * generator.normal(size=1000)])
    assert network(torch.tensor([0.75, -0.75]).double()) > 15
    np.testing.assert_allclose(explainer.feature_importance().values, [0.5, 0], atol=0.04)
    first, second = explainer.effect(0), explainer.effect(1)
    np.testing.assert_allclose(first.mean, first.values - x.mean(), atol=0.05)
    assert abs(np.r_[second.mean, second.low, second.high]).max() < 0.05
    independent = Explainer(network, np.c_[x, generator.permutation(x)])
    assert independent.feature_importance().values[1] > 0.5


@pytest.mark.parametrize("steps", [None, "drop", "pass"])
@pytest.mark.slow
def test_a_report_shows_a_real_row_only_if_asked(steps, tmp_path):
    generator = np.random.default_rng(0)
    X = pd.DataFrame({"pay": generator.uniform(3e4, 2e5, 80).round(2)})
    X["who"] = [f"P-{k:05}" for k in range(80)]
    model = regressor()
    if steps == "drop":
        model = make_pipeline(make_column_transformer((StandardScaler(), ["pay"])), model)
    elif steps == "pass":
        model = make_pipeline(FunctionTransformer(), model)
    explainer = Explainer(model.fit(X, X["pay"] / 1e4), X)

    def shown(**options):
        page = explainer.report(tmp_path / "report.html", **options).read_text(encoding="utf-8")
        pays = [pay for pay in X["pay"] if f">{pay:.10g}<" in page]
        return set(re.findall(r"P-\d{5}", page)), pays

    assert shown() == (set(), [])
    if steps is None:
        assert shown(rows=X[7:8]) == ({"P-00007"}, [X["pay"][7]])


def test_made_up_rows_score_high_and_low_where_the_medians_would_not():
    X = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    model = regressor(repetitions=7, epochs=20).fit(X, X[:, 0] * X[:, 1])
    rows = scenes.traced_rows(Explainer(model, X)._model, None, 0).rows
    assert (model.predict(rows) * [1, -1]).min() > 0.08
    assert not np.isin(rows, X).any()


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_pipeline_gets_its_own_kind_of_frame_with_whole_codes(frame):
    shop, x = np.arange(60) % 3, np.linspace(0, 1, 60)
    X = frame({"shop": 90000000000000001 + shop, "x": x, "hue": ["red", "blue"] * 30})
    steps = make_column_transformer((OneHotEncoder(), ["shop", "hue"]), (StandardScaler(), ["x"]))
    model = make_pipeline(steps, KSTGPRegressor(epochs=1)).fit(X, 10 * shop + x)
    np.testing.assert_allclose(Explainer(model, X).effect("shop").mean, [-10, 0, 10], atol=0.1)


@pytest.mark.parametrize(
    "names", [["maximum", "select"], ["pi", "E"], ["isnan", "equal"], ["lambda", "reduce"]], ids=str
)
def test_a_name_is_only_a_name(names):
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (40, 2)), columns=names)
    y = X.sum(axis=1)
    X.iloc[:5, 0], X.iloc[5:9, 1] = np.nan, -1000
    model = regressor(num_points=2).fit(X, y)
    formula, want = Explainer(model, X).formula(), model.predict(X)
    assert [symbol.name for symbol in formula.symbols] == names
    np.testing.assert_allclose(formula.evaluate(X)[:, 0], want)
    function = sympy.lambdify(formula.symbols, formula.expression())
    np.testing.assert_allclose(function(*X.to_numpy().T), want)
    assert r"\pi" not in formula.latex() + sympy.latex(formula.expression())


def test_a_printed_curve_reads_back_with_its_names():
    names, network = ["pi", "a-b", "I", "None"], kg.GPNetwork([4, 1])
    lines = Explainer(network, torch.rand(30, 4), feature_names=names).named_curves().cells()[1:]
    assert [sympy.sympify(line[-1]).free_symbols for line in lines] == [
        {sympy.Symbol(name)} for name in names
    ]


def test_the_formula_fills_a_new_gap_as_the_estimator_does():
    X = np.random.default_rng(0).uniform(1, 2, (40, 2))
    model, new = regressor().fit(X, X.sum(1)), [[np.nan, 1.5]]
    assert Explainer(model, X).formula().evaluate(new)[0] == pytest.approx(model.predict(new))

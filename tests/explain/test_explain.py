import copy
import re

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import kstgp_fast as kg
from kstgp_fast.explain import Explainer, tradeoff
from kstgp_fast.explain.analysis import neurons
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor

from ..support import oracle, tables

GENERATOR = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "angle (deg)": GENERATOR.uniform(0, 360, 400),
        "lambda": GENERATOR.uniform(-0.01, 0.01, 400),
        "z_1": GENERATOR.uniform(1000, 1010, 400),
        "noise": GENERATOR.uniform(-1, 1, 400),
    }
)
PARTS = (
    lambda x: np.sin(np.radians(x)),
    lambda x: (100 * x) ** 2,
    lambda x: 0.02 * (x - 1005),
)
BUMPY = kg.CurveInit(scale=0.7)


def known_sum(table):
    return sum(part(table.iloc[:, index]) for index, part in enumerate(PARTS))


@pytest.fixture(scope="module")
def regressor():
    model = KSTGPRegressor(repetitions=0, epochs=60, random_state=0)
    return model.fit(TABLE, 500 + 30 * np.exp(known_sum(TABLE) / 2))


@pytest.fixture(scope="module")
def classifier():
    labels = np.array(["low", "middle", "high"])[np.digitize(known_sum(TABLE), [0, 0.8])]
    return KSTGPClassifier(repetitions=2, epochs=15, random_state=0).fit(TABLE, labels)


def oracle_neurons(layer, x):
    x = torch.as_tensor(x)[:, None]
    return layer.gain * oracle.curves(x, *layer.curve_parameters(), layer.mean).detach().numpy()


def bumpy(*sizes, **options):
    return kg.KSTNetwork(*sizes, init=BUMPY, dtype=torch.float64, **options)


@pytest.fixture(params=[{}, {"tied": True}, {"mean": "zero", "learn_kernel": True}], ids=str)
def network(request):
    network = bumpy(3, 2, repetitions=2, **request.param)
    torch.nn.init.normal_(network.outer.bias)
    return network


def rows(count=40, features=3):
    return np.random.default_rng(1).uniform(-1, 1, (count, features))


def test_a_known_form_is_recovered(regressor):
    explainer = Explainer(regressor, TABLE)
    ranking = explainer.feature_importance().ranking()
    assert list(ranking) == list(TABLE)
    assert ranking["noise"] < 0.01
    np.testing.assert_allclose(list(ranking.values()), regressor.feature_importances_)
    inner, outer = explainer.curves()
    assert inner.x[0, [0, -1]] == pytest.approx(TABLE.iloc[:, 0].agg(["min", "max"]))

    # The form fixes the inner curves up to an offset each and one common factor.
    found = (inner.y[0] - inner.y[0].mean(1, keepdims=True)).ravel()
    true = np.array([*(part(x) for part, x in zip(PARTS, inner.x, strict=False)), 0 * inner.x[3]])
    true = (true - true.mean(1, keepdims=True)).ravel()
    assert abs(np.corrcoef(found, true)[0, 1]) > 0.999
    units = [explainer.trace(row).unit_inputs[0] for row in TABLE.to_numpy()[:50]]
    line = np.polyfit(units, known_sum(TABLE[:50]), 1)
    want = 500 + 30 * np.exp(np.polyval(line, outer.x[0]) / 2)
    got = outer.y[0, 0] + regressor.network_.outer.bias.item()
    seen = (outer.x[0] >= min(units)) & (outer.x[0] <= max(units))  # Few rows lie beyond.
    assert abs(got - want)[seen].max() < 0.04 * np.ptp(want)


def test_curves_are_the_formulas(network):
    curves = Explainer(network, rows()).curves(9)
    for layer, found in zip((network.inner, network.outer), curves, strict=True):
        want = oracle_neurons(layer, found.x.T).transpose(1, 2, 0)
        np.testing.assert_allclose(found.y, want, atol=1e-9)
        assert found.control_x.shape == found.control_y.shape == layer.control_y.shape


def test_the_band_is_scikit_learns_posterior(regressor):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RationalQuadratic

    inner, layer = Explainer(regressor, TABLE).curves().inner, regressor.network_.inner
    x, y = inner.control_x[0, 0], inner.control_y[0, 0]  # In degrees.
    line = np.poly1d(np.polyfit(x, y, 1))
    lengthscale = layer.lengthscale[0, 0].item() * regressor.scaling_.half_range[0]
    process = GaussianProcessRegressor(
        RationalQuadratic(lengthscale, layer.alpha[0, 0].item()),
        alpha=layer.noise[0, 0].item(),
        optimizer=None,
    ).fit(x[:, None], y - line(x))
    mean, sd = process.predict(inner.x[0][:, None], return_std=True)
    np.testing.assert_allclose(inner.y[0, 0], mean + line(inner.x[0]), atol=1e-8)
    signal_sd = np.sqrt((y - line(x)) @ process.alpha_ / len(x))
    np.testing.assert_allclose(inner.band[0, 0], signal_sd * sd, rtol=1e-6)


def test_importance_is_its_definition(network, monkeypatch):
    monkeypatch.setattr(neurons, "_CHUNK_ELEMENTS", 100)
    outer = oracle_neurons(network.outer, oracle_neurons(network.inner, rows()).sum(2))
    changes = tables.contributions(network, rows())
    explainer = Explainer(network, rows())
    np.testing.assert_allclose(explainer.feature_importance().values, abs(changes).mean((1, 2)))
    np.testing.assert_allclose(explainer.unit_importance(1).values, np.ptp(outer, axis=0)[1])
    as_classes = Explainer(network, rows(), classes=["a", "b"]).feature_importance()
    np.testing.assert_allclose(as_classes.values, abs(np.diff(changes)).mean((1, 2)) / 2)


@torch.no_grad()
def test_importance_passes_through_the_outer_curves_and_ignores_offsets():
    network = bumpy(3)
    network.inner.control_y[0, 2] = 0
    network.inner.control_y[1, 2] *= 100
    network.outer.control_y[0, 1] = 5
    before = Explainer(network, rows()).feature_importance()
    assert before.shares[2] < 1e-9
    assert Explainer(network, rows()).unit_importance().shares == pytest.approx([1, 0])
    network.inner.control_y[0, 0] += 7
    network.inner.control_y[0, 1] -= 7
    after = Explainer(network, rows()).feature_importance()
    np.testing.assert_allclose(after.values, before.values, atol=1e-9)


def test_a_trace_adds_up(network):
    row = rows()[3]
    trace = Explainer(network, rows()).trace(row)
    np.testing.assert_allclose(trace.inner, oracle_neurons(network.inner, row[None])[0], atol=1e-9)
    np.testing.assert_allclose(trace.inner.sum(1) + trace.inner_bias, trace.unit_inputs)
    np.testing.assert_allclose(trace.outer.sum(1) + trace.bias, trace.score)
    np.testing.assert_allclose(trace.score, network(torch.tensor(row)).detach())


def test_a_row_in_any_form_gives_the_prediction(classifier):
    explainer, row = Explainer(classifier, TABLE), TABLE.iloc[5]
    backwards = TABLE.iloc[[5], ::-1].assign(comment="text")
    for form in (row, row[::-1], dict(row), list(row), backwards, torch.tensor(row.to_numpy())):
        trace = explainer.trace(form)
        np.testing.assert_allclose(trace.score, classifier.decision_function(TABLE[5:6])[0])
        assert trace.label == classifier.predict(TABLE[5:6])[0]
    assert f"angle (deg) = {row.iloc[0]:.10g}" in str(trace)


def test_the_model_is_left_as_it_was():
    network = kg.KSTNetwork(3)
    state = copy.deepcopy(network.state_dict())
    explainer = Explainer(network, rows())
    explainer.counterfactuals(rows(2), score=0.0)
    explainer.curves().inner.control_x[:] = 0
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert network.training
    assert all(p.requires_grad and p.grad is None for p in network.parameters())


def test_every_counterfactual_changes_the_prediction(classifier):
    start = TABLE[:40]
    now = classifier.predict(start)
    wanted = np.where(now == "middle", "high", "middle")
    with torch.inference_mode():
        result = Explainer(classifier, TABLE).counterfactuals(
            start, wanted, locked="z_1", bounds={"angle (deg)": (20, None), 1: (-0.009, 0.009)}
        )
    assert result.found.all()
    changed = pd.DataFrame(result.rows, columns=TABLE.columns)
    assert np.array_equal(classifier.predict(changed), wanted)
    assert np.array_equal(changed["z_1"], start["z_1"])
    assert changed["angle (deg)"].min() >= 20
    assert changed["lambda"].abs().max() <= 0.009
    np.testing.assert_allclose(result.scores, classifier.decision_function(changed))


@pytest.mark.parametrize("outputs", [1, 3])
def test_counterfactuals_are_as_small_as_a_grid_search_finds(outputs):
    network, data = bumpy(2, outputs, repetitions=3), np.vstack([rows(30, 2), [[-1, -1], [1, 1]]])
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 201, dtype=torch.float64)] * 2)
    with torch.no_grad():
        network.outer.bias -= network(grid).median(0).values
        logits = torch.nn.functional.pad(network(grid), (int(outputs == 1), 0))
    lead = logits[:, 1] - logits[:, [i for i in range(logits.shape[1]) if i != 1]].amax(1)
    want = torch.cdist(torch.tensor(data), grid[lead >= 0.01]).amin(1).numpy() / 2
    result = Explainer(network, data, classes=range(max(outputs, 2))).counterfactuals(data, 1)
    assert (want > 0.05).sum() > 5
    assert (result.distance <= 1.02 * want + 1e-3).all()
    assert (result.distance >= want - 0.02).all()


def test_a_score_is_reached_from_either_side(regressor):
    explainer = Explainer(regressor, TABLE)
    result = explainer.counterfactuals(TABLE[:20], score=540)
    assert set(regressor.predict(TABLE[:20]) > 540) == {False, True}
    changed = pd.DataFrame(result.rows, columns=TABLE.columns)
    np.testing.assert_allclose(regressor.predict(changed), 540, rtol=1e-9)


def test_it_says_when_there_is_no_change_or_no_need(regressor, classifier):
    result = Explainer(regressor, TABLE).counterfactuals(TABLE[:2], score=[1e4, 540])
    assert result.found.tolist() == [False, True]
    assert np.isnan(result.rows[0]).all()
    assert re.match(r"row 0: no change was found.*\nrow 1: angle.*\nfound for 1 of 2", str(result))
    explainer, row = Explainer(classifier, TABLE), TABLE[known_sum(TABLE) < -0.7][:1]
    assert not explainer.counterfactuals(row, "high", locked=[0, 1]).found[0]
    assert not explainer.counterfactuals(row, "high", locked=TABLE.columns).found[0]
    assert explainer.counterfactuals(row, "low").describe(0) == "already at the target"


def test_the_formula_is_the_network(network):
    data = 3 * rows(5)
    formula = Explainer(network, data).formula()
    want = network(torch.tensor(data)).detach().numpy()
    np.testing.assert_allclose(formula.evaluate(data), want, rtol=1e-9)


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_the_formula_takes_the_users_units(regressor):
    formula, data = Explainer(regressor, TABLE).formula(), TABLE[:5].copy()
    data.iloc[0, 0] = 1e9
    want = regressor.predict(data)
    assert [symbol.name for symbol in formula.symbols] == list(TABLE)
    np.testing.assert_allclose(formula.evaluate(data)[:, 0], want, rtol=1e-10)
    function = sympy.lambdify(formula.symbols, formula.expression(), cse=True)
    np.testing.assert_allclose(function(*data.to_numpy().T), want, rtol=1e-10)


def test_the_latex_evaluates_to_the_output(regressor):
    body = Explainer(regressor, TABLE).formula().latex().splitlines()[1:-1]
    code = "\n".join(body).replace(" \\\\\n  &\\quad", "").replace(" \\\\", "")
    for pattern, python in [
        *(
            (re.escape(rf"\text{{{name}}}".replace("_", r"\_")), f"x[{i}]")
            for i, name in enumerate(TABLE)
        ),
        (r"\\text\{score\}", "score"),
        (r"\\left|\\right|&|\\(?=max|min)", ""),
        (r"_\{(\d)\}", r"\1"),
        (r"\^\{([^}]*)\}", r"**(\1)"),
        (r"\\frac\{([^}]*)\}\{([^}]*)\}", r"(\1)/(\2)"),
        (r"\\cdot", "*"),
        (r"(?<=[\d)]) (?=[(zu])", "*"),
    ]:
        code = re.sub(pattern, python, code)
    values = {"x": TABLE.to_numpy()[0]}
    exec(code, values)
    assert values["score"] == pytest.approx(regressor.predict(TABLE[:1])[0], abs=1e-3)


def test_the_tradeoff_shows_what_one_unit_cannot_do():
    X = rows(300, 2)
    model = KSTGPRegressor(epochs=25, smoothness=0, weight_decay=0, random_state=0)
    result = tradeoff(model, X, X[:, 0] * X[:, 1], [3, 0], cv=2)
    assert (result.repetitions, result.curve_counts) == ([0, 3], [3, 12])
    assert result.test_scores[0].max() < 0.8 < 0.9 < result.test_scores[1].min()
    assert not hasattr(model, "network_")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, m: Explainer(KSTGPClassifier(), TABLE), "not fitted"),
        (lambda e, m: Explainer(make_pipeline(PCA()), TABLE), "a Pipeline that ends in one"),
        (lambda e, m: Explainer(m, TABLE[:0]), r"rows of 4 features; got shape \(0, 4\)"),
        (lambda e, m: Explainer(m, rows()), r"rows of 4 features; got shape \(40, 3\)"),
        (lambda e, m: Explainer(m, TABLE.drop(columns="z_1")), "one column named 'z_1'; got 0"),
        (lambda e, m: Explainer(m, TABLE, feature_names=list("aabc")), "'a' more than once"),
        (lambda e, m: Explainer(m, TABLE, classes=[0, 1]), "needs 3 classes"),
        (lambda e, m: e.trace([1, "x", 3, 4]), "column 'lambda' is not numeric"),
        (lambda e, m: Explainer(bumpy(2), [[0, np.nan]]), "column 'x1' has missing values"),
        (lambda e, m: e.trace(TABLE), "takes one row"),
        (lambda e, m: e.unit_importance("x"), "no output named 'x'"),
        (lambda e, m: e.counterfactuals(TABLE), "either target_class or score"),
        (lambda e, m: e.counterfactuals(TABLE, "huge"), "must be one of .*; got 'huge'"),
        (lambda e, m: e.counterfactuals(TABLE, ["low"] * 2), "one value or 400"),
        (lambda e, m: e.counterfactuals(TABLE, score=1), "several outputs"),
        (lambda e, m: e.counterfactuals(TABLE, score=np.nan, output=0), "must be finite"),
        (lambda e, m: e.counterfactuals(TABLE, "low", locked=["age"]), "no feature named 'age'"),
        (lambda e, m: e.counterfactuals(TABLE, "low", bounds={0: (2, 1)}), "low <= high"),
        (lambda e, m: e.counterfactuals(TABLE, "low", bounds={0: 1}), "must be a pair"),
        (lambda e, m: Explainer(bumpy(3), rows()).counterfactuals(rows(), 1), "needs a classifier"),
        (lambda e, m: tradeoff(make_pipeline(m), TABLE, None), "must be a KSTGPClassifier"),
    ],
)
def test_bad_arguments_name_the_cause(call, message, classifier):
    with pytest.raises((ValueError, TypeError), match=message):
        call(Explainer(classifier, TABLE), classifier)

import matplotlib
import numpy as np
import pytest
import sympy
import torch
from matplotlib import pyplot

import kstgp_fast as kg
from kstgp_fast.explain import Explainer

from ..support import tables
from .test_explain import BUMPY, oracle_neurons, rows
from .test_explain_figures import Page, assert_readable


@pytest.fixture(params=[[3, 2], [3, 2, 3, 2]], ids=str)
def network(request):
    network = kg.GPNetwork(request.param, 4, init=BUMPY, dtype=torch.float64)
    torch.nn.init.normal_(network.layers[-1].bias)
    return network


def through(layers, x):
    for layer in layers:
        x = oracle_neurons(layer, x).sum(2)
    return x


def test_curves_traces_and_the_closed_form_are_the_formulas(network):
    explainer, row = Explainer(network, rows()), rows()[:1]
    curves, trace = explainer.curves(7), explainer.trace(row)
    for depth, (layer, found, traced) in enumerate(
        zip(network.layers, curves, trace.layers, strict=True)
    ):
        np.testing.assert_allclose(found.y, oracle_neurons(layer, found.x.T).transpose(1, 2, 0))
        inputs = through(network.layers[:depth], row)
        np.testing.assert_allclose(traced.values, oracle_neurons(layer, inputs)[0])
        np.testing.assert_allclose(traced.values.sum(1) + traced.bias, traced.sums)
    assert str(trace).lower().count("curves of layer") == len(network.layers)
    formula, want = explainer.formula(), network(torch.tensor(rows())).detach().numpy()
    np.testing.assert_allclose(formula.evaluate(rows()), want)
    assert formula.expression(1).free_symbols == set(formula.symbols)


def test_importance_is_its_definition(network):
    changes = []
    for depth, layer in enumerate(network.layers):
        values = oracle_neurons(layer, through(network.layers[:depth], rows()))
        for deviation in (values - values.mean(0)).transpose(2, 0, 1):
            held = through(network.layers[depth + 1 :], values.sum(2) - deviation)
            changes.append(through(network.layers, rows()) - held)
    explainer, changes = Explainer(network, rows()), np.array(changes)
    want = abs(tables.contributions(network, rows())).mean((1, 2))
    np.testing.assert_allclose(explainer.feature_importance().values, want)
    np.testing.assert_allclose(explainer.unit_importance(1).values, np.ptp(changes[3:, :, 1], 1))


def test_it_is_drawn_and_reported(network, tmp_path):
    matplotlib.use("agg")
    explainer = Explainer(network, rows())
    figure, deep = explainer.plot_network(max_features=2, max_units=2), len(network.layers) == 3
    texts = assert_readable(figure)
    pyplot.close(figure)
    assert len(figure.axes) == (4 + 4 + 2 if deep else 2) + 1
    assert ("unit 1.2" in texts) == deep
    page = Page(explainer.report(tmp_path / "report.html"))
    errors = {f"{each.input} to {each.output}": each.error for each in explainer.named_curves()}
    listed = errors.keys() & set(page.texts)
    assert "Named curves" in page.texts
    assert all(errors[name] <= 0.05 for name in listed)
    drawn = "x2 to unit 1.1" if deep else "x2 to score 0"
    assert (drawn in listed) == (errors[drawn] <= 0.05)
    assert listed or not deep


def test_a_fitted_models_curves_are_named_in_the_users_units():
    x = np.random.default_rng(0).uniform([1, -2, 0], [9, 2, 5], (300, 3))
    y = 2 * np.log(x[:, 0]) + np.sin(2 * x[:, 1]) + abs(np.sin(4 * x[:, 2]))
    network = kg.GPNetwork([3, 1], dtype=torch.float64)
    kg.fit(network, x, y)
    named = Explainer(network, x, feature_names=["mass", "angle", "time"]).named_curves()
    assert [curve.form for curve in named[:2]] == ["logarithm", "sine"]
    assert [curve.error < 0.03 for curve in named] == [True, True, False]
    for curve, column in zip(named, x.T, strict=True):
        got = sympy.lambdify(sympy.Symbol(curve.input), curve.expression)(column)
        want = oracle_neurons(network.layers[0], x)[:, 0, named.index(curve)]
        assert curve.error == pytest.approx(np.sqrt(np.mean((got - want) ** 2)) / want.std(), 1e-6)
    assert "mass to score" in str(named)


def test_a_fitted_model_gives_back_its_formula():
    x = np.random.default_rng(0).uniform(1, 3, (300, 2))
    network = kg.GPNetwork([2, 1, 1], dtype=torch.float64)
    kg.fit(network, x, x[:, 0] * x[:, 1], tolerance=1e-3)
    result = Explainer(network, x, feature_names=["a", "b"]).find_formula(random_state=0)
    assert str(result.expression) == "a*b"
    assert "It is an approximation" in result.message

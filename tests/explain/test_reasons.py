"""Contributions, pairs, and the target's own units."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kstgp_fast as kg
from kstgp_fast.explain import Explainer
from kstgp_fast.explain.analysis import contributions
from kstgp_fast.sklearn import KSTGPRegressor

from ..support import tables


def bent(features, outputs=1):
    init = kg.CurveInit(scale=0.7)
    return kg.KSTNetwork(features, outputs, repetitions=3, init=init, dtype=torch.float64)


def uniform(rows, columns):
    return np.random.default_rng(0).uniform(-1, 1, (rows, columns))


def by_definition(network, background, row, output=0):
    """Averages each feature's gain over every order in which the features could arrive."""
    count = len(row)
    worth = {
        chosen: network(torch.tensor(np.where(chosen, row, background)))[:, output].mean().item()
        for chosen in itertools.product([False, True], repeat=count)
    }
    gains = [
        [worth[tuple(turns <= turn)] - worth[tuple(turns < turn)] for turn in turns]
        for turns in map(np.array, itertools.permutations(range(count)))
    ]
    return np.mean(gains, 0)


def test_contributions_are_shapley_values():
    network, X = bent(5, 2), uniform(80, 5)
    found = Explainer(network, X).contributions(X[:2] / 2, output=1)
    want = [by_definition(network, X, row, 1) for row in X[:2] / 2]
    np.testing.assert_allclose(found.values, want, atol=1e-10)
    assert found.base == pytest.approx(network(torch.tensor(X))[:, 1].mean().item())
    assert "mean score" in str(found)


def test_sampled_orders_come_close_and_still_add_up(monkeypatch):
    network, X = bent(5), uniform(3000, 5)
    monkeypatch.setattr(contributions, "_MOST_EXACT", 0)
    found = Explainer(network, X).contributions(X[:3])
    want = np.array([by_definition(network, X, row) for row in X[:3]])
    assert (found.values - want).std() < 0.1 * want.std()
    np.testing.assert_allclose(found.scores, network(torch.tensor(X[:3]))[:, 0].detach())


def test_an_additive_model_is_exact_for_any_number_of_features_and_rows():
    layer, X = (
        kg.GPLinear(30, 1, init=kg.CurveInit(scale=1), dtype=torch.float64),
        uniform(2000, 30),
    )
    explainer = Explainer(layer, X)
    others = np.c_[np.full(len(X), X[0, 0]), X[:, 1:]]
    want = (layer(torch.tensor(others)) - layer(torch.tensor(X))).mean().item()
    with torch.inference_mode():
        assert explainer.contributions(X[0]).values[0, 0] == pytest.approx(want)


@pytest.fixture(scope="module")
def product():
    X = pd.DataFrame(uniform(1500, 10)).add_prefix("x")
    y = (3 * X["x2"] * X["x3"] + X["x0"]).rename("<price>")
    return Explainer(KSTGPRegressor(epochs=25, random_state=0).fit(X, y), X)


def test_the_pair_is_named_first_and_measured(product):
    (name, share), *_ = product.interactions().ranking().items()
    assert name == ("x2", "x3")
    assert share > 0.8
    effect = product.effect(name)
    want = 3 * np.outer(*effect.values)
    assert (effect.mean - want).std() < 0.1
    assert (effect.interaction - want).std() < 0.1
    assert 0 < np.median(effect.sd) < 0.2
    assert effect.shares.sum() == pytest.approx(1)
    assert abs(product.effect((0, 2)).interaction).mean() < 0.05
    assert str(effect).startswith("x2 \\ x3")
    for bad, message in (((2, 2), "'x2' twice"), ((1, 2, 3), "one feature or of a pair")):
        with pytest.raises(ValueError, match=message):
            product.effect(bad)


def test_the_report_opens_with_the_fit_and_goes_on_to_pairs_and_reasons(product, tmp_path):
    page = product.report(tmp_path / "report.html").read_text(encoding="utf-8")
    order = [
        "predicts &lt;price&gt;",
        "Held out, they have R² 0.9",
        "Calibration",
        "<td>epochs</td><td>25</td>",
    ]
    order += ["95% error bar", "<td>x2 and x3</td>", "The reasons for one row", "Named curves"]
    places = [page.index(text) for text in order]
    assert places == sorted(places)


def test_the_figures_of_contributions_and_of_a_pair():
    table, y = tables.mixed()
    model = KSTGPRegressor(repetitions=1, epochs=3, smoothness=0, weight_decay=0).fit(table, y)
    explainer = Explainer(model, table)
    (axes,) = explainer.plot_contributions(table[:1], max_features=2).axes
    last = axes.patches[-1]
    assert last.get_x() + last.get_width() == pytest.approx(model.predict(table[:1])[0])
    assert axes.get_yticklabels()[-1].get_text() == "2 other features"
    dots = explainer.plot_contributions(table[:20]).axes[0].collections
    assert sum(len(each.get_offsets()) for each in dots) == 4 * 20
    figure = explainer.plot_effects([("hue", "dose"), "hue"])
    figure.canvas.draw()
    (mesh,) = figure.axes[0].collections
    np.testing.assert_allclose(mesh.get_array().T, explainer.effect(("hue", "dose")).mean)
    pyplot.close("all")


@pytest.mark.parametrize("wrapping", ["plain", "around a pipeline", "in a pipeline"])
def test_a_transformed_target_is_explained_in_its_own_units(wrapping, tmp_path):
    X = uniform(200, 2)
    y, inner = 100 * np.exp(X[:, 0] + X[:, 1] / 2), KSTGPRegressor(epochs=2, random_state=0)
    if wrapping == "around a pipeline":
        inner = make_pipeline(StandardScaler(), inner)
    model = TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp)
    model = make_pipeline(StandardScaler(), model) if wrapping == "in a pipeline" else model
    explainer = Explainer(model.fit(X, y), X)
    effect = explainer.effect(0)
    want = 100 * np.exp(effect.values) * np.exp(X[:, 1] / 2).mean()
    np.testing.assert_allclose(effect.mean, want - effect.shares @ want, atol=0.1)
    np.testing.assert_allclose(explainer.contributions(X[:3]).scores, model.predict(X[:3]))
    np.testing.assert_allclose(explainer.trace(X[0]).score, model.predict(X[:1]))
    found = explainer.counterfactuals([0, 0], score=200, tries=2)
    np.testing.assert_allclose(model.predict(found.rows), 200, rtol=1e-4)
    assert list(explainer.formula().outputs) == ["transformed score"]

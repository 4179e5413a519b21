"""An explanation's work grows in step with the columns. It is counted here, not timed."""

import numpy as np
import pytest
import sympy
import torch

import kstgp_fast as kg
from kstgp_fast import functional
from kstgp_fast.explain import Explainer
from kstgp_fast.explain.analysis import importance, neurons


def wide(columns, rows=20):
    network = kg.KSTNetwork(columns, repetitions=1, dtype=torch.float64)
    return network, np.random.default_rng(0).uniform(-1, 1, (rows, columns))


def counted(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize("columns", [10, 100])
def test_importance_solves_each_curve_once_at_any_width(columns, monkeypatch):
    explainer = Explainer(*wide(columns))
    monkeypatch.setattr(neurons, "_CHUNK_ELEMENTS", 200)
    solves = counted(monkeypatch, functional, "gp_activation")
    totals = counted(monkeypatch, importance, "shares")
    assert len(explainer.feature_importance().ranking()) == columns
    assert sum(len(control_y) for _, _, control_y, *_ in solves) == 2 * columns
    assert len(totals) == 1


def test_a_column_is_found_without_a_search_through_the_names():
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __str__(self):
            return self

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    (network, data), names = wide(200), [Name(f"column {index}") for index in range(200)]
    explainer = Explainer(network, data, feature_names=names)
    row = dict(zip(names[::-1], data[0, ::-1], strict=True))
    assert np.array_equal(explainer.trace(row).row, data[0])
    assert not explainer.counterfactuals(data[0], score=9.0, locked=names, tries=1).found.any()
    assert len(comparisons) < 10 * len(names)


def test_a_wider_formula_is_evaluated_with_no_more_code(monkeypatch):
    def evaluate(columns):
        network, data = wide(columns)
        found = Explainer(network, data).formula().evaluate(data)
        np.testing.assert_allclose(found, network(torch.from_numpy(data)).detach(), atol=1e-9)

    evaluate(3)
    compiled = counted(monkeypatch, sympy, "lambdify")
    evaluate(30)
    assert not compiled

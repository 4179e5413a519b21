"""A fit's memory follows the rows, and not rows times categories or classes. Nothing is timed."""

import numpy as np
import pandas as pd
import pytest
import torch

from kstgp_fast._core import memory
from kstgp_fast.data.scaling import Scaling
from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor


def categories(rows, count):
    generator = np.random.default_rng(0)
    codes, values = generator.integers(count, size=(rows, 2)), generator.normal(size=(count, 2))
    return pd.DataFrame(codes).astype("category"), values[codes, [0, 1]].sum(1)


def test_categories_are_looked_up_and_give_what_the_network_does(monkeypatch):
    X, y = categories(3000, 150)
    with monkeypatch.context() as patch:
        patch.delattr(Scaling, "inputs")
        model = KSTGPRegressor(epochs=4, random_state=0).fit(X, y)
        predictions, _ = model.predict(X, return_std=True)
        explainer = Explainer(model, X)
        assert explainer.effect(0).sd.shape == (150,)
        np.testing.assert_allclose(explainer.contributions(X[:2]).scores, predictions[:2])
    assert model.score(X, y) > 0.99
    dense = model.network_(torch.from_numpy(model.scaling_.apply(X)))
    np.testing.assert_allclose(predictions, dense[:, 0].detach(), atol=1e-9)


def test_many_classes_share_a_few_units():
    generator, y = np.random.default_rng(0), np.arange(1500) % 100
    X = generator.normal(size=(100, 6))[y] + 0.1 * generator.normal(size=(1500, 6))
    model = KSTGPClassifier(epochs=8, error_bars=False, random_state=0).fit(X[:1000], y[:1000])
    assert model.network_.inner.out_features < 50
    assert model.score(X[1000:], y[1000:]) > 0.9


def test_what_cannot_fit_is_refused_before_it_is_built(monkeypatch):
    X, y = categories(3000, 150)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**8)
    with pytest.raises(ValueError, match=r"training 100,000 units on 300 inputs needs .* fewer"):
        KSTGPRegressor(repetitions=99_999, smoothness=0, weight_decay=0).fit(X, y)


def test_a_large_table_gets_fewer_epochs_unless_they_are_named(monkeypatch):
    monkeypatch.setattr("kstgp_fast.sklearn.settings._VISITS", 500)
    X = np.random.default_rng(0).normal(size=(100, 1))
    quick = {"smoothness": 0, "weight_decay": 0, "error_bars": False}
    found = [KSTGPRegressor(epochs=e, **quick).fit(X, X[:, 0]).n_iter_ for e in ("auto", 7)]
    assert found == [5, 7]

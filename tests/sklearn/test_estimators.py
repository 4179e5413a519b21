import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from kstgp_fast.data.scaling import usual_range
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor

from ..support import oracle

# Many fits here are too short or too small to learn anything.
pytestmark = pytest.mark.filterwarnings("ignore:the fitted model predicts no better")
BOTH = pytest.mark.parametrize("kind", [KSTGPClassifier, KSTGPRegressor])


def quick(kind, **settings):
    return kind(**{"epochs": 8, "random_state": 0} | settings)


def uniform(rows=200, columns=3, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (rows, columns))


@pytest.mark.slow
@parametrize_with_checks(
    [
        KSTGPClassifier(epochs=2),
        *(KSTGPRegressor(epochs=2, loss=loss) for loss in ("squared_error", "poisson", "gamma")),
        KSTGPRegressor(epochs=2, loss="quantile", quantile=0.5),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@BOTH
def test_column_names_are_checked(kind):
    check_dataframe_column_names_consistency(kind.__name__, quick(kind, epochs=1))


def test_pipeline_search_and_pickling():
    X, y = load_iris(return_X_y=True)
    grid = {"pca__n_components": [1, 3]}
    search = GridSearchCV(make_pipeline(PCA(2), quick(KSTGPClassifier, epochs=4)), grid, cv=2)
    search.fit(X, y)
    assert search.best_params_ == {"pca__n_components": 3}
    assert search.best_score_ > 0.9
    assert np.array_equal(
        pickle.loads(pickle.dumps(search)).predict_proba(X), search.predict_proba(X)
    )


def test_predictions_are_the_formulas_in_the_targets_units():
    X = 50 + 20 * uniform()
    y = np.column_stack([1e6 + 300 * X[:, 0], np.full(len(X), -7.0)])
    model = quick(KSTGPRegressor, epochs=20).fit(X, y)
    want = torch.tensor((X - (X.max(0) + X.min(0)) / 2) / (np.ptp(X, axis=0) / 2))
    for layer in (model.network_.inner, model.network_.outer):
        want = layer.gain * oracle.gp_linear(want, *layer.curve_parameters(), mean="linear")
    want = (want + model.network_.outer.bias).detach().numpy()
    np.testing.assert_allclose(model.predict(X), want, rtol=1e-9)
    np.testing.assert_allclose(model.predict(X), y, rtol=1e-3)


def test_a_signal_without_a_linear_part_is_found():
    X = uniform(500)
    y = X[:, 0] * X[:, 1] > 0
    model = quick(KSTGPClassifier, epochs=40).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.93
    assert model.feature_importances_[2] < 0.1


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"]),
        np.array([False, True]),
        np.array([-5, 7]),
        np.array([2.0, 3.0]),
        np.array(["no", "yes"], dtype=object),
        np.array([1, 2], dtype=object),
        pd.Categorical(["a", "b"]),
        pd.array([3, 4], dtype="Int64"),
        pd.array([False, True], dtype="boolean"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_any_label_type(labels):
    X = uniform()
    y = labels[(X[:, 0] > 0).astype(int)]
    assert np.mean(quick(KSTGPClassifier).fit(X, y).predict(X) == np.asarray(y)) > 0.95


@pytest.mark.filterwarnings("ignore:.*far outside")
@BOTH
def test_outliers_and_constant_columns(kind):
    X = uniform(300, 4)
    y = (X[:, 0] > 0) if kind is KSTGPClassifier else X[:, 0].copy()
    X[:, 2] = 0.1
    X[np.argsort(X[:, 0])[-2:], 0] = 1e12, 1.7e308
    X[0, 1] = -1.7e308
    model = quick(kind, epochs=20).fit(X, y)
    assert model.score(X, y) > 0.95
    assert model.feature_importances_[2] == 0
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert np.array_equal(model.predict(X + np.array([0, 0, 5, 0])), model.predict(X))


@pytest.mark.parametrize(
    ("column", "low", "high"),
    [
        ([0] * 99 + [1], 0, 1),
        ([*range(20), 10**9], 0, 19),
        ([0] * 90 + [1, 2, 3, 4, 10**9], 0, 4),
        ([*np.linspace(0, 0.01, 70), *np.linspace(100, 100, 30)], 0, 100),
        (1.7e9 + np.arange(10), 1.7e9, 1.7e9 + 9),
        ([0, 1e-30, 2e-30], 0, 2e-30),
    ],
)
def test_scaling_finds_the_usual_range(column, low, high):
    assert usual_range(np.array(column, dtype=float)) == (low, high)


@BOTH
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, 2.0, -np.inf, 3.0], "holds infinity, first in row 2"),
        (np.array([1, 2, 3j, 4]), "holds complex numbers"),
        ([1, 2, 3, pd.Timestamp("2020-01-01")], "holds dates"),
    ],
)
def test_bad_values_name_their_column_and_leave_the_model(kind, values, message):
    good, y = pd.DataFrame({"age": [1, 2, 3, 4], "hue": [4, 1, 3, 2]}), [0, 0, 1, 1]
    model = quick(kind, epochs=1, num_points=2).fit(good, y)
    before, bad = model.predict(good), good.assign(hue=values)
    with pytest.raises(ValueError, match=f"column 'hue' {message}"):
        model.predict(bad)
    with pytest.raises(ValueError, match=f"column 'hue' {message}"):
        model.fit(bad, y)
    assert np.array_equal(model.predict(good), before)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"repetitions": -1}, {}, "repetitions must be at least 0"),
        ({"batch_size": "big"}, {}, "batch_size must be an integer or 'auto'"),
        ({"learning_rate": 0}, {}, "learning_rate must be positive"),
        ({"sparsity": -1}, {}, "sparsity must be finite and at least 0"),
        ({"categorical_features": "all"}, {}, "must be 'from_dtype', None, or a list"),
        ({"categorical_features": [3]}, {}, "has 3, but X has the columns 0 to 2"),
        ({"categorical_features": ["a"]}, {}, "X has no column names"),
        ({"categorical_features": [True]}, {}, "needs 3 booleans"),
        ({"monotonic_cst": [1]}, {}, "a value for each of 3 columns"),
        ({"monotonic_cst": [2, 0, 0]}, {}, "only -1, 0 and 1"),
        ({"monotonic_cst": [1, 0, 0], "categorical_features": [0]}, {}, "which is categorical"),
        ({"monotonic_cst": [1, 0, 0], "network": "paper"}, {}, "needs network='default'"),
        ({"monotonic_cst": [1, 0, 0]}, {"y": [0, 1, 2, 3] * 5}, "needs 2 classes; got 4"),
        ({"network": "mlp"}, {}, "network must be one of"),
        ({"device": "cuda:99"}, {}, "device 'cuda:99' cannot be used"),
        ({"early_stopping": True, "validation_fraction": 1}, {}, "between 0 and 1"),
        ({"early_stopping": True}, {"y": [0] * 19 + [1]}, "early_stopping cannot hold out"),
        ({}, {"sample_weight": [-1] * 20}, "sample_weight must not be negative"),
        ({}, {"y": ["a", None] * 10}, "y has missing values"),
        ({}, {"y": np.array(["a", 1] * 10, dtype=object)}, "y mixes text"),
        ({}, {"y": [1] * 20}, "at least 2 classes"),
        ({}, {"X_val": uniform(2)}, "must be given together"),
        ({}, {"X_val": uniform(2), "y_val": [0, 5]}, "y_val has the label 5"),
        ({"learning_rate": 1e30}, {}, "training diverged"),
    ],
)
def test_bad_settings_leave_the_estimator_unfitted(settings, arguments, message):
    model = quick(KSTGPClassifier, **settings)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": uniform(20), "y": [0, 1] * 10} | arguments)
    assert not [name for name in vars(model) if name.endswith("_")]


def test_weights_set_the_balance_of_equal_rows():
    X, weights = np.array([[0], [0], [1], [1]]), [3, 1, 1, 9]
    for kind, method in ((KSTGPClassifier, "predict_proba"), (KSTGPRegressor, "predict")):
        model = quick(kind, epochs=150, weight_decay=0).fit(X, [0, 1, 0, 1], weights)
        found = getattr(model, method)([[0], [1]]).reshape(2, -1)[:, -1]
        np.testing.assert_allclose(found, [0.25, 0.9], atol=0.02)


def test_early_stopping_keeps_the_best_epoch():
    X, noise = uniform(120, 6), np.random.default_rng(1).normal(size=120)
    y = 2 * np.sin(3 * X[:, 0]) + noise
    model = quick(KSTGPRegressor, epochs=60, early_stopping=True, n_iter_no_change=4)
    model.fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])
    history = model.history_
    assert model.n_iter_ == model.best_epoch_ + 4 == len(history["validation_loss"])
    assert model.best_epoch_ == np.argmin(history["validation_loss"]) + 1
    best = history["validation_score"][model.best_epoch_ - 1]
    assert model.score(X[60:], y[60:]) == pytest.approx(best, abs=1e-4)
    assert model.fit(X, y).n_iter_ < 60


def test_sparsity_flattens_useless_features():
    X = uniform(150, 6)
    useless = [
        quick(KSTGPClassifier, epochs=30, sparsity=s, smoothness=0, weight_decay=0)
        .fit(X, X[:, 0] > 0)
        .feature_importances_[1:]
        .sum()
        for s in (0, 0.03)
    ]
    assert useless[1] < useless[0] / 2


def test_a_seed_fixes_the_fit_and_nothing_else():
    X = uniform(60)
    y, model = X[:, 0] ** 2, quick(KSTGPRegressor, epochs=4)
    state, want = torch.get_rng_state(), model.fit(X, y).predict(X)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.inference_mode():
        same = clone(model).fit(X[::-1], y[::-1], X_val=X[:5], y_val=y[:5])
    assert np.array_equal(same.predict(X), want)
    assert not np.array_equal(model.set_params(random_state=1).fit(X, y).predict(X), want)


def test_the_progress_bar_shows_only_when_asked(capsys):
    X = uniform(20)
    quick(KSTGPRegressor, epochs=2).fit(X, X[:, 0])
    assert capsys.readouterr() == ("", "")
    quick(KSTGPRegressor, epochs=2, verbose=True).fit(X, X[:, 0])
    assert "2/2" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_a_gpu():
    X, y = load_iris(return_X_y=True)
    assert quick(KSTGPClassifier, epochs=30, device="cuda").fit(X, y).score(X, y) > 0.9


@pytest.mark.slow
def test_heavy_packages_load_only_on_use():
    code = """
import sys, torch, kstgp_fast as kg, kstgp_fast.cli.demo
kg.explain
assert not {"sklearn", "matplotlib", "sympy", "pandas", "tqdm"} & set(sys.modules) - BEFORE
kg.sklearn.KSTGPRegressor(epochs=1).fit([[0], [1]], [0, 1])
assert not {"torch._dynamo", "matplotlib"} & set(sys.modules)
"""
    prelude = "import sys, torch; BEFORE = set(sys.modules)"
    subprocess.run([sys.executable, "-c", prelude + code], check=True)

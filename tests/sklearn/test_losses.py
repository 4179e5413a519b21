"""Poisson, gamma and quantile losses, and weights of classes."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor, losses

GENERATOR = np.random.default_rng(0)
X = GENERATOR.uniform(-1, 1, (3000, 3))
LOG_MEAN = np.sin(3 * X[:, 0]) + X[:, 1] - 1.6


def fitted(y, weights=None, **settings):
    return KSTGPRegressor(epochs=30, random_state=0, **settings).fit(X, y, weights)


@pytest.mark.parametrize(
    ("kind", "options", "metric"),
    [
        (losses.Regression, (), metrics.r2_score),
        (losses.Poisson, (), lambda *a, **k: metrics.d2_tweedie_score(*a, power=1, **k)),
        (losses.Gamma, (), lambda *a, **k: metrics.d2_tweedie_score(*a, power=2, **k)),
        (losses.Quantile, (0.8,), lambda *a, **k: metrics.d2_pinball_score(*a, alpha=0.8, **k)),
    ],
)
def test_a_loss_is_scikit_learns_and_its_slopes_are_its_own(kind, options, metric):
    y, weights = np.exp(X[:201, :1]), 1 + X[:201, 1] / 2
    task, scores = kind(y, weights, *options), torch.tensor(X[:201, :1] / 2, requires_grad=True)
    rows = losses.Rows(None, None, task.encoded(y).double(), torch.tensor(weights))
    (slopes,) = torch.autograd.grad(task.losses(scores, rows.targets).sum(), scores)
    torch.testing.assert_close(task.slopes(scores, rows.targets), slopes)
    finished = task.finished(scores.detach())
    want = metric(y, finished.exp() if task.has_log_link else finished, sample_weight=weights)
    assert task.score(scores.detach(), rows) == pytest.approx(want, abs=1e-4)


def test_counts_with_exposure_give_the_rate():
    generator = np.random.default_rng(1)
    exposure = generator.uniform(0.2, 2, len(X))
    model = fitted(
        generator.poisson(exposure * np.exp(LOG_MEAN)) / exposure, exposure, loss="poisson"
    )
    assert (np.log(model.predict(X)) - LOG_MEAN).std() < 0.17
    assert model.predict(X).mean() == pytest.approx(np.exp(LOG_MEAN).mean(), rel=0.08)
    found = Explainer(model, X).contributions(X[:3])
    assert found.output == "log of the prediction"
    np.testing.assert_allclose(
        np.exp(found.scores), model.set_params(loss="quantile").predict(X[:3])
    )


def test_intervals_of_counts_are_counts():
    y = np.random.default_rng(1).poisson(10 * np.exp(LOG_MEAN))
    ends = fitted(y, loss="poisson").predict_interval(X)
    assert ends.min() == 0
    assert np.array_equal(ends, ends.round())
    assert 0.9 < np.mean((ends[:, 0] <= y) & (y <= ends[:, 1])) < 0.98


def test_gamma_noise_grows_with_the_mean():
    mean = 1e6 * np.exp(2 * LOG_MEAN)
    model = fitted(np.random.default_rng(1).gamma(4, mean / 4), loss="gamma")
    predictions, sd = model.predict(X, return_std=True)
    assert np.log(predictions / mean).std() < 0.08
    assert np.quantile(abs(np.log(sd / (mean / 2))), 0.9) < 0.25


@pytest.mark.parametrize("quantile", [0.1, 0.5])
def test_a_quantile_ignores_outliers(quantile):
    y = LOG_MEAN + np.exp(X[:, 2]) * np.random.default_rng(1).normal(size=len(X)) / 2
    y[:10] = 1e9
    below = y < fitted(y, loss="quantile", quantile=quantile, error_bars=False).predict(X)
    for side in (X[:, 2] < -0.3, X[:, 2] > 0.3, LOG_MEAN > -1):
        assert below[side].mean() == pytest.approx(quantile, abs=0.04)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"loss": "absolute"}, [1, 2], "loss must be one of"),
        ({"loss": "poisson"}, [-1, 2], "requires non-negative y"),
        ({"loss": "poisson"}, [0, 0], r"sum\(y\) > 0"),
        ({"loss": "gamma"}, [0, 2], "strictly positive y; got 0"),
        ({"loss": "quantile"}, [0, 2], "quantile must be between 0 and 1; got None"),
        ({"loss": "quantile", "quantile": 90}, [0, 2], "quantile must be between 0 and 1"),
        ({"class_weight": "even"}, [0, 1], "None, 'balanced' or a dict"),
        ({"class_weight": {"0": 2}}, [0, 1], "has the label '0', which y does not"),
        ({"class_weight": {0: -1}}, [0, 1], "class_weight must be finite and at least 0"),
        ({"class_weight": {0: 0}}, [0, 1], "at least 2 classes"),
    ],
)
def test_bad_losses_and_targets_are_named(settings, y, message):
    kind = KSTGPClassifier if "class_weight" in settings else KSTGPRegressor
    with pytest.raises(ValueError, match=message):
        kind(**settings).fit(X[:2], y)


@pytest.mark.parametrize(("weights", "factor"), [({"yes": 3}, 3), ("balanced", 7 / 3)])
def test_a_class_weight_multiplies_the_odds(weights, factor):
    x, y = np.repeat([[0], [1]], 500, 0), np.repeat(["no", "yes"] * 2, [450, 50, 250, 250])
    model = KSTGPClassifier(class_weight=weights, epochs=20, error_bars=False, random_state=0).fit(
        x, y
    )
    np.testing.assert_allclose(
        np.exp(model.decision_function([[0], [1]])), [factor / 9, factor], rtol=0.12
    )

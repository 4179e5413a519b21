"""Standard errors, intervals, and the choice of the simplest model."""

import pickle

import numpy as np
import pandas as pd
import pytest

from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor


def table(rows, columns=3, seed=0):
    generator = np.random.default_rng(seed)
    return generator.uniform(-1, 1, (rows, columns)), generator.normal(size=rows)


@pytest.fixture(scope="module")
def uneven():
    """An additive table whose noise grows along a column that has no effect on the mean."""
    X, noise = table(6000)
    sd = 0.3 * np.exp(X[:, 2])
    y = 1000 + 10 * (np.sin(3 * X[:, 0]) + X[:, 1] ** 2 + sd * noise)
    return (
        KSTGPRegressor(random_state=0).fit(X[:1500], y[:1500]),
        X[1500:],
        y[1500:],
        10 * sd[1500:],
    )


def test_an_additive_table_gets_an_additive_model(uneven):
    model, X, _, _ = uneven
    assert model.network_.repetitions == 0
    explainer = Explainer(model, X)
    assert not explainer.interactions().values.any()
    effect = explainer.effect(0)
    np.testing.assert_allclose(effect.low, effect.high, atol=1e-4)


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_intervals_hold_their_share_of_quiet_rows_and_of_noisy_ones(uneven, coverage):
    model, X, y, _ = uneven
    low, high = model.predict_interval(X, coverage).T
    inside = (low <= y) & (y <= high)
    for side in (X[:, 2] < -0.3, X[:, 2] > 0.3):
        assert inside[side].mean() == pytest.approx(coverage, abs=0.13 * (1 - coverage) ** 0.5)


def test_the_sd_of_a_new_row_is_its_noise_and_grows_beyond_the_data(uneven):
    model, X, _, sd = uneven
    predictions, found = model.predict(X, return_std=True)
    assert np.array_equal(predictions, model.predict(X))
    assert np.quantile(abs(np.log(found / sd)), 0.9) < 0.25
    inside, beyond = model.predict([[0, 0, -1], [0, 2.5, -1]], return_std=True)[1]
    assert beyond > 1.2 * inside
    again = pickle.loads(pickle.dumps(model))
    assert np.array_equal(again.predict_interval(X[:5]), model.predict_interval(X[:5]))


def test_a_band_holds_the_true_effect_and_is_no_wider_than_it_needs(uneven):
    model, X, _, _ = uneven
    ratios = []
    for feature, truth in enumerate((lambda x: np.sin(3 * x), np.square)):
        effect = Explainer(model, X).effect(feature)
        wanted = 10 * truth(effect.values)
        ratios += [*(effect.mean - wanted + effect.shares @ wanted) / effect.sd]
    assert 0.4 < np.sqrt(np.mean(np.square(ratios))) < 1.4
    assert "standard error" in str(effect)


@pytest.mark.parametrize("kind", [KSTGPRegressor, KSTGPClassifier])
def test_a_category_of_five_rows_has_a_wide_error_bar(kind):
    X, noise = table(805, 1)
    frame = pd.DataFrame({"x": X[:, 0], "hue": [*"ab" * 400, *"c" * 5]})
    y = frame["x"] + (frame["hue"] == "a") + noise
    model = kind(epochs=30, random_state=0).fit(frame, y if kind is KSTGPRegressor else y > 0.5)
    common, _, rare = Explainer(model, frame).effect("hue").sd
    assert rare > 3 * common
    if kind is KSTGPRegressor:
        assert common == pytest.approx(800**-0.5, rel=0.6)


def test_equal_rows_count_one_by_one():
    X, y = (
        np.repeat([[0], [0], [1], [1]], [300, 100, 100, 300], 0),
        np.repeat([0, 1, 0, 1], [300, 100, 100, 300]),
    )
    model = KSTGPRegressor(random_state=0).fit(X, y)
    assert Explainer(model, X).effect(0).sd[0] == pytest.approx((0.1875 / 800) ** 0.5, rel=0.5)
    assert model.held_out_scores_["R²"] == pytest.approx(0.25, abs=0.03)


def test_a_wave_of_ten_periods_gets_the_points_that_it_needs():
    X, noise = table(2000)
    truth = np.sin(10 * np.pi * X[:, 0]) + X[:, 1]
    model = KSTGPRegressor(random_state=0, error_bars=False).fit(
        X[:1000], (truth + 0.2 * noise)[:1000]
    )
    assert model.score(X[1000:], truth[1000:]) > 0.99
    assert model.network_.widths == [3, 1, 1]
    assert [layer.num_points for layer in model.network_.layers] == [40, 6]
    fixed = KSTGPRegressor(num_points=6, epochs=5, error_bars=False).fit(X, truth)
    assert fixed.network_.inner.num_points == 6


def test_error_bars_change_no_prediction_and_their_absence_is_named():
    X, noise = table(80)
    y = np.c_[X[:, 0] + noise, 1e200 * (X[:, 1] + noise)]
    bagged, plain = (
        KSTGPRegressor(epochs=3, error_bars=b, random_state=0).fit(X, y) for b in (True, False)
    )
    assert np.array_equal(bagged.predict(X), plain.predict(X))
    assert bagged.predict_interval(X).shape == (80, 2, 2)
    np.testing.assert_allclose(bagged.predict(X, return_std=True)[1].mean(0), [1, 1e200], rtol=0.4)
    assert Explainer(plain, X).effect(0).sd is None
    with pytest.raises(ValueError, match="has no error bars"):
        plain.predict(X, return_std=True)
    with pytest.raises(ValueError, match="coverage must be between 0 and 1"):
        bagged.predict_interval(X, 90)


@pytest.mark.filterwarnings("ignore:the fitted model predicts no better")
def test_a_constant_target_has_no_noise():
    X, _ = table(30)
    model = KSTGPRegressor(epochs=2).fit(X, np.full(30, 7.0))
    np.testing.assert_allclose(model.predict_interval(X), 7)


@pytest.mark.filterwarnings("ignore:the fitted model predicts no better")
def test_without_features_the_noise_is_the_targets_own_spread():
    _, y = table(40)
    _, sd = KSTGPRegressor(epochs=8, random_state=0).fit(np.ones((40, 1)), y).predict([[1]], True)
    assert sd == pytest.approx(y.std(), rel=0.2)

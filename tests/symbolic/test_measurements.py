"""Formulas from few rows, with error bars and with noise."""

import numpy as np
import pytest
import sympy

from kstgp_fast.symbolic import naming, noise, refit, tree

from .test_formulas import SYMBOLS, find, table

A = SYMBOLS[0]
DISTANCES = np.array([0.387, 0.723, 1, 1.524, 5.203, 9.537, 19.19, 30.07])[:, None]
DAYS = np.array([87.97, 224.7, 365.26, 686.98, 4332.6, 10759, 30687, 60190])


@pytest.mark.parametrize("planets", [5, 8])
def test_the_planets_give_keplers_law_and_the_length_of_a_year(planets):
    result = find(DISTANCES[:planets], DAYS[:planets], max_steps=2)
    ((year, error),) = result.constants
    assert result.expression == year * A ** sympy.Rational(3, 2)
    assert abs(year - 365.25) < 3 * error < 1
    assert f"± {error:.2g}" in result.message


def test_standard_errors_are_those_of_weighted_least_squares():
    generator = np.random.default_rng(0)
    x, sigma = generator.uniform(1, 10, 20), generator.uniform(0.02, 1, 20)
    y = 3.37 + 1.283 * x + sigma * generator.normal(size=20)
    values, covariance = np.polyfit(x, y, 1, w=1 / sigma, cov="unscaled")
    found, errors = np.transpose(sorted(find(x[:, None], y, sigma=sigma, max_steps=1).constants))
    np.testing.assert_allclose(errors, covariance.diagonal() ** 0.5, rtol=1e-4)
    assert (abs(found - values) < errors / 2).all()
    assert "misses the error bars" in find(x[:, None], y, sigma=sigma / 3, max_steps=0).message


def test_a_left_out_error_is_that_of_a_fit_without_the_row():
    X, y, _ = table("1.37*a + 0.713", columns=1, rows=7, noise=0.1)
    slope, level = np.polyfit(X[:, 0], y, 1)
    formula = tree.monomial(1, {0: 1}, slope), tree.constant(level, 1)
    fits = (np.polyfit(np.delete(X, row), np.delete(y, row), 1) for row in range(7))
    want = [np.polyval(fit, x) for fit, x in zip(fits, X[:, 0], strict=True)] - y
    _, errors = noise.left_out_errors(formula, refit.Data(X.T, y, np.ones(7)))
    np.testing.assert_allclose(errors, want)


def test_a_power_law_is_found_under_heavy_relative_noise():
    generator = np.random.default_rng(1)
    x = np.exp(generator.uniform(0, 7, (100, 1)))
    result = find(x, 3.7e-34 * x[:, 0] ** 1.5 * generator.gamma(6, 1 / 6, 100), max_steps=1)
    ((value, error),) = result.constants
    assert result.expression == value * A ** sympy.Rational(3, 2)
    assert error / value == pytest.approx(0.041, rel=0.25)
    assert abs(value - 3.7e-34) < 3 * error


def test_a_measured_constant_is_not_rounded_to_a_near_fraction():
    X, y, _ = table("9.84*a*b", rows=30, noise=0.03)
    result = find(X, y, max_steps=0)
    assert len(result.constants) == 1
    assert result.expression.has(sympy.Float)


def test_the_logarithm_of_a_law_keeps_a_weak_column():
    X, y, _ = table("log(8.314*a*b/c)", [1, 300, 1], [100, 400, 100], 3, rows=40, noise=0.04)
    assert find(X, y, max_steps=0).expression.free_symbols == set(SYMBOLS[:3])


def test_a_rival_is_named_with_a_place_where_it_differs():
    X, y, _ = table("3.3 + 1.7*a", 1, 2, columns=1, rows=12, noise=0.15)
    result = find(X, y, max_steps=0)
    assert not result.found
    assert f"{result.best} gives" in result.message
    assert f"{result.rival} gives" in result.message
    assert "At a = " in result.message


@pytest.mark.parametrize("rows", [5, 10, 30])
@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_gives_no_formula_and_no_best_under_the_constant(rows, seed):
    generator = np.random.default_rng(seed)
    X, y = generator.uniform(1, 5, (rows, 2)), generator.normal(seed, 1, rows)
    result = find(X, y, max_steps=1)
    assert not result.found
    assert np.mean((result.best.predict(X) - y) ** 2) <= y.var() * (1 + 1e-5)


@pytest.mark.parametrize("text", ["c*Min(a, b)", "Max(a, b)/c", "a**(3/2)/(b + 1)", "a/sin(b)"])
def test_extremes_divisors_and_signs_have_their_usual_spelling(text):
    X, y, truth = table(text, 0.1, 1.5, columns=3, rows=100)
    assert find(X, y, max_steps=2).expression == truth


def test_a_series_that_leaves_only_rounding_errors_is_not_found():
    X, y, _ = table("a*tanh(a/1000)", 0.01, 0.5, columns=1, rows=100)
    result = find(X, y, max_steps=0)
    assert not result.found
    assert "may be a series" in result.message


def decades(text, columns, signed=(), noise=0.0):
    generator = np.random.default_rng(0)
    X, truth = 10 ** generator.uniform(-1, 1, (400, columns)), sympy.sympify(text)
    X[:, signed] *= generator.choice([-1, 1], (400, len(signed)))
    y = sympy.lambdify(SYMBOLS[:columns], truth)(*X.T)
    return X, y * (1 + noise * generator.normal(size=400)), truth


@pytest.mark.parametrize(
    ("text", "signed"),
    [
        ("a/(b**2 - c**2)", [0, 1, 2]),
        ("sqrt(1 + a**2*b/c**4)", [0, 2]),
        ("a*sqrt(b**2 + c**2)", [0, 1, 2]),
    ],
)
def test_a_noisy_target_of_many_decades_gives_its_law(text, signed):
    X, y, truth = decades(text, 3, signed, noise=0.01)
    assert sympy.simplify(find(X, y, max_steps=1).expression - truth) == 0


def test_terms_share_their_physical_constant_though_the_law_crosses_zero():
    X, y, truth = decades("6.674e-11*a*(1/b - 1/c)", 3, noise=0.01)
    result = find(X, y, max_steps=2)
    ((value, error),) = result.constants
    assert abs(abs(value) - 6.674e-11) < 3 * error
    assert sympy.simplify(result.expression / truth).is_number


def test_a_slight_correction_under_noise_is_not_found_in_a_wrong_form():
    X, y, _ = decades("a/(1 - b/317)", 2, noise=0.005)
    result = find(X, y, max_steps=1)
    assert result.best.expression.free_symbols == set(SYMBOLS[:2])
    assert not result.found


def test_a_measured_constant_near_a_whole_number_keeps_its_digits():
    X, y, _ = table("2.006*sqrt(a)", 0.1, 2, columns=1, rows=20, noise=0.05)
    ((value, error),) = find(X, y, max_steps=0).constants
    assert abs(value - 2.006) < 3 * error


def test_a_logarithm_and_a_low_power_are_told_apart_or_both_named():
    generator = np.random.default_rng(0)
    x = 10 ** generator.uniform(-4, 0, (20, 1))
    y = (0.337 + 0.0128 * np.log(x[:, 0])) * (1 + 0.02 * generator.normal(size=20))
    result = find(x, y, max_steps=0)
    assert any(each.expression.has(sympy.log) for each in (result.best, result.rival) if each)


def test_standard_errors_hold_the_truth_where_few_rows_leave_the_kind_of_noise_open():
    generator, held = np.random.default_rng(0), []
    for _ in range(400):
        x = generator.uniform(1, 5, (1, 8))
        y = 3.7 * x[0] ** 1.5 * (1 + 0.02 * generator.normal(size=8))
        start = (tree.monomial(1, {0: 1.5}, 3.71),)
        data = noise.weighted(refit.Data(x, y, np.ones(8)), start)
        formula = refit.refit(start, data, refit.Free.UNROUNDED).formula
        (error,) = noise.standard_errors(x**1.5, formula, data)
        held.append(abs(formula[0].coefficient - 3.7) < 1.96 * error)
    assert 0.9 < np.mean(held) < 0.98


def test_a_cosine_that_crosses_zero_once_is_named():
    x = np.linspace(1, 3, 200)
    with np.errstate(all="ignore"):
        (term,) = naming.name_curve(x, np.cos(x), 1e-3).formula
    assert term == tree.applied("cos", (tree.monomial(1, {0: 1}),))


@pytest.mark.parametrize("seed", range(8))
def test_zeros_and_extreme_sizes_give_a_result_with_usable_numbers(seed):
    generator = np.random.default_rng(seed)
    counts, sizes = generator.integers(0, 3, 20), 10 ** generator.uniform(-25, 25, 20)
    X = np.column_stack([sizes, counts, generator.normal(size=20), np.zeros(20)])
    y = [sizes * counts, sizes * (counts == 2), np.sin(sizes) * X[:, 2], counts / sizes][seed % 4]
    result = find(X, y * (1 + 0.01 * generator.normal(size=20)), max_steps=0)
    assert np.isfinite(result.best.predict(X)).all()
    assert all(error >= 0 for _, error in result.constants)


def test_the_logarithm_of_a_law_has_whole_exponents_and_one_constant():
    X, y, _ = table("log(6.674e-11*a*b/c**2)", 1, 30, columns=3, rows=30, noise=0.015)
    result = find(X, y, max_steps=0)
    assert result.found
    assert len(result.constants) == 1


def test_a_formula_that_all_but_vanishes_gets_absolute_weights():
    X, y, _ = table("a", columns=1, rows=10)
    with np.errstate(all="ignore"):
        data = noise.weighted(refit.Data(X.T, y, np.ones(10)), (tree.monomial(1, {0: 1}, 1e-200),))
    assert np.ptp(data.weights) == 0 < data.weights[0]

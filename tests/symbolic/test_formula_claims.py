"""What `find_formula` calls found or exact holds against y's sd, on all rows, and beyond them."""

import numpy as np
import pytest
import sympy

from kstgp_fast.symbolic import exactness, refit, tree

from .test_formulas import find, table

RANGE_ONLY = "holds only on the data's range"
GAMMA = "/sqrt(1 - a**2/299792458**2)"


def search(text, low, high, dtype="float64", rows=100, **options):
    X, y, truth = table(text, low, high, columns=1 + ("*b" in text), rows=rows)
    X, y = X.astype(dtype), y.astype(dtype)
    return find(X, y, **{"max_steps": 0, **options}), X, y, truth


@pytest.mark.parametrize(
    ("text", "dtype", "exact"),
    [
        ("101325 + sin(a)/10", "float32", False),
        ("1000000 + 3*sin(a)", "float32", False),
        ("10**13 + sin(a)", "float64", False),
        ("10**9 + sin(a)", "float64", True),
    ],
)
def test_a_small_signal_is_found_on_a_large_offset(text, dtype, exact):
    result, X, y, _ = search(text, 0, 6, dtype, max_steps=1)
    assert (result.found, result.exact) == (True, exact)
    assert result.expression.has(sympy.sin)
    assert abs(result.predict(X) - y).max() <= np.spacing(y).max()
    assert result.best.relative_error == pytest.approx(result.error / (y - y[0]).std(), rel=1e-5)


def test_an_exponential_far_from_zero_does_not_overflow():
    X = table("a", 2000, 2010, columns=1)[0]
    y = np.exp(-0.37 * (X[:, 0] - 2000.5))
    result = find(X, y, max_steps=0)
    assert result.exact
    np.testing.assert_allclose(result.predict(X), y, rtol=1e-10)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("rows", [40, 8000])
def test_the_tolerance_holds_on_the_whole_table(rows, approximate):
    X, y, _ = table("a*b", rows=rows, noise=0.01)
    unsearched = np.flatnonzero(~np.isin(y, find(X, y, max_steps=0)._held_out[0]))
    assert len(unsearched) == max(rows - 4000, 0)
    y[unsearched[:1] if len(unsearched) else 0] = 1e4
    result = find(X, y, max_steps=0, approximate=approximate, tolerance=0.25)
    assert not result.found
    assert not find(X, y, max_steps=0, approximate=approximate).found
    assert "times y's sd, which is over tolerance" in result.message
    assert np.std(result.best.predict(X) - y) <= y.std() * (1 + 1e-12)


@pytest.mark.parametrize(
    ("text", "low", "high", "options"),
    [
        ("sin(a)", 0, 1e-3, {}),
        ("sin(a)", 0, 1e-6, {}),
        ("sin(a)", 0, 1e-6, {"rows": 12}),
        ("sin(a)", 0, 0.05, {"dtype": "float32"}),
        ("asinh(a)", 0, 1e-4, {}),
        ("a**3/(exp(a) - 1)", 1e-5, 1e-3, {}),
        ("a*b" + GAMMA, 1, [100, 2], {}),
        ("a*b" + GAMMA, 1, [3e4, 2], {}),
        ("299792458**2*b" + GAMMA, 1, [1e5, 2], {}),
        ("1" + GAMMA, 0, 3e4, {}),
        ("tanh(a)", 15, 25, {}),
        ("erf(a)", 1, 1 + 1e-7, {}),
    ],
)
def test_a_narrow_range_gives_no_exact_formula(text, low, high, options):
    result, X, y, _ = search(text, low, high, **options)
    assert not result.exact
    assert "the data's range" in result.message
    if result.found:
        assert RANGE_ONLY in result.message
        assert np.std(result.predict(X) - y) < 0.01 * y.std()


def test_momentum_at_low_speeds_gives_the_law():
    result, *_ = search("a*b" + GAMMA, [-1e7, 0.01], [1e7, 1])
    assert result.exact
    np.testing.assert_allclose(result.predict([[0.8 * 299792458, 3]]), 4 * 299792458, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "low", "high", "options"),
    [
        ("a - a**3/6", -1, 1, {}),
        ("a**5 + a + 1", 0, 100, {}),
        ("100 + 0.39083*a - 5.775e-5*a**2", 0, 100, {}),
        ("1.37*a**3 - 2.11*a**2 + 0.713*a + 4.19", 1, 3, {"dtype": "float32"}),
        ("273.15 + a", 0, 30, {"dtype": "float32"}),
        ("10**6 + 3*a*b", 1, 3, {}),
        ("2*a + 3", 1e6, 1e6 + 10, {}),
        ("1.6e-19*a*b", 1e-9, 1e-8, {"rows": 10}),
    ],
)
def test_a_true_polynomial_is_exact(text, low, high, options):
    result, X, _, truth = search(text, low, high, **options)
    assert result.exact
    assert RANGE_ONLY not in result.message
    want = sympy.lambdify(result.symbols, truth)(*(10.0 * X.T))
    np.testing.assert_allclose(result.predict(10.0 * X), want, rtol=1e-4)


@pytest.mark.parametrize(("lower", "exact"), [(0, True), (1, False)])
def test_two_values_fix_no_curve_but_a_switch_needs_none(lower, exact):
    X = np.floor(table("a", [1, lower], [30, lower + 2])[0])
    result = find(X, 1.3 * X[:, 0] + 2.37 * X[:, 1], max_steps=0)
    assert (result.found, result.exact) == (True, exact)


def test_a_column_of_signs_fixes_no_power():
    X = np.round(table("a", [1, -1], [30, 1])[0])
    result = find(X, X[:, 0] * X[:, 1] ** 3, max_steps=0)
    assert (result.found, result.exact) == (True, False)


def test_noise_leaves_a_formula_that_holds_only_on_the_range():
    X, y, truth = table("a*b", noise=0.01)
    result = find(X, y, max_steps=0)
    assert (result.expression, result.exact) == (truth, False)
    assert RANGE_ONLY in result.message


def term(coefficient, exponent):
    return tree.monomial(1, {0: exponent}, coefficient)


@pytest.mark.parametrize(
    ("formula", "narrow"),
    [
        ((term(1, 1), term(-1 / 6, 3)), (0, 1e-4)),
        ((tree.applied("sinh", (term(1, 1),)),), (0, 1e-4)),
        ((tree.applied("atan", (term(1, -1),)),), (1e-5, 1e-4)),
        ((term(2.1, 0.9999985),), (1, 1 + 1e-5)),
        ((term(1.37, 0), term(-2.11, 1), term(0.713, 2)), (1, 1.0001)),
    ],
    ids=["series", "function", "saturated function", "nearly whole power", "free constants"],
)
@np.errstate(all="ignore")
def test_a_perfect_fit_is_exact_only_on_a_range_that_fixes_its_form(formula, narrow):
    for ends, exact in ((narrow, False), ((0.1, 2), True)):
        x = np.linspace(*ends, 100)[None]
        y = tree.evaluate(formula, x)
        assert exactness.is_exact(formula, refit.Data(x, y, refit.relative_weights(y))) == exact

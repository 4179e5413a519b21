import pickle
import time

import matplotlib
import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot

from kstgp_fast.explain import find_formula
from kstgp_fast.symbolic import exactness, expressions, forms, length, refit, search, tree, verdict

from ..explain.test_explain_figures import assert_readable

SYMBOLS = sympy.symbols("a b c d")


def table(text, low=1.0, high=3.0, columns=2, rows=400, noise=0.0):
    generator = np.random.default_rng(0)
    X, truth = generator.uniform(low, high, (rows, columns)), sympy.sympify(text)
    y = sympy.lambdify(SYMBOLS[:columns], truth)(*X.T)
    return X, y + noise * y.std() * generator.normal(size=rows), truth


def find(X, y, **options):
    names = [symbol.name for symbol in SYMBOLS[: X.shape[1]]]
    return find_formula(X, y, **{"feature_names": names, "random_state": 0, **options})


@pytest.mark.parametrize(
    ("text", "low", "high", "columns"),
    [
        ("4*a + 4*b", -1, 1, 2),
        ("a*b", -2, 2, 3),
        ("sqrt(a*b)/(4*pi*c**2)", 1, 3, 4),
        ("6.674e-11*a*b**1.37", 1e3, 1e5, 2),
        ("(a + b)/(1 + a*b)", 0, 1, 2),
        ("exp(sin(pi*a) + b**2)", -1, 1, 3),
        ("log(a) + cos(3*b)", 1, 3, 2),
        ("a*b*sin(c) + a*d", 1, 5, 4),
        pytest.param("a*tanh(b/c)", 1, 3, 3, marks=pytest.mark.slow),
        ("a*cos(5*b*c)", 1, 3, 3),
        ("a*sinh(2*b)", -2, 2, 2),
        ("a*log(b) - a*log(c) - 3*d", 20, 40, 4),
        ("sin(3*a) + cos(7*a)/2", 0, 6, 1),
    ],
)
def test_a_formula_is_recovered_without_its_useless_columns(text, low, high, columns):
    X, y, truth = table(text, low, high, columns)
    result = find(X, y, max_steps=3)
    assert (result.found, result.exact) == (True, True)
    assert sympy.simplify(result.expression - truth) == 0
    assert expressions.node_count(result.expression) <= expressions.node_count(truth)
    outside = 1.5 * X + 0.1
    want = sympy.lambdify(result.symbols, truth)(*outside.T)
    np.testing.assert_allclose(result.predict(outside), want, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("text", ["a/sqrt(1 - a**2/b**2)", "pi*b*(3 - cos(a))"])
def test_a_formula_has_its_usual_spelling(text):
    X, y, truth = table(text, [1, 4], [3, 9])
    assert find(X, y, max_steps=1).expression == truth


def test_noise_leaves_the_formula_and_shows_in_its_error_and_a_seed_repeats_it():
    X, y, truth = table("a*b**2/2", columns=3, noise=0.02)
    result = find(X, y, max_steps=0)
    assert (result.expression, result.exact) == (truth, False)
    assert result.error == pytest.approx(0.02 * y.std(), rel=0.2)
    lengths, errors = zip(*((c.length, c.error) for c in result.candidates), strict=True)
    assert len(lengths) > 1
    assert (list(lengths), list(errors)) == (sorted(lengths), sorted(errors, reverse=True))
    assert str(find(X, y, max_steps=0)) == str(result)


def test_targets_in_float32_give_the_formula():
    X, y, truth = table("pi*a/b")
    assert find(torch.tensor(X).float(), torch.tensor(y).float(), max_steps=0).expression == truth


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        ("erf(a)", {"columns": 1, "low": 0, "high": 0.5}, "only an approximation"),
        ("a", {"columns": 1, "noise": 1e9}, "than a constant"),
        ("sqrt((7 + a)/(7 - a))", {"columns": 1, "noise": 0.03}, "No formula was found"),
    ],
)
def test_what_only_resembles_the_data_is_not_found(text, options, reason):
    X, y, _ = table(text, **options)
    result = find(X, y, max_steps=0)
    assert (result.found, result.expression) == (False, None)
    assert reason in result.message
    assert np.isfinite(result.best.predict(X)).all()
    for call in (result.latex, lambda: result.predict(X)):
        with pytest.raises(ValueError, match="No formula was found"):
            call()


@pytest.mark.parametrize(("steepness", "exact"), [(3, True), (1e4, False)])
@pytest.mark.parametrize("name", ["Gaussian", "tanh"])
def test_a_spike_on_one_row_or_a_step_between_two_is_not_exact(name, steepness, exact):
    x, form = np.linspace(-1, 1, 101)[None], next(f for f in forms.FORMS if f.name == name)
    line = tree.monomial(1, {0: 1})
    formula = (line, form.build(tree.scaled((line,), steepness)))
    data = refit.Data(x, tree.evaluate(formula, x), np.ones(101))
    with np.errstate(all="ignore"):
        assert (data.error(formula), exactness.is_exact(formula, data)) == (0, exact)


@pytest.mark.parametrize(("power", "doubted"), [(2.0, False), (700.0, True)])
def test_with_noise_a_huge_power_of_a_sum_is_doubted(power, doubted):
    generator = np.random.default_rng(0)
    x, base = generator.uniform(1, 3, (1, 200)), tree.affine((tree.monomial(1, {0: 1}),), 1e-3, 1)
    formula = (tree.applied(tree.PLAIN, base, power),)
    data = refit.Data(x, tree.evaluate(formula, x) + 1e-4 * generator.normal(size=200), x[0] ** 0)
    entry = refit.Entry(formula, data.error(formula), length.length(formula))
    assert ("so flexible" in str(verdict.doubt(entry, entry._replace(error=1e9), data))) == doubted


def test_a_huge_power_is_not_worked_out_exactly():
    power = tree.applied(tree.PLAIN, (tree.monomial(1, {0: 1}, 0.5),), 1e5)
    assert expressions.to_sympy((power,), SYMBOLS[:1]).has(sympy.Float)


def test_an_approximation_can_be_asked_for():
    X, y, _ = table("erf(a)", -2, 2, columns=1)
    result = find(X, y, approximate=True, tolerance=0.02, max_steps=0)
    assert (result.found, result.exact) == (True, False)
    assert np.std(result.predict(X) - y) < 0.02 * y.std()


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (2.5, "5/2"), (-0.12345, "-0.12345")])
def test_a_constant_target_is_its_value(value, text):
    X, *_ = table("a")
    result = find(X, np.full(len(X), value))
    assert float(result.expression) == value
    assert result.message.startswith(f"Found {text}. It is exact")
    assert result.predict(X[:3]).tolist() == [value] * 3


def test_ten_exact_rows_are_enough():
    X, y, truth = table("a*b", rows=10)
    assert find(X, y, time_limit=None).expression == truth


def test_the_time_limit_ends_the_search(monkeypatch):
    (X, y, _), clock = table("a*b", noise=0.01), iter(range(10**6))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(search, "Grower", lambda *_: pytest.fail("the search went on"))
    result = find(X, y, time_limit=30)
    assert (result.timed_out, result.found) == (True, False)
    assert "time limit" in result.message
    assert next(clock) < 50


def test_a_dataframes_names_stay_names(capsys):
    X, y, _ = table("a**2/b", columns=3)
    frame = pd.DataFrame(X, columns=["speed (m/s) $_", "lambda", "E"])
    result = pickle.loads(pickle.dumps(find_formula(frame, pd.Series(y), progress=True)))
    assert "searching" in capsys.readouterr().err
    assert {s.name for s in result.expression.free_symbols} == {"speed (m/s) $_", "lambda"}
    assert result.latex() == r"\frac{\text{speed (m/s) \$\_}^{2}}{\lambda}"
    np.testing.assert_allclose(result.predict(frame.iloc[:, 1::-1].assign(note="text")), y)
    with pytest.raises(ValueError, match="one column named 'lambda'; got 0"):
        result.predict(frame.drop(columns="lambda"))
    assert str(find_formula(X, y).expression) == "x0**2/x1"
    matplotlib.use("agg")
    assert "Symbol('speed (m/s) $_')**2/lambda" in assert_readable(result.plot())
    pyplot.close("all")


@pytest.mark.parametrize(
    ("name", "text", "latex"),
    [
        ("pi", "Symbol('pi')", r"\text{pi}"),
        ("E", "Symbol('E')", "E"),
        ("I", "Symbol('I')", "I"),
        ("e", "e", r"\text{e}"),
        ("sqrt", "Symbol('sqrt')", r"\text{sqrt}"),
        ("maximum", "maximum", "maximum"),
        ("select", "select", "select"),
        ("lambda", "lambda", r"\lambda"),
        ("local", "local", r"\text{local}"),
        ("a-b", "Symbol('a-b')", r"\text{a-b}"),
        ("1.5", "Symbol('1.5')", r"\text{1.5}"),
        ("it's", 'Symbol("it\'s")', r"\text{it's}"),
    ],
)
def test_a_name_is_not_read_as_a_constant_a_function_or_arithmetic(name, text, latex):
    X, y, _ = table("pi*a**2/sqrt(b)", rows=20)
    frame = pd.DataFrame(X, columns=[name, "z"])
    result = pickle.loads(pickle.dumps(find_formula(frame, y, random_state=0)))
    assert [symbol.name for symbol in result.symbols] == [name, "z"]
    assert result.message.startswith(f"Found pi*{text}**2/sqrt(z).")
    assert result.latex() == rf"\frac{{\pi {latex}^{{2}}}}{{\sqrt{{z}}}}"
    np.testing.assert_allclose(result.predict(frame[["z", name]]), y)
    np.testing.assert_allclose(sympy.lambdify(result.symbols, result.expression)(*X.T), y)
    if name in ("pi", "sqrt"):
        assert str(result.expression) == str(result.best)
    else:
        assert result.symbols[0] == sympy.Symbol(name)


def test_a_dataframes_own_names_come_before_the_symbols():
    X, y, _ = table("a/b")
    frame = pd.DataFrame(X, columns=["b", "a"])
    np.testing.assert_allclose(find(frame, y).predict(frame), y)


def changed(values, place, value):
    values = values.copy()
    values[place] = value
    return values


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: find(changed(X, (5, 1), np.nan), y), r"column 'b' .*\(NaN\).* row 5"),
        (lambda X, y: find(X, changed(y, 7, np.nan)), r"column 'y' .*\(NaN\).* row 7"),
        (lambda X, y: find(X, changed(y, 7, np.inf)), "'y' holds infinity"),
        (lambda X, y: find(X, y[1:]), r"y must have shape \(400,\)"),
        (lambda X, y: find(X[:4], y[:4]), "at least 5 different rows.*got 4"),
        (lambda X, y: find(X[:0], y[:0]), "at least 5 different rows.*got 0"),
        (lambda X, y: find(X.round() % 2, y), "at least 5 different rows.*got 4"),
        (lambda X, y: find(X, y, sigma=y[1:]), "sigma must be one number or 400"),
        (lambda X, y: find(X, y, sigma=changed(y, 3, 0)), "sigma must be positive; row 3"),
        (lambda X, y: find(X, y, sigma=np.nan), r"'sigma' .*\(NaN\)"),
        (lambda X, y: find(1e70 * X, y), "column 'a' reaches"),
        (lambda X, y: find_formula(np.tile(X, 26), y), "may have 50 columns"),
        (
            lambda X, y: find_formula(pd.DataFrame({"town": ["x"] * 400}), y),
            "'town' is not numeric",
        ),
        (lambda X, y: find(X, y, feature_names=["a"]), "X needs 2 feature names"),
        (lambda X, y: find(X, y, feature_names=["a", "a"]), "'a' more than once"),
        (lambda X, y: find(X, y, time_limit=0), "time_limit must be positive"),
        (lambda X, y: find(X, y, random_state="seed"), "random_state must be an integer"),
        (lambda X, y: find(X, y).predict(X[:, :1]), r"shape \(rows, 2\)"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*table("a*b")[:2])


# The first two columns are positive, and the third changes sign.
X = np.random.default_rng(0).uniform([0.5, 0.5, -1], [1.5, 1.5, 1], (40, 3)).T
NUMBERS = st.sampled_from([-2.0, -1.0, -0.37, 0.21, 1.0, 2.0])
MONOMIALS = st.builds(
    tree.Term,
    NUMBERS,
    st.tuples(*(st.sampled_from([0.0, 1.0, e]) for e in (-0.5, 1.3, 2.0))),
    st.just(()),
)


def sums(terms):
    return st.lists(terms, min_size=1, max_size=2).map(tuple)


def with_factor(terms):
    def product(term, form, argument, shift):
        return term.times(form.build(tree.affine(argument, 0.1, shift)))

    shifts = st.sampled_from([0.0, 0.6, 5.0])
    return st.builds(product, terms, st.sampled_from(forms.FORMS), sums(terms), shifts)


FORMULAS = sums(st.recursive(MONOMIALS, with_factor, max_leaves=4))


def defined_rows(formula):
    """Leaves out the rows outside the formula's domain, and those near a pole or a kink."""
    values = tree.evaluate(formula, X)
    return X[:, abs(tree.evaluate(formula, X * (1 + 1e-9)) - values) + 1e-10 * abs(values) < 1e-7]


@given(FORMULAS)
@np.errstate(all="ignore")
def test_rewriting_keeps_a_formulas_values(formula):
    x, positive = defined_rows(formula), [True, True, False]
    tidied = tree.tidy(formula, positive)
    expression = expressions.to_sympy(length.shorten(tidied, positive), SYMBOLS[:3])
    if x.size:
        for got in (tree.evaluate(tidied, x), expressions.evaluated(expression, SYMBOLS[:3], x)):
            np.testing.assert_allclose(got, tree.evaluate(formula, x), rtol=1e-7, atol=1e-9)


@given(FORMULAS)
@np.errstate(all="ignore")
def test_the_jacobian_is_the_slope_of_the_formulas_values(formula):
    if (x := defined_rows(formula)).size:
        data = refit.Data(x, x[0], 1 + x[1])
        problem = refit.Problem(formula, data, refit.Free.ALL)
        np.testing.assert_allclose(
            problem.residuals(problem.values), data.residuals(formula), atol=1e-9
        )
        for index, row in zip(problem.free, problem.jacobian(problem.values), strict=True):
            step = 1e-7 * np.eye(len(problem.values))[index]
            up, down = (data.residuals(problem.formula(problem.values + s)) for s in (step, -step))
            np.testing.assert_allclose((up - down) / 2e-7, row, rtol=1e-3, atol=1e-4)


def test_a_negative_column_takes_any_power():
    X, y, truth = table("b*(-a)**(1/3)", [-8, 1], [-1, 2])
    assert find(X, y, max_steps=0).expression == truth


def test_a_series_or_a_curve_through_a_few_levels_does_not_end_the_search():
    X, y, truth = table("a*exp(b)", rows=100)
    X[:, 1] = X[:, 1].round()
    result = find(X, X[:, 0] * np.exp(X[:, 1]), max_steps=0)
    assert result.expression == truth
    assert "b has only 3 values" in result.message
    X, y, _ = table("1/sqrt(1 - a**2/9e16)", 1e3, 3e6, columns=1, rows=100)
    np.testing.assert_allclose(find(X, y, max_steps=2).predict([[2.4e8]]), 5 / 3, rtol=1e-5)


def test_columns_that_are_named_by_numbers_print_as_symbols():
    X = pd.DataFrame(table("a")[0], columns=[3, 2])
    result = find_formula(X, X[3] / X[2], random_state=np.random.RandomState(0))
    assert str(result.expression) == "x3/x2"
    np.testing.assert_allclose(result.predict(X[[2, 3]]), X[3] / X[2])

"""Turns the search's trees into SymPy expressions."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from ..data.columns import Array
from .constants import as_simple, is_simple_exponent
from .tree import PLAIN, Factor, Sum, Term

_MOST_SPELLINGS, _LONGEST_REWRITTEN = 8, 60
_HIGHEST_EXACT_POWER = 100
_HYPERBOLIC = sympy.sinh, sympy.cosh, sympy.tanh


def _coefficient(value: float) -> Any:
    if value.is_integer() and abs(value) < 1e6:
        return sympy.Integer(int(value))
    simple = as_simple(value)
    if simple is None:
        return sympy.Float(value)
    if simple.denominator in (10, 20, 25) and (simple.pi_power, simple.root) == (0, 1):
        return sympy.Float(value)  # 2.3 reads better than 23/10.
    size = sympy.Rational(simple.numerator, simple.denominator) * sympy.pi**simple.pi_power
    return (1 if value > 0 else -1) * sympy.root(size, simple.root)


def _exponent(value: float) -> Any:
    # SymPy would work out a huge whole power of a number digit by digit, for hours.
    is_exact = is_simple_exponent(value) and abs(value) <= _HIGHEST_EXACT_POWER
    return sympy.Rational(round(12 * value), 12) if is_exact else sympy.Float(value)


def _spellings(factor: Factor, symbols: Sequence[Any]) -> list[Any]:
    """Returns equal ways to write a factor. Some have a minus sign that may cancel another."""
    inner, power = to_sympy(factor.argument, symbols), _exponent(factor.power)
    if factor.function == PLAIN:
        return [inner**power, *([(-1, (-inner) ** power)] if factor.power % 2 == 1 else [])]
    if factor.function == "exp" and len(logs := inner.atoms(sympy.log)) == 1:
        (logarithm,) = logs
        if not (exponent := inner / logarithm).has(sympy.log):
            return [logarithm.args[0] ** (exponent * power)]
    level = inner.as_coeff_Add()[0]
    if factor.function == "exp" and level.is_Float:
        # SymPy moves a decimal out of an exponent, where a large one overflows. An integer stays.
        whole = round(float(level))
        return [(sympy.exp(inner - level + whole) * sympy.exp(level - whole)) ** power]
    # SymPy can take seconds to decide whether an expression with a hyperbolic function is real.
    is_quick = not inner.has(*_HYPERBOLIC)
    found = [getattr(sympy, factor.function)(inner, evaluate=is_quick) ** power]
    if is_quick and factor.function == "log" and factor.power == 1 and len(factor.argument) == 1:
        found.append((-1, sympy.log(1 / inner)))
    return found


def _term(term: Term, symbols: Sequence[Any]) -> Any:
    pairs = list(zip(symbols, term.exponents, strict=True))
    parts = [symbol ** _exponent(e) for symbol, e in pairs if abs(e) != 0.5]
    roots = [(symbol, round(2 * e)) for symbol, e in pairs if abs(e) == 0.5]
    sign = -1 if all(e < 0 for _, e in roots) else 1
    parts.append(sympy.sqrt(sympy.Mul(*(symbol ** (sign * e) for symbol, e in roots))) ** sign)
    choices = itertools.product(*(_spellings(factor, symbols) for factor in term.factors))
    products = (
        sympy.Mul(_coefficient(term.coefficient), *parts, *sympy.flatten(factors))
        for factors in itertools.islice(choices, _MOST_SPELLINGS)
    )
    return min(products, key=lambda product: len(str(product)))


def to_sympy(formula: Sum, symbols: Sequence[Any]) -> Any:
    return sympy.Add(*(_term(term, symbols) for term in formula))


def node_count(expression: Any) -> int:
    return sum(1 for _ in sympy.preorder_traversal(expression))


def node_values(expression: Any, values: dict[Any, Any]) -> Any:
    """Evaluates node by node, since lambdify is slow and would put the names into its code."""
    if not expression.args:
        return values[expression] if expression in values else np.float64(expression)
    if expression.is_Piecewise:
        tests = [node_values(test, values) for _, test in expression.args[:-1]]
        *choices, otherwise = (node_values(choice, values) for choice, _ in expression.args)
        return np.select(tests, choices, otherwise)
    operands = (node_values(operand, values) for operand in expression.args)
    if expression.is_Equality:
        return np.equal(*operands)
    if expression.is_Add:
        return sum(operands)
    return _in_numpy(expression.func, len(expression.args))(*operands)


@functools.cache
def _in_numpy(operation: Any, count: int) -> Any:
    operands = sympy.symbols(f"a:{count}")
    return sympy.lambdify(operands, operation(*operands))


def evaluated(expression: Any, symbols: Sequence[Any], x: Array) -> Array:
    """Computes an expression for x of ``(symbols, rows)``. It is NaN where it is not defined."""
    with np.errstate(all="ignore"):
        values = node_values(expression, dict(zip(symbols, x, strict=True)))
    return np.zeros(x.shape[1]) + np.asarray(values, dtype=np.float64)


def fitted_numbers(expression: Any, symbols: Sequence[Any], x: Array) -> tuple[list[float], Array]:
    """Returns the numbers that are not simple, and each row's slopes by their logarithms."""
    nodes = sympy.preorder_traversal(expression, keys=True)
    numbers = [n for n in dict.fromkeys(nodes) if n.is_Number and n and not as_simple(float(n))]
    slopes = np.zeros((len(numbers), x.shape[1]))
    for slope, number in zip(slopes, numbers, strict=True):
        step = 1e-7 * float(number)
        ahead, behind = (
            node_values(
                expression, dict(zip(symbols, x, strict=True)) | {number: float(number) + s}
            )
            for s in (step, -step)
        )
        slope[:] = (ahead - behind) / 2e-7
    return [*map(float, numbers)], slopes


def shortest_form(expression: Any, symbols: Sequence[Any], x: Array) -> Any:
    """Returns the shortest of SymPy's rewritings that has the same values on the rows."""
    if node_count(expression) > _LONGEST_REWRITTEN:
        return expression
    # A column's sign can undo a root of a square, and two terms beside a kink may be a Min or Max.
    signs = {
        s: int(np.sign(c[0]))
        for s, c in zip(symbols, x, strict=True)
        if c[0] and not np.ptp(np.sign(c))
    }
    signed = {symbol: sign * sympy.Dummy(positive=True) for symbol, sign in signs.items()}
    back = {signs[symbol] * value: signs[symbol] * symbol for symbol, value in signed.items()}
    forms = [sympy.together(expression)]
    for kink in sorted(expression.atoms(sympy.Abs), key=str):
        first, *others = sympy.Add.make_args(kink.args[0])
        a, b = first, -sympy.Add(*others)
        for size in (
            a + b - 2 * sympy.Min(a, b, evaluate=False),
            2 * sympy.Max(a, b, evaluate=False) - a - b,
        ):
            forms.append(sympy.expand_mul(expression.xreplace({kink: size})))
    # Factoring takes each root or function for a variable, and each decimal for a fraction.
    if not expression.has(sympy.Float):
        forms.append(sympy.factor(expression, deep=True))
    if not expression.has(*_HYPERBOLIC):
        forms += [form.xreplace(signed).xreplace(back) for form in (expression, *forms)]
    # Factoring may split Euler's number off an exponential, and a column may have its name.
    forms = [form for form in forms if not form.has(sympy.E)]
    values = evaluated(expression, symbols, x)
    allowed = np.minimum(1e-12 * abs(values) + 1e-13 * abs(values).max(), 1e-9 * values.std())
    for form in sorted(forms, key=node_count):
        is_shorter = node_count(form) < node_count(expression) - 1
        if is_shorter and (abs(evaluated(form, symbols, x) - values) <= allowed).all():
            return form
    return expression

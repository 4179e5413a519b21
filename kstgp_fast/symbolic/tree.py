"""The search holds a formula as a small tree of tuples, which is far quicker to edit than SymPy's.

A formula is a Sum of Terms. A Term is a coefficient times a power of each column times Factors, and
a Factor is a power of a function of another Sum.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..data.columns import Array
from .constants import clean_coefficient, clean_exponent


class Function(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array | float]  # It takes the argument and the value.


PLAIN = "plain"  # This function is the identity. Only its power may be a fraction.
FUNCTIONS = {
    PLAIN: Function(lambda z: z, lambda z, v: 1.0),
    "exp": Function(np.exp, lambda z, v: v),
    "log": Function(np.log, lambda z, v: 1 / z),
    "sin": Function(np.sin, lambda z, v: np.cos(z)),
    "cos": Function(np.cos, lambda z, v: -np.sin(z)),
    "tan": Function(np.tan, lambda z, v: 1 + v * v),
    "tanh": Function(np.tanh, lambda z, v: 1 - v * v),
    "sinh": Function(np.sinh, lambda z, v: np.cosh(z)),
    "cosh": Function(np.cosh, lambda z, v: np.sinh(z)),
    "asin": Function(np.arcsin, lambda z, v: (1 - z * z) ** -0.5),
    "atan": Function(np.arctan, lambda z, v: 1 / (1 + z * z)),
    "Abs": Function(np.abs, lambda z, v: np.sign(z)),
}


class Factor(NamedTuple):
    function: str
    argument: "Sum"
    power: float = 1.0


class Term(NamedTuple):
    coefficient: float
    exponents: tuple[float, ...]  # There is one for each column.
    factors: tuple[Factor, ...] = ()

    @property
    def is_constant(self) -> bool:
        return not (self.factors or any(self.exponents))

    def times(self, other: "Term") -> "Term":
        exponents = tuple(a + b for a, b in zip(self.exponents, other.exponents, strict=True))
        return Term(self.coefficient * other.coefficient, exponents, self.factors + other.factors)

    def power(self, exponent: float) -> "Term":
        """Returns a power of the term's monomial, without its coefficient and its factors."""
        return Term(1.0, tuple(e * exponent + 0.0 for e in self.exponents))


Sum = tuple[Term, ...]


def constant(value: float, columns: int) -> Term:
    return Term(float(value), (0.0,) * columns)


def monomial(columns: int, exponents: dict[int, float], coefficient: float = 1.0) -> Term:
    return Term(coefficient, tuple(float(exponents.get(index, 0)) for index in range(columns)))


def applied(function: str, argument: Sum, power: float = 1.0) -> Term:
    return Term(1.0, (0.0,) * len(argument[0].exponents), (Factor(function, argument, power),))


def scaled(terms: Sum, scale: float) -> Sum:
    return tuple(term._replace(coefficient=term.coefficient * float(scale)) for term in terms)


def affine(terms: Sum, scale: float, shift: float) -> Sum:
    return scaled(terms, scale) + ((constant(shift, len(terms[0].exponents)),) if shift else ())


def all_terms(terms: Sum) -> Iterator[Term]:
    """Yields each term before the terms inside it."""
    for term in terms:
        yield term
        for factor in term.factors:
            yield from all_terms(factor.argument)


def mapped(terms: Sum, change: Callable[[Term], Term]) -> Sum:
    """Applies a change to every term, in the order of `all_terms`."""

    def changed(term: Term) -> Term:
        term = change(term)
        factors = (f._replace(argument=mapped(f.argument, change)) for f in term.factors)
        return term._replace(factors=tuple(factors))

    return tuple(map(changed, terms))


def used_columns(terms: Sum) -> set[int]:
    return {index for term in all_terms(terms) for index, e in enumerate(term.exponents) if e}


def outline(formula: Sum) -> tuple[object, ...]:
    """Returns what two formulas share if they differ only in the last digits of their constants."""
    return tuple(
        sorted(
            (
                tuple(round(e, 1) + 0.0 for e in term.exponents),
                tuple(sorted((f.function, round(f.power, 1)) for f in term.factors)),
            )
            for term in all_terms(formula)
        )
    )


def evaluate(terms: Sum, x: Array) -> Array:
    """Computes a formula for x of ``(columns, rows)``."""
    total = np.zeros(x.shape[1:])
    for coefficient, exponents, factors in terms:
        value: Array | float = coefficient
        for column, exponent in zip(x, exponents, strict=True):
            if exponent:
                value = value * column**exponent
        for function, argument, power in factors:
            value = value * FUNCTIONS[function].value(evaluate(argument, x)) ** power
        total += value
    return total


def real_power(base: float, exponent: float) -> float:
    """Gives infinity or NaN where Python's own power would raise or turn complex."""
    return float(np.float64(base) ** exponent)


def moved_out(factor: Factor, common: Term) -> Term:
    """Rewrites a plain factor or an Abs with a monomial taken out of its sum, in front of it."""
    inverse = Term(real_power(common.coefficient, -1), tuple(-e for e in common.exponents))
    return Term(
        real_power(common.coefficient, factor.power),
        tuple(e * factor.power for e in common.exponents),
        (factor._replace(argument=tuple(cleaned(t.times(inverse)) for t in factor.argument)),),
    )


def cleaned(term: Term) -> Term:
    exponents = tuple(clean_exponent(e) if e else 0.0 for e in term.exponents)
    return Term(clean_coefficient(term.coefficient), exponents, term.factors)


def tidy(terms: Sum, positive: Sequence[bool]) -> Sum:
    """Returns the same function with like parts merged and no constant that another can absorb.

    A plain factor's sum then begins with a coefficient of 1 or -1. `positive` marks the columns
    that may move in and out of roots.
    """
    merged: dict[tuple[tuple[float, ...], tuple[Factor, ...]], float] = {}
    for term in terms:
        if term.coefficient:
            for part in _tidy_term(term, positive):
                key = part.exponents, part.factors
                merged[key] = merged.get(key, 0.0) + part.coefficient
    return tuple(Term(clean_coefficient(c), *key) for key, c in merged.items() if c)


def _tidy_term(term: Term, positive: Sequence[bool]) -> Sum:
    if not term.factors:
        return (cleaned(term),)
    whole = term._replace(factors=())
    for function, argument, power in term.factors:
        if power := clean_exponent(power):
            whole = whole.times(_tidy_factor(function, tidy(argument, positive), power, positive))
    powers: dict[tuple[str, Sum], float] = {}
    exponent: Sum = ()
    for function, argument, power in whole.factors:
        if function == "exp":
            exponent += scaled(argument, power)
        else:
            powers[function, argument] = powers.get((function, argument), 0.0) + power
    factors = [Factor(*key, power) for key, power in powers.items() if power]
    factors += [Factor("exp", exponent)] if exponent else []
    if len(factors) == 1 and factors[0].function == PLAIN and factors[0].power == 1:
        return tuple(cleaned(whole._replace(factors=()).times(t)) for t in factors[0].argument)
    return (cleaned(whole._replace(factors=tuple(sorted(factors)))),)


def _tidy_factor(function: str, argument: Sum, power: float, positive: Sequence[bool]) -> Term:
    columns = len(positive)
    level = sum(term.coefficient for term in argument if term.is_constant)
    varying = tuple(term for term in argument if not term.is_constant)
    if not varying:
        value = FUNCTIONS[function].value(np.array(float(level)))
        return constant(real_power(float(value), power), columns)
    first = argument[0]
    is_positive = len(argument) == 1 and first.coefficient > 0 and not first.factors
    is_positive = is_positive and all(positive[index] for index in used_columns(argument))
    if function == PLAIN:
        if len(argument) == 1 and (power.is_integer() or is_positive):
            factors = tuple(f._replace(power=f.power * power) for f in first.factors)
            exponents = tuple(e * power for e in first.exponents)
            return Term(real_power(first.coefficient, power), exponents, factors)
        if len(argument) == 1 and (root := _root_of_power(first, power, positive)):
            return root
        argument = tuple(sorted(argument, key=lambda t: (len(t.factors), not t.is_constant)))
        lead = argument[0]
        common = Term(
            lead.coefficient if power.is_integer() else abs(lead.coefficient),
            tuple(e * movable for e, movable in zip(lead.exponents, positive, strict=True)),
        )
        return moved_out(Factor(PLAIN, argument, power), common)
    if function == "exp":
        return _tidy_exponential(scaled(argument, power), positive)
    if function in ("sin", "cos") and math.isfinite(level):
        quarters = round(level / (math.pi / 2))
        phase = level - quarters * math.pi / 2
        quarters += function == "cos"
        wave = applied(("sin", "cos")[quarters % 2], affine(varying, 1, phase), power)
        return wave._replace(coefficient=real_power(-1, power) if quarters % 4 > 1 else 1.0)
    if function == "log" and is_positive:
        largest = max(first.exponents, key=abs)
        root = Term(
            real_power(first.coefficient, 1 / largest), tuple(e / largest for e in first.exponents)
        )
        logarithm = applied("log", (cleaned(root),), power)
        return logarithm._replace(coefficient=real_power(largest, power))
    return applied(function, argument, power)


def _root_of_power(term: Term, power: float, positive: Sequence[bool]) -> Term | None:
    """Merges a root with an odd power of a sum, whose sign must then be the coefficient's."""
    if [f.function for f in term.factors] != [PLAIN] or term.factors[0].power % 2 != 1:
        return None
    if not all(positive[index] for index, exponent in enumerate(term.exponents) if exponent):
        return None
    ((_, base, odd),), size = term.factors, abs(term.coefficient)
    front = Term(real_power(size, power), tuple(e * power for e in term.exponents))
    return front.times(applied(PLAIN, scaled(base, term.coefficient / size), odd * power))


def _tidy_exponential(argument: Sum, positive: Sequence[bool]) -> Term:
    """Turns the constants and the logarithms of an exponent into a coefficient and powers."""
    whole, rest = constant(1, len(positive)), []
    for term in argument:
        kinds = [(factor.function, factor.power) for factor in term.factors]
        if term.is_constant and abs(term.coefficient) < 100:
            whole = whole._replace(coefficient=whole.coefficient * math.exp(term.coefficient))
        elif kinds == [("log", 1)] and not any(term.exponents):
            base = term.factors[0].argument
            whole = whole.times(_tidy_factor(PLAIN, base, term.coefficient, positive))
        else:
            rest.append(term)
    return whole.times(applied("exp", tuple(rest))) if rest else whole

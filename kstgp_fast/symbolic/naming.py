"""Finds the form of the library that best describes one curve."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data.columns import Array
from .forms import FORMS, atoms, simple_arguments
from .growth import directions
from .length import length, score
from .refit import Data, Fitted, Free, refit
from .rounding import round_constants
from .tree import (
    PLAIN,
    Sum,
    Term,
    affine,
    all_terms,
    applied,
    constant,
    evaluate,
    mapped,
    monomial,
    used_columns,
)

_SAMPLES = 64
# A curve's misfit is smooth, not noise. It counts as only this many rows, so that a form with more
# constants must fit much better to be chosen.
_EVIDENCE = 8
_FITTED_FORMS, _ROUNDED_FORMS = 7, 2
_COMMON_FORMS = ("exponential", "logarithm", "sine", "reciprocal")
_LONG_CURVE = 12  # symbols
_POLYNOMIALS = ("line", "parabola", "cubic")


class Named(NamedTuple):
    name: str
    formula: Sum  # in one column


def name_curve(x: Array, y: Array, precision: float) -> Named:
    """Names the curve through these points. Errors under `precision` of its sd count as equal."""
    ranks = np.linspace(0, len(x) - 1, min(len(x), _SAMPLES)).round().astype(int)
    picks = np.argsort(x, kind="stable")[ranks]
    x, y = x[picks], y[picks]
    if y.std() <= 1e-12 * abs(y).max() or x[0] == x[-1]:
        return Named("constant", (constant(y.mean(), 1),))
    data = Data(x[None], y, np.full(len(y), 1 / y.std()), precision)
    starts: list[tuple[str, Sum]] = []
    for degree, name in enumerate(_POLYNOMIALS[: len(np.unique(x)) - 1], 1):
        fitted = np.polynomial.Polynomial.fit(x, y, degree, full=True)[0].convert().coef.tolist()
        starts.append((name, tuple(monomial(1, {0: e}, c.real) for e, c in enumerate(fitted))))

    def start(term: Term, values: Array) -> Sum:
        scale = np.cov(values, y)[0, 1] / values.var(ddof=1)
        return affine((term,), scale, y.mean() - scale * values.mean())

    if x[0] > 0:  # The exponents are not simple, so the fit moves them.
        starts += [("power", start(monomial(1, {0: e}), x**e)) for e in (-1.1, 1.6)]
    library = atoms(list(simple_arguments(data))[:1], data)
    level = np.full((1, len(y)), len(y) ** -0.5)
    gains, _ = library.screen(np.ones(len(y)), y.mean() - y, level)
    best = library.best(gains, 2 * len(FORMS))
    # The commonest forms are always fitted, since the grid of starts can be unlucky for them.
    common = [index for index in best if library.name(index) in _COMMON_FORMS]
    for index in dict.fromkeys(common + best[:_FITTED_FORMS]):
        starts.append((library.name(index), start(library.term(index), library.values[index])))

    def worth(pair: tuple[str, Fitted]) -> float:
        return score(pair[1].error, length(pair[1].formula), _EVIDENCE)

    fits = [(name, refit(formula, data, Free.COEFFICIENTS, 15)) for name, formula in starts]
    # A logarithm is one rounding away from a start, where a power can only approach it.
    shortlist = sorted(fits, key=worth)[:_ROUNDED_FORMS]
    shortlist += [pair for pair in fits if pair[0] == "logarithm" and pair not in shortlist]
    rounded = [(name, round_constants(fit, data, _EVIDENCE)) for name, fit in shortlist]
    # Where no form fits well, rounding leaves a constant, which says less than the best of them.
    name, found = min([p for p in rounded if used_columns(p[1].formula)] or shortlist, key=worth)
    return Named(_label(name, found.formula), found.formula)


def _label(start: str, formula: Sum) -> str:
    """Corrects the name of a start whose exponents the fit or the rounding has changed."""
    factors = [factor for term in formula for factor in term.factors]
    exponents = {term.exponents[0] for term in formula}
    if not factors:
        is_polynomial = exponents <= {0, 1, 2, 3}
        return (
            ("constant", *_POLYNOMIALS)[int(max(exponents, default=0))]
            if is_polynomial
            else "power"
        )
    if start == "exponential less 1":  # A curve has a level of its own, which takes in the 1.
        return "exponential"
    powers = {"square": 2, "reciprocal": -1, "root": 0.5}
    return "power" if powers.get(start, factors[0].power) != factors[0].power else start


def in_terms_of(curve: Sum, direction: Term) -> Sum:
    """Puts a monomial in the place of a named curve's one column."""
    return mapped(curve, lambda t: t._replace(exponents=direction.power(t.exponents[0]).exponents))


def _separated(term: Term, direction: Term) -> tuple[Term, Term]:
    """Splits a term into the part that depends on the monomial alone, and the rest."""
    axis = np.array(direction.exponents)

    def across(term: Term) -> tuple[float, ...]:
        rest = term.exponents - axis * (term.exponents @ axis) / (axis @ axis)
        return tuple((rest.round(1) + 0.0).tolist())

    own = tuple(f for f in term.factors if not any(any(across(t)) for t in all_terms(f.argument)))
    rest = Term(1.0, across(term), tuple(factor for factor in term.factors if factor not in own))
    return term._replace(factors=own).times(rest.power(-1)), rest


def renamed(formula: Sum, data: Data) -> Iterator[Sum]:
    """Yields the formula with a name in place of a long curve of one column or one monomial.

    Growth can imitate a function that it missed by a series, which is then an accurate curve.
    """
    columns = [monomial(data.columns, {index: 1}) for index in sorted(used_columns(formula))]
    for direction in dict.fromkeys(directions(formula) + columns):
        pairs = [_separated(term, direction) for term in formula]
        for rest in dict.fromkeys(rest for _, rest in pairs):
            curve = tuple(own for own, other in pairs if other == rest)
            x, values = evaluate((direction,), data.x), evaluate(curve, data.x)
            if length(curve) > _LONG_CURVE and np.isfinite(x + values).all():
                name = name_curve(x, values, 1e-3).formula or (constant(0, 1),)
                kept = (t for t, (_, other) in zip(formula, pairs, strict=True) if other != rest)
                yield (*kept, rest.times(applied(PLAIN, in_terms_of(name, direction))))

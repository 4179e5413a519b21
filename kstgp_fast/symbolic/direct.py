"""Starts that a linear fit gives at once: power laws, sparse polynomials and their ratios."""

import functools
import itertools
import math
from collections.abc import Container, Iterator

import numpy as np

from ..data.columns import Array
from .forms import log_slopes, power_law
from .length import length, score
from .networks import inverted
from .refit import Data
from .tree import PLAIN, Sum, Term, affine, all_terms, applied, evaluate, monomial, scaled

_MOST_DEGREE, _MOST_CANDIDATES, _MOST_TERMS = 9, 210, 16
_MOST_LOG_DEGREE = 3  # Beyond it, a column's powers and its logarithm's are too much alike.
_POLYNOMIAL_OUTERS = ((PLAIN, 1), (PLAIN, 0.5), ("exp", 1))
_CORRECTIONS = tuple((PLAIN, power) for power in (1, 0.5, -1, -0.5))
_MOST_PAIRED, _CLEARLY_WHOLE = 10, (0.05, 0.1, 0.2)
_SIGNIFICANT = 4.0  # A polynomial keeps the terms that lie this many standard errors from zero.


def _columns(data: Data) -> list[Term]:
    return [monomial(data.columns, {index: 1}) for index in np.flatnonzero(data.active).tolist()]


def _logarithms(data: Data) -> list[Term]:
    return [applied("log", (t,)) for t in _columns(data) if data.positive[t.exponents.index(1)]]


def _monomials(
    data: Data, bases: list[Term], most_degree: int, copies: int = 1
) -> Iterator[tuple[list[Term], Array]]:
    """Yields the bases' products up to each degree with their values, while few enough."""
    most = min(_MOST_CANDIDATES, int(0.7 * data.rows)) // copies
    terms = [monomial(data.columns, {})]
    for degree in range(1, most_degree + 1):
        if math.comb(len(bases) + degree, degree) > most:
            return
        products = itertools.combinations_with_replacement(bases, degree)
        terms = terms + [functools.reduce(Term.times, product) for product in products]
        values = np.array([evaluate((term,), data.x) for term in terms])
        if not ((sizes := abs(values).max(1)) < 1e100).all() or sizes.min() < 1e-100:
            return
        yield terms, values


def _sparse_fit(design: Array, targets: Array, floor: float) -> tuple[Array, float]:
    """Returns the coefficients, with zeros for those that are not significant, and the error."""
    norms = np.linalg.norm(design, axis=1) + 1e-300
    inverse = np.linalg.pinv(design / norms[:, None], 1e-13) / norms
    values = targets @ inverse
    values += (targets - values @ design) @ inverse  # This wins back what the inverse rounded away.
    error = np.linalg.norm(values @ design - targets) / math.sqrt(len(targets) - len(design))
    error = max(float(error), floor)
    return values * (abs(values) > _SIGNIFICANT * error * np.linalg.norm(inverse, axis=0)), error


def _with_coefficients(terms: list[Term], values: Array) -> Sum:
    return tuple(
        t._replace(coefficient=c) for t, c in zip(terms, values.tolist(), strict=True) if c
    )


def _polynomial(data: Data, logarithms: bool = False) -> Sum:
    """Returns the significant terms at the lowest degree that no higher one clearly beats."""
    bases = _columns(data) + (_logarithms(data) if logarithms else [])
    best: Sum = ()
    lowest = math.inf
    for terms, values in _monomials(data, bases, _MOST_LOG_DEGREE if logarithms else _MOST_DEGREE):
        found, error = _sparse_fit(values * data.weights, data.y * data.weights, data.floor)
        if error < lowest / 1.3:
            best, lowest = _with_coefficients(terms, found), error
        if error <= data.floor:
            return best
    # Growth imitates a logarithm by powers near zero. Only an exact fit is worth its many terms.
    return () if logarithms else best


def _ratio(data: Data) -> Sum:
    """Returns the ratio P / Q of lowest degree that fits exactly. P = y Q is linear in both."""
    for terms, values in _monomials(data, _columns(data), _MOST_DEGREE, copies=2):
        design = np.vstack([values, -data.y * values]) * data.weights
        norms = np.linalg.norm(design, axis=1) + 1e-300
        axes, sizes, _ = np.linalg.svd(design / norms[:, None], full_matrices=False)
        if sizes[-1] < 10 * data.floor:
            found = axes[:, -1] * (abs(axes[:, -1]) > 100 * data.floor / sizes[-2]) / norms
            above, below = (_with_coefficients(terms, half) for half in np.split(found, 2))
            return (
                (applied(PLAIN, above).times(applied(PLAIN, below, -1.0)),)
                if above and below
                else ()
            )
    return ()


def simplest_laws(data: Data) -> Iterator[Sum]:
    """Yields a power law, a line, a sum of logarithms and an exponential, in all the columns."""

    def linear(bases: list[Term], rows: Data) -> Sum:
        terms = [monomial(data.columns, {}), *bases]
        design = np.array([evaluate((term,), rows.x) for term in terms]) * rows.weights
        norms = np.linalg.norm(design, axis=1) + 1e-300
        values = np.linalg.lstsq(design.T / norms, rows.y * rows.weights)[0] / norms
        return _with_coefficients(terms, values)

    columns = _columns(data)
    yield power_law(data)
    yield linear(columns, data)
    yield (logarithms := linear(_logarithms(data), data))
    if len(logarithms) > 2:  # The target may be the logarithm of a law.
        inside = [t.factors[0].argument[0].exponents for t in logarithms if t.factors]
        slopes = np.array([t.coefficient for t in logarithms if t.factors]) @ inside
        for largest in (1, 2, 3):
            exponents = np.round(largest * slopes / abs(slopes).max()) + 0.0
            yield linear([applied("log", (Term(1.0, tuple(exponents.tolist())),))], data)
    for outer, sign, inner in inverted(data):
        if outer.function == "exp" and (exponent := linear(columns, inner)):
            yield outer.around(exponent, sign)


def _divided(data: Data, term: Term) -> Data:
    values = evaluate((term,), data.x)
    return data.aimed(data.y / values, data.weights * abs(values))


def _with_extreme(data: Data) -> Iterator[Sum]:
    """Yields power laws times the smaller or the larger of two columns.

    Twice that is ``a + b -+ |a - b|``, whose constants the fit can move like any others.
    """
    for a, b in itertools.combinations(_columns(data)[:_MOST_PAIRED], 2):
        difference = a, *scaled((b,), -1)
        for sign in (-1, 1) if np.ptp(np.sign(evaluate(difference, data.x))) else ():
            extreme = applied(PLAIN, (a, b, *scaled((applied("Abs", difference),), sign)))
            if np.isfinite((rest := _divided(data, extreme)).y).all():
                yield (power_law(rest)[0].times(extreme),)


def _polynomials_inside(data: Data, outers: Container[tuple[str, float]]) -> Iterator[Sum]:
    for outer, sign, inner in inverted(data):
        if (outer.function, outer.power) in outers:
            for terms in (_polynomial(inner), _ratio(inner), _polynomial(inner, logarithms=True)):
                if 0 < len(list(all_terms(terms))) <= _MOST_TERMS:
                    yield outer.around(terms, sign)


def _corrected_power_laws(data: Data) -> Iterator[Sum]:
    """Yields whole powers of the columns times a root or a reciprocal of a polynomial.

    Growth would follow the series of a small correction, such as the Lorentz factor at low speeds.
    A column whose power is clearly whole may need no more, which leaves room for higher degrees.
    """
    exponents = log_slopes(data)
    whole = exponents.round() + 0.0
    distances = np.where(whole, abs(exponents - whole), np.inf)
    masks = [distances < limit for limit in _CLEARLY_WHOLE]
    # The columns of a denominator's sum can seem to have whole powers too.
    clear = dict.fromkeys(map(tuple, [*masks, masks[-1] & (whole > 0)]))
    choices = [(whole * mask, data.active & ~np.array(mask)) for mask in clear if any(mask)]
    for powers, active in [(whole, data.active), *choices]:
        rest = _divided(data, lead := Term(1.0, tuple((powers + 0.0).tolist())))
        rest.active = active
        if active.any():
            yield from ((lead.times(*term),) for term in _polynomials_inside(rest, _CORRECTIONS))


def _raised_power_laws(data: Data) -> Iterator[Sum]:
    """Yields known curves around a power law, alone or on a level to which it fades."""
    for outer, sign, inner in inverted(data):
        for level in (0, inner.y.min(), inner.y.max()):
            law = power_law(inner.aimed(inner.y - level, inner.weights))
            yield outer.around(affine(law, 1, level), sign)


def direct_starts(data: Data) -> Iterator[Sum]:
    def worth(formula: Sum) -> float:
        return score(max(data.error(formula), data.floor), length(formula), data.rows)

    yield (law := power_law(data))
    yield from _polynomials_inside(data, _POLYNOMIAL_OUTERS)
    for kind in (_with_extreme, _corrected_power_laws, _raised_power_laws):
        if data.error(best := min(kind(data), key=worth, default=law)) < data.error(law) / 2:
            yield best

"""Decides whether a formula that leaves only rounding errors is exact.

On a narrow range many functions agree to the last bit: a series that was cut off, or any curve with
a few free constants. So a formula is exact only if the rows would have shown the ways in which such
a stand-in departs from its law. Otherwise it holds on the data's range alone.
"""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from ..data.columns import Array
from . import verdict
from .constants import is_simple_exponent
from .refit import EXACT, Data, Free, Problem, root_mean_square, spread, storage_type
from .tree import FUNCTIONS, PLAIN, Function, Sum, Term, all_terms, evaluate, mapped, used_columns

_EXACT_SHARE = 1e-4  # An exact formula's error is at most this share of y's sd.
_FLOAT32 = 3e-7  # A float32 result of several operations is off by about this share.
_LAST_BITS = 3e-15  # No approximation of a few constants has a relative error this small.
_ONE_ROUNDING, _SEVERAL_ROUNDINGS = 1 / 3, 4.0  # in units of the last place
# A next term must be this many times the rounding errors, since its size is only a rough guess.
_VISIBLE = 12.0
_ABOVE_NOISE = 3.0  # With noise, it must be this many standard errors of all rows together.
# Of the many forms that the search tries, some follow a curve for a few more digits by chance. So
# this share of y's digits must confirm what the constants could not have fitted.
_CONFIRMING_DIGITS = 1 / 3
_MINOR = 0.5  # A term with a larger share of its sum leads it, and is no correction.
_POWER_LIKE = (PLAIN, "Abs", "log")  # These look the same at every scale.
_BOUNDED = ("sin", "cos", "tanh", "atan")


def _precision(y: Array) -> float:
    return float(np.finfo(storage_type(y)).eps)


def error_floor(y: Array, weights: Array) -> float:
    """Returns the relative error under which all errors count as equal.

    It allows for the rounding of many operations. That allowance shrinks with y's sd where y has a
    large offset, or it would swallow the signal.
    """
    share = spread(y) * float(np.median(weights))
    allowance = _FLOAT32 if storage_type(y) is np.float32 else EXACT
    allowance = max(allowance * min(1, 10 * share), _precision(y))
    return min(allowance, _EXACT_SHARE / 3 * share)


def leaves_only_rounding(formula: Sum, data: Data) -> bool:
    """Returns whether the errors are as small as rounding errors, and negligible beside y's sd.

    A series with many constants can come that close too, but its residuals are then smooth.
    """
    error = data.error(formula)
    if error > 3 * data.floor or data.error_in_units(formula) > _EXACT_SHARE * spread(data.y):
        return False
    return verdict.is_supported(formula, data) and (
        error < max(_LAST_BITS, _precision(data.y))
        or verdict.free_constants(formula) <= 2
        or verdict.looks_like_noise(formula, data)
    )


def is_exact(formula: Sum, data: Data) -> bool:
    """Returns whether the formula leaves only rounding errors, and the rows fix its form."""
    return leaves_only_rounding(formula, data) and weakness(formula, data) is None


def weakness(formula: Sum, data: Data) -> Literal["errors", "series", "range"] | None:
    """Says what keeps a formula that leaves only rounding errors from being exact."""
    # From here on, each row's unit is the error of rounding y and each term of the formula once.
    effects = _effects(formula, data) / data.weights
    sizes = np.hypot(np.linalg.norm(effects, axis=0), data.y)
    rows = data.subset(sizes > 0)
    precision = _precision(data.y)
    rows.weights = 1 / (precision * sizes[sizes > 0])
    effects = effects[:, sizes > 0] * rows.weights

    # A simple constant cannot make up for a series' next term and stay simple.
    free_constants = _span(Problem(formula, rows, Free.UNROUNDED))
    residuals = _beyond(free_constants, rows.residuals(formula))
    noise = max(root_mean_square(residuals), _ONE_ROUNDING)

    def all_show(departures: Iterator[Array], span: Array, margin: float) -> bool:
        return all(root_mean_square(_beyond(span, each)) > margin * noise for each in departures)

    if not all_show(
        _next_terms(formula, iter(effects), rows, _is_bounded), free_constants, _VISIBLE
    ):
        return "series"
    if rows.rows < verdict.MANY_ROWS and noise > _SEVERAL_ROUNDINGS:
        return "errors"
    # Equal residuals must stay equal, or the projection's smooth trace would decide their ranks.
    if noise > _ONE_ROUNDING and not verdict.is_random(residuals.round(1), formula, rows):
        return "errors"
    all_constants = _span(Problem(mapped(formula, _unrounded), rows, Free.COEFFICIENTS))
    is_fixed = all_show(
        _bends(formula, effects, rows), all_constants, precision**-_CONFIRMING_DIGITS
    )
    return None if is_fixed else "range"


def noise_hides_series(formula: Sum, data: Data) -> bool:
    """Returns whether a part is so slight a correction that the noise would hide its next term.

    ``1 + z``, ``exp(z)`` and ``1 / (1 - z)`` then fit alike. A sum is a series in that way only
    where a term has all the columns of the leading one, so a line or a power law never is.
    """
    if len(formula) == 1 and not formula[0].factors:
        return False
    lead = max(formula, key=lambda term: np.median(abs(evaluate((term,), data.x))))
    # Beside a free constant a power may be whole by chance, and so helps to make up for the term.
    free = Free.COEFFICIENTS if verdict.inner_constants(formula) else Free.UNROUNDED
    columns, span = used_columns((lead,)), _span(Problem(formula, data, free))
    effects = iter(_effects(formula, data))
    terms = _next_terms(formula, effects, data, lambda t: not set() < columns <= used_columns((t,)))
    least = _ABOVE_NOISE * data.error(formula)
    return any(np.linalg.norm(_beyond(span, term)) < least for term in terms)


def _effects(formula: Sum, data: Data) -> Array:
    """Returns the slope of the residuals by the logarithm of each term, in `all_terms`' order."""
    problem = Problem(formula, data, Free.COEFFICIENTS)
    problem.jacobian(problem.values)
    values = [evaluate((term,), data.x) for term in problem.terms]
    return np.nan_to_num(problem.pulls * values, posinf=0, neginf=0)


def _span(problem: Problem) -> Array:
    """Returns orthonormal columns for the directions in which the constants move the residuals."""
    return np.linalg.qr(problem.jacobian(problem.values).T)[0]


def _unrounded(term: Term) -> Term:
    """Nudges thirds and quarters, which frees them. A fitted exponent is often near one."""
    return term._replace(exponents=tuple(e + 1e-9 * bool(2 * e % 1) for e in term.exponents))


def _beyond(span: Array, change: Array) -> Array:
    """Returns what is left of a change to the residuals once the constants have made up for it."""
    return change - span @ (span.T @ change)


def _next_terms(
    terms: Sum, effects: Iterator[Array], data: Data, is_apart: Callable[[Term], bool]
) -> Iterator[Array]:
    """Yields the effect of the term that would come next if a part were the start of a series.

    After a term that is the share s of its sum comes one of about s squared, unless it stands
    apart from the others.
    """
    values = np.array([evaluate((term,), data.x) for term in terms])
    shares = np.nan_to_num(abs(values) / np.linalg.norm(values, axis=0))
    for term, share in zip(terms, shares, strict=True):
        effect = next(effects)
        if np.median(share) < _MINOR and not is_apart(term):
            yield effect * share
        for exponent, logs in zip(term.exponents, data.logs, strict=True):
            # An exponent that is nearly whole imitates a small term beside the whole power.
            if not is_simple_exponent(exponent):
                yield effect * (exponent - round(exponent)) * (logs - logs.mean()) ** 2
        for function, argument, _ in term.factors:
            if function not in _POWER_LIKE:
                yield effect * _next_share(FUNCTIONS[function], evaluate(argument, data.x))
            yield from _next_terms(argument, effects, data, lambda term: False)


def _next_share(function: Function, z: Array) -> Array:
    """Returns the next term of a function's series on these arguments, as a share of its value.

    That is the square of its departure from a power, as for the sine near zero. Where the series
    begins with a constant, as the cosine's does, its slope's departure from a power tells more.
    """

    def slope(z: Array) -> Array:
        return np.asarray(function.slope(z, function.value(z)))

    power = np.nan_to_num(z * slope(z) / function.value(z))
    slope_power = np.nan_to_num(np.log(abs(slope(1.001 * z) / slope(z))) / np.log(1.001))
    of_value, of_slope = (np.minimum(abs(p - np.median(p)), 1) ** 2 for p in (power, slope_power))
    return np.minimum(of_value, abs(power) * of_slope)


def _is_bounded(term: Term) -> bool:
    """A small wave on a large offset stays small beyond the data, and so would its next term."""
    bounded = [factor.function in _BOUNDED and factor.power > 0 for factor in term.factors]
    return bool(bounded) and all(bounded) and not any(term.exponents)


def _bends(formula: Sum, effects: Array, data: Data) -> Iterator[Array]:
    """Yields the effect of stretching each column unevenly, in a way that no form can follow.

    The constants can follow it nonetheless if the column has a narrow range, or few values.
    """
    slopes = np.array([term.exponents for term in all_terms(formula)]).T @ effects
    for index in used_columns(formula):
        column = data.x[index]
        values = np.unique(column).tolist()
        if len(values) > 2:
            yield slopes[index] * np.exp(column / abs(column).max())
        elif values != [0, 1]:  # Any curve passes through two values, but a switch has no others.
            yield np.zeros(data.rows)

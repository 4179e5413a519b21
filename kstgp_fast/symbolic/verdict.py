"""Decides whether the best formula counts as found."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import spatial, stats

from ..data.columns import Array
from .constants import as_simple, is_simple_exponent
from .length import score
from .noise import covariance_root, noise_level
from .refit import Data, Entry, Free, Problem, root_mean_square, spread, storage_type
from .tree import PLAIN, Sum, all_terms, evaluate, outline, used_columns

_NEIGHBOURS, _PATTERN = 8, 4.0  # Residuals have a pattern if neighbours agree by this many sds.
_TESTED_ROWS = 4000
MANY_ROWS, _LONGEST_WITH_NOISE = 40, 36
_LEAD_OVER_CONSTANT = 4.0  # nats
_ROWS_PER_CONSTANT = 2.5
_HEAVY_NOISE, _LONGEST_IN_HEAVY_NOISE = 0.25, 13  # The first is a share of a constant's error.
_UNLIKELY = 1e-3  # A formula misses the error bars if its errors are as large this seldom.
_HIGHEST_POWER = 12  # A higher power stands for an exponential, and is whole by chance.
_WITNESSES = 8  # A constant must have an effect on this many rows, or on half of a smaller table.
_CLEAR_LEAD, _LEAD_PER_CONSTANT = 6.0, 4.0  # nats of description length


def _agreement(places: Array, residuals: Array) -> float:
    """Returns how far the residuals of neighbouring rows agree, in sds of what noise would give."""
    rows = len(residuals)
    count = min(_NEIGHBOURS, rows - 1)
    near = spatial.KDTree(places.T).query(places.T, count + 1)[1]
    products = np.where(near == np.arange(rows)[:, None], 0, residuals[:, None] * residuals[near])
    return float(products.sum() / (np.sqrt(2 * (products**2).sum()) + 1e-300))


def is_random(residuals: Array, formula: Sum, data: Data) -> bool:
    """Returns whether the residuals have no pattern along any column, or along several."""
    data, residuals = data.subset(slice(_TESTED_ROWS)), residuals[:_TESTED_ROWS]
    if not np.isfinite(residuals).all():
        return False
    # Ranks keep a few large residuals, or a skewed column, from deciding the test.
    residuals = stats.rankdata(residuals) - (data.rows + 1) / 2
    places = stats.rankdata(np.vstack([data.x, evaluate(formula, data.x)]), axis=1)
    views = [[index] for index in range(len(places))]
    views += [list(range(data.columns)), sorted(used_columns(formula))]
    return all(_agreement(places[view], residuals) < _PATTERN for view in views if view)


def _within_digits(formula: Sum, data: Data) -> bool:
    """Returns whether the formula misses y by no more than the rounding of y's last digit.

    Such errors follow a pattern where the rows lie close together.
    """
    steps = np.spacing(abs(data.y).astype(storage_type(data.y))).astype(float)
    # A coarser step, as that of a count or a class, belongs to y and is no rounding.
    decimals = next((d for d in range(13) if (np.round(data.y, d) == data.y).all()), np.inf)
    if 10.0**-decimals < spread(data.y) / 100:
        steps = np.maximum(steps, 10.0**-decimals)
    return bool((abs(evaluate(formula, data.x) - data.y) < 0.6 * steps).all())


def looks_like_noise(formula: Sum, data: Data) -> bool:
    return _within_digits(formula, data) or is_random(data.residuals(formula), formula, data)


def free_constants(formula: Sum) -> int:
    """Counts the coefficients and exponents that are not simple numbers."""
    coefficients = sum(not as_simple(term.coefficient) for term in all_terms(formula))
    return coefficients + _free_exponents(formula)


def inner_constants(formula: Sum) -> int:
    """Counts the free constants inside functions and powers, which help to imitate other forms."""
    bent = (f for term in formula for f in term.factors if (f.function, f.power) != (PLAIN, 1))
    return sum(free_constants(factor.argument) for factor in bent)


def _exponents(formula: Sum) -> list[float]:
    return [e for t in all_terms(formula) for e in (*t.exponents, *(f.power for f in t.factors))]


def _free_exponents(formula: Sum) -> int:
    return sum(not is_simple_exponent(exponent) for exponent in _exponents(formula))


def is_supported(formula: Sum, data: Data) -> bool:
    """Returns whether every coefficient has an effect on more than a few rows.

    A narrow spike can match an outlier, and a steep tanh a step, to the last bit. The rows then say
    nothing about their shape. A sum of monomials has no such trick.
    """
    if not any(term.factors for term in formula):
        return True
    problem = Problem(formula, data, Free.COEFFICIENTS)
    count, error = problem.coefficient_count, problem.error(problem.values)
    effects = problem.jacobian(problem.values)[:count] * problem.values[problem.free[:count], None]
    witnesses = (abs(effects) > max(data.floor, error / 100)).sum(1)
    return bool((witnesses >= min(_WITNESSES, data.rows // 2)).all())


def _rows_outside(data: Data, generator: np.random.Generator) -> Array:
    """Draws rows from a box that reaches well beyond the data, without changing a column's sign."""
    low, high = data.x.min(1), data.x.max(1)
    span = high - low
    start = np.where(data.nonnegative, np.maximum(low - span, low / 2), low - span)
    x = generator.uniform(start, high + span, (500, data.columns)).T
    for index in np.flatnonzero(data.positive & data.spans_decades):
        reach = np.ptp(logs := data.logs[index]) / 2
        x[index] = np.exp(generator.uniform(logs.min() - reach, logs.max() + reach, x.shape[1]))
    return np.where((data.x % 1).any(1, keepdims=True), x, np.ceil(x))  # Counts stay whole.


class Rival(NamedTuple):
    formula: Sum
    place: Array  # a row at which it and the best formula differ most clearly


def rival(finalists: Sequence[Entry], data: Data, generator: np.random.Generator) -> Rival | None:
    """Returns a formula that is nearly as likely, and says something else outside the data.

    It must differ by more than the noise there and the best formula's own uncertainty allow.
    """
    best, outside = finalists[0], _rows_outside(data, generator)
    predicted = evaluate(best.formula, outside)
    problem = Problem(best.formula, data, Free.UNROUNDED, centred=False)
    level = noise_level(data.residuals(best.formula), len(problem.free), data)
    # The noise there is that of the rows of like size, and relative beyond the largest of them.
    sizes = abs(evaluate(best.formula, data.x))
    order, growth = sizes.argsort(), np.maximum(abs(predicted) / sizes.max(), 1)
    spreads = level * growth * np.interp(abs(predicted), sizes[order], 1 / data.weights[order])
    beyond = Problem(
        best.formula,
        Data(outside, predicted, np.ones(len(predicted))),
        Free.UNROUNDED,
        centred=False,
    )
    if 0 < len(problem.free) <= data.rows and np.array_equal(beyond.free, problem.free):
        root = covariance_root(problem.jacobian(problem.values))
        spreads = np.hypot(
            spreads, level * np.linalg.norm(root.T @ beyond.jacobian(beyond.values), axis=0)
        )
    lowest = score(best.error, best.length, data.rows)
    lead = _CLEAR_LEAD + _LEAD_PER_CONSTANT * inner_constants(best.formula)
    close = (e for e in finalists if score(e.error, e.length, data.rows) - lowest < lead)
    # The same formula with its constants unrounded is no rival.
    for other in (each for each in close if outline(each.formula) != outline(best.formula)):
        differences = abs(evaluate(other.formula, outside) - predicted) / spreads
        known = np.flatnonzero(np.isfinite(differences))
        if np.sum(differences[known] > 2) > 0.05 * len(known):
            return Rival(other.formula, outside[:, known[differences[known].argmax()]])
    return None


def flexibility(best: Entry) -> str | None:
    """Doubts a formula that is long, or whose exponents can bend it into many shapes."""
    is_power_law = len(best.formula) == 1 and not best.formula[0].factors
    is_steep = max(map(abs, _exponents(best.formula))) > _HIGHEST_POWER
    is_bent = _free_exponents(best.formula) and not is_power_law
    if best.length > _LONGEST_WITH_NOISE or is_bent or is_steep:
        return "the best candidate is so flexible that it may hold only on the data's range"
    return None


def doubt(best: Entry, constant: Entry, data: Data) -> str | None:
    """Says why an inexact formula cannot count as found, rivals aside, or returns None."""
    lead = score(constant.error, constant.length, data.rows) - score(
        best.error, best.length, data.rows
    )
    if lead < _LEAD_OVER_CONSTANT or not used_columns(best.formula):
        return "no candidate is clearly better than a constant"
    constants = free_constants(best.formula)
    if data.rows < _ROWS_PER_CONSTANT * constants:
        return f"{data.rows} rows are too few for the best candidate's {constants} constants"
    if data.unit_error is not None:
        squares = np.square(data.residuals(best.formula) / data.unit_error).sum()
        if stats.chi2.sf(squares, data.rows - constants) < _UNLIKELY:
            return f"the best candidate misses the error bars: chi-square is {squares:.3g}"
    if not looks_like_noise(best.formula, data):
        return (
            "the best candidate leaves a pattern: it is only an approximation on the data's range"
        )
    flat = root_mean_square((data.y - np.average(data.y, weights=data.weights**2)) * data.weights)
    if data.error(best.formula) > _HEAVY_NOISE * flat and best.length > _LONGEST_IN_HEAVY_NOISE:
        return "the noise is too large to trust a formula as long as the best candidate"
    return flexibility(best)

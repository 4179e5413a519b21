"""Decides whether the best formula counts as found."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import spatial, stats

from ..data.columns import Array
from .constants import as_simple, is_simple_exponent
from .length import score
from .refit import Data, Entry, Free, Problem, relative_weights, spread, storage_type
from .tree import Sum, all_terms, evaluate, used_columns

_NEIGHBOURS, _PATTERN = 8, 4.0  # Residuals have a pattern if neighbours agree by this many sds.
_TESTED_ROWS = 4000
ROWS_WITH_NOISE, _LONGEST_WITH_NOISE = 40, 36
_HIGHEST_POWER = 12  # A higher power of a sum stands for an exponential, and is whole by chance.
_WITNESSES = 8  # A constant must have an effect on this many rows, or on half of a smaller table.
_CLEAR_LEAD, _LEAD_PER_CONSTANT = 6.0, 6.0  # nats of description length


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


def _free_exponents(formula: Sum) -> int:
    exponents = (
        e for t in all_terms(formula) for e in (*t.exponents, *(f.power for f in t.factors))
    )
    return sum(not is_simple_exponent(exponent) for exponent in exponents)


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
    return generator.uniform(start, high + span, (500, data.columns)).T


def _needed_lead(best: Sum, other: Sum) -> float:
    """Returns by how many nats the best formula must be more likely than the other.

    Each free constant inside a function helps it to imitate another function, so the best must then
    lead by more. That does not hold against a formula that merely adds to it.
    """
    kinds = [Counter(_functions(formula)) for formula in (best, other)]
    if kinds[0] <= kinds[1] and len(list(all_terms(best))) < len(list(all_terms(other))):
        return _CLEAR_LEAD
    inside = sum(free_constants(factor.argument) for term in best for factor in term.factors)
    return _CLEAR_LEAD + _LEAD_PER_CONSTANT * inside


def _functions(formula: Sum) -> list[str]:
    return [f.function.replace("cos", "sin") for t in all_terms(formula) for f in t.factors]


def _has_rival(finalists: Sequence[Entry], data: Data, generator: np.random.Generator) -> bool:
    """Returns whether a formula that is nearly as likely says something else outside the data."""
    best, outside = finalists[0], _rows_outside(data, generator)
    predicted = evaluate(best.formula, outside)
    weights = relative_weights(np.nan_to_num(predicted, posinf=0, neginf=0))
    lowest = score(best.error, best.length, data.rows)
    for other in finalists[1:]:
        gap = score(other.error, other.length, data.rows) - lowest
        differences = abs(evaluate(other.formula, outside) - predicted) * weights
        differences = differences[np.isfinite(differences)]
        if (
            gap < _needed_lead(best.formula, other.formula)
            and np.mean(differences > 2 * best.error) > 0.05
        ):
            return True
    return False


def flexibility(best: Entry) -> str | None:
    """Doubts a formula that is long, or whose exponents can bend it into many shapes."""
    is_power_law = len(best.formula) == 1 and not best.formula[0].factors
    powers = (factor.power for term in all_terms(best.formula) for factor in term.factors)
    is_bent = _free_exponents(best.formula) or max(map(abs, powers), default=0) > _HIGHEST_POWER
    if best.length > _LONGEST_WITH_NOISE or (is_bent and not is_power_law):
        return "the best candidate is so flexible that it may hold only on the data's range"
    return None


def doubt(
    finalists: Sequence[Entry], data: Data, network_wins: bool, generator: np.random.Generator
) -> str | None:
    """Says why an inexact best formula cannot count as found, or returns None if it can."""
    best = finalists[0]
    if data.rows < ROWS_WITH_NOISE:
        return f"none is exact, and {data.rows} rows are too few to tell a formula from noise"
    if network_wins or not looks_like_noise(best.formula, data):
        return (
            "the best candidate leaves a pattern: it is only an approximation on the data's range"
        )
    if reason := flexibility(best):
        return reason
    if _has_rival(finalists, data, generator):
        return "several candidates fit within the noise, and they differ outside the data"
    return None

"""Drops terms and rounds constants wherever the shorter formula is worth its larger error.

The fit's linearisation proposes many roundings at once. A refit of the other constants checks them.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ..data.columns import Array
from .constants import FREE_COEFFICIENT, Simple, as_simple, clean_coefficient, simple_between
from .length import NATS_PER_SYMBOL, length, score, shorten, term_length
from .noise import covariance_root
from .refit import Data, Fitted, Free, Problem
from .tree import Sum, Term, all_terms, mapped, tidy

_MOST_REFITS = 16
_LUCK = 0.03  # A constant is not rounded to a number that luck brings as near more often.
# These are the denominators of exponents, the symbols that each saves, and the largest sd for it.
_DENOMINATORS, _SAVED, _WIDEST = np.array(
    [[1, 2, 3, 4], [3.5, 2.75, 1.5, 1.5], [np.inf, 0.1, 0.01, 0.01]]
)[..., None]


class _Move(NamedTuple):
    constant: int  # its place in the problem's vector
    target: float
    values: Array  # These are all the constants after this move, as the linearisation expects them.


def _luck(number: Simple, distance: float, is_exponent: bool) -> float:
    """Returns how often a measured constant would lie this near a number as simple, or more.

    Laws seldom hold numbers like 4/7. Even 2 must be met closely, since 2.006 is a measurement,
    unless it stands before a logarithm and so is an exponent.
    """
    return 2 * distance * max(1 if is_exponent else 10, number.rarity, number.rarity**2 / 16)


def _simple_coefficient(term: Term, value: float, sd: float) -> tuple[float, float]:
    """Returns the simple number that most likely is the coefficient, and the symbols it saves."""
    size, is_log = abs(value), any(factor.function == "log" for factor in term.factors)
    near = simple_between(size - 4 * sd, size + 4 * sd) if sd < size / 20 else []
    near = [n for n in near if _luck(n, max(abs(n.value - size), sd) / size, is_log) < _LUCK]
    if not near:  # One rounding is always on offer, for a scale that the data does not fix.
        return math.copysign(1, value), FREE_COEFFICIENT
    best = min(near, key=lambda n: NATS_PER_SYMBOL * n.cost + ((n.value - size) / sd) ** 2 / 2)
    return math.copysign(best.value, value), FREE_COEFFICIENT - best.cost


def _options(problem: Problem, now: Array, sds: Array, coefficients: bool) -> tuple[Array, Array]:
    """Returns four targets for each free constant, and the symbols that each would save."""
    count = problem.coefficient_count
    targets = np.round(now * _DENOMINATORS) / _DENOMINATORS + 0.0
    saved = np.where(sds < _WIDEST, _SAVED + 1.5 * (targets == 0) - abs(targets - now), -np.inf)
    targets[:, :count], saved[:, :count] = 0, -np.inf
    for place in range(count):
        saved[0, place] = term_length(term := problem.terms[problem.free[place]])
        if coefficients and sds[place] > 0 and math.isfinite(now[place]):
            targets[1, place], saved[1, place] = _simple_coefficient(term, now[place], sds[place])
    return targets, saved


def _plan(
    problem: Problem, rows: float, coefficients: bool, refused: set[tuple[int, float]]
) -> list[_Move]:
    """Rounds one constant after another, each time letting the others make up for it."""
    values, free, data = problem.values.copy(), problem.free, problem.data
    if not 0 < len(free) <= data.rows:
        return []
    root = covariance_root(problem.jacobian(values))
    total = data.rows * problem.error(values) ** 2
    moves: list[_Move] = []
    done, dropping = np.zeros(len(free), dtype=bool), False
    while not done.all():
        now, variances = values[free], np.where(done, 0, (root * root).sum(1))
        targets, saved = _options(problem, now, np.sqrt(variances * total / rows), coefficients)
        rises = (targets - now) ** 2 / variances
        gains = NATS_PER_SYMBOL * saved - rows / 2 * np.log1p(rises / total)
        drops = (targets == 0) & (np.arange(len(free)) < problem.coefficient_count)
        gains[np.isnan(gains) | done] = -np.inf
        if moves:  # A dropped term takes its constants along, so drops form a plan of their own.
            gains[drops != dropping] = -np.inf
        for index, target in refused:
            gains[(free == index) & (targets == target)] = -np.inf
        option, place = np.unravel_index(gains.argmax(), gains.shape)
        if gains[option, place] <= 0:
            break
        along = root @ root[place] / variances[place]
        values[free] += np.where(done, 0, along) * (targets[option, place] - now[place])
        values[free[place]] = targets[option, place]
        root = root - np.outer(along, root[place])
        total, done[place], dropping = total + rises[option, place], True, drops[option, place]
        moves.append(_Move(int(free[place]), float(targets[option, place]), values.copy()))
    return moves


def _after(problem: Problem, moves: list[_Move]) -> Fitted:
    alone = problem.values.copy()
    alone[[move.constant for move in moves]] = [move.target for move in moves]
    formula = problem.formula(min(moves[-1].values, alone, key=problem.error))
    trial = Problem(tidy(formula, problem.data.positive), problem.data, Free.UNROUNDED)
    trial.descend(25)
    return trial.fitted()


def round_constants(fitted: Fitted, data: Data, rows: float) -> Fitted:
    """Returns the rounded formula in its shortest form. Fewer `rows` round more boldly."""

    def worth(found: Fitted) -> float:
        return score(found.error, length(found.formula), rows)

    if not math.isfinite(fitted.error):
        return fitted
    for coefficients in (False, True):
        refits, refused = 0, set[tuple[int, float]]()
        while refits < _MOST_REFITS:
            problem = Problem(fitted.formula, data, Free.UNROUNDED, centred=not coefficients)
            if not (moves := _plan(problem, rows, coefficients, refused)):
                break
            while moves:
                trial, refits = _after(problem, moves), refits + 1
                if worth(trial) < worth(fitted):
                    if len(list(all_terms(trial.formula))) != len(problem.terms):
                        refused.clear()  # The constants have new numbers.
                    fitted = trial
                    break
                if len(moves) == 1:
                    refused.add(moves[0][:2])
                moves = moves[: len(moves) // 2]
    if fitted.error <= data.floor:  # A fit that stopped early would leave smooth residuals.
        (problem := Problem(fitted.formula, data, Free.UNROUNDED)).descend(3)
        fitted = problem.fitted()
    shortest = shorten(fitted.formula, data.positive)
    return fitted._replace(formula=shortest) if data.error(shortest) < math.inf else fitted


def round_digits(formula: Sum, data: Data, slack: float = 0.0) -> Sum:
    """Gives each constant that is not simple the fewest digits that keep the error.

    The error may grow by the share `slack`, and by what a fifth of a standard error adds. With
    noise, a measured number never ends as a simple one, which would read as exact.
    """
    error, cost = data.error(formula), length(formula)
    enough = max(error, data.floor / 10) * (1 + 0.02 / data.rows + slack)
    may_be_simple = slack > 0 or error <= 10 * data.floor
    for place in range(len(list(all_terms(formula)))):
        for digits in range(1, 16):
            trial = _with_digits(formula, place, digits)
            if data.error(trial) <= enough and (may_be_simple or length(trial) == cost):
                formula = trial
                break
    return formula


def _with_digits(formula: Sum, place: int, digits: int) -> Sum:
    numbers = itertools.count()

    def short(value: float) -> float:
        return clean_coefficient(value) if as_simple(value) else float(f"{value:.{digits}g}")

    return mapped(
        formula,
        lambda term: (
            term
            if next(numbers) != place
            else term._replace(
                coefficient=short(term.coefficient),
                exponents=tuple(map(short, term.exponents)),
                factors=tuple(
                    factor._replace(power=short(factor.power)) for factor in term.factors
                ),
            )
        ),
    )

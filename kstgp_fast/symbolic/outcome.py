"""The package's two entries: they run the search or name a curve, and return SymPy expressions."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from numpy.typing import NDArray

from ..data.columns import Array
from ..data.text import number
from . import exactness, expressions, noise, selection, verdict
from .length import readable
from .naming import name_curve
from .refit import Data, Entry, relative_weights, root_mean_square, spread
from .rounding import round_digits
from .search import Search
from .tree import Sum, constant

_LEAST_ROWS, _MOST_ROWS = 5, 4000
_SEARCH_TIME, _REFIT_TIME = 0.85, 0.95  # The two phases end at these shares of the time limit.
_MOST_CANDIDATES = 12
_NOISY = 1e-6  # A constant's relative standard error is over this if it is not rounding's alone.
_CURVE_PRECISION = 1e-3  # A curve's name need not fit closer than this share of its sd.
_USUAL_TOLERANCE = 0.25  # of an approximation, as a share of y's sd
_SERIES = "the best candidate may be a series that holds only on the data's range"


class Written(NamedTuple):
    expression: Any  # SymPy
    errors: Array  # of the searched rows, each left out of the fit, in y's units


class Outcome(NamedTuple):
    best: Written
    others: list[Written]
    rows: NDArray[np.intp]  # the numbers of the searched rows
    doubt: str | None = None  # It says why the best is not found, if so.
    exact: bool = True
    is_close: bool = True  # whether only rounding errors are left, as they are by a series too
    timed_out: bool = False
    constants: Sequence[tuple[float, float]] = ()
    rival: tuple[Written, Array] | None = None  # with a row at which it differs from the best


def _searched_rows(x: Array, y: Array, generator: np.random.Generator) -> NDArray[np.intp]:
    """Shuffles the rows, without their copies."""
    if (distinct := len(np.unique(x, axis=0))) < _LEAST_ROWS:
        raise ValueError(
            f"X must have at least {_LEAST_ROWS} different rows, to fit a formula and check it; "
            f"got {distinct}"
        )
    rows = np.unique(np.column_stack([x, y]), axis=0, return_index=True)[1]
    return generator.permutation(rows)[:_MOST_ROWS]


def _with_standard_errors(
    expression: Any, symbols: Sequence[Any], x: Array, formula: Sum, data: Data
) -> tuple[Any, list[tuple[float, float]]]:
    """Returns the expression without digits that mean nothing, and its fitted numbers."""
    values, slopes = expressions.fitted_numbers(expression, symbols, x)
    if not 0 < len(values) <= data.rows or not np.isfinite(np.square(slopes * data.weights).sum()):
        return expression, [(value, np.inf) for value in values]
    sds = np.abs(values) * noise.standard_errors(slopes, formula, data)
    errors = dict(zip(values, sds.tolist(), strict=True))
    # Rewriting may have divided by a number whose digits were rounded.
    short = {v: float(number(v, 10 * sd)) for v, sd in errors.items() if sd > _NOISY * abs(v)}
    floats = {
        n: sympy.Float(short[float(n)]) for n in expression.atoms(sympy.Float) if float(n) in short
    }
    return expression.xreplace(floats), [(short.get(v, v), sd) for v, sd in errors.items()]


def _noisy_verdict(
    finalists: list[Entry], data: Data, generator: np.random.Generator
) -> tuple[str | None, verdict.Rival | None]:
    """Says why the best formula is not found though its errors are allowed, and names any rival."""
    flat = selection.judged((constant(data.y.mean() or 1e-100, data.columns),), data)
    if doubt := verdict.doubt(finalists[0], flat, data):
        return doubt, None
    if rival := verdict.rival(finalists, data, generator):
        return "two formulas fit within the noise, and they differ outside the data", rival
    return _SERIES if exactness.noise_hides_series(finalists[0].formula, data) else None, None


def recover(
    x: Array,
    y: Array,
    sigma: Array | None,
    symbols: Sequence[Any],
    generator: np.random.Generator,
    *,
    tolerance: float | None,
    approximate: bool,
    time_limit: float,
    max_steps: int,
    advance: Callable[[int], object],
) -> Outcome:
    """Searches, refits the finalists on all the searched rows, and judges the best of them."""
    started = time.monotonic()
    deadline = started + _REFIT_TIME * time_limit
    rows = _searched_rows(x, y, generator)
    if (y == y[0]).all():
        return Outcome(
            Written(expressions.to_sympy((constant(y[0], 0),), []), 0 * y[rows]), [], rows
        )
    usual = _USUAL_TOLERANCE if tolerance is None else tolerance
    # Only a positive column can take any power, so a negative one is searched as its opposite.
    signs = np.where(x.max(0) <= 0, -1, 1)
    x, given, signed = x * signs + 0.0, x, [int(s) * v for s, v in zip(signs, symbols, strict=True)]
    # Most trial formulas overflow or leave their domain somewhere, and are dropped for it.
    with np.errstate(all="ignore"), torch.inference_mode(False), torch.device("cpu"):
        first, sd = relative_weights(y), spread(y)
        plain = Data(x[rows].T, y[rows], first[rows], exactness.error_floor(y, first))
        data = plain.aimed(plain.y, plain.weights)
        if sigma is not None:
            data.unit_error = 1 / root_mean_square(y[rows] / sigma[rows])
            data.weights = data.unit_error / sigma[rows]
        search = Search(data, generator, started + _SEARCH_TIME * time_limit, advance)
        search.run(max_steps, usual * sd if approximate else 0.0)
        ranked = [entry for entry in search.ranked() if verdict.is_supported(entry.formula, data)]
        finalists = selection.finalists(ranked, data, deadline)
        best = finalists[0].formula
        if is_noisy := data.error(best) > data.floor:
            data = noise.weighted(data, best)
        if approximate and is_noisy:
            best = selection.simplest_within(finalists + ranked, data, usual * sd) or best

        def written(formula: Sum, slack: float = 0.0) -> Written:
            formula = round_digits(readable(formula, data.positive), data, slack)
            return Written(
                expressions.to_sympy(formula, signed), noise.left_out_errors(formula, data)[1]
            )

        # Only a sample of a large table was searched. So a claim is checked on the whole table, for
        # the expression as the user gets it.
        expression, errors = written(best)
        misses = expressions.evaluated(expression, symbols, given.T) - y
        is_close = root_mean_square(misses * first) <= 10 * plain.floor
        is_close = is_close and exactness.leaves_only_rounding(best, plain)
        weakness = exactness.weakness(best, plain) if is_close else "errors"
        exact = weakness is None
        share = max(root_mean_square(each) for each in (misses, errors)) / sd
        # By default any noise will do, but the rows that were not searched must have no more of it.
        is_free = tolerance is None and not approximate
        allowed = max(usual, 2 * root_mean_square(errors) / sd) if is_free else usual
        doubt, rival = None, None
        if not exact and share > allowed:
            doubt = (
                f"the best candidate's error on the whole table is {share:.3g} times y's sd, "
                f"which is over tolerance={allowed:.3g}"
            )
        elif is_close and not (exact or approximate):
            doubt = _SERIES if weakness == "series" else verdict.flexibility(finalists[0])
        elif not (exact or approximate):
            doubt, other = _noisy_verdict(finalists, data, generator)
            rival = (written(other.formula), other.place * signs) if other else None
            if doubt is None and search.timed_out:
                doubt = "the time limit came before the best candidate's rivals were tried"
        if not root_mean_square(misses) < sd:
            expression, errors = sympy.Float(y.mean()), (y.mean() - data.y) * len(y) / (len(y) - 1)
            doubt, rival = doubt or "no candidate beats a constant on the whole table", None
        elif doubt is None or rival:
            expression = expressions.shortest_form(expression, symbols, given[rows].T)

        expression, constants = _with_standard_errors(
            expression, symbols, given[rows].T, best, data
        )
        others = selection.front(ranked)[:_MOST_CANDIDATES] + ([] if exact else finalists[1:3])
        return Outcome(
            Written(expression, errors),
            [written(entry.formula, 0.01) for entry in others],
            rows,
            doubt,
            exact,
            is_close,
            search.timed_out or time.monotonic() > deadline,
            constants,
            rival,
        )


def describe_curve(x: Array, y: Array, symbol: Any) -> tuple[str, Any, float]:
    """Returns a curve's form, its expression, and that expression's misfit as a share of its sd."""
    with np.errstate(all="ignore"):
        name, formula = name_curve(x, y, _CURVE_PRECISION)
        sd = max(y.std(), 1e-12 * abs(y).max()) or 1.0
        data = Data(x[None], y, np.full(len(y), 1 / sd), _CURVE_PRECISION)
        formula = round_digits(formula, data, 0.05)
        return name, expressions.to_sympy(formula, [symbol]), data.error(formula)

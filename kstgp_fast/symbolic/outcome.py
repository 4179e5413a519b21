"""The package's two entries: they run the search or name a curve, and return SymPy expressions."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.columns import Array
from . import exactness, expressions, selection, verdict
from .length import readable
from .naming import name_curve
from .refit import Data, relative_weights, root_mean_square, spread
from .rounding import round_digits
from .search import Search
from .tree import Sum, constant

_LEAST_ROWS, _MOST_TRAINING_ROWS = 8, 3000
_HELD_OUT = 0.25
_SEARCH_TIME, _REFIT_TIME = 0.85, 0.95  # The two phases end at these shares of the time limit.
_MOST_CANDIDATES = 12
_CURVE_PRECISION = 1e-3  # A curve's name need not fit closer than this share of its sd.


class Outcome(NamedTuple):
    best: Any  # a SymPy expression
    others: list[Any]
    doubt: str | None  # It says why the best is not found, if so.
    exact: bool
    is_close: bool  # whether only rounding errors are left, as they are by a series too
    timed_out: bool
    held_out: NDArray[np.intp]  # the numbers of these rows


def _split(x: Array, y: Array, generator: np.random.Generator) -> tuple[Any, Any]:
    """Shuffles the rows into two parts. Rows with equal x stay together, and copies go."""
    rows = generator.permutation(np.unique(np.column_stack([x, y]), axis=0, return_index=True)[1])
    distinct, groups = np.unique(x[rows], axis=0, return_inverse=True)
    if len(distinct) < _LEAST_ROWS:
        raise ValueError(
            f"X must have at least {_LEAST_ROWS} different rows, to fit a formula on some and "
            f"check it on others; got {len(distinct)}"
        )
    held = generator.permutation(len(distinct))[groups.ravel()] < max(3, _HELD_OUT * len(distinct))
    return rows[~held][:_MOST_TRAINING_ROWS], rows[held]


def recover(
    x: Array,
    y: Array,
    symbols: Sequence[Any],
    generator: np.random.Generator,
    *,
    tolerance: float,
    approximate: bool,
    time_limit: float,
    max_steps: int,
    advance: Callable[[int], object],
) -> Outcome:
    """Searches, refits the finalists on all the training rows, and judges the best of them."""
    started = time.monotonic()
    deadline = started + _REFIT_TIME * time_limit
    train, held_out = _split(x, y, generator)
    if (y == y[0]).all():
        level = expressions.to_sympy((constant(y[0], 0),), [])
        return Outcome(level, [], None, True, True, False, held_out)
    # Only a positive column can take any power, so a negative one is searched as its opposite.
    signs = np.where(x.max(0) <= 0, -1, 1)
    x, given, signed = x * signs + 0.0, x, [int(s) * v for s, v in zip(signs, symbols, strict=True)]
    rows, count = np.concatenate([train, held_out[:_MOST_TRAINING_ROWS]]), len(train)
    # Most trial formulas overflow or leave their domain somewhere, and are dropped for it.
    with np.errstate(all="ignore"), torch.inference_mode(False), torch.device("cpu"):
        weights, sd = relative_weights(y), spread(y)
        data = Data(x[rows].T, y[rows], weights[rows], exactness.error_floor(y, weights))
        search = Search(data, count, generator, started + _SEARCH_TIME * time_limit, advance)
        search.run(max_steps, tolerance * sd if approximate else 0.0)
        ranked = [entry for entry in search.ranked() if verdict.is_supported(entry.formula, data)]
        is_noisy = ranked[0].error > data.floor
        weighted = selection.with_likeliest_noise(data, ranked[0].formula) if is_noisy else data
        finalists = selection.finalists(ranked, weighted, count, deadline)
        best = finalists[0].formula
        if approximate and is_noisy:
            best = selection.simplest_within(finalists + ranked, data, tolerance * sd) or best

        def written(formula: Sum, slack: float = 0.0) -> Sum:
            formula = readable(formula, data.positive)
            return round_digits(formula, weighted.subset(slice(count)), slack)

        # Only a sample of a large table was searched, and rounding sees only the training rows. So
        # a claim is checked on the whole table, for the expression as the user gets it.
        expression = expressions.to_sympy(written(best), signed)
        misses = expressions.evaluated(expression, symbols, given.T) - y
        errors = {"held-out rows": misses[held_out], "whole table": misses}
        share, where = max((root_mean_square(e) / sd, name) for name, e in errors.items())
        is_close = root_mean_square(misses * weights) <= 10 * data.floor
        is_close = is_close and exactness.leaves_only_rounding(best, data)
        exact = is_close and exactness.is_exact(best, data)
        if exact:
            doubt = None
        elif share > tolerance:
            doubt = (
                f"the best candidate's error on the {where} is {share:.3g} times y's sd, "
                f"which is over tolerance={tolerance:g}"
            )
        elif approximate:
            doubt = None
        elif is_close:
            doubt = verdict.flexibility(finalists[0])
        else:
            doubt = verdict.doubt(finalists, weighted, search.network_beats(best), generator)
            if doubt is None and search.timed_out:
                doubt = "the time limit came before the best candidate's rivals were tried"

        others = selection.front(ranked)[:_MOST_CANDIDATES] + ([] if exact else finalists[1:3])
        return Outcome(
            expression if doubt else expressions.shortest_form(expression, symbols, given[rows].T),
            [expressions.to_sympy(written(entry.formula, 0.01), signed) for entry in others],
            doubt,
            exact,
            is_close,
            search.timed_out or time.monotonic() > deadline,
            held_out,
        )


def describe_curve(x: Array, y: Array, symbol: Any) -> tuple[str, Any, float]:
    """Returns a curve's form, its expression, and that expression's misfit as a share of its sd."""
    with np.errstate(all="ignore"):
        name, formula = name_curve(x, y, _CURVE_PRECISION)
        sd = max(y.std(), 1e-12 * abs(y).max()) or 1.0
        data = Data(x[None], y, np.full(len(y), 1 / sd), _CURVE_PRECISION)
        formula = round_digits(formula, data, 0.05)
        return name, expressions.to_sympy(formula, [symbol]), data.error(formula)

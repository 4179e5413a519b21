"""Refits the search's best formulas on all the training rows, and ranks them on all the rows."""

import math
import time
from collections.abc import Sequence

import numpy as np

from .length import length, score
from .refit import Data, Entry, Free, refit, root_mean_square
from .rounding import round_constants
from .tree import Sum, evaluate

_FINALISTS, _LOOSENED = (
    20,
    3,
)  # These many formulas are refitted, and these many with all exponents.


def with_likeliest_noise(data: Data, formula: Sum) -> Data:
    """Weights the rows for the noise that the residuals show: absolute, relative or in between."""
    predicted = evaluate(formula, data.x)
    if not (np.isfinite(predicted).all() and predicted.all()):
        return data
    levels = [*np.quantile(abs(predicted), [0.01, 0.2, 0.5, 0.9]), 1e3 * abs(predicted).max()]
    choices = [1 / np.hypot(predicted, level) for level in levels]
    weights = min(
        choices, key=lambda w: np.log(root_mean_square(w * (predicted - data.y))) - np.log(w).mean()
    )
    weighted = data.subset(slice(None))
    weighted.weights = weights / root_mean_square(weights * data.y)
    return weighted


def finalists(ranked: Sequence[Entry], data: Data, train: int, deadline: float) -> list[Entry]:
    """Returns them with the best first. Their constants have not seen the held-out rows."""
    rows, found = data.subset(slice(train)), []
    usable = (entry for entry in ranked if math.isfinite(data.error(entry.formula)))
    for place, entry in zip(range(_FINALISTS), usable, strict=False):
        formulas = [entry.formula]
        freedoms = [Free.COEFFICIENTS]
        # Bold rounding may have fixed an exponent that all the rows together would move.
        if place < _LOOSENED and entry.error > data.floor:
            freedoms.append(Free.ALL)
        for free in freedoms:
            if time.monotonic() < deadline:
                fitted = refit(entry.formula, rows, free, 30)
                formulas.append(round_constants(fitted, rows, train).formula)
        found += [Entry(f, max(data.error(f), data.floor), length(f)) for f in formulas if f]
        if ranked[0].error <= data.floor < entry.error:
            break
    return sorted(found, key=lambda entry: score(entry.error, entry.length, data.rows))


def front(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the entries that have clearly less error than every shorter one."""
    kept: list[Entry] = []
    for entry in sorted(entries, key=lambda entry: (entry.length, entry.error)):
        if not kept or entry.error < 0.9 * kept[-1].error:
            kept.append(entry)
    return kept


def simplest_within(entries: Sequence[Entry], data: Data, allowed: float) -> Sum | None:
    """Returns a short formula whose error in y's units is allowed, if there is one.

    What an approximation misses is not noise, so a further symbol must cut its error by a fifth.
    """
    errors = ((data.error_in_units(e.formula), e) for e in entries)
    within = [
        (score(error + 1e-300, e.length, 9), e.formula) for error, e in errors if error <= allowed
    ]
    return min(within)[1] if within else None

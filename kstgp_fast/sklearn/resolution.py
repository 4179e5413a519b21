"""Finds the columns along which a model's errors still have a pattern, for want of points."""

import numpy as np
from torch import Tensor

from .folds import Folds
from .rows import Layout
from .settings import USUAL_POINTS, Settings

_LEVELS = 12, 24, 40
_STANDARD_ERRORS = 4.0
_COST = 1.7  # of a bin. Chance alone gains 1 for each.
_ROWS_PER_POINT = 4
# An indicator's straight curve has as many points as any other, and its solve grows with them.
_MOST_SOLVE = 3e6


def needed_points(
    folds: Folds, scores: Tensor, layout: Layout, settings: Settings
) -> dict[int, int]:
    """Cuts each column into ever more bins, and takes the number whose mean errors stand out most.

    `scores` are those of each fold, ``(rows, folds, outputs)``.
    """
    rows, found = folds.rows, {}
    slopes = folds.task.slopes(scores, rows.targets[:, None])
    errors = (slopes * folds.held.T[..., None]).sum(1).double().numpy()
    weights, outputs = rows.weights.double().numpy(), errors.shape[1]
    errors -= weights[:, None] * errors.sum(0) / weights.sum()
    if not (variance := np.square(errors).sum() / np.square(weights).sum() / outputs):
        return {}
    levels = {
        points
        for points in np.minimum(_LEVELS, settings.most_points).tolist()
        if USUAL_POINTS < points <= len(weights) / _ROWS_PER_POINT
        and len(layout.indicators) * points**2 <= _MOST_SOLVE
    }
    for column, values in zip(layout.numbers, rows.numbers.T.numpy(), strict=True):
        best = 0.0
        for points in sorted(levels):
            bins = ((values + 1) / 2 * points).clip(0, points - 1).astype(int)
            sizes = np.bincount(bins, np.square(weights))
            totals = np.array([np.bincount(bins, each) for each in errors.T])[:, sizes > 0]
            statistic = (np.square(totals) / sizes[sizes > 0]).sum() / variance
            is_clear = statistic > totals.size + _STANDARD_ERRORS * np.sqrt(2 * totals.size)
            gain = statistic - _COST * totals.size
            if is_clear and gain > best and totals.shape[1] > USUAL_POINTS:
                best, found[column] = gain, points
    return found

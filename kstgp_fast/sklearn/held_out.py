"""Turns what the bags say of the rows that they left out into intervals, scores and calibration."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Generator, Tensor

from ..data.columns import Array
from ..data.encoding import Encoding
from ..explain.analysis.record import Calibration
from .bagging import OutOfBag
from .intervals import Intervals, fit_intervals
from .losses import Classification, Poisson, Regression, Task
from .rows import Rows
from .settings import Settings
from .table import Table

_GROUPS, _GROUP_ROWS = 10, 10  # No group of the calibration stands for fewer rows.
_COVERAGE, _OUT_OF_BAG = 0.9, 0.632


class HeldOut(NamedTuple):
    scores: dict[str, float]
    calibration: Calibration | None
    intervals: Intervals | None


def held_out_figures(
    task: Task,
    bags: OutOfBag,
    fitted: Tensor,
    table: Table,
    rows: Rows,
    encoding: Encoding,
    ignored: set[int],
    settings: Settings,
    generator: Generator,
) -> HeldOut:
    """All rows are those that `bags` has picked. `fitted` are the model's own scores of them."""
    scores, weights = bags.mean(bags.scores), rows.weights.double()
    rows = rows._replace(weights=rows.weights / rows.weights.mean())
    figures = {task.measure: float(task.score(scores, rows))}
    if isinstance(task, Classification):
        chances = scores.sigmoid() if task.outputs == 1 else scores.softmax(1)
        observed = rows.targets == torch.arange(task.classes, device="cpu")[-task.outputs :]
        if task.outputs == 1 and observed.any() and not observed.all():
            figures["AUC"] = float(roc_auc_score(observed, scores, sample_weight=weights))
        weights = weights * task.weights(rows.targets)
        return HeldOut(figures, _calibration(task, chances, observed, weights, None), None)

    assert isinstance(task, Regression)
    # The bags saw half of the rows, so they err more than the model will on new ones, and the model
    # errs less on its own. As in Efron's .632 rule, a blend stands in for a new row's score.
    blend = torch.lerp(fitted, task.finished(scores), _OUT_OF_BAG)
    every = task.finished(bags.scores), task.finished(scores), blend
    each, left_out, predicted = (t.exp() if task.has_log_link else t for t in every)
    unit = predicted.abs().amax(0) + 1e-300  # Squares can overflow.
    spread = unit * bags.mean(((each - predicted[:, None]) / unit).square()).sqrt()
    targets = table.targets
    columns, errors = np.hstack([table.features, fitted.numpy()]), targets - predicted.numpy()
    intervals, sizes = fit_intervals(
        columns, weights.numpy(), errors, spread.numpy(), encoding, ignored, settings, generator
    )
    if task.has_log_link:
        is_whole = type(task) is Poisson and bool((targets == targets.round()).all())
        intervals = replace(intervals, floor=0.0, is_whole=is_whole)
    low, high = np.moveaxis(intervals.ends(predicted.numpy(), sizes, _COVERAGE), 2, 0)
    inside = torch.from_numpy((low <= targets) & (targets <= high))
    calibration = _calibration(task, left_out, torch.from_numpy(targets), weights, inside)
    return HeldOut(figures, calibration, intervals)


def _calibration(
    task: Task, predicted: Tensor, observed: Tensor, weights: Tensor, inside: Tensor | None
) -> Calibration | None:
    if (count := min(_GROUPS, len(weights) // _GROUP_ROWS)) < 2:
        return None
    groups = predicted.argsort(0).tensor_split(count)  # Each is (rows, outputs).

    def means(values: Tensor) -> Array:
        totals = [(values.gather(0, g) * weights[g]).sum(0) for g in groups]
        shares = torch.stack([weights[group].sum(0) for group in groups], 1)
        return (torch.stack(totals, 1) / shares.clamp(min=1e-300)).numpy()

    if not isinstance(task, Regression):
        return Calibration(means(predicted), means(observed), None)
    assert inside is not None
    typical = [
        [float(task.typical(observed[g[:, k], k, None], weights[g[:, k]])) for g in groups]
        for k in range(task.outputs)
    ]
    return Calibration(means(predicted), np.array(typical), means(inside))

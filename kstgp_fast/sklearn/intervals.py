"""Tells how far a new observation may lie from a regressor's prediction.

An additive model of the held-out errors' size gives each row its noise, and the bags' spread adds
to that. The held-out errors, in units of that size, then give the interval's two ends.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Generator

from ..data.columns import Array
from ..data.distributions import fit_scalings
from ..data.encoding import Encoding
from ..data.scaling import Scaling
from ..explain.analysis.by_columns import ColumnNetwork
from ..nn.network import KSTNetwork
from .folds import FOLDS, Folds
from .losses import Gamma
from .rows import Layout
from .settings import USUAL_POINTS, USUAL_SMOOTHNESS, USUAL_WEIGHT_DECAY, Rung, Settings
from .validation import best_rungs, suited

# The last is all but a constant.
_LADDER = [Rung(1, f, f, 1000, 0.3, is_additive=True) for f in (0.1, 2, 30, 1000)]
_LEVELS = 400  # at most, of the stored quantiles
_MOST_SIZE = 10  # times a large error. An outlier must not decide the noise of its neighbours.
_BINS, _STANDARD_ERRORS = 6, 5.0


@dataclass(frozen=True)
class Intervals:
    network: KSTNetwork  # from the columns and the scores to the logarithm of the noise
    scaling: Scaling
    normal: Array  # (levels,): quantiles of a normal distribution
    quantiles: Array  # (levels, outputs): the same of the errors, in units of `sizes`
    sd: Array  # (outputs,), in those units
    floor: float  # No target lies below it.
    is_whole: bool  # whether the targets are counts

    @torch.no_grad()
    def sizes(self, table: Any, scores: Array, deviations: Array) -> Array:
        """`deviations` are the bags' predictions less the model's, ``(rows, bags, outputs)``."""
        network = ColumnNetwork.of(self.network, self.scaling)
        rows = self.scaling.encoding.encode(table)
        noise = network.scores(network.inputs(np.hstack([rows, scores]))).exp().numpy()
        found: Array = np.hypot(noise, np.hypot.reduce(deviations, 1) / deviations.shape[1] ** 0.5)
        return found

    def ends(self, predictions: Array, sizes: Array, coverage: float) -> Array:
        """Returns ``(rows, outputs, 2)``. Beyond the errors seen, their tails count as normal."""
        wanted = ndtri([(1 - coverage) / 2, (1 + coverage) / 2])
        seen = np.array([np.interp(wanted, self.normal, each) for each in self.quantiles.T])
        steps = seen + self.sd[:, None] * (wanted - wanted.clip(self.normal[0], self.normal[-1]))
        ends: Array = np.maximum(predictions[..., None] + sizes[..., None] * steps, self.floor)
        return ends.round() if self.is_whole else ends


def fit_intervals(
    table: Array,
    weights: Array,
    errors: Array,
    spread: Array,
    encoding: Encoding,
    ignored: set[int],
    settings: Settings,
    generator: Generator,
) -> tuple[Intervals, Array]:
    """Takes rows with the scores as further columns, their held-out errors and the bags' spread.

    A column that the model has `ignored` serves only if it clearly tells the errors' size.
    Returns the intervals, and their `sizes` for these rows as if they had not been seen.
    """
    magnitudes = abs(errors)
    usual, large = np.quantile(magnitudes, [0.5, 0.9], 0) + 1e-300
    magnitudes = magnitudes.clip(np.maximum(1e-3 * usual, 1e-6 * large), _MOST_SIZE * large)
    magnitudes *= np.sqrt(np.pi / 2)  # For normal errors their mean is then the sd.
    task, signs = Gamma(magnitudes, weights), np.zeros(table.shape[1], int)
    counts = weights / weights.sum() * settings.evidence
    own = fit_scalings(table, counts, encoding, signs, may_squeeze=True)[0]
    sizes = np.log(magnitudes).mean(1)
    own = own.without(
        [c for c in ignored if not _tells(table[:, c], sizes, c in encoding.categories)]
    )
    own = replace(own, limit=np.minimum(own.limit, 1))  # The noise stays level beyond the data.
    layout = Layout(own, table, weights, signs)
    settings = replace(
        settings,
        points=USUAL_POINTS,
        resolutions={},
        paper=False,
        smoothness=USUAL_SMOOTHNESS,
        weight_decay=USUAL_WEIGHT_DECAY,
    )
    folds = Folds(task, layout.rows(table, task.encoded(magnitudes), weights), len(table), settings)
    rungs = suited(task, _LADDER, folds.mean(folds.constant_losses()))
    trial = folds.trial(rungs, layout, folds.settings, generator, with_whole=True)
    picks = best_rungs(folds, trial, range(len(rungs)), 1)
    task.finish((network := trial.network(picks, FOLDS)).outer)
    held = (trial.scores[:, picks[0], :FOLDS] * (folds.held / folds.rows.weights).T[..., None]).sum(
        1
    )
    sizes = np.hypot(task.finished(held).exp().numpy(), spread)

    scaled, count = errors / sizes, float(settings.evidence)
    # A new error is as likely to fall into any gap between the sorted ones.
    reach = ndtri(count / (count + 1))
    normal = np.linspace(-reach, reach, _LEVELS)
    columns = [_quantiles(column, counts, normal) for column in scaled.T]
    centred = scaled - np.average(scaled, 0, weights)
    sd = np.sqrt(np.average(np.square(centred), 0, weights))
    return Intervals(network, own, normal, np.transpose(columns), sd, -np.inf, False), sizes


def _tells(column: Array, sizes: Array, is_categorical: bool) -> bool:
    """Returns whether the sizes differ between a column's bins by far more than chance."""
    ranks = np.searchsorted(np.sort(column), column)
    bins = np.unique(ranks if is_categorical else ranks * _BINS // len(ranks), return_inverse=True)[
        1
    ]
    between = (np.bincount(bins, sizes - sizes.mean()) ** 2 / np.bincount(bins)).sum()
    freedom = bins.max() + 1
    return bool(between > sizes.var() * (freedom + _STANDARD_ERRORS * np.sqrt(2 * freedom)))


def _quantiles(values: Array, counts: Array, normal: Array) -> Array:
    order = values.argsort()
    ranks = counts[order].cumsum() - counts[order] / 2 + 0.5
    found: Array = np.interp(normal, ndtri(ranks / (counts.sum() + 1)), values[order])
    return found

"""Measures a feature's net effect on the score, through every unit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...data.columns import Array
from ...data.scaling import main_range, same
from ...data.text import Cells, feature_label, number, text_table
from .model import ExplainedModel
from .neurons import feature_values
from .support import split_scores

RESOLUTION = 60
_MOST_ROWS = 500
_SPREAD = (0.1, 0.9)
_CLUSTER = 0.01  # This share of the rows is no longer a few outliers.


class Level(NamedTuple):
    """The effect of a value that lies on no curve: a missing one, or a code such as -1000."""

    label: str
    mean: float
    low: float
    high: float
    share: float


@dataclass(frozen=True)
class Effect:
    """How the score changes when a feature is set to each of its `values`.

    The change counts from the row's mean score over the feature's values. It differs between rows
    wherever features interact: `mean` is its mean over the rows that could have the value, and four
    fifths of them lie between `low` and `high`.
    """

    feature: str
    output: str
    categorical: bool
    values: NDArray[Any]  # a grid in the user's units, or the categories
    mean: Array
    low: Array
    high: Array
    shares: Array  # of the rows that have each category, or lie nearest to each point of the grid
    levels: list[Level]

    @property
    def bars(self) -> list[Level]:
        """The categories, if there are any, and then the levels."""
        if not self.categorical:
            return self.levels
        labels = [f"{v:.15g}" if isinstance(v, float) else str(v) for v in self.values]
        return [*map(Level, labels, self.mean, self.low, self.high, self.shares), *self.levels]

    def cells(self) -> Cells:
        lines = self.bars
        if not self.categorical and len(self.values):
            picks = np.unique(np.linspace(0, len(self.values) - 1, 9).round().astype(int))
            # Each line takes the rows of the points that are nearest to it.
            shares = np.add.reduceat(self.shares, [0, *(picks[:-1] + picks[1:] + 1) // 2])
            labels = [number(value, np.ptp(self.values)) for value in self.values[picks]]
            figures = (column[picks] for column in (self.mean, self.low, self.high))
            lines = [*map(Level, labels, *figures, shares), *lines]
        rows = [[line.label, *map(number, line[1:4]), f"{line.share:.1%}"] for line in lines]
        return [[feature_label(self.feature), "effect", "10%", "90%", "rows"], *rows]

    def __str__(self) -> str:
        return text_table(self.cells())


def feature_effect(model: ExplainedModel, feature: int, output: int, resolution: int) -> Effect:
    column, categorical = model.data[:, feature], feature in model.choices
    if categorical:
        grid = model.choices[feature]
        is_text = feature in model.encoding.categories
        apart = column[np.isnan(column) if is_text else ~np.isin(column, grid)]
        shares = np.array([np.mean(column == value) for value in grid])
    else:
        is_number = model.is_number(model.data)[:, feature]
        grid, apart = _grid(column[is_number], resolution), column[~is_number]
        nearest = np.searchsorted(grid[:-1] / 2 + grid[1:] / 2, column[is_number])
        shares = np.bincount(nearest, minlength=len(grid)) / len(column)
    apart = np.unique(apart)
    every_share = np.array([*shares, *(same(column, value).mean() for value in apart)])
    mean, low, high = _changes(model, feature, np.concatenate([grid, apart]), every_share, output)
    levels = [
        Level(model.encoding.text(feature, value), mean[i], low[i], high[i], float(every_share[i]))
        for i, value in enumerate(apart, len(grid))
    ]
    values = grid
    if feature in model.encoding.categories:
        values = np.fromiter((model.encoding.value(feature, value) for value in grid), object)
    names = model.feature_names[feature], model.output_names[output]
    end = len(grid)
    return Effect(*names, categorical, values, mean[:end], low[:end], high[:end], shares, levels)


def _grid(numbers: Array, resolution: int) -> Array:
    """Spreads points evenly over the range, and closer together where a skewed column is dense."""
    if not len(numbers):
        return numbers
    low, high = main_range(numbers, np.ones(len(numbers)))
    # Rows that lie a whole range away get points of their own, if they are many.
    far = numbers[abs(numbers / 2 - numbers.clip(low, high) / 2) > high / 2 - low / 2]
    count = resolution // 4 if len(far) >= max(3, _CLUSTER * len(numbers)) else 0
    outside = np.quantile(far, (np.arange(count) + 0.5) / count, method="lower") if count else []
    steps = np.linspace(0, 1, resolution - count)
    usual = np.quantile(numbers[(numbers >= low) & (numbers <= high)], steps)
    return np.unique(np.r_[np.linspace(low, high, len(steps)) / 2 + usual / 2, outside])


def _changes(
    model: ExplainedModel, feature: int, values: Array, shares: Array, output: int
) -> Array:
    """Returns the mean and the spread of the score's change at each value, ``(3, values)``."""
    if not len(values) or feature in model.ignored:
        return np.zeros((3, len(values)))
    first, *rest = model.network.layers
    group = model.groups[feature : feature + 1]
    # A fixed draw, since a stride would follow any pattern in the order of the rows.
    sample = np.random.default_rng(0).permutation(len(model.data))[:_MOST_ROWS]
    inputs = model.data_inputs[sample]
    others = first(inputs) - feature_values(first, inputs, group)[..., 0]

    def scores(part: torch.Tensor) -> torch.Tensor:
        found: torch.Tensor = torch.nn.Sequential(*rest)(others + part)
        # A change that all class logits share has no effect.
        return (found - found.mean(1, keepdim=True) if model.softmax else found)[:, [output]]

    rows = np.repeat(model.data[:1], len(values), axis=0)
    rows[:, feature] = values
    parts = feature_values(first, model.inputs(rows), group)[..., 0]
    tried = torch.stack([*map(scores, parts)]).numpy()
    weights = model.support.weights(feature, values)[:, sample]
    # The data may hold none of the categories that the estimator learned.
    means, levels = split_scores(tried, weights, shares if shares.any() else shares + 1)
    changes = np.where(weights == weights.max(1, keepdims=True), (tried - levels)[..., 0], np.nan)
    return np.vstack([means.T, np.nanquantile(changes, _SPREAD, axis=1)])

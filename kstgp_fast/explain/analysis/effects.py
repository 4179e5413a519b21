"""Measures a feature's net effect on the score, through every unit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .columns import Array
from .model import ExplainedModel
from .neurons import feature_values
from .scaling import same
from .text import Cells, feature_label, number, text_table

RESOLUTION = 60
_MOST_ROWS = 500
_SPREAD = (0.1, 0.9)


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

    The change counts from the score with the feature's curves held at their means, as in its
    importance. It differs between rows wherever features interact: `mean` is its mean over the
    rows, and four fifths of them lie between `low` and `high`.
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
        labels = [f"{value:g}" if isinstance(value, float) else str(value) for value in self.values]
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
        grid, apart = _grid(model, feature, column[is_number], resolution), column[~is_number]
        nearest = np.searchsorted(grid[:-1] / 2 + grid[1:] / 2, column[is_number])
        shares = np.bincount(nearest, minlength=len(grid)) / len(column)
    apart = np.unique(apart)
    changes = _changes(model, feature, np.concatenate([grid, apart]), output)
    mean, (low, high) = changes.mean(1), np.quantile(changes, _SPREAD, axis=1)
    levels = [
        Level(model.encoding.text(feature, value), mean[i], low[i], high[i], share)
        for i, value in enumerate(apart, len(grid))
        for share in [float(same(column, value).mean())]
    ]
    values = grid
    if feature in model.encoding.categories:
        values = np.fromiter((model.encoding.value(feature, value) for value in grid), object)
    names = model.feature_names[feature], model.output_names[output]
    end = len(grid)
    return Effect(*names, categorical, values, mean[:end], low[:end], high[:end], shares, levels)


def _grid(model: ExplainedModel, feature: int, numbers: Array, resolution: int) -> Array:
    """Spreads points evenly over the range, and closer together where a skewed column is dense."""
    if not len(numbers):
        return numbers
    steps = np.linspace(0, 1, resolution)
    even = np.linspace(model.low[feature], model.high[feature], resolution)
    usual = numbers[(numbers >= even[0]) & (numbers <= even[-1])]
    return np.unique(even / 2 + np.quantile(usual, steps) / 2)


def _changes(model: ExplainedModel, feature: int, values: Array, output: int) -> Array:
    """Returns the score's change for each value and each of a sample of rows."""
    first, *rest = model.network.layers
    group = model.groups[feature : feature + 1]
    inputs = model.data_inputs
    own = feature_values(first, inputs, group)[..., 0]
    # A fixed draw, since a stride would follow any pattern in the order of the rows.
    sample = np.random.default_rng(0).permutation(len(inputs))[:_MOST_ROWS]
    others = first(inputs[sample]) - own[sample]

    def scores(part: torch.Tensor) -> torch.Tensor:
        found: torch.Tensor = torch.nn.Sequential(*rest)(others + part)
        # A change that all class logits share has no effect.
        return (found - found.mean(1, keepdim=True) if model.softmax else found)[:, output]

    if not len(values):
        return np.zeros((0, len(sample)))
    rows = np.repeat(model.data[:1], len(values), axis=0)
    rows[:, feature] = values
    parts = feature_values(first, model.inputs(rows), group)[..., 0]
    return (torch.stack([*map(scores, parts)]) - scores(own.mean(0))).numpy()

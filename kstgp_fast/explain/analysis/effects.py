"""Measures a feature's net effect on the score, through every unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...data.columns import Array
from ...data.scaling import main_range, same
from ...data.text import Cells, feature_label, number, text_table
from ...data.times import Time
from .by_columns import ColumnNetwork, standard_error
from .model import ExplainedModel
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
    sd: float | None = None


@dataclass(frozen=True)
class Effect:
    """How the score changes when a feature is set to each of its `values`.

    The change counts from the row's mean score over the feature's values. It differs between rows
    wherever features interact: `mean` is its mean over the rows that could have the value, and four
    fifths of them lie between `low` and `high`. `sd` is the standard error of `mean`, or None if
    the model has no error bars.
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
    # Released pickles lack the following fields, and so read these defaults.
    sd: Array | None = None
    time: Time | None = None  # if the values are dates or durations

    @property
    def places(self) -> Array:
        """The grid as numbers, which for times are seconds."""
        return places_of(self.values)

    def _lines(self, labels: list[str], picks: Any, shares: Array) -> list[Level]:
        figures = [column[picks] for column in (self.mean, self.low, self.high)]
        sds = [None] * len(labels) if self.sd is None else self.sd[picks]
        return [*map(Level, labels, *figures, shares, sds), *self.levels]

    @property
    def bars(self) -> list[Level]:
        """The categories, if there are any, and then the levels."""
        if not self.categorical:
            return self.levels
        return self._lines(value_labels(self.values, True, None), slice(None), self.shares)

    def cells(self) -> Cells:
        lines = self.bars
        if not self.categorical and len(self.values):
            picks = np.unique(np.linspace(0, len(self.values) - 1, 9).round().astype(int))
            # Each line takes the rows of the points that are nearest to it.
            shares = np.add.reduceat(self.shares, [0, *(picks[:-1] + picks[1:] + 1) // 2])
            lines = self._lines(value_labels(self.values[picks], False, self.time), picks, shares)
        table = [[feature_label(self.feature), "effect", "10%", "90%", "rows"]]
        table += [[line.label, *map(number, line[1:4]), f"{line.share:.1%}"] for line in lines]
        if self.sd is not None:
            errors = ["standard error", *(number(float(f"{line.sd:.2g}")) for line in lines)]
            for row, error in zip(table, errors, strict=True):
                row.insert(2, error)
        return table

    def __str__(self) -> str:
        return text_table(self.cells())


def places_of(values: NDArray[Any]) -> Array:
    return values.astype(np.int64) / 1e6 if values.dtype.kind in "mM" else values


def value_labels(values: NDArray[Any], categorical: bool, time: Time | None) -> list[str]:
    if categorical:
        return [f"{v:.15g}" if isinstance(v, float) else str(v) for v in values]
    places = places_of(values)
    return [(time.text if time else number)(place, np.ptp(places)) for place in places]


def feature_grid(
    model: ExplainedModel, feature: int, resolution: int
) -> tuple[Array, NDArray[np.intp]]:
    """Returns the values to try, and the place among them of each row, or -1 if it has none."""
    column = model.data[:, feature]
    if feature in model.choices:
        grid = model.choices[feature]
        return grid, np.where(np.isin(column, grid), np.searchsorted(grid, column), -1)
    is_number = model.is_number(model.data)[:, feature]
    grid = _grid(column[is_number], resolution)
    return grid, np.where(is_number, np.searchsorted(grid[:-1] / 2 + grid[1:] / 2, column), -1)


def user_values(model: ExplainedModel, feature: int, grid: Array) -> NDArray[Any]:
    if feature in model.encoding.categories:
        return np.fromiter((model.encoding.value(feature, value) for value in grid), object)
    if time := model.encoding.times.get(feature):
        return (1e6 * grid).round().astype("m8[us]" if time is Time.DURATIONS else "M8[us]")
    return grid


def feature_effect(model: ExplainedModel, feature: int, output: int, resolution: int) -> Effect:
    column, (grid, nearest) = model.data[:, feature], feature_grid(model, feature, resolution)
    shares = np.bincount(nearest[nearest >= 0], minlength=len(grid)) / len(column)
    is_text, end = feature in model.encoding.categories, len(grid)
    apart = np.unique(column[np.isnan(column) if is_text else nearest < 0])
    every_share = np.array([*shares, *(same(column, value).mean() for value in apart)])
    values = np.concatenate([grid, apart])[:, None]
    mean, low, high, sd = score_changes(model, [feature], values, every_share, output)
    levels = [
        Level(
            model.encoding.text(feature, value),
            *(float(each[i]) for each in (mean, low, high, every_share, sd) if each is not None),
        )
        for i, value in enumerate(apart, end)
    ]
    return Effect(
        model.feature_names[feature],
        model.output_names[output],
        feature in model.choices,
        user_values(model, feature, grid),
        mean=mean[:end],
        low=low[:end],
        high=high[:end],
        shares=shares,
        levels=levels,
        sd=None if sd is None else sd[:end],
        time=model.encoding.times.get(feature),
    )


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


def score_changes(
    model: ExplainedModel, features: Sequence[int], values: Array, shares: Array, output: int
) -> tuple[Array, Array, Array, Array | None]:
    """Sets the features to each row of `values`, and measures the change of the score.

    Returns its mean, the two ends of its spread over the rows, and the mean's standard error.
    """
    bags = model.bags_by_columns
    if not len(values) or set(features) <= model.ignored:
        mean, low, high, sd = np.zeros((4, len(values)))
        return mean, low, high, sd if bags else None
    sample = model.sample(_MOST_ROWS)
    changed = np.repeat(model.data[:1], len(values), axis=0)
    changed[:, features] = values
    rows, changed = model.own_rows(model.data[sample]), model.own_rows(changed)

    def tried(network: ColumnNetwork) -> Array:
        """Returns ``(values, rows, networks)``."""
        inputs, found = network.inputs(rows), []
        others = network.sums(inputs) - network.parts(inputs, features).sum(0)
        for part in network.parts(network.inputs(changed), features).sum(0):
            scores = network.rest(others + part)
            # A change that all class logits share has no effect.
            common = scores.mean(-1) if model.softmax else 0
            found.append((scores[..., output] - common).reshape(len(rows), -1).clone())
        return torch.stack(found).numpy()

    scores = np.concatenate([tried(each) for each in (model.by_columns, bags) if each], 2)
    pairs = zip(features, values.T, strict=True)
    weights = np.min([model.support.weights(*pair, sample, features) for pair in pairs], 0)
    # The data may hold none of the categories that the estimator learned.
    means, levels = split_scores(scores, weights, shares if shares.any() else shares + 1)
    changes = np.where(weights == weights.max(1, keepdims=True), (scores - levels)[..., 0], np.nan)
    low, high = np.nanquantile(changes, _SPREAD, axis=1)
    if bags is None:
        return means[:, 0], low, high, None
    # Where the effect differs between rows, its mean also depends on which rows were drawn.
    of_rows = np.nanstd(changes, 1) / np.sqrt(np.isfinite(changes).sum(1))
    return means[:, 0], low, high, np.hypot(standard_error(means[:, 1:] - means[:, :1], 1), of_rows)

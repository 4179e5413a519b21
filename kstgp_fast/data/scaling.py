"""Maps a table from the user's units to a network's inputs."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._core import memory
from .columns import Array, as_table
from .encoding import Encoding

# An outlier is further than this many typical deviations from the median (6.7 sd of a normal).
_FENCE = 10.0
_LEAST_CLUSTER = 10  # different values


class Indicator(NamedTuple):
    """An input that is 1 where a column has one value, and 0 elsewhere."""

    input: int
    column: int
    value: float  # as in encoded rows: a category's position, a code such as -1000, or NaN


class Squeeze(NamedTuple):
    """Pulls in a column's long tails, as ``asinh((x - origin) / width)``."""

    origin: float
    width: float

    def apply(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.arcsinh(np.nan_to_num((values - self.origin) / self.width, nan=np.nan))

    def undo(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.origin + self.width * np.sinh(values)


class Bends(NamedTuple):
    """Brings far values near, along straight pieces that take each of `knots` to its place."""

    knots: tuple[float, ...]
    places: tuple[float, ...]

    def apply(self, values: Array) -> Array:
        return _broken_line(values, self.knots, self.places)

    def undo(self, values: Array) -> Array:
        return _broken_line(values, self.places, self.knots)


def _broken_line(values: Array, xs: Sequence[float], ys: Sequence[float]) -> Array:
    """Interpolates linearly, and goes on along the first and the last piece."""
    x, y = np.array(xs), np.array(ys)
    piece = (np.searchsorted(x, values) - 1).clip(0, len(x) - 2)
    with np.errstate(over="ignore", invalid="ignore"):
        share = (values - x[piece]) / np.diff(x)[piece]
        found: Array = y[piece] + share * np.diff(y)[piece]
    return found


@dataclass(frozen=True)
class Scaling:
    """Computes ``clip((x - centre) / half_range, -limit, limit)`` for each column of numbers.

    A skewed column is squeezed first, and one with far values is then bent. A category, a missing
    value or a code sets an Indicator, and for the last two the column's `fill` stands in as its
    number. Input j comes from column j, which for a categorical column is its first indicator. The
    other indicators follow the last column.
    """

    centre: Array
    half_range: Array
    limit: Array
    # Released pickles lack the following fields, and so read these defaults.
    squeezes: tuple[tuple[int, Squeeze], ...] = ()
    indicators: tuple[Indicator, ...] = ()
    fill: Array | None = None
    encoding: Encoding = Encoding({}, gaps=False)  # noqa: RUF009
    bends: tuple[tuple[int, Bends], ...] = ()

    @classmethod
    def identity(cls, columns: int) -> "Scaling":
        return cls(np.zeros(columns), np.ones(columns), np.full(columns, np.inf))

    @property
    def groups(self) -> list[list[int]]:
        """The inputs that come from each column."""
        groups = [[column] for column in range(len(self.centre))]
        for each in self.indicators:
            if each.input != each.column:
                groups[each.column].append(each.input)
        return groups

    @property
    def input_count(self) -> int:
        return len(self.centre) + sum(each.input != each.column for each in self.indicators)

    @property
    def ignored(self) -> set[int]:
        """The columns that reach no input."""
        return set(np.flatnonzero(self.limit == 0).tolist()) - {i.column for i in self.indicators}

    def without(self, columns: Collection[int]) -> "Scaling":
        """Returns a scaling that ignores these columns, and holds nothing of their values."""
        gone = np.isin(np.arange(len(self.centre)), list(columns))
        following = itertools.count(len(gone))
        indicators = tuple(
            each if each.input == each.column else each._replace(input=next(following))
            for each in self.indicators
            if not gone[each.column]
        )
        return replace(
            self,
            centre=np.where(gone, 0, self.centre),
            half_range=np.where(gone, 1, self.half_range),
            limit=np.where(gone, 0, self.limit),
            squeezes=tuple(pair for pair in self.squeezes if not gone[pair[0]]),
            indicators=indicators,
            fill=None if self.fill is None else np.where(gone, 0, self.fill),
            encoding=self.encoding.only(dict.fromkeys(columns, ())),
            bends=tuple(pair for pair in self.bends if not gone[pair[0]]),
        )

    def apply(self, table: Any) -> Array:
        """Returns the network's inputs for a table, or a row, in the form that `fit` took."""
        if len((table := as_table(table)).shape) != 2:
            flat = self.apply(table.reshape(-1, table.shape[-1]))
            return flat.reshape(*table.shape[:-1], -1)
        return self.inputs(self.encoding.encode(table))

    def inputs(self, rows: Array) -> Array:
        """Returns the network's inputs for encoded rows, ``(..., columns)``."""
        shape = *rows.shape[:-1], self.input_count
        memory.require(f"an array of {shape} inputs", 8 * int(np.prod(shape)), torch.device("cpu"))
        inputs, compact = np.zeros(shape), self.compact(rows)
        inputs[..., : rows.shape[-1]] = compact[..., 0]
        cells = compact[..., 1].nonzero()
        targets = np.array([0, *(each.input for each in self.indicators)])
        inputs[(*cells[:-1], targets[compact[..., 1][cells].astype(int)])] = 1
        return inputs

    def compact(self, rows: Array) -> Array:
        """Returns what `inputs` does in a size that follows the table's, ``(..., columns, 2)``.

        A cell has its scaled number, and then the indicator that it sets, counted from 1.
        """
        numbers = np.clip(self.unclipped(rows), -self.limit, self.limit)
        return np.stack([numbers, self.set_indicators(rows)], -1)

    @functools.cached_property
    def _lookups(self) -> dict[int, tuple[Array, NDArray[np.intp]]]:
        """For each column with indicators, their values in order and their counts from 1."""
        table = np.array(self.indicators, dtype=float).reshape(-1, 3)
        order = np.argsort(table[:, 2], kind="stable")
        owned = {int(c): order[table[order, 1] == c] for c in np.unique(table[:, 1])}
        return {column: (table[own, 2], own + 1) for column, own in owned.items()}

    def set_indicators(self, rows: Array) -> NDArray[np.intp]:
        """Returns the indicator that each cell sets, counted from 1, or 0 if it sets none."""
        found = np.zeros(rows.shape, np.intp)
        for column, (values, counted) in self._lookups.items():
            places = np.minimum(np.searchsorted(values, rows[..., column]), len(values) - 1)
            found[..., column] = counted[places] * same(values[places], rows[..., column])
        return found

    def is_number(self, rows: Array) -> NDArray[np.bool_]:
        """Marks the cells that lie on a curve: not categories, missing values or codes."""
        found: NDArray[np.bool_] = ~np.isnan(rows) & (self.set_indicators(rows) == 0)
        found[..., list(self.encoding.categories)] = False
        return found

    @property
    def _steps(self) -> list[tuple[int, Squeeze | Bends]]:
        return [*self.squeezes, *self.bends]

    def unclipped(self, rows: Array) -> Array:
        if self.fill is not None:
            rows = np.where(self.is_number(rows), rows, self.fill)
            for column, step in self._steps:
                rows[..., column] = step.apply(rows[..., column])
        with np.errstate(over="ignore"):
            return (rows - self.centre) / self.half_range

    def undo(self, inputs: Array) -> Array:
        """Returns the user's units for each column's own input."""
        rows = inputs * self.half_range + self.centre
        for column, step in reversed(self._steps):
            rows[..., column] = step.undo(rows[..., column])
        return rows


def same(values: Array, others: Array | float) -> NDArray[np.bool_]:
    """Compares encoded values, among which one missing value equals another."""
    return (values == others) | (np.isnan(values) & np.isnan(others))


def usual_range(column: Array) -> tuple[float, float]:
    """Returns the least and the greatest value that are not outliers."""
    if not len(column):
        return 0.0, 0.0
    halves = column / 2  # No difference of these overflows.
    deviations = abs(halves - np.quantile(halves, 0.5, method="lower"))
    if not deviations.any():
        return column[0], column[0]
    # Zeros are left out so that binary and sparse columns keep their range. The second quantile
    # keeps a second cluster that holds more than a tenth of the values.
    typical = np.quantile(deviations[deviations > 0], 0.5, method="lower")
    usual = (deviations / _FENCE <= typical) | (
        deviations <= np.quantile(deviations, 0.9, method="lower")
    )
    return column[usual].min(), column[usual].max()


def main_range(values: Array, counts: Array) -> tuple[float, float]:
    """Returns the usual range or, if that is mostly one gap, its side with more of the rows."""
    low, high = usual_range(values)
    inside = np.unique(values[(values >= low) & (values <= high)])
    if len(inside) < 2 * _LEAST_CLUSTER:
        return low, high
    gaps = np.diff(inside / 2)
    before = int(gaps.argmax()) + 1
    if gaps.max() < 0.8 * gaps.sum() or min(before, len(inside) - before) < _LEAST_CLUSTER:
        return low, high
    if counts[values < inside[before]].sum() >= counts.sum() / 2:
        return low, inside[before - 1]
    return inside[before], high

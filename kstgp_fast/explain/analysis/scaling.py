"""Maps a table from the user's units to a network's inputs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import Array, cell_array, dense
from .encoding import Encoding

# An outlier is further than this many typical deviations from the median (6.7 sd of a normal).
_FENCE = 10.0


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


@dataclass(frozen=True)
class Scaling:
    """Computes ``clip((x - centre) / half_range, -limit, limit)`` for each column of numbers.

    A skewed column is squeezed first. A category, a missing value or a code sets an Indicator, and
    for the last two the column's `fill` stands in as its number. Input j comes from column j, which
    for a categorical column is its first indicator. The other indicators follow the last column.
    """

    centre: Array
    half_range: Array
    limit: Array
    # Released pickles lack the following fields, and so read these defaults.
    squeezes: tuple[tuple[int, Squeeze], ...] = ()
    indicators: tuple[Indicator, ...] = ()
    fill: Array | None = None
    encoding: Encoding = Encoding({}, gaps=False)  # noqa: RUF009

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

    def apply(self, table: Any) -> Array:
        """Returns the network's inputs for a table, or a row, in the form that `fit` took."""
        if not hasattr(table, "columns"):
            table = cell_array(dense(table))
            if table.ndim != 2:
                flat = self.apply(table.reshape(-1, table.shape[-1]))
                return flat.reshape(*table.shape[:-1], -1)
        return self.inputs(self.encoding.encode(table))

    def inputs(self, rows: Array) -> Array:
        """Returns the network's inputs for encoded rows, ``(..., columns)``."""
        inputs = np.zeros((*rows.shape[:-1], self.input_count))
        inputs[..., : rows.shape[-1]] = np.clip(self.unclipped(rows), -self.limit, self.limit)
        for each in self.indicators:
            inputs[..., each.input] = same(rows[..., each.column], each.value)
        return inputs

    def is_number(self, rows: Array) -> NDArray[np.bool_]:
        """Marks the cells that lie on a curve: not categories, missing values or codes."""
        found = ~np.isnan(rows)
        found[..., list(self.encoding.categories)] = False
        for each in self.indicators:
            if each.column not in self.encoding.categories:
                found[..., each.column] &= rows[..., each.column] != each.value
        return found

    def unclipped(self, rows: Array) -> Array:
        if self.fill is not None:
            rows = np.where(self.is_number(rows), rows, self.fill)
            for column, squeeze in self.squeezes:
                rows[..., column] = squeeze.apply(rows[..., column])
        with np.errstate(over="ignore"):
            return (rows - self.centre) / self.half_range

    def undo(self, inputs: Array) -> Array:
        """Returns the user's units for each column's own input."""
        rows = inputs * self.half_range + self.centre
        for column, squeeze in self.squeezes:
            rows[..., column] = squeeze.undo(rows[..., column])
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

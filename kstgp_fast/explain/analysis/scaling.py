"""Maps a table from the user's units to a network's inputs."""

from dataclasses import dataclass

import numpy as np

from .columns import Array

# An outlier is further than this many typical deviations from the median (6.7 sd of a normal).
_FENCE = 10.0
_LIMIT = 3.0


@dataclass(frozen=True)
class Scaling:
    """Computes ``clip((x - centre) / half_range, -limit, limit)`` for each column."""

    centre: Array
    half_range: Array
    limit: Array

    @classmethod
    def identity(cls, columns: int) -> "Scaling":
        return cls(np.zeros(columns), np.ones(columns), np.full(columns, np.inf))

    @classmethod
    def fit(cls, rows: Array) -> "Scaling":
        """Sends each column's range, outliers aside, to [-1, 1], and a constant column to 0."""
        low, high = np.array([usual_range(column) for column in rows.T]).T
        # A column that differs only by rounding is constant too.
        varies = high / 2 - low / 2 > 4 * np.spacing(np.maximum(abs(low), abs(high)))
        return cls(low / 2 + high / 2, np.where(varies, high / 2 - low / 2, 1), _LIMIT * varies)

    def apply(self, rows: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.clip((rows - self.centre) / self.half_range, -self.limit, self.limit)

    def slope(self, inputs: Array) -> Array:
        """Returns the derivative of `apply` at the rows that gave these inputs."""
        return (abs(inputs) < self.limit) / self.half_range

    def undo(self, inputs: Array) -> Array:
        return inputs * self.half_range + self.centre


def usual_range(column: Array) -> tuple[float, float]:
    """Returns the least and the greatest value that are not outliers."""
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

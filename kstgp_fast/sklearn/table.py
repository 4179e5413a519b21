"""A table's encoded rows with their targets and weights, and the checks of those two."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array

from ..data.cells import is_time
from ..data.columns import Array, array_values
from ..data.encoding import UNSEEN


class Table(NamedTuple):
    """Holds encoded rows, with their targets as numbers."""

    features: Array
    targets: NDArray[Any]
    weights: Array

    def take(self, rows: NDArray[Any]) -> "Table":
        return Table(*(column[rows] for column in self))

    def merged(self) -> "Table":
        """Sorts the rows and merges equal ones, so that order is irrelevant and weights count."""
        # NaN would differ from itself, and infinity was refused.
        cells = np.nan_to_num(np.column_stack([self.features, self.targets]), nan=np.inf)
        order = np.lexsort(cells.T[::-1])
        firsts = np.flatnonzero(np.r_[True, (cells[order[1:]] != cells[order[:-1]]).any(1)])
        return self.take(order[firsts])._replace(
            weights=np.add.reduceat(self.weights[order], firsts)
        )

    def recoded(self, kept: dict[int, list[int]]) -> "Table":
        """Returns the rows as ``Encoding.only(kept)`` encodes them."""
        features = self.features.copy()
        for index, positions in kept.items():
            column = features[:, index]
            is_gap = np.isnan(column) & bool(positions)
            places = np.where(
                np.isin(column, positions), np.searchsorted(positions, column), UNSEEN
            )
            features[:, index] = np.where(is_gap, np.nan, places)
        return self._replace(features=features)


def copies(weights: Array) -> Array:
    """Returns how many rows each one stands for. Fractions are raised to a mean of 1."""
    return weights * max(1, np.count_nonzero(weights) / weights.sum())


def check_targets(y: Any, *, are_labels: bool) -> None:
    """scikit-learn's own check misses None and pandas' NA, and takes dates for numbers."""
    cells = np.asarray(y)
    if cells.dtype.kind in "OmM" and cells.ndim:
        values = array_values(cells.ravel())
        if (missing := np.equal(values, np.array(None)).reshape(cells.shape)).any():
            raise ValueError(f"y has missing values (NaN), first in row {missing.nonzero()[0][0]}")
        if not are_labels and any(map(is_time, values)):
            raise ValueError("y holds dates or durations; convert them to numbers")


def checked_weights(sample_weight: Any, rows: int) -> Array:
    if sample_weight is None:
        return np.ones(rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weights: Array = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},); got {weights.shape}")
    if (weights < 0).any():
        raise ValueError(f"sample_weight must not be negative; got {weights.min():g}")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row; at least one must be non-zero")
    return weights

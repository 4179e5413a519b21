"""Tells which rows could occur, so that no explanation rests on what the model says elsewhere.

Importance and effects give a row other values of one feature. A pair of values that the data rules
out, such as a tall child, is left out of their averages.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.columns import Array

_MOST_BINS = 8
# A pair of bins is ruled out if it is empty, though independent columns would put this many there.
_EXPECTED_ROWS = 10
_MOST_PARTNERS = 32  # In a wider table a column is compared with the most correlated ones.
# The weights of a row that is ruled out, by whether it lies beside one that is not. They matter
# only where the possible rows alone do not link all of a feature's values.
_BESIDE, _FAR = 1e-4, 1e-8


class Support:
    """Cuts each column of encoded rows at its quantiles, and finds the pairs that never meet."""

    def __init__(self, rows: Array, counts: Array) -> None:
        self._counts = counts
        self._size = int(np.clip(np.sqrt(counts.sum() / (1.2 * _EXPECTED_ROWS)), 2, _MOST_BINS))
        # A missing value sorts last.
        self._columns = np.nan_to_num(rows.T, nan=np.inf)
        self._orders = self._columns.argsort(1, kind="stable")
        self._bins = np.array([self._bins_of(*pair) for pair in enumerate(self._columns)])
        centred = (self._bins - self._bins.mean(1, keepdims=True)).astype(np.float32)
        self._unit_columns = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-30)

    def _ranks(self, feature: int) -> Array:
        """Returns the share of the rows before each place in the feature's order, and then 1."""
        return np.r_[0, self._counts[self._orders[feature]].cumsum()] / self._counts.sum()

    def _bins_of(self, feature: int, values: Array) -> NDArray[np.intp]:
        ordered, ranks = self._columns[feature, self._orders[feature]], self._ranks(feature)
        # A value between two rows counts as the later one, so that it never has an empty bin.
        values = ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)]
        first, last = np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right")
        bins = (self._size * (ranks[first] + ranks[last]) / 2).astype(np.intp)
        return np.minimum(bins, self._size - 1)

    def spread_rows(self, feature: int, count: int) -> NDArray[np.intp]:
        """Returns the rows that hold `count` evenly spaced quantiles of a feature."""
        places = np.searchsorted(self._ranks(feature)[1:], (np.arange(count) + 0.5) / count)
        rows: NDArray[np.intp] = self._orders[feature, places]
        return rows

    def _ruled_out(self, feature: int, partner: int) -> NDArray[np.bool_]:
        size = self._size
        pairs = self._bins[feature] * size + self._bins[partner]
        met = np.bincount(pairs, self._counts, size**2).reshape(size, size)
        return (met == 0) & (np.outer(met.sum(1), met.sum(0)) >= _EXPECTED_ROWS * met.sum())

    def meet(self, features: Sequence[int], grids: Sequence[Array]) -> NDArray[np.bool_]:
        """Marks the pairs of two features' values that could occur together."""
        bins = (self._bins_of(*pair) for pair in zip(features, grids, strict=True))
        return ~self._ruled_out(*features)[np.ix_(*bins)]

    def weights(
        self, feature: int, values: Array, rows: Any = slice(None), changed: Sequence[int] = ()
    ) -> Array:
        """Returns ``(values, rows)``: 1 if a row could have a value, and otherwise next to 0.

        The `changed` features get other values too, so their present ones rule nothing out.
        """
        possible = np.ones((self._size, len(self._counts[rows])), dtype=bool)
        likeness = abs(self._unit_columns @ self._unit_columns[feature])
        for partner in np.argsort(-likeness, kind="stable")[: _MOST_PARTNERS + 1]:
            if partner not in (feature, *changed):
                possible &= ~self._ruled_out(feature, partner)[:, self._bins[partner, rows]]
        padded = np.pad(possible, ((1, 1), (0, 0)))
        weights = np.where(possible, 1, np.where(padded[:-2] | padded[2:], _BESIDE, _FAR))
        return weights[self._bins_of(feature, np.nan_to_num(values, nan=np.inf))]


def split_scores(scores: Array, weights: Array, shares: Array) -> tuple[Array, Array]:
    """Fits ``scores[value, row] = effect[value] + level[row]`` by weighted least squares.

    `scores` has the outputs as a third axis. The effects are centred on the values' `shares`, so a
    row's level is its mean score over the values. Where all weights are 1 both are plain means.
    """
    if (weights == 1).all():
        effects = scores.mean(1)
    else:
        within = weights / weights.sum(0)
        deviations = scores - np.einsum("vr,vro->ro", within, scores)
        links = np.diag(weights.sum(1)) - weights @ within.T
        totals = np.einsum("vr,vro->vo", weights, deviations)
        # The effects are fixed only up to a constant, so the first is held at 0.
        effects = np.pad(np.linalg.solve(links[1:, 1:], totals[1:]), ((1, 0), (0, 0)))
    effects -= shares @ effects / shares.sum()
    weights = weights * shares[:, None]
    levels = np.einsum("vr,vro->ro", weights / weights.sum(0), scores - effects[:, None])
    return effects, levels

"""Holds a table's rows as training takes them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.columns import Array
from ..data.scaling import Scaling


class Rows(NamedTuple):
    numbers: Tensor  # (rows, columns with a curve), scaled
    codes: Tensor  # (rows, columns with indicators): the one that is set, counted from 1, or 0
    targets: Tensor  # as the Task has encoded them
    weights: Tensor  # (rows,), with a mean of 1

    def take(self, indices: Tensor) -> "Rows":
        return Rows(*(column[indices] for column in self))

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(column.to(device) for column in self))


class Layout:
    """Splits a network's inputs into those that need curves, and indicators.

    An indicator is only ever 0 or 1, so it is trained as one weight for each unit, which a row
    looks up. The weights of a column's categories are held to a mean of zero over the rows, which
    makes an unseen category neutral.
    """

    def __init__(
        self, scaling: Scaling, rows: Array, weights: Array, signs: NDArray[np.int_]
    ) -> None:
        self.scaling = scaling
        self.numbers = np.flatnonzero(scaling.limit).tolist()
        self.signs = torch.from_numpy(signs[self.numbers])
        self.indicators = [each.input for each in scaling.indicators]
        owners = np.array([each.column for each in scaling.indicators], dtype=int)
        self._coded = np.unique(owners)
        codes = scaling.set_indicators(rows)[:, self._coded]
        totals = np.bincount(codes.ravel(), weights.repeat(codes.shape[1]), len(owners) + 1)[1:]
        self.shares = torch.from_numpy(totals / weights.sum())  # of the rows, for each indicator
        is_category = np.isin(owners, list(scaling.encoding.categories))
        within = is_category * totals / np.bincount(owners, totals)[owners]
        self._owners, self._within = torch.from_numpy(owners), torch.from_numpy(within)[:, None]

    def rows(self, rows: Array, targets: Tensor, weights: Array) -> Rows:
        cells = self.scaling.compact(rows)
        numbers = np.ascontiguousarray(cells[:, self.numbers, 0], np.float32)
        codes = np.ascontiguousarray(cells[:, self._coded, 1], np.int64)
        shares = (weights / weights.mean()).astype(np.float32)
        return Rows(*map(torch.from_numpy, (numbers, codes, targets.numpy(), shares)))

    def centred(self, weights: Tensor) -> Tensor:
        """Takes each column's mean out of its categories' weights, ``(indicators, units)``."""
        owners, within = self._owners.to(weights.device), self._within.to(weights.dtype)
        means = weights.new_zeros(len(self.scaling.limit), weights.shape[1])
        means = means.index_add(0, owners, within.to(weights.device) * weights)
        return weights - means.index_select(0, owners)

    def looked_up(self, codes: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of the weights of each row's indicators, ``(rows, units)``."""
        table = torch.nn.functional.pad(self.centred(weights), (0, 0, 1, 0))
        return torch.nn.functional.embedding_bag(codes, table, mode="sum")

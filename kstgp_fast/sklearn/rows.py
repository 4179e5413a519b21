"""Holds a table's rows as training takes them, and the two kinds of loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.columns import Array
from ..data.scaling import Scaling, same


class Rows(NamedTuple):
    numbers: Tensor  # (rows, columns with a curve), scaled
    indicators: Tensor  # (rows, indicators), centred by the Layout
    targets: Tensor  # (rows, outputs): standardised values, or 1 for a row's class and 0 elsewhere
    weights: Tensor  # (rows,), with a mean of 1

    def take(self, indices: Tensor) -> "Rows":
        return Rows(*(column[indices] for column in self))

    def to(self, target: torch.device | torch.dtype) -> "Rows":
        return Rows(*(column.to(target) for column in self))


class Layout:
    """Splits a network's inputs into those that need curves, and indicators.

    An indicator is only ever 0 or 1, so it is trained as one weight for each unit. The weights of
    a column's categories are held to a mean of zero over the rows, which makes an unseen category
    neutral.
    """

    def __init__(
        self, scaling: Scaling, rows: Array, weights: Array, signs: NDArray[np.int_]
    ) -> None:
        self.scaling = scaling
        self.numbers = np.flatnonzero(scaling.limit).tolist()
        self.signs = torch.from_numpy(signs[self.numbers])
        self.indicators = [each.input for each in scaling.indicators]
        shares = np.array([weights @ same(rows[:, c], value) for _, c, value in scaling.indicators])
        owners = np.array([each.column for each in scaling.indicators])
        groups = (np.flatnonzero(owners == column) for column in scaling.encoding.categories)
        self._groups = [(g, shares[g] / shares[g].sum()) for g in groups if len(g)]

    def rows(self, rows: Array, targets: Tensor, weights: Array) -> Rows:
        inputs = self.scaling.inputs(rows)
        indicators = inputs[:, self.indicators]
        for group, shares in self._groups:
            indicators[:, group] -= indicators[:, group].sum(1, keepdims=True) * shares
        arrays = inputs[:, self.numbers], indicators, targets.numpy(), weights / weights.mean()
        return Rows(*(torch.from_numpy(np.ascontiguousarray(a, np.float32)) for a in arrays))

    def centred(self, weights: Tensor) -> Tensor:
        """Turns weights ``(indicators, units)`` for centred indicators into plain ones."""
        values = weights.numpy().copy()
        for group, shares in self._groups:
            values[group] -= shares @ values[group]
        return torch.from_numpy(values)


class Task(NamedTuple):
    """Its functions take scores and targets that broadcast, with the outputs last."""

    losses: Callable[[Tensor, Tensor], Tensor]  # of each row
    slopes: Callable[[Tensor, Tensor], Tensor]  # of those losses, for each score
    link: Callable[[Tensor], Tensor]  # from the targets' mean to the best constant score
    score: Callable[[Tensor, Rows], Tensor]

    def loss(self, scores: Tensor, rows: Rows) -> Tensor:
        return (self.losses(scores, rows.targets) * rows.weights).mean()

    def constant(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Returns the best constant scores for each row of `weights`, ``(..., rows)``."""
        return self.link(weights @ targets / weights.sum(-1, keepdim=True).clamp(min=1e-30))


def _cross_entropies(scores: Tensor, targets: Tensor) -> Tensor:
    if scores.shape[-1] == 1:
        return torch.nn.functional.softplus(scores * (1 - 2 * targets))[..., 0]
    return -(scores.log_softmax(-1) * targets).sum(-1)


def _cross_entropy_slopes(scores: Tensor, targets: Tensor) -> Tensor:
    return (scores.sigmoid() if scores.shape[-1] == 1 else scores.softmax(-1)) - targets


def _logits(shares: Tensor) -> Tensor:
    return shares.logit(1e-6) if shares.shape[-1] == 1 else shares.clamp(min=1e-6).log()


def _accuracy(scores: Tensor, rows: Rows) -> Tensor:
    if scores.shape[1] == 1:
        wrong = (scores[:, 0] > 0) != rows.targets[:, 0]
    else:
        wrong = scores.argmax(1) != rows.targets.argmax(1)
    return 1 - (wrong * rows.weights).mean()


def _r_squared(scores: Tensor, rows: Rows) -> Tensor:
    def errors(predicted: Tensor) -> Tensor:
        return rows.weights @ (predicted - rows.targets).square()

    spread = errors(rows.weights @ rows.targets / len(scores))
    return torch.where(spread > 0, 1 - errors(scores) / spread, 0).mean()


CLASSIFICATION = Task(_cross_entropies, _cross_entropy_slopes, _logits, _accuracy)
REGRESSION = Task(
    lambda scores, targets: (scores - targets).square().mean(-1),
    lambda scores, targets: (scores - targets) * (2 / scores.shape[-1]),
    lambda means: means,
    _r_squared,
)

"""The losses that an estimator can minimise, each with the form in which it takes the targets."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.columns import Array
from ..explain.analysis.neurons import layer_bias
from ..nn.linear import GPLinear
from .rows import Rows

_MOST_LOG = 30.0  # A wild first score must not overflow its exponential.
# The quantile loss has a scale of at most so many usual spreads, and reaches so many scales.
_WIDEST_SCALE, _FURTHEST = 10.0, 30.0


class Task(ABC):
    """Its methods take scores and encoded targets that broadcast, with the outputs last."""

    outputs: int
    measure: str  # the name of `score`

    @abstractmethod
    def encoded(self, targets: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss of each row."""

    @abstractmethod
    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Returns the slope of a row's loss for each of its scores."""

    @abstractmethod
    def constant(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Returns the best constant scores for each row of `weights`, ``(..., rows)``."""

    @abstractmethod
    def score(self, scores: Tensor, rows: Rows) -> Tensor: ...

    @abstractmethod
    def dispersion(self, loss: float) -> float:
        """Returns what divides the losses into a negative log-likelihood, given their mean."""

    def finish(self, outer: GPLinear) -> None:
        """Gives a trained network's last layer the targets' units."""
        return

    def loss(self, scores: Tensor, rows: Rows) -> Tensor:
        return (self.losses(scores, rows.targets) * rows.weights).mean()


class Classification(Task):
    """The targets are positions among the classes. Two classes share one output."""

    measure = "accuracy"

    def __init__(self, class_weights: Array) -> None:
        self.classes, self._class_weights = len(class_weights), torch.from_numpy(class_weights)
        self.outputs = 1 if self.classes == 2 else self.classes

    def encoded(self, targets: NDArray[Any]) -> Tensor:
        return torch.from_numpy(targets).float()[:, None]

    def weights(self, targets: Tensor) -> Tensor:
        """Returns the weight of each row's class."""
        return self._class_weights.to(targets.dtype).to(targets.device)[targets[..., 0].long()]

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        if self.outputs == 1:
            losses = torch.nn.functional.softplus(scores * (1 - 2 * targets))
        else:
            losses = -scores.log_softmax(-1).gather(-1, _places(scores, targets))
        return losses[..., 0] * self.weights(targets)

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        if self.outputs == 1:
            slopes = scores.sigmoid() - targets
        else:
            places = _places(scores, targets)
            slopes = scores.softmax(-1).scatter_add_(-1, places, scores.new_full(places.shape, -1))
        return slopes.mul_(self.weights(targets)[..., None])

    def constant(self, targets: Tensor, weights: Tensor) -> Tensor:
        totals = weights.new_zeros(*weights.shape[:-1], self.classes)
        totals.index_add_(-1, targets[:, 0].long(), weights * self.weights(targets))
        shares = totals / totals.sum(-1, keepdim=True).clamp(min=1e-30)
        return shares[..., 1:].logit(1e-6) if self.outputs == 1 else shares.clamp(min=1e-6).log()

    def score(self, scores: Tensor, rows: Rows) -> Tensor:
        chosen = scores[:, 0] > 0 if self.outputs == 1 else scores.argmax(1)
        return 1 - ((chosen != rows.targets[:, 0]) * rows.weights).mean()

    def dispersion(self, loss: float) -> float:
        return 1.0


def _places(scores: Tensor, targets: Tensor) -> Tensor:
    return targets.long().expand(*scores.shape[:-1], 1)


class Regression(Task):
    """Minimises the squared error of standardised targets. The other losses derive from it."""

    measure, has_log_link = "R²", False

    def __init__(self, targets: Array, weights: Array) -> None:
        self.outputs = targets.shape[1]
        size = np.maximum(abs(targets).max(0), np.finfo(float).tiny)  # Squares can overflow.
        self._centre, self._scale = (size * t for t in self._standard(targets / size, weights))

    def _standard(self, targets: Array, weights: Array) -> tuple[Array, Array]:
        """Returns the centre and the scale of each target."""
        mean = np.average(targets, 0, weights)
        return mean, np.sqrt(np.average((targets - mean) ** 2, 0, weights))

    def encoded(self, targets: NDArray[Any]) -> Tensor:
        scale = np.where(self._scale > 0, self._scale, 1)
        return torch.from_numpy((targets - self._centre) / scale).float()

    @property
    def _units(self) -> tuple[Tensor, Tensor]:
        """The factor and the offset that give a score the targets' units."""
        return torch.from_numpy(self._scale), torch.from_numpy(self._centre)

    @torch.no_grad()
    def finish(self, outer: GPLinear) -> None:
        # A curve is linear in its control values, so the outer ones can carry the units.
        factor, offset = self._units
        outer.control_y.mul_(factor[:, None, None])
        outer.bias = torch.nn.Parameter(layer_bias(outer) * factor + offset)

    def finished(self, scores: Tensor) -> Tensor:
        """Returns what these scores are after `finish`."""
        factor, offset = self._units
        return scores.double() * factor + offset

    def _errors(self, scores: Tensor, targets: Tensor) -> Tensor:
        return (scores - targets).square()

    def _error_slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return 2 * (scores - targets)

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self._errors(scores, targets).mean(-1)

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self._error_slopes(scores, targets) / self.outputs

    def typical(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Returns what the loss asks a model to predict of these rows."""
        return weights @ targets / weights.sum(-1, keepdim=True).clamp(min=1e-30)

    def constant(self, targets: Tensor, weights: Tensor) -> Tensor:
        typical = self.typical(targets, weights)
        return typical.clamp(min=1e-6).log() if self.has_log_link else typical

    def score(self, scores: Tensor, rows: Rows) -> Tensor:
        """Returns the share of a constant's loss that the scores save."""
        constant = self.constant(rows.targets, rows.weights)
        left, whole = (rows.weights @ self._errors(t, rows.targets) for t in (scores, constant))
        return torch.where(whole > 0, 1 - left / whole, 0).mean()

    def dispersion(self, loss: float) -> float:
        return 2 * loss / self.outputs  # That is exact for squares, and near enough for the rest.


class Poisson(Regression):
    """The score is the logarithm of the mean, and the loss is half the deviance."""

    measure, has_log_link = "D²", True

    def _standard(self, targets: Array, weights: Array) -> tuple[Array, Array]:
        return np.zeros(self.outputs), np.average(targets, 0, weights)

    @property
    def _units(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(np.ones(self.outputs)), torch.from_numpy(np.log(self._scale))

    def _errors(self, scores: Tensor, targets: Tensor) -> Tensor:
        at_best = torch.xlogy(targets, targets) - targets
        return scores.clamp(max=_MOST_LOG).exp() - targets * scores + at_best

    def _error_slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return scores.clamp(max=_MOST_LOG).exp() - targets


class Gamma(Poisson):
    def _errors(self, scores: Tensor, targets: Tensor) -> Tensor:
        excess = targets.clamp(min=1e-30).log() - scores
        return excess.clamp(max=_MOST_LOG).expm1() - excess

    def _error_slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return -(targets.log() - scores).clamp(max=_MOST_LOG).expm1()


class Quantile(Regression):
    """Minimises the pinball loss."""

    measure = "D²"

    def __init__(self, targets: Array, weights: Array, quantile: float) -> None:
        self._quantile = quantile
        super().__init__(targets, weights)

    def _standard(self, targets: Array, weights: Array) -> tuple[Array, Array]:
        # Outliers do not pull this loss, so they must not set its scale or its penalties either.
        values, counts = torch.from_numpy(targets), torch.from_numpy(weights)
        shares = 0.005, 0.05, 0.5, 0.95, 0.995
        least, low, median, high, most = (quantiles(values, counts, s).numpy() for s in shares)
        sd = super()._standard(targets.clip(least, most), weights)[1]
        sd = np.where(sd > 0, sd, super()._standard(targets, weights)[1])
        usual = 2 * np.minimum(median - low, high - median) / 3
        scale = np.where(usual > 0, np.minimum(sd, _WIDEST_SCALE * usual), sd)
        self._most_dispersion = float(np.mean(np.where(usual > 0, usual / (scale + 1e-300), 1)))
        return median, scale

    def encoded(self, targets: NDArray[Any]) -> Tensor:
        return super().encoded(targets).clamp(-_FURTHEST, _FURTHEST)  # Only its side counts.

    def dispersion(self, loss: float) -> float:
        return min(super().dispersion(loss), self._most_dispersion / self.outputs)

    def _errors(self, scores: Tensor, targets: Tensor) -> Tensor:
        return (scores - targets) * self._error_slopes(scores, targets)

    def _error_slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return (scores > targets).to(scores.dtype) - self._quantile

    def typical(self, targets: Tensor, weights: Tensor) -> Tensor:
        return quantiles(targets, weights, self._quantile)


def quantiles(values: Tensor, weights: Tensor, share: float) -> Tensor:
    """Returns a quantile of each column for each row of `weights`, ``(..., rows)``."""
    ordered, order = values.T.sort()
    totals = weights[..., order].cumsum(-1)
    places = (totals < share * totals[..., -1:]).sum(-1, keepdim=True).clamp(max=len(values) - 1)
    return ordered.expand_as(totals).gather(-1, places)[..., 0]

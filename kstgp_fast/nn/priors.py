"""Writes a layer's prior as independent normal unknowns, for `posterior`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core import formulas
from .._core.neurons import Neurons
from .activation import GPActivation
from .linear import GPLinear

_LEAST_EIGENVALUE = 1e-10
_MOST_SPARE = 10


class Terms(NamedTuple):
    """What a layer adds to one output of the model, as far as that is linear in the layer."""

    features: Tensor  # (rows, unknowns): the output's slope for each
    value: Tensor  # (rows,): what the trained layer adds
    remainders: Tensor  # (rows, layers): the prior variance that the unknowns do not cover


class CurvePrior:
    """Each curve is a line plus a Gaussian process with the curve's own kernel.

    The process is pinned at places that cover the data, and at more of them than the curve has
    points if `spare` allows, since the true curve need not be one that those points can draw.
    """

    def __init__(self, layer: GPLinear | GPActivation, x: Tensor, spare: int) -> None:
        self._is_summed, self._mean = isinstance(layer, GPLinear), layer.mean
        curves = layer.curve_parameters()
        if not isinstance(layer, GPLinear):
            if layer.num_features > 1 and layer.dim not in (1, -1):
                raise ValueError(
                    f"a GPActivation must have x's columns as its channels; got dim={layer.dim}"
                )
            curves = Neurons._make(t[None] for t in curves)
        self._curves, self._gain = curves, layer.gain if isinstance(layer, GPLinear) else 1.0
        x = self._by_curve(x)
        steps = torch.linspace(0, 1, layer.num_points + min(spare, _MOST_SPARE), dtype=x.dtype)
        low, high = x.aminmax(dim=1, keepdim=True)
        self._places = (x.quantile(steps, 1).T + low + steps * (high - low)) / 2
        self._centre, self._reach = (low + high) / 2, torch.where(high > low, (high - low) / 2, 1)
        values, vectors = torch.linalg.eigh(self._kernel(self._places))
        self._whitening = vectors * (values.clamp(min=0) + _LEAST_EIGENVALUE).rsqrt()[..., None, :]
        # The later layers have adapted to the noise, which makes the evidence too sure of this one.
        self.least_variance = float(curves.at(x, layer.mean).var(-1).mean())
        own = torch.arange(2 + len(steps)) >= 2
        self.is_bend = own.repeat(curves.control_y.shape[:2].numel())

    def _by_curve(self, x: Tensor) -> Tensor:
        """Returns ``(inputs, samples)``. Channels that share a curve count as further rows."""
        return x.T.reshape(self._curves.control_y.shape[1], -1)

    def _kernel(self, x: Tensor) -> Tensor:
        lengthscale, alpha = (t[..., None, None] for t in self._curves[2:4])
        return formulas.kernel(x[..., None] - self._places[:, None], lengthscale, alpha)

    def terms(self, x: Tensor, slopes: Tensor) -> Terms:
        """`slopes` are those of the model's output for the layer's outputs."""
        rows, x = len(x), self._by_curve(x)
        slopes = self._gain * slopes.T[:, None] if self._is_summed else self._by_curve(slopes)[None]
        bends = self._kernel(x) @ self._whitening
        line = torch.stack([torch.ones_like(x), (x - self._centre) / self._reach], -1)
        features = torch.cat([line.expand(len(bends), -1, -1, -1), bends], -1) * slopes[..., None]
        features = features.unflatten(2, (-1, rows)).sum(2).permute(2, 0, 1, 3).flatten(1)
        values = self._curves.at(x, self._mean) * slopes
        remainders = (1 - bends.square().sum(-1)).clamp(min=0) * slopes.square()
        totals = (t.reshape(-1, rows).sum(0) for t in (values, remainders))
        return Terms(features, next(totals), next(totals)[:, None])


class LinearPrior:
    """The weights share one variance, for standardised inputs, and the levels another."""

    def __init__(self, layer: nn.Linear, x: Tensor) -> None:
        self._weight, self._centre, sds = layer.weight, x.mean(0), x.std(0)
        self.least_variance = 0.0
        self._sds = torch.where(sds > 0, sds, 1)
        self.is_bend = (torch.arange(layer.in_features + 1) > 0).repeat(layer.out_features)

    def terms(self, x: Tensor, slopes: Tensor) -> Terms:
        inputs = nn.functional.pad((x - self._centre) / self._sds, (1, 0), value=1)
        value = ((x - self._centre) @ self._weight.T * slopes).sum(1)
        return Terms((slopes[..., None] * inputs[:, None]).flatten(1), value, 0 * value[:, None])

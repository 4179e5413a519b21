"""The fit works on these copies of a model's layers: float64, on the CPU, with fixed points."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.curves import Parameters
from .._ops import calls
from .._ops.layer import LayerOptions
from ..nn.linear import GPLinear
from ..nn.projection import Basis

_MARGIN = 0.1  # The points reach this share of the data's range beyond either end.
_SAMPLES_PER_POINT = 4
# It maps x of (inputs, samples) to every curve's values, (inputs, samples, outputs).
CurveValues = Callable[[Tensor], Tensor]


class KernelShape(NamedTuple):
    spacings: float  # the lengthscale, in spacings of the points
    alpha: float
    noise: float


class Layer(NamedTuple):
    """The curves of one input share a basis, and the values include the gain and the bias."""

    basis: Basis  # It has a group for each input.
    values: Tensor  # (outputs, inputs, points)
    mean: str

    def parameters(self) -> Parameters:
        control_x, *kernel = (t.expand(len(self.values), *t.shape).contiguous() for t in self.basis)
        return control_x, self.values, kernel[0], kernel[1], kernel[2]

    def __call__(self, x: Tensor) -> Tensor:
        return calls.layer(x, self.parameters(), None, LayerOptions(self.mean, "exact", 1.0))

    def features(self, x: Tensor) -> Tensor:
        """Returns ``(rows, inputs, points)``. An output is its `values` times these, summed."""
        return self.basis.at(x.T, self.mean).transpose(0, 1)

    def curves(self, x: Tensor) -> Tensor:
        """Evaluates each curve alone, as a CurveValues."""
        return self.basis.at(x, self.mean) @ self.values.permute(1, 2, 0)

    def covers(self, x: Tensor) -> bool:
        """Returns whether every input stays among its points, and uses half of their span."""
        (first, last), (low, high) = self.basis.control_x.aminmax(dim=1), x.aminmax(dim=0)
        spread = (high - low > (last - first) / 2) | ~_varies(low, high)
        return bool(((low >= first) & (high <= last) & spread).all())


def _varies(low: Tensor, high: Tensor) -> Tensor:
    return high - low > 1e-12 * torch.maximum(low.abs(), high.abs()).clamp(min=1e-40)


def even_basis(x: Tensor, points: int, shape: KernelShape) -> Basis:
    """Spreads points evenly over each column of x and a margin."""
    low, high = x.aminmax(dim=0)
    span = torch.where(_varies(low, high), high - low, high.abs().clamp(min=1)) * (1 + 2 * _MARGIN)
    steps = torch.linspace(-0.5, 0.5, points, dtype=x.dtype, device=x.device)
    return Basis(
        ((low + high) / 2)[:, None] + span[:, None] * steps,
        shape.spacings * span / (points - 1),
        torch.full_like(span, shape.alpha),
        torch.full_like(span, shape.noise),
    )


def least_squares(design: Tensor, targets: Tensor, ridge: float = 1e-10) -> Tensor:
    """Solves for the smallest coefficients, ignoring singular values under `ridge` of the top."""
    return torch.linalg.lstsq(design, targets, rcond=ridge, driver="gelsd").solution


def nearest_layer(
    curves: CurveValues, x: Tensor, points: int, shape: KernelShape, mean: str
) -> Layer:
    """Returns the layer with even points over x whose curves are nearest the given ones there."""
    basis, (low, high) = even_basis(x, points, shape), x.aminmax(dim=0)
    steps = torch.linspace(-0.02, 1.02, _SAMPLES_PER_POINT * points, dtype=x.dtype, device=x.device)
    at = torch.lerp(low[:, None], high[:, None], steps)
    # The curves' own values at the points decide whatever the samples leave free.
    design, anchors = basis.at(at, mean), curves(basis.control_x)
    values = anchors + least_squares(design, curves(at) - design @ anchors, 1e-7)
    if mean == "linear":  # Only the sum of the curves' levels matters, so they share it equally.
        levels = (design @ values).mean(1, keepdim=True)
        values = values - levels + levels.mean(0)
    return Layer(basis, values.permute(2, 0, 1).contiguous(), mean)


def curves_of(layer: GPLinear) -> CurveValues:
    """Reads a model's layer. Its gain is in every curve, and its bias in the first input's."""
    outputs, inputs, _ = layer.control_y.shape
    control_x, control_y, *kernel = (t.detach().cpu().double() for t in layer.curve_parameters())
    shared = (t.expand(outputs, *t.shape[1:]).flatten(0, 1) for t in (control_x, *kernel))
    basis = Basis._make(shared)

    def curves(x: Tensor) -> Tensor:
        values = basis.at(x.repeat(outputs, 1), layer.mean) @ control_y.flatten(0, 1)[..., None]
        values = layer.gain * values.view(outputs, inputs, -1).permute(1, 2, 0)
        if layer.bias is not None:
            values[0] += layer.bias.detach().cpu()
        return values

    return curves


def activations(layers: Sequence[Layer], x: Tensor) -> list[Tensor]:
    """Returns the input of each layer, and then the output."""
    found = [x]
    for layer in layers:
        found.append(layer(found[-1]))
    return found

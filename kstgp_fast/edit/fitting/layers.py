"""The fit works on these copies of a model's layers: float64, on the CPU, with fixed points."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.neurons import Neurons
from ..._ops import calls
from ..._ops.layer import LayerOptions
from ...nn.linear import GPLinear

_MARGIN = 0.1  # The points reach this share of the data's range beyond either end.
_SAMPLES_PER_POINT = 4
# It maps x of (inputs, samples) to every curve's values, (outputs, inputs, samples).
CurveValues = Callable[[Tensor], Tensor]


class KernelShape(NamedTuple):
    spacings: float  # the lengthscale, in spacings of the points
    alpha: float
    noise: float


class Layer(NamedTuple):
    """Tied curves with their mean. The control values include the gain and the bias."""

    curves: Neurons
    mean: str

    @property
    def values(self) -> Tensor:
        return self.curves.control_y

    def with_values(self, values: Tensor) -> "Layer":
        return Layer(self.curves._replace(control_y=values), self.mean)

    def __call__(self, x: Tensor) -> Tensor:
        # The tied kernels would round the large weights of a wide kernel's cardinal curves.
        own = Neurons._make(tensor.contiguous() for tensor in self.curves.expanded())
        return calls.layer(x, own, None, LayerOptions(self.mean, "exact", 1.0))

    def features(self, x: Tensor) -> Tensor:
        """Returns ``(rows, inputs, points)``. An output is its `values` times these, summed."""
        return self.curves.design(x.T, self.mean)[0].transpose(0, 1)

    def at(self, x: Tensor) -> Tensor:
        """Evaluates each curve alone, as a CurveValues."""
        return self.curves.at(x, self.mean)

    def covers(self, x: Tensor) -> bool:
        """Returns whether every input stays among its points, and uses half of their span."""
        (first, last), (low, high) = self.curves.control_x[0].aminmax(dim=1), x.aminmax(dim=0)
        spread = (high - low > (last - first) / 2) | ~_varies(low, high)
        return bool(((low >= first) & (high <= last) & spread).all())


def _varies(low: Tensor, high: Tensor) -> Tensor:
    return high - low > 1e-12 * torch.maximum(low.abs(), high.abs()).clamp(min=1e-40)


def even_curves(x: Tensor, points: int, shape: KernelShape) -> Neurons:
    """Returns a zero curve for each column of x, with even points over its range and a margin."""
    low, high = x.aminmax(dim=0, keepdim=True)
    span = torch.where(_varies(low, high), high - low, high.abs().clamp(min=1)) * (1 + 2 * _MARGIN)
    steps = torch.linspace(-0.5, 0.5, points, dtype=x.dtype, device=x.device)
    control_x = ((low + high) / 2)[..., None] + span[..., None] * steps
    return Neurons(
        control_x,
        torch.zeros_like(control_x),
        shape.spacings * span / (points - 1),
        torch.full_like(span, shape.alpha),
        torch.full_like(span, shape.noise),
    )


def nearest_layer(
    curves: CurveValues, x: Tensor, points: int, shape: KernelShape, mean: str
) -> Layer:
    """Returns the layer with even points over x whose curves are nearest the given ones there."""
    even, (low, high) = even_curves(x, points, shape), x.aminmax(dim=0)
    steps = torch.linspace(-0.02, 1.02, _SAMPLES_PER_POINT * points, dtype=x.dtype, device=x.device)
    at = torch.lerp(low[:, None], high[:, None], steps)
    # The curves' own values at the points decide whatever the samples leave free.
    found, sampled = even._replace(control_y=curves(even.control_x[0])).project(
        at, curves(at), mean
    )
    values = found.control_y
    if mean == "linear":  # Only the sum of the curves' levels matters, so they share it equally.
        levels = sampled.mean(2, keepdim=True)
        values = values - levels + levels.mean(1, keepdim=True)
    return Layer(found, mean).with_values(values.contiguous())


def curves_of(layer: GPLinear) -> CurveValues:
    """Reads a model's layer. Its gain is in every curve, and its bias in the first input's."""
    own = Neurons._make(tensor.detach().cpu().double() for tensor in layer.curve_parameters())

    def curves(x: Tensor) -> Tensor:
        values = layer.gain * own.at(x, layer.mean)
        if layer.bias is not None:
            values[:, 0] += layer.bias.detach().cpu()[:, None]
        return values

    return curves


def activations(layers: Sequence[Layer], x: Tensor) -> list[Tensor]:
    """Returns the input of each layer, and then the output."""
    found = [x]
    for layer in layers:
        found.append(layer(found[-1]))
    return found

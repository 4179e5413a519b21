"""Samples every curve of a network into arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import functional
from ..._core import formulas
from ...nn.linear import GPLinear
from .columns import Array
from .model import ExplainedModel
from .neurons import neuron_values
from .scaling import Scaling


@dataclass(frozen=True)
class LayerCurves:
    """One curve for each output and input of a layer, with the layer's gain included.

    `band` is the posterior standard deviation of the curve's Gaussian process. It measures the
    distance from the control points. It is not the uncertainty of a prediction.
    """

    input_names: list[str]
    output_names: list[str]
    x: Array  # (inputs, resolution)
    y: Array  # (outputs, inputs, resolution)
    band: Array  # (outputs, inputs, resolution)
    control_x: Array  # (outputs, inputs, points)
    control_y: Array  # (outputs, inputs, points)


class Curves(NamedTuple):
    inner: LayerCurves  # from the features, in their own units, to the units' inputs
    outer: LayerCurves  # from the units' inputs to the scores


class StackCurves(tuple[LayerCurves, ...]):
    """The curves of each layer of a network that has more or fewer layers than two."""

    @property
    def inner(self) -> LayerCurves:
        return self[0]

    @property
    def outer(self) -> LayerCurves:
        return self[-1]


def network_curves(
    model: ExplainedModel, resolution: int, rows: Array | None = None
) -> Curves | StackCurves:
    """Samples the curves over the range of the data, widened to hold `rows`."""
    rows, names = model.data[:0] if rows is None else rows, model.level_names
    units = [each.numpy() for each in model.layer_inputs(np.vstack([model.data, rows]))[1:]]
    covered = [np.vstack([model.low, model.high, rows]), *units]
    scalings = [model.scaling, *(Scaling.identity(each.shape[1]) for each in units)]
    layers = [
        LayerCurves(names[depth], names[depth + 1], *_arrays(*parts, resolution))
        for depth, parts in enumerate(zip(model.network.layers, scalings, covered, strict=True))
    ]
    return Curves(*layers) if len(layers) == 2 else StackCurves(layers)


def _arrays(layer: GPLinear, scaling: Scaling, covered: Array, resolution: int) -> list[Array]:
    grid = np.linspace(covered.min(0), covered.max(0), resolution)
    x = torch.from_numpy(scaling.apply(grid))
    control_x, control_y, lengthscale, alpha, noise = layer.curve_parameters()
    variance = functional.posterior_variance(x[:, None], control_x, lengthscale, alpha, noise)
    band = abs(layer.gain) * (variance * _signal_variance(layer)).sqrt()
    positions = scaling.undo(control_x.expand_as(control_y).mT.numpy()).swapaxes(1, 2)
    y, band = (values.permute(1, 2, 0) for values in (neuron_values(layer, x), band))
    return [grid.T, y.numpy(), band.numpy(), positions, (layer.gain * control_y).numpy()]


def _signal_variance(layer: GPLinear) -> Tensor:
    """Returns each curve's most likely signal variance, given its control points."""
    control_x, control_y, *kernel = layer.curve_parameters()
    residual = formulas.prior_mean(control_x, control_y, layer.mean)[2]
    factor = formulas.cholesky_factor(control_x, *kernel)
    return formulas.whiten(factor, residual[..., None]).square().mean((-2, -1))

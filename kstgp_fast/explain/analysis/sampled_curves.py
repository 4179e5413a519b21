"""Samples every curve of a network into arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import functional
from ..._core import formulas
from ..._core.neurons import Neurons
from ...data.columns import Array
from ...nn.linear import GPLinear
from .model import ExplainedModel
from .neurons import neuron_values


@dataclass(frozen=True)
class LayerCurves:
    """One curve for each output and input of a layer, with the layer's gain included.

    `band` is the posterior standard deviation of the curve's Gaussian process. It measures the
    distance from the control points. It is not the uncertainty of a prediction.

    For a categorical feature, `x` steps through positions in its `categories`, the band is 0, and
    the control points are NaN.
    """

    input_names: list[str]
    output_names: list[str]
    x: Array  # (inputs, resolution)
    y: Array  # (outputs, inputs, resolution)
    band: Array  # (outputs, inputs, resolution)
    control_x: Array  # (outputs, inputs, points)
    control_y: Array  # (outputs, inputs, points)
    categories: dict[int, list[Any]] | None = None  # by the position of the feature


class Curves(tuple[LayerCurves, ...]):
    """The curves of each layer. The first layer's x is in the features' own units."""

    @property
    def inner(self) -> LayerCurves:
        return self[0]

    @property
    def outer(self) -> LayerCurves:
        return self[-1]


def network_curves(model: ExplainedModel, resolution: int, rows: Array | None = None) -> Curves:
    """Samples the curves over the range of the data, widened to hold `rows`."""
    rows, names = model.data[:0] if rows is None else rows, model.level_names
    units = [each.numpy() for each in model.levels(np.vstack([model.data, rows]))[1:-1]]
    layers = [_feature_curves(model, rows, resolution)]
    for depth, covered in enumerate(units, 1):
        layer = model.network.layers[depth]
        grid = np.linspace(covered.min(0), covered.max(0), resolution)
        x = torch.from_numpy(grid)
        y = neuron_values(layer, x).permute(1, 2, 0).numpy()
        layers.append(LayerCurves(names[depth], names[depth + 1], grid.T, y, *_details(layer, x)))
    return Curves(layers)


def _feature_curves(model: ExplainedModel, rows: Array, resolution: int) -> LayerCurves:
    layer, count = model.network.layers[0], len(model.feature_names)
    covered = np.vstack([model.low, model.high, np.where(model.is_number(rows), rows, model.low)])
    grid = np.linspace(covered.min(0), covered.max(0), resolution)
    categories = model.learned_encoding.categories
    for index in categories:
        if len(choices := model.choices[index]):
            grid[:, index] = choices[np.arange(resolution) * len(choices) // resolution]
    x = model.inputs(grid)
    y = model.by_columns.parts(x, range(count)).permute(2, 0, 1).numpy()
    band, control_x, control_y = _details(layer, x[..., 0])
    control_x = model.scaling.undo(control_x.swapaxes(1, 2)).swapaxes(1, 2)
    for index in categories:
        band[:, index], control_x[:, index], control_y[:, index] = 0, np.nan, np.nan
    features, units = model.level_names[:2]
    return LayerCurves(features, units, grid.T, y, band, control_x, control_y, categories)


def _details(layer: GPLinear, x: Tensor) -> tuple[Array, Array, Array]:
    """Returns the band at x, and the control points' two coordinates, for x's own inputs."""
    curves = layer.curve_parameters().of_inputs(slice(x.shape[1]))
    control_x, control_y, lengthscale, alpha, noise = curves
    variance = functional.posterior_variance(x[:, None], control_x, lengthscale, alpha, noise)
    band = abs(layer.gain) * (variance * _signal_variance(curves, layer.mean)).sqrt()
    positions = control_x.expand_as(control_y).clone()
    return band.permute(1, 2, 0).numpy(), positions.numpy(), (layer.gain * control_y).numpy()


def _signal_variance(curves: Neurons, mean: str) -> Tensor:
    """Returns each curve's most likely signal variance, given its control points."""
    control_x, control_y, *kernel = curves
    residual = formulas.prior_mean(control_x, control_y, mean)[2]
    factor = formulas.cholesky_factor(control_x, *kernel)
    return formulas.whiten(factor, residual[..., None]).square().mean((-2, -1))

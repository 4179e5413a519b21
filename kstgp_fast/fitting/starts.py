"""The layers from which a fit starts: a model's own curves, or one unit inside the model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..nn.linear import GPLinear
from ..nn.projection import Basis
from .layers import CurveValues, Layer, curves_of, even_basis, least_squares, nearest_layer
from .stages import COARSE_POINTS, NARROW, Task

_ADDITIVE_ROWS = 4096  # The additive fit is only a start, so it needs no more rows than these.


def additive_unit(task: Task, means: Sequence[str], points: int = COARSE_POINTS) -> list[Layer]:
    """Returns one unit: its inner curves are the best additive fit, under the best outer curve."""
    x, y = (tensor[:_ADDITIVE_ROWS] for tensor in task.train)
    layers, covered = [], task.x
    for mean in means:
        basis = even_basis(covered, points, NARROW)
        features = basis.at(x.T, mean).transpose(0, 1)
        values = least_squares(features.flatten(1), y, 1e-6).view(1, *features.shape[1:])
        layers.append(Layer(basis, values, mean))
        x, covered = layers[-1](x), layers[-1](covered)
    return layers


def trained_curves(
    task: Task, model: Sequence[GPLinear], points: int, level: Tensor, scale: float
) -> list[Layer]:
    """Returns the model as it is, for targets from which `level` and `scale` were taken out."""
    *curves, last = map(curves_of, model)
    share = level / model[-1].in_features
    curves.append(lambda x: (last(x) - share) / scale)
    return task.spread(curves, [layer.mean for layer in model], points)


def _stretched(layer: GPLinear, x: Tensor) -> CurveValues:
    """Returns the layer's curves, stretched from the span of their points to that of x."""
    curves, (low, high) = curves_of(layer), x.aminmax(dim=0)
    points = layer.control_x.detach().cpu().double()
    first, last = points.amin((0, 2))[:, None], points.amax((0, 2))[:, None]
    span = torch.where(high > low, high - low, 1)[:, None]
    return lambda at: curves(first + (last - first) * (at - low[:, None]) / span)


def stretched_curves(task: Task, model: Sequence[GPLinear], points: int) -> list[Layer]:
    """Returns an untrained model's random curves, laid over the data whatever its units are."""
    layers, x = [], task.x
    for layer in model:
        shape = task.shape_for(points)
        layers.append(nearest_layer(_stretched(layer, x), x, points, shape, layer.mean))
        x = layers[-1](x)
    return layers


def unit_means(model: Sequence[GPLinear]) -> list[str]:
    """Returns the means of the layers that one unit needs. Later layers only pass its value on."""
    means = [layer.mean for layer in model]
    return means[:2] if "zero" not in means[2:] else means


def holding_unit(task: Task, model: Sequence[GPLinear], unit: Sequence[Layer]) -> list[Layer]:
    """Returns layers of the model's widths that compute `unit` in the first unit of each.

    The other units keep the model's curves but do not reach the output, so they can still learn.
    """
    layers, x, points = [], task.x, unit[0].values.shape[-1]
    for depth, layer in enumerate(model):
        whole = nearest_layer(_stretched(layer, x), x, points, task.shape_for(points), layer.mean)
        basis, values = Basis._make(tensor.clone() for tensor in whole.basis), whole.values
        values[0] = 0
        if depth < len(unit):
            inputs = unit[depth].values.shape[1]
            values[0, :inputs] = unit[depth].values[0]
            for tensor, own in zip(basis, unit[depth].basis, strict=True):
                tensor[:inputs] = own
        else:
            values[0, 0] = basis.control_x[0]
        layers.append(Layer(basis, values, layer.mean))
        x = layers[-1](x)
    return layers

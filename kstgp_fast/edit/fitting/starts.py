"""The layers from which a fit starts: a model's own curves, one unit inside it, or random lines."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.neurons import least_squares
from ...nn.linear import GPLinear
from .layers import CurveValues, Layer, curves_of, even_curves, nearest_layer
from .stages import COARSE_POINTS, NARROW, Task

_ADDITIVE_ROWS = 4096  # The additive fit is only a start, so it needs no more rows than these.


def _additive_layer(x: Tensor, y: Tensor, covered: Tensor, points: int, mean: str) -> Layer:
    """Returns the layer that best takes x to y, with its points spread over the rows `covered`."""
    layer = Layer(even_curves(covered, points, NARROW), mean)
    features = layer.features(x)
    values = least_squares(features.flatten(1), y).T.reshape(-1, *features.shape[1:])
    return layer.with_values(values.contiguous())


def additive_unit(task: Task, means: Sequence[str], points: int = COARSE_POINTS) -> list[Layer]:
    """Returns one unit: its inner curves are the best additive fit, under the best outer curve."""
    x, y = (tensor[:_ADDITIVE_ROWS] for tensor in task.train)
    layers, covered = [], task.x
    for mean in means:
        layers.append(_additive_layer(x, y, covered, points, mean))
        x, covered = layers[-1](x), layers[-1](covered)
    return layers


def _lines(slopes: Tensor, centres: Tensor, levels: Tensor | float = 0.0) -> CurveValues:
    """Returns straight curves with `slopes` of ``(inputs, outputs)``."""
    return lambda at: (at - centres[:, None]) * slopes.T[..., None] + levels


def straight_unit(task: Task, means: Sequence[str], points: int) -> list[Layer]:
    """Returns the best linear fit as one unit. Curves must beat it, so they do not follow noise."""
    (x, y), centres = task.train, task.train.x.mean(0)
    sizes = (x - centres).abs().amax(0).maximum(1e-6 * centres.abs()).clamp(min=1e-300)
    slopes = least_squares((x - centres) / sizes, y - y.mean(0)) / sizes[:, None]
    passing = [lambda at: at[None]] * (len(means) - 1)
    levels = y.mean(0)[:, None, None] / len(slopes)
    return task.spread([_lines(slopes, centres, levels), *passing], means, points)


def random_lines(
    task: Task, model: Sequence[GPLinear], points: int, generator: torch.Generator
) -> list[Layer]:
    """Returns hidden layers of random straight curves, under the best last layer for them."""
    layers, x = [], task.x
    for layer in model[:-1]:
        shape = layer.in_features, layer.out_features
        sds = x.std(0).maximum(1e-6 * x.abs().amax(0)).clamp(min=1e-300) * len(x.T) ** 0.5
        slopes = torch.randn(shape, generator=generator, dtype=x.dtype) / sds[:, None]
        layers.append(nearest_layer(_lines(slopes, x.mean(0)), x, points, NARROW, layer.mean))
        x = layers[-1](x)
    return [
        *layers,
        _additive_layer(x[: len(task.train.x)], task.train.y, x, points, model[-1].mean),
    ]


def trained_curves(
    task: Task, model: Sequence[GPLinear], points: int, level: Tensor, scale: float
) -> list[Layer]:
    """Returns the model as it is, for targets from which `level` and `scale` were taken out."""
    *curves, last = map(curves_of, model)
    share = level[:, None, None] / model[-1].in_features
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
        whole.values[0] = 0
        if depth < len(unit):
            for tensor, own in zip(whole.curves, unit[depth].curves, strict=True):
                tensor[0, : own.shape[1]] = own[0]
        else:
            whole.values[0, 0] = whole.curves.control_x[0, 0]
        layers.append(whole)
        x = layers[-1](x)
    return layers

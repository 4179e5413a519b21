"""Evaluates a layer's curves one by one, without adding them up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import functional
from ...nn.linear import GPLinear

_CHUNK_ELEMENTS = 1 << 22


def neuron_values(layer: GPLinear, x: Tensor) -> Tensor:
    """Returns ``(rows, outputs, inputs)``. The sum over inputs, plus the bias, is ``layer(x)``."""
    return curve_values(layer, layer.call_parameters(), x)


def curve_values(layer: GPLinear, parameters: Sequence[Any], x: Tensor) -> Tensor:
    """Does what `neuron_values` does, for the `call_parameters` of some of the layer's inputs."""
    control_x, control_y, lengthscale, alpha, noise = parameters
    outputs, inputs, points = control_y.shape

    def flat(setting: Tensor) -> Tensor:
        return setting.expand(outputs, inputs).reshape(-1)

    values = functional.gp_activation(
        x.repeat(1, outputs),
        control_x.expand_as(control_y).reshape(-1, points),
        control_y.reshape(-1, points),
        flat(lengthscale),
        1 if alpha is None else flat(alpha),
        flat(noise),
        mean=layer.mean,
    )
    return layer.gain * values.view(len(x), outputs, inputs)


def own_parameters(layer: GPLinear, inputs: list[int]) -> list[Any]:
    """Returns the `call_parameters` of some of the layer's inputs."""
    return [t if t is None else t[:, inputs] for t in layer.call_parameters()]


def layer_bias(layer: GPLinear) -> Tensor:
    return torch.zeros_like(layer.control_y[:, 0, 0]) if layer.bias is None else layer.bias


def tile_shape(rows: int, width: int) -> tuple[int, int]:
    """Returns how many rows and inputs to take at a time, if each pair has `width` values.

    It prefers rows, since every further piece of rows solves the same curves again.
    """
    pairs = max(1, _CHUNK_ELEMENTS // width)
    return min(rows, pairs), max(1, pairs // rows)

"""A layer's curves one by one, before it adds them up."""

import torch
from torch import Tensor

from .. import functional
from ..nn.linear import GPLinear

_CHUNK_ELEMENTS = 1 << 22


def neuron_values(layer: GPLinear, x: Tensor) -> Tensor:
    """``(rows, outputs, inputs)``. With the bias, their sum over the inputs is ``layer(x)``."""
    outputs, inputs, points = layer.control_y.shape
    control_x, control_y, *kernel = layer.curve_parameters()
    values = functional.gp_activation(
        x.repeat(1, outputs),
        control_x.expand_as(control_y).reshape(-1, points),
        control_y.reshape(-1, points),
        *(setting.expand(outputs, inputs).reshape(-1) for setting in kernel),
        mean=layer.mean,
    )
    return layer.gain * values.view(len(x), outputs, inputs)


def layer_bias(layer: GPLinear) -> Tensor:
    return torch.zeros_like(layer.control_y[:, 0, 0]) if layer.bias is None else layer.bias


def row_chunks(layer: GPLinear, x: Tensor) -> tuple[Tensor, ...]:
    """Pieces of x whose neuron values are small enough to hold."""
    return x.split(max(1, _CHUNK_ELEMENTS // (layer.in_features * layer.out_features)))

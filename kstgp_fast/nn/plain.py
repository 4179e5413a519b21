"""The layer as one would write it in ordinary torch: the baseline of the demo and the benchmark.

It keeps tensors of rows x outputs x inputs x points for autograd, and solves in the input's dtype.
"""

import torch
from torch import Tensor

from .._core import formulas
from .linear import GPLinear


def plain_layer(layer: GPLinear, x: Tensor) -> Tensor:
    control_x, control_y, lengthscale, alpha, noise = layer.curve_parameters()
    level, slope, residual = formulas.prior_mean(control_x, control_y, layer.mean)
    factor = formulas.cholesky_factor(control_x, lengthscale, alpha, noise)
    weights = torch.cholesky_solve(residual[..., None], factor)[..., 0]
    distances = x[..., None, :, None] - control_x
    values = formulas.kernel(distances, lengthscale[..., None], alpha[..., None])
    y = (weights * values).sum((-2, -1))
    if layer.mean == "linear":
        y = y + x @ slope.T + (level - slope * control_x[..., 0]).sum(-1)
    return layer.gain * y if layer.bias is None else layer.gain * y + layer.bias

"""Levenberg-Marquardt steps on the control values of a stack of layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layers import Layer, activations

_CHUNK_ELEMENTS = 1 << 21  # The Jacobian is made and used in pieces of this size.
# These are shares of the largest diagonal entry of the normal equations.
FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-3, 1e-15, 1e6


def value_count(layers: Sequence[Layer]) -> int:
    return sum(layer.values.numel() for layer in layers)


def working_bytes(values: int) -> int:
    """Counts the normal equations, their damped copy and factor, and a piece of the Jacobian."""
    return 8 * (3 * values**2 + 8 * _CHUNK_ELEMENTS)


def error(layers: Sequence[Layer], x: Tensor, y: Tensor) -> float:
    """Returns the root mean square error, or infinity if it is not finite."""
    found = (activations(layers, x)[-1] - y).square().mean().sqrt()
    return float(found.nan_to_num(torch.inf, torch.inf))


def normal_equations(layers: Sequence[Layer], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Returns J'J and J'r, for the residuals r and their Jacobian J by the control values.

    A curve is linear in its values. So J is a layer's features times the slope of the output by
    that layer's sums, which one backward pass of the kernels gives for all rows.
    """
    count = value_count(layers)
    gram, gradient = x.new_zeros(count, count), x.new_zeros(count)
    rows = max(1, _CHUNK_ELEMENTS // count)
    for inputs, targets in zip(x.split(rows), y.split(rows), strict=True):
        with torch.enable_grad():
            sums = activations(layers[1:], layers[0](inputs).requires_grad_())
            totals = sums[-1].sum(0).unbind()
        features = [
            layer.features(values.detach()).flatten(1)
            for layer, values in zip(layers, [inputs, *sums], strict=False)
        ]
        for total, residual in zip(totals, (sums[-1].detach() - targets).T, strict=True):
            slopes = torch.autograd.grad(total, sums, retain_graph=True)
            pairs = zip(slopes, features, strict=True)
            jacobian = torch.cat([(s[:, :, None] * f[:, None]).flatten(1) for s, f in pairs], 1)
            gram.addmm_(jacobian.T, jacobian)
            gradient.addmv_(jacobian.T, residual)
    return gram, gradient


def _add_bends(layers: Sequence[Layer], weight: float, gram: Tensor, gradient: Tensor) -> None:
    """Adds the penalty that `_bends` measures to the normal equations."""
    end = 0
    for layer in layers:
        differences = torch.eye(layer.values.shape[-1], dtype=gram.dtype).diff(2)
        block = weight * differences @ differences.T
        for curve in layer.values.flatten(0, 1):
            own = slice(end, end := end + len(curve))
            gram[own, own] += block
            gradient[own] += block @ curve


def _bends(layers: Sequence[Layer]) -> float:
    return sum(float(layer.values.diff(2).square().sum()) for layer in layers)


def step(
    layers: Sequence[Layer], x: Tensor, y: Tensor, present: float, damping: float, stiffness: float
) -> tuple[list[Layer], float, float] | None:
    """Returns better layers with their error and the next damping, or None if there are none.

    Squared second differences of the control values cost `stiffness` times the squared error, so
    the penalty vanishes as the fit becomes exact.
    """
    gram, gradient = normal_equations(layers, x, y)
    if weight := stiffness * present * present:
        _add_bends(layers, weight, gram, gradient)
    loss = y.numel() * present * present + weight * _bends(layers)
    diagonal, sizes = gram.diagonal().clone(), [layer.values.numel() for layer in layers]
    while damping < _MOST_DAMPING:
        gram.diagonal().copy_(diagonal + damping * diagonal.max())
        factor, failed = torch.linalg.cholesky_ex(gram)
        if not failed:
            moves = torch.cholesky_solve(gradient[:, None], factor).split(sizes)
            trial = [
                layer.with_values(layer.values - move.view_as(layer.values))
                for layer, move in zip(layers, moves, strict=True)
            ]
            found = error(trial, x, y)
            if y.numel() * found * found + weight * _bends(trial) < loss:
                return trial, found, max(damping / 5, _LEAST_DAMPING)
        damping *= 4
    return None

"""The short way from Python to the CPU kernels, for the commonest call.

In a tiny layer, checks and bookkeeping cost more than the arithmetic. So a float32 call whose
operands are dense, contiguous and of a layer's shapes, with a kernel that needs no gradient, makes
one native call each way. Any other call, valid or not, is left to the general route.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import backward, torch_private
from .._core.curves import MAX_POINTS, MEANS, METHODS, Spec
from ..backends import backend_for
from ..backends.cpu import CpuBackend
from . import autograd

_CPU, _FLOAT32, _STRIDED = torch.device("cpu"), torch.float32, torch.strided
# A tied layer keeps its features for the backward here, so larger ones go the general way.
_MOST_FEATURES, _MOST_TIED_ROWS = 1 << 20, 1 << 14


def _are_plain_float32(tensors: tuple[Tensor, ...]) -> bool:
    for tensor in tensors:
        if not (
            tensor is not None
            and tensor.dtype is _FLOAT32
            and tensor.is_cpu
            and tensor.layout is _STRIDED
            and not tensor.is_nested
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            return False
    return True


def try_layer(
    x: Tensor,
    parameters: tuple[Tensor, ...],
    bias: Tensor | None,
    mean: str,
    method: str,
    gain: float,
) -> Tensor | None:
    """A linear layer's output, or None if the call is not one for this route."""
    tensors = (x, *parameters) if bias is None else (x, *parameters, bias)
    watched = not torch_private.is_untraced(*tensors) or torch_private.in_transform()
    if watched or not _are_plain_float32(tensors):
        return None
    control_x, control_y, lengthscale, alpha, noise = parameters
    shape = control_y.shape
    if len(shape) != 3 or x.dim() != 2:
        return None
    (outputs, inputs, points), (rows, width) = shape, x.shape
    tied = control_x.shape != shape
    own = (1 if tied else outputs, inputs)
    if tied and (rows > _MOST_TIED_ROWS or rows * inputs * points > _MOST_FEATURES):
        return None
    if not (
        0 < points <= MAX_POINTS
        and width == inputs > 0
        and control_x.shape == (*own, points)
        and lengthscale.shape == alpha.shape == noise.shape == own
        and (bias is None or bias.shape == (outputs,))
        and not (lengthscale.requires_grad or alpha.requires_grad or noise.requires_grad)
        and mean in MEANS
        and method in METHODS
        and not torch_private.any_autocast()
    ):
        return None
    backend = backend_for(_CPU)
    if not isinstance(backend, CpuBackend):
        return None
    spec = Spec("tied" if tied else "summed", mean, method, gain)
    if not torch.is_grad_enabled():
        return backend.plain_forward(x, parameters, bias, spec)[0]
    y: Tensor = _PlainLayer.apply(x, *parameters, bias, backend, spec)
    return y


class _PlainLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *operands: Any) -> Tensor:
        *parameters, bias, backend, spec = operands
        ctx.backend, ctx.spec = backend, spec
        y: Tensor
        y, curves, features = backend.plain_forward(x, parameters, bias, spec)
        backward.save(ctx, curves, x, *parameters, bias, features)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = backward.saved(ctx)
        # A saved-tensor hook can give back another layout.
        if backward.route(grad) != "kernels" or not all(map(Tensor.is_contiguous, saved[:7])):
            return *autograd.layer_gradients(ctx, saved[:8], grad), None, None
        curves, x, *parameters, _, features = saved
        grads = ctx.backend.plain_backward(
            grad, x, parameters, curves, features, ctx.spec, ctx.needs_input_grad
        )
        return *grads, None, None

"""The layers as functions of tensors. docs/interface.md is the reference."""

import math

import torch
from torch import Tensor

from ._core import checks, torch_private
from ._core.curves import MEANS, METHODS, Neurons, Spec
from ._core.statistics import log_marginal_likelihood, posterior_variance
from ._ops import autograd, shortcut
from .backends import backend_for
from .backends.base import MethodChoice

__all__ = [
    "choose_method",
    "gp_activation",
    "gp_linear",
    "log_marginal_likelihood",
    "posterior_variance",
]

_NAMES = ("x", *Neurons._fields, "bias")


def gp_linear(
    x: Tensor,
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor,
    noise: Tensor,
    *,
    mean: str = "zero",
    method: str = "auto",
) -> Tensor:
    """Applies a curve to each (output, input) pair and sums over the inputs.

    Args:
        x: ``(..., I)``. The result is ``(..., O)``.
        control_x: broadcasts to ``(O, I, n)``.
        control_y: ``(O, I, n)``, with n from 1 to 64.
        lengthscale: positive; broadcasts to ``(O, I)``.
        alpha: positive; broadcasts to ``(O, I)``.
        noise: the noise variance over the signal variance; broadcasts to ``(O, I)``.
        mean: the prior mean, ``"zero"`` or ``"linear"`` (the control points' least-squares line).
        method: ``"exact"``, ``"table"`` or ``"auto"``. All hold the same tolerances.

    Where control_x and the three kernel tensors all have size 1 along O, the layer is *tied*: it
    runs as n features per input and a matrix product, whatever the method.
    """
    return affine_gp_linear(x, (control_x, control_y, lengthscale, alpha, noise), mean, method)


def affine_gp_linear(
    x: Tensor,
    parameters: tuple[Tensor, ...],
    mean: str,
    method: str,
    gain: float = 1.0,
    bias: Tensor | None = None,
) -> Tensor:
    """``gain * gp_linear(x, *parameters) + bias``, at no extra cost. The layers call this."""
    y = shortcut.try_layer(x, parameters, bias, mean, method, gain)
    if y is not None:
        return y
    autocast = autocast_dtype(x)
    rows, neurons, bias, spec = linear_call(x, parameters, bias, mean, method, gain, autocast)
    y = autograd.layer(rows, neurons, bias, spec)
    if rows is not x:
        y = y.view(*x.shape[:-1], y.shape[1])
    return y if autocast is None else y.to(autocast)


def choose_method(
    x: Tensor,
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor,
    noise: Tensor,
    *,
    mean: str = "zero",
    method: str = "auto",
) -> MethodChoice:
    """What `gp_linear` does with these arguments on the current backend, and why."""
    parameters = (control_x, control_y, lengthscale, alpha, noise)
    rows, neurons, _, spec = linear_call(x, parameters, None, mean, method, 1, autocast_dtype(x))
    if spec.layout == "tied":
        return MethodChoice("tied", "the outputs share their control_x and kernel")
    backend = backend_for(x.device)
    with torch.no_grad():
        return backend.choose_method(rows, backend.solve(neurons, spec), spec)


def gp_activation(
    x: Tensor,
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor,
    noise: Tensor,
    *,
    mean: str = "zero",
    dim: int = -1,
) -> Tensor:
    """Applies one curve to each channel along `dim`. The result has x's shape and dtype.

    control_y is ``(C, n)`` and control_x broadcasts to it; the kernel tensors broadcast to
    ``(C,)``. The rest is as in `gp_linear`.
    """
    checks.option("mean", mean, MEANS)
    tensors = (x, control_x, control_y, lengthscale, alpha, noise)
    parameters = _operands(tensors, autocast_dtype(x))
    neurons = _neurons(parameters, ("channels", "points"))
    if x.dim() == 0:
        raise ValueError("x must have a channel dimension; got a scalar")
    dim = checks.integer("dim", dim, -x.dim(), x.dim() - 1) % x.dim()
    channels = neurons.control_y.shape[0]
    if x.shape[dim] != channels:
        raise ValueError(
            f"x has {x.shape[dim]} channels along dimension {dim}, but there are {channels} curves"
        )
    neurons = Neurons(*[tensor.unsqueeze(1) for tensor in neurons])

    # A channels-last tensor is served where it lies, and its result is channels-last too.
    moved = not x.is_contiguous() and x.movedim(dim, -1).is_contiguous()
    dense, axis = (x.movedim(dim, -1), x.dim() - 1) if moved else (x, dim)
    outer, inner = math.prod(dense.shape[:axis]), math.prod(dense.shape[axis + 1 :])
    spec = Spec("channels", mean, "exact", 1.0)
    y = autograd.layer(_plain(dense).reshape(outer, channels, inner), neurons, None, spec)
    return y.view(dense.shape).movedim(-1, dim) if moved else y.view(x.shape)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    if not torch_private.any_autocast() or not isinstance(x, Tensor) or x.dtype == torch.float64:
        return None
    device = x.device.type
    # torch 2.11 cannot compile the general question.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def _plain(tensor: Tensor) -> Tensor:
    """A lazily negated view (the imaginary part of a conjugate) holds the wrong sign in memory."""
    return tensor.resolve_neg()


def _operands(tensors: tuple[Tensor, ...], autocast: torch.dtype | None) -> list[Tensor]:
    return checks.operands(_NAMES, tensors, autocast=autocast is not None)


def _neurons(parameters: list[Tensor], dimensions: tuple[str, ...]) -> Neurons:
    control_x, control_y, lengthscale, alpha, noise = map(_plain, parameters[:5])
    shape = control_y.shape
    if len(shape) != len(dimensions):
        raise ValueError(f"control_y must have shape ({', '.join(dimensions)}); got {tuple(shape)}")
    checks.point_limit("control_y", shape[-1])
    batch = shape[:-1]
    return Neurons(
        checks.broadcast_to_rank("control_x", control_x, shape),
        control_y,
        checks.broadcast_to_rank("lengthscale", lengthscale, batch),
        checks.broadcast_to_rank("alpha", alpha, batch),
        checks.broadcast_to_rank("noise", noise, batch),
    )


def linear_call(
    x: Tensor,
    parameters: tuple[Tensor, ...],
    bias: Tensor | None,
    mean: str,
    method: str,
    gain: float,
    autocast: torch.dtype | None,
) -> tuple[Tensor, Neurons, Tensor | None, Spec]:
    checks.option("mean", mean, MEANS)
    checks.option("method", method, METHODS)
    tensors = _operands((x, *parameters) if bias is None else (x, *parameters, bias), autocast)
    neurons = _neurons(tensors, ("outputs", "inputs", "points"))
    outputs, inputs, _ = neurons.control_y.shape
    shape = x.shape
    if not shape or shape[-1] != inputs:
        raise ValueError(f"x must have {inputs} features in its last dimension; got {tuple(shape)}")
    if bias is not None:
        bias = tensors[5]
        if bias.shape != (outputs,):
            raise ValueError(f"bias must have shape ({outputs},); got {tuple(bias.shape)}")
    rows = x if len(shape) == 2 else x.reshape(math.prod(shape[:-1]), inputs)
    shared = neurons.control_x.shape[0] == 1 and all(t.shape[0] == 1 for t in neurons[2:])
    layout = "tied" if outputs > 1 and shared else "summed"
    return _plain(rows), neurons, bias, Spec(layout, mean, method, gain)

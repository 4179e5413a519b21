"""Looks through the wrappers that torch's transforms put around a tensor, by public calls alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from . import torch_private


def _levels(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each transform sees it, the innermost first, and last as none does."""
    yield tensor
    while (inner := debug_unwrap(tensor, recurse=False)) is not tensor:
        yield (tensor := inner)


def has_memory(tensor: Tensor) -> bool:
    """Whether an untraced tensor has memory below its wrappers. An empty batch of vmap has none."""
    inner = debug_unwrap(tensor)
    try:
        inner.data_ptr()
    except RuntimeError:
        return False
    return inner is tensor or inner.numel() > 0 or not tensor.numel()


def is_opaque(tensor: Tensor) -> bool:
    """Whether it is untraced and has no memory, like a gradient of ``is_grads_batched=True``."""
    return torch_private.is_untraced(tensor) and not has_memory(tensor)


def vmap_size(tensor: Tensor) -> int:
    """How many such tensors the enclosing calls of vmap work on together."""
    if not torch_private.is_untraced(tensor) or not tensor.numel():
        return 1
    return debug_unwrap(tensor).numel() // tensor.numel()


def materialised(tensor: Tensor | None) -> Tensor | None:
    """An unwrapped tensor whose memory holds its values. Some gradients of zero have none."""
    is_lazy = tensor is not None and (tensor.is_neg() or not tensor.data_ptr())
    return tensor.clone() if is_lazy and tensor is not None else tensor


def without_ended_transforms(tensor: Any) -> Any:
    """What torch.func.vjp saved keeps its wrapper, which a later transform takes for its own.

    Any of torch's operators takes such a wrapper off.
    """
    return tensor if tensor is None or debug_unwrap(tensor) is tensor else tensor.view_as(tensor)


class _TangentProbe(torch.autograd.Function):
    """torch asks for its tangent only if an input has one, in whichever transform."""

    @staticmethod
    def forward(found: set[bool], *tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.found = inputs[0]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensor:
        ctx.found.add(True)
        return tangents[0].new_zeros(())

    @staticmethod
    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, None]:
        return _TangentProbe.apply(*arguments), None


def is_differentiated(tensors: Sequence[Tensor | None]) -> bool:
    """Whether either mode follows any of the tensors, in any transform or below them all."""
    given = [tensor for tensor in tensors if tensor is not None]
    if any(level.requires_grad for tensor in given for level in _levels(tensor)):
        return True
    found = set[bool]()
    if given and torch_private.in_forward_mode(given):
        _TangentProbe.apply(found, *given)
    return bool(found)

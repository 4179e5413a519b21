"""Saving tensors for a backward pass, and checking that they come back as they were."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import wrappers
from .curves import Grads

Signature = tuple[object, ...]


def signature(tensors: Sequence[Tensor | None]) -> Signature:
    """Everything about the tensors that a check may read. It can be a dictionary's key."""
    found: list[object] = []
    for t in tensors:
        found += (None,) if t is None else (t.shape, t.dtype, t.device)
    return tuple(found)


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    ctx.signature = signature(tensors)
    ctx.save_for_backward(*tensors)


def checked(ctx: Any, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes `ctx.saved_tensors`. Autograd overlooks ``.data = ...``, which native code must not."""
    if signature(tensors) != ctx.signature:
        raise RuntimeError(
            "an input, parameter or saved tensor changed its shape, dtype or device between a "
            "layer's forward and backward passes"
        )
    return tensors


def with_gaps(grads: Iterable[Tensor | None], wanted: Sequence[bool]) -> Grads:
    """Puts the wanted gradients in their places, and None in the others."""
    found = iter(grads)
    return [next(found) if want else None for want in wanted]


class Recomputed(torch.autograd.Function):
    """Runs ``forward(tensors)`` and saves only those, for ``gradients(tensors, grads, wanted)``.

    Work that is cut into chunks or blocks uses it, so that no piece's intermediates are stored.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Callable[..., Any], _: Any, *tensors: Tensor | None) -> Any:
        return forward(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.gradients = inputs[1]
        save(ctx, inputs[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [*map(wrappers.without_ended_transforms, checked(ctx, ctx.saved_tensors))]
        return None, None, *ctx.gradients(tensors, grads, ctx.needs_input_grad[2:])

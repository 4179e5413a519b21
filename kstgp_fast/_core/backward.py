"""What every backward pass shares: the tensors saved for it, and the route that it takes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import torch_private


def _described(tensors: Sequence[Tensor | None]) -> list[object]:
    return [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.described = _described(tensors)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> tuple[Any, ...]:
    """Autograd does not notice ``.data = ...`` or ``module.to(...)``, and a kernel must."""
    tensors: tuple[Any, ...] = ctx.saved_tensors
    if _described(tensors) != ctx.described:
        raise RuntimeError(
            "an input, parameter or saved tensor changed its shape, dtype or device between a "
            "layer's forward and backward passes"
        )
    return tensors


def route(grad: Tensor) -> Literal["formulas", "operator", "kernels"]:
    """The formulas where the pass is itself differentiated or batched; an operator if traced."""
    if (
        torch.is_grad_enabled()
        or torch_private.in_transform()
        or torch_private.is_batched_gradient(grad)
    ):
        return "formulas"
    return "kernels" if torch_private.is_untraced(grad) else "operator"


def with_gaps(grads: Iterable[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The wanted gradients in their places, and None in the others."""
    found = iter(grads)
    return [next(found) if want else None for want in wanted]


class Recomputed(torch.autograd.Function):
    """``forward(tensors)``, which saves only those for ``gradients(tensors, grads, wanted)``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Callable[..., Any], _: Any, *tensors: Tensor | None) -> Any:
        return forward(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.gradients = inputs[1]
        save(ctx, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [
            t if t is None else torch_private.without_ended_transforms(t) for t in saved(ctx)
        ]
        return None, None, *ctx.gradients(tensors, grads, ctx.needs_input_grad[2:])

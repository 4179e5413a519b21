"""Carries a function through nested transforms, one at a time, down to ordinary tensors.

torch.func does the same for a Function that it accepts, but makes a class and walks trees of
arguments at each level. That costs about a millisecond, which is more than most layers take.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import saving, torch_private
from .._core.curves import Grads
from .._core.torch_private import Derivative
from .operator import Batch, Tensors

Results = Sequence[Tensor]


class Transformable(ABC):
    """A function of tensors, with its rules for both modes of differentiation."""

    @abstractmethod
    def forward(self, tensors: Tensors) -> Results:
        """For ordinary tensors, with no graph."""

    @abstractmethod
    def backward(self, ctx: Any, grads: Tensors) -> Grads:
        """The context has the tensors saved. A result that nobody used has no gradient."""

    def jvp(self, tensors: Tensors, tangents: Tensors) -> Results:
        """A function without this rule must not be applied to a tensor that has a tangent."""
        raise NotImplementedError

    @abstractmethod
    def below(self, tensors: Tensors) -> Results:
        """The function once a transform has been taken off, where a quicker route may be open."""

    @torch_private.never_compiled
    def differentiable(self, tensors: Tensors) -> Results:
        """Applies the function. The innermost transform, if there is one, must not be a vmap."""
        tensors = [*map(torch_private.without_ended_transforms, tensors)]
        details = self, Derivative.innermost(), torch.is_grad_enabled()
        results: Results = torch_private.apply_in_transform(_Node, *tensors, details)
        return results


class Batchable(Protocol):
    def vmap(self, tensors: Tensors, batch: Batch) -> Results | None:
        """The results of a batch, along their first dimension. With None, each runs in turn."""

    def below(self, tensors: Tensors) -> Results:
        """The function once the vmap has been taken off."""


@torch_private.never_compiled
def through_vmap(function: Batchable, tensors: Tensors) -> Results:
    """Applies a function whose innermost transform is a vmap."""
    with torch_private.WithoutVmap() as vmap:
        inner, flags = vmap.unwrap(tensors)
        if True not in flags:
            return function.below(inner)
        batch = Batch(inner[flags.index(True)].shape[0], flags)
        if (results := function.vmap(inner, batch)) is None:
            members = map(function.below, batch.members(inner))
            results = [*map(torch.stack, zip(*members, strict=True))]
    return [*map(vmap.wrap, results)]


class _Node(torch_private.SingleLevelFunction):
    """One transform's autograd node, or that of ordinary autograd below them all."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, (function, transform, grad_mode) = arguments
        ctx.function = function
        ctx.set_materialize_grads(False)  # A gradient or tangent of zeros would cost a term.
        saving.save(ctx, tensors)
        ctx.save_for_forward(*tensors)
        if transform is None:
            results = function.forward([*map(torch_private.materialised, tensors)])
            # Autograd would forbid changing a view in place, even one of a temporary.
            return tuple([t if t._base is None else t.detach() for t in results])
        inner = transform.unwrap(tensors)
        # A Function turns both modes off. The outer transforms must obey the caller's no_grad.
        with (
            torch.set_grad_enabled(grad_mode),
            torch_private.forward_mode_restored(),
            transform.set_aside(),
        ):
            results = function.below(inner)
        return tuple(map(transform.wrap, results))

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return *ctx.function.backward(ctx, grads), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        with torch_private.forward_mode_restored():
            primals = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
            ]
            return tuple(ctx.function.jvp(primals, tangents[:-1]))

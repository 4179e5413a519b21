"""Carries a function through nested transforms, one at a time, down to ordinary tensors.

torch.func does the same for a Function that it accepts, but makes a class and walks trees of
arguments at each level. That costs about a millisecond, which is more than most layers take.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import saving, torch_private
from .._core.curves import Grads
from .._core.torch_private import Transform
from .operator import Batch, Tensors

Results = Sequence[Tensor]


class Transformable(ABC):
    """A function of tensors, with its rules for both modes of differentiation and for vmap."""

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
    def vmap(self, tensors: Tensors, batch: Batch) -> Results | None:
        """The results of a batch, along their first dimension. With None, each runs in turn."""

    def below(self, tensors: Tensors) -> Results:
        """The function once a transform has been taken off, where a quicker route may be open."""
        return self.apply(tensors)

    @torch_private.never_compiled
    def apply(self, tensors: Tensors) -> Results:
        tensors = [*map(torch_private.without_ended_transforms, tensors)]
        transform = Transform.innermost()
        if transform is None or transform.batch_size is None:
            details = self, transform, torch.is_grad_enabled()
            results: Results = torch_private.apply_in_transform(_Node, *tensors, details)
            return results
        inner, dims = transform.unwrap(tensors)
        with transform.set_aside():
            if dims.count(None) == len(dims):
                return self.below(inner)
            batch, moved = Batch.of(transform.batch_size, inner, dims)
            if (batched := self.vmap(moved, batch)) is None:
                members = map(self.below, batch.members(moved))
                batched = [*map(torch.stack, zip(*members, strict=True))]
        return [*map(transform.wrap, batched)]


class _Node(torch.autograd.Function):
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
        inner = transform.unwrap(tensors)[0]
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

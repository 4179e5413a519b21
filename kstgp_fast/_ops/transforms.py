"""The one autograd Function that torch.func, forward mode and create_graph=True all go through."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import saving, torch_private, wrappers
from .._core.curves import Grads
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
        """A function without this rule must not be applied in forward mode."""
        raise NotImplementedError

    @abstractmethod
    def vmap(self, tensors: Tensors, batch: Batch) -> Results | None:
        """The results of a batch, along their first dimension. With None, each runs in turn."""

    @torch_private.never_compiled
    def apply(self, tensors: Tensors) -> Results:
        results: Results
        if not torch_private.in_func_transform(tensors):
            results = _apply_without_transforms(*tensors, self)
            return results
        if not torch.is_grad_enabled():
            # The outer transforms would record the Function all the same. A copy keeps tangents.
            tensors = [t if t is None else t.clone() for t in tensors]
        results = _Transformed.apply(*tensors, self)
        return results


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        results = arguments[-1].forward([*map(wrappers.materialised, arguments[:-1])])
        # Autograd would forbid changing a view in place, even one of a temporary.
        return tuple([t if t._base is None else t.detach() for t in results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.function = inputs
        ctx.set_materialize_grads(False)  # A gradient or tangent of zeros would cost a term.
        saving.save(ctx, tensors)
        ctx.save_for_forward(*tensors)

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

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
        *given, function = arguments
        tensors = [t.movedim(dim, 0) if dim else t for t, dim in zip(given, dims, strict=False)]
        batch = Batch(info.batch_size, [dim is not None for dim in dims[:-1]])
        if (results := function.vmap(tensors, batch)) is None:
            members = map(function.apply, batch.members(tensors))
            results = map(torch.stack, zip(*members, strict=True))
        return tuple(results), 0


_apply_without_transforms = torch_private.bare_apply(_Transformed)

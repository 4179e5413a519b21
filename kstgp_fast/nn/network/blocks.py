"""Sums a function over blocks of its operands, holding one block's intermediates at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._core import checks, saving, torch_private
from ..._ops.dispatch import is_transformed
from ...backends import backend_for, using
from ...backends.base import Backend


class BlockedSum(NamedTuple):
    """Sums ``second(first(*block), *block)`` over the blocks.

    `dims` has the dimension along which each operand is cut, or None where blocks share it. With
    `keep`, the backward pass does not compute `first` again: it calls ``first(*block, known=...)``.
    """

    first: Callable[..., Tensor]
    second: Callable[..., Tensor]
    dims: tuple[int | None, ...]
    size: int
    keep: bool

    def function(self, *block: Tensor, known: Tensor | None = None) -> Tensor:
        return self.second(self.first(*block, known=known), *block)

    def total(self, *tensors: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not torch_private.is_exporting():
            recomputed = functools.partial(checkpoint, self.function, use_reentrant=False)
            return self.loop(recomputed, tensors)
        differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if not differentiated or torch_private.readable_signature(tensors) is None:
            return self.loop(self.function, tensors)
        with torch.no_grad():
            total, kept = self.forward(tensors)
        gradients = functools.partial(self._pull_back, backend_for(total.device, tensors))
        total = saving.Recomputed.apply(lambda _: total, gradients, *tensors, *kept)
        return total

    def _pull_back(
        self,
        backend: Backend,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        (grad,), wanted = grads, [k for k, need in enumerate(needed) if need]
        tensors, kept = saved[: len(self.dims)], saved[len(self.dims) :]
        with using(backend):
            if is_transformed((), grad):
                found = self.differentiable_gradients(tensors, grad, wanted)
            else:
                found = self.gradients(tensors, kept, grad, wanted)
        return saving.with_gaps(found, needed)

    def loop(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        first, *others = self.blocks(tensors)
        total = function(*first)
        for block in others:
            total = total + function(*block)
        return total

    def blocks(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        # Slices in place of split would each have a gradient of the whole tensor's size.
        pieces = [
            None if dim is None else tensor.split(self.size, dim)
            for tensor, dim in zip(tensors, self.dims, strict=True)
        ]
        count = max([len(cut) for cut in pieces if cut is not None])
        for index in range(count):
            yield [t if cut is None else cut[index] for t, cut in zip(tensors, pieces, strict=True)]

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The sum, and with `keep` each block's `first`, whose last dimension is the cut one.

        Nothing that a later block allocates outlives it: a small survivor would split the memory
        that the block freed, and malloc would take new memory for each block.
        """
        first, *others = self.blocks(tensors)
        value = self.first(*first)
        total, kept = self.second(value, *first), []
        if self.keep:
            kept = [value, *value.new_empty(len(others), *value.shape)]
        for index, block in enumerate(others, 1):
            value = self.first(*block)
            total += self.second(value, *block)
            if self.keep:
                kept[index][..., : value.shape[-1]] = value
        if self.keep:
            kept[-1] = kept[-1][..., : value.shape[-1]]
        return total, kept

    def gradients(
        self, tensors: Sequence[Tensor], kept: Sequence[Tensor], grad: Tensor, wanted: list[int]
    ) -> Sequence[Tensor]:
        """Writes each block's gradients into place; joining them at the end would take twice."""
        totals = [
            torch.zeros_like(tensors[k], dtype=checks.compute_dtype(tensors[k].dtype))
            if self.dims[k] is None
            else torch.empty_like(tensors[k])
            for k in wanted
        ]
        for index, block in enumerate(self.blocks([tensor.detach() for tensor in tensors])):
            for k in wanted:
                block[k] = block[k].detach().requires_grad_()
            with torch.enable_grad():
                value = self.function(*block, known=kept[index] if kept else None)
            parts = torch.autograd.grad(value, [block[k] for k in wanted], grad)
            for k, total, part in zip(wanted, totals, parts, strict=True):
                if (dim := self.dims[k]) is None:
                    total.add_(part)
                else:
                    total.narrow(dim, index * self.size, part.shape[dim]).copy_(part)
        return totals

    def differentiable_gradients(
        self, tensors: Sequence[Tensor], grad: Tensor, wanted: list[int]
    ) -> Sequence[Tensor]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases give partial derivatives, even where one tensor was computed from another.
            aliases = [tensor.view_as(tensor) for tensor in tensors]
            total = self.loop(self.function, aliases)
        variables = [aliases[k] for k in wanted]
        return torch.autograd.grad(total, variables, grad, create_graph=create_graph)

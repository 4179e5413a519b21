"""A convolution as a summed or tied layer over patches, a block of patches at a time.

Patches are many times the size of the image, so the backward pass cuts them out again.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import torch_private
from .backends.base import Grads

# Elements in one block of patches: enough rows to pay for a table, and a few copies fit in 256 MB.
BLOCK_ELEMENTS = 1 << 23

Index = tuple[slice, ...]


def _at(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if index else tensor  # Batched gradients have no rule for an alias.


class Window(NamedTuple):
    """Over ``(images, channels, height, width)``, after padding. A sequence has a width of 1."""

    height: int
    width: int
    stride_down: int
    stride_across: int
    dilation_down: int
    dilation_across: int
    groups: int

    def span(self, axis: int) -> int:
        return (self[axis] - 1) * self[4 + axis] + 1

    def positions(self, x: Tensor) -> tuple[int, int]:
        down, across = ((x.shape[2 + a] - self.span(a)) // self[2 + a] + 1 for a in (0, 1))
        return down, across

    def patches(self, x: Tensor) -> Tensor:
        """``(rows, inputs)``, with the inputs in the order of torch's unfold."""
        columns = torch.nn.functional.unfold(x, self[:2], self[4:6], 0, self[2:4])
        return columns.mT.reshape(-1, columns.shape[1])

    def fold(self, patches: Tensor, x: Tensor) -> Tensor:
        """The adjoint of `patches`."""
        down, across = self.positions(x)
        columns = patches.reshape(x.shape[0], down * across, patches.shape[1]).mT
        return torch.nn.functional.fold(columns, x.shape[2:], self[:2], self[4:6], 0, self[2:4])

    def blocks(self, x: Tensor) -> Iterator[tuple[Index, Index]]:
        """Where each block lies in x and in the output: whole images, or strips of a large one."""
        every = slice(None)
        down, across = self.positions(x)
        line = across * x.shape[1] * self.height * self.width
        if not torch_private.is_untraced(x) or x.shape[0] * down * line <= BLOCK_ELEMENTS:
            yield (), ()
            return
        lines = max(1, BLOCK_ELEMENTS // line)
        count = max(1, lines // down)
        for first in range(0, x.shape[0], count):
            images = slice(first, first + count)
            for top in range(0, down, lines):
                bottom = min(top + lines, down)
                end = (bottom - 1) * self.stride_down + self.span(0)
                source = slice(top * self.stride_down, end)
                yield (images, every, source), (images, every, slice(top, bottom))


def _groups(
    x: Tensor, curves: Tensor, mix: Tensor | None, groups: int
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    if groups == 1:
        return [(x, curves, mix)]
    images = x.chunk(groups, 1)
    if mix is None:
        return [(a, b, None) for a, b in zip(images, curves.chunk(groups, 2), strict=True)]
    return [(a, curves, b) for a, b in zip(images, mix.chunk(groups), strict=True)]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim)).contiguous()


def _added(total: Tensor | None, part: Tensor, index: Index, shape: tuple[int, ...]) -> Tensor:
    if total is None:
        if part.shape == shape:
            return part
        total = part.new_zeros(shape)  # Made from the part, it has the part's vmap dimensions.
    total[index].add_(part)
    return total


def convolve(
    evaluate: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    x: Tensor,
    curves: Tensor,
    mix: Tensor | None,
    window: Window,
) -> Tensor:
    """`evaluate` takes patches, a group's curves, and its part of a tied layer's control_y."""
    results = []
    for images, own_curves, own_mix in _groups(x, curves, mix, window.groups):
        y = None
        for source, target in window.blocks(images):
            block = _at(images, source).to(curves.dtype)
            rows = evaluate(window.patches(block), own_curves, own_mix).to(x.dtype)
            outputs = rows.shape[1]
            part = rows.view(block.shape[0], *window.positions(block), outputs).permute(0, 3, 1, 2)
            y = _added(y, part, target, (x.shape[0], outputs, *window.positions(x)))
        assert y is not None
        results.append(y)
    return _joined(results, 1)


def convolve_backward(
    backward: Callable[[Tensor, Tensor, Tensor, Tensor | None], Grads],
    grad: Tensor,
    x: Tensor,
    curves: Tensor,
    mix: Tensor | None,
    window: Window,
) -> Grads:
    """The gradients of x, the curves and the mix, where `backward` gives them for patches."""
    by_group = []
    groups = _groups(x, curves, mix, window.groups)
    for own_grad, (images, *operands) in zip(grad.chunk(window.groups, 1), groups, strict=True):
        grads: Grads = [None] * 3
        for source, target in window.blocks(images):
            block = _at(images, source).to(curves.dtype)
            rows = _at(own_grad, target).permute(0, 2, 3, 1).reshape(-1, own_grad.shape[1])
            found = backward(rows.to(curves.dtype), window.patches(block), *operands)  # type: ignore[arg-type]
            if found[0] is not None:
                grads[0] = _added(grads[0], window.fold(found[0], block), source, images.shape)
            for index in (1, 2):
                total, part = grads[index], found[index]
                grads[index] = part if total is None or part is None else total + part
        by_group.append(grads)

    of_x, of_curves, of_mix = ([g[i] for g in by_group if g[i] is not None] for i in range(3))
    if mix is not None and of_curves:
        of_curves = [sum(of_curves[1:], of_curves[0])]  # The groups share a tied layer's basis.
    return [
        _joined(of_x, 1).to(x.dtype) if of_x else None,
        _joined(of_curves, 2) if of_curves else None,
        _joined(of_mix, 0) if of_mix else None,
    ]

"""A convolution as a summed or tied layer over patches, a block of patches at a time.

Patches are many times the size of the image, so the backward pass cuts them out again. In here
images have their channels last, and a patch runs over positions and then channels: cutting it out
then copies whole runs of memory.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.base import Grads
from . import torch_private

# Elements in one block of patches: rows enough to pay for a table, in a small workspace.
BLOCK_ELEMENTS = 1 << 22

Index = tuple[slice, ...]


class Window(NamedTuple):
    """The kernel, on images that are already padded. A sequence has a width of 1."""

    height: int
    width: int
    stride_down: int
    stride_across: int
    dilation_down: int
    dilation_across: int
    groups: int

    def span(self, axis: int) -> int:
        return (self[axis] - 1) * self[4 + axis] + 1

    def positions(self, height: int, width: int) -> tuple[int, int]:
        down = (height - self.span(0)) // self.stride_down + 1
        return down, (width - self.span(1)) // self.stride_across + 1

    def taps(self, images: Tensor) -> list[Index]:
        """For each position of the kernel, the pixels that it meets."""

        def pixels(axis: int) -> list[slice]:
            length = images.shape[1 + axis] - self.span(axis) + 1
            starts = range(0, self.span(axis), self[4 + axis])
            return [slice(start, start + length, self[2 + axis]) for start in starts]

        return [(slice(None), down, across) for down in pixels(0) for across in pixels(1)]

    def patches(self, images: Tensor) -> Tensor:
        """``(rows, inputs)``."""
        return torch.cat([images[tap] for tap in self.taps(images)], 3).flatten(0, 2)

    def fold(self, patches: Tensor, images: Tensor) -> Tensor:
        """The adjoint of `patches`."""
        grid = (images.shape[0], *self.positions(*images.shape[1:3]), patches.shape[1])
        parts, total = patches.reshape(grid).split(images.shape[3], 3), None
        for tap, part in zip(self.taps(images), parts, strict=True):
            total = _added(total, part, tap, images.shape)
        assert total is not None
        return total

    def blocks(self, images: Tensor) -> Iterator[tuple[Index, Index]]:
        """Where each block lies in the input and the output: whole images, or strips of one."""
        down, across = self.positions(*images.shape[1:3])
        line = across * images.shape[3] * self.height * self.width
        if not torch_private.is_untraced(images) or len(images) * down * line <= BLOCK_ELEMENTS:
            yield (), ()
            return
        lines = max(1, BLOCK_ELEMENTS // line)
        count = max(1, lines // down)
        for first in range(0, len(images), count):
            some = slice(first, first + count)
            for top in range(0, down, lines):
                bottom = min(top + lines, down)
                end = (bottom - 1) * self.stride_down + self.span(0)
                yield (some, slice(top * self.stride_down, end)), (some, slice(top, bottom))


def _at(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if index else tensor  # Batched gradients have no rule for an alias.


def _added(total: Tensor | None, part: Tensor, index: Index, shape: tuple[int, ...]) -> Tensor:
    if total is None:
        if part.shape == shape:
            return part
        total = part.new_zeros(shape)  # Made from the part, it has the part's vmap dimensions.
    total[index].add_(part)
    return total


def _interleaved(tensor: Tensor, dim: int, run: int) -> Tensor:
    """Reorders inputs that come in runs of this length, so that the runs take turns."""
    shape = tensor.shape
    split = tensor.reshape(*shape[:dim], shape[dim] // run, run, *shape[dim + 1 :])
    return split.transpose(dim, dim + 1).reshape(shape).contiguous()


def _groups(
    x: Tensor, curves: Tensor, mix: Tensor | None, window: Window
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Each group's images, curves and mix, in this module's order."""
    taps, groups = window.height * window.width, window.groups
    images, curves = x.permute(0, 2, 3, 1).chunk(groups, 3), _interleaved(curves, 0, taps)
    if mix is None:
        return [(a, b, None) for a, b in zip(images, curves.chunk(groups, 2), strict=True)]
    mixes = _interleaved(mix, 1, taps).chunk(groups)
    return [(a, curves, b) for a, b in zip(images, mixes, strict=True)]


def _channels_first(parts: list[Tensor]) -> Tensor:
    parts = [part.permute(0, 3, 1, 2) for part in parts]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).contiguous()


def convolve(
    evaluate: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    x: Tensor,
    curves: Tensor,
    mix: Tensor | None,
    window: Window,
) -> Tensor:
    """Over x of ``(images, channels, height, width)``, with the inputs in nn.Conv's order.

    `evaluate` takes patches, a group's curves, and its part of a tied layer's control_y.
    """
    results, grid = [], window.positions(*x.shape[2:])
    for images, own_curves, own_mix in _groups(x, curves, mix, window):
        y = None
        for source, target in window.blocks(images):
            block = _at(images, source).to(curves.dtype).contiguous()
            rows = evaluate(window.patches(block), own_curves, own_mix).to(x.dtype)
            part = rows.view(block.shape[0], *window.positions(*block.shape[1:3]), rows.shape[1])
            y = _added(y, part, target, (x.shape[0], *grid, rows.shape[1]))
        assert y is not None
        results.append(y)
    return _channels_first(results)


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
    parts = zip(grad.chunk(window.groups, 1), _groups(x, curves, mix, window), strict=True)
    for own_grad, (images, own_curves, own_mix) in parts:
        grads: Grads = [None] * 3
        for source, target in window.blocks(images):
            block = _at(images, source).to(curves.dtype).contiguous()
            rows = _at(own_grad.permute(0, 2, 3, 1), target).reshape(-1, own_grad.shape[1])
            found = backward(rows.to(curves.dtype), window.patches(block), own_curves, own_mix)
            if found[0] is not None:
                grads[0] = _added(grads[0], window.fold(found[0], block), source, images.shape)
            for index in (1, 2):
                total, part = grads[index], found[index]
                grads[index] = part if total is None or part is None else total + part
            del found  # Or the next block's would be made beside it.
        by_group.append(grads)

    of_x, of_curves, of_mix = ([t for g in by_group if (t := g[i]) is not None] for i in range(3))
    if mix is not None and of_curves:
        of_curves = [sum(of_curves[1:], of_curves[0])]  # The groups share a tied layer's basis.
    channels = x.shape[1] // window.groups
    return [
        _channels_first(of_x).to(x.dtype) if of_x else None,
        _interleaved(torch.cat(of_curves, 2), 0, channels) if of_curves else None,
        _interleaved(torch.cat(of_mix), 1, channels) if of_mix else None,
    ]

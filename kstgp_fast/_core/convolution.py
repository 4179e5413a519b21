"""A convolution as a summed or tied layer over rows, one block of the images at a time.

The rows are either patches or pixels; see `Method`. Both make arrays of many times the size of the
image, so the backward pass makes them again. In here images have their channels last, and a row
runs over taps and then channels or outputs. Each tap then moves whole runs of memory.
"""

import enum
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from . import torch_private
from .curves import Grads, Patches, Solved

# A block of this many elements has rows enough to pay for a table, and needs little memory.
BLOCK_ELEMENTS = 1 << 22

Index = tuple[slice, ...]


class Method(enum.Enum):
    PATCHES = "Each patch is cut out as a row of the layer."
    PIXELS = "Each pixel is a row of a layer with an output for each tap; a shifted sum follows."
    IMAGES = "The backend's own step reads the images where they lie."


def _taps(images: Tensor, patches: Patches) -> list[Index]:
    """For each position within a patch, the pixels that it meets."""

    def pixels(axis: int) -> list[slice]:
        length = images.shape[1 + axis] - patches.span(axis) + 1
        starts = range(0, patches.span(axis), patches[4 + axis])
        return [slice(start, start + length, patches[2 + axis]) for start in starts]

    return [(slice(None), down, across) for down in pixels(0) for across in pixels(1)]


def _unfold(images: Tensor, patches: Patches) -> Tensor:
    """One row for each patch."""
    return torch.cat([images[tap] for tap in _taps(images, patches)], 3).flatten(0, 2)


def _fold(rows: Tensor, images: Tensor, patches: Patches) -> Tensor:
    """The adjoint of `_unfold`."""
    grid = (images.shape[0], *patches.positions(*images.shape[1:3]), rows.shape[1])
    parts, total = rows.reshape(grid).split(images.shape[3], 3), None
    for tap, part in zip(_taps(images, patches), parts, strict=True):
        total = _added(total, part, tap, images.shape)
    assert total is not None
    return total


def _sum_taps(rows: Tensor, images: Tensor, patches: Patches) -> Tensor:
    """From one row of (taps, outputs) for each pixel to the result: each tap's share, shifted."""
    taps = _taps(images, patches)
    shares = rows.view(*images.shape[:3], len(taps), -1).unbind(3)
    total = shares[0][taps[0]].clone(memory_format=torch.contiguous_format)
    for tap, share in zip(taps[1:], shares[1:], strict=True):
        total += share[tap]
    return total


def _spread_taps(grad: Tensor, patches: Patches) -> Tensor:
    """The adjoint of `_sum_taps`. With a stride of 1 it is a cut of patches, in reverse order."""
    down, across = patches.span(0) - 1, patches.span(1) - 1
    padded = torch.nn.functional.pad(grad, (0, 0, across, across, down, down)).contiguous()
    return torch.cat([padded[tap] for tap in reversed(_taps(padded, patches))], 3).flatten(0, 2)


def _blocks(images: Tensor, patches: Patches, depth: int) -> Iterator[tuple[Index, Index]]:
    """Where each block lies in the input and in the output. It is whole images, or a strip.

    A row has `depth` elements for each tap.
    """
    down, across = patches.positions(*images.shape[1:3])
    line = across * depth * patches.height * patches.width
    if not torch_private.is_untraced(images) or len(images) * down * line <= BLOCK_ELEMENTS:
        yield (), ()
        return
    lines = max(1, BLOCK_ELEMENTS // line)
    count = max(1, lines // down)
    for first in range(0, len(images), count):
        some = slice(first, first + count)
        for top in range(0, down, lines):
            bottom = min(top + lines, down)
            end = (bottom - 1) * patches.stride_down + patches.span(0)
            yield (some, slice(top * patches.stride_down, end)), (some, slice(top, bottom))


def _at(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if index else tensor  # Batched gradients have no rule for an alias.


def _added(total: Tensor | None, part: Tensor, index: Index, shape: tuple[int, ...]) -> Tensor:
    """Adds the part at `index` of a total of this shape, which the first part creates."""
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
    x: Tensor, solved: Solved, patches: Patches, method: Method
) -> list[tuple[Tensor, Solved]]:
    """Each group's images and its part of the layer, with the inputs in this module's order."""
    taps, groups = patches.height * patches.width, patches.groups
    images = x.permute(0, 2, 3, 1).chunk(groups, 3)
    if method is Method.PIXELS:
        by_tap = solved.curves.unflatten(0, (-1, taps)).transpose(1, 2).chunk(groups, 3)
        wide = [Solved(part.flatten(2).contiguous()) for part in by_tap]
        return list(zip(images, wide, strict=True))
    curves = _interleaved(solved.curves, 0, taps)

    def by_outputs(tensor: Tensor | None) -> list[Tensor | None]:
        if tensor is None:
            return [None] * groups
        return [*(_interleaved(tensor, 1, taps) if tensor.dim() > 1 else tensor).chunk(groups)]

    # The groups of a tied layer share its basis.
    own_curves = curves.chunk(groups, 2) if solved.coefficients is None else [curves] * groups
    parts = zip(own_curves, *[by_outputs(tensor) for tensor in solved[1:]], strict=True)
    return [(own, Solved(*part)) for own, part in zip(images, parts, strict=True)]


def _depth(images: Tensor, own: Solved, patches: Patches, method: Method) -> int:
    if method is Method.PIXELS:
        return own.curves.shape[2] // (patches.height * patches.width)
    return images.shape[3]


def _channels_first(parts: list[Tensor]) -> Tensor:
    parts = [part.permute(0, 3, 1, 2) for part in parts]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).contiguous()


def convolve(
    on_rows: Callable[[Tensor, Solved], Tensor],
    x: Tensor,
    solved: Solved,
    patches: Patches,
    method: Method,
) -> Tensor:
    """Convolves x of ``(images, channels, height, width)``. The inputs are in nn.Conv's order.

    `on_rows` applies one group's part of the layer to a matrix of patches or pixels.
    """
    results, grid = [], patches.positions(*x.shape[2:])
    for images, own in _groups(x, solved, patches, method):
        y = None
        for source, target in _blocks(images, patches, _depth(images, own, patches, method)):
            block = _at(images, source).to(own.curves.dtype).contiguous()
            if method is Method.PIXELS:
                part = _sum_taps(on_rows(block.flatten(0, 2), own), block, patches)
            else:
                rows = on_rows(_unfold(block, patches), own)
                part = rows.view(
                    block.shape[0], *patches.positions(*block.shape[1:3]), rows.shape[1]
                )
            y = _added(y, part.to(x.dtype), target, (x.shape[0], *grid, part.shape[3]))
        assert y is not None
        results.append(y)
    return _channels_first(results)


def convolve_backward(
    on_rows: Callable[[Tensor, Tensor, Solved], Grads],
    grad: Tensor,
    x: Tensor,
    solved: Solved,
    patches: Patches,
    method: Method,
) -> Grads:
    """The gradients of x, the curves and the coefficients, which `on_rows` gives for rows."""
    by_group, dtype = [], solved.curves.dtype
    parts = zip(grad.chunk(patches.groups, 1), _groups(x, solved, patches, method), strict=True)
    for own_grad, (images, own) in parts:
        grads: Grads = [None] * 3
        for source, target in _blocks(images, patches, _depth(images, own, patches, method)):
            block = _at(images, source).to(dtype).contiguous()
            incoming = _at(own_grad.permute(0, 2, 3, 1), target).to(dtype)
            if method is Method.PIXELS:
                found = on_rows(_spread_taps(incoming, patches), block.flatten(0, 2), own)
            else:
                found = on_rows(
                    incoming.reshape(-1, incoming.shape[3]), _unfold(block, patches), own
                )
            if found[0] is not None:
                is_whole = method is Method.PIXELS
                found[0] = (
                    found[0].view(block.shape) if is_whole else _fold(found[0], block, patches)
                )
                grads[0] = _added(grads[0], found[0], source, images.shape)
            for index in (1, 2):
                total, part = grads[index], found[index]
                grads[index] = part if total is None or part is None else total + part
            del found  # Otherwise the next block's gradients would be made beside these.
        by_group.append(grads)

    of_x, of_curves, of_coefficients = (
        [t for grads in by_group if (t := grads[index]) is not None] for index in range(3)
    )
    if solved.coefficients is not None and of_curves:
        of_curves = [sum(of_curves[1:], of_curves[0])]
    channels = x.shape[1] // patches.groups
    if method is Method.PIXELS:  # This gives the curves the shape that they have over patches.
        taps = patches.height * patches.width
        of_curves = [
            t.unflatten(2, (taps, -1)).permute(2, 0, 1, 3).flatten(0, 1) for t in of_curves
        ]
    return [
        _channels_first(of_x).to(x.dtype) if of_x else None,
        _interleaved(torch.cat(of_curves, 2), 0, channels) if of_curves else None,
        _interleaved(torch.cat(of_coefficients), 1, channels) if of_coefficients else None,
    ]

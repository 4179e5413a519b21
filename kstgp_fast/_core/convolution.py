"""A convolution as a summed or tied layer over rows, one block of the images at a time.

The rows are either patches or pixels; see `Method`. Both make arrays of many times the size of the
image, so the backward pass makes them again. In here images have their channels last, and a row
runs over taps and then channels or outputs. Each tap then moves whole runs of memory. Groups are
the members of one call, as in backends/members.py.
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


def _in_row_order(solved: Solved, patches: Patches, method: Method) -> Solved:
    """The layer with its inputs in this module's order, and each group's as those of a member."""
    taps, groups = patches.height * patches.width, patches.groups
    (inputs, fields, outputs), (curves, coefficients, bias, slopes) = solved.curves.shape, solved
    if coefficients is None:
        by_group = curves.reshape(inputs // taps, taps, fields, groups, outputs // groups)
        if method is Method.PIXELS:
            return Solved(
                by_group.permute(3, 0, 2, 1, 4).reshape(-1, fields, taps * outputs // groups)
            )
        return Solved(by_group.permute(3, 1, 0, 2, 4).reshape(-1, fields, outputs // groups))

    def by_members(tensor: Tensor) -> Tensor:
        return _groups_as_inputs(_interleaved(tensor, 1, taps), groups)

    basis = _interleaved(curves, 0, taps).repeat(groups, 1, 1)  # The groups share it.
    slopes = None if slopes is None else by_members(slopes)
    return Solved(basis, by_members(coefficients), bias if groups == 1 else None, slopes)


def _in_layer_order(grads: Grads, solved: Solved, patches: Patches, method: Method) -> Grads:
    """The adjoint of `_in_row_order`, for the gradients of the curves and the coefficients."""
    taps, groups, (of_curves, of_coefficients) = (
        patches.height * patches.width,
        patches.groups,
        grads,
    )
    (inputs, fields, outputs), channels = solved.curves.shape, solved.curves.shape[0] // taps
    if of_coefficients is not None:
        by_group = of_coefficients.reshape(-1, groups, inputs, outputs).transpose(0, 1)
        of_coefficients = _interleaved(by_group.reshape(-1, inputs, outputs), 1, channels)
    if of_curves is None:
        return [None, of_coefficients]
    if solved.coefficients is not None:
        of_basis = of_curves.reshape(groups, inputs, fields, outputs).sum(0)
        return [_interleaved(of_basis, 0, channels), of_coefficients]
    if method is Method.PIXELS:
        by_group = of_curves.reshape(groups, channels, fields, taps, -1).permute(1, 3, 2, 0, 4)
    else:
        by_group = of_curves.reshape(groups, taps, channels, fields, -1).permute(2, 1, 3, 0, 4)
    return [by_group.reshape(solved.curves.shape).contiguous(), None]


def _groups_as_inputs(tensor: Tensor, groups: int) -> Tensor:
    outputs, inputs, *others = tensor.shape
    by_group = tensor.reshape(groups, outputs // groups, inputs, *others)
    return by_group.transpose(0, 1).reshape(outputs // groups, groups * inputs, *others)


def _by_group(rows: Tensor, taps: int, groups: int) -> Tensor:
    """From rows that run over (taps, groups, channels) to each group's own rows."""
    if groups == 1:
        return rows
    count, width = rows.shape[0], rows.shape[1] // groups
    return (
        rows.reshape(count, taps, groups, width // taps)
        .permute(2, 0, 1, 3)
        .reshape(groups, count, width)
    )


def _together(rows: Tensor, taps: int) -> Tensor:
    """The inverse of `_by_group`."""
    if rows.dim() == 2:
        return rows
    groups, count, width = rows.shape
    return (
        rows.reshape(groups, count, taps, width // taps)
        .permute(1, 2, 0, 3)
        .reshape(count, groups * width)
    )


def _depth(images: Tensor, solved: Solved, method: Method) -> int:
    return solved.curves.shape[2] if method is Method.PIXELS else images.shape[3]


def convolve(
    on_rows: Callable[[Tensor, Solved], Tensor],
    x: Tensor,
    solved: Solved,
    patches: Patches,
    method: Method,
) -> Tensor:
    """Convolves x of ``(images, channels, height, width)``. The inputs are in nn.Conv's order.

    `on_rows` applies the layer to a matrix of patches or pixels, or to one for each group.
    """
    images, own, y = x.permute(0, 2, 3, 1), _in_row_order(solved, patches, method), None
    taps, groups, grid = (
        patches.height * patches.width,
        patches.groups,
        patches.positions(*x.shape[2:]),
    )
    for source, target in _blocks(images, patches, _depth(images, solved, method)):
        block = _at(images, source).to(own.curves.dtype).contiguous()
        if method is Method.PIXELS:
            shares = on_rows(_by_group(block.flatten(0, 2), 1, groups), own)
            part = _sum_taps(_together(shares, taps), block, patches)
        else:
            rows = _together(on_rows(_by_group(_unfold(block, patches), taps, groups), own), 1)
            part = rows.view(block.shape[0], *patches.positions(*block.shape[1:3]), rows.shape[1])
        if groups > 1 and solved.bias is not None:
            part = part + solved.bias
        y = _added(y, part.to(x.dtype), target, (x.shape[0], *grid, part.shape[3]))
    assert y is not None
    return y.permute(0, 3, 1, 2).contiguous()


def convolve_backward(
    on_rows: Callable[[Tensor, Tensor, Solved], Grads],
    grad: Tensor,
    x: Tensor,
    solved: Solved,
    patches: Patches,
    method: Method,
) -> Grads:
    """The gradients of x, the curves and the coefficients, which `on_rows` gives for rows."""
    images, own = x.permute(0, 2, 3, 1), _in_row_order(solved, patches, method)
    taps, groups, dtype = patches.height * patches.width, patches.groups, solved.curves.dtype
    grads: Grads = [None] * 3
    for source, target in _blocks(images, patches, _depth(images, solved, method)):
        block = _at(images, source).to(dtype).contiguous()
        incoming = _at(grad.permute(0, 2, 3, 1), target).to(dtype)
        if method is Method.PIXELS:
            of_rows = _by_group(_spread_taps(incoming, patches), taps, groups)
            found = on_rows(of_rows, _by_group(block.flatten(0, 2), 1, groups), own)
            of_block = None if found[0] is None else _together(found[0], 1).view(block.shape)
        else:
            of_rows = _by_group(incoming.reshape(-1, incoming.shape[3]), 1, groups)
            found = on_rows(of_rows, _by_group(_unfold(block, patches), taps, groups), own)
            of_block = (
                None if found[0] is None else _fold(_together(found[0], taps), block, patches)
            )
        if of_block is not None:
            grads[0] = _added(grads[0], of_block, source, images.shape)
        for index in (1, 2):
            total, part = grads[index], found[index]
            grads[index] = part if total is None or part is None else total + part
        del found, of_rows, of_block  # Otherwise the next block's would be made beside these.
    of_x = None if grads[0] is None else grads[0].permute(0, 3, 1, 2).contiguous().to(x.dtype)
    return [of_x, *_in_layer_order(grads[1:], solved, patches, method)]

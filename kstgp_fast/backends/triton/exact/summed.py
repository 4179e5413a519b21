"""Evaluates a layer that sums over its inputs, with every kernel value.

Lanes past the last input or output repeat it instead of being masked. Threads spread over a tile's
last dimensions, and each holds all of the first. Given the plan of a series, the kernels serve only
what the series leaves over.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...._core.curves import point_count
from ...base import WantedGradients
from ..curve import CENTRES, add_rows, curve_values, empty_sums, group_size, load_group, store_sums
from ..device_math import (
    any_of,
    lanes,
    load_widened,
    program,
    program_pair,
    split_range,
    store_rounded,
    threads_last,
)
from ..launch import (
    THREADS,
    Machine,
    ceil_div,
    kernel,
    launch,
    machine_of,
    power_of_two,
    sum_partials,
)
from ..plan import ORDERS, Plan, has_leftovers, plan_entry, serves

_NO_PLAN = (None, None, None)
_FEW_ROWS = 4  # A tile has so many rows where the threads spread over neurons alone.


@kernel()
def summed_forward_kernel(
    x: tl.tensor,  # (rows, inputs)
    curves: tl.tensor,  # (inputs, fields, outputs)
    y: tl.tensor,  # (input splits, rows, outputs)
    intervals: tl.tensor,  # (inputs, COLUMNS), or None
    counts: tl.tensor,  # (inputs, COLUMNS), or None
    bounds: tl.tensor,  # (inputs, outputs), or None
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    POINTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes y[r, o] = sum over i of curve[i, o](x[r, i]).

    Each program handles one tile of rows and outputs, and loops over one range of the inputs. It
    writes one partial sum.
    """
    row_block, output_block = program_pair(outputs, OUTPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None, None]
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, None, :]
    own_o = tl.minimum(o, outputs - 1)
    x_rows = tl.minimum(r, rows - 1) * inputs
    sums = tl.zeros((ROWS, INPUTS, OUTPUTS), curves.dtype.element_ty)
    start, stop = split_range(inputs, INPUTS, 1)
    for first in range(start, stop, INPUTS):
        i = first + lanes(INPUTS)[None, :, None]
        exists = i < stop
        if INPUTS > 1:
            i = tl.minimum(i, inputs - 1)
        fields = curves + threads_last(i * (CENTRES + 2 * POINTS) * outputs + own_o, OUTPUTS)
        x_pointers = x + threads_last(x_rows + i, OUTPUTS)
        if intervals is None:
            values = curve_values(tl.load(x_pointers).to(sums.dtype), fields, outputs, POINTS)
            sums += tl.where(exists, values, 0) if INPUTS > 1 else values
        elif has_leftovers(counts, i):
            x_tile = tl.load(x_pointers).to(sums.dtype)
            left = exists & (
                ~serves(x_tile, intervals, i) | (tl.load(bounds + i * outputs + own_o) < 0)
            )
            if any_of(left):
                sums += tl.where(left, curve_values(x_tile, fields, outputs, POINTS), 0)
    target = y + (program(1) * rows + r) * outputs + o
    store_rounded(target, tl.sum(sums, 1, keep_dims=True), (r < rows) & (o < outputs))


@kernel()
def summed_backward_kernel(
    x: tl.tensor,  # (rows, inputs)
    grad: tl.tensor,  # (rows, outputs), or for a series' nodes (inputs, rows, outputs)
    curves: tl.tensor,  # (inputs, fields, outputs)
    grad_x: tl.tensor,  # (output splits, rows, inputs), or None
    grad_curves: tl.tensor,  # (row splits, inputs, fields, outputs), or None
    intervals: tl.tensor,  # (inputs, COLUMNS), or None
    counts: tl.tensor,  # (inputs, COLUMNS), or None
    bounds: tl.tensor,  # (inputs, outputs), or None
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    KERNEL_GRADS: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes the gradients of `summed_forward_kernel`.

        grad_x[r, i] = sum over o of grad[r, o] * curve[i, o]'(x[r, i])
        grad_curves[i, f, o] = sum over r of grad[r, o] * d curve[i, o](x[r, i]) / d field f

    Each program handles one block of inputs, one range of rows and one range of outputs. It keeps a
    GROUP of points of some curves in registers while it runs down the rows, and then takes the next
    ones. Given `counts` without `intervals`, the rows are the nodes of each input's series.
    """
    i = program(0) * INPUTS + lanes(INPUTS)[None, None, :, None]
    input_exists = i < inputs
    i = tl.minimum(i, inputs - 1)
    row_lanes = lanes(DEPTH)[:, None, None, None] * ROWS + lanes(ROWS)[None, :, None, None]
    row_start, row_stop = split_range(rows, DEPTH * ROWS, 1)
    output_start, output_stop = split_range(outputs, OUTPUTS, 2)
    own_rows = rows
    by_input = 0
    if intervals is not None:
        row_stop = tl.where(has_leftovers(counts, i), row_stop, row_start)
    elif counts is not None:
        own_rows = plan_entry(counts, i, ORDERS)
        row_stop = tl.minimum(row_stop, tl.max(own_rows))
        by_input = rows * outputs

    for first_output in range(output_start, output_stop, OUTPUTS):
        o = first_output + lanes(OUTPUTS)[None, None, None, :]
        exists = input_exists & (o < outputs)
        o = tl.minimum(o, outputs - 1)
        offsets = threads_last(i * (CENTRES + 2 * POINTS) * outputs + o, OUTPUTS)
        # Both have the whole tile's shape, so that their loads arrive in its layout.
        x_tile_offsets = threads_last(row_lanes * inputs + i, OUTPUTS)
        grad_tile = grad + threads_last(i * by_input + row_lanes * outputs + o, OUTPUTS)
        for first_point in range(0, POINTS, GROUP):
            group = load_group(curves + offsets, outputs, first_point, POINTS, GROUP)
            sums = empty_sums(tl.zeros((ROWS, INPUTS, OUTPUTS), curves.dtype.element_ty), GROUP)
            adds = (first_output > output_start) | (first_point > 0) | (intervals is not None)
            for first_row in range(row_start, row_stop, DEPTH * ROWS):
                inside = row_lanes < own_rows - first_row
                x_tile = load_widened(x + first_row * inputs + x_tile_offsets, inside)
                mask = inside & exists
                if intervals is not None:
                    mask &= ~serves(x_tile, intervals, i) | (tl.load(bounds + i * outputs + o) < 0)
                if intervals is None or any_of(mask):
                    g = load_widened(grad_tile + first_row * outputs, mask)
                    if grad_x is not None:
                        target = grad_x + (program(2) * rows + first_row) * inputs
                        target = target + row_lanes * inputs + i
                        so_far = load_widened(target, inside & adds & input_exists)
                    by_x, sums = add_rows(
                        x_tile, g, group, sums, grad_curves is not None, KERNEL_GRADS
                    )
                    if grad_x is not None:
                        by_x = so_far + tl.sum(by_x, 3, keep_dims=True)
                        store_rounded(target, by_x, inside & input_exists)
            if grad_curves is not None:
                split = grad_curves + program(1) * inputs * (CENTRES + 2 * POINTS) * outputs
                store_sums(
                    split + offsets, outputs, exists, group, sums, first_point, POINTS, KERNEL_GRADS
                )
            tl.debug_barrier()  # The next pass reads what other threads stored in this one.


class _Tile(NamedTuple):
    depth: int  # rows in each thread
    rows: int  # rows across the threads
    inputs: int
    outputs: int


def _tile(machine: Machine, x: Tensor, outputs: int, depth: int) -> _Tile:
    """Spreads threads along the outputs first, and then along the rows or, if few, the inputs."""
    rows, inputs = x.shape
    across = min(power_of_two(outputs), 32)
    others = THREADS // across
    if machine.large_tiles:
        sizes = machine.tile(0, inputs, 256), machine.tile(0, outputs, 256)
        rows = machine.tile(0, rows, 2**18 // (sizes[0] * sizes[1]))
        return _Tile(min(rows, depth), max(rows // depth, 1), *sizes)
    if rows <= depth * others // 4 and 2 * inputs > others:
        return _Tile(_FEW_ROWS, 1, others, across)
    return _Tile(depth, others, 1, across)


def forward_partials(x: Tensor, curves: Tensor, plan: Plan | None, splits: int = 0) -> Tensor:
    """Returns partial sums of y. Without a plan, a single one already has x's dtype."""
    (rows, inputs), outputs = x.shape, curves.shape[2]
    machine = machine_of(x.device)
    # Sixteen rows a thread hide the cost of loading a curve; narrow layers need the parallelism.
    depth = 4 if curves.dtype == torch.float64 else 16 if outputs > 16 else 8
    tile = _tile(machine, x, outputs, depth)
    programs = ceil_div(rows, tile.depth * tile.rows) * ceil_div(outputs, tile.outputs)
    split_bytes = rows * outputs * curves.element_size()
    splits = splits or machine.splits(programs, ceil_div(inputs, tile.inputs), 4, split_bytes)
    final = splits == 1 and plan is None
    y = x.new_empty((splits, rows, outputs), dtype=x.dtype if final else curves.dtype)
    launch(
        summed_forward_kernel,
        (programs, splits),
        x,
        curves,
        y,
        *(plan or _NO_PLAN)[:3],
        rows,
        inputs,
        outputs,
        POINTS=point_count(curves),
        ROWS=tile.depth * tile.rows,
        INPUTS=tile.inputs,
        OUTPUTS=tile.outputs,
    )
    return y


def forward(x: Tensor, curves: Tensor) -> Tensor:
    return sum_partials(forward_partials(x, curves, None), x.dtype)


def backward(
    grad: Tensor,
    x: Tensor,
    curves: Tensor,
    wanted: WantedGradients,
    plan: Plan | None = None,
    node_counts: Tensor | None = None,
) -> list[Tensor | None]:
    """Returns the gradients of x and the curves.

    With a plan, x's gradient stays in float32 for the series to add to. With `node_counts`, which
    are a plan's counts, the rows are each input's nodes.
    """
    (rows, inputs), outputs, points = x.shape, curves.shape[2], point_count(curves)
    machine, size = machine_of(x.device), curves.element_size()
    tile = _tile(machine, x, outputs, 2 if curves.dtype == torch.float64 else 8)
    programs, output_blocks = ceil_div(inputs, tile.inputs), ceil_div(outputs, tile.outputs)
    # Splitting the outputs repeats no work. Splitting the rows repeats each curve's final sums.
    output_splits = machine.splits(programs, output_blocks, 1, wanted.x * x.numel() * size)
    row_splits = machine.splits(
        programs * output_splits,
        ceil_div(rows, tile.depth * tile.rows),
        4,
        wanted.curves * curves.numel() * size,
    )
    group = group_size(points)
    grad_x = grad_curves = None
    if wanted.x:
        final = output_blocks == 1 and group == points and plan is None
        allocate = x.new_empty if plan is None else x.new_zeros
        grad_x = allocate((output_splits, rows, inputs), dtype=x.dtype if final else curves.dtype)
    if wanted.curves:
        grad_curves = curves.new_empty((row_splits, *curves.shape))
    launch(
        summed_backward_kernel,
        (programs, row_splits, output_splits),
        x,
        grad,
        curves,
        grad_x,
        grad_curves,
        *(plan or (None, node_counts, None))[:3],
        rows,
        inputs,
        outputs,
        KERNEL_GRADS=wanted.kernel,
        POINTS=points,
        GROUP=group,
        DEPTH=tile.depth,
        ROWS=tile.rows,
        INPUTS=tile.inputs,
        OUTPUTS=tile.outputs,
    )
    return [
        None if grad_x is None else sum_partials(grad_x, x.dtype if plan is None else curves.dtype),
        None if grad_curves is None else sum_partials(grad_curves, curves.dtype),
    ]

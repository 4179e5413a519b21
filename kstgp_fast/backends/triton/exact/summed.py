"""Evaluates a layer that sums over its inputs, with every kernel value.

Lanes past the last input or output repeat it instead of being masked. Threads spread over a tile's
last dimensions, and each holds all of the first. Given the plan of a series, the kernels serve only
what the series leaves over.
"""

import triton
import triton.language as tl

from ..curve import CENTRES, add_rows, empty_sums, exact_values, load_group, store_sums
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
from ..launch import kernel
from ..plan import ANY_LEFTOVERS, ORDERS, has_leftovers, plan_entry, serves


@kernel()
def summed_forward_kernel(
    x: tl.tensor,  # (rows, inputs)
    factors: tl.tensor,  # (rows, inputs), or None
    curves: tl.tensor,  # (inputs, fields, outputs)
    y: tl.tensor,  # (input splits, rows, outputs)
    intervals: tl.tensor,  # (inputs, COLUMNS), or None
    counts: tl.tensor,  # (inputs, COLUMNS), or None
    bounds: tl.tensor,  # (inputs, outputs), or None
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    order: tl.int64,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes y[r, o] = sum over i of factors[r, i] * curve[i, o](x[r, i]).

    Each program handles one tile of rows and outputs, and loops over one range of the inputs. It
    writes one partial sum. In the DERIVATIVE form, a derivative stands in for each curve.
    """
    row_block, output_block = program_pair(outputs, OUTPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None, None]
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, None, :]
    own_o = tl.minimum(o, outputs - 1)
    x_rows = tl.minimum(r, rows - 1) * inputs
    sums = tl.zeros((ROWS, INPUTS, OUTPUTS), curves.dtype.element_ty)
    start, stop = split_range(inputs, INPUTS, 1)
    if intervals is not None:
        stop = tl.where(plan_entry(counts, 0, ANY_LEFTOVERS) > 0, stop, start)
    for first in range(start, stop, INPUTS):
        i = first + lanes(INPUTS)[None, :, None]
        exists = i < stop
        if INPUTS > 1:
            i = tl.minimum(i, inputs - 1)
        fields = curves + threads_last(i * (CENTRES + 2 * POINTS) * outputs + own_o, OUTPUTS)
        x_offsets = threads_last(x_rows + i, OUTPUTS)
        if intervals is None:
            x_tile = tl.load(x + x_offsets).to(sums.dtype)
            values = exact_values(x_tile, fields, outputs, order, POINTS, GROUP, FORM)
            if factors is not None:
                values *= tl.load(factors + x_offsets)
            sums += tl.where(exists, values, 0) if INPUTS > 1 else values
        elif has_leftovers(counts, i):
            x_tile = tl.load(x + x_offsets).to(sums.dtype)
            left = exists & (
                ~serves(x_tile, intervals, i) | (tl.load(bounds + i * outputs + own_o) < 0)
            )
            if any_of(left):
                values = exact_values(x_tile, fields, outputs, order, POINTS, GROUP, FORM)
                sums += tl.where(left, values, 0)
    target = y + (program(1) * rows + r) * outputs + o
    store_rounded(target, tl.sum(sums, 1, keep_dims=True), (r < rows) & (o < outputs))


@triton.jit
def _clear(
    grad_curves: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    POINTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Writes zeros for this program's inputs and a range of outputs."""
    FIELDS: tl.constexpr = CENTRES + 2 * POINTS
    end = tl.minimum((program(0) + 1) * INPUTS, inputs) * FIELDS
    for first_field in range(program(0) * INPUTS * FIELDS, end, 16):
        field = first_field + lanes(16)[:, None]
        for first in range(start, stop, 128):
            o = first + lanes(128)[None, :]
            tl.store(grad_curves + field * outputs + o, 0, (field < end) & (o < stop))


@kernel()
def summed_backward_kernel(
    x: tl.tensor,  # (rows, inputs)
    factors: tl.tensor,  # (rows, inputs), or None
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
    order: tl.int64,
    KERNEL_GRADS: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes the gradients of `summed_forward_kernel`. Only the second takes the factors.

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
    CURVE_GRADS: tl.constexpr = grad_curves is not None
    own_rows = rows
    by_input = 0
    if intervals is not None:
        if plan_entry(counts, 0, ANY_LEFTOVERS) == 0:
            if grad_curves is not None:
                split = grad_curves + program(1) * inputs * (CENTRES + 2 * POINTS) * outputs
                _clear(split, inputs, outputs, output_start, output_stop, POINTS, INPUTS)
            return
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
            group = load_group(curves + offsets, outputs, first_point, POINTS, GROUP, FORM)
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
                    factored = g
                    if factors is not None:
                        factored *= load_widened(
                            factors + first_row * inputs + x_tile_offsets, mask
                        )
                    by_x, sums = add_rows(
                        x_tile, g, factored, group, sums, order, CURVE_GRADS, KERNEL_GRADS, FORM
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

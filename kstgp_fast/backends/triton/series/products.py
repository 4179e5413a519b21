"""Computes the series' three products on the tensor cores: for y, x and the coefficients.

The first orders have split operands and take three products each, and the rest take one. All inputs
of a block belong to one group of the plan, and so have the same orders. A launch covers `batch` of
the layer's inputs.
"""

import triton
import triton.language as tl

from .. import high_low
from ..device_math import (
    finished,
    in_product_layout,
    lanes,
    program,
    program_pair,
    rough_cos,
    split_range,
)
from ..high_low import add_grad_term, add_slope_term, add_term, in_registers, pitch_of
from ..launch import kernel
from ..plan import ORDERS, SPLIT_ORDERS, plan_entry
from .coefficients import ORDER_BLOCK, gradient_slots


@triton.jit
def _load_variables(
    variables: tl.tensor, r: tl.tensor, i: tl.tensor, inputs: tl.tensor, batch: tl.tensor
) -> tl.tensor:
    pointers = variables + r * pitch_of(inputs) + i
    return in_product_layout(tl.load(pointers, i < pitch_of(batch), other=0))


@kernel("variables", "coefficients", "y", "outputs")
def series_forward_kernel(
    variables: tl.tensor,  # the batch's columns of (padded rows, pitch of the inputs)
    counts: tl.tensor,  # (batch, COLUMNS)
    largest: tl.tensor,  # (outputs,): a bound on each output's curves
    coefficients: tl.tensor,  # (batch, capacity, 2, pitch of the outputs)
    y: tl.tensor,  # (splits, rows, outputs), added to
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes y[r, o] += sum over i and k of T_k(u[r, i]) * coefficients[i, k, o].

    Each program handles one tile of rows and outputs, and one range of the inputs. It builds the
    Chebyshev polynomials T_k in registers, by their recurrence.
    """
    row_block, output_block = program_pair(outputs, OUTPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    step = pitch_of(outputs)
    totals = tl.zeros((ROWS, OUTPUTS), tl.float32)
    start, stop = split_range(batch, INPUTS, 1)
    for first in range(start, stop, INPUTS):
        i = first + lanes(INPUTS)
        odd = _load_variables(variables, r, i[None, :], inputs, batch)
        even = (odd == odd).to(tl.float32)
        odd = tl.where(odd == odd, odd, 0)
        twice = 2 * odd
        series = coefficients + i[:, None] * (CAPACITY * 2 * step) + o
        inside = (i < batch)[:, None] & (o < step)
        # Tensor cores round towards zero, so the long sum is kept outside them.
        for TAIL in tl.static_range(2):
            sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
            lowest = plan_entry(counts, first, SPLIT_ORDERS).to(tl.int32) if TAIL else 0
            highest = plan_entry(counts, first, ORDERS if TAIL else SPLIT_ORDERS).to(tl.int32)
            for order in range(lowest, highest, 2):
                source = series + order * (2 * step)
                sums = add_term(even, source, step, inside, sums, not TAIL)
                sums = add_term(odd, source + 2 * step, step, inside, sums, not TAIL)
                even = twice * odd - even
                odd = twice * even - odd
                sums = finished(sums)
            totals += sums
    unit = high_low.float16_unit(tl.load(largest + tl.minimum(o, outputs - 1)))
    target, exists = y + (program(1) * rows + r) * outputs + o, (r < rows) & (o < outputs)
    tl.store(target, tl.load(target, exists) + totals * unit, exists)


@kernel("variables", "grad_high_low", "coefficients", "grad_x", "batch", "inputs")
def series_input_kernel(
    variables: tl.tensor,  # the batch's columns of (padded rows, pitch of the inputs)
    grad_high_low: tl.tensor,  # (padded rows, 2, pitch of the outputs)
    counts: tl.tensor,  # (batch, COLUMNS)
    coefficients: tl.tensor,  # (batch, capacity, 2, pitch of the outputs)
    grad_x: tl.tensor,  # the batch's columns of (rows, inputs), added to
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    SPLIT_GRAD: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes x's gradient from the coefficients of the curves' slopes.

        grad_x[r, i] += sum over k of T_k(u[r, i]) * c[r, i, k]
        c[r, i, k] = sum over o of grad[r, o] * coefficients[i, k, o]

    Each program handles one tile of rows and inputs. It takes the sum over k by Clenshaw's
    recurrence, from the highest order down, with one matrix product for each c.
    """
    row_block, input_block = program_pair(batch, INPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    i = input_block * INPUTS + lanes(INPUTS)[None, :]
    twice, step = 2 * _load_variables(variables, r, i, inputs, batch), pitch_of(outputs)
    orders = plan_entry(counts, input_block * INPUTS, ORDERS).to(tl.int32)
    split_orders = plan_entry(counts, input_block * INPUTS, SPLIT_ORDERS).to(tl.int32)
    totals = tl.zeros((ROWS, INPUTS), tl.float32)
    for first in range(0, step, OUTPUTS):
        o = first + lanes(OUTPUTS)
        pointers = grad_high_low + r * (2 * step) + o[None, :]
        grad = in_registers(pointers, o < step), in_registers(pointers + step, o < step)
        series = coefficients + i * (CAPACITY * 2 * step) + o[:, None]
        inside = (i < batch) & (o < step)[:, None]
        even = tl.zeros((ROWS, INPUTS), tl.float32)
        odd = even
        for HEAD in tl.static_range(2):
            highest = split_orders if HEAD else orders
            for down in range(0, split_orders if HEAD else orders - split_orders, 2):
                source = series + (highest - 2 - down) * (2 * step)
                odd = twice * even - odd
                odd = add_slope_term(grad, source + 2 * step, step, inside, odd, HEAD, SPLIT_GRAD)
                even = twice * odd - even
                even = add_slope_term(grad, source, step, inside, even, HEAD, SPLIT_GRAD)
        totals += even - 0.5 * twice * odd
    target, exists = grad_x + r * inputs + i, (r < rows) & (i < batch)
    totals = tl.where(twice == twice, totals, 0)
    tl.store(target, tl.load(target, exists) + totals, exists)


@triton.jit
def _sum_over_rows(
    angles: tl.tensor,
    grad_high_low: tl.tensor,
    order: tl.tensor,
    inside: tl.tensor,
    blocks: tl.tensor,
    step: tl.tensor,
    SPLIT: tl.constexpr,
    SPLIT_GRAD: tl.constexpr,
) -> tl.tensor:
    INPUTS: tl.constexpr = angles.shape[0]
    ROWS: tl.constexpr = angles.shape[1]
    sums = tl.zeros((order.shape[0], grad_high_low.shape[1]), tl.float32)
    for block in range(blocks):
        angle = tl.load(angles + block * ROWS)[None, :, :]
        angle = tl.reshape(tl.broadcast_to(angle, (ORDER_BLOCK, INPUTS, ROWS)), order.shape)
        polynomial = tl.where(angle < 0, 0, rough_cos(order * angle))
        source = grad_high_low + block * (2 * ROWS * step)
        sums = finished(add_grad_term(polynomial, source, step, inside, sums, SPLIT, SPLIT_GRAD))
    return sums


@kernel("angles", "grad_high_low", "grad_series", "rows")
def series_coefficient_kernel(
    angles: tl.tensor,  # (batch, padded rows)
    grad_high_low: tl.tensor,  # (padded rows, 2, pitch of the outputs)
    counts: tl.tensor,  # (batch, COLUMNS)
    grad_series: tl.tensor,  # (row splits, batch, capacity, pitch), added to after the first rows
    first_block: tl.int64,
    blocks: tl.int64,
    batch: tl.int64,
    rows: tl.int64,  # This includes the padding.
    outputs: tl.int64,
    SPLIT_GRAD: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes grad_series[i, k, o] = sum over r of cos(k * angles[i, r]) * grad[r, o].

    The cosine is T_k(u[r, i]). Each program handles ORDER_BLOCK orders of one tile of inputs and
    outputs, and one range of the rows. A short series leaves part of its capacity unused, and that
    part takes a further partial sum.
    """
    input_block, output_block = program_pair(outputs, OUTPUTS)
    first_input, step = input_block * INPUTS, pitch_of(outputs)
    orders = plan_entry(counts, first_input, ORDERS).to(tl.int32)
    slots, copies = gradient_slots(orders, CAPACITY)
    # The lowest orders take longest, so they start first.
    first_order, copy = tl.program_id(2) // copies * ORDER_BLOCK, tl.program_id(2) % copies
    if first_order >= orders:
        return
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    term = tl.arange(0, ORDER_BLOCK * INPUTS)[:, None]
    order = (first_order + term // INPUTS).to(tl.float32)
    order = in_product_layout(tl.broadcast_to(order, (ORDER_BLOCK * INPUTS, ROWS)))
    angles += tl.minimum(first_input + lanes(INPUTS), batch - 1)[:, None] * rows + lanes(ROWS)
    grad_high_low += lanes(ROWS)[:, None] * (2 * step) + o
    size = tl.cdiv(blocks, tl.num_programs(1).to(tl.int64) * copies)
    start = (program(1) * copies + copy) * size
    angles += (first_block + start) * ROWS
    grad_high_low += (first_block + start) * (2 * ROWS * step)
    count = tl.minimum(blocks - start, size).to(tl.int32)
    if first_order < plan_entry(counts, first_input, SPLIT_ORDERS):
        sums = _sum_over_rows(angles, grad_high_low, order, o < step, count, step, True, SPLIT_GRAD)
    else:
        sums = _sum_over_rows(angles, grad_high_low, order, o < step, count, step, False, False)
    i, slot = first_input + term % INPUTS, copy * slots + first_order + term // INPUTS
    target = grad_series + ((program(1) * batch + i) * CAPACITY + slot) * step + o
    exists = (i < batch) & (o < step)
    if first_block > 0:
        sums += tl.load(target, exists)
    tl.store(target, sums, exists)

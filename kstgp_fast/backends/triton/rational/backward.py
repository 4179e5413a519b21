"""Computes the gradients of x and of the series' coefficients, on the tensor cores."""

import triton
import triton.language as tl

from .. import high_low
from ..covariance import CAUCHY
from ..curve import CENTRES, curve_slopes
from ..device_math import (
    any_of,
    finished,
    in_product_layout,
    lanes,
    load_widened,
    program,
    program_pair,
    rough_cos,
    split_range,
    store_rounded,
)
from ..high_low import add_grad_term, add_slope_term, in_registers, pitch_of
from ..launch import kernel
from .basis import envelope, turn_angle, turned, variable
from .plan import HAS_LEFTOVERS, PAIRS, SPLIT_PAIRS, tile_count

# These are the planes of `angles`. They hold t, the angle of one turn around all three poles, that
# of the first pole, and minus that of the last. The angle of any B[k] is a short sum of them.
VARIABLE, CYCLE, FIRST_POLE, LAST_POLE, PLANES = map(tl.constexpr, range(5))


def gradient_pairs(capacity: int) -> int:
    """The coefficients' gradient has the line as a pair before pair 0, and comes two at a time."""
    return (capacity + 3) // 2 * 2


@kernel("x", "grad", "grad_halves", "angles", "padded_rows", "batch", "inputs", "outputs")
def rational_operand_kernel(
    x: tl.tensor,  # the batch's columns of (rows, inputs)
    poles: tl.tensor,  # (batch, 2)
    angles: tl.tensor,  # (PLANES, batch, padded rows), or None
    grad: tl.tensor,  # (rows, outputs), or None once an earlier batch has converted it
    grad_halves: tl.tensor,  # (padded rows, GRAD_HALVES, pitch)
    grad_sums: tl.tensor,  # (row splits, outputs), float64
    rows: tl.int64,
    padded_rows: tl.int64,
    batch: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    GRAD_HALVES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Converts and pads x and the incoming gradient, into the forms that the products read.

    Each program handles one range of rows, for one block of the inputs and one of the outputs. It
    also writes grad_sums[o] = sum over its r of grad[r, o], which is the levels' gradient.
    """
    column = program(0) * COLUMNS + lanes(COLUMNS)[None, :]
    start, stop = split_range(padded_rows, ROWS, 1)
    if angles is not None:
        own_poles = poles + 2 * tl.minimum(column, batch - 1)
        middle, per_height = tl.load(own_poles), tl.load(own_poles + 1)
        for first in range(start, tl.where(program(0) * COLUMNS < batch, stop, start), ROWS):
            r = first + lanes(ROWS)[:, None]
            values = load_widened(x + r * inputs + column, (r < rows) & (column < batch))
            t = (values - middle) * per_height
            left, last = turn_angle(t, -1), turn_angle(t, 0)
            target, plane = angles + column * padded_rows + r, batch * padded_rows
            tl.store(target + VARIABLE * plane, t, column < batch)
            tl.store(target + CYCLE * plane, left + turn_angle(t, 1) + last, column < batch)
            tl.store(target + FIRST_POLE * plane, left, column < batch)
            tl.store(target + LAST_POLE * plane, -last, column < batch)
    if grad is not None:
        step = pitch_of(outputs)
        total = tl.zeros((1, COLUMNS), tl.float64)
        for first in range(start, tl.where(program(0) * COLUMNS < step, stop, start), ROWS):
            r = first + lanes(ROWS)[:, None]
            g = load_widened(grad + r * outputs + column, (r < rows) & (column < outputs))
            total += tl.sum(g, 0, keep_dims=True).to(tl.float64)
            halves = grad_halves + r * (GRAD_HALVES * step) + column
            high_low.store(halves, step, g, column < step, True, GRAD_HALVES)
        tl.store(grad_sums + program(1) * outputs + column, total, column < outputs)


@triton.jit
def _load_grad(
    grad_rows: tl.tensor, o: tl.tensor, step: tl.tensor, GRAD_HALVES: tl.constexpr
) -> tl.tuple:
    high = in_registers(grad_rows + o[None, :], o < step)
    return high, in_registers(grad_rows + step + o[None, :], o < step) if GRAD_HALVES == 2 else high


@kernel("x", "grad_halves", "coefficients", "grad_x", "batch", "inputs")
def rational_input_kernel(
    x: tl.tensor,  # the batch's columns of (rows, inputs)
    grad: tl.tensor,  # (rows, outputs)
    grad_halves: tl.tensor,  # (padded rows, GRAD_HALVES, pitch)
    curves: tl.tensor,  # (batch, fields, outputs)
    poles: tl.tensor,  # These four are what rational_expansion_kernel wrote, with SLOPES.
    counts: tl.tensor,
    leftovers: tl.tensor,
    coefficients: tl.tensor,
    grad_x: tl.tensor,  # the batch's columns of (rows, inputs)
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    GRAD_HALVES: tl.constexpr,
    HALVES: tl.constexpr,
    POINTS: tl.constexpr,
    CAPACITY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes x's gradient from the coefficients of the curves' slopes.

        c[r, i, slot] = sum over o of grad[r, o] * coefficients[i, slot, o]
        grad_x[r, i] = c[line] + envelope(t)^2 (t c[t] + Im sum over k of c[pair k] B[k](t))

    Each program handles one tile of rows and inputs. It takes the sum over k by Horner's rule, from
    the last pair down, with one matrix product for each slot. Then it adds any leftovers exactly.
    """
    SPLIT: tl.constexpr = HALVES == 2
    SPLIT_GRAD: tl.constexpr = GRAD_HALVES == 2
    row_block, input_block = program_pair(batch, INPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    first_input, step = input_block * INPUTS, pitch_of(outputs)
    i = first_input + lanes(INPUTS)[None, :]
    own_i, exists, slot = tl.minimum(i, batch - 1), (r < rows) & (i < batch), HALVES * step
    t = in_product_layout(load_widened(x + r * inputs + i, exists))
    t = variable(t, tl.load(poles + 2 * own_i), tl.load(poles + 2 * own_i + 1))
    grad_rows = grad_halves + r * (GRAD_HALVES * step)
    totals = tl.zeros((ROWS, INPUTS), tl.float32)
    for first in range(0, step, OUTPUTS):
        o = first + lanes(OUTPUTS)
        g = _load_grad(grad_rows, o, step, GRAD_HALVES)
        series = coefficients + i * ((2 * CAPACITY + 3) * slot) + o[:, None]
        inside = (i < batch) & (o < step)[:, None]
        real = tl.zeros((ROWS, INPUTS), tl.float32)
        imaginary = real
        last = tile_count(
            counts, first_input, first, batch, outputs, PAIRS, INPUTS, OUTPUTS, GROUP, BLOCK
        )
        for HEAD in tl.static_range(HALVES):
            lowest = 0
            if SPLIT and not HEAD:
                lowest = tile_count(
                    counts, first_input, first, batch, outputs,
                    SPLIT_PAIRS, INPUTS, OUTPUTS, GROUP, BLOCK,
                )  # fmt: skip
            for down in range(last - lowest):
                source = series + (2 * (last - down) + 1) * slot
                real = add_slope_term(g, source, step, inside, real, HEAD, SPLIT_GRAD)
                imaginary = add_slope_term(
                    g, source + slot, step, inside, imaginary, HEAD, SPLIT_GRAD
                )
                real, imaginary = turned(real, imaginary, t, last - down - 1)
            last = lowest
        real = add_slope_term(g, series + slot, step, inside, tl.zeros_like(t), SPLIT, SPLIT_GRAD)
        imaginary = add_slope_term(g, series + 2 * slot, step, inside, imaginary, SPLIT, SPLIT_GRAD)
        totals += imaginary + t * real
    totals = totals * envelope(t) * envelope(t)

    for first in range(0, step, OUTPUTS):
        o = first + lanes(OUTPUTS)
        g = _load_grad(grad_rows, o, step, GRAD_HALVES)
        series = coefficients + i * ((2 * CAPACITY + 3) * slot) + o[:, None]
        inside = (i < batch) & (o < step)[:, None]
        totals += add_slope_term(g, series, step, inside, tl.zeros_like(t), SPLIT, SPLIT_GRAD)

    for first in range(0, outputs, OUTPUTS):
        if tile_count(
            counts, first_input, first, batch, outputs, HAS_LEFTOVERS, INPUTS, OUTPUTS, GROUP, BLOCK
        ):
            values = load_widened(x + r * inputs + i, exists)
            for output in range(first, tl.minimum(first + OUTPUTS, outputs)):
                left = tl.load(leftovers + own_i * outputs + output) != 0
                if any_of(left):
                    fields = curves + own_i * (CENTRES + 2 * POINTS) * outputs + output
                    slopes = curve_slopes(values, fields, outputs, POINTS, CAUCHY, True)
                    incoming = load_widened(grad + r * outputs + output, r < rows)
                    totals += tl.where(left, incoming * slopes, 0)
    store_rounded(grad_x + r * inputs + i, totals, exists)


@triton.jit
def _as_terms(tile: tl.tensor) -> tl.tensor:
    """Repeats (1 or 2, inputs, rows) for two pairs of two parts each, as (terms, rows)."""
    INPUTS: tl.constexpr = tile.shape[1]
    ROWS: tl.constexpr = tile.shape[2]
    return tl.reshape(
        tl.broadcast_to(tile[:, None, :, :], (2, 2, INPUTS, ROWS)), (4 * INPUTS, ROWS)
    )


@triton.jit
def _sum_over_rows(
    sources: tl.tuple,
    terms: tl.tuple,
    inside: tl.tensor,
    blocks: tl.tuple,
    step: tl.tensor,
    SPLIT: tl.constexpr,
    GRAD_HALVES: tl.constexpr,
) -> tl.tensor:
    variables, cycles, partials, grad_halves = sources
    is_line, cycle_count, partial_count, phase = terms
    ROWS: tl.constexpr = variables.shape[2]
    start, stop, longest_sum = blocks
    totals = tl.zeros((is_line.shape[0], grad_halves.shape[1]), tl.float32)
    for first in range(start, stop, longest_sum):
        sums = tl.zeros_like(totals)
        for block in range(first, tl.minimum(first + longest_sum, stop)):
            t = _as_terms(tl.load(variables + block * ROWS))
            angle = cycle_count * _as_terms(tl.load(cycles + block * ROWS))
            angle += partial_count * _as_terms(tl.load(partials + block * ROWS)) - phase
            features = tl.where(is_line, t, envelope(t) * rough_cos(angle))
            source = grad_halves + block * (ROWS * GRAD_HALVES * step)
            sums = add_grad_term(features, source, step, inside, sums, SPLIT, GRAD_HALVES == 2)
            sums = finished(sums)
        totals += sums
    return totals


@kernel("angles", "grad_halves", "grad_series", "rows")
def rational_coefficient_kernel(
    angles: tl.tensor,  # (PLANES, batch, padded rows)
    grad_halves: tl.tensor,  # (padded rows, GRAD_HALVES, pitch)
    counts: tl.tensor,  # (groups, blocks, COUNTS)
    grad_series: tl.tensor,  # (row splits, batch, gradient pairs, 2, pitch)
    longest_sum: tl.int64,  # in blocks of ROWS
    batch: tl.int64,
    rows: tl.int64,  # This includes the padding.
    outputs: tl.int64,
    GRAD_HALVES: tl.constexpr,
    HALVES: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes grad_series[i, k + 1, o] = sum over r of envelope(t) B[k](t) grad[r, o].

    In place of k = -1 it sums t grad[r, o], for the line. Each program handles two pairs of one
    tile of inputs and outputs, and one range of the rows. It gets B[k] from its angle, and so needs
    none of the earlier ones. The first pairs take longest, so they start first.
    """
    input_block, output_block = program_pair(outputs, OUTPUTS)
    first_input, first_output = input_block * INPUTS, output_block * OUTPUTS
    first_pair, step = 2 * tl.program_id(2) - 1, pitch_of(outputs)
    if first_pair > tile_count(
        counts, first_input, first_output, batch, outputs, PAIRS, INPUTS, OUTPUTS, GROUP, BLOCK
    ):
        return
    split_pairs = tile_count(
        counts, first_input, first_output, batch, outputs,
        SPLIT_PAIRS, INPUTS, OUTPUTS, GROUP, BLOCK,
    )  # fmt: skip
    o = first_output + lanes(OUTPUTS)[None, :]
    term = tl.arange(0, 4 * INPUTS)[:, None]
    k = first_pair + term // (2 * INPUTS)
    cycle_count = tl.broadcast_to(((k + 1) // 3).to(tl.float32), (4 * INPUTS, ROWS))
    phase = tl.where(term // INPUTS % 2 == 1, 1.5707963267948966, 0)
    terms = k < 0, in_product_layout(cycle_count), tl.where(k % 3 == 0, 0.0, 1.0), phase

    own_i = tl.minimum(first_input + lanes(INPUTS), batch - 1)[None, :, None]
    own, plane = angles + own_i * rows + lanes(ROWS)[None, None, :], batch * rows
    is_last = (first_pair + tl.arange(0, 2)[:, None, None]) % 3 == 2
    partials = own + tl.where(is_last, LAST_POLE * plane, FIRST_POLE * plane)
    grad_rows = grad_halves + lanes(ROWS)[:, None] * (GRAD_HALVES * step) + o
    sources = own + VARIABLE * plane, own + CYCLE * plane, partials, grad_rows

    start, stop = split_range(rows // ROWS, 1, 1)
    blocks = start, stop, longest_sum
    if HALVES == 2 and first_pair <= split_pairs:
        totals = _sum_over_rows(sources, terms, o < step, blocks, step, True, GRAD_HALVES)
    else:
        totals = _sum_over_rows(sources, terms, o < step, blocks, step, False, GRAD_HALVES)
    i = first_input + term % INPUTS
    slot = ((program(1) * batch + i) * tl.num_programs(2) + program(2)) * 4 + term // INPUTS
    tl.store(grad_series + slot * step + o, totals, (i < batch) & (o < step))

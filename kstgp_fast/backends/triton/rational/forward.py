"""Computes a layer's output from the series' coefficients, on the tensor cores."""

import triton
import triton.language as tl

from ..covariance import CAUCHY
from ..curve import CENTRES, curve_values
from ..device_math import (
    add_product,
    any_of,
    finished,
    in_product_layout,
    lanes,
    load_widened,
    program_pair,
    store_rounded,
)
from ..high_low import add_term, pitch_of
from ..launch import kernel
from .basis import envelope, turned, variable
from .coefficients import FEATURE_SCALE
from .plan import HAS_LEFTOVERS, PAIRS, SPLIT_PAIRS, tile_count


@triton.jit
def _add_leftovers(
    totals: tl.tensor,
    x_rows: tl.tensor,
    rows_exist: tl.tensor,
    curves: tl.tensor,
    leftovers: tl.tensor,
    own_inputs: tl.tuple,
    o: tl.tensor,
    outputs: tl.tensor,
    POINTS: tl.constexpr,
) -> tl.tensor:
    for i in range(own_inputs[0], own_inputs[1]):
        left = tl.load(leftovers + i * outputs + o, o < outputs, other=0) != 0
        if any_of(left):
            fields = curves + i * (CENTRES + 2 * POINTS) * outputs + tl.minimum(o, outputs - 1)
            x = load_widened(x_rows + i, rows_exist)
            totals += tl.where(left, curve_values(x, fields, outputs, POINTS, CAUCHY, True), 0)
    return totals


@kernel("x", "coefficients", "slopes", "columns", "y", "batch", "inputs", "outputs")
def rational_forward_kernel(
    x: tl.tensor,  # the batch's columns of (rows, inputs)
    curves: tl.tensor,  # (batch, fields, outputs)
    poles: tl.tensor,  # These six are what rational_expansion_kernel wrote.
    counts: tl.tensor,
    leftovers: tl.tensor,
    coefficients: tl.tensor,
    slopes: tl.tensor,
    columns: tl.tensor,
    y: tl.tensor,  # (rows, outputs)
    earlier_inputs: tl.int64,  # If this is not 0, the kernel adds to an earlier batch's sums.
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    HALVES: tl.constexpr,
    POINTS: tl.constexpr,
    CAPACITY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes y[r, o] = sum over i of line + envelope(t) Im sum over k of coefficient[k] B[k](t).

    Each program handles one tile of rows and outputs, and takes the inputs a GROUP at a time. It
    builds the features in registers, by their recurrence. At the end it adds any leftovers exactly.
    """
    row_block, output_block = program_pair(outputs, OUTPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    first_output, step = output_block * OUTPUTS, pitch_of(outputs)
    o = first_output + lanes(OUTPUTS)[None, :]
    totals = tl.zeros((ROWS, OUTPUTS), tl.float32)
    # A line is unbounded, so it cannot be float16. Its product has a loop to itself, which leaves
    # the registers to the series.
    for first in range(0, batch, GROUP):
        i = first + lanes(GROUP)
        values = load_widened(x + r * inputs + i[None, :], (r < rows) & (i < batch)[None, :])
        values -= tl.load(poles + 2 * i[None, :], (i < batch)[None, :], other=0)
        stored = (i < pitch_of(batch))[:, None] & (o < step)
        slope = tl.load(slopes + o * pitch_of(batch) + i[:, None], stored, other=0)
        totals = add_product(values, slope, totals, PRECISION)
        totals += tl.load(columns + (2 * (first // GROUP) + 1) * step + o, o < step, other=0)

    for first in range(0, batch, GROUP):
        i = first + lanes(GROUP)
        own_poles = poles + 2 * tl.minimum(i, batch - 1)[None, :]
        values = load_widened(x + r * inputs + i[None, :], (r < rows) & (i < batch)[None, :])
        t = variable(in_product_layout(values), tl.load(own_poles), tl.load(own_poles + 1))
        inside = (i < batch)[:, None] & (o < step)
        column = columns + first // GROUP * (2 * step) + o
        real, imaginary = envelope(t) * FEATURE_SCALE, tl.zeros_like(t)
        series = coefficients + i[:, None] * ((2 * CAPACITY + 3) * HALVES * step) + o
        sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
        sums = add_term(real, series + 2 * HALVES * step, step, inside, sums, HALVES == 2)
        done = 0
        for TAIL in tl.static_range(2 - HALVES, 2):
            last = tile_count(
                counts, first, first_output, batch, outputs,
                PAIRS if TAIL else SPLIT_PAIRS, GROUP, OUTPUTS, GROUP, BLOCK,
            )  # fmt: skip
            for k in range(done, last):
                real, imaginary = turned(real, imaginary, t, k)
                source = series + (2 * k + 3) * (HALVES * step)
                sums = add_term(imaginary, source, step, inside, sums, not TAIL)
                sums = add_term(real, source + HALVES * step, step, inside, sums, not TAIL)
                sums = finished(sums)
            # Tensor cores round towards zero, so long sums are kept outside them.
            totals += sums * (tl.load(column, o < step, other=0) * (1 / FEATURE_SCALE))
            sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
            done = last

    for first in range(0, batch, GROUP):
        if tile_count(
            counts, first, first_output, batch, outputs, HAS_LEFTOVERS, GROUP, OUTPUTS, GROUP, BLOCK
        ):
            own_inputs = first, tl.minimum(first + GROUP, batch)
            totals = _add_leftovers(
                totals, x + r * inputs, r < rows, curves, leftovers, own_inputs, o, outputs, POINTS
            )
    target, exists = y + r * outputs + o, (r < rows) & (o < outputs)
    if earlier_inputs > 0:
        totals += load_widened(target, exists)
    store_rounded(target, totals, exists)

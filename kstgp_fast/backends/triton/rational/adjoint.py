"""Carries the gradient of the series' coefficients back to the curves, and on through the solve."""

import triton
import triton.language as tl

from ..covariance import CAUCHY
from ..curve import (
    ALPHA,
    CENTRES,
    LENGTHSCALE,
    LEVEL,
    SLOPE,
    add_rows,
    empty_sums,
    load_group,
    store_sums,
)
from ..device_math import lanes, load_widened, program_pair, threads_last
from ..high_low import pitch_of
from ..launch import kernel
from ..solve.neurons import solve_block
from .basis import SPREAD, first_remainder, next_term
from .plan import COUNTS, PAIRS, ROOT_TWO


@triton.jit
def _total(source: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Adds up partial sums that lie `stride` apart."""
    total = tl.load(source, mask, other=0)
    for split in range(1, splits):
        total += tl.load(source + split * stride, mask, other=0)
    return total


@triton.jit
def _leftover_gradients(
    x: tl.tensor,
    grad: tl.tensor,
    fields: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    POINTS: tl.constexpr,
    PIECE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Runs one curve's exact backward. `x` and `grad` point at its first row.

    All threads share out the rows, so that a single leftover does not hold up the whole launch.
    """
    r = lanes(DEPTH)[:, None, None, None] * ROWS + lanes(ROWS)[None, :, None, None]
    one = lanes(1)[None, None, None, :]
    for first_point in range(0, POINTS, PIECE):
        group = load_group(fields + one, outputs, first_point, POINTS, PIECE, CAUCHY)
        sums = empty_sums(tl.zeros((ROWS, 1, 1), tl.float32), PIECE)
        for first in range(0, rows, DEPTH * ROWS):
            inside = r < rows - first
            values = load_widened(x + first * inputs + threads_last(r * inputs, 1), inside)
            g = load_widened(grad + first * outputs + threads_last(r * outputs, 1), inside)
            _, sums = add_rows(values, g, g, group, sums, 0, True, True, CAUCHY)
        store_sums(target + one, outputs, one == 0, group, sums, first_point, POINTS, True)
        tl.debug_barrier()  # The next pass reads what other threads stored in this one.


@kernel()
def rational_adjoint_kernel(
    x: tl.tensor,  # the batch's columns of (rows, inputs)
    grad: tl.tensor,  # (rows, outputs)
    grad_sums: tl.tensor,  # (sum splits, outputs), float64
    grad_series: tl.tensor,  # (row splits, batch, slots, pitch)
    curves: tl.tensor,  # (batch, fields, outputs)
    poles: tl.tensor,  # These three are the Plan.
    counts: tl.tensor,
    leftovers: tl.tensor,
    grad_curves: tl.tensor,  # (batch, fields, outputs)
    control_x: tl.tensor,  # These nine are the batch's part of a FusedSolve, or all None.
    control_y: tl.tensor,
    lengthscales: tl.tensor,
    noises: tl.tensor,
    grad_control_x: tl.tensor,
    grad_control_y: tl.tensor,
    grad_lengthscales: tl.tensor,
    grad_noises: tl.tensor,
    grad_bias: tl.tensor,
    gain: tl.float64,
    sum_splits: tl.int64,
    row_splits: tl.int64,
    slots: tl.int64,
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    LINEAR: tl.constexpr,
    PADDED: tl.constexpr,
    NEURONS: tl.constexpr,
    POINTS: tl.constexpr,
    PIECE: tl.constexpr,
    PIECE_LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes the curves' gradient from G[k], which is grad_series' pair k as a complex number.

        S(p) = sum over k of e[k](p) (G[k + 1] - G[k])
        grad_weight[j] = beta^2 G[0] / 4 + beta Im S(p[j])

    The gradients of the centres and the lengthscale are weight[j] times that one's derivatives.
    Each program handles one tile of neurons, and each thread one of them, PIECE_LANES points at a
    time. A leftover gets the exact backward instead. With parameters, the program then solves back.
    """
    input_block, output_block = program_pair(outputs, OUTPUTS)
    i = input_block * INPUTS + lanes(INPUTS)[None, None, :, None]
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, None, None, :]
    exists = (i < batch) & (o < outputs)
    i, o, step = tl.minimum(i, batch - 1), tl.minimum(o, outputs - 1), pitch_of(outputs)
    offsets = threads_last(i * (CENTRES + 2 * POINTS) * outputs + o, OUTPUTS)
    fields, target = curves + offsets, grad_curves + offsets
    left = tl.load(leftovers + threads_last(i * outputs + o, OUTPUTS)) != 0
    served = exists & ~left
    cell = threads_last(i // GROUP * tl.cdiv(outputs, BLOCK) + o // BLOCK, OUTPUTS)
    pairs = tl.load(counts + cell * COUNTS + PAIRS)
    middle, per_height = tl.load(poles + 2 * i), tl.load(poles + 2 * i + 1)
    source = grad_series + threads_last(i * slots * step + o, OUTPUTS)
    stride = batch * slots * step

    by_level = _total(grad_sums + threads_last(o + 0 * i, OUTPUTS), served, sum_splits, outputs)
    by_level = by_level.to(tl.float32)
    by_slope = _total(source, served, row_splits, stride) / per_height
    by_slope += (middle - tl.load(fields + CENTRES * outputs)) * by_level
    tl.store(target + LEVEL * outputs, by_level, served)
    tl.store(target + SLOPE * outputs, by_slope, served)
    tl.store(target + ALPHA * outputs, 0, served)
    beta = tl.load(fields + LENGTHSCALE * outputs) * per_height * ROOT_TWO
    first_pair = _total(source + 2 * step, served, row_splits, stride)
    by_beta = tl.zeros_like(beta)
    for first_point in range(0, POINTS, PIECE_LANES):
        j = first_point + lanes(PIECE_LANES)[:, None, None, None]
        real, points = served & (j < POINTS), (CENTRES + j) * outputs
        gamma = (tl.load(fields + points, real, other=0) - middle) * per_height
        remainder = first_remainder(gamma, beta, False)
        value_imaginary = tl.zeros_like(gamma)  # These are parts of S and of its derivative.
        slope, slope_imaginary = value_imaginary, value_imaginary
        last, last_imaginary = first_pair, tl.zeros_like(beta)
        for k in range(tl.max(pairs) + 1):
            pair, wanted = source + (2 * k + 4) * step, served & (k < pairs)
            own = _total(pair, wanted, row_splits, stride)
            own_imaginary = _total(pair + step, wanted, row_splits, stride)
            rise, rise_imaginary = own - last, own_imaginary - last_imaginary
            last, last_imaginary = own, own_imaginary
            term, remainder = next_term(remainder, gamma, beta, k)
            value_imaginary += term[0] * rise_imaginary + term[1] * rise
            slope += term[2] * rise - term[3] * rise_imaginary
            slope_imaginary += term[2] * rise_imaginary + term[3] * rise
        weight = tl.load(fields + points + POINTS * outputs, real, other=0)
        by_centre = weight * beta * slope_imaginary * per_height
        # The first centre is also the line's origin.
        by_centre -= tl.where(j == 0, tl.load(fields + SLOPE * outputs) * by_level, 0)
        tl.store(target + points, by_centre, real)
        by_weight = beta * (beta * SPREAD * first_pair + value_imaginary)
        tl.store(target + points + POINTS * outputs, by_weight, real)
        own_beta = weight * (beta * (first_pair * (2 * SPREAD) + slope) + value_imaginary)
        by_beta += tl.sum(tl.where(real, own_beta, 0), 0, keep_dims=True)
    tl.store(target + LENGTHSCALE * outputs, by_beta * per_height * ROOT_TWO, served)

    waiting = tl.where(exists & left, i * outputs + o, batch * outputs)
    neuron = tl.min(waiting)
    while neuron < batch * outputs:
        own_i, own_o = neuron // outputs, neuron % outputs
        own = own_i * (CENTRES + 2 * POINTS) * outputs + own_o
        _leftover_gradients(
            x + own_i, grad + own_o, curves + own, grad_curves + own, rows, inputs, outputs,
            POINTS, PIECE, DEPTH, ROWS,
        )  # fmt: skip
        neuron = tl.min(tl.where(waiting > neuron, waiting, batch * outputs))
    if control_x is not None:
        tl.debug_barrier()
        own_inputs = input_block * INPUTS, tl.minimum((input_block + 1) * INPUTS, batch)
        own_outputs = output_block * OUTPUTS, tl.minimum((output_block + 1) * OUTPUTS, outputs)
        parameters = (control_x, control_y, lengthscales, None, noises)
        grads = (grad_control_x, grad_control_y, grad_lengthscales, None, grad_noises)
        solve_block(
            grad_curves, parameters, grads, grad_bias, own_inputs, own_outputs, inputs, outputs,
            gain, True, LINEAR, POINTS, PADDED, NEURONS,
        )  # fmt: skip

"""Turns control points into curves, and takes gradients back. csrc/math/solve.h has the same steps.

A tile is (row, column, neuron), and vectors lie along the columns. Up to eight points one thread
holds a whole neuron and the loops unroll, which folds every mask into a choice of register.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..._core.curves import Grads, Neurons, Spec, field_count
from .covariance import FITTED, kernel_scale, kernel_terms
from .curve import ALPHA, CENTRES, LENGTHSCALE, LEVEL, SLOPE
from .device_math import any_of, careful_exp2, lanes, log2_1p, program, reciprocal, threads_last
from .launch import THREADS, UNROLLED_POINTS, ceil_div, kernel, launch, machine_of, power_of_two


@triton.jit
def _sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def _pick(tile: tl.tensor, chosen: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(chosen, tile, 0), AXIS, keep_dims=True)


@triton.jit
def _without_line(
    value: tl.tensor,
    deviation: tl.tensor,
    inverse_spread: tl.tensor,
    real: tl.tensor,
    POINTS: tl.constexpr,
) -> tl.tuple:
    """Returns the residuals about the least-squares line, and that line's mean and slope."""
    mean = _sum(value) / POINTS
    centred = tl.where(real, value - mean, 0)
    slope = _sum(deviation * centred) * inverse_spread
    return centred - slope * deviation, mean, slope


@triton.jit
def _factor(
    covariance: tl.tensor, noise: tl.tensor, POINTS: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tuple:
    """Returns L^T and 1 / D, where K + noise I = L D L^T. Both matrices lie above the diagonal.

    With next to no noise, rounding can leave the matrix indefinite. Only the neurons where it did
    get more noise, so a well-posed one is never disturbed.
    """
    EPSILON: tl.constexpr = 2.0**-52 if noise.dtype == tl.float64 else 2.0**-23
    row = tl.arange(0, covariance.shape[0])[:, None, None]
    column = tl.arange(0, covariance.shape[1])[None, :, None]
    above = column > row
    matrix = covariance
    pivots = tl.zeros((1, covariance.shape[1], covariance.shape[2]), noise.dtype)
    jitter = tl.zeros_like(noise)
    attempts_left = 12
    while attempts_left > 0:
        matrix = covariance
        pivots = tl.broadcast_to(1 + (noise + jitter), pivots.shape)
        for j in tl.range(POINTS - 1, loop_unroll_factor=UNROLL):
            right = _pick(matrix, row == j, 0)
            multipliers = right * reciprocal(_pick(pivots, column == j, 1))
            pivots = tl.where(column > j, pivots - multipliers * right, pivots)
            reduced = matrix - tl.permute(multipliers, (1, 0, 2)) * right
            matrix = tl.where(above & (row > j), reduced, matrix)
        broken = _sum((pivots < EPSILON).to(tl.int32)) > 0
        jitter = tl.where(broken, 4 * (jitter + EPSILON), jitter)
        attempts_left = tl.where(any_of(broken), attempts_left - 1, 0)
    inverse_pivots = reciprocal(pivots)
    return tl.where(above, matrix * tl.permute(inverse_pivots, (1, 0, 2)), 0), inverse_pivots


@triton.jit
def _substitute(
    factors: tl.tuple, vector: tl.tensor, POINTS: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tensor:
    """Returns (K + noise I)^-1 vector, given the result of `_factor`."""
    upper, inverse_pivots = factors
    row = tl.arange(0, upper.shape[0])[:, None, None]
    column = tl.arange(0, upper.shape[1])[None, :, None]
    for j in tl.range(POINTS - 1, loop_unroll_factor=UNROLL):
        vector -= _pick(upper, row == j, 0) * _pick(vector, column == j, 1)
    vector *= inverse_pivots
    lower = tl.permute(upper, (1, 0, 2))
    for back in tl.range(POINTS - 1, loop_unroll_factor=UNROLL):
        j = POINTS - 1 - back
        vector -= _pick(lower, row == j, 0) * _pick(vector, column == j, 1)
    return vector


@kernel()
def solve_kernel(
    curves: tl.tensor,  # (inputs, fields, outputs): the result, or with BACKWARD its gradient
    control_x: tl.tensor,  # (outputs, inputs, points), strided
    control_y: tl.tensor,  # (outputs, inputs, points), strided
    lengthscales: tl.tensor,  # (outputs, inputs), strided
    alphas: tl.tensor,  # (outputs, inputs), strided
    noises: tl.tensor,  # (outputs, inputs), strided
    grad_control_x: tl.tensor,  # (outputs, inputs, points), or None
    grad_control_y: tl.tensor,  # (outputs, inputs, points), or None
    grad_lengthscales: tl.tensor,  # (outputs, inputs), or None
    grad_alphas: tl.tensor,  # (outputs, inputs), or None
    grad_noises: tl.tensor,  # (outputs, inputs), or None
    x_by_output: tl.int64,  # These are the parameters' strides, which are 0 where they broadcast.
    x_by_input: tl.int64,
    x_by_point: tl.int64,
    y_by_output: tl.int64,
    y_by_input: tl.int64,
    y_by_point: tl.int64,
    lengthscale_by_output: tl.int64,
    lengthscale_by_input: tl.int64,
    alpha_by_output: tl.int64,
    alpha_by_input: tl.int64,
    noise_by_output: tl.int64,
    noise_by_input: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    gain: tl.float64,
    BACKWARD: tl.constexpr,
    LINEAR: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    UNROLL: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    """Computes weights = (K + noise I)^-1 (gain * control_y - line), or the gradients through it.

    K[j, l] is k(control_x[j] - control_x[l]), and the line is the least-squares fit if LINEAR and
    otherwise zero. Each program handles NEURONS neurons. With BACKWARD, it repeats their solve,
    solves once more for the weights' gradient, and writes the parameters' gradients.
    """
    neuron = program(0) * NEURONS + lanes(NEURONS)[None, None, :]
    exists = neuron < inputs * outputs
    neuron = tl.minimum(neuron, inputs * outputs - 1)
    i = neuron // outputs
    o = neuron - i * outputs
    column = lanes(PADDED)[None, :, None]
    real = column < POINTS
    point = tl.minimum(column, POINTS - 1)

    x_offsets = threads_last(o * x_by_output + i * x_by_input + point * x_by_point, NEURONS)
    y_offsets = threads_last(o * y_by_output + i * y_by_input + point * y_by_point, NEURONS)
    centre = tl.load(control_x + x_offsets)
    value = tl.load(control_y + y_offsets)
    lengthscale = tl.load(lengthscales + o * lengthscale_by_output + i * lengthscale_by_input)
    alpha = tl.load(alphas + o * alpha_by_output + i * alpha_by_input)
    noise = tl.load(noises + o * noise_by_output + i * noise_by_input)
    factor_of_gain = tl.full((), gain, tl.float64).to(value.dtype)
    value = tl.where(real, value, 0)

    level = tl.zeros_like(noise)
    slope = level
    if LINEAR:
        # Measured from the first point, coinciding points have a spread of exactly zero.
        origin = _pick(centre, column == 0, 1)
        offset = tl.where(real, centre - origin, 0)
        mean_offset = _sum(offset) / POINTS
        deviation = tl.where(real, offset - mean_offset, 0)
        spread = _sum(deviation * deviation)
        apart = spread > (1e-280 if spread.dtype == tl.float64 else 1e-30)
        inverse_spread = tl.where(apart, reciprocal(spread), 0)
        residual, mean, slope = _without_line(value, deviation, inverse_spread, real, POINTS)
        level = mean - slope * mean_offset
        # The kernel's gradients are proportional to the residuals. Over a wide domain the line is
        # so much larger that float32 rounds their digits away, so it is subtracted in float64.
        line_squares = slope * slope * spread + mean * mean * POINTS
        cancelled = _sum(residual * residual) * 64**2 < line_squares
        if value.dtype == tl.float32 and any_of(cancelled):
            reach = centre.to(tl.float64) - origin.to(tl.float64)
            wide = value.to(tl.float64) - level.to(tl.float64) - slope.to(tl.float64) * reach
            rough = tl.where(real, wide.to(tl.float32), 0)
            refined = _without_line(rough, deviation, inverse_spread, real, POINTS)[0]
            residual = tl.where(cancelled, refined, residual)
        value = residual
    level, slope, value = level * factor_of_gain, slope * factor_of_gain, value * factor_of_gain

    scale = kernel_scale(lengthscale, alpha)
    distance = centre - tl.permute(centre, (1, 0, 2))
    above = (column > tl.permute(column, (1, 0, 2))) & real
    # Errors in K reach the output times the weights, and cost little to cut.
    covariance = tl.where(above, careful_exp2(-alpha * log2_1p(distance * scale * distance)), 0)
    factors = _factor(covariance, noise, POINTS, UNROLL)
    weight = _substitute(factors, value, POINTS, UNROLL)

    first_field = i * (CENTRES + 2 * POINTS) * outputs + o
    fields = curves + first_field
    centre_fields = curves + threads_last(first_field + (CENTRES + point) * outputs, NEURONS)
    weight_fields = centre_fields + POINTS * outputs
    if not BACKWARD:
        largest = tl.maximum(tl.maximum(lengthscale, alpha), noise)
        valid = (lengthscale > 0) & (alpha > 0) & (noise >= 0) & (largest < float("inf"))
        tl.store(fields + LEVEL * outputs, tl.where(valid, level, float("nan")), exists)
        tl.store(fields + SLOPE * outputs, slope, exists)
        tl.store(fields + LENGTHSCALE * outputs, lengthscale, exists)
        tl.store(fields + ALPHA * outputs, alpha, exists)
        tl.store(centre_fields, centre, exists & real)
        tl.store(weight_fields, weight, exists & real)
    else:
        grad_value = _substitute(factors, tl.where(real, tl.load(weight_fields), 0), POINTS, UNROLL)
        dense = o * inputs + i
        if grad_noises is not None:
            tl.store(grad_noises + dense, -_sum(grad_value * weight), exists)

        _, pull, gap = kernel_terms(distance, scale, alpha, grad_alphas is not None, FITTED)
        pair = grad_value * tl.permute(weight, (1, 0, 2))
        pair = (pair + tl.permute(grad_value, (1, 0, 2)) * weight) * covariance
        push = tl.where(above, pair * pull * reciprocal(lengthscale * lengthscale), 0)
        if grad_lengthscales is not None:
            stretch = tl.sum(_sum(tl.where(above, push * distance, 0)), 0, keep_dims=True)
            found = tl.load(fields + LENGTHSCALE * outputs) - stretch * reciprocal(lengthscale)
            tl.store(grad_lengthscales + dense, found, exists)
        if grad_alphas is not None:
            found = tl.sum(_sum(tl.where(above, pair * gap, 0)), 0, keep_dims=True)
            tl.store(grad_alphas + dense, tl.load(fields + ALPHA * outputs) + found, exists)
        grad_centre = tl.load(centre_fields) + tl.sum(push, 0, keep_dims=True)
        grad_centre -= tl.permute(_sum(push), (1, 0, 2))

        if LINEAR:
            grad_level = tl.load(fields + LEVEL * outputs) - _sum(grad_value)
            grad_slope = tl.load(fields + SLOPE * outputs) - _sum(grad_value * offset)
            by_slope = (grad_slope - grad_level * mean_offset) * inverse_spread
            grad_value += grad_level / POINTS + by_slope * deviation
            grad_offset = tl.where(real, by_slope * value - slope * grad_value, 0)
            grad_centre += grad_offset - tl.where(column == 0, _sum(grad_offset), 0)
        dense_points = threads_last(dense * POINTS + point, NEURONS)
        if grad_control_x is not None:
            tl.store(grad_control_x + dense_points, grad_centre, exists & real)
        if grad_control_y is not None:
            grad_value *= factor_of_gain
            tl.store(grad_control_y + dense_points, grad_value, exists & real)


def _run(curves: Tensor, neurons: Neurons, spec: Spec, grads: Grads | None) -> None:
    outputs, inputs, points = neurons.control_y.shape
    strides = [
        stride if size > 1 else 0
        for tensor in neurons
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    padded, unrolled = power_of_two(points), points <= UNROLLED_POINTS
    block = THREADS if unrolled else max(16 * THREADS // padded**2, 1)
    block = machine_of(curves.device).tile(block, inputs * outputs, 2**18 // padded**2)
    launch(
        solve_kernel,
        (ceil_div(inputs * outputs, block),),
        curves,
        *neurons,
        *(grads or [None] * len(neurons)),
        *strides,
        inputs,
        outputs,
        float(spec.gain),
        BACKWARD=grads is not None,
        LINEAR=spec.mean == "linear",
        POINTS=points,
        PADDED=padded,
        UNROLL=max(points - 1, 1) if unrolled else 1,
        NEURONS=block,
    )


def forward(neurons: Neurons, spec: Spec) -> Tensor:
    outputs, inputs, points = neurons.control_y.shape
    curves = neurons.control_y.new_empty((inputs, field_count(points), outputs))
    _run(curves, neurons, spec, None)
    return curves


def backward(grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]) -> Grads:
    shape = neurons.control_y.shape
    grads = [
        grad_curves.new_empty(shape if index < 2 else shape[:2]) if want else None
        for index, want in enumerate(wanted)
    ]
    _run(grad_curves, neurons, spec, grads)
    return grads

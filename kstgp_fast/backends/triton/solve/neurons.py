"""Solves a tile of neurons, forwards or backwards. csrc/math/solve.h has the same steps.

A tile is (row, column, neuron), and vectors lie along the columns. The covariance matrices lie in
registers, or for more points in a workspace.
"""

import triton
import triton.language as tl

from ..covariance import CAUCHY, kernel_scale, kernel_terms, precise_value
from ..curve import ALPHA, CENTRES, LENGTHSCALE, LEVEL, SLOPE, UNROLLED
from ..device_math import any_of, lanes, reciprocal, threads_last
from . import in_registers, in_workspace
from .in_registers import over_points, pick


@triton.jit
def _as_rows(vector: tl.tensor) -> tl.tensor:
    return tl.permute(vector, (1, 0, 2))


@triton.jit
def _without_line(
    value: tl.tensor,
    deviation: tl.tensor,
    inverse_spread: tl.tensor,
    real: tl.tensor,
    POINTS: tl.constexpr,
) -> tl.tuple:
    """Returns the residuals about the least-squares line, and that line's mean and slope."""
    mean = over_points(value) / POINTS
    centred = tl.where(real, value - mean, 0)
    slope = over_points(deviation * centred) * inverse_spread
    return centred - slope * deviation, mean, slope


@triton.jit
def _through_pairs(
    own: tl.tuple,
    other: tl.tuple,
    mask: tl.tensor,
    kernel: tl.tuple,
    GAP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Returns what pairs of points pass through K to their own centre, lengthscale and alpha.

    A point is its centre, its weight and the gradient of its value.
    """
    lengthscale, alpha, scale = kernel
    distance = own[0] - other[0]
    _, pull, gap = kernel_terms(distance, scale, alpha, GAP, FORM)
    pair = (own[2] * other[1] + other[2] * own[1]) * precise_value(distance, scale, alpha, FORM)
    push = tl.where(mask, pair * pull * reciprocal(lengthscale * lengthscale), 0)
    by_lengthscale = tl.where(mask, -push * distance * reciprocal(lengthscale), 0)
    return push, by_lengthscale, tl.where(mask, pair * gap, 0)


@triton.jit
def _through_covariance(
    points: tl.tuple, kernel: tl.tuple, GAP: tl.constexpr, FORM: tl.constexpr, POINTS: tl.constexpr
) -> tl.tuple:
    """Returns the sums of `_through_pairs` over all pairs."""
    column = lanes(points[0].shape[1])[None, :, None]
    if POINTS <= UNROLLED:
        other = _as_rows(points[0]), _as_rows(points[1]), _as_rows(points[2])
        above = (column > _as_rows(column)) & (column < POINTS)
        push, by_lengthscale, by_alpha = _through_pairs(points, other, above, kernel, GAP, FORM)
        by_centre = tl.sum(push, 0, keep_dims=True) - _as_rows(over_points(push))
        by_lengthscale = tl.sum(by_lengthscale, 0, keep_dims=True)
        by_alpha = tl.sum(by_alpha, 0, keep_dims=True)
    else:
        by_centre = tl.zeros_like(points[0])
        by_lengthscale = by_centre
        by_alpha = by_centre
        for j in range(POINTS):  # This meets each pair twice, once for each of its centres.
            chosen = column == j
            other = (
                pick(points[0], chosen, 1),
                pick(points[1], chosen, 1),
                pick(points[2], chosen, 1),
            )
            found = _through_pairs(points, other, ~chosen & (column < POINTS), kernel, GAP, FORM)
            by_centre += found[0]
            by_lengthscale += 0.5 * found[1]
            by_alpha += 0.5 * found[2]
    return by_centre, over_points(by_lengthscale), over_points(by_alpha)


@triton.jit
def solve_neurons(
    curves: tl.tensor,
    parameters: tl.tuple,  # control_x, control_y or rows of the identity, and the kernel's three
    strides: tl.tuple,  # for each parameter: by output, by input and by point
    grads: tl.tuple,  # for each parameter, or None
    bias: tl.tensor,
    workspace: tl.tensor,  # this program's, or None
    i: tl.tensor,
    o: tl.tensor,
    exists: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    gain: tl.tensor,
    BACKWARD: tl.constexpr,
    LINEAR: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Does the work of `solve_kernel`, whose arguments these are, for the neurons (i, o)."""
    NEURONS: tl.constexpr = i.shape[2]
    column = lanes(PADDED)[None, :, None]
    real = column < POINTS
    point = tl.minimum(column, POINTS - 1)

    x_offsets = o * strides[0][0] + i * strides[0][1] + point * strides[0][2]
    centre = tl.load(parameters[0] + threads_last(x_offsets, NEURONS))
    if not parameters[1].dtype.is_ptr():
        value = (point == parameters[1]).to(centre.dtype)
    else:
        y_offsets = o * strides[1][0] + i * strides[1][1] + point * strides[1][2]
        value = tl.load(parameters[1] + threads_last(y_offsets, NEURONS))
    lengthscale = tl.load(parameters[2] + o * strides[2][0] + i * strides[2][1])
    if FORM == CAUCHY:
        alpha = tl.full(lengthscale.shape, 1, lengthscale.dtype)
    else:
        alpha = tl.load(parameters[3] + o * strides[3][0] + i * strides[3][1])
    noise = tl.load(parameters[4] + o * strides[4][0] + i * strides[4][1])
    factor_of_gain = tl.full((), gain, tl.float64).to(value.dtype)
    value = tl.where(real, value, 0)

    level = tl.zeros_like(noise)
    slope = level
    if LINEAR:
        # Measured from the first point, coinciding points have a spread of exactly zero.
        origin = pick(centre, column == 0, 1)
        offset = tl.where(real, centre - origin, 0)
        mean_offset = over_points(offset) / POINTS
        deviation = tl.where(real, offset - mean_offset, 0)
        spread = over_points(deviation * deviation)
        apart = spread > (1e-280 if spread.dtype == tl.float64 else 1e-30)
        inverse_spread = tl.where(apart, reciprocal(spread), 0)
        residual, mean, slope = _without_line(value, deviation, inverse_spread, real, POINTS)
        level = mean - slope * mean_offset
        # The kernel's gradients are proportional to the residuals. Over a wide domain the line is
        # so much larger that float32 rounds their digits away, so it is subtracted in float64.
        line_squares = slope * slope * spread + mean * mean * POINTS
        cancelled = over_points(residual * residual) * 64**2 < line_squares
        if value.dtype == tl.float32 and any_of(cancelled):
            reach = centre.to(tl.float64) - origin.to(tl.float64)
            wide = value.to(tl.float64) - level.to(tl.float64) - slope.to(tl.float64) * reach
            rough = tl.where(real, wide.to(tl.float32), 0)
            refined = _without_line(rough, deviation, inverse_spread, real, POINTS)[0]
            residual = tl.where(cancelled, refined, residual)
        value = residual
    level, slope, value = level * factor_of_gain, slope * factor_of_gain, value * factor_of_gain

    scale = kernel_scale(lengthscale, alpha)
    if POINTS <= UNROLLED:
        covariance = precise_value(centre - _as_rows(centre), scale, alpha, FORM)
        covariance = tl.where((column > _as_rows(column)) & real, covariance, 0)
        factors = in_registers.factor(covariance, noise, POINTS)
        weight = in_registers.substitute(factors, value, POINTS)
    else:
        in_workspace.factor(workspace, centre, scale, alpha, noise, FORM, POINTS)
        weight = in_workspace.substitute(workspace, value, POINTS)

    first_field = i * (CENTRES + 2 * POINTS) * outputs + o
    fields = curves + first_field
    centre_fields = curves + threads_last(first_field + (CENTRES + point) * outputs, NEURONS)
    weight_fields = centre_fields + POINTS * outputs
    if not BACKWARD:
        if bias is not None:
            level += tl.load(bias + o, i == 0, other=0)
        largest = tl.maximum(tl.maximum(lengthscale, alpha), noise)
        valid = (lengthscale > 0) & (alpha > 0) & (noise >= 0) & (largest < float("inf"))
        tl.store(fields + LEVEL * outputs, tl.where(valid, level, float("nan")), exists)
        tl.store(fields + SLOPE * outputs, slope, exists)
        tl.store(fields + LENGTHSCALE * outputs, lengthscale, exists)
        tl.store(fields + ALPHA * outputs, alpha, exists)
        tl.store(centre_fields, centre, exists & real)
        tl.store(weight_fields, weight, exists & real)
    else:
        grad_value = tl.where(real, tl.load(weight_fields), 0)
        if POINTS <= UNROLLED:
            grad_value = in_registers.substitute(factors, grad_value, POINTS)
        else:
            grad_value = in_workspace.substitute(workspace, grad_value, POINTS)
        if bias is not None:
            tl.store(bias + o, tl.load(fields + LEVEL * outputs), exists & (i == 0))
        dense = o * inputs + i
        if grads[4] is not None:
            tl.store(grads[4] + dense, -over_points(grad_value * weight), exists)

        grad_centre, by_lengthscale, by_alpha = _through_covariance(
            (centre, weight, grad_value),
            (lengthscale, alpha, scale),
            grads[3] is not None,
            FORM,
            POINTS,
        )
        grad_centre += tl.load(centre_fields)
        if grads[2] is not None:
            by_lengthscale += tl.load(fields + LENGTHSCALE * outputs)
            tl.store(grads[2] + dense, by_lengthscale, exists)
        if grads[3] is not None:
            tl.store(grads[3] + dense, tl.load(fields + ALPHA * outputs) + by_alpha, exists)

        if LINEAR:
            grad_level = tl.load(fields + LEVEL * outputs) - over_points(grad_value)
            grad_slope = tl.load(fields + SLOPE * outputs) - over_points(grad_value * offset)
            by_slope = (grad_slope - grad_level * mean_offset) * inverse_spread
            grad_value += grad_level / POINTS + by_slope * deviation
            grad_offset = tl.where(real, by_slope * value - slope * grad_value, 0)
            grad_centre += grad_offset - tl.where(column == 0, over_points(grad_offset), 0)
        dense_points = threads_last(dense * POINTS + point, NEURONS)
        if grads[0] is not None:
            tl.store(grads[0] + dense_points, grad_centre, exists & real)
        if grads[1] is not None:
            grad_value *= factor_of_gain
            tl.store(grads[1] + dense_points, grad_value, exists & real)


@triton.jit
def solve_block(
    curves: tl.tensor,
    parameters: tl.tuple,
    grads: tl.tuple,
    bias: tl.tensor,
    own_inputs: tl.tuple,
    own_outputs: tl.tuple,
    inputs: tl.tensor,
    outputs: tl.tensor,
    gain: tl.tensor,
    BACKWARD: tl.constexpr,
    LINEAR: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    """Solves the Cauchy neurons in two ranges, inside a kernel that has the solve fused in.

    The parameters are contiguous and have their full shapes. The curves, or their gradient, pass
    through memory between this and the rest of the program, so the caller needs a barrier there.
    """
    by_point = (inputs * POINTS, POINTS, 1)
    strides = (by_point, by_point, (inputs, 1), (0, 0), (inputs, 1))
    width = own_outputs[1] - own_outputs[0]
    count = (own_inputs[1] - own_inputs[0]) * width
    for first in range(0, count, NEURONS):
        neuron = first + lanes(NEURONS)[None, None, :]
        own = tl.minimum(neuron, count - 1)
        i, o = own_inputs[0] + own // width, own_outputs[0] + own % width
        solve_neurons(
            curves, parameters, strides, grads, bias, None, i, o, neuron < count,
            inputs, outputs, gain, BACKWARD, LINEAR, CAUCHY, POINTS, PADDED,
        )  # fmt: skip

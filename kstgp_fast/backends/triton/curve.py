"""Computes a curve's value and gradients, for tiles of any shape.

    curve(x) = level + slope (x - centre[0]) + sum over j of weight[j] k(x - centre[j])

covariance.py has k, and explains FORM. In every function here, `fields` points at the curves' first
field, and `step` is the distance to the next one.
"""

# In a kernel, tuples grow by concatenation.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..._core import curves
from .covariance import (
    CAUCHY,
    DERIVATIVE,
    cauchy_sum,
    cauchy_units,
    kernel_derivatives,
    kernel_scale,
    kernel_terms,
    kernel_value,
)
from .device_math import reciprocal
from .launch import UNROLLED_POINTS

LEVEL = tl.constexpr(curves.LEVEL)
SLOPE = tl.constexpr(curves.SLOPE)
LENGTHSCALE = tl.constexpr(curves.LENGTHSCALE)
ALPHA = tl.constexpr(curves.ALPHA)
CENTRES = tl.constexpr(curves.CENTRES)
UNROLLED = tl.constexpr(UNROLLED_POINTS)


@triton.jit
def load_kernel(fields: tl.tensor, step: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    lengthscale = tl.load(fields + LENGTHSCALE * step)
    if FORM == CAUCHY:
        alpha = tl.full(lengthscale.shape, 1, lengthscale.dtype)
    else:
        alpha = tl.load(fields + ALPHA * step)
    return lengthscale, alpha, kernel_scale(lengthscale, alpha)


@triton.jit
def curve_values(
    x: tl.tensor,
    fields: tl.tensor,
    step: tl.tensor,
    POINTS: tl.constexpr,
    FORM: tl.constexpr,
    ROLLED: tl.constexpr = False,
) -> tl.tensor:
    """Returns curve(x). ROLLED takes one point at a time, which saves registers."""
    _, alpha, scale = load_kernel(fields, step, FORM)
    centres = fields + CENTRES * step
    y = tl.load(fields + LEVEL * step) + tl.load(fields + SLOPE * step) * (x - tl.load(centres))
    for j in tl.range(POINTS, loop_unroll_factor=1 if ROLLED or POINTS > UNROLLED else POINTS):
        k = kernel_value(x - tl.load(centres + j * step), scale, alpha, FORM)
        y += tl.load(centres + (POINTS + j) * step) * k
    return y


@triton.jit
def curve_slopes(
    x: tl.tensor,
    fields: tl.tensor,
    step: tl.tensor,
    POINTS: tl.constexpr,
    FORM: tl.constexpr,
    ROLLED: tl.constexpr = False,
) -> tl.tensor:
    """Returns the derivative of curve(x) with respect to x."""
    lengthscale, alpha, scale = load_kernel(fields, step, FORM)
    centres = fields + CENTRES * step
    pulled = tl.zeros_like(x + scale)
    for j in tl.range(POINTS, loop_unroll_factor=1 if ROLLED or POINTS > UNROLLED else POINTS):
        k, pull, _ = kernel_terms(x - tl.load(centres + j * step), scale, alpha, False, FORM)
        pulled += tl.load(centres + (POINTS + j) * step) * k * pull
    return tl.load(fields + SLOPE * step) - pulled * reciprocal(lengthscale * lengthscale)


# The exact kernels keep a group of points in registers, and the backward also a running sum for
# each field. Its tiles have four dimensions: one thread holds all of the first, so that summing
# over it costs no more than the additions.


@triton.jit
def load_group(
    fields: tl.tensor,
    step: tl.tensor,
    first: tl.tensor,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Loads GROUP points from `first` on. The line belongs to the first group."""
    lengthscale, alpha, scale = load_kernel(fields, step, FORM)
    level = tl.where(first == 0, tl.load(fields + LEVEL * step), 0)
    slope = tl.where(first == 0, tl.load(fields + SLOPE * step), 0)
    origin = tl.load(fields + CENTRES * step)
    centres = ()
    weights = ()
    for j in tl.static_range(GROUP):
        centre = fields + (CENTRES + tl.minimum(first + j, POINTS - 1)) * step
        centres = centres + (tl.load(centre),)
        weights = weights + (tl.where(first + j < POINTS, tl.load(centre + POINTS * step), 0),)
    inverse_square = reciprocal(lengthscale * lengthscale)
    return level, slope, origin, lengthscale, inverse_square, alpha, scale, centres, weights


@triton.jit
def group_values(x: tl.tensor, group: tl.tuple, order: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Returns the group's part of curve(x), or in the DERIVATIVE form of that derivative."""
    level, slope, origin, lengthscale, _, alpha, scale, centres, weights = group
    if FORM == DERIVATIVE:
        # An invalid kernel has a NaN level, which must show here too.
        y = tl.where(order == 1, slope, 0) + 0 * level + tl.zeros_like(x)
        for j in tl.static_range(len(weights)):
            y += weights[j] * kernel_derivatives(x - centres[j], scale, alpha, order)[1]
    else:
        y = level + slope * (x - origin)
        if FORM == CAUCHY and x.dtype == tl.float32:
            y += cauchy_sum(x, cauchy_units(lengthscale), centres, weights)
        else:
            for j in tl.static_range(len(weights)):
                y += weights[j] * kernel_value(x - centres[j], scale, alpha, FORM)
    return y


@triton.jit
def exact_values(
    x: tl.tensor,
    fields: tl.tensor,
    step: tl.tensor,
    order: tl.tensor,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Returns the sum of all groups' values."""
    y = group_values(x, load_group(fields, step, 0, POINTS, GROUP, FORM), order, FORM)
    for first in range(GROUP, POINTS, GROUP):
        y += group_values(x, load_group(fields, step, first, POINTS, GROUP, FORM), order, FORM)
    return y


@triton.jit
def empty_sums(zero: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Returns a running sum and its compensation for each field of a group."""
    sums = ()
    for _ in tl.static_range(2 * (CENTRES + 2 * GROUP)):
        sums = sums + (zero,)
    return sums


@triton.jit
def add_rows(
    x: tl.tensor,
    grad: tl.tensor,
    factored: tl.tensor,
    group: tl.tuple,
    sums: tl.tuple,
    order: tl.tensor,
    CURVE_GRADS: tl.constexpr,
    KERNEL_GRADS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Returns the group's part of x's gradient, and the sums with these rows added.

    The first takes `grad` as the incoming gradient. The sums take `factored`, which is `grad` times
    the rows' factors if there are any.
    """
    _, slope, origin, lengthscale, inverse_square, alpha, scale, centres, weights = group
    GROUP: tl.constexpr = len(weights)
    pulled = tl.zeros_like(x)
    by_lengthscale = tl.zeros_like(sums[0])
    by_alpha = by_lengthscale
    by_point = ()
    for j in tl.static_range(GROUP):
        d = x - centres[j]
        if FORM == DERIVATIVE:
            k, next_order = kernel_derivatives(d, scale, alpha, order + 1)
            k_pull = -lengthscale * lengthscale * next_order
        else:
            k, pull, gap = kernel_terms(d, scale, alpha, KERNEL_GRADS, FORM)
            k_pull = k * pull
        pulled += weights[j] * k_pull
        if CURVE_GRADS:
            by_point = by_point + (tl.sum(factored * k_pull, 0), tl.sum(factored * k, 0))
        if KERNEL_GRADS:
            by_lengthscale += tl.sum(weights[j], 0) * tl.sum(factored * (k_pull * d), 0)
            if FORM != CAUCHY:
                by_alpha += tl.sum(weights[j], 0) * tl.sum(factored * (k * gap), 0)
    if FORM == DERIVATIVE:
        slope = tl.zeros_like(slope)
        by_line = (tl.zeros_like(sums[0]), tl.where(order == 1, tl.sum(factored, 0), 0))
    else:
        by_line = (tl.sum(factored, 0), tl.sum(factored * (x - origin), 0))
    if CURVE_GRADS:
        terms = by_line + (by_lengthscale, by_alpha) + by_point
        # The sum is Kahan's, because the solve multiplies any rounding in it by up to 1 / noise.
        updated = ()
        for index in tl.static_range(CENTRES + 2 * GROUP):
            corrected = terms[index] - sums[2 * index + 1]
            running = sums[2 * index] + corrected
            updated = updated + (running, (running - sums[2 * index]) - corrected)
        sums = updated
    return grad * (slope - pulled * inverse_square), sums


@triton.jit
def store_sums(
    target: tl.tensor,
    step: tl.tensor,
    mask: tl.tensor,
    group: tl.tuple,
    sums: tl.tuple,
    first: tl.tensor,
    POINTS: tl.constexpr,
    KERNEL_GRADS: tl.constexpr,
) -> None:
    """Writes the fields' gradients, summed over the dimensions where `target` has size 1."""
    _, slope, _, lengthscale, inverse_square, _, _, _, weights = group
    GROUP: tl.constexpr = len(weights)
    totals = ()
    for index in tl.static_range(CENTRES + 2 * GROUP):
        total = tl.sum(sums[2 * index], 0, keep_dims=True)
        if target.shape[3] == 1:
            total = tl.sum(total, 2, keep_dims=True)
        totals = totals + (total[None, :, :, :],)
    tl.store(target + LEVEL * step, totals[LEVEL], mask & (first == 0))
    tl.store(target + SLOPE * step, totals[SLOPE], mask & (first == 0))
    by_lengthscale = tl.zeros_like(slope)
    by_alpha = by_lengthscale
    if KERNEL_GRADS:
        by_lengthscale = totals[LENGTHSCALE] * inverse_square * reciprocal(lengthscale)
        by_alpha = -totals[ALPHA]
        if POINTS > GROUP:
            by_lengthscale += tl.load(target + LENGTHSCALE * step, mask & (first > 0), other=0)
            by_alpha += tl.load(target + ALPHA * step, mask & (first > 0), other=0)
    tl.store(target + LENGTHSCALE * step, by_lengthscale, mask)
    tl.store(target + ALPHA * step, by_alpha, mask)
    for j in tl.static_range(GROUP):
        by_centre = totals[CENTRES + 2 * j] * weights[j] * inverse_square
        if j == 0:
            by_centre -= slope * totals[LEVEL]  # The first centre is also the line's origin.
        centre = target + (CENTRES + first + j) * step
        tl.store(centre, by_centre, mask & (first + j < POINTS))
        tl.store(centre + POINTS * step, totals[CENTRES + 2 * j + 1], mask & (first + j < POINTS))


def group_size(points: int) -> int:
    """Returns the size that cuts the points into the fewest groups, as evenly as it can."""
    groups = -(-points // UNROLLED_POINTS)
    return -(-points // groups)

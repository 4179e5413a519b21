"""Computes a curve's value and gradients, for tiles of any shape.

    curve(x) = level + slope (x - centre[0]) + sum over j of weight[j] k(x - centre[j])
    k(d) = (1 + z)^-alpha,  where z = d^2 / (2 alpha lengthscale^2)

csrc/math/kernel.h has the same formulas. In every function here, `fields` points at the curves'
first field, and `step` is the distance to the next one.
"""

# In a kernel, tuples grow by concatenation.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..._core import curves
from .device_math import log2_1p, reciprocal
from .launch import UNROLLED_POINTS

LEVEL = tl.constexpr(curves.LEVEL)
SLOPE = tl.constexpr(curves.SLOPE)
LENGTHSCALE = tl.constexpr(curves.LENGTHSCALE)
ALPHA = tl.constexpr(curves.ALPHA)
CENTRES = tl.constexpr(curves.CENTRES)
UNROLLED = tl.constexpr(UNROLLED_POINTS)


@triton.jit
def kernel_scale(lengthscale: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """Returns z / d^2."""
    return reciprocal(2 * alpha * lengthscale * lengthscale)


@triton.jit
def load_kernel(fields: tl.tensor, step: tl.tensor) -> tl.tuple:
    lengthscale = tl.load(fields + LENGTHSCALE * step)
    alpha = tl.load(fields + ALPHA * step)
    return lengthscale, alpha, kernel_scale(lengthscale, alpha)


@triton.jit
def kernel_value(d: tl.tensor, scale: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.exp2(-alpha * log2_1p(d * scale * d))


@triton.jit
def kernel_terms(d: tl.tensor, scale: tl.tensor, alpha: tl.tensor, GAP: tl.constexpr) -> tl.tuple:
    """Returns k, pull and gap, from which k's derivatives follow. Without GAP, gap is 0.

    dk/dd = -k pull / lengthscale^2
    dk/dlengthscale = k pull d / lengthscale^3
    dk/dalpha = -k gap
    """
    z = d * scale * d
    log = log2_1p(z)
    inverse_base = reciprocal(1 + z)
    if GAP:
        # The two terms of ln(1 + z) - v cancel when alpha is large, hence the series. The limit
        # keeps k gap at zero where z overflowed.
        v = z * inverse_base
        series = v * v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5 + v * (1 / 6)))))
        direct = tl.minimum(log, 1024) * 0.6931471805599453 - tl.where(z < 1, v, 1 - inverse_base)
        gap = tl.where(z < (1 / 1024 if z.dtype == tl.float64 else 1 / 16), series, direct)
    else:
        gap = 0
    return tl.exp2(-alpha * log), d * inverse_base, gap


@triton.jit
def curve_values(
    x: tl.tensor, fields: tl.tensor, step: tl.tensor, POINTS: tl.constexpr
) -> tl.tensor:
    """Returns curve(x)."""
    _, alpha, scale = load_kernel(fields, step)
    centres = fields + CENTRES * step
    y = tl.load(fields + LEVEL * step) + tl.load(fields + SLOPE * step) * (x - tl.load(centres))
    for j in tl.range(POINTS, loop_unroll_factor=POINTS if POINTS <= UNROLLED else 1):
        k = kernel_value(x - tl.load(centres + j * step), scale, alpha)
        y += tl.load(centres + (POINTS + j) * step) * k
    return y


@triton.jit
def curve_slopes(
    x: tl.tensor, fields: tl.tensor, step: tl.tensor, POINTS: tl.constexpr
) -> tl.tensor:
    """Returns the derivative of curve(x) with respect to x."""
    lengthscale, alpha, scale = load_kernel(fields, step)
    centres = fields + CENTRES * step
    pulled = tl.zeros_like(x + scale)
    for j in tl.range(POINTS, loop_unroll_factor=POINTS if POINTS <= UNROLLED else 1):
        k, pull, _ = kernel_terms(x - tl.load(centres + j * step), scale, alpha, False)
        pulled += tl.load(centres + (POINTS + j) * step) * k * pull
    return tl.load(fields + SLOPE * step) - pulled * reciprocal(lengthscale * lengthscale)


# The backward keeps a group of points in registers, with a running sum for each field. Its tiles
# have four dimensions: one thread holds all of the first, so that summing over it costs no more
# than the additions.


@triton.jit
def load_group(
    fields: tl.tensor, step: tl.tensor, first: tl.tensor, POINTS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """Loads GROUP points from `first` on. The line belongs to the first group."""
    lengthscale, alpha, scale = load_kernel(fields, step)
    slope = tl.where(first == 0, tl.load(fields + SLOPE * step), 0)
    origin = tl.load(fields + CENTRES * step)
    centres = ()
    weights = ()
    for j in tl.static_range(GROUP):
        centre = fields + (CENTRES + tl.minimum(first + j, POINTS - 1)) * step
        centres = centres + (tl.load(centre),)
        weights = weights + (tl.where(first + j < POINTS, tl.load(centre + POINTS * step), 0),)
    inverse_square = reciprocal(lengthscale * lengthscale)
    return slope, origin, lengthscale, inverse_square, alpha, scale, centres, weights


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
    group: tl.tuple,
    sums: tl.tuple,
    CURVE_GRADS: tl.constexpr,
    KERNEL_GRADS: tl.constexpr,
) -> tl.tuple:
    """Returns the group's part of x's gradient, and the sums with these rows added."""
    slope, origin, _, inverse_square, alpha, scale, centres, weights = group
    GROUP: tl.constexpr = len(weights)
    pulled = tl.zeros_like(x)
    by_lengthscale = tl.zeros_like(sums[0])
    by_alpha = by_lengthscale
    by_point = ()
    for j in tl.static_range(GROUP):
        d = x - centres[j]
        k, pull, gap = kernel_terms(d, scale, alpha, KERNEL_GRADS)
        k_pull = k * pull
        pulled += weights[j] * k_pull
        if CURVE_GRADS:
            by_point = by_point + (tl.sum(grad * k_pull, 0), tl.sum(grad * k, 0))
        if KERNEL_GRADS:
            by_lengthscale += tl.sum(weights[j], 0) * tl.sum(grad * (k_pull * d), 0)
            by_alpha += tl.sum(weights[j], 0) * tl.sum(grad * (k * gap), 0)
    if CURVE_GRADS:
        by_line = (tl.sum(grad, 0), tl.sum(grad * (x - origin), 0))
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
    slope, _, lengthscale, inverse_square, _, _, _, weights = group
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

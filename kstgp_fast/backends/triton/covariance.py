"""Computes the covariance function and its derivatives, for tiles of any shape.

    k(d) = (1 + z)^-alpha,  where z = scale d^2 and scale = 1 / (2 alpha lengthscale^2)

csrc/math has the same formulas. A kernel is compiled for one FORM of them. The CAUCHY form knows
that alpha is 1. In the DERIVATIVE form, k's derivative of a run-time order stands in for k.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..._core.curves import Spec
from .device_math import careful_exp2, log2_1p, reciprocal

FITTED, CAUCHY, DERIVATIVE = map(tl.constexpr, range(3))


def form_of(spec: Spec) -> int:
    return int((DERIVATIVE if spec.order else CAUCHY if spec.kernel.is_rational else FITTED).value)


@triton.jit
def kernel_scale(lengthscale: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """Returns z / d^2."""
    return reciprocal(2 * alpha * lengthscale * lengthscale)


@triton.jit
def kernel_value(d: tl.tensor, scale: tl.tensor, alpha: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM == CAUCHY:
        return reciprocal(1 + d * scale * d)
    else:
        return tl.exp2(-alpha * log2_1p(d * scale * d))


@triton.jit
def precise_value(
    d: tl.tensor, scale: tl.tensor, alpha: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Serves the solve, whose errors reach the output times the weights and cost little to cut."""
    if FORM == CAUCHY:
        return kernel_value(d, scale, alpha, FORM)
    else:
        return careful_exp2(-alpha * log2_1p(d * scale * d))


@triton.jit
def kernel_terms(
    d: tl.tensor, scale: tl.tensor, alpha: tl.tensor, GAP: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Returns k, pull and gap, from which k's derivatives follow.

    dk/dd = -k pull / lengthscale^2
    dk/dlengthscale = k pull d / lengthscale^3
    dk/dalpha = -k gap, where gap is 0 without GAP and for the Cauchy kernel
    """
    z = d * scale * d
    inverse_base = reciprocal(1 + z)
    k = inverse_base
    gap = 0
    if FORM != CAUCHY:
        log = log2_1p(z)
        k = tl.exp2(-alpha * log)
        if GAP:
            # The two terms of ln(1 + z) - v cancel when alpha is large, hence the series. The
            # limit keeps k gap at zero where z overflowed.
            v = z * inverse_base
            series = v * v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5 + v * (1 / 6)))))
            direct = tl.minimum(log, 1024) * 0.6931471805599453
            direct -= tl.where(z < 1, v, 1 - inverse_base)
            gap = tl.where(z < (1 / 1024 if z.dtype == tl.float64 else 1 / 16), series, direct)
    return k, d * inverse_base, gap


@triton.jit
def kernel_derivatives(
    d: tl.tensor, scale: tl.tensor, alpha: tl.tensor, order: tl.tensor
) -> tl.tuple:
    """Returns k's derivatives of orders `order - 1` and `order`, for an order of 1 or more.

    k^(m+1) = -scale (2 (alpha + m) d k^(m) + m (2 alpha + m - 1) k^(m-1)) / (1 + z)
    """
    damping = -scale * reciprocal(1 + d * scale * d)
    pull = damping * d
    first = 2 * alpha  # These are the recurrence's two factors, kept by addition.
    second = first
    lower = kernel_value(d, scale, alpha, FITTED)
    upper = first * pull * lower
    for _ in range(1, order):
        first += 2
        lower, upper = upper, (first * pull) * upper + (second * damping) * lower
        second += first
    return lower, upper


# Two values of the Cauchy kernel can share one reciprocal, which is the scarcest instruction. They
# take distances in units of a power of two near the lengthscale. That rounds nothing, and with x
# held within _FARTHEST units no square overflows.
_FARTHEST = tl.constexpr(4e18)


@triton.jit
def _within(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def cauchy_units(lengthscale: tl.tensor) -> tl.tuple:
    """Returns 1 / unit, the largest |x| to use, and a such that k = a / (a + (d / unit)^2)."""
    exponent = lengthscale.to(tl.int32, bitcast=True) & 0x7F800000
    per_unit = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    width = lengthscale * per_unit
    return per_unit, exponent.to(tl.float32, bitcast=True) * _FARTHEST, 2 * width * width


@triton.jit
def cauchy_sum(x: tl.tensor, units: tl.tuple, centres: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """Returns the sum over j of weights[j] k(x - centres[j]), in float32. A NaN x is dropped."""
    per_unit, limit, a = units
    x = _within(x, limit)
    total = tl.zeros_like(x)
    for j in tl.static_range(0, len(weights), 2):
        d = x * per_unit - _within(centres[j] * per_unit, _FARTHEST / 2)
        base = a + d * d
        if j + 1 < len(weights):
            d = x * per_unit - _within(centres[j + 1] * per_unit, _FARTHEST / 2)
            other = a + d * d
            shared = reciprocal(base * other)
            total += weights[j] * (other * shared)
            total += weights[j + 1] * (base * shared)
        else:
            total += weights[j] * reciprocal(base)
    return a * total

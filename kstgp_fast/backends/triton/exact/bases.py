"""The fixed functions to which an activation may add its curves, as in csrc/math/bases.h."""

import triton
import triton.language as tl

from ...._core.bases import BASES
from ..device_math import reciprocal

NONE, IDENTITY, RELU, GELU, GELU_TANH, SILU, TANH = map(tl.constexpr, range(len(BASES)))


@triton.jit
def _decay(value: tl.tensor) -> tl.tensor:
    return tl.exp2(value * -1.4426950408889634)


@triton.jit
def _logistic_tail(size: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr) -> tl.tuple:
    bend = size * size * CUBIC
    odds = _decay(size * (bend + LINEAR))
    rest = reciprocal(1 + odds)
    return odds * rest, odds * rest * rest * (3 * bend + LINEAR)


@triton.jit
def _tanh(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    odds, s = _decay(2 * size), size * size
    is_small = size < (0.5 if x.dtype == tl.float32 else 0.0625)
    numerator = tl.where(is_small, size * (945 + s * (105 + s)), 1 - odds)
    value = numerator * reciprocal(tl.where(is_small, 945 + s * (420 + s * 15), 1 + odds))
    return tl.where(x < 0, -value, value)


@triton.jit
def zero_at_infinity(value: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A curve beside a base takes no part where x is infinite."""
    return tl.where(tl.abs(x) == float("inf"), 0, value)


@triton.jit
def base_and_slope(x: tl.tensor, BASE: tl.constexpr) -> tl.tuple:
    """Returns the function's value and its slope. A NaN may be lost, since the curve keeps it."""
    size = tl.minimum(tl.abs(x), 80)
    if BASE == IDENTITY:
        value, slope = x, tl.full(x.shape, 1, x.dtype)
    elif BASE == RELU:
        value, slope = tl.maximum(x, 0), (x > 0).to(x.dtype)
    elif BASE == TANH:
        value = _tanh(x, size)
        slope = 1 - value * value
    else:
        if BASE == GELU:
            gate = 0.5 - 0.5 * tl.erf(size * 0.7071067811865476)
            gate_slope = _decay(0.5 * size * size) * 0.3989422804014327
        elif BASE == GELU_TANH:
            gate, gate_slope = _logistic_tail(size, 1.5957691216057308, 0.07135481627260025)
        else:
            gate, gate_slope = _logistic_tail(size, 1, 0)
        value, slope = tl.maximum(x, 0) - size * gate, gate - size * gate_slope
        slope = tl.where(x > 0, 1 - slope, slope)
    return value, slope

"""Splits a float32 into a high and a low 16-bit number that add up to it.

Tensor cores multiply such numbers twice as fast as tf32.
Two float16 keep 22 bits but need scaling. Two bfloat16 keep 16, enough for a gradient, at any size.
The interpreter has no bfloat16 arithmetic, so there the rounded numbers stay in float32.
"""

import torch
import triton
import triton.language as tl

from .. import launch
from ..device_math import INTERPRETED, bfloat16_bits, rounded_bits


def storage(*, bfloat: bool) -> torch.dtype:
    return torch.float32 if launch.INTERPRETED else torch.bfloat16 if bfloat else torch.float16


@triton.jit
def float16_unit(bound: tl.tensor) -> tl.tensor:
    """Returns a power of two, in units of which twice `bound` just fits a float16."""
    exponent = tl.maximum(bound, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True) * 2.0**-13


@triton.jit
def rounded(value: tl.tensor, BFLOAT: tl.constexpr) -> tl.tensor:
    if not INTERPRETED:
        return value.to(tl.bfloat16 if BFLOAT else tl.float16)
    elif BFLOAT:
        return (bfloat16_bits(value) << 16).to(tl.float32, bitcast=True)
    else:
        return value.to(tl.float16).to(tl.float32)


@triton.jit
def split(value: tl.tensor, BFLOAT: tl.constexpr) -> tl.tuple:
    """Returns the high and the low number.

    Rounding the bits first leaves only conversions of pairs, which avoid the special-function unit.
    """
    high = rounded_bits(value, 16 if BFLOAT else 13)
    return rounded(high, BFLOAT), rounded(value - high, BFLOAT)

"""Splits a float32 into a high and a low 16-bit number that add up to it, for both series.

Tensor cores multiply such numbers twice as fast as tf32.
Two float16 keep 22 bits but need scaling. Two bfloat16 keep 16, enough for a gradient, at any size.
The interpreter has no bfloat16 arithmetic, so there the rounded numbers stay in float32.
"""

import torch
import triton
import triton.language as tl

from . import launch
from .device_math import INTERPRETED, bfloat16_bits, in_product_layout, rounded_bits

ALIGNMENT = tl.constexpr(16)


def pitch(outputs: int) -> int:
    """Returns the length of a row in memory, which is padded so that every row is aligned."""
    return launch.ceil_div(outputs, ALIGNMENT.value) * ALIGNMENT.value


@triton.jit
def pitch_of(outputs: tl.tensor) -> tl.tensor:
    return tl.cdiv(outputs, ALIGNMENT) * ALIGNMENT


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


@triton.jit
def store(
    target: tl.tensor,
    step: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    BFLOAT: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    """Stores the high number, and with two HALVES the low one `step` further on."""
    if HALVES == 2:
        high, low = split(value, BFLOAT)
        tl.store(target, high, mask)
        tl.store(target + step, low, mask)
    else:
        tl.store(target, rounded(value, BFLOAT), mask)


# In the three products below, `source` points at high numbers, whose low ones lie `step` further
# on. A SPLIT product takes those too, and so three matrix products in place of one.


@triton.jit
def add_term(
    features: tl.tensor,
    source: tl.tensor,
    step: tl.tensor,
    inside: tl.tensor,
    sums: tl.tensor,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """Returns sums + features @ coefficients, in float16."""
    matrix = tl.load(source, inside, other=0)
    if SPLIT:
        high, low = split(features, False)
        rest = tl.load(source + step, inside, other=0)
        return tl.dot(high, rest, tl.dot(low, matrix, tl.dot(high, matrix, sums)))
    else:
        return tl.dot(rounded(features, False), matrix, sums)


@triton.jit
def in_registers(pointers: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Loads an operand of many products, so that none reads it from shared memory again."""
    tile = tl.load(pointers, columns[None, :], other=0)
    return in_product_layout(tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def add_slope_term(
    grad: tl.tuple,
    source: tl.tensor,
    step: tl.tensor,
    inside: tl.tensor,
    sums: tl.tensor,
    SPLIT: tl.constexpr,
    SPLIT_GRAD: tl.constexpr,
) -> tl.tensor:
    """Returns sums + grad @ coefficients, in bfloat16. `grad` is a high and a low tile."""
    matrix = tl.load(source, inside, other=0)
    sums = tl.dot(grad[0], matrix, sums)
    if SPLIT:
        sums = tl.dot(grad[0], tl.load(source + step, inside, other=0), sums)
        if SPLIT_GRAD:
            sums = tl.dot(grad[1], matrix, sums)
    return sums


@triton.jit
def add_grad_term(
    features: tl.tensor,
    source: tl.tensor,
    step: tl.tensor,
    inside: tl.tensor,
    sums: tl.tensor,
    SPLIT: tl.constexpr,
    SPLIT_GRAD: tl.constexpr,
) -> tl.tensor:
    """Returns sums + features @ grad, in bfloat16."""
    g = tl.load(source, inside, other=0)
    if SPLIT:
        high, low = split(features, True)
        sums = tl.dot(low, g, tl.dot(high, g, sums))
        if SPLIT_GRAD:
            sums = tl.dot(high, tl.load(source + step, inside, other=0), sums)
    else:
        sums = tl.dot(rounded(features, True), g, sums)
    return sums

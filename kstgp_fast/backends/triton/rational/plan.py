"""Chooses an input's poles, and the length of its series, from the curves alone.

A *cell* is GROUP inputs by BLOCK outputs, and its curves share one length. `Plan.counts` has one
record of integers for each cell:

    PAIRS          The series ends with this pair of features.
    SPLIT_PAIRS    The pairs up to this one need both a high and a low 16-bit number.
    HAS_LEFTOVERS  This is 1 if the cell has a curve that the series cannot serve, or else 0.

Such a *leftover* is too sharp, too far from the poles or not finite. Its coefficients are zero, and
the kernels evaluate it exactly.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..covariance import CAUCHY
from ..curve import CENTRES, LENGTHSCALE, curve_values
from ..device_math import lanes, reciprocal, threads_last
from .basis import bits_gained, first_remainder

PAIRS, SPLIT_PAIRS, HAS_LEFTOVERS, COUNTS = map(tl.constexpr, range(4))
_SAMPLE = tl.constexpr(16)  # So many of an input's curves place its poles.
# The envelope at a curve's points multiplies the products' rounding by up to so much.
_MOST_GROWTH = tl.constexpr(8.0)
ROOT_TWO = tl.constexpr(2**0.5)  # A kernel function's pole lies so many lengthscales above it.


class Plan(NamedTuple):
    poles: Tensor  # (inputs, 2): each input's middle, and 1 / height
    counts: Tensor  # (groups, blocks, COUNTS), int32
    leftovers: Tensor  # (inputs, outputs), int8


class Accuracy(NamedTuple):
    """Says how far a series goes, in bits of its error bound."""

    of_curve: float  # The bound is so many bits below the curve's size,
    least: float  # but each kernel function gets at least so many,
    most: float  # and no more than so many, beyond which the weights' own rounding counts.
    unsplit: float  # A single 16-bit product serves the terms in the last so many bits.

    @property
    def splits(self) -> bool:
        return self.unsplit < self.most


@triton.jit
def choose_poles(
    curves: tl.tensor, i: tl.tensor, outputs: tl.tensor, POINTS: tl.constexpr
) -> tl.tuple:
    """Returns the middle and 1 / height of the inputs i, and whether they can have a series."""
    o = lanes(_SAMPLE)[None, None, :] * outputs // _SAMPLE
    fields = curves + threads_last(i * (CENTRES + 2 * POINTS) * outputs + o, _SAMPLE)
    lengthscale = tl.load(fields + LENGTHSCALE * outputs)
    first = tl.load(fields + CENTRES * outputs)
    last = first
    for j in range(1, POINTS):
        centre = tl.load(fields + (CENTRES + j) * outputs)
        first = tl.minimum(first, centre)
        last = tl.maximum(last, centre)
    usable = (lengthscale > 1e-15) & (lengthscale < 1e15) & (last - first < 1e15)
    share = reciprocal(tl.sum(usable.to(tl.float32), 2, keep_dims=True))
    middle = tl.sum(tl.where(usable, first + last, 0), 2, keep_dims=True) * share / 2
    half_span = tl.sum(tl.where(usable, last - first, 0), 2, keep_dims=True) * share / 2
    typical = tl.exp2(tl.sum(tl.where(usable, tl.log2(lengthscale), 0), 2, keep_dims=True) * share)
    # This is within a pair of the best height, from 2 to 64 points at the layers' lengthscales.
    height = tl.sqrt(0.49 * half_span * half_span + 0.85 * typical * typical)
    # Rows among the points would see only a sliver of a much wider curve, but all of its error.
    height = tl.minimum(height, 2 * half_span)
    valid = (height > 1e-15) & (tl.abs(middle) < 1e30)
    return tl.where(valid, middle, 0), tl.where(valid, reciprocal(height), 1), valid


@triton.jit
def judge_curves(
    fields: tl.tensor,
    step: tl.tensor,
    poles: tl.tuple,
    accuracy: tl.tuple,
    SLOPES: tl.constexpr,
    POINTS: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tuple:
    """Returns which curves a series serves, their pairs and split pairs, and a coefficients' bound.

    A curve needs the fewest pairs K that bring |weight N[K]| of each of its points under the
    accuracy. Its size is the mean of four values among its points.
    """
    middle, per_height, valid = poles
    of_curve, least, most, unsplit = accuracy
    at = middle + (0.7 * tl.arange(0, 4).to(tl.float32) - 1.05)[:, None, None] / per_height
    size = tl.sum(tl.abs(curve_values(at, fields, step, POINTS, CAUCHY, True)), 0, keep_dims=True)
    # An output adds up its curves, so a small one may err as much as a typical one of its group.
    log_size = tl.log2(tl.minimum(tl.maximum(size / 4, 1e-37), 1e30))
    typical = tl.sum(tl.where(size < 1e30, log_size, -123), 1, keep_dims=True) / size.shape[1]
    of_weight = of_curve - tl.maximum(log_size, typical)

    beta = tl.load(fields + LENGTHSCALE * step) * per_height * ROOT_TWO
    pairs = tl.zeros_like(size)
    split_pairs, weights, growth = pairs, pairs, pairs + 1
    for j in range(POINTS):
        weight = tl.abs(tl.load(fields + (CENTRES + POINTS + j) * step))
        bits = tl.minimum(tl.maximum(of_weight + tl.log2(weight), least), most)
        gamma = (tl.load(fields + (CENTRES + j) * step) - middle) * per_height
        start = first_remainder(gamma, beta, False)
        own_growth = tl.maximum(tl.sqrt(start[0] * start[0] + start[1] * start[1]), 1)
        needed = bits + (2 if SLOPES else 1) * tl.log2(own_growth)
        first = bits_gained(gamma, beta, -1)
        second = first + bits_gained(gamma, beta, 1)
        cycle = tl.maximum(second + bits_gained(gamma, beta, 0), 1e-6)
        cycles = tl.floor(needed / cycle)
        rest = needed - cycles * cycle
        own_pairs = 3 * cycles + tl.where(rest > second, 3, tl.where(rest > first, 2, 1))
        pairs = tl.maximum(pairs, own_pairs)
        split_pairs = tl.maximum(split_pairs, tl.ceil(own_pairs * (1 - unsplit * reciprocal(bits))))
        weights += weight
        growth = tl.maximum(growth, own_growth)
    bound = weights * (2 * growth + 1)
    served = valid & (pairs <= CAPACITY) & (growth <= _MOST_GROWTH) & (beta > 0)
    served &= (bound < 1e30) & (size < 1e30)
    return (
        served,
        tl.where(served, pairs, 0).to(tl.int32),
        tl.where(served, split_pairs, 0).to(tl.int32),
        tl.where(served, bound, 0),
    )


@triton.jit
def tile_count(
    counts: tl.tensor,
    first_input: tl.tensor,
    first_output: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    WHICH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the largest of one count, over the cells that a tile of neurons touches."""
    groups, blocks = tl.cdiv(inputs, GROUP), tl.cdiv(outputs, BLOCK)
    group = tl.minimum(first_input // GROUP + lanes((INPUTS + GROUP - 1) // GROUP), groups - 1)
    block = tl.minimum(first_output // BLOCK + lanes((OUTPUTS + BLOCK - 1) // BLOCK), blocks - 1)
    return tl.max(tl.load(counts + (group[:, None] * blocks + block[None, :]) * COUNTS + WHICH))

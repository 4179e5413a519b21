"""Factors and solves with covariance matrices of up to eight points.

A tile is (row, column, neuron), and vectors lie along the columns. One thread holds a whole
neuron and the loops unroll, which folds every mask into a choice of register.
"""

import triton
import triton.language as tl

from ..device_math import any_of, reciprocal


@triton.jit
def over_points(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def pick(tile: tl.tensor, chosen: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the one chosen entry along an axis. Unlike floats, integer zeros add for free."""
    bits = tile.to(tl.int64 if tile.dtype == tl.float64 else tl.int32, bitcast=True)
    return tl.sum(tl.where(chosen, bits, 0), AXIS, keep_dims=True).to(tile.dtype, bitcast=True)


@triton.jit
def more_jitter(jitter: tl.tensor, broken: tl.tensor, EPSILON: tl.constexpr) -> tl.tensor:
    return tl.where(broken, 4 * (jitter + EPSILON), jitter)


@triton.jit
def factor(covariance: tl.tensor, noise: tl.tensor, POINTS: tl.constexpr) -> tl.tuple:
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
        for j in tl.static_range(POINTS - 1):
            right = pick(matrix, row == j, 0)
            multipliers = right * reciprocal(pick(pivots, column == j, 1))
            pivots = tl.where(column > j, pivots - multipliers * right, pivots)
            reduced = matrix - tl.permute(multipliers, (1, 0, 2)) * right
            matrix = tl.where(above & (row > j), reduced, matrix)
        broken = over_points((pivots < EPSILON).to(tl.int32)) > 0
        jitter = more_jitter(jitter, broken, EPSILON)
        attempts_left = tl.where(any_of(broken), attempts_left - 1, 0)
    inverse_pivots = reciprocal(pivots)
    return tl.where(above, matrix * tl.permute(inverse_pivots, (1, 0, 2)), 0), inverse_pivots


@triton.jit
def substitute(factors: tl.tuple, vector: tl.tensor, POINTS: tl.constexpr) -> tl.tensor:
    """Returns (K + noise I)^-1 vector, given the result of `factor`."""
    upper, inverse_pivots = factors
    row = tl.arange(0, upper.shape[0])[:, None, None]
    column = tl.arange(0, upper.shape[1])[None, :, None]
    for j in tl.static_range(POINTS - 1):
        vector -= pick(upper, row == j, 0) * pick(vector, column == j, 1)
    vector *= inverse_pivots
    lower = tl.permute(upper, (1, 0, 2))
    for back in tl.static_range(POINTS - 1):
        last = POINTS - 1 - back
        vector -= pick(lower, row == last, 0) * pick(vector, column == last, 1)
    return vector

"""Factors and solves with covariance matrices that are too large for a thread's registers.

A vector is a tile of (1, point, neuron). The lanes of a warp take neighbouring neurons, and the
warps share out the points. A program's matrices lie in its own workspace of (row, column, neuron).
With K + noise I = L D L^T, row j holds 1 / D[j] on the diagonal and row j of D L^T to its right.
"""

import triton
import triton.language as tl

from ..covariance import precise_value
from ..device_math import INTERPRETED, any_of, reciprocal, threads_last
from .in_registers import more_jitter, over_points, pick


@triton.jit
def _entries(
    workspace: tl.tensor, row: tl.tensor, column: tl.tensor, vector: tl.tensor
) -> tl.tensor:
    PADDED: tl.constexpr = vector.shape[1]
    NEURONS: tl.constexpr = vector.shape[2]
    within = column * NEURONS + tl.arange(0, NEURONS)[None, None, :]
    return workspace + row * (PADDED * NEURONS) + threads_last(within, NEURONS)


@triton.jit
def factor(
    workspace: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    alpha: tl.tensor,
    noise: tl.tensor,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """Writes the factors, one row at a time, with extra noise only where a pivot needs it."""
    EPSILON: tl.constexpr = 2.0**-52 if noise.dtype == tl.float64 else 2.0**-23
    # The interpreter's time goes by operations, so it reads all earlier rows at once.
    CHUNK: tl.constexpr = centre.shape[1] if INTERPRETED else 1
    column = tl.arange(0, centre.shape[1])[None, :, None]
    jitter = tl.zeros_like(noise)
    attempts_left = 12
    while attempts_left > 0:
        broken = jitter < 0
        tl.debug_barrier()  # Other threads may still be reading earlier factors.
        for j in range(POINTS):
            right = (column >= j) & (column < POINTS)
            row = precise_value(centre - pick(centre, column == j, 1), scale, alpha, FORM)
            row = tl.where(column == j, 1 + (noise + jitter), row)
            for first in tl.range(0, j, CHUNK, loop_unroll_factor=4):
                k = first + tl.arange(0, CHUNK)[:, None, None]
                earlier = (k < j) | (CHUNK == 1)
                above = tl.load(_entries(workspace, k, column, centre), right & earlier, other=0)
                multiplier = tl.load(_entries(workspace, k, j, centre), earlier, other=0)
                multiplier *= tl.load(_entries(workspace, k, k, centre), earlier, other=0)
                row -= tl.sum(above * multiplier, 0, keep_dims=True)
            pivot = pick(row, column == j, 1)
            broken |= pivot < EPSILON
            row = tl.where(column == j, reciprocal(pivot), row)
            tl.store(_entries(workspace, j, column, centre), row, right)
            tl.debug_barrier()
        jitter = more_jitter(jitter, broken, EPSILON)
        attempts_left = tl.where(any_of(broken), attempts_left - 1, 0)


@triton.jit
def _row(workspace: tl.tensor, j: tl.tensor, vector: tl.tensor, POINTS: tl.constexpr) -> tl.tuple:
    """Returns 1 / D[j], and the row's entries to the right of it with zeros elsewhere."""
    column = tl.arange(0, vector.shape[1])[None, :, None]
    right = (column > j) & (column < POINTS)
    inverse_pivot = tl.load(_entries(workspace, j, j, vector))
    return inverse_pivot, tl.load(_entries(workspace, j, column, vector), right, other=0)


@triton.jit
def substitute(workspace: tl.tensor, vector: tl.tensor, POINTS: tl.constexpr) -> tl.tensor:
    """Returns (K + noise I)^-1 vector, after `factor`."""
    column = tl.arange(0, vector.shape[1])[None, :, None]
    for j in range(POINTS):
        inverse_pivot, row = _row(workspace, j, vector, POINTS)
        own = pick(vector, column == j, 1) * inverse_pivot
        vector = tl.where(column == j, own, vector - row * own)
    for back in range(1, POINTS):
        j = POINTS - 1 - back
        inverse_pivot, row = _row(workspace, j, vector, POINTS)
        vector = tl.where(column == j, vector - inverse_pivot * over_points(row * vector), vector)
    return vector

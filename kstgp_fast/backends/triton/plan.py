"""Defines the plan of a series, which says what the series serves and what it leaves over.

series/planning.py writes a plan, and the series and the exact kernels both read it. Each input has
one record of floats in `Plan.intervals`:

    LOW, HIGH     The series serves x in this interval, which is empty without a series.
    CENTRE, WIDTH These give y = (x - CENTRE) / WIDTH, and so v = y / sqrt(1 + y^2).
    MIDDLE, HALF  These give the series' variable u = (v - MIDDLE) / HALF, in [-1, 1].
    NEAR          A row within this distance of the centre is near the control points.
    POLE          This is the distance from the real axis to the served curves' nearest pole.
    FIRST, LAST   These are the outermost control points of the served curves.

It also has one record of integers in `Plan.counts`:

    LOWEST, HIGHEST  These are the extreme rows within reach, as bits that sort like floats.
    NEAR_ROWS        So many rows lie near the control points.
    OUTLIERS         So many rows are left to the exact kernel.
    SHARP_NEURONS    So many neurons are left to the exact kernel.
    ORDERS           The series has so many terms.
    SPLIT_ORDERS     So many of the first terms need both a high and a low 16-bit number.
    ANY_LEFTOVERS    In the first record, this is 1 if any input leaves anything over, or else 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# These are the columns of Plan.intervals and of Plan.counts.
LOW, HIGH, CENTRE, WIDTH, MIDDLE, HALF, NEAR, POLE, FIRST, LAST, COLUMNS = map(
    tl.constexpr, range(11)
)
LOWEST, HIGHEST, NEAR_ROWS, OUTLIERS, SHARP_NEURONS, ORDERS, SPLIT_ORDERS, ANY_LEFTOVERS = map(
    tl.constexpr, range(8)
)


class Plan(NamedTuple):
    intervals: Tensor  # (inputs, COLUMNS), float32
    counts: Tensor  # (inputs, COLUMNS), int64
    bounds: Tensor  # (inputs, outputs): a bound on each curve, or -1 if it is a leftover
    nodes: Tensor  # (inputs, capacity): where the curves are sampled


@triton.jit
def plan_entry(records: tl.tensor, i: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Loads one column of input i's record."""
    return tl.load(records + i * COLUMNS + INDEX)


@triton.jit
def serves(x: tl.tensor, intervals: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Tells whether x lies in the interval of input i's series."""
    return (x >= plan_entry(intervals, i, LOW)) & (x <= plan_entry(intervals, i, HIGH))


@triton.jit
def has_leftovers(counts: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Tells whether any of the inputs i leaves a row or a neuron to the exact kernel."""
    return tl.max(plan_entry(counts, i, OUTLIERS) + plan_entry(counts, i, SHARP_NEURONS)) > 0

"""Lays out each input's grid on the device: its spacing from the neurons, its window from the rows.

Nodes lie at multiples of the spacing. A grid can reach a fixed number of cells either side of an
anchor amid the control points, and only the stretch that the rows touch gets nodes. Rows beyond
the reach, non-finite ones, and neurons much sharper than their input's others are *leftovers*:
the exact kernel adds them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...curves import point_count
from .curve import ALPHA, CENTRES, LENGTHSCALE
from .device_math import lanes, load_widened, program, share
from .launch import ceil_div, kernel, launch, machine_of, power_of_two

TAPS = tl.constexpr(8)  # nodes of the Lagrange polynomial that serves a cell
# Values then err by about float32's own rounding. At 5.5, alpha's gradient can miss its tolerance.
_CELLS_PER_SCALE = tl.constexpr(8.0)

# The columns of Plan.grids and of Plan.counts.
SPACING, INVERSE_SPACING, ANCHOR, REACH, COLUMNS = map(tl.constexpr, range(5))
LOWEST_CELL, HIGHEST_CELL, OUTLIERS, SHARP_NEURONS = map(tl.constexpr, range(4))
_NO_CELL = tl.constexpr(1 << 20)


class Plan(NamedTuple):
    grids: Tensor  # (inputs, 4), float32
    counts: Tensor  # (inputs, 4), int64
    sharp: Tensor  # (inputs, outputs), int8


@triton.jit
def locate(x: tl.tensor, grids: tl.tensor, i: tl.tensor) -> tl.tuple:
    """x's cell, and whether the grid serves it. No fused multiply-add can change either."""
    grid = grids + i * COLUMNS
    cell = tl.floor(x * tl.load(grid + INVERSE_SPACING))
    return cell, tl.abs(cell - tl.load(grid + ANCHOR)) < tl.load(grid + REACH)


@triton.jit
def node_count(counts: tl.tensor, i: tl.tensor) -> tl.tensor:
    span = tl.load(counts + i * COLUMNS + HIGHEST_CELL) - tl.load(
        counts + i * COLUMNS + LOWEST_CELL
    )
    return tl.where(span >= 0, span + TAPS, 0)


@triton.jit
def node_positions(grids: tl.tensor, counts: tl.tensor, i: tl.tensor, node: tl.tensor) -> tl.tensor:
    cell = node + tl.load(counts + i * COLUMNS + LOWEST_CELL) - (TAPS // 2 - 1)
    return cell.to(tl.float32) * tl.load(grids + i * COLUMNS + SPACING)


@triton.jit
def has_leftovers(counts: tl.tensor, i: tl.tensor) -> tl.tensor:
    found = tl.load(counts + i * COLUMNS + OUTLIERS) + tl.load(counts + i * COLUMNS + SHARP_NEURONS)
    return tl.max(found) > 0


@triton.jit
def _squared_scales(fields: tl.tensor, step: tl.tensor) -> tl.tuple:
    """The square of the shortest distance over which a curve changes, and whether it is usable.

    That is the lengthscale, or the distance to the kernel's complex poles (small alpha), or the
    decay length of its tails (large alpha).
    """
    lengthscale = tl.load(fields + LENGTHSCALE * step)
    alpha = tl.load(fields + ALPHA * step)
    tails = tl.maximum(12.5 / alpha, 1 / 32)
    squared = lengthscale * lengthscale * tl.minimum(tl.minimum(2 * alpha, tails), 1)
    return squared, (squared > 1e-30) & (squared < 1e30)


@kernel()
def spacing_kernel(
    curves: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    sharp: tl.tensor,
    inputs: tl.int64,
    outputs: tl.int64,
    points: tl.int64,
    capacity: tl.int64,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    i = program(0) * INPUTS + lanes(INPUTS)
    exists = i < inputs
    i = tl.minimum(i, inputs - 1)
    first_fields = curves + i[:, None] * (CENTRES + 2 * points) * outputs
    zero = tl.zeros((INPUTS, OUTPUTS), tl.float32)
    usable_count, log_sum, low_sum, high_sum = zero, zero, zero, zero
    for first in range(0, outputs, OUTPUTS):
        o = first + lanes(OUTPUTS)[None, :]
        fields = first_fields + tl.minimum(o, outputs - 1)
        squared, usable = _squared_scales(fields, outputs)
        low = tl.load(fields + CENTRES * outputs)
        high = low
        for j in range(1, points):
            centre = tl.load(fields + (CENTRES + j) * outputs)
            low = tl.minimum(low, centre)
            high = tl.maximum(high, centre)
        usable &= o < outputs
        usable_count += usable.to(tl.float32)
        log_sum += tl.where(usable, tl.log2(squared), 0)
        low_sum += tl.where(usable, low, 0)
        high_sum += tl.where(usable, high, 0)
    usable_total = tl.sum(usable_count, 1)
    mean_low = tl.sum(low_sum, 1) / usable_total
    mean_high = tl.sum(high_sum, 1) / usable_total

    # A neuron may be up to four times as sharp as the geometric mean of its input's.
    floor = tl.exp2(tl.sum(log_sum, 1) / usable_total) / 16
    finest = zero + 1e30
    sharp_count = tl.zeros((INPUTS, OUTPUTS), tl.int32)
    for first in range(0, outputs, OUTPUTS):
        o = first + lanes(OUTPUTS)[None, :]
        squared, usable = _squared_scales(first_fields + tl.minimum(o, outputs - 1), outputs)
        served = usable & (squared >= floor[:, None])
        finest = tl.where(served, tl.minimum(finest, squared), finest)
        sharp_count += (~served & (o < outputs)).to(tl.int32)
        flags = sharp + i[:, None] * outputs + o
        tl.store(flags, (~served).to(tl.int8), exists[:, None] & (o < outputs))

    spacing = tl.sqrt(tl.min(finest, 1)) / _CELLS_PER_SCALE
    # A line's values at nodes far beyond the control points would round at a size of their own.
    extent = mean_high - mean_low
    spacing = tl.where(extent > 0, tl.minimum(spacing, extent / 4), spacing)
    # A spacing of six significant bits, times an index of 17, makes every node an exact float32.
    spacing = (spacing.to(tl.int32, bitcast=True) & -(1 << 18)).to(tl.float32, bitcast=True)
    anchor_cell = tl.floor((mean_low + mean_high) / (2 * spacing))
    possible = (tl.abs(anchor_cell) < (1 << 17)) & (spacing > 1e-18)
    grid = grids + i * COLUMNS
    tl.store(grid + ANCHOR, anchor_cell, exists)
    tl.store(grid + SPACING, spacing, exists)
    tl.store(grid + INVERSE_SPACING, tl.div_rn(1.0, spacing), exists)
    tl.store(grid + REACH, tl.where(possible, (capacity - TAPS) // 2, 0), exists)
    count = counts + i * COLUMNS
    tl.store(count + LOWEST_CELL, _NO_CELL, exists)
    tl.store(count + HIGHEST_CELL, -_NO_CELL, exists)
    tl.store(count + OUTLIERS, 0, exists)
    tl.store(count + SHARP_NEURONS, tl.sum(sharp_count, 1), exists)


@kernel()
def window_kernel(
    x: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    rows: tl.int64,
    inputs: tl.int64,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    i = program(0) * INPUTS + lanes(INPUTS)
    exists = i < inputs
    lowest = tl.full((ROWS, INPUTS), _NO_CELL, tl.float32)
    highest = -lowest
    outliers = tl.zeros((ROWS, INPUTS), tl.int32)
    start, stop = share(rows, ROWS, 1)
    for first in range(start, stop, ROWS):
        r = first + lanes(ROWS)[:, None]
        inside = (r < rows) & exists[None, :]
        values = load_widened(x + r * inputs + i[None, :], inside)
        cell, served = locate(values, grids, tl.minimum(i, inputs - 1)[None, :])
        lowest = tl.where(inside & served, tl.minimum(lowest, cell), lowest)
        highest = tl.where(inside & served, tl.maximum(highest, cell), highest)
        outliers += (inside & ~served).to(tl.int32)
    # Integer atomics give the same result in any order.
    count = counts + i * COLUMNS
    tl.atomic_min(count + LOWEST_CELL, tl.min(lowest, 0).to(tl.int64), exists, "relaxed")
    tl.atomic_max(count + HIGHEST_CELL, tl.max(highest, 0).to(tl.int64), exists, "relaxed")
    tl.atomic_add(count + OUTLIERS, tl.sum(outliers.to(tl.int64), 0), exists, "relaxed")


def node_capacity(curves: Tensor) -> int:
    """The most nodes of one grid. More points mean finer curves and a dearer exact kernel."""
    return min(max(32 * power_of_two(point_count(curves)), 256), 1024)


def make_plan(x: Tensor, curves: Tensor) -> Plan:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    machine = machine_of(x.device)
    plan = Plan(
        curves.new_empty((inputs, COLUMNS.value)),
        curves.new_empty((inputs, COLUMNS.value), dtype=torch.int64),
        curves.new_empty((inputs, outputs), dtype=torch.int8),
    )
    input_block = machine.tile(1, inputs, 256)
    launch(
        spacing_kernel,
        (ceil_div(inputs, input_block),),
        curves,
        *plan,
        inputs,
        outputs,
        point_count(curves),
        node_capacity(curves),
        INPUTS=input_block,
        OUTPUTS=machine.tile(128, outputs, 256),
    )
    input_block = machine.tile(min(power_of_two(inputs), 32), inputs, 256)
    row_block = machine.tile(1024 // input_block, rows, 1024)
    programs = ceil_div(inputs, input_block)
    launch(
        window_kernel,
        (programs, machine.splits(programs, ceil_div(rows, row_block), 4, 0)),
        x,
        plan.grids,
        plan.counts,
        rows,
        inputs,
        ROWS=row_block,
        INPUTS=input_block,
    )
    return plan

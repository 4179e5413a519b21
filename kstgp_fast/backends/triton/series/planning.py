"""Plans each input's Chebyshev series on the device: its interval, its variable and its length.

The interval is the stretch that the rows touch. Over it, with y = (x - centre) / width, the series
runs in u, which is y / sqrt(1 + y^2) scaled to [-1, 1]. That spends the terms among the control
points, where curves bend. Terms shrink as exp(-rate k), and the rate follows from the nearest
singularity, which is a pole of the kernel or x = infinity.

Rows far from the control points, non-finite ones, and neurons much sharper than their input's
others are *leftovers*, which the exact kernel adds. ../plan.py explains a plan's columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._core.curves import point_count
from ..curve import ALPHA, CENTRES, LENGTHSCALE, LEVEL, SLOPE
from ..device_math import any_of, cos_of_turns, lanes, load_widened, program, split_range
from ..launch import ceil_div, kernel, launch, machine_of, power_of_two
from ..plan import (
    ANY_LEFTOVERS,
    CENTRE,
    COLUMNS,
    FIRST,
    HALF,
    HIGH,
    HIGHEST,
    LAST,
    LOW,
    LOWEST,
    MIDDLE,
    NEAR,
    NEAR_ROWS,
    ORDERS,
    OUTLIERS,
    POLE,
    SHARP_NEURONS,
    SPLIT_ORDERS,
    WIDTH,
    Plan,
    plan_entry,
    serves,
)

# So many inputs have series of one length, and make one matrix product.
INPUT_GROUP = tl.constexpr(64)

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _squeezed(y: tl.tensor) -> tl.tensor:
    return y * tl.rsqrt(1 + y * y)


@triton.jit
def series_variable(x: tl.tensor, intervals: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Returns u, for an x that the series serves."""
    y = (x - plan_entry(intervals, i, CENTRE)) * (1 / plan_entry(intervals, i, WIDTH))
    return (_squeezed(y) - plan_entry(intervals, i, MIDDLE)) * (1 / plan_entry(intervals, i, HALF))


@triton.jit
def chebyshev(order: tl.tensor, node: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns T_order at one of `count` nodes, which is cos(pi order (node + 1/2) / count)."""
    period = 4 * count.to(tl.float32)
    angle, inverse = order * (2 * node.to(tl.float32) + 1), tl.div_rn(1.0, period)
    return cos_of_turns((angle - period * tl.floor(angle * inverse + 0.5)) * inverse)


@triton.jit
def _in_order(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as the float does, or back again."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _survey(fields: tl.tensor, step: tl.tensor, points: tl.tensor) -> tl.tuple:
    """Returns a curve's pole distance, outermost points, size without the slope, and validity."""
    lengthscale = tl.load(fields + LENGTHSCALE * step)
    alpha = tl.load(fields + ALPHA * step)
    # The poles recede as alpha grows, but the kernel then grows on the way to them.
    pole = lengthscale * tl.sqrt(2 * alpha / (1 + alpha / 2))
    first = tl.load(fields + CENTRES * step)
    last = first
    size = tl.abs(tl.load(fields + LEVEL * step))
    for j in range(points):
        centre = tl.load(fields + (CENTRES + j) * step)
        first = tl.minimum(first, centre)
        last = tl.maximum(last, centre)
        size += tl.abs(tl.load(fields + (CENTRES + points + j) * step))
    usable = (pole > 1e-15) & (pole < 1e15) & (size < 1e30) & (last - first < 1e15)
    return pole, first, last, size, usable


@kernel()
def survey_kernel(
    curves: tl.tensor,  # (inputs, fields, outputs)
    intervals: tl.tensor,  # (inputs, COLUMNS)
    counts: tl.tensor,  # (inputs, COLUMNS)
    bounds: tl.tensor,  # (inputs, outputs)
    inputs: tl.int64,
    outputs: tl.int64,
    points: tl.int64,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Finds which curves a series can serve, and how far from their centre rows may lie.

        pole = lengthscale * sqrt(2 alpha / (1 + alpha / 2))
        reach = min(extent + 12 typical, 16 extent)
        a curve is served if pole >= min(typical / 2.5, extent / 7)

    Here `extent` is the mean half-span of an input's control points, and `typical` is the geometric
    mean of its poles. Each program handles INPUTS inputs. It passes over their outputs once for
    those means, and once more to judge and bound each curve. It also resets the counts of the rows.
    """
    i = program(0) * INPUTS + lanes(INPUTS)
    exists = i < inputs
    i = tl.minimum(i, inputs - 1)
    first_fields = curves + i[:, None] * (CENTRES + 2 * points) * outputs
    zero = tl.zeros((INPUTS, OUTPUTS), tl.float32)
    usable_count, log_sum, first_sum, last_sum = zero, zero, zero, zero
    for start in range(0, outputs, OUTPUTS):
        o = start + lanes(OUTPUTS)[None, :]
        fields = first_fields + tl.minimum(o, outputs - 1)
        pole, first, last, _, usable = _survey(fields, outputs, points)
        usable &= o < outputs
        usable_count += usable.to(tl.float32)
        log_sum += tl.where(usable, tl.log2(pole), 0)
        first_sum += tl.where(usable, first, 0)
        last_sum += tl.where(usable, last, 0)
    usable_total = tl.sum(usable_count, 1)
    centre = tl.sum(first_sum + last_sum, 1) / (2 * usable_total)
    extent = tl.sum(last_sum - first_sum, 1) / (2 * usable_total)
    typical = tl.exp2(tl.sum(log_sum, 1) / usable_total)
    # Farther out, a line's size would round away the digits of the rows in the middle.
    # Points that coincide have no reach, and so no series: the kernel's derivatives all vanish
    # there, and a series' error would swamp the gradients of rows that crowd around them.
    reach = tl.minimum(extent + 12 * typical, 16 * extent)
    # A neuron is left over if it is both unusual and too sharp for a series of ordinary length.
    sharpest = tl.minimum(typical / 2.5, extent / 7)

    finest, near, lowest, highest = zero + _INFINITY, zero + _INFINITY, zero + 1e30, zero - 1e30
    sharp_count = tl.zeros((INPUTS, OUTPUTS), tl.int32)
    for start in range(0, outputs, OUTPUTS):
        o = start + lanes(OUTPUTS)[None, :]
        fields = first_fields + tl.minimum(o, outputs - 1)
        pole, first, last, size, usable = _survey(fields, outputs, points)
        farthest = reach[:, None] + tl.abs(centre[:, None] - tl.load(fields + CENTRES * outputs))
        size += tl.abs(tl.load(fields + SLOPE * outputs)) * farthest
        served = usable & (pole >= sharpest[:, None]) & (size < 1e30)
        # About where the kernel has fallen to a tenth.
        tenth = 2.1 * tl.load(fields + LENGTHSCALE * outputs)
        tenth *= 1 + 1 / tl.load(fields + ALPHA * outputs)
        finest = tl.where(served, tl.minimum(finest, pole), finest)
        near = tl.where(served, tl.minimum(near, tenth), near)
        lowest = tl.where(served, tl.minimum(lowest, first), lowest)
        highest = tl.where(served, tl.maximum(highest, last), highest)
        sharp_count += (~served & (o < outputs)).to(tl.int32)
        inside = exists[:, None] & (o < outputs)
        tl.store(bounds + i[:, None] * outputs + o, tl.where(served, size, -1), inside)

    interval, count = intervals + i * COLUMNS, counts + i * COLUMNS
    tl.store(interval + LOW, centre - reach, exists)
    tl.store(interval + HIGH, centre + reach, exists)
    tl.store(interval + CENTRE, centre, exists)
    tl.store(interval + NEAR, extent + tl.min(near, 1), exists)
    tl.store(interval + POLE, tl.minimum(tl.min(finest, 1), reach), exists)
    tl.store(interval + FIRST, tl.min(lowest, 1), exists)
    tl.store(interval + LAST, tl.max(highest, 1), exists)
    tl.store(count + LOWEST, 0x7F800000, exists)
    tl.store(count + HIGHEST, -0x7F800001, exists)
    tl.store(count + NEAR_ROWS, 0, exists)
    tl.store(count + OUTLIERS, 0, exists)
    tl.store(count + ANY_LEFTOVERS, 0, exists)
    tl.store(count + SHARP_NEURONS, tl.sum(sharp_count, 1), exists)


@kernel()
def interval_kernel(
    x: tl.tensor,  # (rows, inputs)
    intervals: tl.tensor,  # (inputs, COLUMNS)
    counts: tl.tensor,  # (inputs, COLUMNS)
    rows: tl.int64,
    inputs: tl.int64,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Computes the minimum and the maximum over r of those x[r, i] that are within reach.

    It also counts the rows that are out of reach, and those near the control points. Each program
    handles one block of inputs and one range of rows, and merges its results with integer atomics.
    """
    i = program(0) * INPUTS + lanes(INPUTS)
    exists = i < inputs
    own = tl.minimum(i, inputs - 1)[None, :]
    lowest = tl.full((ROWS, INPUTS), _INFINITY, tl.float32)
    highest = -lowest
    outliers = tl.zeros((ROWS, INPUTS), tl.int32)
    near = outliers
    start, stop = split_range(rows, ROWS, 1)
    for first in range(start, stop, ROWS):
        r = first + lanes(ROWS)[:, None]
        inside = (r < rows) & exists[None, :]
        values = load_widened(x + r * inputs + i[None, :], inside)
        served = inside & serves(values, intervals, own)
        lowest = tl.where(served, tl.minimum(lowest, values), lowest)
        highest = tl.where(served, tl.maximum(highest, values), highest)
        outliers += (inside & ~served).to(tl.int32)
        close = tl.abs(values - plan_entry(intervals, own, CENTRE)) <= plan_entry(
            intervals, own, NEAR
        )
        near += (served & close).to(tl.int32)
    # Integer atomics give the same result in any order.
    count = counts + i * COLUMNS
    least = _in_order(tl.min(lowest, 0).to(tl.int32, bitcast=True))
    greatest = _in_order(tl.max(highest, 0).to(tl.int32, bitcast=True))
    tl.atomic_min(count + LOWEST, least.to(tl.int64), exists, "relaxed")
    tl.atomic_max(count + HIGHEST, greatest.to(tl.int64), exists, "relaxed")
    tl.atomic_add(count + OUTLIERS, tl.sum(outliers.to(tl.int64), 0), exists, "relaxed")
    tl.atomic_add(count + NEAR_ROWS, tl.sum(near.to(tl.int64), 0), exists, "relaxed")


@triton.jit
def _pole_ellipse(a: tl.tensor, b: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns cosh(rate) for a pole at y = a + i b, b < 1, if the interval maps to [low, high]."""
    real, imaginary = 1 + a * a - b * b, 2 * a * b
    modulus = tl.sqrt(real * real + imaginary * imaginary)
    root_real = tl.sqrt((modulus + real) / 2)
    root_imaginary = imaginary / (2 * root_real)
    v = (a * root_real + b * root_imaginary) / modulus
    height = (b * root_real - a * root_imaginary) / modulus
    to_low = tl.sqrt((v - low) * (v - low) + height * height)
    return (to_low + tl.sqrt((v - high) * (v - high) + height * height)) / (high - low)


@kernel()
def order_kernel(
    intervals: tl.tensor,  # (inputs, COLUMNS)
    counts: tl.tensor,  # (inputs, COLUMNS)
    nodes: tl.tensor,  # (inputs, capacity)
    rows: tl.int64,
    inputs: tl.int64,
    capacity: tl.int64,
    decay: tl.float32,
    split_decay: tl.float32,
) -> None:
    """Chooses each input's variable, and the series' length of about decay / rate + 3 terms.

    Each program handles one group of inputs. It tries 16 widths for each input and keeps the one
    with the highest rate. The group's lowest rate then sets one even length for all. The program
    writes the nodes, and empties the interval of any input that a series cannot serve.
    """
    i = program(0) * INPUT_GROUP + lanes(INPUT_GROUP)[:, None]
    exists = i < inputs
    i = tl.minimum(i, inputs - 1)
    pole, anchor = plan_entry(intervals, i, POLE), plan_entry(intervals, i, CENTRE)
    low = _in_order(plan_entry(counts, i, LOWEST).to(tl.int32)).to(tl.float32, bitcast=True)
    high = _in_order(plan_entry(counts, i, HIGHEST).to(tl.int32)).to(tl.float32, bitcast=True)
    start, stop = low - pole / 1024, high + pole / 1024  # Even a constant input needs some width.
    centre = tl.clamp(anchor, start, stop)
    trial = tl.arange(0, 16)[None, :]
    width = tl.maximum(stop - centre, centre - start) * tl.exp2(2 - 0.3 * trial.to(tl.float32))
    v_low, v_high = _squeezed((start - centre) / width), _squeezed((stop - centre) / width)
    ellipse = (2 - tl.abs(v_low + v_high)) / (v_high - v_low)  # This one passes x = infinity.
    # A pole beyond the interval counts as at its edge: a Gaussian's tail is steep out there.
    first = tl.clamp(plan_entry(intervals, i, FIRST), start, stop) - centre
    last = tl.clamp(plan_entry(intervals, i, LAST), start, stop) - centre
    for step in range(9):
        place = (first + (last - first) * (step / 8)) / width
        found = _pole_ellipse(place, tl.minimum(pole / width, 0.9), v_low, v_high)
        ellipse = tl.minimum(ellipse, found)
    ellipse = tl.where(ellipse > 1, ellipse, 1)  # It is NaN without rows or curves.
    best = tl.max(ellipse, 1, keep_dims=True)
    chosen = trial == tl.min(tl.where(ellipse == best, trial, 16), 1, keep_dims=True)
    rate = tl.log(best + tl.sqrt(best * best - 1))

    # A series errs by a share of the curve's size over the whole interval, so the rows must not all
    # lie where the curve has died away. And float32 must place the nodes finely enough.
    near_rows, outliers = plan_entry(counts, i, NEAR_ROWS), plan_entry(counts, i, OUTLIERS)
    served = (near_rows > 0) & (8 * near_rows >= rows - outliers)
    served &= tl.abs(anchor) + tl.maximum(tl.abs(first), tl.abs(last)) < 64 * pole
    served &= rate * (capacity - 3) >= decay
    slowest = tl.min(tl.where(served, rate, _INFINITY))
    orders = 2 * tl.ceil((1 / slowest * decay + 3) / 2).to(tl.int32)
    orders = tl.where(slowest < _INFINITY, orders, 0)
    split = tl.where(split_decay > 0, 2 * tl.ceil(split_decay / slowest / 2 + 1).to(tl.int32), 0)

    centre = tl.where(served, centre, 0)
    width = tl.where(served, tl.sum(tl.where(chosen, width, 0), 1, keep_dims=True), 1)
    v_low = tl.sum(tl.where(chosen, v_low, 0), 1, keep_dims=True)
    v_high = tl.sum(tl.where(chosen, v_high, 0), 1, keep_dims=True)
    middle = tl.where(served, (v_low + v_high) / 2, 0)
    half = tl.where(served, (v_high - v_low) / 2, 0.5)

    tl.debug_barrier()  # Other threads may not have read these records yet.
    interval, count = intervals + i * COLUMNS, counts + i * COLUMNS
    tl.store(interval + LOW, tl.where(served, low, _INFINITY), exists)
    tl.store(interval + HIGH, tl.where(served, high, -_INFINITY), exists)
    tl.store(interval + CENTRE, centre, exists)
    tl.store(interval + WIDTH, width, exists)
    tl.store(interval + MIDDLE, middle, exists)
    tl.store(interval + HALF, half, exists)
    tl.store(count + OUTLIERS, tl.where(served, outliers, rows), exists)
    if any_of(~served | (outliers + plan_entry(counts, i, SHARP_NEURONS) > 0)):
        tl.atomic_max(counts + ANY_LEFTOVERS, 1, sem="relaxed")
    tl.store(count + ORDERS, orders, exists)
    tl.store(count + SPLIT_ORDERS, tl.minimum(split, orders), exists)

    # The nodes come last, when the records no longer take up registers.
    for first_node in range(0, orders, 16):
        node = first_node + trial
        v = middle + half * chebyshev(1, node, orders)
        at = centre + width * v * tl.rsqrt((1 - v) * (1 + v))
        tl.store(nodes + i * capacity + node, at, exists & (node < orders))


def order_capacity(curves: Tensor) -> int:
    """Returns the most terms of a series. More points mean finer curves, and so more terms."""
    return min(max(14 * power_of_two(point_count(curves)), 112), 448)


def make_plan(x: Tensor, curves: Tensor, decay: float, split_decay: float) -> Plan:
    """Plans series that end at exp(-decay). Terms down to exp(-split_decay) are split."""
    (rows, inputs), outputs = x.shape, curves.shape[2]
    machine, capacity = machine_of(x.device), order_capacity(curves)
    plan = Plan(
        curves.new_empty((inputs, COLUMNS.value)),
        curves.new_empty((inputs, COLUMNS.value), dtype=torch.int64),
        curves.new_empty((inputs, outputs)),
        curves.new_empty((inputs, capacity)),
    )
    input_block = machine.tile(1, inputs, 256)
    launch(
        survey_kernel,
        (ceil_div(inputs, input_block),),
        *(curves, *plan[:3], inputs, outputs, point_count(curves)),
        INPUTS=input_block,
        OUTPUTS=machine.tile(256, outputs, 256),
    )
    input_block = machine.tile(min(power_of_two(inputs), 32), inputs, 256)
    row_block = machine.tile(1024 // input_block, rows, 1024)
    programs = ceil_div(inputs, input_block)
    launch(
        interval_kernel,
        (programs, machine.splits(programs, ceil_div(rows, row_block), 8, 0)),
        *(x, plan.intervals, plan.counts, rows, inputs),
        ROWS=row_block,
        INPUTS=input_block,
    )
    launch(
        order_kernel,
        (ceil_div(inputs, INPUT_GROUP.value),),
        *(plan.intervals, plan.counts, plan.nodes, rows, inputs, capacity, decay, split_decay),
        num_warps=8,
    )
    return plan

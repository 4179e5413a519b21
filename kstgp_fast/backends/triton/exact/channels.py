"""Evaluates an activation, whose x is (outer, channels, inner) with one curve for each channel.

A tile is (depth, outer, channels, inner). Threads spread over the last three, in memory order, and
each thread holds the whole depth. The depth runs over further positions of the thread's channel,
along outer or, with DEEP_INNER, along inner.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...._core.bases import BASES
from ...._core.curves import Grads, Spec, WantedGradients, point_count
from ..covariance import CAUCHY, form_of
from ..curve import (
    CENTRES,
    add_rows,
    empty_sums,
    exact_values,
    group_size,
    group_values,
    load_group,
    store_sums,
)
from ..device_math import (
    lanes,
    load_widened,
    program,
    split_range,
    store_rounded,
    threads_last,
)
from ..launch import (
    THREADS,
    Geometry,
    Machine,
    ceil_div,
    kernel,
    launch,
    machine_of,
    once_per_shape,
    power_of_two,
)
from ..partial_sums import sum_partials
from .bases import NONE, base_and_slope, zero_at_infinity


@triton.jit
def _below(lane: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Compares in 32 bits, which saves a register and an instruction for each element."""
    return lane.to(tl.int32) < tl.minimum(limit, 1 << 30).to(tl.int32)


@triton.jit
def _tile_offsets(
    step: tl.tensor,
    stop: tl.tensor,
    c: tl.tensor,
    sizes: tl.tuple,
    DEEP_INNER: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> tl.tuple:
    """Returns the offsets of a channel's step-th tile, and which of them exist before `stop`."""
    outer, channels, inner = sizes
    depth = lanes(DEPTH)[:, None, None, None]
    a = lanes(OUTER)[None, :, None, None]
    b = lanes(INNER)[None, None, None, :]
    if DEEP_INNER:
        inner_steps = tl.cdiv(inner, DEPTH * INNER)
        first_a = step // inner_steps * OUTER
        first_b = step % inner_steps * (DEPTH * INNER)
        b = b + depth * INNER
    else:
        inner_steps = tl.cdiv(inner, INNER) if INNER > 1 else 1
        first_a = step // inner_steps * (DEPTH * OUTER)
        first_b = step % inner_steps * INNER
        a = a + depth * OUTER
    offsets = (first_a * channels * inner + first_b) + ((a * channels + c) * inner + b)
    offsets = threads_last(offsets, INNER)
    rest = tl.where(step < stop, outer - first_a, 0)
    return offsets, _below(a, rest) & (c < channels) & _below(b, inner - first_b)


@kernel()
def channels_forward_kernel(
    x: tl.tensor,  # (outer, channels, inner)
    curves: tl.tensor,  # (1, fields, channels)
    y: tl.tensor,  # (outer, channels, inner)
    outer: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    steps: tl.int64,
    order: tl.int64,
    BASE: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEEP_INNER: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTER: tl.constexpr,
    CHANNELS: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Computes y[a, c, b] = base(x[a, c, b]) + curve[c](x[a, c, b]).

    Each program handles one block of channels and one range of their tiles. Each thread keeps its
    curve in registers, if that is one GROUP of points. It reads one tile ahead, so that memory
    works while it computes.
    """
    c = program(0) * CHANNELS + lanes(CHANNELS)[None, None, :, None]
    fields = curves + tl.minimum(c, channels - 1)
    group = load_group(fields, channels, 0, POINTS, GROUP, FORM)
    start, stop = split_range(steps, 1, 1)
    sizes = outer, channels, inner
    offsets, mask = _tile_offsets(start, stop, c, sizes, DEEP_INNER, DEPTH, OUTER, INNER)
    next_x = tl.load(x + offsets, mask, other=0)
    for step in range(start, stop):
        x_tile = next_x.to(curves.dtype.element_ty)
        offsets, mask = _tile_offsets(step + 1, stop, c, sizes, DEEP_INNER, DEPTH, OUTER, INNER)
        next_x = tl.load(x + offsets, mask, other=0)
        offsets, mask = _tile_offsets(step, stop, c, sizes, DEEP_INNER, DEPTH, OUTER, INNER)
        if POINTS == GROUP:
            values = group_values(x_tile, group, order, FORM)
        else:
            values = exact_values(x_tile, fields, channels, order, POINTS, GROUP, FORM)
        if BASE != NONE:
            values = zero_at_infinity(values, x_tile) + base_and_slope(x_tile, BASE)[0]
        store_rounded(y + offsets, values, mask)


@kernel()
def channels_backward_kernel(
    x: tl.tensor,  # (outer, channels, inner)
    grad: tl.tensor,  # (outer, channels, inner)
    curves: tl.tensor,  # (1, fields, channels)
    grad_x: tl.tensor,  # (outer, channels, inner), or None
    grad_curves: tl.tensor,  # (splits, 1, fields, channels), or None
    outer: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    steps: tl.int64,
    order: tl.int64,
    KERNEL_GRADS: tl.constexpr,
    BASE: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEEP_INNER: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTER: tl.constexpr,
    CHANNELS: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Computes the gradients of `channels_forward_kernel`.

        grad_x[a, c, b] = grad[a, c, b] * (base + curve[c])'(x[a, c, b])
        grad_curves[f, c] = sum over a and b of grad[a, c, b] * d curve[c](x[a, c, b]) / d field f

    Each program handles one block of channels and one range of their tiles, and writes one partial
    sum. It passes over those tiles once for each GROUP of points, which it keeps in registers.
    """
    c = program(0) * CHANNELS + lanes(CHANNELS)[None, None, :, None]
    own_c = tl.minimum(c, channels - 1)
    start, stop = split_range(steps, 1, 1)
    sizes = outer, channels, inner
    # The other forms compute for longer, and have no registers to spare for reading a tile ahead.
    AHEAD: tl.constexpr = FORM == CAUCHY and curves.dtype.element_ty == tl.float32
    for first_point in range(0, POINTS, GROUP):
        group = load_group(curves + own_c, channels, first_point, POINTS, GROUP, FORM)
        sums = empty_sums(tl.zeros((OUTER, CHANNELS, INNER), curves.dtype.element_ty), GROUP)
        if AHEAD:
            offsets, mask = _tile_offsets(start, stop, c, sizes, DEEP_INNER, DEPTH, OUTER, INNER)
            loaded = tl.load(x + offsets, mask, other=0), tl.load(grad + offsets, mask, other=0)
        for step in range(start, stop):
            if AHEAD:
                x_tile, g = loaded[0].to(sums[0].dtype), loaded[1].to(sums[0].dtype)
                offsets, mask = _tile_offsets(
                    step + 1, stop, c, sizes, DEEP_INNER, DEPTH, OUTER, INNER
                )
                loaded = tl.load(x + offsets, mask, other=0), tl.load(grad + offsets, mask, other=0)
            offsets, mask = _tile_offsets(step, stop, c, sizes, DEEP_INNER, DEPTH, OUTER, INNER)
            if not AHEAD:
                x_tile, g = load_widened(x + offsets, mask), load_widened(grad + offsets, mask)
            if BASE != NONE:
                of_base = tl.where(first_point == 0, g * base_and_slope(x_tile, BASE)[1], 0)
                x_tile, g = zero_at_infinity(x_tile, x_tile), zero_at_infinity(g, x_tile)
            by_x, sums = add_rows(
                x_tile, g, g, group, sums, order, grad_curves is not None, KERNEL_GRADS, FORM
            )
            if grad_x is not None:
                if BASE != NONE:
                    by_x += of_base
                if POINTS > GROUP:
                    by_x += load_widened(grad_x + offsets, mask & (first_point > 0))
                store_rounded(grad_x + offsets, by_x, mask)
        if grad_curves is not None:
            target = grad_curves + program(1) * (CENTRES + 2 * POINTS) * channels + own_c
            store_sums(
                target, channels, c < channels, group, sums, first_point, POINTS, KERNEL_GRADS
            )
        tl.debug_barrier()  # The next pass reads what other threads stored in this one.


@once_per_shape
def _geometry(
    machine: Machine, shape: tuple[int, ...], points: int, form: int, depth: int, split_bytes: int
) -> tuple[Geometry, int]:
    """Returns a launch's geometry, and the number of tiles in each block of channels."""
    outer, channels, inner = shape
    deep_inner = inner >= 16 * depth
    # Few sizes, because inner can change from call to call.
    inner_block = 1 if inner == 1 else 4 if inner <= 4 else 16
    if deep_inner and inner >= THREADS * depth:
        inner_block = THREADS
    channel_block = min(power_of_two(channels), THREADS // inner_block)
    outer_block = THREADS // (inner_block * channel_block)
    if machine.large_tiles:
        channel_block = machine.tile(0, channels, 256)
        inner_block = machine.tile(0, ceil_div(inner, depth) if deep_inner else inner, 64)
        outer_block = machine.tile(0, outer, 2**15 // (channel_block * inner_block))
    outer_step = outer_block if deep_inner else outer_block * depth
    inner_step = inner_block * depth if deep_inner else inner_block
    blocks = ceil_div(channels, channel_block)
    steps = ceil_div(outer, outer_step) * ceil_div(inner, inner_step)
    constants = {
        "FORM": form,
        "POINTS": points,
        "GROUP": group_size(points),
        "DEEP_INNER": deep_inner,
        "DEPTH": depth,
        "OUTER": outer_block,
        "CHANNELS": channel_block,
        "INNER": inner_block,
    }
    # Only partial sums make a split cost anything, so without them there are more and shorter ones.
    splits = machine.splits(blocks if split_bytes else ceil_div(blocks, 4), steps, 4, split_bytes)
    return Geometry((blocks, splits), constants), steps


def forward(x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
    depth = 4 if curves.itemsize == 8 or spec.order else 16 if spec.kernel.is_rational else 8
    (grid, constants), steps = _geometry(
        machine_of(x.device), x.shape, point_count(curves), form_of(spec), depth, 0
    )
    y = x.new_empty(x.shape)
    arguments = x, curves, y, *x.shape, steps, spec.order
    launch(channels_forward_kernel, grid, *arguments, BASE=BASES.index(spec.base), **constants)
    return y


def backward(grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, wanted: WantedGradients) -> Grads:
    # For the fitted kernel a depth of eight leaves too few warps to hide the loads.
    points, form = point_count(curves), form_of(spec)
    depth = 2 if curves.itemsize == 8 else 8 if form == CAUCHY.value else 4
    (grid, constants), steps = _geometry(
        machine_of(x.device), x.shape, points, form, depth, wanted.curves * curves.nbytes
    )
    grad_x = grad_curves = None
    if wanted.x:
        one_pass = constants["GROUP"] == points
        grad_x = x.new_empty(x.shape, dtype=x.dtype if one_pass else curves.dtype)
    if wanted.curves:
        grad_curves = curves.new_empty((grid[1], *curves.shape))
    launch(
        channels_backward_kernel,
        grid,
        *(x, grad, curves, grad_x, grad_curves, *x.shape, steps, spec.order),
        KERNEL_GRADS=wanted.kernel,
        BASE=BASES.index(spec.base),
        **constants,
    )
    return [
        None if grad_x is None else grad_x.to(x.dtype),
        None if grad_curves is None else sum_partials(grad_curves, curves.dtype),
    ]

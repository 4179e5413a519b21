"""The first and the last launch of a tied layer's step. ../../gpu/launches.py has the arrays.

Each does two jobs that do not depend on each other. Its first programs solve the basis, and the
others go between control_y and the weights. A solve inside the features' kernel would save no
launch, and every block of rows would repeat it.
"""

import triton
import triton.language as tl

from ..curve import CENTRES
from ..device_math import lanes, load_widened, program, store_rounded
from ..launch import kernel
from ..solve.neurons import solve_neurons
from .rows import ALIGNMENT


@triton.jit
def _point_of(curve: tl.tensor, POINTS: tl.constexpr, CURVES: tl.constexpr) -> tl.tensor:
    """Returns the control point at which a curve is 1."""
    return curve + (curve >= POINTS // 2) * (POINTS - CURVES)


@triton.jit
def _solve(
    basis: tl.tensor,
    source: tl.tuple,
    grad_points: tl.tensor,
    inputs: tl.tensor,
    gain: tl.tensor,
    LINEAR: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    CURVES: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Solves a program's inputs, or with `grad_points` gives each curve's gradient for its points.

    The basis is laid out as the curves of a layer whose inputs are its curves, and whose outputs
    are its inputs.
    """
    neuron = lanes(PADDED * INPUTS)[None, None, :]
    i, curve = program(0) * INPUTS + neuron % INPUTS, neuron // INPUTS
    exists = (i < inputs) & (curve < CURVES)
    i, curve = tl.minimum(i, inputs - 1), tl.minimum(curve, CURVES - 1)
    parameters = (source[0], _point_of(curve, POINTS, CURVES), source[1], source[2], source[3])
    strides = ((POINTS, 0, 1), (0, 0, 0), (1, 0), (1, 0), (1, 0))
    solve_neurons(
        basis, parameters, strides, (grad_points, None, None, None, None), None, None, curve, i,
        exists, CURVES, inputs, gain, grad_points is not None, LINEAR, FORM, POINTS, PADDED,
    )  # fmt: skip


@triton.jit
def _total(totals: tl.tensor, i: tl.tensor, exists: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return gain if totals is None else tl.load(totals + i, exists, other=0)


@kernel()
def features_prepare_kernel(
    control_x: tl.tensor,  # These four are the source, or None.
    lengthscales: tl.tensor,
    alphas: tl.tensor,
    noises: tl.tensor,
    basis: tl.tensor,
    control_y: tl.tensor,  # (outputs, inputs, points), or None
    bias: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    solvers: tl.int64,  # So many programs solve.
    inputs: tl.int64,
    outputs: tl.int64,
    width: tl.int64,
    gain: tl.float64,
    LINEAR: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    CURVES: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program that packs weights takes a few outputs, and runs along all of their inputs."""
    LANES: tl.constexpr = THREADS // COLUMNS
    if program(0) < solvers:
        if basis is not None:
            source = control_x, lengthscales, alphas, noises
            _solve(basis, source, None, inputs, gain, LINEAR, FORM, POINTS, CURVES, PADDED, INPUTS)
    elif weights is not None:
        first_output = (program(0) - solvers) * LANES
        o = first_output + lanes(THREADS) // COLUMNS
        levels = tl.zeros((THREADS,), control_y.dtype.element_ty)
        own_gain = tl.full((), gain, tl.float64).to(levels.dtype)
        for first in range(0, inputs, COLUMNS):
            i = first + lanes(THREADS) % COLUMNS
            own, exists = control_y + (o * inputs + i) * POINTS, (o < outputs) & (i < inputs)
            middle = tl.load(own + POINTS // 2, exists & (CURVES < POINTS), other=0)
            levels += middle * _total(totals, i, exists, own_gain)
            for f in tl.range(CURVES, loop_unroll_factor=min(CURVES, 8)):
                value = tl.load(own + _point_of(f, POINTS, CURVES), exists, other=0) - middle
                store_rounded(weights + o * width + f * inputs + i, value, exists)
        output = first_output + lanes(LANES)[:, None]
        level = tl.sum(tl.reshape(levels, (LANES, COLUMNS)), 1, keep_dims=True)
        if bias is not None:
            level += tl.load(bias + output, output < outputs, other=0)
        column = CURVES * inputs + lanes(ALIGNMENT)[None, :]
        padding = tl.where(column == CURVES * inputs, level, 0)
        is_padding = (output < outputs) & (column < width)
        store_rounded(weights + output * width + column, padding, is_padding)


@triton.jit
def _sum_partials(
    partials: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Adds up a program's inputs of (count, LINES, inputs), in a fixed order."""
    element = lanes(triton.next_power_of_2(LINES) * INPUTS)
    line, i = element // INPUTS, program(0) * INPUTS + element % INPUTS
    place, exists = line * inputs + i, (line < LINES) & (i < inputs)
    sums = tl.zeros(element.shape, tl.float64)
    for partial in tl.range(count, loop_unroll_factor=2):
        sums += tl.load(partials + partial * LINES * inputs + place, exists, other=0).to(tl.float64)
    tl.store(total + place, sums, exists)


@kernel()
def features_finish_kernel(
    control_x: tl.tensor,  # These four are the source, or None.
    lengthscales: tl.tensor,
    alphas: tl.tensor,
    noises: tl.tensor,
    partials: tl.tensor,  # or None
    scratch: tl.tensor,  # (2, *basis.shape): the basis's gradient, and each curve's for its points
    grad_control_x: tl.tensor,
    grad_weights: tl.tensor,  # or None
    totals: tl.tensor,
    grad_control_y: tl.tensor,  # or None
    grad_bias: tl.tensor,  # or None
    partial_count: tl.int64,
    solvers: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    width: tl.int64,
    gain: tl.float64,
    LINEAR: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    CURVES: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """The backward of features_prepare_kernel."""
    LINES: tl.constexpr = CURVES * (CENTRES + 2 * POINTS)
    if program(0) < solvers:
        if partials is not None:
            source, of_curves = (control_x, lengthscales, alphas, noises), scratch + LINES * inputs
            _sum_partials(partials, scratch, partial_count, inputs, LINES, INPUTS)
            tl.debug_barrier()
            _solve(
                scratch,
                source,
                of_curves,
                inputs,
                gain,
                LINEAR,
                FORM,
                POINTS,
                CURVES,
                PADDED,
                INPUTS,
            )
            tl.debug_barrier()
            own_input = program(0) * INPUTS + lanes(INPUTS * PADDED) // PADDED
            point = lanes(INPUTS * PADDED) % PADDED
            is_point = (own_input < inputs) & (point < POINTS)
            total = tl.zeros(point.shape, scratch.dtype.element_ty)
            for curve in tl.static_range(CURVES):
                place = (own_input * CURVES + curve) * POINTS + point
                total += tl.load(of_curves + place, is_point, other=0)
            tl.store(grad_control_x + own_input * POINTS + point, total, is_point)
    elif grad_weights is not None:
        o = (program(0) - solvers) * (THREADS // COLUMNS) + lanes(THREADS) // COLUMNS
        of_level = load_widened(grad_weights + o * width + CURVES * inputs, o < outputs)
        if grad_bias is not None:
            tl.store(grad_bias + o, of_level, (o < outputs) & (lanes(THREADS) % COLUMNS == 0))
        if grad_control_y is not None:
            own_gain = tl.full((), gain, tl.float64).to(of_level.dtype)
            for first in range(0, inputs, COLUMNS):
                i = first + lanes(THREADS) % COLUMNS
                own = grad_control_y + (o * inputs + i) * POINTS
                exists = (o < outputs) & (i < inputs)
                of_middle = of_level * _total(totals, i, exists, own_gain)
                for f in tl.range(CURVES, loop_unroll_factor=min(CURVES, 8)):
                    value = load_widened(grad_weights + o * width + f * inputs + i, exists)
                    tl.store(own + _point_of(f, POINTS, CURVES), value, exists)
                    of_middle -= value
                tl.store(own + POINTS // 2, of_middle, exists & (CURVES < POINTS))

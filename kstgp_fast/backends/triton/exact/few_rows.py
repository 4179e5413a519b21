"""Runs a Cauchy layer's solve and its exact evaluation in one launch.

With few rows a launch costs more than its work. One tile then holds all rows, so each curve belongs
to one program, which can solve it.
"""

import triton.language as tl
from torch import Tensor

from ...._core.curves import Spec, WantedGradients
from ..device_math import program, split_range
from ..launch import kernel, launch
from ..partial_sums import sum_partials
from ..solve.layer import FusedSolve, fused_constants
from ..solve.neurons import solve_block
from .layer import Problem, backward_geometry, empty_grad_x, forward_geometry
from .summed import summed_backward_kernel, summed_forward_kernel


@kernel()
def few_rows_forward_kernel(
    x: tl.tensor,  # (rows, inputs)
    curves: tl.tensor,  # (inputs, fields, outputs), written here
    y: tl.tensor,  # (input splits, rows, outputs)
    control_x: tl.tensor,  # (outputs, inputs, points)
    control_y: tl.tensor,  # (outputs, inputs, points)
    lengthscales: tl.tensor,  # (outputs, inputs)
    noises: tl.tensor,  # (outputs, inputs)
    bias: tl.tensor,  # (outputs,), or None
    gain: tl.float64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    LINEAR: tl.constexpr,
    PADDED: tl.constexpr,
    NEURONS: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes the curves as `solve_kernel` does, and y as `summed_forward_kernel` does.

    Each program handles all rows of one block of outputs and one range of the inputs.
    """
    own_outputs = program(0) * OUTPUTS, tl.minimum((program(0) + 1) * OUTPUTS, outputs)
    parameters = (control_x, control_y, lengthscales, None, noises)
    solve_block(
        curves, parameters, (None, None, None, None, None), bias,
        split_range(inputs, INPUTS, 1), own_outputs, inputs, outputs, gain,
        False, LINEAR, POINTS, PADDED, NEURONS,
    )  # fmt: skip
    tl.debug_barrier()
    summed_forward_kernel(
        x, None, curves, y, None, None, None, rows, inputs, outputs, 0,
        FORM, POINTS, GROUP, ROWS, INPUTS, OUTPUTS,
    )  # fmt: skip


@kernel()
def few_rows_backward_kernel(
    x: tl.tensor,  # (rows, inputs)
    grad: tl.tensor,  # (rows, outputs)
    curves: tl.tensor,  # (inputs, fields, outputs)
    grad_x: tl.tensor,  # (output splits, rows, inputs), or None
    grad_curves: tl.tensor,  # (inputs, fields, outputs), which only this kernel uses
    control_x: tl.tensor,  # These nine are a FusedSolve.
    control_y: tl.tensor,
    lengthscales: tl.tensor,
    noises: tl.tensor,
    grad_control_x: tl.tensor,
    grad_control_y: tl.tensor,
    grad_lengthscales: tl.tensor,
    grad_noises: tl.tensor,
    grad_bias: tl.tensor,
    gain: tl.float64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    LINEAR: tl.constexpr,
    PADDED: tl.constexpr,
    NEURONS: tl.constexpr,
    KERNEL_GRADS: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes the gradients of `summed_backward_kernel`, and from them the parameters'.

    Each program handles all rows of one block of inputs and one range of the outputs.
    """
    summed_backward_kernel(
        x, None, grad, curves, grad_x, grad_curves, None, None, None, rows, inputs, outputs, 0,
        KERNEL_GRADS, FORM, POINTS, GROUP, DEPTH, ROWS, INPUTS, OUTPUTS,
    )  # fmt: skip
    tl.debug_barrier()
    own_inputs = program(0) * INPUTS, tl.minimum((program(0) + 1) * INPUTS, inputs)
    parameters = (control_x, control_y, lengthscales, None, noises)
    grads = (grad_control_x, grad_control_y, grad_lengthscales, None, grad_noises)
    solve_block(
        grad_curves, parameters, grads, grad_bias,
        own_inputs, split_range(outputs, OUTPUTS, 2), inputs, outputs, gain,
        True, LINEAR, POINTS, PADDED, NEURONS,
    )  # fmt: skip


def serves(problem: Problem) -> bool:
    """Tells whether one tile of the forward pass holds all rows."""
    return bool(0 < problem.rows <= forward_geometry(problem).constants["ROWS"])


def forward(x: Tensor, curves: Tensor, solve: FusedSolve, spec: Spec) -> Tensor:
    """Fills the curves, and returns y."""
    (rows, inputs), outputs = x.shape, curves.shape[2]
    grid, constants = forward_geometry(Problem.of(x, curves, spec))
    y = x.new_empty((grid[1], rows, outputs), dtype=x.dtype if grid[1] == 1 else curves.dtype)
    launch(
        few_rows_forward_kernel,
        grid,
        *(x, curves, y, *solve[:4], solve.bias, float(spec.gain), rows, inputs, outputs),
        **fused_constants(curves, spec),
        **constants,
    )
    return sum_partials(y, x.dtype)


def backward(
    grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, wanted: WantedGradients, solve: FusedSolve
) -> Tensor | None:
    """Fills the parameters' gradients, and returns x's."""
    (rows, inputs), outputs = x.shape, curves.shape[2]
    grid, constants = geometry = backward_geometry(Problem.of(x, curves, spec), wanted)
    grad_x = empty_grad_x(x, curves, geometry) if wanted.x else None
    launch(
        few_rows_backward_kernel,
        (grid[0], 1, grid[2]),
        *(x, grad, curves, grad_x, curves.new_empty(curves.shape), *solve),
        *(float(spec.gain), rows, inputs, outputs),
        **fused_constants(curves, spec),
        **constants,
    )
    return None if grad_x is None else sum_partials(grad_x, x.dtype)

"""Runs a Cauchy layer as products on tensor cores, with each curve as basis.py's series.

The forward pass expands the curves and multiplies. The backward pass expands their slopes, converts
its operands, takes one product for x and one for the coefficients, and carries the latter back.
Nothing here depends on the values of x, and nothing is kept from one pass for the other.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...._core.curves import Grads, Spec, WantedGradients, point_count
from .. import high_low
from ..high_low import pitch
from ..launch import ceil_div, dot_precision, launch, machine_of, precision_of
from ..solve.layer import FusedSolve, fused_constants
from . import tiles
from .adjoint import rational_adjoint_kernel
from .backward import (
    PLANES,
    gradient_pairs,
    rational_coefficient_kernel,
    rational_input_kernel,
    rational_operand_kernel,
)
from .coefficients import rational_expansion_kernel, slot_count
from .forward import rational_forward_kernel
from .plan import COUNTS, Accuracy, Plan
from .tiles import Shape

# One batch's coefficients, or their gradient, take at most so many bytes. Only one is ever alive.
BATCH_BYTES = 250_000_000
_BATCH_UNIT = 64  # A batch has a multiple of so many inputs, and so whole tiles.
# Tensor cores round towards zero, which shrinks a sum of so many rows by up to 1e-5. The levels'
# gradient has no such error to cancel it, hence a shorter sum than the other methods'.
LONGEST_SUM = 2048

_UNSPLIT = 99.0
# These hold each precision's tolerance. The first is for values and the second for gradients. A
# float16 product keeps 11 bits and a bfloat16 one 8, and slopes magnify the later terms' errors.
ACCURACIES = {
    "full": (Accuracy(16.5, 12, 21, 10), Accuracy(15, 16, 20, 7)),
    "tf32": (Accuracy(11, 7, 15, _UNSPLIT), Accuracy(12, 13, 16, 8)),
    "float16": (Accuracy(11.5, 7.5, 15.5, 9), Accuracy(13, 14, 17, 8)),
    "bfloat16": (Accuracy(8, 4, 12, _UNSPLIT), Accuracy(9, 10, 13, _UNSPLIT)),
}


def _batches(
    x: Tensor, curves: Tensor, accuracy: Accuracy, *, gradient: bool = False
) -> Iterator[tuple[slice, Shape]]:
    """Cuts the inputs into the fewest equal batches whose coefficients, or their gradient, fit."""
    inputs, _, outputs = curves.shape
    whole = Shape(machine_of(x.device), len(x), inputs, outputs, point_count(curves), accuracy)
    neuron_bytes = 2 * whole.halves * slot_count(whole.capacity)
    if gradient:  # It is float32, and so at least as large.
        neuron_bytes = 8 * gradient_pairs(whole.capacity)
    unit_bytes = _BATCH_UNIT * neuron_bytes * pitch(outputs)
    units = ceil_div(inputs, _BATCH_UNIT)
    size = _BATCH_UNIT * ceil_div(units, ceil_div(units, max(BATCH_BYTES // unit_bytes, 1)))
    for first in range(0, inputs, size):
        yield slice(first, first + size), whole._replace(batch=min(size, inputs - first))


def _columns(tensor: Tensor, batch: slice) -> Tensor:
    """Returns a batch's part of dimension 1. A view costs time, and most layers are one batch."""
    return tensor if batch.stop - batch.start >= tensor.shape[1] else tensor[:, batch]


def _rows(tensor: Tensor, batch: slice) -> Tensor:
    return tensor if batch.stop - batch.start >= len(tensor) else tensor[batch]


def _expand(
    curves: Tensor, shape: Shape, *, slopes: bool, plan_only: bool = False
) -> tuple[Plan, tuple[Tensor | None, ...]]:
    """Returns the plan, and the coefficients with the values' lines and units."""
    (grid, constants), cells = tiles.expansion(shape)
    batch, outputs, step = shape.batch, shape.outputs, pitch(shape.outputs)
    plan = Plan(
        curves.new_empty((batch, 2)),
        curves.new_empty((*cells, COUNTS.value), dtype=torch.int32),
        curves.new_empty((batch, outputs), dtype=torch.int8),
    )
    coefficients = lines = columns = None
    if not plan_only:
        size = batch, slot_count(shape.capacity), shape.halves, step
        coefficients = curves.new_empty(size, dtype=high_low.storage(bfloat=slopes))
        if not slopes:
            lines = curves.new_empty((step, pitch(batch)))
            columns = curves.new_empty((cells[0], 2, step))
    launch(
        rational_expansion_kernel,
        grid,
        *(curves, *plan, coefficients, lines, columns, batch, outputs),
        *map(float, shape.accuracy),
        SLOPES=slopes,
        **constants,
    )
    return plan, (coefficients, lines, columns)


def forward_plans(x: Tensor, curves: Tensor, spec: Spec) -> Iterator[tuple[Plan, int]]:
    """Yields the plan of each batch of a forward pass, and the number of inputs in its groups."""
    for batch, shape in _batches(x, curves, ACCURACIES[precision_of(spec)][0]):
        plan = _expand(curves[batch], shape, slopes=False, plan_only=True)[0]
        yield plan, tiles.expansion(shape)[0].constants["GROUP"]


def forward(x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    batches = [*_batches(x, curves, ACCURACIES[precision_of(spec)][0])]
    y = x.new_empty((rows, outputs), dtype=x.dtype if len(batches) == 1 else curves.dtype)
    for batch, shape in batches:
        own = _rows(curves, batch)
        plan, expansion = _expand(own, shape, slopes=False)
        grid, constants = tiles.forward(shape)
        launch(
            rational_forward_kernel,
            grid,
            *(_columns(x, batch), own, *plan, *expansion, y),
            *(batch.start, shape.batch, rows, inputs, outputs),
            PRECISION=dot_precision(curves.dtype, spec),
            **constants,
        )
        del expansion
    return y.to(x.dtype)


def _series_gradient(angles: Tensor, grad_halves: Tensor, plan: Plan, shape: Shape) -> Tensor:
    grid, constants = tiles.coefficient_gradient(shape)
    grad_series = angles.new_empty((grid[1], shape.batch, 4 * grid[2], pitch(shape.outputs)))
    launch(
        rational_coefficient_kernel,
        grid,
        *(angles, grad_halves, plan.counts, grad_series, max(LONGEST_SUM // constants["ROWS"], 1)),
        *(shape.batch, shape.padded_rows, shape.outputs),
        GRAD_HALVES=grad_halves.shape[1],
        **constants,
    )
    return grad_series


def _batch_of(solve: FusedSolve, batch: slice) -> FusedSolve:
    parts = (tensor if tensor is None else _columns(tensor, batch) for tensor in solve[:-1])
    return FusedSolve._make([*parts, None if batch.start else solve.bias])


def backward(
    grad: Tensor,
    x: Tensor,
    curves: Tensor,
    spec: Spec,
    wanted: WantedGradients,
    solve: FusedSolve | None = None,
) -> Grads:
    """Returns the gradients of x and the curves. With `solve`, it also fills the parameters'."""
    (rows, inputs), outputs = x.shape, curves.shape[2]
    accuracy = ACCURACIES[precision_of(spec, wanted.kernel)][1]
    batches = [*_batches(x, curves, accuracy, gradient=True)]
    first = batches[0][1]
    padded = first.padded_rows
    operands = tiles.operands(first.machine, padded, first.batch, outputs)
    halves = 1 if grad.dtype == torch.bfloat16 else first.halves
    grad_halves = x.new_empty((padded, halves, pitch(outputs)), dtype=high_low.storage(bfloat=True))
    grad_sums = x.new_empty((operands.grid[1], outputs), dtype=torch.float64)
    grad_x = x.new_empty(x.shape) if wanted.x else None
    grad_curves = curves.new_empty(curves.shape) if wanted.curves else None
    for batch, shape in batches:
        own, own_x = _rows(curves, batch), _columns(x, batch)
        plan, (coefficients, _, _) = _expand(own, shape, slopes=True, plan_only=not wanted.x)
        angles = curves.new_empty((PLANES.value, shape.batch, padded)) if wanted.curves else None
        if wanted.curves or not batch.start:
            launch(
                rational_operand_kernel,
                operands.grid,
                *(own_x, plan.poles, angles, None if batch.start else grad, grad_halves, grad_sums),
                *(rows, padded, shape.batch, inputs, outputs),
                GRAD_HALVES=halves,
                **operands.constants,
            )
        if grad_x is not None:
            grid, constants = tiles.input_gradient(shape)
            launch(
                rational_input_kernel,
                grid,
                *(own_x, grad, grad_halves, own, *plan, coefficients, _columns(grad_x, batch)),
                *(shape.batch, rows, inputs, outputs),
                GRAD_HALVES=halves,
                **constants,
            )
        del coefficients
        if angles is not None and grad_curves is not None:
            grad_series = _series_gradient(angles, grad_halves, plan, shape)
            grid, constants = tiles.adjoint(shape)
            launch(
                rational_adjoint_kernel,
                grid,
                *(own_x, grad, grad_sums, grad_series, own, *plan, _rows(grad_curves, batch)),
                *(FusedSolve() if solve is None else _batch_of(solve, batch)),
                *(float(spec.gain), len(grad_sums), len(grad_series), grad_series.shape[2]),
                *(shape.batch, rows, inputs, outputs),
                **fused_constants(curves, spec),
                **constants,
            )
            del angles, grad_series
    return [grad_x, grad_curves]

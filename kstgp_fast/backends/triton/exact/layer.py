"""Chooses the tiles and splits of the exact summed kernels, and launches them."""

from typing import NamedTuple

from torch import Tensor

from ...._core.curves import Grads, Spec, WantedGradients, field_count, point_count
from ..covariance import CAUCHY, DERIVATIVE, form_of
from ..curve import group_size
from ..launch import (
    THREADS,
    Geometry,
    Machine,
    ceil_div,
    launch,
    machine_of,
    once_per_shape,
    power_of_two,
)
from ..partial_sums import sum_partials
from ..plan import Plan
from .summed import summed_backward_kernel, summed_forward_kernel

_NO_PLAN = (None, None, None)
_FEW_ROWS = 4  # A tile has so many rows where the threads spread over neurons alone.


class Problem(NamedTuple):
    """Everything about a call that its tiles depend on."""

    machine: Machine
    rows: int
    inputs: int
    outputs: int
    points: int
    itemsize: int  # of the curves
    form: int

    @staticmethod
    def of(x: Tensor, curves: Tensor, spec: Spec) -> "Problem":
        (rows, inputs), outputs = x.shape, curves.shape[2]
        sizes = rows, inputs, outputs, point_count(curves), curves.itemsize
        return Problem(machine_of(x.device), *sizes, form_of(spec))


class _Tile(NamedTuple):
    depth: int  # rows in each thread
    rows: int  # rows across the threads
    inputs: int
    outputs: int


def _tile(problem: Problem, depth: int, few_rows: int = _FEW_ROWS) -> _Tile:
    """Spreads threads along the outputs first, and then along the rows or, if few, the inputs."""
    machine, rows, inputs, outputs = problem[:4]
    across = min(power_of_two(outputs), 32)
    others = THREADS // across
    if machine.large_tiles:
        sizes = machine.tile(0, inputs, 256), machine.tile(0, outputs, 256)
        rows = machine.tile(0, rows, 2**18 // (sizes[0] * sizes[1]))
        return _Tile(min(rows, depth), max(rows // depth, 1), *sizes)
    if rows <= depth * others // 4 and 2 * inputs > others:
        return _Tile(few_rows, 1, others, across)
    return _Tile(depth, others, 1, across)


def _constants(problem: Problem, tile: _Tile) -> dict[str, int]:
    return {
        "FORM": problem.form,
        "POINTS": problem.points,
        "GROUP": group_size(problem.points),
        "INPUTS": tile.inputs,
        "OUTPUTS": tile.outputs,
    }


@once_per_shape
def forward_geometry(problem: Problem) -> Geometry:
    """The grid is (tiles of y, splits of the inputs)."""
    machine, rows, inputs, outputs, _, itemsize, form = problem
    # Sixteen rows a thread hide the cost of loading a curve; narrow layers need the parallelism.
    depth = 4 if itemsize == 8 else 16 if outputs > 16 and form != DERIVATIVE.value else 8
    # A Cauchy layer can have its solve fused in, but only where one tile holds all rows.
    tile = _tile(problem, depth, max(depth, _FEW_ROWS) if form == CAUCHY.value else _FEW_ROWS)
    programs = ceil_div(rows, tile.depth * tile.rows) * ceil_div(outputs, tile.outputs)
    splits = machine.splits(programs, ceil_div(inputs, tile.inputs), 4, rows * outputs * itemsize)
    constants = {**_constants(problem, tile), "ROWS": tile.depth * tile.rows}
    return Geometry((programs, splits), constants)


@once_per_shape
def backward_geometry(problem: Problem, wanted: WantedGradients) -> Geometry:
    """The grid is (blocks of inputs, splits of the rows, splits of the outputs)."""
    machine, rows, inputs, outputs, points, itemsize, form = problem
    tile = _tile(problem, 2 if itemsize == 8 else 4 if form == DERIVATIVE.value else 8)
    programs, output_blocks = ceil_div(inputs, tile.inputs), ceil_div(outputs, tile.outputs)
    # Splitting the outputs repeats no work. Splitting the rows repeats each curve's final sums.
    output_splits = machine.splits(programs, output_blocks, 1, wanted.x * rows * inputs * itemsize)
    row_splits = machine.splits(
        programs * output_splits,
        ceil_div(rows, tile.depth * tile.rows),
        4,
        wanted.curves * inputs * field_count(points) * outputs * itemsize,
    )
    own = {"KERNEL_GRADS": wanted.kernel, "DEPTH": tile.depth, "ROWS": tile.rows}
    return Geometry((programs, row_splits, output_splits), {**_constants(problem, tile), **own})


def empty_grad_x(x: Tensor, curves: Tensor, geometry: Geometry) -> Tensor:
    """Returns room for partial sums. One that is written only once has x's dtype."""
    grid, constants = geometry
    final = curves.shape[2] <= constants["OUTPUTS"] and constants["GROUP"] == constants["POINTS"]
    return x.new_empty((grid[2], *x.shape), dtype=x.dtype if final else curves.dtype)


def forward_partials(
    x: Tensor,
    curves: Tensor,
    spec: Spec,
    factors: Tensor | None,
    plan: Plan | None = None,
    splits: int = 0,
) -> Tensor:
    """Returns partial sums of y. Without a plan, a single one already has x's dtype."""
    (rows, inputs), outputs = x.shape, curves.shape[2]
    grid, constants = forward_geometry(Problem.of(x, curves, spec))
    splits = splits or grid[1]
    final = splits == 1 and plan is None
    y = x.new_empty((splits, rows, outputs), dtype=x.dtype if final else curves.dtype)
    launch(
        summed_forward_kernel,
        (grid[0], splits),
        *(x, factors, curves, y, *(plan or _NO_PLAN)[:3], rows, inputs, outputs, spec.order),
        **constants,
    )
    return y


def forward(x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None) -> Tensor:
    return sum_partials(forward_partials(x, curves, spec, factors), x.dtype)


def backward(
    grad: Tensor,
    x: Tensor,
    curves: Tensor,
    spec: Spec,
    wanted: WantedGradients,
    factors: Tensor | None = None,
    plan: Plan | None = None,
    node_counts: Tensor | None = None,
) -> Grads:
    """Returns the gradients of x and the curves.

    With a plan, x's gradient stays in float32 for the series to add to. With `node_counts`, which
    are a plan's counts, the rows are each input's nodes.
    """
    (rows, inputs), outputs = x.shape, curves.shape[2]
    grid, constants = geometry = backward_geometry(Problem.of(x, curves, spec), wanted)
    grad_x = grad_curves = None
    if wanted.x and plan is None:
        grad_x = empty_grad_x(x, curves, geometry)
    elif wanted.x:
        grad_x = curves.new_zeros((grid[2], rows, inputs))
    if wanted.curves:
        grad_curves = curves.new_empty((grid[1], *curves.shape))
    launch(
        summed_backward_kernel,
        grid,
        *(x, factors if wanted.curves else None, grad, curves, grad_x, grad_curves),
        *((plan or (None, node_counts, None))[:3]),
        *(rows, inputs, outputs, spec.order),
        **constants,
    )
    return [
        None if grad_x is None else sum_partials(grad_x, x.dtype if plan is None else curves.dtype),
        None if grad_curves is None else sum_partials(grad_curves, curves.dtype),
    ]

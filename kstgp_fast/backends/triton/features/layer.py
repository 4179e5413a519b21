"""Sizes the tiles of a tied layer's kernels, and launches them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...gpu.launches import THREADS, FeatureShape
from ..covariance import form_of
from ..launch import UNROLLED_POINTS, Launcher, Machine, ceil_div, power_of_two
from .ends import features_finish_kernel, features_prepare_kernel
from .rows import features_backward_kernel, features_forward_kernel

_NO_SOURCE = (None,) * 4


def _group(count: int, most: int) -> int:
    """Returns the size that cuts a count into the fewest groups, as evenly as it can."""
    return ceil_div(count, ceil_div(count, most))


class TritonLaunches:
    """The Launches of ../../gpu/launches.py."""

    def __init__(self, shape: FeatureShape, machine: Machine) -> None:
        spec, inputs, points, curves = shape.spec, shape.inputs, shape.points, shape.curves
        # A thread's registers hold a block of the basis and as many sums.
        most = 4 if shape.dtype == torch.float64 and not machine.large_tiles else UNROLLED_POINTS
        group, curve_group = _group(points, most), _group(curves, most)
        self.is_one_pass = group == points and curve_group == curves
        self.fuses_solve = points <= UNROLLED_POINTS
        columns, sizes = shape.columns(), {"POINTS": points, "CURVES": curves}
        tile = {
            **sizes,
            "FORM": form_of(spec),
            "GROUP": group,
            "CURVE_GROUP": curve_group,
            "COLUMNS": columns,
            "THREADS": 64 * THREADS if machine.large_tiles else THREADS,
        }
        is_small = group * curve_group * shape.dtype.itemsize <= 36 * 4
        depth = 1 if machine.large_tiles else 4 if is_small else 2
        self._forward = Launcher(features_forward_kernel, **tile, DEPTH=depth)
        # Blackwell multiplies in pairs of registers, which takes more of them.
        depth = min(depth, 2 if machine.capability >= 100 else 3)
        self._backward = Launcher(features_backward_kernel, **tile, DEPTH=depth)
        self._of_rows = shape.patches and tuple(shape.patches), inputs, shape.width, spec.order
        self._input_blocks = ceil_div(inputs, columns)

        padded = power_of_two(points)
        solved = machine.tile(max(THREADS // padded, 1), inputs, 256)
        columns = shape.columns(THREADS)
        threads = columns * machine.tile(THREADS // columns, shape.outputs, 256)
        ends = {
            **sizes,
            "LINEAR": spec.mean == "linear",
            "FORM": form_of(spec._replace(order=0)),
            "PADDED": padded,
            "INPUTS": solved,
            "COLUMNS": columns,
            "THREADS": threads,
        }
        self._prepare = Launcher(features_prepare_kernel, **ends)
        self._finish = Launcher(features_finish_kernel, **ends)
        self._of_ends = inputs, shape.outputs, shape.width, float(spec.gain)
        self._solvers = ceil_div(inputs, solved)
        self._packers = ceil_div(shape.outputs, threads // columns)

    def prepare(
        self,
        source: Sequence[Tensor | None] | None,
        basis: Tensor | None,
        control_y: Tensor | None,
        bias: Tensor | None,
        totals: Tensor | None,
        weights: Tensor | None,
    ) -> None:
        solvers = 0 if basis is None else self._solvers
        tensors = (*(source or _NO_SOURCE), basis, control_y, bias, totals, weights)
        self._prepare(solvers + self._packers, tensors, (solvers, *self._of_ends))

    def forward(
        self, x: Tensor, basis: Tensor, factors: Tensor | None, matrix: Tensor, block_rows: int
    ) -> None:
        rows = matrix.shape[0]
        programs = -(-rows // block_rows) * self._input_blocks
        self._forward(programs, (x, basis, factors, matrix), (*self._of_rows, rows, block_rows))

    def backward(
        self,
        x: Tensor,
        basis: Tensor,
        factors: Tensor | None,
        matrix: Tensor,
        grad_x: Tensor | None,
        partials: Tensor | None,
        block_rows: int,
        kernel_grads: bool,
        remakes: bool,
    ) -> None:
        rows, tensors = matrix.shape[0], (x, basis, factors, matrix, grad_x, partials)
        programs = -(-rows // block_rows) * self._input_blocks
        self._backward(programs, tensors, (*self._of_rows, rows, block_rows), kernel_grads, remakes)

    def finish(
        self,
        source: Sequence[Tensor | None] | None,
        partials: Tensor | None,
        grad_control_x: Tensor | None,
        grad_weights: Tensor | None,
        totals: Tensor | None,
        grad_control_y: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        count, solvers, scratch = 0, 0, None
        if partials is not None:
            count, *size = partials.shape
            solvers, scratch = self._solvers, partials.new_empty(2, *size)
        of_solve = (*(source or _NO_SOURCE), partials, scratch, grad_control_x)
        tensors = (*of_solve, grad_weights, totals, grad_control_y, grad_bias)
        programs = solvers + (0 if grad_weights is None else self._packers)
        self._finish(programs, tensors, (count, solvers, *self._of_ends))

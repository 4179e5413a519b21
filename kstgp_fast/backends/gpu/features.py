"""The matrix of a tied layer's features on a GPU, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.curves import Grads, Kept, WantedGradients, field_count
from .launches import THREADS, FeatureShape, Launches

# A thread adds up its rows in plain float32, and the solve multiplies that rounding. With fewer
# rows, loading its curves would take longer than its work.
_FEWEST_THREAD_ROWS, _MOST_THREAD_ROWS = 8, 64
_BLOCKS_PER_PROCESSOR = 6  # These are two or three waves.
_MOST_PARTIALS = 64  # `finish` adds them up one after another.


class Features:
    """Allocates for the launches of one shape. As a WholePass, it takes FeatureOperands."""

    def __init__(self, shape: FeatureShape, launches: Launches, processors: int, rows: int) -> None:
        """`rows` is the most that one call has."""
        self.shape, self.launches = shape, launches
        self.basis_shape = (shape.curves, field_count(shape.points), shape.inputs)
        lanes, input_blocks = THREADS // shape.columns(), -(-shape.inputs // shape.columns())
        each = rows * input_blocks // (lanes * max(processors * _BLOCKS_PER_PROCESSOR, 1))
        # The second floor keeps the partial sums within half of the features' memory.
        fewest = max(_FEWEST_THREAD_ROWS, 2 * self.basis_shape[1] // lanes)
        self._block_rows = lanes * -(-max(min(each, _MOST_THREAD_ROWS), fewest) // 4) * 4

    def matrix(self, x: Tensor, basis: Tensor, factors: Tensor | None, rows: int) -> Tensor:
        matrix = x.new_empty(rows, self.shape.width, dtype=self.shape.matrix_dtype)
        self.launches.forward(x, basis, factors, matrix, self._block_rows)
        return matrix

    def gradients(
        self,
        matrix: Tensor,
        x: Tensor,
        basis: Tensor,
        factors: Tensor | None,
        grad_x: Tensor | None,
        wanted: WantedGradients,
    ) -> Tensor | None:
        """Fills grad_x from the gradient in the matrix, and returns the basis's partial sums.

        If control_y's gradient is wanted, the features then take that gradient's place.
        """
        launches, block_rows, partials = self.launches, self._block_rows, None
        if wanted.curves:
            partials = basis.new_empty(-(-matrix.shape[0] // block_rows), *self.basis_shape)
        remakes = wanted.control_y and launches.is_one_pass
        launches.backward(
            x, basis, factors, matrix, grad_x, partials, block_rows, wanted.kernel, remakes
        )
        if wanted.control_y and not remakes:
            launches.forward(x, basis, factors, matrix, block_rows)
        if partials is not None and partials.shape[0] > _MOST_PARTIALS:
            return partials.sum(0, keepdim=True)
        return partials

    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Kept]:
        x, basis = operands[0].contiguous(), self._solved(operands)
        matrix = self.matrix(x, basis, None, x.shape[0])
        return matrix.view(x.shape[0], self.shape.curves, x.shape[1]), Kept(basis=basis)

    def backward(
        self, grad: Tensor, operands: Sequence[Any], kept: Sequence[Any], wanted: Sequence[bool]
    ) -> Grads | None:
        if True in wanted[2:]:
            return None
        x, basis = operands[0].contiguous(), Kept(*kept).basis
        basis = self._solved(operands) if basis is None else basis.contiguous()
        grad_x = torch.empty_like(x) if wanted[0] else None
        asked = WantedGradients(wanted[0], wanted[1], False, False)
        matrix, grad_points = grad.to(self.shape.matrix_dtype).contiguous().flatten(1), None
        if (partials := self.gradients(matrix, x, basis, None, grad_x, asked)) is not None:
            source, grad_points = contiguous(operands[1:]), x.new_empty(operands[1].shape)
            self.launches.finish(source, partials, grad_points, None, None, None, None)
        return [grad_x, grad_points, None, None, None]

    def _solved(self, operands: Sequence[Any]) -> Tensor:
        basis: Tensor = operands[1].new_empty(*self.basis_shape)
        self.launches.prepare(contiguous(operands[1:]), basis, None, None, None, None)
        return basis


def contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [t if t is None else t.contiguous() for t in tensors]

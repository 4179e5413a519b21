"""The CUDA backend's launches for tied layers, which are those of csrc/cuda/features.h."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .gpu.launches import THREADS, FeatureShape, PatchSteps

# These are the values of Storage in csrc/cuda/driver.h.
STORAGE = {torch.float32: 0, torch.float64: 0, torch.float16: 1, torch.bfloat16: 2}
_NO_SOURCE = (None,) * 4


class CudaLaunches:
    """The Launches of gpu/launches.py. `run` calls an entry point with the device's context."""

    def __init__(self, shape: FeatureShape, kernels: Any, run: Callable[..., Any]) -> None:
        spec = shape.spec
        self._kernels, self._run = kernels, run
        self._shape = kernels.FeatureShape(
            shape.dtype == torch.float64,
            (STORAGE[shape.x_dtype], STORAGE[shape.matrix_dtype]),
            (shape.inputs, shape.outputs, shape.width),
            (shape.points, shape.curves, spec.order, shape.columns(), shape.columns(THREADS)),
            spec.kernel.is_rational,
            spec.mean == "linear",
            spec.gain,
            shape.patches or [0] * len(PatchSteps._fields),
        )
        self.fuses_solve: bool = self._shape.fuses_solve()
        self.is_one_pass: bool = self._shape.is_one_pass()

    def prepare(
        self,
        source: Sequence[Tensor | None] | None,
        basis: Tensor | None,
        control_y: Tensor | None,
        bias: Tensor | None,
        totals: Tensor | None,
        weights: Tensor | None,
    ) -> None:
        tensors = (*(source or _NO_SOURCE), basis, control_y, bias, weights, totals, None)
        self._ends(tensors, 0, weights, False)

    def forward(
        self, x: Tensor, basis: Tensor, factors: Tensor | None, matrix: Tensor, block_rows: int
    ) -> None:
        addresses = [0 if t is None else t.data_ptr() for t in (x, basis, factors, matrix)]
        args = (*addresses, 0, 0, matrix.shape[0], block_rows, 0, False, False)
        self._run(self._kernels.features, self._shape, args, False)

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
        tensors = x, basis, factors, matrix, grad_x, partials
        addresses = [0 if t is None else t.data_ptr() for t in tensors]
        storage = 0 if grad_x is None else STORAGE[grad_x.dtype]
        args = (*addresses, matrix.shape[0], block_rows, storage, kernel_grads, remakes)
        self._run(self._kernels.features, self._shape, args, True)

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
        grads = grad_control_y, grad_bias, grad_weights
        tensors = (*(source or _NO_SOURCE), partials, *grads, totals, grad_control_x)
        self._ends(tensors, 0 if partials is None else partials.shape[0], grad_weights, True)

    def _ends(
        self, tensors: Sequence[Tensor | None], count: int, weights: Tensor | None, backward: bool
    ) -> None:
        addresses = [0 if t is None else t.data_ptr() for t in tensors]
        storage = 0 if weights is None else STORAGE[weights.dtype]
        self._run(self._kernels.feature_ends, self._shape, (*addresses, count, storage), backward)

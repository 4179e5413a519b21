"""A backend over the extension's kernels: it allocates the results and fills csrc/args.h."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.curves import Neurons, Spec, field_count, point_count
from .base import Backend, Grads, Needs
from .extension import native


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _strided(tensor: Tensor) -> tuple[int, int, int, int]:
    shape, strides = tensor.shape, tensor.stride()
    return (
        tensor.data_ptr(),
        strides[0] if shape[0] > 1 else 0,
        strides[1] if shape[1] > 1 else 0,
        strides[2] if len(shape) > 2 and shape[2] > 1 else 0,
    )


class CompiledBackend(Backend):
    # Elements in one chunk of the tied layer's features, which is also one plain float32 sum.
    feature_chunk = 1 << 19
    feature_chunk_rows = (256, 16384)

    def __init__(self) -> None:
        self._dtypes = {torch.float32: native.Dtype.float32, torch.float64: native.Dtype.float64}
        self._layouts = dict(native.Layout.__members__)
        self._methods = dict(native.Method.__members__)

    @abstractmethod
    def launch_solve(self, args: "native.SolveArgs", neurons: Neurons, backward: bool) -> None: ...

    @abstractmethod
    def launch_evaluate(self, args: "native.EvaluateArgs", x: Tensor, backward: bool) -> None: ...

    def readable(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """x or a gradient as the kernels read it, given the compute dtype."""
        if tensor.dtype != dtype:
            tensor = tensor.to(dtype)
        return tensor.contiguous()

    def solve(self, neurons: Neurons, spec: Spec) -> Tensor:
        outputs, inputs, points = neurons.control_y.shape
        curves = neurons.control_y.new_empty((inputs, field_count(points), outputs))
        self.launch_solve(self._solve_args(neurons, spec, curves, (0,) * 5), neurons, False)
        return curves

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        shape = neurons.control_y.shape
        grads = [
            grad_curves.new_empty(shape if index < 2 else shape[:2]) if want else None
            for index, want in enumerate(wanted)
        ]
        grad_curves = grad_curves.contiguous()
        args = self._solve_args(neurons, spec, grad_curves, [address(grad) for grad in grads])
        self.launch_solve(args, neurons, True)
        return grads

    def evaluate(self, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        shape = x.shape if spec.layout == "channels" else (x.shape[0], curves.shape[2])
        y = self._forward(spec.layout, spec.method, self.readable(x, curves.dtype), curves, shape)
        return y if y.dtype == x.dtype else y.to(x.dtype)

    def evaluate_backward(
        self, grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, needs: Needs
    ) -> Grads:
        grad, dense_x = self.readable(grad, curves.dtype), self.readable(x, curves.dtype)
        grad_x = torch.empty_like(dense_x) if needs.x else None
        grad_curves = self._backward(spec.layout, spec.method, grad, dense_x, curves, grad_x, needs)
        if grad_x is not None and grad_x.dtype != x.dtype:
            grad_x = grad_x.to(x.dtype)
        return [grad_x, grad_curves]

    # The products below use out= or work in place, which also keeps autocast away from them.
    def tied(self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None) -> Tensor:
        dense_x, matrix = x.to(basis.dtype).contiguous(), control_y.flatten(1).T
        y = dense_x.new_empty((x.shape[0], control_y.shape[0]))
        for rows in self._feature_chunks(x.shape[0], matrix.shape[0]):
            features = self._features(dense_x[rows], basis).T
            if bias is None:
                torch.mm(features, matrix, out=y[rows])
            else:
                torch.addmm(bias, features, matrix, out=y[rows])
        return y.to(x.dtype)

    def tied_backward(
        self, grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, needs: Needs
    ) -> Grads:
        dense_x, matrix = x.to(basis.dtype).contiguous(), control_y.flatten(1).T
        grad = grad.to(basis.dtype).contiguous()
        grad_x = torch.empty_like(dense_x) if needs.x else None
        grad_y = control_y.new_empty(control_y.shape) if needs.control_y else None
        grad_basis = torch.zeros_like(basis, dtype=torch.float64) if needs.curves else None
        for rows in self._feature_chunks(x.shape[0], matrix.shape[0]):
            part, part_grad = dense_x[rows], grad[rows]
            if grad_y is not None:
                buffer = self._features(part, basis)
                grad_y.flatten(1).addmm_(part_grad.T, buffer.T, beta=1 if rows.start else 0)
            else:
                buffer = part.new_empty((matrix.shape[0], part.shape[0]))
            if needs.x or needs.curves:
                torch.mm(matrix, part_grad.T, out=buffer)
                target = None if grad_x is None else grad_x[rows]
                found = self._backward("features", "exact", buffer, part, basis, target, needs)
                if grad_basis is not None and found is not None:
                    grad_basis += found
        return [
            None if grad_x is None else grad_x.to(x.dtype),
            None if grad_basis is None else grad_basis.to(basis.dtype),
            grad_y,
        ]

    def _feature_chunks(self, rows: int, features: int) -> list[slice]:
        fewest, most = self.feature_chunk_rows
        size = min(max(self.feature_chunk // max(features, 1), fewest), most)
        # 16 rows more than a power of two keep the features' rows apart in the cache.
        size = size // 32 * 32 + 16
        return [slice(start, start + size) for start in range(0, max(rows, 1), size)]

    def _features(self, x: Tensor, basis: Tensor) -> Tensor:
        shape = (basis.shape[0] * basis.shape[2], x.shape[0])
        return self._forward("features", "exact", x, basis, shape)

    def _forward(
        self, layout: str, method: str, x: Tensor, curves: Tensor, shape: Sequence[int]
    ) -> Tensor:
        y, curves = x.new_empty(shape), curves.contiguous()
        self.launch_evaluate(self._evaluate_args(layout, method, x, curves, y), x, False)
        return y

    def _backward(
        self,
        layout: str,
        method: str,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        grad_x: Tensor | None,
        needs: Needs,
    ) -> Tensor | None:
        """Fills grad_x, and returns the gradient of the curves."""
        curves = curves.contiguous()
        grad_curves = torch.empty_like(curves) if needs.curves else None
        args = self._evaluate_args(
            layout, method, x, curves, grad, grad_x, grad_curves, needs.kernel
        )
        self.launch_evaluate(args, x, True)
        return grad_curves

    def _solve_args(
        self, neurons: Neurons, spec: Spec, curves: Tensor, grads: Sequence[int]
    ) -> "native.SolveArgs":
        outputs, inputs, points = neurons.control_y.shape
        return native.SolveArgs(
            self._dtypes[curves.dtype],
            outputs,
            inputs,
            points,
            spec.mean == "linear",
            spec.gain,
            [_strided(tensor) for tensor in neurons],
            curves.data_ptr(),
            grads,
        )

    def _evaluate_args(
        self,
        layout: str,
        method: str,
        x: Tensor,
        curves: Tensor,
        y: Tensor | None,
        grad_x: Tensor | None = None,
        grad_curves: Tensor | None = None,
        kernel_grads: bool = False,
    ) -> "native.EvaluateArgs":
        inputs, _, outputs = curves.shape
        inner = x.shape[2] if layout == "channels" else 1
        return native.EvaluateArgs(
            self._dtypes[x.dtype],
            self._layouts[layout],
            self._methods[method],
            x.shape[0] * inner,
            inputs,
            outputs,
            inner,
            point_count(curves),
            x.data_ptr(),
            curves.data_ptr(),
            address(y),
            address(grad_x),
            address(grad_curves),
            kernel_grads,
        )

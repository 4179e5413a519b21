"""A backend over the extension's kernels: it allocates the results and fills csrc/args.h."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.curves import Grads, Neurons, Spec, curves_shape, point_count
from .base import Backend, WantedGradients
from .extension import native

_FEATURES = Spec("features", "zero", "exact", 1.0)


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


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _row_chunks(size: int, first: Tensor, *others: Tensor | None) -> list[tuple[Any, ...]]:
    """The tensors in pieces of at most `size` rows."""
    if first.shape[0] <= size:
        return [(first, *others)]
    return [
        tuple(t if t is None else t[start : start + size] for t in (first, *others))
        for start in range(0, first.shape[0], size)
    ]


class CompiledBackend(Backend):
    # A tied layer keeps up to this many features for its backward pass.
    most_kept_features = 0
    # The elements in one chunk of a tied layer's features.
    feature_chunk = 1 << 19
    # Its fewest and most rows. They make one float32 sum, whose error grows with equal terms.
    feature_chunk_rows = (256, 4096)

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
        return dense(tensor, dtype)

    def solve(self, neurons: Neurons, spec: Spec, bias: Tensor | None = None) -> Tensor:
        control_y = neurons.control_y
        curves = control_y.new_empty(curves_shape(control_y.shape, spec.layout))
        bias = None if bias is None else bias.contiguous()
        args = self._solve_args(neurons, spec, curves, address(bias), (0,) * 5)
        self.launch_solve(args, neurons, False)
        return curves

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        (inputs, _, outputs), points = grad_curves.shape, neurons.control_y.shape[2]
        shapes = [(outputs, inputs, points)] * 2 + [(outputs, inputs)] * 3
        grads = [
            grad_curves.new_empty(shape) if want else None
            for shape, want in zip(shapes, wanted, strict=True)
        ]
        grad_curves = grad_curves.contiguous()
        args = self._solve_args(neurons, spec, grad_curves, 0, [*map(address, grads)])
        self.launch_solve(args, neurons, True)
        return grads

    def evaluate(self, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        shape = x.shape if spec.layout == "channels" else (x.shape[0], curves.shape[2])
        y = self._forward(spec, self.readable(x, curves.dtype), curves, shape)
        return y if y.dtype == x.dtype else y.to(x.dtype)

    def evaluate_backward(
        self, grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, wanted: WantedGradients
    ) -> Grads:
        grad, dense_x = self.readable(grad, curves.dtype), self.readable(x, curves.dtype)
        grad_x = torch.empty_like(dense_x) if wanted.x else None
        grad_curves = self._backward(spec, grad, dense_x, curves, grad_x, wanted)
        if grad_x is not None and grad_x.dtype != x.dtype:
            grad_x = grad_x.to(x.dtype)
        return [grad_x, grad_curves]

    # The products below use out= or work in place, which also keeps autocast away from them.
    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        dense_x, matrix = dense(x, basis.dtype), control_y.flatten(1).T
        y = dense_x.new_empty((x.shape[0], control_y.shape[0]))
        size = self._chunk_rows(x.shape[0], matrix.shape[0])
        for own_x, own_y in _row_chunks(size, dense_x, y):
            features = self._features(own_x, basis)
            if bias is None:
                torch.mm(features.T, matrix, out=own_y)
            else:
                torch.addmm(bias, features.T, matrix, out=own_y)
        is_kept = x.shape[0] <= size and features.numel() <= self.most_kept_features
        return dense(y, x.dtype), features if is_kept else None

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        features: Tensor | None,
        wanted: WantedGradients,
    ) -> Grads:
        grad, dense_x = dense(grad, basis.dtype), dense(x, basis.dtype)
        matrix = control_y.flatten(1).T
        grad_x = torch.empty_like(dense_x) if wanted.x else None
        grad_y = control_y.new_empty(control_y.shape) if wanted.control_y else None
        grad_basis = None
        chunks = _row_chunks(self._chunk_rows(x.shape[0], matrix.shape[0]), dense_x, grad, grad_x)
        for index, (own_x, own_grad, own_grad_x) in enumerate(chunks):
            buffer = None
            if grad_y is not None:
                buffer = self._features(own_x, basis) if features is None else features
                grad_y.flatten(1).addmm_(own_grad.T, buffer.T, beta=min(index, 1))
            if not (wanted.x or wanted.curves):
                continue
            if buffer is None or buffer is features:  # Kept features may serve a second backward.
                buffer = own_x.new_empty((matrix.shape[0], own_x.shape[0]))
            torch.mm(matrix, own_grad.T, out=buffer)
            found = self._backward(_FEATURES, buffer, own_x, basis, own_grad_x, wanted)
            if found is not None:
                grad_basis = found if grad_basis is None else grad_basis.double() + found
        return [
            None if grad_x is None else dense(grad_x, x.dtype),
            None if grad_basis is None else dense(grad_basis, basis.dtype),
            grad_y,
        ]

    def _chunk_rows(self, rows: int, features: int) -> int:
        fewest, most = self.feature_chunk_rows
        if rows <= most and rows * features <= self.most_kept_features:
            return rows
        size = min(max(self.feature_chunk // max(features, 1), fewest), most)
        # 16 rows more than a power of two keep the features' rows apart in the cache.
        return size // 32 * 32 + 16

    def _features(self, x: Tensor, basis: Tensor) -> Tensor:
        shape = (basis.shape[0] * basis.shape[2], x.shape[0])
        return self._forward(_FEATURES, x, basis, shape)

    def _forward(self, spec: Spec, x: Tensor, curves: Tensor, shape: Sequence[int]) -> Tensor:
        y, curves = x.new_empty(shape), curves.contiguous()
        self.launch_evaluate(self._evaluate_args(spec, x, curves, y), x, False)
        return y

    def _backward(
        self,
        spec: Spec,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        grad_x: Tensor | None,
        wanted: WantedGradients,
    ) -> Tensor | None:
        """Fills grad_x, and returns the gradient of the curves."""
        curves = curves.contiguous()
        grad_curves = torch.empty_like(curves) if wanted.curves else None
        args = self._evaluate_args(spec, x, curves, grad, grad_x, grad_curves, wanted.kernel)
        self.launch_evaluate(args, x, True)
        return grad_curves

    def _solve_args(
        self, neurons: Neurons, spec: Spec, curves: Tensor, bias: int, grads: Sequence[int]
    ) -> "native.SolveArgs":
        inputs, _, outputs = curves.shape
        parameters = [*map(_strided, neurons)]
        if spec.layout == "tied":
            parameters[1] = (0, 0, 0, 0)  # The solve then takes the rows of the identity.
        if spec.kernel == "cauchy":
            parameters[3] = (0, 0, 0, 0)
        return native.SolveArgs(
            self._dtypes[curves.dtype],
            outputs,
            inputs,
            point_count(curves),
            spec.mean == "linear",
            spec.gain,
            parameters,
            bias,
            curves.data_ptr(),
            grads,
        )

    def _evaluate_args(
        self,
        spec: Spec,
        x: Tensor,
        curves: Tensor,
        y: Tensor | None,
        grad_x: Tensor | None = None,
        grad_curves: Tensor | None = None,
        kernel_grads: bool = False,
    ) -> "native.EvaluateArgs":
        inputs, _, outputs = curves.shape
        inner = x.shape[2] if spec.layout == "channels" else 1
        return native.EvaluateArgs(
            self._dtypes[x.dtype],
            self._layouts[spec.layout],
            self._methods[spec.method],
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
            spec.kernel == "cauchy",
        )

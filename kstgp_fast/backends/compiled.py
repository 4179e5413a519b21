"""A backend over the extension's kernels: it allocates the results and fills csrc/args.h."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.curves import Grads, Spec, WantedGradients, curves_shape, point_count
from .._core.neurons import Neurons
from .base import Backend, empty_gradients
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


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


class CompiledBackend(Backend):
    def __init__(self) -> None:
        self._dtypes = {torch.float32: native.Dtype.float32, torch.float64: native.Dtype.float64}
        self._layouts = dict(native.Layout.__members__)
        self._methods = dict(native.Method.__members__)
        self._bases = dict(native.Base.__members__)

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
        grads = empty_gradients(grad_curves, wanted)
        grad_curves = grad_curves.contiguous()
        args = self._solve_args(neurons, spec, grad_curves, 0, [*map(address, grads)])
        self.launch_solve(args, neurons, True)
        return grads

    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        dense_x = self.readable(x, curves.dtype)
        shape = x.shape if spec.layout == "channels" else (x.shape[0], curves.shape[2])
        y = self._forward(spec, dense_x, curves, shape, factors)
        return y if y.dtype is x.dtype else y.to(x.dtype)

    def evaluate_backward(
        self,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        grad, dense_x = self.readable(grad, curves.dtype), self.readable(x, curves.dtype)
        grad_x = torch.empty_like(dense_x) if wanted.x else None
        grad_curves = self._backward(spec, grad, dense_x, curves, grad_x, wanted, factors)
        if grad_x is not None and grad_x.dtype != x.dtype:
            grad_x = grad_x.to(x.dtype)
        return [grad_x, grad_curves]

    def _forward(
        self,
        spec: Spec,
        x: Tensor,
        curves: Tensor,
        shape: Sequence[int],
        factors: Tensor | None = None,
    ) -> Tensor:
        y, curves = x.new_empty(*shape), curves.contiguous()  # torch reads a tuple more slowly.
        factors = None if factors is None else factors.contiguous()
        self.launch_evaluate(self._evaluate_args(spec, x, curves, y, factors=factors), x, False)
        return y

    def _backward(
        self,
        spec: Spec,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        grad_x: Tensor | None,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Tensor | None:
        """Fills grad_x, and returns the gradient of the curves."""
        curves = curves.contiguous()
        grad_curves = torch.empty_like(curves) if wanted.curves else None
        factors = None if factors is None else factors.contiguous()
        args = self._evaluate_args(
            spec, x, curves, grad, grad_x, grad_curves, wanted.kernel, factors
        )
        self.launch_evaluate(args, x, True)
        return grad_curves

    def _solve_args(
        self, neurons: Neurons, spec: Spec, curves: Tensor, bias: int, grads: Sequence[int]
    ) -> "native.SolveArgs":
        inputs, _, outputs = curves.shape
        parameters = [*map(_strided, neurons)]
        if spec.layout == "tied":
            parameters[1] = (0, 0, 0, 0)  # The solve then takes the rows of the identity.
        if spec.kernel.is_rational:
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
        factors: Tensor | None = None,
    ) -> "native.EvaluateArgs":
        inputs, _, outputs = curves.shape
        rows, inner = x.shape[0], x.shape[2] if spec.layout == "channels" else 1
        if spec.members:  # The sizes are then one member's.
            _, rows, inputs = x.shape
        return native.EvaluateArgs(
            self._dtypes[x.dtype],
            self._layouts[spec.layout],
            self._methods[spec.method],
            rows * inner,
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
            spec.kernel.is_rational,
            spec.order,
            address(factors),
            self._bases[spec.base],
        )

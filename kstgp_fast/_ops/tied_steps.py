"""A tied layer's steps as differentiable calls: its features, and torch's product.

A physics-informed loss differentiates along x alone, many times in a step. Where the kernels fuse
the features' derivatives with the product, those calls take the two operators here, which store no
features. The gradient of each along x and its last operand is a call of one of the two.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._core import checks, torch_private
from .._core.curves import MAX_ORDER, MEANS, Grads, Kept, Spec, WantedGradients, curves_shape
from .._core.kernels import KERNELS
from ..backends.base import Backend
from ..backends.tied_product import TiedProduct
from . import dispatch
from .family import FamilySteps
from .operator import Operator, Plan
from .registration import register

_X_ALONE = WantedGradients(x=True, curves=False, kernel=False, control_y=False)


class TiedOperands(NamedTuple):
    """All have the basis's dtype."""

    x: Tensor
    basis: Tensor
    coefficients: Tensor
    weights: Tensor  # They are like x for TiedValues, and like the output for TiedInputGradient.


class TiedOptions(NamedTuple):
    mean: str
    kernel: str
    order: int


class _TiedDerivative(Operator):
    """With f a tied layer's curves, it sums ``weights`` times their derivatives of some order."""

    Operands, Options = TiedOperands, TiedOptions
    parameter_operands = (1, 2)
    sums_over_inputs: bool

    def check(self, operands: TiedOperands, options: TiedOptions) -> Plan:
        checks.option("mean", options.mean, MEANS)
        checks.option("kernel", options.kernel, KERNELS)
        checks.integer("the order of a derivative", options.order, 1, MAX_ORDER)
        x, basis, coefficients, _ = operands
        inputs, _, points = checks.solved_curves(basis)
        rows, outputs = (tensor.shape[0] if tensor.dim() else 0 for tensor in (x, coefficients))
        shape, sides = (outputs, inputs, points), [(rows, inputs), (rows, outputs)]
        of_weights, of_result = sides if self.sums_over_inputs else sides[::-1]
        shapes = ((rows, inputs), curves_shape(shape, "tied"), shape, of_weights)
        for name, tensor, expected in zip(operands._fields, operands, shapes, strict=True):
            checks.exact_tensor(name, tensor, expected, basis.dtype, basis.device)
        kernel = KERNELS[options.kernel]
        spec = Spec("tied", options.mean, "exact", 1.0, kernel=kernel, order=options.order)
        return Plan(spec, of_result)

    def forward(self, backend: Backend, operands: TiedOperands, plan: Plan) -> tuple[Tensor, Kept]:
        return _derivative(backend, operands, plan.spec, self.sums_over_inputs), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: TiedOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        x, basis, coefficients, weights = operands
        grad_y, factors = (grad, weights) if self.sums_over_inputs else (weights, grad)
        grads: Grads = [None] * 3
        if any(wanted[:3]):
            asked = WantedGradients(wanted[0], wanted[1], False, wanted[2])
            grads = backend.tied_derivative_backward(
                grad_y, x, basis, coefficients, plan.spec, asked, factors
            )
        if grads[0] is not None:
            grads[0] = factors * grads[0]
        if not wanted[3]:
            return [*grads, None]
        swapped = operands._replace(weights=grad)
        return [*grads, _derivative(backend, swapped, plan.spec, not self.sums_over_inputs)]

    def steps(self, backend: Backend) -> Backend:
        return TiedSteps(backend)


def _derivative(
    backend: Backend, operands: TiedOperands, spec: Spec, sums_over_inputs: bool
) -> Tensor:
    x, basis, coefficients, weights = operands
    if sums_over_inputs:
        return backend.tied_derivative(x, basis, coefficients, spec, weights)
    lower = spec._replace(order=spec.order - 1)
    found = backend.tied_derivative_backward(weights, x, basis, coefficients, lower, _X_ALONE)[0]
    assert found is not None
    return found


class TiedValues(_TiedDerivative):
    """``y[r, o] = sum_i weights[r, i] f_io^(m)(x[r, i])``."""

    name, sums_over_inputs = "tied_values", True


class TiedInputGradient(_TiedDerivative):
    """``result[r, i] = sum_o weights[r, o] f_io^(m)(x[r, i])``."""

    name, sums_over_inputs = "tied_input_gradient", False


TIED_VALUES = register(TiedValues())
TIED_INPUT_GRADIENT = register(TiedInputGradient())


class TiedSteps(FamilySteps):
    def _fuses(self, *tensors: Tensor) -> bool:
        return self.kernels.fuses_tied_derivatives and not torch_private.in_transform(tensors)

    def _fused(self, operator: Operator, spec: Spec, order: int, *tensors: Tensor) -> Tensor:
        options = TiedOptions(spec.mean, spec.kernel.name, order)
        return dispatch.call(operator, TiedOperands(*tensors), options, backend=self.kernels)

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        product = TiedProduct.for_rows(x.shape[0], basis, control_y, spec)
        return product.output(self.features, x, bias, spec, basis.dtype)

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        return self.tied_derivative_backward(grad, x, basis, control_y, spec, wanted)

    def tied_derivative(
        self, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec, factors: Tensor
    ) -> Tensor:
        if self._fuses(x, basis, control_y, factors):
            return self._fused(TIED_VALUES, spec, spec.order, x, basis, control_y, factors)
        return super().tied_derivative(x, basis, control_y, spec, factors)

    def tied_derivative_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        if wanted != _X_ALONE or not self._fuses(grad, x, basis, control_y):
            return super().tied_derivative_backward(
                grad, x, basis, control_y, spec, wanted, factors
            )
        tensors = x.to(basis.dtype), basis, control_y, grad.to(basis.dtype)
        grad_x = self._fused(TIED_INPUT_GRADIENT, spec, spec.order + 1, *tensors)
        return [grad_x.to(x.dtype), None, None]

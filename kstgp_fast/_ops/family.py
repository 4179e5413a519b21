"""Three operators over solved curves. The gradient of each is a call of the other two.

With f the curves and m the order, they are the gradients for g, v and the curves of

    sum over r, i and o of g[r, o] v[r, i] f_io^(m)(x[r, i]),

whose gradient for x is v times that for v at order m + 1. Changing the curves adds two more curves
(`Rules.along`). The kernel's settings count as constants, so where those are differentiated,
callers take the formulas. In the "channels" layout g and x have one shape, and g stands for v too.
In the "features" layout g is ``(i, o, r)``, and an input's curves have the first one's centres.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import MAX_ORDER, MAX_POINTS, METHODS, Grads, Kept, Spec, WantedGradients
from .._core.kernels import KERNELS
from ..backends.base import Backend
from ..backends.reference import ReferenceBackend
from . import batching, dispatch
from .family_rules import Rules, product
from .operator import Batch, Operator, Plan, Tensors
from .registration import register


class FamilyOptions(NamedTuple):
    layout: str
    method: str
    kernel: str
    order: int


class ValuesOperands(NamedTuple):
    """In the shapes that backends take, and all of the curves' dtype."""

    x: Tensor
    curves: Tensor
    factors: Tensor | None


class InputGradientOperands(NamedTuple):
    x: Tensor
    curves: Tensor
    grad_y: Tensor


class CurveGradientOperands(NamedTuple):
    x: Tensor
    curves: Tensor
    grad_y: Tensor
    factors: Tensor | None


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


class _Member(Operator):
    Options = FamilyOptions
    has_steps_in_forward_mode = False

    def checked_spec(
        self, operands: Any, options: FamilyOptions, least_order: int = 0
    ) -> tuple[Spec, tuple[int, ...]]:
        """The call's spec, and the shape of the curves' values."""
        checks.option("layout", options.layout, ("summed", "channels", "features"))
        checks.option("method", options.method, METHODS)
        checks.option("kernel", options.kernel, KERNELS)
        checks.integer("the order of a derivative", options.order, least_order, MAX_ORDER)
        x, curves = operands[:2]
        inputs, outputs, _ = checks.solved_curves(curves)
        is_matrix = options.layout != "channels"
        checks.float_tensor("x", x)
        if x.dim() != (2 if is_matrix else 3) or not (is_matrix or inputs == 1):
            raise ValueError(
                f"x of shape {tuple(x.shape)} and {inputs} inputs do not fit {options.layout}"
            )
        x_shape = (x.shape[0], inputs if is_matrix else outputs, *x.shape[2:])
        y_shape = (x.shape[0], outputs, *x.shape[2:])
        if options.layout == "features":
            checks.integer("the number of features", outputs, 1, MAX_POINTS)
            y_shape = (inputs, outputs, x.shape[0])
        for name, tensor in zip(operands._fields, operands, strict=True):
            if tensor is not None and name != "curves":
                shape = y_shape if name == "grad_y" else x_shape
                checks.exact_tensor(name, tensor, shape, curves.dtype, curves.device)
        if getattr(operands, "factors", None) is not None and not (is_matrix and options.order):
            raise ValueError("factors go only with a matrix x and an order above 0")
        spec = Spec(
            options.layout,
            "zero",
            options.method,
            1.0,
            kernel=KERNELS[options.kernel],
            order=options.order,
        )
        return spec, y_shape

    def steps(self, backend: Backend) -> Backend:
        return FamilySteps(backend)

    def vmap(self, call: dispatch.ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
        if call.options.layout == "features":
            rule = batching.over_inputs if batch.flags[1] else batching.over_feature_rows
            return rule(call, operands, batch)
        if not batch.flags[1]:
            return batching.over_rows(call, operands, batch)
        is_summed = call.options.layout == "summed"
        return None if is_summed else batching.over_channels(call, operands, batch, 1)


class Values(_Member):
    """``y[r, o] = sum_i factors[r, i] f_io^(m)(x[r, i])``."""

    name = "curve_values"
    Operands = ValuesOperands

    def check(self, operands: ValuesOperands, options: FamilyOptions) -> Plan:
        return Plan(*self.checked_spec(operands, options))

    def forward(
        self, backend: Backend, operands: ValuesOperands, plan: Plan
    ) -> tuple[Tensor, Kept]:
        x, curves, factors = operands
        return Rules(backend, x, plan.spec).values(curves, plan.spec.order, factors), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: ValuesOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        (x, curves, factors), order = operands, plan.spec.order
        rules = Rules(backend, x, plan.spec)
        grad_factors = rules.input_gradient(curves, order, grad) if wanted[2] else None
        return [*rules.gradients(curves, order, grad, factors, wanted), grad_factors]

    def tangent(
        self, backend: Backend, operands: ValuesOperands, tangents: Tensors, plan: Plan
    ) -> Tensor:
        (x, curves, factors), (of_x, of_curves, of_factors) = operands, tangents
        rules, order, terms = Rules(backend, x, plan.spec), plan.spec.order, []
        if of_x is not None:
            terms.append(rules.values(curves, order + 1, product(factors, of_x)))
        if of_curves is not None:
            terms += [rules.values(*part, factors) for part in rules.along(curves, of_curves)]
        if of_factors is not None:
            terms.append(rules.values(curves, order, of_factors))
        return _sum(terms)


class InputGradient(_Member):
    """``result[r, i] = sum_o grad_y[r, o] f_io^(m)(x[r, i])``, for an order above 0."""

    name = "curve_input_gradient"
    Operands = InputGradientOperands

    def check(self, operands: InputGradientOperands, options: FamilyOptions) -> Plan:
        return Plan(self.checked_spec(operands, options, 1)[0], tuple(operands.x.shape))

    def forward(
        self, backend: Backend, operands: InputGradientOperands, plan: Plan
    ) -> tuple[Tensor, Kept]:
        x, curves, grad_y = operands
        return Rules(backend, x, plan.spec).input_gradient(curves, plan.spec.order, grad_y), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: InputGradientOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        (x, curves, grad_y), order = operands, plan.spec.order
        rules = Rules(backend, x, plan.spec)
        of_grad_y = rules.values(curves, order, grad) if wanted[2] else None
        return [*rules.gradients(curves, order, grad_y, grad, wanted), of_grad_y]

    def tangent(
        self, backend: Backend, operands: InputGradientOperands, tangents: Tensors, plan: Plan
    ) -> Tensor:
        (x, curves, grad_y), (of_x, of_curves, of_grad_y) = operands, tangents
        rules, order, terms = Rules(backend, x, plan.spec), plan.spec.order, []
        if of_x is not None:
            terms.append(of_x * rules.input_gradient(curves, order + 1, grad_y))
        if of_curves is not None:
            terms += [
                rules.input_gradient(*part, grad_y) for part in rules.along(curves, of_curves)
            ]
        if of_grad_y is not None:
            terms.append(rules.input_gradient(curves, order, of_grad_y))
        return _sum(terms)


class CurveGradient(_Member):
    """The curves' gradient, for `Values` with the incoming gradient grad_y."""

    name = "curve_gradient"
    Operands = CurveGradientOperands

    def check(self, operands: CurveGradientOperands, options: FamilyOptions) -> Plan:
        return Plan(self.checked_spec(operands, options)[0], tuple(operands.curves.shape))

    def forward(
        self, backend: Backend, operands: CurveGradientOperands, plan: Plan
    ) -> tuple[Tensor, Kept]:
        x, curves, grad_y, factors = operands
        rules = Rules(backend, x, plan.spec)
        return rules.curve_gradient(curves, plan.spec.order, grad_y, factors), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: CurveGradientOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        x, curves, grad_y, factors = operands
        rules = Rules(backend, x, plan.spec)
        parts = rules.along(curves, grad) if any(wanted[2:]) else []
        return [
            *rules.gradients_along(curves, grad, grad_y, factors, wanted),
            _sum([rules.values(*part, factors) for part in parts]) if wanted[2] else None,
            _sum([rules.input_gradient(*part, grad_y) for part in parts]) if wanted[3] else None,
        ]

    def tangent(
        self, backend: Backend, operands: CurveGradientOperands, tangents: Tensors, plan: Plan
    ) -> Tensor:
        (x, curves, grad_y, factors), (of_x, of_curves, of_grad_y, of_factors) = operands, tangents
        rules, order, terms = Rules(backend, x, plan.spec), plan.spec.order, []
        if of_x is not None:
            terms.append(rules.curve_gradient(curves, order + 1, grad_y, product(factors, of_x)))
        if of_curves is not None:  # A Hessian is symmetric, so the backward rule serves.
            found = rules.gradients_along(curves, of_curves, grad_y, factors, (False, True))[1]
            assert found is not None
            terms.append(found)
        if of_grad_y is not None:
            terms.append(rules.curve_gradient(curves, order, of_grad_y, factors))
        if of_factors is not None:
            terms.append(rules.curve_gradient(curves, order, grad_y, of_factors))
        return _sum(terms)

    def vmap(self, call: dispatch.ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
        if call.options.layout == "channels":
            return batching.over_channels(call, operands, batch, 2)
        if call.options.layout == "features":
            return batching.over_inputs(call, operands, batch)
        return batching.over_neurons(call, operands, batch)


VALUES = register(Values())
INPUT_GRADIENT = register(InputGradient())
CURVE_GRADIENT = register(CurveGradient())


class FamilySteps(ReferenceBackend):
    """The formulas, except that the family runs the evaluating steps on a backend's kernels."""

    def __init__(self, kernels: Backend) -> None:
        self.kernels = kernels

    def _call(self, operator: Operator, spec: Spec, order: int, *tensors: Tensor | None) -> Tensor:
        options = FamilyOptions(spec.layout, spec.method, spec.kernel.name, order)
        return dispatch.call(operator, operator.Operands(*tensors), options, backend=self.kernels)

    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        return self._call(VALUES, spec, spec.order, x.to(curves.dtype), curves, factors).to(x.dtype)

    def evaluate_backward(
        self,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        tensors, order = (x.to(curves.dtype), curves, grad.to(curves.dtype)), spec.order
        return [
            self._call(INPUT_GRADIENT, spec, order + 1, *tensors).to(x.dtype) if wanted.x else None,
            self._call(CURVE_GRADIENT, spec, order, *tensors, factors) if wanted.curves else None,
        ]

    def features(
        self, x: Tensor, basis: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        return self.evaluate(x, basis, spec._replace(layout="features"), factors)

    def features_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        own = spec._replace(layout="features")
        return self.evaluate_backward(grad, x, basis, own, wanted, factors)

"""The formulas in torch as a backend: for any device, in chunks, differentiable to any order."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import bases, checks, formulas
from .._core.chunking import Formula, Tensors
from .._core.curves import LEVEL, Grads, Kept, Solved, Spec, WantedGradients, point_count
from .._core.neurons import Neurons, Parameters
from .base import Backend, cardinal_neurons


def _solve_formula(neurons: Neurons, spec: Spec) -> Formula:
    def solve(*tensors: Tensor) -> Tensors:
        wide = (tensor.to(formulas.solve_dtype(tensor)) for tensor in tensors)
        return (formulas.solve(*wide, mean=spec.mean, gain=spec.gain).to(tensors[1].dtype),)

    points = neurons.control_y.shape[-1]
    return Formula(solve, ("oi.", "oi.", "oi", "oi", "oi"), ("i.o",), 2 * points * points)


def _derivative_formula(layout: str, curves: Tensor, order: int) -> Formula:
    """It takes x, the curves and factors like x."""

    def channels(x: Tensor, curves: Tensor, factors: Tensor) -> Tensors:
        rows = x.transpose(0, 1).flatten(1)[None]
        found = formulas.curve_derivatives(rows, curves, order)[0]
        # The vmap of is_grads_batched has no rule for unflatten.
        return (factors * found.reshape(x.transpose(0, 1).shape).transpose(0, 1),)

    def summed(x: Tensor, curves: Tensor, factors: Tensor) -> Tensors:
        found = formulas.curve_derivatives(x.t().contiguous()[:, None], curves, order)
        return ((found * factors.t()[:, None]).sum(0).t(),)

    if layout == "channels":
        return Formula(channels, ("aob", "..o", "aob"), ("aob",), point_count(curves))
    return Formula(summed, ("ri", "i.o", "ri"), ("ro",), point_count(curves))


def _x_gradient(grad: Tensor, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
    """Written out, this gradient is far cheaper to differentiate again than autograd's."""

    def summed(x: Tensor, curves: Tensor, grad: Tensor) -> Tensors:
        found = formulas.curve_derivatives(x.t().contiguous()[:, None], curves, spec.order + 1)
        return ((found * grad.t()).sum(1).t(),)

    formula = Formula(summed, ("ri", "i.o", "ro"), ("ri",), point_count(curves))
    if spec.layout == "channels":
        formula = _derivative_formula(spec.layout, curves, spec.order + 1)
    (found,) = formula(x.to(curves.dtype), curves, grad.to(curves.dtype))
    return found.to(x.dtype).contiguous()


def _tied(x: Tensor, basis: Tensor, control_y: Tensor) -> Tensors:
    features = formulas.evaluate("tied", x, basis)
    return ((features[:, None] * control_y).sum((2, 3)),)  # Autocast would round a matmul.


def _evaluate_formula(layout: str, curves: Tensor) -> Formula:
    points = point_count(curves)
    if layout == "tied":
        return Formula(_tied, ("ri", "i..", "oi."), ("ro",), points * points)
    inputs, output = (("aob", "..o"), "aob") if layout == "channels" else (("ri", "i.o"), "ro")
    return Formula(lambda *pair: (formulas.evaluate(layout, *pair),), inputs, (output,), points)


def _forward(layout: str, x: Tensor, curves: Tensor, *others: Tensor) -> Tensor:
    return _evaluate_formula(layout, curves)(x.to(curves.dtype), curves, *others)[0]


def _backward(layout: str, grad: Tensor, operands: Tensors, wanted: Sequence[bool]) -> Grads:
    x, curves, *others = operands
    grads = _evaluate_formula(layout, curves).gradients(
        (x.to(curves.dtype), curves, *others), (grad.to(curves.dtype),), wanted
    )
    return [
        None if found is None else found.to(like.dtype).contiguous()
        for found, like in zip(grads, operands, strict=True)
    ]


def _needs_float64(neurons: Neurons, kernel_is_wanted: bool = False) -> bool:
    """Whether the kernel is differentiated in float32, where autograd's terms cancel.

    They do so for a large alpha, and for a tied layer over a wide domain.
    """
    if neurons.control_y.dtype == formulas.solve_dtype(neurons.control_y):
        return False
    return kernel_is_wanted or any(
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in neurons[2:]
    )


def with_bias(curves: Tensor, bias: Tensor | None) -> Tensor:
    """Adds the bias to the first input's levels."""
    if bias is None:
        return curves
    # This is not in place: under vmap the bias can have a batch dimension that the curves lack.
    inputs, fields, _ = curves.shape
    padding = (0, 0, LEVEL, fields - LEVEL - 1, 0, inputs - 1)
    return curves + torch.nn.functional.pad(bias[None, None], padding)


class ReferenceBackend(Backend):
    name = "reference"

    def describe(self) -> str:
        return "plain torch, in chunks"

    def solve(self, neurons: Neurons, spec: Spec, bias: Tensor | None = None) -> Tensor:
        checks.readable_kernel_values(*neurons[2:])
        neurons = cardinal_neurons(neurons, spec)
        (curves,) = _solve_formula(neurons, spec)(*neurons.expanded())
        return with_bias(curves, bias)

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        neurons = cardinal_neurons(neurons, spec)
        grads = _solve_formula(neurons, spec).gradients(neurons.expanded(), (grad_curves,), wanted)
        return [None if grad is None else grad.contiguous() for grad in grads]

    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        if not spec.order:
            return _forward(spec.layout, x, curves).to(x.dtype).contiguous()
        formula = _derivative_formula(spec.layout, curves, spec.order)
        return formula(x, curves, torch.ones_like(x) if factors is None else factors)[
            0
        ].contiguous()

    def evaluate_backward(
        self,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        if wanted.curves and not spec.order:
            return _backward(spec.layout, grad, (x, curves), (wanted.x, True))
        grad_x = _x_gradient(grad, x, curves, spec) if wanted.x else None
        if not wanted.curves:
            return [grad_x, None]
        formula = _derivative_formula(spec.layout, curves, spec.order)
        operands = x, curves, torch.ones_like(x) if factors is None else factors
        grad_curves = formula.gradients(operands, (grad,), (False, True, False))[1]
        assert grad_curves is not None
        return [grad_x, grad_curves.contiguous()]

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        y = _forward("tied", x, basis, control_y)
        return (y if bias is None else y + bias).to(x.dtype).contiguous()

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        flags = (wanted.x, wanted.curves, wanted.control_y)
        return _backward("tied", grad, (x, basis, control_y), flags)

    # The base is added here and not in `evaluate`, so that subclasses with other steps have it too.
    def apply(self, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
        if spec.base == "none":
            return super().apply(x, solved, spec)
        wide = x.to(solved.curves.dtype)
        y = super().apply(bases.zero_at_infinity(wide, wide), solved, spec._replace(base="none"))
        y = bases.zero_at_infinity(y, wide)
        return (y + bases.FUNCTIONS[spec.base](wide)).to(x.dtype).contiguous()

    def apply_backward(
        self, grad: Tensor, x: Tensor, solved: Solved, spec: Spec, wanted: WantedGradients
    ) -> Grads:
        if spec.base == "none":
            return super().apply_backward(grad, x, solved, spec, wanted)
        grad, wide = grad.to(solved.curves.dtype), x.to(solved.curves.dtype)
        own_grad, own_x = (bases.zero_at_infinity(tensor, wide) for tensor in (grad, wide))
        grads = super().apply_backward(own_grad, own_x, solved, spec._replace(base="none"), wanted)
        if grads[0] is not None:
            grads[0] = (grads[0] + grad * bases.slope(spec.base, wide)).to(x.dtype).contiguous()
        return grads

    def forward(
        self, x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Kept]:
        neurons = Neurons.of(parameters)
        if not _needs_float64(neurons):
            return super().forward(x, neurons, bias, spec)
        wide = Neurons(*[tensor.double() for tensor in neurons])
        return super().forward(x, wide, None if bias is None else bias.double(), spec)[0], Kept()

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Parameters,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        neurons = Neurons.of(parameters)
        if not _needs_float64(neurons, any(wanted[3:6])):
            return super().backward(grad, x, neurons, kept, spec, wanted)
        wide = Neurons(*[tensor.double() for tensor in neurons])
        grad_x, *others = super().backward(grad, x, wide, Kept(), spec, wanted)
        return [grad_x, *[None if found is None else found.float() for found in others]]


REFERENCE = ReferenceBackend()

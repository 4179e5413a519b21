"""The formulas in plain torch: any device, in chunks, and differentiable to any order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import checks, formulas, torch_private
from .._core.chunking import Formula, Tensors
from .._core.curves import LEVEL, Neurons, Spec, point_count
from .base import Backend, Grads, Needs


def check_kernel_values(*kernel: Tensor) -> None:
    """Raises for an invalid lengthscale, alpha or noise, where reading them costs nothing."""
    if kernel[0].device.type == "cpu" and torch_private.is_untraced(*kernel):
        checks.kernel_values(*map(torch_private.unwrapped, kernel))


def _solve_formula(neurons: Neurons, spec: Spec) -> Formula:
    def solve(*tensors: Tensor) -> Tensors:
        return (formulas.solve(*tensors, mean=spec.mean, gain=spec.gain),)

    points = neurons.control_y.shape[-1]
    return Formula(solve, ("oi.", "oi.", "oi", "oi", "oi"), ("i.o",), 2 * points * points)


def _summed(x: Tensor, curves: Tensor) -> Tensors:
    return (formulas.curve_values(x[..., None], curves).sum(1),)


def _summed_x_gradient(grad: Tensor, x: Tensor, curves: Tensor) -> Tensors:
    return ((formulas.curve_slopes(x, curves) * grad.t()).sum(1).t(),)


def _channels(x: Tensor, curves: Tensor) -> Tensors:
    return (formulas.curve_values(x.mT[..., None, :], curves)[..., 0, :].mT,)


def _tied(x: Tensor, basis: Tensor, control_y: Tensor) -> Tensors:
    features = formulas.curve_values(x[..., None], basis, shared_kernel=True)
    return ((features[:, None] * control_y).sum((2, 3)),)  # Autocast would round a matmul.


def _evaluate_formula(layout: str, curves: Tensor) -> Formula:
    points = point_count(curves)
    if layout == "channels":
        return Formula(_channels, ("aob", "..o"), ("aob",), points)
    if layout == "tied":
        return Formula(_tied, ("ri", "i..", "oi."), ("ro",), points * points)
    return Formula(_summed, ("ri", "i.o"), ("ro",), points)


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


class ReferenceBackend(Backend):
    name = "reference"

    def describe(self) -> str:
        return "plain torch, in chunks"

    def solve(self, neurons: Neurons, spec: Spec) -> Tensor:
        check_kernel_values(*neurons[2:])
        return _solve_formula(neurons, spec)(*neurons.expanded())[0]

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        grads = _solve_formula(neurons, spec).gradients(neurons.expanded(), (grad_curves,), wanted)
        return [None if grad is None else grad.contiguous() for grad in grads]

    def add_bias(self, curves: Tensor, bias: Tensor) -> Tensor:
        # Not in place: under vmap the bias can have a batch dimension that the curves lack.
        inputs, fields, _ = curves.shape
        padding = (0, 0, LEVEL, fields - LEVEL - 1, 0, inputs - 1)
        return curves + torch.nn.functional.pad(bias[None, None], padding)

    def evaluate(self, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        return _forward(spec.layout, x, curves).to(x.dtype).contiguous()

    def evaluate_backward(
        self, grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, needs: Needs
    ) -> Grads:
        if spec.layout == "summed" and needs.x and not needs.curves:
            # Written out, it is far cheaper to differentiate again than autograd's.
            formula = Formula(_summed_x_gradient, ("ro", "ri", "i.o"), ("ri",), point_count(curves))
            (found,) = formula(grad.to(curves.dtype), x.to(curves.dtype), curves)
            return [found.to(x.dtype).contiguous(), None]
        return _backward(spec.layout, grad, (x, curves), (needs.x, needs.curves))

    def tied(self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None) -> Tensor:
        y = _forward("tied", x, basis, control_y)
        return (y if bias is None else y + bias).to(x.dtype).contiguous()

    def tied_backward(
        self, grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, needs: Needs
    ) -> Grads:
        wanted = (needs.x, needs.curves, needs.control_y)
        return _backward("tied", grad, (x, basis, control_y), wanted)


REFERENCE = ReferenceBackend()

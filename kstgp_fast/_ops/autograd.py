"""Routes a layer so that every kind of differentiation gets all of its terms.

=================================  ====================================================
ordinary tensors                   a plain Function that calls the backend directly
compile, export, make_fx, meta     the operators of ops.py, with the same backward
torch.func, forward mode           the reference formulas
a backward with create_graph=True  the reference formulas
=================================  ====================================================
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import backward, torch_private
from .._core.curves import Neurons, Spec
from ..backends import backend_for, using
from ..backends.base import Grads
from ..backends.reference import REFERENCE
from . import ops, steps


def layer(x: Tensor, neurons: Neurons, bias: Tensor | None, spec: Spec) -> Tensor:
    """The output for checked operands."""
    y: Tensor
    if torch_private.in_transform():
        y = REFERENCE.forward(x, neurons, bias, spec)[0]
    elif not torch_private.is_untraced(x, *neurons, bias):
        y = ops.layer(x, *neurons, bias, *spec)[0]
    elif torch.is_grad_enabled():
        y = _Layer.apply(x, *neurons, bias, spec)
    else:
        y = backend_for(x.device).forward(x, neurons, bias, spec)[0]
    return y


def layer_gradients(ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> Grads:
    """Of x, the five parameters and the bias, which `saved` holds after the curves."""
    curves, x, *parameters, bias = saved
    grad = grad.resolve_neg()
    neurons, spec, wanted = Neurons._make(parameters), ctx.spec, ctx.needs_input_grad[:7]
    route = backward.route(grad)
    if route == "formulas":
        return _differentiable_gradients(ctx, grad, x, neurons)
    if route == "kernels" and ctx.backend is not None:
        grads: Grads = ctx.backend.backward(grad, x, neurons, curves, spec, wanted)
        return grads
    found = ops.layer_backward(grad, curves, wanted, x, *neurons, bias, *spec)
    return backward.with_gaps(found, wanted)


def _differentiable_gradients(ctx: Any, grad: Tensor, x: Tensor, neurons: Neurons) -> Grads:
    spec, wanted = ctx.spec, ctx.needs_input_grad[:7]
    if ctx.backend is None or torch_private.in_transform() or not torch_private.is_untraced(grad):
        curves = REFERENCE.solve_layer(neurons, None, spec)
    else:
        # A physics-informed loss asks for x's gradient alone, several times in each step.
        wanted = torch_private.gradients_in_use(ctx, wanted)
        with using(ctx.backend):
            curves = steps.solve(*neurons, spec.layout, spec.mean, spec.gain)
    return REFERENCE.backward(grad, x, neurons, curves, spec, wanted)


class _Layer(torch.autograd.Function):
    # No setup_context: a Function that has one costs three times as much to call.
    @staticmethod
    def forward(ctx: Any, x: Tensor, *operands: Any) -> Tensor:
        *parameters, bias, ctx.spec = operands
        ctx.backend = backend = backend_for(x.device)
        y, curves = backend.forward(x, Neurons._make(parameters), bias, ctx.spec)
        backward.save(ctx, curves, x, *parameters, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *layer_gradients(ctx, backward.saved(ctx), grad), None


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.spec, ctx.backend = Spec._make(inputs[7:]), None
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    backward.save(ctx, output[1], *inputs[:7])


def _operator_backward(
    ctx: Any, grad: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    grads = [None] * 7 if grad is None else layer_gradients(ctx, backward.saved(ctx), grad)
    return *grads, *[None] * len(Spec._fields)


torch.library.register_autograd(ops.layer, _operator_backward, setup_context=_save_for_operator)

"""Carries a value and its first two derivatives along each input of a model through one layer.

For an output ``y = sum_i f_i(x_i)``, and primes for derivatives along one of the model's inputs::

    y' = sum_i f_i'(x_i) x_i'        y'' = sum_i f_i'(x_i) x_i'' + f_i''(x_i) x_i'^2

Each term is a differentiable call of the features or of the derivative family.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import bases, formulas, wrappers
from .._core.curves import Spec
from .._core.neurons import Neurons, Parameters
from ..backends.base import Backend
from ..backends.members import each_curve
from . import dispatch
from .layer import LAYER, LayerOperands, LayerOptions, arranged_parameters


class Jet(NamedTuple):
    """The derivatives are ``(model's inputs, rows, width)``.

    Until a layer mixes the inputs, each variable depends on its own input alone. They are then
    ``(rows, width)``, and before any layer they are None, which stands for 1 and 0.
    """

    value: Tensor  # (rows, width)
    first: Tensor | None = None
    second: Tensor | None = None

    @property
    def is_mixed(self) -> bool:
        return self.first is not None and self.first.dim() == 3

    def through(self, value: Tensor, slope: Tensor, bend: Tensor) -> "Jet":
        """The chain rule, for a function with these two derivatives that acts on each element."""
        if self.first is None or self.second is None:
            return Jet(value, slope, bend)
        first = slope * self.first
        return Jet(value, first, torch.addcmul(slope * self.second, bend * self.first, self.first))

    def through_each(self, value: Tensor, slopes: Tensor, bends: Tensor) -> "Jet":
        """`through` for the first layer that mixes, whose terms are ``(inputs, rows, outputs)``."""
        apart = (None if tensor is None else tensor.T[..., None] for tensor in self[1:])
        return Jet(self.value, *apart).through(value, slopes, bends)


def _solved(
    x: Tensor, parameters: Parameters, options: LayerOptions
) -> tuple[Backend, Neurons, Tensor, Spec]:
    """The differentiable steps, the layer's neurons and curves, and its spec."""
    operands = LayerOperands(x, *parameters, None)
    call = dispatch.remembered_call(LAYER, operands, options, None)
    neurons, spec = Neurons.of(arranged_parameters(operands, call.plan)[0]), call.plan.spec
    if wrappers.is_differentiated(neurons[2:]):  # In float32, the formulas' terms for them cancel.
        neurons = Neurons._make(tensor.to(formulas.solve_dtype(x)) for tensor in neurons)
    steps = call.steps(operands)
    return steps, neurons, steps.solve(neurons, spec), spec


def summed(jet: Jet, parameters: Parameters, options: LayerOptions) -> Jet:
    """A summed or tied layer, without its bias."""
    steps, neurons, curves, spec = _solved(jet.value, parameters, options)
    dtype, control_y, is_tied = jet.value.dtype, neurons.control_y, spec.layout == "tied"
    x, orders = jet.value.to(curves.dtype), [spec._replace(order=order) for order in range(3)]
    if not jet.is_mixed or len(control_y) == 1:  # The result is as large as all curves' values.
        terms = [each_curve(steps, x, curves, own) for own in orders]
        if is_tied:
            terms = [control_y.transpose(0, 1) @ features for features in terms]
        values, slopes, bends = (term.to(dtype) for term in terms)
        if not jet.is_mixed:
            return jet.through_each(values.sum(0).T, slopes.mT, bends.mT)
        apart = jet.through(*(term.squeeze(1).T for term in (values, slopes, bends)))
        return Jet._make(term.sum(-1, keepdim=True) for term in apart if term is not None)

    def derivative(order: int, factors: Tensor) -> Tensor:
        """Each of the model's inputs takes its own copy of the rows."""
        rows, weights = x.repeat(len(factors), 1), factors.flatten(0, 1).to(x.dtype)
        if is_tied:
            found = steps.tied_derivative(rows, curves, control_y, orders[order], weights)
        else:
            found = steps.evaluate(rows, curves, orders[order], weights)
        return found.to(dtype).view(*factors.shape[:2], len(control_y))

    assert jet.first is not None
    assert jet.second is not None
    value = (
        steps.tied(x, curves, control_y, None, spec) if is_tied else steps.evaluate(x, curves, spec)
    )
    first, second = derivative(1, torch.cat([jet.first, jet.second])).chunk(2)
    return Jet(value.to(dtype), first, second + derivative(2, jet.first.square()))


def channels(jet: Jet, parameters: Parameters, options: LayerOptions) -> Jet:
    """One curve for each variable, or one for them all, beside the options' base."""
    x = jet.value
    rows = x.reshape(-1, 1, 1) if len(parameters[1]) == 1 else x[..., None]
    steps, _, curves, spec = _solved(rows, parameters, options._replace(dim=1, base="none"))
    value, slope, bend = (
        steps.evaluate(rows.to(curves.dtype), curves, spec._replace(order=order))
        .view(x.shape)
        .to(x.dtype)
        for order in range(3)
    )
    if options.base != "none":
        slope_of = functools.partial(bases.slope, options.base)
        of_base = torch.func.jvp(slope_of, (x.contiguous(),), (torch.ones_like(x),))
        value, slope, bend = (
            value + bases.FUNCTIONS[options.base](x),
            slope + of_base[0],
            bend + of_base[1],
        )
    return jet.through(value, slope, bend)

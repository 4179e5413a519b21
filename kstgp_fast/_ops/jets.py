"""Carries a value and its first two derivatives along each input of a model through one layer.

For an output ``y = sum_i f_i(x_i)``, and primes for derivatives along one of the model's inputs::

    y' = sum_i f_i'(x_i) x_i'        y'' = sum_i f_i'(x_i) x_i'' + f_i''(x_i) x_i'^2

Each term is a call of the features or of the derivative family. The CPU also has one fused pass.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import bases, checks, chunking, formulas, saving, wrappers
from .._core.curves import Grads, Kept, Spec
from .._core.kernels import CAUCHY
from .._core.neurons import Neurons, Parameters
from ..backends.base import Backend
from ..backends.members import each_curve
from ..backends.reference import REFERENCE, ReferenceBackend
from . import dispatch
from .family import FamilySteps
from .layer import LAYER, LayerOperands, LayerOptions, arranged_parameters
from .operator import Call, Operator, Plan
from .registration import register

# With more outputs and rows, the family's products and tables beat the fused pass over all curves.
_MOST_FUSED_OUTPUTS, _FEWEST_TABLE_ROWS = 32, 256


class Jet(NamedTuple):
    """The terms are a value, its first derivative along each of the model's inputs, and its second.

    Until a layer mixes the inputs, each variable depends on its own alone, and has three terms.
    """

    terms: Tensor  # (terms, variables, rows). With the rows last, loops stay long in narrow layers.
    is_mixed: bool

    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        value, first, second = self.terms.split([1, *[len(self.terms) // 2] * 2])
        return value.squeeze(0), first, second

    def through(self, value: Tensor, slope: Tensor, bend: Tensor) -> "Jet":
        """The chain rule, for a function with these two derivatives that acts on each variable."""
        _, first, second = self.parts()
        second = torch.addcmul(slope * second, bend * first, first)
        return Jet(torch.cat([value[None], slope * first, second]), self.is_mixed)


def _in_steps(
    steps: Backend, jet: Jet, curves: Tensor, control_y: Tensor | None, spec: Spec
) -> Tensor:
    """The terms after a summed layer, or after a tied one with its control values."""
    x, first, second = jet._replace(terms=jet.terms.to(curves.dtype)).parts()
    orders = [spec._replace(order=order) for order in range(3)]
    if not jet.is_mixed:  # Each curve's derivatives are then terms of their own.
        found = [each_curve(steps, x.T, curves, own) for own in orders]
        values, slopes, bends = (
            found if control_y is None else (control_y.transpose(0, 1) @ t for t in found)
        )
        first, second = first.transpose(0, 1), second.transpose(0, 1)
        terms = [
            values.sum(0, keepdim=True),
            slopes * first,
            slopes * second + bends * first.square(),
        ]
        return torch.cat(terms).to(jet.terms.dtype)

    def weighted_sums(order: int, factors: Tensor) -> Tensor:
        """Each direction takes its own copy of the rows."""
        rows, weights = x.T.repeat(len(factors), 1), factors.mT.flatten(0, 1)
        if control_y is None:
            y = steps.evaluate(rows, curves, orders[order], weights)
        else:
            y = steps.tied_derivative(rows, curves, control_y, orders[order], weights)
        return y.view(len(factors), x.shape[1], y.shape[1])

    y = (
        steps.evaluate(x.T, curves, spec)
        if control_y is None
        else steps.tied(x.T, curves, control_y, None, spec)
    )
    of_first, of_second = weighted_sums(1, torch.cat([first, second])).chunk(2)
    terms = [y[None], of_first, of_second + weighted_sums(2, first.square())]
    return torch.cat(terms).mT.to(jet.terms.dtype).contiguous()


class JetOperands(NamedTuple):
    terms: Tensor  # of the curves' dtype
    curves: Tensor


class JetOptions(NamedTuple):
    is_mixed: bool


class FusedJet(Operator):
    """A Jet's terms after a summed Cauchy layer, for a backend that has its own pass for it."""

    name = "curve_jet"
    Operands, Options = JetOperands, JetOptions

    def check(self, operands: JetOperands, options: JetOptions) -> Plan:
        (terms, curves), (inputs, outputs, _) = operands, checks.solved_curves(operands.curves)
        if terms.dim() != 3:
            raise ValueError(f"terms must have three dimensions; got {tuple(terms.shape)}")
        directions, rows = terms.shape[0] // 2 if options.is_mixed else 1, terms.shape[2]
        shape = 1 + 2 * directions, inputs, rows
        checks.exact_tensor("terms", terms, shape, curves.dtype, curves.device)
        spec = Spec("summed", "zero", "exact", 1.0, kernel=CAUCHY, is_mixed=options.is_mixed)
        return Plan(spec, (shape[0] if options.is_mixed else 1 + 2 * inputs, outputs, rows))

    def forward(self, backend: Backend, operands: JetOperands, plan: Plan) -> tuple[Tensor, Kept]:
        (terms, curves), spec = operands, plan.spec
        if backend.fuses_jets:
            return backend.jet(terms, curves, spec), Kept()
        return _in_steps(backend, Jet(terms, spec.is_mixed), curves, None, spec), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: JetOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        if backend.fuses_jets:
            return backend.jet_backward(grad, *operands, plan.spec, wanted)
        steps = backend if isinstance(backend, ReferenceBackend) else self.steps(backend)

        def forward(*tensors: Tensor) -> tuple[Tensor]:
            return self.forward(steps, JetOperands(*tensors), plan)[:1]

        chosen = [index for index, want in enumerate(wanted) if want]
        return saving.with_gaps(chunking.vjp(forward, operands, (grad,), chosen), wanted)

    def steps(self, backend: Backend) -> Backend:
        return FamilySteps(backend)


FUSED_JET = register(FusedJet())


def _checked(
    x: Tensor, parameters: Parameters, options: LayerOptions
) -> tuple[Call, Backend, Neurons]:
    """The layer's ordinary call, the differentiable steps that it may take, and its neurons."""
    wide = (t.float() if t is not None and t.dtype in checks.HALF_DTYPES else t for t in parameters)
    operands = LayerOperands._make((x, *wide, None))  # A jet has at least 32 bits.
    call = dispatch.remembered_call(LAYER, operands, options, None)
    neurons = Neurons.of(arranged_parameters(operands, call.plan)[0])
    if wrappers.is_differentiated(neurons[2:]):  # In float32, the formulas' terms for it cancel.
        neurons = Neurons._make(tensor.to(formulas.solve_dtype(x)) for tensor in neurons)
    return call, call.steps(operands), neurons


def summed(jet: Jet, parameters: Parameters, options: LayerOptions) -> Jet:
    """A summed or tied layer, without its bias."""
    call, steps, neurons = _checked(jet.terms.detach()[0].T, parameters, options)
    spec, is_tied = call.plan.spec, call.plan.spec.layout == "tied"
    fuses = steps is not REFERENCE and call.backend and call.backend.fuses_jets
    is_wide = jet.is_mixed and len(neurons.control_y) > _MOST_FUSED_OUTPUTS
    steps_are_quicker = is_wide and (is_tied or jet.terms.shape[2] >= _FEWEST_TABLE_ROWS)
    if fuses and spec.kernel.is_rational and not steps_are_quicker:
        operands = JetOperands(jet.terms, steps.solve(neurons, spec._replace(layout="summed")))
        return Jet(dispatch.call(FUSED_JET, operands, JetOptions(jet.is_mixed)), True)
    control_y = neurons.control_y if is_tied else None
    return Jet(_in_steps(steps, jet, steps.solve(neurons, spec), control_y, spec), True)


def channels(jet: Jet, parameters: Parameters, options: LayerOptions) -> Jet:
    """One curve for each variable, or one for them all, beside the options' base."""
    x = jet.terms[0]
    columns = x.reshape(1, 1, -1) if len(parameters[1]) == 1 else x[None]
    call, steps, neurons = _checked(columns, parameters, options._replace(dim=1, base="none"))
    curves = steps.solve(neurons, call.plan.spec)
    value, slope, bend = (
        steps.evaluate(columns.to(curves.dtype), curves, call.plan.spec._replace(order=order))
        .view(x.shape)
        .to(x.dtype)
        for order in range(3)
    )
    if options.base != "none":
        slope_of = functools.partial(bases.slope, options.base)
        of_base = torch.func.jvp(slope_of, (x.clone(),), (torch.ones_like(x),))
        value = value + bases.FUNCTIONS[options.base](x)
        slope, bend = slope + of_base[0], bend + of_base[1]
    return jet.through(value, slope, bend)

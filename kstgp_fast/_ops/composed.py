"""A layer's steps as calls of the solve and the family, which can be differentiated without end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import formulas
from .._core.curves import Grads, Neurons, Spec, linear_terms, split_fields
from ..backends.base import WantedGradients
from ..backends.reference import with_bias
from . import dispatch
from .family import FamilySteps
from .operator import Call
from .solve import SOLVE, SolveOptions


def _terms(curves: Tensor) -> Tensor:
    """The level, slope and weights, in which a curve is linear. They cancel, and so are widened."""
    return linear_terms(curves).to(formulas.solve_dtype(curves))


def _with_terms(terms: Tensor, shared: Tensor) -> Tensor:
    """Curves of these terms, and of the kernel's settings and the centres in `shared`."""
    terms = terms.to(shared.dtype)
    return torch.cat([terms[:, :2], shared, terms[:, 2:]], 1)


def _shared(curves: Tensor) -> Tensor:
    return torch.cat(tuple(split_fields(curves)[2:4]), 1)


def _untied(basis: Tensor, control_y: Tensor) -> Tensor:
    """Each output's own curves."""
    mix = _terms(basis)
    terms = torch.einsum("imj,oij->imo", mix, control_y.to(mix.dtype))
    return _with_terms(terms, _shared(basis)[..., :1].expand(-1, -1, len(control_y)))


class ComposedSteps(FamilySteps):
    """A tied layer runs as a summed one here."""

    def solve(self, neurons: Neurons, spec: Spec, bias: Tensor | None = None) -> Tensor:
        options = SolveOptions(spec.layout, spec.mean, spec.gain)
        return with_bias(dispatch.call(SOLVE, neurons, options, backend=self.kernels), bias)

    def solve_layer_backward(
        self, grad_curves: Tensor | None, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        if grad_curves is None or not any(wanted):
            return [None] * len(neurons)
        options = SolveOptions(spec.layout, spec.mean, spec.gain)
        call = Call(SOLVE, options, SOLVE.check(neurons, options), self.kernels)
        return dispatch.backward(call, grad_curves, neurons, wanted)

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        curves = with_bias(_untied(basis, control_y), bias)
        return self.evaluate(x, curves, spec._replace(layout="summed"))

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        asked = wanted._replace(curves=wanted.curves or wanted.control_y)
        curves, summed = _untied(basis, control_y), spec._replace(layout="summed")
        grad_x, grad_curves = self.evaluate_backward(grad, x, curves, summed, asked)
        if grad_curves is None:
            return [grad_x, None, None]
        grad_terms, grad_basis, grad_y = _terms(grad_curves), None, None
        if wanted.curves:
            grad_mix = torch.einsum("imo,oij->imj", grad_terms, control_y.to(grad_terms.dtype))
            first = _shared(grad_curves).sum(2, keepdim=True)
            grad_basis = _with_terms(
                grad_mix, torch.nn.functional.pad(first, (0, basis.shape[2] - 1))
            )
        if wanted.control_y:
            grad_y = torch.einsum("imo,imj->oij", grad_terms, _terms(basis)).to(control_y.dtype)
        return [grad_x, grad_basis, grad_y]

"""The solve alone, which gives the family of family.py its curves."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import LAYOUTS, MEANS, Grads, Kept, Spec, curves_shape
from .._core.neurons import Neurons
from ..backends.base import Backend
from ..backends.reference import REFERENCE
from .dispatch import ForwardPass
from .gradients import BackwardPass, given
from .operator import Batch, Operator, Plan, Tensors
from .registration import register


class SolveOptions(NamedTuple):
    layout: str
    mean: str
    gain: float


def _side_by_side(members: Sequence[Tensor], inputs: int) -> Neurons:
    return Neurons._make(
        t.expand(-1, -1, inputs, *t.shape[3:]).movedim(0, 1).flatten(1, 2) for t in members
    )


class Solve(Operator):
    """From neurons, in the ranks and dtypes that backends take, to their curves."""

    name = "solve_curves"
    Operands, Options = Neurons, SolveOptions
    has_steps_in_forward_mode = False
    parameter_operands = (0, 1, 2, 3, 4)

    def check(self, operands: Neurons, options: SolveOptions) -> Plan:
        checks.option("layout", options.layout, LAYOUTS)
        checks.option("mean", options.mean, MEANS)
        checks.matching(Neurons._fields, operands)
        checks.neuron_shapes(operands, ("outputs", "inputs", "points"))
        ranks = [tensor.dim() for tensor in operands]
        if operands[0].dtype not in (torch.float32, torch.float64) or ranks != [3, 3, 2, 2, 2]:
            raise ValueError("the neurons must be float32 or float64, and have all dimensions")
        if options.layout == "tied" and not operands.share_all_but_values():
            raise ValueError("a tied layer's outputs must share their control_x and kernel")
        spec = Spec(options.layout, options.mean, "exact", options.gain)
        return Plan(spec, curves_shape(operands.control_y.shape, options.layout))

    def forward(self, backend: Backend, operands: Neurons, plan: Plan) -> tuple[Tensor, Kept]:
        return backend.solve(operands, plan.spec), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: Neurons,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        tied = plan.spec.layout == "tied"
        asked = [wanted[0], wanted[1] and not tied, *wanted[2:]]
        grads = backend.solve_layer_backward(grad, operands, plan.spec, asked)
        if tied and wanted[1]:  # The basis does not depend on control_y.
            grads[1] = operands.control_y.new_zeros(operands.control_y.shape)
        return grads

    def tangent(self, backend: Backend, operands: Neurons, tangents: Tensors, plan: Plan) -> Tensor:
        """The formulas' backward is linear in the curves' gradient, and this is its transpose."""
        wanted = [tangent is not None for tangent in tangents]

        def gradients(grad: Tensor) -> tuple[Tensor, ...]:
            return given(self.backward(REFERENCE, grad, operands, Kept(), plan, wanted))

        zeros = operands.control_y.new_zeros(plan.result_shape)
        tangent: Tensor = torch.func.vjp(gradients, zeros)[1](given(tangents))[0]
        return tangent

    def vmap(self, call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
        """Each member of the batch becomes more inputs of one layer."""
        neurons = batch.expanded(operands)
        inputs = neurons[1].shape[2]
        return call.on(_side_by_side(neurons, inputs)).unflatten(0, (batch.size, inputs))

    def vmap_backward(
        self, backward: BackwardPass, tensors: Tensors, batch: Batch
    ) -> Sequence[Tensor]:
        """Each member of the batch becomes more inputs of one layer."""
        grad, *neurons = batch.expanded(tensors)
        call, inputs = backward.call, grad.shape[1]
        wide = _side_by_side(neurons, inputs)
        folded = BackwardPass(call._replace(plan=self.check(wide, call.options)), backward.wanted)
        grads = folded.apply((grad.flatten(0, 1), *wide))
        return [
            found.unflatten(1, (batch.size, inputs)).movedim(1, 0).sum_to_size(own.shape)
            for found, own in zip(grads, itertools.compress(neurons, backward.wanted), strict=True)
        ]


SOLVE = register(Solve())

"""A layer's steps as calls of the solve and the family, which can be differentiated without end."""

from collections.abc import Sequence

from torch import Tensor

from .._core.curves import Grads, Spec
from .._core.neurons import Neurons
from ..backends.reference import with_bias
from . import dispatch
from .operator import Call
from .solve import SOLVE, SolveOptions
from .tied_steps import TiedSteps


class ComposedSteps(TiedSteps):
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

"""A backward pass as a differentiable function of the incoming gradient and the operands.

torch.func asks for a graph of every backward pass, though the parameters' gradients are seldom
differentiated again. So the pass runs whole on the kernels, and is only taken apart if they are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import chunking, saving, wrappers
from .._core.curves import Grads, Kept
from .operator import Batch, Call, Tensors
from .transforms import Results, Transformable


def given(grads: Tensors) -> tuple[Tensor, ...]:
    return tuple([grad for grad in grads if grad is not None])


@dataclasses.dataclass(frozen=True)
class BackwardPass(Transformable):
    """It takes the incoming gradient followed by the operands, and gives the wanted gradients."""

    call: Call
    wanted: Sequence[bool]

    def forward(self, tensors: Sequence[Any]) -> Results:
        operator, backend, plan = self.call.operator, self.call.backend, self.call.plan
        assert backend is not None
        operands = operator.Operands(*tensors[1:])
        return given(operator.backward(backend, tensors[0], operands, Kept(), plan, self.wanted))

    def in_steps(self, *tensors: Any) -> tuple[Tensor, ...]:
        """The pass as differentiable calls."""
        operator, plan = self.call.operator, self.call.plan
        operands = operator.Operands(*tensors[1:])
        steps = self.call.steps(operands, self.wanted)
        return given(operator.backward(steps, tensors[0], operands, Kept(), plan, self.wanted))

    def backward(self, ctx: Any, grads: Tensors) -> Grads:
        saved = saving.checked(ctx, ctx.saved_tensors)
        tensors = [*map(wrappers.without_ended_transforms, saved)]
        used = [grad is not None for grad in saving.with_gaps(grads, self.wanted)]
        needed = ctx.needs_input_grad[: len(tensors)]
        chosen = [index for index, need in enumerate(needed) if need]
        in_steps = dataclasses.replace(self, wanted=used).in_steps
        return saving.with_gaps(chunking.vjp(in_steps, tensors, given(grads), chosen), needed)

    def vmap(self, tensors: Tensors, batch: Batch) -> Results | None:
        return self.call.operator.vmap_backward(self, tensors, batch)

    def vmap_in_steps(self, tensors: Tensors, batch: Batch) -> tuple[Tensor, ...]:
        dims = tuple(0 if flag else None for flag in batch.flags)
        results: tuple[Tensor, ...] = torch.vmap(self.in_steps, dims)(*tensors)
        return results

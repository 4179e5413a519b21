"""The gradients of a layer's parameters for each member of a batch, as vmap(grad(...)) asks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .gradients import BackwardPass, given
from .operator import Batch, Tensors
from .transforms import Results


def gradients(backward: BackwardPass, tensors: Tensors, batch: Batch) -> Results | None:
    """Layer.vmap_backward, where the members share their parameters."""
    call = backward.call
    grad, x = batch._replace(flags=batch.flags[:2]).expanded(tensors[:2])
    control_y = tensors[3]
    assert control_y is not None
    is_plain = call.plan.is_arranged and call.plan.spec.full_shapes and x.dtype == control_y.dtype
    if is_plain and call.backend is not None and call.plan.spec.patches is None:
        rows, shape = math.prod(x.shape[1:-1]), control_y.shape
        if call.backend.fuses_samples(rows, shape, x.dtype, call.plan.spec):
            return _FusedSamples(call, backward.wanted).apply((grad, x, *tensors[2:]))
    return backward.vmap_in_steps(tensors, batch)


@dataclasses.dataclass(frozen=True)
class _FusedSamples(BackwardPass):
    """The incoming gradient, x and all the results have the samples as their first dimension."""

    def forward(self, tensors: Sequence[Any]) -> Results:
        backend, x = self.call.backend, tensors[1]
        assert backend is not None
        grad, rows = (tensor.reshape(len(x), -1, tensor.shape[-1]) for tensor in tensors[:2])
        grad_x, *others = backend.sample_backward(
            grad, rows, tuple(tensors[2:7]), self.call.plan.spec, self.wanted
        )
        return given([None if grad_x is None else grad_x.view(x.shape), *others])

    def in_steps(self, *tensors: Any) -> tuple[Tensor, ...]:
        batch = Batch(len(tensors[0]), (True, True, *[False] * (len(tensors) - 2)))
        return BackwardPass(self.call, self.wanted).vmap_in_steps(tensors, batch)

    def vmap(self, tensors: Tensors, batch: Batch) -> None:
        return None

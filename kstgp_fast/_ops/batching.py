"""The vmap rules: ways to fold a batch into a dimension that an operator has already."""

from typing import Any

from torch import Tensor

from . import dispatch
from .operator import Batch, Call, Tensors


def _called(call: Call, tensors: Tensors, **options: Any) -> Tensor:
    operands, own = call.operator.Operands(*tensors), call.options
    own = own._replace(**options) if options else own
    return dispatch.call(call.operator, operands, own, backend=call.backend)


def over_x(call: Call, operands: Any, batch: Batch) -> Tensor | None:
    """For a layer. A batch of x alone is more rows or images."""
    x, *others = operands
    if any(batch.flags[1:]):
        return None
    if call.plan.channel_dim is not None:
        return _called(call, operands, dim=call.plan.channel_dim + 1)
    if call.plan.spec.patches is None:
        return _called(call, operands)
    return _called(call, (x.flatten(0, 1), *others)).unflatten(0, x.shape[:2])


def over_rows(call: Call, operands: Any, batch: Batch) -> Tensor:
    """For a member of the family that has a result for each row, and whose curves are shared."""
    x, _, *others = batch.expanded(operands)
    rows = [None if tensor is None else tensor.flatten(0, 1) for tensor in others]
    return _called(call, (x.flatten(0, 1), operands.curves, *rows)).unflatten(0, x.shape[:2])


def over_channels(call: Call, operands: Any, batch: Batch, result_dim: int) -> Tensor:
    """For the "channels" layout. The result has its channels along `result_dim`."""
    x, curves, *others = batch.expanded(operands)
    wide_x, *wide = (None if t is None else t.movedim(0, 1).flatten(1, 2) for t in (x, *others))
    result = _called(call, (wide_x, curves.movedim(0, 2).flatten(2), *wide))
    return result.unflatten(result_dim, (batch.size, x.shape[2])).movedim(result_dim, 0)


def over_neurons(call: Call, operands: Any, batch: Batch) -> Tensor | None:
    """For the gradient of summed curves. Each neuron of each member becomes a channel.

    Every channel gets a copy of its rows, so this serves only while those are no larger than the
    result. A member with more rows is worth a call of its own.
    """
    x, curves, grad, factors = batch.expanded(operands)
    rows, (_, inputs, fields, outputs) = x.shape[1], curves.shape
    if rows > fields:
        return None

    def as_channels(tensor: Tensor) -> Tensor:
        return tensor.expand(batch.size, rows, inputs, outputs).movedim(1, 0).flatten(1)[..., None]

    weighted = grad[:, :, None] if factors is None else grad[:, :, None] * factors[..., None]
    wide = as_channels(x[..., None]), curves.movedim(2, 0).flatten(1)[None], as_channels(weighted)
    result = _called(call, (*wide, None), layout="channels")
    return result[0].unflatten(1, (batch.size, inputs, outputs)).movedim(0, 2)

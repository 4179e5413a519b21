"""The vmap rules: ways to fold a batch into a dimension that an operator has already."""

from torch import Tensor

from . import shapes
from .dispatch import ForwardPass
from .operator import Batch, Tensors


def over_x(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
    """For a layer. A batch of x alone is more rows or images."""
    x, options = operands[0], call.options
    if any(batch.flags[1:]) or x is None:
        return None
    if options.dim is not None:
        return call.on(operands, dim=shapes.checked_dim(x.dim() - 1, options.dim) + 1)
    if options.patches is None:
        return call.on(operands)
    return call.on((x.flatten(0, 1), *operands[1:])).unflatten(0, x.shape[:2])


def over_rows(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor:
    """For a member of the family that has a result for each row, and whose curves are shared."""
    x, _, *others = batch.expanded(operands)
    rows = [None if tensor is None else tensor.flatten(0, 1) for tensor in others]
    return call.on((x.flatten(0, 1), operands[1], *rows)).unflatten(0, x.shape[:2])


def over_channels(call: ForwardPass, operands: Tensors, batch: Batch, result_dim: int) -> Tensor:
    """For the "channels" layout. The result has its channels along `result_dim`."""
    x, curves, *others = batch.expanded(operands)
    wide_x, *wide = (None if t is None else t.movedim(0, 1).flatten(1, 2) for t in (x, *others))
    result = call.on((wide_x, curves.movedim(0, 2).flatten(2), *wide))
    return result.unflatten(result_dim, (batch.size, x.shape[2])).movedim(result_dim, 0)


def over_neurons(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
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
    result = call.on((*wide, None), layout="channels")
    return result[0].unflatten(1, (batch.size, inputs, outputs)).movedim(0, 2)


def over_feature_rows(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor:
    """`over_rows` for the "features" layout, whose features have their rows last."""
    x, _, other = batch.expanded(operands)
    if other is not None:
        other = other.flatten(0, 1) if other.dim() == 3 else other.movedim(0, 2).flatten(2)
    result = call.on((x.flatten(0, 1), operands[1], other))
    dim = 0 if result.dim() == 2 else 2
    return result.unflatten(dim, x.shape[:2]).movedim(dim, 0)


def over_inputs(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor:
    """For the "features" layout. Matrices have their inputs last, and the other tensors first."""

    def joined(tensor: Tensor) -> Tensor:
        return tensor.movedim(0, 1).flatten(1) if tensor.dim() == 3 else tensor.flatten(0, 1)

    tensors = batch.expanded(operands)
    result = call.on([None if tensor is None else joined(tensor) for tensor in tensors])
    dim = 1 if result.dim() == 2 else 0
    return result.unflatten(dim, (batch.size, tensors[0].shape[2])).movedim(dim, 0)

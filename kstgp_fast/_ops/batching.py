"""The vmap rules: ways to fold a batch into a dimension that an operator has already."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import shapes
from .dispatch import ForwardPass
from .gradients import BackwardPass, given
from .operator import Batch, Tensors


def over_x(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
    """For a layer. A batch of x alone is more rows or images."""
    x, options = operands[0], call.options
    if any(batch.flags[1:]) or x is None:
        return None
    if options.dim is not None:
        return call.on(operands, dim=shapes.checked_dim(x.dim() - 1, options.dim) + 1)
    if options.members:
        return call.on((x.movedim(0, 1), *operands[1:])).movedim(1, 0)
    if options.patches is None:
        return call.on(operands)
    return call.on((x.flatten(0, 1), *operands[1:])).unflatten(0, x.shape[:2])


def _side_by_side(parameters: Sequence[Any], dim: int) -> list[Any]:
    """Joins a batch's five parameters along `dim`, which has the inputs or the channels."""
    rank, size = parameters[1].dim(), parameters[1].shape[dim + 1]

    def joined(tensor: Tensor, full_rank: int) -> Tensor:
        shape = [len(tensor), *[1] * (full_rank - tensor.dim()), *tensor.shape[1:]]
        whole = tensor.reshape(shape).expand(*shape[: dim + 1], size, *shape[dim + 2 :])
        return whole.movedim(0, dim).flatten(dim, dim + 1)

    ranks = rank, rank, rank - 1, rank - 1, rank - 1
    return [t if t is None else joined(t, own) for t, own in zip(parameters, ranks, strict=True)]


def over_parameters(call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
    """For a layer. A batch of parameters is more channels, or members. Convolutions run in turn."""
    (x, *parameters, bias), options = batch.expanded(operands), call.options
    if options.patches is not None or not parameters[1].numel():
        return None
    if options.dim is not None:
        dim = shapes.checked_dim(x.dim() - 1, options.dim)
        wide = x.movedim(0, dim).flatten(dim, dim + 1)
        bias = None if bias is None else bias.flatten()
        y = call.on((wide, *_side_by_side(parameters, 0), bias), dim=dim)
        return y.unflatten(dim, (batch.size, -1)).movedim(dim, 0)
    rows = x.flatten(0, 1) if options.members else x
    y = call.on((rows, *_side_by_side(parameters, 1), None), members=len(rows))
    y = y.view(*x.shape[:-1], y.shape[-1])
    return y if bias is None else y + bias.to(y.dtype).view(batch.size, *[1] * (y.dim() - 2), -1)


def gradients_over_parameters(
    backward: BackwardPass, tensors: Tensors, batch: Batch
) -> Sequence[Tensor] | None:
    """The backward pass of `over_parameters`, as ``vmap(grad(...))`` asks for it."""
    (grad, x, *parameters, bias), call = batch.expanded(tensors), backward.call
    if call.plan.channel_dim is not None:
        return backward.vmap_in_steps(tensors, batch)
    spec = call.plan.spec
    if (
        spec.patches
        or spec.members
        or not (call.plan.is_arranged and spec.full_shapes and x.shape[-1])
    ):
        return None
    operands = call.operator.Operands(x, *_side_by_side(parameters, 1), None)
    options, wanted = call.options._replace(members=batch.size), (*backward.wanted[:6], False)
    folded = call._replace(options=options, plan=call.operator.check(operands, options), whole=None)
    found = [*BackwardPass(folded, wanted).apply((grad, *operands))] if any(wanted) else []
    of_x = found.pop(0) if wanted[0] else None
    of_parameters = [t.unflatten(1, (batch.size, -1)).movedim(1, 0) for t in found]
    rows = grad.reshape(batch.size, -1, grad.shape[-1])
    return given([of_x, *of_parameters, rows.sum(1).to(bias.dtype) if backward.wanted[6] else None])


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

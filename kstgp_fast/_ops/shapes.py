"""The shapes that an operator takes for x, and their way to the shapes that backends take."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._core import checks
from .._core.bases import BASES
from .._core.curves import Patches
from .operator import Plan


def checked_patches(sizes: Sequence[int] | None, dim: int | None) -> Patches | None:
    if sizes is None:
        return None
    if len(sizes) != len(Patches._fields) or min(sizes) < 1 or dim is not None:
        raise ValueError(f"patches must be 7 positive sizes, and go with no dim; got {sizes}")
    return Patches(*sizes)


def checked_base(base: str, dim: int | None) -> str:
    checks.option("base", base, BASES)
    if base != "none" and dim is None:
        raise ValueError(f"only an activation, which has a dim, takes a base; got {base!r}")
    return base


def checked_dim(rank: int, dim: int) -> int:
    """The channels' dimension in an x of this rank, counted from the front."""
    if rank == 0:
        raise ValueError("x must have a channel dimension; got a scalar")
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1}; got {dim}")
    return dim % rank


def members_result_shape(
    x: Tensor, inputs: int, outputs: int, members: int, is_plain: bool
) -> tuple[int, ...]:
    """`result_shape` for a layer whose inputs are those of so many members."""
    if members < 0 or inputs % members or not inputs or not is_plain:
        raise ValueError(
            f"members must divide the {inputs} inputs, and go with no dim, patches or bias; "
            f"got {members}"
        )
    if x.dim() < 2 or x.shape[0] != members:
        raise ValueError(
            f"x must have {members} members in its first dimension; got {tuple(x.shape)}"
        )
    return result_shape(x, inputs // members, outputs, None, None)


def result_shape(
    x: Tensor, inputs: int, outputs: int, dim: int | None, patches: Patches | None
) -> tuple[int, ...]:
    """Raises unless x fits a layer with this many inputs and outputs."""
    shape = tuple(x.shape)
    if dim is not None:
        if inputs != 1:
            raise ValueError(f"a curve for each channel has one input; got {inputs}")
        if shape[dim] != outputs:
            raise ValueError(
                f"x must have {outputs} channels: it has {shape[dim]} channels along dimension "
                f"{dim}, but there are {outputs} curves"
            )
        return shape
    if patches is None:
        if not shape or shape[-1] != inputs:
            raise ValueError(f"x must have {inputs} features in its last dimension; got {shape}")
        return (*shape[:-1], outputs)
    fits = len(shape) == 4 and shape[1] * patches.height * patches.width == inputs * patches.groups
    fits = fits and min(inputs, outputs) > 0
    fits = fits and shape[1] % patches.groups == 0 and outputs % patches.groups == 0
    if not (fits and shape[2] >= patches.span(0) and shape[3] >= patches.span(1)):
        raise ValueError(
            f"x of shape {shape} does not fit a convolution of {inputs} inputs and {outputs} "
            f"outputs over {patches}"
        )
    return (shape[0], outputs, *patches.positions(*shape[2:]))


def _memory_order(x: Tensor) -> list[int] | None:
    """The permutation that makes x contiguous, if it is not so already and has one."""
    if x.is_contiguous():
        return None
    strides = x.stride()
    order = sorted(range(x.dim()), key=lambda dim: -strides[dim])
    return order if x.permute(order).is_contiguous() else None


def arranged(tensor: Tensor, x: Tensor, plan: Plan) -> Tensor:
    """x, or the gradient of its result, in the shape of the plan's layout."""
    dim = plan.channel_dim
    if plan.spec.members:
        return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:-1]), tensor.shape[-1])
    if dim is None:
        if tensor.dim() == 2 or plan.spec.patches is not None:
            return tensor
        return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    # A channels-last x is served where it lies, and its result is channels-last too.
    if (order := _memory_order(x)) is not None:
        tensor, dim = tensor.permute(order), order.index(dim)
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))


def restored(tensor: Tensor, x: Tensor, plan: Plan) -> Tensor:
    """The inverse of `arranged`, for a backend's result or its gradient of x."""
    if plan.channel_dim is None:
        if x.dim() == tensor.dim():
            return tensor
        return tensor.reshape((*x.shape[:-1], tensor.shape[-1]))
    if (order := _memory_order(x)) is None:
        return tensor.reshape(x.shape)
    inverse = [order.index(dim) for dim in range(x.dim())]
    return tensor.reshape([x.shape[dim] for dim in order]).permute(inverse)


def empty_like_restored(x: Tensor, shape: Sequence[int], plan: Plan) -> Tensor:
    """An empty tensor with the strides that `restored` gives."""
    empty = x.new_empty(shape)
    return empty if plan.channel_dim is None else restored(empty, x, plan)

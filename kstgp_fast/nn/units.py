"""A network as units: an output of its inner layer with the matching input of its outer layer.

Units are independent up to the last sum, so any subset of them can be computed, stored or added
on its own.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import checks, functional
from ..curves import Neurons
from .blocks import BlockedSum
from .config import layer_arguments, layer_config
from .linear import GPLinear

# The dimension of each layer's control_y that runs over the units.
INNER, OUTER = 0, 1


def named_tensors(layer: GPLinear) -> dict[str, Tensor]:
    return {**dict(layer.named_parameters()), **dict(layer.named_buffers())}


def set_tensor(layer: GPLinear, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, torch.nn.Parameter):
        setattr(layer, name, tensor)
    else:
        layer._buffers[name] = tensor  # setattr refuses a property's name.


def resized_arguments(layer: GPLinear, side: int, units: int) -> dict[str, Any]:
    """GPLinear's arguments for a layer like this one with another number of units."""
    arguments = layer_arguments("layer", layer_config("layer", layer))
    return {**arguments, "out_features" if side == INNER else "in_features": units}


def unit_dim(layer: GPLinear, side: int, name: str) -> int | None:
    """The dimension of a layer's tensor that runs over the units, or None if they share it."""
    if name == "spacing":
        return 0 if side == OUTER else None
    if name == "bias":
        return 0 if side == INNER else None
    return None if side == INNER and layer.tied and name != "control_y" else side


def _autocast(x: Tensor, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    if x.is_meta:
        return nullcontext()
    return torch.autocast(x.device.type, dtype, enabled=dtype is not None)


class Placement:
    """Where the units are: here all in one process. kstgp_fast.distributed spreads them."""

    def whole(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that every process holds in full."""
        return tensor

    def operand(self, tensor: Tensor, dim: int | None) -> Tensor:
        """What this process's units use of a tensor, given its `unit_dim`."""
        return tensor

    def add_up(self, partial: Tensor) -> Tensor:
        return partial


def sum_units(
    x: Tensor, inner: GPLinear, outer: GPLinear, block_size: int | None, place: Placement
) -> Tensor:
    """``outer(inner(x))``, a block of units at a time. Partial sums have at least 32 bits."""
    checks.float_tensor("x", x)
    autocast = functional._autocast_dtype(x)
    inner_options = (inner.mean, inner.method, inner.gain)
    outer_options = (outer.mean, outer.method, outer.gain)

    def partial_sum(x: Tensor, *tensors: Tensor) -> Tensor:
        with _autocast(x, autocast):  # A backward pass calls this again, outside the caller's.
            hidden = functional.affine_gp_linear(x, tensors[:5], *inner_options, *tensors[10:])
        dtype = checks.compute_dtype(hidden.dtype)
        with _autocast(x, None):
            parameters = tuple([tensor.to(dtype) for tensor in tensors[5:10]])
            return functional.affine_gp_linear(hidden.to(dtype), parameters, *outer_options)

    tensors = [x, *inner.curve_parameters(), *outer.curve_parameters()]
    dims = [None, *[unit_dim(inner, INNER, name) for name in Neurons._fields]]
    dims += [unit_dim(outer, OUTER, name) for name in Neurons._fields]
    if inner.bias is not None:
        tensors.append(inner.bias)
        dims.append(unit_dim(inner, INNER, "bias"))
    tensors = [place.operand(tensor, dim) for tensor, dim in zip(tensors, dims, strict=True)]

    if block_size is None:
        total = partial_sum(*tensors)
    else:
        total = BlockedSum(partial_sum, tuple(dims), block_size).total(*tensors)
    total = place.add_up(total)
    if outer.bias is not None:
        total = total + place.whole(outer.bias)
    return total.to(autocast or x.dtype)

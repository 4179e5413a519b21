"""A network as units: an output of its inner layer with the matching input of its outer layer.

Units are independent up to the last sum, so any subset of them can be computed, stored or added
on its own.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import checks
from ..._core.neurons import Neurons
from ..._ops import calls
from ..form import is_form_key
from ..linear import GPLinear
from .blocks import BlockedSum
from .config import layer_arguments, layer_config

# The dimension of each layer's control_y that runs over the units.
INNER, OUTER = 0, 1


def named_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that hold the curves, without the record of their form."""
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    return {name: tensor for name, tensor in tensors if not is_form_key(name)}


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


class Blocks(NamedTuple):
    size: int
    keep_sums: bool  # Otherwise the backward pass computes the inner sums again.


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
    x: Tensor, inner: GPLinear, outer: GPLinear, blocks: Blocks | None, place: Placement
) -> Tensor:
    """``outer(inner(x))``, a block of units at a time. Partial sums have at least 32 bits."""
    checks.float_tensor("x", x)
    autocast = calls.autocast_dtype(x)
    inner_options, outer_options = inner.call_options(), outer.call_options()

    # Blocks are cut from a flat list, which leaves out a missing bias and a Cauchy layer's alpha.
    tensors: list[Tensor] = [place.operand(x, None)]
    dims: list[int | None] = [None]

    def listed(layer: GPLinear, side: int, name: str, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        dims.append(unit_dim(layer, side, name))
        tensors.append(place.operand(tensor, dims[-1]))
        return len(tensors) - 1

    def positions(layer: GPLinear, side: int) -> list[int | None]:
        named = zip(Neurons._fields, layer.call_parameters(), strict=True)
        return [listed(layer, side, name, tensor) for name, tensor in named]

    of_inner, of_outer = positions(inner, INNER), positions(outer, OUTER)
    of_bias = listed(inner, INNER, "bias", inner.bias)

    def inner_sums(*block: Tensor, known: Tensor | None = None) -> Tensor:
        *parameters, bias = (None if k is None else block[k] for k in (*of_inner, of_bias))
        # A backward pass calls this outside the caller's autocast.
        with _autocast(block[0], autocast):
            return calls.layer(block[0], parameters, bias, inner_options, known)

    def outer_sum(sums: Tensor, *block: Tensor) -> Tensor:
        dtype = checks.compute_dtype(sums.dtype)
        with _autocast(block[0], None):
            parameters = [None if k is None else block[k].to(dtype) for k in of_outer]
            return calls.layer(sums.to(dtype), parameters, None, outer_options)

    if blocks is None:
        total = outer_sum(inner_sums(*tensors), *tensors)
    else:
        total = BlockedSum(inner_sums, outer_sum, tuple(dims), *blocks).total(*tensors)
    total = place.add_up(total)
    if outer.bias is not None:
        total = total + place.whole(outer.bias)
    return total.to(autocast or x.dtype)

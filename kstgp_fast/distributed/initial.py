"""Initialises one rank's units of a layer that no rank holds whole."""

import torch
from torch import Tensor

from ..nn.initial import Initializer
from ..nn.linear import GPLinear
from ..nn.network.config import planned_layer
from ..nn.network.units import named_tensors, resized_arguments, unit_dim

_BLOCK_ELEMENTS = 1 << 18  # A block of units has about this many elements of control_y.


@torch.no_grad()
def draw_units(
    layer: GPLinear, side: int, own: range, seed: int, device: torch.device
) -> dict[str, Tensor]:
    """Returns new values for the layer's tensors, cut down to the units in `own`.

    The units are drawn in blocks of a fixed size, and each block has its own seed. A unit's
    values therefore do not depend on which rank draws it.
    """
    units = layer.control_y.shape[side]
    size = max(1, min(units, _BLOCK_ELEMENTS * units // layer.control_y.numel()))
    block = planned_layer(resized_arguments(layer, side, size), torch.float64)
    block.to_empty(device="cpu")
    if block.bias is not None:
        block.bias.zero_()
    generator = torch.Generator().manual_seed(seed)
    # All the units of a tied inner layer share control_x, so their blocks need the same picks.
    same_picks = unit_dim(layer, side, "control_x") is None
    initializer = Initializer(block, generator, 1 if same_picks else -(-units // size))
    shared = initializer.pick(generator) if same_picks else None

    shards = {}
    for name, tensor in named_tensors(layer).items():
        shape = list(tensor.shape)
        if (dim := unit_dim(layer, side, name)) is not None:
            shape[dim] = len(own)
        shards[name] = torch.empty(shape, dtype=tensor.dtype, device=device)

    # A rank without units draws one block too, for the tensors that all units share.
    own = own or range(0)
    for start in range(own.start - own.start % size, max(own.stop, 1), size):
        generator.manual_seed(seed + 1 + start)
        picks = initializer.pick(generator) if shared is None else shared
        initializer.fill(block, picks, generator)
        first = max(start, own.start)
        count = min(start + size, own.stop) - first
        for name, values in named_tensors(block).items():
            target = shards[name]
            if (dim := unit_dim(layer, side, name)) is not None:
                target = target.narrow(dim, first - own.start, count)
                values = values.narrow(dim, first - start, count)
            target.copy_(values.to(target.dtype))  # Not every device has float64.
    return shards

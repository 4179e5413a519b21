"""Initialises one rank's units of a layer that no rank holds whole."""

import numpy as np
import torch
from torch import Tensor

from ..nn.initial import Initializer, Picks
from ..nn.linear import GPLinear
from ..nn.network.config import planned_layer
from ..nn.network.units import OUTER, named_tensors, resized_arguments, unit_dim

_DRAW_ELEMENTS = 1 << 18  # About this many elements of control_y are drawn at a time.
_POOL_TIED_CURVES = 64  # This keeps the pool small however many units share a group.


@torch.no_grad()
def draw_units(
    layer: GPLinear, side: int, own: range, seed: int, device: torch.device
) -> dict[str, Tensor]:
    """Returns new values for the layer's tensors, cut down to the units in `own`.

    A unit's values depend on the seed alone, and not on which rank draws it or with which others.
    """
    initializer = Initializer(
        layer.blueprint(), torch.Generator().manual_seed(seed), _POOL_TIED_CURVES
    )
    shards = {}
    for name, tensor in named_tensors(layer).items():
        shape = list(tensor.shape)
        if (dim := unit_dim(layer, side, name)) is not None:
            shape[dim] = len(own)
        shards[name] = torch.zeros(shape, dtype=tensor.dtype, device=device)

    # A rank without units draws one too, for the tensors that all units share.
    step = max(1, _DRAW_ELEMENTS // (layer.control_y.shape[1 - side] * layer.num_points))
    for offset in range(0, max(len(own), 1), step):
        count = min(step, len(own) - offset)
        arguments = resized_arguments(layer, side, max(count, 1)) | {"bias": False}
        piece = planned_layer(arguments, torch.float64).to_empty(device="cpu")
        piece.draw_curves(initializer, _picks(initializer, piece, side, own.start + offset, seed))
        for name, values in named_tensors(piece).items():
            target = shards[name]
            if (dim := unit_dim(layer, side, name)) is not None:
                target, values = target.narrow(dim, offset, count), values.narrow(dim, 0, count)
            target.copy_(values.to(target.dtype))  # Not every device has float64.
    return shards


def _picks(pool: Initializer, piece: GPLinear, side: int, start: int, seed: int) -> Picks:
    """Returns the picks for a piece of a layer, whose first unit is number `start`."""
    count, width = piece.control_y.shape[side], piece.control_y.shape[1 - side]
    # torch's generator cannot skip ahead. NumPy's takes exactly one step for each number.
    bits = np.random.PCG64(seed).advance(start * width * 4)
    numbers = torch.from_numpy(np.random.Generator(bits).random((count, width, 4))).movedim(0, side)
    by_group = numbers.transpose(0, 1) if piece.tied else numbers.reshape(-1, 1, 4)
    group, curve, sign, slope = by_group.unbind(-1)
    groups = (group[:, 0] * pool.groups).long()
    if piece.tied:  # All the pieces that hold an input must give it the same group.
        groups = (torch.arange(len(groups), device="cpu") + start * (side == OUTER)) % pool.groups
    signs, slopes = torch.where(sign < 0.5, -1, 1), torch.special.ndtri(slope.clamp(min=2**-54))
    return Picks(groups, (curve * pool.curves).long(), signs[..., None], slopes[..., None])

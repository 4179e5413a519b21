"""Measures how much each feature and each unit moves the score."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...nn.network import KSTNetwork
from .columns import Array
from .neurons import curve_values, neuron_values, row_chunks, tile_shape
from .text import Cells, number, text_table


@torch.no_grad()
def feature_effects(
    network: KSTNetwork, inputs: Tensor, weights: Tensor | None = None, *, softmax: bool
) -> Array:
    """Returns the score's mean absolute change when a feature's curves are held at their means.

    With `softmax` the outputs are class logits, so a change common to all of them does not count.
    """
    inner, outer = network.inner, network.outer
    weights = inputs.new_ones(len(inputs)) if weights is None else weights
    height, width = tile_shape(len(inputs), max(inner.out_features, outer.out_features))
    row_shares, units = (weights / weights.sum()).split(height), inner(inputs).split(height)
    scores = [outer(part) for part in units]
    parameters = inner.call_parameters()
    effects = inputs.new_zeros(inner.in_features)
    for start in range(0, inner.in_features, width):
        features = slice(start, start + width)
        own = [t if t is None else t[:, features] for t in parameters]
        tiles = inputs[:, features].split(height)
        means = sum(
            torch.tensordot(share, curve_values(inner, own, tile), 1)
            for tile, share in zip(tiles, row_shares, strict=True)
        )
        for tile, share, sums, score in zip(tiles, row_shares, units, scores, strict=True):
            deviations = (curve_values(inner, own, tile) - means).permute(2, 0, 1)
            change = score - outer(sums - deviations)
            if softmax:
                change -= change.mean(2, keepdim=True)
            effects[features] += change.abs().mean(2) @ share
    varies = (inputs != inputs[0]).any(0)  # Otherwise rounding would give a constant a share.
    return (effects * varies).numpy()


@torch.no_grad()
def unit_ranges(network: KSTNetwork, inputs: Tensor) -> Array:
    """Returns the range of each outer curve over the rows, ``(outputs, units)``."""
    chunks = row_chunks(network.outer, network.inner(inputs))
    lows, highs = zip(
        *(neuron_values(network.outer, c).aminmax(dim=0) for c in chunks), strict=True
    )
    return (torch.stack(highs).amax(0) - torch.stack(lows).amin(0)).numpy()


def shares(values: Array) -> Array:
    return values / values.sum() if values.any() else values


@dataclass(frozen=True)
class Importance:
    """`values` are in the score's units, and `shares` add up to 1 unless nothing has an effect."""

    names: list[str]
    values: Array

    @property
    def shares(self) -> Array:
        return shares(self.values)

    @property
    def order(self) -> list[int]:
        """The positions of the names, with the most important first."""
        return sorted(range(len(self.names)), key=lambda index: -self.values[index])

    def ranking(self) -> dict[str, float]:
        """Returns each name's share, with the largest first."""
        parts = self.shares
        return {self.names[index]: float(parts[index]) for index in self.order}

    def cells(self) -> Cells:
        parts = self.shares
        rows = [[self.names[i], number(self.values[i]), f"{parts[i]:.1%}"] for i in self.order]
        return [["", "effect", "share"], *rows]

    def __str__(self) -> str:
        return text_table(self.cells())

"""Measures how much each feature and each unit moves the score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...nn.linear import GPLinear
from ...nn.network import Network
from .columns import Array
from .neurons import feature_values, tile_shape
from .text import Cells, feature_label, number, text_table

Groups = Sequence[Sequence[int]]  # the network's inputs that come from each feature


def _changes(
    layers: Sequence[GPLinear], inputs: Tensor, shares: Tensor, groups: Groups
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields how the scores change when one group's curves are held at their means.

    Each tile comes as its groups, its rows' shares, and the changes ``(groups, rows, outputs)``.
    """
    first, rest = layers[0], nn.Sequential(*layers[1:])
    height, width = tile_shape(len(inputs), max(layer.out_features for layer in layers))
    row_shares, units = shares.split(height), first(inputs).split(height)
    scores = [rest(part) for part in units]
    tiles = inputs.split(height)
    for start in range(0, len(groups), width):
        columns = slice(start, start + width)
        values = [feature_values(first, tile, groups[columns]) for tile in tiles]
        means = sum(map(torch.tensordot, row_shares, values, [1] * len(tiles)))
        for tile, share, sums, score in zip(values, row_shares, units, scores, strict=True):
            deviations = (tile - means).permute(2, 0, 1)
            yield columns, share, score - rest(sums - deviations)


@torch.no_grad()
def feature_effects(
    network: Network,
    inputs: Tensor,
    groups: Groups,
    weights: Tensor | None = None,
    *,
    softmax: bool,
) -> Array:
    """Returns the score's mean absolute change when a feature's curves are held at their means.

    With `softmax` the outputs are class logits, so a change common to all of them does not count.
    """
    weights = inputs.new_ones(len(inputs)) if weights is None else weights
    effects, weights = inputs.new_zeros(len(groups)), weights / weights.sum()
    for features, share, change in _changes(network.layers, inputs, weights, groups):
        if softmax:
            change -= change.mean(2, keepdim=True)
        effects[features] += change.abs().mean(2) @ share
    # Without this, rounding would give a constant a share.
    varies = (inputs != inputs[0]).any(0).tolist()
    return effects.numpy() * [any(varies[index] for index in group) for group in groups]


@torch.no_grad()
def unit_ranges(network: Network, inputs: Tensor) -> Array:
    """Returns the range of each hidden unit's effect on each score, ``(outputs, units)``.

    The effect is the score's change when the unit's curves are held at their means. For a unit of
    the last hidden layer, its range is that of the unit's outer curve.
    """
    layers, even = list(network.layers), inputs.new_full((len(inputs),), 1 / len(inputs))
    ranges = [inputs.new_zeros(0, network.out_features)]
    for depth in range(1, len(layers)):
        inputs = layers[depth - 1](inputs)
        low = inputs.new_full((inputs.shape[1], network.out_features), torch.inf)
        high, groups = -low, [[unit] for unit in range(len(low))]
        for units, _, change in _changes(layers[depth:], inputs, even, groups):
            low[units] = low[units].minimum(change.amin(1))
            high[units] = high[units].maximum(change.amax(1))
        ranges.append(high - low)
    return torch.cat(ranges).T.numpy()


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
        rows = [
            [feature_label(self.names[i]), number(self.values[i]), f"{parts[i]:.1%}"]
            for i in self.order
        ]
        return [["", "effect", "share"], *rows]

    def __str__(self) -> str:
        return text_table(self.cells())

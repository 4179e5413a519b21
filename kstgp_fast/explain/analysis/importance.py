"""Measures how much each feature and each unit moves the score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.columns import Array
from ...data.text import Cells, feature_label, number, text_table
from ...nn.linear import GPLinear
from .by_columns import ColumnNetwork
from .neurons import curve_values, own_parameters, tile_shape
from .support import Support, split_scores

_VALUES = 8  # over which a feature is averaged


@torch.no_grad()
def feature_contributions(
    network: ColumnNetwork, rows: Array, inputs: Tensor, counts: Array, values: int = _VALUES
) -> Iterator[tuple[int, Array]]:
    """Yields each feature that varies, with how far it takes the scores from their mean over it.

    `rows` are encoded, occur `counts` times, and give the network's `inputs`. Each result is
    ``(rows, outputs)``. It is centred, which makes it exact for an additive feature even though
    only a few `values` are tried.
    """
    rest, support, sums = network.rest, Support(rows, counts), network.sums(inputs)
    scores, varies = rest(sums).numpy(), (inputs != inputs[0]).any(0).any(1).tolist()
    used = [feature for feature, own in enumerate(network.sources) if any(varies[i] for i in own)]
    width = tile_shape(len(rows), max(sums.shape[1], scores.shape[1]))[1]
    for start in range(0, len(used), width):
        features = used[start : start + width]
        own = network.parts(inputs, features)
        donors = np.array([support.spread_rows(feature, values) for feature in features])
        others, each = sums - own, np.arange(len(features))
        tried = np.stack([rest(others + own[each, row][:, None]).numpy() for row in donors.T], 1)
        for feature, donor, table in zip(features, donors, tried, strict=True):
            weights = support.weights(feature, rows[donor, feature])
            change = scores - split_scores(table, weights, np.ones(values))[1]
            yield feature, change - np.average(change, 0, counts)


def feature_effects(
    network: ColumnNetwork, rows: Array, inputs: Tensor, counts: Array, *, softmax: bool
) -> Array:
    """Returns the mean size of each feature's contributions.

    With `softmax` the outputs are class logits, so a change common to all of them does not count.
    """
    sizes = np.zeros(len(network.sources))
    for feature, change in feature_contributions(network, rows, inputs, counts):
        if softmax:
            change -= change.mean(1, keepdims=True)
        sizes[feature] = np.average(abs(change).mean(1), weights=counts)
    return sizes


def _unit_changes(layers: Sequence[GPLinear], inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields how the scores change when one input's curves are held at their means.

    Each tile comes as its inputs, and the changes ``(inputs, rows, outputs)``.
    """
    first, rest = layers[0], nn.Sequential(*layers[1:])
    height, width = tile_shape(len(inputs), max(layer.out_features for layer in layers))
    tiles, units = inputs.split(height), first(inputs).split(height)
    scores, every = [rest(part) for part in units], [*range(inputs.shape[1])]
    for start in range(0, len(every), width):
        columns = slice(start, start + width)
        own = own_parameters(first, every[columns])
        values = [curve_values(first, own, tile[:, columns]) for tile in tiles]
        means = sum(tile.sum(0) for tile in values) / len(inputs)
        for tile, sums, score in zip(values, units, scores, strict=True):
            yield columns, score - rest(sums - (tile - means).permute(2, 0, 1))


@torch.no_grad()
def unit_ranges(layers: Sequence[GPLinear], inputs: Tensor) -> Array:
    """Returns the range of each hidden unit's effect on each score, ``(outputs, units)``.

    The effect is the score's change when the unit's curves are held at their means. For a unit of
    the last hidden layer, its range is that of the unit's outer curve. `inputs` are the first
    layer's sums.
    """
    outputs = layers[-1].out_features
    ranges = [inputs.new_zeros(0, outputs)]
    for depth in range(1, len(layers)):
        inputs = layers[depth - 1](inputs) if depth > 1 else inputs
        low = inputs.new_full((inputs.shape[1], outputs), torch.inf)
        high = -low
        for units, change in _unit_changes(layers[depth:], inputs):
            low[units] = low[units].minimum(change.amin(1))
            high[units] = high[units].maximum(change.amax(1))
        ranges.append(high - low)
    return torch.cat(ranges).T.numpy()


def shares(values: Array) -> Array:
    return values / values.sum() if values.any() else values


@dataclass(frozen=True)
class Importance:
    """`values` are in the score's units, and `shares` add up to 1 unless nothing has an effect."""

    names: list[Any]  # texts, or for interactions pairs of them
    values: Array

    @property
    def shares(self) -> Array:
        return shares(self.values)

    @property
    def order(self) -> list[int]:
        """The positions of the names, with the most important first."""
        return sorted(range(len(self.names)), key=lambda index: -self.values[index])

    def ranking(self) -> dict[Any, float]:
        """Returns each name's share, with the largest first."""
        parts = self.shares
        return {self.names[index]: float(parts[index]) for index in self.order}

    def label(self, index: int) -> str:
        name = self.names[index]
        return " and ".join(map(feature_label, [name] if isinstance(name, str) else name))

    def cells(self) -> Cells:
        parts = self.shares
        rows = [[self.label(i), number(self.values[i]), f"{parts[i]:.1%}"] for i in self.order]
        return [["", "effect", "share"], *rows]

    def __str__(self) -> str:
        return text_table(self.cells())

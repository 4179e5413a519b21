"""Evaluates a network on a table's columns, and looks each category's values up.

A network has an input for every category. Its inputs for all rows would be far larger than the
table, and nearly all zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ... import functional
from ...data.columns import Array
from ...data.scaling import Scaling
from ...nn.ensemble import Ensemble
from ...nn.linear import GPLinear
from ...nn.network import Network
from .neurons import curve_values, layer_bias, own_parameters, tile_shape


class ColumnNetwork:
    """Splits a float64 network into its first layer, which is a sum over the columns, and the rest.

    Its methods take what `inputs` gives. `sources` has the columns that make up each *feature*, and
    by default each column is one.
    """

    @torch.no_grad()
    def __init__(
        self,
        first: GPLinear,
        rest: nn.Module,
        scaling: Scaling,
        sources: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.first, self.rest, self.scaling = first, rest, scaling
        count = len(scaling.limit)
        self.sources = [[column] for column in range(count)] if sources is None else sources
        self._curved = np.flatnonzero(scaling.limit).tolist()
        self._parameters = own_parameters(first, self._curved)
        # What a column's other inputs add at 0, and what each indicator adds to that at 1.
        self._levels = first.control_y.new_zeros(count, first.out_features)
        self._steps = first.control_y.new_zeros(1 + len(scaling.indicators), first.out_features)
        places = {each.input: place for place, each in enumerate(scaling.indicators, 1)}
        for column, group in enumerate(scaling.groups):
            if others := group[bool(scaling.limit[column]) :]:
                ends = self._levels.new_tensor([[0.0], [1.0]]).expand(2, len(others))
                at_zero, at_one = curve_values(first, own_parameters(first, others), ends).mT
                self._levels[column] = at_zero.sum(0)
                self._steps[[places.get(index, 0) for index in others]] = at_one - at_zero
        self._steps[0] = 0
        self._looked_up = sorted({each.column for each in scaling.indicators})

    @classmethod
    def of(cls, network: Network, scaling: Scaling) -> "ColumnNetwork":
        first, *later = network.layers
        return cls(first, nn.Sequential(*later), scaling)

    def inputs(self, rows: Array) -> Tensor:
        return torch.from_numpy(self.scaling.compact(rows))

    def sums(self, inputs: Tensor) -> Tensor:
        """Returns the first layer's outputs, ``(..., units)``."""
        flat, layer = inputs.flatten(0, -3), self.first
        sums = (self._levels.sum(0) + layer_bias(layer)).expand(len(flat), -1)
        if self._curved:
            control_x, control_y, lengthscale, alpha, noise = self._parameters
            kernel = lengthscale, 1 if alpha is None else alpha, noise
            sums = sums + layer.gain * functional.gp_linear(
                flat[:, self._curved, 0], control_x, control_y, *kernel, mean=layer.mean
            )
        for column in self._looked_up:
            sums = sums + self._steps[flat[:, column, 1].long()]
        return sums.reshape(*inputs.shape[:-2], layer.out_features)

    def parts(self, inputs: Tensor, features: Sequence[int]) -> Tensor:
        """Returns what each of these features adds to the sums, ``(features, rows, units)``."""
        pairs = [(place, c) for place, one in enumerate(features) for c in self.sources[one]]
        owners, columns = inputs.new_tensor(pairs).long().view(-1, 2).T
        values = self._levels[columns, None] + self._steps[inputs[:, columns, 1].T.long()]
        if len(curved := np.flatnonzero(self.scaling.limit[columns.numpy()])):
            own = columns[curved].tolist()
            found = curve_values(self.first, own_parameters(self.first, own), inputs[:, own, 0])
            values[curved] += found.permute(2, 0, 1)
        return values.new_zeros(len(features), *values.shape[1:]).index_add_(0, owners, values)

    def scores(self, inputs: Tensor) -> Tensor:
        height = tile_shape(max(len(inputs), 1), self.first.out_features)[0]
        return torch.cat([self.rest(self.sums(tile)) for tile in inputs.split(height)])


class _EachBag(nn.Module):
    """Takes all bags' units, ``(..., bags * units)``, to ``(..., bags, outputs)``."""

    def __init__(self, outer: Ensemble) -> None:
        super().__init__()
        self.outer = outer

    def forward(self, sums: Tensor) -> Tensor:
        bags = len(self.outer)
        scores: Tensor = self.outer(sums.reshape(-1, bags, sums.shape[-1] // bags).transpose(0, 1))
        return scores.transpose(0, 1).reshape(*sums.shape[:-1], bags, scores.shape[-1])


@dataclass(frozen=True)
class Bags:
    """Networks that were each trained on another half of the rows. They differ by chance alone."""

    inner: GPLinear  # The bags share their inputs, so their units lie side by side.
    outer: Ensemble
    scaling: Scaling

    def by_columns(
        self, *later: nn.Module, sources: Sequence[Sequence[int]] | None = None
    ) -> ColumnNetwork:
        """Its scores are ``(rows, bags, outputs)``, and pass through the `later` modules."""
        rest = nn.Sequential(_EachBag(self.outer), *later)
        return ColumnNetwork(self.inner, rest, self.scaling, sources)


def standard_error(deviations: Array, axis: int) -> Array:
    """Takes the bags' distances from the model's own figure, so that a bias of its counts too.

    A few bags only estimate their spread, so this is the sd of Student's t.
    """
    found: Array = np.hypot.reduce(deviations, axis) / np.sqrt(deviations.shape[axis] - 2)
    return found

"""Shares a row's score out among its features, as Shapley values over real background rows.

A *coalition* takes some features from the row and the others from a background row. The first layer
is a sum over the features, so a coalition's sums are a matrix product, and only the later layers
are evaluated for it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core import memory
from ..._core.progress import Advance, unshown
from ...data.columns import Array
from ...data.text import Cells, feature_label, number, text_table
from .model import ExplainedModel
from .neurons import tile_shape

_EXACT_COALITIONS, _SAMPLED_COALITIONS = 1 << 15, 1 << 13  # for each row
_MOST_EXACT = 7  # With more features, all their subsets would leave too few background rows.
_LEAST_BACKGROUND, _MEAN_ROWS = 8, 10_000


@dataclass(frozen=True)
class Contributions:
    """Each feature's share of each row's score: ``base + values.sum(1)`` is the score."""

    feature_names: list[str]
    output: str
    base: float  # the mean score of the Explainer's rows
    values: Array  # (rows, features)

    @property
    def scores(self) -> Array:
        scores: Array = self.base + self.values.sum(1)
        return scores

    def cells(self) -> Cells:
        """Returns a table of the first few rows, with the largest shares first."""
        shown = self.values[:5]
        size = abs(shown).max(initial=0)
        lines = [
            [feature_label(self.feature_names[i]), *map(number, shown[:, i])]
            for i in np.argsort(-abs(shown).sum(0), kind="stable")
        ]
        return [
            ["", *(f"row {index}" for index in range(len(shown)))],
            ["mean score", *[number(self.base, size)] * len(shown)],
            *lines,
            [self.output, *(number(score, size) for score in self.scores[:5])],
        ]

    def __str__(self) -> str:
        return text_table(self.cells())


class _Coalitions(NamedTuple):
    """Holds ``(background rows, coalitions, features)`` twice."""

    members: (
        Array  # 1 where the feature comes from the explained row. The first coalition is empty.
    )
    weights: Array  # of the coalition's score in the feature's Shapley value


def _every_subset(features: int, background: int) -> _Coalitions:
    members = (np.arange(2**features)[:, None] >> np.arange(features)) & 1
    chances = np.array([1 / (features * math.comb(features - 1, k)) for k in range(features)])
    weights = (2 * members - 1) * chances[members.sum(1, keepdims=True) - members]
    return _Coalitions(*(np.tile(t.astype(float), (background, 1, 1)) for t in (members, weights)))


def _two_orders(features: int, background: int) -> _Coalitions:
    """Adds the features in a random order and in its reverse, which is exact for pairs."""
    turns = np.random.default_rng(0).random((background, 1, features)).argsort(2)
    turns = np.stack([turns, features - 1 - turns], 1)
    steps, shape = np.arange(features + 1)[:, None], (background, -1, features)
    weights = 0.5 * (turns == steps - 1) - 0.5 * (turns == steps)
    return _Coalitions((turns < steps).astype(float).reshape(shape), weights.reshape(shape))


def _coalitions(features: int, rows: int) -> _Coalitions:
    if features <= _MOST_EXACT:
        return _every_subset(features, min(rows, _EXACT_COALITIONS >> features))
    each = 2 * (features + 1)
    background = max(_SAMPLED_COALITIONS // each, _LEAST_BACKGROUND)
    # A small table's rows all serve equally often.
    background -= background % rows if rows < background else 0
    size = 5 * 8 * background * each * features
    memory.require(f"sharing a score among {features:,} features", size, torch.device("cpu"))
    return _two_orders(features, background)


@torch.no_grad()
def shapley_values(
    model: ExplainedModel, rows: Array, output: int, advance: Advance = unshown
) -> Contributions:
    network, values = model.by_columns, np.zeros(rows.shape)
    names = model.feature_names, model.output_names[output]
    if not (used := [i for i in range(rows.shape[1]) if i not in model.ignored]):
        return Contributions(*names, float(model.scores(rows[:1])[0, output]), values)

    def score(sums: Tensor) -> Tensor:
        found: Tensor = network.rest(sums)[..., output]
        return found

    members, weights = map(torch.from_numpy, _coalitions(len(used), len(model.data)))
    picks = np.resize(model.sample(len(members)), len(members))
    inputs = model.inputs(model.data[picks])
    sums, parts = network.sums(inputs), network.parts(inputs, used).transpose(0, 1)
    others = (sums[:, None] - members @ parts).flatten(0, 1)
    members, weights = members.flatten(0, 1), weights.flatten(0, 1) / len(picks)
    height = tile_shape(_MEAN_ROWS, len(used) * sums.shape[1])[0]
    for start in range(0, len(rows), height):
        own = network.parts(model.inputs(rows[start : start + height]), used)
        for row, part in enumerate(own.transpose(0, 1), start):
            values[row, used] = score(others.addmm(members, part)) @ weights
            advance(1)

    # The background's mean is off by chance. As far as the score is linear in the first layer's
    # sums, that is known and is taken out, so an additive model is exact for any background.
    shifts = np.zeros(len(used))
    if len(picks) < len(model.data):
        with torch.inference_mode(False), torch.enable_grad():
            (slopes,) = torch.autograd.grad(
                score(free := sums.clone().requires_grad_()).sum(), free
            )
        whole = model.inputs(model.data[model.sample(_MEAN_ROWS)])
        means = sum(network.parts(tile, used).sum(1) for tile in whole.split(height)) / len(whole)
        shifts = ((parts.mean(0) - means) @ slopes.mean(0)).numpy()
    values[:, used] += shifts
    return Contributions(*names, float(score(sums).mean() - shifts.sum()), values)

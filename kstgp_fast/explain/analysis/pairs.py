"""Ranks the pairs of features that act together, and measures a pair's joint effect."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...data.columns import Array
from ...data.text import Cells, feature_label, number, text_table
from ...data.times import Time
from .effects import feature_grid, score_changes, user_values, value_labels
from .importance import Importance
from .model import ExplainedModel
from .support import split_scores

PAIR_RESOLUTION = 20
_MOST_FEATURES, _SWAPS = 40, 1000
_ROUNDING = (
    1e-5  # of the largest importance. Curves that were trained in float32 are no straighter.
)
_SHOWN = 7  # rows and columns of a printed table


@dataclass(frozen=True)
class PairEffect:
    """How the score changes when two features are set together. Arrays are ``(first, second)``.

    `mean` and `sd` are as in an Effect. `interaction` is what is left of `mean` without the best
    sum of one effect for each feature.
    """

    features: tuple[str, str]
    output: str
    categorical: tuple[bool, bool]
    times: tuple[Time | None, Time | None]
    values: tuple[NDArray[Any], NDArray[Any]]
    mean: Array
    interaction: Array
    sd: Array | None
    shares: Array  # of the rows that lie nearest to each pair of values
    possible: NDArray[np.bool_]  # False where the data rules a pair of values out

    def labels(self, side: int) -> list[str]:
        values = self.values[side]
        return value_labels(values, self.categorical[side], self.times[side]) if len(values) else []

    def cells(self) -> Cells:
        down, across = (
            np.unique(np.linspace(0, size - 1, min(size, _SHOWN)).round().astype(int))
            for size in self.mean.shape
        )
        first, second = self.labels(0), self.labels(1)
        header = [" \\ ".join(map(feature_label, self.features)), *(second[j] for j in across)]
        rows = [
            [
                first[i],
                *(number(float(self.mean[i, j])) if self.possible[i, j] else "" for j in across),
            ]
            for i in down
        ]
        return [header, *rows]

    def __str__(self) -> str:
        return text_table(self.cells())


def _side(model: ExplainedModel, feature: int, resolution: int) -> tuple[Array, NDArray[np.intp]]:
    """Returns what `feature_grid` does, with only the commonest of many categories."""
    grid, nearest = feature_grid(model, feature, resolution)
    counts = np.bincount(nearest[nearest >= 0], minlength=len(grid))
    kept = np.sort(np.argsort(-counts, kind="stable")[:resolution])
    return grid[kept], np.where(np.isin(nearest, kept), np.searchsorted(kept, nearest), -1)


def pair_effect(
    model: ExplainedModel, features: tuple[int, int], output: int, resolution: int
) -> PairEffect:
    a, b = features
    if a == b:
        raise ValueError(f"a pair needs two features; got {model.feature_names[a]!r} twice")
    (first, down), (second, across) = (_side(model, each, resolution) for each in features)
    shape, placed = (len(first), len(second)), (down >= 0) & (across >= 0)
    shares = np.zeros(shape)
    np.add.at(shares, (down[placed], across[placed]), 1 / len(placed))
    values = np.reshape([*itertools.product(first, second)], (-1, 2))
    mean, _, _, sd = score_changes(model, features, values, shares.ravel(), output)
    mean, possible = mean.reshape(shape), model.support.meet(features, (first, second))
    interaction = mean
    if mean.size:
        weights = np.where(possible, 1, 1e-6)
        effects, levels = split_scores(mean[..., None], weights, np.ones(len(first)))
        interaction = mean - effects - levels.T
    times = model.encoding.times
    return PairEffect(
        (model.feature_names[a], model.feature_names[b]),
        model.output_names[output],
        (a in model.choices, b in model.choices),
        (times.get(a), times.get(b)),
        (user_values(model, a, first), user_values(model, b, second)),
        mean,
        interaction,
        None if sd is None else sd.reshape(shape),
        shares,
        possible,
    )


@torch.no_grad()
def pair_strengths(model: ExplainedModel) -> Importance:
    """Gives rows another row's value of one feature, of the other, and of both.

    Where the features only add up, the change from both is the sum of the other two changes.
    """
    importance, network = model.feature_importance(), model.by_columns
    features = sorted(i for i in importance.order[:_MOST_FEATURES] if importance.values[i] > 0)
    rows, donors = np.random.default_rng(0).integers(len(model.data), size=(2, _SWAPS))
    inputs, given = (model.inputs(model.data[each]) for each in (rows, donors))
    sums, moves = network.sums(inputs), network.parts(given, features)
    moves -= network.parts(inputs, features)
    score, alone = network.rest(sums), [network.rest(sums + move) for move in moves]
    could_have = [
        model.support.weights(feature, model.data[donors, feature], rows).diagonal().copy()
        for feature in features
    ]
    names, values = [], []
    for a, b in itertools.combinations(range(len(features)), 2):
        excess = network.rest(sums + moves[a] + moves[b]) - alone[a] - alone[b] + score
        if model.softmax:
            excess -= excess.mean(1, keepdim=True)
        # Four independent values make up the excess, which doubles its size.
        sizes = excess.abs().mean(1).numpy() / 2
        values.append(np.average(sizes, weights=np.minimum(could_have[a], could_have[b])))
        names.append((model.feature_names[features[a]], model.feature_names[features[b]]))
    strengths = np.array(values, dtype=float)
    return Importance(names, strengths * (strengths > _ROUNDING * importance.values.max()))

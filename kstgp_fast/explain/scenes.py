"""Chooses what the figures and the report show: which rows, features and units."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core import checks
from ..data.columns import Array
from .analysis.effects import RESOLUTION, Effect, feature_effect
from .analysis.importance import Importance
from .analysis.model import ExplainedModel
from .analysis.pairs import PAIR_RESOLUTION, PairEffect, pair_effect
from .analysis.sampled_curves import LayerCurves, network_curves
from .analysis.trace import Trace, trace_row

Pair = tuple[str | int, str | int]
MOST_FEATURES, MOST_UNITS, MOST_BARS = 6, 4, 15
_CURVE_SAMPLES = 120
_BLENDED = 15  # A made-up row blends this many real ones, and at least _LEAST_BLENDED.
_LEAST_BLENDED = 5


class Traced(NamedTuple):
    """Holds one or two encoded rows of ``model.in_columns``."""

    rows: Array
    are_made_up: bool


@dataclass(frozen=True)
class Scene:
    """Holds the results of the analyses that the diagram shows."""

    model: ExplainedModel
    curves: tuple[LayerCurves, ...]
    traces: list[Trace]
    output: int
    features: Importance
    units: Importance
    shown: list[list[int]]  # for each layer, the inputs that are drawn

    @property
    def resolution(self) -> float:
        """A difference of the score that its digits must show."""
        return float((self.units if self.units.names else self.features).values.max())

    def omissions(self) -> str:
        """Returns a sentence on what the figure leaves out, or "" if it shows everything."""
        parts = [
            f"the {shown} most important of {len(whole.names)} {kind}"
            for shown, whole, kind in (
                (len(self.shown[0]), self.features, "features"),
                (sum(map(len, self.shown[1:])), self.units, "units"),
            )
            if shown < len(whole.names)
        ]
        if len(self.model.output_names) > 1:
            parts.append(f"1 of {len(self.model.output_names)} outputs")
        return f"Shown: {', '.join(parts)}. Sums include the rest." if parts else ""

    def drawn_curves(self) -> list[tuple[int, int, int]]:
        """Returns the layer, the output and the input of each curve in the figure."""
        levels = enumerate(itertools.pairwise([*self.shown, [self.output]]))
        return [(d, o, i) for d, (inputs, outputs) in levels for o in outputs for i in inputs]


def network_scene(
    model: ExplainedModel,
    traced: Traced,
    output: int,
    max_features: int = MOST_FEATURES,
    max_units: int = MOST_UNITS,
) -> Scene:
    """Picks the most important features and units."""
    rows, own = model.in_columns.own_rows(traced.rows), model.own
    features, units = own.feature_importance(), own.unit_importance(output)
    shown = [sorted(_leading(own, max_features))]
    max_units = checks.integer("max_units", max_units)
    for part in own.unit_slices:
        shown.append(sorted(Importance(units.names[part], units.values[part]).order[:max_units]))
    traces = [trace_row(own, row, hide_ignored=traced.are_made_up) for row in rows]
    return Scene(
        own, network_curves(own, _CURVE_SAMPLES, rows), traces, output, features, units, shown
    )


def _leading(model: ExplainedModel, count: int) -> list[int]:
    """Returns the most important features. An ignored one has nothing to draw but its values."""
    order = model.feature_importance().order
    used = [feature for feature in order if feature not in model.ignored]
    return (used or order)[: checks.integer("max_features", count)]


def traced_rows(model: ExplainedModel, table: Any, output: int) -> Traced:
    """Returns the user's one or two rows, or made-up typical ones if `table` is None."""
    if table is None:
        return Traced(_typical_rows(model.in_columns, output), True)
    rows = model.column_rows(table)
    if len(rows) > 2:
        raise ValueError(f"at most 2 rows can be traced in a figure; got {len(rows)}")
    return Traced(rows, False)


def _typical_rows(model: ExplainedModel, output: int) -> Array:
    """Makes up a row like the median one of the high scorers, and one like that of the rest."""
    outside = (model.data < model.low) | (model.data > model.high)
    usual = ~(outside & model.is_number(model.data)).any(1)
    rows = model.data[usual] if usual.sum() >= _LEAST_BLENDED else model.data
    scores = model.scores(rows)
    if model.classes is None:
        high = scores[:, output] > np.median(scores[:, output])
    else:
        high = model.class_indices(scores) == (output if model.softmax else 1)
    order = np.argsort(scores[:, output])
    made_up = []
    for side in filter(len, (order[high[order]], order[~high[order]])):
        # A blend of a whole side could fall between its clusters, where the score is another.
        pool = rows[side] if len(side) >= _LEAST_BLENDED else rows
        distances = model.distances(rows[side[len(side) // 2]], pool)
        made_up.append(_blend(model, pool[distances.argsort(kind="stable")[:_BLENDED]]))
    return np.array(made_up)


def _blend(model: ExplainedModel, rows: Array) -> Array:
    """Returns the rounded mean of each column of numbers, and the commonest value of any other."""
    blend, is_number = np.empty(rows.shape[1]), model.is_number(rows)
    for feature, column in enumerate(rows.T):
        numbers = column[is_number[:, feature]]
        if feature in model.choices or 2 * len(numbers) < len(column):
            values, counts = np.unique(column, return_counts=True)
            blend[feature] = values[counts.argmax()]
        elif feature in model.encoding.times:
            blend[feature] = np.quantile(numbers, 0.5, method="lower")
        else:
            digits = 2 - math.floor(math.log10(np.clip(model.ranges[feature], 1e-300, 1e300)))
            is_whole = (numbers == numbers.round()).all()
            mean = float((numbers / len(numbers)).sum())
            blend[feature] = round(mean, min(digits, 0) if is_whole else digits)
    return blend


def measured_effect(
    model: ExplainedModel, feature: str | int | Pair, output: int, resolution: int | None = None
) -> Effect | PairEffect:
    if not isinstance(feature, tuple | list):
        return feature_effect(model, model.feature_index(feature), output, resolution or RESOLUTION)
    if len(feature) != 2:
        raise ValueError(f"an effect is of one feature or of a pair; got {feature!r}")
    first, second = map(model.feature_index, feature)
    return pair_effect(model, (first, second), output, resolution or PAIR_RESOLUTION)


class ShownEffects(NamedTuple):
    effects: list[Effect | PairEffect]
    shares: dict[str, float]  # of the importance, for every feature


def shown_effects(
    model: ExplainedModel,
    features: Iterable[str | int | Pair] | None,
    output: int,
    max_features: int,
) -> ShownEffects:
    """Measures the effects of `features`, or of the most important ones if that is None."""
    if features is None:
        features = _leading(model, max_features)
    named = [features] if isinstance(features, str | int | np.integer) else features
    if not (effects := [measured_effect(model, each, output) for each in named]):
        raise ValueError("features must name at least one feature")
    return ShownEffects(effects, model.feature_importance().ranking())

"""Chooses what the figures and the report show: which rows, features and units."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core import checks
from .analysis.columns import Array
from .analysis.curves import LayerCurves, network_curves
from .analysis.effects import RESOLUTION, Effect, feature_effect
from .analysis.importance import Importance
from .analysis.model import ExplainedModel
from .analysis.trace import Trace, trace_row

MOST_FEATURES, MOST_UNITS, MOST_BARS = 6, 4, 15
_CURVE_SAMPLES = 120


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
    rows: Array,
    output: int,
    max_features: int = MOST_FEATURES,
    max_units: int = MOST_UNITS,
) -> Scene:
    """Picks the most important features and units. `rows` come from `traced_rows`."""
    rows, own = model.in_columns.own_rows(rows), model.own
    features, units = own.feature_importance(), own.unit_importance(output)
    shown = [sorted(features.order[: checks.integer("max_features", max_features)])]
    max_units = checks.integer("max_units", max_units)
    for part in own.unit_slices:
        shown.append(sorted(Importance(units.names[part], units.values[part]).order[:max_units]))
    curves, traces = network_curves(own, _CURVE_SAMPLES, rows), [trace_row(own, r) for r in rows]
    return Scene(own, curves, traces, output, features, units, shown)


def traced_rows(model: ExplainedModel, table: Any, output: int) -> Array:
    """Returns the user's one or two rows, or typical ones if `table` is None."""
    if table is None:
        return _typical_rows(model.in_columns, output)
    rows = model.column_rows(table)
    if len(rows) > 2:
        raise ValueError(f"at most 2 rows can be traced in a figure; got {len(rows)}")
    return rows


def _typical_rows(model: ExplainedModel, output: int) -> Array:
    """Returns the median row of the high scorers and of the rest, avoiding outliers if it can."""
    outside = (model.data < model.low) | (model.data > model.high)
    usual = ~(outside & model.is_number(model.data)).any(1)
    rows = model.data[usual] if usual.sum() >= 2 else model.data
    scores = model.scores(rows)
    if model.classes is None:
        high = scores[:, output] > np.median(scores[:, output])
    else:
        high = model.class_indices(scores) == (output if model.softmax else 1)
    order = np.argsort(scores[:, output])
    sides = (order[high[order]], order[~high[order]])
    return rows[[side[len(side) // 2] for side in sides if len(side)]]


class ShownEffects(NamedTuple):
    effects: list[Effect]
    shares: list[float]  # of the importance, for each of these features
    total: int  # the number of features, shown or not


def shown_effects(
    model: ExplainedModel, features: Iterable[str | int] | None, output: int, max_features: int
) -> ShownEffects:
    """Measures the effects of `features`, or of the most important ones if that is None."""
    importance = model.feature_importance()
    if features is None:
        features = importance.order[: checks.integer("max_features", max_features)]
    named = [features] if isinstance(features, str | int | np.integer) else features
    if not (shown := [*map(model.feature_index, named)]):
        raise ValueError("features must name at least one feature")
    effects = [feature_effect(model, index, output, RESOLUTION) for index in shown]
    return ShownEffects(effects, importance.shares[shown].tolist(), len(importance.names))

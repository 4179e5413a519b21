"""The entry point: one model and its data, and every explanation of them."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._core import checks
from .._core.extras import require
from ..io import files
from .analysis import counterfactuals
from .analysis.columns import Array
from .analysis.curves import Curves, network_curves
from .analysis.importance import Importance, feature_effects, unit_ranges
from .analysis.model import ExplainedModel
from .analysis.text import printable
from .analysis.trace import Trace, trace_row
from .repetitions import Tradeoff

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .analysis.symbolic import Formula
    from .plots.diagram import Scene


class Explainer:
    """Explains a KSTNetwork or a fitted estimator, as it is now, on the rows `X`.

    Args:
        X: an array, tensor or DataFrame in the units that `model` takes, usually the training rows.
        feature_names, output_names: by default from the estimator or the DataFrame.
        classes: makes a bare network a classifier: two labels if its one output is the log-odds of
            the second, and otherwise one for each output.

    A feature or an output is given by its name or its position.
    """

    def __init__(
        self,
        model: Any,
        X: Any,
        *,
        feature_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        classes: Sequence[Any] | None = None,
    ) -> None:
        with torch.inference_mode(False):  # Reverse analysis differentiates through the copy.
            self._model = ExplainedModel(model, X, feature_names, output_names, classes)

    def curves(self, resolution: int = 200) -> Curves:
        """Every curve over the range of its inputs, with its control points and band."""
        return network_curves(self._model, checks.integer("resolution", resolution, least=2))

    @functools.cached_property
    def _feature_effects(self) -> Array:
        model = self._model
        return feature_effects(model.network, model.inputs(model.data), softmax=model.softmax)

    def feature_importance(self) -> Importance:
        """The mean absolute change of the score when a feature's curves are held at their means."""
        return Importance(self._model.feature_names, self._feature_effects.copy())

    def unit_importance(self, output: str | int | None = None) -> Importance:
        """The range of each outer curve over the data: for one output, or the mean over all."""
        model = self._model
        ranges = unit_ranges(model.network, model.inputs(model.data))
        values = ranges.mean(0) if output is None else ranges[model.output_index(output)]
        return Importance(model.unit_names, values)

    def trace(self, row: Any) -> Trace:
        """The value of every neuron for one row: a sequence, a Series or a dict."""
        rows = self._model.rows(row)
        if len(rows) != 1:
            raise ValueError(f"trace takes one row; got {len(rows)}")
        return trace_row(self._model, rows[0])

    @torch.inference_mode(False)
    def counterfactuals(
        self,
        rows: Any,
        target_class: Any = None,
        *,
        score: Any = None,
        output: str | int | None = None,
        bounds: counterfactuals.Bounds | None = None,
        locked: Iterable[str | int] = (),
        margin: float = 0.01,
        tries: int = 24,
    ) -> counterfactuals.Counterfactuals:
        """The smallest change found that takes each row to `target_class`, or to `score`.

        Args:
            target_class, score: one of them; one value, or one for each row.
            output: whose score, where there are several.
            bounds: ``{feature: (low, high)}``, with None for no limit. Any other feature stays in
                the data's range, widened to hold the row.
            locked: features that keep their values, whatever their bounds.
            margin: by how much the class's logit must lead.
            tries: starting points for each row. The search is local, so more can find a smaller
                change, or one where fewer found none.
        """
        model = self._model
        rows = model.rows(rows)
        if (target_class is None) == (score is None):
            raise ValueError("give either target_class or score")
        if score is None:
            goal = counterfactuals.class_goal(model, target_class, len(rows), margin)
        elif output is None and len(model.output_names) > 1:
            raise ValueError("the model has several outputs; say with output= whose score it is")
        else:
            goal = counterfactuals.score_goal(model, rows, score, model.output_index(output or 0))
        low, high = counterfactuals.allowed_box(
            model, rows, {} if bounds is None else bounds, locked
        )
        return counterfactuals.find(model, rows, goal, low, high, checks.integer("tries", tries))

    def formula(self) -> "Formula":
        """The closed form, in SymPy."""
        from .analysis.symbolic import closed_form

        return closed_form(self._model)

    def plot_network(
        self, rows: Any = None, *, output: str | int = 0, max_features: int = 6, max_units: int = 4
    ) -> "Figure":
        """The network with its curves in place, and one or two `rows` traced through it.

        By default they are a typical row from either side of the output.
        """
        require("drawing", "matplotlib")
        from .plots import diagram, style

        scene = self._scene(rows, output, max_features, max_units)
        return diagram.draw_network(style.pyplot_figure(), scene)

    def plot_importance(self, max_bars: int = 15) -> "Figure":
        require("drawing", "matplotlib")
        from .plots import charts, style

        parts = self.feature_importance(), self.unit_importance()
        max_bars = checks.integer("max_bars", max_bars)
        return charts.draw_importance(style.pyplot_figure(), *parts, max_bars)

    def plot_learning(self) -> "Figure":
        """An estimator's loss and score at each epoch."""
        require("drawing", "matplotlib")
        from .plots import charts, style

        history = self._model.history
        if history is None:
            raise ValueError("a bare network has no record of its training; an estimator has")
        return charts.draw_learning(
            style.pyplot_figure(), history, self._model.classes is not None
        )

    def report(
        self,
        path: files.PathLike,
        *,
        title: str = "What the network does",
        rows: Any = None,
        output: str | int = 0,
        tradeoff: Tradeoff | None = None,
    ) -> Path:
        """Writes every explanation as one HTML file that needs no other, and returns its path.

        It shows the values of the traced `rows`, which by default come from the data. A failure
        leaves an older report whole.
        """
        require("drawing", "matplotlib")
        from . import report

        if tradeoff is not None and not isinstance(tradeoff, Tradeoff):
            raise TypeError(f"tradeoff must come from tradeoff(); got {type(tradeoff).__name__}")
        scene, units = self._scene(rows, output, 6, 4), self.unit_importance()
        page = report.html_page(scene, units, self.counterfactuals, title, tradeoff)
        files.write_whole(path, printable(page).encode())
        return Path(path)

    def _scene(self, rows: Any, output: str | int, max_features: int, max_units: int) -> "Scene":
        from .plots.diagram import Scene

        model, index = self._model, self._model.output_index(output)
        rows = _typical_rows(model, index) if rows is None else model.rows(rows)
        if len(rows) > 2:
            raise ValueError(f"at most 2 rows can be traced in a figure; got {len(rows)}")
        features, units = self.feature_importance(), self.unit_importance(index)
        return Scene(
            model,
            network_curves(model, 120, rows),
            [trace_row(model, row) for row in rows],
            index,
            features,
            units,
            sorted(features.order[: checks.integer("max_features", max_features)]),
            sorted(units.order[: checks.integer("max_units", max_units)]),
        )


def _typical_rows(model: ExplainedModel, output: int) -> Array:
    """The middle row of those with a high score, then of the others. Outliers come last."""
    usual = ((model.data >= model.low) & (model.data <= model.high)).all(1)
    rows = model.data[usual] if usual.sum() >= 2 else model.data
    scores = model.scores(rows)
    if model.classes is None:
        high = scores[:, output] > np.median(scores[:, output])
    else:
        high = model.class_indices(scores) == (output if model.softmax else 1)
    order = np.argsort(scores[:, output])
    sides = (order[high[order]], order[~high[order]])
    return rows[[side[len(side) // 2] for side in sides if len(side)]]

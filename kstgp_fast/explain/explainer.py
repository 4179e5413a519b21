"""The Explainer holds one model and its data, and offers every analysis and figure of them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch

from .._core import checks
from .._core.extras import require
from .._core.progress import progress_bar
from ..data.text import printable
from ..io import files
from . import scenes
from .analysis import counterfactuals
from .analysis.contributions import Contributions, shapley_values
from .analysis.effects import Effect
from .analysis.importance import Importance
from .analysis.pairs import PairEffect, pair_strengths
from .analysis.pipeline import explained
from .analysis.sampled_curves import Curves, network_curves
from .analysis.trace import Trace, trace_row
from .formulas import FormulaResult, find_formula
from .named import NamedCurves, name_curves
from .repetitions import Tradeoff

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .analysis.symbolic import Formula

_DOTS = 300


class Explainer:
    """Explains a network or a fitted estimator on the rows `X`.

    It works on a copy, so make a new one after more training. Its methods take a feature or an
    output by name or by position.

    Args:
        model: a GPNetwork, a KSTNetwork, a fitted KSTGPClassifier or KSTGPRegressor, or a Pipeline
            or TransformedTargetRegressor around one of those two. Or an nn.Sequential of GPLinear
            layers and networks, which may start with a Scaler.
        X: an array, tensor or data frame in the units that `model` takes, often the training rows.
        feature_names, output_names: by default they come from the estimator or the data frame.
        classes: the labels that make a bare network a classifier. Give two if its one output is the
            log-odds of the second, and otherwise one for each output.

    Example:
        >>> network, X = kg.KSTNetwork(2), torch.rand(50, 2)
        >>> explainer = kg.explain.Explainer(network, X, feature_names=["age", "dose"])
        >>> sorted(explainer.feature_importance().ranking())
        ['age', 'dose']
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
        with torch.inference_mode(False):  # Counterfactuals differentiate through the copy.
            self._model = explained(model, X, feature_names, output_names, classes)

    def curves(self, resolution: int = 200) -> Curves:
        """Samples every curve over the range of its input.

        Args:
            resolution: the number of samples of each curve.

        Returns:
            A LayerCurves for each layer, with their control points and bands. The first is also
            called `inner`, and the last `outer`.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.curves(10).inner.y.shape
            (2, 3, 10)
        """
        return network_curves(self._model.own, checks.integer("resolution", resolution, least=2))

    def feature_importance(self) -> Importance:
        """Measures how much each feature moves the score.

        Returns:
            An Importance. A feature's value is the mean absolute distance of a row's score from its
            mean over the values that the feature could have in that row.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.feature_importance().names
            ['x0', 'x1', 'x2']
        """
        return self._model.in_columns.feature_importance()

    @overload
    def effect(
        self, feature: str | int, *, output: str | int = 0, resolution: int | None = None
    ) -> Effect: ...

    @overload
    def effect(
        self, feature: scenes.Pair, *, output: str | int = 0, resolution: int | None = None
    ) -> PairEffect: ...

    def effect(
        self,
        feature: str | int | scenes.Pair,
        *,
        output: str | int = 0,
        resolution: int | None = None,
    ) -> Effect | PairEffect:
        """Measures the net effect of a feature, or of a pair, on the score, through every unit.

        Args:
            feature: its name or its position, or a tuple of two.
            output: the output to measure.
            resolution: the number of points of a numeric feature's grid: by default 60, and 20 in
                a pair.

        Returns:
            An Effect, with the `mean` change of the score at each of the feature's `values`, an
            estimator's standard error `sd` of that, and its spread over the rows from `low` to
            `high`. For a pair, a PairEffect over a grid of both. They print as tables.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.effect("x1", resolution=10).mean.shape
            (10,)
        """
        model = self._model.in_columns
        if resolution is not None:
            resolution = checks.integer("resolution", resolution, least=2)
        return scenes.measured_effect(model, feature, model.output_index(output), resolution)

    def interactions(self) -> Importance:
        """Measures how far each pair of features does more than add up.

        Returns:
            An Importance whose names are pairs, among the 40 most important features. All its
            values are 0 for an additive model.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(2), torch.rand(50, 2))
            >>> explainer.interactions().names
            [('x0', 'x1')]
        """
        return pair_strengths(self._model.in_columns)

    def contributions(
        self, X: Any, *, output: str | int = 0, progress: bool = False
    ) -> Contributions:
        """Shares each row's score out among its features, as Shapley values.

        Args:
            X: one row or a table of rows. The Explainer's own rows are the background.
            output: the output to share out.
            progress: whether to show a progress bar, which needs tqdm.

        Returns:
            Contributions, in which ``base + values.sum(1)`` is the score. They print as a table.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.contributions(torch.rand(4, 3)).values.shape
            (4, 3)
        """
        model, rows = self._model.in_columns, self._model.column_rows(X)
        with progress_bar(progress, "sharing", len(rows), "row") as advance:
            return shapley_values(model, rows, model.output_index(output), advance)

    def unit_importance(self, output: str | int | None = None) -> Importance:
        """Measures how much each unit moves the score.

        Args:
            output: the output to measure. The default is the mean over all outputs.

        Returns:
            An Importance. A unit's value is the range of its outer curve over the data. In an
            earlier hidden layer it is the range of the score's change when the unit's curves are
            held at their means.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.unit_importance().names
            ['unit 1', 'unit 2']
        """
        index = None if output is None else self._model.output_index(output)
        return self._model.own.unit_importance(index)

    def trace(self, row: Any) -> Trace:
        """Follows one row through the network.

        Args:
            row: a sequence, a Series or a dict.

        Returns:
            A Trace with the value of every neuron. It prints as a table for each layer.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> trace = explainer.trace([0.1, 0.5, 0.9])
            >>> np.allclose(trace.outer.sum(1) + trace.bias, trace.score)
            True
        """
        rows = self._model.column_rows(row)
        if len(rows) != 1:
            raise ValueError(f"trace takes one row; got {len(rows)}")
        return trace_row(self._model.in_columns, rows[0])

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
        margin: float = counterfactuals.MARGIN,
        tries: int = counterfactuals.TRIES,
    ) -> counterfactuals.Counterfactuals:
        """Searches for the smallest change that takes each row to a class or to a score.

        Args:
            rows: one row or a table of rows.
            target_class, score: the goal. Give one of them, as one value or one for each row.
            output: the output that must reach `score`, if the model has several.
            bounds: ``{feature: (low, high)}``, with None for no limit. Any other feature stays in
                the data's range, widened to hold the row, or among its categories.
            locked: the features that keep their values, whatever their bounds.
            margin: how far the logit of `target_class` must lead.
            tries: the number of starting points for each row. The search is local, so more tries
                can find a smaller change, or find one where fewer found none.

        Returns:
            Counterfactuals with the changed `rows`, and whether each was `found`.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> goal = explainer.trace([0.6, 0.6, 0.6]).score[0]
            >>> explainer.counterfactuals([0.5, 0.5, 0.5], score=goal).rows.shape
            (1, 3)
        """
        model, rows = self._model.in_columns, self._model.column_rows(rows)
        if (target_class is None) == (score is None):
            raise ValueError("give either target_class or score")
        if score is None:
            goal = counterfactuals.class_goal(model, target_class, len(rows), margin)
        elif output is None and len(model.output_names) > 1:
            raise ValueError("the model has several outputs; say with output= whose score it is")
        else:
            goal = counterfactuals.score_goal(model, rows, score, model.output_index(output or 0))
        bounds, tries = {} if bounds is None else bounds, checks.integer("tries", tries)
        return counterfactuals.find(model, rows, goal, bounds, locked, tries)

    def formula(self) -> "Formula":
        """Writes the model in closed form.

        Returns:
            A Formula, which gives SymPy expressions and LaTeX.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.formula().symbols
            [x0, x1, x2]
        """
        from .analysis.symbolic import closed_form

        return closed_form(self._model.own)

    def named_curves(self, progress: bool = False) -> NamedCurves:
        """Finds the nearest simple form for every curve, which takes about 50 ms each.

        Args:
            progress: whether to show a progress bar, which needs tqdm.

        Returns:
            A list with each curve's `form`, SymPy `expression` and `error`. It prints as a table.

        Example:
            >>> network = kg.GPNetwork([1, 1], init=kg.CurveInit(scale=0))
            >>> kg.explain.Explainer(network, torch.rand(50, 1)).named_curves()[0].form
            'line'
        """
        model = self._model.own
        levels = enumerate(itertools.pairwise(map(len, model.level_names)))
        curves = [
            (depth, output, index)
            for depth, (inputs, outputs) in levels
            for output, index in np.ndindex(outputs, inputs)
        ]
        with progress_bar(progress, "naming", len(curves), "curve") as advance:
            return name_curves(model, curves, advance)

    def find_formula(self, output: str | int = 0, **options: Any) -> FormulaResult:
        """Searches for a short formula for the model's scores on the data.

        A trained model is seldom exactly a formula, so here a short one counts as found if it
        follows the scores within `tolerance`.

        Args:
            output: the output to describe.
            options: the keywords of `find_formula`. Here `tolerance` is 0.01 by default.

        Returns:
            The same kind of result as `find_formula`.

        Example:
            >>> network = kg.GPNetwork([2, 1], init=kg.CurveInit(scale=0))
            >>> kg.explain.Explainer(network, torch.rand(50, 2)).find_formula().found
            True
        """
        model = self._model.in_columns
        scores = model.scores(model.data)[:, model.output_index(output)]
        options = {"feature_names": model.feature_names, "tolerance": 0.01, **options}
        table = replace(model.encoding, timed=()).decode(model.data).copy()  # Times stay seconds.
        table[:, list(model.ignored)] = 0
        return find_formula(table, scores, approximate=True, **options)

    def plot_network(
        self,
        rows: Any = None,
        *,
        output: str | int = 0,
        max_features: int = scenes.MOST_FEATURES,
        max_units: int = scenes.MOST_UNITS,
    ) -> "Figure":
        """Draws the network with its curves in place, and traces rows through it.

        Args:
            rows: one or two rows. By default two are made up, with a high score and a low one.
            output: the output whose outer curves are drawn.
            max_features, max_units: how many of the most important features to draw, and how many
                units of each hidden layer.

        Returns:
            A matplotlib figure.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.plot_network(max_features=1, max_units=1).savefig("network.png")
        """
        require("drawing", "matplotlib")
        from .plots import diagram, style

        index = self._model.output_index(output)
        traced = scenes.traced_rows(self._model, rows, index)
        scene = scenes.network_scene(self._model, traced, index, max_features, max_units)
        return diagram.draw_network(style.pyplot_figure(), scene)

    def plot_effects(
        self,
        features: Iterable[str | int | scenes.Pair] | None = None,
        *,
        output: str | int = 0,
        max_features: int = 9,
    ) -> "Figure":
        """Draws each feature's `effect`: a curve, a bar for each category, or a map for a pair.

        Args:
            features: a list of the features and the pairs to draw. The default is the most
                important features.
            output: the output that the effects are on.
            max_features: how many to draw if `features` is not given.

        Returns:
            A matplotlib figure.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.plot_effects().savefig("effects.png")
        """
        require("drawing", "matplotlib")
        from .plots import effects, style

        model = self._model.in_columns
        shown = scenes.shown_effects(model, features, model.output_index(output), max_features)
        return effects.draw_effects(style.pyplot_figure(), *shown)

    def plot_contributions(
        self, rows: Any = None, *, output: str | int = 0, max_features: int = scenes.MOST_BARS
    ) -> "Figure":
        """Draws the `contributions`: steps from the mean score for one row, and dots for many.

        Args:
            rows: one row or a table of rows. The default is up to 300 of the Explainer's own.
            output: the output to share out.
            max_features: how many of the features with the largest shares to draw.

        Returns:
            A matplotlib figure.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.plot_contributions([0.1, 0.5, 0.9]).savefig("reasons.png")
        """
        require("drawing", "matplotlib")
        from .plots import contributions, style

        model, count = self._model.in_columns, checks.integer("max_features", max_features)
        rows = model.data[model.sample(_DOTS)] if rows is None else self._model.column_rows(rows)
        found = shapley_values(model, rows, model.output_index(output))
        if len(rows) == 1:
            return contributions.draw_steps(
                style.pyplot_figure(), found, model.texts(rows[0]), count
            )
        numbers = np.where(model.is_number(rows), rows, np.nan)
        return contributions.draw_dots(style.pyplot_figure(), found, numbers, count)

    def plot_importance(self, max_bars: int = scenes.MOST_BARS) -> "Figure":
        """Draws the importance of the features and of the units as bars.

        Args:
            max_bars: how many of the most important features and units to draw.

        Returns:
            A matplotlib figure.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.plot_importance().savefig("importance.png")
        """
        require("drawing", "matplotlib")
        from .plots import charts, style

        max_bars = checks.integer("max_bars", max_bars)
        features, units = self.feature_importance(), self.unit_importance()
        return charts.draw_importance(style.pyplot_figure(), features, units, max_bars)

    def plot_learning(self) -> "Figure":
        """Draws an estimator's loss and score at each epoch. A bare network has no such record.

        Returns:
            A matplotlib figure.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> model = kg.sklearn.KSTGPRegressor(epochs=2).fit(X, X[:, 0])
            >>> kg.explain.Explainer(model, X).plot_learning().savefig("learning.png")
        """
        require("drawing", "matplotlib")
        from .plots import charts, style

        history = self._model.history
        if history is None:
            raise ValueError("a bare network has no record of its training; an estimator has")
        return charts.draw_learning(style.pyplot_figure(), history, self._model.classes is not None)

    def report(
        self,
        path: files.PathLike,
        *,
        title: str = "What the network does",
        rows: Any = None,
        output: str | int = 0,
        tradeoff: Tradeoff | None = None,
    ) -> Path:
        """Writes every explanation as one self-contained HTML file.

        Args:
            path: the file to write. If the call fails, an older report stays whole.
            title: the page's heading.
            rows: one or two rows to give reasons for and to trace. The report shows their values.
                By default it makes up typical ones, and shows no row of the data.
            output: the output that the figure and the counterfactuals are about.
            tradeoff: a result of `tradeoff` to include.

        Returns:
            The file's path.

        Example:
            >>> explainer = kg.explain.Explainer(kg.KSTNetwork(3), torch.rand(50, 3))
            >>> explainer.report("report.html").name
            'report.html'
        """
        require("drawing", "matplotlib")
        from . import report

        if tradeoff is not None and not isinstance(tradeoff, Tradeoff):
            raise TypeError(f"tradeoff must come from tradeoff(); got {type(tradeoff).__name__}")
        index = self._model.output_index(output)
        traced = scenes.traced_rows(self._model, rows, index)
        page = report.html_page(self._model, traced, index, title, tradeoff)
        files.write_whole(path, printable(page).encode())
        return Path(path)

"""Draws the features' shares of the score: for one row as steps, and for many rows as dots."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from ...data.columns import Array
from ...data.text import feature_label, number
from ..analysis.contributions import Contributions
from .style import BLUE, GREY, RED, VERBATIM, fit_label, padded, set_ticks, style_axes

_WIDTH, _LINE = 8.0, 0.32  # in inches
_COLOURS = "coolwarm"


def _panel(figure: Figure, labels: list[str]) -> Axes:
    figure.set_size_inches(_WIDTH, 1.3 + _LINE * len(labels))
    figure.set_layout_engine("constrained")
    axes = figure.add_subplot()
    style_axes(axes)
    axes.set_yticks(range(len(labels)), labels, **VERBATIM)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    return axes


def draw_steps(figure: Figure, found: Contributions, texts: list[str], most: int) -> Figure:
    """Goes from the mean score to that of the first row, whose values are `texts`."""
    (values,), (score,) = found.values[:1], found.scores[:1]
    shown = [i for i in np.argsort(-abs(values), kind="stable")[:most] if values[i]]
    labels = [
        f"{fit_label(feature_label(found.feature_names[i]), 28)} = {fit_label(texts[i], 19)}"
        for i in shown
    ]
    steps = [*values[shown]]
    if (others := len(values) - len(shown)) or not steps:
        labels.append(f"{others} other feature{'s' * (others > 1)}")
        steps.append(np.delete(values, shown).sum())
    ends = found.base + np.cumsum([0, *steps])
    axes, size = _panel(figure, labels), np.ptp(ends)
    colours = [RED if step > 0 else BLUE for step in steps]
    axes.barh(range(len(steps)), steps, 0.65, ends[:-1], color=colours)
    for line, step in enumerate(steps):
        place = ends[line : line + 2].max(), line
        axes.annotate(
            "+" * bool(step > 0) + number(float(f"{step:.3g}")),
            place,
            (3, 0),
            textcoords="offset points",
            va="center",
            size=8,
        )
    axes.axvline(found.base, color=GREY, linewidth=0.8, linestyle="--")
    axes.axvline(score, color=GREY, linewidth=0.8)
    axes.set_xlim(padded(ends.min(), ends.max(), 0.05, 0.15))
    set_ticks(axes.xaxis, 6, _WIDTH - 3.5)
    axes.set_xlabel(fit_label(found.output, 60), fontsize=9, **VERBATIM)
    title = f"From the mean score, {number(found.base, size)}, to this row's, {number(score, size)}"
    axes.set_title(title, loc="left", fontsize=10)
    return figure


def draw_dots(figure: Figure, found: Contributions, numbers: Array, most: int) -> Figure:
    """Draws a dot for each row and feature. `numbers` colour them, and are NaN for a category."""
    shown = np.argsort(-abs(found.values).mean(0), kind="stable")[:most]
    axes = _panel(figure, [fit_label(feature_label(found.feature_names[i]), 32) for i in shown])
    axes.axvline(0, color=GREY, linewidth=0.6)
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(numbers))
    for line, feature in enumerate(shown):
        x, y, own = found.values[:, feature], line + jitter, numbers[:, feature]
        has = ~np.isnan(own)
        ordered = np.sort(own[has])
        ranks = np.searchsorted(ordered, own[has]) + np.searchsorted(ordered, own[has], "right")
        axes.scatter(x[has], y[has], 7, ranks / (2 * has.sum() or 1), cmap=_COLOURS, vmin=0, vmax=1)
        axes.scatter(x[~has], y[~has], 7, GREY)
    bar = figure.colorbar(ScalarMappable(cmap=_COLOURS), ax=axes, aspect=30)
    bar.set_ticks([0, 1], labels=["low", "high"], fontsize=8)
    bar.set_label("the feature's value; grey for none", fontsize=8)
    set_ticks(axes.xaxis, 6, _WIDTH - 3.5)
    axes.set_xlabel(f"share of the {fit_label(found.output, 50)}", fontsize=9, **VERBATIM)
    title = f"Contributions in {len(numbers):,} rows"
    if len(shown) < len(found.feature_names):
        title += f": the largest {len(shown)} of {len(found.feature_names)} features"
    axes.set_title(title, loc="left", fontsize=10)
    return figure

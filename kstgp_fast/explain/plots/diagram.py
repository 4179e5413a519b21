"""Draws the network with its curves in place, as a row of panels for each unit."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from ...data.columns import Array
from ...data.text import feature_label, layer_title, number
from ..analysis.model import ExplainedModel
from ..analysis.sampled_curves import LayerCurves
from ..scenes import Scene
from .style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    PALE,
    RED,
    VERBATIM,
    fit_label,
    padded,
    set_ticks,
    style_axes,
)

# These lengths are in inches.
_WIDTH, _HEIGHT, _PLUS, _ARROW, _ROW_GAP = 1.45, 1.3, 0.3, 1.2, 0.62
_LEFT, _RIGHT, _TOP, _BOTTOM, _LEAST_WIDTH = 1.0, 0.35, 1.15, 1.15, 9.0
_MARKS: tuple[dict[str, Any], ...] = (
    {"marker": "o", "color": GREEN, "markersize": 7, "markeredgecolor": "white"},
    {"marker": "X", "color": RED, "markersize": 8.5, "markeredgecolor": "white"},
)
_POINTS: dict[str, Any] = {
    "marker": "o",
    "color": BLUE,
    "markerfacecolor": "white",
    "markersize": 4,
}


class _Sheet:
    """Places things on a figure, in inches from its top left corner."""

    def __init__(self, figure: Figure, width: float, height: float) -> None:
        figure.set_layout_engine("none")
        figure.set_size_inches(width, height)
        self.figure, self.width, self.height = figure, width, height

    def at(self, x: float, y: float) -> tuple[float, float]:
        return x / self.width, 1 - y / self.height

    def panel(self, x: float, y: float) -> Axes:
        size = _WIDTH / self.width, _HEIGHT / self.height
        axes = self.figure.add_axes((*self.at(x, y + _HEIGHT), *size))
        style_axes(axes, 8)
        return axes

    def text(self, x: float, y: float, text: str, size: float = 9, **style: Any) -> None:
        style = {"ha": "center", "va": "center", "color": INK} | style
        x, y = self.at(x, y)
        self.figure.text(x, y, text, fontsize=size, **style, **VERBATIM)

    def arrow(
        self, start: tuple[float, float], end: tuple[float, float], head: str = "-|>"
    ) -> None:
        style: dict[str, Any] = {"color": GREY, "mutation_scale": 10, "shrinkA": 0, "shrinkB": 0}
        self.figure.add_artist(
            FancyArrowPatch(self.at(*start), self.at(*end), arrowstyle=head, **style)
        )


def draw_network(figure: Figure, scene: Scene) -> Figure:
    """Draws each layer but the last as a grid, and the last as a column beside its units' rows."""
    model, count = scene.model, len(scene.shown)
    grids = [len(inputs) * (_WIDTH + _PLUS) - _PLUS for inputs in scene.shown[:-1]]
    gaps = [_ARROW + _LEFT / 2] * (count - 2) + [_ARROW] * (count > 1)
    width = _LEFT + sum(grids) + sum(gaps) + _ARROW + 2 * _WIDTH + _RIGHT
    body = max(map(len, scene.shown[count > 1 :])) * (_HEIGHT + _ROW_GAP) - _ROW_GAP
    sheet = _Sheet(figure, max(width, _LEAST_WIDTH), _TOP + body + _BOTTOM)
    left, middle = _LEFT + (sheet.width - width) / 2, _TOP + body / 2
    data = [_placed(model, model.data), *(x.numpy() for x in model.levels(model.data)[1:-1])]
    for depth, (grid, gap) in enumerate(zip(grids, gaps, strict=True)):
        sheet.text(left + grid / 2, 0.2, layer_title(depth, count), 11, weight="bold")
        _draw_grid(sheet, scene, depth, data[depth], left, grid)
        left += grid + gap
    sheet.text(left + _WIDTH / 2, 0.2, layer_title(count - 1, count), 11, weight="bold")
    _draw_last_layer(sheet, scene, data[-1], left, middle)

    left += _WIDTH + _ARROW
    sheet.text(left + _WIDTH / 2, 0.2, "Score", 11, weight="bold")
    _draw_scores(sheet.panel(left, middle - _HEIGHT / 2), scene)
    name = fit_label(model.output_names[scene.output], 21, 2)
    sheet.text(left + _WIDTH / 2, middle - _HEIGHT / 2 - 0.1, name, va="bottom")
    _draw_legend(sheet, scene)
    return figure


def _marks(scene: Scene, depth: int, output: int, index: int) -> list[tuple[float, float]]:
    layers = [trace.layers[depth] for trace in scene.traces]
    inputs = np.array([layer.inputs for layer in layers])
    inputs = inputs if depth else _placed(scene.model, inputs)
    return [
        (x[index], layer.values[output, index]) for x, layer in zip(inputs, layers, strict=True)
    ]


def _placed(model: ExplainedModel, rows: Array) -> Array:
    """Replaces by NaN each value that has no place on its feature's axis, such as a code."""
    placed = model.is_number(rows)
    for index in model.encoding.categories:
        placed[:, index] = np.isin(rows[:, index], model.choices[index])
    return np.where(placed, rows, np.nan)


def _caption(scene: Scene, depth: int, index: int) -> str:
    if depth == 0:
        return f"importance {scene.features.shares[index]:.1%}"
    return f"range {number(scene.units.values[scene.model.unit_slices[depth - 1]][index])}"


def _draw_grid(
    sheet: _Sheet, scene: Scene, depth: int, data: Array, left: float, width: float
) -> None:
    """Draws a row for each unit, on one vertical scale so that a useless input looks flat."""
    layer, inputs = scene.curves[depth], scene.shown[depth]
    for column, index in enumerate(inputs):
        centre = left + column * (_WIDTH + _PLUS) + _WIDTH / 2
        name = fit_label(feature_label(layer.input_names[index]), 18, 2)
        sheet.text(centre, _TOP - 0.3, name, va="bottom")
        sheet.text(centre, _TOP - 0.17, _caption(scene, depth, index), 8, color=GREY)
    for row, unit in enumerate(scene.shown[depth + 1]):
        top = _TOP + row * (_HEIGHT + _ROW_GAP)
        level, limits = top + _HEIGHT / 2, _extent(layer, unit, inputs)
        sheet.text(left - 0.8, level, layer.output_names[unit], 10, rotation=90, weight="bold")
        for column, index in enumerate(inputs):
            x = left + column * (_WIDTH + _PLUS)
            axes, marks = sheet.panel(x, top), _marks(scene, depth, unit, index)
            _draw_curve(axes, layer, unit, index, data[:, index], marks, limits)
            if not depth and (time := scene.model.encoding.times.get(index)):
                set_ticks(axes.xaxis, 3, _WIDTH, time)
            if column:
                axes.tick_params(labelleft=False)
                sheet.text(x - _PLUS / 2 - 0.01, level, "+", 12, color=GREY)
        sheet.arrow((left + width + 0.1, level), (left + width + _ARROW - 0.62, level))
        sheet.text(left + width + 0.32, level - 0.14, "sum", 8, color=GREY)


def _draw_last_layer(sheet: _Sheet, scene: Scene, data: Array, left: float, middle: float) -> None:
    """Draws the curves of one output, each over an equal vertical range, and joins them."""
    depth, layer, inputs = len(scene.shown) - 1, scene.curves[-1], scene.shown[-1]
    span = max(np.ptp(_extent(layer, scene.output, [index])) for index in inputs)
    junction = left + _WIDTH + _ARROW / 2
    for row, index in enumerate(inputs):
        top = _TOP + row * (_HEIGHT + _ROW_GAP)
        level, centre = top + _HEIGHT / 2, sum(_extent(layer, scene.output, [index])) / 2
        marks, limits = (
            _marks(scene, depth, scene.output, index),
            (centre - span / 2, centre + span / 2),
        )
        _draw_curve(
            sheet.panel(left, top), layer, scene.output, index, data[:, index], marks, limits
        )
        sheet.text(left + _WIDTH / 2, top - 0.17, _caption(scene, depth, index), 8, color=GREY)
        if depth == 0:
            name = fit_label(feature_label(layer.input_names[index]), 18)
            sheet.text(left - 0.8, level, name, rotation=90)
        sheet.arrow((left + _WIDTH + 0.1, level), (junction, level), "-")
        sheet.arrow((junction, level), (junction, middle), "-")
    sheet.arrow((junction, middle), (left + _WIDTH + _ARROW - 0.1, middle))


def _extent(layer: LayerCurves, output: int, inputs: list[int]) -> tuple[float, float]:
    y = layer.y[output, inputs]
    return y.min(), y.max()


def _draw_curve(
    axes: Axes,
    layer: LayerCurves,
    output: int,
    index: int,
    data: Array,
    marks: list[tuple[float, float]],
    limits: tuple[float, float],
) -> None:
    x, y = layer.x[index], layer.y[output, index]
    _draw_density(axes, data, padded(x[0], x[-1], 0.05, 0.05), 0.2)
    if index in (layer.categories or {}):
        axes.plot(x, y, "s", color=BLUE, markersize=3.5)
        axes.set_xticks([])
        axes.set_xlabel("categories", fontsize=8, color=GREY)
    else:
        axes.plot(x, y, color=BLUE, linewidth=1.6)
    axes.set_ylim(padded(*limits, 0.25, 0.07))
    points = np.column_stack([layer.control_x[output, index], layer.control_y[output, index]])
    low, high = np.transpose([axes.get_xlim(), axes.get_ylim()])
    visible = points[((points >= low) & (points <= high)).all(1)]
    if len(visible) and x[0] < x[-1]:  # A constant's curve is one point.
        axes.plot(*visible.T, linestyle="none", clip_on=False, **_POINTS)
    for mark, style in zip(marks, _MARKS, strict=False):
        axes.plot(*mark, linestyle="none", clip_on=False, zorder=4, **style)
    set_ticks(axes.yaxis, 4, _HEIGHT)


def _draw_scores(axes: Axes, scene: Scene) -> None:
    scores = scene.model.scores(scene.model.data)[:, scene.output]
    traced = [trace.score[scene.output] for trace in scene.traces]
    covered = np.append(scores, traced)
    _draw_density(axes, scores, padded(covered.min(), covered.max(), 0.05, 0.05), 0.9)
    if scene.model.classes is not None and not scene.model.softmax:
        axes.axvline(0, color=GREY, linewidth=0.8, linestyle="--")
    for score, style in zip(traced, _MARKS, strict=False):
        axes.plot(score, 0.1, linestyle="none", clip_on=False, **style)
    axes.set(ylim=(0, 1), yticks=[])
    axes.spines["left"].set_visible(False)


def _draw_density(axes: Axes, data: Array, limits: tuple[float, float], height: float) -> None:
    counts, edges = np.histogram(data[(data >= limits[0]) & (data <= limits[1])], 30, limits)
    heights = height * counts / max(counts.max(), 1)
    axes.stairs(heights, edges, fill=True, color=PALE, transform=axes.get_xaxis_transform())
    axes.set_xlim(limits)
    set_ticks(axes.xaxis, 3, _WIDTH)


def _draw_legend(sheet: _Sheet, scene: Scene) -> None:
    handles = [
        Line2D([], [], label="curve and control points", **_POINTS),
        Patch(color=PALE, label="density of the data"),
    ]
    traced = []
    for letter, trace, style in zip("AB", scene.traces, _MARKS, strict=False):
        label = f"row {letter}: score {number(trace.score[scene.output], scene.resolution)}"
        if trace.label is not None:
            label += f", class {fit_label(str(trace.label), 24)}"
        traced.append(Line2D([], [], linestyle="none", label=label, **style))
    for entries, height in ((traced, 0.66), (handles, 0.42)):
        legend = sheet.figure.legend(
            handles=entries,
            loc="center",
            bbox_to_anchor=sheet.at(sheet.width / 2, sheet.height - height),
            ncols=len(entries),
            frameon=False,
            fontsize=9,
        )
        for text in legend.get_texts():
            text.set(**VERBATIM)
    sheet.text(sheet.width / 2, sheet.height - 0.17, scene.omissions(), style="italic")

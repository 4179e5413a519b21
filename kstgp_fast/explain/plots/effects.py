"""Draws each feature's effect on the score, as a curve or as bars."""

import itertools
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ...data.text import feature_label
from ..analysis.effects import Effect, Level
from .style import BLUE, GREY, ORANGE, PALE, VERBATIM, fit_label, padded, set_ticks, style_axes

_COLUMNS = 3
_WIDTH, _HEIGHT = 3.5, 2.5  # of a panel with its labels, in inches
_MOST_BARS = 12


def draw_effects(figure: Figure, effects: list[Effect], shares: list[float], total: int) -> Figure:
    """Draws a panel for each effect, all on one scale so that a weak feature looks flat."""
    columns = min(len(effects), _COLUMNS)
    rows = math.ceil(len(effects) / columns)
    figure.set_size_inches(_WIDTH * max(columns, 2), _HEIGHT * rows + 0.7)
    figure.set_layout_engine("constrained", wspace=0.05, hspace=0.08)
    ends = [0.0]
    for effect in effects:
        ends += [*effect.low, *effect.high, *(x for bar in effect.levels for x in bar[1:4])]
    limits = padded(min(ends), max(ends), 0.2, 0.05)
    for index, (effect, share) in enumerate(zip(effects, shares, strict=True)):
        axes = figure.add_subplot(rows, columns, index + 1)
        style_axes(axes, 8)
        axes.axhline(0, color=GREY, linewidth=0.6)
        axes.set_ylim(limits)
        set_ticks(axes.yaxis, 5, _HEIGHT - 0.8)
        if effect.categorical or not len(effect.values):
            _draw_bars(axes, effect.bars)
        else:
            _draw_curve(axes, effect)
        name = fit_label(feature_label(effect.feature), 26)
        axes.set_title(name, loc="left", fontsize=10, **VERBATIM)
        axes.set_title(f"{share:.1%}", loc="right", fontsize=8, color=GREY)

    title = f"Effect on the {fit_label(effects[0].output, 32)}"
    if len(effects) < total:
        title += f": {len(effects)} of {total} features"
    figure.suptitle(title, fontsize=11, weight="bold", **VERBATIM)
    handles = [
        Line2D([], [], color=BLUE, label="mean effect"),
        Patch(color=BLUE, alpha=0.2, linewidth=0, label="four fifths of the rows"),
        Patch(color=PALE, label="where the rows lie"),
    ]
    if any(effect.levels for effect in effects):
        handles.append(Line2D([], [], color=ORANGE, marker="o", label="missing, or a code"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def _draw_curve(axes: Axes, effect: Effect) -> None:
    x = effect.values
    axes.fill_between(x, effect.low, effect.high, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(x, effect.mean, color=BLUE, linewidth=1.8, marker="o" if len(x) == 1 else None)
    left, right = padded(x[0], x[-1], 0.03, 0.03)
    counts, edges = np.histogram(x, 20, (left, right), weights=effect.shares)
    heights = 0.14 * counts / (counts.max() or 1)
    axes.stairs(heights, edges, fill=True, color=PALE, transform=axes.get_xaxis_transform())
    axes.set_xlim(left, right)
    slot = 0.22  # Each level stands to the right of the curve, in this share of its width.
    set_ticks(axes.xaxis, 4, (_WIDTH - 0.9) / (1 + slot * len(effect.levels)))
    if effect.levels:
        places = right + (right - left) * slot * (np.arange(len(effect.levels)) + 0.6)
        ticks = [*axes.get_xticks()]
        labels = axes.xaxis.get_major_formatter().format_ticks(ticks)
        for place, level in zip(places, effect.levels, strict=True):
            axes.plot([place, place], [level.low, level.high], color=ORANGE)
            axes.plot(place, level.mean, "o", color=ORANGE, markersize=5)
        names = [
            f"{fit_label(level.label, 8)}\n{100 * level.share:.2g}%" for level in effect.levels
        ]
        axes.set_xticks([*ticks, *places], [*labels, *names])
        axes.axvline(right, color=PALE, linewidth=0.8)
        axes.set_xlim(left, places[-1] + (right - left) * slot / 2)


def _draw_bars(axes: Axes, bars: list[Level]) -> None:
    if len(bars) > _MOST_BARS:
        axes.set_xlabel(f"the {_MOST_BARS} commonest of {len(bars)}", fontsize=8, color=GREY)
        commonest = sorted(range(len(bars)), key=lambda index: -bars[index].share)[:_MOST_BARS]
        bars = [bars[index] for index in sorted(commonest)]
    most = max((bar.share for bar in bars), default=0) or 1
    for place, bar in enumerate(bars):
        colour = ORANGE if bar.label == "missing" else BLUE
        axes.bar(place, bar.mean, 0.5, color=colour)
        axes.bar(place, bar.high - bar.low, 0.8, bar.low, color=colour, alpha=0.2)
        height = 0.14 * bar.share / most
        axes.bar(place, height, 0.8, color=PALE, transform=axes.get_xaxis_transform())
    labels = [fit_label(bar.label, 14) for bar in bars]
    widest = max((len(a + b) / 2 for a, b in itertools.pairwise(labels)), default=0)
    crowded = len(bars) * (widest + 1) > 38
    axes.set_xticks(range(len(bars)), labels, rotation=90 if crowded else 0, **VERBATIM)
    axes.set_xlim(-0.7, len(bars) - 0.3)

"""Draws each feature's effect on the score, as a curve or as bars, and a pair's as a map."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ...data.text import feature_label
from ..analysis.effects import Effect, Level, places_of
from ..analysis.pairs import PairEffect
from .style import BLUE, GREY, ORANGE, PALE, VERBATIM, fit_label, padded, set_ticks, style_axes

_COLUMNS = 3
_WIDTH, _HEIGHT = 3.5, 2.5  # of a panel with its labels, in inches
_MOST_BARS = 12
_REACH = 1.96  # of a 95% error bar, in standard errors
# The spread over the rows is no uncertainty, so it must not look like a band or an error bar.
_SPREAD: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": ":"}


def draw_effects(
    figure: Figure, effects: list[Effect | PairEffect], shares: dict[str, float]
) -> Figure:
    """Draws a panel for each effect. Single features share a scale, so a weak one looks flat."""
    columns = min(len(effects), _COLUMNS)
    rows = math.ceil(len(effects) / columns)
    singles = [effect for effect in effects if isinstance(effect, Effect)]
    figure.set_size_inches(_WIDTH * max(columns, 2), _HEIGHT * rows + 0.7)
    figure.set_layout_engine("constrained", wspace=0.05, hspace=0.08)
    ends = [0.0, *(end for effect in singles for end in _ends(effect))]
    limits = padded(min(ends), max(ends), 0.2, 0.05)
    for index, effect in enumerate(effects):
        axes = figure.add_subplot(rows, columns, index + 1)
        style_axes(axes, 8)
        if isinstance(effect, PairEffect):
            _draw_pair(figure, axes, effect)
            continue
        axes.axhline(0, color=GREY, linewidth=0.6)
        axes.set_ylim(limits)
        set_ticks(axes.yaxis, 5, _HEIGHT - 0.8)
        if effect.categorical or not len(effect.values):
            _draw_bars(axes, effect.bars)
        else:
            _draw_curve(axes, effect)
        name = fit_label(feature_label(effect.feature), 26)
        axes.set_title(name, loc="left", fontsize=10, **VERBATIM)
        axes.set_title(f"{shares[effect.feature]:.1%}", loc="right", fontsize=8, color=GREY)

    title = f"Effect on the {fit_label(effects[0].output, 32)}"
    if 0 < len(singles) < len(shares):
        title += f": {len(singles)} of {len(shares)} features"
    figure.suptitle(title, fontsize=11, weight="bold", **VERBATIM)
    if singles:
        _draw_legend(figure, singles)
    return figure


def _ends(effect: Effect) -> list[float]:
    """Returns the heights that the panel must hold."""
    reach = 0 if effect.sd is None else _REACH * effect.sd
    ends = [*effect.low, *effect.high, *(effect.mean - reach), *(effect.mean + reach)]
    for level in effect.levels:
        own = _REACH * (level.sd or 0)
        ends += [level.low, level.high, level.mean - own, level.mean + own]
    return ends


def _draw_legend(figure: Figure, effects: list[Effect]) -> None:
    handles: list[Line2D | Patch] = [Line2D([], [], color=BLUE, label="mean effect")]
    if effects[0].sd is not None:
        handles.append(Patch(color=BLUE, alpha=0.2, linewidth=0, label="95% error bar"))
    if any(_varies(effect.low, effect.high, effect.mean) for effect in effects):
        handles.append(Line2D([], [], label="four fifths of the rows", **_SPREAD))
    handles.append(Patch(color=PALE, label="where the rows lie"))
    if any(effect.levels for effect in effects):
        handles.append(Line2D([], [], color=ORANGE, marker="o", label="missing, or a code"))
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=8)


def _varies(low: Any, high: Any, mean: Any) -> bool:
    """Returns whether an effect differs visibly from row to row."""
    return bool(np.any(high - low > 1e-3 * np.max(np.abs(mean), initial=0)))


def _draw_level(axes: Axes, place: float, width: float, level: Level, colour: str) -> None:
    if level.sd is not None:
        reach = _REACH * level.sd
        axes.bar(place, 2 * reach, width, level.mean - reach, color=colour, alpha=0.2)
    axes.plot(place, level.mean, "o", color=colour, markersize=4.5)
    if _varies(level.low, level.high, level.mean):
        axes.hlines([level.low, level.high], place - width / 2, place + width / 2, **_SPREAD)


def _draw_curve(axes: Axes, effect: Effect) -> None:
    x = effect.places
    if effect.sd is not None:
        low, high = effect.mean - _REACH * effect.sd, effect.mean + _REACH * effect.sd
        axes.fill_between(x, low, high, color=BLUE, alpha=0.2, linewidth=0)
    if _varies(effect.low, effect.high, effect.mean):
        axes.plot(x, effect.low, x, effect.high, **_SPREAD)
    axes.plot(x, effect.mean, color=BLUE, linewidth=1.8, marker="o" if len(x) == 1 else None)
    left, right = padded(x[0], x[-1], 0.03, 0.03)
    counts, edges = np.histogram(x, 20, (left, right), weights=effect.shares)
    heights = 0.14 * counts / (counts.max() or 1)
    axes.stairs(heights, edges, fill=True, color=PALE, transform=axes.get_xaxis_transform())
    axes.set_xlim(left, right)
    slot = 0.22  # Each level stands to the right of the curve, in this share of its width.
    set_ticks(axes.xaxis, 4, (_WIDTH - 0.9) / (1 + slot * len(effect.levels)), effect.time)
    if effect.levels:
        places = right + (right - left) * slot * (np.arange(len(effect.levels)) + 0.6)
        ticks = [*axes.get_xticks()]
        labels = axes.xaxis.get_major_formatter().format_ticks(ticks)
        for place, level in zip(places, effect.levels, strict=True):
            _draw_level(axes, place, (right - left) * slot / 2, level, ORANGE)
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
        _draw_level(axes, place, 0.6, bar, colour)
        height = 0.14 * bar.share / most
        axes.bar(place, height, 0.8, color=PALE, transform=axes.get_xaxis_transform())
    labels = [fit_label(bar.label, 14) for bar in bars]
    widest = max((len(a + b) / 2 for a, b in itertools.pairwise(labels)), default=0)
    crowded = len(bars) * (widest + 1) > 38
    axes.set_xticks(range(len(bars)), labels, rotation=90 if crowded else 0, **VERBATIM)
    axes.set_xlim(-0.7, len(bars) - 0.3)


def _draw_pair(figure: Figure, axes: Axes, effect: PairEffect) -> None:
    """Draws the joint effect. Pairs of values that the data rules out stay blank."""
    sides = [*enumerate(zip((axes.xaxis, axes.yaxis), effect.values, strict=True))]
    for side, (axis, _) in sides:
        name = fit_label(feature_label(effect.features[side]), 26)
        axis.set_label_text(name, fontsize=9, **VERBATIM)
    if not effect.mean.size:
        return
    places = [
        np.arange(len(values)) if effect.categorical[side] else places_of(values)
        for side, (_, values) in sides
    ]
    shown = np.ma.masked_where(~effect.possible, effect.mean).T
    reach = abs(effect.mean[effect.possible]).max(initial=0) or 1
    mesh = axes.pcolormesh(*places, shown, cmap="RdBu_r", vmin=-reach, vmax=reach, edgecolor="face")
    axes.set_facecolor(PALE)
    bar = figure.colorbar(mesh, ax=axes, aspect=25, ticks=MaxNLocator(4, symmetric=True))
    bar.ax.tick_params(labelsize=8)
    bar.solids.set_rasterized(False)  # type: ignore[union-attr]
    for side, (axis, _) in sides:
        if effect.categorical[side]:
            labels = [fit_label(label, 10) for label in effect.labels(side)]
            turn = 90 if side == 0 and sum(map(len, labels)) > 20 else 0
            axis.set_ticks(places[side], labels, rotation=turn, fontsize=7, **VERBATIM)
        else:
            set_ticks(axis, 4, (_WIDTH - 1.5, _HEIGHT - 0.8)[side], effect.times[side])

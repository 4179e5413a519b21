"""The figures share these colours, axes and labels."""

import re
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ...data.text import number, printable
from ...data.times import Time

BLUE, ORANGE, GREEN, RED = "#1f5fa8", "#d9822b", "#15803d", "#d1242f"
INK, GREY, PALE = "#22272e", "#6a737d", "#d5d9de"
# Text with a user's names needs this: "$" and "_" are characters, not markup.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
_OVERHANG = 0.15  # how many inches a tick's label may reach past its axis


def pyplot_figure() -> Figure:
    """Returns a figure that notebooks and pyplot.show() will display."""
    from matplotlib import pyplot  # It picks a GUI toolkit, which the report does not need.

    return pyplot.figure()


def fit_label(name: str, width: int, lines: int = 1) -> str:
    """Wraps a name into `lines`. A long name loses its middle, since the ends tell names apart."""
    name = re.sub(r"[\s\x00-\x1f]+", " ", printable(name))
    wrapped = textwrap.wrap(name, width)
    if len(wrapped) <= lines:
        return "\n".join(wrapped)
    head = (width * lines - 1) // 2
    name = f"{name[:head]}…{name[-head:]}" if len(name) > width * lines else name
    return "\n".join(name[start : start + width] for start in range(0, len(name), width))


def style_axes(axes: Axes, size: float = 9) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", labelsize=size, color=GREY, length=2.5, pad=2)


def padded(low: float, high: float, below: float, above: float) -> tuple[float, float]:
    size = max(abs(low), abs(high))
    span = high - low if high - low > 1e-11 * size else 10 * size or 1
    return low - below * span, high + above * span


def set_ticks(axis: Any, count: int, length: float, time: Time | None = None) -> None:
    """Sets ticks whose labels give the whole value, with no common offset in a corner.

    `length` is that of the axis, in inches.
    """
    low, high = axis.get_view_interval()

    def label(value: float, _: Any = None) -> str:
        if time:
            return time.text(value, high - low)
        value = 0 if abs(value) < 1e-9 * (high - low) else value
        return number(value, high - low).replace("e+0", "e").replace("-", "\N{MINUS SIGN}")

    locator = MaxNLocator(count, steps=[1, 2, 5, 10])
    ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
    if time:  # Round numbers of seconds would be no round times.
        ticks = [low + share * (high - low) for share in (0.12, 0.5, 0.88)]
    horizontal, kept, free_from = axis.axis_name == "x", [], -_OVERHANG
    if horizontal or max(len(label(tick)) for tick in ticks) > 7:
        # The labels run along the axis: keep those with room.
        for tick in ticks:
            place, half = length * (tick - low) / (high - low), 0.037 * len(label(tick)) + 0.03
            if free_from <= place - half and place + half <= length + _OVERHANG:
                kept.append(tick)
                free_from = place + half
        ticks = kept or [(low + high) / 2]
        axis.set_tick_params(labelrotation=0 if horizontal else 90)
    axis.set_ticks(ticks)
    axis.set_major_formatter(FuncFormatter(label))

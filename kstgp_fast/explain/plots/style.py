"""The figures share these colours, axes and labels."""

import re
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis.text import printable

BLUE, ORANGE, GREEN, RED = "#1f5fa8", "#d9822b", "#15803d", "#d1242f"
INK, GREY, PALE = "#22272e", "#6a737d", "#d5d9de"
# Text with a user's names needs this: "$" and "_" are characters, not markup.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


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

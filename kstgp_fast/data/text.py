"""Formats numbers and tables as text."""

import math
import re
from collections.abc import Sequence

Cells = list[list[str]]  # The first row is the header.
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def number(value: float, resolution: float = 0.0) -> str:
    """Formats four digits, or more if a difference of `resolution` would not show in four."""
    ratio = abs(value / resolution) if resolution and value else 1
    extra = math.floor(math.log10(ratio)) if 1 < ratio < math.inf else 0
    whole = len(f"{abs(value):.0f}") if abs(value) < 1e6 else 0  # 12345 is shorter than 1.234e+04.
    return f"{value:.{min(max(4, extra + 3, whole), 15)}g}"


def printable(text: str) -> str:
    """Escapes lone surrogates. They stand for undecodable bytes, and cannot be written out."""
    return text.encode(errors="backslashreplace").decode()


def feature_label(name: str) -> str:
    """A file without a header has numbers as names, which alone would read as values."""
    return f"column {name}" if name.isdecimal() else name


def symbol_name(name: str) -> str:
    """Keeps the product of the columns 2 and 3 from printing as ``2*3``."""
    return f"x{name}" if name.isdecimal() else name


def text_table(cells: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def latex_text(name: str) -> str:
    name = re.sub(r"[\s\x00-\x1f]+", " ", printable(name))
    escaped = "".join(_LATEX_ESCAPES.get(c, c) for c in name)
    return rf"\text{{{escaped}}}"


def layer_title(depth: int, count: int) -> str:
    """Names a layer's curves. A network of two layers has the paper's names for them."""
    return ("Inner curves", "Outer curves")[depth] if count == 2 else f"Curves of layer {depth + 1}"

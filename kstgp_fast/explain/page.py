"""The parts of an HTML page with no scripts and no outside files. All text is escaped."""

import io
import warnings
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ..data.text import Cells

_MAX_OPEN_ROWS = 14
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #22272e; background: white; max-width: 1180px;
  margin: 2em auto; padding: 0 1.2em; overflow-wrap: break-word }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5d9de }
p { max-width: 50em }
figure { margin: 1em 0; overflow-x: auto }
svg { max-width: 100%; min-width: 560px; height: auto }
.tables { display: flex; flex-wrap: wrap; gap: 1em 3em; align-items: flex-start }
.tables > * { max-width: 100%; overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; text-align: right; border-bottom: 1px solid #e6e9ed }
td + td { white-space: nowrap }
th:first-child, td:first-child { text-align: left; min-width: 4em; max-width: 24em }
.sums tr:last-child { font-weight: 600 }
summary { cursor: pointer; color: #1f5fa8 }
pre { font-size: 12px; background: #f6f8fa; padding: 1em; white-space: pre-wrap; overflow: auto;
  max-height: 30em }
"""


def whole_page(title: str, parts: list[str]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join([f"<h1>{escape(title)}</h1>", *parts])
        + "\n</body></html>\n"
    )


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def side_by_side(*blocks: str) -> str:
    return '<div class="tables">' + "".join(f"<div>{block}</div>" for block in blocks) + "</div>"


def table(cells: Cells, topic: str, kind: str = "") -> str:
    def line(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "\n".join(line("td", row) for row in cells[1:])
    whole = f'<table class="{kind}">{line("th", cells[0])}\n{body}</table>'
    if len(cells) > _MAX_OPEN_ROWS:
        return f"<details><summary>The table of all {topic}</summary>{whole}</details>"
    return whole


def picture(figure: Figure, description: str) -> str:
    """Returns inline SVG. Its text stays text, so a browser can search it and choose fonts."""
    buffer = io.StringIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": description}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=metadata)
    svg = buffer.getvalue()
    return f'<figure aria-label="{escape(description)}">{svg[svg.index("<svg") :]}</figure>'

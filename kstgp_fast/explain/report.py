"""Writes every explanation as one HTML page, with no scripts and no outside files."""

import io
import itertools
import warnings
from html import escape
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

from ..data.columns import Array
from ..data.text import Cells, feature_label, number
from . import scenes
from .analysis import counterfactuals
from .analysis.counterfactuals import MARGIN, TRIES, Counterfactuals
from .analysis.model import ExplainedModel
from .analysis.symbolic import closed_form
from .named import name_curves
from .plots import charts, diagram
from .plots.effects import draw_effects
from .repetitions import Tradeoff
from .scenes import Scene, Traced

_MAX_EFFECTS = 12
_MAX_OPEN_ROWS = 14
_MAX_CHANGES = 10
_MAX_FORMULA_CURVES = 200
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


def html_page(
    model: ExplainedModel, traced: Traced, output: int, title: str, tradeoff: Tradeoff | None
) -> str:
    """Begins in the user's columns. The network's own parts are in the features that reach it."""
    columns, scene = model.in_columns, scenes.network_scene(model, traced, output)
    sizes = map(len, scene.model.level_names)
    curves = sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
    parts = [
        f"<h1>{escape(title)}</h1>",
        _paragraph(_introduction(columns, output)),
        *_features(columns, output),
        *_network(scene, curves),
        *_named_curves(scene),
        *_traces(columns, traced, scene),
        *_counterfactuals(columns, traced.rows, scene),
        *_training(scene.model),
    ]
    if tradeoff is not None:
        figure = charts.draw_tradeoff(Figure(), **vars(tradeoff))
        parts += ["<h2>The score against R</h2>", _figure(figure, "The score against R")]
        parts.append(_side_by_side(_table(tradeoff.cells(), "values of R")))
    parts += _formula(scene.model, curves)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _introduction(model: ExplainedModel, output: int) -> str:
    name = model.output_names[output]
    if model.classes is None:
        meaning = "the model's prediction" + (f" of {name}" if name != "score" else "")
    elif model.softmax:
        meaning = f"the {name}; the class with the highest logit is predicted"
    else:
        meaning = f"the {name}: above 0 it predicts that class, and else class {model.classes[0]}"
    return f"The score is {meaning}. Everything here is measured on {len(model.data):,} rows."


def _features(model: ExplainedModel, output: int) -> list[str]:
    importance = model.feature_importance()
    effects = scenes.shown_effects(model, None, output, _MAX_EFFECTS)
    return [
        "<h2>Importance</h2>",
        _paragraph(
            "A feature's importance is the mean absolute distance of the score from what it would "
            "be on average, over the values that the feature could have in that row."
        ),
        _figure(charts.draw_importance(Figure(), importance, None, scenes.MOST_BARS), "Importance"),
        _side_by_side(_table(importance.cells(), "features")),
        "<h2>Effects</h2>",
        _paragraph(
            "How the score changes when one feature is set to each of its values, with the "
            "feature's share of the importance in the corner. The band is the spread over the "
            "rows: it is wide where the effect depends on other features, and it is not an "
            "uncertainty."
        ),
        _figure(draw_effects(Figure(), *effects), "Effects"),
    ]


def _network(scene: Scene, curves: int) -> list[str]:
    parts = [
        "<h2>The network</h2>",
        _paragraph(_summary(scene.model, curves)),
        _figure(diagram.draw_network(Figure(), scene), "The network's curves"),
        _paragraph(
            "The curves of a unit share a vertical scale, and so do those of the last layer. The "
            "band shows the distance from a curve's control points; it is not the uncertainty of "
            "a prediction. Control points outside a panel are not drawn. A and B are the rows "
            "traced below, which have no mark where their value is missing."
        ),
    ]
    if len(scene.units.names) > 1:
        units = scene.model.unit_importance()
        parts += [
            _paragraph(
                "A unit's importance is the range of the score's change when its curves are held "
                "at their means. In the last hidden layer that is the range of its outer curve."
            ),
            _figure(charts.draw_importance(Figure(), None, units, scenes.MOST_BARS), "Units"),
            _side_by_side(_table(units.cells(), "units")),
        ]
    return parts


def _summary(model: ExplainedModel, curves: int) -> str:
    widths = [*map(len, model.level_names)]
    if len(widths) != 3:
        return (
            f"A network of {curves} curves, with the widths {widths}. Each layer passes "
            "every input through a curve for each of its outputs, and adds the results."
        )
    units = "1 unit" if widths[1] == 1 else f"{widths[1]} units"
    return (
        f"A network of {curves} curves in {units} (R = {widths[1] - 1}). Each unit passes every "
        "feature through an inner curve, adds the results and passes that sum through an outer "
        "curve. The outer curves add up to the score, with any bias."
    )


def _training(model: ExplainedModel) -> list[str]:
    if (history := model.history) is None:
        return []
    losses, is_classifier = history["train_loss"], model.classes is not None
    if len(losses) == 1 or min(losses) < max(losses):
        figure = charts.draw_learning(Figure(), history, is_classifier)
        return ["<h2>Training</h2>", _figure(figure, "Learning curves")]
    score = f"{'accuracy' if is_classifier else 'R²'} is {history['train_score'][-1]:.3f}"
    text = (
        "The loss is the same at every epoch, as it is when validation prefers the linear fit, "
        f"which is solved outright. On the training rows the {score}."
    )
    return ["<h2>Training</h2>", _paragraph(text)]


def _named_curves(scene: Scene) -> list[str]:
    heading = "<h2>Named curves</h2>"
    try:
        named = name_curves(scene.model, scene.drawn_curves())
    except ModuleNotFoundError as error:  # The rest of the report needs only matplotlib.
        return [heading, _paragraph(f"These are left out: {error}")]
    text = (
        "The nearest simple form for each curve of the figure, where u is a unit's input. The "
        "misfit is the root mean square difference over the data, as a share of the curve's "
        "standard deviation. A form describes its curve only where the misfit is small, and only "
        "within the data."
    )
    return [heading, _paragraph(text), _side_by_side(_table(named.cells(), "drawn curves"))]


def _traces(model: ExplainedModel, traced: Traced, scene: Scene) -> list[str]:
    leading = model.feature_importance().order[:_MAX_EFFECTS]
    rows = [model.texts(row, hide_ignored=traced.are_made_up) for row in traced.rows]
    values = [[feature_label(model.feature_names[i]), *(row[i] for row in rows)] for i in leading]
    header = ["leading features", "row A", "row B"][: 1 + len(rows)]
    origin = "These typical rows are made up: each blends several similar rows of the data."
    parts = [
        "<h2>Rows traced through every neuron</h2>",
        *([_paragraph(origin)] if traced.are_made_up else []),
        _side_by_side(_table([header, *values], "leading features")),
        _paragraph(
            "A layer's values add up to the next layer's inputs. Only those of the last layer add "
            "up to the score."
        ),
    ]
    for letter, trace in zip("AB", scene.traces, strict=False):
        label = "" if trace.label is None else f": predicted class {trace.label}"
        tables = [_table(cells, cells[0][0], "sums") for cells in trace.tables()]
        parts += [f"<h3>Row {letter}{escape(label)}</h3>", _side_by_side(*tables)]
    return parts


@torch.inference_mode(False)
def _counterfactuals(model: ExplainedModel, rows: Array, scene: Scene) -> list[str]:
    scores, output = model.scores(rows), scene.output
    if model.classes is None:
        median = np.median(model.scores(model.data)[:, output])
        goal = counterfactuals.score_goal(model, rows, median, output)
        aims = [f"the median score, {number(median, scene.resolution)}"] * len(rows)
    else:
        rivals = scores.argsort(1)[:, -2] if model.softmax else 1 - model.class_indices(scores)
        goal = counterfactuals.class_goal(model, model.classes[rivals], len(rows), MARGIN)
        aims = [f"class {label}" for label in model.classes[rivals]]
    found, blocks = counterfactuals.find(model, rows, goal, {}, (), TRIES), []
    for index, (letter, aim) in enumerate(zip("AB", aims, strict=False)):
        content = _paragraph(f"{found.describe(index).capitalize()}.")
        if found.distance[index] > 0:
            content = _changes(model, found, index)
        blocks.append(f"<h3>Row {letter} to {escape(aim)}</h3>{content}")
    return [
        "<h2>Reverse analysis</h2>",
        _paragraph(
            "The smallest change found, within the range of the data. It tells what would move the "
            "model, which need not be what would move the world."
        ),
        _side_by_side(*blocks),
    ]


def _changes(model: ExplainedModel, found: Counterfactuals, row: int) -> str:
    change, changed = found.change[row], found.texts(row)
    sizes = abs(change) / model.ranges
    sizes[list(found.categorical)] = 1
    shown = sorted(changed, key=lambda index: -sizes[index])[:_MAX_CHANGES]
    lines = [
        [
            feature_label(model.feature_names[i]),
            *changed[i],
            "" if i in found.categorical else _signed(change[i]),
        ]
        for i in shown
    ]
    table = _table([["", "from", "to", "change"], *lines], "changes")
    if len(shown) < len(changed):
        table += _paragraph(f"The {len(shown)} largest of {len(changed)} changes.")
    return table


def _signed(value: float) -> str:
    return "+" * bool(value > 0) + number(value)


def _formula(model: ExplainedModel, curves: int) -> list[str]:
    if curves > _MAX_FORMULA_CURVES:
        text = f"With {curves} curves it is too long for this page; Explainer.formula() returns it."
        return ["<h2>Closed form</h2>", _paragraph(text)]
    return [
        "<h2>Closed form</h2>",
        _paragraph("The whole model in LaTeX: z is a scaled feature and u is a unit's input."),
        f"<pre>{escape(closed_form(model).latex())}</pre>",
    ]


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _side_by_side(*blocks: str) -> str:
    return '<div class="tables">' + "".join(f"<div>{block}</div>" for block in blocks) + "</div>"


def _table(cells: Cells, topic: str, kind: str = "") -> str:
    def line(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "\n".join(line("td", row) for row in cells[1:])
    table = f'<table class="{kind}">{line("th", cells[0])}\n{body}</table>'
    if len(cells) > _MAX_OPEN_ROWS:
        return f"<details><summary>The table of all {topic}</summary>{table}</details>"
    return table


def _figure(figure: Figure, description: str) -> str:
    """Returns inline SVG. Its text stays text, so a browser can search it and choose fonts."""
    buffer = io.StringIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": description}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=metadata)
    svg = buffer.getvalue()
    return f'<figure aria-label="{escape(description)}">{svg[svg.index("<svg") :]}</figure>'

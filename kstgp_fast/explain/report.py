"""Writes every explanation as one HTML page, with no scripts and no outside files."""

import itertools
from html import escape

import numpy as np
import torch
from matplotlib.figure import Figure

from ..data.columns import Array
from ..data.text import feature_label, number
from . import scenes
from .analysis import counterfactuals
from .analysis.contributions import shapley_values
from .analysis.counterfactuals import MARGIN, TRIES, Counterfactuals
from .analysis.importance import Importance
from .analysis.model import ExplainedModel
from .analysis.pairs import pair_strengths
from .analysis.symbolic import closed_form
from .named import NamedCurves, name_curves
from .page import paragraph, picture, side_by_side, table, whole_page
from .plots import charts, diagram
from .plots.contributions import draw_steps
from .plots.effects import draw_effects
from .repetitions import Tradeoff
from .scenes import Scene, Traced

_MAX_EFFECTS = 12
_MAX_PAIRS, _WEAK_PAIR = 6, 0.02  # The second is a share of the largest importance.
_MAX_MISFIT = 0.05
_MAX_CHANGES = 10
_MAX_FORMULA_CURVES = 200


def html_page(
    model: ExplainedModel, traced: Traced, output: int, title: str, tradeoff: Tradeoff | None
) -> str:
    """Begins in the user's columns. The network's own parts are in the features that reach it."""
    columns, scene = model.in_columns, scenes.network_scene(model, traced, output)
    sizes = map(len, scene.model.level_names)
    curves = sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
    parts = [
        paragraph(_introduction(columns, output)),
        *_fit(columns, output),
        *_features(columns, output),
        *_pairs(columns, output),
        *_reasons(columns, traced, output),
        *_network(scene, curves),
        *_named_curves(scene),
        *_traces(columns, traced, scene),
        *_counterfactuals(columns, traced.rows, scene),
        *_training(scene.model),
    ]
    if tradeoff is not None:
        figure = charts.draw_tradeoff(Figure(), **vars(tradeoff))
        parts += ["<h2>The score against R</h2>", picture(figure, "The score against R")]
        parts.append(side_by_side(table(tradeoff.cells(), "values of R")))
    parts += _formula(scene.model, curves)
    return whole_page(title, parts)


def _introduction(model: ExplainedModel, output: int) -> str:
    name = model.output_names[output]
    if model.own.has_log_link:
        meaning = f"the {name}, so an effect of 0.1 raises the prediction by about 10%"
    elif model.classes is None:
        meaning = "the model's prediction" + (f" of {name}" if name != "score" else "")
    elif model.softmax:
        meaning = f"the {name}; the class with the highest logit is predicted"
    else:
        meaning = f"the {name}: above 0 it predicts that class, and else class {model.classes[0]}"
    record = model.own.record
    targets = ", ".join(map(feature_label, record.targets)) if record else ""
    target = targets and f"The model predicts {targets}. "
    return f"{target}The score is {meaning}. It is explained on {len(model.data):,} rows."


def _fit(model: ExplainedModel, output: int) -> list[str]:
    if (record := model.own.record) is None:
        return []
    parts = ["<h2>The fit</h2>"]
    text = f"The model is {record.model}. It was fitted to {record.rows:,} rows."
    if record.scores:
        scores = " and ".join(f"{name} {value:.3f}" for name, value in record.scores.items())
        text += (
            f" Held out, they have {scores}. Each row is predicted there by models that were "
            "trained on half of the table, without it."
        )
    if model.own.target_units is not None:
        text += " The figures of this section are for the transformed target."
    parts.append(paragraph(text))
    if record.calibration is not None:
        figure = charts.draw_calibration(Figure(), record.calibration, output)
        parts += ["<h3>Calibration</h3>", picture(figure, "Calibration")]
    return [*parts, table([["setting", "value"], *map(list, record.settings.items())], "settings")]


def _features(model: ExplainedModel, output: int) -> list[str]:
    importance = model.feature_importance()
    effects = scenes.shown_effects(model, None, output, _MAX_EFFECTS)
    error_bars = (
        "The band is a 95% error bar for the effect at each value."
        if model.own.bags
        else "This model has no error bars."
    )
    return [
        "<h2>Effects</h2>",
        paragraph(
            "How the score changes when one feature is set to each of its values, with the "
            f"feature's share of the importance in the corner. {error_bars} Dotted lines part "
            "where the effect depends on other features."
        ),
        picture(draw_effects(Figure(), *effects), "Effects"),
        "<h3>Importance</h3>",
        paragraph(
            "A feature's importance is the mean absolute distance of the score from what it would "
            "be on average, over the values that the feature could have in that row."
        ),
        picture(charts.draw_importance(Figure(), importance, None, scenes.MOST_BARS), "Importance"),
        side_by_side(table(importance.cells(), "features")),
    ]


def _pairs(model: ExplainedModel, output: int) -> list[str]:
    found, least = pair_strengths(model), _WEAK_PAIR * model.feature_importance().values.max()
    if not (shown := [i for i in found.order[:_MAX_PAIRS] if found.values[i] > least]):
        return ["<h2>Pairs</h2>", paragraph("No two features do much more than add up.")]
    effects = scenes.shown_effects(model, [found.names[i] for i in shown], output, _MAX_PAIRS)
    strongest = Importance([found.names[i] for i in shown], found.values[shown])
    return [
        "<h2>Pairs</h2>",
        paragraph(
            "The pairs that do most beyond adding up, and how the score changes when both are set. "
            "The data rules out what is grey."
        ),
        side_by_side(table([line[:2] for line in strongest.cells()], "pairs")),
        picture(draw_effects(Figure(), *effects), "Pairs"),
    ]


def _reasons(model: ExplainedModel, traced: Traced, output: int) -> list[str]:
    found = shapley_values(model, traced.rows[:1], output)
    texts = model.texts(traced.rows[0], hide_ignored=traced.are_made_up)
    text = (
        "Each feature's share of the score of row A, as a Shapley value. With the mean score, the "
        "shares add up to the row's." + " This typical row is made up." * traced.are_made_up
    )
    figure = draw_steps(Figure(), found, texts, _MAX_EFFECTS)
    return ["<h2>The reasons for one row</h2>", paragraph(text), picture(figure, "Reasons")]


def _network(scene: Scene, curves: int) -> list[str]:
    parts = [
        "<h2>The network</h2>",
        paragraph(_summary(scene.model, curves)),
        picture(diagram.draw_network(Figure(), scene), "The network's curves"),
        paragraph(
            "The curves of a unit share a vertical scale, and so do those of the last layer. "
            "Control points outside a panel are not drawn. A and B are the rows "
            "traced below, which have no mark where their value is missing."
        ),
    ]
    if len(scene.units.names) > 1:
        units = scene.model.unit_importance()
        parts += [
            paragraph(
                "A unit's importance is the range of the score's change when its curves are held "
                "at their means. In the last hidden layer that is the range of its outer curve."
            ),
            picture(charts.draw_importance(Figure(), None, units, scenes.MOST_BARS), "Units"),
            side_by_side(table(units.cells(), "units")),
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
        return ["<h2>Training</h2>", picture(figure, "Learning curves")]
    score = f"{'accuracy' if is_classifier else 'R² or D²'} is {history['train_score'][-1]:.3f}"
    text = (
        "The loss is the same at every epoch, as it is when validation prefers the linear fit, "
        f"which is solved outright. On the training rows the {score}."
    )
    return ["<h2>Training</h2>", paragraph(text)]


def _named_curves(scene: Scene) -> list[str]:
    heading = "<h2>Named curves</h2>"
    try:
        named = name_curves(scene.model, scene.drawn_curves())
    except ModuleNotFoundError as error:  # The rest of the report needs only matplotlib.
        return [heading, paragraph(f"These are left out: {error}")]
    text = (
        "The nearest simple form for each curve of the figure, where u is a unit's input. The "
        "misfit is the root mean square difference over the data, as a share of the curve's "
        "standard deviation. A form holds only within the data."
    )
    if not (good := NamedCurves(each for each in named if each.error <= _MAX_MISFIT)):
        return [heading, paragraph(f"No simple form follows a drawn curve to {_MAX_MISFIT:.0%}.")]
    if missed := len(named) - len(good):
        text += f" {missed} of the {len(named)} curves have none within {_MAX_MISFIT:.0%}."
    return [heading, paragraph(text), side_by_side(table(good.cells(), "named curves"))]


def _traces(model: ExplainedModel, traced: Traced, scene: Scene) -> list[str]:
    leading = model.feature_importance().order[:_MAX_EFFECTS]
    rows = [model.texts(row, hide_ignored=traced.are_made_up) for row in traced.rows]
    values = [[feature_label(model.feature_names[i]), *(row[i] for row in rows)] for i in leading]
    header = ["leading features", "row A", "row B"][: 1 + len(rows)]
    origin = "These typical rows are made up: each blends several similar rows of the data."
    parts = [
        "<h2>Rows traced through every neuron</h2>",
        *([paragraph(origin)] if traced.are_made_up else []),
        side_by_side(table([header, *values], "leading features")),
        paragraph(
            "A layer's values add up to the next layer's inputs. Only those of the last layer add "
            "up to the score."
        ),
    ]
    for letter, trace in zip("AB", scene.traces, strict=False):
        label = "" if trace.label is None else f": predicted class {trace.label}"
        tables = [table(cells, cells[0][0], "sums") for cells in trace.tables()]
        parts += [f"<h3>Row {letter}{escape(label)}</h3>", side_by_side(*tables)]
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
        content = paragraph(f"{found.describe(index).capitalize()}.")
        if found.distance[index] > 0:
            content = _changes(model, found, index)
        blocks.append(f"<h3>Row {letter} to {escape(aim)}</h3>{content}")
    return [
        "<h2>Reverse analysis</h2>",
        paragraph(
            "The smallest change found, within the range of the data. It tells what would move the "
            "model, which need not be what would move the world."
        ),
        side_by_side(*blocks),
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
    shown_table = table([["", "from", "to", "change"], *lines], "changes")
    if len(shown) < len(changed):
        shown_table += paragraph(f"The {len(shown)} largest of {len(changed)} changes.")
    return shown_table


def _signed(value: float) -> str:
    return "+" * bool(value > 0) + number(value)


def _formula(model: ExplainedModel, curves: int) -> list[str]:
    if curves > _MAX_FORMULA_CURVES:
        text = f"With {curves} curves it is too long for this page; Explainer.formula() returns it."
        return ["<h2>Closed form</h2>", paragraph(text)]
    return [
        "<h2>Closed form</h2>",
        paragraph("The whole model in LaTeX: z is a scaled feature and u is a unit's input."),
        f"<pre>{escape(closed_form(model).latex())}</pre>",
    ]

"""Follows one row through every neuron."""

from dataclasses import dataclass
from typing import Any

from .columns import Array
from .model import ExplainedModel
from .neurons import layer_bias, neuron_values
from .text import Cells, number, printable, text_table


@dataclass(frozen=True)
class Trace:
    """Holds the value of every neuron for one row.

    ``inner.sum(1) + inner_bias == unit_inputs``, and ``outer.sum(1) + bias == score``. The
    features' values do not add up to the score, since the outer curves lie between.
    """

    feature_names: list[str]
    unit_names: list[str]
    output_names: list[str]
    row: Array  # (features,)
    inner: Array  # (units, features)
    inner_bias: Array  # (units,)
    unit_inputs: Array  # (units,)
    outer: Array  # (outputs, units)
    bias: Array  # (outputs,)
    score: Array  # (outputs,)
    label: Any  # a classifier's prediction, or None

    def inner_cells(self) -> Cells:
        lines = [
            [f"{name} = {value:.10g}", *map(number, parts)]
            for name, value, parts in zip(self.feature_names, self.row, self.inner.T, strict=True)
        ]
        if self.inner_bias.any():
            lines.append(["bias", *map(number, self.inner_bias)])
        total = ["sum: the unit's input", *map(number, self.unit_inputs)]
        return [["inner curves", *self.unit_names], *lines, total]

    def outer_cells(self) -> Cells:
        lines = [
            [f"{name} at {number(value)}", *map(number, parts)]
            for name, value, parts in zip(
                self.unit_names, self.unit_inputs, self.outer.T, strict=True
            )
        ]
        sizes = abs(self.outer).max(1)  # A large bias must not hide the curves' part.
        if self.bias.any():
            lines.append(["bias", *map(number, self.bias, sizes)])
        total = ["sum", *map(number, self.score, sizes)]
        return [["outer curves", *self.output_names], *lines, total]

    def __str__(self) -> str:
        text = f"{text_table(self.inner_cells())}\n\n{text_table(self.outer_cells())}"
        if self.label is None:
            return text
        return f"{text}\n\npredicted class: {printable(str(self.label))}"


def trace_row(model: ExplainedModel, row: Array) -> Trace:
    inner, outer = model.network.inner, model.network.outer
    inputs = model.inputs(row[None])
    units = inner(inputs)
    scores, classes = outer(units).numpy(), model.classes
    return Trace(
        model.feature_names,
        model.unit_names,
        model.output_names,
        row=row,
        inner=neuron_values(inner, inputs)[0].numpy(),
        inner_bias=layer_bias(inner).numpy().copy(),
        unit_inputs=units[0].numpy(),
        outer=neuron_values(outer, units)[0].numpy(),
        bias=layer_bias(outer).numpy().copy(),
        score=scores[0],
        label=None if classes is None else classes[model.class_indices(scores)[0]],
    )

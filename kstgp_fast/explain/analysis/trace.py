"""Follows one row through every neuron."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ...data.columns import Array
from ...data.text import Cells, feature_label, layer_title, number, printable, text_table
from .model import ExplainedModel
from .neurons import layer_bias, neuron_values


class LayerTrace(NamedTuple):
    """Holds one layer's part of a trace: ``values.sum(1) + bias == sums``."""

    input_names: list[str]
    output_names: list[str]
    inputs: Array  # (inputs,), which for the first layer is the encoded row
    values: Array  # (outputs, inputs)
    bias: Array  # (outputs,)
    sums: Array  # (outputs,)
    texts: tuple[str, ...] = ()  # the first layer's inputs as the user wrote them


def _cells(layer: LayerTrace, depth: int, count: int) -> Cells:
    is_last = depth == count - 1
    texts = layer.texts or [number(x) if depth else f"{x:.10g}" for x in layer.inputs]
    labels = [
        f"{feature_label(name)} {'at' if depth else '='} {text}"
        for name, text in zip(layer.input_names, texts, strict=True)
    ]
    lines = [
        [label, *map(number, parts)] for label, parts in zip(labels, layer.values.T, strict=True)
    ]
    sizes = abs(layer.values).max(1) * is_last  # A large bias must not hide the curves' part.
    if layer.bias.any():
        lines.append(["bias", *map(number, layer.bias, sizes)])
    total = ["sum" if is_last else "sum: the unit's input", *map(number, layer.sums, sizes)]
    return [[layer_title(depth, count).lower(), *layer.output_names], *lines, total]


@dataclass(frozen=True)
class Trace:
    """Holds the value of every neuron for one row.

    ``inner.sum(1) + inner_bias == unit_inputs``, and ``outer.sum(1) + bias == score``. The
    features' values do not add up to the score, since the outer curves lie between. `inner` is
    the first layer and `outer` the last, and `layers` has them all.
    """

    feature_names: list[str]
    unit_names: list[str]
    output_names: list[str]
    row: NDArray[Any]  # (features,), of objects if a feature is categorical
    inner: Array  # (units, features)
    inner_bias: Array  # (units,)
    unit_inputs: Array  # (units,)
    outer: Array  # (outputs, units)
    bias: Array  # (outputs,)
    score: Array  # (outputs,)
    label: Any  # a classifier's prediction, or None
    _layers: tuple[LayerTrace, ...] = ()  # Released pickles lack it, and have two layers.

    @property
    def layers(self) -> tuple[LayerTrace, ...]:
        features, units, outputs = self.feature_names, self.unit_names, self.output_names
        return self._layers or (
            LayerTrace(features, units, self.row, self.inner, self.inner_bias, self.unit_inputs),
            LayerTrace(units, outputs, self.unit_inputs, self.outer, self.bias, self.score),
        )

    def tables(self) -> list[Cells]:
        return [_cells(layer, depth, len(self.layers)) for depth, layer in enumerate(self.layers)]

    def __str__(self) -> str:
        text = "\n\n".join(map(text_table, self.tables()))
        if (self.score != self.layers[-1].sums).any():
            return f"{text}\n\nin the target's units: {', '.join(map(number, self.score))}"
        if self.label is None:
            return text
        return f"{text}\n\npredicted class: {printable(str(self.label))}"


def trace_row(model: ExplainedModel, row: Array, *, hide_ignored: bool = False) -> Trace:
    names, levels = model.level_names, model.levels(row[None])
    parts = model.by_columns.parts(model.inputs(row[None]), range(len(row)))[:, 0].T
    layers = tuple(
        LayerTrace(
            names[depth],
            names[depth + 1],
            x[0].numpy() if depth else row,
            (neuron_values(layer, x)[0] if depth else parts).numpy(),
            layer_bias(layer).numpy().copy(),
            levels[depth + 1][0].numpy(),
            () if depth else tuple(model.texts(row, hide_ignored=hide_ignored)),
        )
        for depth, (layer, x) in enumerate(zip(model.network.layers, levels, strict=False))
    )
    first, last, classes = layers[0], layers[-1], model.classes
    return Trace(
        model.feature_names,
        first.output_names,
        model.output_names,
        row=model.encoding.decode(row[None])[0],
        inner=first.values,
        inner_bias=first.bias,
        unit_inputs=first.sums,
        outer=last.values,
        bias=last.bias,
        score=last.sums if model.own.target_units is None else model.scores(row[None])[0],
        label=None if classes is None else classes[model.class_indices(last.sums[None])[0]],
        _layers=layers,
    )

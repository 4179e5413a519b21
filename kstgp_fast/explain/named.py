"""Gives each curve of a model its nearest simple form."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.extras import require
from .._core.progress import Advance, unshown
from ..data.text import Cells, feature_label, symbol_name, text_table
from .analysis.model import ExplainedModel
from .analysis.neurons import curve_values

_MOST_ROWS = 2000
_FLAT = 1e-4  # A curve with this share of the sd of its sum has no shape worth a name.


@dataclass(frozen=True)
class NamedCurve:
    layer: int
    input: str
    output: str
    form: str  # such as "line", "logarithm" or "sine"
    expression: Any  # SymPy, in the feature's own symbol and units, or in u for a unit's input
    error: float  # the root mean square misfit over the data, as a share of the curve's sd


class NamedCurves(list[NamedCurve]):
    """A list that prints as a table."""

    def cells(self) -> Cells:
        from ..symbolic.symbols import as_text

        rows = [
            [
                f"{feature_label(each.input)} to {each.output}",
                each.form,
                f"{each.error:.2%}",
                as_text(each.expression),
            ]
            for each in self
        ]
        return [["curve", "form", "misfit", "formula"], *rows]

    def __str__(self) -> str:
        return text_table(self.cells())


def name_curves(
    model: ExplainedModel,
    curves: Iterable[tuple[int, int, int]],
    advance: Advance = unshown,
) -> NamedCurves:
    """Names these curves, each given by its layer, its output and its input."""
    require("naming curves", "scipy", "sympy")
    from ..symbolic.outcome import describe_curve
    from ..symbolic.symbols import column_symbol

    # An outlier would decide the form alone, so it counts as the end of the usual range.
    rows = model.data[:: -(-len(model.data) // _MOST_ROWS)]
    is_number = model.is_number(rows)
    rows = np.where(is_number, rows.clip(model.low, model.high), rows)
    inputs, names, found = model.levels(rows), model.level_names, NamedCurves()
    sums = [each.numpy() for each in inputs[1:]]
    for depth, output, index in curves:
        # Categories, missing values and codes lie on no curve.
        kept = np.ones(len(rows), dtype=bool) if depth else is_number[:, index]
        if not kept.any():
            advance(1)
            continue
        layer, x = model.network.layers[depth], inputs[depth][kept.tolist(), index : index + 1]
        # A tied layer has one row of every tensor but control_y.
        own = [t[min(output, len(t) - 1), index][None, None] for t in layer.curve_parameters()]
        values = curve_values(layer, own, x).numpy().ravel()
        if values.std() < _FLAT * sums[depth][:, output].std():
            values = np.full_like(values, values.mean())
        symbol = column_symbol("u" if depth else symbol_name(names[0][index]), has_cases=True)
        described = describe_curve(
            x.numpy().ravel() if depth else rows[kept, index], values, symbol
        )
        found.append(NamedCurve(depth, names[depth][index], names[depth + 1][output], *described))
        advance(1)
    return found

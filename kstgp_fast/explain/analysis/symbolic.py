"""Writes a network's closed form in SymPy and LaTeX."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
from sympy.codegen.cfunctions import isnan

from ..._core import checks, formulas
from ..._core.curves import CENTRES
from ...data.columns import Array, as_table, column_names, select_columns
from ...data.encoding import Encoding
from ...data.scaling import Bends, Scaling
from ...data.text import feature_label, latex_text
from ...nn.linear import GPLinear
from ...symbolic.expressions import node_values
from ...symbolic.symbols import column_symbol
from .model import ExplainedModel
from .neurons import layer_bias, neuron_values

_TERMS_PER_LINE = 2


@dataclass(frozen=True)
class Formula:
    """Gives the scores in three steps: scaled features z, the units' inputs u, and outputs.

    A categorical feature's symbol stands for a position in its list in ``encoding.categories``,
    and a time's for seconds, since 1970 if it is a date.
    """

    symbols: list[Any]  # the features, named as their columns
    scaled: dict[Any, Any]  # z: its expression in a feature. A bare network has none.
    units: dict[Any, Any]  # u: its expression in z, or in the u of the layer before
    outputs: dict[str, Any]  # an output's name: its expression in u
    # Released pickles lack these, and so read the defaults.
    encoding: Encoding = Encoding({})  # noqa: RUF009
    conditions: tuple[tuple[Any, str], ...] = ()  # each z that is 1 or 0, with its test in LaTeX
    fills: tuple[tuple[int, float], ...] = ()  # for a gap in a column that had none in training

    def expression(self, output: str | int = 0) -> Any:
        """Returns one output as a single expression in `symbols`."""
        if not isinstance(output, str):
            output = list(self.outputs)[checks.integer("output", output, 0, len(self.outputs) - 1)]
        checks.option("output", output, self.outputs)
        with sympy.evaluate(False):
            known = dict(self.scaled)
            for unit, value in self.units.items():
                known[unit] = value.xreplace(known)
            return self.outputs[output].xreplace(known)

    def evaluate(self, rows: Any) -> Array:
        """Computes ``(rows, outputs)`` from the formula, for a table of the features."""
        table, names = as_table(rows), [symbol.name for symbol in self.symbols]
        if (given := column_names(rows)) and sorted(given) == sorted(names):
            table = select_columns(table, [given.index(name) for name in names])
        if len(table.shape) != 2 or table.shape[1] != len(self.symbols):
            raise ValueError(f"rows must have shape (n, {len(self.symbols)}); got {table.shape}")
        table = self.encoding.encode(table, names)
        for column, fill in self.fills:
            table[np.isnan(table[:, column]), column] = fill
        values = dict(zip(self.symbols, table.T, strict=True))

        def value(expression: Any) -> Array:
            return np.broadcast_to(node_values(expression, values), len(table))

        for symbol, expression in (self.scaled | self.units).items():
            values[symbol] = value(expression)
        return np.column_stack([value(expression) for expression in self.outputs.values()])

    def latex(self, digits: int = 7) -> str:
        """Returns an amsmath ``align*`` environment, with the curves rounded to `digits`."""
        digits = checks.integer("digits", digits, 1, 17)
        names = {symbol: latex_text(feature_label(symbol.name)) for symbol in self.symbols}
        names |= {step: f"{step.name[0]}_{{{step.name[2:]}}}" for step in self.scaled | self.units}

        def printed(expression: Any, digits: int) -> str:
            rounded = {x: sympy.Float(x, digits) for x in expression.atoms(sympy.Float)}
            with sympy.evaluate(False):
                return str(
                    sympy.latex(expression.xreplace(rounded), symbol_names=names, order="none")
                )

        def equation(left: str, right: Any) -> str:
            terms = [printed(term, digits) for term in sympy.Add.make_args(right)]
            terms[1:] = [term if term.startswith("-") else f"+ {term}" for term in terms[1:]]
            lines = (terms[i : i + _TERMS_PER_LINE] for i in range(0, len(terms), _TERMS_PER_LINE))
            return f"{left} &= " + " \\\\\n  &\\quad ".join(map(" ".join, lines))

        # A centre can be far larger than its range, so the scaling keeps its digits.
        conditions = dict(self.conditions)
        equations = [
            f"{names[z]} &= {conditions.get(z) or printed(value, 15)}"
            for z, value in self.scaled.items()
        ]
        equations += [equation(names[unit], value) for unit, value in self.units.items()]
        equations += [equation(latex_text(name), value) for name, value in self.outputs.items()]
        return "\\begin{align*}\n" + " \\\\\n".join(equations) + "\n\\end{align*}"

    def _repr_latex_(self) -> str:
        return self.latex()


def closed_form(model: ExplainedModel) -> Formula:
    symbols = [column_symbol(name, has_cases=True, real=True) for name in model.feature_names]
    scaling, inputs, scaled, conditions = model.scaling, symbols, {}, {}
    if np.isfinite(scaling.limit).all():
        # Dummies, since a column may be called z_1 too.
        inputs = [sympy.Dummy(f"z_{index + 1}") for index in range(scaling.input_count)]
        scaled = {inputs[j]: _scaled(scaling, j, x) for j, x in enumerate(symbols)}
    for index, column, value in scaling.indicators:
        scaled[inputs[index]] = sympy.Piecewise((1, _equals(symbols[column], value)), (0, True))
        name, text = model.feature_names[column], model.encoding.text(column, value)
        conditions[inputs[index]] = f"[{latex_text(feature_label(name))} = {latex_text(text)}]"
    *hidden, last = model.network.layers
    units: dict[Any, Any] = {}
    for layer in hidden:
        sums = _layer_sums(layer, inputs, conditions)
        inputs = [sympy.Dummy(f"u_{len(units) + index + 1}") for index in range(len(sums))]
        units.update(zip(inputs, sums, strict=True))
    outputs = dict(zip(model.level_names[-1], _layer_sums(last, inputs, conditions), strict=True))
    encoding, fills = replace(model.learned_encoding, gaps=True), {}
    if scaling.fill is not None:
        has_term = {each.column for each in scaling.indicators if np.isnan(each.value)}
        fills = {j: float(fill) for j, fill in enumerate(scaling.fill) if j not in has_term}
        fills = {j: fill for j, fill in fills.items() if j not in encoding.categories}
    steps = symbols, scaled, units, outputs
    return Formula(*steps, encoding, tuple(conditions.items()), tuple(fills.items()))


def _float(value: float) -> Any:
    return sympy.Float(float(value), 17)


def _equals(x: Any, value: float) -> Any:
    return isnan(x) if np.isnan(value) else sympy.Eq(x, sympy.Rational(value), evaluate=False)


def _bent(bends: Bends, x: Any) -> Any:
    pieces = []
    for (start, place), (end, next_place) in itertools.pairwise(zip(*bends, strict=True)):
        slope = _float((next_place - place) / (end - start))
        with sympy.evaluate(False):
            line = _float(place) + slope * (x + _float(-start))
            pieces.append((line, x <= _float(end) if end < bends.knots[-1] else True))
    return sympy.Piecewise(*pieces, evaluate=False)


def _scaled(scaling: Scaling, column: int, x: Any) -> Any:
    if not (limit := scaling.limit[column]):
        return sympy.Integer(0)

    def ratio(value: Any, centre: float, width: float) -> Any:
        return sympy.Mul(_float(1 / width), value - _float(centre), evaluate=False)

    squeezed = x
    if (squeeze := dict(scaling.squeezes).get(column)) is not None:
        squeezed = sympy.asinh(ratio(x, *squeeze), evaluate=False)
    if (bends := dict(scaling.bends).get(column)) is not None:
        squeezed = _bent(bends, squeezed)
    free = ratio(squeezed, scaling.centre[column], scaling.half_range[column])
    at_most = sympy.Min(_float(limit), free, evaluate=False)
    clipped = sympy.Max(_float(-limit), at_most, evaluate=False)
    tests = [_equals(x, each.value) for each in scaling.indicators if each.column == column]
    if not tests:
        return clipped
    fill = _float(scaling.inputs(np.full(len(scaling.centre), np.nan))[column])
    return sympy.Piecewise(*((fill, test) for test in tests), (clipped, True), evaluate=False)


def _layer_sums(layer: GPLinear, inputs: list[Any], indicators: Container[Any]) -> list[Any]:
    ends = layer.control_y.new_tensor([[0.0], [1.0]]).expand(2, len(inputs))
    at_zero, at_one = neuron_values(layer, ends).tolist()
    neurons = layer.curve_parameters().expanded()
    solved = formulas.solve(*neurons, mean=layer.mean, gain=layer.gain).permute(2, 0, 1).tolist()
    sums = []
    for output, constant in enumerate(layer_bias(layer).tolist()):
        terms = []
        for index, (x, curve) in enumerate(zip(inputs, solved[output], strict=True)):
            if x in indicators:  # Only two values of this curve are ever used.
                constant += at_zero[output][index]
                terms.append(_float(at_one[output][index] - at_zero[output][index]) * x)
                continue
            level, slope, lengthscale, alpha = curve[:CENTRES]
            centres, weights = curve[CENTRES : -layer.num_points], curve[-layer.num_points :]
            constant += level - slope * centres[0]
            terms += [_float(slope) * x] if slope else []
            sharpness = _float(1 / (2 * alpha * lengthscale**2))
            # Unevaluated, it keeps the kernel's form, and SymPy builds it far sooner.
            for centre, weight in zip(centres, weights, strict=True):
                with sympy.evaluate(False):
                    base = 1 + sharpness * (x + _float(-centre)) ** 2
                    if layer.kind.is_rational:
                        terms.append(_float(weight) / base)
                    else:
                        terms.append(_float(weight) * base ** _float(-alpha))
        sums.append(sympy.Add(*([_float(constant)] if constant else []), *terms, evaluate=False))
    return sums

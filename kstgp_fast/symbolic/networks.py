"""Fits networks of one unit, and turns their named curves into starts for the search.

A unit is a known curve of a sum of curves, or a product of curves. The product is the unit
``exp(sum of logarithms)``, in a form that lets its factors change sign.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from .._core.neurons import least_squares
from ..data.columns import Array
from ..edit.fitting.layers import KernelShape, even_curves
from .forms import log_slopes
from .naming import in_terms_of, name_curve
from .refit import Data, root_mean_square
from .tree import PLAIN, Sum, Term, applied, constant, evaluate, monomial, scaled

_MOST_POINTS, _MOST_VALUES = 16, 400
_SHAPE = KernelShape(2.5, 100.0, 1e-8)
_SWEEPS = 12
_NEEDED = 1.03  # A column is useless if the held-out error grows by less than this without it.


class Outer(NamedTuple):
    """An outer curve that is known, with its inverse."""

    function: str
    power: float
    inverse: Callable[[Array], Array]

    def around(self, terms: Sum, sign: float) -> Sum:
        return scaled((applied(self.function, terms, self.power),), sign)

    def __call__(self, sums: Array) -> Array:
        return evaluate(self.around((monomial(1, {0: 1}),), 1), sums[None])


OUTERS = [
    Outer(PLAIN, 1.0, lambda y: y),
    Outer(PLAIN, 0.5, lambda y: np.where(y >= 0, y * y, np.nan)),
    Outer(PLAIN, -1.0, np.reciprocal),
    Outer(PLAIN, -0.5, lambda y: np.where(y > 0, y**-2.0, np.nan)),
    Outer(PLAIN, 2.0, np.sqrt),
    Outer("exp", 1.0, np.log),
    Outer("log", 1.0, np.exp),
    Outer("asin", 1.0, lambda y: np.where(abs(y) < np.pi / 2, np.sin(y), np.nan)),
    Outer("atan", 1.0, lambda y: np.where(abs(y) < np.pi / 2, np.tan(y), np.nan)),
    Outer("tanh", 1.0, np.arctanh),
]


def inverted(data: Data) -> Iterator[tuple[Outer, float, Data]]:
    """Yields each outer curve that can give y, with y's sign and the sums that it would need."""
    sign = -1.0 if data.y.max() < 0 else 1.0
    for outer in OUTERS:
        sums, step = outer.inverse(sign * data.y), 1e-6 * data.y
        slopes = abs(step / (outer.inverse(sign * (data.y - step)) - sums))
        weights = data.weights * np.nan_to_num(slopes, nan=1, posinf=0)
        if abs(sums).max() < 1e100 and 0 < weights.max() < 1e100:
            yield outer, sign, data.aimed(sums, weights)


class Unit(NamedTuple):
    curves: Array  # The curves at every row, (columns, rows, curves of a column).
    combine: Callable[[Array], Array]  # It maps the curves to predictions.
    assemble: Callable[[list[Sum]], Sum]  # It maps the named curves to a formula.


def _solve(design: Array, targets: Array) -> Array:
    return least_squares(torch.from_numpy(design), torch.from_numpy(targets)).numpy()


class Networks:
    """Fits units to the first `train` rows of the data, and ranks them by the other rows."""

    def __init__(
        self, data: Data, train: int, generator: np.random.Generator, tick: Callable[[], object]
    ) -> None:
        self.data, self._train, self._tick = data, train, tick
        points = min(_MOST_POINTS, max(3, min(train // 4, _MOST_VALUES) // data.columns))
        signed_logs = np.arcsinh(data.x / abs(data.x).min(1, keepdims=True))
        x = np.where(data.spans_decades[:, None], signed_logs, data.x)
        low, span = x.min(1, keepdims=True), np.ptp(x, axis=1, keepdims=True)
        inputs = torch.from_numpy((x - low) / np.where(span > 0, span, 1))
        curves = even_curves(inputs.T, points, _SHAPE)
        self._features = curves.design(inputs, "linear")[0].numpy()  # (columns, rows, points)
        units = [self._under(*known) for known in inverted(data)]
        units.append(min((self._products(generator, 1, n) for n in (0, 3)), key=self.error))
        if data.columns > 2:  # A sum of two products of two curves has many equal forms.
            units.append(self._products(generator, 2, 0.3))
        self.units = sorted((unit for unit in units if self.error(unit) < np.inf), key=self.error)

    def error(self, unit: Unit, curves: Array | None = None) -> float:
        residuals = unit.combine(unit.curves if curves is None else curves) - self.data.y
        return root_mean_square((residuals * self.data.weights)[self._train :])

    def useful_columns(self, unit: Unit) -> list[int]:
        """Returns the columns that the unit needs: it does worse with their curves held still."""
        useful = []
        enough = _NEEDED * self.error(unit) + 1e-6 * np.std(self.data.y * self.data.weights)
        for column, curve in enumerate(unit.curves):
            still = unit.curves.copy()
            still[column] = np.median(curve, axis=0)
            if self.error(unit, still) > enough:
                useful.append(column)
        return useful

    def formula(self, unit: Unit) -> Sum:
        """Names the unit's curves, and puts the names together."""
        data, useful = self.data, self.useful_columns(unit)
        precision = np.clip(self.error(unit) / np.std(data.y * data.weights) / 5, 1e-4, 0.03)
        named: list[Sum] = []
        for column, curves in enumerate(unit.curves):
            for curve in curves.T:
                self._tick()
                if column in useful and curve.std() > precision * abs(curve.mean()):
                    found = name_curve(data.x[column], curve, precision).formula
                    named.append(in_terms_of(found, monomial(data.columns, {column: 1})))
                else:
                    named.append((constant(np.median(curve), data.columns),))
        return unit.assemble(named)

    def _under(self, outer: Outer, sign: float, inner: Data) -> Unit:
        """With a known outer curve, the inner ones are a linear fit."""
        self._tick()
        train, weights = self._train, inner.weights / inner.weights.max()
        design = np.concatenate(self._features, 1)[:train] * weights[:train, None]
        level = np.median(inner.y)
        values = _solve(design, ((inner.y - level) * weights)[:train])
        curves = np.einsum("crp,cp->cr", self._features, values.reshape(inner.columns, -1))
        return Unit(
            curves[..., None],
            lambda curves: sign * outer(level + curves.sum((0, 2))),
            lambda named: outer.around(sum(named, (constant(level, inner.columns),)), sign),
        )

    def _products(self, generator: np.random.Generator, count: int, roughness: float) -> Unit:
        """Fits a sum of products. With the others held, one column's curves are linear."""
        data, train = self.data, self._train
        columns, _, points = self._features.shape
        first = 1 + roughness * generator.normal(size=(columns, points, count))
        curves, size = self._features @ first, abs(data.y).max()  # (columns, rows, count)
        if not roughness:  # From level curves, odd powers of signed columns would average out.
            curves *= np.sign(data.x)[..., None] ** (log_slopes(data).round() % 2)[:, None, None]
        for column in list(range(columns)) * _SWEEPS * count**2:
            self._tick()
            others = (
                np.delete(curves[:, :train], column, 0).prod(0) * size * data.weights[:train, None]
            )
            design = (self._features[column, :train, :, None] * others[:, None]).reshape(train, -1)
            values = _solve(design, (data.y * data.weights)[:train])
            curves[column] = self._features[column] @ values.reshape(points, count)

        def assemble(named: list[Sum]) -> Sum:
            factors = [applied(PLAIN, terms) if terms else constant(0, columns) for terms in named]
            start = constant(size, columns)
            return tuple(
                functools.reduce(Term.times, factors[k::count], start) for k in range(count)
            )

        return Unit(curves, lambda curves: size * curves.prod(0).sum(-1), assemble)

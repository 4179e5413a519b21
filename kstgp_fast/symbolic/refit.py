"""Fits all the constants of a formula together, with SciPy's Levenberg-Marquardt."""

import copy
import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from ..data.columns import Array
from .constants import as_simple, is_simple_exponent
from .tree import FUNCTIONS, PLAIN, Factor, Sum, Term, all_terms, evaluate, tidy

EXACT = 1e-12  # A relative error under this is float64's rounding.
_HUGE = 1e100  # It stands for a residual that is not finite, so that the step is refused.


def relative_weights(y: Array) -> Array:
    """Makes errors relative for the largest targets, and absolute for the others.

    Weights that followed a wave through its zeros would draw a rough fit towards zero.
    """
    typical = np.quantile(abs(y), 0.95 if y.min() < 0 < y.max() else 0.7) or abs(y).max() or 1.0
    return 1 / np.hypot(y, typical)


def spread(y: Array) -> float:
    """Returns y's sd, without the rounding error that a large offset would put into its mean."""
    return float((y - y[0]).std())


def storage_type(y: Array) -> type[np.floating[Any]]:
    """Returns float32 if y was rounded to it. Counts and short numbers fit it without rounding."""
    single = y.astype(np.float32)
    fills_last_bits = (single.view(np.uint32) % 16).any()
    are_counts = not (y % 1).any() and abs(y).max() < 2**24
    return np.float32 if (single == y).all() and fills_last_bits and not are_counts else np.float64


class Data:
    """Holds rows to fit, and what is known of their columns."""

    def __init__(self, x: Array, y: Array, weights: Array, floor: float = EXACT) -> None:
        self.x, self.y, self.weights = np.ascontiguousarray(x), y, weights  # x is (columns, rows).
        self.floor = floor  # All errors under it count as equal.
        self.unit_error: float | None = None  # a weighted row's sd, if the user gave the errors
        self.columns, self.rows = x.shape
        self.positive: list[bool] = [bool(column.min() > 0) for column in x]
        self.nonnegative = x.min(1) >= 0
        self.active = np.ptp(x, axis=1) > 0  # The search concentrates on these columns.
        self.logs = np.log(np.maximum(abs(self.x), 1e-300))
        self.log_centres = np.where(self.positive, self.logs.mean(1), 0)

    @property
    def spans_decades(self) -> NDArray[np.bool_]:
        """Marks the columns whose sizes crowd near zero. An even one's ratio here is at most 2."""
        middle, large = np.quantile(abs(self.x), [0.5, 0.98], axis=1)
        return np.asarray((large > 5 * middle) & self.x.all(1))

    def subset(self, rows: Any) -> "Data":
        """Returns some of the rows, with what is known of all of them."""
        part = Data(self.x[:, rows], self.y[rows], self.weights[rows], self.floor)
        part.positive, part.nonnegative, part.active = self.positive, self.nonnegative, self.active
        part.unit_error = self.unit_error
        return part

    def aimed(self, y: Array, weights: Array) -> "Data":
        """Returns the same columns with other targets and weights."""
        other = copy.copy(self)
        other.y, other.weights = y, weights
        return other

    def residuals(self, formula: Sum) -> Array:
        return (evaluate(formula, self.x) - self.y) * self.weights

    def error(self, formula: Sum) -> float:
        return root_mean_square(self.residuals(formula))

    def error_in_units(self, formula: Sum) -> float:
        """Returns the root mean square error in y's units, without the weights."""
        return root_mean_square(evaluate(formula, self.x) - self.y)


def root_mean_square(values: Array) -> float:
    found = math.sqrt(values @ values / len(values))
    return found if math.isfinite(found) else math.inf


class Fitted(NamedTuple):
    formula: Sum
    error: float  # It is never under the data's floor.


class Entry(NamedTuple):
    """A formula that the search has kept."""

    formula: Sum
    error: float
    length: float


class Free(enum.IntEnum):
    """Says which constants may move. Each choice includes those before it."""

    UNROUNDED = 0
    COEFFICIENTS = 1  # and the powers of sums
    OUTSIDE = 2  # The terms outside all functions may take any power of any active column.
    ALL = 3  # So may the terms inside.


# For each term of a sum: its number, and for each factor its function, its number and its sum.
_Layout = list[tuple[int, list[tuple[str, int, "_Layout"]]]]


class Problem:
    """Turns a formula into residuals and their Jacobian, as functions of its free constants.

    All constants lie in one vector: the coefficients, the exponents and the factors' powers.
    With `centred`, a coefficient is the term's size amid the data. It then need not follow every
    move of the exponents, which would bend the valley that the fit walks along.
    """

    def __init__(self, formula: Sum, data: Data, free: Free, centred: bool = True) -> None:
        self.data, self.terms = data, list(all_terms(formula))
        self._factors: list[Factor] = []
        self._leads: list[int] = []  # the first term of each plain factor's sum
        self._layout = self._lay_out(formula, iter(range(len(self.terms))))
        count = len(self.terms)
        self._last: bytes | None = None
        exponents = np.array([term.exponents for term in self.terms]).reshape(count, data.columns)
        powers = [factor.power for factor in self._factors]
        self.values = np.concatenate(
            [[t.coefficient for t in self.terms], exponents.ravel(), powers]
        )
        self._ends = count, count + exponents.size
        # Monomials are computed from logarithms, which lose the sign of an odd power.
        self._signs: Array | float = 1.0
        if (odd := (exponents % 2 == 1) & ~data.nonnegative).any():
            self._signs = 1 - 2 * (odd.astype(float) @ (data.x < 0) % 2)

        moving = self._free_exponents(exponents, free)
        coefficients = np.array(
            [free > Free.UNROUNDED or not as_simple(t.coefficient) for t in self.terms], dtype=bool
        )
        if free > Free.UNROUNDED:  # A sum's scale belongs to the term around it.
            coefficients[self._leads] = moving[self._leads] = False
        self._centres = data.log_centres * (moving & coefficients[:, None] & centred)
        self.values[:count] *= np.exp((exponents * self._centres).sum(1))
        self._forward(self.values)
        roots = [
            factor.function == PLAIN
            and (free > Free.UNROUNDED or not is_simple_exponent(factor.power))
            and self._inner[index][0].min() >= 0
            for index, factor in enumerate(self._factors)
        ]
        self._moving = np.flatnonzero(coefficients), *np.nonzero(moving), np.flatnonzero(roots)
        self.free = np.flatnonzero(np.concatenate([coefficients, moving.ravel(), roots]))
        self.coefficient_count = int(coefficients.sum())  # They come first among the free ones.
        _, terms, columns, _ = self._moving
        self._moving_logs = data.logs[columns] - self._centres[terms, columns][:, None]

    def _lay_out(self, terms: Sum, numbers: Iterator[int]) -> _Layout:
        layout: _Layout = []
        for term in terms:
            layout.append((next(numbers), []))
            for factor in term.factors:
                index = len(self._factors)
                self._factors.append(factor)
                inner = self._lay_out(factor.argument, numbers)
                layout[-1][1].append((factor.function, index, inner))
                if factor.function == PLAIN:
                    self._leads.append(inner[0][0])
        return layout

    def _free_exponents(self, exponents: Array, free: Free) -> Any:
        """Returns a mask of ``(terms, columns)``. A negative column takes only whole exponents."""
        data = self.data
        allowed = data.positive | (data.nonnegative & (exponents > 0))
        loose = np.array([free == Free.ALL and not t.is_constant for t in self.terms], dtype=bool)
        if free == Free.OUTSIDE:
            for term, _ in self._layout:
                loose[term] = not self.terms[term].is_constant
        unrounded = (4 * exponents % 1 != 0) & (3 * exponents % 1 != 0)
        return allowed & (unrounded | (loose[:, None] & (data.active | (exponents != 0))))

    def _split(self, values: Array) -> tuple[Array, Array, Array]:
        first, second = self._ends
        return values[:first], values[first:second].reshape(self._centres.shape), values[second:]

    def formula(self, values: Array) -> Sum:
        coefficients, exponents, powers = self._split(values)
        sizes = (coefficients * np.exp(-(exponents * self._centres).sum(1))).tolist()
        rows, listed = exponents.tolist(), powers.tolist()

        def built(layout: _Layout) -> Sum:
            return tuple(
                Term(
                    sizes[t],
                    tuple(rows[t]),
                    tuple(Factor(f, built(s), listed[i]) for f, i, s in fs),
                )
                for t, fs in layout
            )

        return built(self._layout)

    def _forward(self, values: Array) -> None:
        if (key := values.tobytes()) == self._last:
            return
        self._last = key
        self._coefficients, exponents, self._powers = self._split(values.copy())
        shifts = (exponents * self._centres).sum(1, keepdims=True)
        self._monomials = self._signs * np.exp(exponents @ self.data.logs - shifts)
        self._units = self._monomials.copy()  # These become the terms without their coefficients.
        self._inner: dict[int, tuple[Array, Array, Array]] = {}
        self._output = self._sum(self._layout)

    def _sum(self, layout: _Layout) -> Any:
        total = 0.0
        for term, factors in layout:
            for function, index, inner in factors:
                argument, power = self._sum(inner), self._powers[index]
                value = FUNCTIONS[function].value(argument)
                raised = value if power == 1 else value**power
                self._inner[index] = argument, value, raised
                self._units[term] *= raised
            total = total + self._coefficients[term] * self._units[term]
        return total

    def residuals(self, values: Array) -> Array:
        self._forward(values)
        found: Array = (self._output - self.data.y) * self.data.weights
        return found if found @ found < _HUGE else np.full_like(found, _HUGE)

    def jacobian(self, values: Array) -> Array:
        """Returns ``(free constants, rows)``, and leaves each term's pull in `pulls`."""
        self._forward(values)
        self.pulls = np.empty_like(self._units)
        by_power = np.zeros((len(self._factors), self.data.rows))
        self._backward(self._layout, self.data.weights, by_power)
        coefficients, terms, _, roots = self._moving
        by_size = self.pulls * self._units
        by_exponent = (by_size * self._coefficients[:, None])[terms] * self._moving_logs
        found = np.concatenate([by_size[coefficients], by_exponent, by_power[roots]])
        if not abs(found.sum()) < _HUGE:  # A root has no slope at zero.
            found[~(abs(found) < _HUGE)] = 0
        return found

    def _backward(self, layout: _Layout, pull: Array, by_power: Array) -> None:
        for term, factors in layout:
            self.pulls[term] = pull
            for function, index, inner in factors:
                (argument, value, raised), power = self._inner[index], self._powers[index]
                rest = pull * (self._coefficients[term] * self._monomials[term])
                for _, other, _ in factors:
                    if other != index:
                        rest = rest * self._inner[other][2]
                if function == PLAIN:
                    by_power[index] = rest * raised * np.log(value)
                if power != 1:
                    rest = rest * (power * value ** (power - 1))
                self._backward(inner, rest * FUNCTIONS[function].slope(argument, value), by_power)

    def error(self, values: Array) -> float:
        found = root_mean_square(self.residuals(values))
        return max(found, self.data.floor) if found < _HUGE / 2 else math.inf

    def descend(self, evaluations: int, count: int | None = None) -> float:
        """Moves the first `count` free constants, by default all of them, and returns the error."""
        free, trial = self.free[:count], self.values.copy()

        def placed(moved: Array) -> Array:
            trial[free] = moved
            return trial

        if 0 < len(free) <= self.data.rows and self.error(trial) < math.inf:
            self.values[free] = optimize.leastsq(
                lambda moved: self.residuals(placed(moved)),
                trial[free],
                Dfun=lambda moved: self.jacobian(placed(moved))[:count],
                col_deriv=True,
                full_output=True,  # Otherwise it warns when it runs out of evaluations.
                maxfev=evaluations,
                ftol=1e-4,
                xtol=1e-14,
                factor=1.0,
            )[0]
        return self.error(self.values)

    def fitted(self) -> Fitted:
        formula = tidy(self.formula(self.values), self.data.positive)
        return Fitted(formula, max(self.data.error(formula), self.data.floor))


def loosest_problem(formula: Sum, data: Data, most: Free = Free.ALL) -> Problem:
    """Frees as many constants as the rows can determine."""
    for free in (f for f in reversed(Free) if min(Free.COEFFICIENTS, most) <= f <= most):
        problem = Problem(formula, data, free)
        if 2 * len(problem.free) <= data.rows:
            break
    return problem


def refit(formula: Sum, data: Data, most: Free = Free.ALL, evaluations: int = 60) -> Fitted:
    problem = loosest_problem(tidy(formula, data.positive), data, most)
    problem.descend(4, problem.coefficient_count)
    problem.descend(evaluations)
    return problem.fitted()

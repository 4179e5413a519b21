"""The library of forms: the elementary functions of one argument, at many scales and shifts.

A form's constants are only starts for a fit. An atom is one form of one argument with one start.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.columns import Array
from .refit import Data
from .tree import PLAIN, Sum, Term, affine, applied, evaluate, monomial, used_columns


class Form(NamedTuple):
    name: str
    build: Callable[[Sum], Term]
    # The argument's range is mapped onto each of these windows of the function.
    windows: Sequence[tuple[float, float]] = ()
    # Or the argument is only scaled, so that its largest size is each of these.
    sizes: Sequence[float] = ()


def _of(function: str, power: float = 1.0) -> Callable[[Sum], Term]:
    """Builds ``function(z) ** power``."""
    return lambda z: applied(function, z, power)


def _around(
    function: str, inner: Callable[[Sum], Term], scale: float, shift: float, power: float = 1.0
) -> Callable[[Sum], Term]:
    """Builds ``function(scale * inner(z) + shift) ** power``."""
    return lambda z: applied(function, affine((inner(z),), scale, shift), power)


_NEAR_ZERO = [w for gap in (0.004, 0.04, 0.15, 0.5) for w in ((gap, 1.0), (1.0, gap))]
_ACROSS_ZERO = [(-1.0, 1.0), (-0.3, 1.0), (-1.0, 0.3)]
_CENTRAL = [(-2.0, 2.0), (-5.0, 5.0), (-1.0, 4.0), (-4.0, 1.0), (0.0, 2.5), (-2.5, 0.0)]
_WAVES = [(p - half, p + half) for half in np.arange(0.9, 13, 0.9).tolist() for p in (0.0, 1.5)]
_SQUARE = _of(PLAIN, 2.0)
FORMS = [
    Form("square", _SQUARE, _ACROSS_ZERO),
    Form("reciprocal", _of(PLAIN, -1.0), _NEAR_ZERO),
    Form("root", _of(PLAIN, 0.5), _NEAR_ZERO[2:]),
    Form("exponential", _of("exp"), [(-k, k) for k in (-4, -1.5, -0.5, 0.5, 1.5, 4)]),
    Form("logarithm", _of("log"), _NEAR_ZERO, [0.9, 3, 10]),
    Form("sine", _of("sin"), _WAVES, [1.5, 3.1]),
    Form("tangent", _of("tan"), sizes=[1.0, 1.4]),
    Form("tanh", _of("tanh"), _CENTRAL[:4], [1.5, 3, 6, 12, 25]),
    Form("sinh", _of("sinh"), _CENTRAL[:1], [1.5, 4]),
    Form("cosh", _of("cosh"), _CENTRAL[:1], [1.5, 4]),
    Form("arctangent", _of("atan"), _CENTRAL[:2], [2, 10]),
    Form("arcsine", _of("asin"), sizes=[0.7, 0.97]),
    Form("absolute value", _of("Abs"), _ACROSS_ZERO),
    Form("Gaussian", _around("exp", _SQUARE, -1, 0), [(-1.0, 1.0), *_CENTRAL]),
    Form("Lorentzian", _around(PLAIN, _SQUARE, 1, 1, -1.0), _CENTRAL[:4]),
    Form("hyperbola", _around(PLAIN, _SQUARE, 1, 1, 0.5), _CENTRAL[1:4]),
    Form("hyperbolic secant", _of("cosh", -1.0), _CENTRAL[:4], [1.5, 3, 6, 12]),
    Form("softplus", _around("log", _of("exp"), 1, 1), _CENTRAL[:2]),
    Form("logistic", _around(PLAIN, _of("exp"), 1, 1, -1.0), sizes=[-5, 5]),
    Form("exponential less 1", _around(PLAIN, _of("exp"), 1, -1), sizes=[-10, -3, 1, 3, 8]),
    Form(
        "reciprocal of exponential less 1",
        _around(PLAIN, _of("exp"), 1, -1, -1.0),
        sizes=[-10, -3, 1, 3, 8],
    ),
]
_VARIABLE = (monomial(1, {0: 1}),)


class Atom(NamedTuple):
    form: Form
    argument: Sum
    scale: float
    shift: float

    def term(self) -> Term:
        return self.form.build(affine(self.argument, self.scale, self.shift))


class Dictionary:
    """Holds candidate terms with their values on the rows, so that one product screens them all."""

    def __init__(
        self, entries: Sequence[Atom | Term], values: Array, kinds: NDArray[np.intp]
    ) -> None:
        sizes = abs(values).max(1, initial=0)
        usable = np.flatnonzero((sizes > 1e-100) & (sizes < 1e100))
        self._entries, self.values = [entries[i] for i in usable.tolist()], values[usable]
        self.squares = self.values**2
        self._kinds = kinds[usable]  # Entries of one kind compete in `best`.

    def logarithms(self) -> "Dictionary":
        """Returns the entries that keep one sign, with their logarithms. These screen factors."""
        return Dictionary(
            self._entries, np.log(self.values * np.sign(self.values[:, :1])), self._kinds
        )

    def term(self, index: int) -> Term:
        entry = self._entries[index]
        return entry.term() if isinstance(entry, Atom) else entry

    def name(self, index: int) -> str:
        entry = self._entries[index]
        return entry.form.name if isinstance(entry, Atom) else "power"

    def screen(
        self,
        pull: Array,
        residuals: Array,
        span: Array,
        limits: tuple[float, float] = (-np.inf, np.inf),
    ) -> tuple[Array, Array]:
        """Returns the squared error that ``pull * entry`` would remove, and its coefficient.

        `span` has orthonormal rows: the directions in which the formula can move anyway. The
        residuals are orthogonal to them. The coefficient stays within `limits`.
        """
        products = self.values @ (np.vstack([residuals, span]) * pull).T
        whole = self.squares @ (pull * pull)
        new = whole - np.einsum("kp,kp->k", products[:, 1:], products[:, 1:])
        coefficients = np.where(new > 1e-12 * whole, np.clip(-products[:, 0] / new, *limits), 0)
        gains = -coefficients * (2 * products[:, 0] + coefficients * new)
        return np.nan_to_num(gains), coefficients

    def best(self, gains: Array, count: int) -> list[int]:
        """Returns the entries that gain most, with at most one of each kind."""
        order = np.argsort(-gains, kind="stable")
        firsts = np.sort(np.unique(self._kinds[order], return_index=True)[1])[:count]
        return [int(index) for index in order[firsts] if gains[index] > 0]


def atoms(arguments: Sequence[Sum], data: Data) -> Dictionary:
    """Returns every form of every argument."""
    values = np.array([evaluate(argument, data.x) for argument in arguments]).reshape(-1, data.rows)
    low, high = values.min(1), values.max(1)
    entries: list[Atom] = []
    blocks, kinds = [], []
    for number, form in enumerate(FORMS):
        scales = [(end - start) / (high - low) for start, end in form.windows]
        shifts = [start - s * low for s, (start, _) in zip(scales, form.windows, strict=True)]
        scales += [size / np.maximum(-low, high) for size in form.sizes]
        shifts += [np.zeros_like(low)] * len(form.sizes)
        kinds += [2 * number] * len(form.windows) + [2 * number + 1] * len(form.sizes)
        z = np.array(scales)[..., None] * values + np.array(shifts)[..., None]
        blocks.append(evaluate((form.build(_VARIABLE),), z.reshape(1, -1, data.rows)))
        for scale, shift in zip(scales, shifts, strict=True):
            entries += map(Atom, itertools.repeat(form), arguments, scale.tolist(), shift.tolist())
    return Dictionary(entries, np.concatenate(blocks), np.repeat(kinds, len(arguments)))


def simple_arguments(data: Data) -> Iterator[Sum]:
    """Yields the active columns, and then their simplest combinations."""
    active = np.flatnonzero(data.active).tolist()
    pairs = list(itertools.combinations(active, 2))

    def power(exponents: dict[int, float], sign: float = 1.0) -> Sum:
        return (monomial(data.columns, exponents, sign),)

    yield from (power({i: 1}) for i in active)
    yield from (power({i: 1, j: 1}) for i, j in pairs)
    yield from (power({i: 1}) + power({j: 1}, -1.0) for i, j in pairs)
    yield from (power({i: 2}) for i in active)
    yield from (
        power({i: 1, j: -1}) for i, j in itertools.permutations(active, 2) if data.positive[j]
    )
    yield from (power({i: 1}) + power({j: 1}) for i, j in pairs)
    yield from (power({i: -1}) for i in active if data.positive[i])
    yield from (power({i: 2}) + power({j: 2}) for i, j in pairs)


def wave_arguments(data: Data) -> Iterator[Sum]:
    """Yields the simple arguments, and then each of them times or over a further column."""
    yield from (simple := list(simple_arguments(data)))
    seen = set(simple)
    for argument, column in itertools.product(simple, np.flatnonzero(data.active).tolist()):
        for exponent in (1, -1)[: 1 + data.positive[column]]:
            factor = monomial(data.columns, {column: exponent})
            product = tuple(term.times(factor) for term in argument)
            if column not in used_columns(argument) and product not in seen:
                seen.add(product)
                yield product


def log_slopes(data: Data) -> Array:
    """Returns the exponents of the monomial nearest y's size, from a fit of the logarithms."""
    # Noise swamps the logarithm of a small target, so such rows count for less.
    trust = abs(data.y * data.weights) * (data.x != 0).all(0, where=data.active[:, None])
    rows = (trust > 0) & (trust < 1e100)
    columns, exponents = np.flatnonzero(data.active), np.zeros(data.columns)
    design = (np.vstack([np.ones(data.rows), data.logs[columns]]) * trust).T[rows]
    exponents[columns] = np.linalg.lstsq(design, (np.log(abs(data.y)) * trust)[rows])[0][1:]
    return exponents


def power_law(data: Data) -> Sum:
    exponents = log_slopes(data)
    # A column of both signs takes a whole exponent, and an even one if y keeps its sign.
    step = 1 if data.y.min() < 0 < data.y.max() else 2
    whole = step * np.round(exponents / step) + 0.0
    term = Term(1.0, tuple(np.where(data.nonnegative, exponents, whole).tolist()))
    values = evaluate((term,), data.x) * data.weights
    return (term._replace(coefficient=float(values @ (data.y * data.weights) / (values @ values))),)


def _small_exponents(data: Data) -> Iterator[dict[int, float]]:
    """Yields monomials' exponents, with the simplest first."""
    active = np.flatnonzero(data.active).tolist()
    yield {}
    yield from ({i: e} for i in range(data.columns) for e in (1.0, 2.0, -1.0))
    yield from ({i: e} for i in active for e in (3, 4, 5, 0.5, -2))
    for size in range(2, len(active) + 1):
        choices = (1, -1, 2, -2) if size < 4 else (1, -1)
        for columns in itertools.combinations(active, size):
            for exponents in itertools.product(choices, repeat=size):
                if size == 2 or sum(abs(e) == 2 for e in exponents) < 2:
                    yield dict(zip(columns, map(float, exponents), strict=True))


def monomials(data: Data, most: int) -> Dictionary:
    whole = np.array(data.positive) | (data.x.max(1) < 0)  # A divisor must not reach zero.
    allowed = (
        exponents
        for exponents in itertools.islice(_small_exponents(data), 20 * most)
        if all(whole[i] or e > 0 for i, e in exponents.items())
        and all(data.nonnegative[i] or e % 1 == 0 for i, e in exponents.items())
    )
    terms = [monomial(data.columns, exponents) for exponents in itertools.islice(allowed, most)]
    values = np.array([evaluate((term,), data.x) for term in terms])
    return Dictionary(terms, values, np.arange(len(terms)))

"""Extends a formula by the terms and factors that its residuals ask for.

Each part of the formula has a pull: the slope of the residuals by that part's value. A new term
changes the residuals by about pull times term, so the whole library is screened without any fit.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..data.columns import Array
from . import forms
from .constants import is_simple_exponent
from .forms import Dictionary
from .refit import Data, Free, Problem, loosest_problem
from .tree import PLAIN, Sum, Term, affine, all_terms, applied, constant, evaluate, scaled, tidy

_MOST_MONOMIALS, _MOST_ARGUMENTS = 2000, 60
_MOST_WAVE_ARGUMENTS = 200
_WAVE_PHASES = np.arange(3.0, 100.0, 1.5)  # A wave runs through this many radians over the data.
_FEW_COLUMNS = 2  # With no more, a scan for waves is quick enough for every formula.
_CLOSER_LOOKS = 2  # This many parts get every form of their best monomials as a factor.


class _Part(NamedTuple):
    """Some terms of one sum of a formula."""

    terms: Sum
    pull: Array
    replace: Callable[[Sum], Sum]  # It returns the whole formula with other terms in their place.
    is_whole: bool


def _parts(terms: Sum, pulls: Iterator[Array], replace: Callable[[Sum], Sum]) -> Iterator[_Part]:
    for place, term in enumerate(terms):
        pull = next(pulls)

        def among(new: Sum, place: int = place) -> Sum:
            return replace(terms[:place] + new + terms[place + 1 :])

        if place == 0:
            yield _Part(terms, pull, replace, True)
        if len(terms) > 1:
            yield _Part((term,), pull, among, False)
        for index in range(len(term.factors)):

            def inside(
                new: Sum, term: Term = term, index: int = index, among: Callable[[Sum], Sum] = among
            ) -> Sum:
                factors = list(term.factors)
                factors[index] = factors[index]._replace(argument=new)
                return among((term._replace(factors=tuple(factors)),))

            yield from _parts(term.factors[index].argument, pulls, inside)


class Grower:
    """Holds the library's values on the rows, for the columns that are active when it is made."""

    def __init__(self, data: Data, tick: Callable[[], object]) -> None:
        self.data, self._tick = data, tick
        self._monomials = forms.monomials(data, _MOST_MONOMIALS)
        arguments = itertools.islice(forms.simple_arguments(data), _MOST_ARGUMENTS)
        self._atoms = forms.atoms(list(arguments), data)
        self._logarithms = self._atoms.logarithms()
        self._scalable = np.flatnonzero(data.active & data.positive)
        self._log_design = np.vstack([np.ones(data.rows), data.logs[self._scalable]]).T
        self._log_fit = np.linalg.pinv(self._log_design)

    def _opened(self, formula: Sum) -> tuple[list[_Part], Array, Array]:
        """Refits a formula, and returns its parts with the residuals and the span of its moves."""
        formula = tidy(formula, self.data.positive) or (constant(1e-100, self.data.columns),)
        problem = loosest_problem(formula, self.data, Free.OUTSIDE)
        problem.descend(10)
        span, residuals = _linearised(problem)
        pulls = iter(np.nan_to_num(problem.pulls, posinf=0, neginf=0))
        return list(_parts(problem.formula(problem.values), pulls, lambda t: t)), residuals, span

    def extensions(self, formula: Sum) -> Iterator[Sum]:
        """Yields formulas with one more term, factor or function, whose constants are rough."""
        parts, residuals, span = self._opened(formula)
        scalings = []
        if self.data.active.sum() <= _FEW_COLUMNS:
            yield from self.waves(formula)
        for part in parts:
            values = evaluate(part.terms, self.data.x)
            if part.is_whole:
                wanted = self.data.aimed(np.nan_to_num(-residuals / part.pull), abs(part.pull))
                yield part.replace(part.terms + forms.power_law(wanted))
                for library, count in ((self._monomials, 3), (self._atoms, 4)):
                    yield from self._with_terms(part, library, count, residuals, span)
            yield from self._wrapped(part, values, residuals, span)
            yield from self._with_factors(part, self._logarithms, 4, residuals, span)
            for library, count in ((self._monomials, 2), (self._atoms, 3)):
                gains, sizes = library.screen(part.pull * values, residuals, span)
                best = library.best(gains, count)
                for i in best:
                    yield self._times(part, applied(PLAIN, affine((library.term(i),), sizes[i], 1)))
                    if library is self._atoms:
                        yield self._times(part, library.term(i))
                if library is self._monomials and best:
                    scalings.append((gains[best[0]], part, library.term(best[0])))
        for _, part, term in sorted(scalings, key=lambda entry: -entry[0])[:_CLOSER_LOOKS]:
            for argument in dict.fromkeys([term, term.power(-1), *directions(formula)[:1]]):
                if not argument.is_constant:
                    library = forms.atoms([(argument,)], self.data)
                    yield from self._with_factors(part, library.logarithms(), 6, residuals, span)
                    yield from self._with_terms(part, library, 2, residuals, span)

    def reductions(self, formula: Sum) -> Iterator[Sum]:
        """Yields the formula without one term, factor or function. A fit cannot undo a detour."""
        for part in (part for part in self._opened(formula)[0] if len(part.terms) == 1):
            if not part.is_whole:
                yield part.replace(())
            (term,), old = part.terms, part.pull * evaluate(part.terms, self.data.x)
            for place, factor in enumerate(term.factors):
                others = term.factors[:place] + term.factors[place + 1 :]
                unwrapped = (*others, factor._replace(function=PLAIN))
                for factors in (others, unwrapped)[: 1 + (factor.function != PLAIN)]:
                    less = (term._replace(factors=factors),)
                    new = part.pull * evaluate(less, self.data.x)
                    yield part.replace(scaled(less, float(old @ new / (new @ new))))

    def along(self, formula: Sum, direction: Sum) -> Iterator[Sum]:
        """Yields the whole formula times every form of an argument, and of its simplest powers."""
        (whole, *_), residuals, span = self._opened(formula)
        for exponent in (1.0, -1.0, 2.0, -2.0):
            argument = tidy((applied(PLAIN, direction, exponent),), self.data.positive)
            library = forms.atoms([argument], self.data)
            count = 14 if abs(exponent) == 1 else 5
            yield from self._with_factors(whole, library.logarithms(), count, residuals, span)
            pull = whole.pull * evaluate(whole.terms, self.data.x)
            gains, sizes = library.screen(pull, residuals, span)
            for i in library.best(gains, 2):
                yield self._times(whole, applied(PLAIN, affine((library.term(i),), sizes[i], 1)))

    def waves(self, formula: Sum) -> Iterator[Sum]:
        """Yields the formula with the waves that its residuals show most, as terms and as factors.

        A fit cannot find a frequency from afar, so this scans more of them than the library holds.
        """
        (whole, *_), residuals, _ = self._opened(formula)
        arguments = list(itertools.islice(forms.wave_arguments(self.data), _MOST_WAVE_ARGUMENTS))
        pulls = np.array([whole.pull, whole.pull * evaluate(whole.terms, self.data.x)])
        signals, peaks = pulls * residuals / (pulls**2).sum(1, keepdims=True), []
        for argument in arguments:
            self._tick()
            values = evaluate(argument, self.data.x)
            frequencies = _WAVE_PHASES / np.ptp(values)
            phases = np.outer(values - values.mean(), frequencies).astype(np.float32)
            spectrum = np.nan_to_num(signals @ np.sin(phases) + 1j * signals @ np.cos(phases))
            for kind, place in enumerate(abs(spectrum).argmax(1)):
                frequency, size = frequencies[place], -2 * spectrum[kind, place]
                wave = affine(argument, frequency, np.angle(size) - frequency * values.mean())
                gain = abs(size) * np.linalg.norm(pulls[kind])
                peaks.append((gain, kind, scaled((applied("sin", wave),), abs(size))))
        for _, kind, wave in sorted(peaks, key=lambda peak: -np.nan_to_num(peak[0]))[:6]:
            if kind == 0:
                yield whole.terms + wave
            else:
                yield self._times(whole, applied(PLAIN, affine(wave, 1, 1)))
                yield self._times(whole, applied("exp", wave))

    def _with_terms(
        self, part: _Part, library: Dictionary, count: int, residuals: Array, span: Array
    ) -> Iterator[Sum]:
        gains, sizes = library.screen(part.pull, residuals, span)
        for i in library.best(gains, count):
            yield part.replace(part.terms + scaled((library.term(i),), sizes[i]))

    def _with_factors(
        self, part: _Part, logarithms: Dictionary, count: int, residuals: Array, span: Array
    ) -> Iterator[Sum]:
        """A factor adds its logarithm to the part's, times its power. A divisor's is negative."""
        pull = part.pull * evaluate(part.terms, self.data.x)
        for sign, limits, most in ((1, (0.45, 2.1), count), (-1, (-2.1, -0.45), count // 2)):
            gains, sizes = logarithms.screen(pull, residuals, span, limits)
            for i in logarithms.best(gains, most):
                for power in (sign, 2 * sign)[: 1 + int(abs(sizes[i]) > 1.6)]:
                    yield self._times(part, applied(PLAIN, (logarithms.term(i),), float(power)))

    def _wrapped(self, part: _Part, values: Array, residuals: Array, span: Array) -> Iterator[Sum]:
        """Yields the part with a function around it."""
        if varying := tuple(term for term in part.terms if not term.is_constant):
            library = forms.atoms([varying], self.data)
            gains, _ = library.screen(part.pull, residuals, span)
            wanted = part.pull * values - residuals
            for i in library.best(gains, 4):
                design = np.column_stack([part.pull * library.values[i], part.pull])
                if np.isfinite(design).all() and np.isfinite(wanted).all():
                    scale, shift = np.linalg.lstsq(design, wanted)[0]
                    yield part.replace(affine((library.term(i),), scale, shift))

    def _times(self, part: _Part, factor: Term) -> Sum:
        """Multiplies a part by a factor, and divides it by the monomial nearest that factor."""
        data, found = self.data, evaluate((factor,), self.data.x)
        exponents = np.zeros(data.columns)
        if found.min() > 0 or found.max() < 0:
            exponents[self._scalable] = -(self._log_fit @ np.log(abs(found)))[1:]
        old = part.pull * evaluate(part.terms, data.x)
        new = old * found * np.exp(exponents @ data.logs)
        correction = Term(float(old @ new / (new @ new)), tuple(exponents.tolist()))
        whole = part.terms[0] if len(part.terms) == 1 else applied(PLAIN, part.terms)
        return part.replace((whole.times(factor).times(correction),))


def directions(formula: Sum) -> list[Term]:
    """Returns the monomials on which a formula's shape depends, with small whole exponents.

    They stand inside its functions, or are the ratio of two of its terms. A formula with the wrong
    function often has the right monomial.
    """
    inner = [f.argument for term in all_terms(formula) for f in term.factors]
    found = [np.array(term.exponents) for terms in inner for term in terms]
    found += [np.subtract(a.exponents, b.exponents) for a, b in itertools.pairwise(formula)]
    found += [np.array(term.exponents) for term in formula if len(formula) > 2]
    rounded = []
    for exponents in filter(np.any, found):
        for largest in (1, 2, 3):
            stretched = exponents * largest / abs(exponents).max()
            if abs(stretched - stretched.round()).max() < 0.2:
                whole = stretched.round() * np.sign(stretched[np.flatnonzero(stretched.round())[0]])
                rounded.append(Term(1.0, tuple((whole + 0.0).tolist())))
                break
    return list(dict.fromkeys(rounded))


def inner_sums(formula: Sum) -> Iterator[Sum]:
    """Yields the sums of simple monomials inside its functions, without their constant terms."""
    for factor in (factor for term in all_terms(formula) for factor in term.factors):
        terms = tuple(term for term in factor.argument if not term.is_constant)
        is_simple = all(not t.factors and all(map(is_simple_exponent, t.exponents)) for t in terms)
        if len(terms) > 1 and is_simple and factor.function != PLAIN:
            yield terms


def _linearised(problem: Problem) -> tuple[Array, Array]:
    """Returns the directions in which the constants move the residuals, and what they leave."""
    jacobian, residuals = problem.jacobian(problem.values), problem.residuals(problem.values)
    jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-150
    sizes, axes = np.linalg.eigh(jacobian @ jacobian.T)
    kept = sizes > 1e-9
    span = np.linalg.qr(jacobian.T @ axes[:, kept])[0].T
    return span, residuals - span.T @ (span @ residuals)


def promise(problem: Problem) -> float:
    """Returns the error that one damped Gauss-Newton step expects to reach."""
    if problem.error(problem.values) == np.inf:
        return np.inf
    jacobian, residuals = problem.jacobian(problem.values), problem.residuals(problem.values)
    jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-150
    gram = jacobian @ jacobian.T + 1e-8 * np.eye(len(jacobian))
    return float(np.linalg.norm(residuals - np.linalg.solve(gram, jacobian @ residuals) @ jacobian))

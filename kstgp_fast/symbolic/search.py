"""Searches for formulas: first the direct fits, then the networks' named curves, then growth."""

import itertools
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from ..data.columns import Array
from . import direct, exactness, noise, verdict
from .forms import power_law
from .growth import Grower, directions, inner_sums, promise
from .length import length, score
from .naming import renamed
from .networks import Networks
from .refit import Data, Entry, Fitted, Free, Problem, loosest_problem, refit
from .rounding import round_constants
from .tree import Sum, constant, evaluate, outline, tidy, used_columns

_SEARCH_ROWS, _NETWORK_ROWS, _LEAST_NETWORK_ROWS = 300, 1333, 6
# Other weights must gain these nats for each row, since they change every error.
_FIRST_WEIGHTS, _NEW_WEIGHTS = 0.5, 0.1
# What a formula misses is mostly structure and not noise, so while searching it counts as only this
# many rows. Constants are then rounded boldly, and a later step can free them again.
_EVIDENCE = 50
_LONGEST = 70  # symbols
# Of the extensions of one formula, these many get a few steps, a whole fit, and rounding. With its
# inner exponents held, only the right function fits well. With them free, a wrong one does too, but
# it shows what the exponents should be.
_ROUNDS = {Free.OUTSIDE: (36, 8, 3), Free.ALL: (14, 5, 2)}
# The choice of a formula to extend takes turns with these weights of its length and its log error.
_TURNS = ((0.3, 1.5), (0.5, 0.0), (0.5, 1.5))
_WAVE_STEPS = 4  # The residuals are scanned for waves once in this many steps.
_MOST_TIES = 16  # This many more extensions go on if they fit as well as the best.
_NAMED_UNITS = 3  # The curves of this many of the best networks are named.
_HINTING = 6  # The monomials inside this many of the best formulas are tried with every form.
_PATIENCE = 6  # Once only noise is left, the search ends after this many steps without a gain.
_GOOD_FIT = 0.1  # A rigid formula with a smaller error gets less patience.
_FEW_COLUMNS = 12  # With no more than these, the dropped columns get a second chance.


class _Done(Exception):
    """Ends the search from any depth, when the time is up or a formula is exact."""


class Search:
    """Collects formulas for the data, whose weights it adapts to the noise that they show.

    Its steps depend on the data and the generator alone. The deadline can only cut them short.
    """

    def __init__(
        self,
        data: Data,
        generator: np.random.Generator,
        deadline: float,
        advance: Callable[[int], object],
    ) -> None:
        self._all, self._generator = data, generator
        self._data = data.subset(slice(_SEARCH_ROWS))
        self._deadline, self._advance = deadline, advance
        self._evidence = min(_EVIDENCE, self._data.rows)
        self._grown: set[tuple[object, ...]] = set()
        self._followed: set[tuple[object, ...]] = set()
        self.entries: dict[tuple[object, ...], Entry] = {}
        self.timed_out = False
        self._weigh(noise.envelope(data), data.y, _FIRST_WEIGHTS)
        level = np.average(self._data.y, weights=(self._data.weights / data.weights.max()) ** 2)
        self._mean: Sum = (constant(level or 1e-100, data.columns),)
        self._keep(Fitted(self._mean, max(self._data.error(self._mean), data.floor)))

    def run(self, max_steps: int, enough: float) -> None:
        """An error of `enough`, in y's units, ends the growth after a few more steps."""
        with suppress(_Done):
            self._stop_if_exact()
            self._start(direct.direct_starts(self._data))
            self._weigh_for_best()
            self._start_from_networks()
            self._grow(max_steps, enough)

    def ranked(self, rows: float | None = None) -> list[Entry]:
        rows = rows or self._data.rows
        return sorted(self.entries.values(), key=lambda e: score(e.error, e.length, rows))

    def _tick(self) -> None:
        """Ends the search if the time is up. Every loop that can be slow calls it."""
        if time.monotonic() > self._deadline:
            self.timed_out = True
            raise _Done

    def _keep(self, fitted: Fitted) -> None:
        """Records a formula, unless a better one has the same outline."""
        entry = Entry(*fitted, length(fitted.formula))
        if entry.formula and math.isfinite(entry.error) and entry.length <= 2 * _LONGEST:
            old = self.entries.setdefault(key := outline(entry.formula), entry)
            self.entries[key] = min(old, entry, key=lambda e: score(e.error, e.length, _EVIDENCE))

    def _keep_rounded(self, fitted: Fitted) -> None:
        """Keeps a careful rounding and a bold one, since either may be the way to the answer."""
        self._keep(careful := round_constants(fitted, self._data, self._data.rows))
        self._keep(round_constants(careful, self._data, self._evidence))
        if not used_columns(careful.formula):  # A poor start is still better to grow than none.
            self._keep(fitted)

    def _weigh(self, weights: Array, errors: Array, least: float) -> None:
        """Takes other weights if they suit these errors far better, as over many decades."""
        before, after = (noise.likely_size(each, errors) for each in (self._all.weights, weights))
        if math.log(before / after) * min(self._all.rows / _EVIDENCE, 1) > least:
            self._all.weights, self._data.weights = weights, weights[: self._data.rows]
            old, self.entries = self.entries, {}
            for formula, *_ in old.values():
                self._keep(Fitted(formula, max(self._data.error(formula), self._data.floor)))

    def _weigh_for_best(self) -> None:
        data, best = self._all, self.ranked(self._evidence)[0].formula
        self._weigh(
            noise.weighted(data, best).weights, evaluate(best, data.x) - data.y, _NEW_WEIGHTS
        )

    def _stop_if_exact(self) -> None:
        best = min(self.entries.values(), key=lambda entry: (entry.error, entry.length))
        # On a narrow range a series fits as well as its law, so the search goes on for a while.
        is_enough = exactness.leaves_only_rounding if len(self._grown) > 1 else exactness.is_exact
        if best.error <= self._data.floor and is_enough(best.formula, self._all):
            raise _Done

    def _start(self, formulas: Iterable[Sum]) -> None:
        for formula in formulas:
            self._tick()
            self._keep_rounded(refit(formula, self._data))
            self._stop_if_exact()

    def _start_from_networks(self) -> None:
        data = self._all.subset(slice(_NETWORK_ROWS))
        if (train := data.rows * 3 // 4) < _LEAST_NETWORK_ROWS:
            return
        networks = Networks(data, train, self._generator, self._tick)
        if networks.units and (useful := networks.useful_columns(networks.units[0])):
            # The best formula so far may use a column whose effect the unit could not resolve.
            useful += used_columns(self.ranked(self._evidence)[0].formula)
            self._data.active = np.isin(np.arange(data.columns), useful)
        self._start(map(networks.formula, networks.units[:_NAMED_UNITS]))

    def _grow(self, max_steps: int, enough: float) -> None:
        """Extends one formula in each step, after trying new names, waves and monomials."""
        data, grower = self._data, Grower(self._data, self._tick)
        leader, idle = self._mean, 0
        for step in range(max_steps):
            self._weigh_for_best()
            best = self.ranked()[0]
            active = data.active | np.isin(np.arange(data.columns), [*used_columns(best.formula)])
            if (idle == 2 or step == max_steps // 4) and data.columns <= _FEW_COLUMNS:
                active = self._all.active  # The networks may have dropped a column that matters.
            if (active != data.active).any():
                data.active = active
                grower = Grower(data, self._tick)
            found = score(best.error, best.length, data.rows)
            before = score(max(data.error(leader), data.floor), length(leader), data.rows)
            leader, idle = (
                (best.formula, 0) if not step or found < before - 1 else (leader, idle + 1)
            )
            # A formula that fits well with one free constant is no imitation of a better one.
            is_settled = verdict.free_constants(best.formula) <= 1 and best.error < _GOOD_FIT
            patience = _PATIENCE // 3 if is_settled else _PATIENCE
            if idle >= patience and verdict.looks_like_noise(best.formula, self._all):
                return
            if step >= 2 and data.error_in_units(best.formula) < enough:
                return
            if idle == 0:
                self._start(itertools.islice(renamed(tidy(best.formula, data.positive), data), 3))
                self._try(grower.reductions(best.formula), [Free.ALL])
            if step % _WAVE_STEPS == 0:
                self._try(grower.waves(best.formula), [Free.OUTSIDE])
            if (direction := self._new_direction()) is not None:
                self._try(grower.along(power_law(data), direction), _ROUNDS)
            if (parent := self._next_parent()) is None:
                return
            self._try(grower.extensions(parent), _ROUNDS)
            self._advance(1)

    def _next_parent(self) -> Sum | None:
        """Chooses a short formula that few others beat in both error and length."""
        keys, entries = list(self.entries), list(self.entries.values())
        errors, lengths = np.array([entry[1:] for entry in entries]).T
        beaten = ((errors[:, None] > errors) & (lengths[:, None] >= lengths)).sum(1)
        # The turns alternate between following the error down and going back to short formulas.
        per_symbol, per_log_error = _TURNS[len(self._grown) % len(_TURNS)]
        ranks = beaten + per_symbol * lengths + per_log_error * np.log(errors)
        for index in np.argsort(ranks, kind="stable"):
            if keys[index] not in self._grown and lengths[index] <= _LONGEST:
                self._grown.add(keys[index])
                return entries[index].formula
        return None

    def _new_direction(self) -> Sum | None:
        """Returns a monomial or a sum inside the best formulas, to try with every form."""
        for entry in self.ranked(self._evidence)[:_HINTING]:
            monomials = ((term,) for term in directions(entry.formula))
            for direction in (*inner_sums(entry.formula), *monomials):
                if outline(direction) not in self._followed:
                    self._followed.add(outline(direction))
                    return direction
        return None

    def _try(self, extensions: Iterable[Sum], freedoms: Iterable[Free]) -> None:
        """Fits the extensions with each choice of free constants, and keeps the best."""
        formulas = []
        for extension in extensions:
            self._tick()
            formulas.append(tidy(extension, self._data.positive))
        for free in freedoms:
            for problem in self._best_fits(filter(None, formulas), free):
                self._tick()
                self._keep_rounded(problem.fitted())
            self._stop_if_exact()

    def _best_fits(self, formulas: Iterable[Sum], free: Free) -> list[Problem]:
        """Gives the formulas more and more work, each time keeping only the best of them."""
        data, (tried, fitted, rounded) = self._data, _ROUNDS[free]
        problems: list[tuple[float, Problem]] = []
        for formula in formulas:
            self._tick()
            problem = loosest_problem(formula, data, free)
            if len(problem.free) < data.rows and (error := promise(problem)) < math.inf:
                problems.append((error, problem))

        tie = 0.0

        def best(count: int) -> list[Problem]:
            def worth(pair: tuple[float, Problem]) -> float:
                return math.log(pair[0] + 1e-300) + 0.15 * len(pair[1].terms)

            ranked = sorted(problems, key=worth)
            # Noise lets many forms fit equally well. Only rounding shows which is the simplest.
            ties = [pair for pair in ranked[count:] if pair[0] < tie and free == Free.OUTSIDE]
            return [problem for _, problem in ranked[:count] + ties[:_MOST_TIES]]

        for count, evaluations in ((tried, 8), (fitted, 40)):
            chosen, problems = best(count), []
            for problem in chosen:
                self._tick()
                if count == tried:
                    problem.descend(3, problem.coefficient_count)
                problems.append((problem.descend(evaluations), problem))
            lowest = min((error for error, _ in problems), default=0.0)
            tie = 1.05 * min(lowest, *(entry.error for entry in self.entries.values()))
        return best(rounded)

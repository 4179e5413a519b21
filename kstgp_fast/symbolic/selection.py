"""Refits the search's best formulas on all the rows, and ranks them by leave-one-out error."""

import math
import time
from collections.abc import Sequence

from . import noise
from .constants import as_simple
from .direct import simplest_laws
from .length import NATS_PER_SYMBOL, length, score, shorten
from .refit import Data, Entry, Fitted, Free, Problem, refit
from .rounding import round_constants
from .tree import Sum, scaled, tidy
from .verdict import free_constants

_FINALISTS, _LOOSENED = 20, 3  # So many formulas are refitted, and so many with all exponents.
# A simplest law is one of four, and not the luckiest of thousands, so it counts as so much shorter.
_HEAD_START = 3.0
_USUAL_PRECISION, _ROUGHEST = 2e-3, 20.0  # A constant's length is for the first, as a relative sd.


def judged(formula: Sum, data: Data) -> Entry:
    """Refits and measures a formula under its own likeliest noise."""
    problem = Problem(formula, own := noise.weighted(data, formula), Free.UNROUNDED)
    problem.descend(5)
    formula = problem.formula(problem.values)
    error = noise.likely_size(*noise.left_out_errors(formula, own))
    # A constant that the rows fix only roughly takes few digits to describe.
    roughness = own.error(formula) / math.sqrt(data.rows) / _USUAL_PRECISION
    saved = math.log(min(max(roughness, 1), _ROUGHEST)) / NATS_PER_SYMBOL
    return Entry(formula, error, length(formula) - saved * free_constants(formula))


def _refitted(formula: Sum, data: Data, free: Free) -> Sum:
    fitted = round_constants(refit(formula, data, free, 30), data, data.rows)
    terms = tidy(fitted.formula, data.positive)
    if len(terms) < 2 or as_simple(scale := terms[0].coefficient):
        return fitted.formula
    # The terms may share a physical constant, so their ratios get a chance to be rounded too.
    rest = data.aimed(data.y / scale, data.weights * abs(scale))
    ratios = round_constants(Fitted(scaled(terms, 1 / scale), fitted.error), rest, data.rows)
    return min(fitted.formula, shorten(scaled(ratios.formula, scale), data.positive), key=length)


def _exact_finalists(exact: list[Sum], data: Data, deadline: float) -> list[Entry]:
    tried = (f for f in (*exact, *simplest_laws(data)) if time.monotonic() < deadline)
    refits = [_refitted(formula, data, Free.COEFFICIENTS) for formula in tried]
    found = exact + [formula for formula in refits if data.error(formula) <= 3 * data.floor]
    return [Entry(f, max(data.error(f), data.floor), length(f)) for f in found if f]


def _is_still_simplest(law: Sum, fitted: Sum, free: Free) -> bool:
    """Free exponents keep only a power law one, and a slope of exactly 1 has had its luck."""
    is_lucky = len(fitted) > 1 and any(abs(t.coefficient) == 1 and not t.factors for t in fitted)
    return not is_lucky and (free == Free.COEFFICIENTS or len(fitted) == len(law) == 1)


def _noisy_finalists(formulas: list[Sum], data: Data, deadline: float) -> list[Entry]:
    laws = [*simplest_laws(noise.weighted(data, formulas[0]))]
    found: list[Entry] = []
    for place, formula in enumerate([formulas[0], *laws, *formulas[1:]]):
        # Near a zero of the formula, relative weights are right only once the fit is.
        rough = refit(formula, noise.weighted(data, formula), Free.UNROUNDED, 5).formula
        rows, is_law = noise.weighted(data, rough or formula), 0 < place <= len(laws)
        # Bold rounding may have fixed an exponent that all the rows together would move.
        for free in (Free.COEFFICIENTS, Free.ALL)[: 1 + (place < len(laws) + _LOOSENED)]:
            if found and time.monotonic() >= deadline:
                return found
            if fitted := _refitted(formula, rows, free):
                entry = judged(fitted, data)
                is_ahead = is_law and _is_still_simplest(formula, fitted, free)
                found.append(entry._replace(length=entry.length - is_ahead * _HEAD_START))
    return found


def finalists(ranked: Sequence[Entry], data: Data, deadline: float) -> list[Entry]:
    """Returns them with the best first. The simplest laws are always tried."""
    usable = [entry for entry in ranked if math.isfinite(data.error(entry.formula))][:_FINALISTS]
    if exact := [entry.formula for entry in usable if entry.error <= data.floor]:
        found = _exact_finalists(exact, data, deadline)
    else:
        found = _noisy_finalists([entry.formula for entry in usable], data, deadline)
    return sorted(found or usable, key=lambda entry: score(entry.error, entry.length, data.rows))


def front(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the entries that have clearly less error than every shorter one."""
    kept: list[Entry] = []
    for entry in sorted(entries, key=lambda entry: (entry.length, entry.error)):
        if not kept or entry.error < 0.9 * kept[-1].error:
            kept.append(entry)
    return kept


def simplest_within(entries: Sequence[Entry], data: Data, allowed: float) -> Sum | None:
    """Returns a short formula whose error in y's units is allowed, if there is one.

    What an approximation misses is not noise, so a further symbol must cut its error by a fifth.
    """
    errors = ((data.error_in_units(e.formula), e) for e in entries)
    within = [
        (score(error + 1e-300, e.length, 9), e.formula) for error, e in errors if error <= allowed
    ]
    return min(within)[1] if within else None

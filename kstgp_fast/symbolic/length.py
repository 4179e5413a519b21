"""Measures a formula's length, and rewrites it in the shortest equal form that a few moves find."""

import math
from collections.abc import Callable, Iterator, Sequence

from .constants import coefficient_cost, exponent_cost
from .tree import PLAIN, Factor, Sum, Term, applied, cleaned, monomial, moved_out

# A symbol must gain this much log likelihood. It is about the logarithm of the number of symbols
# that could have stood in its place.
NATS_PER_SYMBOL = 2.0


def term_length(term: Term) -> float:
    total = 1 + coefficient_cost(term.coefficient)
    total += sum(1 + exponent_cost(exponent) for exponent in term.exponents if exponent)
    for function, argument, power in term.factors:
        total += (0.25 if function == PLAIN else 1) + length(argument) + exponent_cost(power)
    return total


def length(terms: Sum) -> float:
    return sum(map(term_length, terms))


def score(error: float, symbols: float, rows: float) -> float:
    """Returns the description length in nats, if the errors are `rows` independent draws."""
    return rows * math.log(error) + NATS_PER_SYMBOL * symbols


def _common_parts(factor: Factor, positive: Sequence[bool]) -> Iterator[Term]:
    """Yields each coefficient and each power of a column that may move out of the factor."""
    columns, whole = len(positive), factor.function == PLAIN and factor.power.is_integer()
    for term in factor.argument:
        if abs(term.coefficient) != 1:
            yield monomial(columns, {}, abs(term.coefficient))
        for index, exponent in enumerate(term.exponents):
            if exponent and (positive[index] or whole):
                yield monomial(columns, {index: exponent})


def _shortest_term(
    term: Term, positive: Sequence[bool], measure: Callable[[Term], float] = term_length
) -> Term:
    shortest = measure(term)
    for place in [i for i, factor in enumerate(term.factors) if factor.function in (PLAIN, "Abs")]:
        while True:
            factor = term.factors[place]
            before, after = term.factors[:place], term.factors[place + 1 :]
            trials = []
            for common in dict.fromkeys(_common_parts(factor, positive)):
                trial = term._replace(factors=before).times(moved_out(factor, common))
                trials.append(cleaned(trial._replace(factors=trial.factors + after)))
            best = min(trials, key=measure, default=term)
            if not measure(best) < shortest:
                break
            term, shortest = best, measure(best)
    return term


def shorten(terms: Sum, positive: Sequence[bool]) -> Sum:
    """Moves common parts in and out of sums for as long as that shortens the formula."""
    parts: Sum = ()
    for term in terms:
        factors = (f._replace(argument=shorten(f.argument, positive)) for f in term.factors)
        parts += (_shortest_term(term._replace(factors=tuple(factors)), positive),)
    if len(parts) < 2:
        return parts
    shared = tuple(f for f in parts[0].factors if all(f in term.factors for term in parts))
    rest = tuple(t._replace(factors=tuple(f for f in t.factors if f not in shared)) for t in parts)
    product = applied(PLAIN, rest)
    product = _shortest_term(product._replace(factors=product.factors + shared), positive)
    return min(parts, (product,), key=length)


def _oddness(factor: Factor) -> float:
    """Counts against a root of reciprocals, and slightly against one of ``u - 1``."""
    if factor.power.is_integer():
        return 0.0
    if all(any(term.exponents) and max(term.exponents) <= 0 for term in factor.argument):
        return 2.0
    return 0.1 * any(term.is_constant and term.coefficient < 0 for term in factor.argument)


def readable(terms: Sum, positive: Sequence[bool]) -> Sum:
    """Writes ``1 / sqrt(1 / a**2 + 1 / b**2)`` as ``a / sqrt(1 + a**2 / b**2)``.

    That is a symbol longer, but it is the usual spelling, and it is defined where a is zero.
    """

    def measure(term: Term) -> float:
        return term_length(term) + sum(map(_oddness, term.factors))

    # The second pass lets the term's other sums take in what has left the root.
    for _ in range(2):
        terms = tuple(_shortest_term(term, positive, measure) for term in terms)
    return terms

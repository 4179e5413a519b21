"""The numbers to which a fitted constant may be rounded, and how much each adds to a length.

Lengths are counted in symbols: a variable costs 1.
"""

import bisect
import math
from typing import NamedTuple

FREE_COEFFICIENT, FREE_EXPONENT = 3.0, 4.0  # These are the costs of numbers that were not rounded.
_SAME = 1e-12  # Numbers this close differ only by rounding errors.


class Simple(NamedTuple):
    """The number ``(numerator / denominator * pi**pi_power) ** (1 / root)``."""

    value: float
    cost: float
    numerator: int
    denominator: int
    pi_power: int
    root: int
    rarity: float  # About this many simple numbers of its size are at least as simple.


def _simple_numbers() -> list[Simple]:
    small = [(p, q) for p in range(1, 33) for q in range(1, 33) if math.gcd(p, q) == 1]
    whole = [pair for n in range(33, 1001) for pair in ((n, 1), (1, n))]
    kinds = [(0, 1, 1), (1, 1, 3), (-1, 1, 3), (0, 2, 6), (1, 2, 8), (-1, 2, 8)]
    kinds += [(power, 1, 4 * abs(power)) for power in (-4, -3, -2, 2, 3, 4)]
    found: dict[str, Simple] = {}
    for pi_power, root, weight in kinds:
        for p, q in small + whole * (weight == 1):
            if root == 1 or p * q <= 64:
                value, rarity = (p / q * math.pi**pi_power) ** (1 / root), weight * p * q
                cost = min(0.75 + math.log2(rarity) / 5, 2.75) if rarity > 1 else 0.0
                simple = Simple(value, cost, p, q, pi_power, root, rarity)
                found.setdefault(f"{value:.11e}", simple)
    return sorted(found.values())


_NUMBERS = _simple_numbers()
_VALUES = [number.value for number in _NUMBERS]


def simple_between(low: float, high: float) -> list[Simple]:
    return _NUMBERS[bisect.bisect_left(_VALUES, low) : bisect.bisect_right(_VALUES, high)]


def as_simple(value: float) -> Simple | None:
    """Returns the simple number that equals the value's size, if there is one."""
    found = simple_between(abs(value) * (1 - _SAME), abs(value) * (1 + _SAME))
    return found[0] if found else None


def coefficient_cost(value: float) -> float:
    simple = as_simple(value)
    return FREE_COEFFICIENT if simple is None else simple.cost


def clean_coefficient(value: float) -> float:
    simple = as_simple(value)
    return value if simple is None else math.copysign(simple.value, value)


def clean_exponent(value: float) -> float:
    nearest = round(12 * value) / 12 if math.isfinite(value) else value
    return nearest + 0.0 if abs(value - nearest) < _SAME else value


def is_simple_exponent(value: float) -> bool:
    return (4 * value).is_integer() or (3 * value).is_integer()


def exponent_cost(value: float) -> float:
    if abs(value) == 1:
        return 0.0 if value > 0 else 0.125  # This breaks ties against needless division.
    if abs(value) in (0.5, 2):
        return 0.75
    if (2 * value).is_integer():
        # A high power is whole by chance, and takes more digits to write.
        return (1.25 if value.is_integer() else 1.75) + math.log2(max(abs(value) / 5, 1))
    return 2.5 if is_simple_exponent(value) else FREE_EXPONENT

"""Fits each column's scaling to its distribution."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..explain.analysis.columns import Array
from ..explain.analysis.encoding import Encoding
from ..explain.analysis.scaling import Indicator, Scaling, Squeeze, usual_range
from .columns import learned_categories, warn_of_row_numbers

# Where inputs are clipped, with the data in [-1, 1]. A monotonic curve stays flat beyond the data,
# since a trend that had to go on there would also tilt it within the data.
LIMIT, _MONOTONIC_LIMIT, _LINEAR_LIMIT = 3.0, 1.0, 1000.0
_QUANTILES = 257
# A column below this unevenness is left alone, since a squeeze also bends every straight trend.
# A normal distribution has about 0.11, and an exponential one 0.3.
_EVEN_ENOUGH = 0.25
# A squeeze must lower it by the first figure, and by the second for each step of its strength.
_LEAST_GAIN, _STEP_GAIN = 0.03, 0.01
_MOST_CODES = 3  # at each end of a column


def fit_scalings(
    rows: Array,
    counts: Array,
    encoding: Encoding,
    signs: NDArray[np.int_],
    labels: list[str],
    *,
    may_squeeze: bool,
) -> tuple[Scaling, Scaling]:
    """Returns a scaling for curves, and one with no squeeze and a wide range for straight lines."""
    indicators: list[Indicator] = []
    squeezes, fill, following = {}, np.zeros(len(labels)), len(labels)
    ranges = np.zeros((2, len(labels), 2))
    for index, (column, label) in enumerate(zip(rows.T, labels, strict=True)):
        if index in encoding.categories:
            apart = learned_categories(column, counts, label).tolist()
            if apart:
                indicators.append(Indicator(index, index, apart.pop(0)))
        else:
            if len(labels) > 1:
                warn_of_row_numbers(column, label)
            kept = ~np.isnan(column)
            # A code with a value of its own could break the order that a sign promises.
            codes = [] if signs[index] else _codes(column[kept], counts[kept])
            apart = codes + [np.nan] * (not kept.all())
            if (kept := kept & ~np.isin(column, codes)).any():
                numbers = column[kept]
                quantiles = _quantiles(numbers, counts[kept])
                fill[index], ranges[:, index] = quantiles[_QUANTILES // 2], usual_range(numbers)
                if may_squeeze and (squeeze := _best_squeeze(quantiles, *ranges[0, index])):
                    squeezes[index], ranges[0, index] = squeeze, usual_range(squeeze.apply(numbers))
        indicators += [Indicator(following + k, index, value) for k, value in enumerate(apart)]
        following += len(apart)

    def scaling(low: Array, high: Array, limit: Array | float) -> Scaling:
        varies, half_range = _varies(low, high), high / 2 - low / 2
        centre, half_range = low / 2 + high / 2, np.where(varies, half_range, 1)
        return Scaling(
            centre, half_range, np.where(varies, limit, 0), (), tuple(indicators), fill, encoding
        )

    curved = scaling(ranges[0, :, 0], ranges[0, :, 1], np.where(signs, _MONOTONIC_LIMIT, LIMIT))
    straight = scaling(ranges[1, :, 0], ranges[1, :, 1], _LINEAR_LIMIT)
    return replace(curved, squeezes=tuple(squeezes.items())), straight


def _varies(low: Array | float, high: Array | float) -> NDArray[np.bool_]:
    """A column that differs only by rounding is constant."""
    return np.greater(high / 2 - low / 2, 4 * np.spacing(np.maximum(np.abs(low), np.abs(high))))


def _quantiles(values: Array, weights: Array) -> Array:
    order = np.argsort(values)
    totals = weights[order].cumsum()
    places = np.searchsorted(totals, np.linspace(0, totals[-1], _QUANTILES))
    return values[order][places.clip(max=len(values) - 1)]


def _codes(column: Array, counts: Array) -> list[float]:
    """Returns the values that recur far outside all the others, as -1000 does for "unknown"."""
    values, groups = np.unique(column, return_inverse=True)
    recurs = np.bincount(groups, counts) >= max(3, 0.005 * counts.sum())
    for_each_end = []
    for ordered, common in ((values, recurs), (values[::-1], recurs[::-1])):
        found: list[float] = []
        for count in range(1, min(_MOST_CODES, len(values) - 2) + 1):
            if not common[count - 1]:
                break
            low, high = usual_range(rest := ordered[count:])
            # Among a few values a wide step is no surprise.
            reach = (high / 2 - low / 2) * (1 if len(rest) >= 10 else 10)
            if abs(rest[0] / 2 - ordered[count - 1] / 2) > reach:
                found = ordered[:count].tolist()
        for_each_end += found
    return sorted(set(for_each_end)) if len(for_each_end) <= len(values) - 2 else []


def _best_squeeze(quantiles: Array, low: float, high: float) -> Squeeze | None:
    """Returns the mildest squeeze that spreads the values about evenly, if they need one."""
    if not _varies(low, high) or len(np.unique(quantiles)) < 3:
        return None
    usual = quantiles.clip(low, high)
    # The extremes are left out of this test, since they spread further as the rows grow.
    if _unevenness(usual[2:-2]) < _EVEN_ENOUGH:
        return None
    best, least = None, _unevenness(usual) - _LEAST_GAIN
    for origin in (low, usual[_QUANTILES // 2], high):
        for strength in range(1, 6):
            squeeze = Squeeze(float(origin), float(high / 2 - low / 2) * (2 / 3**strength))
            cost = _unevenness(squeeze.apply(usual)) + _STEP_GAIN * strength
            if cost < least:
                best, least = squeeze, cost
    return best


def _unevenness(ordered: Array) -> float:
    """The root mean square distance between a value's share of the range and its share of ranks."""
    halves = ordered / 2 - ordered[0] / 2
    ranks = (np.searchsorted(halves, halves) + np.searchsorted(halves, halves, "right")) / 2
    return float(np.sqrt(np.mean((halves / (halves[-1] or 1) - ranks / len(ordered)) ** 2)))

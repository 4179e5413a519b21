"""Fits each column's scaling to its distribution."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import Array
from .encoding import UNSEEN, Encoding
from .scaling import Bends, Indicator, Scaling, Squeeze, main_range, usual_range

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
_FURTHEST_LINE = 1e6  # Training in float32 would lose the usual values beside any further ones.
# Far values get room within [-1, 1] if this share of the rows lies a whole range away.
_CROWD = 0.01
# In widths of the usual range: how far it goes on unbent, and the room for the gap that follows.
_MARGIN = _GAP = 0.125
# Far values are spread by these quantiles, which then lie at these shares of their room.
_FAR_QUANTILES, _FAR_PLACES = (0, 0.25, 0.5, 0.75, 0.97, 1), (0, 0.23, 0.46, 0.69, 0.9, 1)
MOST_PIECES = 2 * len(_FAR_QUANTILES) + 1  # of a column's Bends


class _Map(NamedTuple):
    """Takes one column's numbers from [low, high], after its squeeze and bends, to [-1, 1]."""

    low: float = 0.0
    high: float = 0.0
    limit: float = 0.0
    squeeze: Squeeze | None = None
    bends: Bends | None = None


def fit_scalings(
    rows: Array, counts: Array, encoding: Encoding, signs: NDArray[np.int_], *, may_squeeze: bool
) -> tuple[Scaling, Scaling]:
    """Returns a scaling for curves, and one with no squeeze and a wide range for straight lines.

    Neither clips any of `rows`, which occur `counts` times. `signs` marks the monotonic columns.
    """
    indicators: list[Indicator] = []
    following = rows.shape[1]
    fill, curved, straight = np.zeros(following), [_Map()] * following, [_Map()] * following
    for index, column in enumerate(rows.T):
        if index in encoding.categories:
            apart = np.unique(column[column != UNSEEN]).tolist()
            if len(apart) < 2:
                continue
            indicators.append(Indicator(index, index, apart.pop(0)))
        else:
            if not (kept := ~np.isnan(column)).any():
                continue
            # A code with a value of its own could break the order that a sign promises.
            codes = [] if signs[index] else _codes(column[kept], counts[kept])
            apart = codes + [np.nan] * (not kept.all())
            kept &= ~np.isin(column, codes)
            numbers, weights = column[kept], counts[kept]
            quantiles = _quantiles(numbers, weights)
            fill[index] = quantiles[_QUANTILES // 2]
            squeeze = _best_squeeze(quantiles, *usual_range(numbers)) if may_squeeze else None
            limit = _MONOTONIC_LIMIT if signs[index] else LIMIT
            curved[index] = _curved_map(numbers, weights, squeeze, limit)
            straight[index] = _straight_map(numbers, weights)
        indicators += [Indicator(following + k, index, value) for k, value in enumerate(apart)]
        following += len(apart)
    return _scaling(curved, indicators, fill, encoding), _scaling(
        straight, indicators, fill, encoding
    )


def scaling_of_numbers(rows: Array) -> Scaling:
    """The scaling for curves, where all values are finite and none counts as a code."""
    counts, maps = np.ones(len(rows)), []
    for column in rows.T:
        squeeze = _best_squeeze(_quantiles(column, counts), *usual_range(column))
        maps.append(_curved_map(column, counts, squeeze, LIMIT))
    return _scaling(maps, [], np.zeros(len(maps)), Encoding({}, gaps=False))


def _scaling(
    maps: list[_Map], indicators: list[Indicator], fill: Array, encoding: Encoding
) -> Scaling:
    low, high, limit = np.array([each[:3] for each in maps]).T
    varies = _varies(low, high)
    whole = Scaling(
        low / 2 + high / 2,
        np.where(varies, high / 2 - low / 2, 1),
        np.where(varies, limit, 0),
        tuple((index, each.squeeze) for index, each in enumerate(maps) if each.squeeze),
        tuple(indicators),
        fill,
        encoding,
        tuple((index, each.bends) for index, each in enumerate(maps) if each.bends),
    )
    return whole.without(whole.ignored)


def _reach(numbers: Array, low: float, high: float) -> float:
    """Returns the largest size among the numbers, if [low, high] is taken to [-1, 1]."""
    if not _varies(low, high):
        return 0.0
    with np.errstate(over="ignore"):
        return float(abs(numbers / 2 - (low / 4 + high / 4)).max() / (high / 4 - low / 4))


def _curved_map(numbers: Array, counts: Array, squeeze: Squeeze | None, limit: float) -> _Map:
    values = numbers if squeeze is None else squeeze.apply(numbers)
    low, high = main_range(values, counts)
    if (low, high) == (values.min(), values.max()) or _reach(values, low, high) <= limit:
        return _Map(low, high, limit, squeeze)
    # The side below is the side above in a mirror.
    below, below_places, start = _far_side(-values, counts, -high, -low, limit)
    above, above_places, end = _far_side(values, counts, low, high, limit)
    knots, places = np.r_[-below[::-1], above], np.r_[-below_places[::-1], above_places]
    bends = Bends(tuple(knots.tolist()), tuple(places.tolist()))
    return _Map(-start, end, limit, squeeze, bends)


def _straight_map(numbers: Array, counts: Array) -> _Map:
    low, high = usual_range(numbers)
    if (reach := _reach(numbers, low, high)) <= _FURTHEST_LINE:
        return _Map(low, high, max(_LINEAR_LIMIT, 2 * reach))
    return _curved_map(numbers, counts, None, _LINEAR_LIMIT)


def _far_side(
    values: Array, counts: Array, low: float, high: float, limit: float
) -> tuple[Array, Array, float]:
    """Returns the knots from `high` upwards, their places, and the place that is to become 1."""
    width = high - low
    edge = high + _MARGIN * width
    if not (far := values > edge).any():
        return np.array([high]), np.array([high]), high if limit > 1 else values.max()
    is_crowd = counts[values > high + width].sum() >= _CROWD * counts.sum()
    is_crowd &= len(np.unique(values[far])) > 2
    picks = np.round(np.multiply(_FAR_QUANTILES, _QUANTILES - 1)).astype(int)
    knots, first = np.unique(_quantiles(values[far], counts[far])[picks], return_index=True)
    steps = np.diff(np.take(_FAR_PLACES, first)) * width
    # A crowd gets as much room as the usual values. Strays get at most half of it.
    steps = steps if is_crowd else np.minimum(steps / 2, np.diff(knots))
    places = edge + np.cumsum([min(_GAP * width, knots[0] - edge), *steps])
    end = places[-1] if is_crowd or limit <= 1 else high
    return np.r_[edge, knots], np.r_[edge, places], end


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

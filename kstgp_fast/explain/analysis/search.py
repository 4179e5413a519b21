"""Finds the shortest step from a point into a region, within a box, for many points at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ...data.columns import Array

# It takes steps (rows, tries, features), and returns how far inside the region each one lands,
# with the gradient of that value.
Excess = Callable[[Array], tuple[Array, Array]]

_ITERATIONS = 60
_OVERSHOOT = 1e-3  # Aiming past the boundary lets the iterates land inside.


def shortest_steps(
    excess: Excess, low: Array, high: Array, starts: Array
) -> tuple[Array, NDArray[np.bool_]]:
    """Returns each row's shortest step into the region, and whether one was found.

    A step must lie in [low, high] and have an excess of 0 or more. From each of the `starts`,
    ``(tries, features)``, the search keeps moving towards the nearest point that would qualify if
    the excess were linear. Steps are in units where the data's range is 1.
    """
    low, high = low[:, None], high[:, None]
    nearest = np.clip(0, low, high)
    steps = np.clip(nearest + starts, low, high)
    best, lengths = steps.copy(), np.full(steps.shape[:2], np.inf)
    for iteration in range(_ITERATIONS):
        value, gradient = excess(steps)
        length = np.linalg.norm(steps, axis=-1)
        better = (value >= 0) & (length < lengths)
        best[better], lengths[better] = steps[better], length[better]

        size = np.linalg.norm(gradient, axis=-1) + 1e-100
        normal = gradient / size[..., None]
        level = (normal * steps).sum(-1) - value / size + _OVERSHOOT
        move = _nearest_beyond_plane(normal, level, low, high) - steps
        # Shorter and shorter moves settle where the boundary is bent or has a corner.
        damping = 0.1 ** (iteration / _ITERATIONS)
        reach = np.abs(move).max(-1, keepdims=True)
        steps = np.clip(steps + move * damping / np.maximum(1, 4 * reach), low, high)

    inside = np.take_along_axis(best, lengths.argmin(1)[:, None, None], axis=1)
    outside = nearest
    inside = np.where(excess(nearest)[0][..., None] >= 0, nearest, inside)
    for _ in range(40):
        middle = (inside + outside) / 2
        good = excess(middle)[0][..., None] >= 0
        inside, outside = np.where(good, middle, inside), np.where(good, outside, middle)
    return inside[:, 0], excess(inside)[0][:, 0] >= 0


def _nearest_beyond_plane(normal: Array, level: Array, low: Array, high: Array) -> Array:
    """Returns the box's point nearest the origin that has ``normal . point >= level``.

    That is ``clip(t * normal)`` for the least t that reaches the level. If no t does, it returns
    the point that comes closest.
    """
    exponent = np.zeros_like(level)
    for halving in range(20):
        points = np.clip(np.exp(exponent)[..., None] * normal, low, high)
        short = np.einsum("rtf,rtf->rt", points, normal) < level
        exponent += np.where(short, 8.0, -8.0) / 2**halving
    return points

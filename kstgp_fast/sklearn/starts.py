"""Draws the members' first curves: a nearly linear model, with points where the data lies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._core.neurons import Neurons
from ..nn.initial import point_spacing
from .networks import OUTER_REACH, drawn_paper
from .rows import Layout, Rows
from .settings import USUAL_POINTS, Rung, Settings

_LENGTHSCALES = 0.8, 1.25  # of the inner and the outer curves, in spacings
_INNER_SD = 0.5  # of a unit's first input
_OUTER_BEND = 0.3
_NOISE = 0.01


class Start(NamedTuple):
    inner: Neurons
    outer: Neurons
    lines: Tensor  # the outer control values without their bends
    step: float  # scales the inner curves' steps, which add up over a unit's inputs


def shape_basis(points: int) -> tuple[Tensor, Tensor]:
    """Returns orthonormal shapes as rows: a level, a slope, and ever more bent ones.

    The second result has each shape's summed squares of second differences, as if there were six
    points. In this basis the penalties act on each coordinate alone, so even stiff ones leave Adam
    free in the other directions.
    """
    steps = torch.linspace(-1, 1, points, dtype=torch.float64, device="cpu")
    differences = torch.diag(torch.ones_like(steps)).diff(2)
    bends, shapes = torch.linalg.eigh(differences @ differences.T)
    shapes[:, 0], shapes[:, 1:2], bends[:2] = points**-0.5, steps[:, None] / steps.norm(), 0
    return shapes.T.float().contiguous(), bends.float() * ((points - 1) / 5) ** 4


def resolutions(layout: Layout, settings: Settings) -> Tensor:
    """Returns how many points' worth of detail each column of numbers may have."""
    found = [settings.resolutions.get(column, USUAL_POINTS) for column in layout.numbers]
    return torch.tensor(found, dtype=torch.float32, device="cpu")


def paper_start(
    sizes: list[int], count: int, outputs: int, settings: Settings, generator: Generator
) -> Start:
    seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    network = drawn_paper(max(count, 1), sum(sizes), outputs, settings, seed)
    inner = Neurons(*(t.detach()[:, :count] for t in network.inner.curve_parameters()))
    outer = Neurons(*(t.detach() for t in network.outer.curve_parameters()))
    return Start(inner, outer, outer.control_y, 1.0)


def default_start(
    rungs: Sequence[Rung],
    layout: Layout,
    rows: Rows,
    outputs: int,
    settings: Settings,
    generator: Generator,
) -> Start:
    """With `resolutions`, the units share their inner points, and several outputs always do."""
    numbers, signs, points = rows.numbers, layout.signs, settings.points
    count, units = numbers.shape[1], sum(rung.units for rung in rungs)
    grid, spacing = _even_points(points), point_spacing((-1, 1), points)

    def normal(*shape: int) -> Tensor:
        return grid.new_empty(shape).normal_(generator=generator)

    def shifts(*shape: int) -> Tensor:
        """Units whose points differ can resolve more together than any of them alone."""
        return grid.new_empty(*shape, 1).uniform_(-spacing / 4, spacing / 4, generator=generator)

    if settings.resolutions:
        inner_x = _even_points(settings.inner_points).expand(1, count, -1)
        least = _LENGTHSCALES[1] * point_spacing((-1, 1), settings.inner_points)
        lengthscales = (2 * _LENGTHSCALES[0] / (resolutions(layout, settings) - 1)).clamp(min=least)
    else:
        ranks = (0.5 + 0.49 * grid) * (len(numbers) - 1)
        quantiles = numbers.sort(0).values[ranks.round().long()].T
        inner_x = (quantiles.clamp(-1, 1) + grid) / 2 + shifts(units, count)
        lengthscales = grid.new_tensor(_LENGTHSCALES[0] * spacing)
    means = numbers.mean(0)
    sds = (numbers - means).square().mean(0).sqrt().clamp(min=0.2)
    slopes = _INNER_SD * normal(units, count) / sds / math.sqrt(max(count, 1))
    # A curve that starts against its sign is tilted flat, where it gets no gradient to turn it.
    slopes = torch.where(signs != 0, signs * slopes.abs(), slopes)
    # An additive member needs no variety among its units, and a far start only delays it.
    is_additive = [rung.is_additive for rung in rungs for _ in range(rung.units)]
    slopes[is_additive] *= 0.1
    inner_y = slopes[..., None] * (inner_x - means[:, None])

    routes = [_routes(outputs, rung.units, normal(outputs, rung.units)) for rung in rungs]
    gains = torch.cat(routes, 1).abs() if signs.any() else torch.cat(routes, 1)
    outer_x = OUTER_REACH * (grid + shifts(1, units))
    lines, bent = gains[..., None] * outer_x, shape_basis(points)[0][2:4]
    bends = _OUTER_BEND * math.sqrt(points / outputs) * normal(outputs, units, len(bent)) @ bent
    bends[:, is_additive] = 0

    def cauchy(x: Tensor, y: Tensor, lengthscale: Tensor | float) -> Neurons:
        ones = x.new_ones(x.shape[:2])
        return Neurons(x, y, lengthscale * ones, ones, _NOISE * ones)

    inputs = count + 2 * float(layout.shares @ (1 - layout.shares))
    inner = cauchy(inner_x, inner_y, lengthscales)
    outer = cauchy(outer_x, lines + bends, OUTER_REACH * _LENGTHSCALES[1] * spacing)
    return Start(inner, outer, lines, max(inputs, 1) ** -0.5)


def _even_points(points: int) -> Tensor:
    return torch.linspace(-1, 1, points, dtype=torch.float32, device="cpu")


def _routes(outputs: int, units: int, random: Tensor) -> Tensor:
    """Returns the outer slopes of one member. Where units suffice, each serves one output."""
    if units < outputs:
        return random
    served = torch.arange(units, device="cpu") % outputs
    return math.sqrt(outputs) * torch.nn.functional.one_hot(served, outputs).T.float()

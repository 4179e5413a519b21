"""Makes curves monotonic by tilting them.

Under the linear mean, adding ``t * control_x`` to control_y adds exactly the line ``t * x`` to a
curve. So the least tilt that lifts its lowest slope to zero makes it monotonic. If the inner curves
of a feature all rise or all fall, and every outer curve rises, then the score follows the feature.
"""

import math

import torch
from torch import Tensor

from .. import functional
from .._core import formulas
from .._core.curves import split_fields
from .._core.neurons import Neurons
from ..nn.network import KSTNetwork

_CELLS = 8000
_TAIL = 30.0  # in lengthscales beyond the control points
# The third derivative of exp(-x^2 / 2) is never larger than this.
_GAUSSIAN_THIRD = 1.381


def training_grid(like: Tensor, points: int, *, outer: bool) -> Tensor:
    """A feature's input lies in [-1, 1], while a unit's may lie anywhere."""
    steps = torch.linspace(-1, 1, max(49, 3 * points), dtype=like.dtype, device=like.device)
    return torch.tan(1.48 * steps) if outer else steps


def sampled_tilts(curves: list[Tensor], signs: Tensor | float, grid: Tensor) -> Tensor:
    """Returns the tilts that make the curves monotonic on a grid, differentiably, for training."""
    flat = [t.flatten(0, 1) for t in Neurons(*curves).expanded()]
    x = grid[:, None].expand(-1, len(flat[0]))
    values = functional.gp_activation(x, *flat, mean="linear")
    slopes = (values.diff(dim=0) / grid.diff()[:, None]).view(-1, *curves[1].shape[:2])
    return signs * (-signs * slopes).amax(0).clamp(min=0)


@torch.no_grad()
def enforce(network: KSTNetwork, signs: dict[int, int], limit: float) -> None:
    """Tilts a float64 network's curves by what a proof needs, for inputs within +-limit."""
    inner, outer = network.layers
    places = [(inner, index, sign, limit) for index, sign in signs.items()]
    places += [(outer, index, 1, math.inf) for index in range(outer.in_features)]
    for layer, index, sign, reach in places:
        neurons = layer.curve_parameters().of_inputs(slice(index, index + 1))
        lowest = _lowest_slopes(formulas.solve(*neurons, mean="linear", gain=sign), reach)
        tilts = sign * (-lowest).clamp(min=0)
        layer.control_y[:, index] += tilts[:, None] * layer.control_x[:, index]


def _lowest_slopes(curves: Tensor, reach: float) -> Tensor:
    """Returns a lower bound of the slope of each of one input's curves, within +-reach."""
    _, slope, (lengthscale, alpha), centres, weights = (field[0] for field in split_fields(curves))
    size, distance = weights.abs().sum(0), _TAIL * lengthscale.max()
    end = min(reach, float(centres.abs().max() + distance))
    grid = torch.linspace(-end, end, _CELLS + 1, dtype=curves.dtype, device=curves.device)
    sampled = formulas.curve_derivatives(grid[None, None], curves, 1)[0].amin(1)
    # The kernel is a mixture of Gaussians, which bounds its third derivative, and with that how
    # far a slope can sag between two samples.
    third = _GAUSSIAN_THIRD * (1 + 1 / alpha) ** 0.75 / lengthscale**3
    lowest = sampled - size * third * (2 * end / _CELLS) ** 2 / 8
    if end == reach:
        return lowest
    # Further out the kernel's slope is at most 2 alpha k(d) / d, which only falls.
    tail = 2 * alpha * formulas.kernel(distance, lengthscale, alpha) / distance
    return lowest.minimum(slope[0] - size * tail)

"""Draws a layer's first control points and fits its first kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core import checks, formulas
from .kernel_fit import PRIOR_MEDIANS, fit_kernel

if TYPE_CHECKING:
    from .base import CurveModule

_POOL_ELEMENTS = 1 << 17
_LEAST_POOL = 8


@dataclass(frozen=True)
class CurveInit:
    """Describes how new curves are drawn.

    ``control_y = scale * (a draw from the GP prior) + slope * (control_x - mid-domain)``

    Args:
        scale: the size of the draw.
        slope_sd: the standard deviation of each curve's normally distributed slope. At 1 a stack of
            layers keeps the size of its signal.
        points: ``"grid"`` spreads control_x evenly over the domain, and ``"random"`` is the paper's
            uniform draw.

    Example:
        >>> layer = kg.GPLinear(3, 2, init=kg.CurveInit(scale=0, slope_sd=0))
        >>> bool(layer.control_y.any())
        False
    """

    scale: float = 0.1
    slope_sd: float = 1.0
    points: str = "grid"

    def __post_init__(self) -> None:
        checks.real("scale", self.scale, least=0)
        checks.real("slope_sd", self.slope_sd, least=0)
        checks.option("points", self.points, ("grid", "random"))


def point_spacing(domain: tuple[float, float], points: int) -> float:
    return (domain[1] - domain[0]) / max(points - 1, 1)


class Initializer:
    """Draws a pool of curves, fits their kernels, and fills layers from that pool.

    The curves of a *group* share their control_x and kernel: a group is one curve, or all the
    curves of one input in a tied layer. A small layer has a fitted draw for each group, and a
    large one picks its groups from the pool. The fit ignores a curve's sign, and under a linear
    mean its slope too, so each picked curve gets its own.

    All draws happen on the CPU, so a seed gives the same layer on every device. They use torch's
    global generator unless another is given.
    """

    def __init__(
        self, layer: "CurveModule", generator: torch.Generator | None = None, blocks: int = 1
    ) -> None:
        """The pool is made large enough to fill `blocks` layers like this one."""
        init, points, domain = layer.init, layer.num_points, layer.domain
        self.groups = layer.control_x.numel() // points
        curves = len(layer.control_y) if layer.tied else 1
        most = max(_LEAST_POOL, min(1024, _POOL_ELEMENTS // (points * (points + curves))))
        self.pool_size = pool = min(self.groups * blocks, most)
        spacing = torch.full(
            (pool,), point_spacing(domain, points), dtype=torch.float64, device="cpu"
        )
        offsets = _offsets(init, spacing, points, domain[1] - sum(domain) / 2, generator)

        lengthscale, alpha, noise = (torch.full_like(spacing, median) for median in PRIOR_MEDIANS)
        factor = formulas.cholesky_factor(offsets, lengthscale * spacing, alpha, noise)
        normal = spacing.new_empty(pool, points, curves).normal_(generator=generator)
        values = init.scale * (factor @ normal).mT
        if layer.mean == "zero":
            _add_slopes(values, offsets, init.slope_sd, generator)
        self._offsets, self._values = offsets, values  # The offsets count from mid-domain.
        self._kernels = fit_kernel(offsets, values, spacing, layer.mean)

    def pick(self, generator: torch.Generator | None = None) -> Tensor:
        """Chooses a member of the pool at random for each of the layer's groups."""
        return torch.randint(self.pool_size, (self.groups,), generator=generator, device="cpu")

    @torch.no_grad()
    def fill(
        self,
        layer: "CurveModule",
        picks: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        """Sets the layer's control points, spacing and kernels. `picks` comes from `pick`."""
        dtype, kernels = checks.compute_dtype(layer.control_y.dtype), self._kernels
        control_x = (self._offsets + sum(layer.domain) / 2).to(dtype)
        offsets, values = self._offsets.to(dtype), self._values.to(dtype, copy=True)
        if picks is None and self.pool_size < self.groups:
            picks = self.pick(generator)
        if picks is not None:
            control_x, offsets, values = control_x[picks], offsets[picks], values[picks]
            kernels = kernels.to(dtype)[picks]
            shape = (*values.shape[:2], 1)
            values *= values.new_empty(shape).bernoulli_(generator=generator).mul_(2).sub_(1)
        if layer.mean == "linear":
            _add_slopes(values, offsets, layer.init.slope_sd, generator)
        del offsets  # `initializer_bytes` counts on this being freed.
        layer.spacing.fill_(point_spacing(layer.domain, layer.num_points))
        layer.control_x.copy_(control_x.view_as(layer.control_x))
        layer.control_y.copy_(values.transpose(0, 1).reshape_as(layer.control_y))
        layer.set_kernel(*kernels.view(*layer.control_x.shape[:-1], 3).unbind(-1))


def initializer_bytes(batch: Sequence[int], points: int, tied: bool, dtype: torch.dtype) -> int:
    """Returns the Initializer's peak memory, beyond the layer's own. The factors are measured."""
    neurons = math.prod(batch)
    groups = neurons // batch[0] if tied else neurons
    pooled = min(groups, _LEAST_POOL) * (neurons // groups)
    elements = groups * (2 * points + 8) + neurons * (points + 3)
    return elements * checks.compute_dtype(dtype).itemsize + 48 * pooled * points


def sum_sd(init: CurveInit, domain: tuple[float, float], inputs: int) -> float:
    """Returns the sd of a sum of new curves whose inputs are uniform over the domain."""
    return math.sqrt(inputs * (init.scale**2 + (init.slope_sd * (domain[1] - domain[0])) ** 2 / 12))


def _offsets(
    init: CurveInit, like: Tensor, points: int, half_width: float, generator: torch.Generator | None
) -> Tensor:
    if init.points == "random":
        offsets = like.new_empty(len(like), points)
        return offsets.uniform_(-half_width, half_width, generator=generator).sort().values
    end = half_width if points > 1 else 0.0
    return torch.linspace(-end, end, points, dtype=like.dtype, device="cpu").repeat(len(like), 1)


def _add_slopes(
    values: Tensor, offsets: Tensor, sd: float, generator: torch.Generator | None
) -> None:
    slopes = values.new_empty(*values.shape[:2], 1).normal_(generator=generator)
    values.addcmul_(slopes, offsets[:, None], value=sd)

"""Draws a layer's first control points and fits its first kernels."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks, formulas
from .._core.kernels import Kernel
from .._core.neurons import Neurons
from .kernel_fit import fit_kernel

_POOL_ELEMENTS = 1 << 17
_LEAST_POOL = 8
# From twice the usual number of points on, curves start with this lengthscale and noise.
_USUAL_POINTS, _SMOOTH = 6, (2.0, 0.03)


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


class Blueprint(NamedTuple):
    """What a layer's first curves depend on.

    The curves of a *group* share their control_x and kernel: a group is one curve, or all the
    curves of one input in a tied layer.
    """

    groups: int
    curves: int  # in each group
    points: int
    domain: tuple[float, float]
    mean: str
    kernel: Kernel
    init: CurveInit


def _starting_kernel(layer: Blueprint) -> tuple[float, float, float]:
    """More points start with a smoother kernel, since otherwise each would learn alone.

    A fitted kernel finds its own, and a zero mean is for curves whose points do act locally.
    """
    ratio, alpha, noise = layer.kernel.start
    if layer.kernel.fits_start or layer.mean == "zero":
        return ratio, alpha, noise
    share = min(max(layer.points / _USUAL_POINTS - 1, 0), 1)
    return ratio + share * (_SMOOTH[0] - ratio), alpha, noise + share * (_SMOOTH[1] - noise)


class Picks(NamedTuple):
    """Says how each curve of a layer is made from an Initializer's pool."""

    groups: Tensor  # (groups,): the pool's group for each of the layer's
    curves: Tensor | None  # (groups, curves): the curve within that group, or None for all in order
    signs: Tensor  # (groups, curves, 1)
    slopes: Tensor | None  # (groups, curves, 1): standard normal, or None to draw them


class Initializer:
    """Draws a pool of curves, fits their kernels, and makes layers' curves from that pool.

    A small layer has a fitted draw for each group, and a large one picks its groups from the pool.
    The fit ignores a curve's sign, and under a linear mean its slope too, so each picked curve
    gets its own.

    All draws happen on the CPU, so a seed gives the same layer on every device. The pool uses
    torch's global generator unless another is given.
    """

    def __init__(
        self,
        layer: Blueprint,
        generator: torch.Generator | None = None,
        max_curves: int = sys.maxsize,
    ) -> None:
        """`max_curves` caps a group of the pool."""
        init, points, domain = layer.init, layer.points, layer.domain
        self.curves = curves = min(layer.curves, max_curves)
        most = max(_LEAST_POOL, min(1024, _POOL_ELEMENTS // (points * (points + curves))))
        self.groups = pool = min(layer.groups, most)
        spacing = torch.full(
            (pool,), point_spacing(domain, points), dtype=torch.float64, device="cpu"
        )
        offsets = _offsets(init, spacing, points, domain[1] - sum(domain) / 2, generator)

        ratio, alpha, noise = (torch.full_like(spacing, m) for m in _starting_kernel(layer))
        start = (ratio * spacing, alpha, noise)
        factor = formulas.cholesky_factor(offsets, *start)
        normal = spacing.new_empty(pool, points, curves).normal_(generator=generator)
        values = init.scale * (factor @ normal).mT
        if layer.mean == "zero":
            slopes = values.new_empty(pool, curves, 1).normal_(generator=generator)
            values.addcmul_(slopes, offsets[:, None], value=init.slope_sd)
        self._offsets, self._values = offsets, values  # The offsets count from mid-domain.
        if layer.kernel.fits_start:
            self._kernels = fit_kernel(offsets, values, spacing, layer.mean, layer.kernel)
        else:  # With no fit, the buffers do not depend on the seed.
            self._kernels = torch.stack(start, -1)

    def draw(self, layer: Blueprint, dtype: torch.dtype, picks: Picks | None = None) -> Neurons:
        """Returns tied curves, with an input for each group. torch's generator makes the picks."""
        kernels = self._kernels
        control_x = (self._offsets + sum(layer.domain) / 2).to(dtype)
        offsets, values = self._offsets.to(dtype), self._values.to(dtype, copy=True)
        if picks is None and (groups := layer.groups) > self.groups:
            chosen = torch.randint(self.groups, (groups,), device="cpu")
            signs = values.new_empty(groups, self.curves, 1).bernoulli_().mul_(2).sub_(1)
            picks = Picks(chosen, None, signs, None)
        if picks is not None:
            chosen = picks.groups
            control_x, offsets, kernels = (
                t.to(dtype)[chosen] for t in (control_x, offsets, kernels)
            )
            values = (
                values[chosen] if picks.curves is None else values[chosen[:, None], picks.curves]
            )
            values *= picks.signs
        if layer.mean == "linear":
            slopes = picks.slopes if picks else None
            if slopes is None:
                slopes = values.new_empty(*values.shape[:2], 1).normal_()
            values.addcmul_(slopes, offsets[:, None], value=layer.init.slope_sd)
        return Neurons(control_x[None], values.transpose(0, 1), *kernels[None].unbind(-1))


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

"""A layer's first control points and kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import checks, formulas
from .kernel_fit import PRIOR_MEDIANS, fit_kernel

_POOL_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class CurveInit:
    """``control_y = scale * (a draw from the GP prior) + slope * (control_x - mid-domain)``.

    Args:
        scale: the size of the draw.
        slope_sd: each curve's slope is normal with this sd. At 1 a stack of layers keeps the size
            of its signal.
        points: ``"grid"`` spreads control_x evenly over the domain; ``"random"`` is the paper's
            uniform draw.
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


def draw_neurons(
    init: CurveInit,
    shape: tuple[int, int, int],
    domain: tuple[float, float],
    mean: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """For ``shape = (groups, curves, n)``: control_x, control_y and each group's fitted kernel.

    The curves of a group share their control_x and kernel. Draws come from the global CPU
    generator, so a seed gives the same layer on every device.

    A fit ignores a curve's sign, and under a linear mean its slope too. So a large layer fits a
    pool of draws, and gives each of its curves a sign and a slope of its own.
    """
    groups, curves, points = shape
    pool = min(groups, max(8, min(1024, _POOL_ELEMENTS // (points * (points + curves)))))
    spacing = torch.full((pool,), point_spacing(domain, points), dtype=torch.float64, device="cpu")
    middle = sum(domain) / 2
    offsets = _offsets(init, spacing, points, domain[1] - middle)

    lengthscale, alpha, noise = (torch.full_like(spacing, median) for median in PRIOR_MEDIANS)
    factor = formulas.cholesky_factor(offsets, lengthscale * spacing, alpha, noise)
    values = init.scale * (factor @ spacing.new_empty(pool, points, curves).normal_()).mT
    if mean == "zero":
        _add_slopes(values, offsets, init.slope_sd)
    kernels = fit_kernel(offsets, values, spacing, mean)

    control_x, offsets, values = (t.to(dtype) for t in (offsets + middle, offsets, values))
    if pool < groups:
        picks = torch.randint(pool, (groups,), device="cpu")
        control_x, offsets, values = control_x[picks], offsets[picks], values[picks]
        kernels = kernels.to(dtype)[picks]
        values *= values.new_empty(groups, curves, 1).bernoulli_().mul_(2).sub_(1)
    if mean == "linear":
        _add_slopes(values, offsets, init.slope_sd)
    return control_x, values, kernels


def _offsets(init: CurveInit, like: Tensor, points: int, half_width: float) -> Tensor:
    if init.points == "random":
        return like.new_empty(len(like), points).uniform_(-half_width, half_width).sort().values
    end = half_width if points > 1 else 0.0
    return torch.linspace(-end, end, points, dtype=like.dtype, device="cpu").repeat(len(like), 1)


def _add_slopes(values: Tensor, offsets: Tensor, sd: float) -> None:
    slopes = values.new_empty(*values.shape[:2], 1).normal_()
    values.addcmul_(slopes, offsets[:, None], value=sd)

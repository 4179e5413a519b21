"""A layer's first control points and kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._core import checks, formulas
from .kernel_fit import PRIOR_MEDIANS, fit_kernel

_POOL_ELEMENTS = 1 << 17
_POOL_TIED_CURVES = 64
_LEAST_POOL = 8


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
    groups, curves, _ = shape
    offsets, values, kernels = _draw_pool(init, shape, domain, mean, None)
    control_x, offsets, values = (t.to(dtype) for t in (offsets + sum(domain) / 2, offsets, values))
    if len(values) < groups:
        picks = torch.randint(len(values), (groups,), device="cpu")
        control_x, offsets, values = control_x[picks], offsets[picks], values[picks]
        kernels = kernels.to(dtype)[picks]
        values *= values.new_empty(groups, curves, 1).bernoulli_().mul_(2).sub_(1)
    if mean == "linear":
        _add_slopes(values, offsets, init.slope_sd, None)
    return control_x, values, kernels


def drawn_bytes(batch: Sequence[int], points: int, tied: bool, dtype: torch.dtype) -> int:
    """The peak of initialising a layer, beyond its own tensors. The factors are measured."""
    neurons = math.prod(batch)
    groups = neurons // batch[0] if tied else neurons
    pooled = min(groups, _LEAST_POOL) * (neurons // groups)
    elements = groups * (2 * points + 8) + neurons * (points + 3)
    return elements * checks.compute_dtype(dtype).itemsize + 48 * pooled * points


class SeededNeurons:
    """A layer's first values as a function of a seed, so that any part can be drawn alone.

    As in `draw_neurons`, each curve is a pick from a fitted pool with its own sign and slope.
    `dim` is the dimension of ``shape = (outputs, inputs, n)`` along which parts are taken.
    """

    def __init__(
        self,
        init: CurveInit,
        shape: tuple[int, int, int],
        domain: tuple[float, float],
        mean: str,
        *,
        tied: bool,
        dim: int,
        seed: int,
    ) -> None:
        outputs, self._inputs, points = shape
        curves = min(outputs, _POOL_TIED_CURVES) if tied else 1
        groups = self._inputs if tied else outputs * self._inputs
        generator = torch.Generator().manual_seed(seed)
        self._pool = _draw_pool(init, (groups, curves, points), domain, mean, generator)
        self._input_picks = None
        if tied:
            self._input_picks = torch.arange(groups, device="cpu") % len(self._pool[0])
        self._slope_sd = init.slope_sd if mean == "linear" else 0.0
        self._middle, self._width, self._dim, self._seed = (
            sum(domain) / 2,
            shape[1 - dim],
            dim,
            seed,
        )

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
        """control_x, control_y and the kernels of these outputs or inputs, in float64."""
        # torch's generator cannot skip ahead. NumPy's takes exactly one step for each number.
        bits = np.random.PCG64(self._seed).advance(start * self._width * 4)
        numbers = np.random.Generator(bits).random((stop - start, self._width, 4))
        group, curve, sign, slope = torch.from_numpy(numbers).movedim(0, self._dim).unbind(-1)

        offsets, values, kernels = self._pool
        if self._input_picks is None:
            picks = (group * len(values)).long()
        else:
            picks = self._input_picks[None, start:stop] if self._dim else self._input_picks[None]
        values = values[picks, (curve * values.shape[1]).long()]
        values *= torch.where(sign < 0.5, -1, 1)[..., None]
        slopes = torch.special.ndtri(slope.clamp(min=2**-54))[..., None]
        values.addcmul_(slopes, offsets[picks], value=self._slope_sd)
        return offsets[picks] + self._middle, values, kernels[picks]


def sum_sd(init: CurveInit, domain: tuple[float, float], inputs: int) -> float:
    """The sd of a sum of new curves, one for each input, where inputs are even over the domain."""
    return math.sqrt(inputs * (init.scale**2 + (init.slope_sd * (domain[1] - domain[0])) ** 2 / 12))


def _draw_pool(
    init: CurveInit,
    shape: tuple[int, int, int],
    domain: tuple[float, float],
    mean: str,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets from mid-domain, values and fitted kernels, for at most ``shape[0]`` groups."""
    groups, curves, points = shape
    pool = min(groups, max(_LEAST_POOL, min(1024, _POOL_ELEMENTS // (points * (points + curves)))))
    spacing = torch.full((pool,), point_spacing(domain, points), dtype=torch.float64, device="cpu")
    offsets = _offsets(init, spacing, points, domain[1] - sum(domain) / 2, generator)

    lengthscale, alpha, noise = (torch.full_like(spacing, median) for median in PRIOR_MEDIANS)
    factor = formulas.cholesky_factor(offsets, lengthscale * spacing, alpha, noise)
    normal = spacing.new_empty(pool, points, curves).normal_(generator=generator)
    values = init.scale * (factor @ normal).mT
    if mean == "zero":
        _add_slopes(values, offsets, init.slope_sd, generator)
    return offsets, values, fit_kernel(offsets, values, spacing, mean)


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

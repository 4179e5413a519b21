"""Finds the control values, at given positions, whose curve is nearest a function.

The fit is by least squares. A *group* of curves shares its positions and kernel. Everything here is
in the solve's dtype.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import formulas

# Pulls the control values towards the function, where the samples leave them free.
_RIDGE = 1e-6
# A later candidate must cut the squared error by this much, so that ties go to the earlier.
_IMPROVEMENT = 0.7


class Basis(NamedTuple):
    """Holds the positions and the kernel of each group of curves."""

    control_x: Tensor  # (groups, n)
    lengthscale: Tensor  # (groups,)
    alpha: Tensor
    noise: Tensor

    def at(self, x: Tensor, mean: str) -> Tensor:
        """Returns the ``(groups, samples, n)`` matrix from control values to the curves at x."""
        groups, points = self.control_x.shape
        identity = torch.eye(points, dtype=x.dtype, device=x.device).expand(groups, -1, -1)
        level, slope, residual = formulas.prior_mean(self.control_x[:, None], identity, mean)
        weights = torch.cholesky_solve(residual.mT, formulas.cholesky_factor(*self))
        distance = x[..., None] - self.control_x[:, None]
        values = formulas.kernel(
            distance, self.lengthscale[:, None, None], self.alpha[:, None, None]
        )
        return level[:, None] + slope[:, None] * distance[..., :1] + values @ weights


class Samples(NamedTuple):
    x: Tensor  # (groups, samples)
    y: Tensor  # (groups, samples, curves)
    weights: Tensor  # (samples,), adding up to 1


def project(
    samples: Samples, candidates: Iterable[Basis], anchors: Tensor, mean: str, enough: float = 0.0
) -> tuple[Basis, Tensor]:
    """Returns each group's best candidate, and its control values ``(groups, n, curves)``.

    The candidates share their positions, and `anchors` has the function's values there. They come
    in order of preference: a group keeps the first whose error is under `enough` times the
    function's standard deviation.
    """
    weights = samples.weights[:, None]

    def mean_square(values: Tensor) -> Tensor:
        return (weights * values.square()).sum((1, 2))

    spread = mean_square(samples.y - (weights * samples.y).sum(1, keepdim=True))
    settled = max(enough, 1e-7) ** 2 * spread
    ridge = _RIDGE * torch.eye(anchors.shape[1], dtype=anchors.dtype, device=anchors.device)
    best: list[Tensor] = []
    for basis in candidates:
        design = basis.at(samples.x, mean)
        weighted = (weights * design).mT
        factor = torch.linalg.cholesky(weighted @ design + ridge)
        values = anchors + torch.cholesky_solve(weighted @ (samples.y - design @ anchors), factor)
        found = [mean_square(design @ values - samples.y), values, *basis]
        if best:
            better = (best[0] > settled) & (found[0] < _IMPROVEMENT * best[0])
            found = [
                torch.where(better.view(-1, *[1] * (new.dim() - 1)), new, old)
                for new, old in zip(found, best, strict=True)
            ]
        best = found
        if (best[0] <= settled).all():
            break
    return Basis(*best[2:]), best[1]

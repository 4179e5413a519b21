"""A set of curves, given by their control points and kernels, and how to fit it to samples."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import formulas

# The fields of Neurons as an operator takes them: an alpha of None stands for the Cauchy kernel.
Parameters = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]

# Pulls the control values towards the function, where the samples leave them free.
_PULL = 1e-6
# A later candidate must cut the squared error by this much, so that ties go to the earlier.
_IMPROVEMENT = 0.7


class Neurons(NamedTuple):
    """Float32 or float64 parameters. All but control_y may have size 1 along any dimension."""

    control_x: Tensor  # (outputs, inputs, points)
    control_y: Tensor  # (outputs, inputs, points)
    lengthscale: Tensor  # (outputs, inputs)
    alpha: Tensor  # (outputs, inputs)
    noise: Tensor  # (outputs, inputs)

    @staticmethod
    def of(parameters: Sequence[Any]) -> "Neurons":
        """Spells out the Cauchy kernel's alpha."""
        control_x, control_y, lengthscale, alpha, noise = parameters
        if alpha is None:
            alpha = lengthscale.new_ones([1] * lengthscale.dim())
        return Neurons(control_x, control_y, lengthscale, alpha, noise)

    def share_all_but_values(self) -> bool:
        """Whether all outputs have one control_x and kernel. Leading dimensions may be missing."""
        ranks = zip((self.control_x, *self[2:]), (3, 2, 2, 2), strict=True)
        return all(tensor.dim() < rank or tensor.shape[0] == 1 for tensor, rank in ranks)

    def expanded(self) -> "Neurons":
        shape = self.control_y.shape
        kernel = (tensor.expand(shape[:2]) for tensor in self[2:])
        return Neurons(self.control_x.expand(shape), self.control_y, *kernel)

    def of_inputs(self, inputs: slice | Sequence[int] | Tensor) -> "Neurons":
        return Neurons._make(tensor[:, inputs] for tensor in self)

    def design(self, x: Tensor, mean: str) -> Tensor:
        """Returns the matrices that take control values to the curves at x, ``(inputs, samples)``.

        The result is ``(outputs, inputs, samples, points)``, with one output for tied curves.
        """
        control_x, _, lengthscale, alpha, noise = self
        points = control_x.shape[-1]
        identity = torch.eye(points, dtype=x.dtype, device=x.device)
        level, slope, residual = formulas.prior_mean(
            control_x[..., None, :], identity.expand(*control_x.shape, points), mean
        )
        factor = formulas.cholesky_factor(control_x, lengthscale, alpha, noise)
        distance = x[..., None] - control_x[..., None, :]
        bumps = formulas.kernel(distance, lengthscale[..., None, None], alpha[..., None, None])
        line = level[..., None, :] + slope[..., None, :] * distance[..., :1]
        return line + bumps @ torch.cholesky_solve(residual.mT, factor)

    def at(self, x: Tensor, mean: str) -> Tensor:
        """Returns each curve's values at x of ``(inputs, samples)``, with the outputs in front."""
        return _applied(self.design(x, mean), self.control_y)

    def project(
        self, x: Tensor, y: Tensor, mean: str, weights: Tensor | None = None, pull: float = 0.0
    ) -> tuple["Neurons", Tensor]:
        """Fits tied curves to y, which is shaped as `at` gives it. Returns them and their values.

        Each sample's squared error counts `weights` times. What the samples leave free stays at
        the present control values, and `pull` weighs the squared distance from those.
        """
        design = self.design(x, mean)
        misfit = (y - _applied(design, self.control_y)).permute(1, 2, 0)
        roots = 1 if weights is None else weights.sqrt()[:, None]
        moves = least_squares(roots * design[0], roots * misfit, 1e-14, pull)
        control_y = self.control_y + moves.permute(2, 0, 1)
        return self._replace(control_y=control_y), _applied(design, control_y)


def _applied(design: Tensor, control_y: Tensor) -> Tensor:
    return torch.einsum("oisp,oip->ois", design, control_y)


def least_squares(
    design: Tensor, targets: Tensor, share: float = 1e-12, pull: float = 0.0
) -> Tensor:
    """Solves batches of ridge regressions, in which ties go to the smallest coefficients.

    The ridge is `pull` plus `share` of the largest diagonal entry of the normal equations.
    """
    gram = design.mT @ design
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += share * diagonal.amax(-1, keepdim=True) + max(pull, torch.finfo(gram.dtype).tiny)
    solution: Tensor = torch.linalg.solve_ex(gram, design.mT @ targets).result
    return solution


def best_projection(
    candidates: Iterable[Neurons], x: Tensor, y: Tensor, weights: Tensor, mean: str, enough: float
) -> Neurons:
    """Projects tied candidates onto y, and keeps the best for each input. The weights add up to 1.

    The candidates come in order of preference: an input keeps the first whose error is under
    `enough` times the standard deviation of its curves.
    """

    def mean_square(values: Tensor) -> Tensor:
        return (weights * values.square()).sum((0, 2))

    settled = enough**2 * mean_square(y - (weights * y).sum(2, keepdim=True))
    projections = (candidate.project(x, y, mean, weights, _PULL) for candidate in candidates)
    best, values = next(projections)
    least = mean_square(values - y)
    while not (least <= settled).all() and (projection := next(projections, None)):
        found, error = projection[0], mean_square(projection[1] - y)
        better = (least > settled) & (error < _IMPROVEMENT * least)
        least = torch.where(better, error, least)
        best = Neurons._make(
            torch.where(better.view(-1, *[1] * (new.dim() - 2)), new, old)
            for new, old in zip(found, best, strict=True)
        )
    return best

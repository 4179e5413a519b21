"""Error bars for a trained network, from a Laplace posterior.

Near its trained curves the network is linear in each of them. With every curve's own Gaussian
process as its prior, the data then give a Gaussian posterior, as in linear regression.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks, memory
from .activation import GPActivation
from .base import check_model, check_whole
from .linear import GPLinear
from .priors import CurvePrior, LinearPrior, Terms
from .stacks import is_plain, stacked_modules

MOST_UNKNOWNS, _USUAL_UNKNOWNS = 5000, 2000
_MATRICES = 5  # of unknowns by unknowns, at the peak
_TILE_ELEMENTS = 1 << 21
_SAMPLE_ROWS, _UPDATES = 2000, 8
_LEAST_NOISE = 1e-11  # as a share of the signal's variance. Float64 cannot solve for less.
_ADVICE = "Train several networks as a kg.Ensemble instead, and take their spread."


class Posterior:
    """What `posterior` returns. It holds a float64 copy of the model, on the CPU.

    Attributes:
        noise: the standard deviation of y about the function, in the shape of one row of y.
    """

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        self._modules = _checked_modules(copy.deepcopy(model).cpu().double().eval())
        self._x_shape, self._y_shape, y = x.shape[1:], y.shape[1:], y.reshape(len(y), -1)
        sample = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_SAMPLE_ROWS]
        levels = self._levels(x[sample])
        if levels[-1].shape[1:] != y.shape[1:]:
            wanted = len(x), *levels[-1].shape[1:]
            raise ValueError(f"y must have shape {wanted}; got {(len(y), *self._y_shape)}")
        self._priors = _priors(self._modules, [level.detach() for level in levels])
        self._groups = torch.cat([2 * k + p.is_bend for k, p in enumerate(self._priors.values())])

        with torch.no_grad():
            errors = y - torch.cat([*map(nn.Sequential(*self._modules), x.split(_SAMPLE_ROWS))])
        if not errors.isfinite().all():
            raise ValueError("the model's outputs on x are not all finite")
        # Each output counts in units of its own errors.
        self._units = errors.square().mean(0).sqrt().maximum(1e-15 * y.abs().amax(0)) + 1e-150
        gram = x.new_zeros(len(self._groups) + 1, len(self._groups) + 1)
        for rows, output, terms in self._linearised(x):
            targets = terms.value + errors[rows, output]
            both = torch.cat([terms.features, targets[:, None]], 1) / self._units[output]
            gram.addmm_(both.T, both)
        noise = self._solve(gram, float((errors / self._units).square().sum()), y.numel())
        self.noise = (noise * self._units).reshape(self._y_shape)

    def _levels(self, x: Tensor) -> list[Tensor]:
        """Returns x and each module's output."""
        levels = [x.clone().requires_grad_()]
        for module in self._modules:
            levels.append(module(levels[-1].clone()))  # A module may work in place.
        return levels

    def _linearised(self, x: Tensor) -> Iterator[tuple[slice, int, Terms]]:
        """Yields the Terms of each tile of rows and each output."""
        height = math.ceil(_TILE_ELEMENTS / len(self._groups))
        for start in range(0, len(x), height):
            rows = slice(start, start + height)
            with torch.inference_mode(False), torch.enable_grad():
                levels = self._levels(x[rows])
                after = [levels[place + 1] for place in self._priors]
                slopes = [
                    torch.autograd.grad(column.sum(), after, retain_graph=True)
                    for column in levels[-1].T
                ]
            for output, own in enumerate(slopes):
                pairs = zip(self._priors.items(), own, strict=True)
                parts = [
                    prior.terms(levels[place].detach(), slope) for (place, prior), slope in pairs
                ]
                features, values, remainders = zip(*parts, strict=True)
                total = torch.stack(values).sum(0)
                yield rows, output, Terms(torch.cat(features, 1), total, torch.cat(remainders, 1))

    def _solve(self, gram: Tensor, model_squares: float, count: int) -> float:
        """Finds the noise and each group's prior variance that make the data most likely.

        These are MacKay's updates. The last column of `gram` is that of the targets.
        """
        products, moments, total = gram[:-1, :-1], gram[:-1, -1], float(gram[-1, -1])
        groups = self._groups

        def by_group(values: Tensor) -> Tensor:
            return values.new_zeros(2 * len(self._priors)).index_add_(0, groups, values)

        most = (total + count) / by_group(products.diagonal()).clamp(min=1e-300)
        least = most.new_tensor([[0, p.least_variance] for p in self._priors.values()]).flatten()
        variances, noise = most, model_squares / count
        for _ in range(_UPDATES):
            self._variances, sds = variances, variances[groups].sqrt()
            floored = max(noise, _LEAST_NOISE * total / count, 1e-30)
            precision = products * sds * (sds[:, None] / floored)
            precision.diagonal().add_(1)
            factor = torch.linalg.cholesky(precision)
            self._root = torch.linalg.solve_triangular(factor, sds.diag(), upper=False)
            self._mean = mean = self._root.T @ (self._root @ moments) / floored
            determined = by_group(1 - (self._root.square().sum(0) / sds**2))
            squares = total - 2 * float(mean @ moments) + float(mean @ products @ mean)
            squares = (
                min(squares, model_squares) if squares > _LEAST_NOISE * total else model_squares
            )
            noise = squares / max(count - float(determined.sum()), 1)
            # One unknown's worth of the last variance keeps a group from collapsing to nothing.
            variances = (by_group(mean.square()) + variances) / (determined + 1)
            variances = variances.minimum(1e3 * most).maximum(least)
        return math.sqrt(noise)

    def std(self, x: Any) -> Tensor:
        """Computes the standard deviation of the true function about the model's output.

        It leaves out the `noise`, and grows away from the data.

        Args:
            x: a tensor or an array of rows.

        Returns:
            A row like those of y for each of x, in a floating tensor's own dtype and place.

        Example:
            >>> x = torch.rand(50, 2)
            >>> kg.posterior(kg.GPNetwork([2, 1]), x, x[:, 0]).std(x[:3]).shape
            torch.Size([3])
        """
        with torch.device("cpu"):
            rows = checks.finite_float64("x", x)
            if rows.shape[1:] != self._x_shape:
                raise ValueError(
                    f"x must have shape (rows, {self._x_shape[0]}); got {(*rows.shape,)}"
                )
            found = rows.new_empty(len(rows), len(self._units))
            for tile, output, (features, value, remainders) in self._linearised(rows):
                within = (features @ self._root.T).square().sum(1)
                # A model that has not converged lies off the posterior's mean.
                offset = features @ self._mean - value
                found[tile, output] = within + remainders @ self._variances[1::2] + offset.square()
        found = found.sqrt().reshape(len(rows), *self._y_shape)
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        return found.to(x.dtype).to(x.device) if is_float else found


def _checked_modules(model: nn.Module) -> list[nn.Module]:
    named = [*stacked_modules(model.requires_grad_(False))]
    for name, module in named:
        is_known = any(is_plain(module, kind) for kind in (GPLinear, GPActivation, nn.Linear))
        if not is_known and any(True for _ in module.parameters()):
            raise TypeError(
                f"posterior cannot go through {name}, a {type(module).__name__}. It takes "
                f"GPLinear, GPActivation, nn.Linear and modules without parameters. {_ADVICE}"
            )
    parameters = [id(p) for _, module in named for p in module.parameters()]
    if not parameters or len(set(parameters)) < len(parameters):
        raise ValueError("posterior needs a model with parameters, which its layers do not share")
    return [module for _, module in named]


def _priors(modules: list[nn.Module], levels: list[Tensor]) -> dict[int, CurvePrior | LinearPrior]:
    """Returns the prior of each module that has parameters, by its place."""
    curved = {k: m for k, m in enumerate(modules) if isinstance(m, GPLinear | GPActivation)}
    straight = {k: m for k, m in enumerate(modules) if isinstance(m, nn.Linear)}
    curves = sum(m.control_y.numel() // m.num_points for m in curved.values())
    least = sum(m.control_y.numel() for m in curved.values()) + 2 * curves
    least += sum(m.weight.numel() + m.out_features for m in straight.values())
    if least > MOST_UNKNOWNS:
        raise ValueError(
            f"this model is too large for posterior, which takes at most {MOST_UNKNOWNS:,} "
            f"unknowns; it has {least:,}. {_ADVICE}"
        )
    size = 8 * _MATRICES * max(least, _USUAL_UNKNOWNS) ** 2
    memory.require("this posterior", size, torch.device("cpu"), _ADVICE)
    spare = max(_USUAL_UNKNOWNS - least, 0) // max(curves, 1)
    found: dict[int, CurvePrior | LinearPrior] = {}
    found |= {k: CurvePrior(m, levels[k], spare) for k, m in curved.items()}
    return found | {k: LinearPrior(m, levels[k]) for k, m in straight.items()}


def posterior(model: nn.Module, x: Any, y: Any) -> Posterior:
    """Gives error bars for a model that was trained by least squares.

    Args:
        model: a GPNetwork, a KSTNetwork or an nn.Sequential, of GPLinear, GPActivation, nn.Linear
            and modules without parameters. It may have some 600 curves of six points.
        x: the training rows, a tensor or an array ``(rows, inputs)``.
        y: their targets, ``(rows, outputs)``, or ``(rows,)`` for one output.

    Returns:
        A Posterior, with the standard deviation ``std(x)`` of the function, and y's ``noise``.

    Example:
        >>> x = 2 * torch.rand(200, 1) - 1
        >>> y, model = x**2 + 0.1 * torch.randn(200, 1), kg.GPNetwork([1, 1])
        >>> report = kg.fit(model, x, y)
        >>> inside, outside = kg.posterior(model, x, y).std(torch.tensor([[0.0], [3.0]]))
        >>> bool(outside > inside)
        True
    """
    check_model(model)
    check_whole("take the posterior of", model)
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        x, y = checks.finite_float64("x", x), checks.finite_float64("y", y)
        if x.dim() != 2 or y.dim() not in (1, 2) or not 2 <= len(x) == len(y):
            raise ValueError(
                "x must have shape (rows, inputs) and y as many rows, at least 2; "
                f"got {tuple(x.shape)} and {tuple(y.shape)}"
            )
        return Posterior(model, x, y)

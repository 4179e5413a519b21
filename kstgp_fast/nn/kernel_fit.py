"""Fits a neuron's kernel by marginal likelihood, as in the paper, with priors and bounds.

Without those, six points leave most fits flat, spiky or free of noise. The fit works on *settings*:
the logarithms of (lengthscale / spacing, alpha, noise), along a last dimension of three.
"""

import math

import torch
from torch import Tensor

from .._core import checks, formulas
from .._core.kernels import BOUNDS, FITTED, Kernel

PRIOR_LOG_SDS = (0.5, 1.0, 1.0)
STEPS = 25
_CHUNK_ELEMENTS = 1 << 19


def fit_kernel(
    control_x: Tensor, control_y: Tensor, spacing: Tensor, mean: str, kernel: Kernel = FITTED
) -> Tensor:
    """Returns the most probable (lengthscale, alpha, noise) of each group, ``(groups, 3)``.

    control_x is ``(groups, n)``, control_y ``(groups, curves, n)`` and spacing ``(groups,)``.
    """
    _, curves, points = control_y.shape
    size = max(1, _CHUNK_ELEMENTS // (points * (points + curves)))
    with torch.inference_mode(False), torch.enable_grad():
        tensors = (
            t.detach().to(formulas.solve_dtype(t), copy=True)
            for t in (control_x, control_y, spacing)
        )
        chunks = zip(*(tensor.split(size) for tensor in tensors), strict=True)
        return torch.cat([_fit(*chunk, mean=mean, kernel=kernel) for chunk in chunks])


def _fit(
    control_x: Tensor, control_y: Tensor, spacing: Tensor, *, mean: str, kernel: Kernel
) -> Tensor:
    residuals = formulas.prior_mean(control_x[:, None], control_y, mean)[2]
    # A curve that is its own prior mean, up to rounding, says nothing about the kernel.
    informative = residuals.abs().amax(-1) > 1e-6 * control_y.abs().amax(-1)
    medians = spacing.new_tensor(kernel.start).log()
    sds = spacing.new_tensor(PRIOR_LOG_SDS)
    lowest, highest = spacing.new_tensor(kernel.bounds).log().unbind(1)
    units = torch.stack([spacing, torch.ones_like(spacing), torch.ones_like(spacing)], dim=-1)

    def ascent(settings: Tensor) -> Tensor:
        settings = settings.detach().requires_grad_()
        factor = formulas.cholesky_factor(control_x, *(settings.exp() * units).unbind(-1))
        likelihood = formulas.log_likelihood(factor, residuals.mT, profile=True)
        # A group takes the mean of its curves. A sum would outweigh the priors and end on a bound.
        (grad,) = torch.autograd.grad((likelihood * informative).mean(-1).sum(), settings)
        return (grad - (settings.detach() - medians) / sds**2).nan_to_num().sign()

    # This is Rprop. torch.optim's would import Dynamo, which takes longer than building a layer.
    settings = medians.expand(len(spacing), 3)
    step, previous = torch.full_like(settings, 0.1), torch.zeros_like(settings)
    for _ in range(STEPS):
        direction = ascent(settings)
        agreement = direction * previous
        step = torch.where(agreement > 0, 1.2 * step, torch.where(agreement < 0, step / 2, step))
        previous = torch.where(agreement < 0, 0, direction)
        settings = (settings + step * previous).clamp(lowest, highest)
    return settings.exp() * units


def from_unbounded(raw: Tensor, index: int) -> Tensor:
    """Maps any real number into the bounds of SETTINGS[index], evenly in the logarithm."""
    low, high = BOUNDS[index]
    share = torch.sigmoid(raw.to(checks.compute_dtype(raw.dtype)))
    return torch.exp(math.log(low) + math.log(high / low) * share)


def to_unbounded(value: Tensor, index: int) -> Tensor:
    """Inverts from_unbounded. A value on a bound moves just inside, where it can learn."""
    low, high = BOUNDS[index]
    return torch.logit(torch.log(value / low) / math.log(high / low), eps=1e-3)

"""The model's formulas as torch operations, with no checks and no chunks.

Control points run along the last dimension, and everything before it broadcasts.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .curves import CENTRES, point_count

Elementwise = Callable[[Tensor], Tensor]


def log1p_from_log(z: Tensor) -> Tensor:
    """Serves formats without log1p, such as ONNX. The last term restores what 1 + z lost."""
    z = z.clamp(max=torch.finfo(torch.float32).max)
    rounded = 1 + z
    return torch.log(rounded) + (z - (rounded - 1)) / rounded


def kernel(
    distance: Tensor, lengthscale: Tensor, alpha: Tensor, log1p: Elementwise = torch.log1p
) -> Tensor:
    """The rational quadratic kernel, in a form that stays accurate for large alpha."""
    scaled = distance * (torch.rsqrt(2 * alpha) / lengthscale)
    # The clamp keeps alpha's gradient finite where the square overflows.
    return torch.exp(-alpha * log1p(scaled * scaled).clamp(max=1e30))


def solve_dtype(tensor: Tensor) -> torch.dtype:
    """Returns float64 where the device has it, since a float32 factor can fail at small noise."""
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def cholesky_factor(control_x: Tensor, lengthscale: Tensor, alpha: Tensor, noise: Tensor) -> Tensor:
    """The lower factor of K + noise I."""
    points = control_x.shape[-1]
    distances = control_x[..., :, None] - control_x[..., None, :]
    covariance = kernel(distances, lengthscale[..., None, None], alpha[..., None, None])
    # The floor is the size of K's own rounding. It raises the value and leaves the gradient.
    floor = 4 * points * torch.finfo(noise.dtype).eps
    noise = noise + (floor - noise.detach()).clamp(min=0)
    identity = torch.eye(points, dtype=noise.dtype, device=noise.device)
    return torch.linalg.cholesky_ex(covariance + noise[..., None, None] * identity).L


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, columns, upper=False)


def prior_mean(control_x: Tensor, control_y: Tensor, mean: str) -> tuple[Tensor, Tensor, Tensor]:
    """The mean's level at the first point, its slope, and control_y's residual about it."""
    if mean == "zero":
        zero = torch.zeros_like(control_y[..., 0])
        return zero, zero, control_y
    # Measured from the first point, coinciding points have a spread of exactly zero.
    offset = control_x - control_x[..., :1]
    mean_offset, mean_value = offset.mean(-1), control_y.mean(-1)
    deviation, centred = offset - mean_offset[..., None], control_y - mean_value[..., None]
    spread = (deviation * deviation).sum(-1)
    slope = (deviation * centred).sum(-1) / torch.where(spread > 0, spread, 1)
    return mean_value - slope * mean_offset, slope, centred - slope[..., None] * deviation


def valid_kernel(lengthscale: Tensor, alpha: Tensor, noise: Tensor) -> Tensor:
    finite = lengthscale.isfinite() & alpha.isfinite() & noise.isfinite()
    return finite & (lengthscale > 0) & (alpha > 0) & (noise >= 0)


def solve(*neurons: Tensor, mean: str, gain: float) -> Tensor:
    """Curves (curves.py) from the five parameters, all of full shape. An invalid kernel is NaN."""
    control_x, control_y, lengthscale, alpha, noise = neurons
    level, slope, residual = (gain * t for t in prior_mean(control_x, control_y, mean))
    factor = cholesky_factor(control_x, lengthscale, alpha, noise)
    whitened = whiten(factor, residual[..., None])
    weights = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)[..., 0]
    level = torch.where(valid_kernel(lengthscale, alpha, noise), level, math.nan)
    head = torch.stack([level, slope, lengthscale, alpha], dim=-1)
    fields = torch.cat([head, control_x, weights], dim=-1)
    return fields.permute(1, 2, 0).contiguous()


def evaluate(
    layout: str, x: Tensor, curves: Tensor, kernel: Callable[..., Tensor] = kernel
) -> Tensor:
    """A layer's output. For a tied layer it is the features, ``(rows, inputs, points)``."""
    points = point_count(curves)
    head, centres, weights = curves.split([CENTRES, points, points], dim=1)
    level, slope, lengthscale, alpha = head.unbind(1)
    if layout == "tied":  # An input's curves share their kernel values.
        centres, lengthscale, alpha = centres[..., :1], lengthscale[:, :1], alpha[:, :1]
    # This x broadcasts against (inputs, outputs).
    x = x.transpose(1, 2)[..., None, :] if layout == "channels" else x[..., None]
    bumps = kernel(x[..., None, :] - centres, lengthscale[:, None], alpha[:, None])
    values = level + slope * (x - centres[:, 0]) + (weights * bumps).sum(-2)
    if layout == "channels":
        return values[..., 0, :].transpose(1, 2)
    return values if layout == "tied" else values.sum(1)


def curve_derivatives(x: Tensor, curves: Tensor, order: int) -> Tensor:
    """Every curve's derivative of order 1 or above, as ``(inputs, outputs, rows)``.

    x broadcasts against that shape. With the rows last, torch's loops stay long in a narrow layer.
    csrc/math/derivatives.h has the recurrence.
    """
    points = point_count(curves)
    head, centres, weights = curves[..., None].split([CENTRES, points, points], dim=1)
    level, slope, lengthscale, alpha = head.split(1, dim=1)
    scale = torch.rsqrt(2 * alpha) / lengthscale
    scaled = (x[:, None] - centres) * scale
    log = torch.log1p(scaled * scaled).clamp(max=1e30)
    lower, upper = torch.zeros_like(level), torch.exp(-alpha * log)
    damping = -scale * torch.exp(-log)
    pull = damping * scaled
    for m in range(order):
        following = 2 * (alpha + m) * pull * upper
        if m:
            following = following + m * (2 * alpha + m - 1) * scale * damping * lower
        lower, upper = upper, following
    # A broken neuron is marked by a level of NaN, which its derivatives must show too.
    line = 0 * level + slope if order == 1 else 0 * level
    return line[:, 0] + (weights * upper).sum(1)


def log_likelihood(factor: Tensor, residuals: Tensor, *, profile: bool) -> Tensor:
    """The log marginal likelihood of each column of residuals (..., points, curves).

    The signal variance is 1, or with `profile` each column's most likely one.
    """
    points = factor.shape[-1]
    fit = whiten(factor, residuals).square().sum(-2)
    if profile:
        fit = points * (1 + torch.log(fit.clamp(min=torch.finfo(fit.dtype).tiny) / points))
    half_log_determinant = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    return -0.5 * (fit + points * math.log(2 * math.pi)) - half_log_determinant


def posterior_variance(
    x: Tensor, control_x: Tensor, lengthscale: Tensor, alpha: Tensor, whitening: Tensor
) -> Tensor:
    """The variance at x, where `whitening` is the inverse of the Cholesky factor."""
    values = kernel(x[..., None] - control_x, lengthscale[..., None], alpha[..., None])
    explained = (whitening * values[..., None, :]).sum(-1).square().sum(-1)
    return (1 - explained).clamp(min=0)

"""A neuron as a Gaussian process: its likelihood and its posterior variance."""

import torch
from torch import Tensor

from . import checks, formulas
from .chunking import Formula, Tensors
from .curves import MEANS
from .kernels import SETTINGS


def _batch_shape(names: tuple[str, ...], shapes: list[torch.Size]) -> torch.Size:
    # Not torch.broadcast_shapes, which imports SymPy.
    try:
        return torch.broadcast_tensors(*(torch.empty(s, device="meta") for s in shapes))[0].shape
    except RuntimeError:
        found = ", ".join(f"{n} {tuple(s)}" for n, s in zip(names, shapes, strict=True))
        raise ValueError(f"the neurons' dimensions must broadcast; got {found}") from None


def _points(name: str, tensor: Tensor) -> int:
    points = tensor.shape[-1] if tensor.dim() else 0
    checks.point_limit(name, points)
    return points


def _kernel(lengthscale: Tensor, alpha: Tensor | float, noise: Tensor) -> tuple[Tensor, ...]:
    checks.float_tensor("lengthscale", lengthscale)
    given = checks.alpha_tensor(alpha)
    return lengthscale, lengthscale.new_ones(()) if given is None else given, noise


def _flattened(tensor: Tensor, batch: torch.Size, *points: int) -> Tensor:
    wide = tensor.to(checks.compute_dtype(tensor.dtype))  # A broadcast's gradient is a sum.
    return wide.expand((*batch, *points)).reshape(batch.numel(), *points)


def log_marginal_likelihood(
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor | float,
    noise: Tensor,
    *,
    mean: str = "zero",
    profile: bool = False,
) -> Tensor:
    """Computes each neuron's log marginal likelihood of its control values.

    Args:
        control_x, control_y: ``(..., n)``.
        lengthscale, alpha, noise: ``(...)``. The leading dimensions of all five broadcast.
            As in `gp_linear`, alpha may be the number 1.
        mean: with ``"linear"``, the likelihood is that of the residuals about the line.
        profile: take each neuron's most likely signal variance, and not 1.

    Returns:
        ``(...)``, in control_y's dtype.

    Example:
        >>> F.log_marginal_likelihood(*kg.GPLinear(5, 3).curve_parameters()).shape
        torch.Size([3, 5])
    """
    checks.option("mean", mean, MEANS)
    names = ("control_y", "control_x", *SETTINGS)
    kernel = _kernel(lengthscale, alpha, noise)
    checks.matching(names, (control_y, control_x, *kernel))
    points = _points("control_y", control_y)
    if control_x.shape[-1:] != (points,):
        raise ValueError(f"control_x must have {points} points; got {tuple(control_x.shape)}")
    batch = _batch_shape(
        names, [control_y.shape[:-1], control_x.shape[:-1], *(t.shape for t in kernel)]
    )
    checks.readable_kernel_values(*kernel)

    def likelihood(*tensors: Tensor) -> Tensors:
        positions, values, *settings = (t.to(formulas.solve_dtype(t)) for t in tensors)
        residual = formulas.prior_mean(positions, values, mean)[2]
        factor = formulas.cholesky_factor(positions, *settings)
        return (formulas.log_likelihood(factor, residual[..., None], profile=profile)[..., 0],)

    formula = Formula(likelihood, ("b.", "b.", "b", "b", "b"), ("b",), 2 * points * points)
    controls = (_flattened(t, batch, points) for t in (control_x, control_y))
    (result,) = formula(*controls, *(_flattened(t, batch) for t in kernel))
    return result.view(batch).to(control_y.dtype)


def posterior_variance(
    x: Tensor, control_x: Tensor, lengthscale: Tensor, alpha: Tensor | float, noise: Tensor
) -> Tensor:
    """Computes the curves' posterior variance at x, without the noise.

    The value says how far x is from the control points, not how uncertain a trained model is.

    Args:
        x: broadcasts against the neurons' dimensions. For a layer's, pass ``x[:, None, :]``.
        control_x: ``(..., n)``.
        lengthscale, alpha, noise: ``(...)``. As in `gp_linear`, alpha may be the number 1.

    Returns:
        The variance as a share of the signal variance, in the broadcast shape.

    Example:
        >>> control_x, _, *kernel = kg.GPLinear(5, 3, tied=False).curve_parameters()
        >>> F.posterior_variance(torch.rand(8, 1, 5), control_x, *kernel).shape
        torch.Size([8, 3, 5])
    """
    names = ("x", "control_x", *SETTINGS)
    kernel = _kernel(lengthscale, alpha, noise)
    checks.matching(names, (x, control_x, *kernel))
    points = _points("control_x", control_x)
    shapes = [x.shape, control_x.shape[:-1], *(t.shape for t in kernel)]
    shape = _batch_shape(names, shapes)
    batch = shape[len(shape) - max(map(len, shapes[1:])) :]
    checks.readable_kernel_values(*kernel)

    def variance(*tensors: Tensor) -> Tensors:
        at, positions, *settings = (t.to(formulas.solve_dtype(t)) for t in tensors)
        factor = formulas.cholesky_factor(positions, *settings)
        whitening = formulas.whiten(factor, torch.eye(points, dtype=at.dtype, device=at.device))
        return (formulas.posterior_variance(at, positions, settings[0], settings[1], whitening),)

    formula = Formula(variance, ("rb", "b.", "b", "b", "b"), ("rb",), 2 * points * points)
    rows = x.expand(shape).reshape(shape[: len(shape) - len(batch)].numel(), batch.numel())
    (result,) = formula(
        rows, _flattened(control_x, batch, points), *(_flattened(t, batch) for t in kernel)
    )
    return result.reshape(shape).to(x.dtype)

"""The layers as functions of tensors. docs/interface.md is the reference."""

from torch import Tensor

from ._core import checks
from ._core.statistics import log_marginal_likelihood, posterior_variance
from ._ops import calls
from ._ops.features import FeatureOptions
from ._ops.layer import LayerOptions
from .backends.base import MethodChoice

__all__ = [
    "choose_method",
    "gp_activation",
    "gp_features",
    "gp_linear",
    "log_marginal_likelihood",
    "posterior_variance",
]


def gp_linear(
    x: Tensor,
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor | float,
    noise: Tensor,
    *,
    mean: str = "zero",
    method: str = "auto",
) -> Tensor:
    """Applies a curve to each (output, input) pair and sums over the inputs.

    Where control_x and the three kernel tensors all have size 1 along O, the layer is *tied*. It
    then runs as n features for each input and a matrix product, whatever the method.

    Args:
        x: ``(..., I)``.
        control_x: broadcasts to ``(O, I, n)``.
        control_y: ``(O, I, n)``, with n from 1 to 64.
        lengthscale: positive; broadcasts to ``(O, I)``.
        alpha: positive; broadcasts to ``(O, I)``. The number 1 selects the Cauchy kernel.
        noise: the noise variance over the signal variance; broadcasts to ``(O, I)``.
        mean: the prior mean, ``"zero"`` or ``"linear"`` (the control points' least-squares line).
        method: ``"exact"``, ``"table"`` or ``"auto"``. docs/numerics.md has their tolerances.

    Returns:
        ``(..., O)``, in x's dtype or in autocast's.

    Example:
        >>> control_x, control_y = torch.linspace(-1, 1, 6), torch.randn(3, 5, 6)
        >>> kernel = torch.tensor([0.5, 1.0, 0.01])
        >>> F.gp_linear(torch.rand(8, 5), control_x, control_y, *kernel).shape
        torch.Size([8, 3])
    """
    parameters = (control_x, control_y, lengthscale, checks.alpha_tensor(alpha), noise)
    return calls.layer(x, parameters, None, LayerOptions(mean, method, 1.0))


def gp_features(
    x: Tensor,
    control_x: Tensor,
    lengthscale: Tensor,
    alpha: Tensor | float,
    noise: Tensor,
    *,
    mean: str = "zero",
    order: int = 0,
) -> Tensor:
    """Evaluates each input's cardinal curves, whose control values are the rows of the identity.

    A curve is linear in its control values, so a tied layer is these features times control_y.

    Args:
        x: ``(..., I)``.
        control_x: broadcasts to ``(I, n)``, or to a tied layer's ``(1, I, n)``.
        lengthscale, alpha, noise: as in `gp_linear`; each broadcasts to ``(I,)`` or ``(1, I)``.
        mean: as in `gp_linear`. With ``"linear"``, an input's features add up to 1.
        order: which derivative in x to take, from 0 to 16.

    Returns:
        ``(..., I, n)``, in x's dtype or in autocast's.

    Example:
        >>> control_x, kernel = torch.linspace(-1, 1, 6), torch.tensor([0.5, 1.0, 0.01])
        >>> F.gp_features(torch.rand(8, 5), control_x, *kernel, order=1).shape
        torch.Size([8, 5, 6])
    """
    parameters = (control_x, lengthscale, checks.alpha_tensor(alpha), noise)
    options = FeatureOptions(mean, checks.integer("order", order, 0))
    return calls.features(x, parameters, options)


def choose_method(
    x: Tensor,
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor | float,
    noise: Tensor,
    *,
    mean: str = "zero",
    method: str = "auto",
) -> MethodChoice:
    """Says what `gp_linear` does with these arguments on the current backend, and why.

    Args:
        x, control_x, control_y, lengthscale, alpha, noise, mean, method: as in `gp_linear`.

    Returns:
        The choice, with its ``method`` and ``reason``.

    Example:
        >>> F.choose_method(torch.rand(8, 5), *kg.GPLinear(5, 3).curve_parameters()).method
        'tied'
    """
    parameters = (control_x, control_y, lengthscale, checks.alpha_tensor(alpha), noise)
    return calls.choose_method(x, parameters, LayerOptions(mean, method, 1.0))


def gp_activation(
    x: Tensor,
    control_x: Tensor,
    control_y: Tensor,
    lengthscale: Tensor,
    alpha: Tensor | float,
    noise: Tensor,
    *,
    mean: str = "zero",
    dim: int = -1,
    base: str | None = None,
) -> Tensor:
    """Applies one curve to each channel of x.

    Args:
        x: any shape, with C channels along `dim`.
        control_x: broadcasts to ``(C, n)``.
        control_y: ``(C, n)``, with n from 1 to 64.
        lengthscale, alpha, noise: as in `gp_linear`; each broadcasts to ``(C,)``.
        mean: as in `gp_linear`.
        dim: the dimension of the channels.
        base: a fixed function that is added to the curves, as in GPActivation.

    Returns:
        A tensor of x's shape and dtype. It is channels-last if x is.

    Example:
        >>> control_x, control_y = torch.linspace(-1, 1, 6), torch.randn(4, 6)
        >>> kernel = torch.tensor([0.5, 1.0, 0.01])
        >>> F.gp_activation(torch.rand(2, 4, 9), control_x, control_y, *kernel, dim=1).shape
        torch.Size([2, 4, 9])
    """
    dim = checks.integer("dim", dim, None)
    options = LayerOptions(mean, "exact", 1.0, dim, base="none" if base is None else base)
    parameters = (control_x, control_y, lengthscale, checks.alpha_tensor(alpha), noise)
    return calls.layer(x, parameters, None, options)

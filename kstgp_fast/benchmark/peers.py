"""Other ways to compute a layer of curves, each with as many basis functions as we have points."""

import itertools

import torch
from torch import Tensor, nn

from .._core import formulas
from ..nn.linear import GPLinear
from .cases import KERNEL_SIZE
from .plain import plain_layer


class GaussianBasis(nn.Module):
    """FastKAN's method at its leanest: no layer norm and no second, linear branch."""

    centres: Tensor

    def __init__(self, inputs: int, outputs: int, points: int) -> None:
        super().__init__()
        self.sharpness = max(points - 1, 1) / 2
        self.register_buffer("centres", torch.linspace(-1, 1, points) * self.sharpness)
        self.linear = nn.Linear(inputs * points, outputs)

    def forward(self, x: Tensor) -> Tensor:
        distances = (x * self.sharpness)[..., None] - self.centres
        return self.linear(torch.exp(-(distances**2)).flatten(-2))


class GaussianConvolution(nn.Module):
    """The Gaussian basis of each pixel as further channels, and then an ordinary convolution."""

    centres: Tensor

    def __init__(self, inputs: int, outputs: int, points: int) -> None:
        super().__init__()
        self.sharpness = max(points - 1, 1) / 2
        centres = torch.linspace(-1, 1, points) * self.sharpness
        self.register_buffer("centres", centres[:, None, None])
        self.conv = nn.Conv2d(inputs * points, outputs, KERNEL_SIZE, padding=KERNEL_SIZE // 2)

    def forward(self, x: Tensor) -> Tensor:
        distances = (x * self.sharpness)[:, :, None] - self.centres
        return self.conv(torch.exp(-(distances**2)).flatten(1, 2))


class PlainFormulas(nn.Module):
    """Our model, in ordinary torch."""

    def __init__(self, layer: GPLinear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return plain_layer(self.layer, x)


class GPyTorchLayer(nn.Module):
    """Our model, as one batch of GPyTorch kernels and solves."""

    def __init__(self, layer: GPLinear) -> None:
        import gpytorch

        super().__init__()
        self.layer = layer
        self.kernel = gpytorch.kernels.RQKernel(batch_shape=layer.alpha.shape)
        self.kernel.lengthscale = layer.lengthscale[..., None, None]
        self.kernel.alpha = layer.curve_parameters().alpha[..., None]
        self.kernel.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        level, slope, residual = formulas.prior_mean(layer.control_x, layer.control_y, layer.mean)
        points = layer.control_x[..., None]
        matrix = self.kernel(points).add_diagonal(layer.noise[..., None].expand_as(residual))
        rows = x.T[..., None].expand(len(points), -1, -1, -1)
        bumps = (self.kernel(rows, points) @ matrix.solve(residual[..., None])).sum((1, 3)).T
        lines = x @ slope.T + (level - slope * layer.control_x[..., 0]).sum(-1)
        return layer.gain * (bumps + lines) + layer.bias


class PyKan(nn.Module):
    def __init__(self, inputs: int, outputs: int, points: int) -> None:
        from kan.KANLayer import KANLayer

        super().__init__()
        self.layer = KANLayer(inputs, outputs, num=max(points - 3, 1), k=3, save_plot_data=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


def inkan_layer(inputs: int, outputs: int, points: int) -> nn.Module:
    """With its defaults, which compile its basis functions."""
    from inkan import KANLayer

    return KANLayer(inputs, outputs, grid_size=max(points - 3, 1))


def kanditioned_layer(inputs: int, outputs: int, points: int) -> nn.Module:
    """Its basis is the linear B-spline: a curve is straight between evenly spaced points.

    So it reads two values for each pair, and its curves have kinks where the others are smooth.
    Of its three implementations, the default raises in 1.0.4, and this is the faster of the rest.
    """
    from KANditioned import KANLayer

    return KANLayer(inputs, outputs, "random_normal", max(points, 2), 2.0, impl="embedding_bag")


class _Sine(nn.Module):
    def __init__(self, frequency: float) -> None:
        super().__init__()
        self.frequency = frequency

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.frequency * x)


def siren(*widths: int, frequency: float = 10.0) -> nn.Module:
    """An MLP of sines, with the initialisation of Sitzmann and others' SIREN.

    `frequency` is the first layer's. Their 30 is for images, and equations do better with less.
    """
    modules: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layer, bound = nn.Linear(inputs, outputs), (6 / inputs) ** 0.5 if modules else 1 / inputs
        nn.init.uniform_(layer.weight, -bound, bound)
        modules += [layer, _Sine(1.0 if modules else frequency)]
    return nn.Sequential(*modules[:-1])

"""The model's formulas, written directly and sharing no code with the package."""

import torch

NAMES = ("x", "control_x", "control_y", "lengthscale", "alpha", "noise")


def rational_quadratic(a, b, lengthscale, alpha):
    # Not a power of 1 + z, whose rounding would swamp the gradient of a large alpha.
    return torch.exp(-alpha * torch.log1p((a - b) ** 2 / (2 * alpha * lengthscale**2)))


def curves(x, control_x, control_y, lengthscale, alpha, noise, mean):
    """Every neuron at x, which broadcasts against the neurons' dimensions."""
    control_x = control_x.expand_as(control_y)
    lengthscale, alpha, noise = lengthscale[..., None], alpha[..., None], noise[..., None]
    x = x[..., None]
    at_x = at_points = 0
    if mean == "linear":
        middle, level = control_x.mean(-1, keepdim=True), control_y.mean(-1, keepdim=True)
        coincide = (control_x == control_x[..., :1]).all(-1, keepdim=True)
        spread = torch.where(coincide, 1, ((control_x - middle) ** 2).sum(-1, keepdim=True))
        slope = ((control_x - middle) * (control_y - level)).sum(-1, keepdim=True) / spread
        slope = torch.where(coincide, 0, slope)
        at_x, at_points = level + slope * (x - middle), level + slope * (control_x - middle)
    matrix = rational_quadratic(
        control_x[..., :, None], control_x[..., None, :], lengthscale[..., None], alpha[..., None]
    )
    matrix = matrix + noise[..., None] * torch.eye(control_y.shape[-1], dtype=x.dtype)
    # Not linalg.solve: its forward-mode derivative drops a term when nested.
    weights = (torch.linalg.inv(matrix) @ (control_y - at_points)[..., None])[..., 0]
    terms = weights * rational_quadratic(x, control_x, lengthscale, alpha)
    return (at_x + terms.sum(-1, keepdim=True))[..., 0]


def gp_linear(x, *parameters, mean="zero"):
    return curves(x[..., None, :], *parameters, mean).sum(-1)


BASES = {
    "identity": lambda x: x,
    "relu": lambda x: x * (x > 0),
    "gelu": lambda x: x * torch.erfc(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + torch.tanh(x / 2)) / 2,
    "tanh": torch.tanh,
}


def gp_activation(x, *parameters, mean="zero", dim=-1, base=None):
    y = curves(x.movedim(dim, -1), *parameters, mean).movedim(-1, dim)
    return y if base is None else y + BASES[base](x)


def error(got, want):
    """norm(got - want) / norm(want). An all-zero `want` is compared absolutely."""
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / (want.norm() or 1))

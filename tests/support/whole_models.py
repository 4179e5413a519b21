"""Small models, and the checks against the formulas that both GPU backends' stand-ins share."""

import copy

import torch

from . import own_points
from .layers import ByFormula, assert_all_close, roughened, step

MODELS = {
    "linear": (lambda: own_points.GPLinear(3, 2, method="exact"), (20, 3)),
    "tied": (lambda: own_points.GPLinear(3, 2, tied=True), (20, 3)),
    "activation": (lambda: own_points.GPActivation(3, dim=1), (2, 3, 5)),
    "convolution": (lambda: own_points.GPConv2d(2, 2, 2, padding=1), (2, 2, 3, 4)),
    "grouped convolution": (
        lambda: own_points.GPConv2d(2, 4, 2, padding=1, groups=2),
        (2, 2, 3, 4),
    ),
    "tied convolution": (lambda: own_points.GPConv1d(2, 3, 3, stride=2, tied=True), (2, 2, 11)),
    "table convolution": (
        lambda: own_points.GPConv1d(1, 2, 3, padding=1, method="table"),
        (2, 1, 12),
    ),
}


def problem(kind):
    """A model, its input, and the float64 formulas' output and gradients, x's first."""
    build, shape = MODELS[kind]
    model, x = roughened(build()), 2 * torch.rand(shape) - 1
    return model, x, step(ByFormula(copy.deepcopy(model).double()), x.double())


def compiled(model):
    """Traced as for any compiler. Inductor would take seconds to call the same operators."""
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def assert_step(model, x, want, call=None):
    got = step(model, x, call)
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)

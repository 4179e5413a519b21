"""An activation's fixed base, on every backend."""

import functools
from unittest import mock

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast import functional as F
from kstgp_fast._core import bases

from ..support import oracle
from ..support.contract import assert_close, inputs, neurons
from ..support.layers import ByFormula, assert_all_close, roughened, step


@pytest.mark.parametrize("base", oracle.BASES)
def test_a_new_layer_is_its_base_at_every_input(route, base):
    sizes = torch.cat([torch.logspace(-20, 30, 26), torch.linspace(0, 15, 70)])
    for dtype, limit in ((torch.float32, 1e-6), (torch.float64, 1e-14)):
        layer = kg.GPActivation(2, 2, base=base, kernel="cauchy", device=route.device, dtype=dtype)
        x = torch.stack([sizes, -sizes], 1).to(route.device, dtype).requires_grad_()
        exact = x.detach().cpu().double().requires_grad_()
        want = oracle.BASES[base](exact)
        # Only the reference backend may use the formulas.
        formulas = bases.FUNCTIONS if route.name == "reference" else {}
        with mock.patch.object(bases, "FUNCTIONS", formulas):
            got = layer(x)
            slope = torch.autograd.grad(got.sum(), x)[0]
        scale = want.abs().maximum(exact.abs().clamp(max=1))
        assert ((got.cpu() - want).abs() <= limit * scale).all()
        assert (slope.cpu() - torch.autograd.grad(want.sum(), exact)[0]).abs().max() < 2 * limit


@pytest.mark.parametrize(("shape", "points"), [((70, 19, 1), 6), ((3, 2, 37), 13)])
def test_the_base_is_added_once_in_every_layout(route, shape, points):
    options = {"mean": "linear", "dim": 1, "base": "silu"}
    tensors = [3 * inputs(*shape), *neurons(shape[1:2], points)]
    functions = (functools.partial(f, **options) for f in (F.gp_activation, oracle.gp_activation))
    assert_close(*functions, tensors, torch.float32, route.device, hard=points > 8)


@pytest.mark.parametrize(
    ("base", "values", "slopes"),
    [("tanh", [-1, 1], [0, 0]), ("relu", [0, torch.inf], [0, 1]), ("silu", [0, torch.inf], [0, 1])],
)
@pytest.mark.parametrize(("kernel", "points"), [("cauchy", 6), ("fitted", 13)])
def test_at_infinity_a_trained_layer_is_its_base(route, base, values, slopes, kernel, points):
    """The masked elements must not reach the curves' gradients either."""
    layer = roughened(kg.GPActivation(1, points, base=base, kernel=kernel, device=route.device))
    x = torch.tensor([-torch.inf, torch.inf, 0.5, -2], device=route.device, requires_grad=True)
    y, ones = layer(x), torch.ones_like(x)
    grad_x, *grads = torch.autograd.grad(y, [x, *layer.parameters()], ones)
    # The reference has torch's own SiLU, which is NaN at minus infinity.
    ends = y[:2].nan_to_num(0, torch.inf) if (route.name, base) == ("reference", "silu") else y[:2]
    assert ends.tolist() == pytest.approx(values, abs=1e-20)
    assert grad_x[:2].tolist() == pytest.approx(slopes, abs=1e-20)
    finite = ByFormula(layer)(x[2:].cpu().double())
    want = [finite, *torch.autograd.grad(finite.sum(), layer.parameters())]
    assert_all_close([y[2:], *grads], want, 5e-4)


def test_a_nan_spoils_its_own_element_alone(route):
    x = torch.randn(4, 3, device=route.device, dtype=torch.bfloat16)
    x[1, 2] = torch.nan
    y = kg.GPActivation(3, base="relu", device=route.device)(x)
    torch.testing.assert_close(y, x.relu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("base", oracle.BASES)
def test_second_derivatives_and_frozen_layers_have_the_base(base):
    layer = roughened(kg.GPActivation(3, base=base, dtype=torch.float64))
    x = 3 * torch.randn(20, 3, dtype=torch.float64)

    def slopes(model):
        return lambda x: torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    assert_all_close(step(layer, x, slopes(layer)), step(layer, x, slopes(ByFormula(layer))), 1e-9)
    frozen, want = kg.freeze(layer), step(ByFormula(layer), x)[:2]
    assert_all_close(step(frozen, x), want, 1e-9)
    assert_all_close([torch.export.export(frozen, (x,)).module()(x)], want[:1], 1e-9)

"""Layers differentiated to the fourth order, on every backend's own kernels."""

import contextlib
import functools

import pytest
import torch
from torch import func

from kstgp_fast import functional as F
from kstgp_fast._core.curves import MAX_ORDER
from kstgp_fast.backends import backend_for

from ..support import oracle, own_points
from ..support.contract import inputs, neurons, with_kernel
from ..support.layers import ByFormula, only_on_kernels, roughened
from ..support.orders import assert_orders_hold, derivatives

each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
LAYOUTS = {
    "summed": (F.gp_linear, oracle.gp_linear, lambda: neurons((5, 3))),
    "tied": (F.gp_linear, oracle.gp_linear, lambda: neurons((5, 3), tied=True)),
    "activation": (F.gp_activation, oracle.gp_activation, lambda: neurons((3,))),
}


def problem(layout, kernel, rows=21):
    function, formula, parameters = LAYOUTS[layout]
    tensors = [inputs(rows, 3), *parameters()]
    function, tensors, _ = with_kernel(kernel, function, tensors, {})
    return *(functools.partial(each, mean="linear") for each in (function, formula)), tensors


@pytest.mark.parametrize(
    ("layout", "kernel", "dtype"),
    [
        ("summed", "cauchy", torch.float32),
        ("tied", "fitted", torch.float32),
        ("activation", "cauchy", torch.float64),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("summed", "fitted", torch.float32),
                ("summed", "fitted", torch.float64),
                ("tied", "cauchy", torch.float64),
                ("activation", "fitted", torch.float32),
            ]
        ),
    ],
)
def test_orders_one_to_four_and_their_gradients(route, layout, kernel, dtype):
    function, formula, tensors = problem(layout, kernel)
    is_formulas = route.name == "reference"
    with contextlib.nullcontext() if is_formulas else only_on_kernels(route.device):
        got = derivatives(function, tensors, dtype, route.device)
    assert_orders_hold(got, formula, tensors)


@each_kernel
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck_and_gradgradcheck(layout, kernel):
    function, _, tensors = problem(layout, kernel, rows=3)
    x, control_x, control_y, *settings = (t.double() for t in tensors)
    leaves = [t.requires_grad_() for t in (x, control_x, control_y)]

    def layer(*own):
        return function(*own, *settings)

    def slope(x, *points):
        return torch.autograd.grad(layer(x, *points).sin().sum(), x, create_graph=True)[0]

    with only_on_kernels():
        options = {"fast_mode": True, "check_batched_grad": False}
        assert torch.autograd.gradcheck(layer, leaves, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(layer, leaves, check_fwd_over_rev=True, **options)
        assert torch.autograd.gradgradcheck(slope, leaves, **options)


def laplacian_gradients(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    points = [p for name, p in model.named_parameters() if "control" in name]
    return [slope, bend, *torch.autograd.grad(bend.sum(), points)]


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_sixteen_bits_only_round(how):
    layer, x = roughened(own_points.GPLinear(3, 4)).bfloat16(), inputs(40, 3).bfloat16()
    want = laplacian_gradients(ByFormula(layer.float()), x.float())
    if how == "bfloat16":
        layer = layer.bfloat16()
    with only_on_kernels(), torch.autocast("cpu", enabled=how == "autocast"):
        got = laplacian_gradients(layer, x if how == "bfloat16" else x.float())
    assert max(map(oracle.error, got, want)) < 2**-7


@pytest.mark.parametrize("tied", [False, True])
def test_no_rows(tied):
    found = laplacian_gradients(own_points.GPLinear(3, 4, tied=tied), torch.empty(0, 3))
    assert found[1].shape == (0, 3)
    assert not any(grad.any() for grad in found[2:])
    assert func.vmap(own_points.GPLinear(3, 4, tied=tied))(torch.empty(0, 3)).shape == (0, 4)


def test_the_inner_passes_of_a_laplacian_skip_the_parameters(monkeypatch):
    layer, x = own_points.GPLinear(3, 4), inputs(40, 3).requires_grad_()
    backend, asked = backend_for(x.device), []
    step = backend.evaluate_backward
    monkeypatch.setattr(backend, "evaluate_backward", lambda *a: asked.append(a[4]) or step(*a))
    (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    torch.autograd.grad(slope.sum(), x, create_graph=True)
    assert [(each.x, each.curves) for each in asked] == [(True, False)] * 2


def test_nothing_of_rows_times_neurons_is_saved():
    layer, x, sizes = own_points.GPLinear(40, 40), inputs(2000, 40), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        laplacian_gradients(layer, x)
    assert max(sizes) <= 4 * x.nbytes


def test_an_order_beyond_the_limit_is_named():
    x = inputs(2, 1).double().requires_grad_()
    value = own_points.GPActivation(1, dtype=x.dtype).requires_grad_(False)(x)
    for _ in range(MAX_ORDER):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="the order of a derivative"):
        torch.autograd.grad(value.sum(), x, create_graph=True)

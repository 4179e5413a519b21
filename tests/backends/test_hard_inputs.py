"""Degenerate neurons, extreme values and awkward layouts, on every route."""

import functools
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kstgp_fast as kg
from kstgp_fast import functional as F

from ..support import oracle
from ..support.contract import (
    TOLERANCES,
    assert_activation,
    assert_close,
    assert_linear,
    inputs,
    neurons,
    results,
    with_alpha,
)

each_method = pytest.mark.parametrize("method", ["exact", "table"])
LAYOUTS = ["exact", "table", "tied", "channels"]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_layout_and_kernel = pytest.mark.parametrize(
    "layout", [*LAYOUTS, *(f"cauchy {layout}" for layout in LAYOUTS)]
)


def problem(layout, rows, width, **settings):
    """A function, its formula and its tensors, with as many outputs as inputs."""
    if layout.startswith("cauchy "):
        function, formula, tensors = problem(layout.split()[1], rows, width, **settings)
        return with_alpha(lambda _: 1, function), with_alpha(torch.ones_like, formula), tensors
    if layout == "channels":
        pair = F.gp_activation, oracle.gp_activation
        return *pair, [inputs(rows, width), *neurons((width,), **settings)]
    function = functools.partial(F.gp_linear, method="table" if layout == "table" else "exact")
    parameters = neurons((width, width), tied=layout == "tied", **settings)
    return function, oracle.gp_linear, [inputs(rows, width), *parameters]


@pytest.mark.parametrize("leading", [(), (0,), (2, 3, 7), (3, 0)])
@pytest.mark.parametrize(("width", "outputs"), [(1, 5), (5, 1), (197, 2), (2, 197)])
@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
def test_leading_shapes(route, leading, width, outputs, tied):
    assert_linear(route, [inputs(*leading, width), *neurons((outputs, width), tied=tied)])


@pytest.mark.parametrize("shape", [(0, 4), (2, 4, 0)])
def test_empty_activation(route, shape):
    assert_activation(route, [inputs(*shape), *neurons((4,))], dim=1)


@pytest.mark.parametrize("batch", [(0, 3), (3, 0)])
def test_no_neurons(route, batch):
    assert_linear(route, [inputs(40, batch[1]), *neurons(batch)], method="table")


DEGENERATE_POINTS = {
    "equal": [-1, -0.5, 0.25, 0.25, 0.5, 1],
    "close": [-1, -0.5, 0.25, 0.25 + 1e-7, 0.5, 1],
    "crossed": [-1, 0.5, 0.25, -0.3, 1, 0.7],
    "all equal": [0.3] * 6,
    "all close": [0.25 + 1e-7 * k for k in range(6)],
}


@pytest.mark.slow
@each_method
@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("noise", [1e-6, 0])
@pytest.mark.parametrize("points", DEGENERATE_POINTS)
def test_degenerate_neuron_stays_finite_and_alone(route, points, noise, mean, method):
    tensors = [inputs(40, 2), *neurons((3, 2))]
    function = functools.partial(F.gp_linear, mean=mean, method=method)
    tensors[0][0, 0] = DEGENERATE_POINTS[points][2]
    healthy = results(function, tensors, torch.float32, route.device)
    tensors[1][0, 0] = torch.tensor(DEGENERATE_POINTS[points])
    tensors[5][0, 0] = noise
    got = results(function, tensors, torch.float32, route.device)
    assert all(value.isfinite().all() for value in got.values())
    # A table's spacing follows all of an input's neurons; the exact kernel keeps the very bits.
    value_limit, gradient_limit, _ = TOLERANCES[torch.float32] if method == "table" else (0, 0, 0)
    assert oracle.error(got["y"][:, 1:], healthy["y"][:, 1:]) <= value_limit
    assert oracle.error(got["control_x"][1:], healthy["control_x"][1:]) <= gradient_limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.slow
def test_singular_system_of_64_points_stays_finite(route, dtype):
    tensors = [inputs(5, 2), *neurons((3, 2), 64, lengthscale=(30, 60))]
    tensors[5].zero_()
    got = results(F.gp_linear, tensors, dtype, route.device)
    assert all(value.isfinite().all() for value in got.values())


@pytest.mark.parametrize("points", ["equal", "close", "crossed", "all equal"])
def test_degenerate_points_are_right_at_ordinary_noise(route, points):
    tensors = [inputs(40, 2), *neurons((3, 2))]
    tensors[1][:] = torch.tensor(DEGENERATE_POINTS[points])
    # At coinciding points the line's slope has no derivative, and K has none to give.
    wanted = ("x", "control_y") if points == "all equal" else oracle.NAMES
    assert_linear(route, tensors, wanted=wanted, hard=points == "all equal")


@each_layout
@pytest.mark.parametrize("alpha", [0.01, 1, 1e4, 1e8])
def test_extreme_alpha(route, alpha, layout):
    function, formula, tensors = problem(layout, 64, 3, alpha=(alpha, alpha))
    assert_close(function, formula, tensors, torch.float32, route.device)


def test_huge_alpha_is_the_gaussian_kernel(route):
    x, one = torch.linspace(-3, 3, 50, device=route.device), torch.ones(1, device=route.device)
    y = F.gp_activation(x[:, None], 0 * one, one[None], 0.7 * one, 1e8 * one, 0 * one)
    assert oracle.error(y[:, 0], torch.exp(-0.5 * (x / 0.7) ** 2)) < 1e-6


@each_layout_and_kernel
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_input_stays_in_its_row(route, bad, layout):
    function, formula, tensors = problem(layout, 100, 9)
    want = results(formula, tensors, torch.float64, wanted=("x",))
    tensors[0][17, 2] = bad
    got = results(function, tensors, torch.float32, route.device, wanted=("x",))
    others = torch.arange(100) != 17
    assert not got["y"][17].isfinite().all()
    assert oracle.error(got["y"].cpu()[others], want["y"][others]) < 2e-5
    assert oracle.error(got["x"].cpu()[others], want["x"][others]) < 2e-4


@each_layout_and_kernel
def test_non_finite_gradient_stays_in_its_row(route, layout):
    function, _, tensors = problem(layout, 100, 9)
    grad = torch.ones(100, 9)
    grad[17, 2] = math.nan
    got = results(function, tensors, torch.float32, route.device, grad=grad)
    assert got["x"].isnan().any(1).nonzero().flatten().tolist() == [17]


@each_layout_and_kernel
@pytest.mark.parametrize("size", [1e4, 1e18, 1e30])
def test_huge_inputs(route, size, layout):
    function, formula, tensors = problem(layout, 64, 3, alpha=(1, 5))
    tensors[0][::7] *= size
    got = results(function, tensors, torch.float32, route.device)
    assert all(value.isfinite().all() for value in got.values())
    assert oracle.error(got["y"], formula(*(t.double() for t in tensors))) < 2e-5


@each_layout_and_kernel
def test_domain_far_from_zero(route, layout):
    function, formula, tensors = problem(layout, 200, 3)
    tensors[0] += 1000
    tensors[1] += 1000
    got = results(functools.partial(function, mean="linear"), tensors, torch.float32, route.device)
    want = results(functools.partial(formula, mean="linear"), tensors, torch.float64)
    assert oracle.error(got["y"], want["y"]) < 2e-5
    assert oracle.error(got["control_x"], want["control_x"]) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*LAYOUTS, "cauchy exact"])
@settings(max_examples=settings().max_examples // 4)
@given(unit=st.floats(-9, 12).map(lambda e: 10**e), origin=st.sampled_from([0, 1, 50]))
@example(unit=10, origin=0)
@example(unit=127.5, origin=1)
@example(unit=1e6, origin=1)
def test_no_result_depends_on_the_unit_of_x(route, layout, unit, origin):
    """A new layer's slopes are about 1 in any unit, so its line dwarfs the rest of the curve."""
    function, formula, (x, control_x, control_y, lengthscale, *rest) = problem(layout, 64, 3)
    slopes = torch.linspace(-1, 2, control_y[..., 0].numel()).view_as(control_y[..., :1])
    values = 0.1 * control_y + slopes * unit * control_x
    tensors = [unit * (x + origin), unit * (control_x + origin), values, unit * lengthscale, *rest]
    pair = (functools.partial(each, mean="linear") for each in (function, formula))
    assert_close(*pair, tensors, torch.float32, route.device)


@pytest.mark.parametrize("points", [1, 2])
@pytest.mark.parametrize("alpha", [1, 5])
def test_alphas_gradient_where_all_rows_are_near_the_points(route, alpha, points):
    parameters = neurons((16, 3), points, alpha=(alpha, alpha), lengthscale=(4, 4))
    assert_linear(route, [inputs(500, 3), *parameters], mean="zero", method="table")


def restrided(tensor, how):
    """The same values, except for "expanded", in another layout."""
    if how == "transposed":
        order = tuple(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if how == "sliced":
        return torch.stack([tensor + 1, tensor], dim=-1)[..., 1]
    if how == "negated":
        return torch.complex(tensor, -tensor).conj().imag
    return tensor[:1].expand_as(tensor)


@each_layout
@pytest.mark.parametrize("how", ["transposed", "sliced", "expanded", "negated"])
def test_strides_change_nothing(route, how, layout):
    function, _, tensors = problem(layout, 40, 5)
    odd = [restrided(t.to(route.device), how) for t in [*tensors, torch.randn(40, 5)]]
    dense = [t.resolve_neg().clone(memory_format=torch.contiguous_format) for t in odd]
    want = results(function, dense[:6], torch.float32, route.device, grad=dense[6])
    got = results(function, odd[:6], torch.float32, route.device, grad=odd[6])
    for name in want:
        assert oracle.error(got[name], want[name]) < TOLERANCES[torch.float32].of(name), name
    assert all(torch.equal(a, b) for a, b in zip(odd, dense, strict=True))


def test_channels_last_stays_channels_last(route):
    x = inputs(2, 5, 6, 7).contiguous(memory_format=torch.channels_last)
    got = assert_activation(route, [x, *neurons((5,))], dim=1)
    assert got["y"].is_contiguous(memory_format=torch.channels_last)


def test_sum_cat_and_in_place_after_the_layer(route):
    def loss_of(function):
        return lambda *t: torch.cat([function(*t).relu_(), t[0]], dim=1).sum() + function(*t).sum()

    tensors = [inputs(40, 5), *neurons((7, 5))]
    got = results(loss_of(F.gp_linear), tensors, torch.float32, route.device)
    want = results(loss_of(oracle.gp_linear), tensors, torch.float64)
    assert oracle.error(got["control_x"], want["control_x"]) < 2e-4
    assert oracle.error(got["x"], want["x"]) < 2e-4


@each_layout
def test_the_same_call_gives_the_same_bits(route, layout):
    function, _, tensors = problem(layout, 300, 18)
    torch.set_num_threads(3)
    first, second = (results(function, tensors, torch.float32, route.device) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
@pytest.mark.parametrize("method", ["exact", "table"])
def test_layer_adds_gain_and_bias(route, method, tied):
    layer = kg.GPLinear(5, 9, tied=tied, method=method, device=route.device)
    torch.nn.init.normal_(layer.bias)
    x, grad = inputs(100, 5), torch.randn(100, 9)
    layer(x.to(route.device)).backward(grad.to(route.device))
    parameters = [t.detach().cpu().double().requires_grad_() for t in layer.curve_parameters()]
    want = oracle.gp_linear(x.double(), *parameters, mean="linear") / 5**0.5
    want.backward(grad.double())
    assert oracle.error(layer(x.to(route.device)), want + layer.bias.cpu()) < 2e-5
    assert oracle.error(layer.bias.grad, grad.sum(0)) < 2e-5
    assert oracle.error(layer.control_x.grad, parameters[0].grad) < 2e-4
    assert oracle.error(layer.control_y.grad, parameters[1].grad) < 2e-4

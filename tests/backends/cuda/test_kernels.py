"""What the shared suite cannot know about these kernels: their tiles, pieces and chunks."""

import functools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kstgp_fast import functional as F
from kstgp_fast.backends import backend_for

from ...support import oracle
from ...support.contract import assert_activation, assert_linear, inputs, neurons, results
from ...support.routes import USABLE_ROUTES

pytestmark = pytest.mark.parametrize(
    "route",
    [route for route in USABLE_ROUTES if route.name.startswith("cuda")],
    ids=lambda route: route.name,
    indirect=True,
)
each_layout = pytest.mark.parametrize("layout", ["summed", "tied", "channels"])
dtypes = st.sampled_from([torch.float32, torch.float64])
point_counts = st.sampled_from([3, 4, 6, 6, 8, 11, 20])
# Short lengthscales leave well-conditioned systems, so that only a misplaced element can fail.
easy_neurons = functools.partial(neurons, lengthscale=(0.6, 1.2))


def backend_of(route):
    return backend_for(torch.device(route.device))


def assert_layout(route, layout, rows, width, points, dtype=torch.float32, **options):
    if layout == "channels":
        tensors = [inputs(rows, width), *easy_neurons((width,), points)]
        return assert_activation(route, tensors, dtype, **options)
    tensors = [inputs(rows, 2), *easy_neurons((width, 2), points, tied=layout == "tied")]
    return assert_linear(route, tensors, dtype, **options)


@pytest.mark.parametrize("layout", ["summed", "channels"])
def test_every_point_count(route, layout):
    for points in range(2, 65):
        assert_layout(route, layout, 9, 3, points, mean="zero")


@given(st.integers(8, 90), st.integers(1, 20), st.integers(2, 70), point_counts, dtypes)
def test_summed_tiles(route, rows, width, outputs, points, dtype):
    assert_linear(route, [inputs(rows, width), *easy_neurons((outputs, width), points)], dtype)


@given(st.integers(8, 300), st.integers(1, 11), point_counts, dtypes)
def test_tied_tiles(route, rows, width, points, dtype):
    tensors = [inputs(rows, width), *easy_neurons((3, width), points, tied=True)]
    assert_linear(route, tensors, dtype)


@given(st.integers(3, 9), st.integers(2, 40), st.integers(1, 70), point_counts, dtypes)
def test_channel_tiles(route, outer, channels, inner, points, dtype):
    tensors = [inputs(outer, channels, inner), *easy_neurons((channels,), points)]
    assert_activation(route, tensors, dtype, dim=1)


@given(
    st.integers(1, 90), st.integers(1, 20), st.integers(2, 70), st.sampled_from([3, 6, 6, 8, 13])
)
def test_cauchy_tiles_with_and_without_the_fused_solve(route, rows, width, outputs, points):
    tensors = [inputs(rows, width), *easy_neurons((outputs, width), points)]
    assert_linear(route, tensors, kernel="cauchy")


@pytest.mark.parametrize("points", [6, 13])
@pytest.mark.parametrize("name", oracle.NAMES)
def test_each_gradient_of_an_activation_alone(route, name, points):
    assert_layout(route, "channels", 70, 5, points, wanted=(name,))


@pytest.mark.parametrize("limit", [2_000, 20_000, 60_000])
@pytest.mark.parametrize(("outputs", "points"), [(64, 6), (40, 9)])
def test_a_small_workspace_only_makes_chunks(route, monkeypatch, limit, outputs, points):
    """As a large call would: of rows, of inputs, and of the neurons whose matrices lie there."""
    monkeypatch.setattr(backend_of(route), "workspace_limit", limit)
    assert_linear(route, [inputs(300, 11), *easy_neurons((outputs, 11), points)])


@each_layout
def test_long_sums_keep_their_tolerance(route, layout):
    """A constant gradient is the worst case: a float32 running sum would drift."""
    rows = 100_000
    assert_layout(route, layout, rows, 2, 6, grad=torch.full((rows, 2), 0.1))


@each_layout
def test_mostly_zero_rows_under_a_mean(route, layout):
    """Every rounding of a plain sum would lean the same way."""
    rows = 100_000
    x = (inputs(rows, 1) - 1).relu()
    if layout == "channels":
        assert_activation(route, [x, *neurons((1,))], grad=torch.full((rows, 1), 1 / rows))
    else:
        tensors = [x, *neurons((2, 1), tied=layout == "tied")]
        assert_linear(route, tensors, grad=torch.full((rows, 2), 1 / rows))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("points", [6, 12])
@pytest.mark.parametrize("name", ["gp_linear", "gp_activation"])
def test_the_kernels_read_and_write_half_types(route, name, points, dtype):
    batch = (64, 64) if name == "gp_linear" else (64,)
    tensors = [t.to(dtype) for t in [inputs(9, 64), *easy_neurons(batch, points)]]
    grad, backend = torch.randn(9, 64).to(dtype), backend_of(route)
    with mock.patch.object(backend, "launch_evaluate", wraps=backend.launch_evaluate) as launch:
        got = results(getattr(F, name), tensors, dtype, route.device, grad=grad)
    assert [call.args[1].dtype for call in launch.call_args_list] == [dtype, dtype]
    for key, want in results(getattr(oracle, name), tensors, torch.float64, grad=grad).items():
        assert oracle.error(got[key], want) < torch.finfo(dtype).eps / 2, key


def test_kernel_values_are_within_6e_7_for_every_alpha(route):
    """The hardware's logarithm alone would be wrong by 2e-7 x alpha."""
    alpha = torch.logspace(-2, 8, 41)
    x = torch.logspace(-3, 2, 1000)[:, None].expand(-1, len(alpha))
    one = torch.ones(len(alpha), 1)
    tensors = [x, 0 * one, one, one[:, 0], alpha, 0 * alpha]
    got = F.gp_activation(*(tensor.to(route.device) for tensor in tensors))
    want = torch.exp(-alpha * torch.log1p(x.double() ** 2 / (2 * alpha.double())))
    assert (got.cpu() - want).abs().max() < 6e-7


@pytest.mark.parametrize("alpha", [1, 10, 100])
@pytest.mark.parametrize("name", ["gp_linear", "gp_activation"])
def test_curves_whose_weights_cancel_keep_a_margin(route, name, alpha):
    """With the hardware's functions throughout, these come to about 1.7e-5."""
    settings = {"lengthscale": (4, 4), "alpha": (alpha, alpha), "noise": (1e-2, 1e-2)}
    batch = (25, 4) if name == "gp_linear" else (100,)
    tensors = [inputs(40, batch[-1]), *neurons(batch, 8, **settings)]
    got = getattr(F, name)(*(tensor.to(route.device) for tensor in tensors), mean="linear")
    want = getattr(oracle, name)(*(tensor.double() for tensor in tensors), mean="linear")
    assert oracle.error(got, want) < 1.5e-5

"""Outputs and gradients against float64, on every route."""

import functools

import pytest
import torch

from kstgp_fast import functional as F

from ..support import oracle
from ..support.contract import assert_activation, assert_linear, inputs, neurons, results

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
each_mean = pytest.mark.parametrize("mean", ["zero", "linear"])
each_method = pytest.mark.parametrize("method", ["exact", "table"])
CAUCHY_CASES = [
    ("exact", (5, 37, 3)),
    ("exact", (70, 2, 19)),
    ("table", (257, 3, 35)),
    ("tied", (70, 5, 9)),
    ("channels", (67, 35, 1)),
    ("channels", (3, 2, 70)),
]


@each_dtype
@each_mean
@pytest.mark.parametrize("shape", [(70, 5, 2), (33, 2, 1), (1, 3, 17), (67, 4, 35), (5, 37, 16)])
def test_linear(route, shape, mean, dtype):
    rows, width, outputs = shape
    assert_linear(route, [inputs(rows, width), *neurons((outputs, width))], dtype, mean=mean)


@each_mean
@pytest.mark.parametrize("method", ["table", "auto"])
@pytest.mark.parametrize("shape", [(300, 5, 2), (257, 3, 35)])
def test_other_methods(route, shape, method, mean):
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width))]
    assert_linear(route, tensors, mean=mean, method=method)


@each_dtype
@each_mean
@pytest.mark.parametrize("shape", [(70, 5, 2), (1, 3, 17), (150, 9, 35)])
def test_tied(route, shape, mean, dtype):
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width), tied=True)]
    assert F.choose_method(*tensors).method == "tied"
    assert_linear(route, tensors, dtype, mean=mean)


@each_dtype
@each_mean
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((67, 35), -1), ((130, 3), 1), ((5,), 0), ((3, 5, 7, 9), 1), ((4, 600), 0), ((9, 18, 2), -2)],
)
def test_activation(route, shape, dim, mean, dtype):
    assert_activation(route, [inputs(*shape), *neurons((shape[dim],))], dtype, mean=mean, dim=dim)


@each_dtype
@pytest.mark.parametrize(("layout", "shape"), CAUCHY_CASES, ids=str)
def test_cauchy_kernel(route, layout, shape, dtype):
    rows, width, outputs = shape
    if layout == "channels":
        assert_activation(
            route, [inputs(*shape), *neurons((width,))], dtype, dim=1, kernel="cauchy"
        )
    else:
        tensors = [inputs(rows, width), *neurons((outputs, width), tied=layout == "tied")]
        method = "table" if layout == "table" else "exact"
        assert_linear(route, tensors, dtype, method=method, kernel="cauchy")


@each_dtype
@pytest.mark.parametrize("points", [1, 2, 3, 4, 5, 7, 8, 13, 32, 64])
@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
def test_point_counts(route, points, tied, dtype):
    tensors = [inputs(20, 2), *neurons((3, 2), points, tied=tied)]
    # A line through two points leaves no residual, and so gradients that are pure rounding.
    assert_linear(route, tensors, dtype, mean="zero" if points < 3 else "linear", hard=points > 8)


@pytest.mark.parametrize("points", [1, 2])
def test_a_line_through_few_points(route, points):
    tensors = [inputs(20, 2), *neurons((3, 2), points)]
    assert_linear(route, tensors, wanted=("x", "control_y"))


@each_method
@pytest.mark.parametrize("lengthscale", [0.5, 4])
@pytest.mark.parametrize("alpha", [0.1, 100])
def test_corners_of_the_layers_bounds(route, method, lengthscale, alpha):
    settings = {"lengthscale": (lengthscale,) * 2, "alpha": (alpha,) * 2, "noise": (1e-2,) * 2}
    assert_linear(route, [inputs(200, 4), *neurons((18, 4), 8, **settings)], method=method)


@each_method
def test_small_noise(route, method):
    tensors = [inputs(200, 4), *neurons((18, 4), noise=(1e-4, 1e-3))]
    assert_linear(route, tensors, method=method, hard=True)


@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
@pytest.mark.parametrize("name", oracle.NAMES)
def test_each_gradient_alone(route, name, tied):
    tensors = [inputs(100, 3), *neurons((10, 3), tied=tied)]
    assert_linear(route, tensors, method="table", wanted=(name,))


@pytest.mark.parametrize(
    "shapes",
    [
        [(6,), (), (), ()],
        [(4, 1, 6), (4, 1), (3,), (1, 1)],
        [(1, 3, 6), (4, 3), (1, 3), (1,)],
        [(4, 3, 6), (3,), (), (4, 1)],
    ],
)
def test_broadcasting(route, shapes):
    control_x, control_y, *kernel = neurons((4, 3))
    small = [
        full.flatten()[: torch.Size(shape).numel()].view(shape)
        for full, shape in zip([control_x, *kernel], shapes, strict=True)
    ]
    assert_linear(route, [inputs(30, 3), small[0], control_y, *small[1:]])


@each_mean
@pytest.mark.parametrize("layout", ["summed", "tied", "channels"])
def test_gradcheck(route, layout, mean):
    batch = (2,) if layout == "channels" else (2, 2)
    tensors = [inputs(3, 2), *neurons(batch, 3, tied=layout == "tied")]
    leaves = [t.to(route.device, torch.float64).requires_grad_() for t in tensors]
    function = F.gp_activation if layout == "channels" else F.gp_linear
    assert torch.autograd.gradcheck(functools.partial(function, mean=mean), leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("layout", ["summed", "tied", "channels"])
def test_half_types_only_store(route, layout, dtype):
    """Float32 arithmetic leaves one rounding of each result."""
    name = "gp_activation" if layout == "channels" else "gp_linear"
    batch = (20,) if layout == "channels" else (20, 20)
    tensors = [t.to(dtype) for t in [inputs(40, 20), *neurons(batch, tied=layout == "tied")]]
    grad = torch.randn(40, 20).to(dtype)
    want = results(getattr(oracle, name), tensors, torch.float64, grad=grad)
    for key, value in results(getattr(F, name), tensors, dtype, route.device, grad=grad).items():
        assert value.dtype == dtype
        assert oracle.error(value, want[key]) < torch.finfo(dtype).eps / 2, key

"""The CPU's tied kernels: their blocks, both kinds of features, threads and hard values."""

import functools
import math

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast import functional as F
from kstgp_fast.backends import cpu_tied

from ...support import oracle
from ...support.contract import assert_close, assert_linear, inputs, neurons, results, with_kernel
from ...support.layers import ByFormula, assert_all_close, formula, roughened, step

each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
# Without the kernel's gradients, a pass is one native call that includes the solve.
each_pass = pytest.mark.parametrize(
    "wanted", [oracle.NAMES[:3], oracle.NAMES], ids=["whole", "steps"]
)


@pytest.fixture
def products(monkeypatch):
    """For each native pass that ran, whether its features were cardinal."""
    ran = []

    def spy_on(name):
        real = getattr(cpu_tied.TiedCall, name)

        def spy(call, *arguments):
            if (results := real(call, *arguments)) is not None:
                ran.append(call.cardinal)
            return results

        monkeypatch.setattr(cpu_tied.TiedCall, name, spy)

    for name in ("forward", "backward", "output", "gradients"):
        spy_on(name)
    return ran


def problem(rows, width, outputs, points=6):
    return [2 * inputs(rows, width), *neurons((outputs, width), points, tied=True)]


@each_kernel
@each_pass
@pytest.mark.parametrize(
    "shape",
    [(1, 17, 8), (64, 32, 16), (113, 35, 7), (257, 3, 65), (530, 18, 11), (130, 2, 1030)],
    ids=str,
)
def test_awkward_shapes(cpu_route, products, shape, wanted, kernel):
    assert_linear(cpu_route, problem(*shape), kernel=kernel, wanted=wanted)
    assert products == [True, True]


@each_pass
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("shape", [(1, 530, 3), (2, 3, 520), (4, 11, 5), (8, 7, 3)], ids=str)
def test_rows_that_fill_half_a_vector_or_less(cpu_route, products, shape, wanted, dtype):
    assert_linear(cpu_route, problem(*shape), dtype, kernel="cauchy", wanted=wanted)
    assert products == [True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize(("rows", "width", "points"), [(130, 100, 6), (130, 9, 64)])
def test_sums_that_need_several_slabs(cpu_route, products, rows, width, points, dtype):
    """Outputs that repeat keep the oracle small."""
    x, control_x, control_y, *kernel = problem(rows, width, 2, points)
    grad = torch.randn(rows, 2)

    def wide(x, control_x, control_y, *kernel):
        return (
            F.gp_linear(x, control_x, control_y.repeat(256, 1, 1), *kernel)
            .view(rows, -1, 2)
            .mean(1)
        )

    tensors, options = (
        [x, control_x, control_y, *kernel],
        {"wanted": oracle.NAMES[:3], "grad": grad},
    )
    assert_close(wide, oracle.gp_linear, tensors, dtype, hard=points > 8, **options)
    assert products == [True, True]


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("points", [16, 33, 64])
def test_many_points_multiply_the_terms(cpu_route, products, points, mean, dtype, kernel):
    assert_linear(cpu_route, problem(300, 3, 5, points), dtype, mean=mean, kernel=kernel, hard=True)
    assert products == [False, False]


@pytest.mark.parametrize("name", oracle.NAMES)
def test_each_gradient_alone_from_the_terms(cpu_route, products, name):
    assert_linear(cpu_route, problem(70, 7, 3, 16), wanted=(name,), hard=True)
    assert products == [False, False]


@each_pass
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(
    "shape", [(9000, 1, 2), (16, 300, 20), (16, 1, 9000), (2000, 2, 40)], ids=str
)
def test_threads_cut_each_dimension(cpu_route, shape, threads, wanted):
    torch.set_num_threads(threads)
    first, second = (assert_linear(cpu_route, problem(*shape), wanted=wanted) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@each_kernel
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_layer_with_a_bias(cpu_route, products, frozen, threads, kernel):
    torch.set_num_threads(threads)
    layer, x = roughened(kg.GPLinear(40, 35, tied=True, kernel=kernel)), torch.randn(300, 40)
    got = step(layer, x)  # A frozen layer alone would not count as having reached the route.
    if frozen:
        got = step(kg.freeze(layer), x)
    want = step(ByFormula(layer.double()), x.double())
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1 : len(got)], 2e-4)
    assert products == [True] * (4 if frozen else 2)


@each_kernel
@pytest.mark.parametrize("points", [6, 16])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e18, -1e30])
def test_a_hard_value_stays_in_its_row(cpu_route, bad, points, kernel):
    function, tensors, _ = with_kernel(kernel, F.gp_linear, problem(300, 19, 5, points), {})
    want = results(oracle.gp_linear, tensors, torch.float64, wanted=("x",))
    tensors[0][299, 17] = bad
    got = results(function, tensors, torch.float32, wanted=oracle.NAMES[:3])
    assert oracle.error(got["y"][:-1], want["y"][:-1]) < 2e-5
    assert oracle.error(got["x"][:-1], want["x"][:-1]) < 2e-4
    if math.isfinite(bad):
        assert all(value.isfinite().all() for value in got.values())
        assert (
            oracle.error(got["y"][-1], oracle.gp_linear(*(t.double() for t in tensors))[-1]) < 2e-5
        )
    else:
        assert not got["y"][-1].isfinite().any()


@each_kernel
@pytest.mark.parametrize("points", [6, 16])
def test_300000_repeated_rows_keep_the_tolerance(products, points, kernel):
    layer = roughened(kg.GPLinear(1, 2, points, tied=True, kernel=kernel))
    x = (torch.rand(100, 1) < 0.5).float()
    got = torch.autograd.grad(layer(x.repeat(3000, 1)).mean(), list(layer.parameters()))
    want = torch.autograd.grad(formula(layer.double(), x.double()).mean(), list(layer.parameters()))
    assert_all_close(got, want, 2e-4)
    assert products == [points == 6] * 2


@pytest.mark.parametrize("points", [[-1, -0.5, 0.25, 0.25, 0.5, 1], [0.3] * 6], ids=["two", "all"])
def test_a_singular_basis_stays_finite(cpu_route, points):
    tensors = problem(40, 2, 3)
    tensors[1][0, 0], tensors[5][0, 0] = torch.tensor(points), 0
    got = results(functools.partial(F.gp_linear, mean="linear"), tensors, torch.float32)
    assert all(value.isfinite().all() for value in got.values())


@pytest.mark.parametrize("name", ["lengthscale", "alpha", "noise"])
def test_an_invalid_kernel_raises(cpu_route, name):
    tensors = problem(5, 19, 3)
    tensors[oracle.NAMES.index(name)][0, -1] = -1e-9
    with pytest.raises(ValueError, match=name):
        F.gp_linear(*tensors)

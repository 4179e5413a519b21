"""What only the CPU kernels have: their own log2 and exp2, threads, and long sums."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from kstgp_fast import functional as F
from kstgp_fast.backends.extension import native

from ...support import oracle, own_points
from ...support.contract import assert_activation, assert_linear, inputs, neurons, results
from ...support.layers import assert_all_close, formula


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("alpha", [1 / 64, 0.5, 1, 8, 2**26])
def test_kernel_value_is_within_a_few_roundings(cpu_route, dtype, alpha):
    """One point of weight 1 gives the kernel itself. Rounding in its exponent grows with it."""
    x = torch.cat([torch.logspace(-8, 12, 4000), torch.linspace(0, 12, 4000)]).to(dtype)
    one = torch.ones(1, dtype=dtype)
    got = F.gp_activation(x[:, None], 0 * one, one[None], one, alpha * one, 0 * one)[:, 0]
    exponent = alpha * torch.log1p(x.double() ** 2 / (2 * alpha))
    normal = exponent < 80
    error = (got.double() * exponent.exp() - 1).abs()
    assert (error < torch.finfo(dtype).eps * (2 + 4 * exponent))[normal].all()
    assert (got[~normal] < 1e-34).all()


@pytest.mark.parametrize("alpha", [2, 3, 3.5])
def test_kernel_value_around_the_short_logarithms_limit(cpu_route, alpha):
    """That logarithm rounds 1 + z first, and alpha multiplies the rounding."""
    x, one = torch.logspace(-3, 2, 16000).view(-1, 16), torch.ones(16, 1)
    got = F.gp_activation(x, 0 * one, one, one[:, 0], alpha * one[:, 0], 0 * one[:, 0])
    want = torch.exp(-alpha * torch.log1p(x.double() ** 2 / (2 * alpha)))
    assert (got - want).abs().max() < 5e-7  # Builds without fused multiply-adds reach 4.1e-7.


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("method", ["exact", "table"])
@pytest.mark.parametrize("shape", [(9000, 1, 2), (40, 90, 7), (40, 1, 700), (700, 2, 33)])
def test_threads_cut_each_dimension(cpu_route, shape, method, threads):
    rows, width, outputs = shape
    torch.set_num_threads(threads)
    assert_linear(cpu_route, [inputs(rows, width), *neurons((outputs, width))], method=method)


@pytest.mark.parametrize(("shape", "dim"), [((500, 70), 1), ((1, 2, 20000), 1), ((300, 5, 17), 1)])
def test_threads_share_an_activation(cpu_route, shape, dim):
    torch.set_num_threads(3)
    assert_activation(cpu_route, [inputs(*shape), *neurons((shape[dim],))], dim=dim)


@pytest.mark.parametrize("shape", [(20000, 2, 3), (600, 330, 2)])
def test_tied_layer_in_several_chunks(cpu_route, shape):
    rows, width, outputs = shape
    torch.set_num_threads(2)
    assert_linear(cpu_route, [inputs(rows, width), *neurons((outputs, width), tied=True)])


@pytest.mark.parametrize("kind", ["exact", "table", "tied"])
def test_long_sums_keep_the_tolerance(cpu_route, kind):
    """Repeated rows and a constant gradient round the same way every time, the worst case."""
    repeats, tensors = 40_000, [inputs(10, 2), *neurons((2, 2), tied=kind == "tied")]
    tensors[0][:, 1] = 0.3  # Every row of this input falls in one cell of a table.
    options = {"wanted": oracle.NAMES[1:3], "grad": torch.full((10, 2), 0.1)}
    want = results(oracle.gp_linear, tensors, torch.float64, **options)
    tensors[0], options["grad"] = (t.repeat(repeats, 1) for t in (tensors[0], options["grad"]))
    function = functools.partial(F.gp_linear, method="table" if kind == "table" else "exact")
    got = results(function, tensors, torch.float32, **options)
    assert oracle.error(got["y"][-10:], want["y"]) < 2e-5
    for name in options["wanted"]:
        assert oracle.error(got[name], repeats * want[name]) < 2e-4, name


REPEATED_VALUES = {
    "zeros and ones": (
        lambda **options: own_points.GPLinear(4, 16, **options),
        (100, 4),
        0.5,
        1000,
    ),
    "one column": (lambda **options: own_points.GPLinear(1, 2, **options), (100, 1), 0.5, 3000),
    "black images": (
        lambda **options: own_points.GPConv2d(1, 8, 3, **options),
        (4, 1, 28, 28),
        0.1,
        64,
    ),
}


@pytest.mark.parametrize(
    "options", [{"method": "exact"}, {"method": "table"}, {"tied": True}], ids=str
)
@pytest.mark.parametrize("case", REPEATED_VALUES)
def test_many_rows_of_one_value_keep_the_tolerance(case, options):
    build, shape, share_of_ones, copies = REPEATED_VALUES[case]
    layer, x = build(**options), (torch.rand(shape) < share_of_ones).float()
    got = torch.autograd.grad(layer(torch.cat([x] * copies)).mean(), list(layer.parameters()))
    want = torch.autograd.grad(formula(layer.double(), x.double()).mean(), list(layer.parameters()))
    assert_all_close(got, want, 2e-4)


@pytest.mark.parametrize(("outputs", "apart"), [(16, 64), (1, 1024)], ids=["across", "column"])
def test_long_sums_are_compensated(cpu_route, outputs, apart):
    """Each one is alone in its block of rows, and a plain float32 sum would lose both."""
    layer, grad = own_points.GPLinear(1, outputs, method="exact"), torch.zeros(3 * apart, outputs)
    grad[::apart], grad[0] = 1, 2.0**24
    layer(torch.zeros(len(grad), 1)).backward(grad)
    assert layer.bias.grad.tolist() == [2.0**24 + 2] * outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1056, 19, 3), (4099, 3, 2), (1040, 1, 1)], ids=str)
def test_a_narrow_layer_shares_copies_of_its_columns(cpu_route, shape, dtype):
    """Copies hold a chunk of inputs and a slab of rows, and whole vectors are used in place."""
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width))]
    assert_linear(cpu_route, tensors, dtype)
    assert_linear(cpu_route, tensors, dtype, kernel="cauchy", wanted=("control_x", "control_y"))


def test_python_threads_get_their_own_results():
    problems = [[inputs(600, 9, seed=seed), *neurons((20, 9), seed=seed)] for seed in range(4)]

    def run(tensors):
        return results(F.gp_linear, tensors, torch.float32)

    alone = [run(tensors) for tensors in problems]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, problems * 5))
    for got, want in zip(together, alone * 5, strict=True):
        assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
@pytest.mark.parametrize(("width", "outputs", "threads"), [(16, 32, 1), (37, 21, 3), (18, 51, 2)])
def test_a_wide_layer_is_solved_along_its_inputs(cpu_route, width, outputs, threads, kernel):
    if cpu_route.name == "cpu-neon":
        pytest.skip("the emulator runs a pass as separate steps")
    torch.set_num_threads(threads)
    tensors = [inputs(20, width), *neurons((outputs, width))]
    with mock.patch.object(native, "cpu_layer", wraps=native.cpu_layer) as spy:
        assert_linear(cpu_route, tensors, method="table", kernel=kernel)
    shape, *_, instruction_set, _ = spy.call_args.args
    assert native.cpu_solves_along_inputs(shape, instruction_set)
    tensors[3][-1, -1] = -1
    with pytest.raises(ValueError, match="lengthscale must be finite and positive"):
        F.gp_linear(*tensors, method="table")

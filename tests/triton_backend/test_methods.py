"""Which kernels run, what the table leaves to the exact kernel, and the products' precision."""

import functools
import math

import pytest
import torch

from kstgp_fast import functional as F

from .. import oracle
from ..contract import assert_linear, inputs, neurons, results

TABLE_KERNELS = {"table_forward", "table_input", "table_node"}


def choice(route, tensors, method="table"):
    return F.choose_method(*(t.to(route.device) for t in tensors), method=method)


@pytest.mark.parametrize(
    ("method", "rows", "dtype", "reason"),
    [
        ("exact", 40, torch.float32, "asked for"),
        ("auto", 40, torch.float32, "no measurement"),
        ("table", 40, torch.float64, "float64"),
        ("table", 15, torch.float32, "15 rows"),
    ],
)
def test_exact_is_reported_and_runs(triton_route, launches, method, rows, dtype, reason):
    tensors = [t.to(dtype) for t in [inputs(rows, 2), *neurons((3, 2), 3)]]
    found = choice(triton_route, tensors, method)
    assert found.method == "exact"
    assert reason in found.reason
    assert_linear(triton_route, tensors, dtype, method=method)
    assert set(launches) == {"solve", "summed_forward", "summed_backward"}


def test_the_table_alone_serves_an_ordinary_layer(triton_route, launches):
    tensors = [inputs(100, 2), *neurons((5, 2))]
    found = choice(triton_route, tensors)
    assert (found.method, found.table_share, found.outliers) == ("table", 1, 0)
    assert 30 < found.grid_nodes < 100
    assert_linear(triton_route, tensors, method="table")
    assert set(launches) >= TABLE_KERNELS


def test_outliers_and_sharp_neurons_are_counted_and_right(triton_route):
    tensors = [inputs(100, 2), *neurons((8, 2))]
    tensors[0][[3, 50, 99], [0, 0, 1]] = torch.tensor([40.0, -25.0, 15.0])
    tensors[3][2, 0] = 0.01
    found = choice(triton_route, tensors)
    assert (found.outliers, found.sharp_neurons) == (3, 1)
    assert found.table_share == (98 * 7 + 99 * 8) / 1600
    assert_linear(triton_route, tensors, method="table")


def test_an_input_without_a_grid(triton_route):
    tensors = [inputs(40, 2), *neurons((3, 2))]
    tensors[0][:, 1] += 50
    assert choice(triton_route, tensors).table_share == 0.5
    assert_linear(triton_route, tensors, method="table")
    tensors[0][:, 0] += 50
    assert choice(triton_route, tensors).method == "exact"


def test_rows_on_nodes_and_at_the_ends_of_the_reach(triton_route):
    """The spacing is 1/16, and the rows pass both ends of the grid in quarter cells."""
    on_nodes = torch.arange(-520, 520) / 64
    x = torch.cat([on_nodes, torch.tensor([1e-30, -1e-30, -1e-10, 1e-42])])[:, None]
    tensors = [x, *neurons((2, 1), lengthscale=(1.25, 1.25), alpha=(1, 1))]
    found = choice(triton_route, tensors)
    assert found.grid_nodes > 250
    assert found.outliers > 0
    got = assert_linear(triton_route, tensors, method="table")
    want = oracle.gp_linear(*(t.double() for t in tensors), mean="linear")
    assert (got["y"].cpu() - want).abs().max() < 2e-5


def test_a_lengthscale_far_beyond_the_rows(triton_route):
    tensors = [inputs(40, 1), *neurons((3, 1), lengthscale=(1e5, 1e5), noise=(1, 1))]
    assert choice(triton_route, tensors).table_share == 1
    assert_linear(triton_route, tensors, method="table", wanted=("x", "control_y"))


@pytest.mark.parametrize("layout", ["table", "tied"])
def test_tf32_is_used_only_when_torch_allows_it(triton_route, request, layout):
    if torch.version.hip:
        pytest.skip("AMD's matrix cores take float32 as it is")
    tensors = [inputs(64, 2), *neurons((16, 2), 3, tied=layout == "tied")]
    assert_linear(triton_route, tensors, method="table")
    switch = functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    request.addfinalizer(functools.partial(switch, torch.backends.cuda.matmul.fp32_precision))
    switch("tf32")
    function = functools.partial(F.gp_linear, method="table")
    got = results(function, tensors, torch.float32, triton_route.device)
    want = results(oracle.gp_linear, tensors, torch.float64)
    for name in ("y", "x", "control_y"):
        assert 2e-5 < oracle.error(got[name], want[name]) < 5e-3, name


@pytest.mark.parametrize("method", ["exact", "table"])
def test_an_invalid_kernel_gives_nan_in_its_own_output(triton_route, method):
    """Raising would mean waiting for the GPU."""
    tensors = [inputs(20, 1), *neurons((12, 1))]
    want = oracle.gp_linear(*(t.double() for t in tensors))
    faults = [(index, bad) for index in (3, 4, 5) for bad in (-1, math.nan, math.inf)] + [(3, 0)]
    for output, (index, bad) in enumerate(faults):
        tensors[index][output] = bad
    y = F.gp_linear(*(t.to(triton_route.device) for t in tensors), method=method)
    assert y[:, :10].isnan().all()
    assert oracle.error(y[:, 10:], want[:, 10:]) < 2e-5

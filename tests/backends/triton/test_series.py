"""Tests the series method's accuracy, and what it leaves to the exact kernel."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kstgp_fast import functional as F

from ...support import oracle
from ...support.contract import assert_linear, inputs, neurons, results
from ...support.harsh import assert_table_holds, problems

PRODUCTS = {"series_forward", "series_input", "series_coefficient"}


def choice(route, tensors):
    return F.choose_method(*(t.to(route.device) for t in tensors), method="table")


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples // 4, 1))
@given(problem=problems(points=st.sampled_from([6, 8])))
def test_the_series_holds_the_tolerances_wherever_float32_can(triton_route, problem):
    assert_table_holds(triton_route, **problem)


def test_the_series_alone_serves_an_ordinary_layer(triton_route, launches):
    tensors = [inputs(100, 2), *neurons((5, 2))]
    found = choice(triton_route, tensors)
    assert (found.method, found.table_share, found.outliers) == ("table", 1, 0)
    assert 20 < found.grid_nodes < 60
    assert_linear(triton_route, tensors, method="table")
    assert set(launches) >= PRODUCTS


def test_a_long_series(triton_route):
    """Every curve is as sharp as the sharpest, which leaves the least margin."""
    sharp = {"lengthscale": (0.6, 0.6), "alpha": (0.2, 0.2)}
    tensors = [inputs(200, 1), *neurons((5, 1), **sharp)]
    assert choice(triton_route, tensors).grid_nodes > 80
    assert_linear(triton_route, tensors, method="table", mean="zero")


def test_outliers_and_sharp_neurons_are_counted_and_right(triton_route):
    tensors = [inputs(100, 2), *neurons((8, 2))]
    tensors[0][[3, 50, 99], [0, 0, 1]] = torch.tensor([40.0, -25.0, 15.0])
    tensors[3][2, 0] = 0.01
    found = choice(triton_route, tensors)
    assert (found.outliers, found.sharp_neurons) == (3, 1)
    assert found.table_share == (98 * 7 + 99 * 8) / 1600
    assert_linear(triton_route, tensors, method="table")


@pytest.mark.parametrize("cause", ["out of reach", "coarse floats", "too many terms"])
def test_an_input_without_a_series(triton_route, cause):
    tensors = [inputs(40, 2), *neurons((3, 2))]
    if cause == "too many terms":
        tensors[3][:, 1] = 0.02
    else:
        tensors[0][:, 1] += 100
        tensors[1][:, 1] += 100 * (cause == "coarse floats")
    assert choice(triton_route, tensors).table_share == 0.5
    assert_linear(triton_route, tensors, method="table")
    tensors[0][:, 0] += 50
    assert choice(triton_route, tensors).method == "exact"


def test_rows_only_where_the_curves_have_died_away(triton_route):
    """The interval would span the control points, where the curves are a million times larger."""
    x = inputs(40, 1)
    gaussian = {"lengthscale": (1, 1), "alpha": (100, 100)}
    tensors = [3.3 * x.sign() + 0.1 * x, *neurons((3, 1), **gaussian)]
    assert choice(triton_route, tensors).method == "exact"
    assert_linear(triton_route, tensors, method="table", mean="zero")


@pytest.mark.parametrize("points", [1, 2])
def test_rows_that_crowd_around_points_in_one_place(triton_route, points):
    """The kernel's derivatives vanish there, and one far row would stretch a series' interval."""
    x = 0.01 * inputs(2000, 1)
    x[0] = 3
    tensors = [x, *neurons((4, 1), points, lengthscale=(1, 1))]
    tensors[1].zero_()
    assert_linear(triton_route, tensors, method="table", mean="zero", grad=torch.ones(2000, 4))
    assert choice(triton_route, tensors).method == "exact"


def test_each_row_is_right_up_to_the_ends_of_the_reach(triton_route):
    x = torch.cat([torch.arange(-330, 330) / 32, torch.tensor([1e-30, -1e-10, 1e-42])])[:, None]
    tensors = [x, *neurons((2, 1), lengthscale=(1.25, 1.25), alpha=(1, 1))]
    assert 0 < choice(triton_route, tensors).outliers < 200
    got = assert_linear(triton_route, tensors, method="table")
    want = oracle.gp_linear(*(t.double() for t in tensors), mean="linear")
    assert ((got["y"].cpu() - want).abs() / (1 + want.abs())).max() < 2e-5


def test_a_lengthscale_far_beyond_the_rows(triton_route):
    tensors = [inputs(40, 1), *neurons((3, 1), lengthscale=(1e5, 1e5), noise=(1, 1))]
    assert choice(triton_route, tensors).table_share == 1
    assert_linear(triton_route, tensors, method="table", wanted=("x", "control_y"))


def test_outputs_and_gradients_of_any_size_keep_their_digits(triton_route):
    """The operands of the products are 16-bit, and float16 has a narrow range."""
    tensors, sizes = [inputs(40, 2), *neurons((5, 2))], torch.logspace(-20, 20, 5)
    tensors[2] *= sizes[:, None, None]
    grad = torch.randn(40, 5) * torch.logspace(-12, 12, 40)[:, None] / sizes
    assert choice(triton_route, tensors).table_share == 1
    options = {"wanted": ("x",), "grad": grad}
    got = assert_linear(triton_route, tensors, method="table", mean="zero", **options)
    want = results(oracle.gp_linear, tensors, torch.float64, **options)
    assert max(map(oracle.error, got["y"].T, want["y"].T)) < 2e-5
    assert max(map(oracle.error, got["x"], want["x"])) < 2e-4


def test_a_broken_neuron_spoils_only_its_output(triton_route):
    tensors = [inputs(40, 2), *neurons((6, 2))]
    want = oracle.gp_linear(*(t.double() for t in tensors))
    tensors[2][0, 1, 2], tensors[1][1, 0, 3] = math.inf, math.nan
    y = F.gp_linear(*(t.to(triton_route.device) for t in tensors), method="table")
    assert not y[:, :2].isfinite().any()
    assert oracle.error(y[:, 2:], want[:, 2:]) < 2e-5

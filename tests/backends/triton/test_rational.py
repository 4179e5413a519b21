"""Tests the Cauchy kernel's series: its accuracy, its plan, its leftovers and its tiles."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kstgp_fast as kg
from kstgp_fast import functional as F

from ...support import oracle
from ...support.contract import assert_linear, inputs, neurons, results
from ...support.harsh import assert_table_holds, problems

assert_series = functools.partial(assert_linear, method="table", kernel="cauchy")
smooth_neurons = functools.partial(neurons, lengthscale=(1.1, 2))
LAYER = "kstgp_fast.backends.triton.rational.layer"


def by_series(x, control_x, control_y, lengthscale, _, noise):
    return F.gp_linear(x, control_x, control_y, lengthscale, 1, noise, method="table")


def by_formula(x, control_x, control_y, lengthscale, alpha, noise):
    return oracle.gp_linear(x, control_x, control_y, lengthscale, torch.ones_like(alpha), noise)


def choice(route, tensors):
    x, control_x, control_y, lengthscale, _, noise = (t.to(route.device) for t in tensors)
    return F.choose_method(x, control_x, control_y, lengthscale, 1, noise, method="table")


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples // 6, 1))
@given(problem=problems(points=st.sampled_from([6, 8])))
def test_the_series_holds_the_tolerances_wherever_float32_can(triton_route, problem):
    assert_table_holds(triton_route, **problem, kernel="cauchy")


def test_one_plan_serves_any_inputs(triton_route, launches):
    """Each row is judged alone, so the far ones' small values must be right too."""
    far = torch.logspace(0, 4, 50)
    tensors = [torch.cat([-far, inputs(100), far])[:, None], *smooth_neurons((8, 1))]
    found = choice(triton_route, tensors)
    assert (found.method, found.table_share, found.outliers) == ("table", 1, 0)
    assert choice(triton_route, [0 * tensors[0], *tensors[1:]]) == found
    got = results(by_series, tensors, torch.float32, triton_route.device, wanted=("x",))
    want = results(by_formula, tensors, torch.float64, wanted=("x",))
    assert max(map(oracle.error, got["y"], want["y"])) < 2e-4
    assert oracle.error(got["y"], want["y"]) < 2e-5
    assert oracle.error(got["x"], want["x"]) < 2e-4
    assert not [name for name in launches if name.startswith(("summed", "series"))]


def test_the_number_of_terms_follows_the_curves_and_the_precision(triton_route):
    layer = kg.GPLinear(16, 16, kernel="cauchy", method="table", device=triton_route.device)
    x = torch.randn(16, 16, device=triton_route.device)
    new = layer.choose_method(x).grid_nodes
    with torch.autocast(triton_route.device, torch.bfloat16):
        rough = layer.choose_method(x).grid_nodes
    layer.control_y.data.normal_()
    assert rough <= 18 < new <= 30 < layer.choose_method(x).grid_nodes <= 36


@pytest.mark.parametrize("points", [6, 11])
def test_sharp_and_distant_curves_are_counted_and_right(triton_route, points):
    tensors = [inputs(40, 2), *smooth_neurons((40, 2), points)]
    tensors[3][3, 0] = 0.02
    tensors[1][4, 1] += 5
    found = choice(triton_route, tensors)
    assert (found.sharp_neurons, found.table_share) == (2, 78 / 80)
    assert_series(triton_route, tensors, hard=points > 8)


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 50), (1e12, 1)])
def test_the_plan_does_not_depend_on_the_unit_of_x(triton_route, unit, origin):
    x, control_x, control_y, lengthscale, *rest = [inputs(20, 2), *smooth_neurons((3, 2))]
    tensors = [unit * (x + origin), unit * (control_x + origin), control_y, unit * lengthscale]
    assert choice(triton_route, [*tensors, *rest]).table_share == 1
    assert_series(triton_route, [*tensors, *rest])


def test_a_layer_that_no_series_serves(triton_route):
    tensors = [inputs(20, 2), *neurons((3, 2), lengthscale=(0.1, 0.2))]
    assert choice(triton_route, tensors).method == "exact"
    assert_series(triton_route, tensors)


@pytest.mark.parametrize("points", [2, 20])
def test_other_point_counts(triton_route, points):
    tensors = [2 * inputs(20, 1), *smooth_neurons((3, 1), points)]
    assert choice(triton_route, tensors).table_share == 1
    assert_series(triton_route, tensors, mean="zero", hard=points > 8)


@pytest.mark.parametrize("name", ["x", "control_y", "noise"])
def test_one_gradient_alone(triton_route, launches, name):
    assert_series(triton_route, [inputs(20, 2), *smooth_neurons((3, 2))], wanted=(name,))
    assert ("rational_input" in launches) == (name == "x") != ("rational_adjoint" in launches)


def test_outputs_and_gradients_of_any_size_keep_their_digits(triton_route):
    """The operands of the products are 16-bit, and float16 has a narrow range."""
    tensors, sizes = [inputs(40, 2), *smooth_neurons((5, 2))], torch.logspace(-20, 20, 5)
    tensors[2] *= sizes[:, None, None]
    grad = torch.randn(40, 5) * torch.logspace(-12, 12, 40)[:, None] / sizes
    assert choice(triton_route, tensors).table_share == 1
    options = {"wanted": ("x",), "grad": grad}
    got = results(by_series, tensors, torch.float32, triton_route.device, **options)
    want = results(by_formula, tensors, torch.float64, **options)
    assert max(map(oracle.error, got["y"].T, want["y"].T)) < 2e-5
    assert max(map(oracle.error, got["x"], want["x"])) < 2e-4


def test_a_broken_neuron_spoils_only_its_output(triton_route):
    tensors = [inputs(40, 2), *smooth_neurons((6, 2))]
    want = by_formula(*(t.double() for t in tensors))
    tensors[2][0, 1, 2], tensors[1][1, 0, 3], tensors[3][2, 0] = math.inf, math.nan, -1
    y = by_series(*(t.to(triton_route.device) for t in tensors))
    assert not y[:, :3].isfinite().any()
    assert oracle.error(y[:, 3:], want[:, 3:]) < 2e-5


@pytest.mark.slow
def test_a_gpus_tiles(triton_route, gpu_tiles, launches):
    """The cells' series differ in length, and one cell has a leftover."""
    gpu_tiles(0)
    tensors = [inputs(20, 33), *neurons((17, 33), 4, lengthscale=(1.5, 2))]
    tensors[3][16, :32] *= 0.5
    tensors[3][5, 32] = 0.02
    assert_series(triton_route, tensors)
    assert launches["rational_expansion"] == [(4,), (4,)]
    assert launches["rational_coefficient"][0][0] == 3


def test_rows_are_split_and_long_sums_cut(triton_route, launches, monkeypatch):
    from kstgp_fast.backends.triton.rational import tiles

    geometry = tiles.coefficient_gradient

    def in_two(shape):
        grid, constants = geometry(shape)
        return (grid[0], 2, grid[2]), {**constants, "ROWS": 16}

    monkeypatch.setattr(tiles, "coefficient_gradient", in_two)
    monkeypatch.setattr(f"{LAYER}.LONGEST_SUM", 16)
    assert_series(triton_route, [inputs(60, 1), *smooth_neurons((2, 1))], wanted=("control_x",))
    assert launches["rational_coefficient"][0][1] == 2


def test_inputs_in_batches(triton_route, launches, monkeypatch):
    """The last batch is narrower than its tile. Past its one input lies the next row."""
    monkeypatch.setattr(f"{LAYER}.BATCH_BYTES", 1)
    assert_series(triton_route, [inputs(16, 65), *smooth_neurons((2, 65), 4)])
    assert {len(launches[f"rational_{name}"]) for name in ("forward", "input", "adjoint")} == {2}


def test_rows_of_zeros_and_ones_under_a_mean(triton_route):
    """Every rounding of a plain sum would lean the same way."""
    x, grad = (inputs(3000, 1) > 0).float(), torch.full((3000, 2), 1 / 3000)
    assert_series(triton_route, [x, *smooth_neurons((2, 1))], grad=grad)

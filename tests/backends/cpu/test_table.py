"""The CPU's table method: its accuracy, what it leaves to the exact kernel, and "auto"."""

import copy
import math

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given
from hypothesis import strategies as st

from kstgp_fast import functional as F

from ...support import oracle, own_points
from ...support.contract import assert_linear, inputs, neurons
from ...support.harsh import INPUTS, TRAINED, assert_table_holds, problems
from ...support.layers import ByFormula, assert_all_close, formula, step


def choice(tensors, method="table"):
    return F.choose_method(*tensors, mean="linear", method=method)


each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])


@each_kernel
@given(problem=problems(points=st.integers(3, 8)))
def test_table_holds_the_tolerances_wherever_float32_can(cpu_route, kernel, problem):
    assert_table_holds(cpu_route, **problem, kernel=kernel)


@each_kernel
@pytest.mark.parametrize("kind", ["normal", "wide", "pixels"])
def test_cells_widen_away_from_the_points(cpu_route, kind, kernel):
    """Even cells would take about 200 nodes for the wide rows, and over 2,000 for the pixels."""
    layer = own_points.GPLinear(3, 40, kernel=kernel, method="table")
    x = INPUTS[kind](inputs(4000, 3))
    found = layer.choose_method(x)
    assert found.grid_nodes < (100 if kernel == "cauchy" else 130)
    assert found.table_share > 0.99
    got, want = step(layer, x), step(ByFormula(layer.double()), x.double())
    assert max(map(oracle.error, got[0], want[0])) < 2e-5  # Large rows hide no small one.
    assert_all_close(got[1:], want[1:], 2e-4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("change", ["none", "threads", "another address", "learned kernel"])
def test_the_backward_takes_the_forwards_plan_where_it_still_fits(cpu_route, threads, change):
    """Overwriting x unnoticed shows whether the backward looked at it again."""
    if cpu_route.name == "cpu-neon":
        pytest.skip("the emulator runs a pass as separate steps")
    layer = own_points.GPLinear(70, 20, method="table", learn_kernel=change == "learned kernel")
    x, grad = inputs(300, 70) * 0.8, torch.randn(300, 20)
    precise = copy.deepcopy(layer).double()
    wants = [
        torch.autograd.grad(formula(precise, rows.double()), precise.control_y, grad.double())[0]
        for rows in (x, -x)
    ]

    def shifted(tensor):
        if change != "another address" or tensor.dtype != torch.uint8:
            return tensor
        return torch.cat([tensor[:16], tensor])[16:]

    torch.set_num_threads(threads)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, shifted):
        y = layer(x)
    torch.set_num_threads(threads + (change == "threads"))
    x.data.neg_()
    (got,) = torch.autograd.grad(y, layer.control_y, grad)
    if change == "none":  # A few rows at the ends of the range go to the exact kernel.
        assert oracle.error(got, wants[0]) < 0.2 * oracle.error(got, wants[1])
    else:
        assert oracle.error(got, wants[1]) < 2e-4


def test_what_is_kept_does_not_depend_on_the_threads(cpu_route):
    """A checkpoint refuses a recomputation that keeps tensors of other sizes."""
    layer, x = own_points.GPLinear(16, 64, method="table"), inputs(4096, 16)
    torch.set_num_threads(1)
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    torch.set_num_threads(4)
    (got,) = torch.autograd.grad(y.square().sum(), layer.control_y)
    precise = copy.deepcopy(layer).double()
    (want,) = torch.autograd.grad(formula(precise, x.double()).square().sum(), precise.control_y)
    assert oracle.error(got, want) < 2e-4


def test_plans_that_outgrow_their_room_are_made_again(cpu_route):
    tensors = [inputs(3000, 5), *neurons((9, 5), lengthscale=(0.1, 0.1), alpha=(1, 1))]
    assert choice(tensors).grid_nodes > 300
    assert_linear(cpu_route, tensors, method="table", wanted=TRAINED)


@pytest.mark.parametrize("points", [1, 2])
def test_rows_that_crowd_around_points_in_one_place(cpu_route, points):
    """The kernel's derivatives vanish there, so the gradients are small beside the curve."""
    x = 0.01 * inputs(2000, 1)
    x[0] = 3
    tensors = [x, *neurons((4, 1), points, lengthscale=(1, 1))]
    tensors[1].zero_()
    assert_linear(cpu_route, tensors, method="table", mean="zero", grad=torch.ones(2000, 4))


@pytest.mark.parametrize("wanted", [TRAINED, oracle.NAMES], ids=["points", "all"])
@pytest.mark.parametrize("kind", INPUTS)
def test_table_really_serves_awkward_inputs(cpu_route, kind, wanted):
    tensors = [INPUTS[kind](inputs(900, 3)), *neurons((19, 3), lengthscale=(0.7, 1.5))]
    assert choice(tensors).table_share > 0.6
    got = assert_linear(cpu_route, tensors, method="table", wanted=wanted)
    exact = assert_linear(cpu_route, tensors, method="exact", wanted=wanted)
    assert not any(torch.equal(got[name], exact[name]) for name in ("y", "control_y"))


@given(kind=st.sampled_from(list(INPUTS)), seed=st.integers(0, 1000))
def test_a_row_does_not_depend_on_its_neighbours(cpu_route, kind, seed):
    torch.manual_seed(seed)
    parameters, probes = neurons((24, 4), seed=seed), inputs(8, 4, seed=seed)
    x = torch.cat([probes, INPUTS[kind](inputs(300, 4))])
    x[20, 1], x[30, 2], x[40, 0] = math.nan, math.inf, 1e12
    got = F.gp_linear(x, *parameters, mean="linear", method="table")[:8]
    want = oracle.gp_linear(probes.double(), *(p.double() for p in parameters), mean="linear")
    assert max(map(oracle.error, got, want)) < 2e-5


def test_outliers_and_sharp_neurons_go_to_the_exact_kernel_alone(cpu_route):
    tensors = [inputs(2000, 3), *neurons((40, 3), lengthscale=(1, 1.2), alpha=(1, 2))]
    before = choice(tensors)
    assert (before.table_share, before.outliers, before.sharp_neurons) == (1, 0, 0)
    tensors[0][1234, 1], tensors[0][7, 2] = 300, -50
    tensors[3][33, 1] = 2e-3
    after = choice(tensors)
    assert (after.outliers, after.sharp_neurons) == (2, 1)
    assert after.grid_nodes < 1.2 * before.grid_nodes
    assert_linear(cpu_route, tensors, method="table")
    assert_linear(cpu_route, tensors, method="table", wanted=TRAINED)


def test_one_input_can_stay_exact_beside_tables(cpu_route):
    tensors = [inputs(500, 3), *neurons((10, 3))]
    tensors[0][:, 1] += 1e6  # Float32 has no room for a grid this far out.
    tensors[1][:, 1] += 1e6
    assert choice(tensors).table_share == pytest.approx(2 / 3, abs=0.02)
    assert_linear(cpu_route, tensors, method="table", wanted=("x", "control_y"))


def test_a_broken_neuron_spoils_only_its_output(cpu_route):
    tensors = [inputs(500, 3), *neurons((10, 3))]
    want = oracle.gp_linear(*(t.double() for t in tensors))
    tensors[2][4, 1, 2] = math.nan
    y = F.gp_linear(*tensors, method="table")
    assert y[:, 4].isnan().all()
    assert oracle.error(y[:, 5:], want[:, 5:]) < 2e-5


@pytest.mark.parametrize("points", [1, 2, 21, 32, 64])
def test_point_counts(cpu_route, points):
    tensors = [inputs(1500, 2), *neurons((9, 2), points, lengthscale=(1, 1.5), alpha=(1, 2))]
    assert choice(tensors).table_share > 0.9
    assert_linear(cpu_route, tensors, mean="zero", method="table", wanted=TRAINED, hard=points > 8)


@pytest.mark.parametrize("shape", [(1700, 2, 150), (9001, 2, 35), (40, 70, 9), (800, 67, 1)])
def test_several_blocks_panels_and_chunks(cpu_route, shape):
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width), 4)]
    assert_linear(cpu_route, tensors, method="table", wanted=TRAINED)


def test_auto_explains_its_choice():
    layer = own_points.GPLinear(8, 64)
    many, few = layer.choose_method(inputs(2000, 8)), layer.choose_method(inputs(8, 8))
    assert (many.method, many.table_share) == ("table", 1)
    assert "100.0%" in str(many)
    assert (few.method, few.table_share) == ("exact", 0)
    assert "8 rows" in few.reason
    assert "float64" in layer.double().choose_method(inputs(2000, 8).double()).reason
    assert own_points.GPLinear(8, 64, tied=True).choose_method(inputs(8, 8)).method == "tied"


@pytest.mark.parametrize("rows", [8, 2000])
def test_auto_runs_what_it_reports(cpu_route, rows):
    tensors = [inputs(rows, 8), *neurons((64, 8))]
    reported = choice(tensors, "auto").method
    y = {m: F.gp_linear(*tensors, mean="linear", method=m) for m in ("auto", "exact")}
    assert torch.equal(y["auto"], y["exact"]) == (reported == "exact")

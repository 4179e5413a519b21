"""The CPU's table method: its accuracy, what it leaves to the exact kernel, and "auto"."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kstgp_fast as kg
from kstgp_fast import functional as F

from ...support import oracle
from ...support.contract import assert_linear, inputs, neurons
from ...support.harsh import INPUTS, TRAINED, assert_table_holds, problems


def choice(tensors, method="table"):
    return F.choose_method(*tensors, mean="linear", method=method)


@given(problem=problems(points=st.integers(3, 8)))
def test_table_holds_the_tolerances_wherever_float32_can(cpu_route, problem):
    assert_table_holds(cpu_route, **problem)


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


@pytest.mark.parametrize("shape", [(1700, 2, 150), (40, 70, 9), (800, 67, 1)])
def test_several_blocks_panels_and_chunks(cpu_route, shape):
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width), 4)]
    assert_linear(cpu_route, tensors, method="table", wanted=TRAINED)


def test_auto_explains_its_choice():
    layer = kg.GPLinear(8, 64)
    many, few = layer.choose_method(inputs(2000, 8)), layer.choose_method(inputs(8, 8))
    assert (many.method, many.table_share) == ("table", 1)
    assert "100.0%" in str(many)
    assert (few.method, few.table_share) == ("exact", 0)
    assert "8 rows" in few.reason
    assert "float64" in layer.double().choose_method(inputs(2000, 8).double()).reason
    assert kg.GPLinear(8, 64, tied=True).choose_method(inputs(8, 8)).method == "tied"


@pytest.mark.parametrize("rows", [8, 2000])
def test_auto_runs_what_it_reports(cpu_route, rows):
    tensors = [inputs(rows, 8), *neurons((64, 8))]
    reported = choice(tensors, "auto").method
    y = {m: F.gp_linear(*tensors, mean="linear", method=m) for m in ("auto", "exact")}
    assert torch.equal(y["auto"], y["exact"]) == (reported == "exact")

"""The CPU's table method: its accuracy, what it leaves to the exact kernel, and "auto"."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kstgp_fast as kg
from kstgp_fast import functional as F

from . import oracle
from .contract import KINDS, TOLERANCES, assert_linear, inputs, neurons, results

INPUTS = {
    "uniform": lambda x: x,
    "normal": lambda x: torch.randn_like(x),
    "wide": lambda x: 3 * torch.randn_like(x),
    "heavy tails": lambda x: x.clone().cauchy_(),
    "narrow": lambda x: 0.3 + 0.01 * x,
    "constant": lambda x: torch.full_like(x, 0.4),
    "zero": torch.zeros_like,
    "binary": lambda x: (x > 0).float(),
    "sorted": lambda x: x.sort(0).values,
    "two clusters": lambda x: 0.2 * x + 40 * (torch.rand_like(x) > 0.7),
    "beyond the points": lambda x: 2.5 + 0.5 * x,
}
POINTS = {
    "grid": lambda x: x,
    "random": lambda x: 2 * torch.rand_like(x) - 1,
    "clustered": lambda x: 0.6 * torch.randn_like(x).sign() + 0.15 * torch.randn_like(x),
}
VALUES = {
    "random": lambda x, y: y,
    "alternating": lambda x, y: (-1.0) ** torch.arange(y.shape[-1]) + 0.1 * y,
    "smooth": lambda x, y: 0.1 * torch.sin(2 * x + y[..., :1]) + x * y[..., 1:2],
    "offset": lambda x, y: y + 10,
}
TRAINED = oracle.NAMES[:3]


def span(*values):
    """One value of a setting for every neuron, or its whole range among them."""
    return st.sampled_from([*((value, value) for value in values), (values[0], values[-1])])


def choice(tensors, method="table"):
    return F.choose_method(*tensors, mean="linear", method=method)


@given(
    shape=st.tuples(st.integers(16, 400), st.integers(1, 3), st.integers(1, 40)),
    points=st.integers(3, 8),
    lengthscale=span(0.5, 1, 1.5, 2.5, 4),
    alpha=span(0.1, 0.5, 1, 3, 12, 100),
    noise=span(1e-3, 1e-2, 0.1),
    kinds=st.tuples(*(st.sampled_from(list(table)) for table in (INPUTS, POINTS, VALUES))),
    mean=st.sampled_from(["zero", "linear"]),
    wanted=st.sampled_from([TRAINED, oracle.NAMES]),
    seed=st.integers(0, 1000),
)
def test_table_holds_the_tolerances_wherever_float32_can(
    cpu_route, shape, points, lengthscale, alpha, noise, kinds, mean, wanted, seed
):
    """Where a curve is a tiny difference of large weights, the exact kernel sets the scale."""
    rows, width, outputs = shape
    torch.manual_seed(seed)
    settings = {"lengthscale": lengthscale, "alpha": alpha, "noise": noise}
    control_x, control_y, *kernel = neurons((outputs, width), points, seed=seed, **settings)
    control_x = POINTS[kinds[1]](control_x)
    x = INPUTS[kinds[0]](inputs(rows, width, seed=seed))
    tensors = [x, control_x, VALUES[kinds[2]](control_x, control_y), *kernel]

    def run(function, dtype=torch.float32, **options):
        function = functools.partial(function, mean=mean, **options)
        return results(function, tensors, dtype, wanted=wanted)

    want = run(oracle.gp_linear, torch.float64)
    table, exact = run(F.gp_linear, method="table"), run(F.gp_linear, method="exact")
    for name, right in want.items():
        limit = max(TOLERANCES[torch.float32][KINDS[name]], 4 * oracle.error(exact[name], right))
        assert oracle.error(table[name], right) <= limit, name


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

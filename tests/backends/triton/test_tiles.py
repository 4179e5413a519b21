"""The tiles, split sums and batches of a real GPU, which the shared suite's large tiles skip."""

import functools

import pytest
import torch

from kstgp_fast import functional as F
from kstgp_fast._core.curves import LEVEL, Spec, WantedGradients
from kstgp_fast._core.neurons import Neurons
from kstgp_fast.backends import backend_for

from ...support import oracle
from ...support.contract import assert_activation, assert_linear, inputs, neurons, results


def test_wide_layer_splits_inputs_and_outputs(triton_route, gpu_tiles, launches):
    gpu_tiles(132)
    assert_linear(triton_route, [inputs(65, 8), *neurons((33, 8), 2)], mean="zero")
    assert launches["summed_forward"] == [(4, 2)]
    assert launches["summed_backward"] == [(8, 1, 2)]


def test_few_rows_spread_over_inputs(triton_route, gpu_tiles, launches):
    gpu_tiles(0)
    assert_linear(triton_route, [inputs(5, 6), *neurons((33, 6), 3)])
    assert launches["summed_forward"] == [(4, 1)]
    assert launches["summed_backward"][0][0] == 2


def test_narrow_layer_splits_rows(triton_route, gpu_tiles, launches):
    gpu_tiles(132)
    assert_linear(triton_route, [inputs(4200, 1), *neurons((2, 1), 3)])
    assert launches["summed_backward"] == [(1, 2, 1)]


@pytest.mark.parametrize(
    ("shape", "splits"),
    [((33, 130, 1), 2), ((70, 3, 3), 1), ((9, 9, 17), 1), ((5, 2, 260), 2), ((1, 1, 2100), 1)],
)
def test_activation(triton_route, gpu_tiles, launches, shape, splits):
    gpu_tiles(132)
    tensors = [inputs(*shape), *neurons(shape[1:2], 2)]
    assert_activation(triton_route, tensors, dim=1, mean="zero")
    assert launches["channels_backward"][0][1] == splits


@pytest.mark.parametrize(
    ("shape", "points", "dtype", "programs"),
    [
        ((70, 35, 9), 6, torch.float32, 6),
        ((300, 3, 40), 3, torch.float32, 2),
        ((5, 130, 2), 2, torch.float32, 5),
        ((9, 2, 3), 9, torch.float32, 1),
        ((9, 2, 3), 6, torch.float64, 1),
    ],
)
@pytest.mark.slow
def test_tied_tiles(triton_route, gpu_tiles, launches, shape, points, dtype, programs):
    gpu_tiles(132)
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width), points, tied=True)]
    assert_linear(triton_route, tensors, dtype, mean="zero", wanted=oracle.NAMES[:3])
    assert launches["features_backward"] == [(programs,)]


def test_series_splits_the_rows_and_cuts_long_sums(triton_route, gpu_tiles, launches, monkeypatch):
    gpu_tiles(8)
    monkeypatch.setattr("kstgp_fast.backends.triton.series.layer.LONGEST_SUM", 768)
    tensors = [0.02 * inputs(2000, 1), *neurons((2, 1), 3)]
    tensors[0][3] = 30
    assert_linear(triton_route, tensors, method="table", wanted=("control_y",))
    assert [grid[1] for grid in launches["series_coefficient"]] == [2, 2]


def test_an_interval_spans_the_rows_of_every_program(triton_route, gpu_tiles, launches):
    from kstgp_fast.backends.triton import plan
    from kstgp_fast.backends.triton.series import layer, planning

    gpu_tiles(132)
    x = (inputs(512, 17) + torch.linspace(-1.5, 1.5, 17)).to(triton_route.device)
    parameters = Neurons(*(t.to(x.device) for t in neurons((1, 17), 3)))
    curves = backend_for(x.device).solve(parameters, Spec("summed", "zero", "table", 1.0))
    intervals = planning.make_plan(x, curves, *layer.FORWARD_DECAYS["full"]).intervals
    assert launches["interval"] == [(1, 2)]
    assert torch.equal(intervals[:, plan.LOW.value], x.amin(0))
    assert torch.equal(intervals[:, plan.HIGH.value], x.amax(0))


def test_series_inputs_in_batches(triton_route, gpu_tiles, launches, monkeypatch):
    """The second group's series are longer than the first's."""
    monkeypatch.setattr("kstgp_fast.backends.triton.series.layer.BATCH_BYTES", 1)
    tensors = [inputs(20, 66), *neurons((2, 66), 3)]
    tensors[0][:, :64] *= 0.1
    assert_linear(triton_route, tensors, method="table")
    assert len(launches["series_forward"]) == len(launches["series_coefficient"]) == 2


def test_a_short_last_batch_keeps_to_its_columns(triton_route, launches, monkeypatch):
    """Its tile is wider than its one input. Past that input lies the start of the next row."""
    monkeypatch.setattr("kstgp_fast.backends.triton.series.layer.BATCH_BYTES", 1)
    tensors = [0.02 * inputs(16, 65), *neurons((2, 65), 3)]
    assert_linear(triton_route, tensors, method="table", wanted=("x",))
    assert len(launches["series_input"]) == 2


def test_series_splits_the_inputs(triton_route, gpu_tiles, launches):
    gpu_tiles(132)
    tensors = [0.1 * inputs(16, 35), *neurons((2, 35), 3)]
    assert_linear(triton_route, tensors, method="table", wanted=())
    assert launches["series_forward"] == [(1, 2)]


def test_series_outputs_in_blocks_and_panels(triton_route, gpu_tiles, launches, monkeypatch):
    gpu_tiles(0)
    monkeypatch.setattr("kstgp_fast.backends.triton.series.layer.BATCH_BYTES", 1)
    assert_linear(triton_route, [inputs(16, 1), *neurons((260, 1), 3)], method="table")
    assert launches["series_forward"] == [(2, 1), (1, 1)]


@pytest.mark.parametrize("layout", ["exact", "table", "channels"])
def test_half_types_are_rounded_once_over_several_passes(triton_route, layout):
    """Nine points are two groups, and a table adds to the exact kernel's result."""
    function, formula = functools.partial(F.gp_linear, method=layout), oracle.gp_linear
    if layout == "channels":
        function, formula = F.gp_activation, oracle.gp_activation
    batch = (2,) if layout == "channels" else (2, 2)
    tensors = [t.bfloat16() for t in [inputs(200, 2), *neurons(batch, 9)]]
    grad = torch.randn(200, 2).bfloat16()
    want = results(formula, tensors, torch.float64, grad=grad)
    for name, value in results(
        function, tensors, torch.bfloat16, triton_route.device, grad=grad
    ).items():
        assert oracle.error(value, want[name]) < torch.finfo(torch.bfloat16).eps / 2, name
        if value.numel() > 4:  # One of four can be a near tie.
            assert (value.cpu() == want[name].bfloat16()).float().mean() > 0.9, name


@pytest.mark.parametrize("layout", ["exact", "table", "channels"])
def test_rows_of_zeros_and_ones_under_a_mean(triton_route, layout):
    """Every rounding of a plain sum would lean the same way."""
    rows, outputs = 20_000, 1 if layout == "channels" else 2
    x, grad = (inputs(rows, 1) > 0).float(), torch.full((rows, outputs), 1 / rows)
    if layout == "channels":
        assert_activation(triton_route, [x, *neurons((1,))], grad=grad)
    else:
        assert_linear(triton_route, [x, *neurons((2, 1))], method=layout, grad=grad)


def test_long_sums_are_compensated(triton_route, gpu_tiles):
    """In a plain float32 sum, each of the ones would be lost."""
    gpu_tiles(0)
    device, spec = torch.device(triton_route.device), Spec("channels", "zero", "exact", 1.0)
    backend = backend_for(device)
    curves = backend.solve(Neurons(*(t.to(device) for t in neurons((128, 1), 1))), spec)
    grad = torch.zeros(40, 128, 1, device=device)
    grad[::8], grad[0] = 1, 2.0**24
    needs = WantedGradients(x=False, curves=True, kernel=False, control_y=False)
    found = backend.evaluate_backward(grad, torch.zeros_like(grad), curves, spec, needs)[1]
    assert found[0, LEVEL].tolist() == [2.0**24 + 4] * 128

"""Which kernels run, the products' precision, and invalid kernels."""

import functools
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kstgp_fast as kg
from bench import gpu_speed
from kstgp_fast import functional as F
from kstgp_fast._core.curves import Spec, field_count
from kstgp_fast._core.kernels import KERNELS
from kstgp_fast.backends import self_check

from ...support import oracle
from ...support.contract import assert_linear, inputs, neurons, results


def choice(route, tensors, method="table"):
    return F.choose_method(*(t.to(route.device) for t in tensors), method=method)


@pytest.mark.parametrize(
    ("method", "rows", "dtype", "reason"),
    [
        ("exact", 40, torch.float32, "asked for"),
        ("auto", 40, torch.float32, " table "),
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


def method_on(capability, processors, shape, kernel="fitted", points=6):
    """What "auto" chooses on a GPU that is not there."""
    from kstgp_fast.backends.triton import choice, launch

    (rows, width, outputs), spec = (
        shape,
        Spec("summed", "zero", "auto", 1.0, kernel=KERNELS[kernel]),
    )
    machine = launch.Machine(processors, False, capability == 90, capability)
    with (
        torch.device("meta"),
        mock.patch.object(choice, "machine_of", return_value=machine),
        mock.patch.object(choice.trust, "why_untrusted", return_value=None),
    ):
        x, curves = torch.empty(rows, width), torch.empty(width, field_count(points), outputs)
        return "exact" if choice.why_exact(None, x, curves, spec) else "table"


def test_auto_agrees_with_the_timings_on_the_h100(triton_route):
    """Only shapes on which one method was at least 15% faster count."""
    path = Path(__file__).parents[3] / "bench/results/h100.json"
    timings = json.loads(path.read_text())["speed"]["triton"]
    cases = gpu_speed.cases("triton", on_gpu=True)
    judged = []
    for name, found in timings.items():
        if {"exact", "table"} <= found.keys():
            ratio, case = found["exact"]["step_ms"] / found["table"]["step_ms"], cases[name]
            if max(ratio, 1 / ratio) > 1.15:
                shape = case.rows, case.inputs, case.outputs
                judged.append(method_on(90, 132, shape, points=case.points))
                assert judged[-1] == ("table" if ratio > 1 else "exact"), name
    assert min(judged.count("table"), judged.count("exact")) >= 4


@pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
@pytest.mark.parametrize(
    ("capability", "processors"), [(80, 108), (86, 82), (89, 128), (90, 132), (103, 148), (121, 48)]
)
def test_auto_covers_every_nvidia_gpu(triton_route, capability, processors, kernel):
    assert method_on(capability, processors, (8192, 512, 512), kernel) == "table"
    for shape in [(16, 1024, 1024), (8192, 5, 2)]:
        assert method_on(capability, processors, shape, kernel) == "exact"
    assert method_on(0, processors, (8192, 512, 512), kernel) == "exact"


@pytest.fixture
def series_pays(triton_route, monkeypatch):
    """The cost model prefers a series, and none has been checked yet. It lists the checks."""
    from kstgp_fast.backends.triton import choice, trust

    checks, share = [], self_check.share_of_tolerance
    monkeypatch.setattr(choice, "_why_table_loses", lambda *_: None)
    monkeypatch.setattr(trust, "_causes", {})
    monkeypatch.setattr(trust, "_warned", set())
    monkeypatch.setattr(self_check, "share_of_tolerance", lambda *a: checks.append(a) or share(*a))
    return checks


@pytest.mark.filterwarnings("error")
def test_auto_takes_a_series_after_one_check(triton_route, series_pays, launches):
    """The check runs inside a checkpoint here, whose count of saved tensors it must not disturb."""
    layer = kg.GPLinear(2, 3, tied=False, device=triton_route.device)
    x = inputs(20, 2).to(triton_route.device)
    for _ in range(2):
        launches.clear()
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert len(series_pays) == 1
    assert "rational_forward" in launches
    assert layer.choose_method(x).method == "table"


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_series_that_fails_its_check_is_not_taken(
    triton_route, series_pays, launches, monkeypatch, fault
):
    from kstgp_fast.backends.triton.rational import layer

    if fault == "wrong":
        monkeypatch.setitem(layer.ACCURACIES, "full", layer.ACCURACIES["bfloat16"])
    else:
        monkeypatch.setattr(layer, "forward", mock.Mock(side_effect=ValueError("no compiler")))
    tensors = [inputs(20, 2), *neurons((3, 2), 3)]
    with pytest.warns(RuntimeWarning, match="self-check") as caught:
        assert_linear(triton_route, tensors, method="auto", kernel="cauchy")
    assert len(caught) == len(series_pays) == 1
    launches.clear()
    assert_linear(triton_route, tensors, method="auto", kernel="cauchy")
    assert set(launches) == {"few_rows_forward", "few_rows_backward"}
    tensors[4] = 1
    found = F.choose_method(
        *(t.to(triton_route.device) if torch.is_tensor(t) else t for t in tensors)
    )
    assert (found.method, "self-check" in found.reason) == ("exact", True)


def test_no_check_runs_during_a_capture(series_pays, monkeypatch):
    from kstgp_fast.backends.triton import trust

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.warns(RuntimeWarning, match="run one step before"):
        assert trust.why_untrusted(None, torch.device("cuda"), Spec("summed", "zero", "auto", 1.0))
    assert (series_pays, trust._causes) == ([], {})


def test_tf32_is_used_only_when_torch_allows_it(triton_route, request):
    if torch.version.hip:
        pytest.skip("AMD's matrix cores take float32 as it is")
    tensors = [inputs(64, 2), *neurons((16, 2), 3)]
    strict = assert_linear(triton_route, tensors, method="table", mean="zero")
    switch = functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    request.addfinalizer(functools.partial(switch, torch.backends.cuda.matmul.fp32_precision))
    switch("tf32")
    function = functools.partial(F.gp_linear, method="table")
    got = results(function, tensors, torch.float32, triton_route.device)
    want = results(oracle.gp_linear, tensors, torch.float64)
    assert oracle.error(got["y"], want["y"]) > 2e-5
    for name in ("y", "x", "control_y"):
        assert not torch.equal(got[name], strict[name]), name
        assert oracle.error(got[name], want[name]) < 5e-3, name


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

"""Which kernels run, the products' precision, and invalid kernels."""

import functools
import math

import pytest
import torch

from kstgp_fast import functional as F
from kstgp_fast._core.curves import Spec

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


@pytest.mark.parametrize(
    ("shape", "table_won"),
    [
        ((8192, 512, 512), True),
        ((25216, 384, 384), True),
        ((32768, 128, 128), True),
        ((8192, 128, 128), False),
        ((128, 2048, 2048), False),
        ((1048576, 16, 16), False),
    ],
)
@pytest.mark.parametrize("timed", [True, False])
def test_auto_takes_the_table_where_it_won(triton_route, monkeypatch, shape, table_won, timed):
    from kstgp_fast.backends.triton import backend, launch
    from kstgp_fast.backends.triton.exact import layer as summed
    from kstgp_fast.backends.triton.series import layer as series

    machine = launch.Machine(132, False, series_was_timed=timed)
    monkeypatch.setattr(backend, "machine_of", lambda _: machine)
    for module in (summed, series):
        for name in ("forward", "backward"):
            monkeypatch.setattr(module, name, lambda *_, module=module: module)
    rows, width, outputs = shape
    with torch.device("meta"):
        x, curves = torch.empty(rows, width), torch.empty(width, 16, outputs)
        grad = torch.empty(rows, outputs)
    kernels, spec = backend.TritonBackend(), Spec("summed", "zero", "auto", 1.0)
    expected = series if table_won and timed else summed
    assert kernels.evaluate(x, curves, spec) is expected
    assert kernels.evaluate_backward(grad, x, curves, spec, None) is expected


@pytest.mark.parametrize("layout", ["table", "tied"])
def test_tf32_is_used_only_when_torch_allows_it(triton_route, request, layout):
    if torch.version.hip:
        pytest.skip("AMD's matrix cores take float32 as it is")
    tensors = [inputs(64, 2), *neurons((16, 2), 3, tied=layout == "tied")]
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

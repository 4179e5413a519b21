"""pytest-benchmark cases: ``pytest bench``. Each checks its result before it is timed."""

import json
import sys

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._core.curves import Kept
from kstgp_fast.backends import cpu

from . import __main__ as command
from .cases import Case
from .measure import checked

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize("name", ["exact", "table", "tied"])
@pytest.mark.parametrize("case", [Case(960, 5, 2), Case(1024, 64, 64)], ids=lambda case: case.shape)
def test_step(benchmark, case, name):
    runner, result = checked(name, case, CPU)
    assert result.method == name
    benchmark.group = case.shape
    benchmark(runner.step)


def test_activation_step(benchmark):
    benchmark(checked("activation", Case(1024, 256, 256), CPU)[0].step)


def test_construction(benchmark):
    layer = benchmark.pedantic(kg.GPLinear, (1024, 1024), rounds=1)
    assert layer.control_y.isfinite().all()


def test_a_wrong_result_gets_no_time(monkeypatch):
    forward = cpu.CpuBackend.forward
    monkeypatch.setattr(cpu.CpuBackend, "forward", lambda *a: (forward(*a)[0] * 1.0001, Kept()))
    with pytest.raises(AssertionError, match="the result is wrong"):
        checked("exact", Case(50, 3, 4, dtype="float64"), CPU)


def test_command_writes_its_table_json_and_chart(tmp_path, monkeypatch, capsys):
    options = f"bench --shape 40x3x4 --rounds 1 --contenders auto gaussian eager --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", options.split())
    command.main()
    assert "Gaussian basis" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())["cases"][0]["results"]
    assert [result["contender"] for result in results] == ["auto", "gaussian", "eager"]
    assert all(result["value_error"] < 2e-5 for result in results)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")

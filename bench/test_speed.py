"""pytest-benchmark cases: ``pytest bench``. Each checks its result before it is timed."""

import json
import sys

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._core.curves import Kept
from kstgp_fast.backends import cpu_layer
from kstgp_fast.benchmark.cases import Case
from kstgp_fast.benchmark.contenders import CONTENDERS, CONVOLUTIONS
from kstgp_fast.benchmark.measure import checked

from . import __main__ as command
from . import chart
from .suites import suites

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize("kernel", ["", "cauchy-"], ids=["fitted", "cauchy"])
@pytest.mark.parametrize("name", ["exact", "table", "tied"])
@pytest.mark.parametrize("case", [Case(960, 5, 2), Case(1024, 64, 64)], ids=lambda case: case.shape)
def test_step(benchmark, case, name, kernel):
    runner, result = checked((kernel + name).replace("cauchy-tied", "default"), case, CPU)
    assert result.method == name
    benchmark.group = case.shape
    benchmark(runner.step)


def test_activation_step(benchmark):
    benchmark(checked("activation", Case(1024, 256, 256), CPU)[0].step)


def test_construction(benchmark):
    layer = benchmark.pedantic(kg.GPLinear, (1024, 1024), rounds=1)
    assert layer.control_y.isfinite().all()


def test_a_wrong_result_gets_no_time(monkeypatch):
    forward = cpu_layer.LayerCall.forward
    monkeypatch.setattr(
        cpu_layer.LayerCall, "forward", lambda *a: (forward(*a)[0] * 1.0001, Kept())
    )
    with pytest.raises(AssertionError, match="the result is wrong"):
        checked("exact", Case(50, 3, 4, dtype="float64"), CPU)


def test_every_suite_names_contenders_of_its_kind():
    known = suites(threads=4)
    released = "headline normal trained avx2 awkward threads rows neurons points activation"
    assert set(released.split()) <= known.keys()
    for cases in known.values():
        assert cases
        for case in cases:
            assert set(case.contenders) <= CONTENDERS.keys()
            assert {name in CONVOLUTIONS for name in case.contenders} == {bool(case.image)}


def test_the_chart_shows_wins_and_losses_against_the_fastest_peer():
    times = {"cauchy": 1, "auto": 4, "gaussian": 3, "inkan": 2, "pykan": None, "nn.Linear": 0.1}
    entry = {"results": [{"contender": name, "step_ms": time} for name, time in times.items()]}
    assert chart.leads(entry) == {"cauchy": 2, "auto": 0.5}


def test_command_writes_its_table_json_and_chart(tmp_path, monkeypatch, capsys):
    options = f"bench --shape 40x3x4 --rounds 1 --contenders auto gaussian eager --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", options.split())
    command.main()
    assert "Gaussian basis" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())["cases"][0]["results"]
    assert [result["contender"] for result in results] == ["auto", "gaussian", "eager"]
    assert all(result["value_error"] < 2e-5 for result in results)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")

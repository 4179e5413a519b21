"""The plumbing of bench.gpu_check."""

import json
import subprocess
import sys
import time

import pytest
import torch

from bench import gpu_check, gpu_model, gpu_speed
from bench.gpu_check import Part, Stage
from kstgp_fast.benchmark.cases import Case
from kstgp_fast.benchmark.measure import checked


def python(name, code):
    return Part(name, "all", [sys.executable, "-c", code])


def test_it_goes_on_after_every_kind_of_failure(tmp_path):
    skips = Part("skips", "all", [sys.executable, "-c", "print('3 skipped')", "pytest"])
    planned = [
        Stage(0.2, [python("hangs", "import time; time.sleep(600)")]),
        Stage(300, [python("fails", "1 / 0"), Part("absent", "all", [str(tmp_path / "absent")])]),
        Stage(300, [python("works", "print('first'); print('last')"), skips]),
    ]
    gpu_check.run_stages(planned, tmp_path, {"parts": {}})
    parts = json.loads((tmp_path / "summary.json").read_text())["parts"]
    statuses = [part["status"] for part in parts.values()]
    assert statuses == ["out of time", "failed", "could not start", "passed", "all skipped"]
    assert parts["works"]["last_line"] == "last"
    assert "ZeroDivisionError" in (tmp_path / "all.log").read_text()


def test_a_part_that_runs_out_of_time_takes_its_children_along(tmp_path):
    lock = tmp_path / "lock"
    holder = Part("holds", "all", ["sh", "-c", f"flock {lock} sh -c 'echo held; sleep 60' & wait"])
    outcome, text = gpu_check.run_part(holder, time.monotonic() + 2)
    assert (outcome["status"], text) == ("out of time", "held\n")
    assert subprocess.call(["flock", "--wait", "20", lock, "true"]) == 0


def test_its_stages_fit_in_nine_minutes(tmp_path):
    assert sum(stage.seconds for stage in gpu_check.stages(tmp_path, rehearse=False)) < 9 * 60


def test_ratios_use_the_best_method_and_leave_out_what_was_not_measured():
    exact = {"step_ms": 8, "special_functions_per_second": 3}
    layer = {"exact": exact, "table": {"step_ms": 2}, "gaussian": {"step_ms": 3}}
    speed = {"cuda": {"special_functions_per_second": 4}, "triton": {"layer": layer}}
    found = gpu_check.ratios(speed)
    assert found["cuda"] == {}
    assert list(found["triton"].values()) == [0.75, 1.5, 4, 2]


def test_the_default_layer_is_timed_first(tmp_path):
    compiling, first, *_ = gpu_check.stages(tmp_path, rehearse=False)
    cases = gpu_speed.cases("headline", on_gpu=True)
    assert [part.name for part in compiling.parts] == [*cases] == [*gpu_check.HEADLINE]
    assert first.parts[0].command[3:5] == ["headline", "triton-gpu"]
    assert {case.contenders for case in cases.values()} == {("default", *gpu_speed.PEERS)}
    times = {"default": {"step_ms": 2}, "gaussian-compiled": {"step_ms": 3}}
    found = gpu_check.ratios({"headline": {"default wide": times}})["triton"]
    assert found == {"default wide: speed over gaussian-compiled": 1.5}


def test_every_case_that_it_names_exists():
    cases = gpu_speed.cases("triton", on_gpu=True)
    assert set(gpu_check.COMPILED_AHEAD) <= set(cases)
    for case, ours, rival in gpu_check._CAUCHY_RIVALS:
        assert {*ours, rival} <= set(cases[case].contenders)
    assert tuple(gpu_model.FEED_FORWARDS) == gpu_check.MODELS


def test_a_case_under_autocast_has_its_rounding():
    _, result = checked("cauchy", Case(40, 4, 4, autocast="bfloat16"), torch.device("cpu"))
    assert 2e-4 < result.value_error < 2**-8


@pytest.mark.slow
def test_the_whole_model_trains_alike_with_and_without_fsdp2(tmp_path):
    gpu_model.main([str(tmp_path), "--device=cpu", "--modes", "eager", "fsdp2"])
    found = json.loads((tmp_path / "model.json").read_text())
    for name, eager in found["eager"].items():
        assert found["fsdp2"][name]["first_loss"] == pytest.approx(eager["first_loss"], 1e-3)
    assert len(gpu_check.ratios({"model": found})["model"]) == 4

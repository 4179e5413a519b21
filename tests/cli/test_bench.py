"""``kstgp-fast bench``. No test here depends on how long anything takes."""

import dataclasses
import json
import re

import pytest
import torch

from kstgp_fast import cli
from kstgp_fast._core.curves import Kept
from kstgp_fast.backends import cpu
from kstgp_fast.benchmark import contenders, measure, report, timing
from kstgp_fast.benchmark.cases import DISTRIBUTIONS, Case
from kstgp_fast.benchmark.contenders import CONTENDERS

from ..support.layers import kernels_seen

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0)
    monkeypatch.setattr(timing, "peak_bytes", lambda *_: None)


def bench(options):
    return cli.main(["bench", "--rounds", "1", *options.split()])


def results(capsys, options):
    assert bench(f"--json {options}") == 0
    cases = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["cases"]
    return {case["label"]: {row["contender"]: row for row in case["results"]} for case in cases}


def test_it_prints_a_table(capsys):
    assert bench("--shape 9x3x4 --contenders cauchy activation gaussian") == 0
    printed = capsys.readouterr().out
    for text in ("9 x 3 x 4", "GPLinear, untied (exact)", "GPActivation", "Gaussian basis"):
        assert text in printed


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.slow
def test_json_has_each_shape_with_its_errors_and_leads(distribution, capsys):
    options = "--shape 9x3x4 1x2x5 --contenders cauchy tied gaussian --points 4"
    found = results(capsys, f"{options} --distribution {distribution}")
    assert [label[:14] for label in found] == ["9 x 3 x 4, n=4", "1 x 2 x 5, n=4"]
    for rows in found.values():
        for ours in (rows["cauchy"], rows["tied"]):
            assert ours["value_error"] < 2e-5
            lead = rows["gaussian"]["step_ms"] / ours["step_ms"]
            assert ours["versus_fastest_peer"] == pytest.approx(lead, rel=2e-3)


def test_convolutions(capsys):
    names = ["cauchy-conv", "conv-tied", "gaussian-conv", "nn.Conv2d"]
    found = results(capsys, f"--shape 2x3x4 --image 5x6 --contenders {' '.join(names)}")
    rows = found["2 x 3 x 4, 3 x 3 over 5 x 6"]
    assert [name for name, row in rows.items() if row["gradient_error"] < 2e-4] == names


def test_peers_that_are_absent_or_cannot_compile_do_not_stop_it(monkeypatch, capsys):
    def no_compiler(*_, **__):
        raise RuntimeError("no C++ compiler\nand many more lines")

    monkeypatch.setattr(torch, "compile", no_compiler)
    for name in ("inkan", "kanditioned"):
        absent = dataclasses.replace(CONTENDERS[name], package="an_absent_package")
        monkeypatch.setitem(CONTENDERS, name, absent)
    (rows,) = results(capsys, "--shape 9x3x4").values()
    assert list(rows) == [name for name in contenders.USUAL if name not in ("inkan", "kanditioned")]
    assert rows["gaussian-compiled"]["skipped"] == "RuntimeError: no C++ compiler"
    assert rows["gaussian"]["versus_fastest_peer"] == 1
    assert bench("--shape 9x3x4 --contenders inkan") == 0
    assert "not run: an_absent_package is not installed" in capsys.readouterr().out


def test_the_default_run_compiles_peers_for_its_largest_shape_only(monkeypatch):
    cases = []
    monkeypatch.setattr(report, "measure", lambda case, *_: cases.append(case) or [])
    assert bench("") == 0
    assert [(case.rows, case.distribution) for case in cases] == [
        (rows, "normal") for rows in (1, 16, 1024)
    ]
    assert ["gaussian-compiled" in case.contenders for case in cases] == [False, False, True]


@pytest.mark.slow
def test_a_shape_is_compiled_once():
    case = Case(9, 3, 4, ("gaussian-compiled",))
    assert measure.measure(case, CPU, 1)[0].skipped is None
    assert measure.measure(dataclasses.replace(case, rows=11), CPU, 1)[0].skipped is None
    with torch.compiler.set_stance("fail_on_recompile"):
        (again,) = measure.measure(dataclasses.replace(case, distribution="wide"), CPU, 1)
    assert again.skipped is None


@pytest.mark.parametrize("name", ["cauchy", "cauchy-table", "default", "activation"])
def test_a_cauchy_contender_runs_that_kernel(name):
    with kernels_seen() as seen:
        measure.Runner(name, Case(9, 3, 4), CPU).step()
    assert seen == {"cauchy"}


def test_a_wide_trained_layer_repeats_trained_curves(monkeypatch):
    monkeypatch.setattr(contenders, "_MOST_TRAINED_WIDTH", 2)
    layer = CONTENDERS["cauchy"].build(Case(9, 5, 3, trained=True))
    assert (layer.control_x - torch.linspace(-1, 1, 6)).abs().amax(-1).min() > 1e-3
    assert torch.equal(layer.control_y[2, 2:4], layer.control_y[0, :2])


@pytest.mark.usefixtures("_visible_passes")
def test_a_wrong_result_is_an_error(monkeypatch, capsys):
    forward = cpu.CpuBackend.forward
    monkeypatch.setattr(cpu.CpuBackend, "forward", lambda *a: (forward(*a)[0] * 1.001, Kept()))
    assert bench("--shape 9x3x4 --contenders cauchy --json") == 1
    printed = capsys.readouterr()
    assert "GPLinear, untied on 9 x 3 x 4: the result is wrong" in printed.err
    assert printed.out == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--points 65", "--points must be from 1 to 64; got 65"),
        ("--threads 0", "--threads must be at least 1"),
        ("--rounds 0", "--rounds must be at least 1"),
        ("--device gpu", "device 'gpu' cannot be used here"),
        ("--device meta", "cannot be timed"),
        ("--backend cuda", "the cuda backend cannot serve cpu"),
        ("--contenders conv", "conv needs --image"),
        ("--image 4x4 --contenders auto", "auto is no convolution"),
        ("--shape 1x1000000x1000000", "needs"),
        ("--shape 1000000000000x8x8", "the inputs and outputs of .* needs"),
    ],
)
def test_bad_options(options, message, capsys):
    assert bench(options) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("shape", ["8x8", "0x8x8", "axbxc"])
def test_a_bad_shape(shape, capsys):
    with pytest.raises(SystemExit):
        bench(f"--shape {shape}")
    assert f"expected ROWSxINPUTSxOUTPUTS, as in 64x8x8; got {shape}" in capsys.readouterr().err

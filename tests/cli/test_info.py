import pytest

from kstgp_fast import cli
from kstgp_fast._core.curves import Kept
from kstgp_fast.backends import cpu
from kstgp_fast.cli import info


@pytest.fixture(autouse=True)
def _cpu_backends_only(monkeypatch):
    monkeypatch.setattr(info.backends, "NAMES", ("cpu", "reference"))


def test_info_checks_each_backend(capsys):
    assert cli.main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"cpu: SIMD kernels, {cpu.instruction_sets()[0]}" in output
    assert output.count("self-check passed") == 2


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_info_fails_for_a_wrong_kernel(capsys, monkeypatch, factor):
    forward = cpu.CpuBackend.forward
    monkeypatch.setattr(cpu.CpuBackend, "forward", lambda *a: (forward(*a)[0] * factor, Kept()))
    assert cli.main(["info"]) == 1
    assert "self-check FAILED" in capsys.readouterr().out


def test_info_makes_a_layers_usual_call_too(capsys, monkeypatch):
    forward = cpu.CpuBackend.forward  # Only a layer's call has a bias, which this drops.
    monkeypatch.setattr(cpu.CpuBackend, "forward", lambda *a: forward(*a[:3], None, a[4]))
    assert cli.main(["info"]) == 1
    assert "self-check FAILED" in capsys.readouterr().out

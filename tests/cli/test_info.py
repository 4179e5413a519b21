import pytest

from kstgp_fast import cli
from kstgp_fast._core.curves import Kept
from kstgp_fast._ops import transforms
from kstgp_fast.backends import cpu
from kstgp_fast.cli import info

from ..support.routes import USABLE_ROUTES


@pytest.fixture(autouse=True)
def _cpu_backends_only(monkeypatch):
    monkeypatch.setattr(info.backends, "NAMES", ("cpu", "reference"))


def test_info_checks_each_backend(capsys):
    assert cli.main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"cpu: SIMD kernels, {cpu.instruction_sets()[0]}" in output
    assert output.count("self-check passed") == 2


@pytest.mark.parametrize("factor", [1.001, float("nan")])
@pytest.mark.usefixtures("_visible_passes")
def test_info_fails_for_a_wrong_kernel(capsys, monkeypatch, factor):
    forward = cpu.CpuBackend.forward
    monkeypatch.setattr(cpu.CpuBackend, "forward", lambda *a: (forward(*a)[0] * factor, Kept()))
    assert cli.main(["info"]) == 1
    assert "self-check FAILED" in capsys.readouterr().out


@pytest.mark.usefixtures("_visible_passes")
def test_info_makes_a_layers_usual_call_too(capsys, monkeypatch):
    forward = cpu.CpuBackend.forward  # Only a layer's call has a bias, which this drops.
    monkeypatch.setattr(cpu.CpuBackend, "forward", lambda *a: forward(*a[:3], None, a[4]))
    assert cli.main(["info"]) == 1
    assert "self-check FAILED" in capsys.readouterr().out


def test_info_fails_where_torch_breaks_the_transforms(capsys, monkeypatch):
    def refuse(*_):
        raise RuntimeError("must override the setup_context")

    monkeypatch.setattr(transforms._Transformed, "apply", refuse)
    assert cli.main(["info"]) == 1
    output = capsys.readouterr().out
    assert "self-check FAILED for torch.func (" in output
    assert "setup_context" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "route", [r for r in USABLE_ROUTES if "triton" in r.name], ids=lambda r: r.name
)
def test_info_checks_the_rational_series(route, capsys, monkeypatch):
    """The fault is planted in the float32 call alone, so the other shows a pass."""
    monkeypatch.setattr(info.backends, "NAMES", ("triton", "reference"))
    series = {kind: check for kind, check in info._CHECKS.items() if "cauchy table" in kind}
    monkeypatch.setattr(info, "_CHECKS", series)
    with route.activate():
        from kstgp_fast.backends.triton.rational import layer

        rough = layer.ACCURACIES["bfloat16"]
        monkeypatch.setitem(layer.ACCURACIES, "full", rough)
        assert cli.main(["info"]) == 1
    assert "self-check FAILED for cauchy table (" in capsys.readouterr().out

"""When the backend is offered, and where it launches."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast.backends import triton as backend

from ..test_choice import run_python

triton = pytest.importorskip("triton")
CUDA = torch.device("cuda")


def test_asking_about_the_cpu_does_not_import_triton():
    output = run_python(
        """
        import os, sys, kstgp_fast as kg, torch
        from kstgp_fast.backends.triton import why_missing
        print("triton" in kg.available_backends("cpu"), "triton" in sys.modules)
        import triton
        os.environ["TRITON_INTERPRET"] = "1"
        print(why_missing(torch.device("cpu")))
        """,
        TRITON_INTERPRET="0",
    )
    assert output == "False False\nTriton was imported before TRITON_INTERPRET=1 was set\n"


def test_the_interpreter_is_offered_only_inside_its_route():
    assert "triton" not in kg.available_backends("cpu")


def test_each_cause_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv("CC", "cc")
    assert backend.why_missing(CUDA) is None
    assert "GPU tensors only" in backend.why_missing(torch.device("mps"))
    with monkeypatch.context() as patch:
        patch.setattr("sysconfig.get_path", lambda _: "/absent")
        assert "Python's headers" in backend.why_missing(CUDA)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "C compiler" in backend.why_missing(CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "capability 8.0" in backend.why_missing(CUDA)
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(triton, "__version__", "3.6.0")
        patch.setattr("numpy.__version__", "2.4.0")
        assert "numpy older than 2.4" in backend.why_missing(torch.device("cpu"))
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    assert "3.6 or later; found 3.5.1" in backend.why_missing(CUDA)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "kstgp_fast[gpu]" in backend.why_missing(CUDA)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert backend.why_missing(CUDA) == "torch sees no GPU"


@pytest.mark.usefixtures("triton_route")
def test_a_launch_makes_its_tensors_device_current(monkeypatch):
    from kstgp_fast.backends.triton import launch

    events = []

    @contextlib.contextmanager
    def device_of(tensor):
        events.append(tensor.device)
        yield
        events.append("restored")

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    kernel = {(1,): lambda *_, **__: events.append("launched")}
    launch.launch(kernel, (1,), SimpleNamespace(device="cuda:1"))
    assert events == ["cuda:1", "launched", "restored"]

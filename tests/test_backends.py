"""Choosing a backend, and what happens when one is missing."""

import threading

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast.backends import backend_for, cpu

from .processes import run_python
from .routes import ROUTES

CPU = torch.device("cpu")


@pytest.mark.parametrize("candidate", ROUTES, ids=lambda route: route.name)
def test_route_takes_part_in_the_suite(candidate):
    """Its skips are the list of what this machine cannot test."""
    if candidate.missing:
        pytest.skip(candidate.missing)
    with candidate.activate():
        assert candidate.name.startswith(backend_for(torch.device(candidate.device)).name)


def test_the_default_is_the_best_instruction_set():
    assert kg.available_backends("cpu")[0] == "cpu"
    assert kg.available_backends("cpu")[-1] == "reference"
    assert backend_for(CPU).instruction_set == cpu.instruction_sets()[0]


def test_use_backend_nests_and_restores_after_an_error():
    with kg.use_backend("reference"):
        with pytest.raises(KeyError), kg.use_backend("cpu"):
            raise KeyError(backend_for(CPU).name)
        assert backend_for(CPU).name == "reference"
    assert backend_for(CPU).name == "cpu"


def test_use_backend_belongs_to_one_thread():
    seen = []
    with kg.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(backend_for(CPU).name))
        thread.start()
        thread.join()
    assert seen == ["cpu"]


def test_backward_follows_its_forward(monkeypatch):
    layer = kg.GPLinear(3, 2)
    with kg.use_backend("reference"):
        y = layer(torch.rand(4, 3))
    monkeypatch.setattr(cpu.CpuBackend, "backward", None)
    y.sum().backward()
    assert layer.control_y.grad.abs().sum() > 0


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match=r"'reference'.*got 'fast'"):
        kg.use_backend("fast")
    with pytest.raises(ValueError, match=r"'baseline'.*got 'mmx'"):
        kg.use_backend("cpu", instruction_set="mmx")


def test_without_the_extension_it_warns_once_and_says_why():
    output = run_python("""
        import sys, warnings
        sys.modules["kstgp_fast._native"] = None
        import torch, kstgp_fast as kg
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            layer = kg.GPLinear(3, 2)
            for _ in range(3):
                layer(torch.rand(4, 3)).sum().backward()
        print([str(warning.message) for warning in caught], kg.available_backends())
        try:
            kg.use_backend("cpu")
        except RuntimeError as error:
            print(error)
    """)
    assert output.count("uses the reference backend") == 1
    assert "['reference']" in output
    assert "the cpu backend is not available: the extension was not built" in output


def test_a_fresh_process_obeys_the_environment_forks_and_stays_light():
    output = run_python(
        """
        import os, sys, torch, kstgp_fast as kg
        from kstgp_fast.backends import backend_for
        layer, x = kg.GPLinear(16, 32), torch.rand(512, 16)
        torch.set_num_threads(2)
        y = layer(x)
        y.sum().backward()
        if (child := os.fork()) == 0:
            os._exit(0 if (layer(x).detach().numpy() == y.detach().numpy()).all() else 1)
        print(os.waitpid(child, 0)[1], backend_for(x.device).instruction_set)
        print("torch._dynamo" in sys.modules, (torch.tensor(1e-39) * 2).item() > 0)
        """,
        KSTGP_FAST_INSTRUCTION_SET="baseline",
    )
    assert output.split() == ["0", "baseline", "False", "True"]


@pytest.mark.parametrize("device", ["gpu", None])
def test_an_unknown_device_is_named(device):
    with pytest.raises(ValueError, match=f"device must be such as 'cpu' .* got {device!r}"):
        kg.available_backends(device)


@pytest.mark.filterwarnings("error")
def test_the_meta_device_loses_no_fast_path():
    layer = kg.GPLinear(3, 2, device="meta")
    assert layer.choose_method(torch.empty(40, 3, device="meta")).method == "exact"

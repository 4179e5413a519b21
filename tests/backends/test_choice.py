"""Choosing a backend, and what happens when one is missing."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kstgp_fast as kg
from kstgp_fast.backends import backend_for, cpu
from kstgp_fast.backends.reference import REFERENCE

from ..support import own_points
from ..support.processes import run_python
from ..support.routes import ROUTES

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


@pytest.mark.usefixtures("_visible_passes")
def test_backward_follows_its_forward(monkeypatch):
    layer = own_points.GPLinear(3, 2)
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
        layer, x = kg.GPLinear(16, 32, tied=False), torch.rand(512, 16)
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
    layer = own_points.GPLinear(3, 2, device="meta")
    assert layer.choose_method(torch.empty(40, 3, device="meta")).method == "exact"


@pytest.fixture
def served_by(monkeypatch, _visible_passes):
    """The name of the backend of each forward pass, in order."""
    names = []

    def spy_on(kind):
        run = kind.forward
        monkeypatch.setattr(kind, "forward", lambda own, *a: names.append(own.name) or run(own, *a))

    spy_on(cpu.CpuBackend)
    spy_on(type(REFERENCE))
    return names


def in_another_thread(call):
    """As autograd's CUDA threads, it inherits no context variable."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


def double_problem():
    return own_points.GPLinear(3, 3).double(), torch.rand(
        4, 3, dtype=torch.float64, requires_grad=True
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("run", [lambda call: call(), in_another_thread], ids=["here", "thread"])
@pytest.mark.parametrize(
    ("first", "during_backward"), [("reference", None), (None, "reference"), ("reference", "cpu")]
)
def test_a_recomputed_forward_takes_the_backend_of_the_first(
    served_by, first, during_backward, run, reentrant
):
    def forcing(name):
        return kg.use_backend(name) if name else contextlib.nullcontext()

    layer, x = double_problem()
    with forcing(first):
        y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant)
    with forcing(during_backward):
        run(y.sum().backward)
    assert served_by == [first or "cpu"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_recomputed_call_has_its_own_backend(served_by, reentrant):
    layer, x = double_problem()

    def mixed(x):
        hidden = layer(x)
        with kg.use_backend("reference"):
            return layer(hidden).sin()

    y = checkpoint(mixed, x, use_reentrant=reentrant)
    with kg.use_backend("cpu"), kg.use_backend("reference"):
        y = checkpoint(lambda x: layer(x).sin(), y, use_reentrant=reentrant)
    served_by.clear()
    y.sum().backward()
    assert served_by == ["reference", "cpu", "reference"]


def test_a_compiled_backward_follows_its_forward(monkeypatch):
    torch.compiler.reset()
    layer, x = double_problem()
    with kg.use_backend("reference"):
        y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    monkeypatch.setattr(cpu.CpuBackend, "backward", None)
    in_another_thread(y.sum().backward)
    assert layer.control_y.grad.abs().sum() > 0


def test_importing_makes_the_first_vector_math_call_on_one_element():
    output = run_python("""
        import torch
        class Calls(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ == "exp":
                    print(args[0].numel(), args[0].device)
                return function(*args, **(kwargs or {}))
        with torch.device("meta"), Calls():
            import kstgp_fast
    """)
    assert output.split() == ["1", "cpu"]

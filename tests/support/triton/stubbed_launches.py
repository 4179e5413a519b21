"""Runs default layers on CPU tensors as for an H100, with the driver's launch call stubbed out.

It needs a process without the interpreter, and prints JSON:

    python -m tests.support.triton.stubbed_launches arguments    # of each launch, in two steps
    python -m tests.support.triton.stubbed_launches time         # microseconds of Python a step
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

import kstgp_fast as kg
from kstgp_fast import backends
from kstgp_fast.backends.gpu import product
from kstgp_fast.backends.triton import launch, load
from kstgp_fast.benchmark import peers, timing

from .ahead_of_time import TARGETS


@contextlib.contextmanager
def stubbed(on_launch):
    def without_loading(kernel):
        kernel._run = on_launch

    driver = SimpleNamespace(
        get_current_device=lambda: -1,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS["sm_90"],
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(CompiledKernel, "_init_handles", without_loading),
        mock.patch.object(torch.cuda, "current_device", driver.get_current_device),
        mock.patch.object(launch, "_gpu", return_value=launch.Machine(132, False, True, 90)),
        mock.patch.object(backends, "_best", {torch.device("cpu"): load()}.get),
    ):
        yield


def stepper(layer, x, autocast=False):
    call = torch.autocast("cpu", torch.bfloat16)(layer) if autocast else layer
    grad, leaves = (
        torch.ones(len(x), 2, dtype=torch.bfloat16 if autocast else None),
        [x, *layer.parameters()],
    )

    def step():
        call(x).backward(grad)
        for leaf in leaves:
            leaf.grad = None

    return step


def arguments():
    """The first step finds each kernel through Triton, and the second remembers it."""
    steps, searches = (
        [],
        mock.create_autospec(triton.JITFunction.run, side_effect=triton.JITFunction.run),
    )

    def record(*given):
        shown = [[*t.shape, str(t.dtype)] if torch.is_tensor(t) else t for t in given]
        steps[-1]["launches"].append(repr(shown[:6] + shown[7:]))  # Its metadata is a new object.

    step = stepper(kg.GPLinear(5, 2), torch.randn(4, 5, requires_grad=True))
    with stubbed(record), mock.patch.object(triton.JITFunction, "run", searches):
        for _ in range(2):
            steps.append({"launches": []})
            step()
            steps[-1]["searches"] = searches.call_count
    return steps


def time():
    """The tensors are tiny, so that torch's operators cost both layers only their calls.

    "ours" stubs the launch where we call Triton, and "with Triton's" where that calls the driver.
    """
    torch.set_num_threads(1)
    peer, x, found = peers.GaussianBasis(5, 2, 6), torch.randn(2, 5, requires_grad=True), {}

    def nothing(*_):
        pass

    for index, name in enumerate(("float32", "autocast", "weights not kept")):
        product._KEPT_WEIGHT_BYTES *= name != "weights not kept"
        # Each gain gets launchers of its own.
        layers = {"ours": kg.GPLinear(5, 2, gain=1 + index), "gaussian": peer}
        layers["with Triton's"] = kg.GPLinear(5, 2, gain=-1 - index)
        steps = {key: stepper(layer, x, name == "autocast") for key, layer in layers.items()}
        with stubbed(nothing):
            with mock.patch.object(CompiledKernel, "__getitem__", return_value=nothing):
                steps["ours"]()
            steps["with Triton's"]()
            times = timing.interleaved(steps, x.device, 101)
        found[name] = {key: round(1e6 * seconds) for key, seconds in times.items()}
    return found


if __name__ == "__main__":
    json.dump({"arguments": arguments, "time": time}[sys.argv[1]](), sys.stdout)

"""Devices, streams, CUDA graphs and changing shapes."""

import copy
import random

import pytest
import torch

import kstgp_fast as kg

from ..support import oracle, own_points

WIDTH = 24
LAYERS = {
    "default": lambda **where: kg.GPLinear(WIDTH, 40, **where),
    "exact": lambda **where: own_points.GPLinear(
        WIDTH, 40, method="exact", learn_kernel=True, **where
    ),
    "tied": lambda **where: own_points.GPLinear(WIDTH, 40, tied=True, learn_kernel=True, **where),
    "activation": lambda **where: own_points.GPActivation(WIDTH, learn_kernel=True, **where),
    "table": lambda **where: own_points.GPLinear(WIDTH, 40, method="table", **where),
    "cauchy": lambda **where: own_points.GPLinear(
        WIDTH, 40, kernel="cauchy", method="exact", **where
    ),
    "cauchy table": lambda **where: own_points.GPLinear(
        WIDTH, 40, kernel="cauchy", method="table", **where
    ),
    "cauchy activation": lambda **where: own_points.GPActivation(WIDTH, kernel="cauchy", **where),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


def step(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]


def assert_right(found, layer, x):
    with kg.use_backend("reference"):
        wanted = step(copy.deepcopy(layer).to("cpu", torch.float64), x.to("cpu", torch.float64))
    errors = [oracle.error(got, want) for got, want in zip(found, wanted, strict=True)]
    assert errors[0] < 2e-5
    assert errors[1] < 2e-4
    assert all(error < 2e-3 for error in errors)


def rows_on(device, count=300):
    return 2 * torch.rand(count, WIDTH, device=device) - 1


@each_layer
def test_tensors_on_a_device_that_is_not_current(gpu, kind):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    layer, x = LAYERS[kind](device="cuda:1"), rows_on("cuda:1")
    with torch.cuda.device(0):
        found = step(layer, x)
        assert torch.cuda.current_device() == 0
    assert all(tensor.device == x.device for tensor in found)
    assert_right(found, layer, x)


@each_layer
def test_a_side_stream(gpu, kind):
    """x is NaN until the busy side stream fills it, so a launch on another stream reads NaN."""
    layer, values = LAYERS[kind](device=gpu.device), rows_on(gpu.device)
    x, busy = torch.full_like(values, torch.nan), torch.ones(4096, 4096, device=gpu.device)
    step(layer, values)  # Compiling would give the side stream time to finish.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
        found = step(layer, x.copy_(values))
    torch.cuda.synchronize()
    assert_right(found, layer, values)


@each_layer
def test_construction_on_the_meta_device(gpu, kind):
    layer = LAYERS[kind](device="meta").to_empty(device=gpu.device)
    for tensor in layer.state_dict().values():
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            tensor.fill_(torch.nan)
    layer.reset_parameters()
    x = rows_on(gpu.device)
    assert_right(step(layer, x), layer, x)


@each_layer
def test_a_step_never_waits_for_the_host(gpu, kind):
    layer, x = LAYERS[kind](device=gpu.device), rows_on(gpu.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(found, layer, x)


@each_layer
def test_a_cuda_graph_replays_with_new_inputs_and_parameters(gpu, kind):
    layer, x = LAYERS[kind](device=gpu.device), rows_on(gpu.device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(layer, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        found = step(layer, x)
    for _ in range(2):
        x.copy_(rows_on(gpu.device))
        layer.control_y.data.add_(0.1 * torch.randn_like(layer.control_y))
        graph.replay()
        assert_right(found, layer, x)


@each_layer
def test_200_row_counts_compile_a_bounded_number_of_kernels(gpu, kind, monkeypatch):
    triton = pytest.importorskip("triton")
    compiled = []
    hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    layer = LAYERS[kind](device=gpu.device)
    for count in random.Random(0).sample(range(1, 5000), 200):
        x = rows_on(gpu.device, count)
        found = step(layer, x)
    assert_right(found, layer, x)
    assert len(compiled) <= (0 if gpu.name.startswith("cuda") else 24), compiled

"""Whole models on a GPU, used as the docs use them."""

import copy

import pytest
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast.backends import backend_for

from ..support import oracle, own_points
from ..support.layers import ByFormula, assert_all_close, roughened, step, steps_of

MODELS = {
    "default": (lambda: kg.GPLinear(70, 40), (3, 100, 70)),
    "default convolution": (lambda: kg.GPConv2d(4, 24, 3, padding=1), (5, 4, 9, 9)),
    "convolution": (lambda: own_points.GPConv2d(4, 24, 3, padding=1), (5, 4, 9, 9)),
    "tied convolution": (lambda: own_points.GPConv1d(4, 24, 3, stride=2, tied=True), (5, 4, 40)),
    "network": (lambda: kg.KSTNetwork(24, 2, repetitions=39), (300, 24)),
    "blocks": (lambda: kg.KSTNetwork(24, 2, repetitions=149, block_size=64), (300, 24)),
}


def problem(kind):
    build, shape = MODELS[kind]
    return roughened(build()), 2 * torch.rand(shape) - 1


def by_formula(model, x):
    return step(ByFormula(copy.deepcopy(model).double()), x.double())


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_and_the_frozen_model(gpu, kind):
    model, x = problem(kind)
    want = by_formula(model, x)
    model, x = model.to(gpu.device), x.to(gpu.device)
    with steps_of(backend_for(x.device)) as ran:
        got = step(model, x)
    assert ran == {"forward", "backward"}
    assert_all_close([got[0], kg.freeze(model)(x)], want[:1] * 2, 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)


@pytest.mark.parametrize("kind", ["default", "default convolution", "network"])
def test_torch_compile(gpu, kind):
    model, x = problem(kind)
    want = by_formula(model, x)
    model = model.to(gpu.device)
    torch.compiler.reset()
    assert_all_close(
        step(model, x.to(gpu.device), torch.compile(model, fullgraph=True)), want, 2e-4
    )


@pytest.mark.parametrize("build", [kg.GPLinear, own_points.GPLinear])
def test_autocast(gpu, build):
    layer, x = roughened(build(24, 40)), torch.rand(300, 24).bfloat16()
    want = by_formula(layer, x)
    with torch.autocast(gpu.device, torch.bfloat16):
        got = step(layer.to(gpu.device), x.to(gpu.device))
    assert [t.dtype for t in got[:3]] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert_all_close(got, want, 2e-2)


@pytest.mark.parametrize("kind", ["default", "network"])
def test_second_derivatives(gpu, kind):
    def gradients(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, next(model.parameters())])

    model, x = problem(kind)
    want = gradients(ByFormula(copy.deepcopy(model).double()), x.double())
    assert_all_close(gradients(model.to(gpu.device), x.to(gpu.device)), want, 2e-4)


def test_training_then_editing_and_saving(gpu, tmp_path):
    x = 2 * torch.rand(300, 3, device=gpu.device) - 1
    target = torch.sin(3 * x[:, :1]) + x[:, 1:2] ** 2
    network = kg.KSTNetwork(3, repetitions=2, device=gpu.device)
    optimizer = torch.optim.Adam(kg.parameter_groups(network, lr=0.05))
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x), target).backward()
        optimizer.step()
    network.grow(3, optimizer)
    kg.refine(network, x, 8)
    kg.move_points(network, x)
    x = x[:, kg.prune(network, x, threshold=0.1).kept_inputs]
    assert x.shape[1] == 2
    assert oracle.error(network(x), target) < 0.2
    kg.save(network, tmp_path / "network.npz")
    assert torch.equal(kg.load(tmp_path / "network.npz", device=gpu.device)(x), network(x))

"""No optimizer goes on stepping while it trains nothing."""

import copy

import pytest
import torch
from torch import optim

import kstgp_fast as kg

OPTIMIZERS = {
    "adam": lambda model: optim.Adam(kg.parameter_groups(model, 0.01)),
    "fused": lambda model: optim.AdamW(model.parameters(), 0.01, fused=True),
    "sgd": lambda model: optim.SGD(model.parameters(), 0.01, momentum=0.9),
    "adagrad": lambda model: optim.Adagrad(model.parameters(), 0.01),
    "lbfgs": lambda model: optim.LBFGS(model.parameters(), 0.1, max_iter=3),
}


def prune(model, x, **options):
    still = x * torch.tensor([1, 0])
    assert kg.prune(model, still, 1e-4, **options).kept_inputs == [0]


EDITS = {
    "refine": lambda model, x, **options: kg.refine(model, x, 12, **options),
    "move_points": lambda model, x, **options: kg.move_points(model, x, 4, **options),
    "prune": prune,
    "fit": lambda model, x, **options: kg.fit(model, x, x.sum(1).sin(), max_points=4, **options),
}


def train(model, optimizer, x):
    def loss():
        optimizer.zero_grad()
        value = (model(x[:, : model.in_features]) - x[:, :1].cos()).square().mean()
        value.backward()
        return value

    optimizer.step(loss)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("edit", EDITS)
def test_a_passed_optimizer_goes_on_and_another_raises(edit, kind):
    model, x = kg.GPNetwork([2, 3, 1], bias=False), torch.rand(60, 2)
    passed, forgotten = OPTIMIZERS[kind](model), OPTIMIZERS[kind](model)
    train(model, passed, x)
    EDITS[edit](model, x, optimizers=[passed])
    before = copy.deepcopy(model)
    train(model, passed, x)
    held = {id(p) for group in passed.param_groups for p in group["params"]}
    assert held == set(map(id, model.parameters()))
    assert not any(map(torch.equal, model.parameters(), before.parameters()))
    with pytest.raises(RuntimeError, match="Pass the optimizer to that call"):
        train(model, forgotten, x)


def test_a_bias_that_pruning_adds_is_trained():
    layer, x = kg.GPLinear(2, 1, bias=False), torch.rand(60, 2)
    optimizer = OPTIMIZERS["adam"](layer)
    prune(layer, x, optimizers=optimizer)
    assert any(parameter is layer.bias for parameter in optimizer.param_groups[0]["params"])


def test_growth_retires_what_it_replaces():
    network = kg.KSTNetwork(2)
    forgotten = OPTIMIZERS["adam"](network)
    network.grow(3)
    with pytest.raises(RuntimeError, match="grow replaced it"):
        forgotten.step()


def test_an_edit_that_fails_or_keeps_the_shapes_leaves_every_optimizer_working():
    model, x = kg.GPNetwork([2, 3, 1]), torch.rand(60, 2)
    optimizer = OPTIMIZERS["adam"](model)
    train(model, optimizer, x)
    with pytest.raises(ValueError, match="over max_change"):
        kg.move_points(model, x, 2, max_change=0, optimizers=[optimizer])
    with pytest.raises(ValueError, match="holds none of this model's parameters"):
        kg.refine(model, x, 12, optimizers=[OPTIMIZERS["adam"](kg.GPLinear(1, 1))])
    kg.move_points(model, x)
    train(model, optimizer, x)
    assert [optimizer.state[parameter]["step"] for parameter in model.parameters()] == [2] * 5


def test_positions_that_hold_still_get_no_gradient_until_they_are_asked_for():
    model, x = kg.GPNetwork([2, 3, 1], learn_kernel=True), torch.rand(60, 2)
    model.layers[1].control_x.requires_grad_(False)

    def with_gradients():
        model(x).sum().backward()
        return {name for name, p in model.named_parameters() if p.grad is not None}

    trained = with_gradients()
    for _ in range(2):
        kg.parameter_groups(model, 0.1, positions=False)
    assert with_gradients() == {"layers.0.control_y", "layers.1.control_y", "layers.1.bias"}
    kg.refine(model, x, 8)
    kg.parameter_groups(model, 0.1)
    assert with_gradients() == trained

import copy
import functools

import pytest
import torch
from torch import optim

import kstgp_fast as kg

from ...support.networks import VARIANTS, network
from ...support.oracle import error

X = torch.rand(64, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) * 2 - 1
TARGET = torch.stack([(3 * X[:, 0] * X[:, 1]).sin(), X[:, 2] * X[:, 3]], dim=1)


def train(net, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (net(X) - TARGET).square().mean()
        loss.backward()
        optimizer.step()
    return loss


@pytest.mark.parametrize("variant", VARIANTS)
def test_new_units_have_no_effect_and_then_learn(variant):
    net = network(variant, units=1)
    optimizer = optim.Adam(kg.parameter_groups(net, 0.03))
    live_graph = train(net, optimizer, 40)
    small, small_optimizer = copy.deepcopy((net, optimizer))
    net.grow("kolmogorov", optimizer)
    assert net.repetitions == 10
    assert error(net(X), small(X)) < 1e-14

    # The old units take exactly the step that they would have taken.
    new_inner = net.inner.control_y[1:].clone()
    train(net, optimizer, 1), train(small, small_optimizer, 1)
    for grown, old in zip(net.parameters(), small.parameters(), strict=True):
        assert error(grown[tuple(map(slice, old.shape))], old) < 1e-12

    loss = train(net, optimizer, 100)
    assert loss < 0.5 * train(small, small_optimizer, 100) < live_graph
    assert (net.inner.control_y[1:] != new_inner).all()
    rebuilt = kg.KSTNetwork.from_config(net.config(), dtype=torch.float64)
    rebuilt.load_state_dict(net.state_dict())
    assert torch.equal(rebuilt(X), net(X))


@pytest.mark.parametrize("units", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(optim.SGD, momentum=0.9),
        functools.partial(optim.AdamW, amsgrad=True, fused=True),
        functools.partial(optim.RMSprop, centered=True, momentum=0.5),
        *(optim.SGD, optim.Adafactor, optim.Adagrad, optim.Adadelta, optim.Adamax),
        *(optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop),
    ],
)
def test_each_optimizer_keeps_its_state_and_trains_the_new_units(make, units):
    net = network(units=units)
    optimizer = make(net.parameters(), lr=1e-3)
    train(net, optimizer, 3)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    net.grow(4, optimizer)
    after = optimizer.state_dict()["state"]
    assert after.keys() == before.keys()
    for index, state in before.items():
        for key, old in state.items():
            assert torch.equal(after[index][key][tuple(map(slice, old.shape))], old)
    new_inner = net.inner.control_y[units:].clone()
    assert train(net, optimizer, 3).isfinite()
    assert (net.inner.control_y[units:] != new_inner).any()


def test_adams_first_steps_for_new_units_stay_near_the_learning_rate():
    net = network(units=3)
    optimizer = optim.Adam(net.parameters(), lr=1e-4)
    train(net, optimizer, 300)
    net.grow(7, optimizer)
    train(net, optimizer, 20)
    assert 0 < net.outer.control_y[:, 3:].abs().mean() < 20 * 1e-4


def test_growth_keeps_gradients_frozen_parameters_and_moved_points():
    net = network("learned kernel", units=2)
    net.outer.control_x.requires_grad_(False)
    with torch.no_grad():
        net.inner.control_x[:, 0].mul_(10).add_(50)
        net.inner.spacing[0] *= 10
    net(X).sum().backward()
    grad = net.inner.control_y.grad
    net.grow(3)
    assert torch.equal(net.inner.control_y.grad, torch.cat([grad, 0 * grad]))
    assert not net.outer.control_x.requires_grad
    assert error(net.inner.control_x[2:], net.inner.control_x[:2]) < 1e-12
    assert net.inner.lengthscale[2:, 0].min() > 3


def test_an_edited_network_grows_onto_its_data():
    net, x = network(units=2), 10 + 3 * X
    kg.move_points(net, x)
    kg.refine(net, x, 8)
    want = net(x)
    net.grow(4)
    assert error(net(x), want) < 1e-14
    new_points = net.inner.control_x[2:]
    assert 6.5 < new_points.min() < 7.5 < 12.5 < new_points.max() < 13.5


def test_a_refused_growth_changes_nothing():
    net = network(units=3)
    optimizer = optim.Adam(net.parameters())
    train(net, optimizer, 1)
    optimizer.state[net.outer.control_y]["packed"] = torch.zeros(5)
    before = [id(p) for p in net.parameters()]
    for arguments, message in [
        ((1,), "at least 2; got 1"),
        ((10**12,), "neurons .* is available"),
        ((5, optim.LBFGS(net.parameters())), "LBFGS"),
        ((5, optim.Adam(network().parameters())), "none of this model's"),
        ((5, "adam"), "must be a torch optimizer"),
        ((5, optimizer), "'packed' of shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            net.grow(*arguments)
    assert net.repetitions == 2
    assert [id(p) for p in net.parameters()] == before
    assert [id(p) for p in optimizer.param_groups[0]["params"]] == before

"""A new layer's parameters, the likelihood fit, and that nothing is cached between calls."""

import copy

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast import functional as F

from ..support import oracle, own_points
from ..support.layers import formula

LAYERS = {
    "linear": lambda: own_points.GPLinear(4, 3),
    "tied": lambda: own_points.GPLinear(4, 3, tied=True),
    "learned kernel": lambda: own_points.GPLinear(4, 3, learn_kernel=True),
    "activation": lambda: own_points.GPActivation(4),
    "network": lambda: kg.KSTNetwork(4, 2, repetitions=2),
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


def log_posterior(layer, scales=(1, 1, 1)):
    control_x, control_y, *kernel = (t.detach().double() for t in layer.curve_parameters())
    kernel = [setting * scale for setting, scale in zip(kernel, scales, strict=True)]
    total = F.log_marginal_likelihood(control_x, control_y, *kernel, mean=layer.mean, profile=True)
    if layer.tied:
        total = total.mean(0, keepdim=True)
    for setting, median, sd in zip(kernel, (1.5 * 0.4, 1, 1e-2), (0.5, 1, 1), strict=True):
        total = total - 0.5 * ((setting / median).log() / sd) ** 2
    return total


def assert_at_a_maximum(layer):
    best = log_posterior(layer)
    inside = (layer.lengthscale > 0.21) & (layer.lengthscale < 1.5) & (layer.noise > 1.1e-3)
    assert inside.float().mean() > 0.7
    for index in range(3):
        for factor in (0.8, 1.25):
            scales = [factor if k == index else 1 for k in range(3)]
            assert (log_posterior(layer, scales) < best)[inside].all()


@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("shape", [(20, 20), (50, 60)], ids=["own draws", "pooled"])
@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
def test_each_new_kernel_is_fitted_to_its_own_curve(shape, mean, tied):
    layer = own_points.GPLinear(*shape, mean=mean, tied=tied)
    assert_at_a_maximum(layer)
    for setting, low, high in [(layer.lengthscale, 0.2, 1.6), (layer.noise, 1e-3, 0.1)]:
        assert low * 0.999 <= setting.min() <= setting.max() <= high * 1.001


@pytest.mark.parametrize("learn_kernel", [False, True])
def test_refit_follows_new_control_points(learn_kernel):
    layer = own_points.GPLinear(5, 4, learn_kernel=learn_kernel)
    before = layer.lengthscale.detach().clone()
    with torch.no_grad():
        layer.control_y.copy_(layer.control_x**2)
    layer.fit_kernel()
    assert (layer.lengthscale > before).float().mean() > 0.8
    assert_at_a_maximum(layer)


def test_control_points_start_on_the_domain():
    grid = own_points.GPLinear(3, 2, 5, domain=(2, 10)).control_x
    assert torch.equal(grid, torch.tensor([2.0, 4, 6, 8, 10]).expand(2, 3, 5))
    drawn = own_points.GPLinear(30, 2, domain=(2, 10), init=kg.CurveInit(points="random")).control_x
    assert 2 <= drawn.min() < 2.5 < 9.5 < drawn.max() <= 10
    assert drawn.std(dim=(0, 1)).min() > 0.3


def test_learned_kernel_trains_inside_its_bounds():
    layer = own_points.GPLinear(4, 3, learn_kernel=True)
    before = layer.alpha.detach().clone()
    layer(torch.rand(20, 4)).square().sum().backward()
    torch.optim.Adam(layer.parameters(), lr=1000).step()
    assert (layer.alpha != before).all()
    assert 0.0999 < layer.alpha.min() <= layer.alpha.max() < 100.1
    assert 0.99e-3 < layer.noise.min() <= layer.noise.max() < 0.101


def test_parameter_groups_slow_the_positions():
    model = torch.nn.Sequential(own_points.GPLinear(3, 4), torch.nn.Linear(4, 1))
    fast, slow = kg.parameter_groups(model, 0.1, weight_decay=0.01)
    assert [id(p) for p in slow["params"]] == [id(model[0].control_x)]
    assert (slow["lr"], slow["weight_decay"]) == (pytest.approx(0.01), 0)
    assert (len(fast["params"]), fast["lr"], fast["weight_decay"]) == (4, 0.1, 0.01)


def test_network_is_the_papers_formula():
    network, x = kg.KSTNetwork.paper(5, repetitions=2).double(), torch.rand(9, 5).double()
    units = oracle.gp_linear(x, *network.inner.curve_parameters())
    assert units.shape == (9, 3)
    want = oracle.gp_activation(units, *(t[0] for t in network.outer.curve_parameters())).sum(1)
    assert oracle.error(network(x)[:, 0], want) < 1e-9


@each_layer
def test_a_seed_fixes_training_and_nothing_reseeds(build):
    def train(seed):
        torch.manual_seed(seed)
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.rand(200, 4)).square().mean().backward()
            optimizer.step()
        return torch.cat([*(p.flatten() for p in model.parameters()), torch.rand(1)])

    first, again, other = train(1), train(1), train(2)
    assert torch.equal(first, again)
    assert not torch.equal(first[:-1], other[:-1])
    assert first[-1] != other[-1]


@each_layer
@torch.no_grad()
def test_every_call_sees_the_present_parameters(build):
    model, x = build().eval(), torch.rand(200, 4)

    def step():
        with torch.enable_grad():
            model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()

    edits = [
        lambda: model.load_state_dict(build().state_dict()),
        step,
        lambda: next(model.parameters()).data.add_(0.05),
        model.double,
    ]
    for edit in edits:
        before = model(x)
        edit()
        x = x.to(next(model.parameters()).dtype)
        fresh = build().to(x.dtype)
        fresh.load_state_dict(copy.deepcopy(model.state_dict()))
        assert torch.equal(model(x), fresh(x))
        assert not torch.equal(model(x).double(), before.double())


@pytest.mark.parametrize(
    ("dtype", "domain"),
    [
        (torch.float32, (0, 1e-12)),
        (torch.float32, (-1e15, 1e15)),
        (torch.float64, (0, 1e-60)),
        (torch.float64, (-1e60, 1e60)),
    ],
)
def test_the_narrowest_and_widest_domains_are_right(dtype, domain):
    layer = own_points.GPLinear(2, 3, domain=domain, dtype=dtype)
    x = torch.empty(40, 2, dtype=dtype).uniform_(*domain)
    precise = copy.deepcopy(layer).double()
    got, want = layer(x), formula(precise, x.double())
    assert oracle.error(got, want) < 2e-5
    found, right = (
        torch.autograd.grad(y.sum(), [model.control_x, model.control_y])
        for y, model in ((got, layer), (want, precise))
    )
    assert max(map(oracle.error, found, right)) < 2e-4

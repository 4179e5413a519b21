"""Which route a call takes, and that each gives the same numbers."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kstgp_fast as kg
from kstgp_fast._ops import dispatch
from kstgp_fast._ops.dispatch import Route

from ..support import oracle, own_points
from ..support.contract import assert_linear, inputs, neurons

each_tying = pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
LAYERS = {
    "summed": lambda: own_points.GPLinear(4, 3),
    "tied": lambda: own_points.GPLinear(4, 3, tied=True),
    "activation": lambda: own_points.GPActivation(4),
    "convolution": lambda: own_points.GPConv1d(2, 3, 2),
    "frozen": lambda: kg.freeze(own_points.GPLinear(4, 3)),
}
# Each way of calling, and the choices that it makes. An ordinary call needs none, and a registered
# operator looks again only for a transform.
WAYS = {
    "ordinary": (lambda layer: layer, []),
    "make_fx": (make_fx, [Route.TRACED]),
    "vmap": (torch.vmap, [Route.DIRECT]),
    "vjp": (lambda layer: lambda x: torch.func.vjp(layer, x), [Route.DIRECT]),
    "functionalize": (torch.func.functionalize, [Route.FORMULAS]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_has_its_route_chosen_once(name, way, monkeypatch):
    layer, chosen, choose = LAYERS[name](), [], dispatch.choose_route
    monkeypatch.setattr(
        dispatch, "choose_route", lambda *a: chosen.append(choose(*a)) or chosen[-1]
    )
    WAYS[way][0](layer)(inputs(5, 2, 4))
    assert chosen == WAYS[way][1]


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: own_points.GPLinear(4, 3), (4,), "x must have 4 features"),
        (lambda: own_points.GPActivation(4), (4,), "got a scalar"),
        (lambda: own_points.GPActivation(4, dim=-2), (4, 4), "dim must be from -1 to 0"),
        (lambda: kg.freeze(own_points.GPLinear(4, 3)), (4, 3), "x must have 4 features"),
    ],
)
def test_the_batch_of_a_vmap_cannot_stand_in_for_the_features(build, shape, message):
    with pytest.raises(ValueError, match=message):
        torch.vmap(build())(torch.rand(shape))


@each_tying
@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("shape", [(0, 3, 2), (1, 1, 2), (130, 7, 19)])
@pytest.mark.parametrize("wanted", [oracle.NAMES[:3], *([name] for name in oracle.NAMES[:3])])
def test_a_fixed_kernel_holds_the_contract(cpu_route, wanted, shape, mean, tied):
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width), tied=tied)]
    assert_linear(cpu_route, tensors, mean=mean, method="auto", wanted=wanted)


@each_tying
def test_the_bias_alone(tied):
    layer, grad = own_points.GPLinear(3, 4, tied=tied).requires_grad_(False), torch.randn(50, 4)
    layer.bias.requires_grad_()
    layer(inputs(50, 3)).backward(grad)
    assert oracle.error(layer.bias.grad, grad.sum(0)) < 2e-5


@each_tying
def test_saved_tensors_may_come_back_in_another_layout(tied):
    layer, x = own_points.GPLinear(3, 4, tied=tied), inputs(50, 3).requires_grad_()
    leaves = [x, *layer.parameters()]
    want = torch.autograd.grad(layer(x).square().sum(), leaves)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: torch.stack([tensor.detach()] * 2, dim=-1), lambda packed: packed[..., 0]
    ):
        loss = layer(x).square().sum()
    assert max(map(oracle.error, torch.autograd.grad(loss, leaves), want)) < 2e-5


@pytest.mark.parametrize("name", LAYERS)
def test_a_result_may_be_changed_in_place_and_differentiated_twice(name):
    layer, x = LAYERS[name](), inputs(5, 2, 4).requires_grad_()
    (want,) = torch.autograd.grad(layer(x).relu().sum(), x)
    loss = layer(x).relu_().sum()
    assert all(torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], want) for _ in "12")


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_of_zero_that_has_no_memory(name, create_graph):
    layer, x = LAYERS[name](), inputs(5, 2, 4).requires_grad_()
    leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(layer(x).sgn().sum(), leaves, create_graph=create_graph)
    assert all(torch.equal(grad, torch.zeros_like(grad)) for grad in grads)

"""A graph that holds the registered operators gives every derivative that the layer gives."""

import copy
from pathlib import Path

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kstgp_fast as kg

from ..support.layers import ByFormula, assert_all_close, roughened

RELEASED = Path(__file__).parents[1] / "support" / "released" / "e04bfbc"


def scalar(function):
    return lambda x: function(x).sin().sum()


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def second_gradient(function, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(scalar(function)(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


DERIVATIVES = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "dual": dual,
    "dual without grad": torch.no_grad()(dual),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(scalar(f))(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(scalar(f)))(torch.stack([x, -x])),
    "second gradient": second_gradient,
}
TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "jit": lambda model, x: torch.jit.trace(model, x),
}


def assert_same_derivatives(graph, want, x, tolerance):
    for name, derivative in DERIVATIVES.items():
        right = derivative(want, x.double())
        assert right.any(), name
        assert_all_close([derivative(graph, x)], [right], tolerance)


def small_model():
    layers = kg.GPLinear(2, 3), kg.GPActivation(3, base="tanh"), kg.GPLinear(3, 2, tied=True)
    return roughened(nn.Sequential(*layers).double())


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_of_the_forward_pass(tracer, frozen):
    model, x = small_model(), torch.randn(4, 2, dtype=torch.float64)
    graph = TRACERS[tracer](kg.freeze(model) if frozen else model, x)
    assert_same_derivatives(graph, nn.Sequential(*map(ByFormula, model)), x, 1e-9)


def test_a_graph_that_holds_the_backward_pass():
    model, x = small_model(), torch.randn(4, 2, dtype=torch.float64)

    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(scalar(model)(x), x)[0]

    graph = make_fx(slope)(x)
    assert "_layer_backward" in graph.code
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.target = torch.ops.aten.alias.default  # A detach would rightly end every derivative.
    graph.recompile()
    formulas = nn.Sequential(*map(ByFormula, model))
    assert_same_derivatives(graph, func.grad(scalar(formulas)), x, 1e-8)


def test_a_program_of_the_first_release():
    graph = torch.export.load(RELEASED / "layers.pt2").module()
    model = copy.deepcopy(torch.load(RELEASED / "layers.pt", weights_only=False)).double()
    assert_same_derivatives(graph, model, torch.randn(2, 2, 3, 3), 2e-3)

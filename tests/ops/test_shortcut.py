"""The short route to the CPU kernels gives what the general one gives."""

import pytest
import torch

import kstgp_fast as kg

from ..support import oracle
from ..support.contract import assert_linear, inputs, neurons

each_tying = pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])


def took_the_shortcut(y):
    return "PlainLayer" in y.grad_fn.name()


@each_tying
@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("shape", [(0, 3, 2), (1, 1, 2), (130, 7, 19)])
@pytest.mark.parametrize("wanted", [oracle.NAMES[:3], *([name] for name in oracle.NAMES[:3])])
def test_it_holds_the_contract(cpu_route, wanted, shape, mean, tied):
    rows, width, outputs = shape
    tensors = [inputs(rows, width), *neurons((outputs, width), tied=tied)]
    assert_linear(cpu_route, tensors, mean=mean, method="auto", wanted=wanted)


@each_tying
def test_only_the_common_call_takes_it(tied):
    layer, x = kg.GPLinear(3, 4, tied=tied), inputs(8, 3)
    assert took_the_shortcut(layer(x))
    assert not took_the_shortcut(layer(x.T.contiguous().T))
    assert not took_the_shortcut(kg.GPLinear(3, 4, tied=tied, learn_kernel=True)(x))
    with kg.use_backend("reference"):
        assert not took_the_shortcut(layer(x))


@each_tying
def test_the_bias_alone(tied):
    layer, grad = kg.GPLinear(3, 4, tied=tied).requires_grad_(False), torch.randn(50, 4)
    layer.bias.requires_grad_()
    layer(inputs(50, 3)).backward(grad)
    assert oracle.error(layer.bias.grad, grad.sum(0)) < 2e-5


@each_tying
def test_saved_tensors_may_come_back_in_another_layout(tied):
    layer, x = kg.GPLinear(3, 4, tied=tied), inputs(50, 3).requires_grad_()
    leaves = [x, *layer.parameters()]
    want = torch.autograd.grad(layer(x).square().sum(), leaves)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: torch.stack([tensor.detach()] * 2, dim=-1), lambda packed: packed[..., 0]
    ):
        loss = layer(x).square().sum()
    assert max(map(oracle.error, torch.autograd.grad(loss, leaves), want)) < 2e-5

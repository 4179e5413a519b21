"""The registered operators, as a tracer or anyone else may call them."""

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._ops import family
from kstgp_fast._ops.layer import LAYER
from kstgp_fast._ops.solve import SOLVE
from kstgp_fast._ops.solved_layer import SOLVED_LAYER

from ..support import oracle, own_points
from ..support.layers import formula


def summed():
    layer, x = own_points.GPLinear(2, 3), torch.randn(5, 2, requires_grad=True)
    return LAYER.traced, x, *layer.curve_parameters(), layer.bias, "linear", "auto", 0.5


def channels_last():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    return (
        LAYER.traced,
        x,
        *own_points.GPActivation(3).curve_parameters(),
        None,
        "linear",
        "exact",
        1.0,
        1,
    )


def solve():
    return (
        SOLVE.traced,
        *own_points.GPLinear(2, 3, tied=True).curve_parameters(),
        "tied",
        "zero",
        0.5,
    )


def solved_convolution():
    layer, images = (
        own_points.GPLinear(2, 3, tied=True),
        torch.randn(2, 1, 3, 2, requires_grad=True),
    )
    basis, patches = kg.freeze(layer).curves.requires_grad_(), [2, 1, 1, 1, 1, 1, 1]
    return SOLVED_LAYER.traced, images, basis, layer.control_y, layer.bias, "auto", None, patches


def of_family(operator, *shapes):
    curves = kg.freeze(own_points.GPLinear(2, 3)).curves.requires_grad_()
    x, *others = (torch.randn(shape, requires_grad=True) for shape in [(5, 2), *shapes])
    return operator.traced, x, curves, *others, "summed", "auto", "fitted", 2


def values():
    return of_family(family.VALUES, (5, 2))


def input_gradient():
    return of_family(family.INPUT_GRADIENT, (5, 3))


def curve_gradient():
    return of_family(family.CURVE_GRADIENT, (5, 3), (5, 2))


each_call = pytest.mark.parametrize(
    "call",
    [summed, channels_last, solve, solved_convolution, values, input_gradient, curve_gradient],
)


@each_call
def test_opcheck(call):
    operator, *operands = call()
    assert set(torch.library.opcheck(operator, tuple(operands)).values()) == {"SUCCESS"}


@each_call
def test_an_operator_refuses_operands_that_do_not_fit(call):
    operator, *operands = call()
    operator(*operands)  # A call that passed must not let the others through.
    for index, operand in enumerate(operands):
        if isinstance(operand, torch.Tensor):
            spoiled = [operand.double(), operand.new_ones([7] * operand.dim()), operand[None]]
            # A layer's x may have any leading dimensions.
            for wrong in spoiled[:2] if call is summed and index == 0 else spoiled:
                with pytest.raises((ValueError, TypeError)):
                    operator(*operands[:index], wrong, *operands[index + 1 :])


@pytest.mark.parametrize("call", [summed, channels_last])
def test_opcheck_of_the_keeping_forward(call):
    """The check of compiled outputs is left out, since it would compare unwritten buffers."""
    utils = ("test_schema", "test_autograd_registration", "test_faketensor")
    found = torch.library.opcheck(LAYER.traced_keeping, call()[1:], test_utils=utils)
    assert set(found.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("rows", "written"), [(2, False), (2000, True)])
@pytest.mark.parametrize("backward_backend", ["cpu", "reference"])
def test_a_compiled_backward_gets_what_the_forward_wrote(
    monkeypatch, rows, written, backward_backend
):
    torch.compiler.reset()
    layer, x = own_points.GPLinear(16, 16), torch.randn(rows, 16, requires_grad=True)
    variables = [x, *layer.parameters()]
    want = torch.autograd.grad(formula(layer, x).square().sum(), variables)
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    seen, backward = [], LAYER.backward

    def spy(backend, grad, operands, kept, *others):
        seen.append([tensor is not None for tensor in kept[:2]])
        return backward(backend, grad, operands, kept, *others)

    monkeypatch.setattr(LAYER, "backward", spy)
    with kg.use_backend(backward_backend):
        got = torch.autograd.grad(y.square().sum(), variables)
    assert seen == [[written, written]]
    assert max(map(oracle.error, got, want)) < 2e-4


def test_a_backward_refuses_the_buffers_of_another_call():
    _, x, *others = summed()
    y, *buffers = LAYER.traced_keeping(x, *others)
    with torch.no_grad(), pytest.raises(ValueError, match="buffers must be those of this call"):
        LAYER.traced_backward(y[:2], [True] + [False] * 6, buffers, x[:2], *others)

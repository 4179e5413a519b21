"""The registered operators, as a tracer or anyone else may call them."""

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._ops.layer import LAYER
from kstgp_fast._ops.solve import SOLVE
from kstgp_fast._ops.solved_layer import SOLVED_LAYER


def summed():
    layer, x = kg.GPLinear(2, 3), torch.randn(5, 2, requires_grad=True)
    return LAYER.traced, x, *layer.curve_parameters(), layer.bias, "linear", "auto", 0.5


def channels_last():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    return LAYER.traced, x, *kg.GPActivation(3).curve_parameters(), None, "linear", "exact", 1.0, 1


def solve():
    return SOLVE.traced, *kg.GPLinear(2, 3, tied=True).curve_parameters(), "tied", "zero", 0.5


def solved_convolution():
    layer, images = kg.GPLinear(2, 3, tied=True), torch.randn(2, 1, 3, 2, requires_grad=True)
    basis, patches = kg.freeze(layer).curves.requires_grad_(), [2, 1, 1, 1, 1, 1, 1]
    return SOLVED_LAYER.traced, images, basis, layer.control_y, layer.bias, "auto", None, patches


each_call = pytest.mark.parametrize("call", [summed, channels_last, solve, solved_convolution])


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


def test_the_released_backward_operators_still_give_gradients():
    _, x, *parameters, bias, mean, method, gain = summed()
    old, grad = torch.ops.kstgp_fast, torch.randn(5, 3)
    arguments = (x, *parameters, bias, "summed", mean, method, gain)
    y, curves = old.layer(*arguments)
    want = torch.autograd.grad(y, [x, parameters[1]], grad)
    flags = [True, False, True, False, False, False, False]
    torch.testing.assert_close(old.layer_backward(grad, curves, flags, *arguments), list(want))

    solved = (*parameters, "summed", mean, gain)
    evaluated = (x, old.solve(*solved), None, "summed", method, None, False)
    grad_x, grad_curves = old.evaluate_backward(grad, [True, True, False], *evaluated)
    torch.testing.assert_close(
        [grad_x, *old.solve_backward(grad_curves, flags[1:6], *solved)], list(want)
    )

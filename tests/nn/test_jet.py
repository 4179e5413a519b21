"""kg.jet, beside nested autograd through the independent formulas."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import kstgp_fast as kg

from ..support.layers import assert_all_close, formula, only_on_kernels, roughened


def scaler():
    return kg.Scaler(torch.stack([torch.randn(200).mul(2).exp() - 1, 3 * torch.randn(200)], 1))


MODELS = {
    "own points": lambda: kg.GPNetwork([2, 5, 4, 1]),
    "tied": lambda: kg.GPNetwork([2, 5, 4, 3], tied=True),
    "tied, then one output": lambda: nn.Sequential(kg.GPLinear(2, 5), kg.GPLinear(5, 1)),
    "paper": lambda: kg.KSTNetwork.paper(2, 2, repetitions=2),
    "wide and tied": lambda: nn.Sequential(kg.GPNetwork([2, 2, 33], tied=True), nn.Linear(33, 1)),
    "learned": lambda: nn.Sequential(
        kg.GPLinear(2, 3, learn_kernel=True), kg.GPNetwork([3, 2], learn_kernel=True)
    ),
    "linear first": lambda: nn.Sequential(
        nn.Linear(2, 4), kg.GPActivation(4, groups=2, base="gelu"), nn.Linear(4, 2)
    ),
    "scaled": lambda: nn.Sequential(
        scaler(), kg.GPActivation(1, base="relu"), nn.Linear(2, 3), kg.GPLinear(3, 2)
    ),
    "scaled curves": lambda: nn.Sequential(
        scaler(), kg.GPLinear(2, 3), kg.GPActivation(3, base="tanh")
    ),
    "nothing mixes": lambda: kg.GPActivation(2, base="silu"),
}


def nested(model, x):
    def along_each_input(values):
        return torch.stack(
            [torch.autograd.grad(v.sum(), x, create_graph=True)[0] for v in values.T], 1
        )

    first = along_each_input(value := formula(model, x))
    second = [along_each_input(first[..., k])[..., k] for k in range(x.shape[1])]
    return value, first, torch.stack(second, 2)


def results(jet, model, x):
    parts = jet(model, x := x.clone().requires_grad_())
    loss = sum((0.1 * part).sin().sum() for part in parts)
    return [*parts, *torch.autograd.grad(loss, [x, *model.parameters()])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", MODELS)
def test_values_derivatives_and_their_gradients(route, name, dtype):
    model, x = roughened(MODELS[name]()), torch.rand(7, 2) * 2 - 0.9
    want = results(nested, copy.deepcopy(model).double(), x.double())
    is_on_kernels = route.name != "reference" and name != "learned"
    with only_on_kernels(route.device) if is_on_kernels else contextlib.nullcontext():
        got = results(kg.jet, model.to(route.device, dtype), x.to(route.device, dtype))
    if name == "learned" and route.name != "reference":
        model(x.to(route.device, dtype))  # The formulas serve a learned kernel on every route.
    assert {part.dtype for part in got} == {dtype}
    assert_all_close(got, want, 2e-4 if dtype == torch.float32 else 1e-8)


@pytest.mark.parametrize("name", ["own points", "tied"])
def test_many_rows_no_rows_and_no_gradients(name):
    model, x = roughened(MODELS[name]()), torch.randn(3001, 2)
    torch.set_num_threads(3)
    assert_all_close(
        results(kg.jet, model, x), results(nested, copy.deepcopy(model).double(), x.double()), 2e-4
    )
    want = nested(copy.deepcopy(model).double(), x.double().requires_grad_())
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_all_close(kg.jet(model, x), want, 2e-4)
        assert kg.jet(model, x[:0])[2].shape == (0, model.out_features, 2)


@pytest.mark.parametrize("name", ["own points", "tied, then one output"])
def test_its_results_have_second_derivatives(name):
    model, x = (
        roughened(MODELS[name]()).double(),
        torch.randn(3, 2, dtype=torch.float64, requires_grad=True),
    )

    def twice(jet):
        (slope,) = torch.autograd.grad(jet(model, x)[2].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(
            slope.square().sum(), [x, model.get_parameter(next(iter(model.state_dict())))]
        )

    assert_all_close(twice(kg.jet), twice(nested), 1e-8)


@pytest.mark.slow
def test_it_gives_the_same_inside_a_compiled_function():
    model, x = roughened(MODELS["tied"]()), torch.randn(9, 2)
    compiled = torch.compile(lambda model, x: kg.jet(model, 1 * x), backend="aot_eager")
    assert_all_close(results(compiled, model, x), results(kg.jet, model, x), 1e-5)


@pytest.mark.parametrize("name", ["tied", "scaled"])
def test_16_bits_only_store(name):
    model, x = roughened(MODELS[name]()).bfloat16(), torch.rand(7, 2).bfloat16()
    got = kg.jet(model, x)
    assert {part.dtype for part in got} == {torch.bfloat16}
    assert_all_close(got, nested(model.double(), x.double().requires_grad_()), 2**-8)


def test_other_modules_are_named():
    x, hooked = torch.rand(4, 2), kg.GPLinear(2, 2)
    hooked.register_forward_hook(lambda *given: 2 * given[2])
    with pytest.raises(TypeError, match=r"through 1\.0, a Tanh"):
        kg.jet(nn.Sequential(kg.GPLinear(2, 2), nn.Sequential(nn.Tanh())), x)
    with pytest.raises(TypeError, match=r"the model, a GPLinear.*hooks"):
        kg.jet(hooked, x)
    with pytest.raises(ValueError, match="x must have 3 features"):
        kg.jet(kg.GPLinear(3, 2), x)
    with pytest.raises(ValueError, match="must have 3 channels"):
        kg.jet(kg.GPActivation(3), x)
    with pytest.raises(ValueError, match=r"shape \(rows, inputs\)"):
        kg.jet(kg.GPLinear(2, 2), x[None])

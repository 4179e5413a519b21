"""gp_features as an operator: its arguments, torch's transforms, and the tied layer made of it."""

import copy

import pytest
import torch
from torch import func, nn

import kstgp_fast as kg
from kstgp_fast import functional as F
from kstgp_fast._ops import family, tied_steps
from kstgp_fast.backends import backend_for, cpu_autocast, cpu_tied, tied_product

from ..backends.test_features import by_oracle, check, problem
from ..support.layers import ByFormula, assert_all_close, only_on_kernels, roughened, step


def doubles(**sizes):
    return [t.double() if torch.is_tensor(t) else t for t in problem(**sizes)]


def test_a_tied_layer_is_its_features_times_control_y():
    layer, x = roughened(kg.GPLinear(4, 3)), torch.randn(2, 5, 4)
    features = F.gp_features(x, layer.control_x, layer.lengthscale, 1, layer.noise, mean="linear")
    y = layer.gain * features.flatten(-2) @ layer.control_y.flatten(1).T + layer.bias
    assert_all_close([y, features.sum(-1)], [layer(x), torch.ones_like(x)], 1e-5)


def test_arguments():
    x, control_x, *kernel = problem()
    assert F.gp_features(x[:0], control_x, *kernel).shape == (0, 3, 6)
    assert F.gp_features(x[0], control_x[0], *kernel).shape == (3, 6)
    assert F.gp_features(x.bfloat16(), control_x, *kernel).dtype == torch.bfloat16
    for arguments, options, message in [
        ((x, control_x[:2], *kernel), {}, "control_x must broadcast"),
        ((x, control_x, -kernel[0], *kernel[1:]), {}, "lengthscale must be finite and positive"),
        ((x, control_x.double(), *kernel), {}, "control_x is torch.float64"),
        ((x, torch.randn(65), *kernel), {}, "1 to 64 control points"),
        ((x[0, 0], control_x, *kernel), {}, "got a scalar"),
        ((x, control_x, *kernel), {"order": 17}, "order"),
        ((x, control_x, *kernel), {"mean": "flat"}, "mean"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            F.gp_features(*arguments, **options)


@pytest.mark.parametrize(("rows", "inputs"), [(40001, 1), (3000, 21)])
def test_threads(rows, inputs):
    torch.set_num_threads(3)
    check(problem(rows, inputs), "cpu", mean="linear", order=1)


def test_the_kernels_gradients_at_a_higher_order():
    check(problem(kernel="fitted"), "cpu", trained=5, mean="linear", order=2)


TRANSFORMS = {
    "hessian": lambda f: func.hessian(f, (0, 1)),
    "reverse twice": lambda f: func.jacrev(func.jacrev(f, (0, 1)), (0, 1)),
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f, (0, 1)), (0, 1)),
    "per row": lambda f: func.vmap(func.grad(f, (0, 1)), (0, None)),
    "per member": lambda f: (
        lambda x, c: func.vmap(func.grad(f, (0, 1)), (None, 0))(x, torch.stack([c, 1.1 * c]))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    x, control_x, *kernel = doubles(rows=3, inputs=2, points=4)

    def transformed(features):
        def loss(x, control_x):
            return features(x, control_x, *kernel, mean="linear").sin().sum()

        return torch.utils._pytree.tree_leaves(TRANSFORMS[name](loss)(x, control_x))

    with only_on_kernels():
        got = transformed(F.gp_features)
    assert_all_close(got, transformed(by_oracle), 1e-8)


def test_compile_and_export():
    x, *parameters = problem()

    class Features(nn.Module):
        def forward(self, x):
            return F.gp_features(x, *parameters, order=1)

    compiled = torch.compile(Features(), backend="aot_eager", fullgraph=True)
    for other in (compiled, torch.export.export(Features(), (x,)).module()):
        assert_all_close(step(Features(), x, other), step(Features(), x), 1e-6)


def laplacian_gradients(model, x, again=False):
    x, parameters = x.clone().requires_grad_(), list(model.parameters())
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
    grads = torch.autograd.grad(bend.square().mean(), [x, *parameters], create_graph=again)
    if again:
        grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), [x, *parameters])
    return [slope, bend, *grads]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("rows", "options", "again"),
    [(300, {}, False), (3, {"kernel": "fitted", "mean": "zero"}, False), (40, {}, True)],
)
def test_a_tied_layers_derivatives_never_untie_it(monkeypatch, fused, rows, options, again):
    layer, x, seen = roughened(kg.GPLinear(5, 4, **options)), torch.randn(rows, 5), set()
    monkeypatch.setattr(tied_product, "_LEAST_WORK", 0)
    monkeypatch.setattr(type(backend_for(x.device)), "fuses_tied_derivatives", fused)
    for operator in (family.INPUT_GRADIENT, family.VALUES, tied_steps.TIED_INPUT_GRADIENT):

        def forward(backend, operands, plan, own=operator.forward):
            seen.add(plan.spec.layout)
            return own(backend, operands, plan)

        monkeypatch.setattr(operator, "forward", forward)
    with only_on_kernels():
        got = laplacian_gradients(layer, x, again)
    assert ("tied" if fused else "features") in seen
    assert "summed" not in seen
    want = laplacian_gradients(ByFormula(copy.deepcopy(layer).double()), x.double(), again)
    assert_all_close(got, want, 2e-4)


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("learn_kernel", [False, True])
def test_per_sample_gradients(rows, learn_kernel):
    layer, x = roughened(kg.GPLinear(5, 4, learn_kernel=learn_kernel)), torch.randn(6, rows, 5)

    def loss(parameters, sample):
        return func.functional_call(layer, parameters, (sample,)).sin().sum()

    parameters = {name: p.detach() for name, p in layer.named_parameters()}
    of_parameters, of_x = func.vmap(func.grad(loss, (0, 1)), (None, 0))(parameters, x)
    precise = ByFormula(copy.deepcopy(layer).double())
    want = zip(*(step(precise, sample.double())[1:] for sample in x), strict=True)
    assert_all_close([of_x, *of_parameters.values()], [*map(torch.stack, want)], 2e-4)


def test_an_ensemble_of_small_layers_is_one_call(monkeypatch):
    layers, x, calls = [roughened(kg.GPLinear(5, 4)) for _ in range(3)], torch.randn(7, 5), []
    backend = backend_for(x.device)
    members = backend.members
    monkeypatch.setattr(backend, "members", lambda *a: calls.append(a) or members(*a))
    parameters, buffers = func.stack_module_state(layers)
    y = func.vmap(lambda *state: func.functional_call(layers[0], state, (x,)))(parameters, buffers)
    assert len(calls) == 1
    got = [y, *torch.autograd.grad(y.sin().sum(), list(parameters.values()))]
    members = [step(ByFormula(layer), x.double()) for layer in layers]
    want = [torch.stack(each) for each in zip(*members, strict=True)]
    assert_all_close(got, [want[0], *want[2:]], 2e-4)


@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("mean", "points"), [("linear", 6), ("linear", 3), ("zero", 6)])
def test_only_the_linear_mean_leaves_a_feature_out(
    cpu_route, monkeypatch, kind, frozen, mean, points
):
    options = {"mean": mean, "num_points": points}
    layer, x = kg.GPLinear(70, 19, **options), 3 * torch.randn(300, 70)
    if kind == "conv":
        layer, x = kg.GPConv2d(5, 7, 3, **options), torch.randn(3, 5, 9, 11)
    roughened(layer)
    sets, native = set(), cpu_tied.native
    shape = native.TiedShape
    monkeypatch.setattr(cpu_tied, "tied_call", cpu_tied.TiedCall)
    monkeypatch.setattr(native, "TiedShape", lambda *a: sets.add(a[2].name) or shape(*a))
    got = step(kg.freeze(layer) if frozen else layer, x)
    assert sets == {"all_but_one" if mean == "linear" else "all"}
    want = step(ByFormula(layer), x.double())[: len(got)]
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_16_bit_products_under_autocast(monkeypatch, kind):
    layer, x = roughened(kg.GPLinear(9, 256)), torch.randn(600, 9)
    if kind == "conv":
        layer, x = roughened(kg.GPConv2d(2, 256, 2)), torch.randn(3, 2, 12, 12)
    monkeypatch.setattr(cpu_autocast, "has_products", lambda autocast: autocast != "off")
    monkeypatch.setattr(cpu_autocast, "_CHUNK_FEATURES", 0)
    monkeypatch.setattr(tied_product, "_LEAST_WORK", 0)
    grad = torch.randn_like(layer(x))

    def results(model, x, grad):
        x = x.clone().requires_grad_()
        y = model(x)
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], grad.to(y.dtype))]

    def rounded(tensor):
        return tensor.detach().bfloat16().double()

    with torch.profiler.profile(record_shapes=True) as profile:
        got = results(_Autocast(layer), x, grad)
    products = [event for event in profile.events() if event.name == "aten::mm"]
    assert {event.input_dtypes[0] for event in products} == {"c10::BFloat16"}
    precise = copy.deepcopy(layer).double()
    want = results(ByFormula(precise), x.double(), grad)
    precise.control_y.data = rounded(precise.control_y)
    rough = results(ByFormula(precise), rounded(x), rounded(grad))
    for found, expected, allowed in zip(got, want, rough, strict=True):
        assert (rounded(found) - expected).norm() <= 2 * (rounded(allowed) - expected).norm()


class _Autocast(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layer(x)

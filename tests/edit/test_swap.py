import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import kstgp_fast as kg

from ..support.layers import roughened

pytestmark = pytest.mark.filterwarnings("ignore:the curve that replaces")


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3, bias=False))


@pytest.mark.parametrize(
    ("which", "names"),
    [
        (nn.Linear, ["0", "2"]),
        ("2", ["2"]),
        (["[0]", nn.Linear], ["0", "2"]),
        (lambda name, module: getattr(module, "in_features", 0) == 4, ["0"]),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_a_swapped_linear_keeps_its_function(which, names, tied):
    model, x = mlp().double().eval(), 5 * torch.randn(9, 4, dtype=torch.float64)
    model[2].requires_grad_(False)
    want = model(x)
    assert kg.swap(model, which, num_points=5, tied=tied) == names
    assert [n for n, m in model.named_children() if isinstance(m, kg.GPLinear)] == names
    torch.testing.assert_close(model(x), want)
    assert not any(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in model[2].parameters())


def test_an_example_gives_activations_their_channels():
    model, x = mlp(), torch.randn(9, 4)
    want = model(x)
    kg.swap(model, [nn.GELU, nn.Linear], example=x, num_points=12, method="exact")
    assert (model[1].num_features, model[0].method) == (8, "exact")
    torch.testing.assert_close(model(x), want)


def test_a_reused_activation_stays_one_module_with_one_curve():
    activation = nn.Tanh()
    model = nn.Sequential(nn.Linear(4, 8), activation, nn.Linear(8, 3), activation)
    assert kg.swap(model, "1", example=torch.randn(2, 4)) == ["1", "3"]
    assert model[1] is model[3]
    assert model[1].num_features == 1


def test_a_fresh_start_differs():
    model, x = mlp(), torch.randn(9, 4)
    want = model(x)
    kg.swap(model, keep_function=False, mean="zero")
    assert not torch.allclose(model(x), want, atol=0.01)


@pytest.mark.parametrize("which", [nn.Linear, nn.GELU])
def test_torchs_encoder_uses_the_new_layers_in_inference(which):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, nn.GELU(), batch_first=True)
    model, x = nn.TransformerEncoder(block, 1), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert not any("out_proj" in name for name in kg.swap(model, which))
    for module in model.modules():
        if hasattr(module, "control_y"):
            module.control_y.data.neg_()
    want = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding), want)


@pytest.mark.parametrize(
    ("which", "options", "message"),
    [
        ([nn.Linear, "head"], {}, "'head' matches no module"),
        ("*", {}, "cannot swap 3, a Softmax"),
        (3, {}, "which must hold"),
        (nn.Linear, {"dim": 1}, "none of the new layers takes dim"),
        (nn.Linear, {"mean": "zero"}, "keep_function needs"),
        ([nn.Linear, nn.GELU], {"groups": 1, "bias": False}, "bias comes from"),
        (["0", "1"], {"dim": 5, "example": torch.ones(2, 4)}, "no dimension 5"),
        (nn.Linear, {"base": "auto"}, "none of the new layers takes base"),
        (nn.GELU, {"base": "swish"}, "base must be one of 'auto'"),
        (["0", "1"], {"base": "gelu_tanh"}, "would change the function.*base='gelu'"),
    ],
)
def test_a_refused_swap_changes_nothing(which, options, message):
    model = mlp().append(nn.Softmax(-1))
    before = list(model)
    with pytest.raises((ValueError, TypeError), match=message):
        kg.swap(model, which, **options)
    assert list(model) == before


class Residual(nn.Module):
    def __init__(self, inplace=False, reads_weight=False):
        super().__init__()
        self.act, self.linear, self.reads_weight = nn.ReLU(inplace), nn.Linear(4, 4), reads_weight

    def forward(self, x):
        x = x.to(self.linear.weight.dtype, copy=True) if self.reads_weight else x.clone()
        return self.linear(self.act(x)) + x


class ChecksTheType(Residual):
    def forward(self, x):
        return self.linear(x) * isinstance(self.linear, nn.Linear) + self.act(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ChecksTheType, "would move the model's output"),
        (lambda: Residual(reads_weight=True), "would fail on the example.*'weight'"),
    ],
)
def test_a_swap_that_would_change_the_model_is_undone(build, message):
    model = build()
    before = list(model.children())
    with pytest.raises(ValueError, match=message):
        kg.swap(model, [nn.ReLU, nn.Linear], example=torch.randn(9, 4))
    assert list(model.children()) == before


class IgnoresTheResult(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 6), activation

    def forward(self, x):
        hidden = self.linear(x)
        self.act(hidden[:, 1:])
        return hidden


@pytest.mark.filterwarnings("ignore:no fused base")
@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(True), nn.SiLU(True), nn.ELU(inplace=True), nn.Hardtanh(-0.2, 0.2, True)],
    ids=lambda module: type(module).__name__,
)
def test_an_in_place_activation_stays_in_place(activation):
    model, x = IgnoresTheResult(activation), torch.randn(9, 4, requires_grad=True)
    want = model(x), *torch.autograd.grad(model(x).square().sum(), x)
    kg.swap(model, "act")
    for form in (model, kg.freeze(model), torch.compile(model, backend="aot_eager")):
        torch.testing.assert_close((form(x), *torch.autograd.grad(form(x).square().sum(), x)), want)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), want[0])
    roughened(model.act)
    assert not torch.allclose(model(x), want[0], atol=0.01)


@pytest.mark.filterwarnings("ignore:no fused base")
@pytest.mark.parametrize("activation", [nn.Tanh(), nn.ReLU(), nn.ELU(), nn.Sigmoid()], ids=repr)
def test_a_mask_of_minus_infinity_passes_a_trained_activation(activation):
    model, x = nn.Sequential(activation), torch.tensor([-torch.inf, 0.5])
    kg.swap(model, "0")
    (y := roughened(model)(x)).sum().backward()
    assert y[0].item() == pytest.approx(activation(x)[0].item())
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def pruned(layer):
    return prune.random_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 0.5)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        *(nn.utils.weight_norm, nn.utils.spectral_norm, pruned),
        *(parametrizations.weight_norm, parametrizations.spectral_norm),
    ],
)
@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d])
def test_a_computed_weight_is_the_one_that_the_module_would_use(wrap, kind):
    sizes, x = (4, 4) if kind is nn.Linear else (4, 2, 3), torch.randn(9, 4, 4)
    saved, model = (nn.Sequential(wrap(kind(*sizes))) for _ in range(2))
    with torch.no_grad():
        model(x)  # It leaves a stale weight, which does not require a gradient.
    model.load_state_dict(saved.state_dict())
    kg.swap(model, kind)
    torch.testing.assert_close(model(x), saved.eval()(x))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_hooks_go_on_working_until_they_are_removed():
    model, x, grads = mlp(), torch.randn(9, 4), []
    plain = model(x)
    handles = [
        model[0].register_forward_pre_hook(lambda _, args, k: ((-args[0],), k), with_kwargs=True),
        model[1].register_forward_hook(lambda _, args, y: 2 * y),
        model[2].register_full_backward_hook(lambda _, inner, outer: grads.append(outer)),
    ]
    want = model(x)
    kg.swap(model, [nn.Linear, nn.GELU])
    torch.testing.assert_close(y := model(x), want)
    y.sum().backward()
    assert len(grads) == 1
    for handle in handles:
        handle.remove()
    torch.testing.assert_close(model(x), plain)


def test_a_module_whose_behaviour_would_be_lost_is_refused():
    model = mlp()
    model[0].forward = lambda x: -x
    with pytest.raises(TypeError, match="forward method was replaced"):
        kg.swap(model, "0")
    weight = model[2].weight.detach()
    del model[2].weight
    model[2].weight = weight
    with pytest.raises(TypeError, match="its weight is no parameter"):
        kg.swap(model, "2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_and_noise_get_no_warning(dtype):
    noisy = Function(lambda x: x + next(offsets))
    offsets, x = iter(range(9)), torch.randn(9, 4, dtype=dtype)
    for model in (nn.Sequential(Residual(), Residual()), nn.Sequential(Residual(), noisy)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            kg.swap(model.to(dtype), [nn.ReLU, nn.Linear], base="auto", example=x)


def test_a_model_on_the_meta_device_takes_an_example():
    model, x = mlp().to("meta"), torch.empty(9, 4, device="meta")
    kg.swap(model, [nn.Linear, nn.GELU], base="auto", example=x)
    assert (model[1].num_features, model(x).shape) == (8, (9, 3))


def test_an_activation_gets_a_dtype_that_takes_its_input():
    upcast = Function(lambda x: x.float())
    model = nn.Sequential(nn.Linear(4, 4).bfloat16(), nn.GELU(), upcast, nn.GELU())
    want = model(x := torch.randn(9, 4).bfloat16())
    kg.swap(model, nn.GELU, base="auto", example=x)
    assert (model[1].control_y.dtype, model[3].control_y.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(model(x), want)


def test_a_bias_stays_trainable_beside_a_frozen_weight_even_from_inference_mode():
    model = mlp().requires_grad_(False)
    model[0].bias.requires_grad_()
    with torch.inference_mode():
        kg.swap(model)
    model(torch.randn(9, 4)).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["0.bias"]


def test_torchs_decoder_layer_hides_its_activation_when_it_is_copied():
    layer, x = nn.TransformerDecoderLayer(8, 2, 16, 0.0, nn.GELU()).eval(), torch.randn(5, 2, 8)
    stack = nn.TransformerDecoder(layer, 1)
    want = stack.eval()(x, x)
    assert not torch.allclose(want, layer(x, x), atol=1e-3)
    kg.swap(stack, [nn.Linear, nn.GELU])
    torch.testing.assert_close(stack(x, x), want)
    kg.swap(layer, nn.GELU)
    for duplicate in (kg.freeze, copy.deepcopy):
        torch.testing.assert_close(duplicate(roughened(layer))(x, x), layer(x, x))


def test_tied_weights_are_not_untied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="shares its parameters"):
        kg.swap(model)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("module", "base"),
    [
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.ReLU(inplace=True), "relu"),
        (nn.Tanh(), "tanh"),
        (nn.Identity(), "identity"),
        (Function(lambda x: x * x.sigmoid()), "silu"),
        (nn.ReLU6(inplace=True), None),
        (nn.PReLU(init=0), None),
        (Function(lambda x: nn.functional.gelu(x).clamp(max=100)), None),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else value,
)
def test_the_default_keeps_the_function_for_every_input(module, base):
    model, x = nn.Sequential(module), torch.randn(9, 4) * torch.logspace(-2, 6, 9)[:, None]
    want = model(x.clone())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kg.swap(model, "0", example=x.clone())
    assert ["second pass" in str(each.message) for each in caught] == [True] * (base is None)
    layer = model[0] if base else model[0].curves
    assert (layer.base, layer.num_features) == (base, 4)
    for form in (kg.freeze(model), model):
        torch.testing.assert_close(y := form(x.clone()), want, rtol=1e-6, atol=1e-6)
    y.sum().backward()
    assert layer.control_y.grad.any()


@pytest.mark.parametrize(
    "module",
    [
        *(nn.Dropout(), nn.RReLU(), nn.PReLU(4), nn.GLU(), nn.Flatten(), nn.Softmax(0)),
        *(nn.LayerNorm(4, elementwise_affine=False), Function(lambda x: x / x.abs().max())),
        *(Function(lambda x: x.flip(-1)), Function(lambda x: (x, x))),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_module_that_is_not_elementwise_is_refused(module):
    generator = torch.get_rng_state()
    with pytest.raises(TypeError, match="one fixed function to each element"):
        kg.swap(nn.Sequential(module).eval(), "0", base="auto")
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_poor_fit_warns_and_points_to_the_base():
    with pytest.warns(UserWarning, match=r"poor fit in the tails: at -?9 .* base=None"):
        kg.swap(mlp(), nn.GELU, base=None)
    with pytest.warns(UserWarning, match="poor fit on the example"):
        kg.swap(mlp(), nn.GELU, base=None, example=30 * torch.randn(9, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kg.swap(nn.Sequential(nn.Identity()), nn.Identity, base=None, example=torch.ones(9, 4))


@pytest.mark.parametrize("keywords", [True, False])
def test_edits_take_dicts_and_measure_every_output(keywords):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x):
            x = x if keywords else x["rows"]
            return {"same": x, "rest": (None, x.argmax(1), [self.act(x)])}

    model, x = TwoHeads(), 5 * torch.randn(50, 4)
    example = {"x" if keywords else "rows": x}
    kg.swap(model, "act", base=None, example=example)
    assert kg.coverage(model, example)["act"].high.tolist() == x.amax(0).tolist()
    with pytest.raises(ValueError, match="over max_change"):
        kg.move_points(model, example, max_change=1e-3)

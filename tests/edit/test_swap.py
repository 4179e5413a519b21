import pytest
import torch
from torch import nn

import kstgp_fast as kg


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
    torch.testing.assert_close(model(x), want, atol=0.01, rtol=0)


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
    ],
)
def test_a_refused_swap_changes_nothing(which, options, message):
    model = mlp().append(nn.Softmax(-1))
    before = list(model)
    with pytest.raises((ValueError, TypeError), match=message):
        kg.swap(model, which, **options)
    assert list(model) == before


def test_tied_weights_are_not_untied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="shares its parameters"):
        kg.swap(model)

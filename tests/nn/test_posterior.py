"""kg.posterior, against linear regression's own formula and against known functions."""

import pytest
import torch
from torch import nn

import kstgp_fast as kg


def uniform(rows, columns):
    return 2 * torch.rand(rows, columns, dtype=torch.float64) - 1


@torch.no_grad()
def test_a_linear_model_has_the_standard_errors_of_least_squares():
    x, new, model = uniform(400, 3), 3 * uniform(20, 3), nn.Linear(3, 2, dtype=torch.float64)
    y = x[:, :2] + x[:, 2:] + torch.tensor([0.1, 0.3]) * torch.randn(400, 2)
    design, rows = (nn.functional.pad(t, (0, 1), value=1) for t in (x, new))
    solution = torch.linalg.lstsq(design, y).solution
    model.weight.copy_(solution[:3].T), model.bias.copy_(solution[3])
    noise = ((y - model(x)).square().sum(0) / 396).sqrt()
    leverages = (rows @ (design.T @ design).inverse() * rows).sum(1, keepdim=True)
    found = kg.posterior(model, x, y)
    torch.testing.assert_close(found.noise, noise, rtol=0.01, atol=0)
    torch.testing.assert_close(found.std(new), noise * leverages.sqrt(), rtol=0.05, atol=0)


def test_bands_hold_the_function_and_widen_in_a_gap_and_beyond_the_data():
    def truth(x):
        return torch.sin(3 * x[:, 0]) + x[:, 1] ** 2

    ratios = []
    for _ in range(4):
        x, model = uniform(400, 2), kg.GPNetwork([2, 1], dtype=torch.float64)
        x, new = x[x[:, 0].abs() > 0.3].split([200, (x[:, 0].abs() > 0.3).sum() - 200])
        y = truth(x) + 0.1 * torch.randn(200)
        kg.fit(model, x, y)
        found = kg.posterior(model, x, y)
        ratios.append((model(new)[:, 0].detach() - truth(new)) / found.std(new))
        assert float(found.noise) == pytest.approx(0.1, rel=0.2)
        near, gap, beyond, far = found.std([[0.6, 0], [0, 0], [1.5, 0], [4, 0]])
        assert 1.3 * near < gap < beyond < far
    assert 0.5 < torch.cat(ratios).std() < 1.3


MODELS = {
    "tied": lambda x: nn.Sequential(kg.Scaler(x), kg.GPLinear(2, 3), kg.GPLinear(3, 1)),
    "paper": lambda x: kg.KSTNetwork.paper(2),
    "activation": lambda x: nn.Sequential(
        nn.Linear(2, 4), kg.GPActivation(4, groups=2, base="gelu"), nn.ReLU(True), nn.Linear(4, 1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_untrained_model_is_given_its_distance_from_the_data(name):
    x = uniform(300, 2).float()
    model = MODELS[name](x)
    y = model(x).detach()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.inference_mode():
        exact = kg.posterior(model, x, y + 0.01 * torch.randn(300, 1)).std(x)
    assert (exact.shape, exact.dtype) == ((300, 1), torch.float32)
    assert 5e-4 < exact.median() < 1e-2
    shifted = kg.posterior(model, x, y + 0.5 + 0.01 * torch.randn(300, 1)).std(x)
    assert shifted.median() == pytest.approx(0.5, rel=0.1)
    torch.testing.assert_close(model.state_dict(), state)


def test_data_without_noise_still_has_a_posterior():
    x, model = uniform(300, 1), kg.GPNetwork([1, 1], dtype=torch.float64)
    kg.fit(model, x, x.sin())
    found = kg.posterior(model, x, x.sin())
    assert found.noise < 1e-6
    assert found.std(x).max() < 1e-4 < found.std([[5.0]])


@pytest.mark.parametrize(
    ("model", "x", "y", "error", "message"),
    [
        (lambda: kg.GPLinear(40, 40), (9, 40), (9, 40), ValueError, "too large.*kg.Ensemble"),
        (
            lambda: nn.Sequential(kg.GPLinear(2, 2), nn.LayerNorm(2)),
            (9, 2),
            (9, 2),
            TypeError,
            "1, a LayerNorm",
        ),
        (lambda: kg.freeze(kg.GPLinear(2, 1)), (9, 2), (9,), ValueError, "a model with parameters"),
        (lambda: kg.GPLinear(2, 2), (9, 2), (9,), ValueError, r"y must have shape \(9, 2\)"),
        (lambda: kg.GPLinear(2, 1), (9, 2), (8,), ValueError, "as many rows"),
    ],
)
def test_what_it_cannot_take_is_named(model, x, y, error, message):
    with pytest.raises(error, match=message):
        kg.posterior(model(), torch.rand(x), torch.rand(y))

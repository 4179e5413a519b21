import pickle

import pytest
import torch
from torch import nn

import kstgp_fast as kg

from ..support.layers import ByFormula, assert_all_close, roughened, step


def test_starts_as_the_identity_even_far_outside_the_domain():
    x = 30 * torch.randn(50, 4)
    torch.testing.assert_close(kg.GPActivation(4, init="identity")(x), x)


def test_the_default_start_is_near_the_identity():
    x = torch.randn(50, 4)
    assert 0.01 < (kg.GPActivation(4)(x) - x).std() < 0.2


@pytest.mark.parametrize(("points", "limit"), [(6, 0.08), (12, 0.005)])
@pytest.mark.parametrize(
    ("init", "function"),
    [
        ("gelu", nn.functional.gelu),
        ("silu", nn.functional.silu),
        (nn.SiLU(inplace=True), nn.functional.silu),
        (lambda x: x.sin(), torch.sin),
    ],
    ids=["gelu", "silu", "module", "lambda"],
)
def test_starts_as_a_function_and_reports_the_gap(init, function, points, limit):
    layer = pickle.loads(pickle.dumps(kg.GPActivation(2, points, init=init)))
    x = torch.linspace(-3, 3, 1001)[:, None].expand(-1, 2)
    start = layer(x)
    gap = (start - function(x)).abs().max().item()
    assert gap < limit
    assert layer.init_error == pytest.approx(gap, abs=1e-4)
    assert list(layer.children()) == []
    roughened(layer).reset_parameters()
    assert torch.equal(layer(x), start)


def test_a_random_start():
    layer = kg.GPActivation(3, init=kg.CurveInit())
    assert layer.init_error is None
    assert not torch.equal(layer.control_y[0], layer.control_y[1])


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_groups_share_curves(groups):
    layer = roughened(kg.GPActivation(6, dim=1, groups=groups, dtype=torch.float64))
    assert layer.control_y.shape == (groups, 6)
    x = torch.randn(3, 6, 4, dtype=torch.float64)
    assert_all_close(step(layer, x), step(ByFormula(layer), x), 1e-9)


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4), (0, 3)])
def test_one_feature_takes_any_shape(shape):
    layer, x = kg.GPActivation(1, init="gelu"), torch.randn(shape)
    torch.testing.assert_close(layer(x), ByFormula(layer)(x.reshape(-1, 1)).view(shape))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "groups must divide"),
        ({"init": "swish"}, "init must be one of"),
        ({"base": "auto"}, "base must be one of"),
        ({"base": torch.relu}, "base must be one of"),
        ({"init": nn.GELU}, "init must be a name, a function"),
        ({"init": torch.log}, "finite values"),
        ({"init": torch.sum}, "of its shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kg.GPActivation(4, **options)

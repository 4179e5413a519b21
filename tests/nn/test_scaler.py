"""kg.Scaler, and the recipes that keep plain training right."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import func, nn

import kstgp_fast as kg
from kstgp_fast.data.distributions import scaling_of_numbers

from ..support.layers import assert_all_close, roughened


def columns(rows=400):
    """Even, skewed, with outliers, with a far crowd on either side, binary and constant."""
    generator = np.random.default_rng(0)
    even, normal = generator.uniform(0, 5000, rows), generator.normal(size=(4, rows))
    normal[1, :2], normal[2, :30], normal[2, 30:60] = (
        (1e6, -1e4),
        500 + normal[3, :30],
        -900 + normal[3, 30:60],
    )
    return np.column_stack(
        [even, np.exp(2 * normal[0]), *normal[1:3], even > 1000, np.full(rows, 7.0)]
    )


def test_it_is_the_estimators_scaling():
    x = columns()
    scaler, scaling = kg.Scaler(x, dtype=torch.float64), scaling_of_numbers(x)
    assert scaling.squeezes
    assert len(scaling.bends) >= 2
    beyond = np.vstack([x, 1.3 * x - 2, -50 * x])
    for found in (scaler(torch.tensor(beyond)).numpy(), scaler.scaling().inputs(beyond)):
        np.testing.assert_allclose(found, scaling.inputs(beyond), atol=1e-9)
    found = kg.Scaler(pd.DataFrame(x))(torch.tensor(x).float())
    np.testing.assert_allclose(found, scaling.inputs(x), atol=1e-4)
    assert (found[:, :5].abs().quantile(0.95, dim=0) <= 1.001).all()
    assert (found[:, :5].std(0) > 0.25).all()
    assert not found[:, 5].any()


def test_a_column_that_needs_float64_keeps_it(tmp_path):
    x = torch.rand(100, 2, dtype=torch.float64) + torch.tensor([1.7e9, 0])
    model = nn.Sequential(kg.Scaler(x), kg.GPLinear(2, 1))
    (loaded := kg.Scaler(torch.rand(5, 2))).load_state_dict(model[0].state_dict())
    kg.save(model, tmp_path / "model.npz")
    for scaler in (model.float()[0], loaded, kg.load(tmp_path / "model.npz")[0]):
        torch.testing.assert_close(scaler(x).abs().amax(0), torch.ones(2).double())


def test_raw_columns_train_as_scaled_ones_do():
    unit = torch.rand(500, 2)
    y, raw = torch.sin(4 * unit[:, :1]) + unit[:, 1:] ** 2, unit * torch.tensor([1, 5000])

    def trained(x, *front):
        torch.manual_seed(0)
        model = nn.Sequential(*front, kg.GPNetwork([2, 4, 1]))
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        for _ in range(200):
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), y)).backward()
            optimizer.step()
        return loss.sqrt().item()

    assert trained(raw, kg.Scaler(raw)) < 1.2 * trained(2 * unit - 1) < 0.04


def scaled_model():
    x = torch.tensor(columns()).float()
    return roughened(nn.Sequential(kg.Scaler(x), kg.GPNetwork([6, 3], [8]), kg.GPLinear(3, 1))), x


def test_it_is_saved_frozen_traced_and_cast_with_the_model(tmp_path):
    model, x = scaled_model()
    kg.save(model, tmp_path / "model.npz")
    loaded, program = kg.load(tmp_path / "model.npz"), torch.export.export(model, (x,))
    assert repr(loaded) == repr(model)
    copies = [loaded, kg.freeze(model), program.module(), torch.fx.symbolic_trace(model)]
    assert_all_close([each(x) for each in copies], [model(x)] * 4, 2e-5)
    want = model[0](x)
    assert torch.equal(model.bfloat16()[0](x), want)


@pytest.mark.slow
def test_it_goes_to_onnx(tmp_path):
    model, x = scaled_model()
    kg.export_onnx(model, x[:4], tmp_path / "model.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_all_close([torch.from_numpy(y)], [model(x)], 2e-5)


def test_it_is_explained_in_the_columns_own_units():
    model, x = scaled_model()
    explainer, want = kg.explain.Explainer(model, x), model(x).detach()
    assert explainer.curves().inner.x[0, [0, -1]] == pytest.approx(
        torch.stack(x[:, 0].aminmax()).numpy()
    )
    assert explainer.trace(x[0]).score == pytest.approx(want[0].numpy(), abs=1e-4)
    assert_all_close([torch.tensor(explainer.formula().evaluate(x.numpy()))], [want], 2e-5)
    assert explainer.feature_importance().values[5] == 0


def test_a_sequence_of_every_module_is_saved(tmp_path):
    activation = kg.GPActivation(4, dim=1, groups=2, base="gelu")
    inner = nn.Sequential(kg.GPConv1d(2, 4, 3, padding=1), activation)
    model, x = (
        roughened(nn.Sequential(inner, kg.KSTNetwork(5, 2)).double()),
        torch.rand(3, 2, 5).double(),
    )
    kg.save(model, tmp_path / "model.npz")
    assert torch.equal(kg.load(tmp_path / "model.npz")(x), model(x))
    with pytest.raises(TypeError, match=r"got ReLU in 1\.0"):
        kg.save(nn.Sequential(inner, nn.Sequential(nn.ReLU())), tmp_path / "other.npz")
    with pytest.raises(ValueError, match="uses a module twice"):
        kg.save(nn.Sequential(activation, activation), tmp_path / "other.npz")


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (torch.rand(5), "at least two rows of columns"),
        (torch.rand(1, 3), "at least two rows of columns"),
        (torch.tensor([[1.0, 2], [3, torch.nan]]), "column 1 has missing values"),
        (pd.DataFrame({"a": [1, 2], "hue": ["red", "blue"]}), "'hue' is not numeric"),
    ],
)
def test_a_bad_sample_is_refused(sample, message):
    with pytest.raises(ValueError, match=message):
        kg.Scaler(sample)


def test_other_columns_are_refused():
    with pytest.raises(ValueError, match="x must have 3 features"):
        kg.Scaler(torch.rand(5, 3))(torch.rand(5, 1))


def test_stacked_parameters_keep_the_points_smaller_rate():
    parameters, _ = func.stack_module_state([kg.GPNetwork([2, 3, 1]) for _ in range(4)])
    usual, slow = kg.parameter_groups(parameters, 0.03)
    assert (len(usual["params"]), usual["lr"], slow["lr"]) == (3, 0.03, 0.003)
    assert [*map(id, slow["params"])] == [id(parameters[f"layers.{k}.control_x"]) for k in (0, 1)]


def test_each_layer_of_a_network_has_its_own_number_of_points():
    assert [layer.num_points for layer in kg.GPNetwork([2, 3, 1], [12, 4]).layers] == [12, 4]
    with pytest.raises(ValueError, match="one for each of the 2 layers"):
        kg.GPNetwork([2, 3, 1], [12])

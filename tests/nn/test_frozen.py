from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast.backends import backend_for

from ..support import oracle, own_points
from ..support.layers import assert_all_close, formula, roughened, steps_of

LAYERS = {
    "linear": (lambda: own_points.GPLinear(3, 4, learn_kernel=True), (5, 2, 3)),
    "tied": (lambda: own_points.GPLinear(3, 4, tied=True), (3,)),
    "activation": (lambda: own_points.GPActivation(4, dim=1, groups=2, init="gelu"), (5, 4, 3, 2)),
    "shared-activation": (lambda: own_points.GPActivation(1, init="silu"), (5, 3)),
    "conv": (lambda: own_points.GPConv2d(2, 4, 2, padding=1, groups=2), (5, 2, 3, 3)),
    "tied-conv": (lambda: own_points.GPConv1d(2, 4, 2, 2, tied=True), (2, 7)),
    "network": (lambda: kg.KSTNetwork(3, 2), (5, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_copy_only_evaluates(name):
    build, shape = LAYERS[name]
    layer, x = roughened(build()), torch.randn(shape)
    want, frozen = formula(layer, x.double()), kg.freeze(layer)
    assert layer.training
    assert not frozen.training
    assert list(frozen.parameters()) == []
    roughened(layer)
    backend = backend_for(x.device)
    with mock.patch.object(backend, "solve", None), steps_of(backend) as ran:
        assert oracle.error(frozen(x), want) < 2e-5
    assert ran == {"forward"}
    # The curves stay in float32, so only the storage of x and y rounds.
    assert oracle.error(frozen.half()(x.half()), want) < 3e-3
    assert oracle.error(frozen.double()(x.double()), want) < 2e-5


@pytest.mark.parametrize(("channels", "dim"), [(4, 1), (1, 1), (5, -1)])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_activation_keeps_channels_last(frozen, channels, dim):
    layer = roughened(own_points.GPActivation(channels, dim=dim))
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    y, want = (kg.freeze(layer) if frozen else layer)(x), formula(layer, x.double())
    got = [y, *torch.autograd.grad(y.sin().sum(), x)]
    assert [tensor.stride() for tensor in got] == [x.stride()] * 2
    assert_all_close(got, [want, *torch.autograd.grad(want.sin().sum(), x)], 2e-5)


def test_shared_layers_stay_shared_and_others_are_copied():
    layer = own_points.GPLinear(3, 3)
    model = nn.Sequential(layer, nn.Linear(3, 3), layer)
    frozen = kg.freeze(model)
    assert frozen[0] is frozen[2]
    assert frozen[1] is not model[1]
    assert model[1].weight.requires_grad


def test_what_cannot_be_frozen_or_run_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        kg.freeze(own_points.GPLinear(2, 2, device="meta"))
    layer = own_points.GPLinear(2, 2)
    with pytest.raises(ValueError, match="must have 2 features"):
        kg.freeze(layer)(torch.ones(2, 3))
    with pytest.raises(TypeError, match=r"x is torch\.float64"):
        kg.freeze(layer)(torch.ones(2, 2).double())
    with pytest.raises(ValueError, match="must have 2 channels"):
        kg.freeze(own_points.GPActivation(2))(torch.ones(2, 3))
    layer.register_forward_hook(lambda module, x, y: 2 * y)
    with pytest.raises(TypeError, match="hooks would be lost"):
        kg.freeze(layer)


def plain_formula(x, level, slope, lengthscale, alpha, centres, weights):
    distance = x[:, None, :, None] - centres
    base = 1 + distance**2 / (2 * alpha * lengthscale**2)[..., None]
    curves = level + slope * distance[..., 0] + (weights * base ** -alpha[..., None]).sum(-1)
    return curves.sum(-1)


def run_onnx(model, example, path):
    kg.export_onnx(model, example, path)
    graph = onnx.load(path)
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""}
    assert not graph.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(["y"], {"x": x.numpy()})[0])


def test_a_trained_network_agrees_with_onnx_and_a_plain_formula(tmp_path):
    model, x = kg.KSTNetwork(3, 2, repetitions=3), 2 * torch.rand(200, 3) - 1
    model.outer = own_points.GPLinear(4, 2, tied=True)
    # Here log(1 + z) would lose five digits.
    model.inner.alpha[0] = 1e4
    optimizer = torch.optim.Adam(kg.parameter_groups(model, 0.05))
    for _ in range(100):
        optimizer.zero_grad()
        (model(x) - (3 * x[:, :2] * x[:, 2:]).sin()).square().mean().backward()
        optimizer.step()
    run = run_onnx(model, x[:1], tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    for rows in (1, 7, 200):
        want, plain = model(x[:rows]), x[:rows].double().numpy()
        for layer in kg.freeze(model):
            arrays = {name: a.numpy().astype(np.float64) for name, a in layer.arrays().items()}
            plain = plain_formula(plain, **arrays)
        assert oracle.error(run(x[:rows]), want) < 1e-5
        assert oracle.error(torch.from_numpy(plain), want) < 1e-5
    assert oracle.error(run(1e25 * x), model(1e25 * x)) < 1e-5


@pytest.mark.slow
def test_convolutions_and_activations_go_to_onnx(tmp_path):
    model = nn.Sequential(
        own_points.GPConv2d(2, 4, 2, stride=2, padding=1, groups=2),
        own_points.GPActivation(4, dim=1, groups=2, init="gelu"),
        nn.Flatten(2),
        own_points.GPConv1d(4, 3, 2, padding=1, padding_mode="reflect", tied=True),
        own_points.GPActivation(1, init="silu"),
    )
    run = run_onnx(roughened(model), torch.randn(2, 2, 4, 4), tmp_path / "model.onnx")
    for rows in (1, 5):
        x = torch.randn(rows, 2, 4, 4)
        assert oracle.error(run(x), model(x)) < 1e-5


def largest_temporary(program):
    values = (node.meta.get("val") for node in program.graph.nodes if node.op == "call_function")
    return max(value.numel() for value in values if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("mean", ["linear", "zero"])
@pytest.mark.parametrize("domain", [(-1, 1), (100, 103)])
def test_a_cauchy_layer_is_exported_as_features_and_a_product(mean, domain):
    layer = roughened(own_points.GPLinear(5, 40, kernel="cauchy", mean=mean, domain=domain))
    with torch.no_grad():
        layer.control_y[0] *= 1e-6  # A small output is as accurate as the others.
        layer.bias[0] = 0
    program = torch.export.export(kg.exportable(layer), (torch.zeros(300, 5),))
    assert largest_temporary(program) < 300 * 5 * 40 * 6 / 4
    for scale in (1, 5, 1e20 if mean == "linear" else 20):
        x = domain[0] + scale * torch.randn(300, 5)
        x[-1, 0] = torch.nan
        got, want = program.module()(x), formula(layer, x.double())
        assert got[-1].isnan().all()
        assert max(oracle.error(got[:-1, o], want[:-1, o]) for o in range(40)) < 1e-5


def test_a_cauchy_layer_that_is_too_sharp_for_the_series_says_so():
    layer, x = own_points.GPLinear(2, 2, kernel="cauchy"), torch.randn(9, 2)
    layer.lengthscale[0, 0] = 1e-3
    with pytest.warns(RuntimeWarning, match="0 is exported curve by curve"):
        torch.testing.assert_close(kg.exportable(nn.Sequential(layer))(x), layer(x))


def test_a_fitted_layer_is_exported_in_pieces():
    layer, x = roughened(own_points.GPLinear(21, 64)), torch.randn(50, 21)
    program = torch.export.export(kg.freeze(layer), (x,))
    assert largest_temporary(program) == 50 * 3 * 64 * 6
    assert oracle.error(program.module()(x), formula(layer, x.double())) < 1e-5


@pytest.mark.slow
def test_large_values_go_to_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("kstgp_fast.io.onnx.SINGLE_FILE_BYTES", 1000)
    model = nn.Sequential(
        own_points.GPConv3d(2, 4, 2, groups=2, kernel="cauchy"),
        own_points.GPActivation(4, dim=1, base="gelu_tanh", kernel="cauchy"),
        own_points.GPLinear(2, 30, kernel="cauchy"),
        own_points.GPLinear(30, 3, kernel="cauchy", tied=True),
    )
    x = torch.randn(3, 2, 3, 3, 3)
    run = run_onnx(roughened(model), x[:2], tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert oracle.error(run(x), model(x)) < 1e-5


@pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
@pytest.mark.parametrize(("inputs", "outputs", "points"), [(19, 35, 6), (3, 1, 1), (9, 2, 8)])
def test_a_single_row_on_every_backend(route, kernel, inputs, outputs, points):
    for dtype, limit in ((torch.float32, 2e-5), (torch.float64, 1e-9)):
        layer = roughened(own_points.GPLinear(inputs, outputs, points, kernel=kernel, dtype=dtype))
        if kernel == "fitted":
            layer.alpha[:, 0] = 1e4
        frozen, x = kg.freeze(layer.to(route.device)), torch.randn(1, inputs, dtype=dtype)
        for row in (x, 1e25 * x):
            want = formula(layer, row.double())
            for form in (layer, frozen):
                assert oracle.error(form(row.to(route.device)), want) < limit
        x[0, 1] = torch.nan
        assert frozen(x.to(route.device)).isnan().all()


def test_a_series_checks_its_input_and_keeps_32_bits():
    layer = roughened(own_points.GPLinear(3, 2, 16, kernel="cauchy"))
    series, x = kg.exportable(layer), torch.randn(50, 3).bfloat16()
    with pytest.raises(ValueError, match="x must have 3 features"):
        series(torch.randn(4, 1))
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        series(torch.ones(4, 3, dtype=torch.int64))
    torch.testing.assert_close(series.bfloat16()(x), layer(x))


def test_a_wide_default_layer_is_exported_without_its_redundant_feature():
    layer, x = roughened(kg.GPLinear(3, 512)), torch.randn(50, 3)
    program = torch.export.export(kg.freeze(layer), (x,))
    products = [node for node in program.graph.nodes if "linear" in str(node.target)]
    assert products[-1].args[0].meta["val"].shape == (50, 3 * 5)
    assert oracle.error(program.module()(x), formula(layer, x.double())) < 1e-5

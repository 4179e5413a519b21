"""What users do to an nn.Linear, beyond the transforms of test_transforms.py."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast.benchmark.timing import peak_bytes

from ..support import oracle
from ..support.layers import ByFormula, assert_all_close, roughened, step

LAYERS = {
    "linear": (lambda: kg.GPLinear(4, 3, learn_kernel=True), lambda: nn.Linear(4, 3)),
    "tied": (lambda: kg.GPLinear(4, 3, tied=True), lambda: nn.Linear(4, 3)),
    "conv": (lambda: kg.GPConv1d(2, 3, 2, padding=1), lambda: nn.Conv1d(2, 3, 2)),
    "activation": (lambda: kg.GPActivation(4), nn.GELU),
}
DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: kg.GPLinear(197, 197, tied=False), (8, 8, 197, 197)),
        (lambda: kg.GPConv2d(64, 8, 5, padding=2, tied=False), (48, 64, 32, 32)),
        # A tied layer needs so little that only tensors too large for malloc's own heap show.
        (lambda: kg.GPLinear(197, 197), (28, 8, 197, 197)),
        (lambda: kg.GPConv2d(64, 8, 5, padding=2), (130, 64, 32, 32)),
    ],
    ids=["linear", "conv", "tied linear", "tied conv"],
)
@pytest.mark.slow
def test_memory_is_of_the_order_of_the_input(build, shape):
    """A value per row and neuron would take 1.9 GB or more, and a convolution's patches 315 MB."""
    layer, x = build(), torch.randn(shape, requires_grad=True)
    peak = peak_bytes(lambda: layer(x).sum().backward(), x.device)
    if peak is None:
        pytest.skip("this system does not report peak memory")
    assert x.nbytes <= peak < 256e6


@pytest.mark.parametrize("route", ["create_graph", "func.grad", "vmap"])
def test_the_formulas_keep_no_value_per_row_and_neuron(route):
    layer, x = kg.GPLinear(32, 32), torch.randn(2048, 32, requires_grad=True)
    calls = {
        "create_graph": lambda: torch.autograd.grad(layer(x).sum(), x, create_graph=True),
        "func.grad": lambda: torch.func.grad(lambda x: layer(x).sum())(x),
        "vmap": lambda: torch.func.vmap(layer)(x),
    }
    torch.func.grad(torch.sum)(x)  # It imports much.
    peak = peak_bytes(calls[route], x.device)
    if peak is None:
        pytest.skip("this system does not report peak memory")
    kernel_values = 4 * 2048 * 32 * 32 * 6
    assert peak < 2 * kernel_values  # Autograd alone would keep five tensors of that size.


@pytest.mark.parametrize("learn_kernel", [False, True])
def test_gradients_of_a_loss_on_the_laplacian(learn_kernel):
    options = {"learn_kernel": learn_kernel, "dtype": torch.float64}
    model = roughened(nn.Sequential(kg.GPLinear(2, 5, **options), kg.GPLinear(5, 1, **options)))
    x = torch.rand(20, 2, dtype=torch.float64, requires_grad=True)

    def gradients(function):
        u = function(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        second = [torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0] for d in (0, 1)]
        loss = (second[0][:, 0] + second[1][:, 1] - 1).square().mean() + u.square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_all_close(gradients(model), gradients(nn.Sequential(*map(ByFormula, model))), 1e-8)


def test_a_deep_stack_keeps_its_signal_and_gradients():
    layers, values = [kg.GPLinear(256, 256) for _ in range(8)], [torch.randn(64, 256)]
    values[0].requires_grad_()
    for layer in layers:
        values.append(layer(values[-1]))
    grads = torch.autograd.grad(values[-1], values[:-1], torch.randn(64, 256), retain_graph=True)
    assert all(0.5 < tensor.std() < 2 for tensor in (*values, *grads))
    values[-1].square().mean().backward()
    sizes = torch.stack([layer.control_y.grad.norm() for layer in layers])
    assert sizes.max() < 4 * sizes.min()

    stack = nn.Sequential(*layers).half()
    x = (1e4 * torch.randn(8, 256).sign()).half().requires_grad_()
    y = stack(x)
    y.float().mean().backward()
    assert y.std() > 1e3
    assert all(t.isfinite().all() for t in (y, x.grad, *(p.grad for p in stack.parameters())))


def check_dtypes(layer, call, model, x, autocast):
    """The output has the dtype of `model`, torch's own layer."""
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        dtype = model(x).dtype
        y = call(x := x.clone().requires_grad_())
    assert y.dtype == dtype
    variables = [x, *layer.parameters()]
    grads = torch.autograd.grad(y.float().sin().sum(), variables)
    assert [grad.dtype for grad in grads] == [variable.dtype for variable in variables]
    want = step(ByFormula(copy.deepcopy(layer).double()), x.detach().double())
    rounded = torch.bfloat16 in (y.dtype, layer.control_y.dtype)
    assert_all_close([y, *grads[:3]], want[:4], 0.05 if rounded else 2e-4)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("input_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_dtypes_follow_torchs_layers(name, dtype, input_dtype, autocast):
    layer, model = (build().to(dtype) for build in LAYERS[name])
    if not autocast and dtype != input_dtype:
        if dtype == torch.bfloat16:
            with pytest.raises(TypeError, match=r"bfloat16, but x is torch\.float32"):
                layer(torch.randn(9, 2, 4))
            return
        model.bfloat16()  # Float32 parameters beside a 16-bit input are accepted too.
    x = torch.randn(9, 2, 4, dtype=input_dtype)
    check_dtypes(roughened(layer), layer, model, x, autocast)


@pytest.mark.parametrize(
    ("name", "dtype", "input_dtype", "autocast"),
    [
        ("linear", torch.float32, torch.float32, True),
        ("linear", torch.bfloat16, torch.float32, True),
        ("linear", torch.bfloat16, torch.bfloat16, False),
        ("tied", torch.float32, torch.bfloat16, True),
        ("conv", torch.float32, torch.float32, True),
    ],
)
def test_compiled_dtypes(name, dtype, input_dtype, autocast):
    torch.compiler.reset()
    layer, model = (build().to(dtype) for build in LAYERS[name])
    fast = torch.compile(roughened(layer), backend="aot_eager", fullgraph=True)
    check_dtypes(layer, fast, model, torch.randn(9, 2, 4, dtype=input_dtype), autocast)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: kg.GPLinear(8, 16, **options),
        lambda **options: kg.GPLinear(8, 16, tied=True, **options),
        lambda **options: kg.GPActivation(8, groups=2, **options),
    ],
    ids=["linear", "tied", "activation"],
)
def test_a_learned_kernel_in_16_bits_is_only_stored_in_them(build):
    layer = roughened(build(learn_kernel=True, dtype=torch.bfloat16))
    precise, x = copy.deepcopy(layer).double(), torch.randn(64, 8).bfloat16()
    assert_all_close(layer.curve_parameters(), precise.curve_parameters(), 1e-6)
    y, want = layer(x), ByFormula(precise)(x.double())
    grad = torch.randn_like(y)
    got = [y, *torch.autograd.grad(y, list(layer.parameters()), grad)]
    want = [want, *torch.autograd.grad(want, list(precise.parameters()), grad.double())]
    assert_all_close(got, want, torch.finfo(torch.bfloat16).eps / 2)


@pytest.mark.parametrize("trained", [False, True], ids=["new", "trained"])
@pytest.mark.parametrize(
    "options", [{"method": "exact"}, {"method": "table"}, {"tied": True}], ids=str
)
@pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
def test_new_layers_hold_the_tolerances_though_their_noise_is_lower(kernel, options, trained):
    layer = kg.GPLinear(8, 8, kernel=kernel, **options)
    assert layer.tied or kernel == "cauchy" or layer.noise.min() < 1e-2
    optimizer = torch.optim.Adam(kg.parameter_groups(layer, lr=0.03))
    for _ in range(300 * trained):
        x = 2 * torch.rand(64, 8) - 1
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(x), torch.sin(4 * x)).backward()
        optimizer.step()
    x = torch.randn(512, 8)
    got, want = step(layer, x), step(ByFormula(copy.deepcopy(layer).double()), x.double())
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)


@pytest.mark.parametrize("domain", [(-10, 10), (0, 255), (0, 1e6)], ids=str)
@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
@pytest.mark.parametrize("kind", ["linear", "convolution", "torch.func"])
def test_a_learned_kernel_has_its_gradients_over_a_wide_domain(kind, tied, domain):
    options = {"domain": domain, "tied": tied, "learn_kernel": True}
    convolves = kind == "convolution"
    layer = kg.GPConv1d(4, 6, 3, groups=2, **options) if convolves else kg.GPLinear(8, 6, **options)
    x = torch.empty(16, 4, 8).uniform_(*domain).requires_grad_()
    y = torch.func.vmap(layer)(x) if kind == "torch.func" else layer(x)
    grad, precise = torch.randn_like(y), copy.deepcopy(layer).double()
    got = torch.autograd.grad(y, [x, *layer.parameters()], grad)
    want = ByFormula(precise)(x.double())
    want = torch.autograd.grad(want, [x, *precise.parameters()], grad.double())
    assert_all_close(got[:3], want[:3], 2e-4)
    assert_all_close(got[3:], want[3:], 2e-3)


def test_inductor_gives_the_eager_results():
    torch.compiler.reset()
    model = roughened(nn.Sequential(kg.GPLinear(4, 8), kg.GPLinear(8, 3, tied=True)))
    fast, x = torch.compile(model, fullgraph=True), torch.randn(9, 4)
    assert_all_close(step(model, x, fast), step(model, x), 1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_built_on_the_meta_device(name):
    build, x = LAYERS[name][0], torch.randn(9, 2, 4)
    with torch.device("meta"):
        layer = build()
    found = step(layer, x.to("meta"))
    torch.manual_seed(1)
    layer.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(1)
    want = step(build(), x)
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in want]
    assert oracle.error(layer(x), want[0]) == 0


@pytest.mark.parametrize("name", LAYERS)
def test_built_in_inference_mode(name):
    with torch.inference_mode():
        layer, x = LAYERS[name][0](), torch.randn(9, 2, 4)
        assert oracle.error(layer(x), ByFormula(layer)(x.double())) < 2e-5


def test_importing_writes_no_file_and_changes_no_setting(tmp_path):
    script = """
import os, random, sys, warnings, numpy, torch
def settings():
    return (
        torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(),
        torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        dict(os.environ), list(warnings.filters), list(sys.path), (torch.tensor(1e-39) * 2).item(),
    )
before = settings()
import kstgp_fast
assert settings() == before
assert not {"torch._dynamo", "triton", "sklearn", "matplotlib", "onnx"} & set(sys.modules)
"""
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=tmp_path, env=os.environ | places
    )
    assert list(tmp_path.iterdir()) == []

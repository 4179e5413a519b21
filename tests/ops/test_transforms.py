"""Every way of differentiating, batching and tracing, on every layer and backend."""

import copy
import functools
import warnings

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import kstgp_fast as kg
from kstgp_fast._core import chunking, convolution
from kstgp_fast.backends import backend_for

from ..support import own_points
from ..support.layers import (
    ByFormula,
    assert_all_close,
    leaves,
    only_on_kernels,
    roughened,
    step,
    steps_of,
)

OPTIONS = {"num_points": 4, "dtype": torch.float64}
LAYERS = {
    "linear": (functools.partial(own_points.GPLinear, 3, 2), (5, 3)),
    "default": (functools.partial(kg.GPLinear, 3, 2), (5, 3)),
    "cauchy": (functools.partial(own_points.GPLinear, 3, 2, kernel="cauchy"), (5, 3)),
    "tied": (functools.partial(own_points.GPLinear, 3, 2, tied=True, mean="zero"), (5, 2, 3)),
    "activation": (
        functools.partial(own_points.GPActivation, 4, dim=1, groups=2, base="gelu"),
        (5, 4, 2),
    ),
    "conv2d": (functools.partial(own_points.GPConv2d, 2, 4, 2, 2, 1, groups=2), (5, 2, 3, 2)),
    "tied-conv1d": (
        functools.partial(own_points.GPConv1d, 2, 3, 2, dilation=2, tied=True),
        (5, 2, 4),
    ),
    "frozen": (
        lambda **options: own_points.GPLinear(3, 2, **options).requires_grad_(False),
        (5, 3),
    ),
}
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def as_function(model):
    """f(x, *trained parameters), and those parameters."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def function(x, *values):
        return func.functional_call(model, dict(zip(trained, values, strict=True)), (x,))

    return function, tuple(p.detach() for p in trained.values())


def loss_of(function):
    return lambda *tensors: function(*tensors).sin().sum()


def pattern(tensor):
    return torch.arange(tensor.numel()).to(tensor).cos().view(tensor.shape)


def on_functions(transform):
    def run(model, x):
        function, parameters = as_function(model)
        tensors = (x, *parameters)
        found = transform(function, tensors, tuple(range(len(tensors))))
        return torch.utils._pytree.tree_leaves(found)

    return run


def orders(model, x):
    variables, found = leaves(model, x), []
    value = model(variables[0]).sin().sum()
    for _ in range(4):
        grads = torch.autograd.grad(value, variables, create_graph=True)
        value = sum((grad * pattern(grad)).sum() for grad in grads)
        found += grads
    return found


def one_gradient_at_a_time(model, x):
    """Each create_graph pass leaves out what it was not asked for, and nothing else."""
    variables = leaves(model, x)
    value = model(variables[0]).sin().sum()
    grads = [torch.autograd.grad(value, each, create_graph=True)[0] for each in variables]
    return [*grads, *torch.autograd.grad(sum(grad.square().sum() for grad in grads), variables)]


def duals(function, tensors, _):
    with forward_ad.dual_level():
        y = function(*(forward_ad.make_dual(t, pattern(t)) for t in tensors))
        return tuple(forward_ad.unpack_dual(y))


def along_pattern(function):
    return lambda *tensors: func.jvp(function, tensors, tuple(map(pattern, tensors)))[1]


def tangent_of_backward(model, x):
    """The forward pass is over before forward mode begins."""
    variables = leaves(model, x)
    y = model(variables[0])
    with forward_ad.dual_level():
        grads = torch.autograd.grad(y, variables, forward_ad.make_dual(pattern(y), y.detach()))
        return [forward_ad.unpack_dual(grad).tangent for grad in grads]


def batched_gradients(model, x, vmap):
    variables = leaves(model, x)
    y = model(variables[0])
    seeds = torch.stack([pattern(y), y.detach()])
    if vmap:
        return func.vmap(lambda seed: torch.autograd.grad(y, variables, seed))(seeds)
    return torch.autograd.grad(y, variables, seeds, is_grads_batched=True)


def per_sample(function, tensors, every):
    def loss(row, *parameters):
        return loss_of(function)(row[None], *parameters)

    return func.vmap(func.grad(loss, every), (0, *[None] * (len(tensors) - 1)))(*tensors)


def ensembles(function, tensors, every):
    """Each tensor in turn is the only one with a batch dimension."""
    return [
        func.vmap(function, tuple(0 if i == index else None for i in every))(
            *(torch.stack([t, 0.9 * t]) if i == index else t for i, t in enumerate(tensors))
        )
        for index in every
    ]


def laplacian(function):
    """Its one number is the trace of the loss's Hessian in x."""
    hessian = func.hessian(loss_of(function))
    return lambda x, *parameters: 0.1 * hessian(x, *parameters).reshape(x.numel(), -1).trace()


def clipped(function, every):
    return lambda *tensors: sum(grad.tanh().sum() for grad in per_sample(function, tensors, every))


def with_constant_target(function):
    """What is computed under no_grad is a constant to the outer transforms too."""

    def product(*tensors):
        with torch.no_grad():
            target = function(*tensors)
        return target * function(*tensors)

    return loss_of(product)


def in_inference_mode(model, x):
    with torch.inference_mode():
        return [model(x.clone())]


def checkpointed(model, x, reentrant):
    model.zero_grad()
    x, *parameters = leaves(model, x)
    checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    return [x.grad, *(p.grad for p in parameters)]


def compiled(model, x, dynamic):
    fast = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    return fast, model


def exported(model, x, strict):
    """Traced without gradients and at another size, then differentiated."""
    shapes = ({0: torch.export.Dim("batch")},)
    with torch.no_grad():
        program = torch.export.export(model, (x[:3],), dynamic_shapes=shapes, strict=strict)
    module = program.module()
    return module, module


def traced_by_make_fx(model, x):
    function, parameters = as_function(model)
    graph = make_fx(lambda *tensors: function(*tensors))(0.5 * x, *(2 * p for p in parameters))
    return lambda x: graph(x, *leaves(model, x)[1:]), model


BOTH, FORWARD, NEITHER = {"forward", "backward"}, {"forward"}, set()
# Each transform, and the passes of it that the chosen backend must serve.
TRANSFORMS = {
    "backward": (step, BOTH),
    "inference_mode": (in_inference_mode, FORWARD),
    "checkpoint": (functools.partial(checkpointed, reentrant=False), BOTH),
    "checkpoint-reentrant": (functools.partial(checkpointed, reentrant=True), BOTH),
    "create_graph-to-4th-order": (orders, FORWARD),
    "create_graph-one-at-a-time": (one_gradient_at_a_time, FORWARD),
    "is_grads_batched": (functools.partial(batched_gradients, vmap=False), FORWARD),
    "vmap-of-autograd.grad": (functools.partial(batched_gradients, vmap=True), FORWARD),
    "dual-through-backward": (tangent_of_backward, FORWARD),
    "backward-through-vmap": (lambda m, x: step(m, x, lambda x: func.vmap(m)(x[:, None])), NEITHER),
    **{
        name: (on_functions(transform), NEITHER)
        for name, transform in {
            "dual-tensors": duals,
            "grad": lambda f, t, every: func.grad(loss_of(f), every)(*t),
            "vmap": ensembles,
            "per-sample-grad": per_sample,
            "jacrev": lambda f, t, every: func.jacrev(f, every)(*t),
            "jvp": lambda f, t, _: along_pattern(f)(*t),
            "hessian": lambda f, t, every: [row[0] for row in func.hessian(loss_of(f), every)(*t)],
            "jvp-of-jvp": lambda f, t, _: along_pattern(along_pattern(loss_of(f)))(*t),
            "grad-of-jvp": lambda f, t, every: func.grad(along_pattern(loss_of(f)), every)(*t),
            "grad-of-grad": lambda f, t, e: func.grad(loss_of(func.grad(loss_of(f))), e)(*t),
            "no_grad-in-grad-of-grad": lambda f, t, e: func.grad(
                loss_of(func.grad(with_constant_target(f))), e
            )(*t),
            "jacfwd": lambda f, t, every: func.jacfwd(f, every)(*t),
            "jacfwd-of-jacfwd": lambda f, t, e: func.jacfwd(func.jacfwd(loss_of(f)), e)(*t),
            "jacrev-of-jacrev": lambda f, t, e: func.jacrev(func.jacrev(loss_of(f), e))(*t),
            "jvp-of-jvp-of-grad": lambda f, t, e: along_pattern(
                along_pattern(func.grad(loss_of(f), e))
            )(*t),
            "per-sample-grad-of-laplacian": lambda f, t, e: per_sample(laplacian(f), t, e),
            "grad-of-per-sample-grad": lambda f, t, e: func.grad(clipped(f, e), e)(*t),
            "vmap-of-per-sample-grad": lambda f, t, e: ensembles(
                lambda *own: per_sample(f, own, e), t, e
            ),
            "jvp-of-vjp": lambda f, t, _: along_pattern(func.vjp(f, *t)[1])(f(*t)),
            "functionalize": lambda f, t, _: func.functionalize(f)(*t),
        }.items()
    },
}
BY_FORMULAS = ("is_grads_batched", "functionalize")
TRACERS = {
    "compile": functools.partial(compiled, dynamic=False),
    "compile-dynamic": functools.partial(compiled, dynamic=True),
    "export": functools.partial(exported, strict=False),
    "export-strict": functools.partial(exported, strict=True),
    "make_fx": traced_by_make_fx,
}


def problem(name, device, learn_kernel=True):
    build, shape = LAYERS[name]
    layer, x = (
        roughened(build(learn_kernel=learn_kernel, **OPTIONS)),
        torch.randn(shape, dtype=torch.float64),
    )
    model = kg.freeze(layer) if name == "frozen" else copy.deepcopy(layer)
    return model.to(device), ByFormula(layer), x


def on_each_backend(device, run, want, served):
    for name in kg.available_backends(device):
        with kg.use_backend(name), steps_of(backend_for(torch.device(device))) as ran:
            assert_all_close(run(), want, 1e-8)
        assert served <= ran, f"{name} served only {ran}"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform, layer, device):
    model, formulas, x = problem(layer, device)
    run, served = TRANSFORMS[transform]
    on_each_backend(device, lambda: run(model, x.to(device)), run(formulas, x), served)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if name not in BY_FORMULAS])
def test_with_fixed_settings_no_formula_sees_the_rows(transform, layer, device):
    model, formulas, x = problem(layer, device, learn_kernel=False)
    run = TRANSFORMS[transform][0]
    with only_on_kernels(device):
        got = run(model, x.to(device))
    assert_all_close(got, run(formulas, x), 1e-8)


@pytest.mark.parametrize("layer", ["linear", "tied-conv1d"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.slow
def test_transform_in_chunks(transform, layer, monkeypatch):
    monkeypatch.setattr(chunking, "_CPU_CHUNK", 100 if layer == "linear" else 300)
    monkeypatch.setattr(convolution, "BLOCK_ELEMENTS", 24)
    model, formulas, x = problem(layer, "cpu")
    run = TRANSFORMS[transform][0]
    with kg.use_backend("reference"):
        assert_all_close(run(model, x), run(formulas, x), 1e-8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.slow
def test_tracer(tracer, layer, device):
    torch.compiler.reset()
    model, formulas, x = problem(layer, device)
    call, owner = TRACERS[tracer](model, x.to(device))
    # An exported frozen layer is standard operators alone.
    served = NEITHER if layer == "frozen" and tracer.startswith("export") else BOTH
    on_each_backend(device, lambda: step(owner, x.to(device), call), step(formulas, x), served)
    if tracer == "compile-dynamic":
        more = torch.cat([x, -x, x[:1]])
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_all_close(step(owner, more.to(device), call), step(formulas, more), 1e-8)
    if tracer.startswith("export"):
        assert_all_close(orders(owner, x.to(device)), orders(formulas, x), 1e-8)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
@pytest.mark.parametrize("layer", ["cauchy", "tied-conv1d", "activation"])
def test_a_vectorised_hessian_has_the_parameters_blocks(layer, strategy):
    def hessian(model):
        function, parameters = as_function(model)
        rows = torch.autograd.functional.hessian(
            loss_of(function), (x, *parameters), vectorize=True, outer_jacobian_strategy=strategy
        )
        return [block for row in rows for block in row]

    model, formulas, x = problem(layer, "cpu", learn_kernel=False)
    assert_all_close(hessian(model), hessian(formulas), 1e-8)


def test_a_backward_pass_may_run_in_inference_mode():
    def gradients(model):
        variables = leaves(model, x)
        loss = model(variables[0]).sin().sum()
        with torch.inference_mode():
            return torch.autograd.grad(loss, variables)

    model, formulas, x = problem("linear", "cpu")
    on_each_backend("cpu", lambda: gradients(model), gradients(formulas), BOTH)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_mode_builds_no_graph_where_gradients_are_off(mode):
    model, x = kg.GPNetwork([2, 3, 1]), torch.randn(4, 2)
    want = func.jvp(model, (x,), (x,))
    with mode():
        got = func.jvp(model, (x,), (x,))
    assert_all_close(got, want, 0)
    assert not any(tensor.requires_grad for tensor in got)


def test_a_transform_of_a_compiled_layer_keeps_dynamo_out_of_the_kernels():
    torch.compiler.reset()
    model, formulas, x = problem("cauchy", "cpu", learn_kernel=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo does not know how to trace")
        got = func.jacfwd(torch.compile(model, backend="eager"))(x)
    assert_all_close([got], [func.jacfwd(formulas)(x)], 1e-8)


@pytest.mark.parametrize("transform", ["per-sample-grad", "jvp"])
@pytest.mark.slow
def test_compiled_transform(transform):
    torch.compiler.reset()
    model, formulas, x = problem("linear", "cpu")
    run = TRANSFORMS[transform][0]
    fast = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_all_close(fast(model, x), run(formulas, x), 1e-8)

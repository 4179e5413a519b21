"""No call crashes the process, leaks memory or blocks other threads."""

import contextlib
import math
import signal
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kstgp_fast as kg
from kstgp_fast import functional as F
from kstgp_fast._core.neurons import Neurons
from kstgp_fast._ops import dispatch
from kstgp_fast._ops.solve import SOLVE, SolveOptions
from kstgp_fast.backends import cpu

from ..support.contract import assert_activation, assert_linear, inputs, neurons
from ..support.processes import run_python, start_python

EXTREMES = [0, -1, 1e-45, 1e-38, 1e-20, 1e-9, 1e9, 1e20, 3e38, -3e38, math.inf, -math.inf, math.nan]
MANY = settings(max_examples=6 * settings().max_examples)
sizes = st.one_of(st.integers(0, 3), st.integers(0, 70))


def restrided(tensor, order, step):
    """The same values with permuted dimensions, gaps and an offset."""
    order = [axis for axis in order if axis < tensor.dim()]
    padded = torch.stack([tensor.permute(order)] * step, dim=-1)[..., step - 1]
    return padded.permute([order.index(axis) for axis in range(tensor.dim())])


@given(
    shape=st.tuples(sizes, st.integers(0, 5), sizes),
    points=st.integers(3, 8),
    kind=st.sampled_from(["exact", "table", "tied", "channels"]),
    order=st.permutations(range(3)),
    step=st.integers(1, 3),
    threads=st.integers(1, 4),
)
def test_any_shape_and_strides_give_the_right_values(
    cpu_route, shape, points, kind, order, step, threads
):
    rows, width, outputs = shape
    torch.set_num_threads(threads)
    if kind == "channels":
        tensors = [inputs(rows, outputs, width), *neurons((outputs,), points)]
        tensors = [restrided(tensor, order, step) for tensor in tensors]
        assert_activation(cpu_route, tensors, torch.float64, dim=1)
    else:
        tensors = [inputs(rows, width), *neurons((outputs, width), points, tied=kind == "tied")]
        tensors = [restrided(tensor, order, step) for tensor in tensors]
        method = "table" if kind == "table" else "exact"
        assert_linear(cpu_route, tensors, method=method, hard=True, wanted=("x", "control_y"))


@MANY
@given(
    shape=st.tuples(st.integers(1, 1600), st.integers(1, 3), st.integers(1, 20)),
    points=st.sampled_from([1, 2, 6, 23]),
    edits=st.lists(
        st.tuples(
            st.integers(0, 5),
            st.sampled_from(EXTREMES),
            st.sampled_from([0.02, 0.5, 1]),
            st.booleans(),
        ),
        max_size=3,
    ),
    tied=st.booleans(),
    trained=st.sampled_from([3, 6]),
)
def test_extreme_values_give_a_result_or_an_error(cpu_route, shape, points, edits, tied, trained):
    rows, width, outputs = shape
    torch.manual_seed(rows)
    tensors = [inputs(rows, width), *neurons((outputs, width), points, tied=tied)]
    for index, value, share, multiply in edits:
        tensor = tensors[index]
        edited = tensor * value if multiply else torch.full_like(tensor, value)
        tensors[index] = torch.where(torch.rand_like(tensor) < share, edited, tensor)
    lengthscale, alpha, noise = tensors[3:]
    is_normal = torch.minimum(lengthscale, alpha) >= torch.finfo(torch.float32).tiny
    valid = (torch.stack(tensors[3:]).isfinite() & is_normal & (noise >= 0)).all()
    leaves = [tensor.requires_grad_() for tensor in tensors[:trained]]
    with contextlib.nullcontext() if valid else pytest.raises(ValueError, match="must be finite"):
        y = F.gp_linear(*tensors, mean="linear", method="table")
        grads = torch.autograd.grad(y.sum(), leaves)
        assert [y.shape, *(g.shape for g in grads)] == [(rows, outputs), *(t.shape for t in leaves)]


def operator_calls():
    """Valid arguments for each registered operator that reaches a kernel, recorded from use."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "kstgp_fast":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    x = inputs(20, 4, 4).requires_grad_()
    layers = [kg.GPLinear(4, 3), kg.GPLinear(4, 3, tied=True), kg.GPActivation(4)]
    layers += [kg.freeze(layer) for layer in layers] + [kg.GPConv1d(4, 2, 2)]
    neurons = Neurons(*layers[0].curve_parameters())
    with Recorder():
        dispatch.call(SOLVE, neurons, SolveOptions("summed", "zero", 1.0)).sum().backward()
        for layer in layers:
            layer(x).sum().backward()
    return calls


SPOILERS = [
    lambda t: t[1:],
    lambda t: t[..., 1:],
    lambda t: t[:, 1:] if t.dim() > 1 else t[:0],
    lambda t: t[0],
    lambda t: t[None],
    lambda t: t[:1].expand_as(t),
    lambda t: t.transpose(0, -1),
    lambda t: t.double(),
    lambda t: t.bfloat16(),
    lambda t: t.long(),
    lambda t: t.to_sparse(),
    lambda t: torch.complex(t, -t).conj().imag,
]


def test_operators_refuse_operands_that_do_not_fit_or_match_the_reference():
    calls, refused = operator_calls(), 0
    assert len({operator for operator, _ in calls}) >= 6
    for operator, arguments in calls:
        for index, argument in enumerate(arguments):
            for spoil in SPOILERS if isinstance(argument, torch.Tensor) else ():
                spoiled = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
                spoiled[index] = spoil(spoiled[index])
                try:
                    got = operator(*spoiled)
                except (ValueError, TypeError, NotImplementedError):
                    refused += 1
                    continue
                with kg.use_backend("reference"):
                    torch.testing.assert_close(
                        got, operator(*spoiled), rtol=0.02, atol=0.02, equal_nan=True
                    )
    assert refused > 500


SAVERS = {
    "float32": lambda: kg.GPLinear(4, 3, method="table"),  # A fused pass would keep no curves.
    "float64": lambda: kg.GPLinear(4, 3).double(),
    "tied": lambda: kg.GPLinear(4, 3, tied=True),
    "convolution": lambda: kg.GPConv1d(20, 3, 2),
    "blocks": lambda: kg.KSTNetwork(4, 2, repetitions=3, block_size=2),
}
each_saver = pytest.mark.parametrize("build", SAVERS.values(), ids=SAVERS)


@pytest.mark.parametrize(
    "build", [*SAVERS.values(), lambda: kg.GPLinear(4, 3)], ids=[*SAVERS, "fused"]
)
@pytest.mark.parametrize("change", [torch.Tensor.half, lambda values: values[:1].clone()])
def test_parameters_replaced_before_the_backward_are_refused(build, change):
    model = build()
    layer = getattr(model, "inner", model)
    y = model(inputs(20, 4).to(layer.control_y))
    layer.control_y.data = change(layer.control_y.data)
    with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
        y.sum().backward()


@each_saver
def test_saved_results_that_come_back_in_another_dtype_are_refused(build):
    """The kernels would read past the end of 16-bit curves."""
    model = build()
    x = inputs(20, 4).to(next(model.parameters()))
    own = {tensor.data_ptr() for tensor in (x, *model.state_dict().values())}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t if t.data_ptr() in own else t.half(), lambda t: t
    ):
        y = model(x)
    with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
        y.sum().backward()


@pytest.mark.parametrize("trained", [False, True])
def test_a_tensor_that_outlived_its_transform_is_an_ordinary_input(trained):
    layer, x, leaked = kg.GPLinear(4, 3), inputs(20, 4), []
    torch.func.grad(lambda x: leaked.append(x + 0) or x.sum())(x)
    with torch.set_grad_enabled(trained):
        got, want = layer(leaked[0]), layer(x)
    if trained:
        got, want = (torch.autograd.grad(y.square().sum(), layer.control_y) for y in (got, want))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("trained", [False, True])
def test_a_convolution_keeps_the_sign_of_negated_views(trained):
    layer, x = kg.GPConv1d(2, 3, 2), inputs(4, 2, 5)

    def results(view):
        leaves = [tensor.detach().requires_grad_(trained) for tensor in (x, layer.control_x)]
        with torch.set_grad_enabled(trained):
            y = torch.func.functional_call(layer, {"control_x": view(leaves[1])}, view(leaves[0]))
        return [y, *(torch.autograd.grad(y.square().sum(), leaves) if trained else ())]

    negated = results(lambda t: torch.complex(t, -t).conj().imag)
    torch.testing.assert_close(negated, results(torch.clone), rtol=0, atol=0)


def test_kernels_release_the_gil(monkeypatch):
    """With no forced switches, the other thread runs during a kernel only if that lets it."""
    layer, x = kg.GPLinear(64, 64, method="exact"), inputs(4096, 64)
    inside, seen, done = [], [], threading.Event()
    kernel = cpu.native.cpu_layer

    def marked(*arguments):
        inside.append(True)
        result = kernel(*arguments)
        inside.clear()
        return result

    def watch():
        while not done.wait(0.001):
            seen.extend(inside)

    monkeypatch.setattr(cpu.native, "cpu_layer", marked)
    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        for _ in range(50):
            if not seen:
                layer(x)
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert seen


@contextlib.contextmanager
def signalled(handler):
    """Calls the handler as soon as Python can, after a twentieth of a second."""
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_kernel_before_it_has_finished(monkeypatch, threads):
    """Left alone, the kernel would work for many seconds and then write the last row."""
    torch.set_num_threads(threads)
    tensors = [t.double() for t in [inputs(200_000, 16), *neurons((16, 16), 64)]]
    kernel, made, new_empty = cpu.native.cpu_layer, [], torch.Tensor.new_empty

    def interrupted(*arguments):
        with signalled(signal.default_int_handler):
            kernel(*arguments)

    monkeypatch.setattr(cpu.native, "cpu_layer", interrupted)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a: made.append(new_empty(*a).zero_()) or made[-1]
    )
    with pytest.raises(KeyboardInterrupt):
        F.gp_linear(*tensors)
    (y,) = (tensor for tensor in made if tensor.shape == (200_000, 16))
    assert y[0].all()
    assert not y[-1].any()


def test_a_signal_handler_may_call_a_layer_in_the_middle_of_a_kernel():
    layer, x = kg.GPLinear(256, 256, 32, method="table").requires_grad_(False), inputs(4096, 256)
    other, seen = kg.GPLinear(256, 16, method="table"), []
    want = layer(x), other(x)
    with signalled(lambda *_: seen.extend([other(x), torch.tensor(1e-39) * 2])):
        got = layer(x)
        while not seen:
            got = layer(x)
    assert torch.equal(got, want[0])
    assert torch.equal(seen[0], want[1])
    assert seen[1] > 0  # The kernels flush denormals, and the handler does not.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_ten_thousand_steps():
    growth = run_python("""
        import torch, kstgp_fast as kg
        torch.set_num_threads(1)
        model = torch.nn.Sequential(
            kg.GPLinear(4, 8, method="table"), kg.GPActivation(8), kg.GPLinear(8, 2, tied=True)
        )
        def resident_pages():
            return int(open("/proc/self/statm").read().split()[1])
        for step in range(10_500):
            model(torch.rand(16 + step % 50, 4)).square().mean().backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.01)
                parameter.grad = None
            if step == 500:
                before = resident_pages()
        print(resident_pages() - before)
    """)
    assert int(growth) < 256  # 1 MB of small pages, or 100 bytes a step


@pytest.mark.slow
def test_four_processes_with_loader_workers_agree_and_write_nothing(tmp_path):
    code = """
        import torch, kstgp_fast as kg
        torch.manual_seed(0)
        torch.set_num_threads(2)
        layer, rows = kg.GPLinear(16, 32).requires_grad_(False), torch.rand(2, 512, 16)
        want = layer(rows[0])
        loader = torch.utils.data.DataLoader(
            rows, None, num_workers=1, collate_fn=layer, multiprocessing_context="fork"
        )
        torch.testing.assert_close(next(iter(loader)), want, rtol=0, atol=2e-5)
        print(want.double().sum().item())
    """
    tmp_path.chmod(0o555)
    running = [start_python(code, HOME=str(tmp_path)) for _ in range(4)]
    assert len({finish() for finish in running}) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_set_num_threads_is_obeyed():
    counts = run_python("""
        import os, torch, kstgp_fast as kg
        from kstgp_fast.backends.extension import native
        torch.set_num_threads(1)
        layer, x = kg.GPLinear(64, 64), torch.rand(2048, 64)
        before = len(os.listdir("/proc/self/task"))
        layer(x)
        print(len(os.listdir("/proc/self/task")) - before)
        torch.set_num_threads(4)
        before = len(os.listdir("/proc/self/task"))
        layer(x)
        print(len(os.listdir("/proc/self/task")) - before == 3 * native.cpu_has_openmp())
    """)
    assert counts.split() == ["0", "True"]

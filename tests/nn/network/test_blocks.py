import pytest
import torch

import kstgp_fast as kg
from kstgp_fast.backends.cpu import CpuBackend
from kstgp_fast.backends.reference import ReferenceBackend
from kstgp_fast.nn.network import footprint

from ...support.networks import VARIANTS, assert_all_close, network, oracle_output
from ...support.oracle import error


@pytest.fixture
def calls(monkeypatch, _visible_passes):
    """The backend and control_y's (outputs, inputs) of each forward call."""
    seen = []

    def spy_on(kind):
        forward = kind.forward

        def spy(backend, x, parameters, *rest):
            seen.append((backend.name, *parameters[1].shape[:2]))
            return forward(backend, x, parameters, *rest)

        monkeypatch.setattr(kind, "forward", spy)

    spy_on(CpuBackend)
    spy_on(ReferenceBackend)
    return seen


@pytest.fixture(params=[True, False], ids=["sums kept", "sums recomputed"])
def keeps_sums(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(footprint, "_CPU_BLOCK_BYTES", 0)
    return request.param


def output_and_gradients(function, net, x):
    y = function(x)
    seed = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view_as(y)
    return y, *torch.autograd.grad(y, [x, *(p for p in net.parameters() if p.requires_grad)], seed)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-4)])
@pytest.mark.usefixtures("_poisoned_buffers")
def test_blocks_match_the_oracle(variant, dtype, tolerance, keeps_sums, calls):
    net = network(variant, dtype=dtype, block_size=3)
    net.inner.bias = torch.nn.Parameter(torch.randn(7, dtype=dtype))
    x = torch.randn(2, 9, 5, dtype=dtype, requires_grad=True)
    got = output_and_gradients(net, net, x)
    forward = [(3, 5), (2, 3), (3, 5), (2, 3), (1, 5), (2, 1)]
    assert [call[1:] for call in calls] == forward + (forward[1::2] if keeps_sums else forward)
    want = output_and_gradients(lambda x: oracle_output(net, x), net, x)
    names = ["y", "x", *dict(net.named_parameters())]
    for name, found, right in zip(names, got, want, strict=True):
        # The contract gives the kernel's gradients ten times the others' tolerance.
        assert error(found, right) < tolerance * (10 if "raw_" in name else 1), name


def test_blocks_save_no_curves_and_only_small_sums(keeps_sums):
    net, x, saved = network(block_size=2), torch.randn(50, 5, dtype=torch.float64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        net(x)
    own = {tensor.data_ptr() for tensor in (x, *net.parameters(), *net.buffers())}
    assert saved
    assert sum(t.numel() for t in saved if t.data_ptr() not in own) == 50 * 7 * keeps_sums


def test_the_backward_follows_the_forwards_backend(keeps_sums, calls):
    net = network(block_size=4)
    net.inner.control_x.requires_grad_(False)
    with kg.use_backend("reference"):
        y = net(torch.randn(3, 5, dtype=torch.float64))
    y.sum().backward()
    assert [call[0] for call in calls] == (6 if keeps_sums else 8) * ["reference"]
    assert net.inner.control_x.grad is None


def test_blocks_have_higher_derivatives_and_transforms():
    net, x = network(block_size=3), torch.randn(4, 5, dtype=torch.float64, requires_grad=True)

    def results(function):
        (slope,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), [x, *net.parameters()])
        batched = torch.autograd.functional.jacobian(function, x, vectorize=True)
        return *second, batched, torch.func.jacfwd(function)(x), torch.func.vmap(function)(x)

    assert_all_close(results(net), results(lambda x: oracle_output(net, x)), 1e-8)


def test_blocks_compile_and_export():
    net, x = network(block_size=4), torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    want = output_and_gradients(net, net, x)
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    assert_all_close(output_and_gradients(compiled, net, x), want, 1e-12)
    assert error(torch.export.export(net, (x,)).module()(x), want[0]) < 1e-12


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16])
def test_blocks_round_only_where_the_layers_do(storage, keeps_sums):
    net = network(units=40, dtype=storage, block_size=None)
    x = torch.randn(64, 5, dtype=storage, requires_grad=True)

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=storage == torch.float32):
            return net(x)

    want = output_and_gradients(forward, net, x)
    net.block_size = 1
    got = output_and_gradients(forward, net, x)
    assert [t.dtype for t in got] == [torch.bfloat16] + [storage] * (len(got) - 1)
    assert_all_close([got[0], *got[2:]], [want[0], *want[2:]], 5e-4)
    assert error(got[1], want[1]) < 2**-8  # Each block's part has x's dtype.


def test_auto_uses_blocks_for_large_work_only(calls):
    net = kg.KSTNetwork(2, repetitions=199, num_points=1)
    with torch.no_grad():
        net(torch.zeros(10, 2))
        assert len(calls) == 2
        net(torch.zeros(50_000, 2))
    assert [call[1] for call in calls[2::2]] == [64, 64, 64, 8]
    assert net.estimate(50_000).block_size == 64


def test_hooks_are_never_skipped():
    net, seen = network(block_size=2), []
    net.outer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    with pytest.warns(RuntimeWarning, match="all units run at once"):
        net(torch.zeros(3, 5, dtype=torch.float64))
    assert seen == [(3, 7)]


def test_blocks_keep_shapes_and_errors():
    net = network(dtype=torch.float32, block_size=2)
    assert net(torch.zeros(5)).shape == (2,)
    net(torch.zeros(0, 5)).sum().backward()
    assert not net.inner.control_y.grad.any()
    with pytest.raises(ValueError, match=r"5 features.*\(3, 4\)"):
        net(torch.zeros(3, 4))
    with pytest.raises(TypeError, match=r"x is torch\.float64"):
        net(torch.zeros(3, 5, dtype=torch.float64))
    with pytest.raises(TypeError, match="x must be a tensor"):
        net([0.0] * 5)
    for bad in (0, 2.0, "all", True):
        with pytest.raises((TypeError, ValueError), match="block_size"):
            net.block_size = bad
    assert net.to("meta")(torch.zeros(3, 5, device="meta")).shape == (3, 2)

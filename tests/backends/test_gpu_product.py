"""What both GPU backends share for a tied layer: its launches, chunks, sums and compiled form."""

import copy
import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kstgp_fast as kg
from kstgp_fast import functional as F
from kstgp_fast._ops import visible_product
from kstgp_fast._ops.layer import LAYER, LayerOperands
from kstgp_fast.backends import backend_for, members
from kstgp_fast.backends.gpu import features, product

from ..support import oracle
from ..support.contract import assert_linear, inputs, neurons
from ..support.layers import ByFormula, assert_all_close, roughened, step
from ..support.routes import USABLE_ROUTES
from ..support.whole_models import assert_step

pytestmark = pytest.mark.parametrize(
    "route",
    [route for route in USABLE_ROUTES if route.name.startswith(("cuda", "triton"))],
    ids=lambda route: route.name,
    indirect=True,
)
LAYERS = {
    "linear": (lambda: kg.GPLinear(9, 5), (70, 9)),
    "sequence": (lambda: kg.GPLinear(4, 3, 4, mean="zero", bias=False), (3, 7, 4)),
    "many points": (lambda: kg.GPLinear(2, 3, 9), (40, 2)),
    "learned kernel": (lambda: kg.GPLinear(3, 2, learn_kernel=True), (40, 3)),
    "convolution": (lambda: kg.GPConv2d(2, 3, 3, padding=1), (5, 2, 4, 5)),
    "strided": (lambda: kg.GPConv2d(3, 2, (2, 3), (3, 2), dilation=(2, 1)), (3, 3, 8, 8)),
    "grouped": (lambda: kg.GPConv1d(4, 4, 2, groups=2), (3, 4, 9)),
}


def problem(route, kind):
    build, shape = LAYERS[kind]
    layer = roughened(build())
    if layer.bias is not None:
        torch.nn.init.normal_(layer.bias)
    x = torch.randn(shape)
    want = step(ByFormula(copy.deepcopy(layer).double()), x.double())
    return layer.to(route.device), x.to(route.device), want


@pytest.fixture
def matrices(monkeypatch):
    """The bytes and the dtype of each matrix of features that a forward pass made."""
    made, matrix = [], features.Features.matrix

    def spy(*arguments):
        found = matrix(*arguments)
        made.append((found.nbytes, found.dtype))
        return found

    monkeypatch.setattr(features.Features, "matrix", spy)
    return made


@pytest.mark.parametrize("chunk_bytes", [product.CHUNK_BYTES, 1000, 16000])
@pytest.mark.parametrize("kind", LAYERS)
def test_chunks_add_up(route, matrices, monkeypatch, kind, chunk_bytes):
    monkeypatch.setattr(product, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(product, "_KEPT_WEIGHT_BYTES", chunk_bytes // 100)
    monkeypatch.setattr(members, "MOST_ELEMENTS", chunk_bytes // 8)  # It bounds groups.
    assert_step(*problem(route, kind))
    assert max(size for size, _ in matrices) <= chunk_bytes


@pytest.mark.parametrize("rows", [192, 197])
def test_a_long_sum_is_cut_into_pieces(route, monkeypatch, rows):
    monkeypatch.setattr(product, "LONGEST_SUM", 70)
    monkeypatch.setattr(torch, "bmm", bmm := mock.Mock(wraps=torch.bmm))
    tensors = [inputs(rows, 2), *neurons((3, 2), tied=True)]
    assert_linear(route, tensors, wanted=("control_y",))
    assert bmm.call_args_list[-1].args[0].shape == (3, 3, rows // 3)


def test_rows_of_zeros_and_ones_under_a_mean(route, monkeypatch):
    """Every rounding leans the same way, and each thread has its most rows."""
    if "interpreter" in route.name:
        from kstgp_fast.backends.triton import launch

        monkeypatch.setattr(launch, "INTERPRETER", launch.Machine(0, large_tiles=False))
    monkeypatch.setattr(features, "_FEWEST_THREAD_ROWS", features._MOST_THREAD_ROWS)
    rows = 512
    tensors = [(inputs(rows, 32) > 0.8).float(), *neurons((2, 32), tied=True, noise=(0.01, 0.01))]
    options = {"grad": torch.full((rows, 2), 0.1), "wanted": oracle.NAMES[:3]}
    assert_linear(route, tensors, kernel="cauchy", **options)


def test_many_partial_sums_are_added_by_torch(route, monkeypatch):
    monkeypatch.setattr(features, "_MOST_PARTIALS", 1)
    monkeypatch.setattr(features, "_MOST_THREAD_ROWS", 8)
    assert_linear(route, [inputs(70, 33), *neurons((2, 33), tied=True)], wanted=oracle.NAMES[:3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("kind", ["linear", "convolution", "many points"])
def test_autocast_errs_at_most_twice_as_much_as_rounding(route, matrices, kind, dtype):
    layer, x, _ = problem(route, kind)
    grad = torch.randn_like(layer(x)).cpu()

    def results(model, x, grad):
        y = model(x := x.clone().requires_grad_())
        return [y, *torch.autograd.grad(y, [x, *layer_of(model).parameters()], grad.to(y))]

    def layer_of(model):
        return model if isinstance(model, torch.nn.Module) else layer

    def rounded(tensor):
        return tensor.detach().cpu().to(dtype).double()

    matrices.clear()
    got = results(torch.autocast(route.device, dtype)(layer.forward), x, grad)
    assert {got[0].dtype, *(found for _, found in matrices)} == {dtype}
    precise = copy.deepcopy(layer).to("cpu", torch.float64)
    want = results(ByFormula(precise), x.cpu().double(), grad)
    precise.control_y.data = rounded(precise.control_y)
    rough = results(ByFormula(precise), rounded(x), rounded(grad))
    for found, expected, allowed in zip(got, want, rough, strict=True):
        assert (rounded(found) - expected).norm() <= 2 * (rounded(allowed) - expected).norm()


def test_features_follow_autocast(route, matrices):
    layer, x, _ = problem(route, "linear")
    arguments = x, layer.control_x, layer.lengthscale, 1, layer.noise
    layer(x)
    want = F.gp_features(*arguments)
    with torch.autocast(route.device, torch.bfloat16):
        assert torch.equal(F.gp_features(*arguments), want.bfloat16())
    assert matrices[-1][1] == torch.bfloat16


class TorchLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or re.search("empty|view", operator.name())):
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("autocast", ["off", "bfloat16"])
def test_a_step_is_four_launches_and_three_products(route, monkeypatch, autocast):
    layer, x, _ = problem(route, "linear")
    operands = LayerOperands(x, *layer.call_parameters(), layer.bias)
    spec = LAYER.check(operands, layer.call_options()._replace(autocast=autocast)).spec
    whole, seen = backend_for(x.device).whole_pass(x, layer.control_y, spec), TorchLaunches()
    for name in ("prepare", "forward", "backward", "finish"):
        monkeypatch.setattr(whole._launches, name, lambda *_, n=name: seen.operators.append(n))
    with torch.no_grad(), seen:
        y, kept = whole.forward(operands)
        whole.backward(y, operands, kept, [True] * 3 + [False] * 3 + [True])
    mm = torch.ops.aten.mm.default
    assert seen.operators == ["prepare", "forward", mm, mm, "backward", mm, "finish"]


def test_an_invalid_kernel_is_nan(route):
    tensors = [t.to(route.device) for t in (inputs(9, 2), *neurons((3, 2), tied=True))]
    tensors[3][0, 1] = -1
    assert F.gp_linear(*tensors, mean="linear").isnan().all()


@pytest.mark.parametrize(
    ("kind", "chunks"),
    [("linear", 1), ("linear", 2), ("sequence", 1), ("many points", 1), ("strided", 3)],
)
@pytest.mark.slow
def test_the_compiler_sees_the_product(route, monkeypatch, kind, chunks):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    layer, x, want = problem(route, kind)
    layer(x)
    monkeypatch.setattr(visible_product, "DEVICE_TYPES", (route.device,))
    monkeypatch.setattr(product, "CHUNK_BYTES", {1: 10**6, 2: 10**4, 3: 2500}[chunks])
    graphs = []

    def record(graph, _):
        graphs.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    assert_step(layer, x, want, torch.compile(layer, backend=backend, fullgraph=True))
    forward, backward = graphs
    assert "curve_layer" not in forward
    assert len(re.findall(r"aten\.(?:add)?mm", forward)) == chunks
    # The backward makes the features again.
    assert backward.count("curve_features.") == backward.count("curve_features_backward") == chunks


def test_a_compiled_layer_follows_autocast(route, monkeypatch):
    layer, x, want = problem(route, "linear")
    layer(x)
    monkeypatch.setattr(visible_product, "DEVICE_TYPES", (route.device,))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    got = step(layer, x, torch.autocast(route.device, torch.bfloat16)(compiled))
    assert got[0].dtype == torch.bfloat16
    assert_all_close(got, want, 0.03)

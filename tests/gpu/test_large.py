"""Sizes at which 32-bit offsets and float32 running sums would fail."""

import functools

import pytest
import torch

from kstgp_fast import functional as F

from ..support import oracle
from ..support.contract import TOLERANCES, inputs, neurons, results, with_alpha

ELEMENTS = 2**31
ROWS = 10_000_000


def require_memory(gpu, gigabytes):
    if torch.cuda.mem_get_info(gpu.device)[0] < gigabytes * 2**30:
        pytest.skip(f"it needs {gigabytes} GB of free GPU memory")


def assert_tiled(gpu, function, formula, tensors, repeats, dtype):
    """x is a small block over and over, so the oracle needs only the block.

    The block has a prime number of rows, so a wrapped offset lands on another row.
    """
    block, *parameters = tensors
    block = block.to(dtype)
    grad = (0.5 + torch.rand(formula(block.float(), *parameters).shape)).to(dtype)
    want = results(formula, [block, *parameters], torch.float64, grad=grad)

    def tiled(tensor):
        return tensor.to(gpu.device).repeat(repeats, *[1] * (tensor.dim() - 1))

    leaves = [t.requires_grad_() for t in [tiled(block), *(p.to(gpu.device) for p in parameters)]]
    y = function(*leaves)
    grad_x, *grads = torch.autograd.grad(y, leaves, tiled(grad))
    for name, found in (("y", y), ("x", grad_x)):
        limit = max(TOLERANCES[torch.float32].of(name), torch.finfo(dtype).eps / 2)
        for rows in (found[: len(block)], found[-len(block) :]):
            assert oracle.error(rows, want[name]) <= limit, name
    for name, found in zip(oracle.NAMES[1:], grads, strict=True):
        limit = TOLERANCES[torch.float32].of(name)
        assert oracle.error(found, repeats * want[name]) <= limit, name


@pytest.mark.parametrize("shape", [(251, 256), (7, 16, 300)], ids=["last", "middle"])
def test_a_bf16_activation_of_more_than_2_31_elements(gpu, shape):
    require_memory(gpu, 20)
    function = functools.partial(F.gp_activation, mean="linear", dim=1)
    formula = functools.partial(oracle.gp_activation, mean="linear", dim=1)
    tensors = [inputs(*shape), *neurons((shape[1],))]
    repeats = ELEMENTS // tensors[0].numel() + 2
    assert_tiled(gpu, function, formula, tensors, repeats, torch.bfloat16)


@pytest.mark.parametrize("kind", ["exact", "table", "tied"])
def test_ten_million_rows_through_a_narrow_layer(gpu, kind):
    require_memory(gpu, 2)
    method = "table" if kind == "table" else "exact"
    function = functools.partial(F.gp_linear, mean="linear", method=method)
    formula = functools.partial(oracle.gp_linear, mean="linear")
    tensors = [inputs(1009, 5), *neurons((2, 5), tied=kind == "tied")]
    assert_tiled(gpu, function, formula, tensors, ROWS // 1009 + 1, torch.float32)


@pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
def test_the_widest_tiles_of_a_table(gpu, kernel):
    """One curve is too sharp for a series. The Cauchy kernel's alpha gets a gradient of zero."""
    function = functools.partial(F.gp_linear, mean="linear", method="table")
    formula = functools.partial(oracle.gp_linear, mean="linear")
    if kernel == "cauchy":
        function, formula = with_alpha(lambda _: 1, function), with_alpha(torch.ones_like, formula)
    tensors = [2 * inputs(53, 80), *neurons((272, 80))]
    tensors[3][7, 70] = 0.02
    assert_tiled(gpu, function, formula, tensors, 200, torch.float32)


@pytest.mark.parametrize("kind", ["exact", "table", "tied"])
def test_extra_memory_is_the_operands_and_a_bounded_workspace(gpu, kind):
    tensors = [inputs(8192, 512), *neurons((512, 512), tied=kind == "tied")]
    leaves = [tensor.to(gpu.device).requires_grad_() for tensor in tensors]
    leaves[0][:64] @ leaves[0][:64].T  # cuBLAS allocates a workspace of its own, once.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    F.gp_linear(*leaves, method="table" if kind == "table" else "exact").sum().backward()
    operands = sum(tensor.nbytes for tensor in leaves)
    assert torch.cuda.max_memory_allocated() - before <= 4 * operands + 256e6

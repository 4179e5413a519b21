"""A Cauchy layer's whole step: which kernels it launches, with the solve fused into some."""

import copy

import pytest
import torch

import kstgp_fast as kg

from ...support.layers import ByFormula, assert_all_close, roughened, step
from ...support.whole_models import assert_step

FUSED = {"few_rows_forward": 1, "few_rows_backward": 1}
EXACT = {"solve": 2, "summed_forward": 1, "summed_backward": 1}
SERIES = {"solve": 1, "rational_expansion": 2} | {
    f"rational_{name}": 1 for name in ("forward", "operand", "input", "coefficient", "adjoint")
}


def problem(route, rows, *sizes, **options):
    layer, x = (
        roughened(kg.GPLinear(*sizes, kernel="cauchy", **options)),
        torch.randn(rows, sizes[0]),
    )
    torch.nn.init.normal_(layer.bias)
    want = step(ByFormula(copy.deepcopy(layer).double()), x.double())
    return layer.to(route.device), x.to(route.device), want


@pytest.mark.parametrize(
    ("rows", "sizes", "options", "expected"),
    [
        (3, (18, 2, 3), {"learn_kernel": True}, FUSED),
        (9, (3, 17, 3), {}, FUSED),
        (33, (2, 33, 3), {}, FUSED),
        (65, (1, 17, 3), {}, EXACT),
        (3, (1, 2, 9), {}, EXACT),
    ],
)
def test_few_rows_have_the_solve_fused_in(
    triton_route, gpu_tiles, launches, rows, sizes, options, expected
):
    gpu_tiles(132)
    model = problem(triton_route, rows, *sizes, method="exact", **options)
    launches.clear()
    assert_step(*model)
    assert {name: len(grids) for name, grids in launches.items()} == expected


def test_the_series_takes_eight_launches(triton_route, launches):
    model = problem(triton_route, 20, 2, 3, method="table", learn_kernel=True)
    launches.clear()
    assert_step(*model)
    assert {name: len(grids) for name, grids in launches.items()} == SERIES


def test_split_sums_are_rounded_in_the_launch_that_adds_them(triton_route, gpu_tiles, launches):
    gpu_tiles(132)
    layer, x, _ = problem(triton_route, 20, 8, 33, 2, method="exact")
    layer, x = layer.bfloat16(), x.bfloat16()
    want = step(ByFormula(copy.deepcopy(layer).cpu().double()), x.cpu().double())
    assert_all_close(step(layer, x)[:2], want[:2], torch.finfo(torch.bfloat16).eps)
    assert len(launches["rounded_sum"]) == 2

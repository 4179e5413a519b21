"""The pass for few rows, which solves as it goes and stores no curves."""

import functools
import math

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast import functional as F

from ...support import oracle
from ...support.contract import assert_linear, inputs, neurons, results, with_kernel
from ...support.harsh import TRAINED
from ...support.layers import ByFormula, assert_all_close, roughened, step

each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])


def fused(tensors):
    return "fused" in F.choose_method(*tensors).reason


@each_kernel
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("wanted", [TRAINED, oracle.NAMES, ("x",), ("noise",)], ids=str)
@pytest.mark.parametrize("shape", [(1, 64, 5), (7, 47, 40), (20, 2100, 2)], ids=str)
def test_it_holds_the_contract(cpu_route, shape, wanted, threads, kernel):
    rows, width, outputs = shape
    torch.set_num_threads(threads)
    tensors = [inputs(rows, width), *neurons((outputs, width))]
    assert fused(tensors)
    assert_linear(cpu_route, tensors, method="auto", wanted=wanted, kernel=kernel)


@each_kernel
@pytest.mark.parametrize("points", [1, 2, 3, 5, 7, 8, 9, 16])
def test_point_counts(cpu_route, points, kernel):
    tensors = [inputs(9, 35), *neurons((3, 35), points)]
    assert fused(tensors)
    mean = "zero" if points < 3 else "linear"
    assert_linear(cpu_route, tensors, mean=mean, hard=points > 8, kernel=kernel)


@each_kernel
@pytest.mark.parametrize("threads", [1, 4])
def test_a_layer_has_its_gain_and_bias_and_saves_only_its_operands(cpu_route, kernel, threads):
    if cpu_route.name == "cpu-neon":
        pytest.skip("the emulator runs a pass as separate steps")
    torch.set_num_threads(threads)
    layer, x, saved = (
        roughened(kg.GPLinear(600, 3, kernel=kernel, method="exact")),
        inputs(150, 600),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert {t.data_ptr() for t in saved} <= {
        t.data_ptr() for t in (x, *layer.state_dict().values())
    }
    got, want = step(layer, x), step(ByFormula(layer.double()), x.double())
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)


@each_kernel
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(cpu_route, kernel, bad):
    tensors = [inputs(6, 40), *neurons((5, 40))]
    function, tensors, options = with_kernel(kernel, F.gp_linear, tensors, {"wanted": ("x",)})
    want = results(oracle.gp_linear, tensors, torch.float64, **options)
    tensors[0][2, 33] = bad
    got, others = results(function, tensors, torch.float32, **options), torch.arange(6) != 2
    assert not got["y"][2].isfinite().any()
    assert oracle.error(got["y"][others], want["y"][others]) < 2e-5
    assert oracle.error(got["x"][others], want["x"][others]) < 2e-4


def test_an_invalid_kernel_is_named(cpu_route):
    tensors = [inputs(2, 35), *neurons((3, 35))]
    assert fused(tensors)
    tensors[3][2, 34] = -1
    with pytest.raises(ValueError, match="lengthscale must be finite and positive"):
        F.gp_linear(*tensors)


@pytest.mark.parametrize("rows", [8, 1500], ids=["fused", "solved"])
@pytest.mark.parametrize("method", ["exact", "table"])
@pytest.mark.parametrize(
    ("unit", "height", "sharpness", "outlier"),
    [(1e-12, 1, 1, 1e30), (1e15, 1, 1, 1e20), (1, 1e20, 1, 1e5), (1, 1, 1e-9, 1e9), (1, 1, 1, 1e7)],
    ids=["narrow domain", "wide domain", "large values", "sharp", "far rows"],
)
def test_cauchy_products_neither_overflow_nor_vanish(
    cpu_route, unit, height, sharpness, outlier, method, rows
):
    """Points share a division, so their denominators are multiplied."""
    x, (control_x, control_y, lengthscale, *rest) = inputs(rows, 16), neurons((2, 16))
    x[1], x[2] = outlier * x[1], control_x[0, :, 5]
    tensors = [
        unit * x,
        unit * control_x,
        height * control_y,
        unit * sharpness * lengthscale,
        *rest,
    ]
    check = functools.partial(assert_linear, cpu_route, tensors, kernel="cauchy", method=method)
    check(mean="zero", wanted=("control_y",) if sharpness < 1 else TRAINED)


@pytest.mark.parametrize(("rows", "method"), [(8, "exact"), (300, "table")])
@pytest.mark.parametrize("height", [1e-20, 1e9])
@pytest.mark.parametrize("farthest", [1e4, 1e9], ids=["within", "beyond"])
@pytest.mark.parametrize("lengthscale", [2**-6, 64, 1e-8, 1e7])
def test_cauchy_loops_leave_x_unscaled_only_where_that_is_safe(
    cpu_route, lengthscale, farthest, height, rows, method
):
    """The first two lengthscales, and rows up to 1e4, are the limits of the unscaled loops."""
    x, (control_x, control_y, spacings, *rest) = inputs(rows, 16), neurons((2, 16))
    unit = lengthscale / 0.5
    x = unit * x
    x[1, ::2] = -max(farthest, 2 * unit)
    tensors = [x, unit * control_x, height * control_y, torch.full_like(spacings, lengthscale)]
    options = {"kernel": "cauchy", "method": method, "mean": "zero", "wanted": TRAINED}
    assert_linear(cpu_route, [*tensors, *rest], **options)

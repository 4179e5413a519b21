"""The CPU's ways to convolve without cutting patches, against the formulas."""

import pytest
import torch

from kstgp_fast._core import convolution
from kstgp_fast._core.convolution import Method
from kstgp_fast.backends.cpu import CpuBackend

from ...support import oracle, own_points
from ...support.layers import ByFormula, assert_all_close, roughened, step

each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
each_layout = pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])

# Each is a layer, its arguments and x's shape, then the methods when untied and when tied.
PLAIN, STRIDED = (Method.PIXELS, Method.IMAGES), (Method.PATCHES, Method.IMAGES)
CASES = {
    "plain": (own_points.GPConv2d, (4, 5, 3), {"padding": 1}, (3, 4, 11, 19), PLAIN),
    "dilated": (own_points.GPConv2d, (3, 2, (3, 2)), {"dilation": (2, 3)}, (2, 3, 17, 16), PLAIN),
    "sequence": (own_points.GPConv1d, (5, 3, 4), {"bias": False}, (2, 5, 300), PLAIN),
    "one position": (own_points.GPConv2d, (2, 17, 3), {}, (20, 2, 3, 3), STRIDED),
    "pointwise": (own_points.GPConv2d, (19, 3, 1), {}, (3, 19, 5, 4), STRIDED),
    "one pixel": (own_points.GPConv2d, (19, 3, 1, 2), {}, (20, 19, 1, 1), STRIDED),
    "strided": (
        own_points.GPConv2d,
        (2, 3, (3, 2), (2, 3), (2, 1), (2, 1)),
        {},
        (3, 2, 30, 31),
        STRIDED,
    ),
    "strided sequence": (own_points.GPConv1d, (2, 4, 2, 3), {}, (2, 2, 500), STRIDED),
    "groups": (
        own_points.GPConv2d,
        (6, 4, 2),
        {"groups": 2},
        (2, 6, 14, 13),
        (Method.PIXELS, Method.PATCHES),
    ),
}


@pytest.fixture
def methods(monkeypatch):
    """The methods that the passes chose."""
    chosen, choose = [], CpuBackend.convolution_method

    def spy(*arguments):
        chosen.append(choose(*arguments))
        return chosen[-1]

    monkeypatch.setattr(CpuBackend, "convolution_method", spy)
    return chosen


def assert_matches_the_formulas(layer, x):
    got = step(layer, x)
    want = step(ByFormula(layer.double()), x.double())
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)


@each_kernel
@each_layout
@pytest.mark.parametrize("case", CASES)
def test_matches_the_formulas(cpu_route, methods, case, tied, kernel):
    kind, arguments, options, shape, expected = CASES[case]
    layer = roughened(kind(*arguments, **options, tied=tied, kernel=kernel))
    assert_matches_the_formulas(layer, torch.randn(shape))
    assert methods == [expected[tied]] * 2


@pytest.mark.parametrize("block", [12000, 1500], ids=["images", "strips"])
def test_pixels_in_blocks(cpu_route, methods, monkeypatch, block):
    monkeypatch.setattr(convolution, "BLOCK_ELEMENTS", block)
    layer = roughened(own_points.GPConv2d(4, 5, 3, padding=1, method="table"))
    assert_matches_the_formulas(layer, torch.randn(3, 4, 11, 19))
    assert methods == [Method.PIXELS] * 2


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(("images", "channels", "outputs"), [(7, 1, 3), (1, 7, 3), (1, 1, 70)])
def test_threads_share_tied_images(cpu_route, methods, images, channels, outputs, threads):
    torch.set_num_threads(threads)
    layer = roughened(own_points.GPConv2d(channels, outputs, 3, tied=True))
    assert_matches_the_formulas(layer, torch.randn(images, channels, 22, 23))
    assert methods == [Method.IMAGES] * 2


def test_tied_images_with_many_points(cpu_route, methods):
    layer = roughened(own_points.GPConv2d(2, 3, 2, tied=True, num_points=16, dtype=torch.float64))
    x = torch.randn(2, 2, 7, 8, dtype=torch.float64)
    assert_all_close(step(layer, x), step(ByFormula(layer), x), 1e-9)
    assert methods == [Method.IMAGES] * 2


@each_layout
def test_the_kernels_gradients(cpu_route, methods, tied):
    layer = roughened(own_points.GPConv2d(4, 5, 3, tied=tied, learn_kernel=True))
    x = torch.randn(3, 4, 12, 19)
    assert_all_close(step(layer, x), step(ByFormula(layer.double()), x.double()), 2e-3)
    assert methods == ([Method.IMAGES, Method.PATCHES] if tied else [Method.PIXELS] * 2)


@each_layout
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_hard_pixel_stays_in_its_patches(cpu_route, methods, bad, tied):
    layer, x = roughened(own_points.GPConv2d(4, 5, 3, tied=tied)), torch.randn(3, 4, 12, 19)
    grad = torch.randn(3, 5, 10, 17)

    def passes(model, x):
        y = model(x := x.clone().requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, grad.to(y))[0]

    x[1, 2, 0, 5], healthy = bad, x.clone()
    (y, grad_x), (want_y, want_x) = passes(layer, x), passes(ByFormula(layer), healthy.double())
    assert not (y[1, :, 0, 3:6].abs() < 1e20).any()
    y[1, :, 0, 3:6] = want_y[1, :, 0, 3:6] = grad_x[1, 2, 0, 5] = want_x[1, 2, 0, 5] = 0
    assert oracle.error(y, want_y) < 2e-5
    assert oracle.error(grad_x, want_x) < 2e-4
    assert methods == [PLAIN[tied]] * 2


@each_layout
@pytest.mark.parametrize("options", [{"stride": 3}, {"dilation": 3}], ids=str)
def test_a_pixel_that_no_patch_holds_reaches_nothing(cpu_route, options, tied):
    layer, x = roughened(own_points.GPConv1d(4, 3, 2, tied=tied, **options)), torch.randn(300, 4, 5)
    want = step(layer, x)
    x[:, :, 2] = torch.nan
    assert all(torch.equal(a, b) for a, b in zip(step(layer, x), want, strict=True))

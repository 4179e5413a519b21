import pytest
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast._core import convolution
from kstgp_fast.backends import backend_for

from ..support import own_points
from ..support.layers import ByFormula, assert_all_close, roughened, step, steps_of

CASES = {
    "plain": (own_points.GPConv2d, (3, 5, 3), {}, (2, 3, 6, 5)),
    "pointwise": (own_points.GPConv2d, (3, 2, 1), {}, (2, 3, 4, 4)),
    "uneven": (own_points.GPConv2d, (2, 3, (3, 2), (2, 3), (2, 1), (2, 1)), {}, (3, 2, 9, 7)),
    "groups": (own_points.GPConv2d, (4, 6, 2), {"groups": 2, "bias": False}, (2, 4, 4, 4)),
    "depthwise": (own_points.GPConv2d, (3, 3, 3), {"groups": 3, "padding": 1}, (2, 3, 4, 4)),
    "tied-groups": (own_points.GPConv2d, (4, 2, 2), {"groups": 2, "tied": True}, (2, 4, 4, 3)),
    "same": (own_points.GPConv2d, (2, 2, 3), {"padding": "same", "dilation": 2}, (2, 5, 4)),
    "reflect": (
        own_points.GPConv1d,
        (2, 3, 4),
        {"padding": 2, "padding_mode": "reflect"},
        (2, 2, 9),
    ),
    "strided-1d": (own_points.GPConv1d, (2, 4, 2, 3), {"groups": 2, "mean": "zero"}, (2, 40)),
    "volume": (own_points.GPConv3d, (4, 2, 2, (2, 1, 1), 1, (2, 1, 1), 2), {}, (2, 4, 5, 2, 3)),
    "tied-volume": (own_points.GPConv3d, (2, 3, (3, 2, 1)), {"tied": True}, (2, 4, 3, 2)),
}


@pytest.mark.parametrize(
    "block", [convolution.BLOCK_ELEMENTS, 700, 10], ids=["one", "images", "strips"]
)
@pytest.mark.parametrize("case", CASES)
def test_matches_the_formulas(case, block, monkeypatch):
    monkeypatch.setattr(convolution, "BLOCK_ELEMENTS", block)
    kind, arguments, options, shape = CASES[case]
    layer = roughened(kind(*arguments, **options, learn_kernel=True, dtype=torch.float64))
    x = torch.randn(shape, dtype=torch.float64)
    with steps_of(backend_for(x.device)) as ran:
        got = step(layer, x)
    assert ran == {"forward", "backward"}
    assert_all_close(got, step(ByFormula(layer), x), 1e-9)


@pytest.mark.parametrize("method", ["exact", "table"])
def test_float32_on_channels_last_images(method):
    layer = roughened(own_points.GPConv2d(3, 16, 3, padding=1, method=method))
    x = torch.randn(2, 3, 12, 12).contiguous(memory_format=torch.channels_last)
    got = step(layer, x)
    want = step(ByFormula(layer.double()), x.double())
    assert_all_close(got[:1], want[:1], 2e-5)
    assert_all_close(got[1:], want[1:], 2e-4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_straight_curves_are_torchs_convolution(mode, padding):
    options = {"padding": padding, "padding_mode": mode, "dilation": (1, 2), "groups": 2}
    model = nn.Sequential(nn.Conv2d(4, 6, (4, 2), **options, dtype=torch.float64))
    x = torch.randn(2, 4, 6, 5, dtype=torch.float64)
    want = model(x)
    kg.swap(model, nn.Conv2d)
    assert isinstance(model[0], kg.GPConv2d)
    torch.testing.assert_close(model(x), want)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_a_swapped_volume_convolution_can_be_frozen_and_refined(mode):
    model = nn.Sequential(nn.Conv3d(2, 4, (3, 2, 2), (2, 1, 2), 1, padding_mode=mode, groups=2))
    x = torch.randn(2, 2, 5, 4, 4)
    want = model(x)
    kg.swap(model, nn.Conv3d, kernel="cauchy")
    assert kg.refine(model, x, 8).change < 1e-3
    for form in (model, kg.freeze(model), kg.exportable(model)):
        torch.testing.assert_close(form(x), want, atol=1e-4, rtol=0)
    assert model(x[:0]).shape == (0, *want.shape[1:])


def test_an_empty_batch_and_a_nan_that_stays_in_its_patches():
    layer = own_points.GPConv1d(2, 3, 2)
    y, grad_x, *grads = step(layer, torch.empty(0, 2, 5))
    assert (y.shape, grad_x.shape) == ((0, 3, 4), (0, 2, 5))
    assert not any(grad.any() for grad in grads)
    x = torch.randn(2, 2, 5)
    x[1, 0, 4] = torch.nan
    assert layer(x).isnan().all(1).nonzero().tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: own_points.GPConv2d(3, 4, 3, groups=2), "groups must divide"),
        (lambda: own_points.GPConv2d(2, 2, (3, 3, 3)), "kernel_size must be an integer or 2"),
        (lambda: own_points.GPConv1d(2, 2, 3, stride=0), "stride must be at least 1"),
        (lambda: own_points.GPConv1d(2, 2, 3, padding=-1), "padding must be at least 0"),
        (lambda: own_points.GPConv1d(2, 2, 3, 2, "same"), "needs a stride of 1"),
        (lambda: own_points.GPConv1d(2, 2, 3, padding_mode="wrap"), "padding_mode must be one of"),
        (
            lambda: own_points.GPConv1d(2, 2, 3)(torch.ones(1, 3, 5)),
            r"2, length\); got \(1, 3, 5\)",
        ),
        (lambda: own_points.GPConv2d(2, 2, 3)(torch.ones(1, 2, 5, 2)), "the kernel spans 3"),
        (lambda: own_points.GPConv1d(2, 2, 3)(torch.ones(2, 5).double()), "but x is torch.float64"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

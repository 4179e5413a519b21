"""gp_features against the float64 oracle, on every backend."""

import pytest
import torch

from kstgp_fast import functional as F
from kstgp_fast._core.tolerances import TOLERANCES
from kstgp_fast.backends import backend_for

from ..support import oracle
from ..support.layers import assert_all_close, only_on_kernels
from ..support.routes import USABLE_ROUTES


@pytest.fixture(params=USABLE_ROUTES, ids=lambda route: route.name)
def device(request, _poisoned_buffers):
    with request.param.activate():
        name = request.param.device
        if backend_for(torch.device(name)).name == "reference":
            yield name
            return
        with only_on_kernels(name):
            yield name


def problem(rows=37, inputs=3, points=6, kernel="cauchy"):
    control_x = torch.linspace(-1, 1, points) + 0.2 / points * torch.randn(inputs, points)
    lengthscale = (2 + torch.rand(inputs)) / max(points - 1, 1)
    alpha = 0.5 + 2 * torch.rand(inputs) if kernel == "fitted" else 1
    return [torch.randn(rows, inputs), control_x, lengthscale, alpha, torch.full((inputs,), 0.02)]


def by_oracle(x, control_x, lengthscale, alpha, noise, *, mean="zero", order=0):
    inputs, points = control_x.shape
    identity = torch.eye(points, dtype=x.dtype).expand(inputs, -1, -1)
    alpha = alpha if torch.is_tensor(alpha) else torch.ones_like(noise)
    x = x[..., None].expand(*x.shape, points).clone()
    x = x if x.requires_grad or not order else x.requires_grad_()
    kernel = (setting[:, None] for setting in (lengthscale, alpha, noise))
    y = oracle.curves(x, control_x[:, None], identity, *kernel, mean)
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


def results(function, operands, dtype, device="cpu", trained=2, **options):
    operands = [t.to(device, dtype, copy=True) if torch.is_tensor(t) else t for t in operands]
    leaves = [t.requires_grad_() for t in operands[:trained] if torch.is_tensor(t)]
    y = function(*operands, **options)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, leaves, grad)]


def check(operands, device, dtype=torch.float32, **options):
    got = results(F.gp_features, operands, dtype, device, **options)
    want, limits = results(by_oracle, operands, torch.float64, **options), TOLERANCES[dtype]
    assert got[0].is_contiguous()
    assert_all_close(got[:1], want[:1], limits.gradient if options.get("order") else limits.output)
    assert_all_close(got[1:3], want[1:3], limits.gradient)
    if got[3:]:
        assert_all_close(got[3:], want[3:], limits.kernel_gradient)


@pytest.mark.parametrize(
    ("kernel", "mean", "order"),
    [
        *(("cauchy", "linear", order) for order in range(5)),
        *(("fitted", "zero", 0), ("fitted", "linear", 1), ("fitted", "zero", 2)),
    ],
)
def test_every_order(device, kernel, mean, order):
    check(problem(kernel=kernel), device, mean=mean, order=order)


@pytest.mark.parametrize(
    ("rows", "inputs", "points", "dtype"),
    [(1, 1, 2, "float32"), (288, 17, 6, "float32"), (16, 2, 5, "float32"), (9, 2, 13, "float64")],
)
def test_sizes(device, rows, inputs, points, dtype):
    for order in (0, 2):
        check(problem(rows, inputs, points), device, getattr(torch, dtype), order=order)


@pytest.mark.parametrize("kernel", ["cauchy", "fitted"])
def test_the_kernels_gradients(device, kernel):
    check(problem(kernel=kernel), device, trained=5, mean="linear")


@pytest.mark.parametrize("order", [0, 1])
def test_a_row_that_is_not_finite_spoils_only_itself(device, order):
    operands = problem()
    clean = results(F.gp_features, operands, torch.float32, device, order=order)
    operands[0][3, 1], operands[0][20, 0] = torch.nan, torch.inf
    got = results(F.gp_features, operands, torch.float32, device, order=order)
    good = operands[0].isfinite().to(device)
    assert not got[0][~good].isfinite().any()
    assert_all_close([t[good] for t in got[:2]], [t[good] for t in clean[:2]], 1e-6)


def test_repeated_values_and_points(device):
    operands = problem(rows=20000 if backend_for(torch.device(device)).name == "cpu" else 200)
    operands[0] = (operands[0] > 1).float()
    operands[1][0, 2] = operands[1][0, 3]
    check(operands, device, mean="linear")

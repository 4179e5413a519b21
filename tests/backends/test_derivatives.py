"""A backend's steps at orders above 0, against nested autograd on the oracle's kernel."""

import pytest
import torch

from kstgp_fast._core.curves import ALPHA, CENTRES, LENGTHSCALE, LEVEL, Spec, WantedGradients
from kstgp_fast._core.kernels import KERNELS
from kstgp_fast._core.neurons import Neurons
from kstgp_fast._core.tolerances import TOLERANCES
from kstgp_fast.backends import backend_for
from kstgp_fast.backends.reference import REFERENCE

from ..support import oracle
from ..support.contract import inputs, neurons
from ..support.routes import USABLE_ROUTES

each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])


@pytest.fixture(params=USABLE_ROUTES, ids=lambda route: route.name)
def steps(request, _poisoned_buffers):
    """A route's backend, which these tests call directly, and its device."""
    with request.param.activate():
        yield backend_for(torch.device(request.param.device)), request.param.device


def solved(outputs, width, kernel, points=6, **ranges):
    given = Neurons(*neurons((outputs, width), points, **ranges))
    if kernel == "cauchy":
        given = given._replace(alpha=torch.ones_like(given.alpha))
    return REFERENCE.solve(given, Spec("summed", "linear", "exact", 1.0))


def expected(x, curves, factors, grad, spec):
    """The output and both gradients. Each neuron gets a copy of x, so autograd is elementwise."""
    curves, grad = curves.double().requires_grad_(), grad.double()
    summed = spec.layout == "summed"
    at = (
        x[..., None].expand(*x.shape, curves.shape[2]) if summed else x.movedim(1, -1)[..., None, :]
    )
    at = at.double().requires_grad_()
    level, slope, lengthscale, alpha = curves[:, :CENTRES].unbind(1)
    centres, weights = curves[:, CENTRES:].movedim(1, 0).chunk(2)
    values = level + slope * (at - centres[0])
    for centre, weight in zip(centres, weights, strict=True):
        values = values + weight * oracle.rational_quadratic(at, centre, lengthscale, alpha)
    for _ in range(spec.order):
        (values,) = torch.autograd.grad(values.sum(), at, create_graph=True)
    (following,) = torch.autograd.grad(values.sum(), at, retain_graph=True)
    if summed:
        y = (values if factors is None else values * factors[..., None]).sum(1)
        grad_x = (following * grad[:, None]).sum(2)
    else:
        y, grad_x = values[..., 0, :].movedim(-1, 1), following[..., 0, :].movedim(-1, 1) * grad
    (grad_curves,) = torch.autograd.grad(y, curves, grad)
    return y, grad_x, grad_curves


def check(steps, x, curves, spec, dtype, with_factors=False, wanted=(True, True)):
    backend, device = steps
    factors = torch.randn(x.shape) if with_factors else None
    grad = torch.randn(x.shape if spec.layout == "channels" else (len(x), curves.shape[2]))
    want_y, *want = expected(x, curves, factors, grad, spec)
    x, curves, grad, factors = (
        t if t is None else t.to(device, dtype) for t in (x, curves, grad, factors)
    )
    limit = TOLERANCES[dtype].gradient
    assert oracle.error(backend.evaluate(x, curves, spec, factors), want_y) < limit
    asked = WantedGradients(*wanted, False, False)
    grad_x, grad_curves = backend.evaluate_backward(grad, x, curves, spec, asked, factors)
    assert (grad_x is not None, grad_curves is not None) == wanted
    if grad_x is not None:
        assert oracle.error(grad_x, want[0]) < limit
    if grad_curves is not None:
        assert grad_curves[:, LENGTHSCALE : ALPHA + 1].isfinite().all()
        points = (curves.shape[1] - CENTRES) // 2
        for fields in (slice(LENGTHSCALE), slice(CENTRES, -points), slice(-points, None)):
            assert oracle.error(grad_curves[:, fields], want[1][:, fields]) < limit


@each_kernel
@pytest.mark.parametrize(
    ("order", "shape", "with_factors", "dtype"),
    [
        (1, (70, 5, 2), True, torch.float32),
        (1, (5, 3, 19), False, torch.float64),
        (2, (67, 3, 35), True, torch.float32),
        (3, (130, 2, 1), True, torch.float64),
        (4, (9, 37, 16), False, torch.float32),
    ],
)
def test_summed(steps, order, shape, with_factors, dtype, kernel):
    rows, width, outputs = shape
    spec = Spec("summed", "zero", "exact", 1.0, kernel=KERNELS[kernel], order=order)
    check(steps, inputs(rows, width), solved(outputs, width, kernel), spec, dtype, with_factors)


@each_kernel
@pytest.mark.parametrize(
    ("order", "shape", "dtype"),
    [
        (1, (67, 35, 1), torch.float32),
        (2, (3, 2, 70), torch.float64),
        (4, (9, 5, 3), torch.float32),
    ],
)
def test_channels(steps, order, shape, dtype, kernel):
    spec = Spec("channels", "zero", "exact", 1.0, kernel=KERNELS[kernel], order=order)
    check(steps, inputs(*shape), solved(shape[1], 1, kernel), spec, dtype)


@pytest.mark.parametrize(("points", "wanted"), [(1, (True, False)), (17, (False, True))])
def test_other_point_counts_and_single_gradients(steps, points, wanted):
    spec = Spec("summed", "zero", "auto", 1.0, order=2)
    check(steps, inputs(33, 3), solved(5, 3, "fitted", points), spec, torch.float32, True, wanted)


@pytest.mark.parametrize("alpha", [0.01, 1e4, 1e8])
def test_extreme_alphas_with_rows_far_away(steps, alpha):
    x = inputs(40, 2)
    x[:3, 0] = torch.tensor([60.0, -1e4, 1e30])
    curves = solved(3, 2, "fitted", alpha=(alpha, alpha))
    check(steps, x, curves, Spec("summed", "zero", "exact", 1.0, order=4), torch.float32, True)


@each_kernel
def test_a_nan_spoils_its_own_row_and_a_broken_neuron_its_own_output(steps, kernel):
    backend, device = steps
    x, curves = inputs(20, 3), solved(4, 3, kernel)
    x[7, 1] = curves[2, LEVEL, 3] = torch.nan
    spec = Spec("summed", "zero", "exact", 1.0, kernel=KERNELS[kernel], order=2)
    spoiled = torch.zeros(20, 4, dtype=torch.bool)
    spoiled[7] = spoiled[:, 3] = True
    assert torch.equal(
        backend.evaluate(x.to(device), curves.to(device), spec).isnan().cpu(), spoiled
    )

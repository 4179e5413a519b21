"""Random problems, and the comparison that holds a function to the numerical contract."""

import functools

import torch

from kstgp_fast import functional as F
from kstgp_fast._core.tolerances import TOLERANCES

from . import oracle


def log_uniform(shape, low, high, generator):
    return low * (high / low) ** torch.rand(shape, generator=generator)


def neurons(
    batch,
    points=6,
    *,
    seed=0,
    tied=False,
    lengthscale=(0.7, 2.5),
    alpha=(0.3, 5),
    noise=(1e-2, 0.1),
):
    """Float32 parameters with jittered points. Lengthscales are in units of the spacing."""
    generator = torch.Generator().manual_seed(seed)
    own = (1, *batch[1:]) if tied else batch
    spacing = 2 / max(points - 1, 1)
    jitter = 0.3 * spacing * torch.randn(*own, points, generator=generator)
    return [
        torch.linspace(-1, 1, points) + jitter,
        torch.randn(*batch, points, generator=generator),
        spacing * log_uniform(own, *lengthscale, generator),
        log_uniform(own, *alpha, generator),
        log_uniform(own, *noise, generator),
    ]


def inputs(*shape, seed=1):
    return 2.4 * torch.rand(shape, generator=torch.Generator().manual_seed(seed)) - 1.2


def results(function, tensors, dtype, device="cpu", *, wanted=oracle.NAMES, grad=None):
    """The output and the wanted gradients, by name, for a seeded incoming gradient."""
    leaves = {
        name: tensor.detach().to(device, dtype).requires_grad_(name in wanted)
        for name, tensor in zip(oracle.NAMES, tensors, strict=True)
    }
    y = function(*leaves.values())
    if grad is None:
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(2))
    if wanted:
        y.backward(grad.to(y))
    return {"y": y.detach(), **{name: leaves[name].grad for name in wanted}}


def assert_close(function, formula, tensors, dtype, device="cpu", *, hard=False, **options):
    """`hard` systems may have four times the error of the formulas in float32 torch."""
    want = results(formula, tensors, torch.float64, **options)
    got = results(function, tensors, dtype, device, **options)
    plain = results(formula, tensors, dtype, **options) if hard else None
    for name, value in got.items():
        assert value.dtype == dtype
        limit = TOLERANCES[dtype].of(name)
        if plain is not None and dtype == torch.float32:
            limit = max(limit, 4 * oracle.error(plain[name], want[name]))
        found = oracle.error(value, want[name])
        assert found <= limit, f"{name}: error {found:.2e} is over {limit:.2e}"
    return got


def with_kernel(kernel, function, tensors, options):
    """For the Cauchy kernel, the function gets the number 1 as alpha and the oracle gets ones."""
    if kernel == "fitted":
        return function, tensors, options
    wanted = [name for name in options.get("wanted", oracle.NAMES) if name != "alpha"]

    def cauchy(x, control_x, control_y, lengthscale, _, noise, **keywords):
        return function(x, control_x, control_y, lengthscale, 1, noise, **keywords)

    ones = torch.ones_like(tensors[4])
    return cauchy, [*tensors[:4], ones, tensors[5]], {**options, "wanted": wanted}


def with_alpha(fixed, function):
    """The function at `fixed(alpha)`. The given alpha gets a gradient of zero."""

    def call(x, control_x, control_y, lengthscale, alpha, noise, **options):
        y = function(x, control_x, control_y, lengthscale, fixed(alpha), noise, **options)
        return y + 0 * alpha.sum()

    return call


def assert_linear(
    route,
    tensors,
    dtype=torch.float32,
    *,
    mean="linear",
    method="exact",
    kernel="fitted",
    **options,
):
    function = functools.partial(F.gp_linear, mean=mean, method=method)
    formula = functools.partial(oracle.gp_linear, mean=mean)
    function, tensors, options = with_kernel(kernel, function, tensors, options)
    return assert_close(function, formula, tensors, dtype, route.device, **options)


def assert_activation(
    route, tensors, dtype=torch.float32, *, mean="linear", dim=-1, kernel="fitted", **options
):
    function = functools.partial(F.gp_activation, mean=mean, dim=dim)
    formula = functools.partial(oracle.gp_activation, mean=mean, dim=dim)
    function, tensors, options = with_kernel(kernel, function, tensors, options)
    return assert_close(function, formula, tensors, dtype, route.device, **options)

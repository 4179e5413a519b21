"""Under autocast, a result errs at most twice as much as rounding the inputs and results does."""

import functools

import pytest
import torch

from kstgp_fast import functional as F

from ...support import oracle
from ...support.contract import inputs, neurons, results, with_kernel

TRAINED = oracle.NAMES[:3]


@pytest.mark.parametrize(
    ("kernel", "dtype", "wanted"),
    [
        ("cauchy", torch.bfloat16, TRAINED),
        ("cauchy", torch.bfloat16, oracle.NAMES),
        ("cauchy", torch.float16, TRAINED),
        ("fitted", torch.bfloat16, TRAINED),
        ("fitted", torch.float16, TRAINED),
    ],
)
@pytest.mark.slow
def test_the_error_is_at_most_twice_that_of_rounding(triton_route, kernel, dtype, wanted):
    tensors = [2 * inputs(100, 3), *neurons((20, 3), lengthscale=(1, 2))]
    function = functools.partial(F.gp_linear, mean="linear", method="table")
    formula = functools.partial(oracle.gp_linear, mean="linear")
    function, tensors, options = with_kernel(kernel, function, tensors, {"wanted": wanted})
    grad = torch.randn(100, 20)
    want = results(formula, tensors, torch.float64, grad=grad, **options)
    rounded = [t.to(dtype) if index in (0, 2) else t for index, t in enumerate(tensors)]
    least = results(formula, rounded, torch.float64, grad=grad.to(dtype), **options)

    under_autocast = torch.autocast(triton_route.device, dtype)(function)
    got = results(under_autocast, tensors, torch.float32, triton_route.device, grad=grad, **options)
    assert got["y"].dtype == dtype
    for name, value in got.items():
        limit = 2 * oracle.error(least[name].to(dtype), want[name])
        assert oracle.error(value.to(dtype), want[name]) <= limit, name

    # The incoming gradient is the same here, so only shorter or rougher products can differ.
    precise = results(
        function, tensors, torch.float32, triton_route.device, grad=grad.to(dtype), **options
    )
    assert not torch.equal(got["control_y"], precise["control_y"])

"""The CPU's table for the curves' derivatives, from their exact values at the nodes."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kstgp_fast import functional as F

from ...support import harsh, oracle
from ...support.contract import inputs, neurons, with_kernel
from ...support.orders import assert_orders_hold, derivatives

each_kernel = pytest.mark.parametrize("kernel", ["fitted", "cauchy"])


def by_method(method, tensors, kernel, mean="linear", **options):
    function = functools.partial(F.gp_linear, mean=mean, method=method)
    function, tensors, _ = with_kernel(kernel, function, tensors, {})
    got = derivatives(function, tensors, torch.float32, **options)
    return got, functools.partial(oracle.gp_linear, mean=mean), tensors


@each_kernel
@pytest.mark.parametrize("kind", ["uniform", "wide"])
def test_the_table_really_serves_every_order(cpu_route, kind, kernel):
    tensors = [harsh.INPUTS[kind](inputs(200, 2)), *neurons((5, 2), lengthscale=(1, 1.5))]
    got, formula, tensors = by_method("table", tensors, kernel)
    assert_orders_hold(got, formula, tensors)
    exact = by_method("exact", tensors, kernel)[0]
    assert not any(torch.equal(got[key], exact[key]) for key in got)


@pytest.mark.parametrize(
    ("shape", "threads"), [((4500, 2, 2), 1), ((60, 70, 3), 3), ((90, 1, 70), 2)]
)
def test_factors_follow_their_rows_through_blocks_chunks_and_panels(cpu_route, shape, threads):
    rows, width, outputs = shape
    torch.set_num_threads(threads)
    tensors = [inputs(rows, width), *neurons((outputs, width), 4)]
    tensors[0][5, 0], tensors[3][1, 0] = 300, 0.02  # Both go to the exact loops.
    assert_orders_hold(*by_method("table", tensors, "fitted", highest=2))


@pytest.mark.slow
@each_kernel
@given(problem=harsh.problems(points=st.integers(3, 8)))
def test_it_holds_the_tolerances_wherever_float32_can(kernel, problem):
    mean, _ = problem.pop("mean"), problem.pop("wanted")
    rows, width, outputs = problem.pop("shape")
    tensors = harsh.tensors_of((rows // 4 + 16, width, outputs // 4 + 1), **problem)
    assert_orders_hold(*by_method("table", tensors, kernel, mean), hard=True)

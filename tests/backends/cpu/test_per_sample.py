"""The fused pass for per-sample gradients."""

import copy
from unittest import mock

import pytest
import torch
from torch import func

from kstgp_fast._core.tolerances import TOLERANCES
from kstgp_fast.backends import backend_for

from ...support import oracle, own_points
from ...support.contract import inputs
from ...support.layers import ByFormula, roughened


def per_sample(model, x):
    """The gradients by name, with x's."""

    def loss(parameters, rows):
        return func.functional_call(model, parameters, (rows,)).sin().sum()

    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    of_parameters, of_x = func.vmap(func.grad(loss, (0, 1)), (None, 0))(trained, x)
    return {"x": of_x, **{name.removeprefix("layer."): g for name, g in of_parameters.items()}}


def fused(route, layer, x):
    if route.name == "cpu-neon":
        pytest.skip("the emulator runs a pass as separate steps")
    backend = backend_for(x.device)
    with mock.patch.object(backend, "sample_backward", wraps=backend.sample_backward) as spy:
        got = per_sample(layer, x)
    spy.assert_called_once()
    return got


@pytest.mark.parametrize("kernel", ["fitted", "cauchy"])
@pytest.mark.parametrize(
    ("shape", "threads", "options"),
    [
        ((70, 1, 35), 1, {}),
        ((200, 32), 3, {"bias": False}),
        ((9, 5, 19), 2, {"num_points": 4, "mean": "zero"}),
        ((3, 2, 35, 16), 1, {"method": "exact"}),
        ((40, 1, 16), 1, {"learn_kernel": True, "num_points": 7}),
        ((1, 1, 16), 2, {}),
    ],
    ids=str,
)
def test_it_holds_the_contract(cpu_route, shape, threads, options, kernel):
    torch.set_num_threads(threads)
    layer, x = (
        roughened(own_points.GPLinear(shape[-1], 3, kernel=kernel, **options)),
        inputs(*shape),
    )
    want = per_sample(ByFormula(copy.deepcopy(layer).double()), x.double())
    limits = TOLERANCES[torch.float32]
    for name, got in fused(cpu_route, layer, x).items():
        is_point = name in ("x", "control_x", "control_y", "bias")
        assert oracle.error(got, want[name]) < (
            limits.gradient if is_point else limits.kernel_gradient
        )


def test_a_nan_spoils_its_own_sample_alone(cpu_route):
    layer, x = roughened(own_points.GPLinear(20, 3)), inputs(12, 20)
    want, others = per_sample(ByFormula(copy.deepcopy(layer).double()), x.double()), [0, 3, 5, 11]
    x[4, 7] = torch.nan
    for name, got in fused(cpu_route, layer, x).items():
        assert got[4].isnan().any()
        assert oracle.error(got[others], want[name][others]) < 2e-4

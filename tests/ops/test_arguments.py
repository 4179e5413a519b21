"""Bad arguments are refused with their name, what was expected and what came."""

import math

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast import functional as F

from ..support import oracle
from ..support.contract import inputs, neurons


def linear(**changes):
    arguments = dict(zip(oracle.NAMES, [inputs(7, 3), *neurons((4, 3))], strict=True))
    return F.gp_linear(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.rand(7, 5)}, ValueError, r"x must have 3 features.*\(7, 5\)"),
        ({"x": torch.tensor(1.0)}, ValueError, r"x must have 3 features.*\(\)"),
        ({"x": [1.0, 2, 3]}, TypeError, "x must be a tensor; got list"),
        ({"x": torch.ones(7, 3, dtype=torch.long)}, TypeError, "x must be float32.*int64"),
        ({"x": torch.ones(7, 3, dtype=torch.cfloat)}, TypeError, "x must be float32.*complex64"),
        ({"x": torch.rand(7, 3).double()}, TypeError, "control_x is torch.float32, but x is .*64"),
        ({"x": torch.rand(7, 3).to_sparse()}, TypeError, "x must be a dense tensor.*sparse"),
        ({"alpha": 2.0}, TypeError, "alpha must be a tensor; got float"),
        ({"alpha": 0}, TypeError, "got int 0. The only number that it takes is 1"),
        ({"alpha": True}, TypeError, "alpha must be a tensor; got bool"),
        ({"alpha": None}, TypeError, "alpha must be a tensor; got NoneType"),
        (
            {"noise": torch.ones(4, 3, device="meta")},
            ValueError,
            "noise is on meta, but x is on cpu",
        ),
        ({"noise": torch.ones(3, 4)}, ValueError, r"noise must broadcast to \(4, 3\).*\(3, 4\)"),
        (
            {"control_x": torch.rand(4, 3, 5)},
            ValueError,
            r"control_x must broadcast to \(4, 3, 6\)",
        ),
        ({"control_y": torch.rand(3, 6)}, ValueError, r"control_y must have shape \(outputs, in"),
        ({"control_y": torch.rand(4, 3, 65)}, ValueError, "1 to 64 control points; got 65"),
        ({"control_y": torch.rand(4, 3, 0)}, ValueError, "1 to 64 control points; got 0"),
        ({"mean": "constant"}, ValueError, "mean must be one of 'zero', 'linear'; got 'constant'"),
        ({"method": None}, ValueError, "method must be one of .*; got None"),
    ],
)
def test_gp_linear(changes, error, message):
    with pytest.raises(error, match=message):
        linear(**changes)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
@pytest.mark.parametrize(
    ("name", "value"),
    [(n, v) for n in oracle.NAMES[3:] for v in (-1, math.nan, math.inf)]
    + [(n, v) for n in ("lengthscale", "alpha") for v in (0, 2.0**-130)],
)
def test_kernel_values(backend, tied, name, value):
    tensors = [inputs(7, 3), *neurons((40, 3), tied=tied)]
    tensors[oracle.NAMES.index(name)][-1, 1] = value
    with kg.use_backend(backend), pytest.raises(ValueError, match=f"{name} must .*got {value:g}"):
        F.gp_linear(*tensors)


@pytest.mark.parametrize(
    ("shape", "dim", "error", "message"),
    [
        ((7, 3), -1, ValueError, "3 channels along dimension 1, but there are 4"),
        ((7, 4), 2, ValueError, "dim must be from -2 to 1; got 2"),
        ((7, 4), 1.0, TypeError, "dim must be an integer"),
        ((), 0, ValueError, "got a scalar"),
    ],
)
def test_gp_activation(shape, dim, error, message):
    with pytest.raises(error, match=message):
        F.gp_activation(torch.rand(shape), *neurons((4,)), dim=dim)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_features": 0}, ValueError, "in_features must be at least 1; got 0"),
        ({"out_features": 2.5}, TypeError, "out_features must be an integer; got 2.5"),
        ({"num_points": 65}, ValueError, "num_points must be from 1 to 64; got 65"),
        ({"domain": (1, -1)}, ValueError, "domain must have low < high"),
        ({"domain": (0, math.inf)}, ValueError, r"domain\[1\] must be finite"),
        ({"domain": (0, 1e5), "dtype": torch.half}, ValueError, "domain must be within.*float16"),
        ({"domain": (-1e19, 0)}, ValueError, r"domain must be within \+-1e\+15"),
        ({"domain": (0, 1e-17)}, ValueError, "at least 1e-12 wide for torch.float32"),
        ({"domain": 3}, TypeError, "domain must be a pair"),
        ({"dtype": torch.int32}, TypeError, "dtype must be float32.*int32"),
        ({"dtype": "float32"}, TypeError, "dtype must be float32.*got 'float32'"),
        ({"device": "gpu"}, ValueError, "device 'gpu' cannot be used here: Expected one of"),
        ({"kernel": "rbf"}, ValueError, "kernel must be one of 'fitted', 'cauchy'; got 'rbf'"),
        ({"method": "fast"}, ValueError, "method must be one of"),
    ],
)
def test_layer_options(options, error, message):
    with pytest.raises(error, match=message):
        kg.GPLinear(**{"in_features": 3, "out_features": 2, **options})


@pytest.mark.parametrize(
    "use", [kg.KSTNetwork.fit_kernel, lambda network: kg.explain.Explainer(network, inputs(7, 3))]
)
def test_what_needs_values_refuses_the_meta_device(use):
    with pytest.raises(ValueError, match="a model on the meta device: it has no values"):
        use(kg.KSTNetwork(3, device="meta"))

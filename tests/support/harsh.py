"""Awkward inputs, points and values, and the check that a table holds the tolerances on them."""

import torch
from hypothesis import strategies as st

from . import oracle
from .contract import assert_linear, inputs, neurons

INPUTS = {
    "uniform": lambda x: x,
    "normal": lambda x: torch.randn_like(x),
    "wide": lambda x: 3 * torch.randn_like(x),
    "heavy tails": lambda x: x.clone().cauchy_(),
    "pixels": lambda x: torch.randint_like(x, 256) * (x > 0),
    "narrow": lambda x: 0.3 + 0.01 * x,
    "constant": lambda x: torch.full_like(x, 0.4),
    "zero": torch.zeros_like,
    "binary": lambda x: (x > 0).float(),
    "sorted": lambda x: x.sort(0).values,
    "two clusters": lambda x: 0.2 * x + 40 * (torch.rand_like(x) > 0.7),
    "beyond the points": lambda x: 2.5 + 0.5 * x,
}
POINTS = {
    "grid": lambda x: x,
    "random": lambda x: 2 * torch.rand_like(x) - 1,
    "clustered": lambda x: 0.6 * torch.randn_like(x).sign() + 0.15 * torch.randn_like(x),
}
VALUES = {
    "random": lambda x, y: y,
    "alternating": lambda x, y: (-1.0) ** torch.arange(y.shape[-1]) + 0.1 * y,
    "smooth": lambda x, y: 0.1 * torch.sin(2 * x + y[..., :1]) + x * y[..., -1:],
    "offset": lambda x, y: y + 10,
}
TRAINED = oracle.NAMES[:3]


def span(*values):
    """One value of a setting for every neuron, or its whole range among them."""
    return st.sampled_from([*((value, value) for value in values), (values[0], values[-1])])


def problems(points):
    return st.fixed_dictionaries(
        {
            "shape": st.tuples(st.integers(16, 400), st.integers(1, 3), st.integers(1, 40)),
            "points": points,
            "lengthscale": span(0.5, 1, 1.5, 2.5, 4),
            "alpha": span(0.1, 0.5, 1, 3, 12, 100),
            "noise": span(1e-3, 1e-2, 0.1),
            "kinds": st.tuples(
                *(st.sampled_from(list(table)) for table in (INPUTS, POINTS, VALUES))
            ),
            "mean": st.sampled_from(["zero", "linear"]),
            "wanted": st.sampled_from([TRAINED, oracle.NAMES]),
            "seed": st.integers(0, 1000),
        }
    )


def tensors_of(shape, points, lengthscale, alpha, noise, kinds, seed):
    rows, width, outputs = shape
    torch.manual_seed(seed)
    settings = {"lengthscale": lengthscale, "alpha": alpha, "noise": noise}
    control_x, control_y, *rest = neurons((outputs, width), points, seed=seed, **settings)
    control_x = POINTS[kinds[1]](control_x)
    x = INPUTS[kinds[0]](inputs(rows, width, seed=seed))
    return [x, control_x, VALUES[kinds[2]](control_x, control_y), *rest]


def assert_table_holds(route, mean, wanted, kernel="fitted", **problem):
    """Many of these are harder systems: of little noise, or with terms that cancel."""
    options = {"mean": mean, "wanted": wanted, "kernel": kernel}
    assert_linear(route, tensors_of(**problem), method="table", hard=True, **options)

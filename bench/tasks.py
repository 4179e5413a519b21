"""The tasks on which bench/race.py trains: tables, two functions and Helmholtz's equation."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import kstgp_fast as kg

# Those of the Penn Machine Learning Benchmarks' tables that are cut to 6,000 rows.
TABLES = ("197_cpu_act", "225_puma8NH", "503_wind", "537_houses", "adult", "magic")
FUNCTIONS = ("robot arm", "borehole")
_BATCH, _FUNCTION_ROWS, _POINTS = 256, 12_000, 1024
# The well's radius, that of its influence, and the aquifers' transmissivities and heads, the
# well's length and its conductivity.
_BOREHOLE = [
    (0.05, 0.15),
    (100, 50_000),
    (63_070, 115_600),
    (990, 1110),
    (63.1, 116),
    (700, 820),
    (1120, 1680),
    (9855, 12_045),
]


def _function(name: str) -> tuple[np.ndarray, np.ndarray]:
    u = np.random.default_rng(0).uniform(size=(_FUNCTION_ROWS, 8))
    if name == "robot arm":  # Four angles and four lengths give the distance of the arm's end.
        return u, abs((u[:, 4:] * np.exp(2j * np.pi * u[:, :4].cumsum(1))).sum(1))
    low, high = np.array(_BOREHOLE).T
    well, reach, upper, upper_head, lower, lower_head, length, conductivity = (
        x := low + u * (high - low)
    ).T
    log = np.log(reach / well)
    resistance = log * (1 + 2 * length * upper / (log * well**2 * conductivity) + upper / lower)
    return x, 2 * np.pi * upper * (upper_head - lower_head) / resistance


class Table:
    """Training, validation and test rows, in the shares 70, 10 and 20, scaled by kg.Scaler.

    The error is the RMSE over the target's sd, or for two classes the share of wrong rows.
    """

    def __init__(self, name: str, folder: Path, seed: int) -> None:
        if name in FUNCTIONS:
            x, y = _function(name)
        else:
            table = pd.read_csv(folder / f"{name}.csv")
            x, y = table.drop(columns="target").to_numpy(float), table.target.to_numpy(float)
        order = np.random.default_rng(seed).permutation(len(x))
        parts = np.split(order, [len(x) * 7 // 10, len(x) * 8 // 10])
        self.inputs, self.has_classes = x.shape[1], len(np.unique(y)) == 2
        y = y == y.max() if self.has_classes else (y - y[parts[0]].mean()) / y[parts[0]].std()
        rows, targets = kg.Scaler(x[parts[0]])(torch.tensor(x)).float(), torch.tensor(y).float()
        self.train, self.validation, self.test = ((rows[p], targets[p, None]) for p in parts)

    def _loss(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        losses = nn.functional
        return (losses.binary_cross_entropy_with_logits if self.has_classes else losses.mse_loss)(
            model(x), y
        )

    def training_loss(self, model: nn.Module) -> Tensor:
        (x, y), rows = self.train, torch.randint(len(self.train[0]), (_BATCH,))
        return self._loss(model, x[rows], y[rows])

    @torch.no_grad()
    def scores(self, model: nn.Module) -> tuple[float, float]:
        """The validation loss, which makes every choice, and the test error."""
        (x, y), loss = self.test, float(self._loss(model, *self.validation))
        if self.has_classes:
            return loss, float(((model(x) > 0) != y).float().mean())
        return loss, float((model(x) - y).square().mean().sqrt())


def by_autograd(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What kg.jet gives for one output, by nested calls of autograd."""
    value = model(x := x.clone().requires_grad_())
    (first,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    second = [
        torch.autograd.grad(slope.sum(), x, create_graph=True)[0][:, k]
        for k, slope in enumerate(first.T)
    ]
    return value, first[:, None], torch.stack(second, 1)[:, None]


class Helmholtz:
    """``laplacian(u) + u = f`` on [-1, 1]^2, where u is sin(pi a) sin(4 pi b) and 0 on the edge.

    u is the network times a factor that is 0 on the edge. The error is u's relative one on a grid.
    """

    inputs = 2

    def __init__(
        self, seed: int, derivatives: Callable[..., tuple[Tensor, Tensor, Tensor]]
    ) -> None:
        points = (
            2 * torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(2 * _POINTS) - 1
        )
        self.train, self.validation = (self._terms(part) for part in points.split(_POINTS))
        self._derivatives = derivatives

    @staticmethod
    def _solution(x: Tensor) -> Tensor:
        return torch.sin(math.pi * x[:, 0]) * torch.sin(4 * math.pi * x[:, 1])

    def _terms(self, x: Tensor) -> tuple[Tensor, ...]:
        """The points, what multiplies the network's value and two derivatives, and f."""
        sides, scale = 1 - x * x, 17 * math.pi**2 - 1
        factor = sides.prod(1, keepdim=True)
        terms = factor - 2 * sides.sum(1, keepdim=True), -4 * x * sides.flip(1), factor
        return x, *(term / scale for term in terms), -self._solution(x)[:, None]

    def _loss(self, model: nn.Module, terms: tuple[Tensor, ...]) -> Tensor:
        x, of_value, of_first, of_second, source = terms
        value, first, second = self._derivatives(model, x)
        derived = (of_first[:, None] * first + of_second[:, None] * second).sum(2)
        # L-BFGS has absolute thresholds, which a small loss would fall under.
        return 1e4 * nn.functional.mse_loss(of_value * value + derived, source)

    def training_loss(self, model: nn.Module) -> Tensor:
        return self._loss(model, self.train)

    def scores(self, model: nn.Module) -> tuple[float, float]:
        grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 101)] * 2)
        with torch.no_grad():
            u, exact = (1 - grid * grid).prod(1) * model(grid)[:, 0], self._solution(grid)
        return self._loss(model, self.validation).item(), float((u - exact).norm() / exact.norm())

"""The layers that the benchmark can run, by name."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import kstgp_fast as kg

from . import peers
from .cases import Case

# The formulas and pykan keep several tensors of rows x inputs x outputs x points.
_MOST_STORED_ELEMENTS = {"cpu": 3e7, "cuda": 1e9}


@dataclass(frozen=True)
class Contender:
    title: str
    role: str  # "ours", "peer" or "yardstick"
    build: Callable[[Case], nn.Module]
    stores_every_term: bool = False
    compiled: bool = False

    def too_large(self, case: Case, device: torch.device) -> bool:
        elements = case.rows * case.inputs * case.outputs * case.points
        return self.stores_every_term and elements > _MOST_STORED_ELEMENTS.get(device.type, 3e7)


def _train(layer: kg.GPLinear, case: Case) -> None:
    """300 steps of the documented recipe, on a sum of waves with random frequencies."""
    frequencies = 3 * torch.randn(case.inputs)
    mixing = torch.randn(case.inputs, case.outputs) / case.inputs**0.5
    steps = 300
    optimizer = torch.optim.Adam(kg.parameter_groups(layer, 0.03))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        x = 2 * torch.rand(64, case.inputs) - 1
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(x), torch.sin(frequencies * x) @ mixing).backward()
        optimizer.step()
        schedule.step()


def _gp_linear(case: Case, **options: object) -> kg.GPLinear:
    layer = kg.GPLinear(case.inputs, case.outputs, case.points, **options)
    if case.trained:
        _train(layer, case)
    return layer


def _formulas(case: Case) -> nn.Module:
    return peers.PlainFormulas(_gp_linear(case))


def _sized(build: Callable[[int, int, int], nn.Module]) -> Callable[[Case], nn.Module]:
    return lambda case: build(case.inputs, case.outputs, case.points)


CONTENDERS = {
    "auto": Contender("GPLinear", "ours", _gp_linear),
    "exact": Contender("GPLinear, exact", "ours", lambda c: _gp_linear(c, method="exact")),
    "table": Contender("GPLinear, table", "ours", lambda c: _gp_linear(c, method="table")),
    "tied": Contender("GPLinear, tied", "ours", lambda c: _gp_linear(c, tied=True)),
    "activation": Contender("GPActivation", "ours", lambda c: kg.GPActivation(c.inputs, c.points)),
    "gaussian": Contender("Gaussian basis", "peer", _sized(peers.GaussianBasis)),
    "inkan": Contender("inkan", "peer", _sized(peers.inkan_layer)),
    "pykan": Contender("pykan", "peer", _sized(peers.PyKan), stores_every_term=True),
    "eager": Contender("formulas, eager", "peer", _formulas, stores_every_term=True),
    "compile": Contender(
        "formulas, torch.compile", "peer", _formulas, stores_every_term=True, compiled=True
    ),
    "gpytorch": Contender(
        "GPyTorch", "peer", lambda c: peers.GPyTorchLayer(_gp_linear(c)), stores_every_term=True
    ),
    "nn.Linear": Contender("nn.Linear", "yardstick", lambda c: nn.Linear(c.inputs, c.outputs)),
    "gelu": Contender("nn.GELU", "yardstick", lambda _: nn.GELU()),
}

"""The layers that the benchmark can run, by name."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..nn.activation import GPActivation
from ..nn.conv import GPConv2d
from ..nn.linear import GPLinear
from ..nn.network.units import named_tensors
from ..nn.optim import parameter_groups
from . import peers
from .cases import KERNEL_SIZE, Case

# The formulas and pykan keep several tensors of rows x inputs x outputs x points.
_MOST_STORED_ELEMENTS = {"cpu": 3e7, "cuda": 1e9}
# A wider trained layer repeats the curves of one of this width, since training it takes minutes.
_MOST_TRAINED_WIDTH = 64


@dataclass(frozen=True)
class Contender:
    title: str
    role: str  # "ours", "peer" or "yardstick"
    build: Callable[[Case], nn.Module]
    kind: str = "linear"  # "linear", "activation" or "convolution"
    package: str | None = None  # the module that must be installed
    stores_every_term: bool = False
    compiled: bool = False  # The benchmark wraps it in torch.compile.
    step_only: bool = False  # It is compiled, and a forward pass alone would compile it again.

    def too_large(self, case: Case, device: torch.device) -> bool:
        most = _MOST_STORED_ELEMENTS.get(device.type, 3e7)
        return self.stores_every_term and case.pairs * case.points > most

    def is_installed(self) -> bool:
        return self.package is None or importlib.util.find_spec(self.package) is not None


@functools.cache
def _trained_layer(case: Case, kernel: str, tied: bool) -> GPLinear:
    """300 steps of the documented recipe, on a sum of waves with random frequencies."""
    layer = GPLinear(case.inputs, case.outputs, case.points, kernel=kernel, tied=tied)
    frequencies = 3 * torch.randn(case.inputs)
    mixing = torch.randn(case.inputs, case.outputs) / case.inputs**0.5
    steps = 300
    optimizer = torch.optim.Adam(parameter_groups(layer, 0.03), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        x = case.draw_inputs(torch.device("cpu"))
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(x), torch.sin(frequencies * x) @ mixing).backward()
        optimizer.step()
        schedule.step()
    return layer


def _gp_linear(case: Case, **options: Any) -> GPLinear:
    layer = GPLinear(case.inputs, case.outputs, case.points, **options)
    if case.trained:
        inputs, outputs = (min(width, _MOST_TRAINED_WIDTH) for width in (case.inputs, case.outputs))
        batch = Case(64, inputs, outputs, points=case.points, distribution=case.distribution)
        trained = _trained_layer(batch, layer.kernel, layer.tied).state_dict()
        for name, tensor in named_tensors(layer).items():
            values = trained[name]
            for dim, size in enumerate(tensor.shape):
                values = values.index_select(dim, torch.arange(size) % values.shape[dim])
            tensor.detach().copy_(values)
    return layer


def _gp_activation(case: Case, **options: Any) -> nn.Module:
    return GPActivation(case.inputs, case.points, **options)


def _gp_conv(case: Case, **options: Any) -> nn.Module:
    sizes = (case.inputs, case.outputs, KERNEL_SIZE)
    return GPConv2d(*sizes, padding=KERNEL_SIZE // 2, num_points=case.points, **options)


def _conv(case: Case) -> nn.Module:
    return nn.Conv2d(case.inputs, case.outputs, KERNEL_SIZE, padding=KERNEL_SIZE // 2)


def _formulas(case: Case) -> nn.Module:
    return peers.PlainFormulas(_gp_linear(case, tied=False))


def _sized(build: Callable[[int, int, int], nn.Module]) -> Callable[[Case], nn.Module]:
    return lambda case: build(case.inputs, case.outputs, case.points)


def _ours() -> dict[str, Contender]:
    """Our layers. "default", "activation" and "conv" are built with no options."""
    found = {
        "default": Contender("GPLinear", "ours", _gp_linear),
        "activation": Contender("GPActivation", "ours", _gp_activation, "activation"),
        "conv": Contender("GPConv2d", "ours", _gp_conv, "convolution"),
    }
    variants: list[tuple[str, str, dict[str, Any]]] = [
        ("tied", "default", {"kernel": "fitted"}),
        ("cauchy", "default", {"tied": False}),
        ("cauchy-exact", "default", {"method": "exact"}),
        ("cauchy-table", "default", {"method": "table"}),
        ("auto", "default", {"tied": False, "kernel": "fitted"}),
        ("exact", "default", {"method": "exact", "kernel": "fitted"}),
        ("table", "default", {"method": "table", "kernel": "fitted"}),
        ("fitted-activation", "activation", {"kernel": "fitted"}),
        ("conv-tied", "conv", {"kernel": "fitted"}),
        ("cauchy-conv", "conv", {"tied": False}),
        ("fitted-conv", "conv", {"tied": False, "kernel": "fitted"}),
    ]
    for name, default, options in variants:
        words = [options.get("kernel"), options.get("method", "untied" * ("tied" in options))]
        title = ", ".join(filter(None, [found[default].title, *words]))
        build = functools.partial(found[default].build, **options)
        found[name] = replace(found[default], title=title, build=build)
    return found


def _compiled(peer: Contender) -> Contender:
    return replace(peer, title=f"{peer.title}, torch.compile", compiled=True, step_only=True)


_GAUSSIAN = Contender("Gaussian basis", "peer", _sized(peers.GaussianBasis))
_GAUSSIAN_CONV = Contender(
    "Gaussian conv2d", "peer", _sized(peers.GaussianConvolution), "convolution"
)
CONTENDERS = {
    **_ours(),
    "gaussian": _GAUSSIAN,
    "gaussian-compiled": _compiled(_GAUSSIAN),
    "gaussian-conv": _GAUSSIAN_CONV,
    "gaussian-conv-compiled": _compiled(_GAUSSIAN_CONV),
    "inkan": Contender("inkan", "peer", _sized(peers.inkan_layer), package="inkan", step_only=True),
    "kanditioned": Contender(
        "KANditioned", "peer", _sized(peers.kanditioned_layer), package="KANditioned"
    ),
    "pykan": Contender("pykan", "peer", _sized(peers.PyKan), package="kan", stores_every_term=True),
    "eager": Contender("formulas, eager", "peer", _formulas, stores_every_term=True),
    "compile": Contender(
        "formulas, torch.compile", "peer", _formulas, stores_every_term=True, compiled=True
    ),
    "gpytorch": Contender(
        "GPyTorch",
        "peer",
        lambda case: peers.GPyTorchLayer(_gp_linear(case, tied=False)),
        package="gpytorch",
        stores_every_term=True,
    ),
    "nn.Linear": Contender("nn.Linear", "yardstick", lambda c: nn.Linear(c.inputs, c.outputs)),
    "nn.Conv2d": Contender("nn.Conv2d", "yardstick", _conv, "convolution"),
    "gelu": Contender("nn.GELU", "yardstick", lambda _: nn.GELU(), "activation"),
}
GAUSSIANS = ("gaussian", "gaussian-compiled")
FAST_PEERS = (*GAUSSIANS, "inkan", "kanditioned")
USUAL = ("default", "cauchy", "auto", *FAST_PEERS, "nn.Linear")
CONVOLUTIONS = tuple(name for name, entry in CONTENDERS.items() if entry.kind == "convolution")

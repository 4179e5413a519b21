"""Builds the KSTNetwork that a fit returns, from trained curves and weights."""

import threading
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core import memory
from .._core.neurons import Neurons
from ..nn.initial import point_spacing
from ..nn.linear import GPLinear
from ..nn.network import KSTNetwork
from .rows import Layout
from .settings import Settings

OUTER_REACH = 0.9  # The outer curves' points start within this distance of 0.
ADVICE = "Use fewer columns, categories or outputs, or set repetitions and num_points low."
_COPIES = 3  # of a layer, while its curves are set
# Layers draw from torch's global generator, which fits in several threads would share.
_GLOBAL_GENERATOR = threading.Lock()


def _build(inputs: int, units: int, outputs: int, settings: Settings, **options: Any) -> KSTNetwork:
    options.update(repetitions=units - 1, num_points=settings.points, kernel=settings.kernel)
    if settings.paper:
        return KSTNetwork.paper(inputs, outputs, **options)
    domain = -OUTER_REACH, OUTER_REACH
    return KSTNetwork(inputs, outputs, outer_domain=domain, **options)


def drawn_paper(inputs: int, units: int, outputs: int, settings: Settings, seed: int) -> KSTNetwork:
    """Returns a new network of the paper's, and leaves torch's global generator as it was."""
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _build(inputs, units, outputs, settings, device="cpu", dtype=torch.float32)


def _planned(inputs: int, units: int, outputs: int, settings: Settings) -> KSTNetwork:
    return _build(inputs, units, outputs, settings, device="meta", dtype=torch.float64).eval()


@torch.no_grad()
def _flat(layer: GPLinear) -> GPLinear:
    """Gives a planned layer zero curves. In float64 no row's result depends on those beside it."""
    size = 8 * sum(tensor.numel() for tensor in layer.state_dict().values())
    memory.require("the fitted network", _COPIES * size, torch.device("cpu"), ADVICE)
    layer.to_empty(device="cpu")
    spacing = point_spacing(layer.domain, layer.num_points)
    ratio, alpha, noise = layer.control_y.new_tensor(layer.kind.start)
    layer.spacing.fill_(spacing)
    layer.set_kernel(ratio * spacing, alpha, noise)
    steps = torch.arange(layer.num_points, dtype=torch.float64, device="cpu")
    layer.control_x.copy_(layer.domain[0] + spacing * steps)
    layer.control_y.zero_()
    if layer.bias is not None:
        layer.bias.zero_()
    return layer


def flat_inner(layout: Layout, units: int, settings: Settings) -> GPLinear:
    settings = replace(settings, points=settings.inner_points)
    return _flat(_planned(layout.scaling.input_count, units, 1, settings).inner)


def flat_outer(units: int, outputs: int, settings: Settings) -> GPLinear:
    return _flat(_planned(1, units, outputs, settings).outer)


def joined(inner: GPLinear, outer: GPLinear, settings: Settings) -> KSTNetwork:
    network = _planned(1, 1, 1, settings)
    network.inner, network.outer = inner, outer
    return network


@torch.no_grad()
def set_curves(layer: GPLinear, inputs: list[int], curves: Neurons) -> None:
    curves = curves._replace(control_y=curves.control_y / layer.gain)
    merged = Neurons._make(t.clone() for t in layer.curve_parameters())
    for whole, part in zip(merged, curves, strict=True):
        whole[:, inputs] = part
    layer.set_curves(merged, layer.spacing)


@torch.no_grad()
def set_lines(layer: GPLinear, inputs: list[int], slopes: Tensor) -> None:
    """Gives these inputs curves that are 0 at 0 and `slopes` at 1, ``(outputs, inputs)``.

    Under the linear mean they are straight lines. The paper's zero mean has none, but an indicator
    needs only those two values.
    """
    if not inputs:
        return
    shape = layer.control_x[0, inputs[0]] / layer.gain
    if layer.mean == "zero":
        curve = Neurons._make(t[:1, inputs[:1]] for t in layer.curve_parameters())
        ends = shape.new_tensor([[0.0, 1.0]])
        flat = curve._replace(control_y=torch.zeros_like(curve.control_y))
        shape = flat.project(ends, ends[None] / layer.gain, "zero")[0].control_y[0, 0]
    layer.control_y[:, inputs] = slopes[..., None] * shape

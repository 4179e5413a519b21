"""The demo's comparison of the compiled code with the same formulas in plain torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.tolerances import relative_error
from ..benchmark import timing
from ..benchmark.plain import plain_layer
from ..nn.linear import GPLinear


def time_step(layers: list[GPLinear], x: Tensor) -> tuple[float, float]:
    """The median seconds of a forward and backward pass: ours, and then plain torch's."""
    parameters = [parameter for layer in layers for parameter in layer.parameters()]

    def step(apply: Callable[[GPLinear, Tensor], Tensor]) -> list[Tensor]:
        y = functools.reduce(lambda hidden, layer: apply(layer, hidden), layers, x)
        return [y, *torch.autograd.grad(y.square().sum(), parameters)]

    steps = {way: functools.partial(step, way) for way in (GPLinear.__call__, plain_layer)}
    for fused, plain in zip(*(run() for run in steps.values()), strict=True):
        if not relative_error(fused, plain) <= 1e-2:
            raise RuntimeError("the kernels disagree with plain torch; run `kstgp-fast info`")
    fused_time, plain_time = timing.interleaved(steps, x.device, rounds=3).values()
    return fused_time, plain_time

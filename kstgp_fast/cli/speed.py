"""The demo's comparison of the kernels with the same formulas in plain torch."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..nn.linear import GPLinear
from ..nn.plain import plain_layer


def time_step(layers: list[GPLinear], x: Tensor, seconds: float = 0.5) -> tuple[float, float]:
    """Median seconds of a forward and backward pass: on the kernels, then in plain torch."""
    parameters = [parameter for layer in layers for parameter in layer.parameters()]

    def step(apply: Callable[[GPLinear, Tensor], Tensor]) -> tuple[float, list[Tensor]]:
        start = time.perf_counter()
        y = x
        for layer in layers:
            y = apply(layer, y)
        gradients = torch.autograd.grad(y.square().sum(), parameters)
        return time.perf_counter() - start, [y.detach(), *gradients]

    ways = (GPLinear.__call__, plain_layer)
    for fused, plain in zip(*(step(way)[1] for way in ways), strict=True):
        if not (fused - plain).norm() <= 1e-2 * plain.norm():
            raise RuntimeError("the kernels disagree with plain torch; run `kstgp-fast info`")
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < end:  # In turns, so both meet the same load.
        rounds.append([step(way)[0] for way in ways])
    fused_time, plain_time = map(statistics.median, zip(*rounds, strict=True))
    return fused_time, plain_time

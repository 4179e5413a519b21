"""The figures of docs/choosing.md: ``python -m bench.drop_in [PART ...]``, on the CPU."""

import functools
import math
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import kstgp_fast as kg
from kstgp_fast.benchmark.timing import peak_bytes

from .parts import CPU, compare, run_parts


def _example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def _step(model: nn.Module, x: Tensor) -> Callable[[], object]:
    x = x.clone().requires_grad_()
    grad, variables = torch.randn_like(model(x)), [x, *model.parameters()]
    return lambda: torch.autograd.grad(model(x), variables, grad)


def layers() -> None:
    x, layer = 2 * torch.rand(1024, 64) - 1, kg.GPLinear(64, 64)
    models: dict[str, nn.Module] = {
        "GPLinear": layer,
        "GPLinear, learn_kernel": kg.GPLinear(64, 64, learn_kernel=True),
    }
    compare("1024 x 64 x 64, forward + backward", {n: _step(m, x) for n, m in models.items()})


def compiled() -> None:
    x, layer = 2 * torch.rand(1024, 64) - 1, kg.GPLinear(64, 64)
    calls = {"eager": _step(layer, x), "compiled": _step(torch.compile(layer, fullgraph=True), x)}
    # What torch.compile itself adds to a call.
    linear = nn.Linear(64, 64)
    calls["nn.Linear"] = _step(linear, x)
    calls["nn.Linear, compiled"] = _step(torch.compile(nn.Sequential(linear), fullgraph=True), x)
    compare("1024 x 64 x 64, forward + backward", calls, 41)


def memory() -> None:
    for layer, shape in (
        (kg.GPLinear(197, 197), (160, 8, 197, 197)),
        (kg.GPConv2d(64, 64, 3, padding=1), (128, 64, 32, 32)),
    ):

        def run(layer: nn.Module = layer, shape: tuple[int, ...] = shape) -> None:
            y = layer(torch.randn(shape, requires_grad=True))
            y.backward(torch.randn_like(y))

        peak = peak_bytes(run, CPU)
        found = "not reported by this system" if peak is None else f"{peak / 1e6:.0f} MB"
        print(f"{type(layer).__name__} on {shape}, with the input and all gradients: {found}")


def _over_seeds(title: str, task: Callable[[int], float], form: str) -> None:
    scores = []
    for seed in range(5):
        torch.manual_seed(seed)
        scores.append(task(seed))
    mean, low, high = statistics.mean(scores), min(scores), max(scores)
    print(f"{title}: mean {mean:{form}}, from {low:{form}} to {high:{form}}", flush=True)


def digits() -> None:
    accuracy = _example("swap_digits")["accuracy"]
    settings = {
        "AdamW 0.03, groups, cosine": lambda m: torch.optim.AdamW(
            kg.parameter_groups(m, 0.03, weight_decay=0.1)
        ),
        "AdamW 1e-3": lambda m: torch.optim.AdamW(m.parameters(), 1e-3),
    }
    models = {
        "GPLinear": lambda: nn.Sequential(kg.GPLinear(64, 32), kg.GPLinear(32, 10)),
        "ReLU MLP": lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
    }

    def score(kind: str, name: str, seed: int) -> float:
        model = models[kind]()
        return accuracy(model, settings[name](model), 30, decay="cosine" in name)

    for kind in models:
        for name in settings:
            _over_seeds(f"{kind}, {name}", functools.partial(score, kind, name), ".1%")


def _digits_accuracy(kernel: str, seed: int) -> float:
    model = nn.Sequential(kg.GPLinear(64, 32, kernel=kernel), kg.GPLinear(32, 10, kernel=kernel))
    optimizer = torch.optim.AdamW(kg.parameter_groups(model, 0.03, weight_decay=0.1))
    return 100 * _example("swap_digits")["accuracy"](model, optimizer, 30, decay=True)


def _function_error(kernel: str, seed: int, learn_kernel: bool = False) -> float:
    """The test RMSE on exp(sin(pi a) + b^2), over [-1, 1]^2."""
    x = 2 * torch.rand(2000, 2, generator=torch.Generator().manual_seed(seed)) - 1
    y = torch.exp(torch.sin(math.pi * x[:, :1]) + x[:, 1:] ** 2)
    model = kg.KSTNetwork(2, repetitions=4, kernel=kernel, learn_kernel=learn_kernel)
    steps = 1000
    optimizer = torch.optim.Adam(kg.parameter_groups(model, 0.03))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[:1000]), y[:1000]).backward()
        optimizer.step()
        schedule.step()
    return nn.functional.mse_loss(model(x[1000:]), y[1000:]).sqrt().item()


def kernels() -> None:
    tasks: dict[str, Callable[[str, int], float]] = {
        "digits, test accuracy in %": _digits_accuracy,
        "function, test RMSE": _function_error,
        "function with learn_kernel, test RMSE": functools.partial(
            _function_error, learn_kernel=True
        ),
    }
    for title, task in tasks.items():
        for kernel in ("fitted", "cauchy"):
            _over_seeds(f"{title}, {kernel}", functools.partial(task, kernel), ".4g")


PARTS = {part.__name__: part for part in (layers, compiled, memory, digits, kernels)}

if __name__ == "__main__":
    run_parts(PARTS, __doc__)

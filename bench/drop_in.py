"""The figures of docs/choosing.md: ``python -m bench.drop_in [PART ...]``, on the CPU."""

import argparse
import functools
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import kstgp_fast as kg
from kstgp_fast.benchmark.plain import plain_layer
from kstgp_fast.benchmark.timing import interleaved, peak_bytes

CPU = torch.device("cpu")


def _example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def _step(model: nn.Module, x: Tensor) -> Callable[[], object]:
    x = x.clone().requires_grad_()
    grad, variables = torch.randn_like(model(x)), [x, *model.parameters()]
    return lambda: torch.autograd.grad(model(x), variables, grad)


def _compare(title: str, calls: dict[str, Callable[[], object]], rounds: int = 9) -> None:
    for call in calls.values():
        call()
    times = interleaved(calls, CPU, rounds)
    print(title)
    for name, time in times.items():
        print(f"  {name:<28} {1e3 * time:8.3f} ms {time / next(iter(times.values())):7.2f} x")


def layers() -> None:
    x, layer = 2 * torch.rand(1024, 64) - 1, kg.GPLinear(64, 64)
    models = {
        "nn.Linear": nn.Linear(64, 64),
        "GPLinear": layer,
        "GPLinear, exact": kg.GPLinear(64, 64, method="exact"),
        "GPLinear, tied": kg.GPLinear(64, 64, tied=True),
        "GPLinear, learn_kernel": kg.GPLinear(64, 64, learn_kernel=True),
        "GPLinear, 12 points": kg.GPLinear(64, 64, 12),
        "nn.GELU": nn.GELU(),
        "GPActivation": kg.GPActivation(64),
    }
    _compare("1024 x 64 x 64, forward + backward", {n: _step(m, x) for n, m in models.items()})
    images = 2 * torch.rand(32, 32, 16, 16) - 1
    models = {
        "nn.Conv2d": nn.Conv2d(32, 32, 3, padding=1),
        "GPConv2d": kg.GPConv2d(32, 32, 3, padding=1),
        "GPConv2d, tied": kg.GPConv2d(32, 32, 3, padding=1, tied=True),
    }
    _compare("32 x 32 x 16 x 16, 3 x 3", {n: _step(m, images) for n, m in models.items()}, 5)
    with torch.no_grad():
        models = {"GPLinear": layer, "frozen": kg.freeze(layer)}
        for rows in (1, 1024):
            calls = {name: functools.partial(model, x[:rows]) for name, model in models.items()}
            _compare(f"{rows} x 64 x 64, inference", calls)


def compiled() -> None:
    x, layer = 2 * torch.rand(1024, 64) - 1, kg.GPLinear(64, 64)
    calls = {"eager": _step(layer, x), "compiled": _step(torch.compile(layer, fullgraph=True), x)}
    # What torch.compile itself adds to a call.
    linear = nn.Linear(64, 64)
    calls["nn.Linear"] = _step(linear, x)
    calls["nn.Linear, compiled"] = _step(torch.compile(nn.Sequential(linear), fullgraph=True), x)
    _compare("1024 x 64 x 64, forward + backward", calls, 41)


def poisson() -> None:
    example = _example("poisson")
    model = example["network"]()

    def plain(x: Tensor) -> Tensor:
        for layer in model:
            x = plain_layer(layer, x)
        return x

    def step(function: Callable[[Tensor], Tensor], rows: int) -> None:
        torch.autograd.grad(example["loss"](function, rows), list(model.parameters()))

    for rows in (256, 4096):
        functions = {"plain torch": plain, "kstgp_fast": model}
        calls = {name: functools.partial(step, f, rows) for name, f in functions.items()}
        _compare(f"a Poisson step on {rows} + {rows} points", calls, 15)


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
    for kind, build in models.items():
        for name, optimizer in settings.items():
            scores = []
            for seed in range(5):
                torch.manual_seed(seed)
                model = build()
                scores.append(accuracy(model, optimizer(model), 30, decay="cosine" in name))
            print(
                f"{kind}, {name}: mean {statistics.mean(scores):.1%}, "
                f"from {min(scores):.1%} to {max(scores):.1%}"
            )


PARTS = {part.__name__: part for part in (layers, compiled, poisson, memory, digits)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"unknown parts {unknown}; choose from {', '.join(PARTS)}")
    torch.set_num_threads(arguments.threads)
    for name in arguments.parts or PARTS:
        torch.manual_seed(0)
        PARTS[name]()

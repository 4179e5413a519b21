"""Test error after equal CPU time: ``python -m bench.race FOLDER``.

The folder holds CSV tables of the Penn Machine Learning Benchmarks, each with a column `target`.
Every model gets the same seconds, optimizer and schedule. The first seed's validation loss picks
its rate, and each seed's picks the moment at which its test error counts.
"""

import argparse
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import kstgp_fast as kg
from kstgp_fast.benchmark.peers import GaussianBasis, siren

from . import tasks

Build = Callable[[int], nn.Module]
Errors = dict[
    str, dict[str, dict[str, list[float]]]
]  # by task, model and seconds; one for each seed
RATES, MOMENTS, WIDTH = (0.004, 0.012, 0.04, 0.12), 10, 128
_ADAM_SHARE = 0.15  # of an equation's time. L-BFGS takes the rest.


def _head() -> list[nn.Module]:
    return [nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1)]


def _periodic(inputs: int) -> nn.Module:
    from rtdl_num_embeddings import PeriodicEmbeddings

    embeddings = PeriodicEmbeddings(
        inputs, 12, n_frequencies=16, frequency_init_scale=0.3, lite=False
    )
    return nn.Sequential(embeddings, nn.Flatten(), nn.Linear(12 * inputs, WIDTH), *_head())


def _stack(layer: Callable[[int, int], nn.Module], *widths: int) -> nn.Module:
    return nn.Sequential(*itertools.starmap(layer, itertools.pairwise(widths)))


def _tanh_network(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )


TABLE_MODELS: dict[str, Build] = {
    "MLP": lambda inputs: nn.Sequential(nn.Linear(inputs, WIDTH), *_head()),
    "periodic MLP": _periodic,
    "Gaussian basis": lambda inputs: _stack(lambda i, o: GaussianBasis(i, o, 6), inputs, 32, 32, 1),
    "curves, then MLP": lambda inputs: nn.Sequential(kg.GPLinear(inputs, WIDTH), *_head()),
    "tied curves": lambda inputs: kg.GPNetwork([inputs, 32, 32, 1], tied=True),
    "own points": lambda inputs: kg.GPNetwork([inputs, 32, 32, 1]),
}
EQUATION_MODELS: dict[str, Build] = {
    "tanh MLP": _tanh_network,
    "SIREN": lambda inputs: siren(inputs, 32, 32, 1),
    "curves": lambda inputs: kg.GPNetwork([inputs, 16, 1], [12, 6]),
}


def train(task: Any, model: nn.Module, rate: float, seconds: float) -> tuple[float, float]:
    """Returns the validation loss and the test error, at the moment when the former was lowest."""
    is_equation = isinstance(task, tasks.Helmholtz)
    groups = kg.parameter_groups(model, rate, weight_decay=0 if is_equation else 0.01)
    adam, peaks = torch.optim.AdamW(groups, fused=True), [group["lr"] for group in groups]
    lbfgs = torch.optim.LBFGS(model.parameters(), history_size=50, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        adam.zero_grad()
        (loss := task.training_loss(model)).backward()
        return loss.detach()

    spent, found = 0.0, []
    while spent < seconds:
        start, share = time.thread_time(), spent / seconds / (_ADAM_SHARE if is_equation else 1)
        for group, peak in zip(adam.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1, 20 * share + 0.01) * (1 + math.cos(math.pi * share)) / 2
        (adam if share < 1 else lbfgs).step(evaluate)
        spent += time.thread_time() - start
        if MOMENTS * spent / seconds >= len(found) + 1:
            found.append(task.scores(model))
    return min(
        (scores for scores in found if math.isfinite(scores[0])), default=(math.inf, math.inf)
    )


def seeds_errors(
    task_of: Callable[[int], Any], build: Build, seconds: float, seeds: int
) -> list[float]:
    def run(seed: int, rate: float) -> tuple[float, float]:
        task = task_of(seed)
        torch.manual_seed(seed)
        return train(task, build(task.inputs), rate, seconds)

    (_, first), rate = min((run(0, rate), rate) for rate in RATES)
    return [first, *(run(seed, rate)[1] for seed in range(1, seeds))]


def race(name: str, args: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    is_equation, found = name == "Helmholtz", {}
    for model, build in (EQUATION_MODELS if is_equation else TABLE_MODELS).items():
        if args.models and model not in args.models:
            continue

        def task_of(seed: int, model: str = model) -> Any:
            if not is_equation:
                return tasks.Table(name, args.folder, seed)
            return tasks.Helmholtz(seed, kg.jet if model == "curves" else tasks.by_autograd)

        budgets = args.equation_seconds if is_equation else args.seconds
        found[model] = {f"{s:g}": seeds_errors(task_of, build, s, args.seeds) for s in budgets}
        cells = (
            f"{s} s: {statistics.mean(e):.3g} ({min(e):.3g} to {max(e):.3g})"
            for s, e in found[model].items()
        )
        print(f"{name:12} {model:17}", *cells, sep="  ", flush=True)
    return found


def summarise(errors: Errors) -> None:
    """Prints geometric means, over the tables and functions, of the error over a rival's."""
    tables = [own for name, own in errors.items() if name != "Helmholtz"]
    for model, rival in itertools.product(tables[0] if tables else (), ("MLP", "periodic MLP")):
        for seconds in tables[0][model] if rival in tables[0] and rival != model else ():
            ratios = [
                statistics.mean(t[model][seconds]) / statistics.mean(t[rival][seconds])
                for t in tables
            ]
            print(
                f"{model} over {rival} after {seconds} s: {statistics.geometric_mean(ratios):.2f}"
            )


def draw(errors: Errors, path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(
        -(-len(errors) // 3), 3, figsize=(10, 8), layout="constrained", squeeze=False
    )
    colours = {model: f"C{index}" for index, model in enumerate(TABLE_MODELS | EQUATION_MODELS)}
    lines = {}
    for axis, (name, models) in zip(axes.flat, errors.items(), strict=False):
        for model, own in models.items():
            style = (
                "o--"
                if "MLP" in model.split(",")[0] or model in ("SIREN", "Gaussian basis")
                else "o-"
            )
            means = [statistics.mean(each) for each in own.values()]
            (lines[model],) = axis.plot(
                [*map(float, own)], means, style, color=colours[model], markersize=3
            )
        axis.set(title=name, xscale="log", yscale="linear" if name in tasks.TABLES else "log")
        budgets = [*next(iter(models.values()))]
        axis.set_xticks([*map(float, budgets)], budgets)
        axis.set_xticks([], minor=True)
    figure.supxlabel("CPU seconds")
    figure.supylabel("test error")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    names = (*tasks.TABLES, *tasks.FUNCTIONS, "Helmholtz")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=names, default=names)
    parser.add_argument("--models", nargs="+", choices=[*TABLE_MODELS, *EQUATION_MODELS])
    parser.add_argument("--seconds", nargs="+", type=float, default=[0.3, 1, 3])
    parser.add_argument("--equation-seconds", nargs="+", type=float, default=[2, 20])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--record", type=Path, help="a JSON file, to which the errors are added")
    parser.add_argument("--figure", type=Path, help="draw all of the record's errors there")
    args = parser.parse_args()
    torch.set_num_threads(1)
    errors: Errors = (
        json.loads(args.record.read_text()) if args.record and args.record.exists() else {}
    )
    for name in args.tasks:
        errors[name] = errors.get(name, {}) | race(name, args)
        if args.record:
            args.record.write_text(json.dumps(errors) + "\n")
    summarise(errors)
    if args.figure:
        draw(errors, args.figure)


if __name__ == "__main__":
    main()

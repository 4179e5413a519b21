"""Runs Adam over a set of members, and records a fit's history."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Generator, Tensor

from .._core.progress import progress_bar
from .losses import Task
from .members import Members
from .rows import Rows
from .settings import Settings

History = dict[str, list[float]]
_RAMP_SHARE = 0.1  # The penalties reach their full size within this share of the steps.


def descend(
    members: Members,
    task: Task,
    rows: Rows,
    weights: Tensor,
    settings: Settings,
    generator: Generator,
) -> Iterator[None]:
    """Trains with cosine decay, and yields after each epoch. `weights` is ``(rows, members)``."""
    count = len(weights)
    batches = math.ceil(count / settings.batch_size)
    weighted = rows._replace(weights=weights[..., None] * (batches / count))
    for epoch in range(settings.epochs):
        order = torch.randperm(count, generator=generator, device="cpu").to(settings.device)
        # The batches are of equal size, since a last one of a few rows would give a wild step.
        shuffled = (column.tensor_split(batches) for column in weighted.take(order))
        for index, batch in enumerate(map(Rows, *shuffled)):
            done = (epoch + index / batches) / settings.epochs
            scores = members.scores(batch)
            slopes = task.slopes(scores.detach(), batch.targets[:, None]).mul_(batch.weights)
            rate = (1 + math.cos(math.pi * done)) / 2
            members.step(batch, scores, slopes, rate, min(done / _RAMP_SHARE, 1))
        yield


def train_to_end(
    members: Members,
    task: Task,
    rows: Rows,
    weights: Tensor,
    settings: Settings,
    generator: Generator,
) -> None:
    """`rows` and `weights`, which is ``(members, rows)``, are on the CPU."""
    placed = rows.to(settings.device), weights.T.to(settings.device)
    for _ in descend(members, task, *placed, settings, generator):
        pass


def check_finite(losses: Tensor) -> None:
    if not losses.isfinite().all():
        raise ValueError("training diverged; lower learning_rate")


def figures(task: Task, scores: Tensor, rows: Rows, name: str) -> dict[str, float]:
    check_finite(loss := task.loss(scores, rows))
    return {f"{name}_loss": loss.item(), f"{name}_score": task.score(scores, rows).item()}


def record(
    epochs: Iterable[None],
    measure: Callable[[], dict[str, float]],
    keep: Callable[[], None],
    settings: Settings,
) -> tuple[History, int]:
    """Measures each epoch, and returns the history and the last epoch that called `keep`."""
    history: History = {}
    best_loss, best_epoch = math.inf, 0
    with progress_bar(settings.progress, "training", settings.epochs, "epoch") as advance:
        for epoch, _ in enumerate(epochs, 1):
            measured = measure()
            for name, value in measured.items():
                history.setdefault(name, []).append(value)
            advance(1, f"loss={measured['train_loss']:.3g}")
            if settings.patience is None or measured["validation_loss"] < best_loss:
                best_loss, best_epoch = measured.get("validation_loss", 0), epoch
                keep()
            elif epoch - best_epoch >= settings.patience:
                break
    return history, best_epoch

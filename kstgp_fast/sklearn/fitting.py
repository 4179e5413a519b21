"""Takes a table through validation and the last training run, to a network."""

import itertools
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from ..data.columns import Array
from ..data.scaling import Scaling
from ..nn.network import KSTNetwork
from .columns import warn
from .linear import LinearFit
from .members import Members
from .rows import Layout, Rows, Task
from .settings import Rung, Settings
from .training import History, descend, figures, record
from .validation import Data, choose

_LEAST_ROWS = 6  # Fewer cannot be cross-validated.
_STARTS = 4  # A network of a few units can stall, so the best of several is kept.
_FEW_UNITS = 8


class Sample(NamedTuple):
    """Holds the arguments of `Layout.rows`."""

    features: Array
    targets: Tensor
    weights: Array


class Fitted(NamedTuple):
    network: KSTNetwork
    scaling: Scaling
    history: History
    best_epoch: int
    validation_losses: dict[str, float]


def fit_network(
    task: Task,
    sample: Sample,
    held_out: Sample | None,
    scalings: tuple[Scaling, Scaling],
    signs: NDArray[Any],
    named: set[int],
    settings: Settings,
    generator: Generator,
) -> Fitted:
    """The `named` columns are kept even if validation finds no use for them."""

    def laid_out(dropped: set[int]) -> tuple[Layout, Layout, Data]:
        curved, straight = (
            Layout(scaling.without(dropped), sample.features, sample.weights, signs)
            for scaling in scalings
        )
        return curved, straight, Data(curved.rows(*sample), straight.rows(*sample), sample.features)

    curved, straight, data = laid_out(set())
    rows = data.curved
    constant = task.constant(rows.targets, rows.weights)
    constant_loss = float(task.loss(constant.expand_as(rows.targets), rows))

    if settings.evidence < _LEAST_ROWS or not (settings.smoothness or settings.weight_decay):
        rungs = [Rung(settings.units or 2 * len(constant) + 2, 0, 0, 0, 0)]
        losses: dict[str, float] = {}
        beats_constant = True
    else:
        rungs, ridge, losses, beats_constant, useless = choose(
            task, data, (curved, straight), settings, generator
        )
        if dropped := set(useless) - named:
            curved, straight, data = laid_out(dropped)
            rows = data.curved
        if settings.units and settings.units <= _FEW_UNITS:
            rungs *= _STARTS

    layout = curved if rungs else straight
    parts = {"train": rows if rungs else data.straight}
    if held_out is not None:
        parts["validation"] = layout.rows(*held_out)
    if rungs:
        members = Members(rungs, layout, rows, constant, settings, generator)
        network, history, best = _train(task, members, len(rungs), parts, settings, generator)
    else:
        linear = LinearFit(task, data.straight, rows.weights[None], layout.signs)
        linear.fit(ridge / settings.evidence, 500)
        network = linear.network(layout, settings)
        measured: dict[str, float] = {}
        for name, part in parts.items():
            measured |= figures(task, linear.predict(part), part, name)
        # It is solved outright, so every epoch has the same figures.
        epochs = itertools.repeat(None, settings.epochs)
        history, best = record(epochs, lambda: measured, lambda: None, settings)

    if constant_loss and not (beats_constant and history["train_loss"][best - 1] < constant_loss):
        warn(
            "the fitted model predicts no better than a constant. The features may say nothing "
            "about the target, or there may be too few rows or epochs"
        )
    return Fitted(network, layout.scaling, history, best, losses)


def _train(
    task: Task,
    members: Members,
    count: int,
    parts: dict[str, Rows],
    settings: Settings,
    generator: Generator,
) -> tuple[KSTNetwork, History, int]:
    """Returns the members' average, or the best of them if the number of units is fixed."""
    parts = {name: rows.to(settings.device) for name, rows in parts.items()}
    train = parts["train"]
    shares = train.weights.new_full((count,), 1 / count)
    kept: list[Tensor] = []

    @torch.no_grad()
    def measure() -> dict[str, float]:
        measured: dict[str, float] = {}
        for name, rows in parts.items():
            scores = members.scores(rows)
            if settings.units and rows is train:
                losses = rows.weights @ task.losses(scores, rows.targets[:, None])
                shares.zero_()[losses.argmin()] = 1
            measured |= figures(task, (scores * shares[:, None]).sum(1), rows, name)
        return measured

    def keep() -> None:
        kept[:] = members.state(), shares.clone()

    epochs = descend(members, task, train, train.weights[:, None], settings, generator)
    history, best = record(epochs, measure, keep, settings)
    members.restore(kept[0])
    return members.network(kept[1]), history, best

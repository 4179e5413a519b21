"""Takes a table through validation, the last training run and the bags, to a fitted model."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from ..data.scaling import Scaling
from ..explain.analysis.by_columns import Bags, ColumnNetwork
from ..nn.network import KSTNetwork
from .bagging import train_bags
from .columns import warn
from .folds import MOST_ROWS
from .held_out import HeldOut, held_out_figures
from .linear import LinearFit
from .losses import Task
from .members import Members
from .rows import Layout, Rows
from .settings import Rung, Settings
from .table import Table
from .training import History, descend, figures, record
from .validation import Choice, Data, choose

_LEAST_ROWS = 6  # Fewer cannot be cross-validated.
_STARTS = 4  # A network of a few units can stall, so the best of several is kept.
_FEW_UNITS = 8
_MOST_SCORES = 2_000_000  # of the rows that are measured


class Fitted(NamedTuple):
    network: KSTNetwork
    scaling: Scaling
    history: History
    best_epoch: int
    choice: Choice
    bags: Bags | None = None
    held_out: HeldOut = HeldOut({}, None, None)


def fit_network(
    task: Task,
    table: Table,
    held_out: Table | None,
    scalings: tuple[Scaling, Scaling],
    signs: NDArray[Any],
    named: set[int],
    settings: Settings,
    generator: Generator,
) -> Fitted:
    """The `named` columns are kept even if validation finds no use for them."""

    def rows_of(layout: Layout, part: Table) -> Rows:
        return layout.rows(part.features, task.encoded(part.targets), part.weights)

    def layouts(dropped: set[int]) -> tuple[Layout, Layout]:
        curved, straight = (
            Layout(scaling.without(dropped), table.features, table.weights, signs)
            for scaling in scalings
        )
        return curved, straight

    can_validate = settings.evidence >= _LEAST_ROWS
    if can_validate and (settings.smoothness or settings.weight_decay):
        both = layouts(set())
        data = Data(rows_of(both[0], table), rows_of(both[1], table), table.features)
        choice = choose(task, data, both, settings, generator)
        del data
        starts = _STARTS if 0 < (settings.units or 0) <= _FEW_UNITS else 1
    else:
        free = Rung(settings.units or 2 * task.outputs + 2, 0, 0, 0, 0)
        choice, starts = Choice("network", [free], {}, 0, {}, True, []), 1
    curved, straight = layouts(set(choice.useless) - named)
    resolutions = {c: points for c, points in choice.resolutions.items() if c in curved.numbers}
    plain, settings = (
        replace(settings, resolutions=each).for_rows(len(table.weights))
        for each in ({}, resolutions)
    )

    layout = straight if choice.kind == "linear" else curved
    rows, picks = rows_of(layout, table), _sample(task, table)
    parts = {"train": _measured(rows, picks)}
    if held_out is not None:
        parts["validation"] = _measured(rows_of(layout, held_out), _sample(task, held_out))
    if choice.kind == "linear":
        network, history, best = _solve(task, layout, rows, choice.ridge, parts, plain)
    else:
        rungs = choice.rungs * starts
        network, history, best = _train(task, rungs, layout, rows, parts, settings, generator)
    task.finish(network.outer)
    loss, measured = history["train_loss"][best - 1], parts["train"]
    constant = task.constant(rows.targets, rows.weights).expand(len(picks), -1)
    constant_loss = float(task.loss(constant, measured))
    if constant_loss and not (choice.beats_constant and loss < constant_loss):
        warn(
            "the fitted model predicts no better than a constant. The features may say nothing "
            "about the target, or there may be too few rows or epochs"
        )
    fitted = Fitted(network, layout.scaling, history, best, choice)
    if not (settings.error_bars and can_validate):
        return fitted

    rows = rows if layout is curved else rows_of(curved, table)
    dispersion = task.dispersion(choice.losses.get(choice.kind, loss))
    bags, left_out = train_bags(
        task, choice.rungs[0], curved, rows, picks, dispersion, settings, generator
    )
    sample = table.take(picks.numpy())
    share = float(sample.weights.sum() / table.weights.sum())
    size = int(np.ceil(settings.batch_size * min(1, len(picks) / (10 * settings.batch_size))))
    own = replace(settings, evidence=share * settings.evidence, batch_size=size)
    with torch.no_grad():
        by_columns = ColumnNetwork.of(network, layout.scaling)
        scores = by_columns.scores(by_columns.inputs(sample.features))
    found = held_out_figures(
        task,
        left_out,
        scores,
        sample,
        rows.take(picks),
        scalings[0].encoding,
        curved.scaling.ignored,
        own,
        generator,
    )
    return fitted._replace(bags=bags, held_out=found)


def _sample(task: Task, table: Table) -> Tensor:
    """Picks the rows that are measured. In all but large tables that is every row."""
    order = torch.randperm(len(table.weights), generator=Generator().manual_seed(0), device="cpu")
    return order[: min(MOST_ROWS, _MOST_SCORES // task.outputs + 1)].sort().values


def _measured(rows: Rows, picks: Tensor) -> Rows:
    rows = rows.take(picks)
    return rows._replace(weights=rows.weights / rows.weights.mean())


def _solve(
    task: Task, layout: Layout, rows: Rows, ridge: float, parts: dict[str, Rows], settings: Settings
) -> tuple[KSTNetwork, History, int]:
    linear = LinearFit(task, layout, rows, rows.weights[None])
    linear.fit(ridge / settings.evidence, 500)
    measured: dict[str, float] = {}
    for name, part in parts.items():
        measured |= figures(task, linear.predict(part)[:, 0], part, name)
    # It is solved outright, so every epoch has the same figures.
    epochs = itertools.repeat(None, settings.epochs)
    return linear.network(settings), *record(epochs, lambda: measured, lambda: None, settings)


def _train(
    task: Task,
    rungs: list[Rung],
    layout: Layout,
    rows: Rows,
    parts: dict[str, Rows],
    settings: Settings,
    generator: Generator,
) -> tuple[KSTNetwork, History, int]:
    """Returns the members' average, or the best of them if the number of units is fixed."""
    members = Members(task, rungs, layout, rows, settings, generator)
    shares = rows.weights.new_full((len(rungs),), 1 / len(rungs))
    kept: list[Tensor] = []

    def measure() -> dict[str, float]:
        measured: dict[str, float] = {}
        for name, part in parts.items():
            scores = members.all_scores(part)
            if settings.units and name == "train":
                losses = part.weights @ task.losses(scores, part.targets[:, None])
                shares.zero_()[losses.argmin()] = 1
            measured |= figures(task, (scores * shares[:, None]).sum(1), part, name)
        return measured

    def keep() -> None:
        kept[:] = members.state(), shares.clone()

    rows = rows.to(settings.device)
    epochs = descend(members, task, rows, rows.weights[:, None], settings, generator)
    history, best = record(epochs, measure, keep, settings)
    members.restore(kept[0])
    return members.network(kept[1]), history, best

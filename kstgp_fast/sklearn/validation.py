"""Chooses the penalties and the size by cross-validation, with every candidate in one run."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..data.columns import Array
from ..nn.network import KSTNetwork
from .linear import LinearFit, ridges
from .members import Members
from .rows import CLASSIFICATION, Layout, Rows, Task
from .selection import useless_columns
from .settings import CLASS_LADDER, LADDER, Rung, Settings
from .training import check_finite, descend

FOLDS = 3
_TRIAL_STEPS = 200  # A trial takes a third of the epochs, or more of them to reach this many steps.
_AVERAGED = 4  # how many members the fitted network averages
_MOST_ROWS = 10_000
_MOST_UNITS = 12  # A wider member has the same prior, so this many can stand in for it.
_SEPARABLE = 0.04  # the share of a constant's loss that is left
_STANDARD_ERRORS = 1.5  # by which the choice must beat a constant


class Choice(NamedTuple):
    rungs: list[Rung]  # the members to train, or none if the linear fit is better
    ridge: float  # the linear fit's
    losses: dict[str, float]  # cross-validated, of "constant", "linear" and "network"
    beats_constant: bool
    useless: list[int]  # the columns that the choice does as well without


class Data(NamedTuple):
    """Holds the same rows as curves take them, and as the linear fit does."""

    curved: Rows
    straight: Rows
    features: Array  # encoded

    def take(self, indices: Tensor) -> "Data":
        return Data(
            self.curved.take(indices), self.straight.take(indices), self.features[indices.numpy()]
        )


def choose(
    task: Task,
    data: Data,
    layouts: tuple[Layout, Layout],
    settings: Settings,
    generator: Generator,
) -> Choice:
    order = torch.randperm(len(data.curved.weights), generator=generator, device="cpu")
    data, total = data.take(order[:_MOST_ROWS]), len(order)
    rows = data.curved
    count, outputs = rows.targets.shape
    evidence = settings.evidence * float(rows.weights.sum()) / total
    held = _held_out_shares(rows, settings.evidence / total) * rows.weights  # (folds, rows)
    kept = rows.weights - held

    def row_losses(scores: Tensor) -> Tensor:
        """Takes scores ``(rows, folds, outputs)``, and returns each row's held-out loss."""
        return (task.losses(scores.float(), rows.targets[:, None]) * held.T).sum(1)

    linear, of_ridge = LinearFit(task, data.straight, kept, layouts[1].signs), {}
    for ridge in ridges(settings.weight_decay):
        linear.fit(ridge / evidence, 30)
        of_ridge[ridge] = row_losses(linear.scores())
        if of_ridge[ridge].mean() > min(losses.mean() for losses in of_ridge.values()):
            break
    ridge = min(of_ridge, key=lambda ridge: float(of_ridge[ridge].mean()))

    if task is CLASSIFICATION:
        rungs = [rung.shared_by(outputs) for rung in CLASS_LADDER]
    else:
        # Twice the variance makes the squared error a log-likelihood. It is a mean over targets.
        noise = 2 * min(float(of_ridge[ridge].mean()), 1) / outputs
        rungs = [rung.scaled(noise) for rung in LADDER]
    # A trial of one or two units would rank the rungs by luck, so it has at least their own units.
    least = settings.units or 0
    rungs = [rung._replace(units=max(least, rung.units + outputs - 1)) for rung in rungs]
    batch_size = math.ceil(settings.batch_size * count / total)
    enough = math.ceil(_TRIAL_STEPS / math.ceil(count / batch_size))
    trial = replace(
        settings,
        epochs=max(min(settings.epochs, enough), settings.epochs // 3),
        batch_size=batch_size,
        evidence=evidence,
        kernel=settings.kernel if settings.paper else "cauchy",  # It is the same model, but faster.
    )
    members = _trial(task, rows, kept, rungs, layouts[0], trial, generator)
    with torch.no_grad():
        scores = members.scores(rows.to(settings.device)).cpu().unflatten(1, (len(rungs), FOLDS))
    check_finite(scores)
    constant = row_losses(task.constant(rows.targets, kept).expand(count, -1, -1))
    # Where classes are all but separable, a few rows would decide, so the smooth rung is kept.
    is_separable = (
        task is CLASSIFICATION and row_losses(scores[:, 0]).sum() < _SEPARABLE * constant.sum()
    )
    picks = _picks(
        lambda tried: float(row_losses(scores[:, tried].mean(1)).sum()),
        1 if is_separable else len(rungs),
        1 if settings.units else _AVERAGED,
    )
    network = row_losses(scores[:, picks].mean(1))
    found = {"constant": constant, "linear": of_ridge[ridge], "network": network}
    losses = {name: float(each.sum() / rows.weights.sum()) for name, each in found.items()}
    can_be_linear = (
        not settings.paper and settings.points > 1 and (settings.units or outputs) >= outputs
    )
    is_linear = can_be_linear and losses["linear"] <= losses["network"]
    gains = (found["constant"] - found["linear" if is_linear else "network"]) / rows.weights
    shares = rows.weights / rows.weights.sum()
    gain = shares @ gains
    error = (shares @ (gains - gain).square() / evidence).sqrt()
    chosen = [] if is_linear else [rungs[pick] for pick in sorted(picks)]
    chosen = [rung._replace(units=settings.units or rung.units) for rung in chosen]
    if is_linear:
        linear.fit(ridge / evidence, 30)  # The search may have gone one penalty further.
        networks = [linear.network(layouts[1], trial, fold) for fold in range(FOLDS)]
    else:
        networks = [_fold_network(members, picks, len(rungs), fold, trial) for fold in range(FOLDS)]
    scaling = layouts[is_linear].scaling
    useless = useless_columns(task, networks, scaling, data.features, rows, held, evidence)
    return Choice(chosen, ridge, losses, bool(gain > _STANDARD_ERRORS * error), useless)


def _fold_network(
    members: Members, picks: list[int], rungs: int, fold: int, settings: Settings
) -> KSTNetwork:
    """Returns the average of the picked rungs that one fold has trained."""
    owners = FOLDS * torch.tensor(picks, device="cpu") + fold
    shares = owners.bincount(minlength=FOLDS * rungs).float() / len(picks)
    return members.network(shares.to(settings.device))


def _picks(loss_of_average: Callable[[list[int]], float], rungs: int, count: int) -> list[int]:
    """Picks the rung that most improves the average so far, again and again.

    The later picks stay beside the first, since a distant rung helps by the luck of its own run.
    """
    picks: list[int] = []
    for _ in range(count):
        near = [rung for rung in range(rungs) if not picks or abs(rung - picks[0]) <= 1]
        picks.append(min(near, key=lambda rung: loss_of_average([*picks, rung])))
    return picks


def _trial(
    task: Task,
    rows: Rows,
    weights: Tensor,
    rungs: list[Rung],
    layout: Layout,
    settings: Settings,
    generator: Generator,
) -> Members:
    """Trains a member for each rung and fold, in that order."""
    most = _MOST_UNITS + rows.targets.shape[1] - 1
    each = [rung._replace(units=min(rung.units, most)) for rung in rungs for _ in range(FOLDS)]
    constant = task.constant(rows.targets, rows.weights)
    members = Members(each, layout, rows, constant, settings, generator)
    placed, weights = rows.to(settings.device), weights.T.repeat(1, len(rungs))
    for _ in descend(members, task, placed, weights.to(settings.device), settings, generator):
        pass
    return members


def _held_out_shares(rows: Rows, copies_per_weight: float) -> Tensor:
    """Returns the share of each row that each fold holds out, ``(folds, rows)``.

    The rows are dealt out in the order of their targets, which balances the folds. Equal rows were
    merged, and a merged row is dealt out copy by copy if it is heavy, if its features recur, or if
    it alone has its category. Otherwise it would be tested only on what it was never shown.
    """
    features = torch.cat([rows.numbers, rows.indicators, torch.ones_like(rows.weights)[:, None]], 1)
    copies = (rows.weights * copies_per_weight).round().clamp(1, 1e12).long()
    if (copies > 1).any():
        _, groups, sizes = features.unique(dim=0, return_inverse=True, return_counts=True)
        is_set = rows.indicators > 0
        is_alone = is_set[:, is_set.sum(0) == 1].any(1)
        copies[(sizes[groups] == 1) & ~is_alone & (rows.weights < 0.02 * rows.weights.sum())] = 1
    targets = rows.targets
    order = (targets[:, 0] if targets.shape[1] == 1 else targets.argmax(1)).argsort(stable=True)
    ends = torch.empty_like(copies)
    ends[order] = copies[order].cumsum(0)
    folds = torch.arange(FOLDS, device="cpu")[:, None]
    return ((ends + folds) // FOLDS - (ends - copies + folds) // FOLDS).float() / copies

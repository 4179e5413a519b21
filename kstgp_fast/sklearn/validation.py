"""Chooses the simplest model that cross-validates as well as the best one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..data.columns import Array
from ..nn.network import KSTNetwork
from .folds import FOLDS, MOST_ROWS, Folds, Trial
from .linear import LinearFit, ridges
from .losses import Classification, Task
from .resolution import needed_points
from .rows import Layout, Rows
from .selection import useless_columns
from .settings import ADDITIVE_LADDER, CLASS_LADDER, LADDER, MANY_CLASSES, Rung, Settings

KINDS = "linear", "additive", "network"  # from the simplest on
_AVERAGED = 4  # how many members the fitted network averages
_MOST_UNITS = 12  # A wider member has the same prior, so this many can stand in for it.
_SEPARABLE = 0.04  # the share of a constant's loss that is left
_BEATS_CONSTANT, _BEATS_SIMPLER = 1.5, 1.0  # in standard errors
# A gain counts for nothing if it is under both of these shares: of a constant's loss, and of what
# the simpler model has left.
_NEGLIGIBLE = 5e-4, 0.5


class Data(NamedTuple):
    """Holds the same rows as curves take them, and as the linear fit does."""

    curved: Rows
    straight: Rows
    features: Array  # encoded

    def take(self, indices: Tensor) -> "Data":
        return Data(
            self.curved.take(indices), self.straight.take(indices), self.features[indices.numpy()]
        )


class Candidate(NamedTuple):
    kind: str
    rungs: list[Rung]  # the members to average, of which the first is the best alone
    resolutions: Mapping[int, int]
    scores: Tensor  # (rows, folds, outputs)
    losses: Tensor  # (rows,), held out
    network: Callable[[int], KSTNetwork]  # of each fold


class Choice(NamedTuple):
    kind: str
    # Curves of these settings make the bags, and unless the kind is linear, the model too.
    rungs: list[Rung]
    resolutions: Mapping[int, int]
    ridge: float  # the linear fit's
    losses: dict[str, float]  # cross-validated, of a constant and of the best model of each kind
    beats_constant: bool
    useless: list[int]  # the columns that the choice does as well without


def has_many_classes(task: Task) -> bool:
    return isinstance(task, Classification) and task.outputs > MANY_CLASSES


def _further_units(task: Task) -> int:
    """Each output after the first gets a unit more."""
    return (MANY_CLASSES if has_many_classes(task) else task.outputs) - 1


def narrowed(task: Task, rung: Rung) -> Rung:
    return rung._replace(units=min(rung.units, _MOST_UNITS + _further_units(task)))


def suited(task: Task, ladder: Sequence[Rung], loss: float, least_units: int = 0) -> list[Rung]:
    """Adapts rungs to a task's outputs, and to the noise that a simple model's loss shows."""
    if isinstance(task, Classification):
        rungs = [rung.shared_by(min(task.outputs, MANY_CLASSES)) for rung in ladder]
    else:
        rungs = [rung.scaled(task.dispersion(loss)) for rung in ladder]
    return [r._replace(units=max(least_units, r.units + _further_units(task))) for r in rungs]


def choose(
    task: Task,
    data: Data,
    layouts: tuple[Layout, Layout],
    settings: Settings,
    generator: Generator,
) -> Choice:
    order = torch.randperm(len(data.features), generator=generator, device="cpu")
    data, is_short = data.take(order[:MOST_ROWS]), has_many_classes(task)
    folds = Folds(task, data.curved, len(order), settings)
    constant = folds.constant_losses()
    found, ridge = ([], 0.0) if is_short else _linear(folds, data.straight, layouts[1])
    losses = {"constant": folds.mean(constant)} | {c.kind: folds.mean(c.losses) for c in found}
    has_lines = not settings.paper and settings.points > 1
    if not has_lines or (settings.units or task.outputs) < task.outputs:
        found = []

    ladder = CLASS_LADDER if isinstance(task, Classification) else LADDER
    additive = ADDITIVE_LADDER if has_lines and not settings.units else ()
    every = (*ladder[1:2], *additive[2:3]) if is_short else (*ladder, *additive)
    # A trial of one or two units would rank the rungs by luck, so it has at least their own units.
    rungs = suited(task, every, min(losses.values()), settings.units or 0)
    tried = functools.partial(_tried, folds, layouts[0], constant, generator)
    found += (plain := tried(rungs, {}))
    if has_lines and not is_short:
        needs = (needed_points(folds, each.scores, layouts[0], settings) for each in plain)
        # Where the columns appear twice, the sort leaves the larger number.
        if resolutions := dict(sorted(pair for need in needs for pair in need.items())):
            picked = {rung for each in plain for rung in each.rungs}
            found += tried([r for r in rungs if r.is_additive or r in picked], resolutions)

    of_kind = ([each for each in found if each.kind == kind] for kind in KINDS)
    found = [min(own, key=lambda each: folds.mean(each.losses)) for own in of_kind if own]
    losses |= {each.kind: folds.mean(each.losses) for each in found}
    chosen = _simplest(folds, found, losses["constant"], settings.evidence)
    curved = [each for each in found if each.kind != "linear"]
    curves = _simplest(folds, curved, losses["constant"], settings.evidence)
    gain, error = folds.gain(constant, chosen.losses, folds.settings.evidence)
    useless = []
    if not is_short:
        scaling = layouts[chosen.kind == "linear"].scaling
        useless = useless_columns(folds, chosen.network, scaling, data.features)
    rungs = [rung._replace(units=settings.units or rung.units) for rung in curves.rungs]
    beats_constant = gain > _BEATS_CONSTANT * error
    return Choice(chosen.kind, rungs, curves.resolutions, ridge, losses, beats_constant, useless)


def _simplest(folds: Folds, found: list[Candidate], constant: float, evidence: float) -> Candidate:
    """Returns the first candidate that the best one does not clearly beat."""
    best = min(found, key=lambda each: folds.mean(each.losses))

    def is_as_good(other: Candidate) -> bool:
        gain, error = folds.gain(other.losses, best.losses, evidence)
        negligible = min(_NEGLIGIBLE[0] * constant, _NEGLIGIBLE[1] * folds.mean(other.losses))
        return gain <= max(_BEATS_SIMPLER * error, negligible)

    return next(filter(is_as_good, found), best)


def _linear(folds: Folds, rows: Rows, layout: Layout) -> tuple[list[Candidate], float]:
    linear, settings, of_ridge = LinearFit(folds.task, layout, rows, folds.kept), folds.settings, {}
    for ridge in ridges(settings.weight_decay):
        linear.fit(ridge / settings.evidence, 30)
        of_ridge[ridge] = folds.mean(folds.losses(linear.predict(rows))), linear.values
        if of_ridge[ridge][0] > min(loss for loss, _ in of_ridge.values()):
            break
    ridge = min(of_ridge, key=lambda ridge: of_ridge[ridge][0])
    linear.values = of_ridge[ridge][1]
    scores, network = linear.predict(rows), functools.partial(linear.network, settings)
    return [Candidate("linear", [], {}, scores, folds.losses(scores), network)], ridge


def _tried(
    folds: Folds,
    layout: Layout,
    constant: Tensor,
    generator: Generator,
    rungs: list[Rung],
    resolutions: Mapping[int, int],
) -> list[Candidate]:
    """Trains the rungs, and returns the best additive one and the best average of the others."""
    task, settings = folds.task, replace(folds.settings, resolutions=resolutions)
    trial = folds.trial([narrowed(task, rung) for rung in rungs], layout, settings, generator)

    def candidate(kind: str, picks: list[int]) -> Candidate:
        scores, network = trial.scores[:, picks].mean(1), functools.partial(trial.network, picks)
        own = [rungs[pick] for pick in picks]
        return Candidate(kind, own, resolutions, scores, folds.losses(scores), network)

    bent, additive = ([i for i, r in enumerate(rungs) if r.is_additive == is_] for is_ in (0, 1))
    # Where classes are all but separable, a few rows would decide, so the smooth rung is kept.
    smooth = folds.mean(folds.losses(trial.scores[:, 0]))
    if isinstance(task, Classification) and smooth < _SEPARABLE * folds.mean(constant):
        bent = bent[:1]
    count = 1 if settings.units or has_many_classes(task) else _AVERAGED
    found = [candidate("additive", best_rungs(folds, trial, additive, 1))] if additive else []
    return [*found, candidate("network", best_rungs(folds, trial, bent, count))]


def best_rungs(folds: Folds, trial: Trial, allowed: Sequence[int], count: int) -> list[int]:
    """Picks the rung that most improves the average so far, again and again.

    The later picks stay beside the first, since a distant rung helps by the luck of its own run.
    """
    picks: list[int] = []

    def loss_with(rung: int) -> float:
        return folds.mean(folds.losses(trial.scores[:, [*picks, rung], :FOLDS].mean(1)))

    for _ in range(count):
        near = [rung for rung in allowed if not picks or abs(rung - picks[0]) <= 1]
        picks.append(min(near, key=loss_with))
    return picks

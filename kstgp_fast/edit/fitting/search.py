"""Runs the stages from one start after another, until the error is small enough."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...nn.linear import GPLinear
from . import starts, steps
from .layers import Layer
from .stages import (
    COARSE_POINTS,
    NARROW,
    PRECISE,
    Rows,
    Stage,
    Task,
    best_stage,
    narrowed,
    run_stage,
    run_stages,
)

MOST_VALUES = 3000  # A step solves a dense system of this size, in time that grows as its cube.
# Of the random starts that are drawn, the best few get a short trial on a sample of the rows.
_DRAWS, _TRIALS, _TRIAL_STEPS, _TRIAL_ROWS, _TRIAL_POINTS = 40, 5, 25, 600, 10
_MOST_RESTARTED = 30  # A model of more curves seldom ends in a poor valley, and is slow to restart.
_CLEAR_GAIN = 0.7  # Noise alone does not let a trial lower the held-out error to this share.


def curve_count(model: Sequence[GPLinear]) -> int:
    return sum(layer.in_features * layer.out_features for layer in model)


def _staged(task: Task, start: list[Layer], max_points: int) -> list[Stage]:
    """Doubles the points while a step stays affordable and the rows outnumber the values."""
    schedule = [start[0].values.shape[-1]]
    curves = steps.value_count(start) // schedule[0]
    most = min(max_points, min(MOST_VALUES, task.train.y.numel()) // curves)
    while (following := min(2 * schedule[-1], most)) > 1.2 * schedule[-1]:
        schedule.append(following)
    return run_stages(task, start, schedule)


def _best_restart(task: Task, model: Sequence[GPLinear], points: int) -> Stage:
    """Looks for another valley. The additive start misses an outer curve that rises and falls."""
    sample = Rows(*(tensor[:_TRIAL_ROWS] for tensor in task.train))
    held_out = Rows(*(tensor[:_TRIAL_ROWS] for tensor in task.held_out))
    steps_allowed = min(task.max_steps, _TRIAL_STEPS)
    trial = replace(task, train=sample, held_out=held_out, shape=NARROW, max_steps=steps_allowed)
    generator = torch.Generator().manual_seed(0)
    drawn = [starts.random_lines(trial, model, points, generator) for _ in range(_DRAWS)]
    drawn.sort(key=lambda layers: steps.error(layers, *sample))
    stages = [run_stage(trial, layers) for layers in drawn[:_TRIALS]]
    best = min(stages, key=lambda stage: stage.held_out_error)
    return task.measure(task.respread(best.layers, points))


def search(
    task: Task, model: Sequence[GPLinear], start: list[Layer], max_points: int, enough: float
) -> tuple[list[Layer], list[tuple[str, Stage]]]:
    """Returns the best layers, and each stage with the name of its start.

    The simpler starts come first, and a later one must clearly beat them. Many functions are one
    unit, which converges in far fewer steps than several that overlap. `start` is for all units.
    """
    record: list[tuple[str, Stage]] = []
    finalists: list[Stage] = []

    def run(name: str, layers: list[Layer]) -> list[Stage]:
        stages = _staged(task, layers, max_points)
        record.extend((name, stage) for stage in stages)
        return stages

    def is_over(error: float) -> bool:
        return not finalists or best_stage(finalists).held_out_error > error

    if model[-1].out_features == 1:
        means, points = starts.unit_means(model), min(COARSE_POINTS, max_points)
        units = [starts.straight_unit(task, means, points)]
        if len(model) > 1:
            units.append(
                best_stage(run("one unit", starts.additive_unit(task, means, points))).layers
            )
        finalists += [task.measure(starts.holding_unit(task, model, unit)) for unit in units]
    if is_over(enough):
        finalists += run("all units", start)
    curves, points = curve_count(model), min(_TRIAL_POINTS, max_points)
    can_restart = curves <= _MOST_RESTARTED and 2 * curves * points <= task.train.y.numel()
    if len(model) > 1 and can_restart and is_over(max(enough, PRECISE)):
        restart = _best_restart(task, model, points)
        if is_over(restart.held_out_error / _CLEAR_GAIN):
            finalists += run("restart", restart.layers)
    return narrowed(task, best_stage(finalists)).layers, record

"""Fits a stack in stages of more and more points, for as long as held-out rows improve.

The targets here have a standard deviation of about 1, and so have the hidden sums at the start.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from . import steps
from .layers import CurveValues, KernelShape, Layer, nearest_layer

# Only float64 can hold a kernel this wide. The narrow one is within a layer's own bounds.
WIDE, NARROW = KernelShape(3.0, 100.0, 1e-10), KernelShape(2.0, 1.0, 1.1e-3)
COARSE_POINTS = 6  # With so few points a narrow kernel finds the right valley more often.
# Few points can bear a still wider kernel, which follows a curve further beyond its last rows. With
# more of them, its rounding errors would pass 1e-7.
_FEW_POINTS, _WIDEST = 24, WIDE._replace(spacings=3.5)
_PATIENCE = 10  # A stage ends after this many steps that gain less than _GAIN together.
_GAIN = 0.03
_MARGIN = 2.0  # The held-out error is only an estimate, so it must be this far under the tolerance.
PRECISE = 1e-3  # Under this error the narrow kernel needs many more points than the wide one.
_WILD = 100.0  # Under the wide kernel, control values of this size can round a curve by 1e-4.


class Rows(NamedTuple):
    x: Tensor
    y: Tensor


class Stage(NamedTuple):
    """The best layers of one stage, by their error on the held-out rows."""

    layers: list[Layer]
    train_error: float
    held_out_error: float
    steps: int

    @property
    def points(self) -> int:
        return self.layers[0].values.shape[-1]


@dataclass(frozen=True)
class Task:
    train: Rows
    held_out: Rows
    shape: KernelShape = WIDE
    tolerance: float = 0.0
    max_steps: int = 100
    stiffness: float = 0.0  # See `steps.step`.
    on_step: Callable[[], object] = lambda: None  # It is called after each step.

    @property
    def x(self) -> Tensor:
        return torch.cat([self.train.x, self.held_out.x])

    def shape_for(self, points: int) -> KernelShape:
        if points <= COARSE_POINTS:
            return NARROW
        return _WIDEST if self.shape == WIDE and points <= _FEW_POINTS else self.shape

    def spread(
        self, curves: Sequence[CurveValues], means: Sequence[str], points: int
    ) -> list[Layer]:
        """Returns layers with these curves, and with even points over what each input covers."""
        layers, x = [], self.x
        for values, mean in zip(curves, means, strict=True):
            layers.append(nearest_layer(values, x, points, self.shape_for(points), mean))
            x = layers[-1](x)
        return layers

    def respread(self, layers: Sequence[Layer], points: int) -> list[Layer]:
        return self.spread([each.at for each in layers], [each.mean for each in layers], points)

    def measure(self, layers: list[Layer], count: int = 0) -> Stage:
        errors = steps.error(layers, *self.train), steps.error(layers, *self.held_out)
        return Stage(layers, *errors, count)


def _is_covered(layers: Sequence[Layer], x: Tensor) -> bool:
    inputs = steps.activations(layers[:-1], x)
    return all(layer.covers(each) for layer, each in zip(layers[1:], inputs[1:], strict=True))


def run_stage(task: Task, layers: list[Layer]) -> Stage:
    """Takes steps with one number of points."""
    best = task.measure(layers)
    present, damping, points = best.train_error, steps.FIRST_DAMPING, best.points
    history: list[tuple[float, float]] = []
    while len(history) < task.max_steps and best.held_out_error > task.tolerance / 10:
        if (found := steps.step(layers, *task.train, present, damping, task.stiffness)) is None:
            break
        layers, present, damping = found
        held_out = steps.error(layers, *task.held_out)
        if held_out < best.held_out_error:
            best = Stage(layers, present, held_out, 0)
        history.append((present, best.held_out_error))
        task.on_step()
        if len(history) > _PATIENCE:
            train_before, held_out_before = history[-1 - _PATIENCE]
            # While the two errors are alike, progress on the training rows is worth following.
            learning = present < (1 - _GAIN) * train_before and held_out < 1.2 * best.held_out_error
            if not learning and best.held_out_error > (1 - _GAIN) * held_out_before:
                break
        if not _is_covered(layers, task.x):
            layers = task.respread(layers, points)
            present = steps.error(layers, *task.train)
    return best._replace(steps=len(history))


def run_stages(task: Task, layers: list[Layer], schedule: Sequence[int]) -> list[Stage]:
    """Runs a stage for each number of points, until one reaches the tolerance or two gain nothing.

    A coarse stage can miss detail that the next but one resolves, so one failure is forgiven.
    """
    stages: list[Stage] = []
    lowest, failures = math.inf, 0
    for points in schedule:
        if stages or points != layers[0].values.shape[-1]:
            layers = task.respread(layers, points)
        stage = run_stage(task, layers)
        stages.append(stage)
        failures = 0 if stage.held_out_error < (1 - _GAIN) * lowest else failures + 1
        layers, lowest = stage.layers, min(lowest, stage.held_out_error)
        if lowest <= task.tolerance / _MARGIN or failures == 2:
            break
    return stages


def narrowed(task: Task, stage: Stage) -> Stage:
    """Returns the stage with the narrow kernel, if that is as good or the wide one has gone wild.

    The wide kernel pays only for precision. It follows noise or a kink by huge control values,
    whose rounding errors then show in the predictions.
    """
    if task.shape_for(stage.points) == NARROW or stage.held_out_error < PRECISE:
        return stage
    narrow = replace(task, shape=NARROW)
    found = run_stage(narrow, narrow.respread(stage.layers, stage.points))
    is_wild = max(layer.values.abs().max() for layer in stage.layers) > _WILD
    if is_wild and stage.held_out_error > task.tolerance:
        return found
    is_as_good = found.held_out_error < max(1.05 * stage.held_out_error, task.tolerance)
    return found if is_as_good else stage


def best_stage(stages: Sequence[Stage]) -> Stage:
    """Returns the earliest stage that no later one clearly beats, since it is the simplest."""
    best = stages[0]
    for stage in stages[1:]:
        if stage.held_out_error < (1 - _GAIN) * best.held_out_error:
            best = stage
    return best

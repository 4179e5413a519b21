"""Trains the bags from which a fit gets its error bars and its held-out figures."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..explain.analysis.by_columns import Bags
from ..nn.ensemble import Ensemble
from .folds import half_shares
from .losses import Task
from .members import Members
from .rows import Layout, Rows
from .settings import Rung, Settings
from .training import check_finite, train_to_end
from .validation import narrowed

_BAGS, _ADDITIVE_BAGS = 8, 16  # An additive bag has one unit for each output, and costs little.


class OutOfBag(NamedTuple):
    """Holds some training rows, with what the bags that left each one out say of it."""

    picks: Tensor  # their places in the table
    scores: Tensor  # (rows, bags, outputs), in training's units
    shares: Tensor  # (rows, bags): how much of the row each bag left out. They add up to 1.

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.shares[..., None]).sum(1)


def train_bags(
    task: Task,
    rung: Rung,
    layout: Layout,
    rows: Rows,
    picks: Tensor,
    dispersion: float,
    settings: Settings,
    generator: Generator,
) -> tuple[Bags, OutOfBag]:
    """Each bag gets half of the rows at twice their weight, which varies as much as a bootstrap."""
    is_cheap = rung.is_additive and rung.units <= _BAGS
    count = _ADDITIVE_BAGS if is_cheap else _BAGS
    settings = settings if is_cheap else settings.short(len(rows.weights))
    shares = half_shares(rows, count, settings.evidence, generator)
    members = Members(task, [narrowed(task, rung)] * count, layout, rows, settings, generator)
    members.draw_anchors(dispersion, generator)
    train_to_end(members, task, rows, 2 * shares * rows.weights, settings, generator)
    check_finite(scores := members.all_scores(rows.take(picks)))
    each = torch.eye(count, dtype=torch.float32, device="cpu")
    outers = [*map(members.outer_layer, each)]
    for outer in outers:
        task.finish(outer)
    bags = Bags(members.inner_layer(each.sum(0)), Ensemble(outers), layout.scaling)
    for layer in (bags.inner, bags.outer):
        layer.requires_grad_(False)
    left_out = 1 - shares.T[picks] + 1e-6  # All bags may have drawn all copies of a merged row.
    return bags, OutOfBag(picks, scores, left_out / left_out.sum(1, keepdim=True))

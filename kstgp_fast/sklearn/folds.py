"""Deals a table's rows out into folds and into bags, and trains a member for each rung and fold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..nn.network import KSTNetwork
from .losses import Task
from .members import Members
from .rows import Layout, Rows
from .settings import Rung, Settings
from .training import check_finite, train_to_end

FOLDS = 3
MOST_ROWS = 10_000  # that are validated or measured
_MOST_BATCHES = 30


def _copies(rows: Rows, copies_per_weight: float) -> Tensor:
    """Returns into how many parts each row is dealt.

    Equal rows were merged, and a merged row is dealt out copy by copy if it is heavy, if its
    features recur, or if it alone has its category. Otherwise it would be tested only on what it
    was never shown.
    """
    copies = (rows.weights * copies_per_weight).round().clamp(1, 1e12).long()
    if (copies > 1).any():
        features = torch.cat([rows.numbers, rows.codes, torch.ones_like(copies)[:, None]], 1)
        _, groups, sizes = features.unique(dim=0, return_inverse=True, return_counts=True)
        is_alone = ((rows.codes.flatten().bincount()[rows.codes] == 1) & (rows.codes > 0)).any(1)
        copies[(sizes[groups] == 1) & ~is_alone & (rows.weights < 0.02 * rows.weights.sum())] = 1
    return copies


def _held_out_shares(rows: Rows, copies_per_weight: float) -> Tensor:
    """Returns the share of each row that each fold holds out, ``(folds, rows)``.

    The rows are dealt out in the order of their targets, which balances the folds.
    """
    copies, order = _copies(rows, copies_per_weight), rows.targets[:, 0].argsort(stable=True)
    ends = torch.empty_like(copies)
    ends[order] = copies[order].cumsum(0)
    folds = torch.arange(FOLDS, device="cpu")[:, None]
    return ((ends + folds) // FOLDS - (ends - copies + folds) // FOLDS).float() / copies


def half_shares(rows: Rows, bags: int, evidence: float, generator: Generator) -> Tensor:
    """Returns the share of each row that each bag gets, ``(bags, rows)``. Its mean is a half."""
    copies = _copies(rows, evidence / len(rows.weights)).float().expand(bags, -1).contiguous()
    keys = torch.empty_like(copies).uniform_(generator=generator)
    dealt = torch.binomial(copies, torch.full_like(copies, 0.5), generator=generator) / copies
    # A single row is left out of exactly half of the bags, so that every row is tested.
    return torch.where(copies > 1, dealt, keys.argsort(0) < bags // 2)


class Trial(NamedTuple):
    """Holds a member for each rung and fold, in that order."""

    rungs: Sequence[Rung]
    members: Members
    scores: Tensor  # (rows, rungs, folds, outputs)

    def network(self, picks: list[int], fold: int) -> KSTNetwork:
        """Returns the average of the picked rungs that one fold has trained."""
        count = self.scores.shape[2]
        owners = count * torch.tensor(picks, device="cpu") + fold
        shares = owners.bincount(minlength=count * len(self.rungs)).float() / len(picks)
        return self.members.network(shares)


class Folds:
    """Cross-validates on a sample of a table that has `total` rows."""

    def __init__(self, task: Task, rows: Rows, total: int, settings: Settings) -> None:
        self.task, self.rows, count = task, rows, len(rows.weights)
        self.held = _held_out_shares(rows, settings.evidence / total) * rows.weights
        self.kept = rows.weights - self.held  # Both are (folds, rows).
        # The sample gets as many steps in an epoch as the table would, up to a limit.
        size = math.ceil(count * max(settings.batch_size / total, (count < total) / _MOST_BATCHES))
        evidence = settings.evidence * float(rows.weights.sum()) / total
        self.settings = replace(settings, batch_size=size, evidence=evidence).short(count)

    def losses(self, scores: Tensor) -> Tensor:
        """Takes scores ``(rows, folds, outputs)``, and returns each row's held-out loss."""
        losses = self.task.losses(scores, self.rows.targets[:, None])
        return (losses * self.held.T).sum(1) / self.rows.weights

    def mean(self, values: Tensor) -> float:
        return float(values @ self.rows.weights / self.rows.weights.sum())

    def gain(self, before: Tensor, after: Tensor, evidence: float) -> tuple[float, float]:
        """Returns how far the rows' losses fall on average, and its standard error."""
        gain = self.mean(before - after)
        return gain, math.sqrt(self.mean((before - after - gain).square()) / evidence)

    def constant_losses(self) -> Tensor:
        scores = self.task.constant(self.rows.targets, self.kept)
        return self.losses(scores.expand(len(self.rows.weights), -1, -1))

    def trial(
        self,
        rungs: Sequence[Rung],
        layout: Layout,
        settings: Settings,
        generator: Generator,
        *,
        with_whole: bool = False,
    ) -> Trial:
        """With `with_whole`, one more fold holds nothing out."""
        weights = torch.cat([self.kept, self.rows.weights[None]]) if with_whole else self.kept
        each = [rung for rung in rungs for _ in weights]
        members = Members(self.task, each, layout, self.rows, settings, generator)
        every = weights.repeat(len(rungs), 1)
        train_to_end(members, self.task, self.rows, every, settings, generator)
        check_finite(scores := members.all_scores(self.rows))
        return Trial(rungs, members, scores.unflatten(1, (len(rungs), len(weights))))

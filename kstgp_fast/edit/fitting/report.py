"""What `fit` tells its caller."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .stages import WIDE


class StageReport(NamedTuple):
    start: str  # "one unit", "all units" or "restart"
    points: int
    steps: int
    train_error: float
    held_out_error: float


@dataclass(frozen=True)
class FitReport:
    """The result of `fit`. Errors are root mean squares in y's units, of the model as it now is."""

    train_error: float
    held_out_error: float
    reached_tolerance: bool  # It is False where no tolerance was given.
    num_points: int
    kernel: str
    kernel_changed: bool  # whether a Cauchy or a learned kernel gave way to a fixed, wide one
    stages: tuple[StageReport, ...]
    notes: tuple[str, ...]  # Sentences on the kernel, a missed tolerance and thin tails.

    def __str__(self) -> str:
        head = (
            f"RMSE {self.held_out_error:.3g} on held-out rows and {self.train_error:.3g} on "
            f"training rows, with {self.num_points} points a curve."
        )
        return " ".join([head, *self.notes])


def report_notes(
    dtype: torch.dtype,
    kernel_changed: bool,
    improved: bool,
    missed_tolerance: float | None,
    tailed: list[int],
) -> tuple[str, ...]:
    notes = []
    if kernel_changed:
        notes.append(
            f"The kernel is now 'fitted' and not learned, with alpha {WIDE.alpha:g} and noise "
            f"{WIDE.noise:g}. Its precision needs float64."
        )
    if missed_tolerance is not None:
        notes.append(
            f"The held-out error stopped improving above the tolerance of {missed_tolerance:g}."
        )
        if dtype != torch.float64:
            notes.append("A float64 model can go further: call model.double().")
    if tailed:
        notes.append(
            f"The rows thin out in the tails of the columns {tailed}, where the error can be far "
            "larger. A transform that spreads them evenly, such as a logarithm, helps."
        )
    if not improved:
        notes.append("No stage did better than the model, which is unchanged.")
    return tuple(notes)

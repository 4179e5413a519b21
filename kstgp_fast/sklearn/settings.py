"""An estimator's checked settings, and the ladder of penalties and sizes that validation climbs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

# The Rungs' factors and the linear fit's ridges were found at these settings.
USUAL_SMOOTHNESS, USUAL_WEIGHT_DECAY = 600.0, 3.0


@dataclass(frozen=True)
class Settings:
    units: int | None  # None leaves their number to validation
    points: int
    kernel: str
    paper: bool
    epochs: int
    batch_size: int
    learning_rate: float
    sparsity: float
    smoothness: float
    weight_decay: float
    patience: int | None  # None trains to the end
    progress: bool
    device: torch.device
    evidence: float  # how many rows the weights stand for


class Rung(NamedTuple):
    """Describes one small network. Its factors multiply the settings' penalties."""

    units: int
    size: float  # for weight_decay, on the inner curves
    bends: float  # for smoothness, on the inner curves
    outer: float  # for both, on how far the outer curves leave their first lines
    selection: float  # the weight of each feature's overall size, which drops useless ones

    def scaled(self, noise: float) -> "Rung":
        """Noisier targets need stronger penalties."""
        size, bends, outer = (noise * factor for factor in self[1:4])
        return Rung(self.units, size, bends, outer, noise**0.5 * self.selection)

    def shared_by(self, classes: int) -> "Rung":
        """Many classes do better with smoother units that each class may use more freely."""
        units, size, bends, outer, selection = self
        return Rung(units, size, bends * classes, outer / classes, selection / classes)


# From free curves for clean data to a nearly linear, additive model for noisy data. Features
# interact only through bent outer curves, so those are the first to be held straight.
LADDER = (
    Rung(12, 0.01, 0.01, 0.02, 0.1),
    Rung(16, 0.2, 0.2, 0.6, 0.3),
    Rung(16, 0.8, 0.8, 3, 0.5),
    Rung(12, 2.5, 3, 30, 0.3),
    Rung(4, 4, 8, 200, 0.2),
    Rung(2, 8, 40, 1000, 0.2),
)
# Classes that can be told apart need steep curves, not bent ones, which would only fit the few rows
# beside the boundary.
CLASS_LADDER = (Rung(8, 0.005, 2, 0.2, 0.05), *LADDER[1:])

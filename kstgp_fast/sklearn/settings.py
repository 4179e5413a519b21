"""An estimator's checked settings, and the ladder of penalties and sizes that validation climbs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

# The Rungs' factors and the linear fit's ridges were found at these settings.
USUAL_SMOOTHNESS, USUAL_WEIGHT_DECAY, USUAL_POINTS, USUAL_EPOCHS = 600.0, 3.0, 6, 60
_VISITS, _LEAST_EPOCHS = 3_000_000, 3  # Automatic epochs stop after about so many rows in all.
_REFINED_EPOCHS = 40
_SHORT_STEPS = 200  # A short run takes a third of the epochs, or more to reach this many steps.
MANY_CLASSES = 32  # Any more share this many units, and get a short validation.


@dataclass(frozen=True)
class Settings:
    units: int | None  # None leaves their number to validation
    points: int  # of the outer curves, and of the inner ones unless validation finds more
    most_points: int
    kernel: str
    paper: bool
    epochs: int
    has_fixed_epochs: bool
    batch_size: int
    learning_rate: float
    sparsity: float
    smoothness: float
    weight_decay: float
    patience: int | None  # None trains to the end
    error_bars: bool
    progress: bool
    device: torch.device
    evidence: float  # how many rows the weights stand for
    # The columns that need more than the usual points, with how many each needs.
    resolutions: Mapping[int, int] = field(default_factory=dict)

    @property
    def inner_points(self) -> int:
        return max([self.points, *self.resolutions.values()])

    def for_rows(self, rows: int) -> "Settings":
        """A large table has many steps in an epoch, and points that hold still settle sooner."""
        enough = max(math.ceil(_VISITS / rows), _LEAST_EPOCHS)
        enough = min(enough, _REFINED_EPOCHS) if self.resolutions else enough
        return self if self.has_fixed_epochs else replace(self, epochs=min(self.epochs, enough))

    def short(self, rows: int) -> "Settings":
        """Returns the settings for members that are only compared, with the model or each other."""
        enough = math.ceil(_SHORT_STEPS / math.ceil(rows / self.batch_size))
        return replace(
            self,
            epochs=max(min(self.epochs, enough), self.epochs // 3),
            kernel=self.kernel if self.paper else "cauchy",  # It is the same model, but faster.
        )


class Rung(NamedTuple):
    """Describes one small network. Its factors multiply the settings' penalties."""

    units: int
    size: float  # for weight_decay, on the inner curves
    bends: float  # for smoothness, on the inner curves
    outer: float  # for both, on how far the outer curves leave their first lines
    selection: float  # the weight of each feature's overall size, which drops useless ones
    is_additive: bool = False  # whether the outer curves are straight

    def scaled(self, noise: float) -> "Rung":
        """Noisier targets need stronger penalties."""
        size, bends, outer = (noise * factor for factor in self[1:4])
        selection = noise**0.5 * self.selection
        return self._replace(size=size, bends=bends, outer=outer, selection=selection)

    def shared_by(self, classes: int) -> "Rung":
        """Many classes do better with smoother units that each class may use more freely."""
        bends, outer, selection = (
            self.bends * classes,
            self.outer / classes,
            self.selection / classes,
        )
        return self._replace(bends=bends, outer=outer, selection=selection)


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
ADDITIVE_LADDER = (
    Rung(1, 0.01, 0.003, 1000, 0.1, True),
    Rung(1, 0.1, 0.05, 1000, 0.2, True),
    Rung(1, 1, 1, 1000, 0.3, True),
    Rung(1, 5, 15, 1000, 0.2, True),
    Rung(1, 5, 1000, 1000, 0.2, True),
)

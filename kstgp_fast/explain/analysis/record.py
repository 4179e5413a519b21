"""What a fit found out about itself, for the top of a report. It holds no row of the table."""

from dataclasses import dataclass

from ...data.columns import Array


@dataclass(frozen=True)
class Calibration:
    """Held-out rows in groups, from the lowest predictions to the highest."""

    predicted: Array  # (outputs, groups)
    observed: Array  # (outputs, groups)
    covered: Array | None  # (outputs, groups): the share of a regressor's rows in 90% intervals


@dataclass(frozen=True)
class FitRecord:
    targets: list[str]  # y's names, if it had any
    rows: int
    model: str  # what validation chose, in words
    settings: dict[str, str]
    scores: dict[str, float]  # on held-out rows, by the name of the measure
    calibration: Calibration | None

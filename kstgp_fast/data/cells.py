"""Reads cells as numbers, with errors that name the column and the cell."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from .columns import Array, Column, as_table, read_columns

_GAP_MARKS = frozenset({"", "?", ".", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"})
_TIMES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64


def is_gap_mark(cell: Any) -> bool:
    """Returns whether this is text that files put among numbers in place of a missing one."""
    return isinstance(cell, str) and cell.strip().lower() in _GAP_MARKS


def is_time(cell: Any) -> bool:
    return isinstance(cell, _TIMES) or type(cell).__name__ == "Period"


def spells_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in str(text)  # Python reads "1_2" as 12.


def check_columns(table: Any, names: Sequence[str] | None = None) -> None:
    """Raises for the first column that holds anything but finite numbers.

    What is not a two-dimensional table at all is left to the caller's checks.
    """
    if len((table := as_table(table)).shape) == 2:
        for column in read_columns(table, names):
            numbers(column, gaps=False)


def numbers(column: Column, *, gaps: bool) -> Array:
    """Reads a column of finite numbers. With `gaps`, a missing value is allowed and becomes NaN."""
    values, label = column.values, column.label
    if values.dtype == object:
        values = np.array([_number(cell, label, row) for row, cell in enumerate(values)])
    values = values.astype(np.float64)
    if not gaps and (missing := np.isnan(values)).any():
        raise ValueError(
            f"{label} has missing values (NaN) in {missing.sum()} of {len(missing)} rows, first in "
            f"row {missing.argmax()}; fill them in or drop those rows"
        )
    if np.isinf(values).any():
        raise ValueError(f"{label} holds infinity, first in row {np.isinf(values).argmax()}")
    return values


def _number(cell: Any, label: str, row: int) -> float:
    if cell is None or is_gap_mark(cell):
        return np.nan
    if is_time(cell):  # As a number it would count in whichever unit it happens to have.
        raise ValueError(
            f"{label} holds dates or durations: row {row} holds {cell}; convert them to numbers"
        )
    if isinstance(cell, complex | np.complexfloating):
        raise ValueError(f"Complex data not supported: {label} holds complex numbers")
    if isinstance(cell, str | bytes) and not spells_number(cell):
        raise ValueError(
            f"{label} is not numeric: row {row} holds {cell!r}; encode it as numbers or drop it"
        )
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{label} is not numeric: row {row} holds {cell!r} ({error})") from None

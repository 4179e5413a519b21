"""Reads dates and durations as seconds, whatever unit they came in, and writes them out again."""

import datetime
import enum
from typing import Any

import numpy as np

from .cells import is_time
from .columns import Array, Column

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = 86_400
_FIRST, _LAST = -62_135_510_400.0, 253_402_214_400.0  # Python's dates have the years 1 to 9999.


class Time(enum.Enum):
    """What a column of times holds. Two kinds cannot be compared, so a column has only one."""

    DATES = "dates without a time zone"
    ZONED = "dates with a time zone"
    DURATIONS = "durations or times of day"

    def read(self, column: Column) -> Array:
        """Returns seconds, which for dates count from 1970. A missing value becomes NaN."""
        found = np.full(len(column.values), np.nan)
        for row, cell in enumerate(column.cells()):
            if cell is None:
                continue
            if time_of(cell) is not self:
                raise ValueError(
                    f"{column.label} must hold only {self.value}, but row {row} holds {cell!r}"
                )
            found[row] = seconds(cell)
        return found

    def cell(self, count: float) -> Any:
        """Returns the datetime or timedelta of so many seconds. A zoned date is in UTC."""
        if np.isnan(count):
            return None
        span = datetime.timedelta(seconds=min(max(count, _FIRST), _LAST))
        if self is Time.DURATIONS:
            return span
        return (_EPOCH + span).replace(tzinfo=datetime.timezone.utc if self is Time.ZONED else None)

    def text(self, count: float, span: float = 0.0) -> str:
        """Writes a time, no more finely than a reader needs who compares those within `span`."""
        step = _DAY if span > 20 * _DAY else 60 if span > 1200 else 1 if span > 20 else 0
        text = str(self.cell(round(count / step) * step if step else count))
        if self is not Time.DURATIONS:
            return text.removesuffix("+00:00").removesuffix(" 00:00:00")
        return f"-{self.text(-count, span)}" if count < 0 else text.removesuffix(", 0:00:00")


def time_of(cell: Any) -> Time | None:
    if not is_time(cell):
        return None
    if isinstance(cell, datetime.time | datetime.timedelta | np.timedelta64):
        return Time.DURATIONS
    return Time.DATES if getattr(cell, "tzinfo", None) is None else Time.ZONED


def column_time(column: Column) -> Time | None:
    """Returns the kind of the first cell that is not missing, if that is a time."""
    if column.values.dtype != object:
        return None
    return time_of(next((cell for cell in column.values if cell is not None), None))


def seconds(cell: Any) -> float:
    if isinstance(cell, np.datetime64 | np.timedelta64):
        # In the date's own unit the epoch cannot overflow.
        span = cell - np.datetime64(0, "D") if isinstance(cell, np.datetime64) else cell
        return float(span / np.timedelta64(1, "s"))
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, datetime.time):
        return 3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6
    if isinstance(cell, datetime.datetime):
        return (cell if cell.tzinfo else cell.replace(tzinfo=datetime.timezone.utc)).timestamp()
    if isinstance(cell, datetime.date):
        return float(_DAY * (cell - _EPOCH.date()).days)
    return seconds(cell.start_time)  # It is one of pandas' Periods.

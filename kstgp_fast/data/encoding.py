"""Turns a table of numbers, categories and missing values into *rows* of floats, and back.

In rows a number keeps the user's units, a category is its position in its column's list, a
time is in seconds, and a missing value is NaN.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cells import is_time, numbers
from .columns import EXACT_INTEGERS, Array, Column, read_columns
from .kinds import looks_measured
from .times import Time

UNSEEN = -1.0


@dataclass(frozen=True)
class Encoding:
    """Lists the categories of each categorical column. Any other holds numbers or times.

    A column with an empty list is ignored: whatever it holds is UNSEEN.
    """

    categories: dict[int, list[Any]]
    gaps: bool = True  # whether missing values are allowed
    # Released pickles lack the following fields, and so read these defaults.
    ambiguous: frozenset[int] = frozenset()  # the columns of Kind.EITHER
    timed: tuple[tuple[int, Time], ...] = ()

    @property
    def times(self) -> dict[int, Time]:
        return dict(self.timed)

    @classmethod
    def fit(cls, columns: Sequence[Column], categorical: Iterable[int]) -> "Encoding":
        return cls({index: _sorted(columns[index].distinct()) for index in categorical})

    def only(self, kept: Mapping[int, Iterable[int]]) -> "Encoding":
        """Returns a copy in which these columns have only the categories at these positions."""
        categories = {
            column: [known[position] for position in kept.get(column, range(len(known)))]
            for column, known in self.categories.items()
        }
        ambiguous = frozenset(column for column in self.ambiguous if categories[column])
        return replace(self, categories=categories, ambiguous=ambiguous)

    def encode(
        self, table: Any, names: Sequence[str] | None = None, *, learn: Iterable[int] = ()
    ) -> Array:
        """Returns the rows. A new category is UNSEEN, or in the columns `learn` joins its list."""
        return self.encode_columns(read_columns(table, names), learn=learn)

    def encode_columns(self, columns: Sequence[Column], *, learn: Iterable[int] = ()) -> Array:
        learning, times = set(learn), self.times

        def encoded(index: int, column: Column) -> Array:
            if index in self.categories:
                return self._positions(index, column, index in learning)
            return times[index].read(column) if index in times else numbers(column, gaps=self.gaps)

        return np.column_stack([encoded(*pair) for pair in enumerate(columns)])

    def _positions(self, index: int, column: Column, learn: bool) -> Array:
        categories = self.categories[index]
        places: dict[Any, float] = {category: place for place, category in enumerate(categories)}
        new = [cell for cell in column.distinct() if cell not in places or is_rounded(cell)]
        spellings = _spellings(categories) if new else {}
        for cell in new:
            matches = _matches(cell, spellings)
            if len(matches) > 1:
                raise ValueError(
                    f"{column.label} has lost digits: {column.quoted(cell)}, which may be the "
                    f"category {matches[0]!r} or {matches[1]!r}. Pass it as it was in training"
                )
            if matches:
                places[cell] = places[matches[0]]
            elif index in self.ambiguous and looks_measured(cell):
                raise ValueError(
                    f"{column.label} was text that may be amounts or categories, and "
                    f"{column.quoted(cell)}, which is new. Fit again with it converted to numbers, "
                    "or with a categorical dtype"
                )
            elif learn:
                places[cell] = len(categories)
                categories.append(cell)
            else:
                places[cell] = UNSEEN
        return np.array([np.nan if c is None else places[c] for c in column.cells()], float)

    def decode(self, rows: Array) -> NDArray[Any]:
        """Returns the user's values: floats, or objects if a column has categories or times."""
        if not self.categories and not self.timed:
            return rows
        table = rows.astype(object)
        for index in (*self.categories, *self.times):
            for row, position in enumerate(rows[:, index]):
                table[row, index] = self.value(index, position)
        return table

    def value(self, column: int, value: float) -> Any:
        """Decodes one cell. An unseen category is None."""
        if time := self.times.get(column):
            return time.cell(value)
        if column not in self.categories or np.isnan(value):
            return float(value)
        return None if value == UNSEEN else self.categories[column][int(value)]

    def text(self, column: int, value: float) -> str:
        if np.isnan(value):
            return "missing"
        if time := self.times.get(column):
            return time.text(value)
        return str(self.value(column, value)) if column in self.categories else f"{value:.10g}"


def _sorted(categories: list[Any]) -> list[Any]:
    try:
        return sorted(categories)
    except TypeError:  # Text may stand beside numbers.
        return sorted(categories, key=repr)


def is_rounded(cell: Any) -> bool:
    """Returns whether this is a float that may stand for any of several whole numbers."""
    return isinstance(cell, float) and EXACT_INTEGERS <= abs(cell) < np.inf


def _spelling(cell: Any) -> Any:
    """Gives 1, 1.0 and "1" one key, since a reader guesses a column's type anew for each file."""
    try:
        if not is_time(cell):
            return float(cell)
    except (TypeError, ValueError, OverflowError):
        pass
    text = str(cell).strip()
    return {"true": 1.0, "false": 0.0}.get(text.lower(), text)


def _spellings(categories: list[Any]) -> dict[Any, list[Any]]:
    found: dict[Any, list[Any]] = {}
    for category in categories:
        found.setdefault(_spelling(category), []).append(category)
    return found


def _matches(cell: Any, spellings: dict[Any, list[Any]]) -> list[Any]:
    """Returns the categories that a cell of another type may stand for."""

    def may_be(category: Any) -> bool:
        if isinstance(cell, str) and isinstance(category, str):
            return False  # Text only matches other text exactly, so that "01" and "1" stay apart.
        if not is_rounded(key) or is_rounded(cell) or is_rounded(category):
            return True
        return Decimal(str(cell)) == Decimal(str(category))  # Long codes share their float.

    key = _spelling(cell)
    return list(filter(may_be, spellings.get(key, ())))

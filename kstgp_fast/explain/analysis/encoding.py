"""Turns a table of numbers, categories and missing values into *rows* of floats, and back.

In rows a number keeps the user's units, a category is its position in its column's list, and a
missing value is NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .columns import Array, cells, is_gap_mark, labelled_columns, numbers

UNSEEN = -1.0


@dataclass(frozen=True)
class Encoding:
    """Lists the categories of each categorical column. Any other column holds numbers."""

    categories: dict[int, list[Any]]
    gaps: bool = True  # whether missing values are allowed

    @classmethod
    def fit(cls, table: Any, categorical: Sequence[int]) -> "Encoding":
        columns = labelled_columns(table)
        return cls({index: _sorted(_distinct(*columns[index])) for index in categorical})

    def encode(
        self, table: Any, names: Sequence[str] | None = None, *, learn: bool = False
    ) -> Array:
        """Returns the rows. A new category becomes UNSEEN, or with `learn` joins its list."""
        found = []
        for index, (column, label) in enumerate(labelled_columns(table, names)):
            if index in self.categories:
                found.append(_positions(self.categories[index], column, label, learn))
            else:
                found.append(numbers(column, label, gaps=self.gaps))
        return np.column_stack(found)

    def decode(self, rows: Array) -> NDArray[Any]:
        """Returns the user's values: floats, or objects if any column is categorical."""
        if not self.categories:
            return rows
        table = rows.astype(object)
        for index in self.categories:
            for row, position in enumerate(rows[:, index]):
                table[row, index] = self.value(index, position)
        return table

    def value(self, column: int, value: float) -> Any:
        """Decodes one cell."""
        if column not in self.categories or np.isnan(value):
            return float(value)
        return self.categories[column][int(value)]

    def text(self, column: int, value: float) -> str:
        if np.isnan(value):
            return "missing"
        return str(self.value(column, value)) if column in self.categories else f"{value:.10g}"


def is_categorical(column: Any) -> bool:
    """Returns whether a column has pandas' category dtype, booleans, or text that is no number."""
    if column.dtype.kind == "b" or column.dtype.name == "category":
        return True
    if column.dtype.kind != "O":
        return False
    present = [cell for cell in cells(column) if cell is not None]
    if present and all(isinstance(cell, bool | np.bool_) for cell in present):
        return True
    texts = {cell for cell in present if isinstance(cell, str | bytes)}
    words = {text for text in texts if not is_gap_mark(text)}
    if texts and not words:  # A mark such as "-" means a gap only where it stands among numbers.
        return all(isinstance(cell, str) for cell in present)
    return not all(map(spells_number, words))


def spells_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in str(text)  # Python reads "1_2" as 12.


def _distinct(column: Any, label: str) -> list[Any]:
    try:
        return [cell for cell in dict.fromkeys(cells(column)) if cell is not None]
    except TypeError as error:
        raise TypeError(f"{label} holds something that cannot be a category: {error}") from None


def _sorted(categories: list[Any]) -> list[Any]:
    try:
        return sorted(categories)
    except TypeError:  # Text may stand beside numbers.
        return sorted(categories, key=repr)


def _spelling(cell: Any) -> Any:
    """Gives 1, 1.0 and "1" one key, since pandas guesses a column's type anew for each file."""
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        text = str(cell).strip()
        return {"true": 1.0, "false": 0.0}.get(text.lower(), text)


def _positions(categories: list[Any], column: Any, label: str, learn: bool) -> Array:
    places: dict[Any, float] = {category: place for place, category in enumerate(categories)}
    if new := [cell for cell in _distinct(column, label) if cell not in places]:
        # Text only matches other text exactly, so that "01" and "1" stay apart.
        spellings = {_spelling(category): category for category in categories}
        for cell in new:
            match = spellings.get(_spelling(cell))
            if match is not None and not (isinstance(cell, str) and isinstance(match, str)):
                places[cell] = places[match]
            elif learn:
                places[cell] = len(categories)
                categories.append(cell)
            else:
                places[cell] = UNSEEN
    return np.array([np.nan if cell is None else places[cell] for cell in cells(column)], float)

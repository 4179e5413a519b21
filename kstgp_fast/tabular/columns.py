"""Decides what each column of a table is: numbers, categories or identifiers, and its direction."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..explain.analysis.columns import Array, cells, column_names, labelled_columns
from ..explain.analysis.encoding import Encoding, is_categorical, spells_number

MOST_CATEGORIES = 1000
_LEAST_IDENTIFIERS = 20
_ROWS_PER_LABEL = 5
_WHOLE = re.compile(r"-?\d+(\.0)?")
_LOOKS_NUMERIC = re.compile(r"[-+\u2212$€£<>(\s]*\d[\d.,'\s]*[%$€£)]?\s*")


def warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)


def fit_encoding(table: Any, setting: Any, signs: NDArray[np.int_]) -> Encoding:
    """Finds the categories of the columns that `categorical_features` selects."""
    columns = labelled_columns(table)
    if isinstance(setting, str):
        if setting != "from_dtype":
            raise ValueError(
                "categorical_features must be 'from_dtype', None, or a list of names, positions "
                f"or booleans; got {setting!r}"
            )
        chosen = [i for i, (column, _) in enumerate(columns) if _has_categories(column, signs[i])]
    else:
        chosen = [] if setting is None else _selected(table, setting)
    encoding = Encoding.fit(table, chosen)
    for index in chosen:
        column, label = columns[index]
        if signs[index]:
            raise ValueError(f"monotonic_cst cannot apply to {label}, which is categorical")
        if isinstance(setting, str) and column.dtype.name != "category":
            _warn_of_misread_numbers(encoding.categories[index], column, label)
    return encoding


def _has_categories(column: Any, sign: int) -> bool:
    if is_categorical(column):
        # False comes before True, so a boolean column can have a direction.
        return not (sign and column.dtype.name in ("bool", "boolean"))
    return not sign and _spells_labels(column)


def _spells_labels(column: Any) -> bool:
    """Returns whether a DataFrame's column holds whole numbers as text, as postcodes are held.

    pandas reads such a column as numbers unless it has marks for gaps, so the text was chosen.
    """
    if not hasattr(column, "iloc") or column.dtype.kind != "O":
        return False
    present = [cell for cell in cells(column) if cell is not None]
    if not present or not all(isinstance(c, str) and _WHOLE.fullmatch(c) for c in present):
        return False
    is_padded = any(re.match(r"0\d", text) for text in set(present))
    return is_padded or len(set(present)) <= len(present) / _ROWS_PER_LABEL


def _selected(table: Any, setting: Any) -> list[int]:
    count, given = table.shape[1], np.asarray(setting)
    if given.ndim == 1 and given.dtype.kind == "b":
        if len(given) != count:
            raise ValueError(f"categorical_features needs {count} booleans; got {len(given)}")
        return np.flatnonzero(given).tolist()
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iuUO"):
        raise ValueError(
            f"categorical_features must list names, positions or booleans; got {setting!r}"
        )
    return sorted({_position("categorical_features", table, key) for key in setting})


def _position(argument: str, table: Any, key: Any) -> int:
    names, count = column_names(table), table.shape[1]
    if isinstance(key, int | np.integer) and 0 <= key < count:
        return int(key)
    if not isinstance(key, str):
        raise ValueError(f"{argument} has {key!r}, but X has the columns 0 to {count - 1}")
    if names is None:
        raise ValueError(f"{argument} names the column {key!r}, but X has no column names")
    if key not in names:
        raise ValueError(f"{argument} names the column {key!r}, which X does not have")
    return names.index(key)


def monotonic_signs(table: Any, setting: Any) -> NDArray[np.int_]:
    """Returns 1, -1 or 0 for each column, from `monotonic_cst`."""
    count = table.shape[1]
    # A Series with pandas' default index is a list, and any other has names as its index.
    if isinstance(setting, Mapping) or (
        hasattr(setting, "iloc") and list(setting.index) != list(range(len(setting)))
    ):
        given, names = [0] * count, column_names(table)
        for key, sign in setting.items():
            # A DataFrame that was read without a header has integers as its names.
            given[_position("monotonic_cst", table, str(key) if names else key)] = sign
    else:
        given = [0] * count if setting is None else setting
    if np.shape(given) != (count,):
        raise ValueError(f"monotonic_cst needs a value for each of {count} columns; got {given!r}")
    for sign in given:
        if sign not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst must hold only -1, 0 and 1; got {sign!r}")
    return np.array(given, dtype=int)


def _warn_of_misread_numbers(categories: list[Any], column: Any, label: str) -> None:
    """One stray word, or a decimal comma, makes text of a whole column of measurements."""
    numeric = [cell for cell in categories if _LOOKS_NUMERIC.fullmatch(str(cell))]
    if len(numeric) > max(10, 0.8 * len(categories)):
        for row, cell in enumerate(cells(column)):
            if isinstance(cell, str) and not spells_number(cell):
                return warn(
                    f"{label} is read as categories, since row {row} holds {cell!r}. If it holds "
                    "numbers, convert it; pandas.read_csv has decimal=, thousands= and na_values="
                )


def learned_categories(column: Array, weights: Array, label: str) -> Array:
    """Returns the encoded values of a categorical column that get a value of their own."""
    values, groups = np.unique(column, return_inverse=True)
    present = np.count_nonzero(~np.isnan(column))
    if len(values) >= max(_LEAST_IDENTIFIERS, 0.9 * present):
        warn(
            f"{label} looks like identifiers, with {len(values)} different values in "
            f"{len(column)} rows, so it is ignored; drop it"
        )
        return values[:0]
    if len(values) > MOST_CATEGORIES:
        warn(
            f"{label} has {len(values)} categories, and only the {MOST_CATEGORIES} commonest get a "
            "value of their own. If they are identifiers, drop the column"
        )
    commonest = np.argsort(-np.bincount(groups, weights), kind="stable")[:MOST_CATEGORIES]
    return values[np.sort(commonest)]


def warn_of_row_numbers(column: Array, label: str) -> None:
    """Whole numbers that never repeat and leave few holes were handed out, not measured."""
    count = len(column)
    dense = count >= _LEAST_IDENTIFIERS and column.max() / 2 - column.min() / 2 < count
    if dense and (column == column.round()).all() and len(np.unique(column)) == count:
        warn(
            f"{label} looks like identifiers, since it numbers the rows. It is used as a number; "
            "drop it unless their order matters"
        )

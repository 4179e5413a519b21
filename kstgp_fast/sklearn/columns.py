"""Applies an estimator's settings to a table's columns, and picks the categories to learn."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.columns import Array, Column, column_names
from ..data.encoding import Encoding, is_rounded
from ..data.kinds import Kind, column_kind
from ..data.times import column_time

MOST_CATEGORIES = 1000
_LEAST_IDENTIFIERS = 20
_UNIQUE = 0.9  # A column with a different value in this share of the rows tells them apart.
_COPIES = 5  # A row that stands for this many is a group, and its label is a category.
_MOST_GROUPS = 200  # More weighted rows may be people, if the other columns tell them apart too.


def warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)


def named_categories(table: Any, setting: Any) -> list[int] | None:
    """Returns the columns that `categorical_features` lists, or None if the dtypes decide."""
    if not isinstance(setting, str):
        return [] if setting is None else _selected(table, setting)
    if setting != "from_dtype":
        raise ValueError(
            "categorical_features must be 'from_dtype', None, or a list of names, positions "
            f"or booleans; got {setting!r}"
        )
    return None


def fit_encoding(
    columns: Sequence[Column], counts: Array, named: list[int] | None, signs: NDArray[np.int_]
) -> Encoding:
    """Finds every category of the `named` columns, or of those whose kind is not numbers."""
    if named is None:
        pairs = enumerate(zip(columns, signs, strict=True))
        kinds = {i: column_kind(column, counts, ordered=bool(sign)) for i, (column, sign) in pairs}
    else:
        kinds = dict.fromkeys(named, Kind.CATEGORIES)
    chosen = [index for index, kind in kinds.items() if kind is not Kind.NUMBERS]
    for index in chosen:
        column = columns[index]
        if signs[index]:
            raise ValueError(f"monotonic_cst cannot apply to {column.label}, which is categorical")
        if rounded := next(filter(is_rounded, column.distinct()), None):
            raise ValueError(
                f"{column.label} has codes too long for floats, which may have merged some: "
                f"{column.quoted(rounded)}. Read it as text or as integers"
            )
    ambiguous = frozenset(index for index in chosen if kinds[index] is Kind.EITHER)
    times = ((i, column_time(column)) for i, column in enumerate(columns) if i not in chosen)
    timed = tuple((index, time) for index, time in times if time)
    return replace(Encoding.fit(columns, chosen), ambiguous=ambiguous, timed=timed)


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


def learned_categories(
    column: Column, index: int, rows: Array, counts: Array, repeats: Array, *, is_named: bool
) -> list[int]:
    """Returns the positions of a column's categories that get a value of their own.

    `rows` are the different rows of the table. Each was given `repeats` times, and with the weights
    it counts `counts` times.
    """
    present, label = ~np.isnan(rows[:, index]), column.label
    values, groups = np.unique(rows[present, index], return_inverse=True)
    totals = np.bincount(groups, counts[present]).astype(np.float64)
    is_unique = len(values) >= max(_LEAST_IDENTIFIERS, _UNIQUE * present.sum())
    if (
        is_unique
        and not is_named
        and not _are_groups(column, np.delete(rows[present], index, 1), totals, repeats[present])
    ):
        warn(
            f"{label} looks like identifiers, with {len(values)} different values in "
            f"{len(rows)} different rows, so it is ignored; drop it, or name it in "
            "categorical_features"
        )
        return []
    if len(values) > MOST_CATEGORIES:
        warn(
            f"{label} has {len(values)} categories, and only the {MOST_CATEGORIES} commonest get a "
            "value of their own. If they are identifiers, drop the column"
        )
    commonest = np.argsort(-totals, kind="stable")[:MOST_CATEGORIES]
    return [int(value) for value in values[np.sort(commonest)]]


def _are_groups(column: Column, others: Array, totals: Array, repeats: Array) -> bool:
    """Returns whether labels of one row each are categories, whose rows were equal or counted.

    A survey also gives each person a large weight, but has many people whose answers differ.
    """
    if not others.size:
        return _mostly_reach(totals, 2)
    if not _mostly_reach(totals, _COPIES):
        return False
    if len(totals) <= _MOST_GROUPS or _mostly_reach(repeats, _COPIES):
        return True
    if len(np.unique(np.nan_to_num(others, nan=np.inf), axis=0)) < _UNIQUE * len(others):
        return True
    if (totals != totals.round()).any():  # Such weights count no rows.
        return False
    raise ValueError(
        f"{column.label} has another label in nearly every weighted row, so it may hold "
        f"identifiers or groups: {column.quoted(column.distinct()[0])}. Drop it, or name it in "
        "categorical_features"
    )


def _mostly_reach(counts: Array, least: int) -> bool:
    return bool(counts[counts >= least].sum() > counts.sum() / 2)


def warn_of_row_numbers(column: Array, label: str) -> None:
    """Whole numbers that never repeat and leave few holes were handed out, not measured."""
    count = len(column)
    dense = count >= _LEAST_IDENTIFIERS and column.max() / 2 - column.min() / 2 < count
    if dense and (column == column.round()).all() and len(np.unique(column)) == count:
        warn(
            f"{label} looks like identifiers, since it numbers the rows. It counts as a number; "
            "drop it unless their order matters"
        )

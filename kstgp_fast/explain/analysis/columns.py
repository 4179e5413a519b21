"""Reads a table's column names, and its cells with errors that name the column."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
_GAP_MARKS = frozenset({"", "?", ".", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"})
_MOST_SPARSE_CELLS = 1 << 28


def column_names(table: Any) -> list[str] | None:
    """Returns a DataFrame's column names, or None for an array."""
    return [str(name) for name in table.columns] if hasattr(table, "columns") else None


def checked_names(
    kind: str, names: Sequence[Any], count: int, owner: str = "the model"
) -> list[str]:
    texts = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(texts) != count:
        raise ValueError(f"{owner} needs {count} {kind}; got {len(texts)}")
    if len(set(texts)) != count:
        repeated = next(text for text, times in Counter(texts).items() if times > 1)
        raise ValueError(f"the {kind} must differ; got {repeated!r} more than once")
    return texts


def dense(table: Any) -> Any:
    """Turns a SciPy sparse matrix into an array, and returns any other table as it is."""
    if not hasattr(table, "toarray"):
        return table
    if math.prod(table.shape) > _MOST_SPARSE_CELLS:
        raise ValueError(
            f"a sparse matrix of shape {table.shape} is too large, since every cell is used; "
            "select fewer columns, or pass categories as they are instead of one-hot encoded"
        )
    return table.toarray()


def cell_array(table: Any) -> NDArray[Any]:
    """Returns an array in which numbers that stand beside text stay numbers."""
    array = np.asarray(table)
    return np.asarray(table, dtype=object) if array.dtype.kind in "US" else array


def labelled_columns(table: Any, names: Sequence[str] | None = None) -> list[tuple[Any, str]]:
    """Returns each column of a two-dimensional table, with its name for messages."""
    if hasattr(table, "iloc"):
        names = column_names(table)
        columns = [table.iloc[:, index] for index in range(table.shape[1])]
    else:
        columns = list(cell_array(table).T)
    if not names or len(names) != len(columns):
        return [(column, f"column {index}") for index, column in enumerate(columns)]
    return [(column, f"column {name!r}") for column, name in zip(columns, names, strict=True)]


def check_columns(table: Any, names: Sequence[str] | None = None) -> None:
    """Raises for the first column that holds anything but finite numbers.

    What is not a two-dimensional table at all is left to the caller's checks.
    """
    if not hasattr(table, "iloc"):
        table = cell_array(table)
        if table.dtype.kind in "fiub" and np.isfinite(table).all():
            return
    if table.ndim == 2:
        for column, label in labelled_columns(table, names):
            numbers(column, label, gaps=False)


def cells(column: Any) -> list[Any]:
    """Returns a column as Python objects, with None for each missing value."""
    if hasattr(column, "isna"):
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [None if missing else cell for cell, missing in pairs]
    # pandas' own NA and NaT survive in an array of objects, and NA refuses to be compared.
    return [
        None if type(cell).__name__ == "NAType" or cell != cell else cell
        for cell in column.tolist()
    ]


def is_gap_mark(cell: Any) -> bool:
    """Returns whether this is text that files put among numbers in place of a missing one."""
    return isinstance(cell, str) and cell.strip().lower() in _GAP_MARKS


def numbers(column: Any, label: str, *, gaps: bool) -> Array:
    """Reads a column of finite numbers. With `gaps`, a missing value is allowed and becomes NaN."""
    if column.dtype.kind in "mM":
        raise ValueError(f"{label} holds dates or durations; convert them to numbers")
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {label} holds complex numbers")
    values = np.asarray(column)
    if values.dtype.kind not in "fiub":
        values = np.array([_number(cell, label, row) for row, cell in enumerate(cells(column))])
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
    try:
        return np.nan if cell is None or is_gap_mark(cell) else float(cell)
    except ValueError:
        raise ValueError(
            f"{label} is not numeric: row {row} holds {cell!r}; encode it as numbers or drop it"
        ) from None
    except TypeError as error:
        raise TypeError(f"{label} is not numeric: row {row} holds {cell!r} ({error})") from None

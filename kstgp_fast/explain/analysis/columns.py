"""Reads a table's column names, and checks its cells with errors that name the column."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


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


def check_columns(table: Any, names: Sequence[str] | None = None) -> None:
    """Raises for the first column that holds anything but finite numbers.

    What is not a two-dimensional table at all is left to the caller's checks.
    """
    if hasattr(table, "iloc") and table.ndim == 2:
        names = column_names(table)
        columns = [table.iloc[:, index] for index in range(table.shape[1])]
    else:
        array = np.asarray(table)
        if array.ndim != 2 or (array.dtype.kind in "fiub" and np.isfinite(array).all()):
            return
        columns = list(array.T)
    for index, column in enumerate(columns):
        label = repr(names[index]) if names and len(names) == len(columns) else str(index)
        _check_column(column, f"column {label}")


def _check_column(column: Any, label: str) -> None:
    if column.dtype.kind in "mM":
        raise ValueError(f"{label} holds dates or durations; convert them to numbers")
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {label} holds complex numbers")
    if hasattr(column, "isna"):  # float() refuses pandas' own NA.
        _check_present(np.asarray(column.isna()), label)
    cells = np.asarray(column)
    if cells.dtype.kind not in "fiub":
        cells = np.array([_number(cell, label, row) for row, cell in enumerate(cells.tolist())])
    _check_present(np.isnan(cells), label)
    if np.isinf(cells).any():
        raise ValueError(f"{label} holds infinity, first in row {np.isinf(cells).argmax()}")


def _check_present(missing: NDArray[np.bool_], label: str) -> None:
    if missing.any():
        raise ValueError(
            f"{label} has missing values (NaN) in {missing.sum()} of {len(missing)} rows, first in "
            f"row {missing.argmax()}; fill them in or drop those rows"
        )


def _number(cell: Any, label: str, row: int) -> float:
    try:
        return np.nan if cell is None else float(cell)
    except ValueError:
        raise ValueError(
            f"{label} is not numeric: row {row} holds {cell!r}; encode it as numbers or drop it"
        ) from None
    except TypeError as error:
        raise TypeError(f"{label} is not numeric: row {row} holds {cell!r} ({error})") from None

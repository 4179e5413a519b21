"""Takes any table apart into columns. No other module knows pandas, polars or Arrow."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.extras import require

Array = NDArray[np.float64]
EXACT_INTEGERS = 2**53  # From here on, neighbouring whole numbers share one float64.
_MOST_SPARSE_CELLS = 1 << 28


@dataclass(frozen=True)
class Column:
    values: NDArray[Any]  # of a numeric or boolean dtype, or else objects with None for a gap
    label: str  # its name in messages
    in_frame: bool = False  # whether it has a dtype of its own, which an array's column lacks
    has_category_dtype: bool = False

    def cells(self) -> list[Any]:
        """Returns Python objects, with None for each missing value."""
        return [None if cell != cell else cell for cell in self.values.tolist()]

    def distinct(self) -> list[Any]:
        """Returns the different cells that are not missing, in the order of the rows."""
        try:
            return [cell for cell in dict.fromkeys(self.cells()) if cell is not None]
        except TypeError as error:
            raise TypeError(
                f"{self.label} holds something that cannot be a category: {error}"
            ) from None

    def quoted(self, cell: Any) -> str:
        """Says where a cell is, for a message."""
        return f"row {self.cells().index(cell)} holds {cell!r}"


def _narwhals() -> ModuleType:
    require("reading a data frame", "narwhals")
    import narwhals

    return narwhals


def _frame(table: Any) -> Any:
    """Returns narwhals' view of a data frame, or None for anything else."""
    if not hasattr(type(table), "columns"):
        return None
    nw = _narwhals()
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"a {type(table).__name__} holds no rows yet; collect it first")
    if isinstance(frame, nw.DataFrame):
        return frame
    is_arrow = hasattr(table, "__arrow_c_stream__")  # such as a RecordBatch
    return nw.from_arrow(table, backend="pyarrow") if is_arrow else None


def is_frame(table: Any) -> bool:
    return _frame(table) is not None


def column_names(table: Any) -> list[str] | None:
    """Returns a data frame's column names, or None for an array."""
    frame = _frame(table)
    return None if frame is None else [str(name) for name in frame.columns]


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


def as_table(table: Any) -> Any:
    """Returns a data frame as it is, and anything else as a dense array that loses no cell."""
    if isinstance(table, np.ma.MaskedArray) and np.ma.is_masked(table):
        return np.where(table.mask, np.array(None), table.data.astype(object))
    if isinstance(table, np.ndarray) and table.dtype.kind not in "US":
        return np.asarray(table)
    if (frame := _frame(table)) is not None:
        return frame.to_native()
    if hasattr(table, "toarray"):
        if math.prod(table.shape) > _MOST_SPARSE_CELLS:
            raise ValueError(
                f"a sparse matrix of shape {table.shape} is too large, since every cell is used; "
                "select fewer columns, or pass categories as they are instead of one-hot encoded"
            )
        return table.toarray()
    # NumPy makes text of numbers that stand beside text, and rounds long codes beside floats.
    array = np.asarray(table)
    is_rounded = array.dtype.kind == "f" and (abs(array) >= EXACT_INTEGERS).any()
    return np.asarray(table, dtype=object) if array.dtype.kind in "US" or is_rounded else array


def read_columns(table: Any, names: Sequence[str] | None = None) -> list[Column]:
    """Returns the columns of a two-dimensional table. `names` serve if it has none of its own."""
    if (frame := _frame(table)) is not None:
        return [_frame_column(frame.get_column(name), str(name)) for name in frame.columns]
    array = as_table(table)
    keys = names if names and len(names) == array.shape[1] else range(array.shape[1])
    pairs = zip(array.T, keys, strict=True)
    return [Column(array_values(values), f"column {key!r}") for values, key in pairs]


def array_values(values: NDArray[Any]) -> NDArray[Any]:
    """Returns a one-dimensional array in the form of a Column's values."""
    if values.dtype.kind in "fiub":
        return values
    # pandas' own NA and NaT survive in an array of objects, and NA refuses to be compared.
    cells = (None if type(cell).__name__ == "NAType" or cell != cell else cell for cell in values)
    return np.fromiter(cells, object, len(values))


def _frame_column(series: Any, name: str) -> Column:
    nw, dtype, missing = _narwhals(), series.dtype, series.is_null().to_numpy()
    # Whole numbers with gaps would come as floats, which round long codes.
    is_whole = dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128))
    if dtype.is_float() or (is_whole and not missing.any()):
        values = series.to_numpy()
    else:
        values = np.fromiter(series.to_list(), object, len(series))
        values[missing] = None
    return Column(values, f"column {name!r}", True, dtype in (nw.Categorical, nw.Enum))


def select_columns(table: Any, positions: list[int]) -> Any:
    return _frame(table)[:, positions].to_native()


def empty_frame(table: Any) -> Any:
    """Returns a data frame's columns without its rows, or None for an array."""
    frame = _frame(table)
    return None if frame is None else frame.head(0).to_native()


def frame_like(template: Any, cells: NDArray[Any], categorical: Container[int]) -> Any:
    """Returns a frame of the template's kind. Categorical columns keep their dtype."""
    nw, frame = _narwhals(), _frame(template)
    if frame.implementation.is_pandas_like():  # It has dtypes that narwhals cannot name.
        table = type(template)(cells, columns=template.columns)
        for index, dtype in enumerate(template.dtypes):
            kind = dtype if index in categorical else float
            table.isetitem(index, table.iloc[:, index].astype(kind))
        return table
    schema = {
        name: dtype if index in categorical else nw.Float64
        for index, (name, dtype) in enumerate(frame.schema.items())
    }
    columns = {
        name: Column(values, name).cells() for name, values in zip(schema, cells.T, strict=True)
    }
    return nw.from_dict(columns, schema, backend=frame.implementation).to_native()

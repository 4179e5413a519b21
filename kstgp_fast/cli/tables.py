"""Loads the demo's data: a table that scikit-learn ships, or the paper's banknotes."""

import csv
import http.client
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BANKNOTE_FEATURES = ["variance", "skewness", "kurtosis", "entropy"]
_BANKNOTE_PAGE = "https://archive.ics.uci.edu/ml/datasets/banknote+authentication"
_OPENML_ID = 1462
_WINE_FEATURES = ["alcohol", "flavanoids", "color_intensity", "proline"]
_CLASS_HEADERS = ("class", "label", "target")
_INDEX_HEADER = re.compile(r"|#|index|no\.?|row|(.*[ _.-])?id", re.I)
_COLUMNS = 5
_LEAST_PER_CLASS = 5
_SNIFFED_LINES = 40

Line = tuple[int, list[str]]  # its number in the file, and its cells


class Dataset(NamedTuple):
    title: str
    names: list[str]
    features: NDArray[np.float64]
    labels: NDArray[np.str_]


def load(source: str | None) -> Dataset:
    if source is None:
        return _wines()
    return _fetch_banknotes() if source == "banknote" else read_banknotes(Path(source).expanduser())


def _wines() -> Dataset:
    """Loads a table like the banknotes, with four features that tell two classes apart."""
    from sklearn.datasets import load_wine

    table = load_wine()
    columns = [table.feature_names.index(name) for name in _WINE_FEATURES]
    labels = np.where(table.target == 0, "cultivar 1", "other")
    return Dataset("wine recognition", _WINE_FEATURES, table.data[:, columns], labels)


def _fetch_banknotes() -> Dataset:
    from sklearn.datasets import fetch_openml

    try:
        # This parser needs no pandas.
        table = fetch_openml(data_id=_OPENML_ID, as_frame=False, parser="liac-arff", n_retries=1)
    except (OSError, ValueError, EOFError, http.client.HTTPException) as error:
        raise OSError(
            f"could not fetch the banknote data from OpenML ({error}). Download it from "
            f"{_BANKNOTE_PAGE} and pass the file: kstgp-fast demo --data PATH"
        ) from error
    labels = np.unique(table.target, return_inverse=True)[1].astype(str)  # OpenML counts from 1.
    return Dataset("banknote authentication", BANKNOTE_FEATURES, table.data, labels)


def read_banknotes(path: Path) -> Dataset:
    """Reads four columns of numbers and one of two classes, with or without a header."""
    try:
        return _parse(path.name, path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path}: no such file; --data takes a path or 'banknote'"
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; unpack it, or save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(title: str, text: str) -> Dataset:
    names, rows = _names_and_rows(_lines(text))
    for number, cells in rows:
        if len(cells) != len(names):
            raise ValueError(
                f"line {number} has {len(cells)} values, but {len(names)} are expected"
            )
    *columns, label = _chosen_columns(names, [cells[0] for _, cells in rows])
    comma = _has_decimal_commas(rows, columns)
    features = [
        [_feature(cells[i], comma, f"line {number}, column {names[i]!r}") for i in columns]
        for number, cells in rows
    ]
    labels = _labels(rows, label, names[label])
    return Dataset(title, [names[i] for i in columns], np.array(features), labels)


def _lines(text: str) -> list[Line]:
    """Cuts the lines that hold anything into cells, in the dialect of the last ones."""
    filled = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"\x1a')]
    if not filled:
        raise ValueError("the file is empty")
    numeric = [line for _, line in filled if len(re.findall(r"\d+", line)) >= _COLUMNS - 2]
    sample = re.sub(" +", " ", "\n".join(map(str.strip, numeric[-_SNIFFED_LINES:])))
    sniffer = csv.Sniffer()
    # A comma may be a decimal mark, and a space may only pad another separator.
    sniffer.preferred = list("\t;| ," if re.search(r"\d [-+]?\d", sample) else "\t;|, ")
    try:
        separator = sniffer.sniff(sample.replace('"', ""), "".join(sniffer.preferred)).delimiter
    except csv.Error:
        raise ValueError(
            "found no rows of numbers with one separator throughout, such as a comma or a tab"
        ) from None
    lines = []
    for number, line in filled:
        (cells,) = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
        while len(cells) > _COLUMNS and not cells[-1].strip():
            cells.pop()
        lines.append((number, [cell.strip() for cell in cells]))
    return lines


def _names_and_rows(lines: list[Line]) -> tuple[list[str], list[Line]]:
    """Finds the first row. The line above it may be a header, and the others titles or comments."""

    def numbers(cells: list[str]) -> int:
        is_pandas_header = cells[-_COLUMNS:] == list("01234")
        return 0 if is_pandas_header else sum(not math.isnan(_number(cell)) for cell in cells)

    start = next((i for i, (_, cells) in enumerate(lines) if numbers(cells) > 2), None)
    if start is None:
        raise ValueError("no line holds the numbers of a row")
    above, rows = lines[:start], lines[start:]
    width = statistics.mode(len(cells) for _, cells in rows)
    names = _header(above[-1][1], rows, width) if above and not numbers(above[-1][1]) else None
    for number, cells in above[: -1 if names else None]:
        # Pieces of a header must not pass for titles.
        is_wide = sum(map(bool, cells)) >= (width if names else 2) and cells[0] != "#"
        if is_wide or (names and names[0].endswith('"')):
            raise ValueError(
                f"line {number} is no title or row, and a header has {width} names on one line"
            )
    # Only the paper's own file has no header, so words above the table may mean other columns.
    words = re.findall(r"\w+", " ".join(cell for _, cells in above for cell in cells))
    if names is None and len(words) < len(BANKNOTE_FEATURES) and width - _COLUMNS in (0, 1):
        names = [*[""] * (width - _COLUMNS), *BANKNOTE_FEATURES, "class"]
    return [name or f"column {i + 1}" for i, name in enumerate(names or [""] * width)], rows


def _header(cells: list[str], rows: list[Line], width: int) -> list[str] | None:
    if len(cells) == width + 1 and cells[0] == "#" and cells[-1].lower() in _CLASS_HEADERS:
        return cells[1:]  # NumPy writes it as a comment, by default with spaces.
    if len(cells) == width - 1 >= _COLUMNS and all(row[0].isdecimal() for _, row in rows):
        return ["", *cells]  # R writes no name above its row numbers.
    if len(cells) == width and all(cells[1:]):
        return [cells[0].removeprefix("# "), *cells[1:]]
    return None


def _chosen_columns(names: list[str], first_column: list[str]) -> list[int]:
    """Returns the places of the four features, and then of the class."""
    lowered = [name.lower().replace("curtosis", "kurtosis") for name in names]
    if len(set(names)) < len(names):
        raise ValueError(f"the header repeats a name: {', '.join(names)}")
    values = [_number(cell) for cell in first_column]
    is_distinct = len(set(first_column)) == len(first_column) >= 2 * _LEAST_PER_CLASS
    is_index = is_distinct and not any(value % 1 > 0 for value in values)
    if len(names) == _COLUMNS and is_index:
        counts = values == sorted(values) or max(values) - min(values) == len(values) - 1
        if counts or _INDEX_HEADER.fullmatch(names[0]):
            raise ValueError("the first column holds row numbers or ids, which leaves 3 features")
    # A first column without a name must be an index, or the names may be shifted by one.
    if {*BANKNOTE_FEATURES, "class"} <= {*lowered} and (is_index or names[0] != "column 1"):
        return [lowered.index(name) for name in (*BANKNOTE_FEATURES, "class")]
    columns = list(range(is_index and len(names) > _COLUMNS, len(names)))
    if len(columns) != _COLUMNS:
        raise ValueError(
            f"expected {_COLUMNS} columns ({', '.join(BANKNOTE_FEATURES)}, class); got {len(names)}"
        )
    # "y" names a class, unless it is a coordinate beside "x".
    headers = _CLASS_HEADERS if "x" in lowered else (*_CLASS_HEADERS, "y")
    label = next((lowered.index(name) for name in headers if name in lowered), columns[-1])
    return [*(index for index in columns if index != label), label]


def _number(cell: str) -> float:
    """Parses a cell, and returns NaN if it is not a number."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _has_decimal_commas(lines: list[Line], columns: list[int]) -> bool:
    """Returns whether no number has a point and some comma cannot be a thousands separator."""
    cells = [cells[index] for _, cells in lines for index in columns]
    return not any("." in cell for cell in cells) and any(
        "," in cell and not re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", cell) for cell in cells
    )


def _feature(cell: str, decimal_comma: bool, place: str) -> float:
    if not cell:
        raise ValueError(f"{place}: the value is missing")
    if not math.isfinite(value := _number(cell)):
        raise ValueError(f"{place}: {cell!r} is not a finite number")
    if "," in cell and not decimal_comma:
        raise ValueError(
            f"{place}: the comma in {cell!r} is ambiguous; write every number with a decimal point "
            "and no thousands separator"
        )
    return value


def _labels(lines: list[Line], column: int, name: str) -> NDArray[np.str_]:
    labels = []
    for number, cells in lines:
        cell = cells[column]
        if cell.lower() in ("", "na", "n/a", "nan", "null", "?"):
            raise ValueError(f"line {number}, column {name!r}: the class is missing")
        labels.append(cell if math.isnan(_number(cell)) else f"{_number(cell):g}")
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) != 2:
        shown = ", ".join(classes[:5]) + (", ..." if len(classes) > 5 else "")
        alone = len(classes) == 3 and labels.count(labels[0]) == 1
        hint = f"; if line {lines[0][0]} is a header, name its columns in words" if alone else ""
        raise ValueError(f"column {name!r} must hold 2 classes; got {len(classes)} ({shown}){hint}")
    if counts.min() < _LEAST_PER_CLASS:
        raise ValueError(
            f"each class needs {_LEAST_PER_CLASS} rows; class {classes[counts.argmin()]} has "
            f"{counts.min()}"
        )
    return np.array(labels)

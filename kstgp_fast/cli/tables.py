"""The demo's data: a table that scikit-learn ships, or the paper's banknotes."""

import csv
import http.client
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BANKNOTE_FEATURES = ["variance", "skewness", "kurtosis", "entropy"]
_BANKNOTE_PAGE = "https://archive.ics.uci.edu/ml/datasets/banknote+authentication"
_OPENML_ID = 1462
_WINE_FEATURES = ["alcohol", "flavanoids", "color_intensity", "proline"]
_CLASS_HEADERS = {"class", "label", "target", "y"}
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # Not a spreadsheet's error cell.
_COLUMNS = 5
_LEAST_PER_CLASS = 5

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
    """Like the banknotes: four features, and two classes that they can tell apart."""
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
    """Four columns of numbers and one of two classes, with or without a header."""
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
    separator, lines = _split(text)
    names, lines = _take_header(lines)
    for number, cells in lines:
        if len(cells) != len(names):
            raise ValueError(
                f"line {number} has {len(cells)} values, but {len(names)} are expected"
            )
    kept = _table_columns(names)
    names = [names[index] for index in kept]
    lines = [(number, [cells[index] for index in kept]) for number, cells in lines]
    if len(names) != _COLUMNS:
        raise ValueError(
            f"expected {_COLUMNS} columns ({', '.join(BANKNOTE_FEATURES)}, class); got {len(names)}"
        )
    names = [name or f"column {index + 1}" for index, name in enumerate(names)]
    if len(set(names)) < len(names):
        raise ValueError(f"the header repeats a name: {', '.join(names)}")
    label = max(
        (i for i, n in enumerate(names) if n.lower() in _CLASS_HEADERS), default=_COLUMNS - 1
    )
    columns = [index for index in range(_COLUMNS) if index != label]
    comma = separator != "," and _has_decimal_commas(lines, columns)
    features = [
        [_feature(cells[i], comma, f"line {number}, column {names[i]!r}") for i in columns]
        for number, cells in lines
    ]
    labels = _labels(lines, label, names[label])
    return Dataset(title, [names[i] for i in columns], np.array(features), labels)


def _table_columns(names: list[str]) -> list[int]:
    """The paper's columns where the header names them all; otherwise all but a row index."""
    plain = [name.lower().replace("curtosis", "kurtosis") for name in names]
    wanted = [*BANKNOTE_FEATURES, "class"]
    if all(plain.count(name) == 1 for name in wanted):
        return [plain.index(name) for name in wanted]
    indexed = len(names) == _COLUMNS + 1 and names[0] in ("", "Unnamed: 0")  # by pandas or R
    return list(range(indexed, len(names)))


def _split(text: str) -> tuple[str, list[Line]]:
    """The separator and the lines of the table, without blank rows, comments and titles."""
    numbered = [
        (number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip(' \t,;|"\x1a') and not _COMMENT.match(line)
    ]
    if not numbered:
        raise ValueError("the file is empty")
    # The comma comes late because it is also a decimal mark, and the space pads any separator.
    for separator in "\t;|, ":
        lines = [(number, _cells(line, separator)) for number, line in numbered]
        if 2 * sum(len(cells) > 1 for _, cells in lines) >= len(lines) and (
            separator != "," or not _is_spaced([line for _, line in numbered])
        ):
            break
    while lines and _is_title(lines[0][1]):
        del lines[0]
    if not lines:
        raise ValueError("no line has several values, separated by , ; | tabs or spaces")
    return separator, lines


def _is_spaced(lines: list[str]) -> bool:
    """Whether spaces alone part the numbers of most lines."""
    return 2 * sum(len(re.findall(r"\d +[-+]?\d", line)) >= 3 for line in lines) > len(lines)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    cells = [
        c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    while len(cells) > _COLUMNS and not cells[-1]:
        cells.pop()
    return cells


def _is_title(cells: list[str]) -> bool:
    return sum(map(bool, cells)) <= 2 and math.isnan(_number(cells[0]))


def _take_header(lines: list[Line]) -> tuple[list[str], list[Line]]:
    first = lines[0][1]
    numbered_by_pandas = [cell for cell in first if cell] == list("01234")
    if numbered_by_pandas:
        names = ["", *BANKNOTE_FEATURES, "class"][-len(first) :]
    elif all(math.isnan(_number(cell)) for cell in first):
        names = first
    else:
        widths = [len(cells) for _, cells in lines]
        width = max(set(widths), key=widths.count)
        return [*BANKNOTE_FEATURES, "class"] if width == _COLUMNS else ["?"] * width, lines
    if len(lines) == 1:
        raise ValueError("the file has a header but no rows")
    return names, lines[1:]


def _number(cell: str) -> float:
    """NaN for what is no number."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _has_decimal_commas(lines: list[Line], columns: list[int]) -> bool:
    """Whether no number has a point, and some comma cannot be a thousands separator."""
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
        raise ValueError(f"column {name!r} must hold 2 classes; got {len(classes)} ({shown})")
    if counts.min() < _LEAST_PER_CLASS:
        raise ValueError(
            f"each class needs {_LEAST_PER_CLASS} rows; class {classes[counts.argmin()]} has "
            f"{counts.min()}"
        )
    return np.array(labels)

"""Loads the demo's data: a table that scikit-learn ships, or the paper's banknotes."""

import csv
import http.client
import math
import re
from collections import Counter
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BANKNOTE_FEATURES = ["variance", "skewness", "kurtosis", "entropy"]
_BANKNOTE_PAGE = "https://archive.ics.uci.edu/ml/datasets/banknote+authentication"
_OPENML_ID = 1462
_WINE_FEATURES = ["alcohol", "flavanoids", "color_intensity", "proline"]
_CLASS_HEADERS = {"class", "label", "target"}
_INDEX_HEADER = re.compile(
    r"|#|unnamed: 0|index|no\.?|nr\.?|row[ _]?(n\w*|id)?|(.*[ _.-])?id", re.I
)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # Not a spreadsheet's error cell.
_OPEN_QUOTE = re.compile(r'(^|[,;|\s])"[^"]*$')
_COLUMNS = 5
_LEAST_PER_CLASS = 5

Line = tuple[int, list[str]]  # its number in the file, and its cells
Text = tuple[int, str]  # a line that is not yet cut into cells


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
    separator, above, lines = _split(text)
    names, lines = _take_header(separator, above, lines)
    for number, cells in lines:
        if len(cells) != len(names):
            raise ValueError(
                f"line {number} has {len(cells)} values, but {len(names)} are expected"
            )
    kept = _table_columns(names, lines)
    names = [names[index] for index in kept]
    lines = [(number, [cells[index] for index in kept]) for number, cells in lines]
    if len(names) != _COLUMNS:
        raise ValueError(
            f"expected {_COLUMNS} columns ({', '.join(BANKNOTE_FEATURES)}, class); got {len(names)}"
        )
    # Only the paper's own file has no header, so words above the table may mean other columns.
    words = re.findall(r"\w+", " ".join(line for _, line in above))
    if not any(names) and len(words) < len(BANKNOTE_FEATURES):
        names = [*BANKNOTE_FEATURES, "class"]
    names = [name or f"column {index + 1}" for index, name in enumerate(names)]
    if len(set(names)) < len(names):
        raise ValueError(f"the header repeats a name: {', '.join(names)}")
    label = _class_column(names, lines)
    columns = [index for index in range(_COLUMNS) if index != label]
    comma = separator != "," and _has_decimal_commas(lines, columns)
    features = [
        [_feature(cells[i], comma, f"line {number}, column {names[i]!r}") for i in columns]
        for number, cells in lines
    ]
    labels = _labels(lines, label, names[label])
    return Dataset(title, [names[i] for i in columns], np.array(features), labels)


def _table_columns(names: list[str], lines: list[Line]) -> list[int]:
    """Returns the paper's columns if the header names them all, or else all but a row index."""
    lowered = [name.lower().replace("curtosis", "kurtosis") for name in names]
    wanted = [*BANKNOTE_FEATURES, "class"]
    if all(lowered.count(name) == 1 for name in wanted):
        return [lowered.index(name) for name in wanted]
    indexed = _starts_with_index(names, lines)
    if indexed and len(names) <= _COLUMNS:
        raise ValueError(
            f"the first column holds row numbers or ids, which leaves {len(names) - 1} columns; "
            "expected 4 features and a class"
        )
    return list(range(indexed, len(names)))


def _starts_with_index(names: list[str], lines: list[Line]) -> bool:
    values = [cells[0] for _, cells in lines]
    distinct = len(set(values)) == len(values)
    if any(names) and _INDEX_HEADER.fullmatch(names[0]):
        # A table with no column to spare may have a feature of such a name, or of none.
        fractions = any(_number(value) % 1 > 0 for value in values)
        return len(names) > _COLUMNS or (distinct and not fractions)
    if not distinct or len(values) < 2 * _LEAST_PER_CLASS or not all(map(str.isdecimal, values)):
        return False
    consecutive = max(map(int, values)) - min(map(int, values)) == len(values) - 1
    return consecutive or (not any(names) and _counts_up(values))


def _counts_up(cells: list[str]) -> bool:
    """Returns whether the cells are whole numbers, each above the one before."""
    return all(map(str.isdecimal, cells)) and all(int(a) < int(b) for a, b in pairwise(cells))


def _class_column(names: list[str], lines: list[Line]) -> int:
    """Returns the column that is named as the class, or else the last."""
    lowered, last = [name.lower() for name in names], len(names) - 1
    if named := [index for index, name in enumerate(lowered) if name in _CLASS_HEADERS]:
        return named[-1]
    if "y" not in lowered:
        return last
    # "y" names a class, but also a coordinate.
    y = lowered.index("y")
    binary = {index for index in (y, last) if len({cells[index] for _, cells in lines}) == 2}
    return last if last in binary and (y not in binary or "x" in lowered) else y


def _split(text: str) -> tuple[str, list[Text], list[Line]]:
    """Returns the separator, the comments and titles above the table, and the table's lines."""
    filled = [pair for pair in enumerate(text.split("\n"), 1) if pair[1].strip(' \t,;|"\x1a')]
    numbered = [(number, line) for number, line in filled if not _COMMENT.match(line)]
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
    return separator, [(number, line) for number, line in filled if number < lines[0][0]], lines


def _is_spaced(lines: list[str]) -> bool:
    """Returns whether spaces alone separate the numbers of most lines."""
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


def _take_header(
    separator: str, above: list[Text], lines: list[Line]
) -> tuple[list[str], list[Line]]:
    """Returns the columns' names, which are empty where the file gives none, and the rows."""
    ((width, _),) = Counter(len(cells) for _, cells in reversed(lines)).most_common(1)
    _refuse_wrapped_header(separator, above, lines, width)
    first, rows = lines[0][1], lines[1:]
    if _is_words(first) or _is_header_with_numbers(lines):
        if not rows:
            raise ValueError("the file has a header but no rows")
        # R writes no name above its row numbers.
        if len(first) == width - 1 == _COLUMNS and _counts_up([cells[0] for _, cells in rows]):
            return ["", *first], rows
        return first, rows
    for _, line in reversed(above):  # numpy writes its header as a comment.
        for cells in (_cells(line.lstrip("# "), separator), _cells(line, separator)):
            # With spaces between the values, a sentence of the right length would pass too.
            is_prose = separator == " " and _CLASS_HEADERS.isdisjoint(map(str.lower, cells))
            if len(cells) == width and all(cells[1:]) and _is_words(cells) and not is_prose:
                return cells, lines
    return [""] * width, lines


def _is_words(cells: list[str]) -> bool:
    return all(math.isnan(_number(cell)) for cell in cells)


def _refuse_wrapped_header(
    separator: str, above: list[Text], lines: list[Line], width: int
) -> None:
    """Raises for a header that runs over several lines, whose pieces would pass for titles."""
    wordy = list(takewhile(lambda line: _is_words(line[1]), lines))
    pieces = [(number, _cells(line.lstrip("# "), separator)) for number, line in above] + wordy
    counts = [sum(map(bool, cells)) for _, cells in pieces]
    # A quoted name has a line break in it, or short lines add up to a name for each column.
    broken = [number for number, line in above if line.count('"') % 2 and _OPEN_QUOTE.search(line)]
    short = separator != " " and all(count < _COLUMNS for count in counts)
    if broken or len(wordy) > 1 or (short and sum(counts) == width > len(counts) > 1):
        start = broken[0] if broken else pieces[0][0]
        raise ValueError(f"line {start}: the header runs over several lines; put it on one")


def _is_header_with_numbers(lines: list[Line]) -> bool:
    """Returns whether the first line names its columns with numbers, such as 0, 1, 2 or years."""
    (number, first), rows = lines[0], [cells for _, cells in lines[1:]]
    classes = {cells[-1] for cells in rows}
    if len(first) < _COLUMNS or len(classes) < 2:
        return [cell for cell in first if cell] == list("01234")
    counts_up = _counts_up(first[-_COLUMNS:-1])
    if first[-1] not in classes:
        return counts_up or first[-1].lower() in _CLASS_HEADERS
    if counts_up and not any(all(map(str.isdecimal, cells[-_COLUMNS:-1])) for cells in rows):
        raise ValueError(
            f"line {number} may be a header of numbers or a row; put a header of words in its "
            "place or above it"
        )
    return False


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

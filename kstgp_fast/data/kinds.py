"""Decides whether a column holds numbers or categories, and refuses one that could hold either.

The dtype decides first. Only text, and whole numbers too long for a float, are looked into.
"""

import enum
import re
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from .cells import is_gap_mark, is_time, spells_number
from .columns import EXACT_INTEGERS, Array, Column

# Up to this many different numbers fit as well as categories, as the months of a year do.
_FEW = 12
_ROWS_PER_LABEL = 5
_CODE_DIGITS = 5  # as in a postcode; a year has fewer
_OR_CATEGORIES = "or make it categorical, by its dtype or in categorical_features"
_MOST_UNITS = 5  # More endings than this are the names of streets or seats, and no units.
_WHOLE = re.compile(r"\s*([-+]?\d+)(?:\.0)?\s*")
_AMOUNT = re.compile(
    r"""(?:[-+\u2212\u2013(<>=\u2264\u2265~\u2248'\s$\u00a2-\u00a5\u20a0-\u20bf]
        |[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|kr\.?|ca\.|approx\.?|about
        |[A-Z]{3}(?=\s[\d\s]+[.,]\d))*
    (?:\d{1,3}(?:[.,'\u2019\s]\d{2})*(?:[.,'\u2019\s]\d{3})+(?:[.,]\d+)?|\d+(?:[.,]\d*)?|[.,]\d+)
    (?:[eE][-+]?\d+)?
    \s*(?P<unit>(?:\D{1,20}[23]?)?)""",
    re.VERBOSE,
)
# These amounts have several parts, as in 1.5 +/- 0.1, 3 1/2, 120/80, 5'11" and 1h 30m.
_COMPOUND = re.compile(
    r"""[-+\u2212]?[\d.,]+\s*(?:\u00b1|\+/?-)\s*[\d.,]+\D{0,20}
    |(?:\d+\s)?\d{1,3}/\d{1,3}(?:\s?["a-z]{1,4})?
    |(?:\d+\s?(?:['"\u2032\u2033hms]|ft|in|st|lbs?|oz|days?|hrs?|hours?|mins?|secs?)\s?){2,4}""",
    re.VERBOSE,
)
_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE = re.compile(
    rf"""(?:[a-z]{{3,9}},?\s)?
    (?:(?:19|20)\d\d[-/.](?:[01]?\d(?:[-/.][0-3]?\d)?)
        |[0-3]?\d[-/.][0-3]?\d[-/.](?:19|20)?\d\d
        |[01]?\d/(?:19|20)\d\d
        |(?:[0-3]?\d\.?[-\s]?)?{_MONTH}[-\s]?(?:[0-3]?\d,?\s)?\d{{2,4}}
        |\d{{1,3}}:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?:\s?[ap]m)?)
    (?:[T,\s]+\d\d?:\d\d.*)?""",
    re.VERBOSE | re.IGNORECASE,
)


class Kind(enum.Enum):
    NUMBERS = enum.auto()
    CATEGORIES = enum.auto()
    # A few numbers or dates as text. Both readings agree on those, but not on a new one.
    EITHER = enum.auto()


def column_kind(column: Column, counts: Array, *, ordered: bool = False) -> Kind:
    """Returns how to read a column whose rows occur `counts` times.

    With `ordered` the caller has said that it has a direction, so it holds numbers if it can.
    """
    values = column.values
    if column.has_category_dtype:
        return Kind.CATEGORIES
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and not has_long_integers(column)):
        return Kind.NUMBERS
    cells = [cell for cell in values.tolist() if cell is not None]
    if cells and all(isinstance(cell, bool | np.bool_) for cell in cells):
        return Kind.NUMBERS if ordered else Kind.CATEGORIES
    if not any(isinstance(cell, str | bytes) for cell in cells):
        is_whole = all(map(_is_integer, cells))
        is_code = is_whole and not ordered and _floats_blur({int(cell) for cell in cells})
        return Kind.CATEGORIES if is_code else Kind.NUMBERS

    distinct = column.distinct()
    present = [cell for cell in distinct if not is_gap_mark(cell)]
    if not present:  # A mark such as "-" means a gap only where it stands among numbers.
        return Kind.CATEGORIES
    rows_each = counts[np.not_equal(values, np.array(None))].sum() / len(distinct)
    if any(isinstance(cell, str | bytes) and not spells_number(cell) for cell in present):
        return _kind_of_words(column, present, rows_each)
    if ordered or not all(isinstance(c, str) and _WHOLE.fullmatch(c) for c in present):
        return Kind.NUMBERS
    # A frame's reader leaves numbers as text where they have gap marks. Otherwise it was chosen.
    is_chosen = column.in_frame and len(present) == len(distinct)
    return _kind_of_digits(column, present, rows_each if is_chosen else 0)


def has_long_integers(column: Column) -> bool:
    """Returns whether a column has whole numbers that a float would round."""
    cells = column.values
    if cells.dtype.kind in "iu":
        return max(int(cells.max(initial=0)), -int(cells.min(initial=0))) >= EXACT_INTEGERS
    return cells.dtype == object and any(
        _is_integer(cell) and abs(int(cell)) >= EXACT_INTEGERS for cell in cells
    )


def _is_integer(cell: Any) -> bool:
    if isinstance(cell, Decimal):  # Databases hold long codes as decimals without a fraction.
        return cell.is_finite() and cell == cell.to_integral_value()
    return isinstance(cell, Integral) and not is_time(cell)


def looks_measured(cell: Any) -> bool:
    """Returns whether a cell is a number or a date, however it is written."""
    return _unit(cell) is not None or _is_date(cell)


def _floats_blur(integers: set[int]) -> bool:
    """Returns whether floats are too coarse for these whole numbers, which makes them codes."""
    largest = max(map(abs, integers), default=0)
    if largest < EXACT_INTEGERS:
        return False
    step = 1 << (largest.bit_length() - 53)
    merges = len({number // step for number in integers}) < 0.9 * len(integers)
    return merges or max(integers) - min(integers) < 1000 * step


def _kind_of_digits(column: Column, texts: list[str], rows_each: float) -> Kind:
    """Tells whole numbers as text from codes, such as postcodes."""
    digits = [text.strip().removesuffix(".0") for text in texts]
    integers = {int(each) for each in digits}
    is_long = max(map(abs, integers)) >= EXACT_INTEGERS
    is_padded = any(re.match(r"0\d", each) for each in digits)
    if is_padded or _floats_blur(integers) or (is_long and rows_each >= 2):
        return Kind.CATEGORIES
    widths = {len(each) for each in digits}
    is_like_codes = (
        len(widths) == 1 and min(widths) >= _CODE_DIGITS and any(n % 10 for n in integers)
    )
    if rows_each < (2 if is_like_codes else _ROWS_PER_LABEL):
        return Kind.NUMBERS
    if len(texts) <= _FEW:
        return Kind.CATEGORIES if is_like_codes else Kind.EITHER
    raise ValueError(
        f"{column.label} holds whole numbers as text, which may be amounts or codes: "
        f"{column.quoted(texts[0])}. Convert it to numbers, {_OR_CATEGORIES}"
    )


def _kind_of_words(column: Column, cells: list[Any], rows_each: float) -> Kind:
    """Tells categories from numbers with a stray word, decimal commas or a unit, and from dates."""
    dates = [cell for cell in cells if _is_date(cell)]
    units = {cell: unit for cell in cells if (unit := _unit(cell)) is not None}
    if len(set(units.values())) > _MOST_UNITS:
        units = {cell: unit for cell, unit in units.items() if not unit}
    measured = max(len(dates), len(units))
    others = len(cells) - measured
    if measured <= others or others > max(_FEW, measured / 4):
        return Kind.CATEGORIES
    if measured <= _FEW and (rows_each >= 2 or measured <= 2):
        return Kind.EITHER
    if len(dates) == measured:
        raise ValueError(
            f"{column.label} holds dates or times as text: {column.quoted(dates[0])}. Convert it "
            f"to dates (pandas.read_csv has parse_dates=), {_OR_CATEGORIES}"
        )
    odd = next(c for c in cells if isinstance(c, str | bytes) and _is_word(c))
    raise ValueError(
        f"{column.label} looks like numbers, but {column.quoted(odd)}. Convert it to numbers "
        f"(pandas.read_csv has decimal=, thousands= and na_values=), {_OR_CATEGORIES}"
    )


def _is_word(text: str | bytes) -> bool:
    return not spells_number(text) and not is_gap_mark(text)


def _unit(cell: Any) -> str | None:
    """Returns what follows the number in a cell, or None if it holds no single amount."""
    if isinstance(cell, str):
        if _COMPOUND.fullmatch(cell.strip()):
            return ""
        found = _AMOUNT.fullmatch(cell)
        return None if found is None else found["unit"].strip().lower()
    return "" if isinstance(cell, Real) else None


def _is_date(cell: Any) -> bool:
    return bool(_DATE.fullmatch(cell.strip())) if isinstance(cell, str) else is_time(cell)

"""Every kind of frame gives the same columns, and a column with two readings is refused."""

import datetime
import decimal
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from kstgp_fast.data.cells import numbers
from kstgp_fast.data.columns import read_columns
from kstgp_fast.data.encoding import UNSEEN, Encoding
from kstgp_fast.data.kinds import Kind, column_kind

FRAMES = {
    "pandas": pd.DataFrame,
    "pandas on Arrow": lambda cells: pa.table(cells).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "Arrow": pa.table,
}
each_frame = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
LONG = 90000000000000001


def column(cells, frame=pd.DataFrame):
    return read_columns(frame({"it": cells}))[0]


def kind(cells, frame=pd.DataFrame):
    return column_kind(column(cells, frame), np.ones(len(cells)))


def spelled(pattern, count=40):
    return [pattern.format(k) for k in range(1, count + 1)]


@each_frame
@pytest.mark.parametrize(
    ("cells", "want"),
    [
        ([1.5, None, 3.0], [1.5, np.nan, 3]),
        ([1, None, 3], [1, np.nan, 3]),
        ([decimal.Decimal("1.25"), None], [1.25, np.nan]),
        ([" 1.5", "?", "2e3", None], [1.5, np.nan, 2000, np.nan]),
        (spelled("{}"), range(1, 41)),
        (["3", "4", "NA"] * 9, [3, 4, np.nan] * 9),
        ([None, None], [np.nan, np.nan]),
        ([17 * 10**17, 18 * 10**17], [17e17, 18e17]),
    ],
)
def test_numbers(cells, want, frame):
    assert kind(cells, frame) is Kind.NUMBERS
    np.testing.assert_array_equal(numbers(column(cells, frame), gaps=True), list(want))


@each_frame
@pytest.mark.parametrize(
    "cells",
    [
        ["red", None, "blue"],
        [True, None, False],
        spelled("{:03}"),
        spelled("A{}"),
        spelled("P-{:05}"),
        spelled("SKU {}"),
        spelled("E{}.9"),
        spelled("{0}0-{0}9"),
        spelled("555-010-{:04}"),
        spelled("10.0.0.{}"),
        [f"{k} {street} Road" for k in range(9) for street in "ABCDEFG"],
        [LONG, LONG + 1, LONG + 2],
        [decimal.Decimal(1000 * LONG + k) for k in range(3)],
        [str(LONG), str(LONG + 16), str(LONG + 32)],
        ["90210", "10001"] * 9,
    ],
    ids=lambda cells: str(cells[0]),
)
def test_categories(cells, frame):
    assert kind(cells, frame) is Kind.CATEGORIES


@each_frame
@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        *(
            (spelled(pattern), pattern.format(1))
            for pattern in (
                *("{},5", "{}.5 kg", "{}%", "${},000.50", "{}.000,50 €", "{} 000", "{}'000"),
                *("\N{MINUS SIGN}{}", "({})", "USD {}", "{} m2", "{} km/h", "{}°C", "{},5e-3"),
                *("20{:02}-03-01", "1/3/20{:02}", "1 Mar 20{:02}", "2020-03-01T10:{:02}:00Z"),
                *("10:{:02}", "PLN {}.50", "{}.5 ± 0.1", "{} 1/2", "1{}/80", "5'{}\"", "1h {}m"),
            )
        ),
        ([*spelled("{}.5"), "unknown"], "unknown"),
        ([*spelled("{}.5"), "<0.5"], "<0.5"),
        (spelled("{}") + ["refused"] * 200, "refused"),
        (spelled("{},5", count=6), "1,5"),
        (spelled("{}") * 5, "1"),
        (spelled("902{:02}") * 2, "90201"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_with_two_readings_is_refused(cells, odd, frame):
    where = re.escape(f"row {cells.index(odd)} holds {odd!r}")
    with pytest.raises(ValueError, match=f"column 'it' .*{where}"):
        kind(cells, frame)


def test_a_word_among_a_spreadsheets_numbers_is_refused():
    with pytest.raises(ValueError, match="row 40 holds 'broken'"):
        kind([*np.linspace(0, 1, 40).tolist(), "broken"])


def test_a_categorical_dtype_decides():
    texts = spelled("{},5")
    for series in (
        pd.DataFrame({"it": pd.Categorical(texts)}),
        pl.DataFrame({"it": pl.Series(texts, dtype=pl.Categorical)}),
        pl.DataFrame({"it": pl.Series(texts, dtype=pl.Enum(texts))}),
        pa.table({"it": pa.array(texts).dictionary_encode()}),
        pa.table({"it": pa.array(range(40)).dictionary_encode()}),
    ):
        assert column_kind(read_columns(series)[0], np.ones(40)) is Kind.CATEGORIES


@each_frame
@pytest.mark.parametrize(
    "cell",
    [
        datetime.date(2020, 1, 2),
        datetime.datetime(2020, 1, 2, 3),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        datetime.timedelta(days=2),
        datetime.time(3, 4),
    ],
    ids=str,
)
def test_a_time_is_no_number(cell, frame):
    assert kind([None, cell], frame) is Kind.NUMBERS
    with pytest.raises(ValueError, match="column 'it' holds dates or durations: row 1"):
        numbers(column([None, cell], frame), gaps=True)


@pytest.mark.parametrize(
    "table",
    [
        np.array([[1]], "datetime64[ns]"),
        [[np.timedelta64(1, "ns"), "a"]],
        pd.DataFrame({"it": pd.period_range("2020-01", periods=1, freq="M")}),
    ],
)
def test_nor_is_a_time_of_numpy_or_a_period(table):
    with pytest.raises(ValueError, match="holds dates or durations"):
        numbers(read_columns(table)[0], gaps=True)


def test_a_masked_cell_is_missing():
    table = np.ma.masked_equal([[1.5], [-9999]], -9999)
    np.testing.assert_array_equal(numbers(read_columns(table)[0], gaps=True), [1.5, np.nan])


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect it first"):
        read_columns(pl.LazyFrame({"it": [1]}))


@pytest.mark.parametrize("spell", [int, str])
def test_long_codes_stay_apart_however_they_are_typed(spell):
    codes = [LONG, LONG + 1, LONG + 2]
    encoding = Encoding.fit([column([spell(code) for code in codes[:2]])], [0])
    for table in (
        pd.DataFrame({"it": np.array(codes, np.uint64), "x": 0.5}),
        pd.DataFrame({"it": [*map(str, codes)], "x": 0.5}),
        pd.DataFrame({"it": pd.array([*codes, None], "Int64"), "x": 0.5}),
        pl.DataFrame({"it": [*codes, None], "x": 0.5}),
        pl.DataFrame({"it": pl.Series(codes, dtype=pl.Int128), "x": 0.5}),
        pa.table({"it": [*map(decimal.Decimal, codes)], "x": [0.5] * 3}),
        [[code, 0.5] for code in codes],
    ):
        assert encoding.encode(table)[:3, 0].tolist() == [0, 1, UNSEEN]
    with pytest.raises(ValueError, match=r"column 0 has lost digits: row 0 holds 9e\+16"):
        encoding.encode(np.array([[LONG, 0.5]]))

"""Dates and durations are read as times, whatever their unit."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPRegressor

DAYS = np.random.default_rng(0).permutation(300)[:120]
DATES = np.datetime64("2021-01-01") + DAYS
OTHER = np.random.default_rng(1).uniform(size=120)
Y = DAYS / 100 + OTHER


def frame(values):
    return pd.DataFrame({"when": values, "other": OTHER})


@pytest.fixture(scope="module")
def model():
    return KSTGPRegressor(epochs=2, random_state=0).fit(frame(DATES), Y)


@pytest.mark.parametrize(
    "table",
    [
        frame(DATES.astype("M8[ns]")),
        frame(DATES.tolist()),
        frame(pd.PeriodIndex(DATES, freq="D")),
        pl.DataFrame({"when": DATES, "other": OTHER}),
        pl.DataFrame({"when": DATES.astype("M8[ms]"), "other": OTHER}),
    ],
)
def test_every_form_of_a_date_gives_the_same_predictions(model, table):
    np.testing.assert_allclose(model.predict(table), Y, atol=1e-3)


def test_zones_durations_and_gaps():
    zoned = frame(pd.DatetimeIndex(DATES).tz_localize("Asia/Tokyo"))
    model = KSTGPRegressor(epochs=1, error_bars=False).fit(zoned, Y)
    moved = zoned.assign(when=zoned["when"].dt.tz_convert("America/Lima"))
    assert np.array_equal(model.predict(moved), model.predict(zoned))
    spans = np.where(DAYS < 30, np.timedelta64("NaT", "D"), DAYS.astype("m8[D]"))
    y = np.where(DAYS < 30, 9 + OTHER, Y)
    np.testing.assert_allclose(
        model.fit(frame(spans), y).predict(frame(spans.astype("m8[ms]"))), y, atol=1e-3
    )


@pytest.mark.parametrize(
    "values", [DAYS, DATES.astype(str), DAYS.astype("m8[D]"), pd.DatetimeIndex(DATES, tz="UTC")]
)
def test_another_kind_of_value_is_refused(model, values):
    with pytest.raises(
        ValueError, match="'when' must hold only dates without a time zone, but row 0"
    ):
        model.predict(frame(values))


def test_explanations_speak_in_dates(model, tmp_path):
    explainer = Explainer(model, frame(DATES))
    effect = explainer.effect("when")
    assert (effect.values[0], effect.values[-1]) == (DATES.min(), DATES.max())
    assert str(DATES.min()) in str(effect)
    row, last = {"when": datetime.date(2021, 2, 1), "other": 0}, datetime.date(2021, 12, 1)
    found = explainer.counterfactuals(
        row, score=0.9, locked="other", bounds={"when": (None, last)}, tries=2
    )
    assert found.describe(0) == "when: 2021-02-01 -> 2021-04-01"
    assert found.change[0, 0] == pytest.approx(59 * 86_400, rel=1e-3)
    with pytest.raises(TypeError, match="must hold dates"):
        explainer.counterfactuals(row, score=0.9, bounds={"when": (0, 5)})
    np.testing.assert_allclose(explainer.formula().evaluate(frame(DATES))[:, 0], Y, atol=1e-3)
    page = explainer.report(tmp_path / "report.html", rows=row).read_text(encoding="utf-8")
    assert "when = 2021-02-01" in page

"""A table's time is found, in whatever form, or the source says that it was not."""

import numpy as np
import pandas as pd
import pytest
from sources.source_checks import coords, refused

from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.summary import describe_reading

TIMES = pd.date_range("2024-05-30", periods=40, freq="135min")
X = np.c_[np.random.default_rng(0).normal(size=40).round(2), np.random.default_rng(1).integers(30, 60, 40)]
SECONDS = (TIMES - pd.Timestamp(0)) // pd.Timedelta(seconds=1)
DAYS, ENDS = TIMES.normalize(), TIMES + pd.Timedelta("135min")


def table(columns, values=X):
    return pd.DataFrame({name: list(each) for name, each in columns.items()}).assign(
        a=values[:, 0], b=values[:, 1]
    )


def read(input, **options):
    with open_source(input, **options) as source:
        source.values, source.labels = source.read(0, source.layout.n_samples), coords(source)
        source.times, source.summary = source.labels.get(source.layout.sample_dim), describe_reading(source)
    return source


def saved(folder, frame, name="x.csv"):
    frame.to_csv(folder / name, index=False)
    return folder / name


def written(form):
    return TIMES.strftime(form)


def before_midnight(form):
    """With 24:00 on the day before."""
    return np.where(
        TIMES == DAYS, (TIMES - pd.Timedelta(days=1)).strftime(form.replace("%H", "24")), written(form)
    )


FORMS = {
    form: {"time": written(form)}
    for form in (
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %I:%M%p",
        "%d.%m.%y %H:%M",
        "%y-%m-%d %H:%M",
        "%d %B %Y %H:%M",
        "%b %d, %Y, %I:%M %p",
        "%d-%b-%y %H:%M:%S.000",
        "%a %b %d %H:%M:%S UTC %Y",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%H:%M %d/%m/%Y",
        "%Y/%m/%d %H.%M.%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
    )
} | {
    "German": {"Zeit": written("%d. %b %Y %H:%M Uhr").str.replace("May", "Mai")},
    "24:00": {"time": before_midnight("%Y-%m-%d %H:%M")},
    "seconds": {"timestamp": SECONDS},
    "milliseconds": {"ts": SECONDS * 10**3},
    "nanoseconds": {"time": SECONDS * 10**9},
    "any name": {"Zeitstempel": SECONDS},
    "date and time": {"Date": written("%d/%m/%Y"), "Time": written("%I:%M %p")},
    "date and 24:00": {"date": (TIMES - pd.Timedelta("1s")).date, "time": before_midnight("%H:%M")},
    "typed date and time": {"day": TIMES.date, "clock": TIMES.time},
    "date and hhmm": {"date": written("%Y%m%d").astype(int), "time": written("%H%M").astype(int)},
    "year to minute": {part: getattr(TIMES, part) for part in ("year", "month", "day", "hour", "minute")},
    "a buoy's": dict(
        zip(("YY", "MM", "DD", "hh", "mm"), map(written, ("%y", "%m", "%d", "%H", "%M")), strict=True)
    ),
    "named months": {"Year": TIMES.year, "Month": written("%b"), "Day": TIMES.day, "Time": written("%H:%M")},
    "day of year": {"Year": TIMES.year, "DOY": TIMES.day_of_year, "hhmm": TIMES.hour * 100 + TIMES.minute},
    "start and end": {
        "period_end": ENDS.strftime("%Y%m%d%H%M").astype(int),
        "period_start": written("%Y%m%d%H%M").astype(int),
    },
    "a period": {"time": written("%d.%m.%Y %H:%M - ") + ENDS.strftime("%d.%m.%Y %H:%M")},
    "other dates first": {"installed": ["2020-01-01"] * 40, "day": TIMES.date, "stamp": TIMES},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_times_from_the_oldest_on(tmp_path, form):
    frame = table(FORMS[form])
    for input in saved(tmp_path, frame), frame[::-1].reset_index(drop=True):
        source = read(input)
        np.testing.assert_array_equal(source.times, TIMES)
        np.testing.assert_array_equal(source.values, X)


def test_workbooks_and_parquet_with_a_date_and_a_time_of_day(tmp_path):
    frame = table({"Date": DAYS, "Time": TIMES.time})
    frame.to_excel(tmp_path / "x.xlsx", index=False)
    frame.to_parquet(tmp_path / "x.parquet")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read(path).times, TIMES)


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S %Z", "%Y-%m-%dT%H:%M%z", None])
def test_a_zone_gives_utc_and_keeps_the_local_clock(tmp_path, form):
    times = pd.date_range("2024-10-26 20:00", periods=40, freq="30min", tz="Europe/Berlin")
    source = read(saved(tmp_path, table({"time": times.strftime(form)})) if form else table({"time": times}))
    np.testing.assert_array_equal(source.times, times.tz_convert(None))
    np.testing.assert_array_equal(
        source.times + source.labels["utc_offset"].astype("m8[s]"), times.tz_localize(None)
    )


def test_years_before_1678_and_nanoseconds(tmp_path):
    for times in (
        np.datetime64("1659-01-01") + np.arange(40),
        np.datetime64("2024-01-01", "ns") + np.arange(40),
    ):
        np.testing.assert_array_equal(read(saved(tmp_path, table({"date": times.astype(str)}))).times, times)


def test_numbers_that_are_no_dates_stay_what_they_are(tmp_path):
    uptime, rising = SECONDS - 1_500_000_000, np.arange(40) * 0.5
    source = read(saved(tmp_path, table({"date": TIMES.date, "hour": TIMES.hour}).assign(cpu_time=uptime)))
    assert source.layout.coords["feature"].values.tolist() == ["a", "b", "cpu_time"]
    daily = table({"date": pd.date_range("2024", periods=40)}).assign(hour=TIMES.hour)
    assert read(daily).layout.n_features == 3
    np.testing.assert_array_equal(read(saved(tmp_path, table({"time": rising}))).times, rising)


def test_a_time_that_is_not_found_is_said(tmp_path):
    source = read(saved(tmp_path, table({"time": written("week %W, %Hh")})))
    assert source.summary["Time axis"].startswith("none") and "time holds no dates" in source.notes[0]
    source = read(saved(tmp_path, table({"time": written("%Y-%m-%d %H:%M IST"), "site": "x" * 40})))
    assert "zone IST" in source.notes[0]
    assert source.summary == {
        "Time axis": "time, from 2024-05-30 00:00:00 to 2024-06-02 15:45:00",
        "Labels": "site",
        "Features": "a, b",
    }
    text = written("%d/%m/%Y").tolist()
    refused(
        saved(tmp_path, table({"date": [*text[:-2], "31/06/2024", text[-1]]})), "'31/06/2024' .* not a date"
    )


def test_the_order_of_day_and_month_comes_from_any_file_and_stays(tmp_path):
    frame = table({"time": written("%d/%m/%Y %H:%M")})
    for day, rows in frame.groupby(DAYS):
        saved(tmp_path, rows, f"{day:%d-%m}.csv")
    source = read(tmp_path)
    np.testing.assert_array_equal(source.times, TIMES)
    for path in tmp_path.glob("*-05.csv"):
        path.unlink()
    refused(tmp_path, "give --date-order dmy or mdy")
    np.testing.assert_array_equal(
        read(tmp_path, conventions=source.status.conventions).times, TIMES[TIMES.month == 6]
    )
    assert read(tmp_path, conventions=Conventions("mdy")).times[0] == np.datetime64("2024-01-06T01:30")

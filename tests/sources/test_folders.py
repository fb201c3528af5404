"""Which files are joined, along what, and in which order."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sources.source_checks import check, refused

from ormf.pipeline.sources import open_source

X = np.random.default_rng(6).normal(size=(12, 3, 4)).astype(np.float32)
MONTHS = pd.date_range("2021-01-01", periods=12, freq="MS")


def field(times=MONTHS):
    return xr.DataArray(X, {"time": times, "lat": [10, 20, 30]}, ("time", "lat", "lon"), "sst")


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_map_in_each_file_is_a_sample_and_months_come_in_order(tmp_path, format):
    for month in field():
        month.to_netcdf(tmp_path / f"{month.time.dt.strftime('%b').item()}.nc", format=format)
    for options in {}, {"sample_dims": ["time"]}:
        source = check(tmp_path, X, **options)
        assert (source.layout.samples, source.layout.features) == ({"time": 12}, {"lat": 3, "lon": 4})
        np.testing.assert_array_equal(source.found_coords["time"], MONTHS)
    assert check(tmp_path, X, known_parts=source.parts).parts == source.parts
    check(tmp_path / "Mar.nc", X[2:3])
    check(tmp_path / "Mar.nc", X[2], sample_dims=["lat"])


def test_maps_without_a_time_are_a_sample_each(tmp_path):
    for number, month in enumerate(field().drop_vars("time")):
        month.to_netcdf(tmp_path / f"{number}.nc")
    assert check(tmp_path, X).found_coords["file"][10] == "10.nc"


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_files_that_span_2262_are_joined_by_time(tmp_path, calendar):
    times = xr.date_range("2256-01-01", periods=12, freq="YS", calendar=calendar, use_cftime=True)
    for name, rows in ("c", slice(4)), ("b", slice(4, 8)), ("a", slice(8, 12)):
        field(times)[rows].to_netcdf(tmp_path / f"{name}.nc")
    check(tmp_path, X)
    with open_source(tmp_path) as source:
        for start, stop in (0, 12), (5, 6), (7, 11):
            coder = xr.coders.CFDatetimeCoder(use_cftime=calendar != "standard", time_unit="us")
            found = xr.decode_cf(xr.Dataset(source.sample_coords(start, stop)), decode_times=coder).time
            assert found.dt.year.values.tolist() == list(range(2256 + start, 2256 + stop))


@pytest.mark.parametrize("calendars", [("noleap", "360_day"), ("standard", "noleap"), ("noleap", "standard")])
def test_files_of_different_calendars_are_refused(tmp_path, calendars):
    for year, calendar in enumerate(calendars, 2000):
        times = xr.date_range(f"{year}-01-01", periods=12, calendar=calendar, use_cftime=True)
        field(times).to_netcdf(tmp_path / f"{year}.nc")
    refused(tmp_path, f"2001.nc cannot be joined.*the {calendars[1]} calendar")


def test_times_that_count_from_the_start_of_each_file_leave_the_order_to_the_names(tmp_path):
    for number, rows in enumerate([slice(6), slice(6, 12)]):
        table = pd.DataFrame(X[rows, 0], pd.Index(np.arange(6) - number / 10, name="time"), list("abcd"))
        table.to_parquet(tmp_path / f"run_{number}.parquet")
    check(tmp_path, X[:, 0])


@pytest.mark.parametrize("folder", ["%Y/%m/%d", "%Y-%m-%d", "month=%b", "only/%Y/%B"])
def test_partitioned_folders(tmp_path, folder):
    table = pd.DataFrame(X[:, 0], pd.Index(MONTHS, name="time"), list("abcd"))
    for row, month in enumerate(MONTHS):
        (tmp_path / month.strftime(folder)).mkdir(parents=True)
        table[row : row + 1].to_parquet(tmp_path / month.strftime(folder) / "part-0.parquet")
    (tmp_path / "_temporary").mkdir()
    table.to_parquet(tmp_path / "_temporary/part-0.parquet")
    found = check(tmp_path, X[:, 0]).found_coords
    np.testing.assert_array_equal(found["time"], MONTHS)
    assert "=" not in folder or found["month"][1] == "Feb"


def test_subfolders_that_may_hold_different_things_are_not_joined(tmp_path):
    for name in "input", "truth":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", X)
    refused(tmp_path, "give a subfolder such as input")
    check(tmp_path / "in*", X)


@pytest.mark.parametrize(
    ("path", "time"),
    [
        ("RecM01_20240501_090507_091000.mp4", "09:05:07"),
        ("ch1_20240501090507_20240501091000.dav", "09:05:07"),
        ("door 2024-05-01 09-05.mkv", "09:05:00"),
        ("2024-05-01T09:05:07.250.ts", "09:05:07.250"),
        ("2024/05/01/090507.mp4", "09:05:07"),
        ("2024-05-01/09/door/05.07.mp4", "09:05:07"),
        ("2024-05-01/001/dav/09/09.05.07-09.10.00[M].dav", "09:05:07"),
        ("door-1714554307.mp4", "09:05:07"),
        ("2024-05-01/clip_000012.mp4", None),
        ("2024-05-01/clip_12.mp4", None),
        ("2024-05-01_0905/clip.mp4", None),
        ("2024-02-30_0905.mp4", None),
    ],
)
def test_times_in_names(path, time):
    from ormf.pipeline.sources.times import time_in_name

    expected = time and datetime.fromisoformat(f"2024-05-01T{time}").replace(tzinfo=UTC).timestamp()
    assert time_in_name(f"/videos/{path}") == expected

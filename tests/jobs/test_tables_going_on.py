"""How a job's tables are read stays with it, also from the releases that read them differently."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jobs.copying import copied, copy, rows
from jobs.misread import tables

from ormf import OrmfError
from ormf.pipeline import factorize, open_result, verify


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(tables.__file__).with_name("stores.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_has_all_days(store):
    result = open_result(store)
    np.testing.assert_array_equal(result[result.codes.dims[0]], tables.TIMES)
    np.testing.assert_allclose(result.low_rank + result.outliers, tables.VALUES, atol=1)
    verify(store)


@pytest.mark.parametrize("kind", ["twelve-hour", "date-and-time", "epoch", "newest-first"])
def test_an_earlier_release_s_labels_become_times(released, kind):
    folder, store = (
        tables.write(released, kind, [0, 1, 2][kind != "newest-first" :]),
        released / f"{kind}.zarr",
    )
    assert factorize(folder, store, rank=2).figures["new_samples"] == 24
    assert_has_all_days(store)


def test_a_result_whose_untouched_input_was_misread_is_made_anew(released):
    folder, store = tables.write(released, "trailing-comma", [0, 1, 2]), released / "trailing-comma.zarr"
    assert "made anew" in factorize(folder, store, rank=2).notes[0]
    assert_has_all_days(store)


def test_a_misread_input_that_has_changed_is_refused_with_that_cause(released):
    folder = tables.write(released, "trailing-comma", [1, 2])
    with pytest.raises(OrmfError, match=r"--overwrite.* may have misread"):
        factorize(folder, released / "trailing-comma.zarr", rank=2)


def test_the_order_of_day_and_month_stays_when_the_files_that_showed_it_are_gone(tmp_path):
    (folder := tmp_path / "days").mkdir()
    days, store = pd.date_range("2025-03-31", periods=2), tmp_path / "out.zarr"
    for number, day in enumerate(days):
        rows(number, number + 1).set_axis([day]).to_csv(
            path := folder / f"{number}.csv", date_format="%d/%m/%Y"
        )
        outcome = copy(folder, store)
        path.rename(tmp_path / "last.csv")
    assert list(copied(store).index) == list(days)
    assert outcome.facts["Time axis"].startswith("column 1, read as dmy, from 2025-04-01")
    with pytest.raises(OrmfError, match="give --date-order dmy or mdy"):
        copy(tmp_path / "last.csv", tmp_path / "other.zarr")
    copy(tmp_path / "last.csv", tmp_path / "other.zarr", date_order="mdy")
    assert copied(tmp_path / "other.zarr").index[0] == pd.Timestamp("2025-01-04")
    with pytest.raises(OrmfError, match="were read as mdy"):
        copy(tmp_path / "last.csv", tmp_path / "other.zarr", date_order="dmy")


def test_a_long_table_s_files_come_and_go_in_any_cut(tmp_path):
    (folder := tmp_path / "long").mkdir()
    wide, store = rows(0, 30), tmp_path / "out.zarr"
    long = wide.reset_index().melt("time", var_name="sensor").sort_values("time", kind="stable")
    for name, part in ("1", long[:40]), ("3", long[82:]), ("2", long[40:82]), ("0", long[38:42]):
        part.to_csv(folder / f"{name}.csv", index=False)
        copy(folder, store)
    pd.testing.assert_frame_equal(copied(store), wide, check_names=False, check_dtype=False, check_freq=False)
    (folder / "1.csv").unlink()
    assert copy(folder, store).figures["new_samples"] == 0
    assert list(copied(store).index) == list(wide.index)


def test_a_grid_stays_the_same_when_the_file_that_set_it_is_gone(tmp_path):
    (folder := tmp_path / "maps").mkdir()
    for day, dtype in enumerate(("f8", "f4")):
        coords = {"time": tables.TIMES[24 * day : 24 * day + 24], "x": (np.arange(4) / 3).astype(dtype)}
        xr.DataArray(tables.VALUES[24 * day : 24 * day + 24], coords, name="v").to_netcdf(
            path := folder / f"{day}.nc"
        )
        assert copy(folder, tmp_path / "out.zarr").figures["new_samples"] == 24
        path.unlink()

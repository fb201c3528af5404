"""Rows that are not written yet are held back, and a finished input is read whole."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from sources.source_checks import age, check

from ormf.pipeline.sources import QUIET_SECONDS, open_source
from ormf.pipeline.sources.growth import unwritten
from ormf.pipeline.sources.ranges import Ranges

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
both_formats = pytest.mark.parametrize("version", [2, 3])

X = np.random.default_rng(2).uniform(1, 2, size=(40, 6)).astype(np.float32)


def create(path, data, version=3, fill=0.0, shape=None):
    array = zarr.create_array(
        path, shape=shape or data.shape, dtype="f4", chunks=(8, 3), fill_value=fill, zarr_format=version
    )
    array[: len(data)] = data
    age(path, 5)  # so that what follows is later, however coarse the file system's clock
    return array


def settled(path):
    with open_source(path) as source:
        return source.layout.n_samples - source.unsettled


def series(rows, data=X):
    times = pd.date_range("2020-01-01", periods=40)
    return xr.Dataset({"x": (("time", "place"), data[rows])}, {"time": times[rows]})


@both_formats
@pytest.mark.parametrize("written", [16, 20])
def test_rows_of_a_resized_array_wait_until_they_are_written(tmp_path, version, written):
    array = create(tmp_path, X[:written], version, np.nan)
    array.resize((40, 6))
    source = check(tmp_path, X[:written])
    assert "not written yet" in source.notes[0]
    array[written:] = X[written:]
    source = check(tmp_path, X)
    assert (source.notes, source.unsettled) == ((), 0)


@both_formats
def test_zeros_are_data(tmp_path, version):
    data = np.zeros_like(X)
    data[:30:2, 4] = 1
    array = create(tmp_path, data, version)
    source = check(tmp_path, data)
    assert (source.notes, source.unsettled) == ((), 11)
    array.attrs["_ARRAY_DIMENSIONS"] = ["time", "place"]
    array.attrs["units"] = "mm"
    check(tmp_path, data)


@pytest.mark.parametrize("seconds", [0, QUIET_SECONDS + 1])
def test_last_rows_of_zeros_are_read_whatever_the_times_of_the_files(tmp_path, seconds):
    create(tmp_path, X[:20]).resize((40, 6))  # the metadata is newest, as it is in some copies
    age(tmp_path, seconds)
    assert check(tmp_path, np.vstack([X[:20], np.zeros((20, 6))])).unsettled == 20


def test_an_array_of_gaps_that_is_filled_in_is_offered_as_far_as_it_goes(tmp_path):
    create(tmp_path, X[:20], fill=np.nan, shape=(40, 6))
    age(tmp_path, QUIET_SECONDS + 1)
    check(tmp_path, X[:20])


def test_rows_with_only_some_of_their_chunks_are_unsettled(tmp_path):
    create(tmp_path, X[:32], shape=(40, 6))[32:, :3] = X[32:, :3]
    assert open_source(tmp_path).unsettled == 8


@both_formats
@pytest.mark.parametrize("last", [0.0, np.nan])
def test_a_consolidated_store_is_finished(tmp_path, version, last):
    data = X.copy()
    data[20:] = last
    series(slice(40), data).to_zarr(tmp_path, zarr_format=version, encoding={"x": {"chunks": (8, 3)}})
    assert not check(tmp_path, data).notes


@both_formats
def test_stale_consolidated_metadata_hides_no_row_and_settles_no_hole(tmp_path, version):
    series(slice(16)).to_zarr(tmp_path, zarr_format=version, encoding={"x": {"chunks": (8, 3)}})
    group = zarr.open_group(tmp_path, use_consolidated=False)
    group["time"].append(np.arange(16, 40))
    group["x"].resize((40, 6))
    assert settled(tmp_path) == 16
    group["x"][16:24], group["x"][32:] = X[16:24], X[32:]
    with open_source(tmp_path) as source:
        assert list(unwritten(source, Ranges([(16, 40)]), Ranges())) == [(24, 32)]
    group["x"][24:32] = X[24:32]
    assert check(tmp_path, X).found_coords["time"][-1] == np.datetime64("2020-02-09")


@both_formats
def test_rows_wait_for_their_times(tmp_path, version):
    series(slice(16)).to_zarr(tmp_path, zarr_format=version, consolidated=False)
    group = zarr.open_group(tmp_path)
    group["x"].append(X[16:])
    assert "no time yet" in check(tmp_path, X[:16]).notes[0]
    group["time"].resize((40,))
    check(tmp_path, X[:16])
    group["time"][16:30] = np.arange(16, 30)
    check(tmp_path, X[:30])


@pytest.mark.parametrize("times", [[-2, -1, 0], [2, 1, 0]])
def test_a_time_of_zero_can_be_real(tmp_path, times):
    series(slice(3)).assign_coords(time=times).to_zarr(tmp_path, consolidated=False)
    check(tmp_path, X[:3])


def test_netcdf_records_wait_for_their_times_and_values(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as root:
        root.createDimension("time", None)
        root.createDimension("place", 6)
        root.createVariable("x", "f4", ("time", "place"))[:12] = X[:12]
        root.createVariable("time", "f8", ("time",))[:10] = np.arange(10)
    assert check(tmp_path / "x.nc", X[:10]).unsettled == 0
    with netCDF4.Dataset(tmp_path / "x.nc", "a") as root:
        root["time"][10:15] = np.arange(10, 15)
    assert settled(tmp_path / "x.nc") == 12


def test_only_an_hdf5_dataset_that_can_grow_has_unsettled_rows(tmp_path):
    data = np.vstack([X, np.zeros((4, 6))])
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root["fixed"] = data
        root.create_dataset("growing", data=data, maxshape=(None, 6))
    assert check(tmp_path / "x.h5", data, var="fixed").unsettled == 0
    assert check(tmp_path / "x.h5", data, var="growing").unsettled == 4


@pytest.mark.parametrize(("shape", "chunks"), [((100, 10**11), (10, 1000)), ((10**10, 50), (1000, 50))])
def test_a_huge_declared_shape_is_opened_without_reading_it(tmp_path, monkeypatch, shape, chunks):
    zarr.create_array(tmp_path, shape=shape, chunks=chunks, dtype="f4")

    def read(array, box):
        counted.append(np.prod([side.stop - side.start for side in box]))
        assert 4 * sum(counted) <= 1 << 30
        return np.zeros([side.stop - side.start for side in box], "f4")

    counted = []
    monkeypatch.setattr(zarr.Array, "__getitem__", read)
    assert open_source(tmp_path).layout.n_samples == shape[0]


@pytest.mark.parametrize("written", [0, 1, 12_345])
def test_the_end_of_the_values_is_found_in_a_large_file_that_is_mostly_blank(tmp_path, monkeypatch, written):
    monkeypatch.setattr("ormf.pipeline.sources.growth._MOST_TAIL_CHUNKS", 8)
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("x", (10**9, 6), "f4", chunks=(100, 6))[:written] = 1
    with open_source(tmp_path / "x.h5") as source:
        assert list(unwritten(source, Ranges([(0, 10**9)]), Ranges())) == [(written, 10**9)]

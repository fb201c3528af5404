"""The files of a folder are opened and read at once, as far as memory allows, and give what they give in turn."""

import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sources.source_checks import check, refused

from ormf.batches import batches
from ormf.pipeline import factorize, open_result
from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.arrays import ArraySource

RANDOM = np.random.default_rng(0)
VALUES = (
    RANDOM.normal(size=(480, 2)) @ RANDOM.normal(size=(2, 6)) + RANDOM.normal(size=(480, 6)) / 10
).round(3)
TABLE = pd.DataFrame(VALUES, pd.date_range("2025-01-01", periods=480, freq="h", name="time"), list("abcdef"))
WRITERS = {
    "csv": pd.DataFrame.to_csv,
    "parquet": pd.DataFrame.to_parquet,
    "nc": lambda table, path: xr.DataArray(table, name="x").to_netcdf(path),
}


def write(folder, suffix, table=TABLE):
    folder.mkdir(exist_ok=True)
    for number in range(12):
        WRITERS[suffix](table[40 * number : 40 * number + 40], folder / f"{number}.{suffix}")
    return folder


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr("ormf.pipeline.sources.joined.thread_count", lambda: 8)
    monkeypatch.setattr("ormf.pipeline.sources.files._THREAD_BYTES", 0)


def meeting(monkeypatch, method, barrier):
    """Make other threads' calls of a method of the files' sources wait, until enough have met. Returns the calls."""
    calls, original, has_met = [], getattr(ArraySource, method), threading.Event()

    def wait(source, *arguments):
        calls.append(source.label)
        if threading.current_thread() is not threading.main_thread() and not has_met.is_set():
            barrier.wait(timeout=60)
            has_met.set()
        return original(source, *arguments)

    monkeypatch.setattr(ArraySource, method, wait)
    return calls, has_met


@pytest.mark.parametrize("suffix", WRITERS)
def test_more_than_four_files_are_counted_and_decoded_at_once(tmp_path, monkeypatch, eight_cores, suffix):
    with open_source(write(tmp_path, suffix)) as source:
        expected = source.parts
        assert not source.reads_at_once(10)
    _, has_met = meeting(monkeypatch, "sample_coords", threading.Barrier(8))
    with open_source(tmp_path, room=10**10) as source:
        assert has_met.is_set()
        assert [vars(part) for part in source.parts] == [vars(part) for part in expected]
        source.spread(10**10)
        assert source.reads_at_once(10)
        calls, has_met = meeting(monkeypatch, "read", threading.Barrier(6))
        found = [source.read(0, 10), source.read(10, 20)]
        assert has_met.wait(timeout=60)
        found += [source.read(*each) for each in batches(20, 480, 10)]
    assert len(calls) == 13  # the first range, and then each file once
    np.testing.assert_array_equal(np.concatenate(found), VALUES)


@pytest.mark.parametrize("size", [7, 100])
def test_many_threads_keep_within_the_files_that_the_memory_allows(tmp_path, monkeypatch, eight_cores, size):
    opened, most, start, close = set(), [], ArraySource.__init__, ArraySource.close

    def counted(source, *arguments, **options):
        opened.add(source)
        most.append(len(opened))
        start(source, *arguments, **options)

    with open_source(write(tmp_path, "parquet")) as source:
        one = source.overhead_bytes
        source.spread(int(3.5 * one))
        assert 3 * one < source.overhead_bytes <= 4.5 * one
        monkeypatch.setattr(ArraySource, "__init__", counted)
        monkeypatch.setattr(ArraySource, "close", lambda source: (opened.discard(source), close(source)))
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(lambda each: source.read(*each), batches(0, 480, size)))
        np.testing.assert_array_equal(source.sample_coords(0, 480)["time"], TABLE.index)
        np.testing.assert_array_equal(source.read_rows(np.arange(0, 480, 9)), VALUES[::9])
    np.testing.assert_array_equal(np.concatenate(found), VALUES)
    assert (max(most), opened) == (3, set())


def test_a_counter_that_a_later_file_shows_is_found_as_in_turn(tmp_path, eight_cores):
    for number, (start, stop) in enumerate([(0, 2), (2, 4), (4, 40), (40, 42)]):
        TABLE.assign(seq=np.arange(480))[start:stop].to_csv(tmp_path / f"{number}.csv")
    with open_source(tmp_path) as one, open_source(tmp_path, room=10**10) as other:
        assert [vars(part) for part in one.parts] == [vars(part) for part in other.parts]


def test_a_value_too_large_for_any_result_is_a_gap_that_names_its_file(tmp_path):
    table = TABLE.copy()
    table.iloc[130, 2] = np.finfo(float).max
    (alert,) = factorize(write(tmp_path / "in", "csv", table), tmp_path / "out.zarr", rank=2).alerts
    assert "3.csv has a value beyond" in alert
    assert open_result(tmp_path / "out.zarr").fills[130, 2] == pytest.approx(VALUES[130, 2], abs=0.5)


@pytest.mark.parametrize(("dtype", "shuffle"), [("<f4", True), (">i2", True), ("<f8", False)])
def test_compressed_chunks_are_decoded_as_the_library_does(tmp_path, dtype, shuffle):
    values = RANDOM.integers(1, 999, (250, 150)).astype(dtype)
    with h5py.File(tmp_path / "x.h5", "w") as root:
        options = {"chunks": (100, 100), "compression": "gzip", "shuffle": shuffle, "fillvalue": 7}
        dataset = root.create_dataset("x", values.shape, dtype, **options)
        dataset[:100], dataset[200:], values[100:200] = values[:100], values[200:], 7
        place = dataset.id.get_chunk_info(0).byte_offset
    assert check(tmp_path / "x.h5", values).stored.read_into
    with (tmp_path / "x.h5").open("r+b") as file:
        file.seek(place + 50)
        file.write(bytes(50))
    refused(tmp_path / "x.h5", "damaged")

"""What reading costs: a CSV beside the same table as Parquet, zarr chunks with and without their bypass, the files
of a folder in turn and side by side, and a run that finds nothing new in years of files.

python benchmarks/reading.py FOLDER {csv,rerun,zarr,folders,history}

The inputs are generated in FOLDER on the first run.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import xarray as xr
import zarr

from ormf import pipeline
from ormf.batches import batches
from ormf.kernels.threads import thread_count
from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.formats import zarr_chunks

_ROWS_PER_MB = 1255  # of a time and 100 sensors with four decimals


def best_of(count: int, work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(count))


def timed(work: Callable[[], object]) -> str:
    """The CPU time includes that of child processes."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    return f"{time.perf_counter() - wall:.2f} s ({sum(os.times()[:4]) - cpu:.2f} s of CPU)"


def table(folder: Path, megabytes: int) -> Path:
    path = folder / f"{megabytes}.csv"
    if not path.exists():
        random, rows = np.random.default_rng(0), megabytes * _ROWS_PER_MB
        values = (
            random.normal(size=(rows, 5)) @ random.normal(size=(5, 100))
            + random.normal(size=(rows, 100)) / 10
        )
        frame = pd.DataFrame((5 * values).round(4)).add_prefix("s")
        frame.insert(0, "time", pd.date_range("2024-01-01", periods=rows, freq="min", unit="s"))
        frame.to_parquet(path.with_suffix(".parquet"))
        pyarrow.csv.write_csv(pa.Table.from_pandas(frame), path)
    return path


def factorize(path: Path, is_fresh: bool) -> None:
    store = path.with_name(f"{path.name}.zarr")
    if is_fresh:
        shutil.rmtree(store, ignore_errors=True)
    subprocess.run(
        [sys.executable, "-m", "ormf.flows", "factorize", path, store], check=True, capture_output=True
    )


def csv(folder: Path) -> None:
    """The smaller table shows mostly the time that Python takes to start."""
    for path in table(folder, 80), table(folder, 640):
        both = path, path.with_suffix(".parquet")
        text, parquet = (timed(partial(factorize, each, True)) for each in both)
        print(f"{path.stat().st_size / 1e6:.0f} MB: CSV {text}, Parquet {parquet}")


def rerun(folder: Path) -> None:
    for path in table(folder, 215), table(folder, 1):
        factorize(path, False)
        seconds = best_of(3, partial(factorize, path, False))
        print(f"{path.stat().st_size / 1e6:.0f} MB with nothing new: {seconds:.2f} s")


def read_all(path: Path) -> None:
    with open_source(path) as source:
        for start in range(0, source.layout.n_samples, source.chunk_samples):
            source.read(start, start + source.chunk_samples)


def chunks(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name, chunk, count in ("frames", (1, 1080, 1920, 3), 48), ("rows", (200, 10_000), 40):
        path = folder / f"{name}.zarr"
        if not path.exists():
            values = random.integers(0, 32, (chunk[0] * count, *chunk[1:]), np.uint8)
            zarr.create_array(path, data=values if name == "frames" else values.astype("f4"), chunks=chunk)
        direct = best_of(3, partial(read_all, path))
        with mock.patch.object(zarr_chunks.ChunkReader, "_read_chunk", return_value=False):
            plain = best_of(3, partial(read_all, path))
        print(f"{name}: {direct:.2f} s directly, {plain:.2f} s through zarr, {plain / direct:.2f}×")


def write_files(folder: Path, suffix: str, count: int, rows: int, sensors: int) -> Path:
    """Each has a day."""
    random, files = np.random.default_rng(0), folder / f"{count}-{suffix}"
    atoms, days = random.normal(size=(5, sensors)), pd.date_range("2020-01-01", periods=count + 1)
    files.mkdir(exist_ok=True)
    for start, stop in pairwise(days):
        if not (path := files / f"{start:%Y-%m-%d}.{suffix}").exists():
            times = pd.date_range(start, stop, periods=rows + 1, name="time")[:-1]
            values = random.normal(size=(rows, 5)) @ atoms + random.normal(size=(rows, sensors)) / 10
            frame = pd.DataFrame(values.round(3), times).add_prefix("s")
            if suffix == "nc":
                xr.DataArray(frame, name="x").to_netcdf(path, encoding={"x": {"zlib": True}})
            else:
                getattr(frame, f"to_{suffix}")(path)
    return files


def read_folder(files: Path, room: int) -> None:
    with open_source(files, room=room) as source:
        source.spread(room)
        ranges = batches(0, source.layout.n_samples, 2048)
        with ThreadPoolExecutor(thread_count() if source.reads_at_once(2048) else 1) as pool:
            sum(pool.map(lambda each: len(source.read(*each)), ranges))


def folders(folder: Path) -> None:
    for suffix in "parquet", "csv", "nc":
        files, store = write_files(folder, suffix, 40, 14_400, 100), folder / f"{suffix}.zarr"
        in_turn, at_once = (timed(partial(read_folder, files, room)) for room in (0, 8 * 10**9))
        job = timed(partial(pipeline.factorize, files, store, overwrite=True))
        print(f"{suffix}: counted and read in {in_turn} in turn, {at_once} side by side; factorized in {job}")


def history(folder: Path) -> None:
    for years in 1, 5:
        files = write_files(folder, "csv", 365 * years, 144, 10)
        (run := partial(pipeline.factorize, files, folder / f"{years}-years.zarr"))()
        took = timed(run)
        tracemalloc.start()
        run()
        print(
            f"{years} year(s) of days with nothing new: {took}, {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"
        )
        tracemalloc.stop()


if __name__ == "__main__":
    parts = {"csv": csv, "rerun": rerun, "zarr": chunks, "folders": folders, "history": history}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments.folder)

"""What reading costs: a CSV beside the same table as Parquet, and zarr chunks with and without their bypass.

python benchmarks/reading.py FOLDER {csv,rerun,zarr}

The inputs are generated in FOLDER on the first run.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import zarr

from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.formats import zarr_chunks

_ROWS_PER_MB = 1255  # of a time and 100 sensors with four decimals


def best_of(count: int, work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(count))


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
        text, parquet = (best_of(2, partial(factorize, each, True)) for each in both)
        print(
            f"{path.stat().st_size / 1e6:.0f} MB: CSV {text:.1f} s, Parquet {parquet:.1f} s, {text / parquet:.2f}×"
        )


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
        with mock.patch.object(zarr_chunks, "_read_chunk", return_value=False):
            plain = best_of(3, partial(read_all, path))
        print(f"{name}: {direct:.2f} s directly, {plain:.2f} s through zarr, {plain / direct:.2f}×")


if __name__ == "__main__":
    parts = {"csv": csv, "rerun": rerun, "zarr": chunks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments.folder)

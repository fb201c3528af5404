"""What the matrix benchmarks share: planted data, and a stopwatch."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from planted import plant, relative_error, subspace_error

__all__ = ["plant", "relative_error", "row", "seconds", "subspace_error", "write_matrix"]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median of `repeats` timings."""
    timings = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        timings.append(time.perf_counter() - began)
    return float(np.median(timings))


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def write_matrix(
    path: Path,
    n: int,
    d: int,
    chunks: tuple[int, int],
    dtype: str = "float32",
    rank: int = 10,
    whole: bool = True,
) -> str:
    """A planted matrix with 1% outliers. One block of rows is repeated, so that it is quick to make.
    With `whole` numbers, even 30 GB is small on disk."""
    block = plant(min(n, max(20_000_000 // d, 96)), d, rank, outliers=0.01, noise=0.02).data
    block = np.rint(block * 50).clip(0, 255).astype(dtype) if whole else block
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    array = zarr.create_array(
        path, shape=(n, d), chunks=chunks, dtype=dtype, compressors=codec, overwrite=True
    )
    rows, columns = (
        (chunks[0], chunks[1]) if chunks[0] >= n else (max(len(block) // chunks[0], 1) * chunks[0], d)
    )
    for top in range(0, n, rows):
        some = np.arange(top, min(top + rows, n)) % len(block)
        for left in range(0, d, columns):
            array[top : top + rows, left : left + columns] = block[some, left : left + columns]
    return str(path)

"""The engine beside dask itself: `python benchmarks/engine.py read | workers | plan FOLDER`."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import LocalCluster
from support import row, seconds, write_matrix

from ormf.pipeline import factorize


def matrix(folder: Path, n: int, d: int) -> str:
    """Made once, and then kept in `folder`."""
    path = folder / f"{n}x{d}.zarr"
    return str(path) if path.exists() else write_matrix(path, n, d, (2_000_000 // d, d), rank=5, whole=False)


def read(folder: Path) -> None:
    """`factorize` at rank 5, over one sum of the same compressed array."""
    source, output = matrix(folder, 40_000, 10_000), folder / "out.zarr"
    factorize(matrix(folder, 400, 10_000), output, rank=5, overwrite=True)
    work = da.from_zarr(source).sum().compute, partial(factorize, source, output, rank=5, overwrite=True)
    summed, factorized = np.median([[seconds(each) for each in work] for _ in range(3)], axis=0).tolist()
    row("dask's sum", summed, "factorize", factorized, factorized / summed)


def workers(folder: Path) -> None:
    """The whole command on one single-threaded worker and on two."""
    source, timings = matrix(folder, 80_000, 5000), []
    for count in (1, 2):
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=count, threads_per_worker=1, **local) as cluster:
            command = [
                sys.executable,
                "-m",
                "ormf.flows",
                "factorize",
                "--cluster",
                cluster.scheduler_address,
            ]
            for each in (matrix(folder, 4000, 5000), source):  # the first loads the kernels on every worker
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    run = partial(
                        subprocess.run,
                        [*command, each, f"{scratch}/out.zarr"],
                        check=True,
                        capture_output=True,
                    )
                    taken = seconds(run)
        timings.append(taken)
        row(f"{count} worker(s)", taken, timings[0] / taken)


def plan(folder: Path) -> None:
    """What a dry run foretells, over what the run takes."""
    row("Shape", "Time", "Disk")
    for n, d in ((2000, 200), (1_000_000, 20), (100_000, 500), (40_000, 10_000), (300, 500_000)):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run = partial(factorize, matrix(folder, n, d), f"{scratch}/out.zarr")
            foretold, taken = run(dry_run=True).figures, seconds(run)
            disk = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
        row(
            f"{n:,} × {d:,}",
            f"{foretold['seconds']:.1f} / {taken:.1f} s",
            f"{foretold['disk'] / 1e6:.2f} / {disk / 1e6:.2f} MB",
        )


if __name__ == "__main__":
    tasks = {"read": read, "workers": workers, "plan": plan}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder", type=Path, help="with room for 4 GB")
    given = parser.parse_args()
    tasks[given.task](given.folder)

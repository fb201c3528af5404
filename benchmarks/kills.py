"""SIGKILL runs at random moments under a live reader, and compare the end with an undisturbed run's."""

import argparse
import itertools
import multiprocessing
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from support import plant

import ormf.pipeline.engine.loop
from ormf.pipeline import factorize, verify

NIGHTS, ROWS_A_NIGHT = 10, 600
OPTIONS = {"rank": 4, "half_life": 400}


def serve_run(source: str, output: Path, started: Any) -> None:
    ormf.pipeline.engine.loop.COMMIT_SECONDS = 0
    started.set()
    factorize(source, output, **OPTIONS)


def read_until(done: Any, output: Path, reference: Path, counts: Any) -> None:
    """A read is good if all that it shows is in the undisturbed result."""
    final = xr.open_zarr(reference, chunks=None).load()
    while not done.wait(0.05):
        if not (output / "zarr.json").exists():
            continue
        seen = xr.open_zarr(output, chunks=None)
        if "dictionary" in seen:
            latest = seen["dictionary"].values
            seen = seen.drop_vars("dictionary").load()
            expected = final.drop_vars("dictionary").isel(
                {dim: slice(size) for dim, size in seen.sizes.items()}
            )
            is_good = seen.equals(expected) and np.array_equal(latest, seen["dictionary_history"][-1])
            counts[0 if is_good else 1] += 1


def main(wanted_kills: int, folder: Path) -> None:
    # A fork has the kernels loaded, so that the kill falls in the work and not in the start-up.
    context = multiprocessing.get_context("fork")
    data, rng = plant(NIGHTS * ROWS_A_NIGHT, 300).data, random.Random(0)
    for night in range(1, NIGHTS + 1):
        factorize(data[: night * ROWS_A_NIGHT], folder / "reference.zarr", **OPTIONS)
    kills, rounds, counts = 0, 0, context.Array("i", 2)
    while kills < wanted_kills:
        rounds += 1
        source, output, done = (
            str(folder / f"in-{rounds}.zarr"),
            folder / f"out-{rounds}.zarr",
            context.Event(),
        )
        array = zarr.create_array(source, shape=(0, 300), chunks=(100, 300), dtype="float32")
        reader = context.Process(target=read_until, args=(done, output, folder / "reference.zarr", counts))
        reader.start()
        for night in range(NIGHTS):
            array.append(data[night * ROWS_A_NIGHT : (night + 1) * ROWS_A_NIGHT])
            for attempt in itertools.count(1):  # each is given longer, so that a slow machine ends too
                started = context.Event()
                run = context.Process(target=serve_run, args=(source, output, started))
                run.start()
                started.wait()
                run.join(rng.uniform(0, 0.2 * attempt))
                run.kill()
                run.join()
                if run.exitcode == 0:
                    break
                assert run.exitcode == -9, "a run failed by itself"
                kills += 1
        done.set()
        reader.join()
        assert reader.exitcode == 0, "the reader failed"
        xr.testing.assert_equal(
            *(xr.open_zarr(each, chunks=None) for each in (output, folder / "reference.zarr"))
        )
        verify(output)
    print(
        f"{kills} kills; {counts[0]} good reads and {counts[1]} bad; all {rounds} results identical and verified"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().kills, Path(temporary))

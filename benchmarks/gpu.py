"""A GPU beside all its host's cores, on a digest with its upload and on a job: `python benchmarks/gpu.py FOLDER`."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from support import plant, row, seconds

from ormf.kernels.threads import serial_blas
from ormf.learner.choosing import find_backend, start_learner
from ormf.pipeline import factorize
from ormf.settings import LearnerSettings

CASES = (8192, 8000, 6, 0.0), (640_000, 100, 6, 0.0), (16_384, 4000, 48, 0.0), (16_384, 4000, 24, 0.5)
REPEATS = 20  # of the minibatch, so that the job is large enough to be sent to the GPU


def compare(folder: Path, n: int, d: int, rank: int, gaps: float) -> None:
    batch, source, timings = plant(n, d, rank, outliers=0.01).data, folder / "input.zarr", []
    batch[np.random.default_rng(0).random(batch.shape) < gaps] = np.nan
    array = zarr.create_array(source, shape=(0, d), chunks=(2**21 // d, d), dtype=batch.dtype, overwrite=True)
    for _ in range(REPEATS):
        array.append(batch)
    for name in "cpu", "cuda":
        with serial_blas():
            digest = partial(
                start_learner(LearnerSettings(rank), batch[:1024], find_backend(name)).digest, batch
            )
            digest()
            timings.append(seconds(digest, 5))
        job = partial(factorize, source, folder / "out.zarr", rank=rank, device=name, overwrite=True)
        job()
        timings.append(seconds(job))
    row(f"{n:,} × {d:,}", rank, f"{gaps:.0%}", timings[0] / timings[2], timings[1] / timings[3])


if __name__ == "__main__":
    row("Minibatch", "Rank", "Gaps", "Speed-up of a digest", "Of a job")
    for case in CASES:
        compare(Path(sys.argv[1]), *case)

"""A learner step on a GPU, copies included, beside the CPU kernels on the same host; then a whole run."""

import argparse
import tempfile
from pathlib import Path

import zarr
from support import row, seconds, write_matrix

from ormf.device import find_device
from ormf.learner import Learner
from ormf.pipeline import factorize
from ormf.settings import LearnerSettings

CASES = {
    "1080p RGB, rank 8": (256, 32, 1080 * 1920 * 3, 8, "uint8"),
    "20,000 features, rank 64": (16_384, 512, 20_000, 64, "float32"),
}


def measure(name: str, device_name: str, folder: Path, shrink: int) -> None:
    n, batch_size, d, rank, dtype = CASES[name]
    source = write_matrix(folder / "in.zarr", n, d // shrink, (batch_size, 2**16), dtype, rank)
    batch, steps, runs = zarr.open_array(source)[:batch_size], [], []
    for each in ("cpu", device_name):
        learner = Learner(LearnerSettings(rank), batch.shape[1], device=find_device(each))
        learner.start(batch)
        learner.step(batch)
        steps.append(seconds(lambda learner=learner: learner.step(batch), 5))
        runs.append(
            seconds(
                lambda each=each: factorize(
                    source, folder / "out.zarr", rank=rank, device=each, overwrite=True
                )
            )
        )
    copy = seconds(lambda: find_device(device_name).stage(batch), 5)
    row(name, steps[0] / steps[1], f"{copy / steps[1]:.0%}", runs[0] / runs[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the number of features by this")
    given = parser.parse_args()
    row(
        "Case",
        "Step, times the CPU's speed",
        "Share of the transfer limit",
        "Whole run, times the CPU's speed",
    )
    for case in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            measure(case, given.device, Path(temporary), given.shrink)

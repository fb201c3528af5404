"""A learner step on a GPU, copies included, beside the CPU kernels on the same host."""

from functools import partial

from ormf.device import find_device
from support import plant, row, seconds

from ormf.kernels.threads import serial_blas
from ormf.learner.choosing import start_learner
from ormf.settings import LearnerSettings

if __name__ == "__main__":
    row("Minibatch, rank", "CPU, s", "GPU, s", "Speed-up")
    for n, d, rank in ((8192, 1000, 10), (256, 100_000, 8), (8192, 4000, 64)):
        batch, timings = plant(n, d, rank, outliers=0.05).data, []
        for name in ("cpu", "cuda"):
            with serial_blas():
                step = partial(
                    start_learner(LearnerSettings(rank), batch[:1024], find_device(name)).step, batch
                )
                step()
                timings.append(seconds(step, 5))
        row(f"{n:,} × {d:,}, {rank}", *timings, timings[0] / timings[1])

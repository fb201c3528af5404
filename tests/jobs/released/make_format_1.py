"""How `format-1.tar.xz` was made: run with release 0.1.0, in an empty /tmp/example. Today's code cannot make it."""

import shutil
from pathlib import Path

import inputs

from ormf.pipeline import (
    factorize,
    loop,  # where that release has it
    separate,
)

Path("stores").mkdir()
for name, options in inputs.MATRIX_OPTIONS.items():
    for stop in (120, 200):
        factorize(inputs.matrix()[0][:stop], f"stores/{name}.zarr", **options)
factorize(inputs.write_days(Path("days"), range(4)), "stores/days.zarr")
separate(inputs.video()[0][:60], "stores/video.zarr")
inputs.write_image("noisy.png")
inputs.write_graph("clubs.csv")
for kind, learn in inputs.SAMPLED.items():
    learn(f"stores/{kind}.zarr")
loop.COMMIT_SECONDS = 0
factorize(inputs.matrix()[0][:120], "stores/stopped.zarr", half_life=256)
inputs.stop_early(factorize, inputs.matrix()[0][:280], "stores/stopped.zarr", half_life=256)
for kind, learn in inputs.SAMPLED.items():
    inputs.stop_early(learn, f"stores/stopped-{kind}.zarr")
for lock in Path("stores").glob(".*.lock"):
    lock.unlink()
shutil.make_archive("format-1", "xztar", "stores")

"""How `format-2.tar.xz` was made: run at commit 3e59685, in an empty /tmp/example. Today's code cannot make it."""

import shutil
from pathlib import Path

import inputs

from ormf.pipeline import factorize, separate
from ormf.pipeline.engine import loop

Path("stores").mkdir()
for name, (data, options) in inputs.FORMAT_2.items():
    for stop in (120, 200):
        factorize(data[:stop], f"stores/{name}.zarr", **options)
for stop in (3, 4):
    factorize(inputs.write_days(Path("days"), range(stop)), "stores/days.zarr")
separate(inputs.video()[0][:60], "stores/video.zarr")
loop.COMMIT_SECONDS = 0
factorize(inputs.matrix()[0][:120], "stores/stopped.zarr", half_life=256)
inputs.stop_early(factorize, inputs.matrix()[0][:280], "stores/stopped.zarr", half_life=256)
for lock in Path("stores").glob(".*.lock"):
    lock.unlink()
shutil.make_archive("format-2", "xztar", "stores")

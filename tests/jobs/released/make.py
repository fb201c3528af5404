"""How `format-1.tar.xz` was made: run with release 0.1.0, in an empty folder. Today's code cannot make it."""

import shutil
from contextlib import suppress
from pathlib import Path

import inputs

from ormf.pipeline import (
    denoise,
    events,
    factorize,
    loop,  # where that release has it
    networks,
    separate,
)


class StopEarly(events.Listener):
    def progress(self, progress):
        if progress.phase == "learning":
            events.stop_requested.set()


Path("stores").mkdir()
for name, options in inputs.MATRIX_OPTIONS.items():
    for stop in (120, 200):
        factorize(inputs.matrix()[0][:stop], f"stores/{name}.zarr", **options)
factorize(inputs.write_days(Path("days"), range(4)), "stores/days.zarr")
separate(inputs.video()[0][:60], "stores/video.zarr")
inputs.write_image("noisy.png")
denoise("noisy.png", "restored.png", store="stores/image.zarr", rank=16, patch_size=4)
networks.learn(inputs.write_graph("clubs.csv"), "stores/network.zarr", rank=4, motif_size=5)
loop.COMMIT_SECONDS = 0
factorize(inputs.matrix()[0][:120], "stores/stopped.zarr", half_life=256)
with suppress(events.Stopped), events.listening(StopEarly()):
    factorize(inputs.matrix()[0][:280], "stores/stopped.zarr", half_life=256)
for lock in Path("stores").glob(".*.lock"):
    lock.unlink()
shutil.make_archive("format-1", "xztar", "stores")

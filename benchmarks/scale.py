"""Memory and time as the input grows: `python benchmarks/scale.py chunks | budget | huge FOLDER`."""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import zarr
from support import row, seconds, write_matrix

from ormf.pipeline import events, factorize
from ormf.video.scene import generate_scene


def measured(label: str, command: str, source: str, folder: Path, memory: str, *more: str) -> None:
    """The command's own peak, as the kernel saw it. A small launcher keeps this process's size out of it."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    job = [
        sys.executable,
        "-m",
        "ormf.flows",
        command,
        source,
        str(folder / "out.zarr"),
        "--memory",
        memory,
        *more,
    ]
    began = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", launcher, *job])) * 1024
    row(label, memory, f"{peak / 1e6:.0f} MB", f"{time.perf_counter() - began:.1f} s")
    shutil.rmtree(folder / "out.zarr")


def write_video(path: Path, n_frames: int) -> str:
    frames = generate_scene(500, 240, 320, seed=0)[0]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=320, height=240)
        for frame in itertools.islice(itertools.cycle(frames), n_frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return str(path)


def budget(folder: Path) -> None:
    for dtype, n, by_columns in itertools.product(
        ("float32", "float16", "uint8"), (6000, 60_000), (False, True)
    ):
        if n > 6000 or not by_columns:
            source = write_matrix(
                folder / "in.zarr", n, 10_000, (n, 100) if by_columns else (200, 10_000), dtype
            )
            measured(
                f"{n:,} × 10,000 {dtype}" + ", chunked by columns" * by_columns,
                "factorize",
                source,
                folder,
                "800MB",
            )
    for n in (1000, 10_000):
        measured(f"{n:,} frames of 320×240", "separate", write_video(folder / "in.mp4", n), folder, "800MB")


def huge(folder: Path) -> None:
    source = write_matrix(folder / "in.zarr", 750_000, 10_000, (200, 10_000))
    measured("750,000 × 10,000 float32 (30 GB)", "factorize", source, folder, "2GB")


class _Clock(events.Listener):
    def __init__(self) -> None:
        self.times: dict[str, list[float]] = {}

    def progress(self, progress: events.Progress) -> None:
        self.times.setdefault(progress.phase, []).append(time.perf_counter())


def chunks(folder: Path) -> None:
    """Every chunk is a link to the same file, which makes 100,000 of them quick to create."""
    for n_chunks in (1000, 10_000, 100_000):
        source = folder / f"{n_chunks}.zarr"
        write_matrix(source, 32, 64, (32, 64), rank=3)
        zarr.open_array(source, mode="r+").resize((32 * n_chunks, 64))
        for index in range(1, n_chunks):
            (source / "c" / str(index)).mkdir()
            (source / "c" / str(index) / "0").symlink_to("../0/0")
        clock = _Clock()
        with events.listening(clock):
            taken = seconds(lambda source=source: factorize(source, source.with_suffix(".out"), rank=3))
        steps = (
            f"{np.median(np.diff(clock.times[phase])) * 1e3:.0f} ms" for phase in ("learning", "encoding")
        )
        row(f"{n_chunks:,} chunks", *steps, f"{taken:.1f} s")


if __name__ == "__main__":
    tasks = {"chunks": chunks, "budget": budget, "huge": huge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder", help="for scratch files: `huge` needs 15 GB")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        tasks[given.task](Path(scratch))

"""Time `ormf separate`, zarr in to zarr out, against OpenCV's MOG2 with a 5×5 median.

    python benchmarks/video_speed.py rates     steady frames a second, the decode-only ceiling, disk per frame
    python benchmarks/video_speed.py file      the same from an H.264 file
    python benchmarks/video_speed.py long      memory and speed along 100,000 frames

The input is the generated street, or with --video the start of a clip at each size, played forwards and
backwards for as long as needed. MOG2 gets the same reader, and reads and writes on threads of their own.
A steady rate is timed within a run, over whole segments, once the start is behind it. The runs take turns,
and each ratio is the median of those between neighbouring runs.
"""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
import zarr
from zarr.codecs import BloscCodec

from ormf.batches import batches
from ormf.pipeline import events, separate
from ormf.pipeline.sources import Source, open_source
from ormf.video.scene import stream_scene
from ormf.video.settings import VideoSettings

CHUNK = 16
LZ4 = BloscCodec(cname="lz4", clevel=5, shuffle="noshuffle")
SETTINGS = VideoSettings()


def footage(video: Path | None, n_frames: int, width: int, height: int) -> Iterator[np.ndarray]:
    if video is None:
        yield from (frame for frame, _ in stream_scene(n_frames, height, width))
        return
    with open_source(video) as source:
        for index in range(n_frames):
            frame = source.read(index, index + 1).reshape(*source.layout.features.values())
            yield cv2.resize(frame, (width, height), interpolation=cv2.INTER_CUBIC)


class Clip:
    """Inputs of any length whose chunks are links to those of one loop."""

    def __init__(self, folder: Path, video: Path | None, size: str, n_frames: int) -> None:
        width, height = map(int, size.split("x"))
        self.folder, self.shape, self.n_chunks = folder, (height, width, 3), 2 * (n_frames // CHUNK)
        frames, loop = footage(video, n_frames, width, height), self._create("loop", self.n_chunks * CHUNK)
        for index in range(self.n_chunks // 2):
            chunk = np.stack([next(frames) for _ in range(CHUNK)])
            loop.blocks[index], loop.blocks[self.n_chunks - 1 - index] = chunk, chunk[::-1]

    def _create(self, name: str, n_frames: int) -> zarr.Array:
        return zarr.create_array(
            self.folder / f"{name}.zarr",
            shape=(n_frames, *self.shape),
            chunks=(CHUNK, *self.shape),
            dtype="uint8",
            compressors=LZ4,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=("frame", "y", "x", "channel"),
        )

    def of_length(self, n_frames: int) -> Path:
        path = self.folder / f"{n_frames}.zarr"
        if not path.exists():
            self._create(str(n_frames), n_frames)
            for index in range(-(-n_frames // CHUNK)):
                os.link(self.folder / f"loop.zarr/c.{index % self.n_chunks}.0.0.0", path / f"c.{index}.0.0.0")
        return path


def minibatches(source: Source) -> Iterator[tuple[int, np.ndarray]]:
    """Two are read ahead."""
    ranges = list(batches(0, source.layout.n_samples, CHUNK))
    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(source.read, *each) for each in ranges)
        waiting = deque(islice(reads, 2))
        for start, stop in ranges:
            waiting.extend(islice(reads, 1))
            yield start, waiting.popleft().result().reshape(stop - start, *source.layout.features.values())


class Tracker(events.Listener):
    """The frames done, the time and the resident memory, after each step of learning."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float, int]] = []

    def mark(self, done: int) -> None:
        self.points.append((done, time.perf_counter(), psutil.Process().memory_info().rss))

    def progress(self, progress: events.Progress) -> None:
        if progress.phase == "learning":
            self.mark(progress.done)

    def steady_rate(self) -> float:
        done, clock, _ = np.array([point for point in self.points if point[0] >= SETTINGS.segment_frames]).T
        return (done[-1] - done[0]) / (clock[-1] - clock[0])


def decode_only(path: Path, output: Path, tracker: Tracker) -> None:
    with open_source(path) as source:
        for start, _ in minibatches(source):
            tracker.mark(start)


def ormf(path: Path, output: Path, tracker: Tracker, keep: str = "all") -> None:
    with events.listening(tracker):
        separate(path, output, keep=keep)


def mog2(path: Path, output: Path, tracker: Tracker) -> None:
    subtractor, writes = cv2.createBackgroundSubtractorMOG2(), []
    with open_source(path) as source, ThreadPoolExecutor(1) as writer:  # once, as opening a video decodes it
        shape = source.layout.n_samples, *list(source.layout.features.values())[:2]
        config = {"write_empty_chunks": True}
        masks = zarr.create_array(
            output, shape=shape, chunks=(CHUNK, *shape[1:]), dtype="uint8", compressors=LZ4, config=config
        )
        for start, frames in minibatches(source):
            found = np.stack([cv2.medianBlur(subtractor.apply(frame), 5) for frame in frames])
            writes.append(writer.submit(masks.__setitem__, slice(start, start + len(found)), found))
            tracker.mark(start)
    for write in writes:
        write.result()


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def race(path: Path, output: Path, n_frames: int, arguments: argparse.Namespace) -> dict[str, str]:
    runners = {"decode only": decode_only, "MOG2": mog2, "ormf": partial(ormf, keep=arguments.keep)}
    whole, steady = np.empty((2, arguments.repeats, len(runners)))
    with open_source(path) as source:
        separate(next(minibatches(source))[1], output)  # loads the kernels
    for run in np.ndindex(whole.shape):
        shutil.rmtree(output, ignore_errors=True)
        tracker = Tracker()
        whole[run] = seconds(list(runners.values())[run[1]], path, output, tracker)
        steady[run] = tracker.steady_rate()
    ratios, typical = steady[:, 2] / steady[:, 1], np.median(steady, axis=0)
    sizes = {
        part.name: disk_bytes(part) / n_frames / 1e3 for part in output.iterdir() if part.name != "state"
    }
    parts = (f"{sizes.get(name, 0):.1f}" for name in ("outliers", "mask", "dictionary_history"))
    return {f"{name}, frames/s": f"{rate:.0f}" for name, rate in zip(runners, typical, strict=True)} | {
        "steady ratio": f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
        f"ratio over {n_frames:,} frames": f"{np.median(whole[:, 1] / whole[:, 2]):.2f}",
        "kB a frame, state aside": f"{sum(sizes.values()):.1f}",
        "outliers, mask, versions": ", ".join(parts),
    }


def rates(clip: Clip, arguments: argparse.Namespace) -> dict[str, str]:
    n_frames = arguments.frames or 2560
    return race(clip.of_length(n_frames), clip.folder / "out.zarr", n_frames, arguments)


def file(clip: Clip, arguments: argparse.Namespace) -> dict[str, str]:
    n_frames, path, output = arguments.frames or 2560, clip.folder / "clip.mp4", clip.folder / "out.zarr"
    with av.open(path, "w") as movie, open_source(clip.of_length(n_frames)) as source:
        stream = movie.add_stream(
            "libx264", 25, {"preset": "veryfast"}, width=clip.shape[1], height=clip.shape[0]
        )
        for _, frames in minibatches(source):
            for frame in frames:
                movie.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        movie.mux(stream.encode())
    return {"file, kB a frame": f"{path.stat().st_size / n_frames / 1e3:.1f}"} | race(
        path, output, n_frames, arguments
    )


def long(clip: Clip, arguments: argparse.Namespace) -> dict[str, str]:
    n_frames, tracker = arguments.frames or 100_000, Tracker()
    ormf(clip.of_length(n_frames), clip.folder / "out.zarr", tracker)
    done, clock, resident = np.array(tracker.points).T
    edges = np.unique(np.searchsorted(done, np.linspace(0, done[-1], 6)))
    return {
        f"to frame {done[b]:,.0f}": f"{(done[b] - done[a]) / (clock[b] - clock[a]):.0f} frames/s, "
        f"{resident[a : b + 1].max() / 1e6:.0f} MB"
        for a, b in pairwise(edges)
    }


def main() -> None:
    measures = {"rates": rates, "file": file, "long": long}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("--video", type=Path, help="a colour clip, in place of the generated street")
    parser.add_argument("--sizes", nargs="+", help="default: 320x240 720x480 1920x1080; for long, the first")
    parser.add_argument("--frames", type=int, help="1,024 or more. Default: 2,560; for long, 100,000")
    parser.add_argument("--loop", type=int, default=128, help="different frames in the input")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", choices=["all", "masks"], default="all")
    arguments = parser.parse_args()
    sizes = arguments.sizes or ["320x240", "720x480", "1920x1080"][: 1 if arguments.measure == "long" else 3]
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            row = measures[arguments.measure](
                Clip(Path(folder), arguments.video, size, arguments.loop), arguments
            )
        if size == sizes[0]:
            print(f"| Size | {' | '.join(row)} |\n|{' --- |' * (len(row) + 1)}")
        print(f"| {size} | {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()

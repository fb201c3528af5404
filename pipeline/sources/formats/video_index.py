"""Decoding a video, and the index of its frames that one pass over it gives."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import av
import numpy as np

from ormf.pipeline.sources.files import File, UnreadableError
from ormf.pipeline.sources.threads import THREADS

REFERENCE_FRAMES = 16  # the most that H.264 and HEVC keep
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_NOT_VIDEO = {"tty", "hls", "dash", "concat"}  # text, which FFmpeg would draw, and playlists
_EARLIEST_CLOCK = 631152000  # 1990; a recorder whose clock was never set starts in 1904 or 1970
_NO_STAMP = -(2**63)
_TS_PACKET_BYTES = 188, 192, 204  # plain, on Blu-ray and AVCHD, and with error correction


@dataclass
class Pass:
    """What one run of the decoder came across."""

    errors: int = 0
    tick: float = 0.0
    rate: float = 0.0
    claimed_frames: int = 0
    claimed_end: float = 0.0
    """The time at which the header says that the longest track ends, which may be the sound."""
    reached: float | None = None
    began: float | None = None
    """When the file says that it was recorded, in seconds since 1970."""


@dataclass
class Index:
    """The frames of a file, from decoding it all: headers give wrong counts or none."""

    threads: int
    found: Pass = field(default_factory=Pass)
    stamps: array[int] = field(default_factory=lambda: array("q"))
    keyframes: array[int] = field(default_factory=lambda: array("q"))
    checksums: array[int] = field(default_factory=lambda: array("I"))
    last_duration: int = 0
    sizes: set[tuple[int, int]] = field(default_factory=set)
    seekable: bool = True
    """False once seeks have failed to give the frames that this pass gave."""


def decode(file: File, threads: int, found: Pass, stamp: int | None = None) -> Generator[Any]:
    """The frames from the start, or from about `stamp`, stepping over damage."""
    with ExitStack() as stack:
        handle = f"file:{file.path}" if file.is_local else stack.enter_context(file.open())
        # A playlist may pose as a video, and must not make FFmpeg fetch what it lists.
        options = {"protocol_whitelist": "file"}
        container = stack.enter_context(av.open(handle, "r", container_options=options, **ANY_TAGS))
        stream: Any = max(container.streams.video, key=_worth, default=None)
        if stream is None or stream.codec_context is None or container.format.name in _NOT_VIDEO:
            raise UnreadableError(f"{file.label} holds no video that can be decoded; give a video file")
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
        found.tick, found.rate = float(stream.time_base), float(stream.guessed_rate or 25)
        found.claimed_frames = stream.frames
        found.claimed_end = ((container.duration or 0) + min(container.start_time or 0, 0)) / av.time_base
        found.began = _began(container)
        if container.format.name == "mpegts":  # it has no header to compare with, but packets of one size
            found.errors += all(file.n_bytes % size for size in _TS_PACKET_BYTES)
        if stamp is not None:
            container.seek(stamp, stream=stream)
        packets = container.demux()
        while True:
            packet = None
            try:
                packet = next(packets, None)
            except av.FFmpegError as error:
                if isinstance(error, OSError) and not file.is_local:
                    raise
                found.errors += 1
            if packet is not None:
                if (at := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (at + (packet.duration or 0)) * float(packet.time_base)
                    found.reached = max(found.reached or 0.0, end)
                # An empty packet is a dropped frame, which the decoder would take for the end.
                if packet.stream_index != stream.index or not packet.size:
                    continue
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                found.errors += 1
                frames = []
            found.errors += (packet is not None and packet.is_corrupt) or any(f.is_corrupt for f in frames)
            yield from frames
            if packet is None:
                return


def _began(container: Any) -> float | None:
    """Some recorders stamp frames with the clock's time. Others tag the file."""
    began = (container.start_time or 0) / av.time_base
    tags = {name.lower(): text for name, text in container.metadata.items()}
    for text in filter(None, map(tags.get, ("creation_time", "date"))):
        with suppress(ValueError):
            tagged = datetime.fromisoformat(text)
            if began < _EARLIEST_CLOCK and ":" in text:
                began = tagged.replace(tzinfo=tagged.tzinfo or UTC).timestamp()
    return began if began >= _EARLIEST_CLOCK else None


def is_video(file: File) -> bool:
    """Whether FFmpeg finds moving pictures in a file."""
    with suppress(av.FFmpegError, UnreadableError), closing(decode(file, 1, Pass())) as frames:
        return len(list(islice(frames, 2))) == 2
    return False


def _worth(stream: Any) -> tuple[bool, int]:
    """The main picture is the largest that is not cover art."""
    codec = stream.codec_context
    is_cover = av.stream.Disposition.attached_pic in stream.disposition
    return not is_cover, codec.width * codec.height if codec else 0


def stamp_of(frame: Any) -> int:
    return _NO_STAMP if frame.pts is None else frame.pts


def checksum(frame: Any) -> int:
    plane = frame.planes[0]
    lines = np.frombuffer(plane, np.uint8)[: plane.height * abs(plane.line_size)].reshape(plane.height, -1)
    return zlib.crc32(np.ascontiguousarray(lines[:, : plane.width]).data)


def seconds(index: Index) -> np.ndarray:
    """The time of each frame since the first, and then the time at which the last one ends."""
    stamps = np.array(index.stamps)
    usual = 1 / index.found.rate
    if (stamps == _NO_STAMP).any():
        known = np.flatnonzero(stamps != _NO_STAMP)
        steps = np.full(len(stamps) - 1, usual)
        if len(known) > 1:
            between = np.diff(known)
            steps[known[0] : known[-1]] = np.repeat(np.diff(stamps[known]) / between, between)
            steps[known[0] : known[-1]] *= index.found.tick
    else:
        moved = np.abs(np.argsort(stamps, kind="stable") - np.arange(len(stamps))).max()
        if moved <= REFERENCE_FRAMES and len(np.unique(stamps)) == len(stamps):
            stamps.sort()  # AVI stamps B-frames in the order in which they are decoded
        steps = np.diff(stamps) * index.found.tick
        if (steps > 0).all():
            times = (stamps - stamps[0]) * index.found.tick
            return np.append(times, times[-1] + (index.last_duration * index.found.tick or usual))
    # The clock starts again where recordings were spliced.
    return np.concatenate([[0], np.cumsum(np.append(np.where(steps > 0, steps, usual), usual))])


def scan(file: File) -> Index:
    index = _scan(file, THREADS)
    if index.found.errors and index.threads > 1:
        index = _scan(file, 1)  # threads conceal damage differently from one run to the next
    return index


def _scan(file: File, threads: int) -> Index:
    index = Index(threads)
    with closing(decode(file, threads, index.found)) as frames:
        for number, frame in enumerate(frames):
            index.sizes.add((frame.width, frame.height))
            index.stamps.append(stamp_of(frame))
            index.last_duration = frame.duration or 0
            if frame.key_frame and frame.pts is not None:
                index.keyframes.append(number)
                index.checksums.append(checksum(frame))
    return index

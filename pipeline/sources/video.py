"""A video file: every frame that can be decoded, once, with its true time."""

from __future__ import annotations

import bisect
import zlib
from array import array
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
import xarray as xr
from av.video.reformatter import VideoReformatter
from dask.system import CPU_COUNT

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import ALL_FEATURES, Indices, Request, Source
from ormf.pipeline.sources.fields import require_first_axis
from ormf.pipeline.sources.files import File, UnreadableError, reading
from ormf.pipeline.sources.images import frame_layout

_NO_STAMP = -(2**63)
_THREADS = min(CPU_COUNT, 4)
_REFERENCE_FRAMES = 16  # the most that H.264 and HEVC keep
_LIBRARY_BYTES = 24 << 20
_SEEK_FRAMES = 16  # a seek reopens the file, which costs about as much as decoding this many small frames


def open_file(file: File, request: Request, resources: ExitStack) -> VideoSource:
    return VideoSource(file, request)


@dataclass
class _Pass:
    """What one run of the decoder came across."""

    errors: int = 0
    tick: float = 0.0
    rate: float = 0.0
    claimed_frames: int = 0
    claimed_seconds: float = 0.0


@dataclass
class _Index:
    """The frames of a file, from decoding it all: headers give wrong counts or none."""

    found: _Pass = field(default_factory=_Pass)
    stamps: array[int] = field(default_factory=lambda: array("q"))
    keyframes: array[int] = field(default_factory=lambda: array("q"))
    checksums: array[int] = field(default_factory=lambda: array("I"))
    last_duration: int = 0


def _decode(file: File, threads: int, found: _Pass, stamp: int | None = None) -> Generator[Any]:
    """The frames from the start, or from about `stamp`, stepping over damage."""
    with ExitStack() as stack:
        handle = f"file:{file.path}" if file.is_local else stack.enter_context(file.open())
        # A playlist may pose as a video, and must not make FFmpeg fetch what it lists.
        options = {"protocol_whitelist": "file"}
        container = stack.enter_context(av.open(handle, mode="r", options=options, metadata_errors="ignore"))
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise UnreadableError(f"{file.label} holds no video that can be decoded; give a video file")
        stream.thread_type, stream.thread_count = "AUTO", threads
        found.tick, found.rate = float(stream.time_base), float(stream.guessed_rate or 25)
        found.claimed_frames = stream.frames
        found.claimed_seconds = _claimed_seconds(container, stream)
        if stamp is not None:
            container.seek(stamp, stream=stream)
        packets = container.demux(stream)
        while True:
            packet = None
            try:
                packet = next(packets, None)
            except av.FFmpegError as error:
                if isinstance(error, OSError) and stamp is not None:
                    raise
                found.errors += 1
            if packet is not None and not packet.size:
                continue  # a dropped frame, which the decoder would take for the end
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                found.errors += 1
                frames = []
            found.errors += (packet is not None and packet.is_corrupt) or any(f.is_corrupt for f in frames)
            yield from frames
            if packet is None:
                return


def _claimed_seconds(container: Any, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Matroska gives only the whole file's end, which a longer sound track would set.
    if len(container.streams) == 1 and container.duration:
        return (container.duration - max(container.start_time or 0, 0)) / av.time_base
    return 0.0


def _stamp(frame: Any) -> int:
    return _NO_STAMP if frame.pts is None else frame.pts


def _checksum(frame: Any) -> int:
    plane = frame.planes[0]
    lines = np.frombuffer(plane, np.uint8)[: plane.height * abs(plane.line_size)].reshape(plane.height, -1)
    return zlib.crc32(np.ascontiguousarray(lines[:, : plane.width]).data)


def _seconds(index: _Index) -> np.ndarray:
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
        if np.abs(np.argsort(stamps, kind="stable") - np.arange(len(stamps))).max() <= _REFERENCE_FRAMES:
            stamps.sort()  # AVI stamps B-frames in the order in which they are decoded
        steps = np.diff(stamps) * index.found.tick
        if (steps > 0).all():
            times = (stamps - stamps[0]) * index.found.tick
            return np.append(times, times[-1] + (index.last_duration * index.found.tick or usual))
    # The clock starts again where recordings were spliced.
    return np.concatenate([[0], np.cumsum(np.append(np.where(steps > 0, steps, usual), usual))])


class VideoSource(Source):
    def __init__(self, file: File, request: Request) -> None:
        self._file, self.identity = file, file.label
        self._frames: Generator[Any] | None = None
        self._position = 0
        self._threads = _THREADS
        self._index = self._scan()
        if self._index.found.errors and self._threads > 1:
            self._threads = 1  # threads conceal damage differently from one run to the next
            self._index = self._scan()
        found, count = self._index.found, len(self._index.stamps)
        if not count:
            raise UnreadableError(f"{file.label} has no frame that can be decoded; check that it is whole")
        self._times = _seconds(self._index)
        self.seconds = float(self._times[-1])
        rate = count / self.seconds
        rate = found.rate if abs(rate - found.rate) * self.seconds < 0.5 else rate
        self.layout = frame_layout(count, self._shape, self._dtype, {"frame_rate": rate})
        require_first_axis(["frame", *self.layout.features], request.sample_dims, file.label)
        frame_bytes = self.layout.n_features * self.layout.dtype.itemsize
        self.overhead_bytes = _LIBRARY_BYTES + (_REFERENCE_FRAMES + 2 * self._threads) * frame_bytes
        self._reformatter = VideoReformatter()

        longest_step = float(np.diff(self._times).max())
        cut_short = found.claimed_seconds - self.seconds > 3 * longest_step
        self.is_damaged = bool(found.errors) or cut_short
        if self.is_damaged:
            self.notes = (f"{file.label} is damaged or cut short; its {count} decodable frames are used",)
        elif found.claimed_frames > count:
            self.notes = (f"{file.label} claims {found.claimed_frames} frames and has {count}",)

    def _scan(self) -> _Index:
        index = _Index()
        with closing(_decode(self._file, self._threads, index.found)) as frames:
            for number, frame in enumerate(frames):
                if not number:
                    self._describe(frame)
                elif (frame.width, frame.height) != self._size:
                    raise OrmfError(
                        f"{self._file.label} changes from {self._size[0]}×{self._size[1]} to {frame.width}×"
                        f"{frame.height} at frame {number}; cut it there, or scale it to one size"
                    )
                index.stamps.append(_stamp(frame))
                index.last_duration = frame.duration or 0
                if frame.key_frame and frame.pts is not None:
                    index.keyframes.append(number)
                    index.checksums.append(_checksum(frame))
        return index

    def _describe(self, frame: Any) -> None:
        self._size = frame.width, frame.height
        self._turns = round(frame.rotation / 90) % 4
        deep = max(component.bits for component in frame.format.components) > 8
        grey = frame.format.name.startswith(("gray", "ya", "mono"))
        self._format = [["rgb24", "rgb48le"], ["gray", "gray16le"]][grey][deep]
        self._dtype = np.dtype(np.uint16 if deep else np.uint8)
        self._shape = (self._size if self._turns % 2 else self._size[::-1]) + (() if grey else (3,))

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        for row, number in zip(out, range(start, stop), strict=True):
            row[:] = self._picture(number).reshape(-1)[features]
        return out

    def read_rows(self, indices: Indices) -> np.ndarray:
        # Frames that are stepped over are decoded but not converted, so `read` is already the cheapest way.
        out = np.empty((len(indices), *self._shape), self.layout.dtype)
        for row, number in zip(out, indices, strict=True):
            row[...] = self._picture(int(number))
        return out.reshape(len(out), self.layout.n_features)

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        return {"time": xr.Variable("frame", self._times[:-1][start:stop].copy(), {"units": "s"})}

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
        self._frames = None

    def _picture(self, number: int) -> np.ndarray:
        if not 0 <= number < self.layout.n_samples:
            raise IndexError(f"there is no frame {number}")
        try:
            with reading(self._file.label):
                frame = self._reformatter.reformat(self._frame(number), format=self._format)
        except BaseException:
            self.close()  # so that a retry does not go on from an unknown place
            raise
        return np.rot90(frame.to_ndarray(), self._turns)

    def _frame(self, number: int) -> Any:
        keyframes = self._index.keyframes
        key = bisect.bisect_right(keyframes, number) - 1
        ahead = key >= 0 and keyframes[key] > self._position + _SEEK_FRAMES
        if self._frames is None or number < self._position or (ahead and self._seekable):
            # A seek may land late, so aim at earlier keyframes in turn.
            for aim in (key, key - 1, key - 3):
                if aim > 0 and self._seekable and (frame := self._seek(aim, key, number)) is not None:
                    return frame
            self._seekable &= key <= 3
            self.close()
            self._frames, self._position = _decode(self._file, self._threads, _Pass()), 0
        frame = self._advance(number, check=False)
        if frame is None:
            raise OrmfError(f"{self._file.label} changed while it was read; run again once it is complete")
        return frame

    _seekable = True

    def _seek(self, aim: int, key: int, number: int) -> Any:
        """Frame `number`, if a seek to keyframe `aim` gives a keyframe up to `key` exactly as it was."""
        index = self._index
        self.close()
        self._frames = _decode(self._file, self._threads, _Pass(), index.stamps[index.keyframes[aim]])
        wanted = {index.stamps[index.keyframes[k]]: k for k in range(aim, key + 1)}
        try:
            for frame in self._frames:
                k = wanted.get(_stamp(frame))
                if k is not None and frame.key_frame and _checksum(frame) == index.checksums[k]:
                    self._position = index.keyframes[k] + 1
                    return frame if index.keyframes[k] == number else self._advance(number, check=True)
                if _stamp(frame) > max(wanted):
                    break
        except av.FFmpegError:
            pass
        return None

    def _advance(self, number: int, check: bool) -> Any:
        for frame in self._frames or ():
            self._position += 1
            if check and _stamp(frame) != self._index.stamps[self._position - 1]:
                break
            if self._position > number:
                return frame
        return None

"""A video file: every frame that can be decoded, once, with its true time."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import av
import numpy as np
import xarray as xr
from av.video.reformatter import VideoReformatter

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import ALL_FEATURES, Indices, Layout, Request, Source
from ormf.pipeline.sources.fields import refuse_var, require_first_axis
from ormf.pipeline.sources.files import File, UnreadableError, reading
from ormf.pipeline.sources.formats.images import frame_layout, upright
from ormf.pipeline.sources.formats.video_index import (
    REFERENCE_FRAMES,
    Index,
    Pass,
    checksum,
    decode,
    scan,
    seconds,
    stamp_of,
)
from ormf.pipeline.sources.threads import THREADS
from ormf.pipeline.sources.times import as_dates, time_in_name

_PIXEL_FORMATS = {(2, 1): "gray", (2, 2): "gray16le", (3, 1): "rgb24", (3, 2): "rgb48le"}  # by axes and bytes
_LIBRARY_BYTES = 24 << 20
_KEYFRAMES_BACK = 0, 1, 3, 7  # a seek may land late, so earlier keyframes are aimed at in turn
_SLACK_SECONDS = 0.25  # headers count the padding of a sound track
_SEEK_FRAMES = 16  # a seek reopens the file, which costs about as much as decoding this many small frames


def open_file(file: File, request: Request, resources: ExitStack) -> VideoSource:
    return VideoSource(file, request)


class VideoSource(Source):
    def __init__(self, file: File, request: Request) -> None:
        self._file, self.identity = file, file.label
        # With two decoders, looking ahead and coming back needs no seek, however rare keyframes are.
        self._cursors = _Cursor(file), _Cursor(file)
        self._indexes = request.indexes
        self._reformatter = VideoReformatter()
        found = Pass()
        with closing(decode(file, 1, found)) as frames:
            first = next(frames, None)
        if first is None:
            raise UnreadableError(f"{file.label} has no frame that can be decoded; check that it is whole")
        self._lock = threading.Lock()
        self._orientation = _orientation(first)
        self._shape, dtype = _picture_format(first, self._orientation)
        self._began = time_in_name(file.label) or found.began
        self.layout = frame_layout(0, self._shape, dtype, {})
        require_first_axis(["frame", *self.layout.features], request.sample_dims, file.label)
        refuse_var(request.var, file.label)
        frame_bytes = self.layout.n_features * dtype.itemsize

        if request.known and request.known.seconds:
            count, self.seconds, self.memo = (
                request.known.n_samples,
                request.known.seconds,
                request.known.memo,
            )
        else:
            count, self.seconds = len(self._index.stamps), float(self._times[-1])
            self.memo = max(width * height for width, height in self._index.sizes)  # the most pixels
            self._report(count)
        growth = max((self.memo or 0) / (first.width * first.height), 1)
        decoder_bytes = (REFERENCE_FRAMES + 2 * THREADS) * sum(plane.buffer_size for plane in first.planes)
        self.overhead_bytes = (
            _LIBRARY_BYTES + int(len(self._cursors) * decoder_bytes * growth) + 3 * frame_bytes
        )
        # The header's rate is exact where it fits; otherwise the rate changes, and this is its mean.
        rate = found.rate if abs(count - found.rate * self.seconds) < 0.5 else count / self.seconds
        self.layout = frame_layout(count, self._shape, dtype, {"frame_rate": rate})

    @cached_property
    def _index(self) -> Index:
        if self._file not in self._indexes:
            with reading(self._file.label):
                self._indexes[self._file] = scan(self._file)
        return self._indexes[self._file]

    @cached_property
    def _times(self) -> np.ndarray:
        return seconds(self._index)

    def _report(self, count: int) -> None:
        found, label = self._index.found, self._file.label
        slack = max(_SLACK_SECONDS, 3 * float(np.diff(self._times).max()))
        cut_short = found.reached is not None and found.claimed_end - found.reached > slack
        self.is_damaged = bool(found.errors) or cut_short
        if self.is_damaged:
            self.notes = (f"{label} is damaged or cut short; its {count} decodable frames are used",)
        elif found.claimed_frames > count:
            self.notes = (f"{label} claims {found.claimed_frames} frames and has {count}",)
        if len(self._index.sizes) > 1:
            self.notes += (f"{label} changes its frame size; all frames are scaled to the first size",)

    def conform(self, layout: Layout) -> None:
        if (layout.features, layout.dtype) != (self.layout.features, self.layout.dtype):
            self.notes += (
                f"{self._file.label} is converted to the frame size and colours of the first clip",
            )
            self._shape = tuple(layout.features.values())
            self.layout = replace(self.layout, features=layout.features, dtype=layout.dtype)

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        with self._lock:
            for row, number in zip(out, range(start, stop), strict=True):
                row[:] = self._picture(number).reshape(-1)[features]
        return out

    def read_rows(self, indices: Indices) -> np.ndarray:
        """Frames that are stepped over are decoded, as later ones need them, but not converted."""
        out = np.empty((len(indices), *self._shape), self.layout.dtype)
        with self._lock:
            for row, number in zip(out, indices, strict=True):
                row[...] = self._picture(int(number))
        return out.reshape(len(out), self.layout.n_features)

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        times = self._times[:-1][start:stop].copy()
        clock = {"clock": xr.Variable("frame", as_dates(self._began + times))} if self._began else {}
        return {"time": xr.Variable("frame", times, {"units": "s"})} | clock

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()

    def _picture(self, number: int) -> np.ndarray:
        if not 0 <= number < self.layout.n_samples:
            raise IndexError(f"there is no frame {number}")
        behind = [cursor for cursor in self._cursors if cursor.is_open and cursor.position <= number]
        if behind:
            cursor = max(behind, key=lambda cursor: cursor.position)
        else:
            cursor = min(self._cursors, key=lambda cursor: (cursor.is_open, cursor.position))
        height, width = self._shape[1::-1] if self._orientation > 4 else self._shape[:2]
        pixels = _PIXEL_FORMATS[len(self._shape), self.layout.dtype.itemsize]
        try:
            with reading(self._file.label):
                frame = self._reformatter.reformat(cursor.frame(number, self._index), width, height, pixels)
        except BaseException:
            cursor.close()  # so that a retry does not go on from an unknown place
            raise
        return upright(frame.to_ndarray(), self._orientation)


class _Cursor:
    """A decoder, and the number of the frame that it gives next."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._frames: Generator[Any] | None = None
        self.position = 0

    @property
    def is_open(self) -> bool:
        return self._frames is not None

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
        self._frames = None

    def frame(self, number: int, index: Index) -> Any:
        key = bisect.bisect_right(index.keyframes, number) - 1
        ahead = index.seekable and key >= 0 and index.keyframes[key] > self.position + _SEEK_FRAMES
        if not self.is_open or number < self.position or ahead:
            aims = [key - back for back in _KEYFRAMES_BACK if key - back > 0 and index.seekable]
            for aim in aims:
                if (frame := self._seek(index, aim, key, number)) is not None:
                    return frame
            index.seekable &= len(aims) < len(_KEYFRAMES_BACK)
            self.close()
            self._frames, self.position = decode(self._file, index.threads, Pass()), 0
        frame = self._advance(number, None)
        if frame is None:
            raise OrmfError(f"{self._file.label} changed while it was read; run again once it is complete")
        return frame

    def _seek(self, index: Index, aim: int, key: int, number: int) -> Any:
        """Frame `number`, if a seek to keyframe `aim` gives a keyframe up to `key` exactly as it was."""
        self.close()
        self._frames = decode(self._file, index.threads, Pass(), index.stamps[index.keyframes[aim]])
        wanted = {index.stamps[index.keyframes[k]]: k for k in range(aim, key + 1)}
        try:
            for frame in self._frames:
                k = wanted.get(stamp_of(frame))
                if k is not None and frame.key_frame and checksum(frame) == index.checksums[k]:
                    self.position = index.keyframes[k] + 1
                    return frame if index.keyframes[k] == number else self._advance(number, index.stamps)
                if stamp_of(frame) > max(wanted):
                    break
        except av.FFmpegError:
            pass  # this container cannot seek
        return None

    def _advance(self, number: int, stamps: Sequence[int] | None) -> Any:
        for frame in self._frames or ():
            self.position += 1
            if stamps is not None and stamp_of(frame) != stamps[self.position - 1]:
                break
            if self.position > number:
                return frame
        return None


def _orientation(frame: Any) -> int:
    """The turn or mirroring that the display matrix asks for, by its number in EXIF."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    if abs(a) >= abs(b):
        return [[1, 4], [2, 3]][a < 0][d < 0]
    return [[5, 6], [8, 7]][b < 0][c < 0]


def _picture_format(frame: Any, orientation: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    deep = max(component.bits for component in frame.format.components) > 8
    grey = frame.format.name.startswith(("gray", "ya", "mono"))
    size = (frame.width, frame.height) if orientation > 4 else (frame.height, frame.width)
    return size if grey else (*size, 3), np.dtype(np.uint16 if deep else np.uint8)

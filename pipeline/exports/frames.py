"""A result's pictures, a frame at a time, as 8-bit (y, x, 1 or 3)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ormf.pipeline.events import checkpoint
from ormf.pipeline.results.series import spread
from ormf.pipeline.results.stored import Rows, Stored, holds
from ormf.pipeline.sources import Source
from ormf.warping import as_seen

_SPREAD_FRAMES, _SPREAD_SIDE = 9, 256
_TAIL = 0.1  # percent of the values that may be clipped at each end
_SILHOUETTE = 128


class Frames:
    """Holds one chunk of frames and one version of the dictionary."""

    def __init__(self, stored: Stored, source: Source | None) -> None:
        self.stored, self._source = stored, source
        self._shape = (*stored.features.values(), 1)[:3]
        names = "codes", "dictionary_version", "dictionary_history", "outliers", "mask", "transform"
        self._rows = {name: Rows(stored, name) for name in names if name in stored}
        self.levels = None if stored.record.input.dtype == "uint8" else self._levels()
        """The values that become black and white, where the input is not 8-bit."""
        self.n_stand_ins = 0
        """How many frames have been asked for that the input no longer has."""

    def _thinned(self, values: np.ndarray) -> np.ndarray:
        step = max(max(self._shape) // _SPREAD_SIDE, 1)
        return np.nan_to_num(values[::step, ::step])

    def _levels(self) -> tuple[float, float]:
        values = []
        for frame in spread(self.stored.n_samples, _SPREAD_FRAMES):
            values += [self._thinned(self._low_rank(frame)), self._thinned(self._rebuilt(frame))]
        low, high = map(float, np.percentile(values, [_TAIL, 100 - _TAIL]))
        return low, high if high > low else low + 1

    def _pixels(self, values: np.ndarray) -> np.ndarray:
        values = values.reshape(self._shape)[..., : 3 if self._shape[2] >= 3 else 1]
        if self.levels:
            values = (values - np.float32(self.levels[0])) * (255 / (self.levels[1] - self.levels[0]))
        elif values.dtype == np.uint8:
            return values
        return np.fmin(np.fmax(values + 0.5, 0), 255).astype(np.uint8)  # fmax turns a gap black

    def _low_rank(self, frame: int) -> np.ndarray:
        rows = self._rows
        atoms = rows["dictionary_history"][int(rows["dictionary_version"][frame])]
        canvas = np.tensordot(rows["codes"][frame], atoms, 1)
        return as_seen(canvas, rows["transform"][frame]) if "transform" in rows else canvas

    def _rebuilt(self, frame: int) -> np.ndarray:
        """Exact within the mask, where the whole residual is stored."""
        return self._low_rank(frame) + (self._rows["outliers"][frame] if "outliers" in self._rows else 0)

    def has_input(self, frames: range) -> bool:
        return holds(self._source, frames.start, frames.stop)

    def input(self, frame: int) -> np.ndarray:
        """Where it is gone, the background stands in, with the outliers or else a grey silhouette."""
        if self._source and self.has_input(range(frame, frame + 1)):
            return self._pixels(self._source.read(frame, frame + 1))
        self.n_stand_ins += 1
        pixels = self._pixels(self._rebuilt(frame))
        return pixels if "outliers" in self._rows else np.where(self.mask(frame), _SILHOUETTE, pixels)

    def background(self, frame: int) -> np.ndarray:
        return self._pixels(self._low_rank(frame))

    def mask(self, frame: int) -> np.ndarray:
        values = self._rows["mask" if "mask" in self._rows else "outliers"][frame]
        return np.asarray(values.reshape(*self._shape[:2], -1).any(axis=2, keepdims=True), np.uint8) * 255

    def foreground(self, frame: int) -> np.ndarray:
        return self.input(frame) & self.mask(frame)

    def side_by_side(self, frame: int) -> np.ndarray:
        pixels = self.input(frame)
        return np.hstack([pixels, self.background(frame), pixels & self.mask(frame)])

    def typical(self) -> int:
        """Of some evenly spaced frames, that whose background is nearest to the others'."""
        frames = spread(self.stored.n_samples, _SPREAD_FRAMES)
        backgrounds = np.array([self._thinned(self._low_rank(frame)).ravel() for frame in frames])
        return frames[np.abs(backgrounds - np.median(backgrounds, axis=0)).sum(axis=1).argmin()]

    def walk(self, frames: range) -> Iterator[int]:
        """Tells its progress, and stops when asked to."""
        for frame in frames:
            checkpoint("exporting", frame, self.stored.n_samples, "frames")
            yield frame

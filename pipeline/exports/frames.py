"""A result's pictures, a frame at a time, as 8-bit (y, x, 1 or 3)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ormf.pipeline.report.series import spread
from ormf.pipeline.report.stored import Stored
from ormf.pipeline.sources import Source
from ormf.pipeline.store.commit import rebuild

_LEVEL_FRAMES, _LEVEL_SIDE = 8, 256
_TAIL = 0.1  # percent of the values that may be clipped at each end


class Frames:
    """Holds one chunk of frames and one version of the dictionary."""

    def __init__(self, stored: Stored, what: str, source: Source | None) -> None:
        self._stored, self._what, self._source = stored, what, source
        self._shape = (*stored.features.values(), 1)[:3]
        self._version, self._atoms = -1, np.empty(0)
        is_ready = what == "mask" or stored.record.input["dtype"] == "uint8"
        self.levels = None if is_ready else self._levels()
        """The values that become black and white, where the input is not 8-bit."""

    def _levels(self) -> tuple[float, float]:
        stored, values = self._stored, []
        thin = tuple(slice(None, None, max(size // _LEVEL_SIDE, 1)) for size in stored.features.values())
        for frame in spread(stored.n_samples, _LEVEL_FRAMES):
            one = slice(frame, frame + 1)
            codes, versions = stored["codes"][one], stored["dictionary_version"][one]
            background = rebuild(codes, versions, stored["dictionary_history"], thin)
            values += [background, background + stored["outliers"][(one, *thin)]]
        low, high = map(float, np.percentile(np.nan_to_num(values), [_TAIL, 100 - _TAIL]))
        return low, high if high > low else low + 1

    def _pixels(self, values: np.ndarray) -> np.ndarray:
        values = values.reshape(self._shape)[..., : 3 if self._shape[2] >= 3 else 1]
        if self.levels:
            values = (values - np.float32(self.levels[0])) * (255 / (self.levels[1] - self.levels[0]))
        elif values.dtype == np.uint8:
            return values
        return np.fmin(np.fmax(values + 0.5, 0), 255).astype(np.uint8)  # fmax turns a gap black

    def _backgrounds(self, lines: slice) -> Iterator[np.ndarray]:
        stored = self._stored
        for code, version in zip(stored["codes"][lines], stored["dictionary_version"][lines], strict=True):
            if version != self._version:
                self._atoms = np.empty(0)  # so that two versions are never held
                self._version, self._atoms = version, stored["dictionary_history"][int(version)]
            yield np.tensordot(code, self._atoms, 1)

    def _block(self, lines: slice) -> Iterator[np.ndarray]:
        stored, what = self._stored, self._what
        if what == "background":
            yield from map(self._pixels, self._backgrounds(lines))
            return
        outliers = stored["outliers"][lines] if what != "mask" or "mask" not in stored else np.empty(0)
        masks: Any = (
            stored["mask"][lines] if "mask" in stored else outliers.reshape(-1, *self._shape).any(axis=3)
        )
        if what == "mask":
            yield from masks[..., None] * np.uint8(255)
            return
        for row, background in enumerate(self._backgrounds(lines)):
            if self._source:
                frame = self._pixels(self._source.read(lines.start + row, lines.start + row + 1))
            else:  # exact within the mask, where the whole residual is stored
                frame = self._pixels(background + outliers[row])
            foreground = frame * masks[row][..., None]
            yield (
                foreground
                if what == "foreground"
                else np.hstack([frame, self._pixels(background), foreground])
            )

    def __iter__(self) -> Iterator[np.ndarray]:
        for lines in self._stored.walk("outliers"):
            yield from self._block(lines)

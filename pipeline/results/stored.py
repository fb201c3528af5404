"""A result as of one commit, read a piece at a time: its arrays, its labels, and the input behind it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ormf.batches import batches
from ormf.errors import OrmfError
from ormf.pipeline import events
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.changes.reopening import reopen_input
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.times import ANY_YEAR
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.ledger import Ledger

_BLOCK_VALUES = 2**20
_MOST_DECODED = 2**35  # values: three minutes of 1080p
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Stored(Commit):
    """Samples are numbered in C order. A line is one step along the first sample dimension."""

    @property
    def name(self) -> str:
        return self.place.label.rstrip("/").replace("\\", "/").rsplit("/", 1)[-1]

    @property
    def samples(self) -> dict[str, int]:
        return self.sizes("outlier_score")

    @property
    def features(self) -> dict[str, int]:
        return dict(list(self.sizes("dictionary_history").items())[2:])

    @property
    def n_samples(self) -> int:
        return math.prod(self.samples.values())

    @property
    def n_lines(self) -> int:
        return next(iter(self.samples.values()))

    @property
    def line(self) -> int:
        return math.prod(list(self.samples.values())[1:])

    @property
    def rank(self) -> int:
        return self.sizes("codes")["atom"]

    @property
    def units(self) -> str:
        if "outliers" not in self:  # only the masks were kept
            return ""
        return str(self.record.array(self.place, "outliers").metadata["attributes"].get("units", ""))

    @property
    def is_drawn(self) -> bool:
        """Whether the samples were drawn at random, so that their order means nothing."""
        return self.record.kind in ("image", "network")

    @property
    def is_counts(self) -> bool:
        return self.record.details.noise_model.is_for_counts

    @property
    def is_timed(self) -> bool:
        return self.record.kind == "video" or self.record.details.recent_score is not None

    @property
    def holds_pictures(self) -> bool:
        shape = tuple(self.features.values())
        return len(shape) == 2 or (len(shape) == 3 and shape[2] <= _MOST_CHANNELS)

    def index(self, sample: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(sample, tuple(self.samples.values()))))

    def blocks(self, name: str, first_line: int = 0, stop: int | None = None) -> list[slice]:
        """Ranges of lines that end on the chunks of a variable, and are small enough to read at once."""
        array = self.record.array(self.place, name)
        chunk = array.chunks[0]
        step = chunk * max(_BLOCK_VALUES // (chunk * math.prod(array.shape[1:])), 1)
        return [slice(*each) for each in batches(first_line, self.n_lines if stop is None else stop, step)]

    def walk(self, name: str) -> Iterator[slice]:
        """`blocks` for a long pass, which tells its progress and stops when asked to."""
        for lines in self.blocks(name):
            events.checkpoint("exporting", lines.start * self.line, self.n_samples, "samples")
            yield lines
        events.progress("exporting", self.n_samples, self.n_samples)

    def where_observed(self, values: np.ndarray, version: int, features: tuple[slice, ...]) -> np.ndarray:
        """NaN where no sample had a value, such as land in a map of the sea."""
        if "noise_history" not in self:
            return values
        return np.where(np.isnan(self["noise_history"][(version, *features)]), np.nan, values)

    def coordinates(self, dim: str) -> list[str]:
        """The names of what labels the steps along `dim`, its own coordinate first."""
        names = [dim, *self.record.coordinates.split()]
        return [name for name in names if name in self and list(self.sizes(name)) == [dim]]

    def coordinate(self, name: str, steps: Any = slice(None)) -> np.ndarray:
        """Numbers, dates, or objects that stand for text. `steps` is a slice or indexes points."""
        values, attrs = np.asarray(self[name][steps]), self.record.arrays[name]["attributes"]
        if values.dtype.kind not in "biuf":
            return values.astype(object)
        if not len(values) or not attrs.keys() & {"calendar", "dtype"}:
            return values
        encoded = xr.Dataset({"values": ("step", values, attrs)})
        return np.asarray(xr.decode_cf(encoded, mask_and_scale=False, decode_times=ANY_YEAR)["values"].values)

    def titled(self, name: str) -> str:
        units = self.record.arrays[name]["attributes"].get("units", "") if name in self else ""
        is_plain = units and not self.record.arrays[name]["attributes"].keys() & {"calendar", "dtype"}
        return f"{name} ({str(units).replace('_', ' ')})" if is_plain else name

    def axis_title(self, dim: str) -> str:
        return self.titled([*self.coordinates(dim), dim][0])

    def ticks(self, dim: str, steps: Any) -> np.ndarray | None:
        """The first of the dimension's coordinates, if it has one."""
        return next((self.coordinate(name, steps) for name in self.coordinates(dim)), None)

    def label(self, sample: int) -> str:
        """Such as "time 1998-01-15" or "frame 40, time 1.6 s"."""
        words = []
        for dim, step in zip(self.samples, self.index(sample), strict=True):
            names = self.coordinates(dim)[:1]
            words += [f"{dim} {step}"] * (names != [dim])
            for name in names:
                (text,) = as_labels(self.coordinate(name, slice(step, step + 1)))
                words.append(f"{name} {text}" + " s" * self.titled(name).endswith(" (s)"))
        return ", ".join(words)

    @contextmanager
    def input(self, is_hurried: bool = False, is_whole: bool = False) -> Iterator[Source | None]:
        """The input, unless it is gone, has changed, or cannot be read a sample at a time.

        A video file is decoded to its end before any one frame is found, so a hurried reader skips long ones.
        One that reads the whole input can follow its chunks, whatever they are, and gets its values unrounded.
        """
        with ExitStack() as stack:
            try:
                source = self._open_input(stack, is_hurried, is_whole)
            except (OrmfError, OSError):
                source = None
            yield source

    def _open_input(self, stack: ExitStack, is_hurried: bool, is_whole: bool) -> Source | None:
        clips = (part.n_samples for part in Ledger.load(self.place, self.record).parts if part.seconds)
        if is_hurried and max(clips, default=0) * math.prod(self.features.values()) > _MOST_DECODED:
            return None
        source, _ = reopen_input(self, stack, is_verbatim=is_whole)
        return source if source.present and (is_whole or not source.needs_restaging) else None


class Rows:
    """A variable that is read row by row, with one chunk of it held."""

    def __init__(self, stored: Stored, name: str) -> None:
        self._array, self._step = stored[name], stored.record.array(stored.place, name).chunks[0]
        self._start, self._held = -1, np.empty(0)

    def __getitem__(self, row: int) -> np.ndarray:
        number, row = divmod(row, self._step)
        if (start := number * self._step) != self._start:
            self._held = np.empty(0)  # so that two are never held
            self._start, self._held = start, self._array[start : start + self._step]
        return np.asarray(self._held[row])


def holds(source: Source | None, start: int, stop: int) -> bool:
    """Whether what `Stored.input` gave still has these samples."""
    return isinstance(source, Arranged) and source.has(start, stop)


def largest(values: np.ndarray, count: int, above: float = -np.inf) -> np.ndarray:
    """The flat places of the largest values, in order. NaN counts as 0."""
    values = np.nan_to_num(values).ravel()
    return np.argsort(-values, kind="stable")[: min(count, np.count_nonzero(values > above))]


def as_labels(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "M":
        return [text.replace("T", " ") for text in np.datetime_as_string(values, unit="auto").tolist()]
    if values.dtype.kind == "m":
        return [f"{seconds:g} s" for seconds in (values / np.timedelta64(1, "s")).tolist()]
    if values.dtype.kind == "f":
        return [
            np.format_float_positional(value, 3, fractional=bool(abs(value) > 1), trim="-")
            for value in values
        ]
    return [str(value) for value in values.tolist()]

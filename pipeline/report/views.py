"""What a sample is, to the eye, and the bounded part of its features that is shown."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.results.stored import Stored, as_labels, holds
from ormf.pipeline.sources import Source
from ormf.pipeline.store.commit import rebuild

Form = Literal["picture", "map", "motif", "line", "bars"]

_MOST_PIXELS = 2**23  # an 8-megapixel plane is shown whole
_MOST_POINTS = 2**17
_MOST_READ = 2**25
_FEW_FEATURES, _MOST_VARIABLES = 12, 6
_DOWN = re.compile(r"y|lat(itude)?|rows?|height", re.IGNORECASE)
_ACROSS = re.compile(r"x|lon(gitude)?|col(umn)?s?|width", re.IGNORECASE)


@dataclass(frozen=True)
class Split:
    """A sample as a view shows it."""

    input: np.ndarray
    low_rank: np.ndarray
    outliers: np.ndarray
    misfit: np.ndarray
    """The input less the low-rank part, in noise levels where those are stored."""
    is_true_input: bool
    """Otherwise `input` is the low-rank part plus the outliers."""


class View:
    """A line or a plane through the features, with every `step`-th of them along each of its `dims`."""

    def __init__(self, stored: Stored, side: int = 480, variable: int = 0) -> None:
        """`variable` is the one to show, where the plane has no room for the others."""
        self.stored, sizes = stored, stored.features
        self._colour = list(sizes)[2] if _is_colour(stored) else None
        self.dims = _shown_dims({dim: size for dim, size in sizes.items() if dim != self._colour})
        self.window = {dim: slice(size // 2, size // 2 + 1) for dim, size in sizes.items()}
        self.name, self.units = "", stored.units
        if "variable" in sizes.keys() - self.dims and "variable" in stored:
            self.window["variable"] = one = slice(variable, variable + 1)
            self.name = str(stored.coordinate("variable", one)[0])
            self.units = str(stored.coordinate("units", one)[0]) if "units" in stored else self.units
        room = _MOST_PIXELS if len(self.dims) == 2 else _MOST_POINTS
        for dim in self.dims[::-1]:
            self.window[dim] = slice(0, min(sizes[dim], room))
            room = max(room // sizes[dim], 1)
        if self._colour:
            self.window[self._colour] = slice(0, 3)
        lengths = [self.window[dim].stop for dim in self.dims]
        self.step = math.ceil(max(lengths) / side) if len(self.dims) == 2 else 1
        self.ticks = [stored.ticks(dim, self._stepped(dim)) for dim in self.dims]
        """The coordinate along each of `dims`, where there is one."""
        self.form = self._form(lengths)

    @classmethod
    def of_variables(cls, stored: Stored) -> list[View]:
        """One for each of the first few variables on a grid, or else the only one."""
        count = min(stored.features["variable"], _MOST_VARIABLES) if cls(stored).name else 1
        return [cls(stored, variable=each) for each in range(count)]

    def _form(self, lengths: list[int]) -> Form:
        if self.stored.record.kind == "network":
            return "motif"
        is_axis = [ticks is not None and is_ordered(ticks) for ticks in self.ticks]
        if len(self.dims) == 2:
            return "map" if all(is_axis) and not self._colour and "mask" not in self.stored else "picture"
        is_named = any(ticks is not None for ticks in self.ticks) and not all(is_axis)
        return "bars" if is_named or math.prod(lengths) <= _FEW_FEATURES else "line"

    def _stepped(self, dim: str) -> slice:
        return slice(self.window[dim].start, self.window[dim].stop, self.step if dim in self.dims else 1)

    @property
    def _selection(self) -> tuple[slice, ...]:
        return tuple(self._stepped(dim) for dim in self.window)

    @property
    def left_out(self) -> str:
        """A sentence on what the view does not show, if anything."""
        parts = [
            f"the first {window.stop:,} of {size:,} along {dim}"
            if dim in self.dims
            else f"step {window.start:,} of {size:,} along {dim}{self._label(dim)}"
            for (dim, window), size in zip(self.window.items(), self.stored.features.values(), strict=True)
            if window.stop - window.start < size
            and dim != self._colour
            and not (self.name and dim == "variable")
        ]
        if self.name and (count := self.stored.features["variable"]) > _MOST_VARIABLES:
            parts.append(f"the first {_MOST_VARIABLES} of {count:,} variables")
        return f"Shown: {', '.join(parts)}." if parts else ""

    def _label(self, dim: str) -> str:
        ticks = self.stored.ticks(dim, self.window[dim])
        return "" if ticks is None else f" ({as_labels(ticks)[0]})"

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        """From the stored axes to (point), (down, across) or (down, across, colour)."""
        kept = [list(self.window).index(dim) for dim in (*self.dims, self._colour) if dim]
        values = np.moveaxis(values, kept, range(len(kept)))
        return values.reshape(values.shape[: len(kept)]).astype(np.float32)

    def shown(self, values: np.ndarray) -> np.ndarray:
        """The part of a whole sample that is in view."""
        return self._arranged(values[self._selection])

    def names(self, places: np.ndarray) -> list[str]:
        """Of some features, by their flat places among those in view."""
        lengths = [len(range(*self._stepped(dim).indices(self.stored.features[dim]))) for dim in self.dims]
        parts = []
        for dim, ticks, steps in zip(self.dims, self.ticks, np.unravel_index(places, lengths), strict=True):
            labels = as_labels(steps * self.step if ticks is None else ticks[steps])
            parts.append(
                labels
                if ticks is not None and ticks.dtype == object
                else [f"{dim} {each}" for each in labels]
            )
        return [", ".join(each) for each in zip(*parts, strict=True)]

    def atoms(self, numbers: list[int]) -> list[np.ndarray]:
        version, history = self.stored.record.position.versions - 1, self.stored["dictionary_history"]
        atoms = history.oindex[(version, np.array(numbers), *self._selection)]
        return [self._arranged(atom) for atom in self.stored.where_observed(atoms, version, self._selection)]

    def split(self, sample: int, source: Source | None) -> Split:
        stored, index = self.stored, self.stored.index(sample)
        version = int(stored["dictionary_version"][index])
        if "transform" in stored:
            low_rank = stored.low_rank(slice(sample, sample + 1), self._selection)
        else:  # a line may hold many samples
            codes, history = stored["codes"][index][None], stored["dictionary_history"]
            low_rank = rebuild(
                codes, np.array([version]), history, self._selection, None, stored.get("noise_history")
            )
        low_rank = self._arranged(low_rank[0])
        true = self._read_input(sample, source) if source and holds(source, sample, sample + 1) else None
        if "outliers" not in stored:  # only the masks were kept
            shown, mask = low_rank if true is None else true, stored["mask"][(sample, *self._selection[:2])]
            outliers = np.where(
                mask.reshape(mask.shape + (1,) * (shown.ndim - 2)), 1 if true is None else shown - low_rank, 0
            )
            return Split(shown, low_rank, outliers, shown - low_rank, true is not None)
        outliers = self._arranged(np.asarray(stored["outliers"][(*index, *self.window.values())]))
        thinned = outliers[(slice(None, None, self.step),) * len(self.dims)]
        if true is not None and stored.record.kind == "matrix":
            # An edit to a large input can miss the blocks that its digests cover.
            is_kept = np.abs(true - low_rank - thinned) <= 1e-3 * (np.abs(low_rank) + np.abs(thinned))
            true = true if is_kept[thinned != 0].all() else None
        shown = low_rank + thinned if true is None else true
        for axis in range(len(self.dims) if self.step > 1 else 0):
            outliers = _largest(outliers, axis, self.step)
        misfit = shown - low_rank
        if "noise_history" in stored:
            noise = self._arranged(np.asarray(stored["noise_history"][(version, *self._selection)]))
            misfit /= np.where(noise > 0, noise, np.nan)
        return Split(
            shown, low_rank, np.where(np.isnan(low_rank), np.nan, outliers), misfit, true is not None
        )

    def _read_input(self, sample: int, source: Source) -> np.ndarray | None:
        first, inner = self._selection[0], list(self.stored.features.values())[1:]
        features = slice(first.start * math.prod(inner), first.stop * math.prod(inner))
        if features.stop - features.start > _MOST_READ:
            return None
        try:
            rows = source.read(sample, sample + 1, features).reshape(-1, *inner)
        except (OrmfError, OSError):
            return None
        values = self._arranged(rows[(slice(None, None, first.step), *self._selection[1:])])
        return np.where(np.isfinite(values), values, np.nan)


def _is_colour(stored: Stored) -> bool:
    sizes = stored.features
    if len(sizes) != 3 or list(sizes.values())[2] not in (3, 4) or min(sizes.values()) < 3:
        return False
    return stored.record.kind != "matrix" or stored.record.input.dtype == "uint8" or "channel" in sizes


def _shown_dims(sizes: dict[str, int]) -> list[str]:
    """Down and across, where their names tell; otherwise the two longest, in their own order."""
    long = [dim for dim, size in sizes.items() if size > 1] or list(sizes)[:1]
    named = [dim for pattern in (_DOWN, _ACROSS) for dim in list(filter(pattern.fullmatch, long))[:1]]
    longest = sorted(long, key=lambda dim: sizes[dim])[-2:]
    return named if len(named) == 2 else [dim for dim in long if dim in longest]


def _largest(values: np.ndarray, axis: int, step: int) -> np.ndarray:
    """The value furthest from 0 in each run of `step`, so that shrinking a picture loses no outlier."""
    starts = np.arange(0, values.shape[axis], step)
    low, high = (each.reduceat(values, starts, axis) for each in (np.minimum, np.maximum))
    return np.where(high >= -low, high, low)


def is_ordered(values: np.ndarray) -> bool:
    """Whether a coordinate can serve as an axis."""
    if values.dtype.kind not in "iufM":
        return False
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())

"""A result as of one commit, with its samples in the input's order."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ormf.pipeline.store import listed
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record, require_record
from ormf.warping import as_seen, is_fixed


def stored_steps(order: list[list[int]], steps: Any) -> Any:
    """Where steps of the result lie in the stored arrays."""
    starts, stops = np.array(order, np.int64).reshape(-1, 2).T
    ends = np.cumsum(stops - starts)
    run = np.searchsorted(ends, steps, "right")
    return stops[run] - (ends[run] - steps)


def result_steps(order: list[list[int]], stored: np.ndarray) -> np.ndarray:
    """Where stored steps lie in the result, or -1 if they are not in it."""
    starts, stops = np.array([(-1, -1), *order], np.int64).T
    firsts, by_start = np.cumsum(stops - starts) - (stops - starts), np.argsort(starts)
    run = by_start[np.searchsorted(starts[by_start], stored, "right") - 1]
    return np.where(stored < stops[run], firsts[run] + stored - starts[run], -1)


class _Ordered:
    """A zarr array, of which only the steps in `order` are seen."""

    def __init__(self, array: Any, order: list[list[int]], is_pointwise: bool = False) -> None:
        self._is_pointwise = is_pointwise
        self._array, self._order, self.dtype, self.ndim = array, order, array.dtype, array.ndim
        self.shape = (sum(stop - start for start, stop in order), *array.shape[1:])

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if isinstance(first, slice):
            first = np.arange(*first.indices(self.shape[0]))
        steps = stored_steps(self._order, np.where(np.less(first, 0), np.add(first, self.shape[0]), first))
        indexer = self._array.vindex if self._is_pointwise else self._array.oindex
        return indexer[(steps if steps.ndim else int(steps), *rest)]

    @property
    def vindex(self) -> _Ordered:
        return _Ordered(self._array, self._order, is_pointwise=True)


def rebuild(
    codes: np.ndarray,
    versions: np.ndarray,
    history: Any,
    features: tuple[slice, ...] = (),
    transforms: np.ndarray | None = None,
    noise: Any = None,
) -> np.ndarray:
    """The low-rank part of some samples. `history` and `noise` are indexed by version, and read only where needed.

    It is NaN in features that have no noise level, since they were never observed."""
    if transforms is not None and not is_fixed(transforms):
        frames = zip(rebuild(codes, versions, history), transforms, strict=True)
        return np.stack([as_seen(*each)[features] for each in frames])
    shape = np.broadcast_to(0, history.shape[2:])[features].shape
    out = np.empty((*versions.shape, *shape), np.result_type(np.float32, codes.dtype, history.dtype))
    for version in np.unique(versions).tolist():
        atoms = np.asarray(history[(version, slice(None), *features)], out.dtype)
        if noise is not None:
            atoms = np.where(np.isnan(noise[(version, *features)]), np.nan, atoms)
        out[versions == version] = np.tensordot(codes[versions == version], atoms, 1)
    return out


@dataclass(frozen=True)
class Commit:
    """A step is one along the first sample dimension."""

    place: Place
    record: Record

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> Self:
        place = place_of(location)
        return cls(place, require_record(place))

    def as_stored(self) -> Commit:
        """With every stored step, in the order in which they came."""
        return Commit(self.place, replace(self.record, order=[[0, self.record.arrays["codes"]["shape"][0]]]))

    def __getitem__(self, name: str) -> Any:
        array = self.record.array(self.place, name).open()
        is_ordered = not self.record.runs_along_samples(name) or self.record.is_in_order
        return array if is_ordered else _Ordered(array, self.record.order)

    def get(self, name: str) -> Any:
        return self[name] if name in self.record.arrays else None

    def __contains__(self, name: str) -> bool:
        return name in self.record.arrays or (name == "outliers" and listed.NAME in self.record.arrays)

    def sizes(self, name: str) -> dict[str, int]:
        metadata = self.record.array(self.place, name).metadata
        shape = metadata["shape"]
        if self.record.runs_along_samples(name):
            shape = [self.record.n_steps, *shape[1:]]
        return dict(zip(metadata["dimension_names"], shape, strict=True))

    def low_rank(self, steps: slice | np.ndarray, features: tuple[slice, ...] = ()) -> np.ndarray:
        transforms = self["transform"][steps] if "transform" in self else None
        codes, versions = self["codes"][steps], self["dictionary_version"][steps]
        return rebuild(
            codes, versions, self["dictionary_history"], features, transforms, self.get("noise_history")
        )

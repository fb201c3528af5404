"""Features that have names are matched by them, however a file orders them and whichever it lacks."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array, hstack

from ormf.batches import canonical
from ormf.pipeline.sources.base import ALL_FEATURES, Indices, Layout, Source, Wrapper

ABSENT = "\0absent"
"""A coordinate of a verbatim source, along its samples and features: whether the sample's file lacks the feature."""


def as_names(labels: np.ndarray) -> list[str] | None:
    """Text and whole numbers are names if no two are alike. Fractions are places on an axis."""
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    names = [str(label) for label in labels.tolist()] if labels.dtype.kind in "iuOUT" else []
    return names if names and len(set(names)) == len(names) else None


def are_same_labels(these: np.ndarray, those: np.ndarray) -> bool:
    """Places may have been rounded: to float32, or by up to a hundredth of their usual step."""
    if these.shape != those.shape or not {these.dtype.kind, those.dtype.kind} <= {*"iuf"}:
        return bool(xr.Variable("label", these.ravel()).equals(xr.Variable("label", those.ravel())))
    these, those = np.atleast_1d(these.astype("f8"), those.astype("f8"))
    steps = [np.abs(np.diff(these, axis=axis)) for axis in range(these.ndim)]
    usual = max((np.median(each[each > 0]) for each in steps if (each > 0).any()), default=0)
    is_rounded = (these == those.astype("f4")) | (those == these.astype("f4"))
    return bool((is_rounded | np.isclose(these, those, rtol=0, atol=usual / 100, equal_nan=True)).all())


def look_alikes(names: Sequence[str], things: str) -> list[str]:
    """A note on two names that differ only in letter case or width. They stay apart, as many identifiers do."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(normalize("NFKC", name).casefold(), name)) != name:
            return [f"{other[:40]!r} and {name[:40]!r} are two {things}; if they are one, write them alike"]
    return []


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def feature_names(layout: Layout) -> list[str] | None:
    dim, *others = layout.features or [""]
    return as_names(layout.coords[dim].values) if dim in layout.coords and not others else None


def digest_of_names(layout: Layout) -> int:
    """The same for the same features in any order."""
    return zlib.crc32(json.dumps(sorted(feature_names(layout) or ())).encode())


def blank_labels(like: xr.Variable, dim: str, length: int) -> xr.Variable:
    blank: Any = {"f": np.nan, "M": "NaT", "m": "NaT", "O": "", "U": ""}.get(like.dtype.kind, 0)
    shape = [length if name == dim else size for name, size in like.sizes.items()]
    return xr.Variable(like.dims, np.full(shape, blank, like.dtype), like.attrs)


def join_labels(pieces: Sequence[tuple[int, dict[str, xr.Variable]]], dim: str) -> dict[str, xr.Variable]:
    """Coordinates end to end. Each piece has its length, and is blank in those that it lacks."""
    like = {name: each for _, coords in reversed(pieces) for name, each in coords.items()}
    return {
        name: xr.Variable.concat(
            [
                coords[name] if name in coords else blank_labels(each, dim, length)
                for length, coords in pieces
            ],
            dim,
        )
        for name, each in like.items()
    }


class Columns:
    """All the features that have been seen, in the order in which they came."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        self.places = {name: place for place, name in enumerate(known)}
        self.are_ragged = False
        """Whether any file lacks some."""
        self._labels: list[tuple[int, dict[str, xr.Variable]]] = []
        self._labelled: dict[str, None] = {}
        """The features whose labels those are, in order."""

    def difference(self, names: Sequence[str]) -> str | None:
        """Why features of these names are not the same data's, if they are not."""
        shared = sum(name in self.places for name in names)
        if self.places and 2 * shared < min(len(names), len(self.places)):
            odd = next(name for name in names if name not in self.places)
            return f"only {shared} of its {len(names)} features are known, and {odd!r} is not"
        return None

    def add(self, layout: Layout) -> None:
        (dim,), names = layout.features, feature_names(layout) or []
        self.are_ragged |= bool(self.places) and set(names) != self.places.keys()
        if new := [place for place, name in enumerate(names) if name not in self._labelled]:
            for name in (names[place] for place in new):
                self._labelled[name], _ = None, self.places.setdefault(name, len(self.places))
            labels = {key: each.isel({dim: new}) for key, each in layout.coords.items() if dim in each.dims}
            self._labels.append((len(new), labels))

    def widened(self, layout: Layout) -> Layout:
        """`layout` with all of the features. Those that no file has shown have their names, and no other labels."""
        if feature_names(layout) == list(self.places):
            return layout
        (dim,), names = layout.features, np.array(list(self.places), object)
        coords = {key: each for key, each in layout.coords.items() if dim not in each.dims}
        order = pd.Index(list(self._labelled)).get_indexer(names)  # the last, which is blank, for the others
        coords |= {
            key: each.isel({dim: order}) for key, each in join_labels([*self._labels, (1, {})], dim).items()
        }
        if layout.coords[dim].dtype.kind in "iuf" and all(name.lstrip("-").isdecimal() for name in names):
            names = names.astype(np.int64).astype(layout.coords[dim].dtype)
        coords[dim] = xr.Variable(dim, names, layout.coords[dim].attrs)
        return replace(layout, features={dim: len(names)}, coords=coords, members={})

    def matched(self, source: Source) -> Source:
        layout = self.widened(source.layout)
        return source if layout is source.layout else Matched(source, layout)


class Matched(Wrapper):
    """A source with the features of `layout`. Those that it lacks are gaps."""

    def __init__(self, source: Source, layout: Layout) -> None:
        super().__init__(source)
        own = {name: place for place, name in enumerate(feature_names(source.layout) or ())}
        self._taken = np.array([own.get(name, -1) for name in feature_names(layout) or ()])
        has_gaps = layout.dtype.kind != "f" and (self._taken < 0).any()
        self.layout = replace(layout, dtype=np.dtype(np.float32)) if has_gaps else layout
        absent = tuple(name for name in feature_names(layout) or () if name not in own)
        self._marks_absent = source.layout.is_verbatim
        self.status = replace(source.status, names=digest_of_names(source.layout), absent=absent)
        nonzeros = source.nonzeros and source.nonzeros + len(absent)
        self.chunking = replace(source.chunking, features=None, nonzeros=nonzeros)

    def _arranged(self, rows: np.ndarray, features: slice) -> np.ndarray:
        taken = self._taken[features]
        out = rows.take(taken, axis=1).astype(self.layout.dtype, copy=False)
        if (taken < 0).any():
            out[:, taken < 0] = np.nan
        return out

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        return self._arranged(self.source.read(start, stop), features)

    def read_rows(self, indices: Indices) -> np.ndarray:
        return self._arranged(self.source.read_rows(indices), ALL_FEATURES)

    def read_sparse(self, start: int, stop: int) -> csr_array:
        rows = self.source.read_sparse(start, stop).astype(self.layout.dtype)
        if self.status.absent:  # they all take this last column
            rows = hstack([rows, csr_array(np.full((stop - start, 1), np.nan, rows.dtype))], format="csr")
        return canonical(rows[:, self._taken])

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        coords = self.source.sample_coords(start, stop)
        if self._marks_absent and self.status.absent:
            lacks = np.broadcast_to(self._taken < 0, (stop - start, len(self._taken)))
            coords[ABSENT] = xr.Variable((self.layout.sample_dim, *self.layout.features), lacks)
        return coords

    def stamps(self) -> np.ndarray | None:
        return self.source.stamps()

    def close(self) -> None:
        self.source.close()

"""The input with its rows where the ledger puts them, which is how jobs and readers of a result see it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from ormf.batches import stacked
from ormf.errors import OrmfError
from ormf.pipeline.sources import Source, open_source
from ormf.pipeline.sources.base import ALL_FEATURES, Indices, Wrapper
from ormf.pipeline.sources.matching import join_labels
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.checksums import Checksums
from ormf.pipeline.store.ledger import Entry

Stretch = tuple[int, int, str, int]
"""A first step of the view and a length; a file's name, and the step in that file."""


def first_steps(source: Source) -> dict[str, int]:
    """Where each file begins in the input. An input that is not made of files has the name ""."""
    starts = np.cumsum([0, *(part.n_samples for part in source.parts)]) // source.layout.line
    return dict(zip([part.name for part in source.parts] or [""], starts.tolist(), strict=False))


def stretches(entries: list[Entry], limit: int) -> list[Stretch]:
    """Where the first `limit` stored steps are to be read. Of the files that hold one, the first to begin is taken."""
    usable = (entry for entry in entries if not (entry.is_gone or entry.fault))
    spans, found, end = ((s.stored, s.length, e.part.name, s.step) for e in usable for s in e.spans), [], 0
    for stored, length, name, step in sorted(spans):
        if (stop := min(stored + length, limit)) > (start := max(stored, end)):
            found.append((start, (end := stop) - start, name, step + start - stored))
    return found


class Arranged(Wrapper):
    """Rows that the input no longer has read as gaps, or as 0 where its type has none."""

    checksums: Checksums | None = None
    """Told of all whole rows that are read."""

    def __init__(
        self, source: Source, spans: list[Stretch], n_steps: int, n_features: int | None = None
    ) -> None:
        """With `n_features`, only so many of the first are given."""
        super().__init__(source)
        self.spans, layout, firsts = spans, source.layout, first_steps(source)
        self._runs: list[tuple[int, int, int]] = []
        for start, length, name, step in sorted(spans):
            if name not in firsts:
                raise OrmfError(f"{name} left the input while it was read; run again.")
            offset = firsts[name] + step - start
            if self._runs and self._runs[-1][1:] == (start, offset):
                self._runs[-1] = self._runs[-1][0], start + length, offset
            else:
                self._runs.append((start, start + length, offset))
        self.present = Ranges((start * layout.line, stop * layout.line) for start, stop, _ in self._runs)
        """The samples that the input has."""
        self.breaks = [start * layout.line for start, _, _ in self._runs if start]
        """The samples that do not follow the one before them in the input."""
        self.layout = replace(layout, samples=layout.samples | {layout.sample_dim: n_steps})
        if n_features not in (None, layout.n_features):
            (dim,) = layout.features
            coords = {
                key: each.isel({dim: slice(n_features)}, "ignore") for key, each in layout.coords.items()
            }
            self.layout = replace(self.layout, features={dim: n_features}, coords=coords, members={})

    def has(self, start: int, stop: int) -> bool:
        return all(is_present for _, _, is_present in self.present.split(start, stop))

    def pieces(self, start: int, stop: int, unit: int) -> Iterator[tuple[int, int, int | None]]:
        """The parts of a range, each with what to add to find it in the input. A step has `unit` rows."""
        number = bisect_right(self._runs, start // unit, key=lambda run: run[1])
        while start < stop:
            first, end, offset = self._runs[number] if number < len(self._runs) else (stop, stop, 0)
            is_inside = first * unit <= start
            end = min((end if is_inside else first) * unit, stop)
            yield start, end, offset * unit if is_inside else None
            start, number = end, number + is_inside

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        features = slice(*features.indices(self.layout.n_features)[:2])
        pieces = list(self.pieces(start, stop, self.layout.line))
        if len(pieces) == 1 and (offset := pieces[0][2]) is not None:
            out = self.source.read(start + offset, stop + offset, features)
        else:
            out, _ = self._allocate(start, stop, features)
            gap = np.nan if out.dtype.kind == "f" else 0
            for first, end, offset in pieces:
                rows = gap if offset is None else self.source.read(first + offset, end + offset, features)
                out[first - start : end - start] = rows
        if self.checksums and out.shape[1] == self.layout.n_features:
            self.checksums.note(start, out)
        return out

    def read_sparse(self, start: int, stop: int) -> csr_array:
        read_gaps, width = super().read_sparse, self.layout.n_features
        pieces = [
            read_gaps(first, end) if offset is None else self.source.read_sparse(first + offset, end + offset)
            for first, end, offset in self.pieces(start, stop, self.layout.line)
        ]
        return stacked([each if each.shape[1] == width else each[:, :width] for each in pieces])

    def read_rows(self, indices: Indices) -> np.ndarray:
        rows, line = np.asarray(indices, np.int64), self.layout.line
        starts, stops, offsets = np.array(self._runs or [(0, 0, 0)], np.int64).T * line
        run = np.minimum(np.searchsorted(stops, rows, "right"), len(stops) - 1)
        is_whole = self.layout.n_features == self.source.layout.n_features
        if is_whole and ((starts[run] <= rows) & (rows < stops[run])).all():
            return self.source.read_rows(rows + offsets[run])
        return super().read_rows(rows)

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        found = [
            (end - first, {} if offset is None else self.source.sample_coords(first + offset, end + offset))
            for first, end, offset in self.pieces(start, stop, 1)
        ]
        return found[0][1] if len(found) == 1 else join_labels(found, self.layout.sample_dim)


@dataclass(frozen=True)
class Arrangement:
    """All that another process needs to open the same view."""

    arguments: dict[str, Any]
    """For `open_source`."""
    spans: list[Stretch]
    n_steps: int
    n_features: int

    @classmethod
    def of(cls, view: Arranged, **arguments: Any) -> Arrangement:
        steps = view.layout.samples[view.layout.sample_dim]
        return cls(arguments, view.spans, steps, view.layout.n_features)

    def open(self, input: str) -> Arranged:
        source = open_source(input, **self.arguments)
        view = Arranged(source, self.spans, self.n_steps, self.n_features)
        view.resources = ExitStack()
        view.resources.enter_context(source)
        if any(
            (stop + offset) * view.layout.line > source.layout.n_samples for _, stop, offset in view._runs
        ):
            view.close()
            raise OrmfError("it sees a shorter input")
        return view

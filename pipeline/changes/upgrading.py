"""A store that an earlier release made from an input which is now read differently.

Its labels are read again by today's rules, and its rows are compared with the input once. If they then prove to
have been misread, and the input is the one that they came from, the result is made anew.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.matching import blank_labels
from ormf.pipeline.sources.ranges import batches
from ormf.pipeline.sources.tables.roles import times_in
from ormf.pipeline.sources.tables.wide import OFFSET
from ormf.pipeline.sources.times import in_seconds
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.coordinates import Coordinates
from ormf.pipeline.store.ledger import Entry, Ledger
from ormf.pipeline.store.record import Record

_LABELS_AT_ONCE = 2**18


def is_outdated(record: Record) -> bool:
    return record.input.conventions is None


def conventions_of(record: Record) -> Conventions:
    """An outdated job keeps its name for a table's rows, which are its features if it reads the columns."""
    dim, *_ = record.input.features[0] if record.input.samples[0] == "feature" else record.input.samples
    return record.input.conventions or Conventions(dim=dim)


def _changed_labels(record: Record, source: Source) -> dict[str, xr.Variable]:
    """The labels of a table's first row that are times or their offsets, and are not stored as such."""
    if not (is_outdated(record) and source.status.roles and source.layout.n_samples):
        return {}
    is_spread, changed = " + " in source.status.roles.get("Time", ""), {}
    for given, like in source.sample_coords(0, 1).items():
        attrs = record.arrays.get(record.names.get(given, given), {}).get("attributes", {})
        is_stored = "calendar" in attrs and not (is_spread and given == source.layout.sample_dim)
        if (like.dtype.kind == "M" and not is_stored) or given == OFFSET:
            changed[given] = like
    return changed


def stored_times(commit: Commit, source: Source, given: str) -> np.ndarray | None:
    """The dates that the labels of all stored rows spell, for a coordinate that the input now has as dates."""
    record, columns = commit.record, {}
    given_names = {stored: name for name, stored in record.names.items()}
    is_changed = given != OFFSET and given in _changed_labels(record, source)
    for name in (record.sample_dim, *record.coordinates.split()) if is_changed else ():
        title = given_names.get(name, name)
        if name in commit and record.runs_along_samples(name) and given in (source.layout.sample_dim, title):
            array = record.array(commit.place, name)
            values, units = array.read(0, array.shape[0]), array.metadata["attributes"].get("units", "")
            unit = "ns" if "nano" in units else "us"
            columns[title] = values.view(f"M8[{unit}]") if " since " in units else values
    return times_in(pd.DataFrame(columns), replace(source.status.conventions)) if columns else None


def with_span(entry: Entry, times: np.ndarray | None) -> Entry:
    """Files are ordered by their times, also those that are gone. `times` are the `stored_times`."""
    rows = [slice(piece.stored, piece.stored + piece.length) for piece in entry.pieces if piece.stored >= 0]
    if times is None or not rows or np.isnat(own := times[np.r_[*rows]]).all():
        return entry
    first, last = in_seconds(xr.Variable("end", [np.nanmin(own), np.nanmax(own)])).tolist()
    return replace(entry, part=replace(entry.part, first_time=first, last_time=last))


def relabel(coordinates: Coordinates, view: Arranged) -> None:
    """Give the stored rows the times that the input has for them, or else those that their labels spell."""
    record, n_rows, relabelled = coordinates.record, coordinates.record.position.encoded, {}
    for given, like in _changed_labels(record, view.source).items() if n_rows else ():
        values = stored_times(Commit(coordinates.place, record), view.source, given)
        values = blank_labels(like, str(like.dims[0]), n_rows).values if values is None else values.copy()
        for first, end in view.present:
            for start, stop in batches(first, min(end, n_rows), _LABELS_AT_ONCE):
                if (found := view.sample_coords(start, stop).get(given)) is not None:
                    values[start:stop] = found.values
        relabelled[given] = xr.Variable(like.dims, values[:n_rows], like.attrs)
    for given, variable in relabelled.items():
        coordinates.rewrite(given, variable)


def has_its_input(ledger: Ledger, source: Source) -> bool:
    """Whether every file that the store took is still there, none has shrunk, and most are untouched."""
    if not ledger.parts:
        return [stamp for *_, stamp in ledger.stamps] == [source.status.stamp]
    old, now = ({part.name: part.stamp for part in each.parts} for each in (ledger, source))
    now |= {name: stamp for part in source.parts for name, (stamp, *_) in (part.members or {}).items()}
    if any(part.name not in now or int(now[part.name].split()[0]) < part.n_bytes for part in ledger.parts):
        return False
    has_dropped_rows = any(piece.step < 0 for entry in ledger.entries for piece in entry.pieces)
    return not has_dropped_rows and 2 * len(old.items() & now.items()) > len(old)

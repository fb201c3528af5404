"""A store that an earlier release made from an input which is now read differently.

Its labels are read again by today's rules, and its rows are compared with the input once. If they then prove to
have been misread, and the input is the one that they came from, the result is made anew.
"""

from __future__ import annotations

import zlib
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import xarray as xr

from ormf.batches import batches
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.changes.in_place import begins_alike
from ormf.pipeline.changes.matching import match
from ormf.pipeline.changes.reader import Reader, blocks
from ormf.pipeline.changes.rows import Listing, Manifest, Rows, between, digest, is_unique, paired, spans_of
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.matching import blank_labels
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.sources.tables.roles import times_in
from ormf.pipeline.sources.tables.wide import OFFSET
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.coordinates import Coordinates
from ormf.pipeline.store.ledger import NOWHERE, Entry, Ledger, joined
from ormf.pipeline.store.record import Record

_ALIKE = 0.1  # times the usual difference between one row and the next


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


def reader_of(source: Source, commit: Commit | None, ledger: Ledger, scratch: ExitStack) -> Reader:
    """Any table may be read differently now. Of other files, the first rows that are still there stand for all."""
    reader = Reader(source, commit, ledger, scratch)
    if commit and is_outdated(commit.record):
        reader.old_times, reader.is_read_anew = (
            stored_times(commit, source, reader.dim),
            bool(source.status.roles),
        )
        if not (reader.is_read_anew or source.needs_restaging) and commit.record.kind == "matrix":
            same = (
                e
                for e in ledger.entries
                if e.spans and not e.fault and e.part == reader.parts.get(e.part.name)
            )
            reader.is_read_anew = any(not begins_alike(reader, entry) for entry in islice(same, 1))
    return reader


def _equate(reader: Reader, rows: Rows) -> None:
    """Give one checksum to stored rows of one time whose own cannot be compared, if the result has them alike."""
    commit, forms = reader.commit, np.zeros(len(rows))
    for form, places in reader.forms(rows):
        forms[places] = zlib.crc32(repr(form[2:]).encode())
    forms[is_unknown := rows.checksum == 0] = np.nan
    rows.checksum[is_unknown] = 1 + rows.stored[is_unknown]
    pairs = np.array(paired(names := digest(rows.key, rows.labels), names, is_once=False))
    pairs = pairs[:, (pairs[0] != pairs[1]) & (forms[pairs[0]] != forms[pairs[1]]) & ("outliers" in commit)]
    for start, stop in batches(0, pairs.shape[1], max(reader.block, 2)):
        later, first = pairs[:, start:stop]
        twins = (
            commit.low_rank(at) + commit["outliers"][at] for at in (rows.stored[later], rows.stored[first])
        )
        one, other = (np.nan_to_num(each.reshape(len(later), -1)) for each in twins)
        usual = np.sum(np.diff(other, axis=0) ** 2) / len(later)
        is_same = np.sum((one - other) ** 2, axis=1) <= _ALIKE**2 * usual
        rows.checksum[later[is_same]] = rows.checksum[first[is_same]]


def undouble(reader: Reader) -> int:
    """Take out of the ledger's result the rows that an earlier release took twice, and return their number.

    The stored rows that share a time are matched as if their files were all delivered again."""
    ledger = reader.ledger
    is_due, ledger.may_be_doubled = ledger.may_be_doubled and ledger.earlier and reader.traits.is_timed, False
    if not is_due:
        return 0
    times = np.concatenate([reader.times(steps) for steps in blocks(Ranges([(0, reader.n_stored)]))])
    ledger.times = float(np.fmin.reduce(times)), float(np.fmax.reduce(times))
    steps = np.flatnonzero(Ranges(ledger.earlier).has(np.arange(len(times))) & ~np.isnan(times))
    steps, had = steps[~is_unique(times[steps])], spans_of(ledger.entries, with_former=True)
    span, held = between(steps, had.stored, had.stored + had.length - 1)
    order = np.lexsort((held, had.file[span]))
    reader.listed(0, next(iter(reader.parts)), np.arange(1))  # which shows the labels that count
    _equate(reader, rows := reader.stored(steps := steps[held[order]]))
    rows.file, rows.step, rows.stored[:], rows.is_there[:] = had.file[span[order]], steps, NOWHERE, True
    listing = Listing([Entry(entry.part) for entry in ledger.entries], rows, reader.traits)
    matching, everyone = match(Manifest(Ledger(), 0, rows[:0]), listing), np.arange(len(rows))
    ledger.has_sites = bool(matching.is_parallel.any())
    if not (dropped := Ranges.of(steps[matching.latest[matching.row] != everyone])):
        return 0
    # A file's repeats are matched anew with the rows that stay, whereas it goes on holding its outdated ones.
    repeats, edges = Ranges.of(steps[matching.version != everyone]), Ranges.of(had.stored)
    ledger.entries = [entry.without(entry.steps_of(repeats)) for entry in ledger.entries]
    kept = [
        part[:2] for own in ledger.earlier for each in Ranges([own]) - dropped for part in edges.split(*each)
    ]
    starts = pd.Series(times[[start for start, _ in kept]]).ffill().fillna(0) * (not ledger.has_sites)
    ledger.earlier = joined([kept[each] for each in np.argsort(starts.to_numpy(), kind="stable")])
    return dropped.size


def relabel(coordinates: Coordinates, view: Arranged) -> None:
    """Give the stored rows the times that the input has for them, or else those that their labels spell."""
    record, n_rows, relabelled = coordinates.record, coordinates.record.position.encoded, {}
    for given, like in _changed_labels(record, view.source).items() if n_rows else ():
        values = stored_times(Commit(coordinates.place, record), view.source, given)
        values = blank_labels(like, str(like.dims[0]), n_rows).values if values is None else values.copy()
        for steps in blocks(view.present & Ranges([(0, n_rows)])):
            if (found := view.sample_coords(steps[0], steps[-1] + 1).get(given)) is not None:
                values[steps] = found.values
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
    has_dropped_rows = any(entry.former for entry in ledger.entries)
    return not has_dropped_rows and 2 * len(old.items() & now.items()) > len(old)

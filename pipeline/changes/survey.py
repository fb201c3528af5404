"""Making the manifest and the listing, by reading as little as `diff` needs.

Rows that are still where they were stored are passed over, and so are the values of new rows that nothing can
match. Memory grows only with the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ormf.pipeline.changes import in_place
from ormf.pipeline.changes import rows as tables
from ormf.pipeline.changes.matching import match
from ormf.pipeline.changes.reader import Reader, blocks
from ormf.pipeline.changes.rows import (
    Listing,
    Manifest,
    Rows,
    covered,
    digest,
    held,
    merged,
    new_rows,
    stacked,
)
from ormf.pipeline.changes.series import kinship
from ormf.pipeline.sources.base import ALL_STEPS, runs
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.joined import set_aside
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.ledger import NOWHERE, Entry, Form

_MANY_ROWS = 2**15  # from which on it pays to look for a cheaper way than matching each
_FIRST_ROWS = 4  # which stand for a file


def survey(reader: Reader, faults: Mapping[str, str]) -> tuple[Manifest, Listing]:
    """`faults` are the files that have proved unreadable, each with the reason."""
    found = _Survey(reader, dict(faults))
    found.entries = [found.compared(file, entry) for file, entry in enumerate(found.old)]
    if found.added:
        (found.read_by_time if reader.traits.is_timed else found.read_by_values)()
    listed = stacked([*found.changed, *found.added.values()])
    if found.faults != faults:
        return survey(reader, found.faults)
    listed = listed[np.argsort(tables.addresses(listed))]
    stored = found.stored(read) if len(read := listed[listed.checksum != 0]) else new_rows(0)
    manifest = Manifest(replace(reader.ledger, entries=found.old), reader.n_stored, stored)
    listing = Listing(found.entries, found.equated(listed, stored[stored.is_there]), reader.traits)
    return (manifest, listing) if found.faults == faults else survey(reader, found.faults)


def _meeting(intervals: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """How many closed intervals, given as a row of starts and one of ends, meet each of some others."""
    starts, ends = np.sort(intervals)
    return (np.searchsorted(starts, last, "right") - np.searchsorted(ends, first)) * ~np.isnan(first)


class _Survey:
    entries: list[Entry]

    def __init__(self, reader: Reader, faults: dict[str, str]) -> None:
        self.reader, self.traits, self.faults = reader, reader.traits, faults
        self.old = in_place.named_as_now(reader)
        self.displaced, self.changed = list[Rows](), list[Rows]()
        """Stored rows that have left their steps, and the rows that are at those steps now."""
        self.added: dict[int, Rows] = {}
        """For each file, the steps that had no stored row, at first as a few records that are not read."""

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            if self.traits.is_lone:
                raise
            self.faults[name] = set_aside(error)

    def compared(self, file: int, old: Entry) -> Entry:
        """A file with the spans that it still has."""
        reader, stamps, is_timed = self.reader, self.reader.ledger.stamps, self.traits.is_timed
        if (part := reader.parts.get(old.part.name)) is None:
            return replace(old, is_gone=True)
        has_stamp = part.modified_ns or part.tag or (reader.stamps[1:] and reader.stamps == stamps)
        is_touched = reader.is_read_anew or old.part != part or not has_stamp
        fault = self.faults.get(part.name, None if is_touched else old.fault)
        entry, length = Entry(part, old.spans, old.former, None, fault), part.n_samples // reader.line
        if fault or (not is_touched and sum(span.length for span in old.spans) == length):
            return entry
        lost, has_rolled = [(length, ALL_STEPS)], False
        with self._reading(part.name):
            may_roll = is_touched and self.traits.has_dates and length >= _MANY_ROWS
            if may_roll and (rolled := in_place.rolled(reader, entry)):
                entry, has_rolled = rolled, True
                old = self.old[file] = replace(old, spans=entry.spans)
            steps = Ranges([(0, length)]) - old.steps
            if is_timed and (old.spans or part.first_time is None):
                added = [merged(reader.listed(file, part.name, some))[0] for some in blocks(steps)]
            else:
                times = {"key": part.first_time, "last": part.last_time} if is_timed else {}
                added = [new_rows(1, file=file, step=a, length=b - a, **times) for a, b in steps]
            self.added |= {file: stacked(added)} if steps else {}
            if is_touched and old.spans:
                suspects = in_place.EVERYTHING if has_rolled else in_place.suspects(reader, entry)
                within = in_place.EVERYTHING if reader.has_labels and len(reader.stamps) != 1 else suspects
                for displaced, changed in in_place.mismatches(reader, file, entry, within, suspects):
                    self.displaced.append(displaced)
                    self.changed.append(changed)
                    lost += covered((whole := merged(changed)[0]).step, whole)
        return entry.without(Ranges(lost))

    @cached_property
    def _let_go(self) -> Rows:
        """The stored rows that the files have lost since the last run. Pictures are not looked for elsewhere."""
        lost = Ranges() if self.traits.is_footage else held(self.old) - held(self.entries)
        return stacked([*map(self.reader.stored, blocks(lost))])

    def _may_be_known(self, file: int, added: Rows) -> bool:
        """Whether added rows with no time may have been pushed along in their file, or begin with another file's."""
        reader, old, name = self.reader, self.old[file], self.old[file].part.name
        if old.former or self.entries[file].steps.stop < old.steps.stop:
            return not self.traits.is_footage
        if not len(self._let_go) or reader.source.needs_restaging:
            return False
        head = reader.listed(file, name, added.step[0] + np.arange(min(added.length[0], _FIRST_ROWS)))
        return bool(np.isin(reader.summed(name, head).checksum, self._let_go.checksum).any())

    def _read(self, file: int, choose: Callable[[Rows], Any], starts: Any = ()) -> Rows:
        """A file's added rows, of which some are read. No run of the others has one of `starts` within it."""
        reader, name, added, found = self.reader, self.old[file].part.name, self.added[file], []
        with self._reading(name):
            for rows in (reader.listed(file, name, steps) for steps in blocks(covered(added.step, added))):
                unread = rows[~(is_read := np.broadcast_to(choose(rows), len(rows)))]
                found += [reader.summed(name, rows[is_read])]
                found += [merged(unread, np.searchsorted(starts, unread.key, "right"))[0]]
        return stacked(found)

    def read_by_time(self) -> None:
        """Read the added rows whose times the store or another file may have.

        Where they are many, a sample first shows which files are not just other sites, and only those are read."""
        ledger, every = self.reader.ledger, stacked([*self.changed, *self.added.values()])
        extents = np.c_[
            np.full((2, len(self.old)), np.nan), ledger.times
        ]  # of each file, and then of the store
        np.fmin.at(extents[0], every.file, every.key)
        np.fmax.at(extents[1], every.file, every.last)
        is_met, starts = (_meeting(extents, *extents) > 1) | bool(ledger.learned), np.sort(extents[0])
        stride = np.uint64(1 + every.length[is_met[every.file]].sum() // _MANY_ROWS)
        known = [-1, *(rows.file[0] for rows in self.changed)]

        def choose(others: list[int], rows: Rows) -> np.ndarray:
            n_begun = np.r_[[0] * _FIRST_ROWS, np.searchsorted(starts, rows.key, "right")]
            is_drawn = (digest(rows.key) % stride == 0) | (n_begun[_FIRST_ROWS:] != n_begun[:-_FIRST_ROWS])
            is_wanted = is_drawn | (_meeting(extents[:, others], rows.key, rows.key) > 0)
            return (is_wanted & (_meeting(extents, rows.key, rows.key) > 1)) | np.isnan(rows.key)

        self.added |= {n: self._read(n, partial(choose, known), starts) for n in self.added if is_met[n]}
        if stride > 1:
            sample = Listing(self.entries, self.equated(stacked([*self.added.values()])), self.traits)
            row = match(Manifest(ledger, 0, new_rows(0)), sample).row
            pairs = np.unique([sample.rows.file, sample.rows.file[row]], axis=1)
            for file in np.unique(pairs := pairs[:, pairs[0] != pairs[1]]).tolist():
                others = np.setdiff1d(pairs[:, (pairs == file).any(axis=0)], file)
                self.added[file] = self._read(file, partial(choose, [*known, *others]), starts)

    def equated(self, listed: Rows, *stored: Rows) -> Rows:
        """Rows that two files have alike in float32 get one checksum. A copy through pandas alters last digits."""
        rows, form = stacked([*stored, listed]), Form(0, 0, self.reader.source.layout.n_features, "float32")
        names, is_read = digest(rows.key, rows.labels), (rows.checksum != 0) & ~np.isnan(rows.key)
        is_read &= np.array([not entry.fault for entry in self.entries])[rows.file]
        at = np.flatnonzero(is_read & self.traits.is_timed & (self.reader.source.layout.dtype.kind == "f"))
        variants = names[at[tables.is_first(digest(rows.key, rows.labels, rows.checksum)[at])]]
        at = at[np.isin(names[at], variants[~tables.is_first(variants)])]
        rough, order = -np.arange(len(rows)), at[np.argsort(tables.addresses(rows[at]))]
        for own in (order[run] for run in runs(rows.file[order])):
            with self._reading(name := self.old[rows.file[own[0]]].part.name):
                for some, values in self.reader.values(name, rows[own]):
                    rough[own[some]] = self.reader.checksums_in(form, values)
        here, there = tables.paired(marks := digest(rows.key, rows.labels, rough)[at], marks, is_once=False)
        rows.checksum[at[here]] = rows.checksum[at[there]]
        return rows[len(rows) - len(listed) :]

    def read_by_values(self) -> None:
        for file, added in self.added.items():
            with self._reading(self.old[file].part.name):
                if self._may_be_known(file, added):
                    self.added[file] = self._read(file, lambda _: True)
                elif self.reader.ledger.learned:  # which rows were learned shows when they are listed
                    self.added[file] = self._read(file, lambda _: False)

    def _concerned(self, read: Rows) -> Iterator[Rows]:
        """The stored rows that may be among those that were read, and the last before each in time."""
        reader, keys = self.reader, np.unique(read.key)
        if not self.traits.is_timed or np.isnan(keys).any():
            yield self._let_go
        for steps in blocks(Ranges([(0, reader.n_stored * self.traits.is_timed)])):
            order = np.argsort(times := reader.times(steps), kind="stable")
            is_wanted = np.isin(times, keys)
            is_wanted[order[np.searchsorted(times[order], keys, "right") - 1]] = True
            yield reader.stored(steps[is_wanted])
        former = Ranges(each for file in np.unique(read.file) for each in self.old[file].former)
        for rows in map(reader.stored, blocks(former)):
            yield rows[np.isin(rows.checksum, read.checksum)]

    def _may_be_thinned(self, stored: Rows, read: Rows) -> np.ndarray:
        """Whether each stored row may have moved to a file that lacks some of its readings."""
        reader, is_changed = (
            self.reader,
            np.isin(stored.key, read.key) & ~np.isin(stored.checksum, read.checksum),
        )
        judged = stacked([a[a.key == b.key] for a, b in zip(self.displaced, self.changed, strict=True) if a])
        is_changed &= ~np.isin(stored.stored, judged.stored)  # where they lie, among their neighbours
        forms = [form for form, _ in reader.forms(stored[is_changed])]
        names = [self.old[file].part.name for file in np.unique(read.file)]
        parts = [reader.parts[name] for name in names if any(reader.may_lack(form, name) for form in forms)]
        # Rows that an unrelated file still has may be another site's, however near their values are.
        others = [each for each in self.entries if not any(any(kinship(each.part, p)) for p in parts)]
        return is_changed & bool(parts) & ~held(others).has(stored.stored)

    def _restate(self, stored: Rows, read: Rows) -> None:
        """Give today's checksums to the stored rows that were read in another form, and have moved since."""
        reader, layout, forms = self.reader, self.reader.source.layout, {}
        is_doubted = (stored.checksum == 0) | self._may_be_thinned(stored, read)
        for form, places in reader.forms(stored):
            if (form.width, form.dtype) != (layout.n_features, layout.dtype.name):
                is_doubted[places], forms[form.width, form.dtype] = True, form
        old = stored[doubted := np.flatnonzero(is_doubted)]
        for rows in (read[run] for run in runs(read.file) if len(old)):
            for at, values in reader.values(name := self.old[rows.file[0]].part.name, rows):
                new, twins = rows[at], np.full(len(at), NOWHERE)
                here, there = tables.paired(digest(new.key, new.labels), digest(old.key, old.labels))
                twins[here] = np.where(np.isnan(new.key[here]), NOWHERE, there)
                for sums in (reader.checksums_in(form, values) for form in forms.values()):
                    here, there = tables.paired(digest(new.key, sums), digest(old.key, old.checksum))
                    twins[here] = there
                own = np.flatnonzero(twins != NOWHERE)
                found = reader.restated(old[twins[own]], new[own], name, values, own)
                is_same = found.checksum == new.checksum[own]
                stored[doubted[twins[own][is_same]]] = found[is_same]

    def stored(self, read: Rows) -> Rows:
        """The manifest's rows."""
        stored = stacked([*self.displaced, *self._concerned(read)])
        stored = stored[np.unique(stored.stored, return_index=True)[1]]
        self._restate(stored, read)
        had, has = tables.spans_of(self.old, with_former=True), tables.spans_of(self.entries)
        span, at = tables.between(stored.stored, had.stored, had.stored + had.length - 1)
        copies, had, stored.file[:], stored.step[:] = stored[at], had[span], NOWHERE, NOWHERE
        copies.file = had.file
        copies.step = np.where(had.step == NOWHERE, NOWHERE, had.step + copies.stored - had.stored)
        copies.is_there = covered(tables.addresses(has), has).has(tables.addresses(copies))
        return stacked([stored[np.delete(np.arange(len(stored)), at)], copies])

"""Which of a store's rows the input still has, and which of those it has changed.

Only what bears a new size, time or ETag is read. Rows are known by their file, and in it by their time or
other label, or else by their position.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from ormf.batches import dense
from ormf.pipeline import events
from ormf.pipeline.changes.arranged import Span, first_steps
from ormf.pipeline.changes.restaging import Restaged
from ormf.pipeline.changes.upgrading import is_outdated, stored_times, with_span
from ormf.pipeline.sources import Part, Source
from ormf.pipeline.sources.base import ALL_STEPS, runs
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.joined import set_aside
from ormf.pipeline.sources.matching import digest_of_names
from ormf.pipeline.sources.ranges import Ranges, batches
from ormf.pipeline.store import checksums
from ormf.pipeline.store.agreement import agrees
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.coordinates import as_stored
from ormf.pipeline.store.ledger import NOWHERE, Entry, Form, Ledger, Piece, merged

_VALUES_AT_ONCE = 2**19
_LABELS_AT_ONCE = 2**18
_SPOT_CHECKS = 16
_BLOCKS_BETWEEN_REPORTS = 64
_EVERYTHING = Ranges([(0, ALL_STEPS)])


def parts_of(source: Source) -> dict[str, Part]:
    """By name. An input that is not made of files is one part without a name."""
    names = digest_of_names(source.layout) if source.status.names is None else source.status.names
    return {
        part.name: part for part in source.parts or [Part("", source.layout.n_samples, 0, 0, names=names)]
    }


def is_lone(source: Source) -> bool:
    return not source.parts or source.identity.endswith(f"/{source.parts[0].name}")


def usable(entry: Entry, n_steps: int) -> Iterator[Piece]:
    """The pieces that are stored as a file of this length has them."""
    for piece in entry.pieces:
        if NOWHERE not in (piece.step, piece.stored) and not piece.is_stale and piece.step < n_steps:
            yield piece.part(0, min(piece.length, n_steps - piece.step))


class Survey:
    def __init__(self, commit: Commit, ledger: Ledger, source: Source, faults: Mapping[str, str]) -> None:
        """`ledger` has no run under way. `faults` are files that have just proved unreadable."""
        self.commit, self.source, self.line = commit.as_stored(), source, source.layout.line
        self.parts, self.firsts = parts_of(source), first_steps(source)
        self.block = max(_VALUES_AT_ONCE // (self.line * source.layout.n_features), 1)
        self.shared = 0
        """Learned steps that the input still has."""
        self.differing = 0
        """Those among them in which a feature that was stored has changed."""
        self.agreement: list[float] = []
        """For some blocks of those, if they have their times, the share of entries that are still right."""
        self._reader, self._blocks_read = source, count(1)
        self._old_times = stored_times(self.commit, source, source.layout.sample_dim)
        with ExitStack() as self._scratch:
            self.is_read_anew = is_outdated(commit.record) and self._reads_differently(ledger.entries)
            """Whether files that have not changed may give other rows than they gave an earlier release."""
            entries = [with_span(entry, self._old_times) for entry in ledger.entries]
            entries = self._renamed(self._joined(entries))
            entries = [self._surveyed(entry, ledger, faults) for entry in entries]
        self.ledger = Ledger(entries, ledger.stamps)

    def spans(self) -> list[Span]:
        """Where the stored rows that have not changed are to be found."""
        return [
            (piece.stored, piece.length, entry.part.name, piece.step)
            for entry in self.ledger.entries
            if entry.part.name in self.parts and not entry.fault
            for piece in usable(entry, entry.part.n_samples // self.line)
        ]

    def _is_untouched(self, old: Part) -> bool:
        return old == self.parts.get(old.name) and bool(old.modified_ns or old.tag) and not self.is_read_anew

    def _reads_differently(self, entries: list[Entry]) -> bool:
        """Any table may. Of other files, the first rows that are still there stand for all."""
        if self.source.status.roles or self.commit.record.kind != "matrix" or self.source.needs_restaging:
            return bool(self.source.status.roles)
        for entry in entries:
            is_there = entry.part == self.parts.get(entry.part.name) and not entry.fault
            for piece in usable(entry, ALL_STEPS) if is_there else ():
                first = piece.part(0, min(piece.length, self.block))
                return bool(self._changed(entry.part, [first], _EVERYTHING)[0])
        return False

    def _joined(self, entries: list[Entry]) -> list[Entry]:
        """The files of a long table are one part from the run on in which they come to overlap in time."""
        part_of = {name: part.name for part in self.parts.values() for name in part.members or ()}
        joined: dict[str, Entry] = {}
        for entry in entries:
            part = entry.part
            own = (part_of[each] for each in [part.name, *(part.members or ())] if each in part_of)
            if (name := part.name if part.name in self.parts else next(own, part.name)) in joined:
                part, entry = (
                    replace(part, tag="joined"),
                    replace(entry, pieces=joined[name].pieces + entry.pieces),
                )
            joined[name] = replace(entry, part=replace(part, name=name))
        return list(joined.values())

    def _renamed(self, entries: list[Entry]) -> list[Entry]:
        """A file may go on under a new name, as a log does when it is rotated."""
        if is_lone(self.source) and len(entries) == 1:
            return [replace(entries[0], part=replace(entries[0].part, name=next(iter(self.parts))))]

        def marks(part: Part) -> list[object]:
            return [(part.n_bytes, part.modified_ns), *([] if part.first_time is None else [part.first_time])]

        entries, known = list(entries), {entry.part.name for entry in entries}
        touched = (
            n for n, each in enumerate(entries) if not each.is_gone and not self._is_untouched(each.part)
        )
        candidates = {mark: number for number in touched for mark in marks(entries[number].part)}
        for part in (part for part in self.parts.values() if part.name not in known):
            for number in {candidates[mark] for mark in marks(part) if mark in candidates}:
                entry = entries[number]
                head = [
                    piece.part(0, min(piece.length, self.block))
                    for piece in usable(entry, part.n_samples // self.line)
                ][:1]
                if entry.part.name in known and head and not self._changed(part, head, _EVERYTHING)[0]:
                    entries[number] = replace(entry, part=replace(entry.part, name=part.name, tag="renamed"))
                    known.discard(entry.part.name)
                    break
        return entries

    def _surveyed(self, entry: Entry, ledger: Ledger, faults: Mapping[str, str]) -> Entry:
        part = self.parts.get(entry.part.name)
        if part is None:
            return entry
        if not self._is_untouched(entry.part):
            try:
                entry = replace(entry, pieces=self._compared(replace(entry, part=part), ledger), fault=None)
            except UnreadableError as error:
                if is_lone(self.source):
                    raise
                return replace(entry, part=part, fault=set_aside(error))
        else:
            self.shared += sum(piece.length for piece in usable(entry, ALL_STEPS) if piece.is_learned)
        return replace(entry, part=part, fault=faults.get(part.name, entry.fault))

    def _compared(self, entry: Entry, ledger: Ledger) -> list[Piece]:
        part, stamps = entry.part, self.source.stamps()
        moved = self._realigned(entry)
        if self.is_read_anew and moved and len(moved) > max(part.n_samples / 2, _SPOT_CHECKS):
            # The file begins with its newest row. Stored again in order, its rows need no piece each.
            self.shared += sum(piece.length for piece in moved if piece.step != NOWHERE)
            return [piece._replace(is_stale=piece.step != NOWHERE) for piece in moved]
        # Rows that repeated another file's may no longer do so.
        own = [piece for piece in entry.pieces if piece.stored != NOWHERE or piece.is_stale]
        entry = replace(entry, pieces=moved or own)
        pieces = list(usable(entry, part.n_samples // self.line))
        suspects = _EVERYTHING
        if not part.name and moved is None:
            old, new = (
                {*map(tuple, each)} for each in (ledger.stamps, [] if stamps is None else stamps.tolist())
            )
            suspects = Ranges(stamp[:2] for stamp in old ^ new)
            if len(new) <= 1 and not (new and self.source.needs_restaging):
                suspects = suspects or self._spot_checked(part, pieces)
        changed, differing = self._changed(part, pieces, suspects)
        learned = [piece for piece in pieces if piece.is_learned]
        differing &= Ranges((piece.stored, piece.stored + piece.length) for piece in learned)
        self.shared += sum(piece.length for piece in learned)
        self.differing += differing.size
        if self._has_labels(part):
            worst = [each for piece in learned for each, differs in piece.split(differing) if differs]
            for piece in worst[:: 1 + len(worst) // _SPOT_CHECKS]:
                rows = self._read(part, piece := piece.part(0, min(piece.length, self.block)))
                self.agreement.append(float(self._agrees(piece, rows).mean()))
        split = (each for piece in entry.pieces for each in piece.split(changed))
        return merged([piece._replace(is_stale=piece.is_stale or is_changed) for piece, is_changed in split])

    def _spot_checked(self, part: Part, pieces: list[Piece]) -> Ranges:
        """For an object that has no stamps, or a file that may draw on others: all if a few blocks have changed."""
        end = max((piece.step + piece.length for piece in pieces), default=0)
        starts = np.linspace(0, max(end - self.block, 0), _SPOT_CHECKS).astype(int).tolist()
        spots = Ranges((start, start + self.block) for start in starts)
        if self._changed(part, [piece for piece in pieces if piece.is_learned], spots)[0]:
            return _EVERYTHING
        return Ranges((piece.step, piece.step + piece.length) for piece in pieces if not piece.is_learned)

    def _read(self, part: Part, piece: Piece) -> Any:
        if self._reader.needs_restaging:
            self._reader = self._scratch.enter_context(Restaged(self.source, None))
        start = (self.firsts[part.name] + piece.step) * self.line
        read = self._reader.read_sparse if self._reader.nonzeros else self._reader.read
        return read(start, start + piece.length * self.line)

    def _agrees(self, piece: Piece, rows: Any) -> np.ndarray:
        steps = slice(piece.stored, piece.stored + piece.length)
        return agrees(self.commit, steps, dense(rows[:, : self.commit.record.n_features]))

    def _changed(self, part: Part, pieces: list[Piece], suspects: Ranges) -> tuple[Ranges, Ranges]:
        """The stored steps that must be encoded again, and those of them that have not just gained features."""
        changed: list[tuple[int, int]] = []
        differing: list[tuple[int, int]] = []
        for piece in pieces:
            for start, stop, is_suspect in suspects.split(piece.step, piece.step + piece.length):
                for first, last in batches(start, stop, self.block) if is_suspect else ():
                    if next(self._blocks_read) % _BLOCKS_BETWEEN_REPORTS == 0:
                        done = (self.firsts[part.name] + first) * self.line
                        events.checkpoint("comparing", done, self.source.layout.n_samples, "samples")
                    block = piece.part(first - piece.step, last - piece.step)
                    differs, has_gained = self._differences(block, self._read(part, block), part.names)
                    differing += Ranges.where(differs, block.stored)
                    changed += Ranges.where(differs | has_gained, block.stored)
        return Ranges(changed), Ranges(differing)

    def _differences(self, block: Piece, rows: Any, names: int) -> tuple[np.ndarray, np.ndarray]:
        """By checksums where the rows are read as they were then, and otherwise by the result itself."""
        form, stored = Form(*block.form), np.full(rows.shape[0], checksums.UNKNOWN)
        if self.source.layout.is_verbatim and form.dtype.startswith("float"):
            with np.errstate(over="ignore"):
                rows = rows.astype(form.dtype)
        if checksums.NAME in self.commit and (form.names, form.dtype) == (names, rows.dtype.name):
            array = self.commit.record.array(self.commit.place, checksums.NAME)
            stored = array.read(block.stored, block.stored + block.length).ravel()
        differs, is_unknown = stored != checksums.of_rows(rows[:, : form.width]), stored == checksums.UNKNOWN
        if is_unknown.any():
            differs[is_unknown] = ~self._agrees(block, rows)[is_unknown, : form.width].all(axis=1)
        has_gained = np.isfinite(dense(rows[:, form.width :])).any(axis=1) & (
            "model" not in self.commit.record.settings
        )
        return differs.reshape(block.length, -1).any(axis=1), has_gained.reshape(block.length, -1).any(axis=1)

    def _has_labels(self, part: Part) -> bool:
        first, dim = self.firsts[part.name], self.source.layout.sample_dim
        is_stored = self.commit.record.sample_dim in self.commit
        return is_stored and part.n_samples > 0 and dim in self.source.sample_coords(first, first + 1)

    def _labels(self, part: Part, start: int, stop: int, pieces: list[Piece]) -> tuple[pd.Index, pd.Index]:
        """Those of these steps of a file, and those of stored pieces, in one type."""
        record, first = self.commit.record, self.firsts[part.name]
        array = record.array(self.commit.place, record.sample_dim)
        labels = self.source.sample_coords(first + start, first + stop)[self.source.layout.sample_dim]
        if self._old_times is not None:
            old = self._old_times[np.r_[*(slice(each.stored, each.stored + each.length) for each in pieces)]]
            return pd.Index(labels.values.astype(old.dtype)), pd.Index(old)
        new = as_stored(labels, array)
        old = np.concatenate([array.read(piece.stored, piece.stored + piece.length) for piece in pieces])
        if object in (new.dtype, old.dtype):
            new, old = as_text(new), as_text(old)
        return pd.Index(new), pd.Index(old)

    def _realigned(self, entry: Entry) -> list[Piece] | None:
        """The pieces at the steps where their labels now are, or None if those have not moved."""
        part, n_steps = entry.part, entry.part.n_samples // self.line
        pieces = [piece for piece in entry.pieces if piece.stored != NOWHERE]

        def is_in_place(piece: Piece) -> bool:
            blocks = batches(piece.step, piece.step + piece.length, _LABELS_AT_ONCE)
            labels = (
                self._labels(part, a, b, [piece.part(a - piece.step, b - piece.step)]) for a, b in blocks
            )
            return 0 <= piece.step <= n_steps - piece.length and all(new.equals(old) for new, old in labels)

        if not self._has_labels(part) or all(map(is_in_place, pieces)):
            return None
        new, old = (
            pd.MultiIndex.from_arrays([each, each.to_series().groupby(each, dropna=False).cumcount()])
            for each in self._labels(part, 0, n_steps, pieces)
        )  # a label that is repeated is known by which repeat it is
        steps = new.get_indexer(old)
        before = np.concatenate(
            [np.where(p.step == NOWHERE, NOWHERE, p.step + np.arange(p.length)) for p in pieces]
        )
        # Rows that are as they were, and where they were, but for their labels have had those corrected.
        is_free = (steps == NOWHERE) & (before != NOWHERE) & (before < n_steps) & ~np.isin(before, steps)
        free = [
            piece for piece in _at_steps(pieces, np.where(is_free, before, NOWHERE)) if piece.step != NOWHERE
        ]
        if not free or self._changed(part, free, _EVERYTHING)[0]:
            return _at_steps(pieces, steps)
        self.shared += int(is_free.sum())
        relabelled = Ranges((piece.stored, piece.stored + piece.length) for piece in free)
        moved = _at_steps(pieces, np.where(is_free, before, steps))
        return [
            each._replace(is_stale=each.is_stale or is_new)
            for p in moved
            for each, is_new in p.split(relabelled)
        ]


def _at_steps(pieces: list[Piece], steps: np.ndarray) -> list[Piece]:
    """The same stored rows, each at its own step of the file."""
    moved, first = [], 0
    for piece in pieces:
        own = steps[first : first + piece.length]
        for run in runs(np.where(own == NOWHERE, ALL_STEPS, own - np.arange(piece.length))):
            moved.append(piece.part(run.start, run.stop)._replace(step=int(own[run.start])))
        first += piece.length
    return moved

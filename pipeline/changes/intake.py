"""What a run takes in: the rows that are new, late or corrected, and which of them it learns."""

from __future__ import annotations

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ormf.pipeline.changes.arranged import Span, first_steps
from ormf.pipeline.changes.repeats import repeated
from ormf.pipeline.changes.survey import parts_of
from ormf.pipeline.sources import QUIET_SECONDS, Source
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.growth import n_steps, unwritten
from ormf.pipeline.sources.joined import JoinedSource
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.ledger import NOWHERE, Entry, Form, Ledger, Piece, merged


def pending_spans(ledger: Ledger, encoded: int) -> list[Span]:
    done = Ranges([(NOWHERE, encoded)])
    return [
        (piece.stored, piece.length, entry.part.name, piece.step)
        for entry in ledger.entries
        for whole in entry.pieces
        if whole.stored != NOWHERE and whole.stored + whole.length > encoded
        for piece, is_done in whole.split(done)
        if not is_done
    ]


def _probe(source: Source, name: str, step: int, width: int) -> int:
    """Where chunks run along the samples, a whole sample would take all of them to read."""
    sample = (first_steps(source)[name] + step) * source.layout.line
    width = min(width, source.chunk_features or width) if source.needs_restaging else width
    return zlib.crc32(np.nan_to_num(source.read(sample, sample + 1, slice(0, width)), nan=-1).tobytes())


def can_resume(ledger: Ledger, encoded: int, source: Source, width: int, faults: Mapping[str, str]) -> bool:
    """Whether the rows that a stopped run has yet to encode are still where it found them."""
    parts, known = parts_of(source), {entry.part.name: entry.part for entry in ledger.entries}
    for _, length, name, step in (pending := pending_spans(ledger, encoded)):
        part, began = parts.get(name), known[name].first_time
        if not part or name in faults or part.n_samples < (step + length) * source.layout.line:
            return False
        if began not in (None, part.first_time):
            return False
    if ledger.probe is None or not pending:
        return True
    name, step, digest = ledger.probe
    if name not in parts or parts[name].n_samples <= step * source.layout.line:
        return bool(name)  # a file that is done with may go
    return _probe(source, name, step, width) == digest


def _in_order(pieces: list[Piece]) -> list[Piece]:
    """By their steps. Rows that the file has dropped stay behind those that they followed."""
    keys, end = [], 0
    for piece in pieces:
        keys.append(end - 0.5 if piece.step == NOWHERE else piece.step)
        end = end if piece.step == NOWHERE else piece.step + piece.length
    return merged([piece for _, piece in sorted(zip(keys, pieces, strict=True), key=lambda pair: pair[0])])


class Intake:
    def __init__(
        self,
        surveyed: Ledger,
        source: Source,
        stored: int,
        width: int,
        faults: Mapping[str, str],
        *,
        is_live: bool,
        learns_all: bool,
    ) -> None:
        """The store has `stored` steps, and will have `width` features."""
        self.source, self.line, self.firsts = source, source.layout.line, first_steps(source)
        self.target, self.width, self.learns_all = stored, width, learns_all
        self.counts = Counter[str]()
        """Samples that are "new" (and of those "late" and "blank"), "corrected", "waiting" or "repeated"."""
        self.files: dict[str, list[str]] = defaultdict(list)
        self._unlearned: list[tuple[int, int]] = []

        parts, known = parts_of(source), {entry.part.name: entry for entry in surveyed.entries}
        known |= {
            name: Entry(part, fault=faults.get(name)) for name, part in parts.items() if name not in known
        }
        order = [entry.part for entry in known.values()]
        entries = [
            known[part.name]
            for part in (source.in_order(order) if isinstance(source, JoinedSource) else order)
        ]
        present = [entry for entry in entries if entry.part.name in parts and not entry.fault]
        last = max((number for number, entry in enumerate(entries) if entry.pieces), default=0)
        # Of two neighbours, the one that came later, or else the second, gives up the rows that both have.
        for entry, other in [(a, b) if b.pieces and not a.pieces else (b, a) for a, b in pairwise(present)]:
            with suppress(UnreadableError):  # the run will set that file aside
                self._pass_over_repeats(entry, other)
        self.waiting, self.blank = self._unwritten(present, is_live, bool(stored))
        for number, entry in enumerate(entries):
            is_gone = entry.part.name not in parts
            self.files["gone"] += [entry.part.name] * (is_gone and not entry.is_gone)
            entry = entry if is_gone or entry.fault else self._extended(entry, number < last)
            entries[number] = replace(entry, is_gone=is_gone)
        self.follows_on = any(entry.pieces for entry in entries[last + 1 :])
        """Whether any new file comes after all that are known."""
        stamps, unlearned = None if source.parts else source.stamps(), Ranges(self._unlearned)
        if not stored and unlearned.size == self.target:
            unlearned = Ranges()  # there must be a dictionary, even if it is of nothing
        self.ledger = Ledger(
            [entry for entry in entries if entry.pieces or not entry.is_gone],
            [] if stamps is None else stamps.tolist(),
            [list(each) for each in unlearned],
        )
        self.spans = pending_spans(self.ledger, stored)

    def take_probe(self) -> None:
        """This reads a sample, so it waits until the plan is known to fit."""
        if self.spans:
            _, _, name, step = min(self.spans)
            self.ledger.probe = [name, step, _probe(self.source, name, step, self.width)]

    def _fresh(self, entry: Entry) -> Iterator[Piece]:
        """A file's rows that are not stored as it has them, each with what is stored in their place."""
        length, known = entry.part.n_samples // self.line, [p for p in entry.pieces if p.step != NOWHERE]
        for piece in known:
            if piece.is_stale and piece.step < length:
                yield piece.part(0, min(piece.length, length - piece.step))
        for start, stop, is_known in Ranges((p.step, p.step + p.length) for p in known).split(0, length):
            if not is_known:
                yield Piece(start, NOWHERE, stop - start, is_learned=False)

    def _pass_over_repeats(self, entry: Entry, other: Entry) -> None:
        times = [entry.part.first_time, entry.part.last_time, other.part.first_time, other.part.last_time]
        first, last, other_first, other_last = np.array(times, float)
        if self.learns_all or not (first <= other_last and other_first <= last):
            return
        own, theirs = (
            range(at := self.firsts[each.part.name], at + each.part.n_samples // self.line)
            for each in (entry, other)
        )
        new = (piece for piece in self._fresh(entry) if not piece.is_stale)
        if not (fresh := Ranges((own[piece.step], own[piece.step] + piece.length) for piece in new)):
            return
        found = repeated(self.source, own, theirs)
        if found is None:
            self.files["parallel"].append(entry.part.name)
        elif found := found & fresh:
            entry.pieces = [
                *entry.pieces,
                *(Piece(start - own.start, NOWHERE, stop - start) for start, stop in found),
            ]
            self.counts["repeated"] += found.size
            self.files["repeated"].append(entry.part.name)

    def _unwritten(self, entries: list[Entry], is_live: bool, is_later_run: bool) -> tuple[Ranges, Ranges]:
        """The input's steps that wait for a later run, and those that are stored but not learned."""
        source, end = self.source, n_steps(self.source)
        fresh, unstored, suspects = [], [], []
        for entry in entries:
            first = self.firsts[entry.part.name]
            for piece in (piece for piece in self._fresh(entry) if not piece.is_learned):
                fresh.append((first + piece.step, first + piece.step + piece.length))
                unstored += fresh[-1:] * (piece.stored == NOWHERE)
            suspects += [(first + entry.waiting[0], first + entry.waiting[1])] if entry.waiting else []
        if (modified := source.status.modified) is not None:  # a text table whose last line has no end
            is_open = (is_live or is_later_run) and time.time() - modified < QUIET_SECONDS
            return Ranges([(end - source.unsettled * is_open, end)]) & Ranges(unstored), Ranges()
        blank = unwritten(source, Ranges(fresh), Ranges(suspects))
        tail = Ranges(each for each in blank & Ranges(unstored) if each[1] == end)
        # Blank rows that have just come, with their times, are what the source had to say for those times.
        are_news = (
            tail
            and is_later_run
            and not suspects
            and source.layout.sample_dim in source.sample_coords(end - 1, end)
        )
        waits = (is_live or (is_later_run and source.unsettled)) and not are_news
        return tail if waits else Ranges(), blank

    def _extended(self, entry: Entry, is_late: bool) -> Entry:
        first, fresh = self.firsts[entry.part.name], sorted(self._fresh(entry))
        if not fresh:
            return entry
        length, counts, waiting = entry.part.n_samples // self.line, Counter[str](), None
        pieces = [piece for whole in entry.pieces for piece in _kept(whole, length)]
        stored_end = max((piece.step for piece in pieces), default=0)
        form = Form(entry.part.names, self.width, self.source.layout.dtype.name)
        for whole in fresh:
            at = first + whole.step
            for start, stop, is_blank in (
                self.blank.split(at, at + whole.length) if self.blank else [(at, at + whole.length, False)]
            ):
                for low, high, waits in self.waiting.split(start, stop):
                    old = whole.part(low - at, high - at)
                    if waits:
                        counts["waiting"], waiting = (
                            counts["waiting"] + old.length,
                            [low - first, high - first],
                        )
                        continue
                    is_blank &= not self.learns_all
                    if (old.is_learned and not self.learns_all) or is_blank:
                        self._unlearned.append((self.target, self.target + old.length))
                    pieces.append(
                        Piece(old.step, self.target, old.length, form, not is_blank, replaces=old.stored)
                    )
                    self.target += old.length
                    counts["new" if old.stored == NOWHERE else "corrected"] += old.length
                    counts["late"] += old.length * (
                        old.stored == NOWHERE and (is_late or old.step < stored_end)
                    )
                    counts["blank"] += old.length * is_blank
        for event in ("late", "corrected"):
            self.files[event] += [entry.part.name] * bool(counts[event])
        self.counts.update({event: count * self.line for event, count in counts.items()})
        return replace(entry, pieces=_in_order(pieces), waiting=waiting)

    def notes(self) -> Iterator[str]:
        def named(event: str) -> str:
            first, *others = self.files[event]
            return (f" of {first}" if first else "") + (
                f" and {len(others):,} more file(s)" if others else ""
            )

        counts = self.counts
        if counts["late"]:
            yield f"{counts['late']:,} sample(s){named('late')} came late; open_result has them in their place"
        if counts["corrected"]:
            yield f"{counts['corrected']:,} sample(s){named('corrected')} have changed, and are encoded again"
        if counts["repeated"]:
            yield f"{counts['repeated']:,} sample(s){named('repeated')} repeat those of another file, and are left out"
        if self.files["parallel"]:
            yield f"Some samples{named('parallel')} differ from another file's for the same times; both are kept"
        if self.files["gone"]:
            yield f"The samples{named('gone')} are no longer in the input, and stay in the result"
        if counts["blank"]:
            yield f"{counts['blank']:,} sample(s) look unwritten, and are not learned until they are filled in"
        if counts["waiting"]:
            yield f"The last {counts['waiting']:,} sample(s) may not be written yet, and wait for a later run"


def _kept(piece: Piece, length: int) -> list[Piece]:
    """What is left of a piece once its stale rows in a file of this length are taken again."""
    if not piece.is_stale or piece.step == NOWHERE or piece.step >= length:
        return [piece]
    return [piece.part(length - piece.step, piece.length)] if piece.step + piece.length > length else []

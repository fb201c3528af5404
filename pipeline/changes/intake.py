"""Applying changes: the ledger of the run that takes them in, and what there is to say of them."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ormf.pipeline.changes.arranged import first_steps
from ormf.pipeline.changes.diff import Changes, diff
from ormf.pipeline.changes.reader import Reader, blocks
from ormf.pipeline.changes.rows import Listing, Manifest, held, spans_of
from ormf.pipeline.sources import QUIET_SECONDS, Source
from ormf.pipeline.sources.growth import n_steps, unwritten
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.ledger import NOWHERE, Form, Fresh, Ledger

_NOTES = {
    "late": "{} came late; open_result has them in their place",
    "corrected": "{} have changed, and the result has their new values",
    "repeated": "{} repeat those of another file, and are taken once",
    "parallel": "At least {} differ from another file's for the same times; both are kept",
    "gone": "{} are no longer in the input, and stay in the result",
    "blank": "{} look unwritten, and are not learned until they are filled in",
    "waiting": "The last {} may not be written yet, and wait for a later run",
    "doubled": "{} were in the result twice, and are now there once",
}


@dataclass(frozen=True)
class Intake:
    changes: Changes
    ledger: Ledger
    """As the run will commit it."""
    events: dict[str, Mapping[str, int]]

    def notes(self, line: int) -> Iterator[str]:
        for event, text in _NOTES.items():
            if counts := {name: count for name, count in self.events.get(event, {}).items() if count}:
                first, *others = counts
                files = f" of {first}" * bool(first) + f" and {len(others):,} more file(s)" * bool(others)
                yield text.format(f"{sum(counts.values()) * line:,} sample(s){files}")


def apply(changes: Changes, old: Ledger, form: Form, blank: Ranges, has_dates: bool) -> Intake:
    """The fresh rows are read in `form`, and `blank` are the stored steps of those that look unwritten."""
    fresh, has_sites = changes.fresh, old.has_sites or bool(changes.events["parallel"])
    replaced = Ranges(
        (each.replaces, each.replaces + each.length) for each in fresh if each.replaces != NOWHERE
    )
    accounted, gone, entries = replaced | held(changes.entries), {}, []
    for before, entry in zip(old.entries, changes.entries, strict=True):
        if entry.is_gone or (entry.spans is not before.spans and not has_dates):
            lost = before.held - accounted
            gone[entry.part.name] = lost.size * (not before.is_gone)
            if entry.is_gone and not (lost and (has_sites or not has_dates)):
                continue  # rows with dates are found again without their file, unless it tells their site
            entry = (
                entry
                if entry.is_gone
                else replace(entry, former=((Ranges(entry.former) - accounted) | lost).tolist())
            )
        entries.append(entry)
    forms, names = [*old.forms], {entry.part.name: entry.part.names for entry in entries}
    for own in (form._replace(stored=each.stored, names=names[each.name]) for each in fresh):
        forms += [own] * (not forms or forms[-1][1:] != own[1:])
    # The times of unread rows that are plain numbers are known only from their files.
    spans = [(each.first, each.last) for each in fresh] + [
        (e.part.first_time, e.part.last_time) for e in entries
    ]
    first, last = np.array([old.times, *spans], float).T
    ledger = replace(old, entries=entries, fresh=fresh, forms=forms, has_sites=has_sites)
    ledger.times = float(np.fmin.reduce(first)), float(np.fmax.reduce(last))
    learned = Ranges((each.stored, each.stored + each.length) for each in fresh if each.is_learned)
    ledger.blank, ledger.unlearned = (Ranges(old.blank) | blank).tolist(), (blank | learned).tolist()
    ledger.learned = [] if learned else old.learned
    waiting = {entry.part.name: entry.waiting[1] - entry.waiting[0] for entry in entries if entry.waiting}
    return Intake(
        changes, ledger, {**changes.events, "gone": gone, "blank": {"": blank.size}, "waiting": waiting}
    )


def _unwritten(
    reader: Reader, manifest: Manifest, fresh: list[Fresh], is_live: bool
) -> tuple[Ranges, Ranges]:
    """The input's steps that wait for a later run, and those that are stored but not learned."""
    source, end, is_later_run = reader.source, n_steps(reader.source), bool(manifest.n_steps)
    steps = {
        each: reader.firsts[each.name] + each.step + np.r_[0, each.length]
        for each in fresh
        if not each.is_learned
    }
    unstored = Ranges(steps[each] for each in steps if each.replaces == NOWHERE)
    if (modified := source.status.modified) is not None:  # a text table whose last line has no end
        is_open = (is_live or is_later_run) and time.time() - modified < QUIET_SECONDS
        return Ranges([(end - source.unsettled * is_open, end)]) & unstored, Ranges()
    waited = [(each.waiting, reader.firsts.get(each.part.name)) for each in manifest.ledger.entries]
    suspects = Ranges(np.add(own, first) for own, first in waited if own and first is not None)
    blank = unwritten(source, Ranges(steps.values()), suspects)
    # Blank rows that have just come, with their times, are what the source had to say for those times.
    are_news = is_later_run and not suspects and reader.traits.has_keys
    waits = (is_live or (is_later_run and source.unsettled)) and not are_news
    return Ranges(each for each in blank & unstored if waits and each[1] == end), blank


def take_in(
    reader: Reader, manifest: Manifest, listing: Listing, width: int, is_live: bool, learns_all: bool
) -> Intake:
    """All but the last rows, if they may not be written yet. The store will have `width` features."""
    changes, entries, rows = (
        diff(manifest, listing),
        [*listing.entries],
        replace(listing.rows, length=listing.rows.length.copy()),
    )
    waiting, blank = _unwritten(reader, manifest, changes.fresh, is_live)
    for start, stop in waiting:
        name, first = [(name, first) for name, first in reader.firsts.items() if first <= start][-1]
        file = [entry.part.name for entry in entries].index(name)
        entries[file] = replace(entries[file], waiting=[start - first, stop - first])
        np.minimum(rows.length, start - first - rows.step, out=rows.length, where=rows.file == file)
        changes = diff(manifest, Listing(entries, rows[rows.length > 0], listing.traits))
    spans = [(reader.firsts[each.name] + each.step, each.stored, each.length) for each in changes.fresh]
    blank = Ranges() if learns_all else Ranges((to, to + length) for _, to, length in blank.through(spans))
    form = Form(0, 0, width, reader.source.layout.dtype.name)
    intake = apply(changes, manifest.ledger, form, blank, listing.traits.has_dates)
    intake.ledger.stamps = reader.stamps
    # There must be a dictionary, even if it is of nothing.
    if learns_all or (not manifest.n_steps and blank.size == sum(length for *_, length in spans)):
        intake.ledger.unlearned = []
    return intake


def probe(source: Source, first: Fresh, width: int) -> int:
    """A checksum of a run's first sample. Where chunks run along the samples, it is of one chunk's features."""
    sample = (first_steps(source)[first.name] + first.step) * source.layout.line
    width = min(width, source.chunk_features or width) if source.needs_restaging else width
    return zlib.crc32(np.nan_to_num(source.read(sample, sample + 1, slice(0, width)), nan=-1).tobytes())


def can_resume(reader: Reader, ledger: Ledger, width: int, faults: Mapping[str, str]) -> bool:
    """Whether the rows that a stopped run has yet to encode are still where it found them."""
    known, pending = {part.name: part for part in ledger.parts}, ledger.pending(reader.n_stored)
    spans = spans_of(ledger.entries)
    n_held = np.clip(spans.stored + spans.length - reader.n_stored, 0, spans.length).sum()
    for each in ledger.fresh[len(ledger.fresh) - len(pending) :]:
        part, was = reader.parts.get(each.name), known.get(each.name)
        if not part or each.name in faults or part.n_samples < (each.step + each.length) * reader.line:
            return False
        if part == was:
            continue
        # Other files that hold the same rows would be taken to have this one's present values.
        if n_held > sum(some.length for some in pending) or (
            was and was.first_time not in (None, part.first_time)
        ):
            return False
        for steps in blocks(Ranges([(each.step, each.step + each.length * (each.first <= each.last))])):
            keys = reader.listed(0, each.name, steps).key
            if ((keys < each.first) | (keys > each.last)).any():
                return False
    is_probed = pending and ledger.probe is not None and pending[0].name == ledger.fresh[0].name
    return not is_probed or probe(reader.source, ledger.fresh[0], width) == ledger.probe

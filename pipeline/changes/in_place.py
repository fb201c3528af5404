"""Comparing a file with its stored rows where they were. Only what bears a new size, time or ETag is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ormf.pipeline.changes.reader import Reader, blocks
from ormf.pipeline.changes.rows import Rows, merged
from ormf.pipeline.sources.base import ALL_STEPS
from ormf.pipeline.sources.joined import JoinedSource
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.ledger import Entry

EVERYTHING = Ranges([(0, ALL_STEPS)])
SPOT_CHECKS = 16
_CONTEXT = 256  # rows around a changed one, which show whether it has only moved


def mismatches(
    reader: Reader, file: int, entry: Entry, within: Ranges, suspects: Ranges = EVERYTHING
) -> Iterator[tuple[Rows, Rows]]:
    """The stored rows that are no longer at their steps of the file, and the rows that are there now.

    Keys and labels are compared `within` some steps, and values only among the `suspects`."""
    part, (starts, firsts, _), has_differed = entry.part, np.array(entry.spans).T, False
    for steps in blocks(within & entry.steps & Ranges([(0, part.n_samples // reader.line)])):
        new = reader.listed(file, part.name, steps)
        old = reader.stored(steps + (firsts - starts)[np.searchsorted(starts, steps, "right") - 1])
        has_key = (old.key == new.key) | (np.isnan(old.key) & np.isnan(new.key))
        differs = ~has_key | (old.labels != new.labels)
        for at, values in reader.values(part.name, new, is_read := differs | suspects.has(steps)):
            own = np.flatnonzero(has_key[at] & (old.checksum[at] != new.checksum[at]))
            old[at[own]] = reader.restated(old[at[own]], new[at[own]], part.name, values, own)
        differs |= is_read & (old.is_stale | (old.checksum != new.checksum))
        has_differed |= bool((differs & (old.is_learned | ~has_key)).any())
        if differs.any() and not has_differed:  # blank rows have been filled in, perhaps a great many
            new.stored, new.checksum[:] = old.stored, 0
            yield old[:0], merged(new[differs], (old.stored - steps)[differs])[0]
        elif differs.any():
            if not (reader.traits.trusts_keys and reader.traits.has_keys):
                differs = is_read & np.isin(steps // _CONTEXT, steps[differs] // _CONTEXT)
            yield old[differs], new[differs]


def begins_alike(reader: Reader, entry: Entry) -> bool:
    """Whether the file has its first stored rows where the entry says."""
    return not any(mismatches(reader, 0, entry, Ranges([entry.spans[0].step + np.r_[0, reader.block]])))


def suspects(reader: Reader, entry: Entry) -> Ranges:
    """The steps whose values may have changed. Nothing tells that of an object, so all of it is compared."""
    source, stamps = reader.source, reader.stamps
    if entry.part.name or reader.is_read_anew or not (stamps or source.identity):
        return EVERYTHING
    if stamps != reader.ledger.stamps or len(stamps) > 1 or (stamps and source.needs_restaging):
        return Ranges(each[:2] for each in {*map(tuple, stamps)} ^ {*map(tuple, reader.ledger.stamps)})
    # A file may draw on others, and a web server lists no chunks.
    starts = np.linspace(0, max(entry.steps.size - reader.block, 0), SPOT_CHECKS).astype(int)
    has_changed = any(mismatches(reader, 0, entry, Ranges(np.c_[starts, starts + reader.block])))
    return EVERYTHING if has_changed else entry.steps_of(Ranges(reader.ledger.blank))


def rolled(reader: Reader, entry: Entry) -> Entry | None:
    """If a file has dropped its oldest rows, its entry with the others at their present steps."""
    first = reader.listed(0, entry.part.name, np.arange(1)).key
    for step, stored, length in entry.spans:
        for steps in blocks(Ranges([(stored, stored + length)])):
            for shift in (step - stored + steps[reader.times(steps) == first][:1]).tolist():
                spans = entry.without(Ranges([(0, shift)])).spans
                return (
                    replace(entry, spans=[span._replace(step=span.step - shift) for span in spans])
                    if shift
                    else None
                )
    return None


def named_as_now(reader: Reader) -> list[Entry]:
    """The ledger's entries under their present names, and one for each new file, in the input's order."""
    source, parts, known = (
        reader.source,
        reader.parts,
        {each.part.name: each for each in reader.ledger.entries},
    )
    if reader.traits.is_lone and len(known) == 1:
        return [replace(each, part=replace(each.part, name=next(iter(parts)))) for each in known.values()]
    # A renamed file keeps its size and time, and a clip that has grown since keeps its clock.
    # With no times, a file that takes over the old name keeps the entry, so that its rows follow on.
    may_rotate = reader.traits.is_timed or reader.traits.is_footage
    left = [e for e in known.values() if e.spans and not e.is_gone and e.part != parts.get(e.part.name)]
    left = [each for each in left if may_rotate or each.part.name not in parts]
    by_stamp = {each.part.stamp: each for each in left}
    by_clock = {each.part.first_time: each for each in left if each.part.first_time and each.part.seconds}
    for part in [part for part in parts.values() if part.name not in known]:
        old = by_stamp.get(part.stamp) or by_clock.get(part.first_time or 0)
        if old and known.get(old.part.name) is old and begins_alike(reader, replace(old, part=part)):
            known[part.name] = replace(known.pop(old.part.name), part=replace(part, tag="?"))
    known |= {name: Entry(part) for name, part in parts.items() if name not in known}
    order = [parts.get(name, entry.part) for name, entry in known.items()]
    return [
        known[each.name] for each in (source.in_order(order) if isinstance(source, JoinedSource) else order)
    ]

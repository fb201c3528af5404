"""What is new in an input: a pure function of what is stored and what is listed."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ormf.pipeline.changes import rows as tables
from ormf.pipeline.changes.matching import Matching, match
from ormf.pipeline.changes.rows import Listing, Manifest, Rows, merged, spans_of
from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.commit import result_steps
from ormf.pipeline.store.ledger import NOWHERE, Entry, Fresh

_MOST_PIECES = 100  # into which others' times may cut a file's new rows before it is another series
# The order of rows that go to one place in the result.
_ENDS_ITS_FILE, _STANDS_ALONE, _PRECEDES_ITS_FILE, _REPLACES = range(4)


@dataclass(frozen=True)
class Changes:
    entries: list[Entry]
    """Every file, with the stored rows that it will hold."""
    fresh: list[Fresh]
    """What is to be encoded."""
    events: defaultdict[str, Counter[str]]
    """For each kind of note, the steps of each file."""
    shared: int
    """Steps that were learned, and that the input still has in some version."""
    differing: int
    """Those among them whose values have changed, in a file that is not named as a new version."""


def _beside_neighbours(new: Rows, matching: Matching, manifest: Manifest, listing: Listing) -> np.ndarray:
    """Before the next known row of the same file, or else after all that it or the files before it have had."""
    rows, row, earlier = matching.rows, matching.row, manifest.ledger.earlier
    linked = np.flatnonzero(rows.is_there & (matching.position[row] >= 0) & ~matching.is_moved[row])
    spans, had = spans_of(listing.entries), spans_of(manifest.ledger.entries, with_former=True)
    known = tables.stacked([spans, rows[linked]])
    at = np.r_[result_steps(earlier, spans.stored), matching.position[row[linked]]]
    order = (order := np.argsort(tables.addresses(known)))[at[order] >= 0]
    following = np.r_[order, -1][np.searchsorted(tables.addresses(known)[order], tables.addresses(new))]
    ends = np.zeros(len(listing.entries), np.int64)
    np.maximum.at(
        ends, np.r_[had.file, known.file], np.r_[result_steps(earlier, had.stored + had.length - 1), at] + 1
    )
    end = np.where(ends, ends, np.maximum.accumulate(ends))[new.file]
    rank = np.where(np.isin(new.file, known.file), _ENDS_ITS_FILE, _STANDS_ALONE)
    has_next = (following >= 0) & (np.r_[known.file, 0][following] == new.file)
    return np.where(has_next, [np.r_[at, 0][following], np.full(len(new), _PRECEDES_ITS_FILE)], [end, rank])


def _placed(new: Rows, matching: Matching, manifest: Manifest, listing: Listing) -> np.ndarray:
    """The places of new rows in the earlier result, and the ranks and times that order those at one place."""
    at, rank = _beside_neighbours(new, matching, manifest, listing)
    if listing.traits.is_lone or not listing.traits.is_timed:
        return np.array([at, rank, np.zeros(len(new))])
    current = np.flatnonzero(
        (matching.position >= 0) & tables.is_first(matching.version) & ~matching.is_moved
    )
    current = current[np.lexsort((matching.position[current], matching.rows.key[current]))]
    keys, ends = matching.rows.key[current], np.r_[0, matching.position[current] + 1]

    def after(times: np.ndarray) -> np.ndarray:
        found = ends[np.searchsorted(keys, times, "right")]
        return np.where(times < manifest.ledger.times[1], found, Ranges(manifest.ledger.earlier).size)

    by_file = pd.Series(new.key).groupby(new.file).ffill().groupby(new.file)
    times, first, last = (by_file.transform(each).to_numpy() for each in ("bfill", "min", "max"))
    order = np.lexsort((times, after(times)))
    pieces = np.bincount(merged(new[order], after(times)[order])[0].file)[new.file]
    # Rows of another site, or of the hour that comes twice, stay together.
    is_shared = ~tables.is_unique(np.r_[new.key, keys])[: len(new)] & ~np.isnan(new.key)
    is_apart = np.isin(new.file, new.file[is_shared]) | (pieces > _MOST_PIECES)
    together = [np.where(rank == _STANDS_ALONE, after(last), at), rank, first]
    return np.where(is_apart, together, [after(times), np.full(len(new), _STANDS_ALONE), times])


def _fresh(matching: Matching, manifest: Manifest, listing: Listing) -> tuple[Rows, np.ndarray, list[Fresh]]:
    """The listed rows that are to be stored, their numbers in the matching, and the spans that they make."""
    n, names = len(manifest.rows), [entry.part.name for entry in listing.entries]
    versions = n + np.flatnonzero(matching.version[n:] == np.arange(n, len(matching.rows)))
    first = matching.row[versions]
    new, old, is_shown = matching.rows[versions], matching.rows[first], matching.latest[first] == versions
    replaces = np.where(is_shown & (matching.position[first] >= 0), old.stored, NOWHERE)
    is_in_place = (replaces != NOWHERE) & ~matching.is_moved[first]
    new.is_learned |= old.is_learned | ~is_shown
    # A version that the same run outdates is stored last, so that its file is known to hold it.
    places = np.full((3, len(new)), float(_REPLACES))
    places[0] = np.where(is_in_place, matching.position[first], np.inf)
    if (is_added := is_shown & ~is_in_place).any():
        places[:, is_added] = _placed(new[is_added], matching, manifest, listing)
    order, at = np.lexsort(places[::-1]), np.where(is_shown, places[0], NOWHERE).astype(np.int64)
    new.stored[order] = manifest.n_steps + np.cumsum(new.length[order]) - new.length[order]
    shifts = at - new.step * is_in_place, (replaces - new.step) * (replaces >= 0)
    spans, starts = merged(new[order], *(each[order] for each in (is_in_place, replaces < 0, *shifts)))
    spots = at[order[starts]], replaces[order[starts]]
    columns = spans.step, spans.stored, spans.length, *spots, spans.is_learned, spans.key, spans.last
    return (
        new,
        versions,
        list(map(Fresh, [names[n] for n in spans.file], *(each.tolist() for each in columns))),
    )


def _overwritten(found: np.ndarray, manifest: Manifest, listing: Listing) -> int:
    """The stored steps of files with no dates of which none is `found` again.

    One such file may be meant so, as a latest.csv is, and counts for nothing. Several are another data set."""
    sizes = [
        before.steps.size
        for before, now in zip(manifest.ledger.entries, listing.entries, strict=True)
        if before.spans and now.part.n_samples and not (now.spans or now.is_gone or listing.traits.has_dates)
        if not before.held.has(found).any()
    ]
    return sum(sizes) * (len(sizes) > 1)


def diff(manifest: Manifest, listing: Listing) -> Changes:
    matching, n, entries = match(manifest, listing), len(manifest.rows), [*listing.entries]
    (new, versions, fresh), rows = _fresh(matching, manifest, listing), matching.rows
    stored, first = rows.stored.copy(), matching.row[versions]
    stored[versions] = new.stored
    held = replace(listing.rows, stored=stored[matching.version[n:]])
    spans = merged(held, held.stored - held.step)[0]
    for own in (spans[run] for run in runs(spans.file)):
        added = np.c_[own.step, own.stored, own.length].tolist()
        entries[own.file[0]] = entries[own.file[0]].with_spans(added)

    events, end = defaultdict[str, Counter[str]](Counter), Ranges(manifest.ledger.earlier).size
    for each in fresh:
        is_corrected = each.replaces != NOWHERE or each.at == NOWHERE
        events["corrected" if is_corrected else "late" if each.at < end else "new"][each.name] += each.length
    is_repeat = rows.file[matching.version[n:]] != held.file
    for kind, files in ("repeated", held.file[is_repeat]), ("parallel", held.file[matching.is_parallel[n:]]):
        events[kind].update(entries[file].part.name for file in files.tolist())

    kept = tables.held(listing.entries) - Ranges(manifest.ledger.blank)
    was_learned = (matching.row < n) & rows.is_learned[matching.row]
    differs = was_learned[versions] & (new.checksum != rows.checksum[first]) & ~matching.is_reissued[versions]
    lost = _overwritten(rows.stored[matching.row[n:]], manifest, listing)
    return Changes(
        entries, fresh, events, kept.size + int(was_learned[n:].sum()) + lost, int(differs.sum()) + lost
    )

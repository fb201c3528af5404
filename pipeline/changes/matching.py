"""Which row of the result each listed row is a version of.

Within one series, a row with a known key and labels is that row, and corrects it if its values are others. Rows
with no key are aligned by their values.
"""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from ormf.pipeline.changes import rows as tables
from ormf.pipeline.changes.rows import Listing, Manifest, digest, is_first, is_unique, paired
from ormf.pipeline.changes.series import DRAFT, relations
from ormf.pipeline.sources.base import runs
from ormf.pipeline.store.commit import result_steps
from ormf.pipeline.store.ledger import NOWHERE


def match(manifest: Manifest, listing: Listing, has_sites: bool = False) -> Matching:
    """Of two files' new values for one row, the later file's count. A draft is earlier than any other."""
    matching, read = Matching(manifest, listing), np.flatnonzero(listing.rows.checksum)
    is_wary = has_sites or manifest.ledger.has_sites or listing.traits.is_wary

    def delivery(mine: np.ndarray) -> tuple[bool, int]:
        part = listing.entries[listing.rows.file[mine[0]]].part
        return not re.search(DRAFT, part.name.lower()), part.modified_ns

    for mine in sorted((read[run] for run in runs(listing.rows.file[read])), key=delivery):
        matching.take(len(manifest.rows) + mine, is_wary)
    return match(manifest, listing, True) if matching.is_parallel.any() and not is_wary else matching


class Matching:
    """The stored rows and then the listed ones are numbered together, and each array has an entry for each."""

    def __init__(self, manifest: Manifest, listing: Listing) -> None:
        rows, n = tables.stacked([manifest.rows, listing.rows]), len(manifest.rows)
        self.rows, self._listing, self._traits = rows, listing, listing.traits
        self._name, self._valued = digest(rows.key, rows.labels), digest(rows.key, rows.checksum)
        self._content, self._address = digest(rows.key, rows.labels, rows.checksum), tables.addresses(rows)
        self.position = result_steps(manifest.ledger.earlier, rows.stored)
        """In the result so far; -1 for a row that is new or outdated."""
        self.version = np.r_[paired(rows.stored[:n], rows.stored[:n], is_once=False)[1], n : len(rows)]
        """The one that is stored for it. A listed row that is its own version has yet to be."""
        self.row, self.latest = self.version.copy(), self.version.copy()
        """The first version of its row of the result; and for such a first version, the one that counts."""
        outdated, current = np.flatnonzero(self.position[:n] < 0), np.flatnonzero(self.position[:n] >= 0)
        here, there = paired(self._name[outdated], self._name[current], is_once=False)
        self.row[outdated[here]] = self.version[current[there]]
        self.is_moved, self.is_reissued, self.is_parallel = np.zeros((3, len(rows)), bool)
        self._is_done, self._holder = np.arange(len(rows)) < n, np.full(len(rows), NOWHERE)
        self._is_let_go = ~rows.is_there & ~np.isin(self._content, self._content[n:])
        self._by_key, self._keys = np.argsort(rows.key, kind="stable"), np.sort(rows.key)
        left = np.flatnonzero(~rows.is_there & (self.position >= 0) & (rows.file != NOWHERE))
        lonely = left[is_first(self.version[left]) & (not self._traits.is_footage)]
        lonely = lonely[is_unique(rows.checksum[lonely])]
        self._left, self._lonely = (
            pd.Series(left, self._address[left]),
            pd.Series(lonely, rows.checksum[lonely]),
        )
        """The stored rows that have left their steps, by address; and those with values of their own, by checksum."""

    def take(self, mine: np.ndarray, is_wary: bool) -> None:
        """Match the rows that were read of one file, each to the surest kind of match that it has."""
        rows, has_key = self.rows, ~np.isnan(self.rows.key[mine])
        self._file = int(rows.file[mine[0]])
        self._n_same = self._listing.entries[self._file].steps.size
        if has_key.any():
            self._by_keys(mine[has_key], is_wary)
        self._align(mine[~has_key], has_anchors=True)
        self._is_done[mine] = True

    def _by_keys(self, mine: np.ndarray, is_wary: bool) -> None:
        rows, row, keys = self.rows, self.row, np.unique(self.rows.key[mine])
        near = self._by_key[tables.between(self._keys, keys, keys)[1]]
        near = near[self._is_done[near] & (self._traits.is_timed | ~rows.is_there[near])]
        near = near[np.argsort(rows.file[near] != self._file, kind="stable")]
        is_own, is_let_go = rows.file[near] == self._file, self._is_let_go[near]
        self._holder[row[near[is_own & rows.is_there[near]]]] = self._file
        found = relations(rows[mine], rows[near], is_let_go, self._listing, is_wary)
        same, relabelled = near[found.is_same], near[found.may_be_relabelled]
        # A file that goes back to values which only an outdated file still has means them.
        is_given_up = np.isin(row[same], row[near[found.is_version | (is_own & is_let_go)]])
        equal = same[(self.latest[row[same]] == self.version[same]) | ~is_given_up]
        self._link_by(self._content, mine, equal, self.version)
        self._n_same += int(self._is_done[mine].sum())
        self._align(mine, has_anchors=not self._traits.is_timed)
        for marks, theirs in (self._name, same), (self._valued, relabelled), (rows.key, relabelled):
            self._link_by(marks, mine, theirs, row)
        # A file may have a known row twice, unless its times do not tell its rows apart.
        equal, left = equal[is_first(self.version[equal])], mine[~self._is_done[mine]]
        equal = equal[is_unique(self._name[equal])]
        here, there = paired(self._content[left], self._content[equal], is_once=False)
        self._link(left[here], equal[there])
        self.is_reissued[mine] = np.isin(rows.key[mine], rows.key[near[found.is_version]])
        self.is_parallel[mine] = ~self._is_done[mine] & np.isin(
            self._name[mine], self._name[near[found.is_parallel]]
        )

    def _link_by(self, marks: np.ndarray, mine: np.ndarray, theirs: np.ndarray, once: np.ndarray) -> None:
        """Link the rows that are still free and have equal marks. Of theirs, one counts for each value of `once`."""
        mine, theirs = mine[~self._is_done[mine]], theirs[self._holder[self.row[theirs]] != self._file]
        here, there = paired(marks[mine], marks[theirs := theirs[is_first(once[theirs])]])
        self._link(mine[here], theirs[there])

    def _link(self, mine: np.ndarray, theirs: np.ndarray) -> None:
        if not len(mine):
            return
        new, old, row = self.rows[mine], self.rows[theirs], self.row[theirs]
        # Rows that have changed places within their file are stored again in their new order.
        own = np.flatnonzero(
            (old.file == self._file) & ~old.is_there & (old.step >= 0) & (self.position[theirs] >= 0)
        )
        steps = old.step[own]
        is_early, is_late = (
            steps < np.maximum.accumulate(steps),
            steps > np.minimum.accumulate(steps[::-1])[::-1],
        )
        is_odd = min(is_early, is_late, key=np.sum)
        odd = own[is_odd | (2 * is_odd.sum() > len(own))]
        self.rows.is_stale[self.version[theirs[odd]]] = self.is_moved[row[odd]] = True
        self.is_moved[row] |= self._traits.is_timed & (np.abs(new.key - old.key) > 0)
        for known in self.version[theirs], self.latest[row]:
            is_equal = (self._content[mine] == self._content[known]) & ~self.rows.is_stale[known]
            self.version[mine[is_equal]] = known[is_equal]
        is_new = self.version[mine] == mine
        self.row[mine], self._holder[row], self._is_done[mine] = row, self._file, True
        self.latest[row[is_new]] = mine[is_new]

    def _align(self, mine: np.ndarray, has_anchors: bool) -> None:
        """Match rows by their values and their places, as a diff of two texts does.

        An anchor has values that only one row has on each side. The rows after it are taken to have moved with it."""
        if not (len(mine := mine[~self._is_done[mine]]) and len(self._left)):
            return
        sums, address, places = self.rows.checksum[mine], self._address[mine], np.arange(len(mine))
        twins = self._lonely.reindex(sums, fill_value=NOWHERE).to_numpy()
        anchors = np.flatnonzero((twins != NOWHERE) & is_unique(sums) & has_anchors)
        shifts = self._address[twins] - address
        if 2 * len(anchors) <= len(mine):  # one that has moved alone may be a coincidence
            anchors = anchors[~is_unique(shifts[anchors]) | (shifts[anchors] == 0)]
        if len(anchors):
            address = address + shifts[anchors[np.maximum(np.searchsorted(anchors, places, "right") - 1, 0)]]
        theirs = self._left.reindex(address, fill_value=NOWHERE).to_numpy()
        old, is_anchor, is_let_go = self.rows[theirs], np.isin(places, anchors), self._is_let_go[theirs]
        is_free = (theirs != NOWHERE) & (self._holder[self.row[theirs]] != self._file)
        is_free &= is_anchor | (is_first(theirs) & ~np.isin(theirs, theirs[anchors]))
        is_equal = is_free & (old.checksum == sums)
        n_differing = np.sum(is_free & ~is_equal & old.is_learned)
        is_alike = self._n_same + len(np.unique(sums[is_equal])) >= max(
            n_differing, 1 + self._traits.is_timed
        )
        is_taken = is_equal & is_let_go & is_alike  # its key was wrong
        if np.isnan(self.rows.key[mine[0]]):
            is_corrected = (old.step != NOWHERE) & (
                is_let_go | (self._lonely.index.get_indexer(old.checksum) < 0)
            )
            is_taken = (is_equal | is_corrected) & (is_alike or self._traits.trusts_keys)
        self._link(mine[is_taken := is_free & (is_anchor | is_taken)], theirs[is_taken])

"""Reading the keys, labels and checksums of an input's rows and of a store's, so that they can be compared."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ormf.batches import batches, dense
from ormf.pipeline import events
from ormf.pipeline.changes.arranged import first_steps
from ormf.pipeline.changes.rows import Rows, Traits, digest, new_rows
from ormf.pipeline.sources import Part, Source
from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.sources.growth import n_steps
from ormf.pipeline.sources.matching import digest_of_names
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.sources.restaging import Restaged
from ormf.pipeline.sources.tables.names import hints_at_counter
from ormf.pipeline.sources.tables.wide import OFFSET
from ormf.pipeline.sources.times import calendar_of, in_seconds
from ormf.pipeline.store import checksums
from ormf.pipeline.store.agreement import agrees
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.coordinates import decoded
from ormf.pipeline.store.ledger import Form, Ledger

_VALUES_AT_ONCE, _LABELS_AT_ONCE = 2**19, 2**16
_BLOCKS_BETWEEN_REPORTS = 64


def blocks(ranges: Ranges) -> Iterator[np.ndarray]:
    return (np.arange(*block) for each in ranges for block in batches(*each, _LABELS_AT_ONCE))


def _as_numbers(labels: xr.Variable) -> np.ndarray:
    """NaN where there is no label. A number is the same whether or not it is written as text."""
    if labels.dtype.kind in "biufMm":
        return in_seconds(labels)
    codes, texts = pd.factorize(labels.values, use_na_sentinel=False)
    numbers = np.asarray(pd.to_numeric(texts := as_text(texts), errors="coerce"), float)
    return np.where(np.isnan(numbers) & (texts != ""), pd.util.hash_array(texts) >> 11, numbers)[codes]


def _tells_rows_apart(name: str, labels: xr.Variable) -> bool:
    """Counters and further dates, such as that of an export, change when the same rows are exported again."""
    is_counter = name.lower() in ("id", OFFSET) or hints_at_counter(name)
    return labels.ndim == 1 and labels.dtype.kind in ("OSUT" if is_counter else "OSUTbiuf")


def _traits(source: Source, parts: dict[str, Part], keys: xr.Variable | None) -> Traits:
    is_lone = not source.parts or source.identity.endswith(f"/{source.parts[0].name}")
    is_footage = source.layout.sample_dim in ("frame", "file") and not source.status.roles
    kind = "" if keys is None else "M" if calendar_of(keys) else keys.dtype.kind
    # Plain numbers are no clock if they count from the start of each file.
    starts = {part.first_time for part in parts.values()} - {None}
    is_timed = kind == "M" or bool(kind and not is_lone and len(starts) > max(len(parts) / 2, 1))
    trusts_keys = kind in [*"MOSUT"] or is_lone or is_footage
    is_wary = kind != "M" or any(part.members for part in source.parts)
    return Traits(bool(kind), kind == "M", is_timed, trusts_keys, is_wary, is_lone, is_footage)


class Reader:
    is_read_anew = False
    """Whether files that have not changed may give other rows than they gave an earlier release."""
    old_times: np.ndarray | None = None
    """The stored rows' times, where an earlier release kept them as other labels."""

    def __init__(self, source: Source, commit: Commit | None, ledger: Ledger, scratch: ExitStack) -> None:
        """`ledger` has no run under way."""
        layout, end = source.layout, n_steps(source)
        self.source, self.ledger, self._commit = source, ledger, commit and commit.as_stored()
        self.firsts, self.line, self.dim = first_steps(source), layout.line, layout.sample_dim
        self.n_stored = commit.record.position.encoded // self.line if commit else 0
        self.block = max(_VALUES_AT_ONCE // (self.line * layout.n_features), 1)
        names = digest_of_names(layout) if source.status.names is None else source.status.names
        self.parts = {
            each.name: each for each in source.parts or [Part("", layout.n_samples, 0, 0, names=names)]
        }
        """An input that is not made of files is one part without a name."""
        self.stamps = [] if source.parts or (stamps := source.stamps()) is None else stamps.tolist()
        are_clips = any(part.seconds for part in source.parts)  # whose coordinates would take decoding
        coords = {} if are_clips else source.sample_coords(max(end - 1, 0), end)
        self.traits = _traits(
            source, {each.name: each for each in ledger.parts} | self.parts, coords.get(self.dim)
        )
        self.has_labels = bool(coords) and (self.traits.has_keys or not self.traits.is_footage)
        self._labels: set[str] = set()
        """Those that the input has shown. The store may have others, which then say nothing."""
        self._values, self._scratch, self._blocks_read = source, scratch, count(1)
        self._chunk, self._blank = lru_cache(16)(self._read_chunk), Ranges(ledger.blank)

    @property
    def commit(self) -> Commit:
        assert self._commit
        return self._commit

    def _labelled(self, coords: dict[str, xr.Variable], count: int, **columns: Any) -> Rows:
        keys = _as_numbers(coords.pop(self.dim)) if self.dim in coords else np.nan
        total = np.zeros(count, np.uint64)
        for name, numbers in zip(coords, map(_as_numbers, coords.values()), strict=True):
            # A store has 0 for a number that is missing. Fractions are places, which files round differently.
            is_given = (numbers == np.round(numbers)) & (numbers != 0)
            total += digest(numbers, np.full(count, zlib.crc32(name.encode()))) * is_given
        return new_rows(count, key=keys, last=keys, labels=total >> 32, **columns)

    def listed(self, file: int, name: str, steps: np.ndarray) -> Rows:
        """These consecutive steps of a file, without their checksums."""
        first = self.firsts[name] + int(steps[0])
        found = self.source.sample_coords(first, first + len(steps)) if self.has_labels else {}
        coords = {key: each for key, each in found.items() if key == self.dim or _tells_rows_apart(key, each)}
        self._labels.update(coords)
        rows = self._labelled(coords, len(steps), file=file, step=steps, is_there=True)
        for each in self.ledger.learned:
            if self.traits.is_timed:
                rows.is_learned |= (each.first <= rows.key) & (rows.key <= each.last)
            elif each.name == name:
                rows.is_learned |= (each.step <= steps) & (steps < each.step + each.length)
        return rows

    def _read_chunk(self, name: str, number: int) -> np.ndarray:
        array = self.commit.record.array(self.commit.place, name)
        return array.read(number * array.chunks[0], min((number + 1) * array.chunks[0], array.shape[0]))

    def _column(self, name: str, steps: np.ndarray) -> np.ndarray:
        chunks, places = np.divmod(steps, self.commit.record.array(self.commit.place, name).chunks[0])
        return np.concatenate(
            [self._chunk(name, int(chunks[run.start]))[places[run]] for run in runs(chunks)]
        )

    def _stored_labels(self, titles: set[str], steps: np.ndarray) -> dict[str, xr.Variable]:
        record, coords = self.commit.record, {}
        for title in titles:
            if title == self.dim and self.old_times is not None:
                coords[title] = xr.Variable("step", self.old_times[steps])
            elif (name := record.names.get(title, title)) in record.arrays:
                coords[title] = decoded(self._column(name, steps), record.arrays[name])
        return coords

    def times(self, steps: np.ndarray) -> np.ndarray:
        """Of stored steps."""
        found = self._stored_labels({self.dim}, steps)
        return _as_numbers(found[self.dim]) if found else np.full(len(steps), np.nan)

    def stored(self, steps: np.ndarray) -> Rows:
        if not len(steps):
            return new_rows(0)
        sums = self._of_steps(self._column(checksums.NAME, steps)) if checksums.NAME in self.commit else 0
        coords, is_learned = self._stored_labels(self._labels, steps), ~self._blank.has(steps)
        return self._labelled(coords, len(steps), stored=steps, checksum=sums, is_learned=is_learned)

    def _of_steps(self, sums: np.ndarray) -> np.ndarray:
        """One checksum for the samples of each step, which is unknown if any of theirs is."""
        if (sums := sums.reshape(-1, self.line)).shape[1] == 1:
            return sums[:, 0]
        total = (sums * np.arange(1, 2 * self.line, 2, dtype=np.uint32)).sum(axis=1, dtype=np.uint32)
        return np.maximum(total, 1) * sums.all(axis=1)

    def values(self, name: str, rows: Rows, wanted: Any = True) -> Iterator[tuple[np.ndarray, Any]]:
        """The places and the samples of listed rows of one file, a block at a time. Their checksums are filled in."""
        places = np.flatnonzero(np.broadcast_to(wanted, len(rows)))
        for at in (places[run] for run in runs(rows.step[places] // self.block)):
            if self._values.needs_restaging:
                self._values = self._scratch.enter_context(Restaged(self.source, None))
            steps = self.firsts[name] + rows.step[at]
            start, stop = int(steps[0]) * self.line, int(steps[-1] + 1) * self.line
            if next(self._blocks_read) % _BLOCKS_BETWEEN_REPORTS == 0:
                events.checkpoint("comparing", start, self.source.layout.n_samples, "samples")
            read = self._values.read_sparse if self._values.nonzeros else self._values.read
            values = self.among(read(start, stop), steps - steps[0])
            rows.checksum[at] = self._of_steps(checksums.of_rows(values))
            yield at, values

    def summed(self, name: str, rows: Rows) -> Rows:
        deque(self.values(name, rows), 0)
        return rows

    def among(self, values: Any, steps: np.ndarray) -> Any:
        """The samples of some of these steps."""
        is_all = len(steps) * self.line == values.shape[0]
        return values if is_all else values[(steps[:, None] * self.line + np.arange(self.line)).ravel()]

    def checksums_in(self, form: Form, values: Any) -> np.ndarray:
        dtype = form.dtype if "float" in form.dtype else values.dtype
        with np.errstate(over="ignore"):
            return self._of_steps(checksums.of_rows(values[:, : form.width].astype(dtype, copy=False)))

    def forms(self, rows: Rows) -> Iterator[tuple[Form, np.ndarray]]:
        """Each form that these stored rows have, with the places of those that have it."""
        numbers = np.searchsorted([form.stored for form in self.ledger.forms], rows.stored, "right") - 1
        return ((self.ledger.forms[each], np.flatnonzero(numbers == each)) for each in np.unique(numbers))

    def agreement(self, stored: np.ndarray, values: Any) -> np.ndarray:
        """For each entry of some steps, whether the result is true to it."""
        return agrees(self.commit, stored, dense(values[:, : self.commit.record.n_features]))

    def may_lack(self, form: Form, name: str) -> bool:
        """Whether a file may lack readings that rows of this form had, without calling them gaps."""
        return form.names != self.parts[name].names or bool(self.source.status.conventions.keys)

    def _gaps(self, stored: np.ndarray, width: int) -> np.ndarray:
        """Those that the result has filled, for each sample of these steps."""
        if "fills" not in self.commit:
            return np.zeros((len(stored) * self.line, width), bool)
        return np.isfinite(self.commit["fills"][stored].reshape(len(stored) * self.line, -1)[:, :width])

    def restated(self, old: Rows, new: Rows, name: str, block: Any, steps: np.ndarray) -> Rows:
        """Stored rows, with the checksum of each listed row that has the same values, at these `steps` of a `block`.

        A feature is not corrected to a gap where the file has dropped it, or has dropped its earliest readings.
        There, and where a checksum is unknown, the result itself must tell whether the rest is the same."""

        def per_step(entries: np.ndarray) -> Any:
            return entries.any(axis=1).reshape(-1, self.line).any(axis=1)

        for form, at in self.forms(old):
            own, width = self.among(block, steps[at]), form.width
            is_same = old.checksum[at] == self.checksums_in(form, own)
            is_doubted = old.checksum[at] == checksums.UNKNOWN
            is_doubted |= form.dtype != own.dtype.name and "float" not in form.dtype
            if not is_same.all() and self.may_lack(form, name):
                is_missing, gaps = np.isnan(dense(block[:, :width])), self._gaps(old.stored[at], width)
                is_dropped = self.among(np.logical_and.accumulate(is_missing), steps[at])
                is_filled_in = gaps & ~self.among(is_missing, steps[at])
                is_doubted |= per_step(is_dropped & ~gaps) & ~per_step(is_filled_in)
            if len(doubted := np.flatnonzero(~is_same & is_doubted)):
                found = self.agreement(old.stored[at[doubted]], self.among(own, doubted))
                is_same[doubted] = ~per_step(~found[:, :width])
            old.checksum[at[is_same]] = new.checksum[at[is_same]]
            has_gained = per_step(np.isfinite(dense(own[:, width:])))
            old.is_stale[at] = is_same & has_gained & ("model" not in self.commit.record.settings)
        return old

"""Rows as they are compared: by a key such as the time, a digest of their labels and a checksum of their values."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.ledger import NOWHERE, Entry, Ledger

_MOST_STEPS = 2**40


@dataclass(eq=False)
class Rows:
    """A table, with a column in each field."""

    file: np.ndarray  # the number of its entry; NOWHERE for a stored row whose file is forgotten
    step: np.ndarray  # in that file; NOWHERE if the file dropped it before the last run
    length: np.ndarray  # rows that nothing can match are not read, and a run of them is one record
    stored: np.ndarray
    key: np.ndarray  # its time in seconds, or else a number for the label that names it, or NaN
    last: np.ndarray  # the greatest key of a run
    labels: np.ndarray
    checksum: np.ndarray  # 0 if it is not read or not known
    is_there: np.ndarray  # whether the file has it at that step now
    is_learned: np.ndarray
    is_stale: np.ndarray  # whether it must be encoded again even so, as when it has gained a feature

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, at: Any) -> Rows:
        return Rows(*(column[at] for column in vars(self).values()))

    def __setitem__(self, at: Any, rows: Rows) -> None:
        for name, column in vars(self).items():
            column[at] = getattr(rows, name)


@dataclass(frozen=True)
class Traits:
    """What the keys of an input's rows can be relied on for."""

    has_keys: bool
    has_dates: bool
    is_timed: bool
    """Whether they are times on a clock that all files share."""
    trusts_keys: bool
    """Whether a file that has wholly other values for its keys or its steps has corrected them."""
    is_wary: bool
    """Whether a file that takes another's place may be no correction of it, as part of a long table is not."""
    is_lone: bool
    is_footage: bool
    """Whether the rows are pictures, of which two may well be the same."""


@dataclass(frozen=True)
class Manifest:
    """What is stored."""

    ledger: Ledger
    """With no run under way, and an entry for each of the listing's."""
    n_steps: int
    rows: Rows
    """The stored rows that the listed ones may concern, each once for every file that held it."""


@dataclass(frozen=True)
class Listing:
    """What the input has."""

    entries: list[Entry]
    """Every file in order, with the spans that are still as they were stored."""
    rows: Rows
    """All of their other rows, by file and step."""
    traits: Traits


def new_rows(count: int, **columns: Any) -> Rows:
    columns = {"length": 1, "stored": NOWHERE, "key": np.nan, "last": np.nan} | columns
    types = zip(fields(Rows), "iqqqddII???", strict=True)
    return Rows(*(np.full(count, columns.get(field.name, 0), dtype) for field, dtype in types))


def stacked(tables: list[Rows]) -> Rows:
    return Rows(
        *map(np.concatenate, zip(*(vars(each).values() for each in [new_rows(0), *tables]), strict=True))
    )


def spans_of(entries: list[Entry], with_former: bool = False) -> Rows:
    """A record for each span of the files that are there, or for all that any of them has had."""
    spans = [
        (n, *span)
        for n, entry in enumerate(entries)
        if with_former or not entry.is_gone
        for span in entry.spans
    ]
    spans += [
        (n, NOWHERE, a, b - a) for n, entry in enumerate(entries) if with_former for a, b in entry.former
    ]
    file, step, stored, length = np.array(spans, np.int64).reshape(-1, 4).T
    return new_rows(len(spans), file=file, step=step, stored=stored, length=length)


def covered(firsts: np.ndarray, rows: Rows) -> Ranges:
    """The steps of some records, which begin at `firsts`."""
    return Ranges(np.c_[firsts, firsts + rows.length].tolist())


def held(entries: list[Entry]) -> Ranges:
    """The stored steps that the files which are there hold."""
    return covered((spans := spans_of(entries)).stored, spans)


def addresses(rows: Rows) -> np.ndarray:
    """Numbers that rise by 1 along a file, and are far apart for two files."""
    return np.int64(2 * _MOST_STEPS) * rows.file + np.where(
        rows.step == NOWHERE, rows.stored - _MOST_STEPS, rows.step
    )


def merged(rows: Rows, *alike: np.ndarray) -> tuple[Rows, np.ndarray]:
    """One record for each run of rows that follow each other in a file and agree in `alike`, and where it began."""
    begins = np.ones(len(rows), bool)
    begins[1:] = rows.step[1:] != (rows.step + rows.length)[:-1]
    for each in (rows.file, rows.is_learned, *alike):
        begins[1:] |= each[1:] != each[:-1]
    runs = rows[starts := np.flatnonzero(begins)]
    runs.key, runs.last = np.fmin.reduceat(rows.key, starts), np.fmax.reduceat(rows.last, starts)
    runs.length = np.add.reduceat(rows.length, starts)
    return runs, starts


def digest(*columns: np.ndarray) -> np.ndarray:
    """64 bits for each row of these columns of numbers."""
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        bits = np.where(column == column, column + 0.0, np.nan).view(np.uint64)
        total = pd.util.hash_array(total + bits + np.uint64(1))
    return total


def between(rising: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a closed interval and a value in it, by their places."""
    starts, stops = np.searchsorted(rising, first), np.searchsorted(rising, last, "right")
    interval = np.repeat(np.arange(len(first)), stops - starts)
    return interval, np.arange(len(interval)) + (stops - np.cumsum(stops - starts))[interval]


def paired(these: np.ndarray, those: np.ndarray, is_once: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The places of equal values in both. The nth of one value here goes with its nth there, or else its first."""
    own, order = (np.argsort(each, kind="stable") for each in (these, those))
    nth = np.empty(len(these), np.int64)
    nth[own] = np.arange(len(these)) - np.searchsorted(these[own], these[own])
    places = np.searchsorted(those[order], these) + nth * is_once
    here = np.flatnonzero(places < np.searchsorted(those[order], these, "right"))
    return here, order[places[here]]


def is_first(values: np.ndarray) -> np.ndarray:
    return ~pd.Index(values).duplicated()


def is_unique(values: np.ndarray) -> np.ndarray:
    return ~pd.Index(values).duplicated(keep=False)

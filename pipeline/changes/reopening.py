"""The input behind a result, for those who only read both."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.changes import continuity
from ormf.pipeline.changes.arranged import Arranged, Stretch, stretches
from ormf.pipeline.changes.diff import Changes, diff
from ormf.pipeline.changes.survey import survey
from ormf.pipeline.changes.upgrading import conventions_of, reader_of
from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.ledger import Ledger


def _in_result_order(spans: list[Stretch], order: list[list[int]]) -> list[Stretch]:
    spans, moved, first = sorted(spans), [], 0
    starts = np.array([span[0] for span in spans])
    for start, stop in order:
        low, high = np.searchsorted(starts, [start, stop], "right").tolist()
        for stored, length, name, step in spans[max(low - 1, 0) : high]:
            for a, b in Ranges([(max(stored, start), min(stored + length, stop))]):
                moved.append((first + a - start, b - a, name, step + a - stored))
        first += stop - start
    return moved


def reopen_input(
    commit: Commit, stack: ExitStack, input: Any = None, is_verbatim: bool = False
) -> tuple[Arranged, Changes]:
    """The input, sample for sample as the result has it; `has` tells which are still there, unchanged."""
    record, input = commit.record, continuity.input_of(commit) if input is None else input
    if input is None:
        raise OrmfError(f"The input of {commit.place.label} was not a file.")
    encoded = record.position.encoded // record.line
    ledger = Ledger.load(commit.place, record).cut(encoded, encoded)
    source = open_source(
        input,
        var=record.input.variable,
        sample_dims=record.input.sample_dim,
        known_parts=ledger.parts,
        known_sizes=record.input.features,
        known_features=continuity.stored_features(commit),
        conventions=conventions_of(record),
        is_verbatim=is_verbatim,
    )
    if source is not input:
        stack.enter_context(source)
    continuity.check_samples(commit, source)
    continuity.check_features(commit, source.layout, continuity.START_OVER)
    with ExitStack() as scratch:
        reader = reader_of(source, commit, ledger, scratch)
        continuity.check_same_data(reader, changes := diff(*survey(reader, {})))
    spans = _in_result_order(stretches(changes.entries, encoded), record.order)
    return Arranged(source, spans, record.n_steps, record.n_features), changes

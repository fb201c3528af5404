"""Bringing a record in line with what a run found in its input. It takes effect with the next commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from ormf.pipeline.changes import continuity, upgrading
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.changes.intake import probe
from ormf.pipeline.engine.preparation import Preparation
from ormf.pipeline.sources.joined import JoinedSource
from ormf.pipeline.sources.matching import feature_names, listed
from ormf.pipeline.store import publishing
from ormf.pipeline.store.coordinates import Coordinates
from ormf.pipeline.store.fields import RunState
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import Schema
from ormf.pipeline.store.states import StateFolder
from ormf.pipeline.store.writer import Writer


def _remarks(prepared: Preparation) -> Iterator[str]:
    """On how the input differs from what it was in the last run."""
    if not prepared.earlier:
        return
    known, source = prepared.earlier.input, prepared.input
    if known.identity != source.identity:
        yield f"The input has moved from {known.identity or 'memory'} to {source.identity or 'memory'}"
    added = (feature_names(prepared.source.layout) or [])[prepared.earlier.n_features :]
    if removed := [name for name in source.status.absent if name not in (*known.absent, *added)]:
        yield f"The input no longer has {listed(removed)}, taken as gaps from now on"
    if added:
        yield f"The input has gained {listed(added)}; earlier samples have gaps there"


def take_note(prepared: Preparation, record: Record) -> None:
    """Begin a run, or add to one that was stopped, with where the input is and what there is to say of it."""
    position, source, entries = record.position, prepared.input, prepared.ledger.entries
    if prepared.intake:  # which may have dropped doubled rows
        n_samples, record.order = record.n_samples, prepared.ledger.earlier
        if record.run and record.run.samples is not None:
            record.run.samples += record.n_samples - n_samples
    run = record.run = record.run or RunState(position.encoded, position.versions, record.n_samples)
    faults = [*source.alerts, *(entry.fault for entry in entries if entry.fault and not entry.is_gone)]
    notes = [*_remarks(prepared), *(prepared.intake.notes(record.line) if prepared.intake else ())]
    run.faults, run.notes = list(dict.fromkeys(run.faults + faults)), list(dict.fromkeys(run.notes + notes))
    if upgrading.is_outdated(record) and source.status.roles:
        job = prepared.new_job()
        job.plan = prepared.plan
        schema = Schema(prepared.source.layout, record, job.variables())
        upgrading.relabel(Coordinates(prepared.place, record, schema), prepared.source)
    record.input = replace(
        record.input,
        identity=source.identity,
        store=prepared.place.label,
        absent=[*source.status.absent],
        conventions=source.status.conventions,
    )
    record.settings = prepared.settings


def adopt(prepared: Preparation, writer: Writer) -> None:
    """Aim the record at the end of what is taken in."""
    record, position = writer.record, writer.record.position
    if record.run and record.run.ahead:  # its rows may be written over only once a commit has given them up
        record.run.ahead = None
        publishing.publish(writer.place, record)
    take_note(prepared, record)
    record.input.ledger = None
    for first in prepared.ledger.fresh[:1]:  # this reads a sample, so it has waited for the plan
        prepared.ledger.probe = probe(prepared.input, first, prepared.source.layout.n_features)
    if position.learned > position.frozen:  # a stopped run whose rows have left the input is forgotten
        position.state = position.frozen_state
    position.learned = position.frozen = position.encoded
    position.target = prepared.source.layout.n_samples
    if position.encoded:
        _add_features(prepared, writer, record)
        _shift_clips(prepared, writer, record)


def _add_features(prepared: Preparation, writer: Writer, record: Record) -> None:
    source, position, width = prepared.source, record.position, record.n_features
    if source.layout.n_features == width:
        return
    if prepared.model:
        position.state = position.frozen_state = record.details.model_state = None
    else:
        narrow = Arranged(prepared.input, [], position.encoded // record.line, width)
        with closing(prepared.job_type(narrow, prepared.options)) as job:
            job.plan, job.known_rank, folder = prepared.plan, record.rank, StateFolder.new(writer.place)
            job.load(StateFolder(writer.place, str(position.state)))
            job.add_features(source.layout.n_features - width)
            job.save(folder)
        position.state = position.frozen_state = folder.name
    writer.declare(writer.schema.variables, record.rank)
    writer.coordinates.add_features(width)
    described = continuity.describe(source, (), "")
    record.input.features, record.input.labels = described.features, described.labels
    position.has_changed = True


def _shift_clips(prepared: Preparation, writer: Writer, record: Record) -> None:
    """A frame's time counts through all clips before it, so a clip that comes late moves those after it."""
    source, intake, encoded = prepared.input, prepared.intake, record.position.encoded
    if not (isinstance(source, JoinedSource) and source.clip_starts and intake and "late" in intake.events):
        return
    times, shifts = record.array(writer.place, "time"), []
    for entry in prepared.ledger.entries:
        spans = [span for span in entry.spans if span.stored < encoded]
        if spans and spans[0].step == 0:
            amount = source.clip_starts[entry.part.name] - times.open()[spans[0].stored]
            shifts += [(span.stored, min(span.stored + span.length, encoded), amount) for span in spans]
    writer.coordinates.shift("time", shifts)

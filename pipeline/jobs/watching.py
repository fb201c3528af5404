"""A matrix job's alerts: its watch is shown each run's samples, and what that finds is put into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ormf.batches import batches, dense
from ormf.learner import state
from ormf.learner.backends import Backend
from ormf.learner.encoding import Encoder
from ormf.learner.incidents import RESIDUAL, STILL, VALUE, Finding, Incident
from ormf.learner.online import Learner
from ormf.learner.watch import LEAST_ROWS, Watch, from_arrays, is_local, relearned
from ormf.pipeline import events
from ormf.pipeline.engine.deliveries import note_pauses
from ormf.pipeline.engine.figures import sample_label, score_alerts
from ormf.pipeline.engine.job import Job
from ormf.pipeline.jobs.reading import JobReader
from ormf.pipeline.results.stored import as_labels
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.base import Layout
from ormf.pipeline.store.record import Record

_MOST_FEATURES = 10_000
_MOST_ENTRIES, _MOST_UNTIMED = (
    2**26,
    2**22,
)  # of one run. A larger one is a backfill, left to the general rule
_HISTORY_ENTRIES, _HISTORY_PERIODS, _PIECE_ENTRIES = 2**20, 16, 2**17
_USUAL_PERIOD, _LONGEST_PERIOD = 256, 2048
_NAMED = 3


class _Verdict(NamedTuple):
    watch: Watch | None
    incidents: list[Incident] | None = None
    """None if the watch could not judge the run, and has taken it as its history."""
    changed: np.ndarray = np.zeros(0, bool)


def alerts(
    job: Job[Any],
    record: Record,
    learner: Learner,
    encoder: Encoder,
    watched: state.Arrays,
    backend: type[Backend],
) -> tuple[list[str], state.Arrays, Learner]:
    """Return the watch's alerts, or else the general rule's; the watch's state; and the job's learner."""
    wording, pauses, layout = _Wording(job.source, record), note_pauses(record, job.source), job.source.layout
    first, stop, verdict = record.run_under_way.first, record.position.encoded, _Verdict(None)
    is_plain = type(learner) is Learner and not learner.likelihood.keeps_sparse
    if is_plain and first < stop and layout.n_features <= _MOST_FEATURES:
        verdict = job.executor.run(job, partial(_judge, watched, learner, backend, first, stop))
    watch, incidents, changed = verdict
    watched = state.to_arrays(watch) if watch else watched
    if watch and changed.any():
        names = _listed(layout, np.flatnonzero(changed).tolist())
        record.run_under_way.notes.append(
            f"The change in {names} has lasted, and is taken as usual from now on"
        )
        if is_local(changed) and "model" not in record.settings:
            learner = relearned(learner, watch.held, changed)
    if incidents is not None:
        return [*map(wording, incidents), *pauses], watched, learner
    if found := score_alerts(record, job.source):
        worst = job.executor.run(job, partial(_largest_outliers, encoder, record.run_under_way.unusual[0][0]))
        found = ["; ".join([*found, *map(wording.clause, worst)])]
    return found + pauses, watched, learner


def _largest_outliers(encoder: Encoder, sample: int, job: Job[Any]) -> list[Finding]:
    outliers = dense(encoder(JobReader(job).read(sample, sample + 1)).outliers)[0]
    levels = np.nan_to_num(np.abs(outliers) / encoder.noise)
    worst = np.argsort(-levels, kind="stable")[: min(_NAMED, np.count_nonzero(levels))].tolist()
    return [Finding(each, RESIDUAL, outliers[each], levels[each]) for each in worst]


def _judge(
    watched: state.Arrays, learner: Learner, backend: type[Backend], first: int, stop: int, job: Job[Any]
) -> _Verdict:
    watch = from_arrays(learner.settings, backend, watched) if watched else None
    watch = watch and watch.with_features(job.source.layout.n_features - len(watch.last))
    if watch and _can_judge(watch, stop - first, job.scores_along_time):
        return _Verdict(watch, *watch.run(_pieces(job.source, first, stop)))
    return _Verdict(_begin(learner, job.source, first, stop) or watch)


def _can_judge(watch: Watch, count: int, is_timed: bool) -> bool:
    """Whether it has history enough for a run of so many samples."""
    seen, max_rank = watch.learner.n_seen, _MOST_ENTRIES if is_timed else _MOST_UNTIMED
    return count * len(watch.last) <= max_rank and (seen >= _USUAL_PERIOD or count <= 4 * seen)


def _period(source: Source, stop: int) -> int:
    """The samples of a day, where they have dates."""
    layout = source.layout
    steps = stop // layout.line
    times = source.sample_coords(max(steps - LEAST_ROWS, 0), steps).get(layout.sample_dim)
    if times is None or times.dtype.kind != "M":
        return _USUAL_PERIOD
    days = np.diff(times.values) / np.timedelta64(1, "D")
    day = layout.line / np.median(days[days > 0]) if (days > 0).any() else _USUAL_PERIOD
    return int(np.clip(round(day), LEAST_ROWS, _LONGEST_PERIOD))


def _begin(learner: Learner, source: Source, first: int, stop: int) -> Watch | None:
    """With the last samples as its history, if there are enough. Those from `first` on are sure to be there."""
    period, n_features = _period(source, stop), source.layout.n_features
    count = min(_HISTORY_PERIODS * period, _HISTORY_ENTRIES // n_features)
    rows = source.read(max(stop - count, first if stop - first >= LEAST_ROWS else 0), stop)
    rows = rows[np.isfinite(rows).any(axis=1)]
    return Watch.begun(learner, period, rows) if len(rows) >= LEAST_ROWS else None


def _pieces(source: Source, first: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
    for start, end in batches(first, stop, _PIECE_ENTRIES // source.layout.n_features):
        if events.stop_requested.is_set():
            raise events.Stopped
        yield start, source.read(start, end)


def _described(layout: Layout, feature: int) -> tuple[str, str]:
    """A feature's name, and its units after a space."""
    place = dict(
        zip(layout.features, np.unravel_index(feature, tuple(layout.features.values())), strict=True)
    )
    words = []
    for dim, step in place.items():
        values = layout.coords[dim].values[step : step + 1] if dim in layout.coords else np.array([step])
        words.append(f"{dim} " * (values.dtype.kind not in "OUST") + as_labels(values)[0])
    own = layout.coords.get("units")
    units = layout.attrs.get("units", "") if own is None else own.isel(place, "ignore").values.item()
    return ", ".join(words), f" {units}".rstrip()


def _listed(layout: Layout, features: list[int]) -> str:
    if len(features) == layout.n_features > _NAMED:
        return f"all {len(features):,} features"
    names = "; ".join(_described(layout, each)[0] for each in features[:_NAMED])
    return names + f" and {len(features) - _NAMED:,} more" * (len(features) > _NAMED)


@dataclass(frozen=True)
class _Wording:
    source: Source
    record: Record

    def clause(self, finding: Finding) -> str:
        name, units = _described(self.source.layout, finding.feature)
        if finding.sign == STILL:
            return (
                f"{name} had no values"
                if np.isnan(finding.size)
                else f"{name} stayed at {finding.size:.6g}{units}"
            )
        size = np.format_float_positional(abs(finding.size), 3, fractional=False, trim="-")
        side, usual = (
            "above" if finding.size > 0 else "below",
            "usual" if finding.sign == VALUE else "expected",
        )
        return f"{name} was {size}{units} {side} its {usual} value ({finding.levels:,.0f} noise levels)"

    def __call__(self, incident: Incident) -> str:
        findings, layout = incident.findings(), self.source.layout
        first, last = (
            sample_label(self.source, self.record.order, each) for each in (incident.first, incident.last)
        )
        when = (
            f"at {first}"
            if first == last
            else f"from {first} to {last.removeprefix(layout.sample_dim + ' ')}"
        )
        kept = np.array([each.size for each in findings if each.sign == STILL])
        if len(kept) > max(_NAMED, len(findings) / 2):
            what = "had no values" if np.isnan(kept).all() else "stood still" if kept.any() else "stayed at 0"
            return (
                f"{when}, {_listed(layout, [each.feature for each in findings if each.sign == STILL])} {what}"
            )
        more = f"; and {len(findings) - _NAMED:,} more were unusual" * (len(findings) > _NAMED)
        return f"{when}, {'; '.join(map(self.clause, findings[:_NAMED]))}{more}"

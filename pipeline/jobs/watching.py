"""A matrix job's alerts: the detector is given each run's samples, and what it finds is logged and told once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from ormf.batches import Range, batches
from ormf.learner.time.series import DAY, Series
from ormf.monitoring.channels import as_channels, group_size, with_scales
from ormf.monitoring.detector import elsewhere, update
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.learning import day_and_period
from ormf.monitoring.state import Detector
from ormf.monitoring.usual import PERIODS
from ormf.pipeline import events
from ormf.pipeline.engine.job import Job
from ormf.pipeline.jobs.reading import JobExecutor, JobReader, present, row_times
from ormf.pipeline.jobs.wording import Wording
from ormf.pipeline.results import incidents
from ormf.pipeline.results.incidents import Entry, Log, Watch
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import News
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import require_record

# Judging an entry takes several times as long as learning it, so a large run is not judged whole.
_MOST_ENTRIES, _MOST_PERIODS = 2**22, 128
_MOST_IN_A_WEEK = 2**26  # entries of a run that is large only because its rows come fast
_BACKLOG_ENTRIES, _UNTIMED_BACKLOG = 2**21, 1024
_TAIL_ENTRIES, _FEWEST_ROWS = 2**18, 64


def _scales(known: np.ndarray, rows: Range, reader: JobReader) -> np.ndarray:
    return with_scales(known, reader.read(*rows))


def _read(group: int, scales: np.ndarray, rows: Range, reader: JobReader) -> Series:
    return replace(row_times(reader.job, *rows), values=as_channels(reader.read(*rows), group, scales))


@dataclass
class Watching:
    """The end of one run, whose samples are stored and whose record is not yet published."""

    job: Job[Any]
    commit: Commit
    model: Place | None
    corrections: Ranges
    """The samples that are new versions of ones which have been judged."""

    def __post_init__(self) -> None:
        self.log, record = Log.of(self.commit), self.commit.record
        self.first, self.stop = record.run_under_way.first, record.position.encoded
        self.last_rows = row_times(self.job, max(self.stop - _FEWEST_ROWS, 0), self.stop)
        self.log.is_dated = bool(np.isfinite(self.last_rows.clock).all())
        self.period = day_and_period(self.last_rows)[1]

    def run(self) -> tuple[Detector, list[Incident]]:
        """Add the run's news to its record. Return the detector, and the incidents that are open or have changed."""
        watch, is_history = Watch.of(self.commit) or self._inherited(), False
        self.scales = watch.scales if watch else np.zeros((2, 0))
        if not watch:
            self.log.group = group_size(self.job.source.layout.n_features, bool(self.job.plan.nonzeros))
            watch, is_history = self._begun(), not self.first
        if is_history and len(watch.backlog):
            incidents.save(self.commit, self.log, watch)
            return watch.detector, []
        detector, start, found = watch.settled(), self._start(), dict[int, Incident]()
        if start > self.first:
            detector = replace(detector, newest=-np.inf)
            self.commit.record.run_under_way.notes.append(
                f"Of so many samples only the last {self.stop - start:,} were watched for incidents; "
                "export the scores or the outliers to see the others"
            )
        self.first_row, self.log.is_watched = detector.n_rows, True
        end = start
        for first, end in Ranges([(start, self.stop)]) - self.corrections:
            for rows in self._pieces(first, end):
                detector, changed = update(detector, rows)
                found |= {each.number: each for each in changed}
        wording = Wording(self.job.source, self.commit, self.log, end - detector.n_rows)
        changed = [found[number] for number in sorted(found)]
        self._tell(logged(self.log, changed, wording), is_history)
        incidents.save(self.commit, self.log, Watch(detector, scales=self.scales))
        return detector, changed

    def _inherited(self) -> Watch | None:
        """`apply` goes on from its model's history."""
        if not (self.model and (watch := Watch.of(model := Commit(self.model, require_record(self.model))))):
            return None
        self.log.group = Log.of(model).group
        return Watch(elsewhere(watch.settled()), scales=watch.scales)

    def _begun(self) -> Watch:
        """Take earlier samples for a backlog, or the last of a first run that is large or does not run along time."""
        n_features, is_timed = self.job.source.layout.n_features, self.job.scores_along_time
        blank = Detector.blank(-(-n_features // self.log.group))
        blank.marks = tuple(map(self.log.in_channels, self.log.marks))
        if not self.first and is_timed and self._is_small(_BACKLOG_ENTRIES):
            return Watch(blank)
        stop, most = self.first or self.stop, PERIODS * self.period if is_timed else _UNTIMED_BACKLOG
        count = min(max(_BACKLOG_ENTRIES // self._row_size, _FEWEST_ROWS), most)
        *_, (start, _, is_present) = present(self.job).split(max(stop - count, 0), stop)
        if not is_present:
            return Watch(blank)
        return Watch(blank, reduce(add, self._pieces(start, stop)), self.scales)

    @property
    def _row_size(self) -> int:
        n_features, nonzeros = self.job.source.layout.n_features, self.job.plan.nonzeros
        return max(nonzeros, n_features // self.log.group) if nonzeros else n_features

    def _is_small(self, most_entries: int) -> bool:
        count = self.stop - self.first
        return count * self._row_size <= most_entries and count <= _MOST_PERIODS * self.period

    def _start(self) -> int:
        """Return the first sample to judge. Of a backfill, only the end is."""
        is_brief = self.log.is_dated and (self.stop - self.first) * self.last_rows.step <= 7 * DAY
        if self._is_small(_MOST_IN_A_WEEK if is_brief else _MOST_ENTRIES):
            return self.first
        count = min(max(_TAIL_ENTRIES // self._row_size, _FEWEST_ROWS), PERIODS * self.period)
        return max(self.stop - count, self.first)

    def _pieces(self, start: int, stop: int) -> Iterator[Series]:
        executor, plan = JobExecutor(self.job), self.job.plan
        is_scaled = (
            self.scales.shape[1] == self.job.source.layout.n_features and not np.isnan(self.scales).any()
        )
        if self.log.group > 1 and not (plan.nonzeros or is_scaled):
            first_rows = start, min(start + min(plan.batch, _FEWEST_ROWS), stop)
            self.scales = executor.run(partial(_scales, self.scales, first_rows))
        for rows in batches(start, stop, plan.batch):
            if events.stop_requested.is_set():
                raise events.Stopped
            yield executor.run(partial(_read, self.log.group, self.scales, rows))

    def _tell(self, news: list[News], is_history: bool) -> None:
        """What a first run finds is history, unless it goes on."""
        run = self.commit.record.run_under_way
        if is_history:
            news = [each for each in news if not each.end]
            if count := len(self.log.entries) - len(news):
                run.notes.append(
                    f"The history has {count:,} incident(s) that are over; export alerts.csv to see them"
                )
        # A whole delivery that is missing has had its own alert, from the run that found nothing.
        late = {
            each.incident: self.log.entries[each.incident - 1].text
            for each in news
            if self._is_missed_delivery(each)
        }
        run.news = [each for each in news if each.incident not in late]
        run.notes += [f"A delivery was missed: {late[each]}" for each in late]

    def _is_missed_delivery(self, news: News) -> bool:
        incident = self.log.entries[news.incident - 1].incident
        return (
            not incident.findings and incident.last == self.first_row and incident.end - incident.start >= DAY
        )


def logged(log: Log, changed: list[Incident], wording: Wording) -> list[News]:
    """Bring the log up to date, and return what has happened: each opening, and each change of a status."""
    places, news = {each.incident.number: place for place, each in enumerate(log.entries)}, []
    for incident in changed:
        place = places.get(incident.number, len(log.entries))
        is_new = place == len(log.entries)
        if is_new and incident.last + wording.offset < 0:  # of the model's samples, not of these
            continue
        before, entry = None if is_new else log.entries[place].incident, wording.entry(incident)
        log.entries[place : place + 1] = [entry]
        happened = ["opened"] * is_new + _HAPPENED[incident.status][
            bool(before and before.status != Status.OPEN) :
        ]
        if not before or before.status != incident.status:
            news += [
                _news(each, place, entry, wording.listed(incident, list(incident.findings)))
                for each in happened
            ]
    return news


_HAPPENED = {
    Status.OPEN: [],
    Status.ENDED: ["ended"],
    Status.ADOPTED: ["adopted"],
    Status.RETURNED: ["adopted", "returned"],
    Status.RECURRING: ["ended", "adopted"],
}
"""Since an incident opened."""


def _news(event: str, place: int, entry: Entry, names: str) -> News:
    how = "keeps coming back" if entry.incident.status == Status.RECURRING else "has lasted"
    message = {
        "opened": entry.text,
        "ended": f"It is over: {entry.text}",
        "adopted": f"The change in {names} {how}, and is taken as usual from now on",
        "returned": f"The change in {names} was undone at {entry.end}, and what was usual before is so again",
    }[event]
    severity = round(entry.incident.severity, 1)
    return News(event, place + 1, entry.start, entry.end, entry.features, severity, message)

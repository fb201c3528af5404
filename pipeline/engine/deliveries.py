"""Alerts for samples that have not come, where the job's earlier runs say that they were due."""

from __future__ import annotations

from time import gmtime, strftime, time

import numpy as np

from ormf.learner.watch import HISTORY, PATIENCE
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.sources import Source
from ormf.pipeline.store.record import Record

_LEAST_DELIVERIES = 4
_SLACK_SECONDS = 60.0
_LEAST_SILENCE = 300.0  # seconds. A command that is typed again is no missed delivery
_LEAST_PAUSE, _PAUSE_MARGIN = 8, 1.5  # times the usual step, and times the longest usual pause
_MOST_TIMES = 2**20


def note_run(record: Record, has_samples: bool) -> list[str]:
    """The record keeps, for each of the last runs that had samples, its time and the overdue runs after it.

    A run is overdue if it is empty, and comes about as long after the last delivery as deliveries usually do."""
    deliveries, now = record.input.deliveries, round(time())
    if has_samples:
        record.input.deliveries = [*deliveries[-HISTORY:], (now, 0)]
    if has_samples or len(deliveries) < _LEAST_DELIVERIES:
        return []
    times, overdue = zip(*deliveries, strict=True)
    interval = float(np.median(np.diff(times)))
    if now - times[-1] < max(0.9 * interval - _SLACK_SECONDS, _LEAST_SILENCE):
        return []
    record.input.deliveries = [*deliveries[:-1], (times[-1], overdue[-1] + 1)]
    usual = sorted(overdue[:-1])[-2]  # a pause that has come twice, such as a weekend, is usual
    if not usual <= overdue[-1] < usual + PATIENCE:
        return []
    last = strftime("%Y-%m-%d %H:%M UTC", gmtime(times[-1]))
    return [f"no new data has come since the run of {last}; it usually comes every {_duration(interval)}"]


def note_pauses(record: Record, source: Source) -> list[str]:
    """Rows that are missing from the run under way. The record keeps the two longest steps of each of the last runs."""
    stop, layout = record.position.encoded, source.layout
    start = max(record.run_under_way.first - 1, stop - _MOST_TIMES, 0)
    times = source.sample_coords(start, stop).get(layout.sample_dim) if layout.line == 1 else None
    if times is None or times.dtype.kind != "M" or len(times) < 2:
        return []
    steps = np.nan_to_num(np.diff(times.values) / np.timedelta64(1, "s"))
    breaks = source.breaks if isinstance(source, Arranged) else []
    steps[[each - start - 1 for each in breaks if start < each < stop]] = 0
    steps[0] *= steps[0] < steps[1:].sum()  # a whole delivery that was missed is `note_run`'s
    earlier, longest = record.input.pauses, int(steps.argmax())
    record.input.pauses = [*earlier[-2 * HISTORY :], *np.sort(np.r_[0, steps])[-2:].tolist()]
    usual = sorted(earlier)[-2] if earlier else 0  # one that has come twice, such as a night
    if not usual or steps[longest] <= max(_PAUSE_MARGIN * usual, _LEAST_PAUSE * np.median(steps)):
        return []
    last, following = np.datetime_as_string(times.values[longest : longest + 2], unit="auto")
    return [f"there are no samples for {_duration(steps[longest])}, between {last} and {following}"]


def _duration(seconds: float) -> str:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    size, name = next((each for each in units if seconds >= 2 * each[0]), (1, "seconds"))
    return f"{seconds / size:.0f} {name}"

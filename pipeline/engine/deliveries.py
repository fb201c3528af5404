"""Alerts for samples that have not come, where the job's earlier runs say that they were due."""

from __future__ import annotations

from time import gmtime, strftime, time

import numpy as np

from ormf.pipeline.store.record import Record

_LEAST_DELIVERIES, _REMEMBERED, _MOST_ALERTS = 4, 30, 3
_SLACK_SECONDS = 60.0
_LEAST_SILENCE = 300.0  # seconds. A command that is typed again is no missed delivery


def note_run(record: Record, has_samples: bool) -> list[str]:
    """The record keeps, for each of the last runs that had samples, its time and the overdue runs after it.

    A run is overdue if it is empty, and comes about as long after the last delivery as deliveries usually do."""
    deliveries, now = record.input.deliveries, round(time())
    if has_samples:
        record.input.deliveries = [*deliveries[-_REMEMBERED:], (now, 0)]
    if has_samples or len(deliveries) < _LEAST_DELIVERIES:
        return []
    times, overdue = zip(*deliveries, strict=True)
    interval = float(np.median(np.diff(times)))
    if now - times[-1] < max(0.9 * interval - _SLACK_SECONDS, _LEAST_SILENCE):
        return []
    record.input.deliveries = [*deliveries[:-1], (times[-1], overdue[-1] + 1)]
    usual = sorted(overdue[:-1])[-2]  # a pause that has come twice, such as a weekend, is usual
    if not usual <= overdue[-1] < usual + _MOST_ALERTS:
        return []
    last = strftime("%Y-%m-%d %H:%M UTC", gmtime(times[-1]))
    return [f"no new data has come since the run of {last}; it usually comes every {duration(interval)}"]


def duration(seconds: float) -> str:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    size, name = next((each for each in units if seconds >= 2 * each[0]), (1, "seconds"))
    return f"{seconds / size:.0f} {name}"

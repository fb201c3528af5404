"""`ormf mark`: an operator's word on a period of a result."""

from __future__ import annotations

import os
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from ormf.errors import OrmfError
from ormf.monitoring import hindsight
from ormf.monitoring.incidents import Incident
from ormf.monitoring.marks import BAD, FINE, Mark, verdict_on_chief
from ormf.pipeline.changes.continuity import stored_features
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import MarkOptions
from ormf.pipeline.results import incidents
from ormf.pipeline.results.incidents import Entry, Log, Watch
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.sources.times import as_dates
from ormf.pipeline.store import publishing
from ormf.pipeline.store.migration import migrate

_VERDICTS = {"bad": BAD, "fine": FINE}


def mark(
    result: str | os.PathLike[str], verdict: str, from_: Any = None, to: Any = None, **options: Any
) -> Outcome:
    """Say that a period of the store at `result` was "bad", and is never to be learned, or "fine", so that its like
    alerts no more. Both ends are included, and `feature` limits it to some features."""
    given = MarkOptions.parse({"from_": options.pop("from", from_), "to": to} | options)
    if verdict not in _VERDICTS:
        raise OrmfError(f"A period is either bad or fine, not {verdict!r}.")
    if given.from_ is None or given.to is None:
        raise OrmfError("A mark needs its period; give --from and --to, such as --from 2025-03-07T08:00.")
    with Stored.at(result).place.lock():
        stored = Stored.at(result)
        _check(stored)
        log, watch = Log.of(stored), Watch.of(stored)
        first = stored.ticks(stored.record.sample_dim, slice(0, 1)) if stored.is_timed else None
        log.is_dated = first is not None and first.dtype.kind == "M"
        start, end = (_time(stored, log.is_dated, *each) for each in ((given.from_, False), (given.to, True)))
        if start > end:
            raise OrmfError(f"--from {given.from_} is after --to {given.to}; swap them.")
        log.marks.append(Mark(_VERDICTS[verdict], start, end, _features(stored, given.feature)))
        own = log.in_channels(log.marks[-1])
        if watch:
            state, changed = hindsight.mark(watch.detector, own, [each.incident for each in log.entries])
            watch, latest = replace(watch, detector=state), {each.number: each for each in changed}
            log.entries = [_closed(log, each, latest.get(each.incident.number)) for each in log.entries]
        migrate(stored.place, stored.record)
        incidents.save(stored, log, watch)
        publishing.publish(stored.place, stored.record)
    count = sum(bool(verdict_on_chief(each.incident, [own])) for each in log.entries)
    facts = {
        "Marked": f"{verdict}, from {given.from_} to {given.to}",
        "Features": ", ".join(given.feature) or "all",
    }
    notes = ["The next run with new samples learns the dictionary anew, from the input without this period"]
    notes *= verdict == "bad" and "model" not in stored.record.settings
    notes += ["No incident lies in this period, so later alerts stay as they are"] * (
        verdict == "fine" and not count
    )
    return Outcome(
        stored.place.label, facts | {"Incidents": f"{count:,}"}, {"incidents": count}, tuple(notes)
    )


def _check(stored: Stored) -> None:
    record, label = stored.record, stored.place.label
    if record.kind != "matrix":
        raise OrmfError(
            f"{label} holds a {record.kind} result, which has no marks; give a result of factorize or apply."
        )
    if record.run or record.format_version == 1:
        raise OrmfError(
            f"The job of {label} is unfinished, or of an old release; run it again, and then mark it."
        )


def _time(stored: Stored, is_dated: bool, given: Any, is_end: bool) -> float:
    """A date stands for all of its day, and a minute for all its seconds. Without dates it is a label or a number."""
    option = "--to" if is_end else "--from"
    try:
        if not is_dated:
            return _place(stored, str(given))
        if not str(given)[:4].isdigit():  # day and month could be either way round
            raise ValueError
        time = pd.Timestamp(given)
        if isinstance(given, str) and is_end and not time.tz:
            time = pd.Period(given).end_time.floor("us")
        return float(time.timestamp())
    except (ValueError, TypeError, OverflowError):
        like = "2025-03-07T08:00" if is_dated else "the number in an alert"
        raise OrmfError(
            f"{option} {given} is no time of {stored.place.label}; write it like {like}."
        ) from None


def _place(stored: Stored, text: str) -> float:
    """Return the time that `row_times` gives the sample with this label, or with this number."""
    steps = Stored(stored.place, stored.as_stored().record)
    labels = steps.ticks(stored.record.sample_dim, slice(None)) if stored.line == 1 else None
    has_names = labels is not None and not (stored.is_timed and labels.dtype.kind in "iuf")
    if has_names and len(found := np.flatnonzero(np.asarray(labels, str) == text)):
        return float(found[0])
    if not np.isfinite(number := float(text)):
        raise ValueError
    return number


def _features(stored: Stored, given: tuple[str, ...]) -> tuple[int, ...]:
    names = list(stored_features(stored)) or [str(each) for each in range(stored.record.n_features) if given]
    for name in given:
        if name not in names:
            like = get_close_matches(name, names, 1) or names
            raise OrmfError(f"{stored.place.label} has no feature {name!r}; give one such as {like[0]!r}.")
    return tuple(map(names.index, given))


def _closed(log: Log, entry: Entry, incident: Incident | None) -> Entry:
    """Follow an incident that the mark has closed, or whose adoption it has undone."""
    if not incident:
        return entry
    end = (
        np.datetime_as_string(as_dates(incident.end), unit="auto") if log.is_dated else f"{incident.end:.15g}"
    )
    text = entry.text.replace(f"{entry.start} on, ", f"{entry.start} to {end}, ", 1)
    return replace(entry, incident=incident, end=str(end), text=text)

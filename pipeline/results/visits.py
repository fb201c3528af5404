"""Visits: events with no pause between them. One that enters a quiet scene, or the region of interest, is an alert."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ormf.pipeline.results import footage
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.store.record import Record
from ormf.video.events import Event
from ormf.video.tracking.counts import LONGEST_GAP
from ormf.video.tracking.tracklets import SHORTEST
from ormf.video.tracks import SLIGHT

_LOOKING_BACK = 4096  # frames: over a minute at 60 a second
_PAUSE = 2.0  # seconds with nothing in view that end a visit
_BUSY_SECONDS, _BUSY_EVENTS = 60.0, 5
_SUDDEN = 0.4  # of the frame. Nothing but a change of light covers this much from its first frames
_CROWD, _GLANCE = 16, 64  # events, in so many frames
_MOST_ALERTS = 100


def _timed_events(
    stored: Stored, first: int, stop: int, least_area: float = 0
) -> tuple[list[Event], np.ndarray, np.ndarray]:
    """Return the events in some frames, and the seconds at which they began and ended."""
    events = list(map(Event.of, footage.tracks(stored, first, stop, least_area)))
    starts, ends = np.array([(event.start, event.end) for event in events], int).reshape(-1, 2).T
    return events, footage.seconds_or_frames(stored, starts), footage.seconds_or_frames(stored, ends)


def visits(stored: Stored) -> Iterator[tuple[range, range]]:
    """Yield the frames of each visit, and those of its recording."""
    events, began, ended = _timed_events(stored, 0, stored.n_samples)
    recordings = footage.recordings(stored)
    places = np.searchsorted([each.stop for each in recordings], [event.start for event in events], "right")
    for place in np.unique(places).tolist():
        numbers = np.flatnonzero(places == place)
        pauses = began[numbers[1:]] - np.maximum.accumulate(ended[numbers[:-1]])
        for some in np.split(numbers, np.flatnonzero(pauses >= _PAUSE) + 1):
            yield range(events[some[0]].start, max(events[k].end for k in some) + 1), recordings[place]


def _is_light(stored: Stored, frame: int) -> bool:
    frames, (height, width, *_) = slice(frame, frame + SHORTEST), stored.features.values()
    if "trusted" in stored and not stored["trusted"][frames].all():
        return True
    return bool(stored["objects"][frames][..., 4].sum(axis=1).max() > _SUDDEN * height * width)


def _crowd_area(stored: Stored, first: int, stop: int) -> float:
    """Return the usual area of a crowd, such as of particles, that is there at both ends of some frames, or 0.

    Following a crowd takes long, and only something far larger could be news in it.
    """
    areas = []
    for start in first, max(stop - _GLANCE, first):
        tracks = list(footage.tracks(stored, start, min(start + _GLANCE, stop)))
        areas.append(np.median([rows[0, 5] for rows in tracks]) if len(tracks) >= _CROWD else 0)
    return float(min(areas))


def _entries(stored: Stored, first: int, stop: int) -> list[Event]:
    """Return the events in some frames that entered a quiet scene. What is far smaller does not disturb it."""
    is_watched = bool(stored.record.settings.get("roi"))
    least_area = 0 if is_watched else _crowd_area(stored, first, stop) / SLIGHT
    events, began, ended = _timed_events(stored, first, stop, least_area)
    # What is there as a recording begins comes into the scene as the recording before left it.
    earlier = footage.seconds_or_frames(
        stored, np.array([max(each.start - SHORTEST, 0) for each in events], int)
    )
    entered: list[Event] = []
    recent: list[int] = []
    for number, event in enumerate(events):
        recent = [each for each in recent if earlier[number] - ended[each] < _BUSY_SECONDS]
        peers = [each for each in recent if events[each].size >= SLIGHT * event.size]
        # A region may be entered while something else is in it; a scene is then not quiet.
        others = np.r_[began[peers], ended[peers]] if is_watched else ended[peers].clip(max=began[number])
        is_followed = (np.abs(began[number] - others) < _PAUSE).any()
        is_news = event.start > 0 and not is_followed and (is_watched or len(peers) < _BUSY_EVENTS)
        if is_news and _is_light(stored, event.start):
            continue
        recent.append(number)
        entered += [event] * is_news
    return entered


def new_entries(stored: Stored, new: range) -> list[int]:
    """Return the frames at which something entered, and which the frames before `new` did not yet show."""
    first = max(new.start - _LOOKING_BACK, 0)
    found = [event for event in _entries(stored, first, new.stop) if event.end >= new.start - LONGEST_GAP]
    told = _entries(stored, first, new.start) if any(event.start < new.start for event in found) else []
    return [event.start for event in found if event.start >= new.start or not any(map(event.overlaps, told))]


def _new_frames(record: Record) -> Iterator[range]:
    """Those of the run under way. A clip that came late is stored last, and lies among older ones."""
    place = 0
    for start, stop in record.order:
        if stop > record.run_under_way.first:
            yield range(place + max(record.run_under_way.first - start, 0), place + stop - start)
        place += stop - start


def visit_alerts(stored: Stored) -> list[str]:
    """A sentence for each visit that the run under way has found."""
    place = "the region" if stored.record.settings.get("roi") else "the scene"
    frames = [frame for new in _new_frames(stored.record) for frame in new_entries(stored, new)]
    alerts = [
        f"something entered {place} at {footage.moment(stored, frame)}" for frame in frames[:_MOST_ALERTS]
    ]
    more = f"{len(frames) - _MOST_ALERTS:,} more visits followed, up to the last frame; events.csv lists them"
    return alerts + [more] * (len(frames) > _MOST_ALERTS)

"""A video's alerts: something has entered a quiet scene, or the region of interest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ormf.pipeline.results import footage
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.store.record import Record
from ormf.video.tracks import LONGEST_GAP, SHORTEST

_LOOKING_BACK = 4096  # frames: over a minute at 60 a second
_PAUSE = 2.0  # seconds with nothing in view that end a visit
_BUSY_SECONDS, _BUSY_EVENTS = 60.0, 5
_SUDDEN = 0.4  # of the frame. Nothing but a change of light covers this much from its first frames
_MOST_ALERTS = 100


def _is_light(stored: Stored, frame: int) -> bool:
    frames, (height, width, *_) = slice(frame, frame + SHORTEST), stored.features.values()
    if "trusted" in stored and not stored["trusted"][frames].all():
        return True
    return bool(stored["objects"][frames][..., 4].sum(axis=1).max() > _SUDDEN * height * width)


def _is_never_quiet(stored: Stored, first: int, stop: int) -> bool:
    """Whether something is in view throughout one recording, which spares a busy scene the tracking."""
    areas = (stored["objects"][lines, 0, 4] for lines in stored.blocks("objects", first, stop))
    return all(each.all() for each in areas) and len(footage.recordings(stored, first, stop)) == 1


def visits(stored: Stored, new: range) -> list[int]:
    """The frames at which visits began. Each is found by the one run whose `new` frames made it certain."""
    is_watched, first = bool(stored.record.settings.get("roi")), max(new.start - _LOOKING_BACK, 0)
    if not is_watched and _is_never_quiet(stored, max(new.start - SHORTEST * LONGEST_GAP, 0), new.stop):
        return []
    found = [
        track[[0, SHORTEST - 1, -1], 0] for track in footage.tracks(stored, first, new.stop, uses_masks=False)
    ]
    starts, certain, ends = np.array(found, int).reshape(-1, 3).T
    # What is there as a recording begins comes into the scene as the recording before left it.
    before = np.maximum(starts - SHORTEST, 0)
    began, ended, earlier = (_seconds(stored, frames) for frames in (starts, ends, before))
    entered: list[int] = []
    recent: list[int] = []
    for number, start in enumerate(starts.tolist()):
        recent = [each for each in recent if earlier[number] - ended[each] < _BUSY_SECONDS]
        # A region may be entered while something else is in it; a scene is then not quiet.
        others = np.r_[began[recent], ended[recent]] if is_watched else ended[recent].clip(max=began[number])
        is_followed = (np.abs(began[number] - others) < _PAUSE).any()
        is_news = start > 0 and not is_followed and (is_watched or len(recent) < _BUSY_EVENTS)
        if is_news and _is_light(stored, start):
            continue
        recent.append(number)
        entered += [start] * bool(is_news and certain[number] >= new.start)
    return entered


def _seconds(stored: Stored, frames: np.ndarray) -> np.ndarray:
    """A clip that does not tell its time is timed by its frames."""
    seconds = footage.seconds(stored, frames)
    return np.where(np.isnan(seconds), frames / footage.frame_rate(stored), seconds)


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
    frames = [frame for new in _new_frames(stored.record) for frame in visits(stored, new)]
    alerts = [
        f"something entered {place} at {footage.moment(stored, frame)}" for frame in frames[:_MOST_ALERTS]
    ]
    more = f"{len(frames) - _MOST_ALERTS:,} more visits followed, up to the last frame; events.csv lists them"
    return alerts + [more] * (len(frames) > _MOST_ALERTS)

"""A folder with one MP4 around each visit.

It is only ever added to: once a recorder has deleted its files, an earlier clip may be all that is left.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.exports import movies
from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.results import footage
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.results.visits import visits

_MARGIN, _MARGIN_FRAMES = 2.0, 512  # before and after a visit: in seconds, and the most frames


def _name(stored: Stored, frame: int) -> str:
    """By the clock, or else by the time into the video. Names sort as their times do."""
    if time := footage.clock_time(stored, frame):
        return time.replace(" ", "_").replace(":", "-")
    found = footage.seconds_by(stored, "time", slice(frame, frame + 1)) if "time" in stored else None
    minutes, seconds = divmod(int(frame / footage.frame_rate(stored) if found is None else found[0]), 60)
    return f"{minutes // 60:02}h{minutes % 60:02}m{seconds:02}s"


def _furthest(stored: Stored, frames: np.ndarray) -> int:
    """Return the last of `frames` that is within the margin of the first."""
    times = footage.seconds_or_frames(stored, frames)
    return int(frames[np.round(np.abs(times - times[0]), 3) <= _MARGIN][-1])


def _clips(stored: Stored) -> Iterator[tuple[str, range, range]]:
    """Yield for each visit the name of its clip, its own frames, and the clip's."""
    names = Counter[str]()
    for visit, recording in visits(stored):
        names[name := _name(stored, visit.start)] += 1
        before, after = (
            np.arange(edge, min(max(edge + way * _MARGIN_FRAMES, recording.start - 1), recording.stop), way)
            for edge, way in ((visit.start, -1), (visit.stop - 1, 1))
        )
        around = range(_furthest(stored, before), _furthest(stored, after) + 1)
        yield f"{name}{f'_{names[name]}' * (names[name] > 1)}.mp4", visit, around


def write_clips(folder: Path, frames: Frames, fps: float | None) -> Counter[str]:
    """Returns how many were `written`, `kept` as they were, and `gone` with their input."""
    stored, counts, clips = frames.stored, Counter[str](), list(_clips(frames.stored))
    earlier = {name: movies.title_of(folder / name) for name, _, _ in clips if (folder / name).exists()}
    for name in (name for name, title in earlier.items() if title is None):
        raise OrmfError(f"{folder / name} exists and is not an exported clip; choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, visit, around in clips:
        shown = stored.record.input.identity, footage.moment(stored, around.start), len(around), fps
        title = hashlib.blake2b(repr(shown).encode(), digest_size=8).hexdigest()
        if name in earlier and (earlier[name] == title or not frames.has_input(around)):
            counts["kept"] += 1
        elif "outliers" in stored or frames.has_input(visit):
            times, rate = movies.timing(stored, fps, around)
            movies.write_movie(folder / name, map(frames.input, frames.walk(around)), times, rate, title)
            counts["written"] += 1
        else:
            counts["gone"] += 1
    return counts

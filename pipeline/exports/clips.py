"""A folder with one MP4 around each event.

It is only ever added to: once a recorder has deleted its files, an earlier clip may be all that is left.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ormf.errors import OrmfError
from ormf.pipeline.exports import movies
from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.results import footage
from ormf.pipeline.results.stored import Stored

_MARGIN = 2.0  # seconds before and after an event


def _name(stored: Stored, frame: int) -> str:
    """By the clock, or else by the time into the video. Names sort as their times do."""
    if time := footage.clock_time(stored, frame):
        return time.replace(" ", "_").replace(":", "-")
    found = footage.seconds_by(stored, "time", slice(frame, frame + 1)) if "time" in stored else None
    minutes, seconds = divmod(int(frame / footage.frame_rate(stored) if found is None else found[0]), 60)
    return f"{minutes // 60:02}h{minutes % 60:02}m{seconds:02}s"


def _clips(stored: Stored) -> Iterator[tuple[str, range, range]]:
    """For each event, the name of its clip, its own frames, and the clip's."""
    margin, names = round(_MARGIN * footage.frame_rate(stored)), Counter[str]()
    recordings, recording = iter(footage.recordings(stored)), range(0)
    for track in footage.tracks(stored):
        event = range(track[0, 0], track[-1, 0] + 1)
        while event.start not in recording:
            recording = next(recordings)
        names[name := _name(stored, event.start)] += 1
        around = range(max(event.start - margin, recording.start), min(event.stop + margin, recording.stop))
        yield f"{name}{f'_{names[name]}' * (names[name] > 1)}.mp4", event, around


def write_clips(folder: Path, frames: Frames, fps: float | None) -> Counter[str]:
    """Returns how many were `written`, `kept` as they were, and `gone` with their input."""
    stored, counts, clips = frames.stored, Counter[str](), list(_clips(frames.stored))
    earlier = {name: movies.title_of(folder / name) for name, _, _ in clips if (folder / name).exists()}
    for name in (name for name, title in earlier.items() if title is None):
        raise OrmfError(f"{folder / name} exists and is not an exported clip; choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, event, around in clips:
        shown = stored.record.input.identity, footage.moment(stored, around.start), len(around), fps
        title = hashlib.blake2b(repr(shown).encode(), digest_size=8).hexdigest()
        if name in earlier and (earlier[name] == title or not frames.has_input(around)):
            counts["kept"] += 1
        elif "outliers" in stored or frames.has_input(event):
            times, rate = movies.timing(stored, fps, around)
            movies.write_movie(folder / name, map(frames.input, frames.walk(around)), times, rate, title)
            counts["written"] += 1
        else:
            counts["gone"] += 1
    return counts

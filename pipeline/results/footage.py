"""A video's result in time: its recordings, and the tracks and events within them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.results.stored import Stored
from ormf.video.events import Event
from ormf.video.tracks import link_tracks

USUAL_RATE = 25.0
PLACE_IN_FOLDER = ("clock", "clip", "clip_frame")
_JITTER = 2.0  # seconds by which a clip may miss the end of the one before, since names hold whole seconds
_MISSED_FRAMES = 3


def frame_labels(stored: Stored) -> list[str]:
    return stored.coordinates(next(iter(stored.samples)))


def clock_name(stored: Stored) -> str | None:
    """The coordinate that tells the time of day, if there is one."""
    dates = [name for name in frame_labels(stored) if stored.coordinate(name, slice(1)).dtype.kind == "M"]
    return dates[0] if dates else None


def seconds_by(stored: Stored, name: str, frames: slice | np.ndarray) -> np.ndarray | None:
    """None unless the coordinate is one of time. NaN where a frame's time is not known."""
    values = stored.coordinate(name, frames)
    if values.dtype.kind in "Mm":
        return np.asarray((values - values.dtype.type(0, "s")) / np.timedelta64(1, "s"))
    is_seconds = stored.titled(name).endswith((" (s)", " (sec)", " (secs)", " (second)", " (seconds)"))
    return values.astype(float) if is_seconds and values.dtype.kind in "iuf" else None


def seconds(stored: Stored, frames: slice | np.ndarray) -> np.ndarray:
    """By the clock, or else by the video's own time, or else by the number of the frame."""
    for name in filter(None, [clock_name(stored), *frame_labels(stored)]):
        if (found := seconds_by(stored, name, frames)) is not None:
            return found
    return np.r_[frames] / frame_rate(stored)


def seconds_or_frames(stored: Stored, frames: np.ndarray) -> np.ndarray:
    """Return `seconds`, except that a clip that does not tell its time is timed by its frames."""
    found = seconds(stored, frames)
    return np.where(np.isnan(found), frames / frame_rate(stored), found)


def frame_rate(stored: Stored) -> float:
    return float(stored.record.input.attrs.get("frame_rate") or USUAL_RATE)


def clock_time(stored: Stored, frame: int) -> str | None:
    """Such as "2024-05-01 09:05:03"."""
    name = clock_name(stored)
    time = stored.coordinate(name, slice(frame, frame + 1))[0] if name else np.datetime64("NaT")
    return None if np.isnat(time) else str(time.astype("M8[s]")).replace("T", " ")


def moment(stored: Stored, frame: int) -> str:
    """When a frame was taken and in which file it is, for people."""
    files = [name for name in ("clip", "file") if name in frame_labels(stored)]
    words = clock_time(stored, frame) or f"frame {frame}"
    for name in files[:1]:
        words += f", in {stored.coordinate(name, slice(frame, frame + 1))[0]}"
    is_clip = "clip_frame" in frame_labels(stored)
    if "time" in frame_labels(stored) and (is_clip or not (files or clock_time(stored, frame))):
        opening = frame - int(stored["clip_frame"][frame]) if is_clip else 0
        if (times := seconds_by(stored, "time", np.array([max(opening, 0), frame]))) is not None:
            words += f" after {times[1] - times[0]:.1f} s"
    return words


def recordings(stored: Stored, first: int = 0, stop: int | None = None) -> list[range]:
    """The stretches of frames between jumps of the clock."""
    starts, stop = [first], stored.n_samples if stop is None else stop
    for lines in stored.blocks("outlier_score", first, stop):
        start = max(lines.start - 1, first)
        times = seconds(stored, slice(start, lines.stop))
        steps, is_told = np.abs(np.diff(times)), ~np.isnan(times)
        usual = np.nanmedian(steps) if np.isfinite(steps).any() else 0
        is_gap = (steps > max(_JITTER + usual, _MISSED_FRAMES * usual)) | np.diff(is_told)
        starts += (start + 1 + np.flatnonzero(is_gap)).tolist()
    return [range(*each) for each in pairwise([*starts, stop])]


def require_objects(stored: Stored) -> None:
    if "objects" not in stored:
        raise OrmfError(
            f"{stored.place.label} has no events or tracks, which come from `ormf separate`; use its scores instead."
        )


def tracks(
    stored: Stored, first: int = 0, stop: int | None = None, least_area: float = 0
) -> Iterator[np.ndarray]:
    """Yield the tracks of `link_tracks`, with the frames numbered as in the result. None spans two recordings."""
    require_objects(stored)
    # A chunk is read once, however many short recordings it holds.
    arrays = [stored[name] for name in ("objects", "object_colours") if name in stored]
    blocks = (np.dstack([each[lines] for each in arrays]) for lines in stored.blocks("objects", first, stop))
    held = np.empty(0)

    def chunks(count: int) -> Iterator[np.ndarray]:
        nonlocal held
        while count:
            if not len(held):
                held = next(blocks)
                held[held[..., 4] < least_area, 4] = 0
            piece, held = held[:count], held[count:]
            count -= len(piece)
            yield piece

    for recording in recordings(stored, first, stop):
        for track in link_tracks(chunks(len(recording))):
            track[:, 0] += recording.start
            yield track


def event_table(stored: Stored, found: Iterator[np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """A row for each of the tracks, by default all, in the order in which they began."""
    linked = map(Event.of, tracks(stored) if found is None else found)
    rows = ((e.start, e.end, e.left, e.top, e.right - e.left, e.bottom - e.top, e.size) for e in linked)
    table: np.ndarray = np.fromiter(rows, np.dtype((np.int64, 7)))
    ends = {"first": table[:, 0], "last": table[:, 1]}

    def labels(names: list[str]) -> dict[str, np.ndarray]:
        return {
            f"{end}_{'frame_label' if name == 'frame' else name}": stored.coordinate(name, frames)
            for name in names
            for end, frames in ends.items()
        }

    return (
        {f"{end}_frame": frames for end, frames in ends.items()}
        | labels([name for name in frame_labels(stored) if name not in PLACE_IN_FOLDER])
        | dict(zip(("x", "y", "width", "height", "pixels"), table[:, 2:].T, strict=True))
        | {"track": np.arange(1, len(table) + 1)}
        | labels([name for name in PLACE_IN_FOLDER if name in frame_labels(stored)])
    )

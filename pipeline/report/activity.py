"""A video's events as pictures: when they were, what they looked like, and where activity is."""

from __future__ import annotations

import math
from dataclasses import astuple

import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.exports.overlay import draw_lines
from ormf.pipeline.report import style
from ormf.pipeline.report.charts import date_axis
from ormf.pipeline.report.pictures import colour_bar, draw_plane
from ormf.pipeline.report.style import BLUE, RED, Chart, head
from ormf.pipeline.results import footage
from ormf.pipeline.results.crossings import Tally
from ormf.pipeline.results.series import spread
from ormf.pipeline.results.stored import Stored
from ormf.video.crossings import Line

_MOST_FRAMES, _MOST_OBJECTS = 2**21, 100_000
_MASK_VALUES, _MAP_SIDE = 2**31, 640
_THUMBNAILS_ACROSS, _THUMBNAIL_SIDE = 6, 240


def first_shown(stored: Stored) -> int:
    """The latest frames are searched for events, as far back as takes some seconds."""
    count, first = 0, stored.n_samples
    for lines in stored.blocks("objects", max(first - _MOST_FRAMES, 0))[::-1]:
        counts = count + np.count_nonzero(stored["objects"][lines][::-1, :, 4], axis=1).cumsum()
        count, first = counts[-1], lines.stop - int(np.searchsorted(counts, _MOST_OBJECTS, "right"))
        if count > _MOST_OBJECTS:
            break
    return first


def draw_timeline(stored: Stored, first: int, events: dict[str, np.ndarray]) -> Chart:
    chart, clock = Chart(2.2), footage.clock_name(stored)
    panel = chart.grid(1)[0, 0]

    def at(frames: np.ndarray) -> np.ndarray:
        return stored.coordinate(clock, frames) if clock else footage.seconds(stored, frames)

    date_axis(panel) if clock else panel.set_xlabel("time (s)")
    ends = np.array([(each[0], each[-1]) for each in footage.recordings(stored, first)]).T
    panel.hlines(
        np.full(ends.shape[1], 0.03),
        *map(at, ends),
        style.MUTED,
        lw=5,
        capstyle="projecting",
        transform=panel.get_xaxis_transform(),
    )
    starts, numbers = at(events["first_frame"]), events["track"]
    panel.hlines(numbers, starts, at(events["last_frame"]), BLUE, lw=1.5)
    panel.plot(starts, numbers, "o", color=BLUE, markersize=2.5)
    panel.set(ylabel="event", ylim=(-0.1 * len(numbers), 1.1 * len(numbers)))
    panel.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    panel.margins(x=0.03)
    chart.caption = "Each event is a line from its start to its end. The grey bar shows when there is video."
    return chart


def _best_view(track: np.ndarray) -> np.ndarray:
    """The middle one of the rows in which the object is alone and nearly at its largest."""
    areas = track[:, 5] * (1 - track[:, 6])
    rows = track[areas >= 0.8 * areas.max()]
    return np.asarray(rows[len(rows) // 2])


def draw_thumbnails(frames: Frames, tracks: dict[int, np.ndarray]) -> Chart:
    stored, rows = frames.stored, math.ceil(len(tracks) / _THUMBNAILS_ACROSS)
    chart = Chart(rows * (style.WIDTH / _THUMBNAILS_ACROSS + 0.25))
    chart.is_dense, panels = True, chart.grid(rows, _THUMBNAILS_ACROSS).ravel()
    for panel, (number, track) in zip(panels, tracks.items(), strict=False):
        frame, top, left, bottom, right = _best_view(track)[:5].tolist()
        pixels = frames.input(frame)
        height, width = pixels.shape[:2]
        side = min(max(3 * max(bottom - top, right - left) // 2, height // 4), height, width)
        y, x = np.clip(
            [(top + bottom - side) // 2, (left + right - side) // 2], 0, [height - side, width - side]
        )
        step = math.ceil(side / _THUMBNAIL_SIDE)
        crop = np.repeat(pixels[y : y + side : step, x : x + side : step], 3 // pixels.shape[2], axis=2)
        panel.imshow(crop, extent=(x, x + side, y + side, y))
        panel.add_artist(Rectangle((left, top), right - left, bottom - top, fill=False, color=RED, lw=0.8))
        start = int(track[0, 0])
        time = footage.clock_time(stored, start) or f"frame {start}"
        head(panel, f"{number} · {time}", size=8)
    for panel in panels:
        panel.set_axis_off()
    chart.caption = "Where the input is gone or slow to read, these are rebuilt from the result." * bool(
        frames.n_stand_ins
    )
    return chart


def draw_counts(frames: Frames, lines: list[Line], tally: Tally) -> Chart:
    background = frames.background(frames.typical())
    zoom = math.ceil(_MAP_SIDE / max(background.shape))  # so that the labels are sharp and fit
    larger = [Line(each.name, *(zoom * at for at in astuple(each)[1:])) for each in lines]
    chart = Chart(6 * np.clip(background.shape[0] / background.shape[1], 0.25, 1))
    chart.is_dense, pixels = True, draw_lines(background.repeat(zoom, 0).repeat(zoom, 1), larger, tally)
    draw_plane(chart.grid(1)[0, 0], pixels, [], None, 0, 255)
    return chart


def draw_activity(frames: Frames) -> Chart:
    stored = frames.stored
    height, width, *_ = stored.features.values()
    blocks, step = stored.blocks("mask"), math.ceil(max(height, width) / _MAP_SIDE)
    chosen = spread(len(blocks), max(len(blocks) * _MASK_VALUES // (stored.n_samples * height * width), 1))
    counts = sum(stored["mask"][blocks[each]][:, ::step, ::step].sum(axis=0) for each in chosen)
    n_read = sum(blocks[each].stop - blocks[each].start for each in chosen)
    shares, background = np.asarray(counts / n_read), frames.background(frames.typical())[::step, ::step]
    chart = Chart(4.8 * np.clip(height / width, 0.25, 1.2) + 1.1)
    chart.is_dense, panels = True, chart.grid(1, 2)[0]
    draw_plane(panels[0], np.repeat(background, 3 // background.shape[2], axis=2), [], None, 0, 255)
    draw_plane(panels[1], background.mean(axis=2), [], style.GREY, 0, 400)
    most = style.limits(np.r_[0, shares[shares > 0]])[1]
    image = draw_plane(panels[1], np.where(shares > 0, shares, np.nan), [], "plasma", 0, most)
    image.set_alpha(np.sqrt(shares / most).clip(0, 0.9))
    colour_bar(chart, image, panels[1]).formatter = PercentFormatter(1)
    for panel, title in zip(panels, ("Background", "Share of the frames with foreground"), strict=True):
        panel.set_anchor("S")
        head(panel, title)
    chart.caption = f"Counted in {n_read:,} evenly spread frames." * (n_read < stored.n_samples)
    return chart

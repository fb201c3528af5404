"""Charts over samples, minibatches and versions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

from ormf.errors import OrmfError
from ormf.pipeline.report import style
from ormf.pipeline.report.pictures import colour_bar, draw_plane, scale_of
from ormf.pipeline.report.style import BLUE, RED, Chart, head, plain
from ormf.pipeline.report.views import View, is_ordered
from ormf.pipeline.results.series import BINS, Codes, Envelope, Scores, spread
from ormf.pipeline.results.stored import Stored, as_labels, holds, largest
from ormf.pipeline.results.summary import percent
from ormf.pipeline.sources import Source

_MOST_CODES = 6
_MOST_MAPPED = 2**22
_FEW_POINTS = 60
_AROUND = 72  # samples on each side of an incident's peak
_TIME = re.compile(r"t|frame|step|.*(time|date|day|month|year|hour|minute|second|clock).*", re.IGNORECASE)
_TAG = {"facecolor": "white", "linewidth": 0, "pad": 1}
_JUMP = 20  # usual steps, across which no line is drawn


def date_axis(panel: Any) -> None:
    panel.xaxis_date()
    is_narrow = panel.get_position().width < 0.5
    panel.xaxis.set_major_locator(AutoDateLocator(minticks=2, maxticks=7) if is_narrow else AutoDateLocator())
    panel.xaxis.set_major_formatter(ConciseDateFormatter(panel.xaxis.get_major_locator()))


def _is_sequence(stored: Stored) -> bool:
    """Whether each sample follows from the one before, as in time or along a measured axis."""
    dim = next(iter(stored.samples))
    if stored.line != 1 or stored.is_timed:
        return stored.line == 1
    values, is_time = (
        stored.ticks(dim, np.array(spread(stored.n_samples, BINS), int)),
        bool(_TIME.fullmatch(dim)),
    )
    if values is None or values.dtype.kind not in "iufM":
        return is_time
    return (is_time or values.dtype.kind in "fM") and is_ordered(values)


def sample_axis(panel: Any, stored: Stored, samples: np.ndarray) -> np.ndarray:
    """Label the horizontal axis, and return where `samples` lie on it."""
    dim = next(iter(stored.samples))
    names = stored.coordinates(dim) if stored.line == 1 else []
    if not names or not len(samples):
        panel.set_xlabel(plain(dim if stored.line == 1 else "sample"))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        return samples
    panel.set_xlabel(plain(stored.titled(names[0])))
    values = stored.coordinate(names[0], samples)
    if not is_ordered(values[np.unique(samples, return_index=True)[1]]):
        steps = np.array(spread(stored.n_samples, 5))
        panel.set_xticks(steps, [plain(each, 22) for each in as_labels(stored.coordinate(names[0], steps))])
        return samples
    if values.dtype.kind == "M":
        date_axis(panel)
    return values


def _series(panel: Any, x: np.ndarray, envelope: Envelope, column: int = 0, is_joined: bool = True) -> None:
    low, mean, high = (each[:, column] for each in (envelope.low, envelope.mean, envelope.high))
    if not is_joined:
        for values in (low, high) if envelope.is_thinned else (mean,):
            panel.plot(x, values, ".", color=BLUE, markersize=6 if len(x) <= _FEW_POINTS else 2.5)
        return
    steps = np.abs(np.diff(x))
    jumps = 1 + np.flatnonzero(steps > _JUMP * np.median(steps) if len(steps) else [])
    x, (low, mean, high) = np.insert(x, jumps, x[jumps]), np.insert([low, mean, high], jumps, np.nan, axis=1)
    if envelope.is_thinned:
        panel.fill_between(x, low, high, color=BLUE, alpha=0.4, linewidth=0.7)
    panel.plot(x, mean, color=BLUE, linewidth=1, marker="o" if len(x) <= _FEW_POINTS else "", markersize=3)


def _thinning(envelope: Envelope) -> str:
    each = round(envelope.length / max(envelope.n_bins, 1))
    return f" Of every {max(each, 2):,} or so, the least and greatest are shown." * envelope.is_thinned


def _is_mapped(stored: Stored) -> bool:
    """Whether the samples lie on a plane, as the pixels of a scene do."""
    return len(stored.samples) == 2 and min(stored.samples.values()) > 1 and stored.n_samples <= _MOST_MAPPED


def _sample_maps(stored: Stored, maps: dict[str, np.ndarray], marked: Sequence[int] = ()) -> Chart:
    columns = min(len(maps), 3 if len(maps) != 4 else 2)
    rows, (down, across) = math.ceil(len(maps) / columns), stored.samples.values()
    aspect = float(np.clip(down / across, 0.25, 1.5))
    chart = Chart(rows * ((5 if columns == 1 else 3.2) * aspect + 1))
    panels = chart.grid(rows, columns)
    ticks = [stored.coordinate(dim) for dim in stored.samples if dim in stored.coordinates(dim)]
    ticks = ticks if len(ticks) == 2 and all(map(is_ordered, ticks)) else []
    for panel in panels.flat[len(maps) :]:
        panel.remove()
    for panel, (title, values) in zip(panels.flat, maps.items(), strict=False):
        head(panel, title)
        colour_bar(
            chart,
            draw_plane(panel, values, ticks, *scale_of(values)),
            panel,
            shrink=0.5 if columns == 1 else 0.8,
        )
        panel.set(**dict(zip(("ylabel", "xlabel"), map(plain, stored.samples), strict=True)))
        for number, (row, column) in enumerate(map(stored.index, marked), 1):
            place = (ticks[1][column], ticks[0][row]) if ticks else (column, row)
            panel.plot(*place, "o", color=RED, markeredgecolor="white", scalex=False, scaley=False)
            panel.annotate(
                number, place, (6, 4), textcoords="offset points", color=RED, fontsize=9, bbox=_TAG
            )
    return chart


def _neighbours(samples: list[int], reach: int) -> list[list[int]]:
    """Places in `samples`, grouped where their labels would overlap."""
    groups: dict[int, list[int]] = {}
    for place, sample in enumerate(samples):
        groups.setdefault(next((each for each in groups if abs(each - sample) < reach), sample), []).append(
            place
        )
    return list(groups.values())


def draw_scores(stored: Stored, scores: Scores) -> Chart:
    words = "How unusual each sample is: about 1 for an ordinary one. The numbers mark the most unusual."
    if _is_mapped(stored):
        chart = _sample_maps(stored, {"": stored["outlier_score"][:]}, list(dict(scores.unusual)))
        chart.caption = words
        return chart
    chart, envelope = Chart(2.5), scores.envelope
    panel = chart.grid(1)[0, 0]
    x = sample_axis(panel, stored, np.array([*envelope.positions, *dict(scores.unusual)], int))
    _series(panel, x[: envelope.n_bins], envelope, 0, _is_sequence(stored))
    places, heights = x[envelope.n_bins :], [score for _, score in scores.unusual]
    panel.plot(places, heights, "o", color=RED, markersize=4)
    for group in _neighbours([sample for sample, _ in scores.unusual], stored.n_samples // 50):
        text, at = ", ".join(str(each + 1) for each in group), (places[group[0]], heights[group[0]])
        panel.annotate(text, at, (0, 5), textcoords="offset points", ha="center", color=RED, fontsize=9)
    panel.set_ylabel("outlier score")
    panel.margins(x=0.015)
    panel.set_ylim(0, 1.15 * max(heights, default=0) or None)
    chart.caption = words + _thinning(envelope)
    return chart


def draw_codes(stored: Stored, codes: Codes) -> Chart:
    order = largest(codes.usage, _MOST_CODES).tolist()
    if _is_mapped(stored):
        values = np.concatenate([codes.read(lines)[..., order] for lines in stored.blocks("codes")])
        chart = _sample_maps(
            stored, dict(zip(map(codes.name, order), np.moveaxis(values, 2, 0), strict=True))
        )
    else:
        chart = Chart(0.85 * len(order) + 0.6)
        panels = chart.grid(len(order), sharex=True)[:, 0]
        x = sample_axis(panels[-1], stored, codes.envelope.positions)
        for panel, atom in zip(panels, order, strict=True):
            _series(panel, x, codes.envelope, atom, _is_sequence(stored))
            panel.set_ylabel(codes.name(atom))
            panel.locator_params(axis="y", nbins=3)
            panel.margins(x=0.015)
        chart.align_ylabels()
        chart.caption = _thinning(codes.envelope)
        chart.caption += " Evenly spaced stretches were read, and the gaps were not." * codes.is_partial
    noun = "mode" if codes.are_modes else "atom"
    chart.caption = (
        f"How much of each {noun} is in each sample"
        + (f", for the {len(order)} largest." if len(order) < len(codes.usage) else ".")
        + chart.caption
        + " A code belongs to its version of the dictionary, so it may jump where a new one begins."
        * (stored.record.position.versions > 1 and not codes.are_modes)
    )
    return chart


def draw_incident(view: View, sample: int, features: list[int], source: Source) -> Chart | None:
    """Some columns of a table around a sample, if the input still has those rows."""
    stored, start = view.stored, max(sample - _AROUND, 0)
    stop = min(sample + _AROUND + 1, stored.n_samples)
    if not holds(source, start, stop):
        return None
    chart = Chart(2.1)
    panels = chart.grid(1, len(features))[0]
    for panel, feature, name in zip(panels, features, view.names(np.array(features)), strict=True):
        x, column = sample_axis(panel, stored, np.arange(start, stop)), slice(feature, feature + 1)
        head(panel, plain(name))
        panel.axvline(x[sample - start], color=RED, linewidth=0.8)
        panel.plot(x, source.read(start, stop, column), color=style.INK, linewidth=1, label="Input")
        panel.plot(x, stored.low_rank(slice(start, stop), (column,)), color=BLUE, lw=1, label="Expected")
    panels[0].legend(frameon=False, fontsize=8)
    return chart


def draw_usage(usage: np.ndarray) -> Chart:
    chart = Chart(1.8)
    panel = chart.grid(1)[0, 0]
    panel.stairs(np.sort(usage)[::-1], fill=True, color=BLUE)
    panel.set(xlabel="atoms, the most used first", ylabel="use", xlim=(0, len(usage)))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    chart.caption = (
        f"Each atom's share of the sum of squared codes. The most used has {percent(usage.max())}."
    )
    return chart


def draw_learning(stored: Stored, curves: dict[str, Envelope]) -> Chart:
    is_video, chart = stored.record.kind == "video", Chart(2.2)
    titles = {
        "loss": "Loss",
        "dictionary_change": "Change of the background" if is_video else "Movement of the atoms",
        "outlier_share": "Covered by objects" if is_video else "Entries rejected",
    }
    if stored.is_drawn:
        del titles["outlier_share"]
    for panel, (name, title) in zip(chart.grid(1, len(titles))[0], titles.items(), strict=True):
        head(panel, title)
        _series(panel, curves["learned_samples"].mean[:, 0], curves[name])
        panel.set_xlabel("frames learned" if is_video else "samples learned")
        panel.update_datalim([(0, 0)])
        panel.autoscale_view()
        panel.set(xlim=(0, None), ylim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        if name != "loss":
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    chart.caption = (
        "One point for each segment of the video."
        if is_video
        else "A point for each minibatch. Once settled, the loss is level and the atoms barely move."
    ) + _thinning(curves["loss"])
    return chart


def draw_rank(stored: Stored) -> Chart:
    if not stored.record.details.rank_evidence:
        raise OrmfError(f"{stored.name} holds no evidence for its rank, which only factorize gathers.")
    evidence, chart = np.array(stored.record.details.rank_evidence, float), Chart(2.2)
    panel, numbers = chart.grid(1)[0, 0], np.arange(1, len(evidence) + 1)
    panel.axhline(1, color=style.MUTED, linewidth=0.8, linestyle="--", label="noise alone")
    is_kept = numbers <= (stored.record.details.supported_rank or stored.rank)
    for part, colour, label in ((is_kept, BLUE, "kept"), (~is_kept, RED, "left out")):
        panel.plot(numbers[part], evidence[part], "o", color=colour, markersize=4, label=label)
    panel.set(yscale="log", xlabel="pattern", ylabel="strength")
    panel.minorticks_off()
    panel.yaxis.set_major_locator(LogLocator(subs=(1,) if evidence.max() > 30 else (1, 2, 5)))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend(frameon=False, fontsize=8, ncols=3)
    chart.caption = (
        "The strength of each pattern in the samples from which learning began, where noise reaches 1."
    )
    return chart


def draw_drift(stored: Stored, drift: dict[int, float]) -> Chart:
    chart = Chart(2.0)
    panel = chart.grid(1)[0, 0]
    panel.vlines(list(drift), 0, list(drift.values()), color=BLUE, linewidth=1)
    panel.plot(list(drift), list(drift.values()), "o", color=BLUE, markersize=4)
    panel.set(xlabel="version", ylabel="drift", xlim=(0, stored.record.position.versions), ylim=(0, None))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    chart.caption = (
        "The part of the earlier low-rank data that each new version of the dictionary cannot express."
    )
    if len(drift) < stored.record.position.versions - 1:
        chart.caption += f" It was measured for {len(drift)} of {stored.record.position.versions:,} versions."
    return chart

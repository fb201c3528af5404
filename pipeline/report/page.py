"""`ormf report`: one page that holds its own pictures, and runs no script."""

from __future__ import annotations

import base64
import math
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import matplotlib.style
import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline import events
from ormf.pipeline.changes.continuity import input_of
from ormf.pipeline.events import Outcome
from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.output_files import Location, checked_output
from ormf.pipeline.report import activity, charts, factors, gaps, incidents, periods, pictures
from ormf.pipeline.report.options import ReportOptions
from ormf.pipeline.report.style import Chart
from ormf.pipeline.report.templates import render
from ormf.pipeline.report.views import Split, View
from ormf.pipeline.results import footage, series, summary
from ormf.pipeline.results.crossings import Tally, find_crossings, parse_lines
from ormf.pipeline.results.incidents import Log, Watch
from ormf.pipeline.results.modes import Modes, find_modes
from ormf.pipeline.results.stored import Stored, as_labels, largest
from ormf.pipeline.results.summary import percent
from ormf.pipeline.sources import Source
from ormf.pipeline.store.atomic import replacing
from ormf.video.crossings import Line

_MARK = b'<meta name="generator" content="ormf report">'
_MOST_UNUSUAL = 50
_EVENT_ROWS, _DRAWN_INCIDENTS = 24, 5
_UNLISTED = ("last_clock", "last_clip", "first_clip_frame", "last_clip_frame")
_NAMED_FEATURES, _DRAWN_FEATURES = 5, 3
_FAR = 3.0  # noise levels
_TOP_FEATURES, _LISTED_ATOMS = 12, 100
_MODE_VALUES, _MODE_READS = 2**24, 2**27  # of one version; and of all versions, or of all codes
_FEW_MINIBATCHES = 2
# Text stays text, in the reader's fonts; and the same result gives the same page.
_STYLE = ["default", {"svg.fonttype": "none", "svg.hashsalt": "ormf"}]


@dataclass(frozen=True)
class Plate:
    source: str
    caption: str
    heading: str = ""


@dataclass
class Section:
    title: str
    plates: list[Plate] = field(default_factory=list)
    words: str = ""
    table: list[list[str]] = field(default_factory=list)
    """Its first row is the header."""
    is_prose: bool = False
    """Whether the table's cells are words, which wrap."""


def _plate(chart: Chart, heading: str = "") -> Plate:
    if chart.is_dense:
        kind, data = "jpeg", chart.encoded("jpeg", dpi=150, pil_kwargs={"quality": 88, "subsampling": 0})
    else:
        kind, data = "svg+xml", chart.encoded("svg", metadata={"Date": None})
    chart.clear()
    return Plate(f"data:image/{kind};base64,{base64.b64encode(data).decode()}", chart.caption, heading)


def _features_behind(view: View, split: Split) -> str:
    if view.stored.record.kind != "matrix" or split.misfit.ndim > 2:
        return ""
    if not len(worst := largest(np.abs(split.misfit), _NAMED_FEATURES, _FAR)):
        return "No one feature is far from its expected value." * split.is_true_input
    parts = (each.flat[worst] for each in (split.input, split.low_rank, np.abs(split.misfit)))
    clauses = (
        f"{name} is {value:.5g}, not {expected:.5g} ({levels:,.0f} noise levels)"
        for name, value, expected, levels in zip(view.names(worst), *parts, strict=True)
    )
    return f"Furthest from the expected: {'; '.join(clauses)}."


def _draw_unusual(view: View, split: Split, sample: int, source: Source | None) -> Chart:
    is_series = view.form == "bars" and view.stored.is_timed and len(view.stored.features) == 1
    worst = largest(
        np.abs(split.misfit), _DRAWN_FEATURES * (is_series and split.is_true_input), _FAR
    ).tolist()
    chart = charts.draw_incident(view, sample, worst, source) if worst and source else None
    chart = chart or pictures.draw_split(view, split)
    chart.caption = _features_behind(view, split)
    return chart


def _unusual(views: list[View], scores: series.Scores) -> Section:
    stored, plates, is_true = views[0].stored, {}, True
    with stored.input(is_hurried=True) as source:
        for sample, score in sorted(scores.unusual):
            splits = ((each, each.split(sample, source)) for each in views)
            view, split = max(splits, key=lambda pair: np.nansum(np.square(pair[1].misfit, dtype=float)))
            is_true &= split.is_true_input
            number = scores.unusual.index((sample, score)) + 1
            label = (
                footage.moment(stored, sample)
                if "clock" in stored and "objects" in stored
                else stored.label(sample)
            )
            heading = f"{number}. {label} · score {score:.3g}" + f" · {view.name}" * bool(view.name)
            plates[number] = _plate(_draw_unusual(view, split, sample, source), heading)
    words = [
        "The input is gone, has changed or is slow to read again, so the low-rank part plus the outliers "
        "stands in for it. That lacks the noise." * (not is_true),
        "Those close in time to a more unusual one are passed over." * stored.is_timed,
        "Red outliers lie above the low-rank part, and blue ones below." * (split.input.ndim == 2),
        "Each shows the features that fit worst." * (view.form == "bars"),
        "Each shows the variable that fits worst." * (len(views) > 1),
        view.left_out,
    ]
    title = f"The most unusual {'frames' if stored.record.kind == 'video' else 'samples'}"
    return Section(title, [plates[number] for number in sorted(plates)], " ".join(filter(None, words)))


def _incidents(stored: Stored, log: Log) -> Section:
    """Those that go on come first, and then the latest."""
    entries = sorted(log.entries, key=lambda each: (not each.end, each.incident.first), reverse=True)
    section, watch = Section("Incidents", is_prose=True), Watch.of(stored) if entries else None
    for entry in entries[:_DRAWN_INCIDENTS] if watch else ():
        if watch and (chart := incidents.draw(log, entry, watch.detector)):
            chart.caption = f"{entry.text[0].upper()}{entry.text[1:]}."
            heading = f"From {entry.start} · {incidents.status(log, entry)}"
            section.plates.append(_plate(chart, f"{heading} · severity {entry.incident.severity:.1f}"))
    if entries:
        section.words = (
            f"{len(entries):,} so far, the latest first; “ormf export {stored.name} alerts.csv” lists all. An incident "
            "opens at a severity of 1. “ormf mark” tells the job that one was bad, or fine."
        )
        section.table = [["status", "severity", "what happened"]] + [
            [incidents.status(log, each), f"{each.incident.severity:.1f}", each.text]
            for each in entries[:_EVENT_ROWS]
        ]
    return section


def _events(stored: Stored) -> Section:
    first = activity.first_shown(stored)
    tracks = list(footage.tracks(stored, first))
    found = footage.event_table(stored, iter(tracks))
    rows = np.sort(largest(found["pixels"], _EVENT_ROWS)).tolist()
    words = f"{len(tracks):,} in {f'the last {stored.n_samples - first:,} frames' if first else 'all'}. "
    words += "An event is one thing that came, moved and went. Its box holds its whole path, "
    words += "and pixels are the most that it covered at once."
    if len(tracks) > _EVENT_ROWS or first:
        words += f" The largest are shown here, and “ormf export {stored.name} events.csv” lists all."
    section = Section("Events", words=words)
    with stored.input(is_hurried=True) as source:
        frames = Frames(stored, source)
        if tracks:
            section.plates += [
                _plate(activity.draw_timeline(stored, first, found), "Timeline"),
                _plate(activity.draw_thumbnails(frames, {row + 1: tracks[row] for row in rows})),
            ]
        section.plates.append(_plate(activity.draw_activity(frames), "Where activity is"))
    columns = {"event": found.pop("track")} | {
        name: np.char.replace(np.datetime_as_string(values, "s"), "T", " ")
        if values.dtype.kind == "M"
        else values
        for name, values in found.items()
        if name not in _UNLISTED + ("first_time", "last_time") * ("first_clock" in found)
    }
    header = [
        f"{end} {stored.titled(rest)}".strip() for end, _, rest in (name.partition("_") for name in columns)
    ]
    cells = zip(*(as_labels(values[rows]) for values in columns.values()), strict=True)
    section.table = [header, *map(list, cells)] if tracks else []
    return section


def _lines(stored: Stored, lines: list[Line]) -> Section:
    tally = Tally().add(find_crossings(footage.tracks(stored), lines))
    section = Section("Crossings", [_plate(activity.draw_counts(Frames(stored, None), lines, tally))])
    section.words = "An object crosses a line when the middle of its box does."
    rows = ([line.name, way, f"{tally[line.name, way]:,}"] for line in lines for way in line.directions)
    section.table = [["line", "direction", "crossings"], *rows]
    return section


def _has_parts(stored: Stored) -> bool:
    return stored.is_counts or bool(stored.record.settings.get("nonneg"))


def _modes(view: View) -> Modes | None:
    """Free atoms mean nothing one by one, so their principal components are shown, if that is quick."""
    stored, settings = view.stored, view.stored.record.settings
    if (
        stored.record.kind != "matrix"
        or _has_parts(stored)
        or settings.get("sparsity")
        or settings.get("tensor")
    ):
        return None
    size = stored.rank * math.prod(stored.features.values())
    reads = max(size * stored.record.position.versions, stored.rank * stored.n_samples)
    if not stored.n_samples or size > _MODE_VALUES or reads > _MODE_READS:
        return None
    # Otherwise the column with the largest numbers would be the first mode.
    modes = find_modes(stored, standardize=not stored.units and (view.form == "bars" or "units" in stored))
    return modes if len(modes.shares) else None


def _dictionary(views: list[View], usage: np.ndarray) -> Section:
    view, record = views[0], views[0].stored.record
    section = Section(
        "The dictionary", [_plate(pictures.draw_atoms(each, usage), each.name) for each in views]
    )
    if record.position.versions > 1:
        section.words = f"This is the latest of {record.position.versions:,} versions."
    if record.settings.get("tensor"):
        section.plates.append(_plate(factors.draw_factors(view.stored, usage), "The factors"))
    if record.kind == "image":
        section.plates.append(_plate(charts.draw_usage(usage)))
    if (
        _has_parts(view.stored)
        and view.form == "bars"
        and math.prod(view.stored.features.values()) > _TOP_FEATURES
    ):
        order = largest(usage, _LISTED_ATOMS).tolist()
        section.table, section.is_prose = [["atom", "use", "largest features"]], True
        for number, atom in zip(order, view.atoms(order), strict=True):
            top = largest(atom, _TOP_FEATURES, 0)
            section.table.append([str(number), percent(usage[number]), ", ".join(view.names(top))])
    return section


def _learning(stored: Stored) -> Section:
    record, section = stored.record, Section("How learning went")
    if "model" in record.settings:
        return section
    if record.position.minibatches >= _FEW_MINIBATCHES:
        section.plates.append(_plate(charts.draw_learning(stored, series.read_curves(stored))))
    else:
        section.words = "Learning took a single step, so there is no curve of convergence."
    if drift := series.read_drift(stored):
        section.plates.append(_plate(charts.draw_drift(stored, drift), "Drift between versions"))
    elif record.position.versions > 1:
        section.words += " Drift was not measured: the dictionary is too large, or no old codes are left."
    if record.details.rank_evidence and not stored.is_drawn:
        section.plates.append(_plate(charts.draw_rank(stored), "The evidence for the rank"))
    return section


def _gaps(view: View) -> Section:
    stored, section = view.stored, Section("Gaps and time")
    if "fills" in stored and stored.is_timed and (chart := gaps.draw_fills(view)):
        section.plates.append(_plate(chart, "Fills"))
    if stored.record.details.time_shares:
        section.plates.append(_plate(gaps.draw_time(stored), "Memory and cycles"))
    return section


def _periods(stored: Stored, unusual: int) -> list[Section]:
    scores = series.read_scores(stored, unusual)
    plate = replace(_plate(charts.draw_scores(stored, scores)), caption=periods.SCORE)
    return [
        Section(
            "Period by period", [plate], table=periods.unusual_table(stored, scores.unusual), is_prose=True
        ),
        Section("Motifs over time", [_plate(periods.draw_shares(stored))]),
    ]


def _sections(stored: Stored, unusual: int, lines: list[Line]) -> list[Section]:
    if stored.record.kind == "periods" and stored.n_samples:
        return _periods(stored, unusual)
    view, *_ = views = View.of_variables(stored)
    modes = _modes(view)
    codes = series.read_codes(stored, modes)
    sections = [
        Section("The modes", [_plate(pictures.draw_modes(each, modes), each.name) for each in views])
        if modes
        else _dictionary(views, codes.usage)
    ]
    events.progress("drawing", 1, 4, "parts")
    if stored.n_samples and not stored.is_drawn:
        scores = series.read_scores(stored, unusual)
        plates = [
            _plate(charts.draw_scores(stored, scores), "Outlier score"),
            _plate(charts.draw_codes(stored, codes), "Scores of the modes" if modes else "Codes"),
        ]
        sections.append(Section("Frame by frame" if "mask" in stored else "Sample by sample", plates))
        events.progress("drawing", 2, 4, "parts")
        sections += [_unusual(views, scores)] if scores.unusual else []
        if modes and view.form == "bars":  # of a table, users ask first what is unusual
            sections.append(sections.pop(0))
        sections.append(_gaps(view))
        sections[:0] = [_events(stored)] if "objects" in stored else [_incidents(stored, Log.of(stored))]
        sections[:0] = [_lines(stored, lines)] if lines else []
    events.progress("drawing", 3, 4, "parts")
    sections.append(_learning(stored))
    events.progress("drawing", 4, 4, "parts")
    return [each for each in sections if each.plates or each.words]


def write_report(result: Location, output: Location, **options: Any) -> Outcome:
    """Write a page that shows what the store at `result` holds. It may replace an earlier report."""
    given, stored = ReportOptions.parse(options), Stored.at(result)
    if not isinstance(given.unusual, Integral) or not 1 <= given.unusual <= _MOST_UNUSUAL:
        raise OrmfError(f"--unusual must be a whole number from 1 to {_MOST_UNUSUAL}, not {given.unusual}.")
    # A page does no harm in a folder of input files, where it is passed over.
    input = None if stored.record.input.parts else input_of(stored)
    path = checked_output(output, [stored.place.url, input], lambda head: _MARK in head)
    if path.suffix.lower() not in (".html", ".htm"):
        raise OrmfError(f"A report is a web page; end the name of {path.name} in .html.")
    events.progress("drawing", 0, 4, "parts")
    with matplotlib.style.context(_STYLE):
        sections = _sections(stored, given.unusual, parse_lines(stored, given.line))
    headline = summary.headline(stored)
    with replacing(path) as file:
        file.write(render("page.html", sections=sections, **headline).encode(errors="replace"))
    facts = {each.topic: each.value for each in headline["findings"]} | {"Report": path.as_uri()}
    return Outcome(str(path), facts, notes=(*headline["warnings"], *summary.doubts(stored)))

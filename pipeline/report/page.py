"""`ormf report`: one page that holds its own pictures, and runs no script."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import matplotlib.style
import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline import events
from ormf.pipeline.events import Outcome
from ormf.pipeline.output_files import Location, checked_output, replacing
from ormf.pipeline.report import charts, footage, pictures, series, summary
from ormf.pipeline.report.options import ReportOptions
from ormf.pipeline.report.stored import Stored, as_labels
from ormf.pipeline.report.style import Chart
from ormf.pipeline.report.templates import render
from ormf.pipeline.report.views import View
from ormf.pipeline.store.verification import input_of

_MARK = b'<meta name="generator" content="ormf report">'
_MOST_UNUSUAL = 50
_EVENT_FRAMES, _EVENT_ROWS = 30_000, 25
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


def _plate(chart: Chart, heading: str = "") -> Plate:
    if chart.is_dense:
        kind, data = "jpeg", chart.encoded("jpeg", dpi=150, pil_kwargs={"quality": 88, "subsampling": 0})
    else:
        kind, data = "svg+xml", chart.encoded("svg", metadata={"Date": None})
    chart.clear()
    return Plate(f"data:image/{kind};base64,{base64.b64encode(data).decode()}", chart.caption, heading)


def _unusual(view: View, scores: series.Scores) -> Section:
    stored, plates, is_true = view.stored, {}, True
    with stored.input(is_hurried=True) as source:
        for sample, score in sorted(scores.unusual):
            split = view.split(sample, source)
            is_true &= split.is_true_input
            number = scores.unusual.index((sample, score)) + 1
            heading = f"{number}. {stored.label(sample)} · score {score:.3g}"
            plates[number] = _plate(pictures.draw_split(view, split), heading)
    words = [
        "The input is gone, has changed or is slow to read again, so the low-rank part plus the outliers "
        "stands in for it. That lacks the noise." * (not is_true),
        "Frames close to a more unusual one are passed over." * (stored.record.kind == "video"),
        "Red outliers lie above the low-rank part, and blue ones below." * (split.input.ndim == 2),
        "Each shows the features that fit worst." * (view.form == "bars"),
        view.left_out,
    ]
    title = f"The most unusual {'frames' if stored.record.kind == 'video' else 'samples'}"
    return Section(title, [plates[number] for number in sorted(plates)], " ".join(filter(None, words)))


def _events(stored: Stored) -> Section:
    first = max(stored.n_samples - _EVENT_FRAMES, 0)
    columns = footage.event_table(stored, footage.tracks(stored, first))
    count = len(columns["pixels"])
    words = f"{count:,} in {f'the last {_EVENT_FRAMES:,} frames' if first else 'all'}. "
    words += "An event is something that moved, with whatever it touched. Its box holds its whole path, "
    words += "and pixels are the most that it covered at once."
    if count > _EVENT_ROWS or first:
        words += f" The largest are listed here, and “ormf export {stored.name} events.csv” lists all."
    rows = np.sort(np.argsort(-columns["pixels"], kind="stable")[:_EVENT_ROWS])
    header = [
        f"{end} {stored.titled(rest)}".strip() for end, _, rest in (name.partition("_") for name in columns)
    ]
    cells = zip(*(as_labels(values[rows]) for values in columns.values()), strict=True)
    return Section("Events", words=words, table=[header, *map(list, cells)] if count else [])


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
    if record.details.get("rank_evidence") and not stored.is_drawn:
        section.plates.append(_plate(charts.draw_rank(stored), "The evidence for the rank"))
    return section


def _sections(stored: Stored, unusual: int) -> list[Section]:
    view, codes = View(stored), series.read_codes(stored)
    atoms = Section("The dictionary", [_plate(pictures.draw_atoms(view, codes.usage))])
    if stored.record.position.versions > 1:
        atoms.words = f"This is the latest of {stored.record.position.versions:,} versions."
    if stored.record.kind == "image":
        atoms.plates.append(_plate(charts.draw_usage(codes.usage)))
    sections = [atoms]
    events.progress("drawing", 1, 4, "parts")
    if stored.n_samples and not stored.is_drawn:
        scores = series.read_scores(stored, unusual)
        plates = [
            _plate(charts.draw_scores(stored, scores), "Outlier score"),
            _plate(charts.draw_codes(stored, codes), "Codes"),
        ]
        sections.append(Section("Frame by frame" if "mask" in stored else "Sample by sample", plates))
        events.progress("drawing", 2, 4, "parts")
        sections += [_unusual(view, scores)] if scores.unusual else []
        sections += [_events(stored)] if "objects" in stored else []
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
    input = None if stored.record.input["parts"] else input_of(stored.record)
    path = checked_output(output, [stored.place.url, input], lambda head: _MARK in head)
    if path.suffix.lower() not in (".html", ".htm"):
        raise OrmfError(f"A report is a web page; end the name of {path.name} in .html.")
    events.progress("drawing", 0, 4, "parts")
    with matplotlib.style.context(_STYLE):
        sections = _sections(stored, given.unusual)
    headline = summary.headline(stored)
    with replacing(path) as file:
        file.write(render("page.html", sections=sections, **headline).encode(errors="replace"))
    findings = headline["findings"]
    facts = {each.topic: each.value for each in findings} | {"Report": path.as_uri()}
    doubts = [f"{each.topic}: {each.value}. {each.words}" for each in findings if each.is_warning]
    return Outcome(str(path), facts, notes=(*headline["warnings"], *doubts))

"""The recent incidents of a watched plant, each with what its features read and what they should have read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ormf.monitoring.excerpts import excerpt
from ormf.monitoring.incidents import Status
from ormf.monitoring.marks import BAD, FINE
from ormf.monitoring.state import Detector
from ormf.pipeline.report.charts import date_axis
from ormf.pipeline.report.style import BLUE, INK, RED, Chart, head, plain
from ormf.pipeline.results.incidents import Entry, Log
from ormf.pipeline.sources.times import as_dates

_DRAWN_FEATURES = 3
_STATUS = {
    Status.OPEN: "going on",
    Status.ENDED: "over",
    Status.ADOPTED: "taken as usual",
    Status.RETURNED: "taken as usual, then undone",
    Status.RECURRING: "keeps coming back, and taken as usual",
}


def status(log: Log, entry: Entry) -> str:
    return _STATUS[entry.incident.status] + {BAD: ", marked bad", FINE: ", marked fine"}.get(
        log.verdict(entry), ""
    )


def draw(log: Log, entry: Entry, detector: Detector) -> Chart | None:
    """Draw the chief findings, if the detector still has their rows."""
    incident = entry.incident
    incident = replace(incident, findings=incident.findings[:_DRAWN_FEATURES])
    if not (found := excerpt(detector, incident)):
        return None
    rows, expected = found
    chart, x, span = Chart(2.1), rows.times, np.array([incident.start, incident.end])
    x, span = (as_dates(x), as_dates(span)) if log.is_dated else (x, span)
    panels = chart.grid(1, len(incident.findings))[0]
    for panel, name, values, wanted in zip(panels, entry.channels, rows.values.T, expected.T, strict=False):
        head(panel, plain(name))
        panel.axvspan(*span, color=RED, alpha=0.12, linewidth=1)
        panel.plot(x, wanted, color=BLUE, linewidth=1, label="Expected")
        panel.plot(x, values, color=INK, linewidth=1, label="Observed")
        if log.is_dated:
            date_axis(panel)
    panels[0].legend(frameon=False, fontsize=8)
    return chart

"""What an incident's channels read and should have read, to show it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ormf.learner.time.series import Series
from ormf.monitoring.incidents import Incident
from ormf.monitoring.model import CALENDAR, OTHERS
from ormf.monitoring.signs import EXPECTATIONS
from ormf.monitoring.state import Detector

_AROUND, _MOST_ROWS = 64, 1024


def excerpt(state: Detector, incident: Incident) -> tuple[Series, np.ndarray] | None:
    """Return the rows around it that the history has, and their expected values, both as (rows, findings).

    A forecast follows a fault, so the calendar stands in for it. An adopted change is held against the former model."""
    history, margin = state.history, max(_AROUND, (incident.last - incident.first) // 2)
    model = state.former.model if state.former and state.former.number == incident.number else state.model
    places = history.between(incident.first - margin, incident.last + margin)
    if not (
        model and incident.findings and places.start < places.stop and history.numbers[0] <= incident.first
    ):
        return None
    rows = history.rows[places][:: -(-(places.stop - places.start) // _MOST_ROWS)]
    rows = rows[np.argsort(rows.times, kind="stable")]
    channels, signs = np.array([(each.channel, each.sign) for each in incident.findings]).T
    kinds = np.where((EXPECTATIONS[signs] == OTHERS) & bool(len(model.factors.loadings)), OTHERS, CALENDAR)
    return replace(rows, values=rows.values[:, channels]), model.expected(rows)[:, kinds - CALENDAR, channels]

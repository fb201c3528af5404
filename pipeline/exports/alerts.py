"""A result's incidents as a table."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ormf.errors import OrmfError
from ormf.monitoring.marks import BAD, FINE
from ormf.pipeline.results.incidents import Log
from ormf.pipeline.results.stored import Stored


def alerts(stored: Stored) -> Iterator[dict[str, np.ndarray]]:
    if stored.record.kind != "matrix":
        raise OrmfError(f"{stored.place.label} keeps no incidents; export its events, if it is a video's.")
    log = Log.of(stored)
    entries, label = log.entries, "M8[us]" if log.is_dated else object
    yield {
        "incident": np.arange(len(entries)) + 1,
        "start": np.array([each.start for each in entries], label),
        "end": np.array([each.end for each in entries], label),
        "features": np.array(["; ".join(each.features) for each in entries], object),
        "severity": np.round([each.incident.severity for each in entries], 1),
        "status": np.array([each.incident.status.value for each in entries], object),
        "mark": np.array([{BAD: "bad", FINE: "fine"}.get(log.verdict(each), "") for each in entries], object),
        "text": np.array([each.text for each in entries], object),
    }

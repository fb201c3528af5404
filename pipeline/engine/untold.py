"""What a run has to tell waits in the store until it has been handed over. If it never is, the next run tells it."""

from __future__ import annotations

import json
from dataclasses import asdict, replace

from ormf.pipeline.events import Outcome
from ormf.pipeline.store.fields import News
from ormf.pipeline.store.places import STATES, Place

KEY = f"{STATES}/alerts.json"


def with_untold(outcome: Outcome, place: Place) -> Outcome:
    """Add what earlier runs have left, and leave all of it. Openings are alerts, and other news are notes.

    A run that died before its last commit has left the same news again, perhaps in other words."""
    left = json.loads(place.get(KEY) or "[]")
    news = [News(**each) for each in (*left, *outcome.figures["incidents"]) if isinstance(each, dict)]
    news = list({(each.incident, each.event): each for each in news}.values())
    others = list(dict.fromkeys([*(each for each in left if isinstance(each, str)), *outcome.alerts]))
    if others or news:
        place.put(KEY, json.dumps([*others, *map(asdict, news)]).encode())
    alerts = [*others, *(each.message for each in news if each.event == "opened")]
    # The alert of an incident that has come and gone says both.
    opened = {each.incident for each in news if each.event == "opened" and each.end}
    notes = [
        each.message
        for each in news
        if each.event != "opened" and not (each.event == "ended" and each.incident in opened)
    ]
    figures = outcome.figures | {"alerts": alerts, "incidents": list(map(asdict, news))}
    return replace(outcome, alerts=tuple(alerts), notes=(*notes, *outcome.notes), figures=figures)

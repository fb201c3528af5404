"""What a flow leaves in Prefect when its job ends: artifacts, a link to the report, and an alert."""

from __future__ import annotations

import os
import re
import tempfile
import zlib
from base64 import b64encode
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.artifacts import create_image_artifact, create_link_artifact, create_markdown_artifact
from prefect.context import FlowRunContext
from prefect.events import Event, Resource
from prefect.events.related import related_resources_from_run_context
from prefect.utilities.asyncutils import run_coro_as_sync

from ormf.errors import OrmfError
from ormf.flows.outages import check_server
from ormf.pipeline.catalog import TOOLS
from ormf.pipeline.events import Outcome
from ormf.pipeline.sources.files import redact
from ormf.pipeline.store.places import Folder, place_of

ALERT_EVENT = "ormf.run.unusual"
INCIDENT_EVENT = "ormf.incident."
ALERT_TAG = "unusual"
UNRECORDED = "The Prefect server did not answer, so it lacks this run's record; check it, or PREFECT_API_URL."


def as_text(text: str) -> str:
    """Users' labels and paths, with no meaning left in them for Markdown or HTML."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))


def summary_markdown(job: str, outcome: Outcome) -> str:
    rows = [f"| {as_text(label)} | {as_text(value)} |" for label, value in outcome.facts.items()]
    remarks = [f"- **Unusual:** {as_text(alert)}" for alert in outcome.alerts]
    remarks += [f"- {as_text(note)}" for note in outcome.notes]
    header = [f"| Result | {as_text(outcome.output)} |", "| --- | --- |"]
    return "\n".join([f"# ormf {job}", "", *remarks, "", *header, *rows])


def _write_report(outcome: Outcome) -> str:
    """Writes the report beside the store, unless nothing has changed. Returns its URL."""
    place, write = place_of(outcome.output), TOOLS["report"].function
    target = f"{place.url.removesuffix('.zarr')}.report.html"
    if outcome.figures.get("new_samples", 1) or not place.fs.exists(target):
        if isinstance(place, Folder):
            write(outcome.output, target)
        else:
            with tempfile.TemporaryDirectory() as folder:
                write(outcome.output, Path(folder, "report.html"))
                place.fs.pipe_file(target, Path(folder, "report.html").read_bytes())
    return Path(target).as_uri() if isinstance(place, Folder) else target


def with_report(outcome: Outcome) -> Outcome:
    if not outcome.is_store:
        return outcome
    try:
        return replace(outcome, facts=outcome.facts | {"Report": _write_report(outcome)})
    except (OrmfError, OSError) as error:  # the result itself is committed, so the run has not failed
        return replace(outcome, notes=(*outcome.notes, f"No report was written: {error}"))


def unrecorded(outcome: Outcome) -> Outcome:
    return outcome if UNRECORDED in outcome.notes else replace(outcome, notes=(*outcome.notes, UNRECORDED))


def artifact_key(output: Any, what: str) -> str:
    """Prefect lists the artifacts that have a key, with their history. Results of one name get different keys."""
    location = redact(str(output)).rstrip("/")
    if "://" not in location:
        location = str(Path(location).expanduser().resolve())
    words = re.findall("[a-z0-9]+", Path(location).stem.lower()[:40])
    return "-".join([*words, what, f"{zlib.crc32(os.fsencode(location)):08x}"[:6]])


def _picture_of_scores(output: str) -> str:
    """As a data URL, because a browser shows no local file in a page from a server."""
    from ormf.pipeline import open_result

    return "data:image/png;base64," + b64encode(open_result(output).plot_scores().encoded("png")).decode()


def _events(outcome: Outcome) -> list[Event]:
    """Return one for the run if it has alerts, and one for each thing that has happened to an incident."""
    output = outcome.output
    payloads = [
        (INCIDENT_EVENT + each["event"], each | {"message": f"{output}: {each['message']}"})
        for each in outcome.figures.get("incidents", ())
    ]
    if outcome.alerts:
        message = "\n".join([f"ormf found something unusual in {output}:", *outcome.alerts])
        payloads.append((ALERT_EVENT, outcome.figures | {"alerts": list(outcome.alerts), "message": message}))
    resource = Resource({"prefect.resource.id": f"ormf.result.{output}", "prefect.resource.name": output})
    return [Event(event=name, resource=resource, payload=payload) for name, payload in payloads]


async def _send(events: list[Event]) -> None:
    """`emit_event` only queues for a websocket, and so cannot tell whether the server has an event."""
    async with get_client() as client:
        related = await related_resources_from_run_context(client)
        body = [each.model_copy(update={"related": related}).model_dump(mode="json") for each in events]
        (await client.request("POST", "/events", json=body)).raise_for_status()


def announce(job: str, outcome: Outcome) -> None:
    """Raises one of `OUTAGES` unless the server has taken the events."""
    output = outcome.output
    check_server()
    if events := _events(outcome):
        run_coro_as_sync(_send(events))
    if outcome.alerts and (run := FlowRunContext.get()) and run.flow_run:
        get_client(sync_client=True).update_flow_run(run.flow_run.id, tags={*run.flow_run.tags, ALERT_TAG})
    create_markdown_artifact(summary_markdown(job, outcome), artifact_key(output, "summary"), "Summary")
    if outcome.is_store and (url := outcome.facts.get("Report")):
        create_link_artifact(
            url, "Open the report", artifact_key(output, "report"), "The result, in pictures"
        )
        if outcome.figures.get("new_samples"):
            with suppress(OrmfError, OSError):  # the report has the same picture
                create_image_artifact(
                    _picture_of_scores(output), artifact_key(output, "scores"), "Outlier scores"
                )

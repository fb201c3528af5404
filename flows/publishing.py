"""What a flow leaves in Prefect when its job ends: artifacts, a link to the report, and an alert."""

from __future__ import annotations

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.events import emit_event

from ormf.errors import OrmfError
from ormf.pipeline.catalog import TOOLS
from ormf.pipeline.events import Outcome
from ormf.pipeline.store.places import Folder, place_of

ALERT_EVENT = "ormf.run.unusual"


def as_text(text: str) -> str:
    """Users' labels and paths, with no meaning left in them for Markdown or HTML."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))


def summary_markdown(job: str, outcome: Outcome) -> str:
    rows = [f"| {as_text(label)} | {as_text(value)} |" for label, value in outcome.facts.items()]
    remarks = [f"- **Unusual:** {as_text(alert)}" for alert in outcome.alerts]
    remarks += [f"- {as_text(note)}" for note in outcome.notes]
    return "\n".join(
        [f"# ormf {job}", "", f"| Result | {as_text(outcome.output)} |", "| --- | --- |", *rows, "", *remarks]
    )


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


def publish(job: str, outcome: Outcome) -> Outcome:
    """Returns the outcome, with the report's address added."""
    if outcome.alerts:
        resource = {
            "prefect.resource.id": f"ormf.result.{outcome.output}",
            "prefect.resource.name": outcome.output,
        }
        emit_event(ALERT_EVENT, resource, payload=outcome.figures)
    if outcome.is_store:
        try:
            url = _write_report(outcome)
        except (OrmfError, OSError) as error:  # the result itself is committed, so the run has not failed
            outcome = replace(outcome, notes=(*outcome.notes, f"No report was written: {error}"))
        else:
            create_link_artifact(url, "Open the report", description="The result, in pictures")
            outcome = replace(outcome, facts=outcome.facts | {"Report": url})
    create_markdown_artifact(summary_markdown(job, outcome), description="Summary")
    return outcome

"""From format 1 to format 2. It adds files and changes none, so it is one commit like any other."""

from __future__ import annotations

from ormf.pipeline.store.places import Place
from ormf.pipeline.store.publishing import publish
from ormf.pipeline.store.record import FORMAT_VERSION, Record


def migrate(place: Place, record: Record) -> None:
    if record.format_version == FORMAT_VERSION:
        return
    record.format_version = FORMAT_VERSION
    publish(place, record)

"""Text tables, plain or compressed."""

from __future__ import annotations

from contextlib import ExitStack

from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.text.blocks import TextFile
from ormf.pipeline.sources.text.table import TextTable


def open_table(file: File, request: Request, resources: ExitStack) -> TextTable:
    return TextTable(file, TextFile(file, resources), request)

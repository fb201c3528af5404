"""Tables of node pairs with a number each."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ormf.pipeline.spreadsheet import as_text
from ormf.pipeline.store.atomic import replacing

_ROWS = 1 << 14


@dataclass(frozen=True)
class PairTable:
    column: str
    number_format: str
    number_pattern: str

    def is_ours(self, head: bytes) -> bool:
        """A user's own edge list may well have this header, so the numbers must have our format too."""
        rows = list(
            csv.reader(io.StringIO(head[: head.rfind(b"\n") + 1].decode(errors="replace"), newline=""))
        )
        if not rows or rows[0] != ["source", "target", self.column] or not head.startswith(b"source,"):
            return False
        return all(len(row) == 3 and re.fullmatch(self.number_pattern, row[2]) for row in rows[1:])

    def write(self, path: Path, labels: list[str], pairs: np.ndarray, numbers: np.ndarray) -> None:
        cells = [_cell(label) for label in labels]
        with replacing(path) as file:
            file.write(f"source,target,{self.column}\n".encode())
            for start in range(0, len(pairs), _ROWS):
                rows = zip(
                    pairs[start : start + _ROWS].tolist(),
                    numbers[start : start + _ROWS].tolist(),
                    strict=True,
                )
                lines = (f"{cells[a]},{cells[b]},{number:{self.number_format}}\n" for (a, b), number in rows)
                file.write("".join(lines).encode())


def _cell(label: str) -> str:
    """`csv.writer` would leave a carriage return bare, and what follows it could run as a formula."""
    text = as_text(label)
    return '"' + text.replace('"', '""') + '"' if re.search(r'^[#%]|[",;\t\r\n]', text) else text


EDGES = PairTable("weight", ".7f", r"\d\.\d{7}")
SCORES = PairTable("score", ".7e", r"\d\.\d{7}e[+-]\d\d")

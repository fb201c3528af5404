"""Tables of node pairs with a number each."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ormf.pipeline.output_files import replacing
from ormf.pipeline.spreadsheet import as_text

_ROWS = 1 << 16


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
        cells = np.array([as_text(label) for label in labels], object)
        with replacing(path) as file:
            file.write(f"source,target,{self.column}\n".encode())
            for start in range(0, len(pairs), _ROWS):
                rows, text = slice(start, start + _ROWS), io.StringIO()
                written = (format(number, self.number_format) for number in numbers[rows].tolist())
                csv.writer(text, lineterminator="\n").writerows(
                    zip(*cells[pairs[rows].T], written, strict=True)
                )
                file.write(text.getvalue().encode())


EDGES = PairTable("weight", ".7f", r"\d\.\d{7}")
SCORES = PairTable("score", ".7e", r"\d\.\d{7}e[+-]\d\d")

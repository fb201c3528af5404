"""Tables of pairs or triples of nodes, with a number each."""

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
_ENDS = {2: ("source", "target"), 3: ("node_a", "node_b", "node_c")}


@dataclass(frozen=True)
class NodeTable:
    """Each row has some nodes, a number, and perhaps a word."""

    headers: str
    """A pattern for those that it may have."""
    number_format: str
    number_pattern: str

    def is_ours(self, head: bytes) -> bool:
        """A user's own edge list may well have this header, so the numbers must have our format too."""
        text = head[: head.rfind(b"\n") + 1].decode(errors="replace")
        if not (found := re.match(self.headers + "\r?\n", text)):
            return False
        header, *rows = csv.reader(io.StringIO(text, newline=""))
        at = header.index(found["number"])
        return all(len(row) == len(header) and re.fullmatch(self.number_pattern, row[at]) for row in rows)

    def write(self, path: Path, labels: list[str], nodes: np.ndarray, **columns: np.ndarray) -> None:
        """`nodes` (row, 2 or 3) are positions in `labels`. The first of the `columns` has the numbers."""
        cells = np.array([_cell(label) for label in labels], object)
        (numbers, *words), ends = columns.values(), _ENDS[nodes.shape[1]]
        line = ",".join(["%s"] * len(ends) + [self.number_format] + ["%s"] * len(words)) + "\n"
        with replacing(path) as file:
            file.write(",".join([*ends, *columns]).encode() + b"\n")
            for rows in (slice(start, start + _ROWS) for start in range(0, len(nodes), _ROWS)):
                parts = (*cells[nodes[rows].T], numbers[rows], *(each[rows] for each in words))
                file.write(
                    "".join(map(line.__mod__, zip(*(each.tolist() for each in parts), strict=True))).encode()
                )


def _cell(label: str) -> str:
    """`csv.writer` would leave a carriage return bare, and what follows it could run as a formula."""
    text = as_text(label)
    return '"' + text.replace('"', '""') + '"' if re.search(r'^[#%]|[",;\t\r\n]', text) else text


EDGES = NodeTable("source,target,(?P<number>weight)", "%.7f", r"\d\.\d{7}")
SCORES = NodeTable(
    "(source,target|node_a,node_b,node_c),(?P<number>score)(,verdict)?", "%.7e", r"\d\.\d{7}e[+-]\d+"
)

"""Lists of node pairs as people save them: any common separator, comments, titles, a header, more columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product, starmap
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.text.blocks import SEPARATORS, Rows, TextFile

_SAMPLE_LINES, _BLOCK_BYTES = 1000, 1 << 19
_NUMBER = r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?"
_AFFIX = r"(node|vertex)?_?{}_?(node|vertex)?_?(id|name)?"
_SOURCE = re.compile(_AFFIX.format("(source|src|from|origin|sender|start|head)"))
_TARGET = re.compile(_AFFIX.format("(target|tgt|dst|dest|destination|to|receiver|recipient|end|tail)"))
_NUMBERED = re.compile(r"(\D+?)_?[1a](_?id)?,\1_?[2b](_?id)?|u,v|i,j")  # node1,node2 or gene_a,gene_b
_GROUP = re.compile(r"(group|hyper_?edge|simplex)_?(id|name)?")
_MEMBER = re.compile(r"(node|vertex|member)_?(id|name)?")

Cells = Callable[[Sequence[int]], Any]
"""Of some rows: these cells of each in turn, as an Arrow array."""


@dataclass
class Columns:
    """A table of nodes, before its rows are read."""

    header: list[str] | None
    width: int
    ends: list[int]
    """The columns that hold the nodes; or the group and the node."""
    blocks: Iterator[Cells]

    @property
    def is_grouped(self) -> bool:
        return bool(
            self.header
            and _GROUP.fullmatch(_plain(self.header[self.ends[0]]))
            and _MEMBER.fullmatch(_plain(self.header[self.ends[1]]))
        )


def _plain(name: str) -> str:
    return re.sub(r"[\s.-]+", "_", name.lstrip("# ").lower())


def are_numbers(cells: Iterable[str]) -> bool:
    return all(re.fullmatch(_NUMBER, cell) for cell in cells)


def _dialect(lines: list[str]) -> tuple[str, str]:
    """The separator, and a pattern for comments. Among names, a row may also begin with #tag or %CD4."""
    later = [line.strip() for line in lines[len(lines) // 2 :] if not re.match(r"\s*($|[#%]\W)", line)]
    # A comma that is quoted, a decimal one, or one in networkx's {'weight': 1, ...} separates nothing.
    bare = [re.sub(r'"[^"]*"|(?<=\S )\{.*|(?<=\d )\d+ [\d,]+$', "x", line) for line in later]
    counts = {each: sum(each in line for line in bare) for each in SEPARATORS}
    separator = next(each for each in SEPARATORS if counts[each] >= 0.8 * max(counts.values()))
    plain = [
        row[:2] for _, row in Rows("\n".join(later), separator) if row[1:] and row[0][:1] not in ("#", "%")
    ]
    has_tags = separator != " " or any(re.fullmatch(r"\S+\s+#\w\S*\s*", line) for line in lines)
    has_tags &= not (plain and all(map(are_numbers, plain)))
    return separator, r"(?m)^[ \t]*[#%]" + rf"(?![^\W_].*[{separator}])" * has_tags + ".*"


def _columns(
    rows: list[tuple[int, list[str]]], separator: str
) -> tuple[int, list[int], int, list[str] | None]:
    """The number of columns, which two hold the nodes, the number of lines above the data, and any header."""
    rows = [(line, row[: max(at + 1 for at, cell in enumerate(row) if cell)]) for line, row in rows]
    body = [row for _, row in rows[len(rows) // 2 :] if len(row) > 1] or [["1", "2"]]
    width, margin = mode(map(len, body)), min(next(at for at, cell in enumerate(row) if cell) for row in body)
    for roles, (line, row) in product([(_SOURCE, _TARGET), (_GROUP, _MEMBER)], rows[:20]):
        found = [[at for at, name in enumerate(row) if role.fullmatch(_plain(name))] for role in roles]
        if all(found):
            return max(width, len(row)), [found[0][0], found[1][0]], line, row
    is_numeric, above, header = all(are_numbers(row[margin : margin + 2]) for row in body), 0, None
    for number, (line, row) in enumerate(rows[:-1]):
        ends = row[margin : margin + 2]
        is_sentence = (
            separator == " " and len(row) != width and not are_numbers(ends) and "{" not in "".join(row)
        )
        is_title = (
            len(ends) < 2 or is_sentence or (is_numeric and not any(are_numbers([end]) for end in ends))
        )
        if is_title or _is_header(row, [later for _, later in rows[number + 1 :]], margin):
            above, header = line, row if len(row) == width else None
        if not is_title:
            break
    margin += bool(header and not header[margin] and width > margin + 2)  # the unnamed index of pandas and R
    return width, [margin, margin + 1], above, header


def _is_header(row: list[str], later: list[list[str]], margin: int) -> bool:
    """Whether a row names columns whose labels are text too."""
    ends, labels = row[margin : margin + 2], {cell for other in later for cell in other[margin : margin + 2]}
    if labels & set(ends):
        return False
    for at in range(margin + 2, len(row)):
        is_named = row[at] and not are_numbers([row[at]])
        if not row[margin] or (is_named and are_numbers("".join(other[at : at + 1]) for other in later)):
            return True
    numbered = _NUMBERED.fullmatch(",".join(ends).lower().replace(" ", "_"))
    like_it = re.escape(numbered[1]) + r".?(\d+|.)" if numbered and numbered[1] else "[a-z]"
    return bool(numbered) and not any(re.fullmatch(like_it, label, re.IGNORECASE) for label in labels)


def _with_more_ends(ends: list[int], n_ends: int) -> list[int]:
    return [*ends, *range(max(ends) + 1, max(ends) + n_ends - 1)]


def _cells(batch: pa.RecordBatch, positions: Sequence[int]) -> Any:
    if len(positions) == 1:  # a time keeps its type
        return batch[positions[0]]
    cells = pa.concat_arrays([batch[at].cast(pa.string()) for at in positions])
    return cells.take(np.arange(len(cells)).reshape(len(positions), -1).T.ravel())


def parquet_columns(file: File, resources: ExitStack, n_ends: int) -> Columns:
    parquet = ParquetFile(resources.enter_context(file.open()))
    header = parquet.schema_arrow.names
    ends = _with_more_ends(_columns([(1, header)], ",")[1], n_ends)
    if max(ends) >= len(header):
        raise OrmfError(f"{file.label} has too few columns; give {n_ends} nodes in each row")
    return Columns(header, len(header), ends, (partial(_cells, batch) for batch in parquet.iter_batches()))


def text_columns(file: File, resources: ExitStack, n_ends: int, is_live: bool) -> Columns:
    """If the file `is_live`, a last line that has no end yet is left for later."""

    def rows_of(text: str, above: int = 0) -> Rows:
        return Rows(re.sub(comment, "", text) if "#" in text or "%" in text else text, separator, above)

    def is_edge(line: int, row: list[str]) -> bool:
        if len(row) <= max(columns) or not all(row[at] for at in columns):
            shown = separator.join(row)[:40]
            raise OrmfError(
                f"Line {line} of {name} ({shown!r}) does not hold {n_ends} nodes; complete it or remove it"
            )
        # What follows the two nodes may be a weight, a comment or networkx's attributes.
        if any(row[width:]) and not re.fullmatch(rf"[#%{{].*|{_NUMBER}", " ".join(row[n_ends:]).strip()):
            raise OrmfError(
                f"Line {line} of {name} has {len(row)} cells where others have {width}; "
                "give one pair on each line, with quotes around labels that hold the separator"
            )
        return row[:width] != header

    def cells_of(block: str, above: int) -> Cells:
        rows = rows_of(block, above)
        is_odd = rows.matching(columns, f"^({re.escape(header[columns[0]])})?$" if header else "^$")
        is_odd |= rows.matching([width], ".") | (rows.widths > width + 1)
        rows.sift(first_line, is_odd, is_edge, name)
        return rows.columns

    name, text = file.label, TextFile(file, resources)
    separator, comment = _dialect(sample := text.first_lines(_SAMPLE_LINES))
    width, columns, first_line, header = _columns(list(rows_of("\n".join(sample))), separator)
    columns = _with_more_ends(columns, n_ends)
    blocks = (each[:2] for each in text.blocks(_BLOCK_BYTES) if each[0].endswith("\n") or not is_live)
    return Columns(header, width, columns, starmap(cells_of, blocks))

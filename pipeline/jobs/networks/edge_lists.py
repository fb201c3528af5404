"""Lists of node pairs as people save them: any common separator, comments, titles, a header, more columns."""

from __future__ import annotations

import csv
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.text import blocks

_SAMPLE_LINES = 1000
_BLOCK_BYTES = 1 << 19
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_AFFIX = r"(node|vertex)?_?{}_?(node|vertex)?_?(id|name)?"
_SOURCE = re.compile(_AFFIX.format("(source|src|from|origin|sender|start|head)"))
_TARGET = re.compile(_AFFIX.format("(target|tgt|dst|dest|destination|to|receiver|recipient|end|tail)"))
_NUMBERED = re.compile(r"(\D+?)_?[1a](_?id)?,\1_?[2b](_?id)?|u,v|i,j")  # node1,node2 or gene_a,gene_b


@dataclass
class EdgeList:
    labels: list[str]
    pairs: np.ndarray
    """Positions in `labels`, with a row for each row of the file."""
    notes: list[str] = field(default_factory=list)
    has_more_columns: bool = False


@dataclass(frozen=True)
class _Layout:
    separator: str
    width: int
    hashtags: bool
    """Whether a row that starts with #word or %word is data."""
    first_line: int = 0
    """The number of lines above the data."""
    columns: tuple[int, int] = (0, 1)
    header: list[str] | None = None


def read_edge_list(file: File, check_size: Callable[[int, int], None]) -> EdgeList:
    """`check_size` is told the numbers of labels and of rows as they grow, and may refuse."""
    with ExitStack() as resources:
        text = blocks.TextFile(file, resources)
        return _read(text, _work_out(text.first_lines(_SAMPLE_LINES, 2, _BLOCK_BYTES)), check_size)


def _rows(lines: Iterable[str], separator: str, hashtags: bool) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is neither blank nor a comment."""

    def blank_if_comment(line: str) -> str:
        start = line.lstrip()[:2]
        is_data = not start.startswith(("#", "%")) or (hashtags and start[1:].isalnum() and separator in line)
        return line if is_data else "\n"

    for above, row in blocks.split(map(blank_if_comment, lines), separator):
        cells = [cell.strip() for cell in row]
        while not cells[-1]:
            cells.pop()
        yield above + 1, cells


def _are_numbers(cells: Iterable[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _fit(lines: list[str], separator: str) -> float:
    """The share of the later rows that `separator` cuts into two or more cells."""
    try:
        rows = [row for _, row in _rows(lines, separator, hashtags=True)]
    except csv.Error:
        return 0.0
    rows = rows[len(rows) // 2 :]
    # A decimal comma, or networkx's {'weight': 1, ...}, cuts a row that is really cut by spaces.
    return sum(len(row) > 1 and not re.match(r"\d+ \d+ |\S+ \S+ \{", row[0]) for row in rows) / max(
        len(rows), 1
    )


def _named_columns(row: list[str]) -> tuple[int, int] | None:
    names = [re.sub(r"[\s.-]+", "_", cell.lstrip("# ").lower()) for cell in row]
    found = [[at for at, name in enumerate(names) if role.fullmatch(name)] for role in (_SOURCE, _TARGET)]
    return (found[0][0], found[1][0]) if all(found) else None


def _work_out(lines: list[str]) -> _Layout:
    fits = {separator: _fit(lines, separator) for separator in blocks.SEPARATORS}
    separator = next(each for each in blocks.SEPARATORS if fits[each] >= 0.8 * max(fits.values()))
    plain = [row for _, row in _rows(lines, separator, hashtags=False) if len(row) > 1]
    numeric = bool(plain) and all(_are_numbers(row[:2]) for row in plain[len(plain) // 2 :])
    hashtags = not numeric and (
        separator != " " or any(re.search(r"^\S+\s+#\w\S*\s*$", line) for line in lines)
    )
    rows = list(_rows(lines, separator, hashtags))
    body = [row for _, row in rows[len(rows) // 2 :] if len(row) > 1]
    if not body:
        return _Layout(separator, 2, hashtags)
    width = Counter(map(len, body)).most_common(1)[0][0]
    for number, row in rows[:20]:
        if columns := _named_columns(row):
            return _Layout(separator, max(width, len(row)), hashtags, number, columns, row)

    margin = min(next(at for at, cell in enumerate(row) if cell) for row in body)
    numeric = all(_are_numbers(row[margin : margin + 2]) for row in body)
    titles = 0
    for _, row in rows[:-1]:
        ends = row[margin : margin + 2]
        cut_at_spaces = (
            separator == " " and len(row) != width and not _are_numbers(ends) and "{" not in row[-1]
        )
        if not (len(ends) < 2 or cut_at_spaces or (numeric and not any(map(_NUMBER.fullmatch, ends)))):
            break
        titles += 1
    first, later = rows[titles][1], [row for _, row in rows[titles + 1 :]]
    if _is_header(first, later, margin):
        titles += 1
    header = rows[titles - 1][1] if titles and len(rows[titles - 1][1]) == width else None
    if header and not header[margin] and width > margin + 2:
        margin += 1  # the unnamed index that pandas and R write
    return _Layout(
        separator, width, hashtags, rows[titles - 1][0] if titles else 0, (margin, margin + 1), header
    )


def _is_header(row: list[str], later: list[list[str]], margin: int) -> bool:
    """Whether a row names columns whose labels are text too."""
    ends = row[margin : margin + 2]
    labels = {cell for other in later for cell in other[margin : margin + 2]}
    if not later or labels & set(ends):
        return False
    if len(row) > margin + 2 and not row[margin]:
        return True
    for at in range(margin + 2, len(row)):
        if (
            row[at]
            and not _NUMBER.fullmatch(row[at])
            and _are_numbers("".join(other[at : at + 1]) for other in later)
        ):
            return True
    numbered = _NUMBERED.fullmatch(",".join(ends).lower().replace(" ", "_"))
    if not numbered:
        return False
    like_it = re.compile(re.escape(numbered[1]) + r".?(\d+|.)" if numbered[1] else "[a-z]", re.IGNORECASE)
    return not any(map(like_it.fullmatch, labels))


def _ends(data: bytes, above: int, layout: _Layout, name: str) -> pa.Array:
    """The two nodes of each row of a block, one after the other. `above` lines come before it."""
    body = blocks.without_first(data, layout.first_line - above)
    table = blocks.columns(body, layout.separator, [pa.string()] * layout.width)
    if table is not None and not re.search(
        rb"(^|[\r\n])\s*[#%]", body if b"#" in body or b"%" in body else b""
    ):
        both = pa.concat_arrays([table.column(at).combine_chunks() for at in layout.columns])
        ends = pc.utf8_trim_whitespace(both).take(np.arange(len(both)).reshape(2, -1).T.ravel())
        odd = ["", layout.header[layout.columns[0]] if layout.header else ""]
        if not pc.any(pc.is_in(ends, pa.array(odd))).as_py():
            return ends
    found = []
    for number, row in _rows(blocks.lines(data), layout.separator, layout.hashtags):
        if (line := above + number) <= layout.first_line or row == layout.header:
            continue
        if len(row) <= max(layout.columns) or not all(row[at] for at in layout.columns):
            shown = layout.separator.join(row)[:40]
            raise OrmfError(
                f"Line {line} of {name} ({shown!r}) does not hold two nodes; complete it or remove it"
            )
        if len(row) > layout.width and not _is_trailing(row):
            raise OrmfError(
                f"Line {line} of {name} has {len(row)} cells where others have {layout.width}; "
                "give one pair on each line, with quotes around labels that hold the separator"
            )
        found += [row[at] for at in layout.columns]
    return pa.array(found, pa.string())


def _read(text: blocks.TextFile, layout: _Layout, check_size: Callable[[int, int], None]) -> EdgeList:
    numbers: dict[str, int] = {}
    ends, above, name = array("i"), 0, text.label
    for start, stop in text.blocks(_BLOCK_BYTES):
        data = text.read(start, stop)
        nodes = pc.dictionary_encode(_ends(data, above, layout, name))
        known = [numbers.setdefault(label, len(numbers)) for label in nodes.dictionary.to_pylist()]
        ends.frombytes(np.array(known, np.intc)[np.asarray(nodes.indices)].tobytes())
        above += blocks.count_lines(data)
        check_size(len(numbers), len(ends) // 2)
    pairs = np.frombuffer(ends, np.intc).reshape(-1, 2)
    found = EdgeList(list(numbers), pairs, [], layout.width > max(layout.columns) + 1)
    if layout.width > 3 and len(ends) // 2 == layout.width and _are_numbers(numbers) and len(numbers) <= 2:
        raise OrmfError(f"{name} looks like an adjacency matrix; save it as a list of edges, .mtx or .mat")
    alone = len(ends) > 2 and not layout.header and found.pairs[1:].min() > 1
    if alone and not _are_numbers(found.labels[:2]):
        found.notes.append(
            f"The first row of {name} is taken as two nodes; if it is a header, write it as source,target"
        )
    return found


def _is_trailing(row: list[str]) -> bool:
    """Whether what follows the two nodes is a weight, a comment or networkx's attributes."""
    return row[2].startswith(("#", "%", "{")) or (len(row) == 3 and _are_numbers(row[2:]))

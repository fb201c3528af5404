"""Lists of node pairs as people save them: any common separator, comments, titles, a header, more columns."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import mode

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.text.blocks import SEPARATORS, Rows, TextFile

_SAMPLE_LINES, _BLOCK_BYTES = 1000, 1 << 19
_NUMBER = r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?"
_AFFIX = r"(node|vertex)?_?{}_?(node|vertex)?_?(id|name)?"
_SOURCE = re.compile(_AFFIX.format("(source|src|from|origin|sender|start|head)"))
_TARGET = re.compile(_AFFIX.format("(target|tgt|dst|dest|destination|to|receiver|recipient|end|tail)"))
_NUMBERED = re.compile(r"(\D+?)_?[1a](_?id)?,\1_?[2b](_?id)?|u,v|i,j")  # node1,node2 or gene_a,gene_b


@dataclass
class EdgeList:
    labels: list[str]
    pairs: np.ndarray
    """Positions in `labels`, with a row for each row of the file."""
    notes: list[str]
    has_more_columns: bool


def _are_numbers(cells: Iterable[str]) -> bool:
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
    has_tags &= not (plain and all(map(_are_numbers, plain)))
    return separator, r"(?m)^[ \t]*[#%]" + rf"(?![^\W_].*[{separator}])" * has_tags + ".*"


def _columns(
    rows: list[tuple[int, list[str]]], separator: str
) -> tuple[int, list[int], int, list[str] | None]:
    """The number of columns, which two hold the nodes, the number of lines above the data, and any header."""
    rows = [(line, row[: max(at + 1 for at, cell in enumerate(row) if cell)]) for line, row in rows]
    body = [row for _, row in rows[len(rows) // 2 :] if len(row) > 1] or [["1", "2"]]
    width, margin = mode(map(len, body)), min(next(at for at, cell in enumerate(row) if cell) for row in body)
    for line, row in rows[:20]:
        names = [re.sub(r"[\s.-]+", "_", cell.lstrip("# ").lower()) for cell in row]
        found = [[at for at, name in enumerate(names) if role.fullmatch(name)] for role in (_SOURCE, _TARGET)]
        if all(found):
            return max(width, len(row)), [found[0][0], found[1][0]], line, row
    is_numeric, above, header = all(_are_numbers(row[margin : margin + 2]) for row in body), 0, None
    for number, (line, row) in enumerate(rows[:-1]):
        ends = row[margin : margin + 2]
        is_sentence = (
            separator == " " and len(row) != width and not _are_numbers(ends) and "{" not in "".join(row)
        )
        is_title = (
            len(ends) < 2 or is_sentence or (is_numeric and not any(_are_numbers([end]) for end in ends))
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
        is_named = row[at] and not _are_numbers([row[at]])
        if not row[margin] or (is_named and _are_numbers("".join(other[at : at + 1]) for other in later)):
            return True
    numbered = _NUMBERED.fullmatch(",".join(ends).lower().replace(" ", "_"))
    like_it = re.escape(numbered[1]) + r".?(\d+|.)" if numbered and numbered[1] else "[a-z]"
    return bool(numbered) and not any(re.fullmatch(like_it, label, re.IGNORECASE) for label in labels)


def read_edge_list(file: File, check_size: Callable[[int, int], None]) -> EdgeList:
    """`check_size` is told the numbers of labels and of rows as they grow, and may refuse."""

    def rows_of(text: str, above: int = 0) -> Rows:
        return Rows(re.sub(comment, "", text) if "#" in text or "%" in text else text, separator, above)

    def is_edge(line: int, row: list[str]) -> bool:
        if len(row) <= max(columns) or not all(row[at] for at in columns):
            shown = separator.join(row)[:40]
            raise OrmfError(
                f"Line {line} of {name} ({shown!r}) does not hold two nodes; complete it or remove it"
            )
        # What follows the two nodes may be a weight, a comment or networkx's attributes.
        if any(row[width:]) and not re.fullmatch(rf"[#%{{].*|{_NUMBER}", " ".join(row[2:]).strip()):
            raise OrmfError(
                f"Line {line} of {name} has {len(row)} cells where others have {width}; "
                "give one pair on each line, with quotes around labels that hold the separator"
            )
        return row[:width] != header

    name, ends, numbers = file.label, array("i"), dict[str, int]()
    with ExitStack() as resources:
        text = TextFile(file, resources)
        separator, comment = _dialect(sample := text.first_lines(_SAMPLE_LINES))
        width, columns, first_line, header = _columns(list(rows_of("\n".join(sample))), separator)
        for block, above, _, _ in text.blocks(_BLOCK_BYTES):
            rows = rows_of(block, above)
            is_odd = rows.matching(columns, f"^({re.escape(header[columns[0]])})?$" if header else "^$")
            is_odd |= rows.matching([width], ".") | (rows.widths > width + 1)
            rows.sift(first_line, is_odd, is_edge, name)
            nodes = rows.columns(columns).dictionary_encode()
            known = [numbers.setdefault(label, len(numbers)) for label in nodes.dictionary.to_pylist()]
            ends.frombytes(np.array(known, np.intc)[np.asarray(nodes.indices)].tobytes())
            check_size(len(numbers), len(ends) // 2)
    labels, pairs = list(numbers), np.frombuffer(ends, np.intc).reshape(-1, 2)
    if len(pairs) == width > 3 and len(labels) <= 2 and _are_numbers(labels):
        raise OrmfError(f"{name} looks like an adjacency matrix; save it as a list of edges, .mtx or .mat")
    is_doubtful = len(pairs) > 1 and not header and pairs[1:].min() > 1 and not _are_numbers(labels[:2])
    note = f"The first row of {name} is taken as two nodes; if it is a header, write it as source,target"
    return EdgeList(labels, pairs, [note] if is_doubtful else [], width > max(columns) + 1)

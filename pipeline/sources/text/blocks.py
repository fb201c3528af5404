"""A text file as blocks of whole lines, and a block as rows of cells."""

from __future__ import annotations

import codecs
import csv
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.compression import compr
from fsspec.utils import infer_compression

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import File, UnreadableError

SEPARATORS = "\t;,| "
_READ_BYTES, _LONGEST_LINE, _MOST_LINES_IN_CELL = 1 << 16, 1 << 25, 100


class TextFile:
    """Any range of the text can be read. What is packed is unpacked to a temporary file, as far as needed."""

    def __init__(self, file: File, resources: ExitStack, pieces: Iterator[bytes] | None = None) -> None:
        """`pieces` is the text, for a file that holds its table in another form."""
        self.label, self._lock = file.label, threading.Lock()
        self._handle: IO[bytes] = resources.enter_context(file.open())
        self._size = file.n_bytes  # what is appended from now on is for a later run
        if pieces is None:
            handle, packing = self._handle, infer_compression(file.name.lower())
            handle = resources.enter_context(compr[packing](handle, mode="rb")) if packing else handle
            is_wide = handle.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            handle.seek(0)
            pieces = iter(partial(handle.read, _READ_BYTES), b"") if packing or is_wide else None
            pieces = map(str.encode, codecs.iterdecode(pieces, "utf-16")) if pieces and is_wide else pieces
        self._pieces = pieces
        if pieces:
            self._handle, self._size = resources.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115

    def _stored(self, start: int, stop: int) -> bytes:
        with self._lock:
            while self._pieces and self._size < stop and (piece := next(self._pieces, b"")):
                self._handle.seek(self._size)
                self._size += self._handle.write(piece)
            self._handle.seek(start)
            return self._handle.read(max(0, min(stop, self._size) - start))

    def read(self, start: int, stop: int) -> str:
        """The text of the bytes `start:stop`, with line feeds for line ends."""
        data = self._stored(start, stop)
        if len(data) < stop - start:
            raise OrmfError(f"{self.label} got shorter while it was read; run again")
        if b"\0" in data:
            raise UnreadableError(f"{self.label} is damaged, or is not text; save it as CSV UTF-8")
        if b"\r" in data and b"\r" in (data := data.replace(b"\r\n", b"\n")):  # it stays in a quoted cell
            data = re.sub(rb'((?<![^\s;,|])(?:"[^"]*")+)|\r', lambda found: found[1] or b"\n", data)
        if data.isascii():
            return data.decode()
        from bs4.dammit import UnicodeDammit

        return (UnicodeDammit(data, ["utf-8", "windows-1252"]).unicode_markup or "").replace("\ufeff", "")

    def blocks(self, block_bytes: int) -> Iterator[tuple[str, int, int, int]]:
        """Each block's text, the lines above it, and its range. A last line with no end is a block of its own."""
        start, size, above = 0, block_bytes, 0
        while data := self._stored(start, start + size):
            if length := _whole_lines(data, is_last=len(data) < size):
                yield (text := self.read(start, start + length)), above, start, start + length
                above += count_lines(text.encode())
            elif size > _LONGEST_LINE:
                raise OrmfError(f"A line of {self.label} is over 32 MB; save it as .npy or zarr")
            start, size = start + length, block_bytes if length else 2 * size

    def first_lines(self, most: int) -> list[str]:
        """As few as a dozen if they are long. Among several, a last one that may be cut short is left out."""
        found: list[str] = []
        for text, _, _, stop in self.blocks(_READ_BYTES):
            found += text.removesuffix("\n").split("\n") if text.endswith("\n") or len(found) < 3 else []
            if len(found) >= (most if stop < 4 * _READ_BYTES else 12):
                break
        return found[:most]


def count_lines(data: bytes) -> int:
    """Python's own count is slower, and holds the GIL."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _whole_lines(data: bytes, is_last: bool) -> int:
    """The length up to the last line end that is not inside quotes."""
    ending = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(ending, 0, len(data) - (ending == b"\r" and not is_last)) + 1
    quotes = 0 if is_last or b'"' not in data else data.count(b'"', 0, end)
    for _ in range(_MOST_LINES_IN_CELL):
        if not quotes % 2:
            return end or len(data) * is_last
        before = data.rfind(ending, 0, end - 1) + 1
        quotes, end = quotes - data.count(b'"', before, end), before
    return last  # a quote that opens nothing, as in 5"


def matching(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


class Rows:
    """Rows of any length, as lists of text. Arrow's CSV reader is as fast, but takes no ragged rows."""

    def __init__(self, text: str, separator: str, above: int = 0) -> None:
        lines, cell = [*text.split("\n"), ""], rf'( *"[^"{separator}]+" *|[^"{separator}]*)'
        if separator == " ":
            lines = [" ".join(line.split()) for line in lines]
        plain, self.unclosed = pa.array(lines, pa.string()), 0
        if '"' not in text or matching(plain, f"^{cell}([{separator}]{cell})*$").all():
            plain = pc.replace_substring(plain, '"', "") if '"' in text else plain
            rows, self.lines = pc.split_pattern(plain, separator), above + 1 + np.arange(len(lines))
        else:  # quotes hide a separator, a line end or another quote
            ended, cells, starts = (f"{line}\n" for line in lines), [], [0]
            reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
            with suppress(csv.Error):  # a cell of enormous length, as after a quote that is never closed
                for row in reader:
                    cells.append(row)
                    starts.append(reader.line_num)
            rows, self.lines = pa.array(cells, pa.list_(pa.string())), above + 1 + np.array(starts[:-1], int)
            if starts[-1] < len(lines) or cells[-1]:  # the blank line at the end was not reached as a row
                self.unclosed = above + 1 + starts[-1 if starts[-1] < len(lines) else -2]
        self._cells = (pc.ascii_trim_whitespace if text.isascii() else pc.utf8_trim_whitespace)(rows.values)
        self._starts, self.widths = np.asarray(rows.offsets)[:-1], np.diff(rows.offsets)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Those that are not blank, each after the number of its line."""
        return ((int(line), row) for at, line in enumerate(self.lines) if any(row := self[at]))

    def __getitem__(self, at: int) -> list[str]:
        return list(self._cells.slice(self._starts[at], self.widths[at]).to_pylist())

    def columns(self, positions: Sequence[int]) -> Any:
        """These cells of each row in turn. Those past a row's end are empty."""
        places = self._starts[:, None] + np.array(positions, np.int32)
        is_past = places >= (self._starts + self.widths)[:, None]
        return self._cells.take(pa.array(places.ravel(), mask=is_past.ravel())).fill_null("")

    def matching(self, positions: Sequence[int], pattern: str) -> np.ndarray:
        """Which rows have the pattern in one of these cells."""
        found = matching(self.columns(positions), pattern)
        return np.asarray(found.reshape(len(self.lines), len(positions)).any(axis=1))

    def sift(
        self, above: int, is_odd: np.ndarray, is_data: Callable[[int, list[str]], bool], label: str
    ) -> None:
        """Keep the rows below line `above`, but of the odd ones only those that pass a closer look."""
        if self.unclosed:
            raise UnreadableError(
                f"Line {self.unclosed} of {label} opens a quote that is never closed; correct it"
            )
        kept = self.lines > above
        for at in np.flatnonzero(is_odd & kept).tolist():
            kept[at] = any(row := self[at]) and is_data(int(self.lines[at]), row)
        self.lines, self._starts, self.widths = self.lines[kept], self._starts[kept], self.widths[kept]

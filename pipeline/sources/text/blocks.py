"""A text file as blocks of whole lines, and their cells."""

from __future__ import annotations

import codecs
import csv
import io
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from fsspec.compression import compr
from fsspec.utils import infer_compression

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import File, UnreadableError

SEPARATORS = "\t;,| "
_READ_BYTES = 1 << 16
_LONGEST_LINE = 1 << 25
_MOST_LINES_IN_CELL = 100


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

    def read(self, start: int, stop: int) -> bytes:
        """The bytes `start:stop`, in UTF-8."""
        data = self._stored(start, stop)
        if len(data) < stop - start:
            raise OrmfError(f"{self.label} got shorter while it was read; run again")
        if b"\0" in data:
            raise UnreadableError(f"{self.label} is damaged, or is not text; save it as CSV UTF-8")
        if data.isascii():
            return data
        from bs4.dammit import UnicodeDammit

        text = UnicodeDammit(data, ["utf-8", "windows-1252"]).unicode_markup or ""
        return text.replace("\ufeff", "").encode()

    def blocks(self, block_bytes: int) -> Iterator[tuple[int, int]]:
        """The ranges of blocks of about that size. A last line that has no end is a block of its own."""
        start, size = 0, block_bytes
        while data := self._stored(start, start + size):
            length = _whole_lines(data, is_last=len(data) < size) or (len(data) if len(data) < size else 0)
            if length:
                yield start, start + length
            elif size > _LONGEST_LINE:
                raise OrmfError(f"A line of {self.label} is over 32 MB; save it as .npy or zarr")
            start, size = start + length, block_bytes if length else 2 * size

    def first_lines(self, most: int, fewest: int, enough_bytes: int) -> list[str]:
        """Up to `most` lines, or as few as `fewest` if they are long."""
        found: list[str] = []
        for start, stop in self.blocks(_READ_BYTES):
            found += lines(self.read(start, stop))
            if len(found) >= most or (len(found) >= fewest and stop > enough_bytes):
                break
        return found[:most]


def _whole_lines(data: bytes, is_last: bool) -> int:
    """The length up to the last line end that is not inside quotes."""
    ending = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(ending, 0, len(data) - (ending == b"\r" and not is_last)) + 1
    quotes = 0 if is_last or b'"' not in data else data.count(b'"', 0, end)
    for _ in range(_MOST_LINES_IN_CELL):
        if not quotes % 2:
            return end
        before = data.rfind(ending, 0, end - 1) + 1
        quotes, end = quotes - data.count(b'"', before, end), before
    return last  # a quote that opens nothing, as in 5"


def lines(data: bytes) -> list[str]:
    return list(io.StringIO(data.decode(), newline=""))


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def without_first(data: bytes, n_lines: int) -> bytes:
    return b"".join(data.splitlines(keepends=True)[n_lines:]) if n_lines > 0 else data


def split(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Rows of any length that are not blank, each after the number of its first line, from 0.

    This is for the start of a file, and for the blocks that `columns` cannot take.
    """
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, above = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for row in reader:
        if any(map(str.strip, row)):
            yield above, row
        above = reader.line_num


def columns(data: bytes, separator: str, types: Sequence[Any], decimal: str = ".") -> pa.Table | None:
    """The block's columns, unless a row has another length or a cell is not of its column's type."""
    if separator == " ":
        text = pa.array(data.replace(b"\t", b" ").splitlines(), pa.binary()).cast(pa.string())
        data = "\n".join(
            pc.replace_substring_regex(pc.ascii_trim(text, " "), "  +", " ").to_pylist()
        ).encode()
    elif b'"' in data and f'{separator} "'.encode() in data:
        return None  # Arrow takes a quote after a space as part of the cell
    names = [str(number) for number in range(len(types))]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data + b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(names, types, strict=True)), decimal_point=decimal
            ),
            pa.system_memory_pool(),  # Arrow's own keeps tens of megabytes for each thread
        )
    except pa.ArrowInvalid:
        return None

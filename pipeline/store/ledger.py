"""Which rows of which input files became which stored rows.

The stored arrays only grow. A row that comes late or is corrected is appended like any other, and the ledger
says where it belongs. Everything is counted in steps of the first sample dimension.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ormf.pipeline.sources import Part
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.states import StateFolder

NOWHERE = -1


class Form(NamedTuple):
    """How rows were read for their checksums."""

    names: int = 0
    """A digest of the file's own features."""
    width: int = 0
    """How many features the store had."""
    dtype: str = ""


class Piece(NamedTuple):
    """Steps that follow each other both in a file and in the store."""

    step: int
    """The first, in its file; NOWHERE if the file has dropped them."""
    stored: int
    """The first, in the store; NOWHERE if they repeat another file's, or if a run stopped before it encoded them."""
    length: int
    form: Form = Form()
    is_learned: bool = True
    """By the time that they are encoded."""
    is_stale: bool = False
    """Whether the file now has other values for them."""
    replaces: int = NOWHERE
    """The stored steps that stand in the result until these are encoded."""

    def part(self, start: int, stop: int) -> Piece:
        """Counted from its own first step."""
        step, stored, replaces = (
            first if first == NOWHERE else first + start for first in (self.step, self.stored, self.replaces)
        )
        return self._replace(step=step, stored=stored, length=stop - start, replaces=replaces)

    def split(self, stored: Ranges) -> Iterator[tuple[Piece, bool]]:
        """Its parts, each with whether it is among these stored steps."""
        if self.stored == NOWHERE:
            yield self, False
            return
        for start, stop, is_inside in stored.split(self.stored, self.stored + self.length):
            yield self.part(start - self.stored, stop - self.stored), is_inside


def merged(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for piece in pieces:
        if joined and (last := joined[-1]).part(last.length, last.length + piece.length) == piece:
            joined[-1] = last._replace(length=last.length + piece.length)
        else:
            joined.append(piece)
    return joined


@dataclass
class Entry:
    """A file, or a whole input that is not made of files."""

    part: Part
    pieces: list[Piece] = field(default_factory=list)
    """In the order of the result."""
    waiting: list[int] | None = None
    """The range of its steps that was left for later, because they looked unwritten."""
    fault: str | None = None
    """Why it is set aside, as long as it stays as `part` describes it."""
    is_gone: bool = False


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    """In the order of the result. Those of deleted files stay."""
    stamps: list[list[int]] = field(default_factory=list)
    """Of an input that is not made of files, when it was last compared."""
    unlearned: list[list[int]] = field(default_factory=list)
    """The stored steps that the run under way encodes without learning them."""
    probe: list[Any] | None = None
    """The file, the step and a checksum of that run's first sample, by which it knows its input again."""

    @property
    def parts(self) -> list[Part]:
        return [entry.part for entry in self.entries if entry.part.name]

    def order(self, encoded: int) -> list[list[int]]:
        """The result as ranges of stored steps, when so many are encoded."""
        order: list[list[int]] = []
        for piece in (piece for entry in self.entries for piece in entry.pieces if piece.stored != NOWHERE):
            done = min(max(encoded - piece.stored, 0), piece.length)
            waiting = piece.length if piece.replaces != NOWHERE else done
            for start, stop in (
                (piece.stored, piece.stored + done),
                (piece.replaces + done, piece.replaces + waiting),
            ):
                if start < stop and order and order[-1][1] == start:
                    order[-1][1] = stop
                elif start < stop:
                    order.append([start, stop])
        return order

    def cut(self, encoded: int, frozen: int) -> Ledger:
        """As if the run under way had ended at `encoded`, and learned up to `frozen`."""
        done, learned = Ranges([(0, encoded)]), Ranges([(0, frozen)]) - Ranges(self.unlearned)
        skipped = Ranges(self.unlearned)

        def left_of(piece: Piece) -> Iterator[Piece]:
            if piece.stored + piece.length <= encoded or piece.stored == NOWHERE:
                yield piece._replace(replaces=NOWHERE)
                return
            for part, is_done in piece.split(done):
                if is_done:
                    yield part._replace(replaces=NOWHERE)
                    continue
                for each, is_settled in part.split(learned | skipped):
                    is_learned = is_settled and each.is_learned
                    if is_learned or each.replaces != NOWHERE:
                        yield Piece(each.step, each.replaces, each.length, Form(), is_learned, is_stale=True)

        entries = [
            replace(entry, pieces=merged([each for piece in entry.pieces for each in left_of(piece)]))
            for entry in self.entries
        ]
        return Ledger(entries, self.stamps)

    def to_json(self) -> bytes:
        entries = [
            (list(vars(entry.part).values()), entry.pieces, entry.waiting, entry.fault, entry.is_gone)
            for entry in self.entries
        ]
        return json.dumps(vars(self) | {"entries": entries}).encode()

    def save(self, place: Place, record: Record) -> None:
        folder = StateFolder.new(place)
        folder.write("ledger", {"json": np.frombuffer(zlib.compress(self.to_json()), np.uint8)})
        record.input.ledger, record.input.parts = folder.name, bool(self.parts)

    @classmethod
    def load(cls, place: Place, record: Record) -> Ledger:
        if record.format_version == 1:
            return cls(list(_entries_of_format_1(place, record)))
        packed = StateFolder(place, str(record.input.ledger)).read("ledger")["json"].tobytes()
        values: dict[str, Any] = json.loads(zlib.decompress(packed))
        entries = [
            Entry(
                Part(*part), [Piece(a, b, c, Form(*form), *rest) for a, b, c, form, *rest in pieces], *others
            )
            for part, pieces, *others in values.pop("entries")
        ]
        return cls(entries, **values)


def _entries_of_format_1(place: Place, record: Record) -> Iterator[Entry]:
    """Its rows are its files' rows, end to end."""
    parts, line, target, first = (
        [Part("", record.position.target, 0, 0)],
        record.line,
        record.position.target,
        0,
    )
    if record.input.parts:
        text = StateFolder(place, str(record.input.parts)).read("parts")["json"].tobytes()
        parts = [Part(*values) for values in json.loads(text)]
    for part in parts:
        length = min(part.n_samples, target - first)
        piece = Piece(0, first // line, length // line, Form(width=record.n_features))
        yield Entry(part, [piece] if length > 0 else [])
        first += part.n_samples

"""Which stored rows each input file holds, and what the run under way adds to them.

The stored arrays only grow. A row that comes late or is corrected is appended like any other, and the ledger
says where it belongs. Everything is counted in steps of the first sample dimension.
"""

from __future__ import annotations

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ormf.pipeline.sources import Part
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.states import StateFolder

NOWHERE = -1


class Span(NamedTuple):
    """Steps that follow each other both in a file and in the store."""

    step: int
    stored: int
    length: int


class Form(NamedTuple):
    """How the rows from `stored` on were read for their checksums."""

    stored: int
    names: int
    """A digest of the names of the file's own features."""
    width: int
    dtype: str


class Fresh(NamedTuple):
    """A span of a file that a run encodes."""

    name: str
    step: int
    stored: int
    length: int
    at: int
    """The place in the earlier result before which it goes; NOWHERE if the same run has a newer version of it."""
    replaces: int = NOWHERE
    """The first of the stored steps that it puts out of the result."""
    is_learned: bool = False
    """Whether a version of it was learned before."""
    first: float = math.nan
    last: float = math.nan
    """The least and the greatest of its keys, such as times."""


@dataclass(frozen=True)
class Entry:
    """A file, or a whole input that is not made of files."""

    part: Part
    spans: list[Span] = field(default_factory=list)
    """Several files may hold one stored row, and a file may hold a row that another has since corrected."""
    former: list[list[int]] = field(default_factory=list)
    """The stored steps that it has dropped, if they have no time to be found by."""
    waiting: list[int] | None = None
    """The range of its steps that was left for later, because they looked unwritten."""
    fault: str | None = None
    """Why it is set aside, as long as it stays as `part` describes it."""
    is_gone: bool = False

    @property
    def held(self) -> Ranges:
        return Ranges((span.stored, span.stored + span.length) for span in self.spans)

    @property
    def steps(self) -> Ranges:
        return Ranges((span.step, span.step + span.length) for span in self.spans)

    def without(self, steps: Ranges) -> Entry:
        return replace(self, spans=[Span(*each) for each in (self.steps - steps).through(self.spans)])

    def with_spans(self, more: Iterable[Sequence[int]]) -> Entry:
        spans: list[Span] = []
        for step, stored, length in sorted([*self.spans, *map(tuple, more)]):
            if spans and step - spans[-1].step == stored - spans[-1].stored == spans[-1].length:
                step, stored, length = spans[-1].step, spans[-1].stored, spans.pop().length + length
            spans.append(Span(step, stored, length))
        return replace(self, spans=spans)

    def steps_of(self, stored: Ranges) -> Ranges:
        """Where it has these stored steps."""
        found = stored.through((span.stored, span.step, span.length) for span in self.spans)
        return Ranges((step, step + length) for _, step, length in found)


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    """A deleted file keeps its entry only where time does not suffice to know its rows."""
    earlier: list[list[int]] = field(default_factory=list)
    """The result before the run under way, as ranges of stored steps."""
    fresh: list[Fresh] = field(default_factory=list)
    """What that run adds, in the order of both the store and the result."""
    forms: list[Form] = field(default_factory=list)
    blank: list[list[int]] = field(default_factory=list)
    """The stored steps that looked unwritten, and so were never learned."""
    unlearned: list[list[int]] = field(default_factory=list)
    """The stored steps that the run under way encodes without learning them."""
    learned: list[Fresh] = field(default_factory=list)
    """What stopped runs have learned and not encoded."""
    probe: int | None = None
    """A checksum of the run's first sample, by which it knows its input again."""
    stamps: list[list[int]] = field(default_factory=list)
    """Of an input that is not made of files, when it was last compared."""
    times: tuple[float, float] = (math.nan, math.nan)
    """The earliest and the latest that any stored row may have."""
    has_sites: bool = False
    """Whether two files have had other values for the same times and labels, and both were kept."""
    may_be_doubled: bool = False
    """Whether an earlier release wrote it, which knew a row by its file."""

    @property
    def parts(self) -> list[Part]:
        return [entry.part for entry in self.entries if entry.part.name]

    def order(self, encoded: int) -> list[list[int]]:
        """The result as ranges of stored steps, when so many are encoded."""
        done = [(each, min(each.length, encoded - each.stored)) for each in self.fresh if each.at != NOWHERE]
        done = [(each, length) for each, length in reversed(done) if length > 0]
        replaced = Ranges((each.replaces, each.replaces + n) for each, n in done if each.replaces != NOWHERE)
        ranges, position = list[tuple[int, int]](), 0
        for start, stop in [*self.earlier, (0, 0)]:
            shift, position = start - position, position + stop - start
            while done and done[-1][0].at <= position:
                each, length = done.pop()
                ranges += [
                    *Ranges([(start, each.at + shift)]) - replaced,
                    (each.stored, each.stored + length),
                ]
                start = each.at + shift
            ranges += Ranges([(start, stop)]) - replaced
        return joined(ranges)

    def pending(self, encoded: int) -> list[Fresh]:
        """The parts of the run's spans that are not among the first `encoded` steps."""
        return [
            each._replace(
                step=each.step + done,
                stored=each.stored + done,
                length=each.length - done,
                replaces=each.replaces + done * (each.replaces != NOWHERE),
            )
            for each in self.fresh
            if (done := max(encoded - each.stored, 0)) < each.length
        ]

    def cut(self, encoded: int, frozen: int) -> Ledger:
        """As if the run under way had ended at `encoded`, and learned up to `frozen`."""
        ended = replace(self, earlier=self.order(encoded), fresh=[], unlearned=[], probe=None)
        if not (pending := self.pending(encoded)):
            return ended
        spans = [(each.stored, each.step, each.length) for each in pending]
        unstored, blank = Ranges((first, first + n) for first, _, n in spans), Ranges(self.blank)
        uncorrected, learned, entries = defaultdict[str, list[Span]](list), [*self.learned], []
        for each, span in zip(pending, spans, strict=True):
            if each.replaces != NOWHERE:  # its file is compared again, with the rows that were to be replaced
                uncorrected[each.name].append(Span(each.step, each.replaces, each.length))
                ended.stamps = []
            seen = (unstored if each.is_learned else Ranges([(0, frozen)]) - blank).through([span])
            learned += [each._replace(step=step, length=length) for _, step, length in seen]
        for entry in self.entries:
            own, part = uncorrected[entry.part.name], entry.part
            entry = entry.without(entry.steps_of(unstored)).with_spans(own)
            entries.append(replace(entry, part=replace(part, tag="?") if own else part))
        ended.forms = [form for form in self.forms if form.stored < encoded]
        return replace(ended, entries=entries, learned=learned, blank=(blank - unstored).tolist())

    def to_json(self) -> bytes:
        return json.dumps(vars(self), default=lambda each: list(vars(each).values())).encode()

    def save(self, place: Place, record: Record) -> None:
        folder = StateFolder.new(place)
        folder.write("ledger", {"json": np.frombuffer(zlib.compress(self.to_json()), np.uint8)})
        record.input.ledger, record.input.parts = folder.name, bool(self.parts)

    @classmethod
    def load(cls, place: Place, record: Record) -> Ledger:
        if record.format_version == 1:
            return _from_pieces(_format_1(place, record), record)
        packed = StateFolder(place, str(record.input.ledger)).read("ledger")["json"].tobytes()
        values: dict[str, Any] = json.loads(zlib.decompress(packed))
        if "fresh" not in values:
            return _from_pieces(values, record)
        values["entries"] = [
            Entry(Part(*part), [Span(*span) for span in spans], *rest)
            for part, spans, *rest in values["entries"]
        ]
        for name, kind in ("fresh", Fresh), ("learned", Fresh), ("forms", Form):
            values[name] = [kind(*each) for each in values[name]]
        return cls(**values)


def joined(ranges: list[tuple[int, int]]) -> list[list[int]]:
    """The same steps in the same order, in the fewest ranges."""
    order: list[list[int]] = []
    for start, stop in ranges:
        if order and order[-1][1] == start:
            order[-1][1] = stop
        else:
            order.append([start, stop])
    return order


def _format_1(place: Place, record: Record) -> dict[str, Any]:
    """As format 2 would have it. Its rows are its files' rows, end to end."""
    parts, entries, first, line = [["", record.position.target, 0, 0]], [], 0, record.line
    if record.input.parts:
        parts = json.loads(StateFolder(place, str(record.input.parts)).read("parts")["json"].tobytes())
    for part in parts:
        length = min(Part(*part).n_samples, record.position.target - first)  # type: ignore[arg-type]
        piece = 0, first // line, length // line, (0, record.n_features, ""), True, False, NOWHERE
        entries.append((part, [piece] * (length > 0), None, None, False))
        first += max(length, 0)
    return {"entries": entries, "stamps": [], "unlearned": [], "probe": None}


def _from_pieces(old: dict[str, Any], record: Record) -> Ledger:
    """Format 2 lists the result file by file, in pieces."""
    ledger = Ledger(stamps=old["stamps"], unlearned=old["unlearned"], may_be_doubled=True)
    encoded, earlier, at = record.position.encoded // record.line, [], 0
    for values, pieces, *state in old["entries"]:
        part, spans, former = Part(*values), [], []
        for step, stored, length, form, is_learned, is_stale, replaces in (p for p in pieces if p[1] >= 0):
            part = replace(part, tag="?") if is_stale else part
            spans += [Span(step, stored, length)] * (step >= 0)
            former += [[stored, stored + length]] * (step < 0)
            ledger.forms.append(Form(stored, *form))
            ledger.blank += [[stored, stored + length]] * (not is_learned)
            if stored + length > encoded:
                ledger.fresh.append(Fresh(part.name, step, stored, length, at, replaces, replaces >= 0))
                stored, length = replaces, length * (replaces >= 0)
            earlier += [(stored, stored + length)] * bool(length)
            at += length
        ledger.entries.append(Entry(part, [], former, *state).with_spans(spans))
    forms = sorted(ledger.forms)
    ledger.forms = [form for n, form in enumerate(forms) if not n or form[1:] != forms[n - 1][1:]]
    return replace(ledger, earlier=joined(earlier), probe=old["probe"] and old["probe"][2])

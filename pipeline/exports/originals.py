"""A result's input as its user wrote it: the observed values bit for bit, and the variables that hold them."""

from __future__ import annotations

import math
import operator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ormf.batches import batches
from ormf.pipeline.exports.earlier import TABLES, Earlier, Flag, flagged_names
from ormf.pipeline.results.stored import Stored, holds
from ormf.pipeline.sources import Layout, Source
from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.sources.matching import ABSENT
from ormf.pipeline.sources.packing import Packing
from ormf.pipeline.spreadsheet import as_text as escaped

_ANY_VALUE = Packing(np.dtype(np.float64))


@dataclass(frozen=True)
class Variable:
    name: str
    layout: Layout
    features: dict[str, int]
    packing: Packing
    place: slice | None = None
    """Where it lies along the result's first feature dimension, if it is one of several."""


class Observed(NamedTuple):
    """Some samples, as (lines, other sample dimensions, feature dimensions)."""

    values: np.ndarray
    flags: np.ndarray
    """OBSERVED where `values` has the input's own value, and otherwise why it has not."""
    is_last_copy: np.ndarray
    """Where a value is left only in the earlier export."""


class Original:
    def __init__(self, stored: Stored, source: Source) -> None:
        """`source` is what `Stored.input` gives."""
        self.stored, self.source = stored, source
        self.earlier: Earlier | None = None
        self._held: dict[str, Packing] = {}
        """How the earlier export stores its variables or columns, if values are taken from it."""

    def variables(self) -> list[Variable]:
        layout, stored = self.source.layout, self.stored
        packings = layout.packings or {"": Packing(layout.dtype)}
        if not layout.members:
            features = dict(zip(layout.features, stored.features.values(), strict=True))
            name = _plain(stored.record.input.variable if "" in packings else None)
            return [
                Variable(name, layout, features, self._roomy("", reduce(operator.or_, packings.values())))
            ]
        names, found = stored.coordinate("variable"), []
        for place in runs(np.unique(names, return_inverse=True)[1]):
            own, name = layout.members.get(names[place.start]), _plain(names[place.start])
            features = own.features if own and own.n_features > 1 else {}
            packing = self._roomy(name, packings.get(names[place.start], _ANY_VALUE), place)
            found.append(Variable(name, own or layout, features, packing, place))
        return found

    def columns(self) -> dict[str, Packing]:
        """As a table, with a column for each feature."""
        ((dim, width),), packings = self.stored.features.items(), self.source.layout.packings
        labels = [as_text(self.stored.coordinate(name)).tolist() for name in self.stored.coordinates(dim)]
        is_named, found = labels and len(set(labels[0])) == width, {}
        for at, name in enumerate(labels[0] if is_named else [f"{dim}_{each}" for each in range(width)]):
            own = packings.get(name, packings.get("", _ANY_VALUE))
            found[name] = self._roomy(
                name, _ANY_VALUE if own.is_scaled else Packing(own.dtype), slice(at, at + 1)
            )
        return found

    @cached_property
    def _is_unobserved(self) -> np.ndarray:
        """For each step of the first feature dimension, whether some sample has no estimate there."""
        n_steps, noise = next(iter(self.stored.features.values())), self.stored.get("noise_history")
        is_missing = np.isnan(np.zeros(n_steps) if noise is None else noise[0])
        return np.asarray(is_missing.reshape(n_steps, -1).any(axis=1))

    def _roomy(self, name: str, packing: Packing, place: slice = slice(None)) -> Packing:
        """One that gives each value back exactly, and can mark a gap if any stays."""
        held = self._held.get(name, packing)
        if (held.dtype, held.scale, held.offset) != (packing.dtype, packing.scale, packing.offset):
            packing |= held
        if packing.is_scaled and packing.dtype.itemsize > 4:
            return _ANY_VALUE
        if packing.dtype.kind == "f" or not self._is_unobserved[place].any():
            return Packing(np.dtype(np.float32)) if packing.dtype == np.float16 else packing
        return packing.with_gap() or _ANY_VALUE

    def keep_earlier(self, path: Path, stack: ExitStack) -> None:
        """Take what the input has lost from the export at `path`, if there is one. Refuse if that cannot be done."""
        if not flagged_names(path):
            return
        suffix, line = path.suffix.lower(), self.stored.line
        names = list(self.columns()) if suffix in TABLES else [each.name for each in self.variables()]
        names = list(map(escaped, names)) if suffix == ".csv" else names
        self.earlier = Earlier(path, names, self.stored, self.source.layout, stack)
        is_taken = self.earlier.lines >= 0
        for start, stop in getattr(self.source, "present", ()):
            is_taken[start // line : stop // line] = False
        self.earlier.check(np.flatnonzero(is_taken))
        self._held = self.earlier.values.layout.packings if is_taken.any() else {}

    def read(self, lines: slice, features: slice) -> Observed:
        """`features` is a range of the first feature dimension."""
        stored, (_, *inner) = self.stored, self.stored.features.values()
        start, stop = lines.start * stored.line, lines.stop * stored.line
        columns = slice(features.start * math.prod(inner), features.stop * math.prod(inner))
        values = self.source.read(start, stop, columns).reshape(lines.stop - lines.start, stored.line, -1)
        flags = np.where(np.isfinite(values), np.int8(Flag.OBSERVED), np.int8(Flag.GAP_FILLED))
        if not holds(self.source, start, stop):
            is_gone = [not holds(self.source, *each) for each in batches(start, stop, stored.line)]
            flags[is_gone] = Flag.INPUT_GONE
        is_kept = np.zeros(flags.shape, bool)
        if self.earlier:
            is_kept = flags == Flag.INPUT_GONE
            if (
                not inner
                and (absent := self.source.sample_coords(lines.start, lines.stop).get(ABSENT)) is not None
            ):
                is_kept |= absent.values[:, None, columns]
            is_kept[self.earlier.lines[lines] < 0] = False
            if len(rows := np.flatnonzero(is_kept.any(axis=(1, 2)))):
                old_values, old_flags = self.earlier.read(lines.start + rows, columns)
                is_kept[rows] &= old_flags < Flag.NEVER_OBSERVED
                values = values.astype(np.result_type(values, old_values))
                values[is_kept], flags[is_kept] = old_values[is_kept[rows]], old_flags[is_kept[rows]]
        shape = (len(values), *list(stored.samples.values())[1:], -1, *inner)
        return Observed(values.reshape(shape), flags.reshape(shape), is_kept.reshape(shape))


def _plain(name: str | None) -> str:
    return (name or "cleaned").strip("/").replace("/", "_")

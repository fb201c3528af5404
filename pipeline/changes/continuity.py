"""Whether an input and a job are still those that a store was made from."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.changes.diff import Changes
from ormf.pipeline.changes.in_place import SPOT_CHECKS
from ormf.pipeline.changes.reader import Reader
from ormf.pipeline.sources import Layout, Source
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.sources.matching import are_same_labels, as_names, feature_names
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Input
from ormf.pipeline.store.ledger import NOWHERE
from ormf.pipeline.store.record import Record

START_OVER = "choose another output, or give --overwrite to start over"

# Rows that have all changed are still the same rows if they keep their times, and this share of their entries.
_LEAST_AGREEMENT = 0.75


class Mismatch(OrmfError):
    """The store is another job's."""


class Misread(Mismatch):
    """An earlier release made the store from this very input, which it read differently."""


def _labels_digest(values: np.ndarray) -> str:
    text = json.dumps((as_text(values) if values.dtype == object else values.astype(str)).ravel().tolist())
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def describe(source: Source, sample_dim: tuple[str, ...], store: str) -> Input:
    layout = source.layout
    coords = {name: each for name, each in layout.coords.items() if set(each.dims) & layout.features.keys()}
    return Input(
        identity=source.identity,
        store=store,
        variable=source.variable,
        sample_dim=list(sample_dim),
        samples=[layout.sample_dim, *map(list, list(layout.samples.items())[1:])],
        features=list(layout.features.items()),
        labels={name: _labels_digest(each.values) for name, each in coords.items()},
        dtype=layout.dtype.name,
        attrs=layout.attrs,
        conventions=source.status.conventions,
    )


def stored_features(commit: Commit) -> list[str]:
    """Their names, if they have any."""
    dims = list(commit.sizes("dictionary_history"))[2:]
    if len(dims) != 1 or dims[0] not in commit:
        return []
    array = commit.record.array(commit.place, dims[0])
    is_time = array.metadata["attributes"].keys() & {"calendar", "dtype"}
    return [] if is_time else as_names(array.read(0, array.shape[0])) or []


def check_features(commit: Commit, layout: Layout, remedy: str, by_name: bool = True) -> None:
    """`layout` is that of a source which was opened with the stored names."""
    known, owner, names = commit.record.input, commit.place.label, stored_features(commit)
    if names and (given := feature_names(layout)):
        if given[: len(names)] != names:
            odd = next(name for name in given if name not in set(names))
            raise Mismatch(
                f"Most of the input's features, such as {odd!r}, are unknown to {owner}; {remedy}."
            )
        return
    sides = known.features, list(layout.features.items())
    shapes = [[each if by_name else each[1] for each in side] for side in sides]
    if shapes[0] != shapes[1]:
        before, after = (" × ".join(f"{n} {name}" for name, n in side) for side in sides)
        raise Mismatch(f"The input's features are {after}, but those of {owner} are {before}; {remedy}.")
    for name, digest in known.labels.items():
        labels = layout.coords.get(name)
        if by_name if labels is None else not _has_labels(commit, name, digest, labels.values):
            raise Mismatch(
                f"The input's features ({name}) are renamed or reordered from those of {owner}; {remedy}."
            )


def _has_labels(commit: Commit, name: str, digest: str, values: np.ndarray) -> bool:
    """The file that now comes first may have rounded the grid in another way."""
    if _labels_digest(values) == digest:
        return True
    stored = commit.record.names.get(name, name)
    is_grid = values.dtype.kind == "f" and stored in commit
    return is_grid and are_same_labels(commit.record.array(commit.place, stored).open()[...], values)


def moved_along(commit: Commit, path: Any) -> Any:
    """Where a path would be if it had moved with the store, as it does with a whole project."""
    before, now = commit.record.input.store, commit.place.label
    if not all(
        isinstance(each, str) and Path(each).anchor == Path(now).anchor != "" for each in (path, before)
    ):
        return path
    return os.path.normpath(Path(now, os.path.relpath(path, before)))


def _origin(record: Record) -> str:
    return record.input.identity.removesuffix(f"#{record.input.variable}")


def input_of(commit: Commit) -> str | None:
    """The path or URL that a store's samples were read from."""
    if commit.record.kind not in ("matrix", "video") or not (origin := _origin(commit.record)):
        return None
    moved = moved_along(commit, origin)
    return origin if _is_there(origin) or not _is_there(moved) else str(moved)


def _is_there(path: str) -> bool:
    """Of a glob, whether its fixed folder is."""
    return "://" in path or Path(re.sub(r"[^/\\]*[*?[].*", "", path)).exists()


def check_samples(commit: Commit, source: Source) -> None:
    known = commit.record.input
    if known.samples != describe(source, (), "").samples:
        raise Mismatch(
            f"The sample dimensions differ from those that {commit.place.label} was made with; {START_OVER}."
        )


def _is_bulk_correction(reader: Reader, changes: Changes) -> bool:
    """Whether rows that have kept their keys have also kept most of their entries."""
    shares, corrected = [], [each for each in changes.fresh if each.replaces != NOWHERE and each.is_learned]
    for each in corrected[:: 1 + len(corrected) // SPOT_CHECKS] if reader.traits.has_keys else ():
        rows = reader.listed(0, each.name, each.step + np.arange(min(each.length, reader.block)))
        for at, values in reader.values(each.name, rows):
            shares.append(reader.agreement(each.replaces + at, values).mean())
    return bool(np.mean(shares or [0]) >= _LEAST_AGREEMENT)


def check_same_data(reader: Reader, changes: Changes) -> None:
    """Most of the rows that input and store have in common must be unchanged.

    With none in common, the input must be where it was, and its rows must have dates or come in later files.
    """
    commit, source, traits = reader.commit, reader.source, reader.traits
    known, owner = commit.record.input, commit.place.label
    here = source.identity.removesuffix(f"#{source.variable}")
    is_in_place = here in (_origin(commit.record), input_of(commit))
    shared, differing, result = changes.shared, changes.differing, Ranges(reader.ledger.earlier)
    is_same = shared and (2 * differing <= shared or (is_in_place and _is_bulk_correction(reader, changes)))
    has_nothing = not result - Ranges(reader.ledger.blank)
    is_later = not changes.fresh or any(each.at == result.size for each in changes.fresh)
    follows_on = (is_later and (traits.has_dates or not traits.is_lone)) or (traits.has_dates and here)
    goes_on = is_in_place and not shared and (has_nothing or follows_on)
    if known.variable == source.variable and (is_same or goes_on):
        return
    if known.variable != source.variable or not is_in_place:
        was, now = (name or "an array in memory" for name in (known.identity, source.identity))
        raise Mismatch(f"{owner} was made from another input, {was}, not {now}; {START_OVER}.")
    line = source.layout.line
    how = f"{differing * line:,} of the {shared * line:,}" if shared else "all"
    raise Mismatch(
        f"The input was rewritten: {how} samples that {owner} took from it are different; restore it, or {START_OVER}."
    )


def check_settings(commit: Commit, kind: str, settings: dict[str, Any]) -> None:
    record, owner = commit.record, commit.place.label
    if record.kind != kind:
        raise Mismatch(f"{owner} is the result of another kind of job ({record.kind}); {START_OVER}.")
    settings = json.loads(json.dumps(settings))
    for name in sorted(record.settings.keys() | settings.keys()):
        was, now = record.settings.get(name), settings.get(name)
        if now not in (was, moved_along(commit, was)):
            raise Mismatch(
                f"The settings have changed: {owner} was made with {name}={was}, not {now}; "
                "give the same again, or --overwrite to start over."
            )

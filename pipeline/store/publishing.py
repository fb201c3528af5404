"""Making a record the store's, and clearing away what it no longer names.

Users keep their own files, attributes and variables in a store. Only files that bear our names are deleted.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ormf.pipeline.store import checksums
from ormf.pipeline.store.arrays import CHUNK_NAME, Index, StoredArray
from ormf.pipeline.store.atomic import UNFINISHED
from ormf.pipeline.store.fields import Position
from ormf.pipeline.store.places import ROOT, STATES, Place
from ormf.pipeline.store.record import GROUP, Record, read_record
from ormf.pipeline.store.schema import folded
from ormf.pipeline.store.states import StateFolder

DRAFT = f"{STATES}/draft"
"""Where a result is made that will overwrite the store's."""


def _encoded(metadata: dict[str, Any]) -> bytes:
    return json.dumps(metadata).encode()


def _stored(place: Place, key: str) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(place.get(key) or b""))
    return {}


def _members(root: dict[str, Any]) -> dict[str, Any]:
    return (root.get("consolidated_metadata") or {}).get("metadata") or {}


def shared_root(place: Place, record: Record, present: dict[str, Any] | None = None) -> dict[str, Any]:
    """The record's root, with what others have added to the present one. Their arrays grow with ours."""
    present = _stored(place, ROOT) if present is None else present
    root, sizes = record.root(), dict[str, int]()
    for each in record.arrays.values():
        sizes.update(zip(each.get("dimension_names", ()), each["shape"], strict=True))
    _members(root).pop(checksums.NAME, None)
    root["attributes"] = present.get("attributes", {}) | root["attributes"]
    # After an overwrite, what others added describes rows that are gone. Its files stay, unlisted.
    for name, each in ({} if record.obsolete else _members(present)).items():
        if name not in record.arrays and each.get("dimension_names"):
            shape = [sizes.get(*pair) for pair in zip(each["dimension_names"], each["shape"], strict=True)]
            if np.greater_equal(shape, each["shape"]).all():
                root["consolidated_metadata"]["metadata"][name] = each | {"shape": shape}
    return root


def claim(place: Place, record: Record) -> None:
    """Begin a store, in a place that is empty or whose record has no rows."""
    begun = read_record(place)
    empty = replace(record, position=Position(), obsolete=list(begun.arrays) if begun else [])
    place.replace_root(_encoded(empty.root()))
    place.replace_record(_encoded(empty.root()))
    tidy(place, empty)


def publish(place: Place, record: Record) -> None:
    """Replacing the record is the commit. What follows is repeated by `tidy` if it is cut short."""
    record.states = {
        name: record.states.get(name) or sorted(StateFolder(place, name).names())
        for name in sorted(record.folders_in_use())
    }
    place.replace_record(_encoded(record.root()))
    _follow_record(place, record, is_thorough=False)


def _follow_record(place: Place, record: Record, is_thorough: bool) -> None:
    present = _stored(place, ROOT)
    root = json.loads(_encoded(shared_root(place, record, present)))
    if root != present:
        place.replace_root(_encoded(root))
    for name, metadata in _members(root).items():
        if metadata != (_stored(place, f"{name}/{ROOT}") if is_thorough else _members(present).get(name)):
            place.put(f"{name}/{ROOT}", _encoded(metadata))
    place.delete([f"{STATES}/{name}" for name in StateFolder.all_in(place) if name not in record.states])


def tidy(place: Place, record: Record) -> None:
    """Finish what an earlier run left: metadata behind the record's, and files that nothing refers to."""
    _follow_record(place, record, is_thorough=True)
    if not place.get(f"{STATES}/{ROOT}"):
        place.put(f"{STATES}/{ROOT}", _encoded(GROUP))
    in_use = {folded(name): record.array(place, name) for name in record.arrays}
    for name in ("", STATES, *record.arrays, *record.obsolete):
        files, array = place.names(name), in_use.get(folded(name))
        unused = [file for file in files if file.startswith(".") and file.endswith(UNFINISHED)]
        if array is None and name in record.obsolete:
            unused += [file for file in files if file == ROOT or CHUNK_NAME.fullmatch(file)]
        elif array and record.position.reencoded is None and (record.obsolete or name != "dictionary"):
            # A reader may still be on the dictionary before this one.
            unused += [file for file in files if CHUNK_NAME.fullmatch(file) and not array.owns(file)]
        place.delete([f"{name}/{file}".lstrip("/") for file in unused])
        if name in record.obsolete:
            place.delete_if_empty(name)
    if record.obsolete:
        record.obsolete = []
        publish(place, record)


def _copy_chunk(drafted: StoredArray, final: StoredArray, index: Index) -> None:
    final.place.copy(f"{DRAFT}/{drafted.chunk_key(index)}", final.chunk_key(index))


def promote(place: Place) -> None:
    """Put the finished draft in the place of the result, in one commit."""
    old, new = read_record(place), read_record(place.within(DRAFT))
    assert old and new
    _follow_record(place, old, is_thorough=False)  # a root that lags may use the names that are free
    if old.position.reencoded is not None:  # its other chunk names are about to be taken
        old.position.reencoded, old.run = None, None
        place.replace_record(_encoded(old.root()))
    taken = {folded(name): old.array(place, name) for name in old.arrays}
    for name in new.arrays:
        drafted = final = new.array(place, name)
        if folded(name) in taken and taken[folded(name)].owns(drafted.chunk_key(()).rpartition("/")[2]):
            final = drafted.with_other_keys()
        final.each_chunk(partial(_copy_chunk, drafted, final), np.ndindex(final.grid()))
        new.arrays[name] = final.metadata
    for name, files in new.states.items():
        for key in map(StateFolder(place, name).key, files):
            place.copy(f"{DRAFT}/{key}", key)
    new.obsolete = list(old.arrays)
    place.replace_record(_encoded(new.root()))
    tidy(place, new)
    place.delete([DRAFT])

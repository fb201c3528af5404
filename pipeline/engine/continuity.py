"""Whether an input is still the one that a store was made from."""

from __future__ import annotations

import hashlib
import json
from dataclasses import astuple
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources import Layout, Part, Source
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.states import StateFolder

START_OVER = "choose another output, or give --overwrite to start over"

# A run records the digests of this many blocks of its samples. An input of up to 16 MB is covered whole.
_PROBES_PER_RUN = 16
_PROBE_BYTES = 1_000_000
_MOST_PROBES = 32


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _labels_digest(values: np.ndarray) -> str:
    return _digest(json.dumps(np.asarray(values).astype(str).ravel().tolist()).encode())


def describe_features(layout: Layout) -> dict[str, Any]:
    coords = {name: each for name, each in layout.coords.items() if set(each.dims) & layout.features.keys()}
    return {
        "features": [list(each) for each in layout.features.items()],
        "labels": {name: _labels_digest(each.values) for name, each in coords.items()},
        "label_sets": {
            name: _labels_digest(np.sort(each.values.astype(str), axis=None)) for name, each in coords.items()
        },
    }


def describe(source: Source, sample_dim: tuple[str, ...]) -> dict[str, Any]:
    layout = source.layout
    return describe_features(layout) | {
        "identity": source.identity,
        "variable": source.variable,
        "sample_dim": list(sample_dim),
        "samples": [layout.sample_dim, *map(list, list(layout.samples.items())[1:])],
        "dtype": layout.dtype.name,
        "attrs": layout.attrs,
        "probes": [],
        "parts": None,
    }


def check_features(
    known: dict[str, Any], layout: Layout, owner: str, remedy: str, by_name: bool = True
) -> None:
    now = describe_features(layout)
    shapes = [[each if by_name else each[1] for each in side["features"]] for side in (known, now)]
    if shapes[0] != shapes[1]:
        before, after = (" × ".join(f"{n} {name}" for name, n in side["features"]) for side in (known, now))
        raise OrmfError(f"The input's features are {after}, but those of {owner} are {before}; {remedy}.")
    for name, digest in known["labels"].items():
        if now["labels"].get(name, None if by_name else digest) != digest:
            change = "reordered" if now["label_sets"].get(name) == known["label_sets"][name] else "renamed"
            raise OrmfError(f"The input's features ({name}) are {change} from those of {owner}; {remedy}.")


def _probe(source: Source, start: int, stop: int, first: int, last: int) -> str:
    block = source.read(start, stop, slice(first, last)).astype(np.float32)
    return _digest(np.where(np.isnan(block), np.nan, block).tobytes())


def add_probes(record: Record, source: Source, start: int, stop: int) -> None:
    n_features, count = source.layout.n_features, _PROBES_PER_RUN
    width = n_features
    if source.needs_restaging:  # whole samples would mean decoding the whole input for each probe
        width, count = min(source.chunk_features or n_features, n_features), 3
    length = min(max(_PROBE_BYTES // (4 * width), 1), stop - start)
    count = min(count, -(-(stop - start) // length))
    rows = np.linspace(start, stop - length, count).astype(int).tolist()
    columns = (np.linspace(0, n_features // width - 1, count).astype(int) * width).tolist()
    blocks = [[row, row + length, first, first + width] for row, first in zip(rows, columns, strict=True)]
    probes = record.input["probes"]
    while len(probes) + len(blocks) > _MOST_PROBES:
        probes = probes[::2]
    record.input["probes"] = probes + [[*block, _probe(source, *block)] for block in blocks]


def save_parts(folder: StateFolder, parts: tuple[Part, ...]) -> None:
    text = json.dumps([astuple(part) for part in parts])
    folder.write("parts", {"json": np.frombuffer(text.encode(), np.uint8)})


def load_parts(place: Place, record: Record | None) -> list[Part]:
    if record is None or not record.input["parts"]:
        return []
    text = StateFolder(place, record.input["parts"]).read("parts")["json"].tobytes()
    return [Part(*values) for values in json.loads(text)]


def _check_parts(known: list[Part], parts: tuple[Part, ...], position: int, owner: str) -> list[int]:
    """Returns the first sample of each file that has been touched and may or may not have changed."""
    names, first, touched = {part.name for part in parts}, 0, []
    for index, old in enumerate(known):
        if first >= position:
            break
        if old.name not in names:
            raise OrmfError(f"{old.name} is gone from the input of {owner}; put it back, or {START_OVER}.")
        new = parts[index]
        if new.name != old.name:
            raise OrmfError(
                f"{new.name} came late: it sorts before {old.name}, which {owner} already holds; "
                "rename it to sort last, or give --overwrite to start over."
            )
        is_last = first + old.n_samples >= position
        if (new.n_samples, new.n_bytes) != (old.n_samples, old.n_bytes) and not (
            is_last and new.n_samples >= old.n_samples and (new.n_samples > 1 or old.n_samples > 1)
        ):
            raise OrmfError(f"{old.name} was rewritten after {owner} took it; restore it, or {START_OVER}.")
        if new != old:
            touched.append(first)
        first += old.n_samples
    return touched


def check_input(record: Record, known_parts: list[Part], source: Source, owner: str) -> list[int]:
    """Refuse an input that has done anything but grow. Returns samples that are worth a closer look."""
    known, layout, position = record.input, source.layout, record.position.target
    if known["identity"] != source.identity:
        was, now = (name or "an array in memory" for name in (known["identity"], source.identity))
        raise OrmfError(f"{owner} was made from another input, {was}, not {now}; {START_OVER}.")
    if known["samples"] != describe(source, ())["samples"]:
        raise OrmfError(f"The sample dimensions differ from those that {owner} was made with; {START_OVER}.")
    check_features(known, layout, owner, START_OVER)
    touched = _check_parts(known_parts, source.parts, position, owner)
    if layout.n_samples < position:
        raise OrmfError(
            f"The input was shortened: it has {layout.n_samples:,} samples and {owner} took {position:,}; {START_OVER}."
        )
    for *block, digest in known["probes"] if touched or not known_parts else ():
        if _probe(source, *block) != digest:
            raise rewritten(block[0], block[1], owner)
    return touched


def rewritten(start: int, stop: int, owner: str) -> OrmfError:
    where = f"sample {start:,}" if stop == start + 1 else f"samples {start:,} to {stop - 1:,}"
    return OrmfError(
        f"The input was rewritten at {where} after {owner} took it; restore it, or {START_OVER}."
    )


def check_settings(record: Record, kind: str, settings: dict[str, Any], owner: str) -> None:
    if record.kind != kind:
        raise OrmfError(f"{owner} is the result of another kind of job ({record.kind}); {START_OVER}.")
    settings = json.loads(json.dumps(settings))
    for name in sorted(record.settings.keys() | settings.keys()):
        was, now = record.settings.get(name), settings.get(name)
        if was != now:
            raise OrmfError(
                f"The settings have changed: {owner} was made with {name}={was}, not {now}; "
                "give the same again, or --overwrite to start over."
            )

"""A result's tables, some rows at a time, with the user's labels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ormf.batches import batches
from ormf.pipeline.events import checkpoint
from ormf.pipeline.results import footage, forecasts
from ormf.pipeline.results.crossings import Crossing
from ormf.pipeline.results.stored import Stored
from ormf.video.tracks import TRACK_FIELDS

Columns = dict[str, np.ndarray]

_MOST_ROWS = 2**16
_MOST_POINTS = 2**20


def _labels(stored: Stored, steps: dict[str, np.ndarray]) -> Columns:
    """A dimension's column holds its coordinate or else its numbers. Its other coordinates follow."""
    columns: Columns = {}
    for dim, numbers in steps.items():
        columns[dim] = numbers
        columns |= {name: stored.coordinate(name, numbers) for name in stored.coordinates(dim)}
    for name in stored.record.coordinates.split():  # such as the latitude of a curved grid
        dims = stored.sizes(name)
        if len(dims) > 1 and dims.keys() <= steps.keys():
            columns[name] = stored.coordinate(name, tuple(steps[dim] for dim in dims))
    return columns


def joined(labels: Columns, values: Columns) -> Columns:
    return {f"input_{name}" if name in values else name: each for name, each in labels.items()} | values


def by_sample(stored: Stored, name: str) -> Iterator[tuple[Columns, slice]]:
    for block in stored.walk(name):
        for start, stop in batches(block.start, block.stop, max(_MOST_ROWS // stored.line, 1)):
            samples = np.arange(start * stored.line, stop * stored.line)
            steps = np.unravel_index(samples, tuple(stored.samples.values()))
            yield _labels(stored, dict(zip(stored.samples, steps, strict=True))), slice(start, stop)


def scores(stored: Stored) -> Iterator[Columns]:
    for labels, lines in by_sample(stored, "outlier_score"):
        yield joined(labels, {"outlier_score": stored["outlier_score"][lines].ravel()})


def codes(stored: Stored) -> Iterator[Columns]:
    for labels, lines in by_sample(stored, "codes"):
        versions = {"dictionary_version": stored["dictionary_version"][lines].ravel()}
        values = stored["codes"][lines].reshape(-1, stored.rank)
        yield joined(labels, versions | _by_atom(values.T))


def _by_atom(values: np.ndarray) -> Columns:
    return {f"atom_{atom}": each.ravel() for atom, each in enumerate(values)}


def dictionary(stored: Stored) -> Iterator[Columns]:
    """The latest version, with a row for each feature."""
    width, *others = sizes = tuple(stored.features.values())
    inner, version = math.prod(others), stored.record.position.versions - 1
    for start, stop in batches(0, width, max(_MOST_POINTS // (stored.rank * inner), 1)):
        checkpoint("exporting", start * inner, width * inner, "features")
        atoms = stored["dictionary_history"][version, :, start:stop]
        steps = np.unravel_index(np.arange(start * inner, stop * inner), sizes)
        labels = _labels(stored, dict(zip(stored.features, steps, strict=True)))
        yield joined(labels, _by_atom(stored.where_observed(atoms, version, (slice(start, stop),))))


def events(stored: Stored) -> Iterator[Columns]:
    yield footage.event_table(stored)


def walk_tracks(stored: Stored) -> Iterator[np.ndarray]:
    """Yield all tracks, telling the progress, and stop when asked to."""
    for track in footage.tracks(stored):
        checkpoint("exporting", int(track[0, 0]), stored.n_samples, "frames")
        yield track


def tracks(stored: Stored) -> Iterator[Columns]:
    """Track by track. The centre is that of the box, with the middle of the first pixel at 0."""
    empty = np.empty((0, 1 + len(TRACK_FIELDS)), np.int64)
    held, count = [empty], 0
    for number, track in enumerate(walk_tracks(stored), 1):
        held.append(np.c_[np.full(len(track), number), track])
        if (count := count + len(track)) >= _MOST_ROWS:
            yield _track_columns(stored, np.vstack(held))
            held, count = [empty], 0
    yield _track_columns(stored, np.vstack(held))


def _track_columns(stored: Stored, rows: np.ndarray) -> Columns:
    track, frame, top, left, bottom, right, area, touching = rows.T
    found = {"track": track, "frame": frame, "x": (left + right - 1) / 2, "y": (top + bottom - 1) / 2}
    found |= {"left": left, "top": top, "width": right - left, "height": bottom - top, "area": area}
    found["touching"] = touching.astype(bool)
    return _with_frame_labels(stored, found)


def _with_frame_labels(stored: Stored, columns: Columns) -> Columns:
    labels = {name: stored.coordinate(name, columns["frame"]) for name in footage.frame_labels(stored)}
    return columns | joined(labels, columns)


def crossings(stored: Stored, found: list[Crossing]) -> Iterator[Columns]:
    kinds = {"line": object, "direction": object, "track": np.int64, "frame": np.int64}
    columns = {name: np.array([getattr(each, name) for each in found], kind) for name, kind in kinds.items()}
    yield _with_frame_labels(stored, columns)


def outliers(stored: Stored, top: int) -> Iterator[Columns]:
    """The `top` outliers, the largest first: in noise levels, where those are stored."""
    places, values, levels = _largest(stored, top)
    sizes, n_sample_dims = stored.sizes("outliers"), len(stored.samples)
    index = np.unravel_index(places, tuple(sizes.values()))
    samples, features = index[:n_sample_dims], index[n_sample_dims:]
    versions, low_rank = (
        _points(stored["dictionary_version"], samples),
        np.zeros(len(places), np.promote_types(stored["codes"].dtype, np.float32)),
    )
    atoms = np.arange(stored.rank)
    for start, stop in batches(0, len(places), max(_MOST_POINTS // stored.rank, 1)):
        at = (slice(start, stop), None)
        weights = _points(stored["codes"], (*(each[at] for each in samples), atoms))
        entries = _points(
            stored["dictionary_history"], (versions[at], atoms, *(each[at] for each in features))
        )
        low_rank[start:stop] = np.vecdot(weights, entries)
    found = {"value": low_rank + values, "low_rank": low_rank, "outlier": values}
    if stored["outliers"].dtype.kind == "i":  # rounded, as the input was
        found["value"] = np.rint(found["value"])
    if "noise_history" in stored:
        found["noise_levels"] = levels
    yield joined(_labels(stored, dict(zip(sizes, index, strict=True))), found)


def _points(array: Any, index: tuple[np.ndarray, ...]) -> np.ndarray:
    index = np.broadcast_arrays(*index)
    return np.asarray(array.vindex[tuple(index)]) if index[0].size else np.empty(index[0].shape, array.dtype)


def _sizes(stored: Stored, block: np.ndarray, lines: slice, features: slice) -> np.ndarray:
    sizes = np.abs(block)
    if "noise_history" in stored:
        versions = stored["dictionary_version"][lines]
        for version in np.unique(versions).tolist():
            with np.errstate(divide="ignore", invalid="ignore"):
                sizes[versions == version] /= stored["noise_history"][version, features]
    return sizes


def _largest(stored: Stored, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat places in `outliers`, the values there, and their sizes. One chunk is held at a time."""
    array, n_sample_dims = stored["outliers"], len(stored.samples)
    width, step = (
        array.shape[n_sample_dims],
        stored.record.array(stored.place, "outliers").chunks[n_sample_dims],
    )
    places, values, sizes = np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.float32)
    boxes = ((lines, each) for lines in stored.walk("outliers") for each in batches(0, width, step))
    for lines, (start, stop) in boxes:
        box = (lines, *[slice(0, None)] * (n_sample_dims - 1), slice(start, stop))
        block = np.asarray(array[box], np.promote_types(array.dtype, np.float32))
        measured = _sizes(stored, block, lines, slice(start, stop)).ravel()
        rivals = np.flatnonzero(measured > (sizes[-1] if len(sizes) == top else 0))
        if len(rivals):
            row, inner = np.divmod(rivals, math.prod(block.shape[n_sample_dims:]))
            n_features = math.prod(array.shape[n_sample_dims:])
            found = (lines.start * stored.line + row) * n_features + start * (n_features // width) + inner
            rows = np.r_[places, found], np.r_[values, block.ravel()[rivals]], np.r_[sizes, measured[rivals]]
            best = np.argsort(-rows[2], kind="stable")[:top]
            places, values, sizes = (each[best] for each in rows)
    return places, values, sizes


def forecast(stored: Stored, steps: int) -> Iterator[Columns]:
    """A row for each of the next times and each feature."""
    frame = forecasts.forecast(stored, steps).to_dataframe().reset_index()
    yield {
        str(name): frame[name].to_numpy(object if frame[name].dtype == "string" else None) for name in frame
    }

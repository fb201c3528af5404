"""What one file of a folder says of itself, and how it may differ from the others."""

from __future__ import annotations

import math
from dataclasses import replace
from urllib.parse import unquote

from ormf.pipeline.sources.base import Layout, Source
from ormf.pipeline.sources.matching import are_same_labels, feature_names
from ormf.pipeline.sources.tables.names import is_time_name
from ormf.pipeline.sources.times import calendar_of, in_seconds

_END_STEPS = 16  # looked at for a time at each end of a file, in case some have none


def difference_from(this: Layout, first: Layout) -> str | None:
    def shape(layout: Layout) -> list[str]:
        return [f"{dim} {size}" for dim, size in [*layout.samples.items(), *layout.features.items()][1:]]

    has_names = feature_names(this) and feature_names(first) and this.features.keys() == first.features.keys()
    if has_names:
        this, first = (replace(each, features={}, coords={}) for each in (this, first))
    if shape(this) != shape(first):
        return f"its size is ({', '.join(shape(this))}), not ({', '.join(shape(first))})"
    if this.dtype != first.dtype:
        return f"its values are {this.dtype}, not {first.dtype}"
    if this.attrs.get("units") != first.attrs.get("units"):
        return f"its units are {this.attrs.get('units')}, not {first.attrs.get('units')}"
    for name, coord in first.coords.items():
        is_grid = coord.ndim and set(coord.dims) <= {*first.samples, *first.features}
        if is_grid and (
            name not in this.coords or not are_same_labels(coord.values, this.coords[name].values)
        ):
            return f"its {name} labels differ, or come in another order"
    return None


def time_span(source: Source) -> tuple[float | None, float | None]:
    """The times of a file's earliest and latest samples, which are taken to be at its ends."""
    dim, steps = next(iter(source.layout.samples.items()))
    seconds = []
    for start, stop in {(0, min(_END_STEPS, steps)), (max(steps - _END_STEPS, 0), steps)}:
        coords = source.sample_coords(start, stop)
        times = coords.get("clock", coords.get(dim))
        if times is not None and (calendar_of(times) or (is_time_name(dim) and times.dtype.kind in "iuf")):
            seconds += [each for each in in_seconds(times).ravel().tolist() if math.isfinite(each)]
    return min(seconds, default=None), max(seconds, default=None)


def partitions(name: str) -> dict[str, str]:
    """What folders such as `site=north/` say of the files in them."""
    pairs = [folder.partition("=") for folder in name.split("/")[:-1]]
    return {key: unquote(value) for key, equals, value in pairs if equals and key.isidentifier()}

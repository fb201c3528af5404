"""What one file of a folder says of itself, and how it may differ from the others."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Generator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from urllib.parse import unquote

import numpy as np

from ormf.batches import batches
from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Layout, Part, Request, Source
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.matching import are_same_labels, digest_of_names, feature_names
from ormf.pipeline.sources.tables.names import is_time_name
from ormf.pipeline.sources.threads import in_threads
from ormf.pipeline.sources.times import calendar_of, in_seconds

Opener = Callable[[File, Part | None], Source]
_TIMES_AT_ONCE = 2**16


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
    """The times of a file's earliest and latest samples."""
    (dim, steps), ends = next(iter(source.layout.samples.items())), []
    for start, stop in batches(0, steps, _TIMES_AT_ONCE):
        coords = source.sample_coords(start, stop)
        times = coords.get("clock", coords.get(dim))
        if times is None or not (calendar_of(times) or (is_time_name(dim) and times.dtype.kind in "iuf")):
            break
        seconds = (seconds := in_seconds(times))[np.isfinite(seconds)]
        ends += [float(seconds.min()), float(seconds.max())] if seconds.size else []
    return min(ends, default=None), max(ends, default=None)


def _opened(name: str, file: File, open_file: Opener, is_latest: bool) -> tuple[Source, Part] | OrmfError:
    try:
        with ExitStack() as resources:
            source = resources.enter_context(open_file(file, None))
            if is_latest and source.layout.n_samples == 1:
                source.read(0, 1)  # an image's header may be all that there is of it
            (first, last), names = time_span(source), digest_of_names(source.layout)
            sizes = source.layout.n_samples, file.n_bytes, file.modified_ns
            part = Part(
                name, *sizes, source.seconds, first, last, source.memo, file.tag, names, source.status.members
            )
            resources.pop_all()
    except OrmfError as error:
        return error
    return source, part


def counted(
    files: Mapping[str, File],
    open_file: Opener,
    latest: Container[str],
    width: Callable[[], int],
    request: Request,
) -> Generator[tuple[str, tuple[Source, Part] | OrmfError]]:
    """Each file in order, open and described, or else what is wrong with it. `width()` are opened side by side."""
    names, counters, in_turn = deque(files), request.conventions.counters, 0
    while names:
        most, n_counters = width(), len(counters)
        some = [*islice(names, max(most, 1) if in_turn <= 0 and files[names[0]].is_worth_a_thread else 1)]
        tasks = [partial(_opened, name, files[name], open_file, name in latest) for name in some]
        found = deque(in_threads(tasks, len(tasks)))
        try:
            if len(some) > 1 and len(counters) > n_counters:  # which the earlier of these files must not see
                del counters[n_counters:]
                in_turn = len(some)
                continue
            while found:
                in_turn -= 1
                yield names.popleft(), found.popleft()
        finally:
            for source, _ in (each for each in found if isinstance(each, tuple)):
                source.close()


def partitions(name: str) -> dict[str, str]:
    """What folders such as `site=north/` say of the files in them."""
    pairs = [folder.partition("=") for folder in name.split("/")[:-1]]
    return {key: unquote(value) for key, equals, value in pairs if equals and key.isidentifier()}

"""Several variables over the same samples, as one matrix."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import ALL_FEATURES, Layout, Source


class SideBySide(Source):
    """Variables on one grid gain a dimension `variable`. Others are flattened into one `feature`."""

    def __init__(self, sources: Mapping[str, ArraySource], label: str) -> None:
        self._sources, self.identity = list(sources.values()), ""
        first, layouts = self._sources[0], [source.layout for source in self._sources]
        for name, layout in zip(sources, layouts, strict=True):
            if (list(layout.samples), layout.line) != (list(first.layout.samples), first.layout.line):
                raise OrmfError(
                    f"In {label}, {name} runs along {', '.join(layout.samples)} and {next(iter(sources))} along "
                    f"{', '.join(first.layout.samples)}; give variables that share their samples"
                )
        shortest = min(self._sources, key=lambda source: source.layout.n_samples)
        if not shortest.stored.dims and any(each.samples != shortest.layout.samples for each in layouts):
            raise OrmfError(f"The variables of {label} differ in length; give ones that share their samples")
        widths = [layout.n_features for layout in layouts]
        self._edges = [0, *itertools.accumulate(widths)]
        labels = {"variable": list(sources), "units": [str(each.attrs.get("units", "")) for each in layouts]}
        if not any(labels["units"]):
            del labels["units"]
        if max(widths) == 1:
            features, dim = {"variable": len(layouts)}, "variable"
        elif all(list(each.features.items()) == list(first.layout.features.items()) for each in layouts):
            features, dim = {"variable": len(layouts), **first.layout.features}, "variable"
        else:
            features, dim = {"feature": sum(widths)}, "feature"
        coords = {
            name: coord
            for name, coord in first.layout.coords.items()
            if set(coord.dims) <= {*shortest.layout.samples, *features} - {dim}
        }
        for name, values in labels.items():
            coords[name] = xr.Variable(dim, np.repeat(values, widths if dim == "feature" else 1))
        shared = {k: v for k, v in first.layout.attrs.items() if all(e.attrs.get(k) == v for e in layouts)}
        dtype = np.result_type(*(layout.dtype for layout in layouts))
        members = dict(zip(sources, layouts, strict=True))
        packings = {name: source.packing for name, source in sources.items()}
        self.layout = Layout(
            shortest.layout.samples, features, dtype, coords, shared, members, packings=packings
        )
        self.notes = shortest.notes
        settled = min(source.layout.n_samples - source.unsettled for source in self._sources)
        self.unsettled = self.layout.n_samples - settled
        self.chunk_samples = max(source.chunk_samples for source in self._sources)
        self._add_up()

    def _add_up(self) -> None:
        for source in self._sources:
            source.turns = self._sources[0].turns  # they share a file
        held = [source.stored.held_bytes for source in self._sources]
        bands = [source.band_bytes for source in self._sources]
        tiles = [
            source.overhead_bytes - a - b for source, a, b in zip(self._sources, held, bands, strict=True)
        ]
        self.overhead_bytes = sum(set(held)) + sum(bands) + 2 * max(tiles)  # one library is counted once
        self.needs_restaging = any(source.needs_restaging for source in self._sources)
        self.chunk_features = self._sources[0].chunk_features

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        for source, (left, right) in zip(self._sources, itertools.pairwise(self._edges), strict=True):
            first, end = max(left, features.start), min(right, features.stop)
            if first < end:
                target = out[:, first - features.start : end - features.start]
                source.read_into(target, start, slice(first - left, end - left))
        return out

    def stamps(self) -> np.ndarray | None:
        found = [stamps for source in self._sources if (stamps := source.stamps()) is not None]
        return np.vstack(found) if len(found) == len(self._sources) else super().stamps()

    def conform(self, layout: Layout) -> None:
        if layout.dtype.kind == self.layout.dtype.kind == "f":
            self.layout = replace(self.layout, dtype=layout.dtype)
            for source in self._sources:
                source.conform(layout)
                source.turns = self._sources[0].turns

    def shrink(self) -> None:
        for source in self._sources:
            source.shrink()
        self._add_up()

    def spread(self, n_bytes: int) -> None:
        for source in self._sources:
            source.spread(n_bytes // 2)
        self._add_up()

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        coords = self._sources[0].sample_coords(start, stop)
        others = self._sources[0].layout.features.keys() - self.layout.features.keys()
        return {name: coord for name, coord in coords.items() if not others & set(coord.dims)}

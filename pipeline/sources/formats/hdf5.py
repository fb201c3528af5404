"""HDF5 files, with dimension labels and scales as names and coordinates."""

from __future__ import annotations

import posixpath
from contextlib import ExitStack
from typing import Any

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field, choose_field, described
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.growth import settle_file

# Whole chunks are read once each, so HDF5's own chunk cache has little to do.
CHUNK_CACHE_BYTES = 1 << 20
_METADATA_CACHE_BYTES = 2 << 20
# The library, and its caches: an entry of the chunk index takes several times its size on disk.
LIBRARY_BYTES = 32 << 20
_NOT_A_COORDINATE = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    root = open_root(file, resources)
    fields = {name: as_field(node) for name, node in datasets(root).items()}
    name, coords = choose_field(fields, request.var, file.label)
    dataset = fields[name].array
    for dim, scales in zip(fields[name].dims or (), dataset.dims, strict=False):
        if len(scales) and scales[0].ndim == 1 and _holds_values(scales[0]):
            coords[dim] = Field(scales[0], (dim,), as_field(scales[0]).attrs)
    source = ArraySource(
        fields[name], file.label, request.sample_dims, coords, threads=1, held_bytes=LIBRARY_BYTES
    )
    source.variable = name
    if dataset.maxshape[source.order[0]] != dataset.shape[source.order[0]]:
        times = coords.get(source.layout.sample_dim)
        settle_file(source, dataset.fillvalue, times and times.array.fillvalue, file)
    return source


def open_root(file: File, resources: ExitStack) -> Any:
    h5py = require("h5py", "hdf5")
    handle = file.path if file.is_local else resources.enter_context(file.open())
    root = resources.enter_context(h5py.File(handle, "r", rdcc_nbytes=CHUNK_CACHE_BYTES))
    cache = root.id.get_mdc_config()
    cache.set_initial_size = True
    cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE_BYTES
    root.id.set_mdc_config(cache)
    return root


def datasets(root: Any) -> dict[str, Any]:
    found = {}

    def visit(name: str, node: Any) -> None:
        if getattr(node, "shape", None) is not None and _holds_values(node):
            found[name] = node

    root.visititems(visit)
    return found


def as_field(dataset: Any) -> Field:
    attrs = {name: dataset.attrs[name] for name in dataset.attrs if name not in _BOOKKEEPING}
    names = [dim.label or (posixpath.basename(dim[0].name) if len(dim) else "") for dim in dataset.dims]
    if dataset.is_scale and dataset.ndim == 1:
        names = [posixpath.basename(dataset.name)]
    dims = tuple(name or f"dim_{axis}" for axis, name in enumerate(names))
    return Field(dataset, dims if any(names) or not names else None, attrs, dataset.chunks, order="C")


def text_attr(node: Any, name: str) -> str:
    return str(described({"text": node.attrs.get(name, "")}).get("text", ""))


def _holds_values(dataset: Any) -> bool:
    return not text_attr(dataset, "NAME").startswith(_NOT_A_COORDINATE)

"""HDF5 files, netCDF-4 among them, with dimension labels and scales as names and coordinates."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field, text_of
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5_chunks
from ormf.pipeline.sources.growth import settle_file
from ormf.pipeline.sources.packing import UNWRITTEN
from ormf.pipeline.sources.variables import open_variables
from ormf.pipeline.sources.views import spelled

# Whole chunks are read once each, so HDF5's own chunk cache has little to do.
CHUNK_CACHE_BYTES = 1 << 20
_METADATA_CACHE_BYTES = 2 << 20
# The library, and its caches: an entry of the chunk index takes several times its size on disk.
LIBRARY_BYTES = 32 << 20
_LEAST_MARK = 32767  # of netCDF's marks for what was never written
_NOT_A_COORDINATE = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    return open_datasets(datasets(open_root(file, resources), file, request.var), file, request)


def open_datasets(found: dict[str, Any], file: File, request: Request, is_netcdf: bool = False) -> Source:
    def settle(source: ArraySource) -> None:
        dataset, axis = source.stored.array, source.order[0]
        for path in {each.file_name for each in dataset.virtual_sources()} if dataset.is_virtual else ():
            # The library would make up fill values for it. A dot is this file, and % begins a pattern.
            if path != "." and "%" not in path and not (Path(dataset.file.filename).parent / path).exists():
                raise _missing(file, dataset.name, path)
        if dataset.maxshape[axis] != dataset.shape[axis]:
            settle_file(source)

    root: Any = next((node.file.attrs for node in found.values()), {})
    fields = {name: as_field(node, is_netcdf or "_NCProperties" in root) for name, node in found.items()}
    texts = {name: root[name] for name in root if root.get_id(name).dtype.kind in "SOfiu"}
    return open_variables(fields, request, file.label, settle=settle, attrs=texts)


def open_root(file: File, resources: ExitStack) -> Any:
    """The file is not locked, so that the program that writes it can go on."""
    handle = file.path if file.is_local else resources.enter_context(file.open())
    open_with = partial(require("h5py", "hdf5").File, handle, "r", rdcc_nbytes=CHUNK_CACHE_BYTES)
    try:
        root = open_with(locking=False)
    except OSError as error:
        if "already open for write" in str(error):
            root = open_with(locking=False, swmr=True)  # not the default, as it lets truncated files pass
        elif "locking" in str(error):
            root = open_with()  # this process has it open already, and HDF5 wants the same flags
        else:
            raise
    resources.enter_context(root)
    cache = root.id.get_mdc_config()
    cache.set_initial_size = True
    cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE_BYTES
    root.id.set_mdc_config(cache)
    return root


def datasets(root: Any, file: File, var: str | None) -> dict[str, Any]:
    """Every array once, those in linked files too, under the name that `var` gives it or else its own."""
    h5py, seen = require("h5py", "hdf5"), {root.id}
    asked = {name.strip("/ ") for name in (var or "").split(",")}

    def walk(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key in group:
            name, link = prefix + key, group.get(key, getlink=True)
            is_asked = any(f"{each}/".startswith(f"{name}/") for each in asked)
            is_external = isinstance(link, h5py.ExternalLink)
            if isinstance(link, h5py.SoftLink) and not is_asked:
                continue
            node = group.get(key) if file.is_local or not is_external else None
            if node is None and is_external and (is_asked or var is None):
                raise _missing(file, name, link.filename)
            if node is None or (node.id in seen and not is_asked):
                continue
            seen.add(node.id)
            if isinstance(node, h5py.Group):
                yield from walk(node, f"{name}/")
            elif getattr(node, "shape", None) is not None and _holds_values(node):
                yield name.replace("_nc4_non_coord_", ""), node

    return dict(walk(root, ""))


def _missing(file: File, name: str, path: str) -> OrmfError:
    return OrmfError(
        f"{name} in {file.label} is kept in {path}, which cannot be opened; "
        "put that beside it on a local disk, or choose another --var"
    )


def as_field(dataset: Any, is_netcdf: bool = False) -> Field:
    attrs = {name: dataset.attrs[name] for name in dataset.attrs if name not in _BOOKKEEPING}
    fill = dataset.fillvalue if dataset.dtype.kind in "biuf" else None
    # A variable that is not filled beforehand has no fill value in HDF5, but netCDF's writers still use their mark.
    if is_netcdf or (fill and abs(float(fill)) >= _LEAST_MARK):
        mark = unwritten_mark(dataset.dtype)
        if mark is not None and (is_netcdf or fill == mark) and "_FillValue" not in attrs:
            attrs[UNWRITTEN] = mark
    scales = [dim[0] if len(dim) else None for dim in dataset.dims]
    names = [
        dim.label or (posixpath.basename(scale.name) if scale else "")
        for dim, scale in zip(dataset.dims, scales, strict=True)
    ]
    if dataset.is_scale and dataset.ndim:
        names[0] = posixpath.basename(dataset.name)
    dims = tuple(name or f"dim_{axis}" for axis, name in enumerate(names))
    if dataset.dtype == "S1" and dataset.ndim > 1:
        return Field(spelled(dataset), dims[:-1], attrs)
    stored = Field(dataset, dims if any(names) or not names else None, attrs, dataset.chunks, order="C")
    stored.fill, stored.held_bytes, stored.read_into = fill, LIBRARY_BYTES, hdf5_chunks.reader(dataset)
    for dim, scale in zip(dims, scales, strict=True):
        if scale and scale.ndim == 1 and _holds_values(scale):
            stored.coords[dim] = as_field(scale)
            stored.coords[dim].dims = (dim,)
    return stored


def unwritten_mark(dtype: np.dtype[Any]) -> Any:
    """What netCDF reads where nothing was written. Bytes have no such mark, as they use their whole range."""
    if dtype.kind not in "fiu" or dtype.itemsize < (4 if dtype.kind == "f" else 2):
        return None
    return dtype.type(require("netCDF4", "hdf5").default_fillvals[dtype.str[1:]])


def _holds_values(dataset: Any) -> bool:
    return not text_of(dataset.attrs, "NAME").startswith(_NOT_A_COORDINATE)

"""Zarr v2 and v3: a bare array or a group, in a folder, a zip file or an object store."""

from __future__ import annotations

import base64
import posixpath
import struct
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.zip import ZipFileSystem
from zarr.storage import FsspecStore, LocalStore, ZipStore

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.fields import Field, default_dims, refuse_var
from ormf.pipeline.sources.files import ZARR_MARKERS, File
from ormf.pipeline.sources.formats import anndata, ome_zarr
from ormf.pipeline.sources.formats.zarr_chunks import ChunkReader
from ormf.pipeline.sources.formats.zarr_growth import Folder, settle
from ormf.pipeline.sources.threads import THREADS
from ormf.pipeline.sources.variables import Settle, open_array, open_variables


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    if not file.is_folder and file.suffix == ".zip":
        return _source(_open_zip(file, resources), file.label, request, None)  # a zip file is written whole
    path = file.path.rstrip("/")
    node = _open(file, path)
    if isinstance(node, zarr.Array) and request.var is None and _field(node).dims:
        # An array that is named by its path has its coordinates in the group above it.
        above, name = posixpath.split(path)
        if any(file.fs.exists(f"{above}/{marker}") for marker in ("zarr.json", ".zgroup")):
            path, node, request = above, _open(file, above), replace(request, var=name)
    return _source(node, file.label, request, partial(_settle, folder=Folder(file.fs, path)))


def open_node(node: Any, label: str, request: Request) -> Source:
    """An array or a group that the user has opened."""
    folder = Folder(LocalFileSystem(), str(node.store.root)) if isinstance(node.store, LocalStore) else None
    return _source(node, label, request, partial(_settle, folder=folder))


def _settle(source: ArraySource, folder: Folder | None) -> None:
    if isinstance(source.stored.array, zarr.Array):
        settle(source, folder)


def _source(node: Any, label: str, request: Request, settle: Settle | None) -> Source:
    if isinstance(node, zarr.Array):
        refuse_var(request.var, label)
        return open_array(_field(node), request, label, THREADS, settle)
    with warnings.catch_warnings(action="ignore"):  # about stray files in the group's folder
        # A job that began by reading one of its arrays as any other goes on so.
        if anndata.is_anndata(node) and request.conventions.dim != default_dims(2)[0]:
            return anndata.open_group(node, label, request)
        members = dict(sorted(node.members(max_depth=None), key=lambda member: member[0]))
    fields = {name: _field(member) for name, member in members.items() if isinstance(member, zarr.Array)}
    groups = {"": node} | {name: member for name, member in members.items() if name not in fields}
    if images := ome_zarr.images(groups, fields, request.var):
        fields = fields | images if request.var else images
    return open_variables(fields, request, label, THREADS, settle, node.attrs)


def _open(file: File, path: str) -> Any:
    if file.is_local:
        return _root(LocalStore(path, read_only=True))
    store = FsspecStore.from_mapper(file.fs.get_mapper(path), read_only=True)
    return _root(store, listable="http" not in file.fs.protocol)


def _root(store: Any, path: str = "", listable: bool = True) -> Any:
    """Each array's own metadata is read where it can be found, since a consolidated copy goes stale."""
    try:
        return zarr.open_array(store, path=path, mode="r")
    except (zarr.errors.NodeTypeValidationError, zarr.errors.ContainsGroupError, FileNotFoundError):
        return zarr.open_group(store, path=path, mode="r", use_consolidated=False if listable else None)


def _open_zip(file: File, resources: ExitStack) -> Any:
    archive = ZipFileSystem(resources.enter_context(file.open()), skip_instance_cache=True)
    found = [name for name in archive.zip.namelist() if posixpath.basename(name) in ZARR_MARKERS]
    if not found:
        raise OrmfError(f"{file.label} holds no zarr store; unpack it and give the files inside")
    root = posixpath.dirname(min(found, key=lambda name: name.count("/")))
    if not file.is_local:
        members = AsyncFileSystemWrapper(archive, asynchronous=True)
        missing = KeyError, FileNotFoundError  # the first is what fsspec raises up to 2026.6
        return _root(FsspecStore(members, True, root, allowed_exceptions=missing))
    store = ZipStore(file.path, mode="r")
    node = _root(store, root)
    resources.callback(store.close)
    return node


def _field(array: Any) -> Field:
    attrs = dict(array.attrs)
    names = attrs.get("_ARRAY_DIMENSIONS", getattr(array.metadata, "dimension_names", None))
    dims = tuple(names) if names is not None and all(names) else None
    if array.metadata.zarr_format == 2 and dims and array.metadata.fill_value:
        # xarray keeps the mark of a gap in the fill value of a v2 array. But zero is zarr's default.
        attrs.setdefault("_FillValue", array.metadata.fill_value)
    declared = attrs.get("_FillValue")
    if isinstance(declared, str) and array.dtype.kind == "f" and declared.endswith("="):
        (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(declared))  # as xarray writes it in v3
    return Field(
        array,
        () if array.ndim == 0 else dims,
        attrs,
        array.chunks,
        read_into=ChunkReader(array),
        fill=0 if array.fill_value is None else array.fill_value,
    )

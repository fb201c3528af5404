"""NumPy's .npy and .npz, and the .npz in which SciPy saves a sparse matrix."""

from __future__ import annotations

import math
import struct
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.boxes import TILE_BYTES
from ormf.pipeline.sources.fields import Field, default_dims, refuse_var
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.variables import open_variables
from ormf.pipeline.sources.views import after, deferred, raw

_ZIP_NAME_LENGTHS_AT = 26  # in a member's local header, which its name, extra field and data follow


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    handle = resources.enter_context(file.open())
    if file.suffix == ".npy":
        refuse_var(request.var, file.label)
        shape, order, dtype = _header(handle)
        if handle.tell() + math.prod(shape) * dtype.itemsize > file.n_bytes and not dtype.hasobject:
            raise EOFError("it is shorter than its header says")
        stored = Field(raw(after(handle, handle.tell()), shape, dtype, order), order=order)
        return ArraySource(stored, file.label, request.sample_dims, threads=1)

    archive = resources.enter_context(zipfile.ZipFile(handle))
    members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
    fields = {name: _member(archive, info, resources) for name, info in members.items()}
    if {"format", "shape", "data"} <= set(fields):
        refuse_var(request.var, file.label)
        return _sparse(file, archive, fields, request)
    in_file_order = request.sample_dims in ((), ("0",), ("sample",), ("0", "1"))
    for name, stored in fields.items():
        if members[name].compress_type != zipfile.ZIP_STORED and not (in_file_order and stored.order == "C"):
            whole = deferred(stored.shape, stored.dtype, partial(_load, archive, name))
            fields[name] = Field(whole, held_bytes=members[name].file_size)
        else:
            stored.held_bytes = TILE_BYTES
    return open_variables(fields, request, file.label)


def _header(handle: IO[bytes]) -> tuple[tuple[int, ...], str, np.dtype[Any]]:
    formats = np.lib.format
    read = (
        formats.read_array_header_1_0 if formats.read_magic(handle)[0] == 1 else formats.read_array_header_2_0
    )
    shape, fortran, dtype = read(handle)
    return shape, "F" if fortran else "C", dtype


def _load(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, resources: ExitStack) -> Field:
    with archive.open(info) as member:
        shape, order, dtype = _header(member)
        start = member.tell()
    if info.compress_type != zipfile.ZIP_STORED:
        return Field(raw(_streams(archive, info, start, resources), shape, dtype, order), order=order)
    handle: Any = archive.fp
    handle.seek(info.header_offset + _ZIP_NAME_LENGTHS_AT)
    start += sum(struct.unpack("<HH", handle.read(4))) + handle.tell()
    return Field(raw(after(handle, start), shape, dtype, order), order=order)


def _streams(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, start: int, resources: ExitStack
) -> Callable[[int], IO[bytes]]:
    """A compressed member can only be read forwards. With two places in it, looking ahead stays linear."""
    streams: list[IO[bytes]] = []

    def handle_at(offset: int) -> IO[bytes]:
        if not streams:
            streams.extend(resources.enter_context(archive.open(info)) for _ in range(2))
        behind = [stream for stream in streams if stream.tell() <= start + offset]
        stream = max(behind, key=lambda s: s.tell()) if behind else min(streams, key=lambda s: s.tell())
        if not behind:
            stream.seek(0)
        while (gap := start + offset - stream.tell()) and stream.read(min(gap, TILE_BYTES // 4)):
            pass  # `seek` would inflate 16 MB at a time
        return stream

    return handle_at


def _sparse(file: File, archive: zipfile.ZipFile, fields: dict[str, Field], request: Request) -> ArraySource:
    import scipy.sparse

    from ormf.pipeline.sources import sparse

    shape, data = _load(archive, "shape").tolist(), fields["data"].array
    if len(shape) != 2:
        raise OrmfError(f"{file.label} is a sparse array of shape {shape}; save it as a matrix")
    kind = _load(archive, "format").astype(str).item()
    by_rows = sparse.along_rows(default_dims(2), request.sample_dims, file.label)
    if kind in ("csr", "csc"):
        indices, indptr = fields["indices"].array, _load(archive, "indptr")
        stored = sparse.compressed(data, indices, indptr, shape, kind == "csr", by_rows)
        stored.held_bytes += indptr.nbytes
    else:

        def load() -> Any:
            with file.open() as handle:
                return scipy.sparse.load_npz(handle)

        stored = sparse.loaded(shape, data.dtype, math.prod(data.shape), load, by_rows)
    return ArraySource(stored, file.label, request.sample_dims, threads=1)

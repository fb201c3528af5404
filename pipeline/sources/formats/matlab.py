"""MATLAB files, with their axes in MATLAB's order."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse

from ormf.errors import OrmfError
from ormf.pipeline.sources import sparse
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.fields import Field, default_dims, text_of
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5
from ormf.pipeline.sources.variables import open_variables
from ormf.pipeline.sources.views import deferred, transposed

_DTYPES = {"double": "float64", "single": "float32", "logical": "bool", "sparse": "float64"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# The header of a sparse matrix does not count its values. Each takes at least about a byte of the file.
_SPARSE_VALUES_PER_BYTE = 1


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    handle = resources.enter_context(file.open())
    if scipy.io.matlab.matfile_version(handle)[0] == 2:
        found = _hdf5_variables(hdf5.datasets(hdf5.open_root(file, resources), file, request.var), request)
    else:
        found = {entry[0]: _whole(file, handle, request, *entry) for entry in scipy.io.whosmat(handle)}
    return open_variables(found, request, file.label)


def _by_rows(request: Request) -> bool:
    return not {"1", "-1", default_dims(2)[1]} & set(request.sample_dims)


def _whole(
    file: File, handle: IO[bytes], request: Request, name: str, shape: tuple[int, ...], kind: str
) -> Field:
    """Before version 7.3, a variable can only be loaded whole."""

    def load() -> Any:
        values = scipy.io.loadmat(handle, variable_names=[name])[name]
        if values.dtype.kind == "c":  # the list of variables does not tell
            raise OrmfError(f"{name} in {file.label} holds complex numbers; ormf needs real numbers")
        return values

    dtype = np.dtype(_DTYPES.get(kind, object))
    if kind in ("sparse", "logical") and len(shape) == 2:  # either may be sparse
        count = min(math.prod(shape), file.n_bytes * _SPARSE_VALUES_PER_BYTE)
        return sparse.loaded(shape, dtype, count, lambda: scipy.sparse.coo_array(load()), _by_rows(request))
    held_bytes = 2 * math.prod(shape) * dtype.itemsize  # as read, and as array
    return Field(deferred(shape, dtype, load), held_bytes=held_bytes)


def _hdf5_variables(datasets: dict[str, Any], request: Request) -> dict[str, Field]:
    found = {}
    for name, node in datasets.items():
        group = node.parent
        if "MATLAB_sparse" in group.attrs and name.endswith("/data"):
            shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
            stored = sparse.compressed(node, group["ir"], group["jc"], shape, False, _by_rows(request))
            stored.held_bytes += hdf5.LIBRARY_BYTES
            found[name.removesuffix("/data")] = stored
        elif not (
            name.startswith("#")
            or "MATLAB_sparse" in group.attrs
            or text_of(node.attrs, "MATLAB_class") == "char"
        ):
            chunks = node.chunks and node.chunks[::-1]
            found[name] = Field(transposed(node), chunks=chunks, order="F", held_bytes=hdf5.LIBRARY_BYTES)
    return found

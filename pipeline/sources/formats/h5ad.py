"""AnnData files. They are read with h5py, since anndata loads every layer and embedding at once."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ormf.pipeline.sources import sparse
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5
from ormf.pipeline.sources.variables import choose_one
from ormf.pipeline.sources.views import View

_DIMS = ("obs", "var")


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    root = hdf5.open_root(file, resources)
    nodes = {"X": root.get("X"), "raw/X": root.get("raw/X", root.get("raw.X"))}
    nodes |= {f"layers/{name}": node for name, node in root.get("layers", {}).items()}
    shapes = {name: _shape(node) for name, node in nodes.items() if node is not None}
    var = f"layers/{request.var}" if f"layers/{request.var}" in shapes else request.var
    var = {"raw": "raw/X", "raw.X": "raw/X"}.get(var or "", var)
    name = choose_one(shapes, shapes, "X" if var is None and "X" in shapes else var, file.label)
    node = nodes[name]
    if hasattr(node, "shape"):
        stored = Field(node, chunks=node.chunks, order="C")
    else:
        kind = hdf5.text_attr(node, "encoding-type") or hdf5.text_attr(node, "h5sparse_format")
        by_rows = sparse.along_rows(_DIMS, request.sample_dims, file.label)
        stored = sparse.compressed(
            node["data"], node["indices"], node["indptr"], shapes[name], kind.startswith("csr"), by_rows
        )
    stored.dims = _DIMS
    tables = root.get("obs"), root.get("raw/var", root.get("raw.var")) if name == "raw/X" else root.get("var")
    stored.coords = {
        dim: Field(_names(table), (dim,)) for dim, table in zip(_DIMS, tables, strict=True) if table
    }
    stored.held_bytes += hdf5.LIBRARY_BYTES
    source = ArraySource(stored, file.label, request.sample_dims, threads=1)
    source.variable = name
    return source


def _shape(node: Any) -> tuple[int, ...]:
    shape = (
        node.shape if hasattr(node, "shape") else node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
    )
    return tuple(map(int, shape))


def _names(table: Any) -> Any:
    if hasattr(table, "shape"):  # before anndata 0.7, a table was an array of records, its index first
        return View(table.shape, object, lambda box: table.fields(table.dtype.names[0])[box])
    index = table[table.attrs["_index"]]
    if hasattr(index, "shape"):
        return index
    if "values" in index:
        return index["values"]
    return View(index["codes"].shape, object, lambda box: index["categories"][:][index["codes"][box]])

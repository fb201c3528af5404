"""AnnData, in HDF5 or zarr. It is read without anndata, which loads every layer and embedding at once."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ormf.pipeline.sources import sparse
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.fields import Field, text_of
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5
from ormf.pipeline.sources.variables import choose_one
from ormf.pipeline.sources.views import View

_DIMS = ("obs", "var")


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    return open_group(hdf5.open_root(file, resources), file.label, request)


def is_anndata(root: Any) -> bool:
    return text_of(root.attrs, "encoding-type") == "anndata" or all(name in root for name in ("X", *_DIMS))


def open_group(root: Any, label: str, request: Request) -> ArraySource:
    """`root` is h5py's or zarr's."""
    nodes = {"X": root.get("X"), "raw/X": root.get("raw/X", root.get("raw.X"))}
    nodes |= {
        f"{kind}/{name}": root[kind][name]
        for kind in ("layers", "obsm")
        if _is_group(root.get(kind))
        for name in root[kind]
    }
    shapes = {name: _shape(node) for name, node in nodes.items() if _shape(node)}
    var = f"layers/{request.var}" if f"layers/{request.var}" in shapes else request.var
    var = {"raw": "raw/X", "raw.X": "raw/X"}.get(var or "", var)
    name = choose_one(shapes, shapes, "X" if var is None and "X" in shapes else var, label)
    node = nodes[name]
    if not _is_group(node):
        stored = Field(node, chunks=node.chunks, order="C")
    else:
        kind = text_of(node.attrs, "encoding-type") or text_of(node.attrs, "h5sparse_format")
        by_rows = sparse.along_rows(_DIMS, request.sample_dims, label)
        stored = sparse.compressed(
            node["data"], node["indices"], node["indptr"], shapes[name], kind.startswith("csr"), by_rows
        )
    stored.dims = _DIMS
    tables = root.get("obs"), root.get("raw/var", root.get("raw.var")) if name == "raw/X" else root.get("var")
    stored.coords = {
        dim: Field(_names(table), (dim,))
        for dim, table in zip(_DIMS, tables, strict=True)
        if table is not None and (dim == "obs" or not name.startswith("obsm/"))
    }
    stored.held_bytes += hdf5.LIBRARY_BYTES
    source = ArraySource(stored, label, request.sample_dims, threads=1)
    source.variable = name
    return source


def _is_group(node: Any) -> bool:
    return node is not None and not hasattr(node, "shape")


def _shape(node: Any) -> tuple[int, ...]:
    """Empty for what is no matrix."""
    if _is_group(node):
        return tuple(map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape", ()))))
    return tuple(getattr(node, "shape", ()))


def _names(table: Any) -> Any:
    if not _is_group(table):  # before anndata 0.7, a table was an array of records, its index first
        return View(table.shape, object, lambda box: table[box][table.dtype.names[0]])
    index = table[table.attrs["_index"]]
    if not _is_group(index):
        return index
    if "values" in index:
        return index["values"]
    return View(index["codes"].shape, object, lambda box: index["categories"][:][index["codes"][box]])

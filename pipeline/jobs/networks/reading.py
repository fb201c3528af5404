"""Graphs from edge lists, Matrix Market and MATLAB files, with the user's own names for the nodes."""

from __future__ import annotations

import gzip
import os
from dataclasses import dataclass, replace
from typing import IO, Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

from ormf.errors import OrmfError
from ormf.motifs.graph import Graph
from ormf.pipeline.jobs.networks.rows import Listed, SizeCheck, read_rows
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.files import File, locate, opening, redact
from ormf.pipeline.sources.matching import look_alikes
from ormf.pipeline.spreadsheet import as_text


@dataclass(frozen=True)
class Network:
    graph: Graph
    labels: list[str]
    name: str
    notes: list[str]
    groups: sparse.csr_array | None = None
    """Of a hypergraph: 1 for each member, as (group, node), the oldest group first. Its graph is the pairs that met."""

    def nodes_of(self, labels: list[str]) -> np.ndarray:
        """The number of each node, or -1 for a label that the graph lacks."""
        # A label may come back from one of our own files, behind the apostrophe that kept it text.
        numbers = {_key(as_text(label)): number for number, label in enumerate(self.labels)}
        numbers.update((_key(label), number) for number, label in enumerate(self.labels))
        return np.array([numbers.get(_key(label), -1) for label in labels], np.int32)


def _key(label: str) -> str:
    """The same for a letter with an accent, whether that is stored as one character or as two."""
    return normalize("NFC", label)


def read_network(
    location: str | os.PathLike[str], check_size: SizeCheck = lambda nodes, edges: None
) -> Network:
    with opening(redact(os.fspath(location))):
        file, _ = locate(location)
        if not file.is_folder and (matrix := _matrix(file, check_size)) is not None:
            return _from_matrix(matrix, file.label)
    found = read_rows(location, check_size)
    if found.is_grouped:
        return _from_groups(found, check_size)
    if found.has_more_columns:
        found.notes.append(f"Every row of {found.name} counts as one edge; its other columns are not used")
    labels, ends = numbered(found, found.nodes)
    return _network(ends[:, 0], ends[:, 1], labels, found.name, found.notes)


def _matrix(file: File, check_size: SizeCheck) -> sparse.coo_array | None:
    with file.open() as stored:
        handle: Any = gzip.GzipFile(fileobj=stored) if file.suffix == ".gz" else stored
        is_market = handle.read(14).lower() == b"%%matrixmarket"
        handle.seek(0)
        if is_market:
            return _market(handle, check_size)
        return _matlab(handle, file, check_size) if file.suffix == ".mat" else None


def numbered(found: Listed, nodes: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The labels of some of `found.nodes`, and those nodes in the labels' order, which is not the order of the rows."""
    used = np.flatnonzero(np.bincount(nodes.ravel(), minlength=1))
    spellings = [found.labels[at] for at in used.tolist()]
    first_spelling = {_key(label): label for label in reversed(spellings)}
    keys = sorted(first_spelling, key=lambda key: (len(key), key))
    numbers, renumbered = (
        {key: number for number, key in enumerate(keys)},
        np.zeros(len(found.labels), np.int32),
    )
    renumbered[used] = [numbers[_key(label)] for label in spellings]
    labels = [first_spelling[key] for key in keys]
    found.notes += look_alikes(labels, "nodes")
    return labels, renumbered[nodes]


def meetings(groups: sparse.csr_array) -> int:
    """How often two nodes share a group, counted both ways."""
    return int((np.diff(groups.indptr).astype(int) ** 2).sum())


def _from_groups(found: Listed, check_size: SizeCheck) -> Network:
    labels, members = numbered(found, found.nodes[:, 1])
    if found.times is None:
        found.notes.append(
            f"{found.name} has no time, so its groups are taken to be listed from the oldest on"
        )
    order = np.arange(len(members)) if found.times is None else np.argsort(found.times, kind="stable")
    ends = pd.factorize(found.nodes[order, 0])[0], members[order]
    if not len(members):
        raise OrmfError(f"{found.name} has no rows; give a group and one of its nodes on each line")
    groups = sparse.csr_array((np.ones(len(members), bool), ends)).astype(np.float32)
    check_size(len(labels), meetings(groups))
    met = (groups.T @ groups).tocoo()
    return replace(_network(met.row, met.col, labels, found.name, found.notes), groups=groups)


def _from_matrix(matrix: sparse.coo_array, name: str) -> Network:
    linked = (matrix.data != 0) & ~np.isnan(matrix.data)
    labels = [str(number) for number in range(1, matrix.shape[0] + 1)]
    notes = [f"The nodes of {name} are named by their row numbers, from 1"]
    return _network(matrix.row[linked], matrix.col[linked], labels, name, notes)


def _network(
    sources: np.ndarray, targets: np.ndarray, labels: list[str], name: str, notes: list[str]
) -> Network:
    if not (sources != targets).any():
        raise OrmfError(f"{name} has no edge between two different nodes; give two nodes on each line")
    return Network(Graph.from_edges(sources, targets, len(labels)), labels, name, notes)


def _market(handle: IO[bytes], check_size: SizeCheck) -> sparse.coo_array:
    sizes = next((line for line in handle if line.strip() and not line.startswith(b"%")), b"").split()
    if len(sizes) < 2:
        raise OrmfError("The matrix has no line with its size below the banner; save it again as .mtx")
    rows, columns = int(sizes[0]), int(sizes[1])
    if rows != columns:
        raise OrmfError(f"The matrix is {rows} × {columns}; an adjacency matrix must be square")
    check_size(rows, int(sizes[2]) if len(sizes) > 2 else rows * columns)
    handle.seek(0)
    return sparse.coo_array(scipy.io.mmread(handle))


def _matlab(handle: IO[bytes], file: File, check_size: SizeCheck) -> sparse.coo_array:
    if scipy.io.matlab.matfile_version(handle)[0] == 2:
        return _matlab_hdf5(handle, file, check_size)
    listed = scipy.io.whosmat(handle)
    shapes = {name: shape for name, shape, kind in listed if kind not in ("char", "cell", "struct")}
    if "Problem" in (name for name, _, _ in listed):  # as the SuiteSparse collection wraps a matrix
        check_size(0, file.n_bytes // 4)
        matrix = scipy.io.loadmat(handle, variable_names=["Problem"], simplify_cells=True)["Problem"]["A"]
        _adjacency_name({"Problem.A": matrix.shape}, file.label)
        return sparse.coo_array(matrix)
    name = _adjacency_name(shapes, file.label)
    size = shapes[name][0]
    # The header does not count a sparse matrix's values. An edge takes about four bytes of the file.
    is_sparse = any(entry[0] == name and entry[2] in ("sparse", "logical") for entry in listed)
    check_size(size, file.n_bytes // 4 if is_sparse else size * size // 4)
    return sparse.coo_array(scipy.io.loadmat(handle, variable_names=[name])[name])


def _matlab_hdf5(handle: IO[bytes], file: File, check_size: SizeCheck) -> sparse.coo_array:
    with require("h5py", "hdf5").File(handle, "r") as root:
        shapes: dict[str, tuple[int, ...]] = {
            name: (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
            if "MATLAB_sparse" in node.attrs
            else getattr(node, "shape", ())
            for name, node in root.items()
        }
        name = _adjacency_name(shapes, file.label)
        node, size = root[name], shapes[name][0]
        if "MATLAB_sparse" not in node.attrs:
            check_size(size, size * size // 4)
            return sparse.coo_array(node[()])
        check_size(size, len(node["ir"]) // 2)
        return sparse.csc_array(
            (node["data"][()], node["ir"][()], node["jc"][()]), shape=(size, size)
        ).tocoo()


def _adjacency_name(shapes: dict[str, tuple[int, ...]], label: str) -> str:
    square = [name for name, shape in shapes.items() if len(shape) == 2 and shape[0] == shape[1] > 1]
    if "A" in square or len(square) == 1:
        return "A" if "A" in square else square[0]
    found = f"several square matrices ({', '.join(square)})" if square else "no square matrix"
    raise OrmfError(f"{label} holds {found}; save the adjacency matrix under the name A")

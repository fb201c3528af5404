"""Graphs from edge lists, Matrix Market and MATLAB files, with the user's own names for the nodes."""

from __future__ import annotations

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any
from unicodedata import normalize

import numpy as np
import scipy.io
from scipy import sparse

from ormf.errors import OrmfError
from ormf.motifs.graph import Graph
from ormf.pipeline.jobs.networks.edge_lists import EdgeList, read_edge_list
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.files import File, locate, opening, redact
from ormf.pipeline.sources.matching import look_alikes
from ormf.pipeline.spreadsheet import as_text

SizeCheck = Callable[[int, int], None]
"""Is told the numbers of nodes and of stored edges, as soon as they are known, and may refuse."""


@dataclass(frozen=True)
class Network:
    graph: Graph
    labels: list[str]
    name: str
    notes: list[str]

    def nodes_of(self, labels: list[str]) -> np.ndarray:
        """The number of each node, or -1 for a label that the graph lacks."""
        # A label may come back from one of our own files, behind the apostrophe that kept it text.
        numbers = {_key(as_text(label)): number for number, label in enumerate(self.labels)}
        numbers.update((_key(label), number) for number, label in enumerate(self.labels))
        return np.array([numbers.get(_key(label), -1) for label in labels], np.int32)


def _key(label: str) -> str:
    """The same for a letter with an accent, whether that is stored as one character or as two."""
    return normalize("NFC", label)


def _one_file(location: str | os.PathLike[str]) -> File:
    file, _ = locate(location)
    if file.is_folder:
        raise OrmfError(f"{file.label} is not one file; give an edge list, a .mtx or a .mat file")
    return file


def read_pairs(location: str | os.PathLike[str], check_size: SizeCheck) -> EdgeList:
    with opening(redact(os.fspath(location))):
        return read_edge_list(_one_file(location), check_size)


def read_network(
    location: str | os.PathLike[str], check_size: SizeCheck = lambda nodes, edges: None
) -> Network:
    with opening(redact(os.fspath(location))):
        file = _one_file(location)
        with file.open() as stored:
            handle: Any = gzip.GzipFile(fileobj=stored) if file.suffix == ".gz" else stored
            is_market = handle.read(14).lower() == b"%%matrixmarket"
            handle.seek(0)
            if is_market:
                return _from_matrix(_market(handle, check_size), file.label)
            if file.suffix == ".mat":
                return _from_matrix(_matlab(handle, file, check_size), file.label)
        return _from_list(read_edge_list(file, check_size), file.label)


def _from_list(found: EdgeList, name: str) -> Network:
    first_spelling = {_key(label): label for label in reversed(found.labels)}
    # Numbered in the order of their labels, the nodes do not depend on the order of the rows.
    keys = sorted(first_spelling, key=lambda key: (len(key), key))
    numbers = {key: number for number, key in enumerate(keys)}
    ends = np.array([numbers[_key(label)] for label in found.labels], np.int32)[found.pairs]
    labels = [first_spelling[key] for key in keys]
    found.notes += look_alikes(labels, "nodes")
    if found.has_more_columns:
        found.notes.append(f"Every row of {name} counts as one edge; its other columns are not used")
    return _network(ends[:, 0], ends[:, 1], labels, name, found.notes)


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

"""A sparse undirected graph, and the adjacency patterns of chains in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ormf.errors import OrmfError
from ormf.kernels.compiling import compiled


@dataclass(frozen=True)
class Graph:
    """The neighbours of node u are `neighbours[starts[u] : starts[u + 1]]`, in rising order."""

    starts: np.ndarray
    neighbours: np.ndarray

    @classmethod
    def from_edges(cls, sources: np.ndarray, targets: np.ndarray, n_nodes: int) -> Graph:
        """Directions, repeats and self-loops are dropped."""
        proper = sources != targets
        if not proper.any():
            raise OrmfError("The graph has no edge between two different nodes; check the first two columns.")
        return cls._of(_symmetric(sources[proper], targets[proper], n_nodes))

    @classmethod
    def _of(cls, matrix: sparse.csr_array) -> Graph:
        matrix.sort_indices()
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False))

    def toggled(self, pairs: np.ndarray) -> Graph:
        """The graph in which those of the `pairs` (pair, 2) that were edges are none, and the others are."""
        return self._of(self.adjacency(bool) != _symmetric(pairs[:, 0], pairs[:, 1], self.n_nodes))

    @property
    def n_nodes(self) -> int:
        return len(self.starts) - 1

    @property
    def n_edges(self) -> int:
        return len(self.neighbours) // 2

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.starts)

    def adjacency(self, dtype: type = float) -> sparse.csr_array:
        values: np.ndarray = np.ones(len(self.neighbours), dtype)
        starts = self.starts.astype(np.int32)  # or SciPy widens the neighbours too
        return sparse.csr_array((values, self.neighbours, starts), shape=(self.n_nodes, self.n_nodes))

    def edges(self) -> np.ndarray:
        """Each edge once, as a row that has the lower node first."""
        sources = np.repeat(np.arange(self.n_nodes, dtype=np.int32), self.degrees)
        upward = sources < self.neighbours
        return np.column_stack([sources[upward], self.neighbours[upward]])

    def has_edges(self, pairs: np.ndarray) -> np.ndarray:
        return self.patterns(pairs)[:, 1] > 0

    def absent(self, pairs: np.ndarray) -> np.ndarray:
        """Those of the `pairs` (pair, 2) that are two different nodes and no edge."""
        return pairs[(pairs[:, 0] != pairs[:, 1]) & ~self.has_edges(pairs)]

    def patterns(self, chains: np.ndarray) -> np.ndarray:
        """The k×k adjacency matrix of each chain of k nodes, flattened to a row."""
        count, size = chains.shape
        patterns = np.zeros((count, size, size), np.float32)
        _fill_patterns(self.starts, self.neighbours, np.ascontiguousarray(chains, np.int32), patterns)
        return patterns.reshape(count, size * size)


def _symmetric(sources: np.ndarray, targets: np.ndarray, n_nodes: int) -> sparse.csr_array:
    ends = sources.astype(np.int32), targets.astype(np.int32)
    one_way = sparse.csr_array((np.ones(len(sources), bool), ends), shape=(n_nodes, n_nodes))
    return one_way + one_way.T


@compiled()
def _fill_patterns(
    starts: np.ndarray, neighbours: np.ndarray, chains: np.ndarray, patterns: np.ndarray
) -> None:
    size = chains.shape[1]
    at = np.empty(size, np.int64)
    for i, chain in enumerate(chains):
        for a in range(1, size):
            length = starts[chain[a] + 1] - starts[chain[a]]
            if length == 0:
                continue
            # The binary searches for all earlier nodes advance together, with no branch to mispredict.
            at[:a] = starts[chain[a]]
            while length > 1:
                half = length // 2
                for b in range(a):
                    at[b] += half * (neighbours[at[b] + half] <= chain[b])
                length -= half
            for b in range(a):
                patterns[i, a, b] = patterns[i, b, a] = neighbours[at[b]] == chain[b]

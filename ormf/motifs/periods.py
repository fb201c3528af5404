"""A network whose edges have times, as a series of periods: the motifs of each, and the nodes that stand out in it."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from ormf.motifs.coding import Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.sampling import STRETCH, walks_along

CHAINS = 256
"""That are drawn in a period."""
_CYCLES = 28  # earlier ones that a period is compared with


class Periods:
    """Only those that have an edge. All that is said of one follows from it and those before it."""

    def __init__(self, pairs: np.ndarray, numbers: np.ndarray, cycle: int, seed: int = 0) -> None:
        """`numbers` has the period of each of the `pairs` (connection, 2). `cycle` is the periods in a day, or 1."""
        pairs = np.sort(pairs, axis=1).astype(np.int64)
        self.numbers, rows, self.connections = np.unique(numbers, return_inverse=True, return_counts=True)
        self._n_all, ones = int(pairs.max()) + 1, np.ones(len(rows))
        self._pairs = sparse.csr_array((ones, (rows, pairs[:, 0] * self._n_all + pairs[:, 1])))
        """The connections of each pair, as (period, pair)."""
        counts = self._pairs.tocoo()
        ends = np.tile(counts.row, 2), np.concatenate(np.divmod(counts.col, self._n_all))
        # A count's square root has about the same noise at any level.
        self._roots = sparse.csr_array((np.tile(counts.data, 2), ends)).sqrt()
        self.n_nodes, self._cycle, self._seed = np.diff(self._roots.indptr), cycle, seed

    def _patterns(self, at: int, size: int, count: int, draw: int = 0) -> np.ndarray:
        """Of chains that start along random connections of a period, as (count, size²)."""
        own = slice(*self._pairs.indptr[at : at + 2])
        nodes, ends = np.unique(np.divmod(self._pairs.indices[own], self._n_all), return_inverse=True)
        graph = Graph.from_edges(ends[0], ends[1], len(nodes))
        rng = np.random.default_rng([self._seed, abs(self.numbers[at]), draw])
        starts = rng.choice(ends.T, count, p=self._pairs.data[own] / self.connections[at])
        return graph.patterns(walks_along(graph, starts, size, rng))

    def drawn(self, size: int, start: int, stop: int) -> np.ndarray:
        """Samples `start:stop` of an endless series of patterns, of which each `STRETCH` is from a random period."""
        stretches = range(start // STRETCH, -(-stop // STRETCH))
        periods = (
            np.random.default_rng([self._seed, each]).integers(len(self.numbers)) for each in stretches
        )
        patterns = [
            self._patterns(int(at), size, STRETCH, each + 1)
            for at, each in zip(periods, stretches, strict=True)
        ]
        return np.vstack(patterns)[start % STRETCH :][: stop - start]

    def shares(self, motifs: Motifs, at: int) -> np.ndarray:
        """Each motif's share of the edges in a period's chains."""
        masses = motifs.code(self._patterns(at, motifs.size, CHAINS)).sum(axis=0) * motifs.atoms.sum(
            axis=(1, 2)
        )
        return masses / (masses.sum() or 1)

    def surprises(self, at: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A period's nodes, the most surprising first; and of each, the surprise, the connections, and the usual.

        A node's surprise is how far its connections pass those at the same point of earlier cycles. It is in
        standard deviations, under Student's t, so that a short history is a lenient one. With none it is NaN.
        """
        is_alike = (self.numbers[at] - self.numbers[:at]) % self._cycle == 0
        now, before = self._roots[[at]], self._roots[np.flatnonzero(is_alike)[-_CYCLES:]]
        past, count = before[:, now.indices].toarray(), before.shape[0]
        if not count:
            past = np.full((1, now.nnz), np.nan)
        excess = np.maximum(now.data - past.mean(axis=0), 0) ** 2 / (past.var(axis=0) + 1)
        surprises = np.sqrt((count + 1) * np.log1p(excess / (count + 1)))
        order = np.argsort(-surprises, kind="stable")
        return now.indices[order], surprises[order], now.data[order] ** 2, past.mean(axis=0)[order] ** 2

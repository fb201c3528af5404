"""The peak memory of the network jobs. It follows the number of edges, never the square of the nodes."""

from __future__ import annotations

from dataclasses import dataclass

from ormf.kernels.threads import thread_count
from ormf.motifs.coding import BATCH
from ormf.motifs.reconstruction import chain_count
from ormf.pipeline.engine.plan import library_bytes, too_large
from ormf.pipeline.jobs.sampled import learning_bytes

_NODE = 350  # a label of a few dozen characters, and the tables that number and sort it
_ROW_READ = 70  # a row's two numbers, and SciPy's copies while it makes the matrix symmetric
_EDGE_HELD = 8
_EDGE_KEPT = 70  # a kept pair in a growing list, in sorted arrays, and checked against the graph
_PAIR_SCORED = 100


@dataclass
class Footprint:
    budget: int
    size: int
    rank: int
    held: int = 0
    """What stays in memory of the files that have been read."""
    peak: int = 0

    def require(self, n_bytes: int) -> None:
        self.peak = max(self.peak, library_bytes() + self.held + n_bytes)
        if self.peak > self.budget:
            raise too_large(self.peak, self.budget)

    def reading(self, n_nodes: int, n_rows: int) -> None:
        self.require(_NODE * n_nodes + _ROW_READ * n_rows)

    def hold(self, n_nodes: int, n_edges: int) -> None:
        self.held += _NODE * n_nodes + _EDGE_HELD * n_edges

    def learning(self, n_nodes: int, n_edges: int, counts_chains: bool) -> None:
        counting = 8 * self.size * n_nodes + 32 * n_edges if counts_chains else 0
        self.require(learning_bytes(self.size**2, self.rank) + counting)

    def rebuilding(self, n_nodes: int, n_edges: int, n_kept: int = 0) -> None:
        chains = chain_count(n_edges, self.size) * 4 * (2 * self.size + self.rank)
        self.require(chains + _EDGE_KEPT * max(n_edges, n_kept) + self._coding(n_nodes))

    def scoring(self, n_nodes: int, n_pairs: int) -> None:
        self.require(_PAIR_SCORED * n_pairs + self._coding(n_nodes))

    def _coding(self, n_nodes: int) -> int:
        return thread_count() * (BATCH * (8 * self.size**2 + 48 * self.rank) + 24 * n_nodes) + 20_000_000

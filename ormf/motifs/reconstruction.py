"""Rebuild a graph: approximate the patterns of many chains, and average over each pair of nodes.

Chains visit far more pairs than there are edges, too many to keep a sum for each. So the chains and their
codes are kept instead, and the sums are formed for one node at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.kernels.rounds import on_threads
from ormf.kernels.threads import run_ranges
from ormf.motifs.coding import BATCH, Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.sampling import walks_along

LOWEST = 0.3
"""A pair that the dictionary rates lower is no edge, however few pairs it rates higher."""
FEWEST_VISITS = 3
"""A pair that is seen less often gets no weight. Most pairs are, and a few of them rate high by chance."""

_BINS = 1000
_CROSSINGS = 20  # how often the chains cross an edge, on average
_FEWEST_CHAINS = 20_000


def chain_count(n_edges: int, size: int) -> int:
    """At least one chain starts from each edge, so that none goes unseen."""
    return n_edges * max(-(-_CROSSINGS // (size - 1)), -(-_FEWEST_CHAINS // n_edges))


def sample_chains(graph: Graph, size: int, seed: int) -> np.ndarray:
    edges = graph.edges()
    chains = np.empty((chain_count(len(edges), size), size), np.int32)
    rng = np.random.default_rng(seed)
    for start in range(0, len(chains), 16 * BATCH):
        rows = np.arange(start, min(start + 16 * BATCH, len(chains)))
        chains[rows] = walks_along(graph, edges[rows % len(edges)], size, rng)
    return chains


class Reconstruction:
    """The mean approximation of every pair of nodes that share a chain."""

    def __init__(
        self, graph: Graph, motifs: Motifs, seed: int = 0, report: Callable[[int, int], None] | None = None
    ) -> None:
        """`report` is told how many chains have been coded, and of how many."""
        self._graph = graph
        self.chains = sample_chains(graph, motifs.size, seed)
        self._codes = np.empty((len(self.chains), motifs.rank), np.float32)

        def code(start: int) -> None:
            self._codes[start : start + BATCH] = motifs.code(
                graph.patterns(self.chains[start : start + BATCH])
            )

        for done, _ in enumerate(on_threads(code, range(0, len(self.chains), BATCH)), 1):
            if report:
                report(min(done * BATCH, len(self.chains)), len(self.chains))
        self._visits = _visits_by_node(self.chains, graph.n_nodes)
        self._atoms = np.ascontiguousarray(motifs.atoms.transpose(1, 0, 2))

    @cached_property
    def _counts(self) -> np.ndarray:
        """How many pairs reach each multiple of 1 / `_BINS`."""
        histogram = np.sum([part[3] for part in self._sweep(np.inf)], axis=0)
        return np.cumsum(histogram[::-1])[::-1]

    def count(self, threshold: float) -> int:
        """How many pairs reach `threshold`, at most."""
        return int(self._counts[int(threshold * _BINS)])

    def matching_threshold(self) -> float:
        """The threshold that keeps about as many pairs as the graph has edges, but no less than `LOWEST`.

        No fixed one serves: the best is 0.4 for a campus, and above 0.5 for a network of tight circles.
        """
        first = round(LOWEST * _BINS)
        distance = np.abs(self._counts[first:] - self._graph.n_edges)
        return float(first + np.median(np.flatnonzero(distance == distance.min())) // 1) / _BINS

    def above(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The pairs whose mean reaches `threshold`, sorted, with the lower node first; and their means."""
        parts = self._sweep(threshold)
        sources, targets, means = (np.concatenate([part[i] for part in parts]) for i in range(3))
        order = np.lexsort((targets, sources))
        return np.column_stack([sources[order], targets[order]]), means[order]

    def _sweep(self, threshold: float) -> list[tuple[np.ndarray, ...]]:
        parts: list[tuple[np.ndarray, ...]] = []

        def average(first: int, last: int) -> None:
            parts.append(
                _average(self.chains, self._codes, self._atoms, *self._visits, float(threshold), first, last)
            )

        run_ranges(average, self._graph.n_nodes)
        return parts


@compiled()
def _visits_by_node(chains: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each node in turn, the chains that visit it, each chain once."""
    starts = np.zeros(n_nodes + 2, np.int64)
    visits = np.empty(chains.size, np.int32)
    for filling in range(2):
        latest = np.full(n_nodes, -1, np.int32)
        for i in range(len(chains)):
            for node in chains[i]:
                if latest[node] != i:
                    latest[node] = i
                    if filling:
                        visits[starts[node + 1]] = i
                    starts[node + 2 - filling] += 1
        if not filling:
            for node in range(n_nodes):
                starts[node + 2] += starts[node + 1]
    return starts[:-1], visits


@compiled(fastmath={"contract"})
def _average(
    chains: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    visit_starts: np.ndarray,
    visits: np.ndarray,
    threshold: float,
    first: int,
    last: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Of the pairs whose lower node is in `first:last`: those kept, their means, and a histogram of all.

    `atoms` is (node_a, atom, node_b).
    """
    size, n_nodes = chains.shape[1], len(visit_starts) - 1
    sums, counts, met = np.zeros(n_nodes), np.zeros(n_nodes, np.int64), np.empty(n_nodes, np.int32)
    row, histogram = np.empty(size, np.float32), np.zeros(_BINS + 1, np.int64)
    sources, targets, means = [np.int32(0)], [np.int32(0)], [np.float32(0)]  # these only give the types
    for node in range(first, last):
        n_met = 0
        for i in visits[visit_starts[node] : visit_starts[node + 1]]:
            for a in range(size):
                if chains[i, a] != node:
                    continue
                row[:] = 0
                for atom, code in enumerate(codes[i]):
                    if code:
                        for b in range(size):
                            row[b] += code * atoms[a, atom, b]
                for b, other in enumerate(chains[i]):
                    if other > node:
                        met[n_met] = other
                        n_met += counts[other] == 0
                        sums[other] += row[b]
                        counts[other] += 1
        for other in met[:n_met]:
            mean = sums[other] / counts[other] if counts[other] >= FEWEST_VISITS else 0.0
            histogram[int(min(max(mean, 0), 1) * _BINS)] += 1
            if mean >= threshold:
                sources.append(np.int32(node))
                targets.append(other)
                means.append(np.float32(mean))
            sums[other], counts[other] = 0, 0
    return np.array(sources)[1:], np.array(targets)[1:], np.array(means)[1:], histogram

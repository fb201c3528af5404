"""Score pairs of nodes by the weight that the dictionary puts between them, in chains that hold both.

The pair's own edge is taken out of the graph first. So it is never an edge of the chain, and one score serves
for edges that may be missing and for edges that may be false. A random walk's chains hold a given pair too
seldom to wait for, so they are drawn on the condition that they do, two or three steps apart, and weighted by
how often that happens: the sum, over all such bridges, of 1 / (the product of the degrees in between).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.kernels.rounds import on_threads
from ormf.motifs.coding import BATCH, Motifs
from ormf.motifs.graph import Graph

SPANS = (2, 3)
"""Steps between the two nodes. A bipartite graph has only the odd span."""
SPAN_WEIGHTS = (1.0, 0.2)
"""Longer bridges say less, as in Katz's index. From 0.01 to 1, three networks' AUC moved by under 0.01."""
DRAWS = 8
"""Chains for each pair and span."""


class Bridges(NamedTuple):
    """For each pair and span."""

    frequency: np.ndarray
    """How often a random walk joins the pair, for each time that it crosses one edge."""
    approximation: np.ndarray
    """The mean value that the dictionary gives to the pair in such chains."""

    @property
    def score(self) -> np.ndarray:
        return (self.frequency * self.approximation) @ SPAN_WEIGHTS


def draw_chains(
    graph: Graph, pairs: np.ndarray, size: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frequencies (pair, span), the chains (pair, span, draw, node), and the first position (span, draw).

    All pairs use the same random numbers, so a pair's score does not depend on the pairs around it.
    """
    rng = np.random.default_rng(seed)
    strata = (np.arange(DRAWS) + rng.random((2, len(SPANS), DRAWS))) / DRAWS
    positions = (rng.permuted(strata[0], axis=1) * (size - np.array(SPANS)[:, None])).astype(np.int64)
    frequency = np.zeros((len(pairs), len(SPANS)))
    chains = np.zeros((len(pairs), len(SPANS), DRAWS, size), np.int32)
    draws = rng.random((len(SPANS), DRAWS, size))
    _bridge(graph.starts, graph.neighbours, pairs, positions, strata[1], draws, frequency, chains)
    return frequency, chains, positions


def score_pairs(graph: Graph, motifs: Motifs, pairs: np.ndarray, seed: int = 0) -> Bridges:
    pairs = np.sort(pairs, axis=1).astype(np.int32, order="C")
    result = Bridges(*np.zeros((2, len(pairs), len(SPANS))))
    step = BATCH // (len(SPANS) * DRAWS)

    def score_batch(rows: slice) -> None:
        frequency, chains, positions = draw_chains(graph, pairs[rows], motifs.size, seed)
        which, span = np.nonzero(frequency)
        chains = chains[which, span].reshape(-1, motifs.size)
        patterns = graph.patterns(chains)
        _erase(patterns, chains, np.repeat(pairs[rows][which], DRAWS, axis=0))
        codes = motifs.code(patterns).reshape(len(which), DRAWS, motifs.rank)
        entries = motifs.atoms[:, positions, positions + np.array(SPANS)[:, None]].transpose(1, 2, 0)
        result.frequency[rows] = frequency
        result.approximation[rows][which, span] = np.vecdot(codes, entries[span]).mean(axis=1)

    list(on_threads(score_batch, [slice(start, start + step) for start in range(0, len(pairs), step)]))
    return result


@compiled()
def _erase(patterns: np.ndarray, chains: np.ndarray, pairs: np.ndarray) -> None:
    size = chains.shape[1]
    for i in range(len(chains)):
        for a in range(size):
            if chains[i, a] == pairs[i, 0]:
                for b in range(size):
                    if chains[i, b] == pairs[i, 1]:
                        patterns[i, a * size + b] = patterns[i, b * size + a] = 0


@compiled()
def _bridge(
    starts: np.ndarray,
    neighbours: np.ndarray,
    pairs: np.ndarray,
    positions: np.ndarray,
    strata: np.ndarray,
    draws: np.ndarray,
    frequency: np.ndarray,
    chains: np.ndarray,
) -> None:
    closing = np.zeros(len(starts) - 1, np.float32)  # the chance that a step from each node ends at v
    for i in range(len(pairs)):
        u, v = pairs[i, 0], pairs[i, 1]
        if u == v:
            continue
        if starts[u + 1] - starts[u] > starts[v + 1] - starts[v]:
            u, v = v, u
        near_u, near_v = neighbours[starts[u] : starts[u + 1]], neighbours[starts[v] : starts[v + 1]]
        for node in near_v:
            closing[node] = 1 / (starts[node + 1] - starts[node])
        closing[u] = 0
        running = np.zeros((2, len(near_u) + 1))
        for j, node in enumerate(near_u):
            onward = 0.0
            if node != v:
                for other in neighbours[starts[node] : starts[node + 1]]:
                    onward += float(closing[other])
            running[0, j + 1] = running[0, j] + closing[node]
            running[1, j + 1] = running[1, j] + onward / (starts[node + 1] - starts[node])
        for span in range(2):
            frequency[i, span] = running[span, -1]
            for draw in range(DRAWS if running[span, -1] else 0):
                chain, a = chains[i, span, draw], positions[span, draw]
                j = np.searchsorted(running[span], strata[span, draw] * running[span, -1], "right") - 1
                chain[a], chain[a + 1], chain[a + span + 2] = u, near_u[j], v
                if span:
                    options = neighbours[starts[near_u[j]] : starts[near_u[j] + 1]]
                    chain[a + 2] = _choose(options, closing, draws[span, draw, a + 2])
                for b in range(a - 1, -1, -1):
                    chain[b] = _step(starts, neighbours, chain[b + 1], u, v, draws[span, draw, b])
                for b in range(a + span + 3, len(chain)):
                    chain[b] = _step(starts, neighbours, chain[b - 1], u, v, draws[span, draw, b])
        for node in near_v:
            closing[node] = 0


@compiled()
def _choose(options: np.ndarray, weights: np.ndarray, draw: float) -> int:
    total = 0.0
    for option in options:
        total += weights[option]
    left, chosen = draw * total, options[0]
    for option in options:
        if weights[option] and left >= 0:
            left, chosen = left - weights[option], option
    return chosen


@compiled()
def _step(starts: np.ndarray, neighbours: np.ndarray, node: int, u: int, v: int, draw: float) -> int:
    """A random neighbour of `node` in the graph without the edge between u and v."""
    options = neighbours[starts[node] : starts[node + 1]]
    if node in (u, v):
        barred = np.searchsorted(options, v if node == u else u)
        if barred < len(options) and options[barred] == (v if node == u else u):
            index = int(draw * (len(options) - 1))
            return options[index + (index >= barred)]
    return options[int(draw * len(options))]

"""Markov chains whose states are chains of k nodes, each node a neighbour of the one before.

Neither Markov chain can leave a component of the graph, and Glauber's cannot change sides in a bipartite one.
So both run in short stretches, each from an exact draw of the stationary distribution and with a seed of its
own. That also lets any range of samples be drawn again without those before it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.motifs.graph import Graph

STRETCH = 32
"""Steps between fresh starts."""


class Sampler(ABC):
    def __init__(self, graph: Graph, size: int, seed: int = 0) -> None:
        self.graph, self.size, self.seed = graph, size, seed

    def chains(self, start: int, stop: int) -> np.ndarray:
        """Samples `start:stop`, with the nodes of one chain in each row."""
        first, last = start // STRETCH, -(-stop // STRETCH)
        chains = np.empty((last - first, STRETCH, self.size), np.int32)
        for number, stretch in enumerate(chains, first):
            self._run(np.random.default_rng([self.seed, number]), stretch)
        return chains.reshape(-1, self.size)[start - first * STRETCH : stop - first * STRETCH]

    @abstractmethod
    def _run(self, rng: np.random.Generator, chains: np.ndarray) -> None:
        """Fill `chains` with one stretch."""


class Pivot(Sampler):
    """Move the first node by a Metropolis step, and redraw the rest as a random walk from it.

    A chain's stationary probability is proportional to 1 / (deg x₁ ⋯ deg x_{k−1}): the first node is uniform
    over the nodes that have a neighbour. So the sparse parts of a graph get their share of samples.
    """

    def __init__(self, graph: Graph, size: int, seed: int = 0) -> None:
        super().__init__(graph, size, seed)
        self._linked = np.flatnonzero(graph.degrees)

    def _run(self, rng: np.random.Generator, chains: np.ndarray) -> None:
        pivot = self._linked[rng.integers(len(self._linked))]
        _pivot(self.graph.starts, self.graph.neighbours, pivot, rng.random((STRETCH, self.size + 1)), chains)


class Glauber(Sampler):
    """Redraw one node, chosen at random, from those that are linked to its neighbours in the chain.

    All chains are equally probable, so most lie in the densest part of a graph.
    A sample is taken after every k updates.
    """

    def __init__(self, graph: Graph, size: int, seed: int = 0) -> None:
        super().__init__(graph, size, seed)
        # Row j is proportional to the number of chains of j + 1 nodes that start at each node.
        self._onward = np.ones((size, graph.n_nodes))
        adjacency = graph.adjacency()
        for j in range(1, size):
            counts = adjacency @ self._onward[j - 1]
            self._onward[j] = counts / counts.max()
        self._first = np.cumsum(self._onward[-1])

    def _run(self, rng: np.random.Generator, chains: np.ndarray) -> None:
        starts, neighbours = self.graph.starts, self.graph.neighbours
        chain = np.empty(self.size, np.int32)
        chain[0] = np.searchsorted(self._first, rng.random() * self._first[-1], "right")
        for j in range(1, self.size):
            options = neighbours[starts[chain[j - 1]] : starts[chain[j - 1] + 1]]
            shares = np.cumsum(self._onward[-1 - j, options])
            chain[j] = options[np.searchsorted(shares, rng.random() * shares[-1], "right")]
        _glauber(starts, neighbours, chain, rng.random((STRETCH, self.size, 2)), chains)


SAMPLERS: dict[str, type[Sampler]] = {"pivot": Pivot, "glauber": Glauber}


def step_from(graph: Graph, nodes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random neighbour of each of the `nodes`."""
    first, last = graph.starts[nodes], graph.starts[nodes + 1]
    return graph.neighbours[first + (rng.random(len(nodes)) * (last - first)).astype(np.int64)]


def walks_along(graph: Graph, edges: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """For each edge, a random walk of `size` nodes that starts by crossing it in either direction."""
    chains = np.empty((len(edges), size), np.int32)
    chains[:, :2] = np.where(rng.random((len(edges), 1)) < 0.5, edges, edges[:, ::-1])
    for j in range(2, size):
        chains[:, j] = step_from(graph, chains[:, j - 1], rng)
    return chains


@compiled()
def _pivot(
    starts: np.ndarray, neighbours: np.ndarray, pivot: int, draws: np.ndarray, chains: np.ndarray
) -> None:
    for i, chain in enumerate(chains):
        degree = starts[pivot + 1] - starts[pivot]
        proposed = neighbours[starts[pivot] + int(draws[i, 0] * degree)]
        if draws[i, -1] * (starts[proposed + 1] - starts[proposed]) < degree:
            pivot = proposed
        chain[0] = pivot
        for j in range(1, len(chain)):
            first, last = starts[chain[j - 1]], starts[chain[j - 1] + 1]
            chain[j] = neighbours[first + int(draws[i, j] * (last - first))]


@compiled()
def _glauber(
    starts: np.ndarray, neighbours: np.ndarray, chain: np.ndarray, draws: np.ndarray, chains: np.ndarray
) -> None:
    size = len(chain)
    for i in range(len(chains)):
        for update in range(size):
            j = int(draws[i, update, 0] * size)
            # An end has one neighbour in the chain, which then stands on both sides.
            left, right = chain[j - 1 if j else 1], chain[j + 1 if j + 1 < size else j - 1]
            if starts[left + 1] - starts[left] > starts[right + 1] - starts[right]:
                left, right = right, left
            options = neighbours[starts[left] : starts[left + 1]]
            if left != right:
                others = neighbours[starts[right] : starts[right + 1]]
                places = np.minimum(np.searchsorted(others, options), len(others) - 1)
                options = options[others[places] == options]
            chain[j] = options[int(draws[i, update, 1] * len(options))]
        for j in range(size):
            chains[i, j] = chain[j]

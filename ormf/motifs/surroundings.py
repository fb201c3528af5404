"""What a graph says about a pair of nodes, their own edge aside: the paths between them, and their places."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.motifs.graph import Graph

RANKS = (8, 32)
"""Places are compared along so many leading axes: coarsely, and finely."""
_POWER_STEPS = 4

# These three bound the work for a pair, however large its nodes' neighbourhoods are.
_FIRST_STEPS, _SECOND_STEPS, _SEARCHED_EDGES = 64, 256, 1024

WALKS = slice(2, 4)
_TWO_STEPS, _THREE_STEPS, _COMMON, _PATHS, _DISTANCE, _SHORTEST, _ISLAND = 2, 3, 4, 5, 9, 10, 11
_FAR = 50


def paths(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    """Count, for each of the `pairs` (pair, 2), in the graph without that pair's edge; as (pair, 12).

    | 0, 1 | the lower and the higher degree |
    | 2, 3 | how often a random walk joins the pair in two steps, and in three, for each time it crosses an edge |
    | 4 | common neighbours |
    | 5 to 8 | paths of three steps, by whether their first (+2) and second (+1) inner node is a common neighbour |
    | 9, 10 | the distance; and beyond three steps, the edges at which searches from both nodes meet |
    | 11 | the size of one node's component, if that is small and lacks the other |
    """
    ranks = (graph.starts[pairs + 1] - graph.starts[pairs]) * graph.n_nodes + pairs
    pairs = np.where(ranks[:, :1] > ranks[:, 1:], pairs[:, ::-1], pairs).astype(np.int32, order="C")
    found = np.zeros((len(pairs), _ISLAND + 1), np.float32)
    _count_paths(graph.starts, graph.neighbours, pairs, np.argsort(pairs[:, 1]), found)
    return found


def logarithms(counts: np.ndarray) -> np.ndarray:
    """The result of `paths` on the scale on which it tells. Walks are shares, and far below 1."""
    floors = np.ones(counts.shape[1], np.float32)
    floors[WALKS] = 1e-3
    return np.log(counts + floors)


class Places:
    """A factorization of the walk matrix, whose rows place the nodes however many steps apart they are."""

    def __init__(self, graph: Graph, rng: np.random.Generator) -> None:
        # With the mean added to each degree, the leading axes are not spent on dangling trees.
        scale = ((graph.degrees + graph.degrees.mean()) ** -0.5).astype(np.float32)
        walk = graph.adjacency(np.float32)
        walk.data = np.repeat(scale, graph.degrees) * scale[graph.neighbours]
        basis = rng.standard_normal((graph.n_nodes, RANKS[-1]), np.float32)
        for _ in range(_POWER_STEPS):
            basis = walk @ basis
            basis = walk @ basis
            squares, axes = np.linalg.eigh(basis.T @ basis)
            basis = basis @ (axes / np.sqrt(np.maximum(squares, 1e-6 * squares[-1])))
        values, axes = np.linalg.eigh(basis.T @ (walk @ basis))
        order = np.argsort(-np.abs(values))
        self._signs = np.sign(values[order])[:, None]  # negative between the sides of a bipartite graph
        self._places = basis @ (axes * np.sqrt(np.abs(values) * graph.n_nodes))[:, order]

    def compare(self, pairs: np.ndarray) -> np.ndarray:
        """For each of the `pairs` (pair, 2) and rank: the fitted entry, that as a cosine, and the places' cosine."""
        first, second = self._places[pairs.T]
        leading = (np.arange(RANKS[-1])[:, None] < RANKS).astype(np.float32)
        entries, overlaps = ((first * second) @ each for each in (leading * self._signs, leading))
        norms = np.sqrt((first**2 @ leading) * (second**2 @ leading)) + 1e-6
        return np.hstack([np.arcsinh(entries), entries / norms, overlaps / norms])


@compiled()
def _count_paths(
    starts: np.ndarray, neighbours: np.ndarray, pairs: np.ndarray, order: np.ndarray, found: np.ndarray
) -> None:
    """In this `order` the pairs of one second node follow each other, so that a hub is marked once."""
    closing = np.zeros(len(starts) - 1, np.float32)  # the chance that a step from each node ends at v
    marks, queues = np.zeros(len(starts) - 1, np.int8), np.empty((2, _SEARCHED_EDGES + 1), np.int32)
    near_v, last_v = neighbours[:0], -1
    for i in order:
        u, v, row = pairs[i, 0], pairs[i, 1], found[i]
        if v != last_v:
            for node in near_v:
                closing[node] = 0
            near_v, last_v = neighbours[starts[v] : starts[v + 1]], v
            for node in near_v:
                closing[node] = 1 / (starts[node + 1] - starts[node])
        near_u, own, closing[u] = neighbours[starts[u] : starts[u + 1]], closing[u], 0
        row[0], row[1] = len(near_u) - (own > 0), len(near_v) - (own > 0)
        for node in near_u:
            marks[node] = closing[node] > 0
            row[_COMMON] += marks[node]
            row[_TWO_STEPS] += closing[node]
        stride, n_paths = len(near_u) // _FIRST_STEPS + 1, 0
        for node in near_u[::stride]:
            if node == v:
                continue
            first, last = starts[node], starts[node + 1]
            onward = neighbours[first : last : (last - first) // _SECOND_STEPS + 1]
            count, common, chance = 0, 0, 0.0
            for other in onward:
                count += int(closing[other] > 0)
                common += int(marks[other])
                chance += float(closing[other])
            weight = stride * (last - first) / len(onward)
            row[_PATHS + 2 * marks[node]] += weight * (count - common)
            row[_PATHS + 2 * marks[node] + 1] += weight * common
            row[_THREE_STEPS] += stride * chance / len(onward)
            n_paths += count
        for node in near_u:
            marks[node] = 0
        closing[u], row[_DISTANCE] = own, 2 if row[_COMMON] else 3
        if not (row[_COMMON] or n_paths):
            _search(starts, neighbours, u, v, marks, queues, row)


@compiled()
def _search(
    starts: np.ndarray,
    neighbours: np.ndarray,
    u: int,
    v: int,
    sides: np.ndarray,
    queues: np.ndarray,
    row: np.ndarray,
) -> None:
    """Search breadth first from both nodes, always on the side whose frontier is smaller."""
    heads, tails = np.zeros(2, np.int64), np.ones(2, np.int64)
    queues[0, 0], queues[1, 0], sides[u], sides[v] = u, v, 1, 2
    distance, left = 0, _SEARCHED_EDGES
    while left and not (row[_SHORTEST] or row[_ISLAND]):
        side = int(tails[0] - heads[0] > tails[1] - heads[1])
        frontier = queues[side, heads[side] : tails[side]]
        heads[side], distance = tails[side], distance + 1
        row[_ISLAND] = 0 if len(frontier) else tails[side]
        for node in frontier:
            for other in neighbours[starts[node] : min(starts[node + 1], starts[node] + left)]:
                left -= 1
                if not sides[other]:
                    sides[other], queues[side, tails[side]] = side + 1, other
                    tails[side] += 1
                elif sides[other] != side + 1 and (node, other) != (u, v) and (node, other) != (v, u):
                    row[_SHORTEST] += 1
    row[_DISTANCE] = distance if row[_SHORTEST] else _FAR
    for side in range(2):
        for node in queues[side, : tails[side]]:
            sides[node] = 0

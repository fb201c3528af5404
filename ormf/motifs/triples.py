"""The probability that three nodes meet in one group, as a hypergraph's own history teaches it.

The history is cut at several points. The triples whose pairs had all met by then, but not as one, are the examples,
and whether they met later is the label.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit

from ormf.errors import OrmfError
from ormf.kernels.compiling import compiled
from ormf.kernels.threads import serial_blas
from ormf.motifs.graph import Graph
from ormf.motifs.logistic import LogOdds, fit_log_odds

STRETCHES = 64
"""The history is cut into so many, each with the same number of groups."""
_CUTS = (32, 38, 45, 51, 58)
_HORIZON, _MEMORY = 16, 13  # stretches that the probability looks ahead, and in which a meeting fades to 1/e
_PIECE, _MOST_EXAMPLES = 1 << 19, 1 << 17  # neighbours that are searched at once; triples


class TripleScores:
    def __init__(self, groups: sparse.csr_array, graph: Graph, seed: int = 0) -> None:
        """`groups` (group, node) is 1 for each member, the oldest group first. `graph` has the pairs that met."""
        self._groups, self._graph, self._seed = groups, graph, seed
        self._bounds = np.arange(STRETCHES + 1) * groups.shape[0] // STRETCHES
        self._large = groups.multiply(groups.sum(axis=1)[:, None] > 2).tocsc()
        self._large.eliminate_zeros()

    def __call__(self, triples: np.ndarray) -> np.ndarray:
        """For each of the `triples` (triple, 3), that it has met or soon will. −1 is a node that never met any."""
        is_known, scores = (triples >= 0).all(axis=1), np.zeros(len(triples))
        if len(triples := triples[is_known]):
            chances = expit(self._log_odds(_features(self._history, triples)[0]))
            scores[is_known] = np.where(self._first_meetings(triples) < STRETCHES, 1, chances)
        return scores

    def candidates(self) -> Iterator[np.ndarray]:
        """All triples (triple, 3) whose three pairs have met, but not as one, in pieces."""
        return (each[self._first_meetings(each) == STRETCHES] for each in self._triangles())

    def _triangles(self) -> Iterator[np.ndarray]:
        """In random order, and each from its edge of the two lowest degrees, so that no hub's row is searched."""
        order = np.argsort(self._graph.degrees, kind="stable")
        upward = sparse.triu(self._graph.adjacency(bool)[order][:, order], format="csr")
        edges = np.random.default_rng(self._seed).permutation(np.column_stack(upward.nonzero()))
        work = np.diff(upward.indptr)[edges].sum(axis=1).cumsum()
        for piece in np.split(edges, np.flatnonzero(np.diff(work // _PIECE)) + 1):
            rows, thirds = upward[piece[:, 0]].multiply(upward[piece[:, 1]]).nonzero()
            yield np.sort(order[np.column_stack([piece[rows], thirds])], axis=1)

    def _first_meetings(self, triples: np.ndarray) -> np.ndarray:
        """The stretch of each, or `STRETCHES` if it never met."""
        first = np.full(len(triples), self._groups.shape[0])
        _first_groups(
            self._large.indptr.astype(np.int64),
            self._large.indices.astype(np.int32),
            triples.astype(np.int32, order="C"),
            first,
        )
        return np.searchsorted(self._bounds, first, "right") - 1

    @cached_property
    def _history(self) -> list[sparse.csr_array]:
        return self._history_before(STRETCHES)

    def _history_before(self, cut: int) -> list[sparse.csr_array]:
        """For each pair (node, node): its meetings, those weighted by recency, and the stretches that had any."""
        groups = self._groups[: self._bounds[cut]].tocoo()
        stretch = np.searchsorted(self._bounds, np.arange(groups.shape[0]), "right") - 1
        recent = groups.multiply(np.exp((stretch[:, None] + 1 - cut) / _MEMORY))
        n_nodes = groups.shape[1]
        by_stretch = sparse.coo_array((groups.data, (groups.row, stretch[groups.row] * n_nodes + groups.col)))
        met = (by_stretch.T @ groups).tocoo()
        occasions = sparse.coo_array((np.ones(met.nnz), (met.row % n_nodes, met.col)), (n_nodes, n_nodes))
        return [
            sparse.csr_array(each).sorted_indices()
            for each in (groups.T @ groups, recent.T @ groups, occasions)
        ]

    @cached_property
    def _log_odds(self) -> LogOdds:
        triples = np.zeros((0, 3), int)
        for piece in self._triangles():
            if len(triples := np.vstack([triples, piece])[:_MOST_EXAMPLES]) == _MOST_EXAMPLES:
                break
        met, examples = self._first_meetings(triples), []
        for cut in _CUTS if len(triples) else ():
            features, have_met = _features(self._history_before(cut), triples)
            is_open = have_met & (met >= cut)
            offsets = np.full(is_open.sum(), np.log((STRETCHES - cut) / _HORIZON))
            examples.append((features[is_open], met[is_open] < STRETCHES, offsets))
        if not any(labels.any() for _, labels, _ in examples):
            raise OrmfError(
                "No three nodes in this table meet as one after their pairs have, so there is nothing to learn "
                "from; give a longer history."
            )
        features, labels, offsets = map(np.concatenate, zip(*examples, strict=True))
        with serial_blas():  # few triples ever meet, too few to fit a hidden layer
            return fit_log_odds(features, labels, offsets, np.random.default_rng(self._seed), hidden_units=0)


def _features(history: list[sparse.csr_array], triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean logarithms over each triple's pairs and over its nodes, as (triple, 4); and whether all pairs have met."""
    ends = triples.ravel(), np.roll(triples, 1, axis=1).ravel()
    counts = np.stack([*(each[ends] for each in history), history[0].diagonal()[ends[0]]]).reshape(4, -1, 3)
    return np.log(counts + 0.01).mean(axis=2).T, counts[0].all(axis=1)


@compiled()
def _first_groups(starts: np.ndarray, groups: np.ndarray, triples: np.ndarray, first: np.ndarray) -> None:
    """The groups of node u are `groups[starts[u] : starts[u + 1]]`, in rising order."""
    for i, nodes in enumerate(triples):
        group, n_agreed, turn = np.int32(0), 0, 0
        while n_agreed < 3:  # each node in turn leaps to its next group
            own = groups[starts[nodes[turn]] : starts[nodes[turn] + 1]]
            at = np.searchsorted(own, group)
            if at == len(own):
                break
            n_agreed = n_agreed + 1 if own[at] == group else 1
            group, turn = own[at], (turn + 1) % 3
        if n_agreed == 3:
            first[i] = group

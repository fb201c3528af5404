from collections import defaultdict

import numpy as np
import pytest
from scipy.optimize import nnls

from ormf.motifs.coding import Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.reconstruction import FEWEST_VISITS, Reconstruction
from ormf.motifs.scoring import SPANS, draw_chains, score_pairs

SIZE = 6


@pytest.fixture
def dense():
    upper = np.triu(np.random.default_rng(0).random((25, 25)) < 0.2, 1)
    upper[:, 24] = False
    return (upper | upper.T).astype(float)


@pytest.fixture
def motifs():
    rng = np.random.default_rng(1)
    return Motifs(np.eye(SIZE, k=1) + (rng.random((5, SIZE, SIZE)) < 0.2))


def graph_of(dense):
    return Graph.from_edges(*np.nonzero(dense), len(dense))


def approximate(dense, chain, motifs):
    columns = motifs.atoms.reshape(motifs.rank, -1).T
    return (columns @ nnls(columns, dense[np.ix_(chain, chain)].ravel())[0]).reshape(SIZE, SIZE)


def test_means_are_those_of_a_plain_loop_with_another_solver(dense, motifs, monkeypatch):
    monkeypatch.setattr("ormf.motifs.reconstruction._FEWEST_CHAINS", 500)
    rebuilt, seen = Reconstruction(graph_of(dense), motifs), defaultdict(list)
    for chain in rebuilt.chains:
        for (a, b), value in np.ndenumerate(approximate(dense, chain, motifs)):
            if chain[a] < chain[b]:
                seen[chain[a], chain[b]].append(value)
    pairs, means = rebuilt.above(0)
    assert list(map(tuple, pairs)) == sorted(seen)
    np.testing.assert_allclose(
        means, [np.mean(seen[pair]) * (len(seen[pair]) >= FEWEST_VISITS) for pair in sorted(seen)], atol=0.01
    )
    np.testing.assert_array_equal(rebuilt.above(0.5)[0], pairs[means >= 0.5])
    assert abs(len(rebuilt.above(rebuilt.matching_threshold())[0]) - dense.sum() / 2) <= 1


def test_scores_are_those_of_dense_algebra_without_the_pairs_own_edge(dense, motifs):
    graph, pairs = graph_of(dense), np.argwhere(np.triu(np.ones((25, 25)), 1))[::3].astype(np.int32)
    bridges = score_pairs(graph, motifs, pairs)
    _, chains, positions = draw_chains(graph, np.ascontiguousarray(pairs), SIZE, seed=0)
    assert graph.has_edges(pairs).any()
    for i, (u, v) in enumerate(pairs):
        without = dense.copy()
        without[u, v] = without[v, u] = 0
        step = without / np.maximum(without.sum(axis=1, keepdims=True), 1)
        for s, span in enumerate(SPANS):
            frequency = (without @ np.linalg.matrix_power(step, span - 1))[u, v]
            assert bridges.frequency[i, s] == pytest.approx(frequency, rel=1e-5)
            if not frequency:
                continue
            values = []
            for chain, a in zip(chains[i, s], positions[s], strict=True):
                assert {chain[a], chain[a + span]} == {u, v}
                assert without[chain[:-1], chain[1:]].all()
                values.append(approximate(without, chain, motifs)[a, a + span])
            assert bridges.approximation[i, s] == pytest.approx(np.mean(values), abs=0.01)


def test_a_score_depends_on_neither_order_nor_direction_nor_the_edge_itself(dense, motifs):
    pairs = np.random.default_rng(2).integers(0, 25, (300, 2))
    scores = score_pairs(graph_of(dense), motifs, pairs).score
    np.testing.assert_allclose(
        score_pairs(graph_of(dense), motifs, pairs[::-1, ::-1]).score[::-1], scores, atol=1e-5
    )
    best = pairs[[scores.argmax()]]
    dense[best[0, 0], best[0, 1]] = dense[best[0, 1], best[0, 0]] = 1 - dense[tuple(best[0])]
    assert score_pairs(graph_of(dense), motifs, best).score == pytest.approx(scores.max(), rel=1e-4)


def test_the_bare_chain_earns_no_score(dense):
    bare = Motifs(np.eye(SIZE, k=1)[None])
    assert not score_pairs(graph_of(dense), bare, graph_of(dense).edges()).score.any()

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components, shortest_path
from sklearn.metrics import roc_auc_score

from ormf.kernels.threads import limit_threads
from ormf.motifs.graph import Graph
from ormf.motifs.scoring import LinkScores
from ormf.motifs.surroundings import Places, paths


def graph_of(edges, n_nodes):
    return Graph.from_edges(edges[:, 0], edges[:, 1], n_nodes)


def communities(n_nodes, size, degree, rng, n_sides=1):
    """Nine edges in ten lie within a community; with two sides, between an even and an odd node."""
    first, second = rng.integers(n_nodes, size=(2, n_nodes * degree // 2))
    second = np.where(rng.random(len(first)) < 0.9, first // size * size + second % size, second)
    second += (first + 1) % n_sides - second % n_sides
    return rng.permutation(graph_of(np.c_[first, second], n_nodes).edges())


def auc(scorer, true, false):
    return roc_auc_score([1] * len(true) + [0] * len(false), scorer(np.vstack([true, false])))


@pytest.mark.parametrize("density", [0.06, 0.25])
def test_paths_are_those_of_dense_algebra_without_the_pairs_own_edge(density):
    upper = np.triu(np.random.default_rng(0).random((30, 30)) < density, 1)
    graph, pairs = graph_of(np.argwhere(upper), 30), np.argwhere(np.tri(30, k=-1))[::2]
    assert graph.has_edges(pairs).any()
    for (u, v), row in zip(pairs, paths(graph, pairs), strict=True):
        without = (upper | upper.T).astype(float)
        without[u, v] = without[v, u] = 0
        degrees, common = without.sum(axis=1), without[u] * without[v]
        u, v = sorted((u, v), key=lambda node: (degrees[node], node))
        step = without / np.maximum(degrees, 1)[:, None]
        walks = (without @ step)[u, v], (without @ step @ step)[u, v]
        kinds = [
            (without[u] * (common == a)) @ without @ (without[v] * (common == b))
            for a in (0, 1)
            for b in (0, 1)
        ]
        distance, components = shortest_path(without, indices=u)[v], connected_components(without)[1]
        assert row[:10] == pytest.approx([*degrees[[u, v]], *walks, common.sum(), *kinds, min(distance, 50)])
        assert (row[10] > 0) == (3 < distance < np.inf)
        assert row[11] in (np.bincount(components)[components[[u, v]]] if np.isinf(distance) else [0])


def test_a_hubs_paths_are_estimated_from_some_of_them():
    upper = np.triu(np.random.default_rng(0).random((900, 900)) < 0.4, 1)
    dense, graph = (upper | upper.T).astype(float), graph_of(np.argwhere(upper), 900)
    pairs = graph.absent(np.c_[:40, 40:80])
    exact = (dense[pairs[:, 0]] @ dense * dense[pairs[:, 1]]).sum(axis=1)
    assert paths(graph, pairs)[:, 5:9].sum(axis=1) == pytest.approx(exact, rel=0.06)


def test_places_tell_communities_too_large_for_short_paths():
    rng = np.random.default_rng(0)
    graph = graph_of(communities(6000, 1500, 10, rng), 6000)
    pairs = graph.absent(rng.integers(6000, size=(1000, 2)))
    is_within = pairs[:, 0] // 1500 == pairs[:, 1] // 1500
    assert roc_auc_score(is_within, Places(graph, rng).compare(pairs)[:, 2]) > 0.97


@pytest.mark.parametrize("n_sides", [1, 2])
def test_the_score_of_an_absent_pair_is_the_chance_that_it_is_missing(n_sides):
    rng = np.random.default_rng(0)
    edges = communities(400, 20, 12, rng, n_sides)
    hidden, shown = np.split(edges, [len(edges) // 10])
    graph, pairs = graph_of(edges, 400), np.argwhere(np.tri(400, k=-1))
    pairs = graph_of(shown, 400).absent(pairs)
    scores, truth = LinkScores(graph_of(shown, 400))(pairs), graph.has_edges(pairs)
    assert roc_auc_score(truth, scores) > 0.92
    assert scores.sum() == pytest.approx(len(hidden), rel=0.25)
    assert scores[scores > 0.03].mean() == pytest.approx(truth[scores > 0.03].mean(), rel=0.25)


def test_the_score_of_an_edge_is_the_chance_that_it_is_true():
    rng = np.random.default_rng(0)
    edges = communities(600, 20, 12, rng)
    true = graph_of(edges, 600)
    graph = graph_of(np.vstack([edges, rng.integers(600, size=(len(edges) // 10, 2))]), 600)
    scores, truth = LinkScores(graph)(graph.edges()), true.has_edges(graph.edges())
    for part in (scores < 0.7, scores >= 0.7):
        assert scores[part].mean() == pytest.approx(truth[part].mean(), abs=0.12)
    assert roc_auc_score(truth, scores) > 0.9


def test_a_lattice_teaches_that_its_missing_edges_are_far_apart():
    """No two nodes of a honeycomb that an edge would join are within four steps."""
    rng, nodes = np.random.default_rng(0), np.arange(31 * 30)
    edges = np.vstack([np.c_[nodes, nodes + 1][nodes % 31 < 30], np.c_[nodes, nodes + 31][:-31:2]])
    hidden, shown = np.split(rng.permutation(edges), [len(edges) // 10])
    absent = graph_of(edges, len(nodes)).absent(rng.integers(len(nodes), size=(500, 2)))
    assert auc(LinkScores(graph_of(shown, len(nodes))), hidden, absent) > 0.95


def test_a_false_community_is_suspicious_though_its_edges_support_each_other():
    rng = np.random.default_rng(0)
    edges, members = communities(1200, 40, 24, rng), rng.choice(1200, 40, replace=False)
    false = graph_of(edges, 1200).absent(members[np.argwhere(np.triu(rng.random((40, 40)) < 0.4, 1))])
    graph = graph_of(np.vstack([edges, false]), 1200)
    true = edges[edges[:, 0] // 40 == edges[:, 1] // 40][:1000]
    assert auc(lambda pairs: paths(graph, pairs)[:, 4], true, false) < 0.8  # common neighbours
    assert auc(LinkScores(graph), true, false) > 0.95


def test_a_score_depends_on_neither_threads_nor_direction_nor_the_other_pairs():
    rng = np.random.default_rng(0)
    graph = graph_of(edges := communities(200, 20, 8, rng), 200)
    pairs = np.vstack([edges[:50], graph.absent(rng.integers(200, size=(9000, 2)))])
    scores = (scorer := LinkScores(graph))(pairs)
    with limit_threads(1):
        np.testing.assert_array_equal(LinkScores(graph)(pairs), scores)
    np.testing.assert_allclose(scorer(pairs[99::-1, ::-1])[::-1], scores[:100], rtol=1e-4)

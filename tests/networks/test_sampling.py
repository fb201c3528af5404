import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ormf.motifs.graph import Graph
from ormf.motifs.sampling import STRETCH, Glauber, Pivot, _glauber, _pivot, walks_along

GRAPHS = {
    "kite": [(0, 1), (0, 2), (1, 2), (2, 3), (3, 4)],
    "bipartite": [(0, 2), (0, 3), (0, 4), (1, 4)],
    "two components and a loner": [(0, 1), (1, 2), (0, 2), (2, 3), (5, 6)],
}


def graph_of(edges):
    edges = np.array(edges)
    return Graph.from_edges(edges[:, 0], edges[:, 1], edges.max() + 1)


def stationary(graph, size, sampler):
    """By listing every chain."""
    dense = graph.adjacency().toarray()
    weights = {
        chain: 1.0 if sampler is Glauber else 1 / np.prod(dense.sum(axis=1)[list(chain[:-1])])
        for chain in itertools.product(range(graph.n_nodes), repeat=size)
        if all(dense[a, b] for a, b in itertools.pairwise(chain))
    }
    return {chain: weight / sum(weights.values()) for chain, weight in weights.items()}


def distance(chains, expected):
    counts = Counter(map(tuple, chains.tolist()))
    assert set(counts) <= set(expected)
    return sum(abs(counts[chain] / len(chains) - share) for chain, share in expected.items()) / 2


@pytest.mark.parametrize("sampler", [Pivot, Glauber])
@pytest.mark.parametrize("name", GRAPHS)
def test_samples_follow_the_stationary_distribution(name, sampler):
    graph = graph_of(GRAPHS[name])
    assert distance(sampler(graph, 4).chains(0, 80_000), stationary(graph, 4, sampler)) < 0.025


def test_the_markov_steps_alone_reach_it_from_a_fixed_start():
    graph, rng, count = graph_of(GRAPHS["kite"]), np.random.default_rng(0), 80_000
    pivoted, updated = np.empty((2, count, 4), np.int32)
    _pivot(graph.starts, graph.neighbours, 4, rng.random((count, 5)), pivoted)
    _glauber(graph.starts, graph.neighbours, np.int32([4, 3, 4, 3]), rng.random((count, 4, 2)), updated)
    assert distance(pivoted, stationary(graph, 4, Pivot)) < 0.025
    assert distance(updated, stationary(graph, 4, Glauber)) < 0.025
    assert distance(pivoted, stationary(graph, 4, Glauber)) > 0.1


@pytest.mark.parametrize("sampler", [Pivot, Glauber])
def test_a_sample_depends_only_on_its_number_and_the_seed(sampler):
    graph = graph_of(GRAPHS["kite"])
    whole = sampler(graph, 6, seed=3).chains(0, 4 * STRETCH)
    np.testing.assert_array_equal(sampler(graph, 6, seed=3).chains(37, 101), whole[37:101])
    assert (sampler(graph, 6, seed=4).chains(0, 4 * STRETCH) != whole).any()


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=50), st.integers(2, 9))
def test_patterns_are_the_dense_adjacency_of_real_chains(edges, size):
    edges = [*edges, (0, 12)]
    graph, dense = graph_of(edges), np.zeros((13, 13))
    for a, b in edges:
        dense[a, b] = dense[b, a] = a != b
    np.testing.assert_array_equal(graph.edges(), np.argwhere(np.triu(dense)))
    walks = walks_along(graph, graph.edges(), size, np.random.default_rng(0))
    np.testing.assert_array_equal(np.sort(walks[:, :2]), graph.edges())
    for chains in (Pivot(graph, size).chains(0, 20), Glauber(graph, size).chains(0, 20), walks):
        assert dense[chains[:, :-1], chains[:, 1:]].all()
        expected = dense[chains[:, :, None], chains[:, None, :]].reshape(len(chains), -1)
        np.testing.assert_array_equal(graph.patterns(chains), expected)

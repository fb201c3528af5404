from collections import defaultdict

import numpy as np
import pytest
from scipy.optimize import nnls

from ormf.motifs.coding import Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.reconstruction import FEWEST_VISITS, Reconstruction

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

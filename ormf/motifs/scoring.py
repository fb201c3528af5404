"""The probability that a pair of nodes is truly linked, as the graph itself teaches it.

The graph is damaged on purpose, and a classifier learns to undo the damage from the pairs' surroundings. Hiding
edges teaches which absent pairs are missing. Adding false ones teaches which edges are suspicious.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
from scipy.special import expit

from ormf.kernels.rounds import on_threads
from ormf.kernels.threads import serial_blas
from ormf.motifs.graph import Graph
from ormf.motifs.logistic import LogOdds, fit_log_odds
from ormf.motifs.sampling import step_from, walks_along
from ormf.motifs.surroundings import WALKS, Places, logarithms, paths

DAMAGE = 0.1
"""The share of the edges that is hidden or added at once, and so the share that the probabilities suppose."""
EXAMPLES = 1 << 13
"""Pairs of each kind in a lesson, and pairs that a thread scores at once."""

_MOST_ROUNDS = 16  # of damage; a small graph needs several to give enough examples
_LARGEST_GROUP = 2048  # false edges
_GROUP_WEIGHT = 0.12  # more finds false groups better, and scattered false edges worse
_PLAINEST = 0.1  # the share of a lesson's false edges that shows how sure it can be
_WALKS, _WALKS_AT_ONCE = 8, 1 << 19  # that look for candidates: at least so many along each edge

Examples = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The features (example, feature), labels and offsets that `fit_log_odds` takes."""
Fault = Callable[[int, int, int, np.random.Generator], np.ndarray]
"""Draws false edges (edge, 2), given the numbers of nodes, of edges and of the round."""
Describer = Callable[[np.ndarray, np.ndarray], np.ndarray]


class LinkScores:
    """Each lesson is learned when it is first needed, from random numbers of its own."""

    def __init__(self, graph: Graph, seed: int = 0) -> None:
        # Two more nodes, with no edge, stand for any that the graph lacks.
        self.graph, self._seed = Graph(np.pad(graph.starts, (0, 2), "edge"), graph.neighbours), seed
        self._edges = np.random.default_rng(seed).permutation(graph.edges())
        self._n_damaged = max(round(DAMAGE * graph.n_edges), 1)

    def __call__(self, pairs: np.ndarray) -> np.ndarray:
        """The probability of each of the `pairs` (pair, 2) of different nodes. −1 is a node that the graph lacks."""
        pairs = np.where(pairs < 0, self.graph.n_nodes - np.array([1, 2], np.int32), pairs)
        is_edge, log_odds = self.graph.has_edges(pairs), np.empty(len(pairs))
        with serial_blas():
            if is_edge.any():
                log_odds[is_edge] = _in_pieces(self._genuine, pairs[is_edge])
            if not is_edge.all():
                log_odds[~is_edge] = _in_pieces(self._missing, pairs[~is_edge])
        return expit(log_odds)

    def candidates(self) -> Iterator[np.ndarray]:
        """The absent pairs (pair, 2) that short walks join most often, about two for each edge, in pieces."""
        graph = self.graph
        n_walks = max(_WALKS, _WALKS_AT_ONCE // len(graph.neighbours))
        per_piece = np.arange(0, len(graph.neighbours), _WALKS_AT_ONCE // n_walks)
        bounds = np.unique([*np.searchsorted(graph.starts, per_piece), graph.n_nodes])

        def piece(number: int) -> np.ndarray:
            (first, last), rng = bounds[number : number + 2], np.random.default_rng([self._seed, number])
            sources = np.repeat(np.arange(first, last), np.diff(graph.starts[first : last + 1]) * n_walks)
            second = step_from(graph, step_from(graph, sources, rng), rng)
            ends = np.stack([second, step_from(graph, second, rng)])
            keys, visits = np.unique((sources * graph.n_nodes + ends)[sources < ends], return_counts=True)
            pairs = np.column_stack(np.divmod(keys[np.argsort(-visits, kind="stable")], graph.n_nodes))
            return graph.absent(pairs.astype(np.int32))[: _WALKS_AT_ONCE // _WALKS]

        return map(piece, range(len(bounds) - 1))

    def describer(self, graph: Graph, rng: np.random.Generator) -> Describer:
        """The features of absent pairs, from the pairs and their `paths`. Places would betray a present edge."""
        places = Places(graph, rng)
        return lambda pairs, counts: np.hstack([logarithms(counts), places.compare(pairs)])

    def _taught(
        self, lesson: int, damage: Callable[[int, int, np.random.Generator], Examples], n_rounds: int
    ) -> tuple[LogOdds, float]:
        """The classifier, and its log odds for the plainest false examples.

        `damage` takes the number of a round, and that round's share of the examples.
        """
        rng = np.random.default_rng([self._seed, lesson])
        rngs = rng.spawn(n_rounds)
        rounds = on_threads(lambda at: damage(at, EXAMPLES // n_rounds, rngs[at]), range(n_rounds))
        features, labels, offsets = map(np.concatenate, zip(*rounds, strict=True))
        log_odds = fit_log_odds(features, labels, offsets, rng)
        return log_odds, 0.0 if labels.all() else float(np.quantile(log_odds(features[~labels]), _PLAINEST))

    @cached_property
    def _missing(self) -> LogOdds:
        if self.graph.n_edges == 1:  # with it hidden there would be no graph
            return lambda pairs: np.full(len(pairs), -np.inf)
        n_rounds = min(-(-EXAMPLES // self._n_damaged), self.graph.n_edges // self._n_damaged)
        log_odds, _ = self._taught(1, self._with_edges_hidden, n_rounds)
        describe = self.describer(self.graph, np.random.default_rng(self._seed))
        return lambda pairs: log_odds(describe(pairs, paths(self.graph, pairs)))

    def _with_edges_hidden(self, number: int, count: int, rng: np.random.Generator) -> Examples:
        """Half of the absent pairs are the ends of short walks, since few random ones could pass for edges."""
        hidden, shown = np.split(np.roll(self._edges, -number * self._n_damaged, axis=0), [self._n_damaged])
        graph, true = self.graph.toggled(hidden), hidden[:count]
        walks = walks_along(graph, rng.choice(shown, count), 4, rng)
        drawn = [rng.integers(graph.n_nodes, size=(count, 2)), walks[::2, [0, 2]], walks[1::2, [0, 3]]]
        pairs = np.vstack([true, self.graph.absent(np.vstack(drawn))])
        counts = paths(graph, pairs)
        walked = counts[:, WALKS].sum(axis=1, dtype=float) / (2 * graph.n_edges)
        draws = count * (2 / graph.n_nodes**2 + walked)  # how often each pair is drawn, on average
        features = self.describer(graph, rng)(pairs, counts)
        return features, np.arange(len(pairs)) < len(true), np.log(len(true) / len(hidden) / draws)

    @cached_property
    def _genuine(self) -> LogOdds:
        n_rounds = -(-_MOST_ROUNDS * _LARGEST_GROUP // max(self._n_damaged, _LARGEST_GROUP))
        faults: list[Fault] = [_scattered, partial(_grouped, False), partial(_grouped, True)]
        lessons = [
            self._taught(number, partial(self._with_edges_added, fault), n_rounds)
            for number, fault in enumerate(faults, 2)
        ]
        # False edges that are there already pass for true ones in a lesson, and make its odds timid. So each
        # lesson's odds are taken relative to those of its plainest false edges. Groups are never the likelier fault.
        plainest = np.array([each for _, each in lessons])
        shifts = np.minimum(plainest - plainest[0] + np.log([1, _GROUP_WEIGHT, _GROUP_WEIGHT]), 0)

        def log_odds(pairs: np.ndarray) -> np.ndarray:
            features = logarithms(paths(self.graph, pairs))
            against = shifts - np.column_stack([lesson(features) for lesson, _ in lessons])
            # Those are the odds x of an added edge against a listed one, which is itself false with a chance of x.
            # So the odds of a false one are x / (1 − x). Three terms of that series keep the order past x = 1.
            powers = np.logaddexp.reduce(against, axis=1)[:, None] * [1, 2, 3]
            return -np.logaddexp.reduce(powers, axis=1)

        return log_odds

    def _with_edges_added(self, draw: Fault, number: int, count: int, rng: np.random.Generator) -> Examples:
        false = rng.permutation(self.graph.absent(draw(self.graph.n_nodes, self._n_damaged, number, rng)))
        true = rng.choice(self._edges, count // 2)
        pairs = np.vstack([true, false[: len(true)]])
        offset = np.log(DAMAGE * len(true) / max(len(pairs) - len(true), 1))
        features = logarithms(paths(self.graph.toggled(false), pairs))
        return features, np.arange(len(pairs)) < len(true), np.full(len(pairs), offset)


def _in_pieces(log_odds: LogOdds, pairs: np.ndarray) -> np.ndarray:
    pieces = np.split(pairs, range(EXAMPLES, len(pairs), EXAMPLES))
    return np.concatenate(list(on_threads(log_odds, pieces)))


def _scattered(n_nodes: int, count: int, _number: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(n_nodes, size=(count, 2))


def _grouped(
    has_two_sides: bool, n_nodes: int, count: int, number: int, rng: np.random.Generator
) -> np.ndarray:
    """About `count` pairs in groups of random nodes, of any size and density."""
    block, pairs = min(count, _LARGEST_GROUP), []
    for index in number * (count // block) + np.arange(count // block):
        # Multiples of irrational numbers cover the kinds of group more evenly than random ones.
        smallness, sparseness = index * np.sqrt([2, 3]) % 1
        n_groups = int(16**smallness)
        half = int(np.sqrt(block / n_groups * 32**sparseness / 4)) + 1
        halves = np.arange(2) if has_two_sides else rng.integers(2, size=(block, 2))
        ends = rng.integers(half, size=(block, 2)) + half * halves
        members = rng.integers(n_nodes, size=(n_groups, 2 * half))
        pairs.append(members[rng.integers(n_groups, size=(block, 1)), ends])
    return np.vstack(pairs)

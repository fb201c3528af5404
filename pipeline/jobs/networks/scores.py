"""`ormf network score`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.motifs.scoring import LinkScores
from ormf.motifs.triples import TripleScores
from ormf.pipeline.budget import Budget
from ormf.pipeline.events import Outcome, Stopped, checkpoint, stop_requested
from ormf.pipeline.jobs.networks.options import ScoreOptions
from ormf.pipeline.jobs.networks.reading import Network
from ormf.pipeline.jobs.networks.rows import Listed, read_rows
from ormf.pipeline.jobs.networks.sizes import EDGE_BYTES, NODE_BYTES, check_size, described, read_within
from ormf.pipeline.jobs.networks.writing import SCORES
from ormf.pipeline.output_files import Location, checked_output
from ormf.pipeline.sources.files import locate, opening, redact
from ormf.settings import LearnerSettings

_ROWS_AT_ONCE = 1 << 17
_PLACE_BYTES = 500  # for each node, while places are found
_LESSON_BYTES, _LANE_BYTES = 80_000_000, 20_000_000  # the examples and the candidates; each thread's pairs


def score(
    model: Location | None = None,
    graph: Location | None = None,
    pairs: Location | None = None,
    output: Location | None = None,
    **options: Any,
) -> Outcome:
    """Write the probability that each row of `pairs` is truly linked, or that each triple meets.

    Without `pairs`, write the likeliest missing links and the most suspicious edges. The graph itself teaches the
    score, so `model` is not read. Either may be left out, also where the paths are given by position.
    """
    given, paths = (
        ScoreOptions.parse(options),
        [each for each in (model, graph, pairs, output) if each is not None],
    )
    LearnerSettings(seed=given.seed)  # refuses a bad seed
    if not (isinstance(given.top, Integral) and given.top >= 1):
        raise OrmfError(f"--top must be a whole number from 1, not {given.top}.")
    has_model = len(paths) == 4 or (len(paths) > 0 and _is_store(paths[0]))
    if len(paths) < 2 + has_model:
        raise OrmfError("Give the graph, any list of pairs, and the name of the output.")
    graph, *lists, output = paths[has_model:]
    path, budget = checked_output(output, paths[:-1], SCORES.is_ours), Budget(given.memory)
    network = read_within(graph, budget)
    read, groups = network.graph, network.groups
    budget.held += (
        _PLACE_BYTES * read.n_nodes + EDGE_BYTES * read.n_edges + _LESSON_BYTES + _LANE_BYTES * thread_count()
    )
    budget.held += 0 if groups is None else EDGE_BYTES * int((np.diff(groups.indptr).astype(int) ** 2).sum())
    budget.require(0)
    if lists:
        listed = read_rows(lists[0], partial(check_size, budget), 2 if groups is None else 3)
        budget.require(NODE_BYTES * len(listed.labels) + EDGE_BYTES * len(listed.nodes))
        nodes = _nodes_of(listed, network)
    outcome = described(str(path), network, budget, given.dry_run)
    if lists:
        outcome.facts["Pairs" if groups is None else "Triples"] = f"{len(nodes):,}"
        outcome.figures.update(pairs=len(nodes), unknown=int((nodes < 0).any(axis=1).sum()))
    if given.dry_run:
        return outcome
    scorer = LinkScores(read, given.seed) if groups is None else TripleScores(groups, read, given.seed)
    if lists:
        named = np.where(nodes < 0, -1 - listed.nodes, nodes)
        rows, scores = np.flatnonzero((named != np.roll(named, 1, axis=1)).all(axis=1)), np.zeros(len(nodes))
        for piece in _pieces(rows):
            scores[piece] = scorer(nodes[piece])
        SCORES.write(path, listed.labels, listed.nodes, score=scores)
        return outcome
    found = {"missing" if groups is None else "likely": _extremes(scorer, scorer.candidates(), given.top, -1)}
    if groups is None:
        found["suspicious"] = _extremes(scorer, _pieces(read.edges()), given.top, 1)
    for verdict, (_, scores) in found.items():
        span = f", with scores from {scores[0]:.2g} to {scores[-1]:.2g}" if len(scores) else ""
        outcome.facts[verdict.capitalize()], outcome.figures[verdict] = f"{len(scores):,}{span}", len(scores)
    nodes, scores = map(np.concatenate, zip(*found.values(), strict=True))
    verdicts = np.repeat(list(found), [len(each) for _, each in found.values()])
    SCORES.write(path, network.labels, nodes, score=scores, verdict=verdicts)
    return outcome


def _is_store(location: Location) -> bool:
    with opening(redact(os.fspath(location))):
        return locate(location)[0].is_zarr


def _nodes_of(listed: Listed, network: Network) -> np.ndarray:
    """The rows of a list in the network's numbers, with −1 for a node that it lacks."""
    numbers = network.nodes_of(listed.labels)
    nodes = numbers[listed.nodes]
    if not len(nodes):
        raise OrmfError(f"{listed.name} is empty; give {nodes.shape[1]} nodes on each line, or leave it out")
    if (is_strange := (nodes < 0).any(axis=1)).any():
        # An edge list cannot name a node that has no edge, so a stranger is no error, unless all are.
        stranger = listed.labels[int(np.argmax(numbers < 0))][:40]
        if (numbers < 0).all():
            raise OrmfError(
                f"No node of the pairs is in {network.name}: they have labels such as {stranger!r}, "
                f"and the graph such as {network.labels[0][:40]!r}; write them alike"
            )
        network.notes.extend(listed.notes if is_strange[0] else ())
        network.notes.append(
            f"{is_strange.sum():,} row(s) have a node that the graph lacks, such as {stranger!r}, "
            "which is scored as one with no edges"
        )
    return nodes


def _pieces(rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield rows[start : start + _ROWS_AT_ONCE]
        checkpoint("scoring", min(start + _ROWS_AT_ONCE, len(rows)), len(rows), "pairs")


def _extremes(
    scorer: Callable[[np.ndarray], np.ndarray], pieces: Iterable[np.ndarray], count: int, sign: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` rows whose scores times `sign` are lowest, in that order, and their scores."""
    kept: list[tuple[np.ndarray, ...]] = []
    for piece in pieces:
        rows, scores = map(np.concatenate, zip(*kept, (piece, scorer(piece)), strict=True))
        best = np.argsort(sign * scores, kind="stable")[:count]
        kept = [(rows[best], scores[best])]
        if stop_requested.is_set():
            raise Stopped
    return rows[best], scores[best]

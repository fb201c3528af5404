"""`ormf network score`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.motifs.scoring import LinkScores
from ormf.motifs.triples import TripleScores
from ormf.pipeline.budget import Budget
from ormf.pipeline.events import Outcome, Stopped, checkpoint, stop_requested
from ormf.pipeline.jobs.networks.options import ScoreOptions
from ormf.pipeline.jobs.networks.reading import Network, meetings
from ormf.pipeline.jobs.networks.rows import Listed, read_rows
from ormf.pipeline.jobs.networks.sizes import EDGE_BYTES, check_size, described, read_within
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
    given = ScoreOptions.parse(options)
    paths = [each for each in (model, graph, pairs, output) if each is not None]
    LearnerSettings(seed=given.seed)  # refuses a bad seed
    if not (isinstance(given.top, Integral) and given.top >= 1):
        raise OrmfError(f"--top must be a whole number from 1, not {given.top}.")
    has_model = len(paths) == 4 or (len(paths) > 0 and _is_store(paths[0]))
    if len(paths) < 2 + has_model:
        raise OrmfError("Give the graph, any list of pairs, and the name of the output.")
    graph, *lists, output = paths[has_model:]
    path, budget = checked_output(output, paths[:-1], SCORES.is_ours), Budget(given.memory)
    network = read_within(graph, budget)
    budget.held += _scoring_bytes(network)
    if lists:
        return _score_list(network, lists[0], path, given, budget)
    budget.require(0)
    outcome = described(str(path), network, budget, given.dry_run)
    if given.dry_run:
        return outcome
    scorer, is_grouped = _scorer(network, given.seed), network.groups is not None
    found = {"likely" if is_grouped else "missing": _extremes(scorer, scorer.candidates(), given.top, -1)}
    if not is_grouped:
        found["suspicious"] = _extremes(scorer, _pieces(network.graph.edges()), given.top, 1)
    for verdict, (_, scores) in found.items():
        span = f", with scores from {scores[0]:.2g} to {scores[-1]:.2g}" if len(scores) else ""
        outcome.facts[verdict.capitalize()], outcome.figures[verdict] = f"{len(scores):,}{span}", len(scores)
    nodes, scores = map(np.concatenate, zip(*found.values(), strict=True))
    verdicts = np.repeat(list(found), [len(each) for _, each in found.values()])
    SCORES.write(path, network.labels, nodes, score=scores, verdict=verdicts)
    return outcome


def _score_list(
    network: Network, pairs: Location, path: Path, given: ScoreOptions, budget: Budget
) -> Outcome:
    n_ends, noun = (2, "Pairs") if network.groups is None else (3, "Triples")
    listed = read_rows(pairs, partial(check_size, budget), n_ends)
    check_size(budget, len(listed.labels), len(listed.nodes))
    nodes = _nodes_of(listed, network)
    outcome = described(str(path), network, budget, given.dry_run)
    outcome.facts[noun] = f"{len(nodes):,}"
    outcome.figures.update(pairs=len(nodes), unknown=int((nodes < 0).any(axis=1).sum()))
    if not given.dry_run:
        scorer, scores = _scorer(network, given.seed), np.zeros(len(nodes))
        named = np.where(nodes < 0, -1 - listed.nodes, nodes)  # two strangers may differ
        for rows in _pieces(np.flatnonzero((named != np.roll(named, 1, axis=1)).all(axis=1))):
            scores[rows] = scorer(nodes[rows])
        SCORES.write(path, listed.labels, listed.nodes, score=scores)
    return outcome


def _scorer(network: Network, seed: int) -> LinkScores | TripleScores:
    graph, groups = network.graph, network.groups
    return LinkScores(graph, seed) if groups is None else TripleScores(groups, graph, seed)


def _scoring_bytes(network: Network) -> int:
    n_meetings = 0 if network.groups is None else meetings(network.groups)
    graph = _PLACE_BYTES * network.graph.n_nodes + EDGE_BYTES * (network.graph.n_edges + n_meetings)
    return graph + _LESSON_BYTES + _LANE_BYTES * thread_count()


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

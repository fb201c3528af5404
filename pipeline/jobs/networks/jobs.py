"""`ormf network learn`, `reconstruct` and `score`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.motifs import coding
from ormf.motifs.coding import Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.reconstruction import Reconstruction, chain_count
from ormf.motifs.sampling import SAMPLERS
from ormf.motifs.scoring import score_pairs
from ormf.pipeline.budget import Budget
from ormf.pipeline.events import Outcome, checkpoint
from ormf.pipeline.jobs.networks.options import LearnOptions, ReconstructOptions, ScoreOptions
from ormf.pipeline.jobs.networks.reading import Network, read_network, read_pairs
from ormf.pipeline.jobs.networks.writing import EDGES, SCORES
from ormf.pipeline.jobs.sampled import BATCH, DrawnSamples, SampledJob, learning_bytes
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.output_files import Location, checked_output
from ormf.settings import LearnerSettings

_RANK = 25
_MINIBATCHES = 40
# The publication's penalty on codes. Edges are what motifs are made of, so none is an outlier.
_PENALTIES = (2.0, math.inf)
_SIZES = range(4, 65)  # a score needs a pair three steps apart
_PAIRS_AT_ONCE = 1 << 14
_NODE_BYTES = 350  # a label of a few dozen characters, and the tables that number and sort it
_EDGE_BYTES = (
    70  # SciPy's copies while it makes a matrix symmetric; or a kept pair, listed, sorted and checked
)
_PAIR_BYTES = 100  # while it is scored


class MotifJob(SampledJob):
    kind = "network"


def _check_size(budget: Budget, n_nodes: int, n_rows: int) -> None:
    budget.require(_NODE_BYTES * n_nodes + _EDGE_BYTES * n_rows)


def _read(graph: Location, budget: Budget) -> Network:
    network = read_network(graph, partial(_check_size, budget))
    budget.held += _NODE_BYTES * network.graph.n_nodes + 8 * network.graph.n_edges
    return network


def _load(model: Location, options: ScoreOptions) -> tuple[Motifs, Budget]:
    LearnerSettings(seed=options.seed)  # refuses a bad seed
    return Motifs(MotifJob.stored_dictionary(model, "ormf network learn")), Budget(options.memory)


def _coding_bytes(motifs: Motifs, graph: Graph) -> int:
    lane = coding.BATCH * (8 * motifs.size**2 + 48 * motifs.rank) + 24 * graph.n_nodes
    return thread_count() * lane + 20_000_000


def _outcome(output: str, network: Network, rank: int, size: int, budget: Budget, dry_run: bool) -> Outcome:
    """What every job tells."""
    graph = network.graph
    facts = {
        "Network": f"{graph.n_nodes:,} nodes and {graph.n_edges:,} edges",
        "Dictionary": f"{rank} motifs of {size} nodes",
    }
    figures = {"nodes": graph.n_nodes, "edges": graph.n_edges, "rank": rank, "peak_memory": budget.peak}
    return Outcome(
        output, facts | ({"Peak memory": str(budget)} if dry_run else {}), figures, tuple(network.notes)
    )


def learn(graph: Location, model: Location, **options: Any) -> Outcome:
    """Learn the motifs of `graph` into the result store `model`."""
    given = LearnOptions.parse(options)
    size, rank = given.motif_size, LearnerSettings(given.rank, seed=given.seed).rank or _RANK
    if not isinstance(size, Integral) or size not in _SIZES:
        raise OrmfError(
            f"The motif size must be a whole number from {_SIZES[0]} to {_SIZES[-1]}, not {size}."
        )
    if given.sampler not in SAMPLERS:
        raise OrmfError(f"There is no sampler {given.sampler!r}; choose {' or '.join(SAMPLERS)}.")
    budget = Budget(given.memory)
    network = _read(graph, budget)
    read = network.graph
    counts_of_chains = (8 * size * read.n_nodes + 32 * read.n_edges) * (given.sampler == "glauber")
    budget.require(learning_bytes(size**2, rank) + counts_of_chains)
    sampler = SAMPLERS[given.sampler](read, size, given.seed)
    source = DrawnSamples(
        lambda start, stop: read.patterns(sampler.chains(start, stop)),
        {"chain": _MINIBATCHES * BATCH},
        {"node_a": int(size), "node_b": int(size)},
        network.name,
        (read.starts, read.neighbours),
        {"motif_size": int(size), "sampler": given.sampler},
    )
    shared = {name: getattr(given, name) for name in ("memory", "dry_run", "overwrite", "seed")}
    run = MotifJob.into_store(
        source, model, FactorizeOptions(rank=rank, nonneg=True, exact=_PENALTIES, **shared)
    )
    outcome = _outcome(run.output, network, rank, size, budget, given.dry_run)
    outcome.facts["New chains"] = f"{run.figures['new_samples']:,}"
    return replace(outcome, figures=run.figures | outcome.figures, is_store=run.is_store)


def reconstruct(model: Location, graph: Location, output: Location, **options: Any) -> Outcome:
    """Rebuild `graph` from the motifs in `model`, and write the kept edges as source,target,weight."""
    given = ReconstructOptions.parse(options)
    if given.threshold is not None and not 0 < given.threshold <= 1:
        raise OrmfError(
            f"The threshold must be above 0 and at most 1, not {given.threshold}; or leave it out."
        )
    path = checked_output(output, (model, graph), EDGES.is_ours)
    motifs, budget = _load(model, given)
    network = _read(graph, budget)
    read = network.graph
    chains = chain_count(read.n_edges, motifs.size) * 4 * (2 * motifs.size + motifs.rank)
    budget.held += chains + _coding_bytes(motifs, read)
    budget.require(_EDGE_BYTES * read.n_edges)
    outcome = _outcome(str(path), network, motifs.rank, motifs.size, budget, given.dry_run)
    if given.dry_run:
        return outcome
    rebuilt = Reconstruction(read, motifs, given.seed, partial(checkpoint, "rebuilding", unit="chains"))
    threshold = given.threshold or rebuilt.matching_threshold()
    if given.threshold:
        budget.require(_EDGE_BYTES * rebuilt.count(threshold))
    pairs, weights = rebuilt.above(threshold)
    del rebuilt
    EDGES.write(path, network.labels, pairs, weights)
    true = int(read.has_edges(pairs).sum())
    recovered, jaccard = true / read.n_edges, true / (read.n_edges + len(pairs) - true)
    outcome.facts["Kept"] = f"{len(pairs):,} pairs with a weight of at least {threshold:g}"
    outcome.facts["Recovered"] = f"{recovered:.1%} of the edges; Jaccard index {jaccard:.3f}"
    outcome.figures.update(kept=len(pairs), threshold=threshold, recovered=recovered, jaccard=jaccard)
    return outcome


def score(model: Location, graph: Location, pairs: Location, output: Location, **options: Any) -> Outcome:
    """Write source,target,score for each row of `pairs`. A plausible edge has a high score."""
    given = ScoreOptions.parse(options)
    path = checked_output(output, (model, graph, pairs), SCORES.is_ours)
    motifs, budget = _load(model, given)
    network = _read(graph, budget)
    listed = read_pairs(pairs, partial(_check_size, budget))
    budget.held += _NODE_BYTES * len(listed.labels) + _coding_bytes(motifs, network.graph)
    budget.require((8 + _PAIR_BYTES) * len(listed.pairs))
    numbers = network.nodes_of(listed.labels)
    nodes = numbers[listed.pairs]
    known = np.flatnonzero((nodes >= 0).all(axis=1))
    if not len(nodes):
        raise OrmfError("The list of pairs is empty; give two nodes on each line")
    if len(known) < len(nodes):
        # An edge list cannot name a node that has no edge, so a stranger is no error, unless all are.
        stranger = listed.labels[int(np.argmax(numbers < 0))][:40]
        if (numbers < 0).all():
            raise OrmfError(
                f"No node of the pairs is in {network.name}: they have labels such as {stranger!r}, "
                f"and the graph such as {network.labels[0][:40]!r}; write them alike"
            )
        network.notes.extend(listed.notes if known[:1].tolist() != [0] else ())
        network.notes.append(
            f"{len(nodes) - len(known):,} pair(s) score 0 because the graph lacks one of their nodes, "
            f"such as {stranger!r}"
        )
    outcome = _outcome(str(path), network, motifs.rank, motifs.size, budget, given.dry_run)
    outcome.facts["Pairs"] = f"{len(nodes):,}"
    outcome.figures.update(pairs=len(nodes), unknown=len(nodes) - len(known))
    if given.dry_run:
        return outcome
    scores = np.zeros(len(nodes))
    for start in range(0, len(known), _PAIRS_AT_ONCE):
        rows = known[start : start + _PAIRS_AT_ONCE]
        scores[rows] = score_pairs(network.graph, motifs, nodes[rows], given.seed).score
        checkpoint("scoring", start + len(rows), len(known), "pairs")
    SCORES.write(path, listed.labels, listed.pairs, scores)
    return outcome

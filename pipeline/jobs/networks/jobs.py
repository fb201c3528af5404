"""`ormf network learn`, `reconstruct` and `score`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.motifs.coding import Motifs
from ormf.motifs.reconstruction import Reconstruction
from ormf.motifs.sampling import SAMPLERS
from ormf.motifs.scoring import score_pairs
from ormf.pipeline.engine.plan import memory_budget, size_text
from ormf.pipeline.events import Outcome, checkpoint
from ormf.pipeline.jobs.networks.memory import Footprint
from ormf.pipeline.jobs.networks.options import LearnOptions, ReconstructOptions, ScoreOptions
from ormf.pipeline.jobs.networks.reading import Network, read_network, read_pairs
from ormf.pipeline.jobs.networks.writing import EDGES, SCORES
from ormf.pipeline.jobs.sampled import BATCH, DrawnSamples, SampledJob
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.output_files import Location, checked_output
from ormf.settings import LearnerSettings

_RANK = 25
_MINIBATCHES = 40
# The publication's penalty on codes. Edges are what motifs are made of, so none is an outlier.
_PENALTIES = (2.0, math.inf)
_SIZES = range(4, 65)  # a score needs a pair three steps apart
_PAIRS_AT_ONCE = 1 << 14


class MotifJob(SampledJob):
    kind = "network"


def _read(graph: Location, footprint: Footprint) -> Network:
    network = read_network(graph, footprint.reading)
    footprint.hold(network.graph.n_nodes, network.graph.n_edges)
    return network


def _load(model: Location, options: ScoreOptions) -> tuple[Motifs, Footprint]:
    LearnerSettings(seed=options.seed)  # refuses a bad seed
    motifs = Motifs(MotifJob.stored_dictionary(model, "ormf network learn"))
    return motifs, Footprint(memory_budget(options.memory), motifs.size, motifs.rank)


def _outcome(output: str, network: Network, footprint: Footprint, dry_run: bool) -> Outcome:
    """What every job tells."""
    graph = network.graph
    facts = {
        "Network": f"{graph.n_nodes:,} nodes and {graph.n_edges:,} edges",
        "Dictionary": f"{footprint.rank} motifs of {footprint.size} nodes",
    }
    if dry_run:
        facts["Peak memory"] = f"{size_text(footprint.peak)} of the {size_text(footprint.budget)} allowed"
    figures = {
        "nodes": graph.n_nodes,
        "edges": graph.n_edges,
        "rank": footprint.rank,
        "peak_memory": footprint.peak,
    }
    return Outcome(output, facts, figures, tuple(network.notes))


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
    footprint = Footprint(memory_budget(given.memory), size, rank)
    network = _read(graph, footprint)
    read = network.graph
    footprint.learning(read.n_nodes, read.n_edges, given.sampler == "glauber")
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
    outcome = _outcome(run.output, network, footprint, given.dry_run)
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
    motifs, footprint = _load(model, given)
    network = _read(graph, footprint)
    read = network.graph
    footprint.rebuilding(read.n_nodes, read.n_edges)
    outcome = _outcome(str(path), network, footprint, given.dry_run)
    if given.dry_run:
        return outcome
    rebuilt = Reconstruction(read, motifs, given.seed, partial(checkpoint, "rebuilding", unit="chains"))
    threshold = given.threshold or rebuilt.matching_threshold()
    if given.threshold:
        footprint.rebuilding(read.n_nodes, read.n_edges, rebuilt.count(threshold))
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
    motifs, footprint = _load(model, given)
    network = _read(graph, footprint)
    listed = read_pairs(pairs, footprint.reading)
    footprint.hold(len(listed.labels), len(listed.pairs))
    footprint.scoring(network.graph.n_nodes, len(listed.pairs))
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
    outcome = _outcome(str(path), network, footprint, given.dry_run)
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

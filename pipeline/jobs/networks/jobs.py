"""`ormf network learn` and `reconstruct`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.motifs import coding
from ormf.motifs.coding import Motifs
from ormf.motifs.reconstruction import Reconstruction, chain_count
from ormf.motifs.sampling import SAMPLERS
from ormf.pipeline.budget import Budget
from ormf.pipeline.events import Outcome, checkpoint
from ormf.pipeline.jobs.networks import changing
from ormf.pipeline.jobs.networks.options import LearnOptions, ReconstructOptions
from ormf.pipeline.jobs.networks.sizes import EDGE_BYTES, check_size, described, read_within
from ormf.pipeline.jobs.networks.writing import EDGES
from ormf.pipeline.jobs.sampled import BATCH, DrawnSamples, SampledJob, learning_bytes
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.output_files import Location, checked_output
from ormf.settings import LearnerSettings

_RANK = 25
_MINIBATCHES = 40
# The publication's penalty on codes. Edges are what motifs are made of, so none is an outlier.
_PENALTIES = (2.0, math.inf)
_SIZES = range(4, 65)


class MotifJob(SampledJob):
    kind = "network"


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
    shared = {name: getattr(given, name) for name in ("memory", "dry_run", "overwrite", "seed")}
    learning, budget = (
        FactorizeOptions(rank=rank, nonneg=True, exact=_PENALTIES, **shared),
        Budget(given.memory),
    )
    if given.period is not None:
        return _learn_periods(graph, model, given, learning)
    network = read_within(graph, budget)
    read = network.graph
    counts_of_chains = (8 * size * read.n_nodes + 32 * read.n_edges) * (given.sampler == "glauber")
    budget.require(learning_bytes(size**2, rank) + counts_of_chains)
    sampler = SAMPLERS[given.sampler](read, size, given.seed)
    source = _chains(
        lambda start, stop: read.patterns(sampler.chains(start, stop)),
        int(size),
        network.name,
        (read.starts, read.neighbours),
        {"motif_size": int(size), "sampler": given.sampler},
    )
    run = MotifJob.into_store(source, model, learning)
    outcome = described(run.output, network, budget, given.dry_run, (rank, size))
    outcome.facts["New chains"] = f"{run.figures['new_samples']:,}"
    return replace(outcome, figures=run.figures | outcome.figures, is_store=run.is_store)


def _learn_periods(
    graph: Location, model: Location, given: LearnOptions, options: FactorizeOptions
) -> Outcome:
    """The first run learns the motifs. They then stay as they are, so that shares can be compared over time."""
    size, rank, budget = int(given.motif_size), options.rank or 0, Budget(given.memory)
    history = changing.read_history(graph, given, partial(check_size, budget))
    motifs = None if given.overwrite else changing.stored_motifs(model)
    if motifs is None:
        budget.require(history.n_bytes + learning_bytes(size**2, rank))
        motifs = MotifJob.in_memory(_chains(partial(history.periods.drawn, size), size, "", (), {}), options)
    elif motifs.shape[:2] != (rank, size):
        raise OrmfError(
            f"{model} has {len(motifs)} motifs of {motifs.shape[1]} nodes; give that --rank and --motif-size "
            "again, or --overwrite to start over."
        )
    return changing.run(history, motifs, model, given)


def _chains(draw: Callable[[int, int], np.ndarray], size: int, *description: Any) -> DrawnSamples:
    return DrawnSamples(draw, {"chain": _MINIBATCHES * BATCH}, {"node_a": size, "node_b": size}, *description)


def reconstruct(model: Location, graph: Location, output: Location, **options: Any) -> Outcome:
    """Rebuild `graph` from the motifs in `model`, and write the kept edges as source,target,weight."""
    given = ReconstructOptions.parse(options)
    if given.threshold is not None and not 0 < given.threshold <= 1:
        raise OrmfError(
            f"The threshold must be above 0 and at most 1, not {given.threshold}; or leave it out."
        )
    path = checked_output(output, (model, graph), EDGES.is_ours)
    LearnerSettings(seed=given.seed)  # refuses a bad seed
    atoms, budget = changing.stored_motifs(model), Budget(given.memory)
    motifs = Motifs(MotifJob.stored_dictionary(model, "ormf network learn") if atoms is None else atoms)
    network = read_within(graph, budget)
    read = network.graph
    chains = chain_count(read.n_edges, motifs.size) * 4 * (2 * motifs.size + motifs.rank)
    lane = coding.BATCH * (8 * motifs.size**2 + 48 * motifs.rank) + 24 * read.n_nodes
    budget.held += chains + thread_count() * lane + 20_000_000
    budget.require(EDGE_BYTES * read.n_edges)
    outcome = described(str(path), network, budget, given.dry_run, (motifs.rank, motifs.size))
    if given.dry_run:
        return outcome
    rebuilt = Reconstruction(read, motifs, given.seed, partial(checkpoint, "rebuilding", unit="chains"))
    threshold = given.threshold or rebuilt.matching_threshold()
    if given.threshold:
        budget.require(EDGE_BYTES * rebuilt.count(threshold))
    pairs, weights = rebuilt.above(threshold)
    del rebuilt
    EDGES.write(path, network.labels, pairs, weight=weights)
    true = int(read.has_edges(pairs).sum())
    recovered, jaccard = true / read.n_edges, true / (read.n_edges + len(pairs) - true)
    outcome.facts["Kept"] = f"{len(pairs):,} pairs with a weight of at least {threshold:g}"
    outcome.facts["Recovered"] = f"{recovered:.1%} of the edges; Jaccard index {jaccard:.3f}"
    outcome.figures.update(kept=len(pairs), threshold=threshold, recovered=recovered, jaccard=jaccard)
    return outcome

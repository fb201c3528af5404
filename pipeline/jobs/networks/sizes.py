"""A network's size: held to the memory budget while it is read, and told at the end."""

from __future__ import annotations

from functools import partial

from ormf.pipeline.budget import Budget
from ormf.pipeline.events import Outcome
from ormf.pipeline.jobs.networks.reading import Network, read_network
from ormf.pipeline.output_files import Location

NODE_BYTES = 350  # a label of a few dozen characters, and the tables that number and sort it
EDGE_BYTES = 70  # SciPy's copies while it makes a matrix symmetric; or a pair that is listed and sorted


def check_size(budget: Budget, n_nodes: int, n_rows: int) -> None:
    budget.require(NODE_BYTES * n_nodes + EDGE_BYTES * n_rows)


def read_within(graph: Location, budget: Budget) -> Network:
    network = read_network(graph, partial(check_size, budget))
    budget.held += NODE_BYTES * network.graph.n_nodes + 8 * network.graph.n_edges
    return network


def described(
    output: str, network: Network, budget: Budget, dry_run: bool, motifs: tuple[int, int] | None = None
) -> Outcome:
    """What every job tells. `motifs` are their number and their size."""
    graph, groups = network.graph, network.groups
    facts = {"Network": f"{graph.n_nodes:,} nodes and {graph.n_edges:,} edges"}
    figures = {"nodes": graph.n_nodes, "edges": graph.n_edges, "peak_memory": budget.peak}
    if groups is not None:
        facts["Network"] += f", which are the pairs that met in {groups.shape[0]:,} groups"
    if motifs:
        facts["Dictionary"], figures["rank"] = f"{motifs[0]} motifs of {motifs[1]} nodes", motifs[0]
    return Outcome(
        output, facts | ({"Peak memory": str(budget)} if dry_run else {}), figures, tuple(network.notes)
    )

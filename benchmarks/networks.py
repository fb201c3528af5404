"""Measure the network jobs, by default on the Facebook100 campuses (Traud, Mucha and Porter, 2012).

    python benchmarks/networks.py rebuild FOLDER [NAME ...]   edges recovered and Jaccard, with the controls
    python benchmarks/networks.py atoms FOLDER [NAME ...]     the same for 9 to 100 atoms
    python benchmarks/networks.py cross FOLDER [NAME ...]     each network from each one's dictionary
    python benchmarks/networks.py links FOLDER [NAME ...]     AUC for hidden and for false edges
    python benchmarks/networks.py triples FOLDER NAME ...     average precision for triples that meet later
    python benchmarks/networks.py attacks FOLDER NAME         AUC for the hours of attack in timed connections
    python benchmarks/networks.py speed FOLDER [NAME ...]     time and peak memory to learn and rebuild

NAME is a graph file in FOLDER. --image gives the picture whose dictionary is one of the controls.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image
from scipy import sparse
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import average_precision_score, roc_auc_score

from ormf import ORMF
from ormf.learner.choosing import start_learner
from ormf.motifs.coding import Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.reconstruction import LOWEST, Reconstruction
from ormf.motifs.sampling import step_from
from ormf.motifs.scoring import Describer, LinkScores
from ormf.motifs.surroundings import logarithms
from ormf.pipeline import networks
from ormf.pipeline.jobs.networks.reading import read_network
from ormf.settings import LearnerSettings

SIZE, RANK = 21, 25
CAMPUSES = ["Caltech36.mat", "MIT8.mat", "UCLA26.mat", "Harvard1.mat"]
HIDDEN = {"tenth": 0.1, "half": 0.5}
SCORED = 10_000  # pairs of each class; the AUC's standard error is then about 0.002


def print_row(*cells: object, header: bool = False) -> None:
    print(
        "|",
        " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )
    if header:
        print("|" + " --- |" * len(cells))


def learned(graph: Graph, rank: int = RANK) -> Motifs:
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/edges.txt", graph.edges(), "%d")
        networks.learn(f"{folder}/edges.txt", f"{folder}/model.zarr", rank=rank, motif_size=SIZE)
        return Motifs(xr.open_zarr(f"{folder}/model.zarr")["dictionary"].values)


def bare_chain() -> Motifs:
    return Motifs(np.eye(SIZE, k=1)[None])


def random_motifs() -> Motifs:
    return Motifs(np.random.default_rng(0).random((RANK, SIZE, SIZE)))


def from_image(path: Path) -> Motifs:
    patches = extract_patches_2d(
        np.array(Image.open(path).convert("L")), (SIZE, SIZE), max_patches=4096, random_state=0
    )
    rows = (patches.reshape(len(patches), -1) / 255).astype(np.float32)
    learner = start_learner(LearnerSettings(RANK, nonneg=True, exact=(2.0, np.inf)), rows[:256])
    for batch in np.array_split(rows, 16):
        learner = learner.step(batch)
    return Motifs(learner.encoder.dictionary.reshape(RANK, SIZE, SIZE))


def accuracy(graph: Graph, motifs: Motifs) -> list[float]:
    """The default threshold, then the share recovered and the Jaccard index at it and at 0.5."""
    rebuilt = Reconstruction(graph, motifs)
    figures = [rebuilt.matching_threshold()]
    pairs, means = rebuilt.above(min(max(figures[0], LOWEST), 0.5))
    true = graph.has_edges(pairs)
    for threshold in (figures[0], 0.5):
        kept = true[means >= threshold]
        figures += [float(kept.sum() / graph.n_edges), float(kept.sum() / (graph.n_edges + (~kept).sum()))]
    return figures


def accuracy_table(rows: Iterable[tuple[str, object, Graph, Motifs]], varied: str) -> None:
    print_row(
        "Network",
        varied,
        "Threshold",
        "Recovered",
        "Jaccard",
        "Recovered at 0.5",
        "Jaccard at 0.5",
        header=True,
    )
    for name, variant, graph, motifs in rows:
        print_row(name, variant, *accuracy(graph, motifs))


def cross(graphs: dict[str, Graph]) -> None:
    print("Recovered / Jaccard at the default threshold (recovered at 0.5)\n")
    print_row("Dictionary of", *graphs, header=True)
    for name, graph in graphs.items():
        motifs = learned(graph)
        print_row(
            name,
            *("{1:.3f} / {2:.3f} ({3:.3f})".format(*accuracy(other, motifs)) for other in graphs.values()),
        )


def non_edges(graph: Graph, count: int, rng: np.random.Generator) -> np.ndarray:
    pairs = np.unique(np.sort(rng.integers(0, graph.n_nodes, (2 * count + 100, 2)), axis=1), axis=0)
    return rng.permutation(graph.absent(pairs))[:count]


def damaged(graph: Graph, task: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges that are shown, and the true and the false pairs that are to be told apart."""
    edges = rng.permutation(graph.edges())
    if task in HIDDEN:
        true, shown = np.split(edges, [int(HIDDEN[task] * len(edges))])
        return shown, true, non_edges(graph, len(true), rng)
    false = non_edges(graph, len(edges) // 2, rng)
    if task == "community":  # a ring of 100 nodes, each joined to its 20 nearest, with 30% rewired
        first, step = np.divmod(np.arange(1000), 10)
        second = np.where(rng.random(1000) < 0.3, rng.integers(100, size=1000), (first + step + 1) % 100)
        ring = rng.choice(graph.n_nodes, 100, replace=False)[np.c_[first, second]]
        false = graph.absent(np.unique(np.sort(ring, axis=1), axis=0))
    return np.vstack([edges, false]), edges, false


class WithoutPlaces(LinkScores):
    def describer(self, graph: Graph, rng: np.random.Generator) -> Describer:
        return lambda pairs, counts: logarithms(counts)


class WithMotifs(LinkScores):
    """Adds the codes of the mean pattern of 16 chains that pass through the pair, whose own entry is empty."""

    def __init__(self, graph: Graph, motifs: Motifs, seed: int) -> None:
        super().__init__(graph, seed)
        self._motifs = motifs

    def describer(self, graph: Graph, rng: np.random.Generator) -> Describer:
        def pattern(pairs: np.ndarray) -> np.ndarray:
            steps = [np.take_along_axis(pairs, graph.degrees[pairs].argsort(axis=1), axis=1)]
            for _ in range(SIZE // 2):
                steps.append(nodes := steps[-1].copy())
                can_move = graph.degrees[nodes] > 0
                nodes[can_move] = step_from(graph, nodes[can_move], rng)
            walks = np.stack(steps, axis=2)
            return graph.patterns(np.hstack([walks[:, 0, ::-1], walks[:, 1]])[:, :SIZE])

        usual = super().describer(graph, rng)
        return lambda pairs, counts: np.hstack(
            [usual(pairs, counts), np.sqrt(self._motifs.code(sum(pattern(pairs) for _ in range(16)) / 16))]
        )


def scored(graph: np.ndarray | pd.DataFrame, rows: np.ndarray, seed: int = 0) -> np.ndarray:
    """Through the job, so that a node which has lost all its edges is unknown to it."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{name}.csv" for name in ("graph", "rows", "scores")]
        pd.DataFrame(graph).to_csv(paths[0], index=False, header=isinstance(graph, pd.DataFrame))
        np.savetxt(paths[1], rows, "%d", ",")
        networks.score(*paths, seed=seed)
        return pd.read_csv(paths[2])["score"].to_numpy()


def adamic_adar(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    adjacency = graph.adjacency()
    return adjacency[pairs[:, 0]].multiply(adjacency[pairs[:, 1]]) @ (
        1 / np.log(np.maximum(graph.degrees, 2))
    )


def links(graphs: dict[str, Graph], tasks: list[str], n_seeds: int, has_controls: bool) -> None:
    controls = ["No places", "With motifs", "With random motifs"] * has_controls
    print_row("Network", "Task", "ormf", "Adamic–Adar", *controls, header=True)
    for (name, graph), task in product(graphs.items(), tasks):
        figures = []
        for seed in range(n_seeds):
            shown, true, false = damaged(graph, task, np.random.default_rng(seed))
            seen, pairs = (
                Graph.from_edges(shown[:, 0], shown[:, 1], graph.n_nodes),
                np.vstack([true[:SCORED], false[:SCORED]]),
            )
            scores = [scored(shown, pairs, seed), adamic_adar(seen, pairs)]
            if has_controls:
                scores.append(WithoutPlaces(seen, seed)(pairs))
                scores += [WithMotifs(seen, each, seed)(pairs) for each in (learned(seen), random_motifs())]
            figures.append([roc_auc_score(graph.has_edges(pairs), each) for each in scores])
        print_row(name, task, *np.mean(figures, axis=0).tolist())


def triples(paths: list[Path]) -> None:
    print_row("Table", "Learned on", "Triples", "That meet", "ormf", "Geometric mean", "Ratio", header=True)
    for path, (share, end) in product(paths, [(0.8, 1), (0.64, 0.8), (0.5, 0.625), (0.4, 0.5)]):
        table = pd.read_csv(path)
        cut, last = table.groupby("group")["time"].first().quantile([share, end])
        known, later = table[table["time"] <= cut], table[table["time"].between(cut, last, "right")]
        members = sparse.csr_array((np.ones(len(known)), (known["group"], known["node"]))).sign()
        counts = np.triu((members.T @ members).toarray(), 1)
        met_before, met_later = (
            {
                each
                for _, nodes in part.groupby("group")["node"]
                if len(nodes) > 2
                for each in combinations(sorted(set(nodes)), 3)
            }
            for part in (known, later)
        )
        triangles = np.argwhere((counts[:, :, None] > 0) & (counts[:, None] > 0) & (counts > 0))
        rows = np.array([each for each in map(tuple, triangles.tolist()) if each not in met_before])
        truth, (a, b, c) = [tuple(each) in met_later for each in rows.tolist()], rows.T
        own, baseline = (
            average_precision_score(truth, each)
            for each in (scored(known, rows), counts[a, b] * counts[a, c] * counts[b, c])
        )
        print_row(path.name, f"{share:.0%}", len(rows), sum(truth), own, baseline, own / baseline)


def attacks(path: Path) -> None:
    """The hours with 50 or more attacks. Each half holds half of them."""
    hours = (
        pd.read_parquet(path, columns=["time", "attack"])
        .resample("h", on="time")["attack"]
        .agg(["size", "sum"])
        .query("size > 0")
    )
    with tempfile.TemporaryDirectory() as folder:
        networks.learn(path, f"{folder}/hours.zarr", period="1h")
        result = xr.open_zarr(f"{folder}/hours.zarr").load()
    shares, truth = result["shares"].values, hours["sum"].to_numpy() >= 50
    is_early = truth.cumsum() <= truth.sum() // 2
    print_row("Score", "All hours", "First half", "Second half", header=True)
    for name, scores in (
        ("ormf", result["outlier_score"].values),
        ("Connections", hours["size"].to_numpy()),
        ("Outlier score of the motifs' shares", -ORMF().fit(shares).score_samples(shares)),
    ):
        print_row(
            name,
            *(float(roc_auc_score(truth[part], scores[part])) for part in (slice(None), is_early, ~is_early)),
        )


def speed(path: Path, memory: str) -> None:
    script = (
        "import sys, ormf.pipeline.networks as n; graph, model, out, memory = sys.argv[1:];"
        "n.learn(graph, model, memory=memory); n.reconstruct(model, graph, out, memory=memory)"
    )
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", script, path, f"{folder}/m.zarr", f"{folder}/out.csv", memory], check=True
        )
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(f"{path.stem} learned and rebuilt within {memory}: {seconds:.1f} s, peak so far {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "measure", choices=["rebuild", "atoms", "cross", "links", "triples", "attacks", "speed"]
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=CAMPUSES)
    parser.add_argument("--image", type=Path)
    parser.add_argument("--memory", default="2GB")
    parser.add_argument(
        "--tasks", nargs="+", default=["half", "false"], choices=[*HIDDEN, "false", "community"]
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--controls", action="store_true", help="of the scores of hidden edges")
    given = parser.parse_args()
    paths = [given.folder / name for name in given.names]
    if given.measure == "speed":
        for path in paths:
            speed(path, given.memory)
        return
    if given.measure in ("triples", "attacks"):
        return triples(paths) if given.measure == "triples" else attacks(paths[0])
    graphs = {path.stem: read_network(path).graph for path in paths}
    if given.measure == "rebuild":
        controls = {"bare chain": bare_chain(), "random": random_motifs()}
        controls |= {"from an image": from_image(given.image)} if given.image else {}
        dictionaries = {name: {"learned": learned(graph)} | controls for name, graph in graphs.items()}
        rows = (
            (name, kind, graphs[name], motifs)
            for name in graphs
            for kind, motifs in dictionaries[name].items()
        )
        accuracy_table(rows, "Dictionary")
    elif given.measure == "atoms":
        ranks = (9, 16, 25, 36, 49, 64, 81, 100)
        accuracy_table(
            ((name, r, graph, learned(graph, r)) for name, graph in graphs.items() for r in ranks), "Atoms"
        )
    elif given.measure == "cross":
        cross(graphs)
    else:
        links(graphs, given.tasks, given.seeds, given.controls)


if __name__ == "__main__":
    main()

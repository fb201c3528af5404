"""Measure network dictionary learning on the Facebook100 campuses (Traud, Mucha and Porter, 2012).

    python benchmarks/networks.py rebuild FOLDER [NAME ...]   edges recovered and Jaccard, with the controls
    python benchmarks/networks.py atoms FOLDER [NAME ...]     the same for 9 to 100 atoms
    python benchmarks/networks.py cross FOLDER [NAME ...]     each network from each one's dictionary
    python benchmarks/networks.py links FOLDER [NAME ...]     AUC for hidden and for false edges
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
from pathlib import Path

import numpy as np
import xarray as xr
from PIL import Image
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import roc_auc_score

from ormf.learner.choosing import start_learner
from ormf.motifs.coding import Motifs
from ormf.motifs.graph import Graph
from ormf.motifs.reconstruction import LOWEST, Reconstruction
from ormf.motifs.scoring import SPAN_WEIGHTS, score_pairs
from ormf.pipeline import networks
from ormf.pipeline.jobs.networks.reading import read_network
from ormf.settings import LearnerSettings

SIZE, RANK = 21, 25
CAMPUSES = ["Caltech36.mat", "MIT8.mat", "UCLA26.mat", "Harvard1.mat"]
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
    return rng.permutation(pairs[(pairs[:, 0] != pairs[:, 1]) & ~graph.has_edges(pairs)])[:count]


def adamic_adar(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    adjacency = graph.adjacency()
    return adjacency[pairs[:, 0]].multiply(adjacency[pairs[:, 1]]) @ (
        1 / np.log(np.maximum(graph.degrees, 2))
    )


def links(graphs: dict[str, Graph]) -> None:
    controls = "No dictionary", "Random dictionary", "Bare chain", "Approximation alone"
    print_row("Network", "Task", "ormf", "Adamic–Adar", *controls, header=True)
    for name, graph in graphs.items():
        rng = np.random.default_rng(0)
        edges = rng.permutation(graph.edges())
        half = len(edges) // 2
        false = non_edges(graph, half, rng)
        pairs = np.vstack([edges[:half][:SCORED], false[:SCORED]])
        truth = graph.has_edges(pairs)
        for task, shown in (("half hidden", edges[half:]), ("50% false added", np.vstack([edges, false]))):
            seen = Graph.from_edges(shown[:, 0], shown[:, 1], graph.n_nodes)
            bridges = score_pairs(seen, learned(seen), pairs)
            frequency = bridges.frequency @ SPAN_WEIGHTS
            scores = [bridges.score, adamic_adar(seen, pairs), frequency]
            scores += [score_pairs(seen, motifs, pairs).score for motifs in (random_motifs(), bare_chain())]
            scores.append(bridges.score / np.maximum(frequency, 1e-30))
            print_row(name, task, *(float(roc_auc_score(truth, each)) for each in scores))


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
    parser.add_argument("measure", choices=["rebuild", "atoms", "cross", "links", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=CAMPUSES)
    parser.add_argument("--image", type=Path)
    parser.add_argument("--memory", default="2GB")
    given = parser.parse_args()
    paths = [given.folder / name for name in given.names]
    if given.measure == "speed":
        for path in paths:
            speed(path, given.memory)
        return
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
    else:
        {"cross": cross, "links": links}[given.measure](graphs)


if __name__ == "__main__":
    main()

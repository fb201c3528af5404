"""Counts, beside scikit-learn's KL NMF: `python benchmarks/counts.py classes FOLDER | spectra FOLDER | wide | scale`.

`classes` reads classic3.npz and worm.npz, each with its NAME-labels.npy; `spectra` reads low-counts.npy and
low-counts-truth.npz. `scale` takes the numbers of samples to try.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import normalized_mutual_info_score
from support import relative_error, row

from ormf import ORMF
from ormf.pipeline import open_result

_PART = 50_000


def peer(rank: int, seed: int = 0) -> NMF:
    return NMF(rank, beta_loss="kullback-leibler", solver="mu", random_state=seed)


def purity(labels: np.ndarray, codes: np.ndarray, atoms: np.ndarray) -> float:
    """The NMI between the labels and the atom that carries most of each sample's mass."""
    return normalized_mutual_info_score(labels, (codes * atoms.sum(axis=1)).argmax(axis=1))


def compare(name: str, data: scipy.sparse.csr_array, labels: np.ndarray, seeds: int) -> None:
    rank = len(np.unique(labels))
    ORMF(2).fit_transform(data[:200])  # loads the kernels
    for label, make in (
        ("ormf", lambda seed: ORMF(rank, nonneg=True, random_state=seed)),
        ("KL NMF", lambda seed: peer(rank, seed)),
    ):
        scores, timings = [], []
        for model in map(
            make, range(seeds if label == "ormf" else 1)
        ):  # the peer's start hardly has chance in it
            began = time.perf_counter()
            codes = model.fit_transform(data)
            timings.append(time.perf_counter() - began)
            scores.append(purity(labels, codes, model.components_))
        row(name, label, "NMI", *scores, "seconds", float(np.median(timings)))


def classes(folder: str) -> None:
    for name in ("classic3", "worm"):
        data, labels = (
            scipy.sparse.load_npz(Path(folder, f"{name}.npz")),
            np.load(Path(folder, f"{name}-labels.npy")),
        )
        compare(name, data, labels, 3)
        if name == "classic3":
            compare("its tf-idf", TfidfTransformer().fit_transform(data), labels, 3)


def spectra(folder: str) -> None:
    data, truth = (
        np.load(Path(folder, "low-counts.npy")),
        np.load(Path(folder, "low-counts-truth.npz"))["truth"],
    )
    for name, model in (("ormf", ORMF()), ("KL NMF, given the rank", peer(3))):
        fit = model.fit_transform(data) @ model.components_
        row(
            name,
            "rank",
            model.n_components_,
            "error",
            relative_error(fit, truth),
            "total",
            fit.sum() / data.sum(),
        )


def documents(n: int, d: int, rank: int, words: int, seed: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Each has about so many `words`, from Zipf's law: two thirds from its own topic, the rest from another."""
    topics = np.random.default_rng(0).gamma(0.3, size=(rank, d)) / (np.arange(d) + 50)
    rng = np.random.default_rng([1, seed])
    own, other = rng.integers(rank, size=(2, n))
    rows = np.arange(n).repeat(rng.poisson(words * rng.gamma(4, 0.25, n)) + 1)
    kinds, columns = (
        np.where(rng.random(len(rows)) < 2 / 3, own[rows], other[rows]),
        np.empty(len(rows), np.int32),
    )
    for kind, topic in enumerate(topics):
        is_kind = kinds == kind
        columns[is_kind] = rng.choice(d, is_kind.sum(), p=topic / topic.sum())
    return scipy.sparse.csr_array(
        (np.ones(len(rows), np.float32), (rows.astype(np.int32), columns)), (n, d)
    ), own


def wide() -> None:
    data, labels = documents(15_000, 17_000, 10, 47, 0)
    compare(f"15,000 x 17,000, {data.nnz / 15_000 / 17_000:.2%} non-zero", data, labels, 3)


def write_part(folder: Path, number: int) -> tuple[int, np.ndarray]:
    data, labels = documents(_PART, 20_000, 10, 250, number)
    scipy.sparse.save_npz(folder / f"{number}.npz", data, compressed=False)
    return data.nnz, labels


def scale(*sizes: str) -> None:
    """`ormf factorize --memory 2GB`, with no rank given, on a folder of files with 20,000 features."""
    with tempfile.TemporaryDirectory() as folder:
        parts, nonzeros = Path(folder, "parts"), []
        parts.mkdir()
        for size in sorted(map(int, sizes or (250_000, 500_000, 1_000_000))):
            for part in range(len(nonzeros), size // _PART):
                with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts at its parent's
                    count, labels = apart.submit(write_part, parts, part).result()
                nonzeros.append(count)
            output, began = Path(folder, f"{size}.zarr"), time.perf_counter()
            command = [sys.executable, "-m", "ormf.flows", "factorize", parts, output, "--memory", "2GB"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                usage = os.wait4(process.pid, 0)[2]
            taken, result = time.perf_counter() - began, open_result(output)
            stored = sum(file.stat().st_size for file in output.rglob("*"))
            score = purity(labels, result.codes[-_PART:].values, result.dictionary.values)
            row(
                f"{size:,} samples, {sum(nonzeros) / size / 20_000:.2%} non-zero",
                f"{taken:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU",
                f"peak {usage.ru_maxrss / 1e3:.0f} MB, result {stored / 1e6:.0f} MB",
                f"rank {result.sizes['atom']}, NMI {score:.3f}",
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    tasks = {"classes": classes, "spectra": spectra, "wide": wide, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("arguments", nargs="*")
    given = parser.parse_args()
    tasks[given.task](*given.arguments)

"""The learner beside its peers: `python benchmarks/learner.py accuracy | peers | jasper FILE`."""

import argparse
from collections.abc import Callable

import numpy as np
import scipy.io
from sklearn.decomposition import IncrementalPCA, MiniBatchNMF
from support import plant, relative_error, row, subspace_error

from ormf import ORMF

CASES = {
    "10% outliers": {"outliers": 0.1},
    "30% outliers": {"outliers": 0.3},
    "5% outliers, 20% gaps, sorted by class": {"outliers": 0.05, "gaps": 0.2, "by_class": True},
}
SHAPES = [(20_000, 1000, 10), (5000, 300, 5), (2000, 5000, 20), (50_000, 200, 3)]


def peers(rank: int) -> dict[str, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]]:
    """Each gives its atoms and its low-rank part. None takes gaps."""
    from hyperspy.learn import ornmf, orpca

    def incremental_pca(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = IncrementalPCA(rank).fit(data)
        return model.components_, model.inverse_transform(model.transform(data))

    def minibatch_nmf(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = MiniBatchNMF(rank, random_state=0)
        codes = model.fit_transform(data.clip(0))
        return model.components_, codes @ model.components_

    def hyperspy(
        method: Callable[..., tuple[np.ndarray, ...]],
    ) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        def fit(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            atoms, codes = method(
                data.T.astype(np.float64).clip(0 if method is ornmf else None), rank, random_state=0
            )
            return atoms.T, (atoms @ codes).T

        return fit

    return {
        "IncrementalPCA": incremental_pca,
        "MiniBatchNMF": minibatch_nmf,
        "ORPCA": hyperspy(orpca),
        "ORNMF": hyperspy(ornmf),
    }


def accuracy() -> None:
    row("Data", "Shape, rank", "Ranks found", "Worst low-rank error", "Worst subspace error")
    for name, case in CASES.items():
        for n, d, rank in SHAPES:
            ranks, errors = [], []
            for seed in range(3):
                truth = plant(n, d, rank, seed=seed, **case)
                model = ORMF().fit(truth.data)
                low_rank = model.inverse_transform(model.transform(truth.data))
                ranks.append(model.n_components_)
                errors.append(
                    (relative_error(low_rank, truth.clean), subspace_error(model.components_, truth.atoms))
                )
            row(name, f"{n:,} × {d:,}, {rank}", ranks, *np.max(errors, axis=0).tolist())


def peer_accuracy() -> None:
    row("Data", "Peer, rank given", "Low-rank error", "Subspace error")
    for name in list(CASES)[:2]:
        truth = plant(*SHAPES[0], **CASES[name])
        for peer, fit in peers(10).items():
            atoms, low_rank = fit(truth.data)
            row(name, peer, relative_error(low_rank, truth.clean), subspace_error(atoms, truth.atoms))


def jasper(path: str) -> None:
    clean = scipy.io.loadmat(path)["Y"].T.astype(np.float32)
    clean /= clean.max()  # the peers' default penalties suit values up to 1
    rng = np.random.default_rng(0)
    data = np.where(
        rng.random(clean.shape) < 0.1, rng.uniform(0, 3 * clean.max(), clean.shape), clean
    ).astype(np.float32)
    values = np.linalg.svd(clean.astype(np.float64), compute_uv=False)
    row("SVD of the clean cube", float(np.linalg.norm(values[4:]) / np.linalg.norm(values)))
    for name, model in (("ormf", ORMF(4)), ("ormf, nonneg", ORMF(4, nonneg=True))):
        row(name, relative_error(model.inverse_transform(model.fit_transform(data)), clean))
    for name, fit in peers(4).items():
        row(name, relative_error(fit(data)[1], clean))


if __name__ == "__main__":
    tasks = {
        "accuracy": accuracy,
        "peers": peer_accuracy,
        "jasper": jasper,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("file", nargs="*", help="Jasper.mat")
    given = parser.parse_args()
    tasks[given.task](*given.file)

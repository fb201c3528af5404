"""The learner on real data: `python benchmarks/real.py gaps | speed DATA_FOLDER`."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
from sklearn.decomposition import IncrementalPCA
from sklearn.utils.extmath import randomized_svd
from support import plant, row, seconds

from ormf import ORMF


def iterated_svd(data: np.ndarray) -> np.ndarray:
    """As in DINEOF: centred, with one mode after another for as long as entries that were set aside gain by it."""
    is_gap = np.isnan(data)
    aside = ~is_gap & (np.random.default_rng(0).random(data.shape) < 0.03)
    mean = np.nan_to_num(np.ma.masked_invalid(data).mean(axis=0).filled(0))
    centred, errors = np.nan_to_num(data - mean), []

    def filled(values: np.ndarray, unknown: np.ndarray, rank: int) -> np.ndarray:
        for _ in range(15):
            left, sizes, right = randomized_svd(values, rank, n_iter=2, random_state=0)
            values = np.where(unknown, left * sizes @ right, centred)
        return values

    values = np.where(aside, 0, centred)
    while len(errors) < min(30, min(data.shape) - 1) and len(errors) - np.argmin(errors or [0]) < 4:
        values = filled(values, is_gap | aside, len(errors) + 1)
        errors.append(np.linalg.norm((values - centred)[aside]))
    values = centred
    for rank in range(1, int(np.argmin(errors)) + 2):
        values = filled(values, is_gap, rank)
    return values + mean


def gaps(folder: Path) -> None:
    row("Data", "ormf", "Rank", "Iterated SVD", "Means")
    for path in sorted(folder.glob("gaps/*.npz")):
        truth, hidden = (np.load(path)[name] for name in ("truth", "hidden"))
        truth, hidden = truth.reshape(len(truth), -1), hidden.reshape(len(truth), -1)
        data = np.where(hidden, np.nan, truth)
        models = [ORMF(random_state=seed).fit(data) for seed in range(5)]
        means = np.ma.masked_invalid(data).mean(axis=0).filled(np.nan)
        fills = *(each.inverse_transform(each.transform(data)) for each in models), iterated_svd(data), means
        *ours, svd, mean = (np.sqrt(np.nanmean((fill - truth)[hidden] ** 2)) for fill in fills)
        ranks = [each.n_components_ for each in models]
        row(path.stem, f"{np.mean(ours):.4g}", f"{min(ranks)} to {max(ranks)}", f"{svd:.4g}", f"{mean:.4g}")


def speed(folder: Path, names: list[str]) -> None:
    """`fit` over IncrementalPCA's at the rank found, in turns."""
    rng = np.random.default_rng(0)
    cases = {
        path.stem: lambda path=path: np.load(path)["train"]
        for path in sorted(folder.glob("monitoring/smd-*"))
    }
    cases |= {
        "Jasper": lambda: scipy.io.loadmat(folder / "matrices/Jasper.mat")["Y"].T.astype(
            np.float32, order="C"
        ),
        "tall": lambda: (
            rng.normal(size=(500_000, 3)) @ rng.normal(size=(3, 8)) + rng.normal(0, 0.1, (500_000, 8))
        ),
        "wide": lambda: plant(100, 300_000, 5).data,
        "planted": lambda: plant(20_000, 1000, 10).data,
    }
    row("Data", "Rank", "ormf, s", "IncrementalPCA, s", "Ratio")
    for name, load in cases.items():
        if not names or any(map(name.startswith, names)):
            data, model = load(), ORMF(10 if name == "planted" else None)
            fits = partial(model.fit, data), partial(IncrementalPCA(model.fit(data).n_components_).fit, data)
            ours, theirs = np.median([[seconds(fit) for fit in fits] for _ in range(3)], axis=0).tolist()
            row(name, model.n_components_, ours, theirs, ours / theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["gaps", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "names", nargs="*", help="for speed: smd, Jasper, tall, wide or planted (default: all)"
    )
    given = parser.parse_args()
    gaps(given.folder) if given.task == "gaps" else speed(given.folder, given.names)

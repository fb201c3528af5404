"""`--nonneg` beside N-FINDR, and `--tensor` beside TensorLy: python benchmarks/tensors.py DATA_FOLDER [NAME ...]"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import xarray as xr
from scipy.optimize import linear_sum_assignment
from support import relative_error, row
from tensorly import cp_to_tensor
from tensorly.decomposition import parafac

from ormf.pipeline import factorize, open_result


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - began


def factorized(values: np.ndarray, **options: Any) -> xr.Dataset:
    with tempfile.TemporaryDirectory() as folder:
        factorize(values, f"{folder}/out.zarr", **options)
        return open_result(f"{folder}/out.zarr")[["codes", "dictionary", "low_rank"]].load()


def matched_cosines(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    found, truth = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (found, truth))
    cosines = np.abs(truth @ found.T)
    return cosines[linear_sum_assignment(cosines, maximize=True)]


def n_findr(pixels: np.ndarray, count: int) -> np.ndarray:
    """Winter's method: swap pixels into the simplex for as long as its volume grows."""
    centred = pixels - pixels.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, 1 - count :]
    points = np.c_[np.ones(len(pixels)), centred @ axes]
    chosen = np.random.default_rng(0).choice(len(pixels), count, replace=False)
    for _, corner in itertools.product(range(10), range(count)):
        chosen[corner] = np.abs(points @ np.linalg.inv(points[chosen])[:, corner]).argmax()
    return pixels[chosen]


def jasper(folder: Path) -> None:
    scene, rng = scipy.io.loadmat(folder / "matrices/Jasper.mat"), np.random.default_rng(0)
    clean = np.ascontiguousarray(scene["Y"].T / scene["Y"].max())
    spiked = np.where(rng.random(clean.shape) < 0.1, rng.uniform(0, 3, clean.shape), clean)
    values = np.linalg.svd(clean, compute_uv=False)
    best = np.linalg.norm(values[4:]) / np.linalg.norm(values)

    def angle(atoms: np.ndarray) -> float:
        return float(np.degrees(np.arccos(matched_cosines(atoms, scene["GT"]))).mean())

    row("Jasper", "rank given", "atoms", "mean angle", "error / rank-4 SVD's", "N-FINDR's angle")
    for (name, pixels), rank in itertools.product(
        {"clean": clean, "10% outliers": spiked}.items(), (4, None)
    ):
        result = factorized(pixels, nonneg=True, rank=rank)
        error = relative_error(result.low_rank, clean) / best
        row(
            name,
            rank,
            result.sizes["atom"],
            angle(result.dictionary.values),
            error,
            angle(n_findr(pixels, 4)),
        )


def amino(folder: Path) -> None:
    data, rng = scipy.io.loadmat(folder / "matrices/amino.mat"), np.random.default_rng(0)
    clean = np.ascontiguousarray(data["X"])
    spiked = clean + (rng.random(clean.shape) < 0.05) * rng.uniform(0.3, 1, clean.shape) * clean.max()

    def correlation(codes: np.ndarray) -> str:
        return f"{matched_cosines(*((each - each.mean(axis=0)).T for each in (codes, data['Y']))).min():.4f}"

    row("amino", "nonneg", "rank found", "least correlation", "error", "s", "parafac, given 3", "error", "s")
    for (name, cube), nonneg in itertools.product(
        {"clean": clean, "5% spikes": spiked}.items(), (False, True)
    ):
        result, ours = timed(factorized, cube, tensor=True, nonneg=nonneg)
        peer, theirs = timed(parafac, cube, 3, random_state=0)
        row(
            *(name, nonneg, result.sizes["atom"]),
            *(correlation(result.codes.values), relative_error(result.low_rank, clean), ours),
            *(correlation(peer.factors[0]), relative_error(cp_to_tensor(peer), clean), theirs),
        )


def hangzhou(folder: Path) -> None:
    row("Hangzhou", "rank", "RMSE", "without the first day at the busiest station", "s")
    for name in ("scattered", "days"):
        data = np.load(folder / f"gaps/hangzhou-{name}.npz")
        truth, hidden = (data[each].reshape(25, 108, 80) for each in ("truth", "hidden"))
        cube, ordinary = np.where(hidden, np.nan, truth), hidden.copy()
        ordinary[0, :, np.nanmean(truth, axis=(0, 1)).argmax()] = False
        fits = []
        for seed in range(3):
            result, ours = timed(factorized, cube, tensor=True, seed=seed)
            fits.append((f"ormf, seed {seed}", result.sizes["atom"], result.low_rank.values, ours))
        for rank in (10, 20, 25):
            peer, theirs = timed(parafac, np.nan_to_num(cube), rank, mask=np.isfinite(cube), random_state=0)
            fits.append(("parafac", rank, cp_to_tensor(peer), theirs))
        for who, rank, fit, taken in fits:
            errors = (float(np.sqrt(np.nanmean((fit - truth)[each] ** 2))) for each in (hidden, ordinary))
            row(f"{name}, {who}", rank, *errors, taken)


if __name__ == "__main__":
    for each in (jasper, amino, hangzhou):
        if each.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            each(Path(sys.argv[1]))

"""The rank that is found with none given, and what it is good for: `python benchmarks/ranks.py DATA [NAME ...]`.

Each figure is the mean over the seeds. Times are of the clock, or with `--cpu` of the processor.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from support import row
from tensorly import cp_to_tensor
from tensorly.decomposition import parafac

from ormf import ORMF
from ormf.pipeline import factorize, open_result

clock = time.perf_counter
Figures = dict[str, float]


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    began = clock()
    return work(*arguments, **options), clock() - began


def rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.nanmean(np.square(errors, dtype=float))))


def cosines(truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    truth, found = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (truth, found))
    return truth @ found.T


def tumours(folder: Path, seed: int) -> Figures:
    """A signature is found if an atom of its own has a cosine of 0.9 with it."""
    data = np.load(folder / "parts/tumours.npz")
    model, taken = timed(ORMF(nonneg=True, random_state=seed).fit, data["X"])
    alike = cosines(data["signatures"], model.components_) > 0.9
    signatures, atoms = linear_sum_assignment(alike, maximize=True)
    found = data["names"][signatures[alike[signatures, atoms]]]
    return {
        "rank": model.n_components_,
        "signatures": len(found),
        "UV among them": any(name.startswith("SBS7") for name in found),
        "counts called outliers": np.abs(model.decompose(data["X"])[1]).sum() / data["X"].sum(),
        "s": taken,
    }


def rna(folder: Path, seed: int) -> Figures:
    """Each cell line is matched to an atom, whose share is of the counts of all atoms."""
    data = np.load(folder / "parts/rna.npz")
    model, taken = timed(ORMF(nonneg=True, random_state=seed).fit, data["X"])
    masses = model.transform(data["X"]) * model.components_.sum(axis=1)
    shares = np.pad(masses / masses.sum(axis=1, keepdims=True), ((0, 0), (0, 2)))
    squares = np.mean((data["shares"][:, :, None] - shares[:, None]) ** 2, axis=0)
    error = np.sqrt(squares[linear_sum_assignment(squares)].mean())
    return {"rank": model.n_components_, "RMSE of the shares": error, "s": taken}


def kinetic(folder: Path, seed: int) -> Figures:
    truth, hidden = (np.load(folder / "parts/kinetic.npz")[name] for name in ("truth", "hidden"))
    cube = np.where(hidden, np.nan, truth)
    with tempfile.TemporaryDirectory() as temporary:
        outcome, ours = timed(factorize, cube, f"{temporary}/out.zarr", tensor=True, seed=seed)
        result = open_result(outcome.output)
        rank, fit = result.sizes["atom"], result.low_rank.values
    peer, theirs = timed(parafac, np.nan_to_num(cube), 4, mask=np.isfinite(cube), random_state=seed)
    return {
        "rank": rank,
        "RMSE": rmse((fit - truth)[hidden]),
        "TensorLy's at rank 4": rmse((cp_to_tensor(peer) - truth)[hidden]),
        "s": ours,
        "TensorLy's s": theirs,
    }


def pursuit(values: np.ndarray) -> np.ndarray:
    """The low-rank part by principal component pursuit, with the inexact multipliers of Lin, Chen and Ma (2010)."""
    penalty, largest = 1 / np.sqrt(max(values.shape)), np.linalg.norm(values, 2)
    multipliers = values / max(largest, np.abs(values).max() / penalty)
    stiffness, sparse = 1.25 / largest, np.zeros_like(values)
    while True:
        left, sizes, right = np.linalg.svd(values - sparse + multipliers / stiffness, full_matrices=False)
        low_rank = left * np.maximum(sizes - 1 / stiffness, 0) @ right
        rest = values - low_rank + multipliers / stiffness
        sparse = np.sign(rest) * np.maximum(np.abs(rest) - penalty / stiffness, 0)
        if np.linalg.norm(gap := values - low_rank - sparse) < 1e-7 * np.linalg.norm(values):
            return low_rank
        multipliers, stiffness = multipliers + stiffness * gap, 1.5 * stiffness


def faces(folder: Path, seed: int) -> Figures:
    """A shadow is where the peer's low-rank part is over 20 grey levels, and twice, as bright as the picture."""
    pictures = np.load(folder / "parts/faces.npz")["X"].reshape(64, -1)
    model, ours = timed(ORMF(random_state=seed).fit, pictures)
    fit = model.inverse_transform(model.transform(pictures))
    peer, theirs = timed(pursuit, pictures.astype(float))
    is_shadow = peer - pictures > np.maximum(20, pictures)
    lifted = (fit - pictures)[is_shadow].sum() / (peer - pictures)[is_shadow].sum()
    return {
        "rank": model.n_components_,
        "shadows lifted, of the peer's": lifted,
        "s": ours,
        "peer's s": theirs,
    }


def rain(folder: Path, seed: int) -> Figures:
    """A thousand days of showers over 20 × 20 gauges, of which a tenth of the readings are hidden."""
    rng = np.random.default_rng(seed)
    clouds = gaussian_filter(rng.normal(size=(1000, 20, 20)), (0, 2, 2)).reshape(1000, -1)
    truth = np.round(5 * np.maximum(clouds / clouds.std() - 0.5, 0) ** 2, 1)
    hidden = rng.random(truth.shape) < 0.1
    data = np.where(hidden, np.nan, truth)
    model, taken = timed(ORMF(random_state=seed).fit, data)
    fit = model.inverse_transform(model.transform(data))
    means = rmse((np.nanmean(data, axis=0) - truth)[hidden])
    return {
        "rank": model.n_components_,
        "RMSE over the means'": rmse((fit - truth)[hidden]) / means,
        "s": taken,
    }


def air(folder: Path, seed: int) -> Figures:
    """Without its times."""
    data = np.load(folder / "series/air.npz")
    values = np.where(data["hidden"], np.nan, data["truth"])
    with tempfile.TemporaryDirectory() as temporary:
        outcome, taken = timed(factorize, values, f"{temporary}/out.zarr", seed=seed)
        result = open_result(outcome.output)
        errors = (result.low_rank.values - data["truth"])[data["scored"]]
    return {
        "rank": result.sizes["atom"],
        "MAE in the gaps": float(np.nanmean(np.abs(errors))),
        "RMSE": rmse(errors),
        "set aside": result.attrs["details"]["held_out"][0],
        "s": taken,
    }


def sensors(folder: Path, seed: int) -> Figures:
    """Twelve sensors of rank 2 with offsets, and one more column or gross outliers. The sensors' error is over that
    without either, in the samples that keep at least eight sound readings."""
    rng, count = np.random.default_rng(seed), 3000
    clean = rng.normal(size=(count, 2)) @ rng.normal(size=(2, 12)) + rng.uniform(20, 300, 12)
    sound = clean + rng.normal(0, 0.1, clean.shape)
    columns = {
        "rain": rng.exponential(2, count) * (rng.random(count) < 0.1),
        "prices": rng.lognormal(3, 1.5, count),
        "mode codes": rng.choice([1, 2, 7, 50], count, p=[0.94, 0.03, 0.02, 0.01]),
        "a counter": np.cumsum(rng.poisson(100, count)),
    }
    cases = {name: (np.c_[sound, column], np.ones(count, bool)) for name, column in columns.items()}
    for share, size in ((0.1, 10), (0.1, 1e6), (0.3, 10), (0.3, 1e6)):
        is_outlier = rng.random(sound.shape) < share
        data = sound + is_outlier * size * rng.uniform(0.5, 1.5, sound.shape)
        cases[f"{share:.0%} outliers of {size:g}"] = data, is_outlier.sum(axis=1) <= 4

    def fitted(data: np.ndarray, rows: np.ndarray) -> tuple[int, float]:
        model = ORMF(random_state=seed).fit(data)
        errors = model.inverse_transform(model.transform(data))[rows, :12] - clean[rows]
        return model.n_components_, float(np.quantile(np.abs(errors), 0.9))

    rank, error = fitted(sound, np.ones(count, bool))
    figures: Figures = {"rank alone": rank}
    for name, case in cases.items():
        figures[f"rank with {name}"], own = fitted(*case)
        figures[f"error with {name}"] = own / error
    return figures


def thermometer(folder: Path, seed: int) -> Figures:
    """Sixty columns of counts of rank 3, and one of whole degrees, some of which are negative."""
    rng = np.random.default_rng(seed)
    rates = rng.dirichlet(np.full(3, 0.3), 2000) @ rng.gamma(0.5, 4, (3, 60))
    degrees = np.round(9 + 10 * np.sin(np.arange(2000) / 58) + rng.normal(0, 2, 2000))
    data = np.c_[rng.poisson(rates), degrees]
    model = ORMF(random_state=seed).fit(data)
    codes, outliers = model.decompose(data)
    fit = model.inverse_transform(codes)
    return {
        "rank": model.n_components_,
        "relative error of the rates": rmse(fit[:, :60] - rates) / rmse(rates),
        "degrees called outliers": np.mean(outliers[:, 60] != 0),
        "worst fit of the degrees": np.abs(fit[:, 60] - degrees).max(),
    }


if __name__ == "__main__":
    cases = {each.__name__: each for each in (tumours, rna, kinetic, faces, rain, air, sensors, thermometer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(cases)} (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    given = parser.parse_args()
    clock = time.process_time if given.cpu else clock
    for options in ({}, {"noise": "poisson"}):  # loads the kernels
        ORMF(nonneg=True, **options).fit(np.random.default_rng(0).poisson(3, (200, 20)))
    for name in given.names or cases:
        found = [cases[name](given.folder, seed) for seed in range(given.seeds)]
        for figure in found[0]:
            values = [float(each[figure]) for each in found]
            row(name, figure, float(np.mean(values)), f"{min(values):.3g} to {max(values):.3g}")

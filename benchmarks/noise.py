"""What cleaning keeps and what it finds: `python benchmarks/noise.py DATA`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from support import row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from columns import other, sound

from ormf.pipeline import factorize, open_result

SEEDS = range(5)


def split(data: np.ndarray | pd.DataFrame, scratch: Path) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the data with its outliers replaced, where they are, and the rank."""
    result = open_result(factorize(data, tempfile.mkdtemp(dir=scratch)).output)
    is_outlier = result.outliers.values != 0
    return np.where(is_outlier, result.low_rank.values, data), is_outlier, result.sizes["atom"]


def columns(scratch: Path) -> None:
    row("Beside twelve sound sensors", "Change in its total: mean", "worst")
    for kind in "rain", "showers", "prices", "modes", "heater":
        tables = (np.c_[sound(seed=seed)[0], other(kind, seed=seed)] for seed in SEEDS)
        changes = [abs(split(each, scratch)[0][:, -1].sum() / each[:, -1].sum() - 1) for each in tables]
        row(kind, f"{np.mean(changes):.1%}", f"{max(changes):.1%}")


def codes(scratch: Path) -> None:
    row("Cells with no reading", "Rank", "RMSE after cleaning, where the noise is 0.1")
    data, clean = sound()
    chance = np.random.default_rng(1).random(data.shape)
    cases = {
        f"{share:.0%} at {code:g}": (chance < share, code)
        for share in (0, 0.03, 0.3)
        for code in (-9999, 0, 1e20)[: 1 + 2 * (share > 0)]
    }
    cases["five rows at -9999"] = np.broadcast_to(np.arange(len(data))[:, None] % 400 == 7, data.shape), -9999
    cases["60% of a column at -9999"] = (chance < 0.6) & (np.arange(12) == 4), -9999
    for name, (where, code) in cases.items():
        cleaned, _, rank = split(np.where(where, code, data), scratch)
        row(name, rank, float(np.sqrt(np.mean((cleaned - clean) ** 2))))


def shares(path: Path, scratch: Path) -> list[float]:
    """Spikes of 10 to 20 standard deviations of their sensor are planted in 1% of the entries."""
    stored, rng = np.load(path), np.random.default_rng(0)
    data = stored["truth" if "truth" in stored else "train"][-10_000:].astype(np.float32)
    times = stored["time"] if "truth" in stored else pd.date_range("2024", periods=len(data), freq="min")
    index = pd.Index(times[: len(data)], name="time")
    cleaned, is_outlier, _ = split(pd.DataFrame(data, index), scratch)
    neighbours = (np.roll(data, 1, axis=0) + np.roll(data, -1, axis=0)) / 2
    is_high = data > (300 if path.stem == "air" else np.nanquantile(data, 0.98, axis=0))
    nearer = (np.abs(data - neighbours) < np.abs(cleaned - neighbours))[is_outlier & np.isfinite(neighbours)]
    is_spike = (rng.random(data.shape) < 0.01) & np.isfinite(data) & (np.nanstd(data, axis=0) > 0)
    spiked = data + is_spike * rng.uniform(10, 20, data.shape) * np.nanstd(data, axis=0)
    found = split(pd.DataFrame(spiked, index), scratch)[1][is_spike]
    return [each.sum() / max(each.size, 1) for each in (is_outlier, is_outlier[is_high], nearer, found)]


def real(folder: Path, scratch: Path) -> None:
    """Each figure is the mean over the files of a kind."""
    row(
        "Data",
        "Files",
        "Replaced",
        "of the highest 2%",
        "Nearer to their neighbours",
        "Spikes found",
        "least",
    )
    for kind in "air", "metro-days", "transformer-point", "asd", "batadal", "skab", "smd", "tep":
        found = np.array([shares(path, scratch) for path in sorted(folder.glob(f"*/{kind}*.npz"))])
        row(kind, len(found), *(f"{each:.1%}" for each in (*found.mean(axis=0), found[:, -1].min())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        columns(Path(temporary))
        codes(Path(temporary))
        real(Path(sys.argv[1]), Path(temporary))

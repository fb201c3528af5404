"""Fills and forecasts of series with times: `python benchmarks/series.py DATA [PART] [NAME ...]`.

The folder holds series/*.npz and gaps/*.npz, and monitoring/*.npz for the part `others`.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from support import row

from ormf.pipeline import factorize, open_result

SECONDS_APART = {"asd": 300, "batadal": 3600, "skab": 1, "smd": 60, "taxis": 1800, "tep": 180}


class Case(NamedTuple):
    name: str
    truth: np.ndarray
    hidden: np.ndarray
    scored: np.ndarray
    times: np.ndarray
    is_absolute: bool
    """Whether the figure is the mean absolute error, and not the root mean square."""

    @property
    def data(self) -> xr.DataArray:
        values = np.where(self.hidden, np.nan, self.truth).reshape(len(self.truth), -1)
        return xr.DataArray(values, {"time": self.times}, ["time", "sensor"])

    def misses(self, estimates: np.ndarray) -> np.ndarray:
        return np.abs(estimates.reshape(self.truth.shape) - self.truth)[self.scored & np.isfinite(self.truth)]

    def error(self, estimates: np.ndarray) -> float:
        misses = self.misses(estimates)
        return float(np.nanmean(misses) if self.is_absolute else np.sqrt(np.nanmean(misses**2)))


def published(folder: Path) -> Iterator[Case]:
    for path in sorted(folder.glob("series/*.npz")):
        yield Case(
            path.stem,
            *map(np.load(path).get, ("truth", "hidden", "scored", "time")),
            "metro" not in path.stem,
        )
    for path in sorted(folder.glob("gaps/[ho]*-[0-9]*.npz")):
        truth, hidden = map(np.load(path).get, ("truth", "hidden"))
        yield Case(
            path.stem,
            truth,
            hidden,
            hidden,
            pd.date_range("1990-01", periods=len(truth), freq="MS").values,
            False,
        )


def generated(folder: Path) -> Iterator[Case]:
    """Standardised sensors, with single gaps, outages of one sensor and outages of all."""
    for kind, seconds in SECONDS_APART.items():
        for path in sorted(folder.glob(f"monitoring/{kind}*.npz"))[1::4] or sorted(
            folder.glob(f"monitoring/{kind}*.npz")
        ):
            truth, rng = np.load(path)["train"][-10_000:].astype(float), np.random.default_rng(0)
            truth = ((truth - truth.mean(axis=0)) / (truth.std(axis=0) + 1e-9)).astype(np.float32)
            hidden = rng.random(truth.shape) < 0.05
            for first, sensor in rng.integers(truth.shape, size=(truth.size // 300, 2)):
                hidden[first : first + rng.integers(2, 40), sensor] = True
            for first in rng.integers(len(truth), size=len(truth) // 300):
                hidden[first : first + rng.integers(1, 12)] = True
            times = pd.date_range("2024-01-01", periods=len(truth), freq=f"{seconds}s").values
            yield Case(path.stem, truth, hidden, hidden, times, True)


def fills(cases: list[Case], scratch: Path) -> None:
    row(
        "Data",
        "ormf",
        "Without time",
        "Linear interpolation",
        "Inside ±1.645 errors",
        "Without time",
        "Seconds",
    )
    for case in cases:
        found, inside, data = [], [], case.data
        for name, given in ("plain", data.values), ("timed", data):
            began = time.perf_counter()
            result = open_result(factorize(given, scratch / f"{case.name}-{name}").output)
            seconds, errors = (
                time.perf_counter() - began,
                case.misses(result.fill_error.values + case.truth.reshape(data.shape)),
            )
            found.insert(0, f"{case.error(result.fills.values):.4g}")
            inside.insert(
                0, float(np.mean((case.misses(result.fills.values) <= 1.645 * errors)[errors == errors]))
            )
        linear = data.to_pandas().interpolate("time", limit_direction="both").to_numpy()
        row(case.name, *found, case.error(linear), *inside, seconds)


def runs(cases: list[Case], scratch: Path) -> None:
    row("Data", "One run", "40 runs")
    for case in cases:
        errors = []
        for count in 1, 40:
            for stop in np.linspace(0, len(case.truth), count + 1)[1:].astype(int):
                outcome = factorize(case.data[:stop], scratch / f"{case.name}-{count}")
            errors.append(f"{case.error(open_result(outcome.output).fills.values):.4g}")
        row(case.name, *errors)


def forecasts(cases: list[Case], scratch: Path, steps: int = 2, last: int = 7 * 108) -> None:
    """The last week of the metro, with no gaps but its own, forecast two steps at a time."""
    case = next(each for each in cases if "metro" in each.name)
    data, expected, errors = case._replace(hidden=np.zeros_like(case.hidden)).data, [], []
    for stop in range(len(data) - last, len(data), steps):
        found = open_result(factorize(data[:stop], scratch / "metro").output).forecast(steps)
        assert (found.time.values == data.time.values[stop : stop + steps]).all()
        expected.append(found.expected.values), errors.append(found.error.values)
    misses = np.abs(np.vstack(expected) - data.values[-last:])
    row("RMSE", "Inside ±1.645 errors")
    row(
        float(np.sqrt(np.nanmean(misses**2))),
        float(np.mean((misses < 1.645 * np.vstack(errors))[misses == misses])),
    )


def length(cases: list[Case], scratch: Path) -> None:
    """The first case repeated, and a large input with no gaps with and without its times."""
    row("Input", "Seconds")
    rng, data = np.random.default_rng(0), cases[0].data.values
    codes = np.cumsum(rng.normal(size=(200_000, 6)), axis=0) / 100
    large = (codes @ rng.normal(size=(6, 500))).astype(np.float32) + rng.standard_normal(
        (200_000, 500), np.float32
    ) / 10
    for name, values in (
        ("warm-up", data),
        ("once", data),
        ("ten times", np.tile(data, (10, 1))),
        ("no gaps", large),
    ):
        timed = xr.DataArray(
            values, {"time": pd.date_range("2000", periods=len(values), freq="h")}, ["time", "sensor"]
        )
        for label, given in [(name, timed)] + [("no gaps, no times", values)] * (values is large):
            began = time.perf_counter()
            factorize(given, scratch / label)
            row(label, time.perf_counter() - began)


if __name__ == "__main__":
    parts = {"fills": fills, "others": fills, "runs": runs, "forecasts": forecasts, "length": length}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", nargs="?", choices=parts, default="fills")
    parser.add_argument("names", nargs="*", help="only the sets whose names begin so")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    factorize = partial(factorize, seed=given.seed)
    chosen = (generated if given.part == "others" else published)(given.data)
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](
            [each for each in chosen if each.name.startswith(tuple(given.names) or "")], Path(folder)
        )

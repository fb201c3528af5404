"""How well `outlier_score` ranks real faults, and how well a daily job alerts on them, beside the usual peers.

The folder holds monitoring/*.npz and outliers/*.npz. The constants were chosen on every second machine of each kind,
so each figure is given for those and for the others.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from support import row

from ormf.learner.time.series import Series
from ormf.monitoring.detector import update
from ormf.monitoring.state import Detector
from ormf.pipeline import apply, export, factorize, open_result

FAULT_BEGINS, NEAR = 160, 5
STEPS = {"smd": "1min", "asd": "5min", "skab": "1s"}
Scorer = Callable[[np.ndarray], np.ndarray]


class Plant(NamedTuple):
    table: pd.DataFrame
    """The training rows, and then the test rows."""
    known: int
    label: np.ndarray
    """Whether each test row is in an incident."""

    @property
    def day(self) -> int:
        return pd.Timedelta(days=1) // (self.table.index[1] - self.table.index[0])


def timed(values: np.ndarray, step: str, first: int = 0) -> pd.DataFrame:
    times = pd.date_range("2025-01-01", periods=first + len(values), freq=step, name="time")[first:]
    return pd.DataFrame(values, times).add_prefix("m")


def plants(data: Path, kind: str) -> list[Plant]:
    """In the order of the numbers in their names."""
    paths, found = data.glob(f"monitoring/{kind}*.npz"), []
    for path in sorted(paths, key=lambda each: re.sub(r"\d+", lambda digits: digits[0].zfill(3), each.stem)):
        arrays = dict(np.load(path))
        table = timed(np.vstack([arrays["train"], arrays["test"]]), STEPS.get(kind, "1min"))
        table.index = pd.DatetimeIndex(arrays.get("time", table.index), name="time")
        found.append(Plant(table, len(arrays["train"]), arrays["label"].astype(bool)))
    return found


def halves(figure: Callable[[np.ndarray], float], results: list[Any], form: str = ".3f") -> str:
    """Return a figure of all machines, and in brackets of those that chose the constants and of the others."""
    whole, *parts = (
        format(figure(np.array(each)), form) for each in (results, results[::2], results[1::2]) if each
    )
    return f"{whole} ({', '.join(parts)})" if parts[1:] else whole


def ormf(train: np.ndarray, step: str, folder: Path, seed: int) -> Scorer:
    model, numbers = Path(tempfile.mkdtemp(dir=folder)) / "model", count()
    factorize(timed(train, step), model, seed=seed)

    def score(values: np.ndarray) -> np.ndarray:
        outcome = apply(model, timed(values, step, len(train)), model.with_name(str(next(numbers))))
        return open_result(outcome.output).outlier_score.values

    return score


def mahalanobis(train: np.ndarray, step: str, lags: int = 0, span: int = 1) -> Scorer:
    scaler = StandardScaler().fit(train)

    def lagged(values: np.ndarray) -> np.ndarray:
        steps = np.arange(len(values))
        return np.hstack([scaler.transform(values)[np.maximum(steps - lag, 0)] for lag in range(lags + 1)])

    distance = LedoitWolf().fit(lagged(train)).mahalanobis
    return lambda values: pd.Series(distance(lagged(values)) ** 0.5).ewm(span=span).mean().to_numpy()


def rankings(data: Path, folder: Path) -> None:
    chemical = np.load(data / "monitoring/tep.npz")
    methods: dict[str, Callable[[np.ndarray, str], Scorer]] = {
        **{f"ormf, seed {seed}": partial(ormf, folder=folder, seed=seed) for seed in range(3)},
        "Mahalanobis distance": mahalanobis,
        "the same with two lags and smoothing": partial(mahalanobis, lags=2, span=10),
    }
    row("", "smd, average precision", "asd, the same", "skab, AUC", "chemical plant, share missed")
    for name, fit in methods.items():
        cells = []
        for kind, step in STEPS.items():
            metric, found = roc_auc_score if kind == "skab" else average_precision_score, []
            for table, known, label in plants(data, kind):
                found.append(metric(label, fit(table.values[:known], step)(table.values[known:])))
            cells.append(halves(np.mean, found))
        score = fit(chemical["train"], "3min")
        threshold = np.sort(score(chemical["normal"]))[-10]
        missed = [np.mean(score(fault)[FAULT_BEGINS:] < threshold) for fault in chemical["faults"]]
        row(name, *cells, float(np.mean(missed)))


def bundled(data: Path, folder: Path) -> None:
    """Tables that come with scikit-learn, with each class in turn made rare."""
    row("tables", "ormf", "IsolationForest")
    rng = np.random.default_rng(0)
    for load in (datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits):
        (values, classes), found = load(return_X_y=True), []
        for rare in np.unique(classes):
            usual = np.flatnonzero(classes != rare)
            few = rng.permutation(np.flatnonzero(classes == rare))[: len(usual) // 20]
            rows = rng.permutation(np.r_[usual, few])
            found.append(aucs(values[rows], classes[rows] == rare, folder / f"{load.__name__}-{rare}"))
        row(load.__name__.removeprefix("load_"), *np.mean(found, axis=0).tolist())


def aucs(values: np.ndarray, is_outlier: np.ndarray, store: Path) -> list[float]:
    ours = open_result(factorize(values, store).output).outlier_score.values
    forest = -IsolationForest(random_state=0).fit(values).score_samples(values)
    return [float(roc_auc_score(is_outlier, each)) for each in (ours, forest)]


def tables(data: Path, folder: Path) -> None:
    row("table", "ormf", "IsolationForest")
    found = []
    for path in sorted(data.glob("outliers/*.npz")):
        values, is_outlier = (np.load(path)[name] for name in "Xy")
        found.append(aucs(values, is_outlier, folder / path.stem))
        row(path.stem, *found[-1])
    row("mean AUC", *np.mean(found, axis=0).tolist())


def spans(is_on: np.ndarray, apart: int = 1) -> np.ndarray:
    """Return the first and the last row of each stretch, as (stretches, 2). Those that are less `apart` are one."""
    rows = np.flatnonzero(is_on)
    return np.array(
        [each[[0, -1]] for each in np.split(rows, np.flatnonzero(np.diff(rows) > apart) + 1) if len(each)]
    ).reshape(-1, 2)


def baseline(plant: Plant) -> np.ndarray:
    """Each row with the two before it, by its Mahalanobis distance under the last 16 days."""
    values, day = plant.table.values.astype(float), plant.day
    lagged = np.hstack([values[np.maximum(np.arange(len(values)) - lag, 0)] for lag in range(3)])
    is_loud, past = np.zeros(len(values), bool), 16 * day
    for first in range(plant.known, len(values), day):
        rows = lagged[first - past : first + day]
        z = StandardScaler().fit(rows[:past]).transform(rows)
        precision = np.linalg.inv(np.cov(z[:past].T) + 1e-3 * np.eye(z.shape[1]))
        squares = pd.Series(np.vecdot(z @ precision, z)).rolling(5, min_periods=1).mean().to_numpy()
        is_loud[first : first + day] = squares[past:] > np.quantile(
            squares[:past].reshape(16, -1).max(axis=1), 0.75
        )
    return spans(is_loud, 20)


def detector(plant: Plant) -> np.ndarray:
    seconds = plant.table.index.values.astype("M8[s]").astype(float)
    _, found = update(Detector.blank(plant.table.shape[1]), Series(plant.table.values, seconds, seconds))
    return np.array([(each.first, each.last) for each in found]).reshape(-1, 2)


def daily_runs(plant: Plant, folder: Path) -> np.ndarray:
    """The training part is one run, and each day after it another."""
    store, times = Path(tempfile.mkdtemp(dir=folder)) / "plant.zarr", plant.table.index
    for stop in range(plant.known, len(times) + plant.day, plant.day):
        factorize(plant.table[:stop], store)
    table = pd.read_csv(export(store, store.with_name("alerts.csv")).output, parse_dates=["start", "end"])
    return np.column_stack([times.searchsorted(table[name].fillna(times[-1])) for name in ("start", "end")])


def counts(plant: Plant, alerts: np.ndarray) -> list[int]:
    """Return the parts and then the wholes of: right alerts, incidents found, quiet rows, quiet days, first days."""
    incidents, day = spans(plant.label), plant.day
    first_days = len(np.unique(alerts[alerts[:, 0] < 7 * day, 0] // day))
    alerts, is_on = alerts[alerts[:, 1] >= plant.known] - plant.known, np.zeros(len(plant.label), bool)
    for first, last in alerts:
        is_on[max(first, 0) : last + 1] = True
    meets = (alerts[:, 1:] >= incidents[:, 0] - NEAR) & (alerts[:, :1] <= incidents[:, 1] + NEAR)
    on_days, bad_days = (
        np.logical_or.reduceat(each, np.arange(0, len(each), day)) for each in (is_on, plant.label)
    )
    shares = meets.any(axis=1), meets.any(axis=0), is_on[~plant.label], on_days[~bad_days]
    return [*(int(each.sum()) for each in shares), first_days, *map(len, shares), 7]


def share(results: np.ndarray, which: int) -> float:
    parts, wholes = results.sum(axis=0).reshape(2, -1)
    return float(parts[which] / max(wholes[which], 1))


def f1(results: np.ndarray) -> float:
    precision, recall = share(results, 0), share(results, 1)
    return 2 * precision * recall / (precision + recall or 1)


def compare(data: Path, methods: dict[str, Callable[[Plant], np.ndarray]]) -> None:
    row("", "", "F1", "incidents found", "quiet rows under an alert", "quiet days", "days of the first week")
    for kind in ("smd", "asd", "batadal", "taxis"):
        for name, find in methods.items():
            found = [counts(each, find(each)) for each in plants(data, kind)]
            shares = [halves(partial(share, which=each), found, ".1%") for each in (2, 3, 4)]
            total = np.sum(found, axis=0)
            row(kind, name, halves(f1, found, ".2f"), f"{total[1]} of {total[6]}", *shares)


def incidents(data: Path, folder: Path) -> None:
    """The detector alone, which is quick and finds what a job does."""
    compare(data, {"ormf": detector, "baseline": baseline})


def replay(data: Path, folder: Path) -> None:
    compare(data, {"ormf": partial(daily_runs, folder=folder)})


if __name__ == "__main__":
    parts = {each.__name__: each for each in (rankings, tables, bundled, incidents, replay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](arguments.data, Path(temporary))

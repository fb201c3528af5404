"""How well `outlier_score` ranks real faults, beside the usual peers, and how a daily job alerts on them.

The folder holds monitoring/smd-*.npz, monitoring/tep.npz and outliers/*.npz.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from support import row

from ormf.pipeline import apply, factorize, open_result

DAY, FAULT_BEGINS = 1440, 160
Scorer = Callable[[np.ndarray], np.ndarray]


def timed(values: np.ndarray, first: int = 0) -> pd.DataFrame:
    minutes = pd.to_datetime(first + np.arange(len(values)), unit="m", origin="2025-01-01").rename("time")
    return pd.DataFrame(values, minutes, [f"m{number}" for number in range(values.shape[1])])


def ormf(train: np.ndarray, folder: Path, seed: int) -> Scorer:
    model, numbers = Path(tempfile.mkdtemp(dir=folder)) / "model", count()
    factorize(timed(train), model, seed=seed)

    def score(values: np.ndarray) -> np.ndarray:
        outcome = apply(model, timed(values, len(train)), model.with_name(str(next(numbers))))
        return open_result(outcome.output).outlier_score.values

    return score


def mahalanobis(train: np.ndarray, lags: int = 0, span: int = 1) -> Scorer:
    scaler = StandardScaler().fit(train)

    def lagged(values: np.ndarray) -> np.ndarray:
        steps = np.arange(len(values))
        return np.hstack([scaler.transform(values)[np.maximum(steps - lag, 0)] for lag in range(lags + 1)])

    distance = LedoitWolf().fit(lagged(train)).mahalanobis
    return lambda values: pd.Series(distance(lagged(values)) ** 0.5).ewm(span=span).mean().to_numpy()


def rankings(data: Path, folder: Path) -> None:
    servers, plant = (
        list(map(np.load, sorted(data.glob("monitoring/smd-*.npz")))),
        np.load(data / "monitoring/tep.npz"),
    )
    methods: dict[str, Callable[[np.ndarray], Scorer]] = {
        **{f"ormf, seed {seed}": partial(ormf, folder=folder, seed=seed) for seed in range(4)},
        "Mahalanobis distance": mahalanobis,
        "the same with two lags and smoothing": lambda train: mahalanobis(train, 2, 10),
    }
    row("", "servers, average precision", "plant, share missed")
    for name, fit in methods.items():
        precisions = [
            average_precision_score(each["label"], fit(each["train"])(each["test"])) for each in servers
        ]
        score = fit(plant["train"])
        threshold = np.sort(score(plant["normal"]))[-10]
        missed = [np.mean(score(fault)[FAULT_BEGINS:] < threshold) for fault in plant["faults"]]
        row(name, float(np.mean(precisions)), float(np.mean(missed)))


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


def replay(data: Path, folder: Path) -> None:
    """The training part is one run, and each whole day after it another."""
    row("job", "incident days that alert", "quiet days that alert", "named features that are to blame")
    for job in ("factorize", "apply"):
        days, named = [], []
        for path in sorted(data.glob("monitoring/smd-*.npz")):
            server, store = dict(np.load(path)), folder / f"{job}-{path.stem}"
            table, known = timed(np.vstack([server["train"], server["test"]])), len(server["train"])
            factorize(table[:known], store)
            for stop in range(DAY, len(server["test"]) + 1, DAY):
                if job == "apply":
                    alerts = apply(store, table[known : known + stop], f"{store}-applied").alerts
                else:
                    alerts = factorize(table[: known + stop], store).alerts
                days.append((server["label"][stop - DAY : stop].any(), bool(alerts)))
                blamed = server["blame"][stop - DAY : stop].any(axis=0)
                if alerts and blamed.any():
                    named += [blamed[int(number)] for number in re.findall(r"\bm(\d+)", alerts[0])[:3]]
        is_incident, has_alerted = np.transpose(days)
        shares = (has_alerted[is_incident], has_alerted[~is_incident], np.array(named))
        row(job, *(f"{each.sum()} of {len(each)} ({each.mean():.0%})" for each in shares))


if __name__ == "__main__":
    parts = {each.__name__: each for each in (rankings, tables, bundled, replay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](arguments.data, Path(temporary))

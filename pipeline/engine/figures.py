"""What a run found: its figures, whether they are out of the ordinary, and the same in words."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ormf.kernels.recent import MEMORY
from ormf.pipeline.sources import Source
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record

if TYPE_CHECKING:
    from ormf.pipeline.engine.job import Encoded

_UNUSUAL_SAMPLES = 5
_RUNS_KEPT = 30
_NO_BETTER = 0.97  # of the mean's error, which is about as closely as the entries set aside measure it
_DRIFT_SAMPLES = 1024
_ALERT_FACTOR = 2.0  # times the usual top score, for a job that has no alerts of its own


def begin_run(record: Record) -> None:
    position = record.position
    record.run = {"first": position.encoded, "versions": position.versions, "totals": {}, "unusual": []}


def _add(totals: dict[str, float], more: dict[str, float]) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0.0) + float(value)


def add_encoded(record: Record, encoded: Encoded, again: bool) -> None:
    if again:
        _add(record.run.setdefault("reencoded_totals", {}), encoded.totals)
        return
    _add(record.totals, encoded.totals)
    _add(record.run["totals"], encoded.totals)
    scores = np.nan_to_num(encoded.values["outlier_score"].ravel())
    highest = np.argsort(-scores, kind="stable")[:_UNUSUAL_SAMPLES].tolist()
    candidates = record.run["unusual"] + [[encoded.start + i, float(scores[i])] for i in highest]
    record.run["unusual"] = sorted(candidates, key=lambda each: -each[1])[:_UNUSUAL_SAMPLES]


def outlier_share(totals: dict[str, float]) -> float:
    return totals.get("outliers", 0.0) / max(totals.get("observed", 0.0), 1)


def explained(totals: dict[str, float]) -> float | None:
    """The share of the variance about the mean that the low-rank part accounts for, leaving the outliers out."""
    return max(1 - totals["residual"] / totals["variation"], 0.0) if totals.get("variation") else None


def drift(place: Place, record: Record, old: int, new: int, codes: np.ndarray) -> float:
    """The relative size of the part of `codes` @ version `old` that version `new` cannot express."""
    history = record.array(place, "dictionary_history")
    rank, values = history.shape[1], history.open()
    gram = np.zeros((2 * rank, 2 * rank))
    width, step = (history.shape[2], history.chunks[2]) if len(history.shape) > 2 else (1, 1)
    step = max(min(step, 2**21 * width // int(np.prod(history.shape[1:]))), 1)
    for start in range(0, width, step):
        where = (slice(None), slice(start, start + step))[: len(history.shape) - 1]
        both = np.vstack(
            [values[(version, *where)].reshape(rank, -1) for version in (old, new)], dtype=np.float64
        )
        both[:, np.isnan(both).any(axis=0)] = 0  # features that came later
        gram += both @ both.T
    own, cross = gram[:rank, :rank], gram[:rank, rank:]
    lost = own - cross @ np.linalg.pinv(gram[rank:, rank:], rcond=1e-10, hermitian=True) @ cross.T
    moments = codes.T.astype(np.float64) @ codes
    return float(np.sqrt(max(np.sum(moments * lost), 0) / (np.sum(moments * own) or 1)))


def _run_drift(place: Place, record: Record, line: int) -> float | None:
    old, new, stop = record.run["versions"] - 1, record.position.versions - 1, record.run["first"] // line
    if old < 0 or not stop:
        return None
    if old == new:
        return 0.0
    rows = slice(max(stop - max(_DRIFT_SAMPLES // line, 1), 0), stop)
    codes, versions = (record.array(place, name).open()[rows] for name in ("codes", "dictionary_version"))
    return drift(place, record, old, new, codes[versions == old]) if (versions == old).any() else None


def score_alerts(record: Record, source: Source) -> list[str]:
    """The general rule, for the run under way."""
    earlier = [each["top_score"] for each in record.runs if each["top_score"] is not None]
    usual = float(np.median(earlier)) if earlier else np.inf
    return [
        f"at {sample_label(source, record.order, sample)}, the outlier score is {score:.3g}, "
        f"where a run's highest is usually {usual:.3g}"
        for sample, score in record.run["unusual"][:1]
        if score > _ALERT_FACTOR * max(usual, 1)
    ]


def end_run(place: Place, record: Record, source: Source) -> dict[str, Any]:
    """Move the run from `record.run` to `record.runs`, and return its figures."""
    run = record.run
    found: dict[str, Any] = {
        "new_samples": record.position.encoded - run["first"],
        "outlier_share": outlier_share(run["totals"]),
        "infinite": int(run["totals"].get("infinite", 0)),
        "unusual": run["unusual"],
        "top_score": run["unusual"][0][1] if run["unusual"] else None,
        "drift": _run_drift(place, record, record.line),
        "alerts": score_alerts(record, source),
    }
    if found["new_samples"]:
        record.runs = [*record.runs, found][-_RUNS_KEPT:]
    record.run = {}
    return found


def sample_label(source: Source, order: list[list[int]], sample: int) -> str:
    """Of a stored sample."""
    layout = source.layout
    step, *others = map(int, np.unravel_index(sample, tuple(layout.samples.values())))
    coordinate = source.sample_coords(step, step + 1).get(layout.sample_dim)
    if coordinate is not None and "calendar" in coordinate.attrs:
        coordinate = xr.decode_cf(xr.Dataset({"at": coordinate.to_base_variable()}))["at"].variable
    if coordinate is None or "units" in coordinate.attrs:
        run = next((number for number, (start, stop) in enumerate(order) if start <= step < stop), 0)
        value: object = sum(stop - start for start, stop in order[:run]) + step - order[run][0]
    elif isinstance(value := coordinate.values[0], np.datetime64):
        value = np.datetime_as_string(value, unit="auto")
    return " ".join(f"{dim} {each}" for dim, each in zip(layout.samples, (value, *others), strict=True))


def shape_text(sizes: dict[str, int]) -> str:
    return "(" + ", ".join(f"{name}: {size}" for name, size in sizes.items()) + ")"


def describe_store(record: Record) -> dict[str, str]:
    position, share = record.position, explained(record.totals)
    facts = {"Samples": f"{record.n_samples:,}, each of shape {shape_text(dict(record.input['features']))}"}
    if position.encoded < position.target or position.reencoded is not None:
        facts["Unfinished"] = (
            f"{position.learned:,} of {position.target:,} learned; run the job again to go on"
        )
    details, totals = record.details, record.totals
    if record.arrays:
        facts["Dictionary"] = f"{record.rank} atoms, in {position.versions:,} version(s)"
        if details.get("supported_rank", record.rank) < record.rank:
            facts["Dictionary"] += f"; the data supports {details['supported_rank']}, and the others are zero"
        if details.get("is_short_of_memory"):
            facts["Dictionary"] += "; more --memory would allow more atoms"
    if details.get("noise") == "poisson":
        facts["Noise"] = "Poisson, as for counts"
    if share is not None:
        facts["Explained"] = f"{share:.2%} of the variance about the mean, outliers aside"
    if details.get("held_out"):
        error, of_mean, ratio = details["held_out"]
        facts["Set aside"] = (
            f"the error on hidden entries is {error:.3g}, against {of_mean:.3g} for each feature's mean"
        )
        if ratio > _NO_BETTER:
            facts["Warning"] = "the model predicts no better than each feature's mean"
    facts["Outliers"] = f"{outlier_share(totals):.2%} of entries"
    if totals.get("mass"):
        facts["Outliers"] += f", holding {totals['outlier_mass'] / totals['mass']:.2%} of the absolute values"
    return facts


def describe_run(record: Record, found: dict[str, Any], labels: list[str]) -> dict[str, str]:
    facts = {"New samples": f"{found['new_samples']:,}"}
    if 0 < found["new_samples"] < record.n_samples:
        facts["New samples"] += f", with {found['outlier_share']:.2%} outliers"
    facts |= describe_store(record)
    if found["unusual"]:
        samples, scores = np.transpose(found["unusual"])
        apart = MEMORY * (record.kind == "video" or "recent_score" in record.details)
        facts["Most unusual"] = ", ".join(
            f"{labels[place]} (score {scores[place]:.3g})"
            for place, sample in enumerate(samples)
            if (np.abs(samples[:place] - sample) > apart).all()  # along time, neighbours are one incident
        )
    if found["drift"] is not None:
        facts["Drift"] = f"{found['drift']:.2%} of the low-rank part since the last run"
    return facts

"""What a run found: its figures, and the same in words."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ormf.kernels.recent import MEMORY
from ormf.pipeline.engine.job import Encoded
from ormf.pipeline.results.facts import describe_store, drift
from ormf.pipeline.sources import Source
from ormf.pipeline.store.fields import RunFigures
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.totals import Totals

_UNUSUAL_SAMPLES = 5
_RUNS_KEPT = 30
_DRIFT_SAMPLES = 1024


def add_encoded(record: Record, encoded: Encoded) -> None:
    """Move on the position that these samples belong to, and count them there."""
    run, position = record.run_under_way, record.position
    if position.encoded == position.target:
        run.reencoded_totals, position.reencoded = (
            (run.reencoded_totals or Totals()) + encoded.totals,
            encoded.stop,
        )
        return
    found, scores = run.ahead or run, np.nan_to_num(encoded.values["outlier_score"].ravel())
    above = np.flatnonzero(
        scores > (found.unusual[-1][1] if len(found.unusual) == _UNUSUAL_SAMPLES else -np.inf)
    )
    highest = above[np.argsort(-scores[above], kind="stable")[:_UNUSUAL_SAMPLES]].tolist()
    candidates = found.unusual + [(encoded.start + i, float(scores[i])) for i in highest]
    found.unusual = sorted(candidates, key=lambda each: -each[1])[:_UNUSUAL_SAMPLES]
    found.totals += encoded.totals
    if run.ahead:
        run.ahead.all_totals, run.ahead.stop = run.ahead.all_totals + encoded.totals, encoded.stop
    else:
        record.totals, position.encoded = record.totals + encoded.totals, encoded.stop


def keep_ahead(record: Record) -> None:
    run = record.run_under_way
    if ahead := run.ahead:
        record.totals, record.position.encoded = ahead.all_totals, ahead.stop
        run.totals, run.unusual, run.ahead = ahead.totals, ahead.unusual, None


def _run_drift(place: Place, record: Record, line: int) -> float | None:
    old, new, stop = (
        record.run_under_way.versions - 1,
        record.position.versions - 1,
        record.run_under_way.first // line,
    )
    if old < 0 or not stop:
        return None
    if old == new:
        return 0.0
    rows = slice(max(stop - max(_DRIFT_SAMPLES // line, 1), 0), stop)
    codes, versions = (record.array(place, name).open()[rows] for name in ("codes", "dictionary_version"))
    return drift(place, record, old, new, codes[versions == old]) if (versions == old).any() else None


def end_run(place: Place, record: Record) -> RunFigures:
    """Move the run from `record.run` to `record.runs`, and return its figures."""
    run = record.run_under_way
    new = record.n_samples - (run.first if run.samples is None else run.samples)
    found = RunFigures(
        new_samples=new,
        corrected_samples=record.position.encoded - run.first - new,
        outlier_share=run.totals.outlier_share,
        infinite=int(run.totals.infinite),
        unusual=run.unusual,
        drift=_run_drift(place, record, record.line),
        alerts=[],
        incidents=run.news,
    )
    if record.position.encoded > run.first:
        record.runs = [*record.runs, found][-_RUNS_KEPT:]
    record.run = None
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


def describe_run(record: Record, found: RunFigures, labels: list[str]) -> dict[str, str]:
    facts = {"New samples": f"{found.new_samples:,}"}
    if 0 < found.new_samples < record.n_samples:
        facts["New samples"] += f", with {found.outlier_share:.2%} outliers"
    facts |= describe_store(record)
    if found.unusual:
        samples, scores = np.transpose(found.unusual)
        apart = MEMORY * (record.kind == "video" or record.details.recent_score is not None)
        facts["Most unusual"] = ", ".join(
            f"{labels[place]} (score {scores[place]:.3g})"
            for place, sample in enumerate(samples)
            if (np.abs(samples[:place] - sample) > apart).all()  # along time, neighbours are one incident
        )
    if found.drift is not None:
        facts["Drift"] = f"{found.drift:.2%} of the low-rank part since the last run"
    return facts

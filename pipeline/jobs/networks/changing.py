"""`ormf network learn --period`: an ordinary timed matrix job on a table that has a row for each period."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.motifs.coding import Motifs
from ormf.motifs.periods import Periods
from ormf.pipeline.engine.job import Encoded
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.events import Outcome
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.pipeline.jobs.networks.options import LearnOptions
from ormf.pipeline.jobs.networks.reading import numbered
from ormf.pipeline.jobs.networks.rows import SizeCheck, read_rows
from ormf.pipeline.jobs.networks.sizes import EDGE_BYTES, NODE_BYTES
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.output_files import Location
from ormf.pipeline.results.stored import as_labels
from ormf.pipeline.sources.base import ALL_FEATURES, Conventions, Layout, Source
from ormf.pipeline.sources.tables.dates import ORDERS
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.places import place_of
from ormf.pipeline.store.record import read_record
from ormf.pipeline.store.schema import Variable

_WATCHED = ["surprise", "connections", "nodes"]
"""The table's columns. With the motifs' shares among them, alerts follow those and miss attacks."""
_NAMED_NODES, _FAR = 3, 3.0  # standard deviations
_EDGES_WORTH = 2  # the memory of a connection with its time
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DAY = np.timedelta64(1, "D")
_MONDAY = np.datetime64("1969-12-29", "us")  # from which periods are counted, so that weeks start on one


@dataclass(frozen=True)
class History:
    periods: Periods
    length: np.timedelta64
    labels: list[str]
    name: str
    notes: list[str]

    @cached_property
    def times(self) -> np.ndarray:
        """At which the periods start."""
        return _MONDAY + self.periods.numbers * self.length

    @property
    def n_bytes(self) -> int:
        return NODE_BYTES * len(self.labels) + _EDGES_WORTH * EDGE_BYTES * int(self.periods.connections.sum())


def read_history(graph: Location, given: LearnOptions, check_size: SizeCheck) -> History:
    period = re.fullmatch(
        r"([1-9]\d*)? ?(s|sec|second|min|minute|h|hour|d|day|w|week)s?", str(given.period).lower()
    )
    if not period:
        raise OrmfError(
            f"--period {given.period} is not a length of time; write it like 15min, 1h, 1d or 1w."
        )
    if given.date_order not in (None, *ORDERS):
        raise OrmfError(f"--date-order must be one of {', '.join(ORDERS)}, not {given.date_order!r}.")
    length = np.timedelta64(int(period[1] or 1) * _SECONDS[period[2][0]], "s")
    dates = Conventions(given.date_order)
    found = read_rows(graph, lambda nodes, rows: check_size(nodes, _EDGES_WORTH * rows), 2, dates, given.live)
    (labels, ends), times = numbered(found, found.nodes), found.times
    is_proper = ends[:, 0] != ends[:, 1]
    if times is None or found.is_grouped or not is_proper.any():
        raise OrmfError(
            f"--period needs two different nodes and a time in each row of {found.name}; "
            "name the columns source,target,time."
        )
    if times.dtype.kind != "M":
        found.notes.append(f"The times of {found.name} are no dates, so they are taken as seconds since 1970")
        times = (times * 1e6).astype("M8[us]")
    cycle = 1 if _DAY % length else int(_DAY // length)
    periods = Periods(ends[is_proper], (times[is_proper] - _MONDAY) // length, cycle, given.seed)
    return History(periods, length, labels, found.name, found.notes)


def stored_motifs(model: Location) -> np.ndarray | None:
    record = read_record(place := place_of(model))
    if record and record.kind == PeriodJob.kind and record.position.versions:
        return np.asarray(record.array(place, "motif_history").open()[0])
    return None


def run(history: History, motifs: np.ndarray, model: Location, given: LearnOptions) -> Outcome:
    """Take the new periods into the store `model`. `motifs` is the dictionary (motif, node_a, node_b)."""
    table = PeriodTable(history, given.live)
    shared = {name: getattr(given, name) for name in ("memory", "dry_run", "overwrite", "seed", "live")}
    options = PeriodOptions(noise="gaussian", history=history, motifs=Motifs(motifs), **shared)
    outcome, count = run_job(PeriodJob, table, model, options), table.layout.n_samples
    if given.dry_run:
        return outcome
    new, alerts = outcome.figures["new_samples"], outcome.alerts
    facts = {
        "New periods": f"{new:,}",
        "Network": f"{len(history.labels):,} nodes, and {history.periods.connections[:count].sum():,} connections "
        f"in {count:,} periods",
        "Dictionary": f"{len(motifs)} motifs of {motifs.shape[1]} nodes",
    }
    scores = {at: np.nan_to_num(table.surprise(at)[0]) for at in range(max(count - new, 0), count)}
    if scores and table.surprise(worst := max(scores, key=scores.__getitem__))[1]:
        (time,), (score, nodes) = as_labels(history.times[[worst]]), table.surprise(worst)
        facts["Most unusual"] = f"{time} (score {score:.3g}), when {nodes}"
        alerts = tuple(f"{alert}. The most unusual new period is {facts['Most unusual']}" for alert in alerts)
    return replace(outcome, facts=facts, alerts=alerts, figures=outcome.figures | {"alerts": list(alerts)})


class PeriodTable(Source):
    """If the edges are still being written, the last period is left for later."""

    def __init__(self, history: History, is_live: bool) -> None:
        self._history, self._periods, self.surprise = history, history.periods, cache(self._surprise)
        self.identity, self.notes, self.overhead_bytes = history.name, tuple(history.notes), history.n_bytes
        sizes = {"time": len(history.periods.numbers) - is_live}, {"feature": len(_WATCHED)}
        names = xr.Variable("feature", np.array(_WATCHED, object))
        self.layout = Layout(*sizes, np.dtype(np.float32), {"feature": names})

    def _surprise(self, at: int) -> tuple[float, str]:
        """That of a period's most surprising node, and the nodes behind it in words."""
        nodes, surprises, counts, usual = (each[:_NAMED_NODES] for each in self._periods.surprises(at))
        named = zip(nodes[surprises > _FAR], counts, usual, strict=False)
        return surprises[0], "; ".join(
            f"{self._history.labels[node]} has {n:,.0f} connections, not {m:,.0f}" for node, n, m in named
        )

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        (out, features), periods = self._allocate(start, stop, features), self._periods
        for row, at in zip(out, range(start, stop), strict=True):
            row[:] = (self.surprise(at)[0], periods.connections[at], periods.n_nodes[at])[features]
        return out

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        nodes = np.array([self.surprise(at)[1] for at in range(start, stop)], object)
        times = self._history.times[start:stop]
        return {"time": xr.Variable("time", times), "nodes": xr.Variable("time", nodes)}


@dataclass(frozen=True, kw_only=True)
class PeriodOptions(FactorizeOptions):
    history: History
    motifs: Motifs


class PeriodJob(MatrixJob):
    """Besides what any matrix job stores, it keeps the motifs and their shares. A period's score is its surprise."""

    kind = "periods"
    has_own_scores = True
    options: PeriodOptions

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"period": str(self.options.history.length)}

    def variables(self) -> dict[str, Variable | None]:
        dims = tuple(zip(("motif", "node_a", "node_b"), self.options.motifs.atoms.shape, strict=True))
        return super().variables() | {
            "motif_history": Variable(
                "version", dims, "float32", "the motifs, as the first run learned them", latest="motifs"
            ),
            "shares": Variable(
                "sample", dims[:1], "float32", "each motif's share of the edges in a period's chains"
            ),
        }

    def write_version(self, slots: dict[str, Slot]) -> None:
        super().write_version(slots)
        slots["motif_history"].write(self.options.motifs.atoms[None])

    def encode(self, start: int, stop: int, batch: Any) -> Encoded:
        history, times = self.options.history, self.source.sample_coords(start, stop)["time"].values
        places = np.searchsorted(history.times, times)
        own = {
            "shares": np.array([history.periods.shares(self.options.motifs, at) for at in places]),
            "outlier_score": np.nan_to_num(self.source.read(start, stop)[:, 0]),
        }
        encoded = super().encode(start, stop, batch)
        return replace(encoded, values=encoded.values | own)

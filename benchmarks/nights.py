"""Replay a year of a nightly job on a plant's folder of tables, with the usual mishaps and random kills.

It fails unless the result has every row once, in order and as last delivered, and each bad file or cell was
named in an alert. It counts the alerts on planted incidents, and prints those of other nights.
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ormf.pipeline.engine.loop
from ormf.pipeline import factorize, open_result, verify

ROWS, SENSORS, RANK, KEPT_DAYS, QUIET_START = 144, 40, 4, 14, 10
WRONG_LEVELS = 30
CHANCES = {
    "late": 0.03,
    "corrected": 0.03,
    "corrupt": 0.02,
    "bad cell": 0.02,
    "reordered": 0.02,
    "incident": 0.03,
}


class Plant:
    """Its sensors have unlike units and offsets. Two are fitted during the year, and two taken out."""

    def __init__(self, nights: int, rng: np.random.Generator) -> None:
        total = SENSORS + 2
        self.noise = 10 ** rng.uniform(-2, 1, total)
        signal = rng.normal(size=(nights * ROWS, RANK)) @ rng.normal(0, 10, (RANK, total))
        values = (signal + rng.normal(size=signal.shape) + rng.uniform(-300, 300, total)) * self.noise
        times = pd.date_range(
            "2025-01-01", periods=len(values), freq=pd.Timedelta(days=1) / ROWS, name="time"
        )
        self.table = pd.DataFrame(values.round(4), times, [f"sensor {number}" for number in range(total)])
        for fifth, column in enumerate([-1, 0, -2, 1], 1):
            edge = nights * fifth // 5 * ROWS
            self.table.iloc[slice(edge) if column < 0 else slice(edge, None), column] = np.nan

    def day(self, night: int) -> pd.DataFrame:
        return self.table[night * ROWS : (night + 1) * ROWS].dropna(axis=1, how="all")

    def disturb(self, night: int, sensor: int, rows: int, levels: float) -> None:
        self.table.iloc[night * ROWS + 50 : night * ROWS + 50 + rows, sensor] += round(
            levels * self.noise[sensor], 4
        )


def serve_run(project: Path, pipe: Any, commits_often: bool) -> None:
    ormf.pipeline.engine.loop.COMMIT_SECONDS = 0 if commits_often else 10
    pipe.send(factorize(project / "days", project / "out.zarr", live=True).alerts)


def run_until_done(project: Path, rng: np.random.Generator, seconds: float, tally: Counter[str]) -> list[str]:
    """A third of the attempts are killed, at any moment of a run that usually takes `seconds`."""
    context = multiprocessing.get_context("fork")  # it has the kernels loaded, so the kill falls in the work
    while True:
        ours, theirs = context.Pipe(duplex=False)
        is_doomed = rng.random() < 1 / 3
        run = context.Process(target=serve_run, args=(project, theirs, is_doomed))
        run.start()
        run.join(rng.uniform(0, seconds) if is_doomed else None)
        run.kill()
        run.join()
        if ours.poll():
            return list(ours.recv())
        assert run.exitcode == -9, "a run failed by itself"
        tally["kills"] += 1


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main(nights: int, root: Path) -> None:
    rng, tally, project = np.random.default_rng(0), Counter[str](), root / "project"
    plant, due = Plant(nights, rng), dict[int, list[int]]()
    factorize(plant.table[: 3 * ROWS], root / "warm.zarr")
    (project / "days").mkdir(parents=True)
    durations = [0.5]

    def path(day: int) -> Path:
        return project / "days" / f"{plant.day(day).index[0]:%Y-%m-%d}.csv"

    for night in range(nights):
        is_eventful = QUIET_START <= night < nights - 5
        event = (
            rng.choice([*CHANCES, ""], p=[*CHANCES.values(), 1 - sum(CHANCES.values())])
            if is_eventful
            else ""
        )
        sensor = int(rng.integers(2, SENSORS))
        if event == "incident":
            plant.disturb(night, sensor, 24, 12)
        table = (
            plant.day(night).sample(frac=1, axis=1, random_state=rng)
            if event == "reordered"
            else plant.day(night)
        )
        if event == "bad cell":
            table = table.astype(object)
            table.iloc[7, 5] = "Bad Input"
        if event == "corrected":
            table = table.copy()
            table.iloc[20:23, 5] += WRONG_LEVELS * plant.noise[5]
        if event != "late":
            table.to_csv(path(night))
        if event == "corrupt":
            path(night).write_bytes(rng.bytes(2000))
        if event in ("late", "corrected", "corrupt", "bad cell"):
            due.setdefault(night + int(rng.integers(1, 5)), []).append(night)
        for day in due.pop(night, []):
            plant.day(day).to_csv(path(day))
        if night >= KEPT_DAYS:
            path(night - KEPT_DAYS).unlink()
        if night in (nights // 3, 2 * nights // 3):  # restored elsewhere from a backup, which keeps no times
            restored = shutil.copytree(project, root / f"project-{night}", copy_function=shutil.copy)
            shutil.rmtree(project)
            project, tally["moves"] = restored, tally["moves"] + 1

        began = time.monotonic()
        alerts = run_until_done(project, rng, float(np.median(durations)), tally)
        durations.append(time.monotonic() - began)
        tally[str(event) or "quiet"] += 1
        if event in ("corrupt", "bad cell"):
            assert any(path(night).name in alert for alert in alerts), f"no alert on night {night}: {event}"
        elif event == "incident":
            tally["incidents alerted"] += bool(alerts)
            tally["incidents named"] += any(f"sensor {sensor}" in alert for alert in alerts)
        else:
            assert not any(".csv" in alert for alert in alerts), f"a false alert on night {night}: {alerts}"
            due_alerts = ", sensor [01] had no values$" + "|T03:20 to " * (event == "corrected")
            told = [alert for alert in alerts if not re.search(due_alerts, alert)]
            tally["alerts on removed sensors and wrong values"] += len(alerts) - len(told)
            tally["other nights alerted"] += bool(told)
            print(*(f"night {night}: {alert}\n" for alert in told), sep="", end="")

    result, store = open_result(project / "out.zarr"), project / "out.zarr"
    assert result.time.to_index().equals(plant.table.index.astype(result.time.dtype)), (
        "rows are lost or repeated"
    )
    truth = plant.table[list(result.feature.values)]
    levels = (
        np.abs(truth.values - result.low_rank.values - result.outliers.values)
        / plant.noise[plant.table.columns.get_indexer(truth.columns)]
    )
    verify(store)
    factorize(plant.table, root / "at-once.zarr")
    print(dict(tally))
    print(f"{len(truth):,} rows, each once; {result.sizes['version']} versions; rank {result.sizes['atom']}")
    print(f"no entry is more than {np.nanmax(levels):.1f} noise levels from its last delivery")
    assert np.nanmax(levels) < WRONG_LEVELS / 2, "a value that was corrected is still there"
    print(f"the store is {bytes_in(store) / bytes_in(root / 'at-once.zarr'):.2f} times the size of one run's")
    print(
        f"a night takes {np.median(durations[-30:]) / np.median(durations[20:50]):.2f} times as long at the end"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().nights, Path(temporary))

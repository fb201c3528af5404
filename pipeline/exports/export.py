"""`ormf export`: what to write, in which format, and whether it may be written there."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from fnmatch import fnmatch
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ormf.errors import OrmfError
from ormf.kernels.threads import serial_blas
from ormf.pipeline.events import Outcome
from ormf.pipeline.exports import movies, naming, table_files, tables
from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.exports.options import FOLDER, TABLE, ExportOptions
from ormf.pipeline.output_files import Location, checked_output
from ormf.pipeline.report.footage import USUAL_RATE
from ormf.pipeline.report.stored import Stored
from ormf.pipeline.report.summary import unfinished
from ormf.pipeline.store.verification import input_of

_MOST_OUTLIERS = 5_000_000
_RATES = 0.01, 1000


def export(result: Location, output: Location, **options: Any) -> Outcome:
    """Write part of the store at `result` as .mp4, .csv or .parquet, or as a folder of PNG frames."""
    given, stored = ExportOptions.parse(options), Stored.at(result)
    if not isinstance(given.top, Integral) or not 1 <= given.top <= _MOST_OUTLIERS:
        raise OrmfError(f"--top must be a whole number from 1 to {_MOST_OUTLIERS:,}, not {given.top}.")
    if given.fps is not None and not (isinstance(given.fps, Real) and _RATES[0] <= given.fps <= _RATES[1]):
        raise OrmfError(f"--fps must be a number from {_RATES[0]} to {_RATES[1]}, not {given.fps}.")
    what, suffix = naming.choose(output, given.what)
    if not stored.n_samples:
        raise OrmfError(f"{stored.place.label} has no encoded samples yet; run its job again until it ends.")
    write = _export_table if suffix in TABLE else _export_pictures
    with serial_blas():
        path, facts, rows, notes = write(stored, output, suffix, what, given)
    facts = {"Exported": what} | facts
    return Outcome(str(path), facts, {"what": what, "rows": rows}, (*unfinished(stored), *notes))


def _checked(stored: Stored, output: Location, is_ours: Callable[[bytes], bool]) -> Path:
    """Nothing is put among the input's files either, where the next run would take it for more input."""
    input = input_of(stored.record)
    path = checked_output(output, [stored.place.url, input], is_ours)
    if input and stored.record.input["parts"] and fnmatch(str(path), input):
        raise OrmfError(f"{path.name} would match the input, {input}; choose another name or folder.")
    return path


_Written = tuple[Path, dict[str, str], int, list[str]]


def _export_pictures(
    stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions
) -> _Written:
    if stored.is_drawn or not stored.holds_pictures or stored.line != 1:
        raise OrmfError(f"{stored.place.label} does not hold frames; export its scores, codes or outliers.")
    if suffix == FOLDER:
        # A file that could be inside the folder stands for it.
        path = _checked(stored, f"{os.fspath(output)}/.frames", lambda head: False).parent
        movies.check_folder(path)
        if path in (Path.cwd(), *Path(input_of(stored.record) or "/").parents):
            raise OrmfError(f"{path} is in use; name a new folder for the frames.")
    else:
        path = _checked(stored, output, lambda head: movies.is_our_movie(Path(output).expanduser()))
    facts, notes = {"Frames": f"{stored.n_samples:,}"}, []
    with stored.input() if what == "side-by-side" else nullcontext() as source:
        frames = Frames(stored, what, source)
        if suffix == FOLDER:
            movies.write_folder(path, frames, what, stored.n_samples)
        else:
            times, rate = movies.timing(stored, given.fps, range(stored.n_samples))
            size = movies.write_movie(path, frames, times, rate or USUAL_RATE)
            facts["Frames"] += f" of {size}, at {rate or USUAL_RATE:.4g} a second"
            notes += ["The source has no frame rate of its own; give --fps to set one"] * (rate is None)
    if what == "side-by-side":
        facts["Left to right"] = f"{'input' if source else 'background + outliers'}, background, foreground"
        notes += ["The input is gone, has changed or cannot be read frame by frame"] * (source is None)
    if frames.levels:
        facts["Black to white"] = "{:.4g} to {:.4g}".format(*frames.levels)
    return path, facts, stored.n_samples, notes


def _export_table(stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions) -> _Written:
    _checked(stored, output, lambda head: True)
    pieces = (
        iter([tables.outliers(stored, given.top)]) if what == "outliers" else getattr(tables, what)(stored)
    )
    first = next(pieces)
    if suffix == ".csv":
        path = _checked(stored, output, lambda head: table_files.is_our_csv(head, first))
        rows = table_files.write_csv(path, chain([first], pieces))
    else:
        path = _checked(stored, output, lambda head: table_files.is_our_parquet(Path(output).expanduser()))
        rows = table_files.write_parquet(path, chain([first], pieces))
    total = int(stored.record.totals.get("outliers", 0)) if what == "outliers" else 0
    notes = [f"These are the largest of {total:,} outliers; give --top for more"] * (
        given.top == rows < total
    )
    return path, {"Rows": f"{rows:,}"}, rows, notes

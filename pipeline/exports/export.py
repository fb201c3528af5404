"""`ormf export`: what to write, in which format, and whether it may be written there."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ormf.errors import OrmfError
from ormf.kernels.threads import serial_blas
from ormf.pipeline.changes.continuity import input_of
from ormf.pipeline.events import Outcome
from ormf.pipeline.exports import alerts, cleaned, copies, movies, naming, table_files, tables
from ormf.pipeline.exports.clips import write_clips
from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.exports.options import FOLDER, TABLE, ExportOptions
from ormf.pipeline.exports.overlay import overlay
from ormf.pipeline.output_files import Location, checked_output
from ormf.pipeline.results import footage
from ormf.pipeline.results.crossings import Tally, find_crossings, parse_lines
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.results.summary import unfinished
from ormf.pipeline.store.atomic import replacing

_MOST_OUTLIERS = 5_000_000
_RATES = 0.01, 1000


def export(result: Location, output: Location, **options: Any) -> Outcome:
    """Write part of the store at `result` for other programs. The output's name says which part."""
    given, stored = ExportOptions.parse(options), Stored.at(result)
    if not isinstance(given.top, Integral) or not 1 <= given.top <= _MOST_OUTLIERS:
        raise OrmfError(f"--top must be a whole number from 1 to {_MOST_OUTLIERS:,}, not {given.top}.")
    if given.fps is not None and not (isinstance(given.fps, Real) and _RATES[0] <= given.fps <= _RATES[1]):
        raise OrmfError(f"--fps must be a number from {_RATES[0]} to {_RATES[1]}, not {given.fps}.")
    what, suffix = naming.choose(output, given.what)
    if not stored.n_samples:
        raise OrmfError(f"{stored.place.label} has no encoded samples yet; run its job again until it ends.")
    write = _export_table if suffix in TABLE else _export_pictures
    own = {"cleaned": _export_cleaned, "filled": _export_cleaned, "clips": _export_clips}
    write = (own | {"crossings": _export_crossings}).get(what, write)
    if given.line and what not in ("crossings", "overlay"):
        raise OrmfError(
            f"--line has no effect on the {what}; export crossings.csv or overlay.mp4, or leave it out."
        )
    if what in ("outliers", "cleaned", "filled") and "outliers" not in stored:
        raise OrmfError(
            f"{stored.place.label} was made with --keep masks and has no outliers; export its events or tracks."
        )
    with serial_blas():
        path, facts, rows, notes = write(stored, output, suffix, what, given)
    facts = {"Exported": what} | facts
    return Outcome(str(path), facts, {"what": what, "rows": rows}, (*unfinished(stored), *notes))


def _checked(stored: Stored, output: Location, is_ours: Callable[[bytes], bool]) -> Path:
    """Nothing is put among the input's files either, where the next run would take it for more input."""
    input = input_of(stored)
    path = checked_output(output, [stored.place.url, input], is_ours)
    if input and stored.record.input.parts and fnmatch(str(path), input):
        raise OrmfError(f"{path.name} would match the input, {input}; choose another name or folder.")
    return path


def _checked_folder(stored: Stored, output: Location) -> Path:
    # A file that could be inside the folder stands for it.
    path = _checked(stored, f"{os.fspath(output)}/.frames.mp4", lambda head: False).parent
    if path in (Path.cwd(), *Path(input_of(stored) or "/").parents):
        raise OrmfError(f"{path} is in use; name a new folder.")
    return path


_Written = tuple[Path, dict[str, str], int, list[str]]


@contextmanager
def _frames(stored: Stored, what: str) -> Iterator[Frames]:
    if stored.is_drawn or not stored.holds_pictures or stored.line != 1:
        raise OrmfError(f"{stored.place.label} does not hold frames; export its scores, codes or outliers.")
    shows_input = what not in ("background", "mask") and (what != "foreground" or "outliers" not in stored)
    with stored.input() if shows_input else nullcontext() as source:
        if shows_input and source is None and "outliers" not in stored:
            raise OrmfError(
                f"{stored.place.label} keeps only masks, and its input is gone or has changed; put it back, "
                "or export the mask or the background."
            )
        yield Frames(stored, source)


def _stand_ins(frames: Frames) -> list[str]:
    rest = "the outliers" if "outliers" in frames.stored else "grey silhouettes"
    words = f"The input is gone or has changed for {frames.n_stand_ins:,} frames; they show the background with {rest}"
    return [words] * bool(frames.n_stand_ins)


def _export_pictures(
    stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions
) -> _Written:
    every, notes = range(stored.n_samples), []
    facts = {"Frames": f"{len(every):,}"}
    with _frames(stored, what) as frames:
        pictures = (
            overlay(frames, parse_lines(stored, given.line))
            if what == "overlay"
            else map(getattr(frames, what.replace("-", "_")), frames.walk(every))
        )
        if suffix == ".png":
            path, every = _checked(stored, output, movies.is_our_png), range(1)
            facts = {"As at": stored.label(frame := frames.typical())}
            with replacing(path) as file:
                movies.write_png(file, frames.background(frame))
        elif suffix == FOLDER:
            movies.check_folder(path := _checked_folder(stored, output))
            movies.write_folder(path, pictures, what, len(every))
        else:
            path = _checked(
                stored, output, lambda head: movies.title_of(Path(output).expanduser()) is not None
            )
            times, rate = movies.timing(stored, given.fps, every)
            size = movies.write_movie(path, pictures, times, rate)
            facts["Frames"] += f" of {size}, at {rate or footage.USUAL_RATE:.4g} a second"
            notes += ["The source has no frame rate of its own; give --fps to set one"] * (rate is None)
    if what == "side-by-side":
        first = "background + outliers" if frames.n_stand_ins == len(every) else "input"
        facts["Left to right"] = f"{first}, background, foreground"
    if frames.levels and what != "mask":
        facts["Black to white"] = "{:.4g} to {:.4g}".format(*frames.levels)
    is_exact = what == "foreground" and "outliers" in stored
    return path, facts, len(every), notes + _stand_ins(frames) * (not is_exact)


def _export_clips(stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions) -> _Written:
    path = _checked_folder(stored, output)
    with _frames(stored, what) as frames:
        counts = write_clips(path, frames, given.fps)
    facts = {"Clips": f"{counts['written']:,} written, {counts['kept']:,} kept from before"}
    notes = [f"{counts['gone']:,} visit(s) have no clip, since their input is gone"] * bool(counts["gone"])
    return path, facts, counts["written"] + counts["kept"], notes + _stand_ins(frames)


def _write_table(
    stored: Stored, output: Location, suffix: str, pieces: Iterator[tables.Columns]
) -> tuple[Path, int]:
    path, first = _checked(stored, output, lambda head: True), next(pieces)
    if suffix == ".csv":
        _checked(stored, output, lambda head: table_files.is_our_csv(head, first))
        return path, table_files.write_csv(path, chain([first], pieces))
    _checked(stored, output, lambda head: table_files.is_our_parquet(path))
    return path, table_files.write_parquet(path, chain([first], pieces))


def _export_table(stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions) -> _Written:
    arguments = {"outliers": [given.top], "forecast": [given.steps]}.get(what, [])
    pieces = getattr(alerts if what == "alerts" else tables, what)(stored, *arguments)
    path, rows = _write_table(stored, output, suffix, pieces)
    total = int(stored.record.totals.outliers) if what == "outliers" else 0
    more = f"These are the largest of {total:,} outliers; give --top for more"
    return path, {"Rows": f"{rows:,}"}, rows, [more] * (given.top == rows < total)


def _export_crossings(
    stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions
) -> _Written:
    footage.require_objects(stored)
    if not (lines := parse_lines(stored, given.line)):
        raise OrmfError("Crossings need a line to cross; give --line NAME:X1,Y1,X2,Y2 in pixels.")
    found = find_crossings(tables.walk_tracks(stored), lines)
    path, rows = _write_table(stored, output, suffix, tables.crossings(stored, found))
    tally = Tally().add(found)
    return path, {"Rows": f"{rows:,}"} | {f"Line {line.name}": tally.words(line) for line in lines}, rows, []


def _export_cleaned(
    stored: Stored, output: Location, suffix: str, what: str, given: ExportOptions
) -> _Written:
    if suffix in TABLE and len(stored.features) > 1:
        raise OrmfError(f"The samples of {stored.place.label} are not rows of a table; export {what}.nc.")
    with stored.input(is_whole=True) as source:
        if source is None:
            raise OrmfError(
                f"The input of {stored.place.label} is gone, has changed or was no file, and only it has the "
                "observed values; put it back, or take `fills` and `low_rank` from open_result."
            )
        cleaner, path = cleaned.Cleaner(stored, source, replaces=what == "cleaned"), Path(output).expanduser()
        if suffix in TABLE:
            path, _ = _write_table(stored, output, suffix, copies.table(cleaner, path))
        elif suffix == ".zarr":
            path = _checked_folder(stored, output)
            if path.exists() and any(path.iterdir()) and not copies.is_ours(path):
                raise OrmfError(
                    f"{output} exists and is not an earlier export; remove it or choose another name."
                )
            copies.write_arrays(path, cleaner)
        else:
            path = _checked(stored, output, lambda head: copies.is_ours(path))
            copies.write_arrays(path, cleaner)
    return path, cleaner.facts(), stored.n_samples, []

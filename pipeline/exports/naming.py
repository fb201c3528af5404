"""What an output's name asks for. A name never gets something other than what it says."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ormf.errors import OrmfError
from ormf.pipeline.exports.options import FOLDER, FORMATS
from ormf.pipeline.output_files import Location

_DEFAULTS = {
    ".mp4": "foreground",
    FOLDER: "mask",
    ".png": "background",
    ".csv": "scores",
    ".parquet": "scores",
    ".nc": "cleaned",
    ".zarr": "cleaned",
}
_SYNONYMS = {
    "incidents": "alerts",
    "imputed": "filled",
    "predictions": "forecast",
    "atoms": "dictionary",
    "components": "dictionary",
    "loadings": "dictionary",
    "topics": "dictionary",
    "trajectories": "tracks",
    "objects": "tracks",
    "low-rank": "background",
    "lowrank": "background",
}
# People call a recording a clip or an event, and film race tracks and level crossings.
_ORDINARY_WORDS = ("clip", "event", "track", "crossing")
_ASKS_FOR_NOTHING = re.compile(r"(-(out|output|export|results?|table))*-")
_NOT_EXPORTED = ("noise", "loss", "residual", "residuals", "modes", "eofs", "activity")


def choose(output: Location, given: str | None) -> tuple[str, str]:
    """What to export, and the suffix of its format."""
    path = Path(output)
    suffix = path.suffix.lower()
    if os.fspath(output).endswith(("/", os.sep)) and suffix != ".zarr":
        suffix = FOLDER
    if suffix not in _DEFAULTS:
        suffixes = ", ".join(filter(None, _DEFAULTS))
        raise OrmfError(f"Cannot export to {path.name}; end its name in {suffixes}, or in / for a folder.")
    what = _named(path, suffix) if given is None else _typed(str(given))
    if suffix not in FORMATS[what]:
        names = " or ".join(what + (each or "/") for each in FORMATS[what])
        raise OrmfError(f"Cannot write the {what} to {path.name}; name it like {names}.")
    return what, suffix


def _typed(given: str) -> str:
    typed = re.sub(r"[\s_]+", "-", given.strip().lower()).removesuffix("s")
    for what in FORMATS:
        if what.removesuffix("s") == typed:
            return what
    raise OrmfError(f"There is no {given!r} to export; choose from {', '.join(FORMATS)}.")


def _named(path: Path, suffix: str) -> str:
    """What fits the format comes first, so that `road-events-mask.mp4` is the mask."""
    name = re.sub(r"[^a-z]+", "-", f" {path.stem if suffix else path.name} ".lower())
    name = re.sub("-outliers?-(scores?)-", r"-\1-", name)
    plain = [what for what in FORMATS if f"-{what}-" in name]
    plain = plain or [what for word, what in _SYNONYMS.items() if f"-{word}-" in name]
    loose = [what for what in FORMATS if re.search(f"-{what.removesuffix('s')}s?-", name)]
    sure = plain + [what for what in loose if what.removesuffix("s") not in _ORDINARY_WORDS]
    fitting = [what for what in dict.fromkeys(sure or loose) if suffix in FORMATS[what]]
    if len(fitting) > 1:
        raise OrmfError(f"{path.name} names both {fitting[0]} and {fitting[1]}; choose one with --what.")
    if not fitting and (other := [word for word in _NOT_EXPORTED if f"-{word}-" in name]):
        raise OrmfError(f"“{other[0]}” cannot be exported; name one of {', '.join(FORMATS)}, or give --what.")
    # A file that is there is either an earlier export of the scores, or is refused later.
    is_plain = _ASKS_FOR_NOTHING.fullmatch(name) or path.expanduser().exists()
    if not (fitting or sure or is_plain) and _DEFAULTS[suffix] == "scores":
        tables = ", ".join(what for what in FORMATS if suffix in FORMATS[what])
        raise OrmfError(f"{path.name} does not say what to export; name one of {tables}, or give --what.")
    return [*fitting, *sure, _DEFAULTS[suffix]][0]

"""The options of `ormf export`, and what it can write."""

from dataclasses import dataclass
from typing import Any

from ormf.pipeline.options import NoOptions, option

FOLDER = ""
"""The suffix of a folder."""
FRAMES, TABLE = (".mp4", FOLDER), (".csv", ".parquet")
FORMATS = {
    "foreground": FRAMES,
    "background": (*FRAMES, ".png"),
    "mask": FRAMES,
    "side-by-side": FRAMES,
    "overlay": FRAMES,
    "clips": (FOLDER,),
    "scores": TABLE,
    "codes": TABLE,
    "dictionary": TABLE,
    "outliers": TABLE,
    "alerts": TABLE,
    "events": TABLE,
    "tracks": TABLE,
    "crossings": TABLE,
    "forecast": TABLE,
    "filled": (".nc", ".zarr", *TABLE),
    "cleaned": (".nc", ".zarr", *TABLE),
}


def line_option() -> Any:
    return option(
        (), "count what crosses this line of a video, in pixels; may be repeated", "NAME:X1,Y1,X2,Y2"
    )


@dataclass(frozen=True)
class ExportOptions(NoOptions):
    what: str | None = option(None, f"{', '.join(FORMATS)} (default: the one in the output's name)", "WHAT")
    top: int = option(10_000, "how many of the largest outliers to list (default: 10000)", "N")
    steps: int = option(24, "how many samples to forecast (default: 24)", "N")
    fps: float | None = option(None, "frames a second (default: the source's own timing, else 25)", "X")
    line: tuple[str, ...] = line_option()

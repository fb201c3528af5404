"""The options of `ormf export`."""

from dataclasses import dataclass

from ormf.pipeline.options import NoOptions, option

PICTURES = ("foreground", "background", "mask", "side-by-side")
TABLES = ("scores", "codes", "events", "outliers")


@dataclass(frozen=True)
class ExportOptions(NoOptions):
    what: str | None = option(
        None,
        f"{', '.join(PICTURES)} for .mp4 or a folder; {', '.join(TABLES)} for .csv or .parquet "
        "(default: the one in the output's name, else foreground, scores, or mask for a folder)",
        "WHAT",
    )
    top: int = option(10_000, "how many of the largest outliers to list (default: 10000)", "N")
    fps: float | None = option(None, "frames a second (default: the source's own timing, else 25)", "X")

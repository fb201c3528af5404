"""The options of `ormf report`."""

from dataclasses import dataclass

from ormf.pipeline.exports.options import line_option
from ormf.pipeline.options import NoOptions, option


@dataclass(frozen=True)
class ReportOptions(NoOptions):
    unusual: int = option(5, "how many of the most unusual samples to show (default: 5)", "N")
    line: tuple[str, ...] = line_option()

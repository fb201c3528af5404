"""The options of the three network jobs."""

from dataclasses import dataclass

from ormf.pipeline.options import LearningOptions, Options, option


@dataclass(frozen=True)
class LearnOptions(LearningOptions):
    motif_size: int = option(21, "nodes in a chain, from 4 to 64 (default: 21)", "K")
    sampler: str = option("pivot", "the Markov chain that draws the chains (default: pivot)", "pivot|glauber")
    period: str | None = option(
        None, "cut an edge list that has times into periods, such as 1h or 1d", "LENGTH"
    )
    date_order: str | None = option(
        None, "how to read dates that do not show it, such as 01/02/2024", "dmy|mdy|ymd"
    )
    live: bool = option(False, "the edge list is being written: leave its last period for later")
    overwrite: bool = option(False, "discard the model that is there and start over")


@dataclass(frozen=True)
class _SeededOptions(Options):
    seed: int = option(0, "seed of every random choice (default: 0)", "N")


@dataclass(frozen=True)
class ScoreOptions(_SeededOptions):
    top: int = option(100, "with no list of pairs, how many of each kind to give (default: 100)", "N")


@dataclass(frozen=True)
class ReconstructOptions(_SeededOptions):
    threshold: float | None = option(
        None, "keep the pairs of at least this weight (default: as many as the graph has edges)", "X"
    )

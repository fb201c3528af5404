"""The options of the three network jobs."""

from dataclasses import dataclass

from ormf.pipeline.options import LearningOptions, Options, option


@dataclass(frozen=True)
class LearnOptions(LearningOptions):
    motif_size: int = option(21, "nodes in a chain, from 4 to 64 (default: 21)", "K")
    sampler: str = option("pivot", "the Markov chain that draws the chains (default: pivot)", "pivot|glauber")
    overwrite: bool = option(False, "discard the model that is there and start over")


@dataclass(frozen=True)
class ScoreOptions(Options):
    seed: int = option(0, "seed of every random choice (default: 0)", "N")


@dataclass(frozen=True)
class ReconstructOptions(ScoreOptions):
    threshold: float | None = option(
        None, "keep the pairs of at least this weight (default: as many as the graph has edges)", "X"
    )

"""The parts of a store's record. Their fields are its JSON keys, so an old store's missing ones take the defaults."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ormf.pipeline.sources.base import Conventions
from ormf.settings import NOISE_MODELS, NoiseModel
from ormf.totals import Totals


@dataclass(frozen=True)
class Plan:
    """A store keeps the plan that began it, so that every run on it computes the same."""

    batch: int
    """Samples encoded at a time: a multiple of `chunk_samples`."""
    chunk_samples: int
    """Samples in a stored chunk of outliers: a multiple of the layout's line."""
    chunk_features: int
    """About how many features are in such a chunk."""
    pilot: int = 0
    """Samples that are held at once to learn from."""
    max_rank: int = 0
    nonzeros: int = 0
    """The values in a sample, on average, if samples are read as sparse."""


@dataclass
class Position:
    """Counts of stored samples, where encoded ≤ frozen ≤ learned ≤ target."""

    target: int = 0
    """Where the run that is under way ends, even if the input grows meanwhile."""
    learned: int = 0
    frozen: int = 0
    """The end of the last segment."""
    encoded: int = 0
    reencoded: int | None = None
    """How far encoding everything again has come, while that is under way."""
    versions: int = 0
    oldest_version: int = 0
    """The oldest version that a sample is encoded with."""
    minibatches: int = 0
    state: str | None = None
    """The state folder that learning goes on from."""
    frozen_state: str | None = None
    """The state folder at the end of the last segment."""
    has_changed: bool = False
    """Whether the segment under way must end in a new version."""


@dataclass
class Input:
    """What the samples were read from."""

    identity: str
    """Its path or URL without credentials, with `#variable`. Empty for an object in memory."""
    variable: str | None
    sample_dim: list[str]
    """As it was given."""
    samples: list[Any]
    """The name of the first sample dimension, then a name and a size for each other."""
    features: list[tuple[str, int]]
    labels: dict[str, str]
    """A digest of each coordinate along the features."""
    dtype: str
    attrs: dict[str, Any]
    store: str = ""
    """Where the store lay, so that the two can move together."""
    ledger: str | None = None
    """The state folder that holds the ledger."""
    parts: bool | str | None = None
    """Whether it is several files. In format 1, the state folder that lists them."""
    conventions: Conventions | None = None
    """How its tables are read. None until a run of this release, since earlier ones read some inputs differently."""
    absent: list[str] = field(default_factory=list)
    """The features that it no longer has."""
    faults: list[str] = field(default_factory=list)
    """Those that an alert has told of."""
    deliveries: list[tuple[int, int]] = field(default_factory=list)
    """For each of the last runs that had samples, its time and the number of overdue runs after it."""


@dataclass
class Details:
    """What the job found. Each kind of job leaves the others' fields as they are."""

    rank_evidence: list[float] = field(default_factory=list)
    """The strength of each atom and of the next few directions, of which noise alone reaches 1."""
    supported_rank: int | None = None
    """The atoms that are not zero."""
    is_short_of_memory: bool = False
    noise: str | None = None
    outlier_cutoff: float | None = None
    """In noise levels."""
    held_out: tuple[float, float, float] | None = None
    """The error on hidden entries, that of the features' means, and their ratio with features of one size."""
    no_reading: list[tuple[float, int]] = field(default_factory=list)
    """Each value that is taken for a code for "no reading", with the number of features that have it."""
    n_angles: int = 0
    """The features that are taken for angles in degrees."""
    time_shares: list[tuple[str, float]] = field(default_factory=list)
    """What in time the samples follow, each with its share of a feature's variance."""
    recent_score: tuple[int, float] | None = None
    """Along time: the next sample's number, and the level that its score starts from."""
    watch: str | None = None
    """The state folder that holds the incidents, the marks and the detector."""
    n_marks: int = 0
    """The marks that the dictionary has followed."""
    model_state: str | None = None
    model_version: str | None = None
    """Of the model that `apply` last took."""
    mean_error_limit: float | None = None
    """A video's bound on a frame's mean error."""
    grey_level: float = 1.0
    """Of a video in format 1, in the input's units."""

    @property
    def noise_model(self) -> NoiseModel:
        return NOISE_MODELS.get(self.noise or "", NoiseModel())


@dataclass(frozen=True)
class News:
    """What has happened to an incident."""

    event: str
    """It has been opened, ended, adopted as usual, or returned from."""
    incident: int
    """Counted from 1."""
    start: str
    end: str
    """Labels of samples. The second is empty while it lasts."""
    features: list[str]
    severity: float
    message: str


@dataclass
class EncodedAhead:
    """The samples from `Position.encoded` on that are encoded under a provisional dictionary.

    They lie past the committed shapes, and count only if their segment ends with that dictionary."""

    stop: int
    all_totals: Totals
    totals: Totals
    unusual: list[tuple[int, float]]
    """These three are what the record's totals, and the run's totals and unusual samples, will then be."""


@dataclass
class RunState:
    """What the run that is under way has found so far."""

    first: int
    """The first stored sample that it encodes."""
    versions: int
    """The versions that there were before it."""
    samples: int | None = None
    """The samples that the result had before it. Format 1 does not say."""
    totals: Totals = field(default_factory=Totals)
    reencoded_totals: Totals | None = None
    unusual: list[tuple[int, float]] = field(default_factory=list)
    """The samples with the highest scores, and those scores."""
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    news: list[News] = field(default_factory=list)
    ahead: EncodedAhead | None = None


@dataclass
class RunFigures:
    """Of a run that has ended."""

    new_samples: int
    outlier_share: float
    unusual: list[tuple[int, float]]
    drift: float | None
    alerts: list[str]
    infinite: int = 0
    corrected_samples: int = 0
    incidents: list[News] = field(default_factory=list)

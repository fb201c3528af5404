"""What the loop asks of a kind of data: how to learn from it, and how to encode it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from ormf.batches import Range
from ormf.errors import OrmfError
from ormf.pipeline.budget import Cost
from ormf.pipeline.engine.ahead import Ahead
from ormf.pipeline.engine.executor import Executor, SavedState, Work
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Details, Plan
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import Variable
from ormf.pipeline.store.states import StateFolder
from ormf.totals import Totals

OptionsT = TypeVar("OptionsT", bound=StoreOptions)

_ROUND_ENTRIES = 2**26  # under a second's work for a core, after which the job can report and stop


@dataclass(frozen=True)
class Learned:
    stop: int
    """The samples before this one have been learned."""
    ends_segment: bool
    """The dictionary is frozen, and the samples since the last segment are to be encoded under it."""
    loss: float = np.nan
    outlier_share: float = np.nan
    dictionary_change: float = np.nan
    new_version: bool = True
    """False if the frozen or the provisional dictionary is the last stored version, so that none is added."""
    is_provisional: bool = False
    """Whether the job's provisional dictionary still serves. At a segment's end, it is then the frozen one."""


@dataclass(frozen=True)
class Encoded:
    start: int
    stop: int
    values: dict[str, np.ndarray]
    """`codes`, `outlier_score`, `outliers` and the job's own variables, with a sample in each row."""
    totals: Totals = field(default_factory=Totals)


@dataclass(frozen=True)
class Destination:
    """Where encoded samples go."""

    wide_slots: dict[str, Slot]
    """Of the variables that have many values in each sample, at sample 0."""
    unused: frozenset[str]
    """The variables that are stored on demand, and are not yet."""
    limit: int
    """The end of the run's samples."""

    def slot(self, name: str, start: int) -> Slot:
        return replace(self.wide_slots[name], index=start // self.wide_slots[name].line)

    def write(self, encoded: Encoded, features: slice | None = None) -> Encoded:
        """Write the wide variables, and return the others. One that is not given is NaN."""
        if self.unused & encoded.values.keys():
            raise Demand
        shape = next(
            (np.shape(encoded.values[name]) for name in self.wide_slots if name in encoded.values), ()
        )
        for name in self.wide_slots:
            values = (
                encoded.values.pop(name)
                if name in encoded.values
                else np.broadcast_to(np.float32(np.nan), shape)
            )
            self.slot(name, encoded.start).write(values, features)
        return encoded


class Demand(Exception):
    """Some samples have the first values of a variable that is stored on demand."""


class Job(ABC, Generic[OptionsT]):
    """The loop calls `learn` until a segment ends, encodes that segment, and so on to the end of the input.

    It may commit after any step, and another process may then go on from what `save` wrote. The result must
    be the same to the bit. On a cluster, each worker has a job of its own that only loads and encodes.
    """

    kind: ClassVar[str]
    options_type: ClassVar[type[StoreOptions]]
    learns_all: ClassVar[bool] = False
    """Whether a sample must be learned to be encoded, even if it corrects one that was learned before."""
    is_divisible: ClassVar[bool] = False
    """Whether it shares out its own steps of learning."""
    gives_checksums: ClassVar[bool] = False
    """Whether `encode` gives each sample's `checksum`. If not, they are taken as samples are read."""
    reads_in_turn: ClassVar[bool] = False
    """Whether `read` must be given its ranges in order."""
    scores_along_time = False
    """Whether each score that `encode` gives is to take in those before it."""
    has_own_scores = False
    """Whether the scores that `encode` gives know the past already, and are stored as they are."""
    is_watching = False
    """Whether `alerts`, which ends a run, has changed what `save` writes."""
    ahead: Ahead[Encoded] | None = None
    """While samples are encoded ahead, learning offers it each minibatch as `read` would give it."""
    executor = Executor()
    budget = 0
    """The memory that each process has for it. Set before `cost` is asked."""
    plan: Plan
    """Set by the loop before any work."""
    chunk_features: int
    """The finest division of the features among writers. Set with `plan`."""
    known_rank: int | None = None
    """The rank of the dictionary that the job will load, if it will. Set before `cost` is asked."""

    def __init__(self, source: Source, options: OptionsT) -> None:
        """Refuse here an input or an option that the job cannot take."""
        self.source, self.options = source, options
        self.state: dict[str, np.ndarray] = {}
        """Empty until something has been learned."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The options that shape the result, by name, as JSON values. A later run must give the same."""

    @abstractmethod
    def plans(self) -> Iterable[Plan]:
        """Ways to run, the best first. The loop takes the first that fits the budget."""

    @abstractmethod
    def cost(self, plan: Plan) -> Cost:
        """For each lane, count a minibatch with its result, and the next one, which is read meanwhile."""

    @abstractmethod
    def learn(self, start: int, stop: int) -> Generator[Learned]:
        """Learn on from sample `start` until a segment ends, at `stop` at the latest. Read nothing past `stop`.

        After a segment's end, `start` may be any sample, and the input may have lost those before it."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """Asked once something has been learned or loaded. After the first version it may only rise."""

    @abstractmethod
    def write_version(self, slots: dict[str, Slot]) -> None:
        """Write `dictionary_history`, and the job's other variables along `version`, for the segment just ended."""

    @abstractmethod
    def encode(self, start: int, stop: int, batch: Any) -> Encoded:
        """Encode what `read` gave, under the dictionary as it was last frozen. This changes no state."""

    @property
    def lanes(self) -> int:
        """How many ranges a process may work on at once."""
        return 1

    @property
    def threads(self) -> int:
        """How many threads its lanes share."""
        return self.executor.threads

    @classmethod
    def sharded(cls, options: Any) -> type[Job[Any]] | None:
        """The same job with its features divided among workers, if there is one."""
        return None

    def rehearsed(self, cost: Cost) -> Cost:
        """For a dry run: the cost with the disk and time that a trial on a few samples shows."""
        return cost

    def read(self, start: int, stop: int, limit: int) -> Any:
        """What `encode` needs of the input, up to sample `limit`. It runs ahead, on another thread."""
        return self.source.read(start, stop)

    def look_ahead(self, start: int, stop: int) -> None:
        """Work that `learn(start, stop)` may want, while the last samples before `start` are being encoded."""

    def variables(self) -> Mapping[str, Variable | None]:
        """What the job stores besides the usual variables or in their place; None leaves one out.

        It is asked again before each version, and may then name more, or larger ones."""
        return {}

    def attach(self, commit: Commit, model: Place | None) -> None:
        """Take note of the store before any work, and of the one whose model is applied."""

    def alerts(self, place: Place, record: Record) -> list[str] | None:
        """Return what is out of the ordinary in the run under way, or add it to the run's `news`."""
        return None

    def take_corrections(self, old: Ranges, new: Ranges) -> None:
        """Hear which stored samples the run corrects, and which of its own take their places."""

    def add_features(self, count: int) -> None:
        """Append never-seen features to the loaded state, which is then saved for a job of the new width."""
        raise OrmfError("This kind of job cannot take new features; give --overwrite to start over.")

    def describe(self, details: Details) -> None:
        """Fill in what the job has found, such as the evidence for the rank."""

    def save(self, folder: StateFolder) -> None:
        folder.write("state", self.state)

    def load(self, folder: StateFolder) -> None:
        self.state = folder.read("state")

    def load_model(self, folder: StateFolder) -> None:
        """Take the dictionary of another store, for `apply`."""
        self.load(folder)

    def encode_ranges(
        self, ranges: Iterable[Range], destination: Destination, saved_state: SavedState
    ) -> Iterator[Encoded]:
        """Encode in order. Wide variables are written by whoever computed them, and left out of `values`."""
        limit, ranges = destination.limit, iter(ranges)
        work = Work(
            partial(_read_to_encode, limit),
            partial(_encode_and_write, destination),
            partial(_look_ahead, limit),
        )
        count = (
            max(_ROUND_ENTRIES // (self.plan.batch * self.source.layout.n_features), 8) * self.executor.width
        )
        while some := list(islice(ranges, count)):
            yield from self.executor.total(self, work, some, saved_state)

    def open_ahead(self, destination: Destination) -> Ahead[Encoded] | None:
        """Return a way to encode under the provisional dictionary, if the job has the room."""
        return None

    def close_ahead(self) -> None:
        ahead, self.ahead = self.ahead, None
        if ahead:
            ahead.close()

    def close(self) -> None:
        """Release the job's threads, and what it holds outside this process."""
        self.close_ahead()


def _read_to_encode(limit: int, job: Job[Any], start: int, stop: int) -> Any:
    return job.read(start, stop, limit)


def _look_ahead(limit: int, job: Job[Any], stop: int) -> None:
    job.look_ahead(stop, limit)


def _encode_and_write(
    destination: Destination, job: Job[Any], start: int, stop: int, batch: Any
) -> list[Encoded]:
    return [destination.write(job.encode(start, stop, batch))]

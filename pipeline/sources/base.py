"""The one interface behind which every input format stands."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import stacked
from ormf.pipeline.sources.packing import Packing
from ormf.recycling import Recycler

if TYPE_CHECKING:
    import xarray as xr

ALL_FEATURES = slice(None)
ALL_STEPS = 2**62
_DENSE_VALUES = 2**21

# After this long without a write, an input that looks unfinished is taken as it stands.
QUIET_SECONDS = 600.0

Indices = Sequence[int] | np.ndarray
T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """What an input holds, apart from its values.

    Samples and features are each numbered in C order over their dimensions. An input grows along its
    first sample dimension only.
    """

    samples: dict[str, int]
    features: dict[str, int]
    dtype: np.dtype[Any]
    """What `Source.read` returns: uint8, uint16, float32, or float64 where float32 would round."""
    coords: dict[str, xr.Variable] = field(default_factory=dict)
    """The coordinates that do not run along the first sample dimension."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """JSON values that describe the data, such as `units`, `long_name` and `frame_rate`."""
    members: dict[str, Layout] = field(default_factory=dict)
    """Where several variables lie side by side, the layout that each has alone."""
    file_attrs: dict[str, Any] = field(default_factory=dict, compare=False)
    """Those of the file that holds the variables, or of the first such file."""
    packings: dict[str, Packing] = field(default_factory=dict, compare=False)
    """How the values are stored: those of each variable or column by its name, or else all under ""."""
    encodings: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)
    """What decoding took from each coordinate, and under "" from the variable: time units, bounds and the like."""
    is_verbatim: bool = False
    """See `Request`."""

    @property
    def n_samples(self) -> int:
        return math.prod(self.samples.values())

    @property
    def n_features(self) -> int:
        return math.prod(self.features.values())

    @property
    def sample_dim(self) -> str:
        """The dimension along which the input grows."""
        return next(iter(self.samples))

    @property
    def line(self) -> int:
        """Samples in one step along `sample_dim`: 1, unless there are several sample dimensions."""
        return math.prod(list(self.samples.values())[1:])


@dataclass(frozen=True)
class Part:
    """One file of an input that is a folder or a glob."""

    name: str
    n_samples: int
    n_bytes: int
    modified_ns: int
    seconds: float | None = field(default=None, compare=False)
    """How long a clip lasts, which gives later clips their times without decoding this one."""
    first_time: float | None = field(default=None, compare=False)
    last_time: float | None = field(default=None, compare=False)
    """When its samples were taken, if it says. Dates are seconds since 1970 in their own calendar."""
    memo: Any = field(default=None, compare=False)
    """JSON values that spare its adapter a pass over the file while it stays unchanged."""
    tag: str = ""
    """What else changes with its content: an ETag, or a digest of the listing of a zarr store."""
    names: int = field(default=0, compare=False)
    """A digest of the names of its own features."""
    members: dict[str, Any] | None = field(default=None, compare=False)
    """Of a table: the files that are read as this part if it is long, each with its stamp and its span of times."""

    @property
    def stamp(self) -> str:
        """As its `File` had it."""
        return f"{self.n_bytes} {self.modified_ns} {self.tag}"


@dataclass
class Conventions:
    """How a job's tables are read. Each is settled by the first files that show it, and stays with the job."""

    date_order: str | None = None
    """For dates that could be read in another: dmy, mdy or ymd."""
    dim: str | None = None
    """The name of the sample dimension."""
    counters: list[str] = field(default_factory=list)
    """The columns that only count the rows."""
    keys: dict[str, str | None] = field(default_factory=dict)
    """The columns that name a long table's sensors, each with any value that is usual and so goes unsaid."""
    value: str | None = None
    """The column of a long table whose features are named by their sensor alone."""
    step: int = 0
    shift: int = 0
    """In microseconds: a reading's time plus `shift` is rounded down to a `step`, if there is one."""


@dataclass(frozen=True)
class Request:
    """What an adapter is asked to open in a file."""

    var: str | None = None
    """Several names have commas between them."""
    sample_dims: tuple[str, ...] = ()
    is_part: bool = False
    """Whether the file is joined to others."""
    is_verbatim: bool = False
    """For a copy of the input: no value is rounded, and bounds and grid mappings are among the coordinates."""
    conventions: Conventions = field(default_factory=Conventions)
    """Filled in as the input's tables are opened."""
    known_features: frozenset[str] = frozenset()
    seen_columns: dict[str, None] = field(default_factory=dict)
    """Those of all tables so far, if `var` chooses among them."""
    room: int = 0
    """The memory in which the files of a folder may be opened side by side, to count them."""
    known: Part | None = None
    """What counting this very file gave before."""
    indexes: dict[Any, Any] = field(default_factory=dict)
    """Where an adapter may keep a costly index of a file, for when the input opens that file again."""
    scratch: ExitStack = field(default_factory=ExitStack)
    """What those indexes hold open, until the whole input is done with."""


@dataclass
class Chunking:
    """How the values are stored, which decides what is cheap to read."""

    samples: int = 1
    """How many samples are stored together, so that reading one of them decodes them all."""
    features: int | None = None
    """How many neighbouring features are stored together, where a range of them can be read alone."""
    nonzeros: int = 0
    """Where `read_sparse` takes no longer than its values do: those in a sample, on average, and at least 1."""
    needs_restaging: bool = False
    """Whether the samples of one chunk are too many to keep, so that each small read decodes them."""


@dataclass
class Status:
    """What opening the input found out about its files."""

    parts: tuple[Part, ...] = ()
    """The files of a folder or glob, in the order in which they are joined. A lone video or text table lists itself."""
    notes: tuple[str, ...] = ()
    """What the user should be told, one line each: a damaged file, or rows that are not written yet."""
    alerts: tuple[str, ...] = ()
    """What is wrong in the input and was set aside, one line each: a file, or cells that are no numbers."""
    memo: Any = None
    """What to keep as the `memo` of a single file's `Part`."""
    members: dict[str, Any] | None = None
    conventions: Conventions = field(default_factory=Conventions)
    """As they stand after this input."""
    roles: dict[str, str] = field(default_factory=dict)
    """Of a table, in words: the columns that are its Time, its Labels and its Features, and any that are Left out."""
    unsettled: int = 0
    """How many of the last samples are either real or not written yet, with no way to tell."""
    modified: float | None = None
    """When a text table whose last line is unsettled was written, as a Unix time."""
    stamp: int | None = None
    """A digest of a lone file's size, time and ETag."""
    names: int | None = None
    """A digest of the names of the input's own features, where the layout has others."""
    absent: tuple[str, ...] = ()
    """The features of the layout that the input, or its last file, lacks."""
    seconds: float | None = None
    """How long a single video lasts."""
    is_damaged: bool = False
    """Whether a single file ends early or has parts that cannot be decoded."""


class _Shorthand(Generic[T]):
    """An attribute of a source that stands for a field of its `chunking` or its `status`."""

    def __init__(self, group: str, name: str) -> None:
        self._group, self._name = group, name

    def __get__(self, source: Source, owner: type | None = None) -> T:
        return self if source is None else getattr(getattr(source, self._group), self._name)

    def __set__(self, source: Source, value: T) -> None:
        setattr(getattr(source, self._group), self._name, value)


class Source(ABC):
    """An input, read lazily as a matrix with one sample in each row.

    Several threads may read a source at once. Any range may be asked for, and going forwards is cheapest.
    """

    layout: Layout
    identity: str
    """The absolute path or URL, without credentials, and the variable. Empty for an object in memory."""
    variable: str | None = None
    """The variables that are read, with commas between them, where the format names its variables."""
    overhead_bytes: int = 0
    """The most memory that `read` holds besides its result: decoders, caches and chunks in flight."""
    resources: ExitStack | None = None
    """The open files that `close` closes."""
    scratch: ExitStack | None = None
    """That of its `Request`, if it is a whole input."""

    chunk_samples = _Shorthand[int]("chunking", "samples")
    chunk_features = _Shorthand[int | None]("chunking", "features")
    nonzeros = _Shorthand[int]("chunking", "nonzeros")
    needs_restaging = _Shorthand[bool]("chunking", "needs_restaging")
    parts = _Shorthand[tuple[Part, ...]]("status", "parts")
    notes = _Shorthand[tuple[str, ...]]("status", "notes")
    alerts = _Shorthand[tuple[str, ...]]("status", "alerts")
    unsettled = _Shorthand[int]("status", "unsettled")
    memo = _Shorthand[Any]("status", "memo")
    seconds = _Shorthand[float | None]("status", "seconds")
    is_damaged = _Shorthand[bool]("status", "is_damaged")

    @cached_property
    def chunking(self) -> Chunking:
        return Chunking()

    @cached_property
    def status(self) -> Status:
        return Status()

    @abstractmethod
    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        """Samples `start:stop` as a C-contiguous matrix of `layout.dtype`, with NaN for each gap."""

    def read_rows(self, indices: Indices) -> np.ndarray:
        """The samples at `indices`, as `read` gives them. Increasing indices are the cheapest."""
        rows = np.asarray(indices, dtype=np.int64)
        out = np.empty((len(rows), self.layout.n_features), self.layout.dtype)
        for run in runs(rows - np.arange(len(rows))):
            out[run] = self.read(int(rows[run.start]), int(rows[run.stop - 1]) + 1)
        return out

    def read_sparse(self, start: int, stop: int) -> csr_array:
        """What `read` gives, as CSR with each entry once and in order."""
        step = max(_DENSE_VALUES // self.layout.n_features, 1)
        return stacked([csr_array(self.read(at, min(at + step, stop))) for at in range(start, stop, step)])

    def read_sparse_rows(self, indices: Indices) -> csr_array:
        rows = np.asarray(indices, dtype=np.int64)
        spans = (rows[run] for run in runs(rows - np.arange(len(rows))))
        return stacked([self.read_sparse(int(each[0]), int(each[-1]) + 1) for each in spans])

    def stamps(self) -> np.ndarray | None:
        """Rows of a first step, an end, and a number that changes when those steps are written. None if unknown."""
        return None if self.status.stamp is None else np.array([[0, ALL_STEPS, self.status.stamp]])

    def shrink(self) -> None:  # noqa: B027 - most sources have nothing to give up
        """Trade speed for memory. This may lower `overhead_bytes` and set `needs_restaging`."""

    def spread(self, n_bytes: int) -> None:  # noqa: B027 - most sources have no use for more
        """Trade up to this much more memory for more cores. It changes only `overhead_bytes` and `reads_at_once`."""

    def reads_at_once(self, batch: int) -> bool:
        """Whether consecutive ranges of this size may be read side by side, and not only one after another."""
        return not batch % self.chunk_samples

    def conform(self, layout: Layout) -> None:  # noqa: B027 - most sources have just one layout
        """Give the features of `layout`, if the format can be converted to them as a clip can be scaled."""

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        """The coordinates that run along `layout.sample_dim`, for steps `start:stop` of that dimension."""
        return {}

    def close(self) -> None:
        """Release files and decoders."""
        if self.resources is not None:
            self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.scratch or ExitStack():
            self.close()

    def _allocate(self, start: int, stop: int, features: slice) -> tuple[np.ndarray, slice]:
        """An empty result for `read`, and `features` with both of its ends spelled out."""
        first, last, step = features.indices(self.layout.n_features)
        if not 0 <= start <= stop <= self.layout.n_samples or step != 1 or first > last:
            raise IndexError(f"samples {start}:{stop}, features {features} are not a block of the input")
        return self._recycler.empty((stop - start, last - first), self.layout.dtype), slice(first, last)

    @cached_property
    def _recycler(self) -> Recycler:
        return Recycler()


class Wrapper(Source):
    """A source that rearranges another, and shares that one's chunking and status."""

    def __init__(self, source: Source) -> None:
        self.source, self.chunking, self.status = source, source.chunking, source.status
        self.layout, self.identity, self.variable = source.layout, source.identity, source.variable
        self.overhead_bytes = source.overhead_bytes

    def shrink(self) -> None:
        self.source.shrink()
        self.overhead_bytes, self.needs_restaging = self.source.overhead_bytes, self.source.needs_restaging

    def spread(self, n_bytes: int) -> None:
        self.source.spread(n_bytes)
        self.overhead_bytes = self.source.overhead_bytes

    def reads_at_once(self, batch: int) -> bool:
        return self.source.reads_at_once(batch)


def runs(labels: np.ndarray) -> list[slice]:
    """The stretches over which `labels` stays the same."""
    edges = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]
    return [slice(a, b) for a, b in itertools.pairwise(edges) if a < b]

"""Each option, declared once for the command line, the Python functions, the flows and job files."""

from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Self

from ormf.errors import OrmfError


def option(default: Any, help: str, metavar: str | tuple[str, ...] | None = None) -> Any:
    """The field's type decides how it is typed on the command line: a bool is a flag, and a
    `tuple[str, ...]` may be repeated."""
    return field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class NoOptions:
    def __post_init__(self) -> None:
        """An option that may be repeated also takes one value, or none."""
        for name in self.repeatable():
            given = getattr(self, name)
            several = () if given is None else given if isinstance(given, list | tuple) else [given]
            object.__setattr__(self, name, tuple(map(str, several)))

    @classmethod
    def repeatable(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.default == ()]

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        known = [each.name for each in fields(cls)]
        for name in given.keys() - set(known):
            similar = get_close_matches(name, known, 1) or known
            raise OrmfError(f"There is no option {name!r}; did you mean {' or '.join(similar) or 'none'}?")
        return cls(**given)


@dataclass(frozen=True)
class VerifyOptions(NoOptions):
    input: str | None = option(
        None, "compare with this input (default: the one that the result names)", "PATH"
    )


@dataclass(frozen=True)
class MarkOptions(NoOptions):
    from_: str | None = option(None, "the first time of the period, such as 2025-03-07T08:00", "TIME")
    to: str | None = option(None, "its last time; a date stands for the whole day", "TIME")
    feature: tuple[str, ...] = option((), "only this feature; may be repeated (default: all)", "NAME")


@dataclass(frozen=True)
class Options(NoOptions):
    """What every job takes."""

    memory: str | None = option(
        None, "most memory to use, such as 2GB (default: half of what there is)", "SIZE"
    )
    dry_run: bool = option(False, "print the plan and stop")


@dataclass(frozen=True)
class LearningOptions(Options):
    rank: int | None = option(None, "number of atoms (default: chosen for you)", "N")
    seed: int = option(0, "seed of every random choice (default: 0)", "N")


@dataclass(frozen=True)
class StoreOptions(Options):
    """For jobs that read samples and write a result store."""

    var: tuple[str, ...] = option(
        (), "the variable, or the column of a table, to read; may be repeated", "NAME"
    )
    sample_dim: tuple[str, ...] = option(
        (),
        "the dimension that runs over samples; may be repeated (default: time, else the first)",
        "NAME|AXIS",
    )
    date_order: str | None = option(
        None, "how to read a table's dates that do not show it, such as 01/02/2024", "dmy|mdy|ymd"
    )
    overwrite: bool = option(False, "discard the result that is there and start over")
    reencode: bool = option(False, "encode all samples again under the latest dictionary")
    live: bool = option(False, "the input is being written: leave last rows that may be unfinished for later")
    cluster: str | None = option(None, "run on the dask scheduler at this address", "ADDRESS")
    device: str = option("cpu", "where to compute (default: cpu)", "cpu|cuda")


@dataclass(frozen=True)
class FactorizeOptions(StoreOptions, LearningOptions):
    noise: str = option(
        "auto", "the noise model: poisson is for counts (default: auto)", "auto|gaussian|poisson"
    )
    nonneg: bool = option(False, "keep atoms and codes non-negative")
    tensor: bool = option(False, "make each atom an outer product over the feature dimensions (CP, PARAFAC)")
    half_life: float | None = option(None, "follow drifting data: samples after which one counts half", "N")
    sparsity: float | None = option(None, "make codes sparse, with this penalty in noise levels (try 1)", "X")
    exact: tuple[float, float] | None = option(
        None, "run the published algorithm with these penalties on codes and outliers", ("L1", "L2")
    )


@dataclass(frozen=True)
class SeparateOptions(StoreOptions, LearningOptions):
    absorb_after: int | None = option(
        None, "frames after which something that has stopped becomes background (default: 3000)", "N"
    )
    roi: str | None = option(
        None, "look only here: X,Y,WIDTH,HEIGHT, or an image that is black elsewhere", "AREA"
    )
    keep: str = option(
        "all",
        "what to store: masks leaves out the outliers and keeps a small background (default: all)",
        "all|masks",
    )

"""Whether two files that share some times are one series, or two sites with no label to show it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from ormf.pipeline.changes.rows import Listing, Rows, digest, is_first
from ormf.pipeline.sources import Part
from ormf.pipeline.sources.times import DAY, is_repeated_somewhere
from ormf.pipeline.store.ledger import NOWHERE

DRAFT = r"prelim(inary)?|provisional|draft"
_VERSION = (
    rf"(?<![a-z])({DRAFT}|v\d+|rev(ised|ision)?\d*|final|corr(ected)?|fixed|updated?|reprocessed)(?![a-z])"
)
_EDGE = 0.1  # of a file's span of time
_FEWEST_ALIKE = 3  # different rows. Two sites may well agree in fewer, as in their zeros


@lru_cache(4096)
def _without(pattern: str, name: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(pattern, "", name.lower())).strip()


def kinship(one: Part, other: Part) -> tuple[bool, bool]:
    """Whether the names are those of two versions, as d2 and d2_v2 are, whereas v1 and v2 may be two valves.
    And whether they are one export of two days, or numbered files that overlap only at their edges."""
    marks, digits, days = (_without(p, one.name) == _without(p, other.name) for p in (_VERSION, r"\d", DAY))
    (a, b), (c, d) = ((part.first_time or 0, part.last_time or 0) for part in (one, other))
    is_next = days or min(b, d) - max(a, c) < _EDGE * min(b - a, d - c)
    return marks and not digits, digits and is_next and not (one.members or other.members)


class Relations(NamedTuple):
    """What each of some known rows is to a file."""

    is_same: np.ndarray
    """Whether it is of the same series."""
    is_version: np.ndarray
    """Whether its file is named as another version."""
    may_be_relabelled: np.ndarray
    is_parallel: np.ndarray
    """Whether another file still has it, with other values for the same key and labels."""


def relations(mine: Rows, near: Rows, is_let_go: np.ndarray, listing: Listing, is_wary: bool) -> Relations:
    """`near` are the known rows that have keys of `mine`, and some are let go by their files.

    A file is of the same series if most of the rows in common are equal, if its name says so, or, unless one
    `is_wary`, if it has let those rows go."""
    traits, entries, file = listing.traits, listing.entries, int(mine.file[0])
    files, group = np.unique(near.file, return_inverse=True)
    kin = [
        (False, False) if n in (file, NOWHERE) else kinship(entries[file].part, entries[n].part)
        for n in files
    ]
    (is_version, is_next), is_own = np.array(kin, bool).reshape(-1, 2)[group].T, near.file == file

    def count(mask: np.ndarray) -> np.ndarray:
        return np.bincount(group, mask)[group]

    def shares(*names: str) -> np.ndarray:
        theirs, own = (digest(rows.key, *(getattr(rows, name) for name in names)) for rows in (near, mine))
        return pd.Index(theirs).isin(own)

    def are_alike(is_equal: np.ndarray, differs: np.ndarray) -> np.ndarray:
        n_equal = count(is_equal & is_first(digest(group, near.checksum, is_equal)))
        fewest = np.where(is_wary & near.is_there, _FEWEST_ALIKE, 1)
        return n_equal + is_own * entries[file].steps.size >= np.maximum(count(differs), fewest)

    is_equal, has_values = shares("labels", "checksum"), shares("checksum")
    differs = shares("labels") & ~is_equal
    is_alike, hours = are_alike(is_equal, differs), np.unique(near.key[differs] // 3600)
    is_same = is_version | (is_next & traits.has_dates) | (is_own & traits.trusts_keys)
    is_same |= (2 * count(differs & is_let_go) >= count(differs)) & (not is_wary)
    if (
        traits.has_dates
        and len(hours) == 1
        and hours[0] % 24 in (1, 2, 3)
        and is_repeated_somewhere(hours[0])
    ):
        is_same, differs = is_same & ~differs, differs & False  # the clocks may have gone back
    may_be_relabelled = is_version | (is_let_go & are_alike(has_values, ~has_values))
    return Relations(is_same | is_alike, is_version, may_be_relabelled, differs & ~is_own & ~is_let_go)

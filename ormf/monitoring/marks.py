"""What overrules the evidence: an operator's word, and incidents that have become usual by coming again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import issparse

from ormf.batches import with_values
from ormf.kernels.reference import Array
from ormf.learner.time.series import DAY
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.signs import DISAGREES, DRIFTS, JUMPS, N_SIGNS

BAD, FINE = 1, -1
_LENIENCE = 1.5  # times the size of an incident that is tolerated
_HABIT = 5  # like incidents in the history
_PUNCTUAL = DAY / 12


@dataclass(frozen=True)
class Mark:
    """A period was `BAD`, and is never learned, or it was `FINE`. A later mark overrules an earlier one."""

    verdict: int
    start: float
    end: float
    """Both are included, and are in the units of `Series.times`."""
    channels: tuple[int, ...] = ()
    """An empty one stands for all."""


def verdicts(marks: Sequence[Mark], starts: np.ndarray, ends: np.ndarray, width: int) -> np.ndarray:
    """Return the verdict on each channel in each of some periods, as (periods, channels). It is 0 without a mark."""
    found = np.zeros((len(starts), width), np.int8)
    for mark in marks:
        channels = [each for each in mark.channels if each < width] if mark.channels else range(width)
        found[np.ix_((mark.start <= ends) & (starts <= mark.end), np.array(channels, int))] = mark.verdict
    return found


def without_bad(rows: Array, times: np.ndarray, marks: Sequence[Mark]) -> Array:
    """Return (rows, channels) with gaps for what is bad. Sparse rows have no gaps, and lose all their values."""
    if not (marks := [each for each in marks if ((each.start <= times) & (times <= each.end)).any()]):
        return rows
    if issparse(rows):
        is_bad = verdicts([replace(each, channels=()) for each in marks], times, times, 1)[:, 0] == BAD
        kept = with_values(rows, rows.data * np.repeat(~is_bad, np.diff(rows.indptr))).copy()
        kept.eliminate_zeros()
        return kept
    return np.where(verdicts(marks, times, times, rows.shape[1]) == BAD, np.float32(np.nan), rows)


def verdict_on(incident: Incident, marks: Sequence[Mark], width: int) -> np.ndarray:
    """Return that on each of an incident's findings."""
    (given,) = verdicts(marks, np.array([incident.start]), np.array([incident.end]), width)
    return np.asarray(given[[each.channel for each in incident.findings]])


def verdict_on_chief(incident: Incident, marks: Sequence[Mark]) -> int:
    """Return that on an incident's chief finding. Missing rows have only that on all channels."""
    channel = incident.findings[0].channel if incident.findings else None
    return next(
        (
            mark.verdict
            for mark in reversed(marks)
            if mark.start <= incident.end
            and incident.start <= mark.end
            and channel in (mark.channels or [channel])
        ),
        0,
    )


def tolerated(incidents: Sequence[Incident], marks: Sequence[Mark], width: int) -> np.ndarray:
    """Return the sizes that are no evidence where a value is too high, and too low, as (2, signs, channels)."""
    found = np.zeros((2, N_SIGNS, width))
    for incident in incidents:
        is_habit = incident.status == Status.RECURRING
        if is_habit or (marks and incident.status != Status.ADOPTED):
            given = verdict_on(incident, marks, width)
            for place in np.flatnonzero((given == FINE) | (is_habit & (given != BAD))):
                channel, reach = incident.findings[place].channel, incident.findings[place].reach
                signs = slice(N_SIGNS if given[place] else JUMPS)  # jumps become usual by themselves
                found[:, signs, channel] = np.maximum(found[..., channel], np.reshape(reach, (2, -1)))[
                    :, signs
                ]
    found[:, JUMPS] = found[:, JUMPS].max(axis=0)  # what jumps up also comes down
    found[:, DRIFTS] = found[:, DISAGREES]
    return _LENIENCE * found


def recurs(incident: Incident, earlier: Sequence[Incident], marks: Sequence[Mark], width: int) -> bool:
    """Tell whether its like came at the same time a week before, or has often come. One that is bad never does."""
    if (
        not incident.findings
        or incident.findings[0].sign == JUMPS
        or BAD in verdict_on(incident, marks, width)
    ):
        return False
    alike = [
        each for each in earlier if _is_like(each, incident) and BAD not in verdict_on(each, marks, width)
    ]
    return len(alike) + 1 >= _HABIT or any(
        max(abs(incident.start - each.start - 7 * DAY), abs(incident.end - each.end - 7 * DAY)) < _PUNCTUAL
        for each in alike
    )


def _is_like(earlier: Incident, later: Incident) -> bool:
    """The later one's chief channel was off in the same way, and by half as much or more."""
    chief = later.findings[0]
    side = chief.sign + N_SIGNS * (chief.deviation < 0)
    return any(
        (each.channel, each.sign) == (chief.channel, chief.sign) and each.reach[side] > chief.reach[side] / 2
        for each in earlier.findings
    )

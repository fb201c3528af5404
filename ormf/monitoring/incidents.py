"""What the detector finds."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    OPEN = "open"
    ENDED = "ended"
    ADOPTED = "adopted"
    """It has lasted, and is the new normal."""
    RETURNED = "returned"
    """It was adopted, and then the earlier normal came back."""
    RECURRING = "recurring"
    """It has ended, but its like has come so often that it is usual now."""


@dataclass(frozen=True)
class Finding:
    """What one channel did in an incident, at its worst."""

    channel: int
    sign: int
    value: float | None
    """None for a gap."""
    deviation: float
    """From the sign's expectation."""
    levels: float | None
    """The deviation over the channel's usual one. None if the channel had never moved, or stands still."""
    reach: tuple[float, ...] = ()
    """The largest size of each sign while the value was too high, and then while it was too low."""


@dataclass(frozen=True)
class Incident:
    number: int
    """Counted from 0, in the order of opening."""
    status: Status
    first: int
    worst: int
    last: int
    """Numbers of rows in the stream."""
    start: float
    end: float
    """The times of the first and the last row."""
    severity: float
    """The most evidence that a row had, over what opens an incident."""
    findings: tuple[Finding, ...] = ()
    """The chief one first. With none, the incident is that rows are missing between the first and the last."""
    n_channels: int = 0
    """That have a finding. Of very many, not all are kept."""

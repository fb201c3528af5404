"""What the start of a learner finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class FirstFit:
    model: Any
    summaries: Any
    """Both are of the likelihood's own types."""
    rows: np.ndarray
    """The samples that are in the summaries."""
    loss: float
    """The mean loss of an entry."""
    evidence: np.ndarray
    """The strength of each atom and of the next few directions, of which noise alone reaches 1."""
    held_out: np.ndarray = field(default_factory=lambda: np.full(3, np.nan))
    """See `holdout.errors`."""

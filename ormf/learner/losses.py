"""The robust loss of a residual, which is in noise levels."""

from __future__ import annotations

import math
from dataclasses import dataclass

CUTOFF = 4.0
"""A residual past this many noise levels is an outlier. Gaussian noise gets there 6 times in 100,000."""


@dataclass(frozen=True)
class RobustLoss:
    """Hampel's: squared up to `core`, then with constant influence, which falls to 0 at `tail` cores."""

    core: float = 2.5
    tail: float = 2.5
    breakdown: float = 0.6
    """A sample with more than this share of outliers is taken to be noisy as a whole."""
    cutoff: float = CUTOFF
    learns_noise: bool = True
    """Whether the noise levels are estimated. If not, they stay 1."""

    @classmethod
    def huber(cls, core: float, cutoff: float) -> RobustLoss:
        """The published loss, which is what is left once the outliers have been solved for."""
        return cls(core, 1e30, math.inf, cutoff, learns_noise=False)

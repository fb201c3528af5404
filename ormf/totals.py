"""Sums over encoded entries, from which a result's figures come."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Totals:
    observed: float = 0.0
    """The number of entries that are no gaps."""
    outliers: float = 0.0
    infinite: float = 0.0
    residual: float = 0.0
    """The sum of squared residuals, outliers aside."""
    variation: float = 0.0
    """The sum of the same entries' squared distances from their features' means."""
    outlier_mass: float = 0.0
    """The sum of the absolute outliers."""
    mass: float = 0.0
    """The sum of the absolute values."""

    def __add__(self, other: Totals) -> Totals:
        return Totals(*(float(a + b) for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def outlier_share(self) -> float:
        return self.outliers / max(self.observed, 1)

    @property
    def explained(self) -> float | None:
        """The share of the variance about the mean that the low-rank part accounts for, outliers aside."""
        return max(1 - self.residual / self.variation, 0.0) if self.variation else None

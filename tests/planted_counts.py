"""Counts with a known answer."""

from dataclasses import dataclass

import numpy as np
from planted import Planted


@dataclass
class PlantedCounts(Planted):
    codes: np.ndarray


def plant_counts(
    n, d, rank, depth=60, spread=0.5, evenness=0.1, mixing=0.3, dispersion=1, bursts=0.0, gaps=0.0, seed=0
):
    """Topics that sum to 1, in samples whose totals are log-normal about `depth`."""
    rng = np.random.default_rng(seed)
    atoms = rng.dirichlet(np.full(d, evenness), rank)
    codes = rng.dirichlet(np.full(rank, mixing), n) * depth * rng.lognormal(0, spread, (n, 1))
    clean = codes @ atoms
    rates = rng.gamma(clean / (dispersion - 1), dispersion - 1) if dispersion > 1 else clean
    is_burst, is_gap = (rng.random((n, d)) < share for share in (bursts, gaps))
    data = rng.poisson(rates) + is_burst * np.round(rng.uniform(20, 200, (n, d)) * np.sqrt(1 + clean))
    return PlantedCounts(
        np.where(is_gap, np.nan, data).astype(np.float32), clean, atoms, is_burst & ~is_gap, codes
    )

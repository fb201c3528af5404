"""What may be said about a factorization. Whatever is left out comes from the data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from ormf.errors import OrmfError

_OVERCOMPLETE_SPARSITY = 1.5
_FEW_ATOMS = 128  # so few are quick to learn, however small a first run is


class NoiseModel(NamedTuple):
    """What must be known of a likelihood where it cannot be imported: in the settings, and in a store."""

    is_for_counts: bool = False
    """Whether atoms are distributions over the features and codes are counts, which no other constraint suits."""
    description: str = ""
    """For a summary, which does not mention the usual one."""


NOISE_MODELS = {
    "auto": NoiseModel(),
    "gaussian": NoiseModel(),
    "poisson": NoiseModel(is_for_counts=True, description="Poisson, as for counts"),
}


@dataclass(frozen=True)
class LearnerSettings:
    rank: int | None = None
    nonneg: bool = False
    sparsity: float | None = None
    """The L1 penalty on codes, in noise levels. By default none, unless atoms outnumber features."""
    exact: tuple[float, float] | None = None
    """(λ1, λ2): run the published algorithm with these penalties. λ2 may be infinite."""
    half_life: float | None = None
    """Samples after which a sample counts half. By default nothing is forgotten."""
    seed: int = 0
    noise: str = "auto"
    """Or gaussian, or poisson. A learner's own settings have the one that it chose."""
    tensor: tuple[int, ...] | None = None
    """The shape of the features, if each atom is to be an outer product over it."""

    def __post_init__(self) -> None:
        if self.rank is not None and not (isinstance(self.rank, Integral) and self.rank >= 1):
            raise OrmfError(f"The rank must be a whole number from 1, not {self.rank}; or leave it out.")
        if self.sparsity is not None and not 0 <= self.sparsity < math.inf:
            raise OrmfError(f"The sparsity must be 0 or more, not {self.sparsity}; 1 is a good start.")
        if self.half_life is not None and not self.half_life > 0:
            raise OrmfError(f"The half-life must be a positive number of samples, not {self.half_life}.")
        if not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise OrmfError(f"The seed must be a whole number from 0, not {self.seed}.")
        if self.noise not in NOISE_MODELS:
            raise OrmfError(f"The noise must be auto, gaussian or poisson, not {self.noise!r}.")
        if NOISE_MODELS[self.noise].is_for_counts and not self.allows_poisson:
            raise OrmfError("Poisson noise cannot be combined with exact, sparsity or tensor; give only one.")
        if self.tensor and (self.exact or self.sparsity):
            raise OrmfError("A tensor cannot be combined with exact or sparsity; give one or the other.")
        if self.exact is None:
            return
        if len(self.exact) != 2 or not (0 <= self.exact[0] < math.inf and self.exact[1] > 0):
            raise OrmfError(f"The exact algorithm needs two penalties, λ1 ≥ 0 and λ2 > 0, not {self.exact}.")
        if self.sparsity is not None or self.half_life is not None:
            raise OrmfError(
                "The exact algorithm has no sparsity or half-life setting; give one or the other."
            )

    @property
    def allows_poisson(self) -> bool:
        return not (self.exact or self.sparsity or self.tensor)

    def check_size(self, n_samples: int, n_features: int) -> None:
        """Atoms may outnumber the features, but each then needs samples of its own."""
        if self.rank and self.rank > max(n_features, n_samples, _FEW_ATOMS):
            raise OrmfError(
                f"A rank of {self.rank:,} is more than the {n_samples:,} samples and {n_features:,} features "
                "can support; give a lower one, or leave it out."
            )

    def sparsity_for(self, n_features: int) -> float:
        if self.sparsity is not None or NOISE_MODELS[self.noise].is_for_counts:
            return self.sparsity or 0.0
        # In very few features, what the full penalty leaves over would pass for ever more noise.
        usual = min(_OVERCOMPLETE_SPARSITY, math.sqrt(n_features) / 3)
        return usual if (self.rank or 0) > n_features and not self.tensor else 0.0

    def in_ball(self, n_features: int) -> bool:
        """Whether atoms are held in the unit ball, without which an L1 penalty on codes means nothing."""
        return bool(self.exact or self.sparsity_for(n_features))

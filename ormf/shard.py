"""A range of features: its share of the dictionary and of the current minibatch.

The learner sees features only through shards, and sends and receives only arrays whose size does not depend
on the number of features. In one process there is one shard; on a cluster each worker keeps one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from ormf.device import Device
from ormf.kernels.reference import Array

T = TypeVar("T")


class Shard:
    """Attributes with a value for each feature live on the device; arguments and results do not."""

    STATE = ("atoms", "slack", "noise", "floor", "metric", "presence", "count")

    atoms: Array
    """W, as (rank, features)."""
    slack: Array
    """B − A W, which float32 holds far better than B. Without constraints it is zero, and has no rows."""
    noise: Array
    floor: Array
    """The least that `noise` may be."""
    metric: Array
    """The weight of each feature in the codes."""
    presence: Array
    """The share of the summaries in which each feature was present and not an outlier."""
    count: Array

    # What one step leaves for the next to pick up.
    batch: Array
    newcomers: Array
    proposal: Array
    outliers: Array

    def __init__(self, features: slice, device: Device | None = None) -> None:
        self.features = features
        self.device = device or Device()

    def load(self, batch: Array) -> None:
        self.batch = self.device.put(batch)

    def unload(self) -> None:
        self.batch = self.outliers = None

    def n_samples(self) -> int:
        return int(self.batch.shape[0])

    def fetch(self, name: str) -> np.ndarray:
        return self.device.get(getattr(self, name))

    def state(self) -> dict[str, np.ndarray]:
        return {name: self.fetch(name) for name in self.STATE}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        for name, values in state.items():
            setattr(self, name, self.device.floats(values))

    def geometry(self) -> tuple[np.ndarray, np.ndarray, int, float]:
        """The atoms' Gram matrix and fourth powers, the features that count, and their summed noise²."""
        xp, get = self.device.xp, self.device.get
        rank, n_features = self.atoms.shape
        gram, fourth = np.zeros((rank, rank)), np.zeros(rank)
        step = max(1, 2**17 // rank)  # float64 copies of this many features stay in the cache
        for start in range(0, n_features, step):
            block = slice(start, min(start + step, n_features))
            weighted = xp.astype(self.atoms[:, block] * xp.sqrt(self.metric[block]), xp.float64)
            squares = weighted * weighted
            gram += get(weighted @ weighted.T)
            fourth += get(xp.vecdot(squares, squares))
        levels = xp.astype(self.noise * xp.sqrt(self.metric), xp.float64)
        return gram, fourth, int(xp.count_nonzero(self.metric)), float(xp.vecdot(levels, levels))

    def _over_rows(
        self,
        kernel: Callable[..., T],
        rows: np.ndarray,
        codes: np.ndarray,
        clip: np.ndarray,
        reject: np.ndarray,
    ) -> T:
        put, floats = self.device.put, self.device.floats
        return kernel(
            self.batch,
            put(rows),
            floats(codes),
            self.atoms,
            self.noise,
            self.metric,
            floats(clip),
            floats(reject),
        )

    def sweep(self, *arguments: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(self.device.get, self._over_rows(self.device.kernels.sweep, *arguments)))

    def curvature(self, *arguments: np.ndarray) -> np.ndarray:
        return self.device.get(self._over_rows(self.device.kernels.curvature, *arguments))

    def split(self, codes: np.ndarray, cutoff: float, unit: float) -> np.ndarray:
        """Keep the minibatch's outliers in `outliers`, and return the sums of `kernels.reference.split`."""
        device = self.device
        outliers, sums = device.kernels.split(
            self.batch, device.floats(codes), self.atoms, self.noise, cutoff, unit
        )
        self.outliers = device.get(outliers)
        return device.get(sums)

    def squared_norms(self) -> np.ndarray:
        xp = self.device.xp
        rows = (xp.astype(self.atoms[k, :], xp.float64) for k in range(self.atoms.shape[0]))
        return np.array([float(xp.vecdot(row, row)) for row in rows])

    def rescale(self, factors: np.ndarray) -> None:
        """Multiply each atom by a factor by which its codes are divided."""
        self.atoms = self.atoms * self.device.floats(factors[:, None])
        if self.slack.shape[0]:
            self.slack = self.slack / self.device.floats(factors[:, None])


class Shards(Protocol):
    """All the shards of one learner, in the order of their features."""

    def map(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """`function(shard, *arguments)` for each shard."""
        ...


class OneShard:
    """All features in this process."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def map(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return [function(self.shard, *arguments)]


def total(shards: Shards, function: Callable[..., Any], *arguments: Any) -> Any:
    """The sum of the shards' partial sums, term by term where they return several."""
    first, *others = shards.map(function, *arguments)
    if isinstance(first, tuple):
        return tuple(sum(terms[1:], terms[0]) for terms in zip(first, *others, strict=True))
    return sum(others, first)

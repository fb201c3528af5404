"""Starting atoms from the loaded minibatch, however wide it is.

The pilot fit sees a bounded number of features. Each shard then fits its own features to the pilot's codes.
"""

from __future__ import annotations

import numpy as np

from ormf.pilot import PilotFit, Weighting
from ormf.regression import NoiseRules, column_blocks, fit_columns, row_medians, row_noise, with_gaps
from ormf.shard import Shard, Shards

PILOT_FEATURES = 1536
_PILOT_ENTRIES = 600_000


def pilot_size(n_features: int, rank: int | None) -> int:
    """How many samples a good start needs."""
    return max(int(np.clip(_PILOT_ENTRIES // n_features, 512, 4096)), 12 * (rank or 0))


def minibatch_size(n_features: int, rank: int, half_life: float | None = None) -> int:
    """Samples in a minibatch: enough to hide the cost of a step, few enough to stay in the cache."""
    size = int(np.clip(2**20 // max(n_features, rank * rank // 2), 32, 4096))
    # A dictionary that follows a drift has to move several times in one half-life.
    return min(size, max(32, int(half_life / 4))) if half_life else size


def pilot_rows(n_samples: int, count: int, seed: int) -> np.ndarray:
    """Samples from all over the input, so that its order does not matter, in runs that are cheap to read."""
    if n_samples <= count:
        return np.arange(n_samples)
    n_runs = min(count, 128)
    edges = np.linspace(0, n_samples, n_runs + 1).astype(int)
    length = min(count // n_runs, int(np.diff(edges).min()))
    starts = np.random.default_rng(seed).integers(edges[:-1], edges[1:] - length + 1)
    return (starts[:, None] + np.arange(length)).ravel()


def _columns(shard: Shard, which: slice | np.ndarray) -> np.ndarray:
    device = shard.device
    if isinstance(which, slice):
        return with_gaps(device.get(shard.batch[:, which]).T)
    return with_gaps(device.get(device.xp.take(shard.batch, device.put(which), axis=1)).T)


def _liveliness(shard: Shard) -> np.ndarray:
    """How much each feature varies. The root keeps a few outliers from deciding it."""
    scores = []
    for block in column_blocks(*shard.batch.shape):
        columns = _columns(shard, block)[:, :: 1 + shard.batch.shape[0] // 128]
        scores.append(np.nansum(np.sqrt(np.abs(np.diff(columns, axis=1, prepend=0)[:, -127:])), axis=1))
    return np.concatenate(scores)


def _own(shard: Shard, features: np.ndarray) -> np.ndarray:
    return (
        features[(features >= shard.features.start) & (features < shard.features.stop)] - shard.features.start
    )


def _take_batch(shard: Shard, features: np.ndarray) -> np.ndarray:
    return _columns(shard, _own(shard, features))


def _take_atoms(shard: Shard, features: np.ndarray) -> np.ndarray:
    return shard.fetch("atoms")[:, _own(shard, features)]


def choose_features(shards: Shards, n_features: int, rng: np.random.Generator) -> np.ndarray:
    """Features for the pilot: some of the liveliest, in case the signal is in few, and the rest at random."""
    if n_features <= PILOT_FEATURES:
        return np.arange(n_features)
    scores = np.concatenate(shards.map(_liveliness))
    liveliest = np.argsort(-scores, kind="stable")[: PILOT_FEATURES // 4]
    candidates = np.flatnonzero(scores > 0)
    drawn = rng.choice(candidates, min(len(candidates), PILOT_FEATURES - len(liveliest)), replace=False)
    return np.union1d(liveliest, drawn)


def gather_batch(shards: Shards, features: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.vstack(shards.map(_take_batch, features)).T)


def gather_atoms(shards: Shards, features: np.ndarray) -> np.ndarray:
    return np.hstack(shards.map(_take_atoms, features))


def fit_features(
    shard: Shard,
    which: slice | np.ndarray,
    codes: np.ndarray,
    looseness: np.ndarray,
    rules: NoiseRules,
    weighting: Weighting,
    nonneg: bool,
) -> dict[str, np.ndarray]:
    """The state of some features, from the loaded minibatch and its codes alone."""
    columns = _columns(shard, which)
    size, floor = rules.floors(columns)
    fit = fit_columns(columns, codes, looseness, floor, nonneg)
    # Until a feature has been seen more often than there are atoms, nothing in it can be called unusual.
    known = fit.count > codes.shape[1]
    noise = np.where(known, fit.noise, np.maximum(np.maximum(size, fit.noise), weighting.noise))
    return {
        "atoms": fit.atoms,
        "noise": noise,
        "floor": floor,
        "metric": weighting.metric(noise, size),
        "presence": fit.count / max(len(codes), 1),
        "count": fit.count,
    }


def _fit_all(shard: Shard, pilot: PilotFit, nonneg: bool) -> dict[str, np.ndarray]:
    rank, n_features = pilot.codes.shape[1], shard.batch.shape[1]
    state = {name: np.empty(n_features, np.float32) for name in Shard.STATE if name != "slack"}
    state["atoms"] = np.empty((rank, n_features), np.float32)
    for block in column_blocks(*shard.batch.shape):
        part = fit_features(shard, block, pilot.codes, pilot.looseness, pilot.rules, pilot.weighting, nonneg)
        for name, values in part.items():
            state[name][..., block] = values
    return state


def adopt_pilot(shard: Shard, pilot: PilotFit, nonneg: bool) -> None:
    state = _fit_all(shard, pilot, nonneg)
    shard.restore(state | {"slack": np.zeros_like(state["atoms"][: None if nonneg else 0])})


def replace_atoms(shard: Shard, pilot: PilotFit, nonneg: bool, slots: list[int], sources: list[int]) -> None:
    """Put atoms `sources` of a fit of the loaded minibatch in the place of atoms `slots`."""
    state = {name: shard.fetch(name).copy() for name in ("atoms", "slack")}
    state["atoms"][slots] = _fit_all(shard, pilot, nonneg)["atoms"][sources]
    if len(state["slack"]):
        state["slack"][slots] = 0
    shard.restore(state)


def _samples(shard: Shard, rows: np.ndarray, unit: float, nonneg: bool) -> np.ndarray:
    device = shard.device
    samples = np.nan_to_num(with_gaps(device.get(device.xp.take(shard.batch, device.put(rows), axis=0))))
    return (np.maximum(samples, 0) if nonneg else samples) / np.float32(unit)


def adopt_samples(
    shard: Shard, rows: np.ndarray, unit: float, nonneg: bool, rules: NoiseRules | None
) -> None:
    """Start from samples as atoms, as sparse coding does. Without `rules`, the noise level is 1 throughout."""
    atoms = _samples(shard, rows, unit, nonneg)
    ones = np.ones(atoms.shape[1])
    noise, floor = ones.copy(), ones.copy()
    for block in column_blocks(*shard.batch.shape) if rules else ():
        assert rules is not None
        columns = _columns(shard, block)
        floor[block] = np.maximum(rules.floors(columns)[1], 1e-4 * unit)
        noise[block] = np.maximum(row_noise(columns - row_medians(columns)[:, None]) / 2, floor[block])
    shard.restore(
        {"atoms": atoms, "slack": 0 * atoms, "noise": noise, "floor": floor}
        | {"metric": ones, "presence": ones, "count": np.inf * ones}
    )


def replace_with_samples(
    shard: Shard, slots: np.ndarray, rows: np.ndarray, unit: float, nonneg: bool
) -> None:
    state = {name: shard.fetch(name).copy() for name in ("atoms", "slack")}
    state["atoms"][slots], state["slack"][slots] = _samples(shard, rows, unit, nonneg), 0
    shard.restore(state)

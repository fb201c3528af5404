"""Starting atoms from the loaded minibatch, however wide it is.

The pilot fit sees a bounded number of features. Each shard then fits its own features to the pilot's codes.
"""

from __future__ import annotations

import numpy as np

from ormf.noise import Floors, NoiseRules, row_noise
from ormf.pilot import MAX_RANK, NOISELESS, PilotFit, Weighting
from ormf.regression import column_blocks, fit_columns, with_gaps
from ormf.settings import LearnerSettings
from ormf.shard import Shard, Shards

PILOT_FEATURES = 1536
_PILOT_ENTRIES = 600_000
_MOST_PILOT_ENTRIES = 2**26
_FLOOR_ROUNDS = 5


def pilot_size(settings: LearnerSettings, n_features: int) -> int:
    """How many samples a good start needs."""
    usual = int(np.clip(_PILOT_ENTRIES // n_features, 512, 1024 if settings.in_ball(n_features) else 4096))
    if settings.rank and not settings.in_ball(n_features):
        usual = max(usual // 2, 24 * settings.rank)  # finding the rank takes more than fitting it
    return max(min(usual, _MOST_PILOT_ENTRIES // n_features), 64, 12 * (settings.rank or 0))


def minibatch_size(settings: LearnerSettings, n_features: int) -> int:
    """Samples in a minibatch: enough to hide the cost of a step, few enough to stay in the cache."""
    rank, half_life = settings.rank or min(MAX_RANK, n_features), settings.half_life
    most = 256 if settings.in_ball(n_features) else 4096  # sparse coding needs many steps
    size = int(np.clip(2**21 // max(n_features, rank * rank), 32, most))
    # A dictionary that follows a drift has to move several times in one half-life.
    return min(size, max(32, int(half_life / 4))) if half_life else size


def pilot_rows(n_samples: int, count: int, seed: int) -> np.ndarray:
    """Samples from all over the input, so that its order does not matter, in runs that are cheap to read."""
    if n_samples <= count:
        return np.arange(n_samples)
    n_runs = count // max(count // 128, 1)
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
    floors = Floors(columns, rules)
    size, floor = floors.size, floors.given()
    fit = fit_columns(columns, codes, looseness, floor, nonneg)
    for _ in range(_FLOOR_ROUNDS):
        lower = floors.given((codes, fit.atoms))
        if not (lower < floor / 2).any():
            break
        floor = np.minimum(floor, lower)
        fit = fit_columns(columns, codes, looseness, floor, nonneg, fit)
    # Until a feature has been seen more often than there are atoms, nothing in it can be called unusual.
    known = fit.count > codes.shape[1]
    noise = np.where(known, fit.noise, np.maximum(np.maximum(size, fit.noise), weighting.noise))
    # A flag that is seldom set has no noise at all, and would outshout every other feature in the score.
    noiseless = (fit.noise <= NOISELESS * size) & (weighting.relative_noise > 1e-3)
    noise, floor = (
        np.where(noiseless, size * min(weighting.relative_noise, 0.05), each) for each in (noise, floor)
    )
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


def allow_for_leverage(shard: Shard, inverse_gram: np.ndarray) -> None:
    """A feature that largely decides a code has a small residual, until it is rejected and the code moves
    away. So its noise level is that of the residual which it would have if it were left out."""
    xp = shard.device.xp
    weighted = shard.atoms * xp.sqrt(shard.metric)
    leverage = xp.sum((shard.device.floats(inverse_gram) @ weighted) * weighted, axis=0)
    shard.noise = shard.noise / xp.clip(1 - leverage, 0.2, 1.0)
    shard.floor = xp.where(leverage > 0.15, shard.noise, shard.floor)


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
        floors = Floors(columns, rules)
        floor[block] = np.maximum(floors.given() / 2, 1e-4 * unit)
        noise[block] = np.maximum(row_noise(columns - floors.centre[:, None]) / 2, floor[block])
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

"""How many samples the learner takes at a time."""

from __future__ import annotations

import numpy as np
from scipy.sparse import issparse

from ormf.batches import values_per_sample
from ormf.kernels.reference import Array
from ormf.settings import LearnerSettings

MINIBATCH_ENTRIES = 2**21
_GLANCE = 256
BLOCK_ENTRIES = 2**19
"""How much of a minibatch is worked on at a time."""
THREAD_ENTRIES = 2**17
"""How much a thread takes of the few samples that the start and the calibration have."""
SPARSE_VALUES, _SPARSE_SAMPLES = 2**20, 2**15


def _sparse_samples(n_values: int, nonzeros: int) -> int:
    return int(np.clip(n_values // nonzeros, 32, _SPARSE_SAMPLES))


def minibatch_size(settings: LearnerSettings, n_features: int, nonzeros: int = 0) -> int:
    """Enough to hide the cost of an update. `nonzeros` are those in a sample, if it is learned as a sparse one."""
    most = 256 if settings.in_ball(n_features) else 8192  # sparse coding needs many steps
    size = int(np.clip(MINIBATCH_ENTRIES // n_features, 32, most))
    size = _sparse_samples(max(SPARSE_VALUES, 8 * n_features), nonzeros) if nonzeros else size
    # A dictionary that follows a drift has to move several times in one half-life.
    return min(size, max(32, int(settings.half_life / 4))) if settings.half_life else size


def pilot_size(settings: LearnerSettings, n_features: int, nonzeros: int = 0) -> int:
    """How many samples the start may draw on."""
    if nonzeros:
        return max(_sparse_samples(SPARSE_VALUES, nonzeros), 32 * (settings.rank or 16))
    usual = int(
        np.clip(MINIBATCH_ENTRIES // n_features, 1024, 1024 if settings.in_ball(n_features) else 4096)
    )
    return max(
        min(usual, 16 * MINIBATCH_ENTRIES // n_features), 64, 12 * min(settings.rank or 0, 4 * n_features)
    )


def glance_size(n_features: int, is_sparse: bool) -> int:
    """How many samples the noise model is chosen from."""
    return _GLANCE if is_sparse else int(np.clip(MINIBATCH_ENTRIES // n_features, 16, _GLANCE))


def held_like(rows: Array) -> int:
    """`held_size` for samples such as these."""
    return (
        _sparse_samples(SPARSE_VALUES, values_per_sample(rows))
        if issparse(rows)
        else held_size(rows.shape[1])
    )


def held_size(n_features: int) -> int:
    """How many samples that fit badly are held, to look for what they have in common."""
    return int(np.clip(MINIBATCH_ENTRIES // n_features, 32, 512))


def pilot_rows(n_samples: int, count: int, seed: int, chunk: int = 1) -> np.ndarray:
    """Samples from all over the input, so that its order does not matter, in runs that are cheap to read.

    `chunk` samples are decoded together."""
    if n_samples <= count:
        return np.arange(n_samples)
    n_runs = count // max(count // int(np.clip(n_samples // chunk // 8, 32, 128)), 1)
    edges = np.linspace(0, n_samples, n_runs + 1).astype(int)
    length = min(count // n_runs, int(np.diff(edges).min()))
    starts = np.random.default_rng(seed).integers(edges[:-1], edges[1:] - length + 1)
    return (starts[:, None] + np.arange(length)).ravel()


def row_blocks(shape: tuple[int, ...], entries: int = BLOCK_ENTRIES) -> list[slice]:
    """Even ranges of samples with about so many entries each. They do not depend on the number of threads."""
    n_samples, n_features = shape
    count = -(-n_samples // min(max(entries // n_features, 16), entries // 128))
    return [slice(n_samples * k // count, n_samples * (k + 1) // count) for k in range(count)]

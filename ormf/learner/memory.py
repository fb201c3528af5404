"""The most memory that the learner holds at once, in bytes. Tests hold these against measured peaks."""

from __future__ import annotations

from ormf.learner.sizes import BLOCK_ENTRIES
from ormf.learner.solvers import PAIR_ENTRIES
from ormf.learner.time.smoother import WINDOW_ENTRIES


def model_bytes(n_features: int, rank: int) -> int:
    """The model, the stored one, the summaries and the laws of the noise, and their copies during an update."""
    return 8 * n_features * (10 * rank + 70) + 8 * 30 * rank**2


def _block_bytes(n_samples: int, entries: int, rank: int, threads: int) -> int:
    """Coding makes about eight copies of a block, and matrices for the samples that need their own."""
    groups = min(max(threads, 1), 1 + n_samples * rank**2 // PAIR_ENTRIES)
    return 32 * entries + 4 * 4 * groups * min(PAIR_ENTRIES, entries * rank)


def step_bytes(n_samples: int, n_features: int, rank: int, threads: int) -> int:
    """To digest or to encode one minibatch."""
    block = min(n_samples * n_features, max(BLOCK_ENTRIES, 16 * n_features))
    blocks = -(-n_samples * n_features // block)
    coding = _block_bytes(n_samples, block, rank, threads if blocks == 1 else 1)
    return min(max(threads, 1), blocks) * coding + 8 * (blocks + 2) * n_features * (rank + 4)


def smoothing_bytes(n_samples: int, n_features: int) -> int:
    """To fill one minibatch's gaps along time: its fills and their errors, and one window of the smoother."""
    return 16 * n_samples * n_features + 100 * min(n_samples * n_features, WINDOW_ENTRIES)


def start_bytes(n_samples: int, n_features: int, rank: int, itemsize: int, threads: int) -> int:
    """With the pilot itself, its copy with entries set aside, and the rows that are picked from that."""
    part = min(n_samples, max(512, 40 * rank)) * min(n_features, max(1024, 32 * rank))
    fitted = max(2 * part, threads * 2 * min(n_samples * n_features, 2**19))
    pilot = n_samples * n_features * (itemsize + 2 * max(itemsize, 4))
    return pilot + _block_bytes(n_samples, fitted, rank, threads)


def sparse_bytes(n_samples: int, n_features: int, rank: int, nonzeros: int, is_start: bool = False) -> int:
    """To read sparse samples and to digest or encode them, with room for some to be deeper than the average.
    The start also holds twice as many directions as it needs, several times over."""
    directions = 6 * 8 * (n_samples + n_features) * 2 * rank * is_start
    return 120 * n_samples * nonzeros + 24 * n_samples * rank + 8 * 8 * n_features * (rank + 4) + directions

"""Whether a result is true to some of its input."""

from __future__ import annotations

import numpy as np

from ormf.pipeline.store.commit import Commit

_MOST_GREY_LEVELS = 8.0  # what format 1 promised of a video


def agrees(commit: Commit, steps: slice | np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each entry of these samples, whether low-rank part plus outliers is as near as the method promises."""
    values, details = values.astype(np.float64), commit.record.details
    if "outliers" not in commit:
        return np.ones(values.shape, bool)
    low_rank, outliers = (
        each.reshape(values.shape) for each in (commit.low_rank(steps), commit["outliers"][steps])
    )
    error, observed = np.abs(values - low_rank - outliers), np.isfinite(values)
    if "noise_history" not in commit:  # a video promises only a frame's mean error
        limit = details.mean_error_limit or _MOST_GREY_LEVELS * details.grey_level
        mean = np.where(observed, error, 0).sum(axis=1) / np.maximum(observed.sum(axis=1), 1)
        return np.broadcast_to((mean <= limit)[:, None], values.shape)
    rounding = 1e-4 * (np.abs(values) + np.abs(low_rank))
    if details.noise_model.is_for_counts:  # they promise the outliers, and a total within its noise
        apart, total = (
            np.nansum(each, axis=1, where=observed) for each in (values - low_rank - outliers, low_rank)
        )
        is_kept = np.abs(apart) <= 4 * np.sqrt(total) + 4 + 1e-3 * total
        return ~(observed & (outliers != 0) & (error > rounding)) & is_kept[:, None]
    versions, used = np.unique(commit["dictionary_version"][steps], return_inverse=True)
    noise = commit["noise_history"].oindex[versions].reshape(len(versions), -1)[used.ravel()]
    largest = commit["largest_residual"][steps].reshape(-1, 1) if "largest_residual" in commit else 0
    allowed = np.where(
        outliers == 0, 1.01 * np.maximum(details.outlier_cutoff or 0, largest) * noise.astype(float), 0
    )
    return ~(error > allowed + rounding)

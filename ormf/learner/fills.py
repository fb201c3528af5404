"""Estimates of the gaps from each sample's other entries, with their standard errors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.learner.domain import TURN


class Fills(NamedTuple):
    """Both are (samples, features), and NaN wherever a value was observed or its feature never was."""

    values: np.ndarray
    errors: np.ndarray


def within(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Bring estimates inside `Encoder.bounds`: an angle by whole turns, and any other value by clipping."""
    lowest, highest, is_angle = bounds.astype(values.dtype)
    if is_angle.any():
        first = np.where(is_angle, lowest, 0)
        values = np.where(is_angle, (values - first) % TURN + first, values)
    return np.clip(values, lowest, highest)


def in_gaps(is_gap: np.ndarray, estimates: np.ndarray, errors: np.ndarray, bounds: np.ndarray) -> Fills:
    return Fills(
        np.where(is_gap, within(estimates, bounds), np.nan),
        np.where(is_gap, errors, np.nan).astype(np.float32),
    )

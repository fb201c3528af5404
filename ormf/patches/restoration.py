"""Restore one piece of an image: predict each value from the others, doubt those that disagree, repeat."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import fft

from ormf.patches.impulses import REACH, Evidence, box_sum
from ormf.patches.noise import Noise
from ormf.patches.prediction import Predictor

PASSES = 4
"""More passes gain less than 0.1 dB on photographs."""

_AREA = 5  # side of the square whose errors of prediction calibrate the variance at its centre
_GAP_VARIANCE = 0.1  # hundreds of times the variance of a prediction, yet harmless to float32
_KEEP = 0.2  # a value that is doubted less than this is returned exactly as it came


class Restored(NamedTuple):
    values: np.ndarray
    """The input, with what is doubted moved towards its prediction."""
    doubt: np.ndarray
    approximation: np.ndarray
    """Every value as the dictionary rebuilds it."""


def margin(size: int) -> int:
    """The distance beyond which nothing has a bearing on a restored value, with patches of this size."""
    return REACH + PASSES * (size - 1 + _AREA // 2)


def cosine_dictionary(size: int, channels: int) -> np.ndarray:
    """The cosine basis, which screens an image before anything has been learned from it."""
    along, across = (fft.dct(np.eye(n), norm="ortho", axis=0) for n in (size, channels))
    return np.kron(np.kron(along, along)[1:], across).reshape(-1, size, size, channels)


def restore(
    values: np.ndarray, holes: np.ndarray, noise: Noise, predictor: Predictor, passes: int = PASSES
) -> Restored:
    """Restore float32 `values`. Those under `holes`, of shape (y, x, 1), serve only as a first guess."""
    evidence = Evidence(values, noise)
    level = np.float32(noise.level)
    predicted, doubt = evidence.first_guess(holes)
    for shift in range(passes):
        estimate = values + doubt * (predicted - values)
        ignored = _GAP_VARIANCE * np.square(doubt * doubt)
        prediction = predictor.predict(estimate / level, ignored, noise.grain / noise.level, shift)
        predicted, scale = prediction.from_others * level, np.sqrt(prediction.variance) * level
        scale *= _calibration(np.abs(values - predicted) / scale, 1 - doubt)
        doubt = np.maximum(evidence.doubt(predicted, scale), holes)
    restored = np.where(doubt > _KEEP, values + doubt * (predicted - values), values)
    return Restored(restored, doubt, prediction.approximation * level)


def _calibration(errors: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """The mean standardised error of each value's trusted neighbours, drawn a little towards 1."""
    weighted = np.minimum(errors, 5) * trust
    return (box_sum(weighted, _AREA) - weighted + 0.5) / (box_sum(trust, _AREA) - trust + 0.5)

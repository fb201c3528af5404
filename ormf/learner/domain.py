"""What some features' numbers stand for, where that is not a quantity on a line: codes for "no reading", and angles."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ormf.kernels import order
from ormf.kernels.residuals import isolated_ends

TURN = 360.0
_LEAST_REPEATS = 3
_LEAST_DISTINCT = 8  # values, without which a feature has states and no continuous range
_ISOLATED = 2.0  # times the range of a feature's other values
_NINES = [sign * (10**digits - 1) for sign in (-1, 1) for digits in range(3, 8)]
_MOST_ROWS, _MOST_WITNESSES = 4096, 256


@dataclass(frozen=True)
class Domain:
    coded: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Pairs of a feature and a value that means "no reading" in it."""
    angles: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    cuts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The features that are angles in degrees, and for each the least visited direction, at which its circle is cut."""
    firsts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Where each angle's turn begins in the input: at 0, or at −180."""

    def extended(self, rows: np.ndarray) -> Domain:
        """Add what some samples from all over the input show."""
        found = self.with_codes_in(rows)
        values = found.readings(rows[:: 1 + len(rows) // _MOST_ROWS])
        if len(values) < 4 * _LEAST_DISTINCT or len(self.angles):
            return found
        low, high = np.clip(
            [np.fmin.reduce(values), np.fmax.reduce(values)], -2 * TURN, 2 * TURN, dtype=float
        )
        # An angle comes up to both ends of a turn and never passes them, and its values go on across the joint.
        angles = np.flatnonzero(
            (high - low > 0.97 * TURN) & (((low >= 0) & (high <= TURN)) | ((low >= -180) & (high <= 180)))
        )
        ends, radians = (
            np.abs(values[:, angles] - (low + high)[angles] / 2) > 0.47 * TURN,
            np.deg2rad(values[:, angles], dtype=float),
        )
        is_above = values[:, angles] > (low + high)[angles] / 2
        is_joined = (
            np.minimum((ends & is_above).sum(axis=0), (ends & ~is_above).sum(axis=0)) > len(values) / 100
        )
        centres = np.rad2deg(
            np.arctan2(np.nansum(np.sin(radians), axis=0), np.nansum(np.cos(radians), axis=0))
        )
        return replace(
            found,
            angles=angles[is_joined],
            cuts=centres[is_joined] - TURN / 2,
            firsts=(low[angles[is_joined]] < 0) * -TURN / 2,
        )

    def with_codes_in(self, rows: np.ndarray) -> Domain:
        """Add each value that recurs exactly, far outside a range that its feature otherwise fills.

        Such a value may be a real state, as the zero of a pump that is off. So it counts only if it is a number that
        loggers use as a code, or if it comes at random."""
        values = self.readings(rows[:: 1 + len(rows) // _MOST_ROWS])
        ends = isolated_ends(order.sorted_columns(values), _LEAST_REPEATS, _LEAST_DISTINCT, _ISOLATED)
        # A sensor that has been dead throughout has no other values to lie apart from.
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        is_dead = (low == high) & np.isin(np.trunc(low), _NINES) & (low < high).any()
        ends[0, is_dead] = low[is_dead]
        sides, features = np.nonzero(ends == ends)
        codes = ends[sides, features]
        is_code = np.array([_is_customary(each) for each in codes.tolist()], bool)
        is_code[~is_code] = _are_dropouts(values, features[~is_code], codes[~is_code])
        features, codes = features[is_code], codes[is_code]
        if not len(features):
            return self
        return replace(self, coded=np.r_[self.coded, features], codes=np.r_[self.codes, codes]).with_codes_in(
            rows
        )

    def is_code(self, batch: np.ndarray) -> np.ndarray:
        found = np.zeros(batch.shape, bool)
        for code in np.unique(self.codes):
            features = self.coded[self.codes == code]
            found[:, features] |= batch[:, features] == batch.dtype.type(code)
        return found

    def readings(self, batch: np.ndarray) -> np.ndarray:
        """Return (samples, features) with gaps for the codes, and with each angle within a turn above its cut."""
        if not (len(self.coded) or len(self.angles)):
            return batch
        values = np.where(self.is_code(batch), np.float32(np.nan), batch)
        with np.errstate(invalid="ignore"):
            angles = values[:, self.angles]
            values[:, self.angles] = np.where(
                np.abs(angles) <= TURN, (angles - self.cuts) % TURN + self.cuts, angles
            )
        return values


def _is_customary(value: float) -> bool:
    """Tell whether it is such as −999, 9999.9 or 8888, the end of an integer type, or too large to be measured."""
    size, ends = abs(value), [2**bits - less for bits in (7, 8, 15, 16) for less in (0, 1)]
    return size > 1e9 or size in ends or (size >= 99 and len(set(f"{size:.7g}") - {"."}) == 1)


def _are_dropouts(values: np.ndarray, features: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Tell whether each code is a minority, which neither the row before nor another feature foretells."""
    if not len(features):
        return np.zeros(0, bool)
    is_code, some = values[:, features] == codes.astype(values.dtype), slice(_MOST_WITNESSES)
    others = values[:, some]
    signs = np.nan_to_num(np.sign(others - order.medians(order.sorted_columns(others))))
    own, clues = (
        (each - each.mean(axis=0)) / (each.std(axis=0) * np.sqrt(len(values)) + 1e-9)
        for each in (is_code * 1.0, np.hstack([signs, is_code[:, some]]))
    )
    links = np.abs(own.T @ clues) * (features[:, None] != np.r_[: others.shape[1], features[some]])
    strongest = np.maximum(links.max(axis=1), np.vecdot(own[1:].T, own[:-1].T))
    return np.asarray((strongest < max(5 / np.sqrt(len(values)), 0.15)) & (is_code.mean(axis=0) < 0.4))

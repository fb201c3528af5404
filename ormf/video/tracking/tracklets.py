"""Tracklets: runs of regions, one in each frame, that no merge or split interrupts.

A region is a row of frame, top, left, bottom, right, area, and then any colours. Regions are sorted by frame.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ormf.kernels.compiling import kernel, leaf

FRAME, AREA = 0, 5
LOW, HIGH, COLOURS = slice(1, 3), slice(3, 5), slice(6, None)
MINOR = 0.25
"""A region below this share of another's area does not interrupt that one's tracklet by joining or leaving it."""
SHORTEST = 4
"""Sightings in a row that make a track, where there is no clutter."""

_CHANCE, _FEW_SPECKS = 0.1, 30  # tracklets that clutter may add, and a count that says little of the clutter
_CONTACT = 0.1  # the share of the smaller box that two boxes of a merge or a split have in common
_FIRST_STEP = 16  # pixels that a new object may move in a frame, besides its own length
_MEMORY = 3  # frames over which a velocity is averaged


def centres(rows: np.ndarray) -> np.ndarray:
    """Return the (..., 2) middles of the boxes in (..., field) rows, as y and x."""
    return (rows[..., LOW] + rows[..., HIGH]) / 2


@leaf
def _compare(old: np.ndarray, new: np.ndarray, velocity: np.ndarray, is_new: bool) -> tuple[float, float]:
    """Return how well `new` continues `old`, which is 0 if it cannot, and the share of contact between them."""
    height, width = old[3] - old[1], old[4] - old[2]
    slack = min(
        np.sqrt(velocity[0] ** 2 + velocity[1] ** 2), min(height, width) / 2
    )  # what is fast is less predictable
    shared, near, miss = 1.0, 1.0, 0.0
    for axis in range(2):
        low, high = old[1 + axis] + velocity[axis], old[3 + axis] + velocity[axis]
        overlap = min(high, new[3 + axis]) - max(low, new[1 + axis])
        shared, near = shared * max(overlap, 0.0), near * max(overlap + slack, 0.0)
        miss += ((new[1 + axis] + new[3 + axis] - low - high) / 2) ** 2
    first, second = height * width, (new[3] - new[1]) * (new[4] - new[2])
    reach = _FIRST_STEP + max(height, width) if is_new else min(height, width) + 1 + slack
    is_alike = min(old[AREA], new[AREA]) > MINOR * max(old[AREA], new[AREA])
    # Overlap decides, and distance only tells boxes apart that have none.
    fit = shared / (first + second - shared) + 1e-4 / (1 + miss)
    return fit * (shared > 0 or (is_alike and miss < reach**2)), near / min(first, second)


@kernel
def _pair(fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair rows with columns, the best fit first. Return the partner of each row and of each column, or −1."""
    n_rows, n_columns = fits.shape
    after, before = np.full(n_rows, -1), np.full(n_columns, -1)
    is_done = False
    while not is_done:
        is_done = True
        for i in range(n_rows * (n_columns > 0)):
            j = fits[i].argmax()
            if fits[i, j] > 0 and fits[:, j].argmax() == i:
                after[i], before[j], is_done = j, i, False
                fits[i], fits[:, j] = 0, 0
    return after, before


@kernel
def _follow(regions: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the region that each one continues, or −1, and the flat pairs of regions in merges and splits.

    The regions of frame `t` are `bounds[t]:bounds[t + 1]`.
    """
    previous, ages = np.full(len(regions), -1), np.full(len(regions), 0)
    velocities, contacts, areas = np.zeros((len(regions), 2)), [0][:0], regions[:, AREA]
    for frame in range(1, len(bounds) - 1):
        old, new = bounds[frame - 1], bounds[frame]
        fits = np.zeros((new - old, bounds[frame + 1] - new))
        shares, is_cut = np.zeros(fits.shape), np.full(fits.shape[1], 0)
        for i, j in np.ndindex(fits.shape):
            is_new = ages[old + i] == 0 and velocities[old + i, 0] == 0 and velocities[old + i, 1] == 0
            fits[i, j], shares[i, j] = _compare(
                regions[old + i], regions[new + j], velocities[old + i], is_new
            )
        after, before = _pair(fits)
        for i, j in np.ndindex(fits.shape):
            if shares[i, j] <= _CONTACT or after[i] == j:
                continue
            area, new_area = areas[old + i], areas[new + j]
            if after[i] < 0 and j == shares[i].argmax():  # a merge
                is_cut[j] |= before[j] >= 0 and area > MINOR * areas[old + before[j]]
            elif before[j] < 0 and i == shares[:, j].argmax():  # a split
                velocities[new + j, 0], velocities[new + j, 1] = (
                    velocities[old + i, 0],
                    velocities[old + i, 1],
                )
                is_cut[after[i]] |= after[i] >= 0 and new_area > MINOR * areas[new + after[i]]
            elif (
                min(after[i], before[j]) >= 0
                and min(area / areas[new + after[i]], new_area / areas[old + before[j]]) > 1 + MINOR
            ):  # part of one region has gone over to another
                is_cut[j] = is_cut[after[i]] = 1
            else:
                continue
            contacts += [old + i, new + j]
        for j in range(len(before)):
            source, target = old + before[j], new + j
            if before[j] < 0:
                continue
            if is_cut[j]:
                contacts += [source, target]
            else:
                previous[target], ages[target] = source, ages[source] + 1
            for axis in range(2):
                step = regions[target, 1 + axis] + regions[target, 3 + axis]
                step -= regions[source, 1 + axis] + regions[source, 3 + axis]
                gain = 0.0 if is_cut[j] else 1 / min(ages[target], _MEMORY)
                velocities[target, axis] = (1 - gain) * velocities[source, axis] + gain * step / 2
    return previous, np.array(contacts)


def _components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Number the sets that (2, pair) links connect, in the order of their first members."""
    graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1])


def _beyond_chance(lengths: np.ndarray, areas: np.ndarray, is_lone: np.ndarray) -> np.ndarray:
    """Return for each tracklet a length that the scene's clutter of about its size is unlikely to reach.

    Clutter lines up by chance, so its lengths are geometric. Short tracklets that touch no other give the ratio.
    """
    octaves = np.log2(areas).astype(np.int64) + 1
    stopped, went_on = (
        np.convolve(
            np.bincount(octaves, is_lone & (lengths > least) & (lengths < least + SHORTEST)), np.ones(3)
        )[1:]
        for least in (1, 2)
    )
    ratio = (went_on + 1) / (np.maximum(stopped, went_on) + _FEW_SPECKS)
    return np.maximum(2 - np.log1p(stopped / _CHANCE) / np.log(ratio), SHORTEST)[octaves]


@dataclass(frozen=True)
class Tracklets:
    """Numbered in the order in which they begin."""

    regions: np.ndarray
    """(region, field)"""
    members: np.ndarray
    """The numbers of the regions, tracklet by tracklet."""
    bounds: np.ndarray
    """Where each tracklet begins in `members`, and where the last one ends."""
    contacts: np.ndarray
    """(2, contact): tracklets that end, and those that begin with what they held, in a merge or a split."""
    anchors: np.ndarray
    """The longest of each set of tracklets that contacts connect. It is too long to be chance."""

    @classmethod
    def of(cls, regions: np.ndarray) -> Tracklets:
        """Leave out the sets of connected tracklets that clutter explains, such as raindrops."""
        frames = regions[:, FRAME]
        previous, pairs = _follow(regions, np.searchsorted(frames, np.arange(frames[0], frames[-1] + 2)))
        later, pairs = np.flatnonzero(previous >= 0), pairs.reshape(-1, 2).T
        labels = _components(len(regions), np.stack([later, previous[later]]))
        contacts = labels[pairs[:, ~np.isin(pairs[0], previous) & (previous[pairs[1]] < 0)]]
        lengths = np.bincount(labels)
        sets, order = _components(len(lengths), contacts), np.argsort(-lengths, kind="stable")
        longest = order[np.unique(sets[order], return_index=True)[1]]
        areas = np.bincount(labels, regions[:, AREA]) / lengths
        is_real = (lengths >= _beyond_chance(lengths, areas, np.bincount(sets)[sets] == 1))[longest]
        kept, members = np.flatnonzero(is_real[sets]), np.argsort(labels, kind="stable")
        return cls(
            regions,
            members[is_real[sets[labels[members]]]],
            np.r_[0, lengths[kept].cumsum()],
            np.searchsorted(kept, contacts[:, is_real[sets[contacts[0]]]]),
            np.searchsorted(kept, longest[is_real]),
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> np.ndarray:
        """Return the numbers of a tracklet's regions."""
        return self.members[self.bounds[number] : self.bounds[number + 1]]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    @cached_property
    def first(self) -> np.ndarray:
        """Each tracklet's first region, as (tracklet, field)."""
        return self.regions[self.members[self.bounds[:-1]]]

    @cached_property
    def last(self) -> np.ndarray:
        """Each tracklet's last region, as (tracklet, field)."""
        return self.regions[self.members[self.bounds[1:] - 1]]

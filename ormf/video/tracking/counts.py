"""How many objects each tracklet holds, as a flow of least cost through the tracklets.

Objects are conserved in merges and splits, and may cross a gap while they are hidden. Explaining a region gains 1.
Appearing and vanishing cost much more, except at the frame's border. So two people who meet stay two, whereas the
pieces into which a mask falls for a moment are not worth an object each.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from ormf.video.tracking.links import DEPTH, Ends, link_costs
from ormf.video.tracking.tracklets import AREA, FRAME, HIGH, LOW, MINOR, SHORTEST, Tracklets

LONGEST_GAP, _LONGEST_HIDDEN = 12, 50
"""Frames for which any object may be hidden, as behind a post, and one that has been followed for as long."""

_BIRTH, _ENTRY = 16, 2  # to appear or vanish in the open, and at the border
_COMPANY = 0.1  # for each further object in a tracklet, times the root of its length
_GAP = 2  # to cross a gap costs this many times one more than its link
_DEAREST_GAP = 20  # less than a death and a birth, or any speck would be the start of what appears near it
_ENDS_AT_ONCE = 256


class Flow(NamedTuple):
    counts: np.ndarray
    """The objects in each tracklet."""
    steps: np.ndarray
    """(2, step): the tracklets from which and to which any object goes."""


def _is_at_border(tracklets: Tracklets, rows: np.ndarray, velocities: np.ndarray) -> np.ndarray:
    """Tell which tracklets touch a border of the frame in these `rows`, and have not long been moving along it."""
    corner = tracklets.regions[:, HIGH].max(axis=0)  # as far as objects have shown it
    is_along = (np.abs(velocities[:, ::-1]) > 2 * np.abs(velocities)) & (
        tracklets.lengths[:, None] > LONGEST_GAP
    )
    return np.asarray((((rows[:, LOW] == 0) | (rows[:, HIGH] == corner)) & ~is_along).any(axis=1))


def _gaps(
    tracklets: Tracklets, ends: Ends, starts: Ends, leaves: np.ndarray, enters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, gap) pairs of tracklets between which an object may have been hidden, and their costs.

    A pair may overlap in time, since the front of a car comes out from behind a post while its back is in view.
    """
    began, ended, lengths = tracklets.first[:, FRAME], tracklets.last[:, FRAME], tracklets.lengths
    lows = np.searchsorted(began, np.maximum(began, ends.frame - DEPTH), "right")
    sizes = np.searchsorted(began, ended + _LONGEST_HIDDEN + 1, "right") - lows
    pairs, costs = [], []
    for some in np.array_split(np.arange(len(tracklets)), -(-len(tracklets) // _ENDS_AT_ONCE)):
        i = some.repeat(sizes[some])
        j = lows[i] + np.arange(len(i)) - np.searchsorted(i, i)
        longest = np.maximum(lengths[i], lengths[j]).clip(LONGEST_GAP, _LONGEST_HIDDEN)
        is_possible = (starts.frame[j] > ends.frame[i]) & (ended[j] > ended[i])
        is_possible &= began[j] - ended[i] - 1 <= np.where(leaves[i] | enters[j], SHORTEST, longest)
        is_possible &= 2 * np.abs(ends.log_size[i, 2] - starts.log_size[j, 2]) < -np.log(MINOR)
        i, j = i[is_possible], j[is_possible]
        cost = _GAP * (1 + link_costs(ends.take(i), starts.take(j)))
        is_useful = cost < _DEAREST_GAP
        pairs.append(np.stack([i, j])[:, is_useful])
        costs.append(cost[is_useful])
    return np.hstack(pairs), np.concatenate(costs)


def count_objects(tracklets: Tracklets, frames: range) -> Flow:
    """Solve the flow for tracklets that were found in `frames`."""
    count, lengths, first, last = len(tracklets), tracklets.lengths, tracklets.first, tracklets.last
    ends, starts = Ends.of(tracklets, -1), Ends.of(tracklets, 1)
    leaves, enters = (
        _is_at_border(tracklets, last, ends.velocity),
        _is_at_border(tracklets, first, starts.velocity),
    )
    gaps, gap_costs = _gaps(tracklets, ends, starts, leaves, enters)
    sources, targets = tracklets.contacts
    steps = np.hstack([tracklets.contacts, gaps])
    # The variables: each tracklet's first object, its further ones, births, deaths, and the objects on each step.
    costs = np.r_[
        -lengths,
        _COMPANY * np.sqrt(lengths),
        np.where(enters | (first[:, FRAME] == frames[0]), _ENTRY, _BIRTH),
        np.where(leaves | (last[:, FRAME] == frames[-1]), _ENTRY, _BIRTH),
        np.abs(np.log(last[sources, AREA] / first[targets, AREA])) / 2,
        gap_costs,
    ]
    one = sparse.eye_array(count, format="csc")
    balance = sparse.block_array(
        [[-one, -one, one, None, one[:, steps[1]]], [-one, -one, None, one, one[:, steps[0]]]]
    )
    bounds = np.tile([0, np.inf], (len(costs), 1))
    bounds[tracklets.anchors, 0], bounds[:count, 1] = 1, 1
    # The simplex method ends on a vertex, and every vertex of a flow is whole.
    flow = np.rint(linprog(costs, A_eq=balance, b_eq=np.zeros(2 * count), bounds=bounds, method="highs-ds").x)
    return Flow((flow[:count] + flow[count : 2 * count]).astype(np.int64), steps[:, flow[4 * count :] > 0])

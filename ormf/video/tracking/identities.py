"""Which object is which: those that go into a group are matched with those that come out of it."""

from __future__ import annotations

from collections import deque

import numpy as np
from scipy import sparse

from ormf.video.tracking.counts import Flow
from ormf.video.tracking.links import Ends, link_costs
from ormf.video.tracking.tracklets import AREA, MINOR, Tracklets

_UNMATCHED = 1000  # far above the cost of any link, so that as many as possible are made


def _neighbours(steps: np.ndarray, count: int) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(count)]
    for source, target in steps.T.tolist():
        found[source].append(target)
    return found


def _routes(counts: np.ndarray, onward: list[list[int]]) -> dict[tuple[int, int], list[int]]:
    """For each pair of single objects that only groups lie between, return the fewest such groups."""
    routes = {}
    for source in np.flatnonzero(counts == 1).tolist():
        waiting: deque[tuple[int, list[int]]] = deque([(source, [])])
        reached: set[int] = set()
        while waiting:
            tracklet, groups = waiting.popleft()
            for target in sorted(set(onward[tracklet]) - reached):
                reached.add(target)
                if counts[target] == 1:
                    routes[source, target] = groups
                else:
                    waiting.append((target, [*groups, target]))
    return routes


def _match(tracklets: Tracklets, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose among the (2, pair) links. Return the tracklet before each one and that after it, or −1.

    The first choice goes by each tracklet alone. The second also sees the tracklets that the first put beyond it.
    """
    count = len(tracklets)
    numbers, before, after = np.arange(count), np.full(count, -1), np.full(count, -1)
    for _ in range(2):
        ends, starts = Ends.of(tracklets, -1, before), Ends.of(tracklets, 1, after)
        costs = np.r_[1 + link_costs(ends.take(pairs[0]), starts.take(pairs[1])), np.full(count, _UNMATCHED)]
        places = np.hstack([pairs, [numbers, count + numbers]]).astype(np.int32)
        choices = sparse.csgraph.min_weight_full_bipartite_matching(sparse.csr_array((costs, tuple(places))))[
            1
        ]
        before, after = np.full(count, -1), np.where(choices < count, choices, -1)
        before[after[after >= 0]] = numbers[after >= 0]
    return before, after


def find_paths(tracklets: Tracklets, flow: Flow) -> list[list[int]]:
    """Return the tracklets that each object passes through, in order. Each is alone in at least one."""
    counts, count = flow.counts, len(tracklets)
    onward, backward = _neighbours(flow.steps, count), _neighbours(flow.steps[::-1], count)
    routes = _routes(counts, onward)
    before, after = _match(tracklets, np.array(list(routes), np.int64).reshape(-1, 2).T)
    paths, taken = [], np.zeros(count, np.int64)
    for start in np.flatnonzero((counts == 1) & (before < 0)).tolist():
        path = [start]
        while (target := int(after[path[-1]])) >= 0:
            path += [*routes[path[-1], target], target]
        paths.append(path)
        taken[path] += 1

    # Objects that came or went in company belong to those groups too, unless they are mere pieces of them.
    areas = np.maximum.reduceat(tracklets.regions[tracklets.members, AREA], tracklets.bounds[:-1])
    for path in sorted(paths, key=lambda path: -areas[path[-1]]):
        for neighbours, edges in (backward, tracklets.last), (onward, tracklets.first):
            path.reverse()
            least = areas[path[-1]] / MINOR
            while free := [
                group
                for group in neighbours[path[-1]]
                if taken[group] < counts[group] and (not taken[group] or edges[group, AREA] < least)
            ]:
                path.append(free[0])
                taken[free[0]] += 1
    return paths

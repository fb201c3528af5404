"""The detector: `update(state, rows)` returns the next state and the incidents.

Each row is judged before it is learned. The model is fitted again only at the end of a period, from the detector's own
history without the incidents, and nothing else depends on more than one row at a time. So the state and the incidents
are the same to the bit however the rows are cut into calls.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace

import numpy as np

from ormf.learner.time.series import Series
from ormf.monitoring import learning
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.marks import BAD, FINE, tolerated, verdicts
from ormf.monitoring.model import Filter
from ormf.monitoring.signs import DISAGREES, DRIFTS, JUMPS, STILL, Running, followed
from ormf.monitoring.state import Detector
from ormf.monitoring.traces import PAUSE, follow

_LARGEST = 1e30  # so that squares stay finite, and sizes fit float32
_LEAST_PAUSE, _OVER_PAUSES = 8, 1.5  # times the usual step, and times the second longest of the history


def update(state: Detector, rows: Series) -> tuple[Detector, list[Incident]]:
    """Judge and learn the next rows, which may have further channels.

    The incidents are those that are open, and those whose status these rows have changed, in order of opening."""
    state, found, done = _widened(state, rows.values.shape[1]), list[Incident](), 0
    while done < len(rows):
        spacing = state.history.capacity // 2
        most = min(
            state.due - state.n_rows, spacing - state.n_rows % spacing, learning.piece_size(state.width)
        )
        piece = _readings(rows[done : done + most], state.width)
        if not (count := learning.rows_before_return(state, piece)):
            last, end = state.n_rows - 1, float(state.history.rows.times[-1])
            returned = replace(learning.adopted(state), status=Status.RETURNED, last=last, end=end)
            found.append(learning.restore_former(state, returned))
            continue
        found += _judge(state, piece[:count])
        done += count
        if state.n_rows == state.due or not state.n_rows % spacing:
            learning.thin(state)
        if state.n_rows == state.due:
            found += learning.end_period(state)
    return state, _latest(state, found)


def elsewhere(state: Detector) -> Detector:
    """Return the state for another stream of the same plant. It has the history, and nothing under way."""
    return replace(
        state, traces=(), newest=-np.inf, running=Running.blank(state.width), filter=Filter.blank(state.width)
    )


def _widened(state: Detector, width: int) -> Detector:
    """Return a copy that may be changed, with at least so many channels."""
    if width <= state.width:
        return replace(state, traces=deepcopy(state.traces))
    state = state.padded(width)
    if state.model:
        state.model = replace(state.model, has_moved=np.resize(state.model.has_moved, width))
        learning.refit(state)
    return state


def _latest(state: Detector, found: list[Incident]) -> list[Incident]:
    opened = [learning.described(state, each, Status.OPEN) for each in state.traces]
    return sorted({each.number: each for each in (*found, *opened)}.values(), key=lambda each: each.number)


def _readings(rows: Series, width: int) -> Series:
    values = np.full((len(rows), width), np.nan)
    values[:, : rows.values.shape[1]] = rows.values
    return replace(rows, values=np.where(np.isfinite(values), np.clip(values, -_LARGEST, _LARGEST), np.nan))


def _judge(state: Detector, rows: Series) -> list[Incident]:
    """Take some rows of one period. Return the incidents that have ended in them."""
    found, done = list[Incident](), 0
    for place, start, severity in _pauses(state, rows):
        found += _follow(state, rows[done:place])
        done, after, end = place, state.n_rows, float(rows.times[place])
        found.append(Incident(state.n_incidents, Status.ENDED, after - 1, after, after, start, end, severity))
        state.n_incidents += 1
    return found + _follow(state, rows[done:])


def _pauses(state: Detector, rows: Series) -> list[tuple[int, float, float]]:
    """Return the place of each row that follows missing ones, the time before it, and a severity.

    A pause that has come twice, such as a night or a weekend, is usual."""
    newest, found = np.maximum.accumulate(np.r_[state.newest, rows.times]), []
    steps = np.where(np.isfinite(newest[:-1] + rows.clock), np.diff(newest), 0)
    state.newest, place = float(newest[-1]), 0
    while (is_longer := steps[place:] > state.pauses[-1, 0]).any():
        place += int(is_longer.argmax())
        step, usual = steps[place], np.sort(state.pauses.ravel())[-2]
        state.pauses = np.vstack([state.pauses[:-1], np.sort([state.pauses[-1, 1], step])])
        limit = max(_LEAST_PAUSE * state.model.step, _OVER_PAUSES * usual) if state.model else np.inf
        if step > limit and FINE not in verdicts(state.marks, newest[[place]], newest[[place + 1]], 1):
            found.append((place, float(newest[place]), float(step / limit)))
        place += 1
    return found


def _follow(state: Detector, rows: Series) -> list[Incident]:
    first, rows = state.n_rows, replace(rows, values=state.running.without_idle(rows.values))
    state.n_rows += len(rows)
    if not (state.model and len(rows)):
        state.history = state.history.with_rows(rows, first)
        return []
    bounds = state.usual.bounds(state.model, state.period)
    deviations, state.filter = state.model.deviations(rows, state.filter)
    signs, state.running = followed(rows.values, deviations, bounds, state.running)

    given = verdicts(state.marks, rows.times, rows.times, state.width)
    above, below = tolerated(state.incidents, state.marks, state.width)
    is_excused = (signs.sizes <= np.where(signs.deviations < 0, below, above)) | (given == FINE)[:, None]
    # The calendar can learn a habit. What the other channels cannot explain would spoil their model.
    is_aside = (is_excused & (signs.excess > 0))[:, [STILL, DISAGREES, DRIFTS]].any(axis=1)
    signs.excess[is_excused] = 0
    kept = replace(rows, values=np.where(is_aside, np.nan, rows.values))
    state.history = state.history.with_rows(kept, first)

    traces, held = follow(state.traces, state.n_incidents, first, signs, bounds)
    state.n_incidents, state.traces = state.n_incidents + len(traces) - len(state.traces), tuple(traces)
    sizes = np.where((is_aside | (given == BAD))[:, None], np.nan, signs.ordinary)
    # Jumps count in incidents too, or a server's own spikes would never become usual.
    sizes[:, :JUMPS] = np.where(held[:, None], np.nan, sizes[:, :JUMPS])
    state.tally = state.tally.with_rows(sizes, signs.excess, rows.times)
    return [learning.close(state, each) for each in traces if state.n_rows - each.heard > PAUSE]

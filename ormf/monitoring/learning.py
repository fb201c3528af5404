"""What the detector learns at the end of a period: a new model, changes that have lasted, and what is usual.

These functions change the state that they are given.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ormf.batches import batches
from ormf.learner.time.series import DAY, Series
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.marks import BAD, FINE, recurs, verdict_on, without_bad
from ormf.monitoring.model import CALENDAR, Filter, Model
from ormf.monitoring.signs import (
    DISAGREES,
    DRIFTS,
    EXPECTATIONS,
    JUMPS,
    STILL,
    UNTIMELY,
    Bounds,
    Running,
    followed,
)
from ormf.monitoring.state import Detector, Former
from ormf.monitoring.traces import PAUSE, Trace
from ormf.monitoring.usual import PERIODS, Tally

_LEAST_PERIOD, _UNDATED_DAY = 128, 256  # rows
_LASTING_DAYS, _HABIT_PERIODS = 3, 10
_STALE = 0.1  # the share of the history that is new, at which the model is fitted again
_PIECE_ENTRIES = 2**15
_EARLY = 2  # rows before an incident that may already be part of its fault
_WARMING = 64  # rows that a new filter is given
LOCAL_SHARE = 0.25
"""Of the channels: so many may change while the others go on as they were."""
_LEARNED = {Status.ADOPTED: (DISAGREES, UNTIMELY, DRIFTS, JUMPS), Status.RECURRING: (UNTIMELY, JUMPS)}
"""The findings of an incident that are learned all the same. Jumps always are, since they are soon over."""
_MOST_TOLERATED = 256  # incidents that are kept for longer than their rows
_NEAR, _FAR = 3.0, 2.0  # times the usual deviation, and times the bound


def day_and_period(rows: Series) -> tuple[float, int]:
    """Return how many rows like these a day has, and a period."""
    day = DAY / rows.step if np.isfinite(rows.clock).all() else _UNDATED_DAY
    return day, round(day * np.ceil(_LEAST_PERIOD / day))


def piece_size(width: int) -> int:
    """Return how many rows to work on at once."""
    return 1 + _PIECE_ENTRIES // width


def described(state: Detector, trace: Trace, status: Status) -> Incident:
    assert state.model
    (first, last), history = trace.span(), state.history
    places = np.minimum(np.searchsorted(history.numbers, [first, last]), len(history.numbers) - 1)
    (start, end), count = history.rows.times[places].tolist(), int(trace.members.sum())
    findings = trace.findings(state.model.has_moved)
    return Incident(
        trace.number, status, first, trace.worst, last, start, end, trace.severity, findings, count
    )


def close(state: Detector, trace: Trace, status: Status = Status.ENDED) -> Incident:
    incident = described(state, trace, status)
    state.traces = tuple(each for each in state.traces if each is not trace)
    state.incidents = tuple(sorted((*state.incidents, incident), key=lambda each: each.number))
    return incident


def quiet_rows(state: Detector) -> Series:
    """Return the history with gaps for all that is not to be learned."""
    history, rows = state.history, state.history.rows
    is_hidden = history.numbers[:, None] < state.since
    for each in (*state.incidents, *(described(state, trace, Status.OPEN) for trace in state.traces)):
        learned = _LEARNED.get(each.status, (JUMPS,))
        channels = [one.channel for one in each.findings if one.sign not in learned]
        is_cut = each.n_channels > len(each.findings) and 2 * len(channels) > len(each.findings)
        last = state.n_rows if each.status == Status.OPEN else each.last
        is_hidden[history.between(each.first - _EARLY, last), slice(None) if is_cut else channels] = True
    return replace(
        rows, values=without_bad(np.where(is_hidden, np.nan, rows.values), rows.times, state.marks)
    )


def refit(state: Detector) -> None:
    history = state.history
    is_live = ~np.isnan(history.latest.values).all(axis=0)
    state.model = Model.fitted(quiet_rows(state), history.numbers, history.latest.step, is_live)
    state.filter = state.model.deviations(history.latest.tail(_WARMING), Filter.blank(state.width))[1]
    state.n_fitted = state.n_rows


def thin(state: Detector) -> None:
    """Forget the oldest rows and their incidents, and keep the history within its capacity."""
    oldest = state.n_rows - PERIODS * day_and_period(state.history.latest)[1]
    if state.former and adopted(state).first <= oldest:
        state.former = None
    tolerated = [
        each.number
        for each in state.incidents
        if each.status == Status.RECURRING or FINE in verdict_on(each, state.marks, state.width)
    ][-_MOST_TOLERATED:]
    state.incidents = tuple(
        each for each in state.incidents if each.last >= oldest or each.number in tolerated
    )
    starts = [each.first for each in state.incidents] + [each.opened for each in state.traces]
    state.history = state.history.thinned(oldest, sorted(starts))


def end_period(state: Detector) -> list[Incident]:
    """Return the incidents that it adopts: those that have lasted for days, or for longer than what came before."""
    (day, period), count = day_and_period(state.history.latest), state.n_rows
    state.period, state.due = period, min(3 * count // 2, (count // period + 1) * period)
    state.pauses = np.vstack([state.pauses[-PERIODS:], [0, 0]])
    if state.model:
        state.usual = state.usual.with_period(state.tally, count, period)
        state.tally = Tally.empty(state.width)
    found = []
    for trace in state.traces:
        each = described(state, trace, Status.OPEN)
        has_lasted = each.last - each.first >= min(max(_LASTING_DAYS * day, period), each.first)
        if has_lasted and BAD not in verdict_on(each, state.marks, state.width):
            found.append(adopt(state, trace))
    found += _habits(state, count - _HABIT_PERIODS * period)
    if found or count - state.n_fitted >= _STALE * min(count, PERIODS * period):
        refit(state)
    return found


def _habits(state: Detector, oldest: int) -> list[Incident]:
    """Take the incidents that recur as usual, and return them."""
    recent = [each for each in state.incidents if each.last >= oldest]
    found = {
        each.number: replace(each, status=Status.RECURRING)
        for place, each in enumerate(recent)
        if each.status == Status.ENDED and recurs(each, recent[:place], state.marks, state.width)
    }
    state.incidents = tuple(found.get(each.number, each) for each in state.incidents)
    return list(found.values())


def adopt(state: Detector, trace: Trace) -> Incident:
    """Learn an incident's channels from its own rows alone. One that stands still is left out until it moves."""
    assert state.model
    incident = close(state, trace, Status.ADOPTED)
    is_idle = np.zeros(state.width, bool)
    is_idle[[each.channel for each in incident.findings if each.sign == STILL]] = True
    is_idle &= state.running.streaks[STILL] > PAUSE
    # What a standstill does to the other channels ends once it is left out.
    has_changed = trace.members & ~is_idle & ~is_idle[incident.findings[0].channel]
    has_changed |= ~is_idle & (has_changed.mean() > LOCAL_SHARE)
    if has_changed.any() and incident.first >= state.period:
        state.former = Former(incident.number, state.model, state.usual, state.since)
    state.since = np.where(has_changed, incident.first, state.since)
    streaks = state.running.streaks.copy()
    streaks[STILL, is_idle] = np.nan
    state.running = replace(state.running, streaks=streaks).without_means(has_changed)
    refit(state)

    # A channel may have grown noisy, so each of its periods is taken to be no calmer than the new ones.
    sizes = np.fmin.reduce(measured(state), initial=np.nan)
    state.usual = replace(state.usual, sizes=np.fmax(state.usual.sizes, np.where(has_changed, sizes, np.nan)))
    return incident


def measured(state: Detector) -> np.ndarray:
    """Return `Usual.sizes` as the present model gives them for the history. Those of standstills are NaN."""
    assert state.model
    rows, width, found = quiet_rows(state), state.width, []
    running, past = Running.blank(width), Filter.blank(width)
    unbounded = np.full(running.means.shape, np.inf)
    for first, stop in pairwise([0, *np.searchsorted(state.history.numbers, state.usual.lasts).tolist()]):
        tally = Tally.empty(width)
        for piece in (rows[slice(*each)] for each in batches(first, stop, piece_size(width))):
            deviations, past = state.model.deviations(piece, past)
            signs, running = followed(piece.values, deviations, Bounds(*[unbounded] * 3), running)
            tally = tally.with_rows(signs.ordinary, signs.excess, piece.times)
        found.append(tally.sizes())
    sizes = np.reshape(found, state.usual.sizes.shape).astype(np.float32)
    sizes[:, :, STILL] = np.nan
    return sizes


def adopted(state: Detector) -> Incident:
    """Return the incident that ended the former normal."""
    return next(each for each in state.incidents if state.former and each.number == state.former.number)


def rows_before_return(state: Detector, rows: Series) -> int:
    """Count the rows before the first in which most adopted channels are near the former normal, and far from this."""
    if not (state.former and state.model):
        return len(rows)
    findings = [each for each in adopted(state).findings if each.sign not in (STILL, JUMPS)]
    signs, channels = np.array([(each.sign, each.channel) for each in findings], int).reshape(-1, 2).T
    then, now = (
        np.abs(rows.values[:, None] - model.expected(rows))[:, EXPECTATIONS[signs] - CALENDAR, channels]
        for model in (state.former.model, state.model)
    )
    is_near = (
        then < _NEAR * state.former.usual.bounds(state.former.model, state.period).noise[signs, channels]
    )
    is_far = now > _FAR * state.usual.bounds(state.model, state.period).sizes[signs, channels]
    has_returned = 2 * (is_near & is_far).sum(axis=1) > len(findings)
    return int(np.argmax(np.r_[has_returned, True]))


def restore_former(state: Detector, incident: Incident) -> Incident:
    """Undo the last adoption, and put this `incident` in the place of its own."""
    assert state.former
    state.incidents = tuple(incident if each.number == incident.number else each for each in state.incidents)
    state.running = state.running.without_means(state.since != state.former.since)
    state.since, state.usual, state.tally = state.former.since, state.former.usual, Tally.empty(state.width)
    state.former = None
    refit(state)
    return incident

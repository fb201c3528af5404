"""An operator's mark, taken into the detector's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ormf.monitoring import learning
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.marks import BAD, FINE, Mark, verdict_on, verdict_on_chief, verdicts
from ormf.monitoring.signs import STILL
from ormf.monitoring.state import Detector


def mark(state: Detector, given: Mark, earlier: Sequence[Incident] = ()) -> tuple[Detector, list[Incident]]:
    """Return the next state, and the incidents whose status has changed.

    `earlier` are incidents that the state may have forgotten."""
    known = {each.number: each for each in (*earlier, *state.incidents) if each.status != Status.OPEN}
    state = replace(
        state, marks=(*state.marks, given), incidents=tuple(map(known.__getitem__, sorted(known)))
    )
    if not state.model:
        return state, []
    return state, (_accept if given.verdict == FINE else _forget)(state, given)


def _accept(state: Detector, given: Mark) -> list[Incident]:
    """Close the open incidents that are fine. One that has a period's rows to learn from is adopted."""
    found = []
    for trace in state.traces:
        incident = learning.described(state, trace, Status.ENDED)
        if verdict_on_chief(incident, [given]):
            is_lasting = incident.last - incident.first >= state.period
            found.append(learning.adopt(state, trace) if is_lasting else learning.close(state, trace))
    return found


def _forget(state: Detector, given: Mark) -> list[Incident]:
    found = []
    if state.former and BAD in verdict_on(adopted := learning.adopted(state), [given], state.width):
        found.append(learning.restore_former(state, replace(adopted, status=Status.ENDED)))
    learning.refit(state)

    # The periods since were judged by a model that had learned the bad rows, so they are measured again.
    firsts, lasts = np.vstack([state.usual.spans, state.tally.span]).T
    is_bad = verdicts([given], firsts, lasts, state.width) == BAD
    is_later = verdicts([given], np.full_like(firsts, -np.inf), lasts, state.width) == BAD
    sizes = state.usual.sizes
    measured = np.where(is_later[:-1, None, None] & (sizes == sizes), learning.measured(state), sizes)
    measured[:, :, STILL] = np.where(is_bad[:-1, None], np.nan, sizes[:, :, STILL])
    state.usual = replace(state.usual, sizes=measured)
    state.tally = replace(state.tally, sums=state.tally.sums * ~is_later[-1])
    state.running = state.running.without_means(is_later.any(axis=0))
    return found

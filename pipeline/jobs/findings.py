"""What a matrix job has found, for the store's details."""

from __future__ import annotations

import numpy as np

from ormf.learner.encoding import Encoder
from ormf.learner.online import Learner
from ormf.learner.time.filling import Timing
from ormf.pipeline.store.fields import Details

_LEAST_SHARE = 0.005
_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))


def _time_shares(encoder: Encoder, timing: Timing) -> list[tuple[str, float]]:
    if not (timing.dynamics and timing.uses_time):
        return []
    has_dates, names = timing.dynamics.has_dates, ["the time of day", "the day of the week", "memory"]
    for period in timing.dynamics.periods * (timing.dynamics.step if has_dates else 1):
        size, unit = (
            next((each for each in _UNITS if period >= 2 * each[0]), _UNITS[-1])
            if has_dates
            else (1, "samples")
        )
        names.append(f"a cycle of {period / size:.3g} {unit}")
    shares = zip(names, timing.dynamics.shares(encoder.model).tolist(), strict=True)
    return [(name, round(share, 3)) for name, share in shares if share >= _LEAST_SHARE]


def describe(details: Details, learner: Learner, encoder: Encoder, timing: Timing) -> None:
    held_out = learner.held_out if np.isnan(timing.held_out).any() else timing.held_out
    codes, counts = np.unique(learner.domain.codes, return_counts=True)
    details.rank_evidence = [float(f"{strength:.4g}") for strength in learner.evidence]
    details.noise, details.outlier_cutoff = learner.settings.noise, encoder.cutoff
    details.held_out = None if np.isnan(held_out).any() else tuple(held_out.tolist())
    details.supported_rank, details.n_angles = encoder.model.rank, len(learner.domain.angles)
    details.no_reading = list(zip(codes.tolist(), counts.tolist(), strict=True))
    details.time_shares = _time_shares(encoder, timing)

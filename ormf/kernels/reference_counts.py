"""The kernels of `counts` in plain array code, on dense (samples, features) with NaN for gaps. A GPU runs these."""

from __future__ import annotations

from array_api_compat import array_namespace

from ormf.kernels.reference import Array

TRUSTING_SWEEPS = 4
"""They find no bursts, so that nothing is taken for one merely because it is not fitted yet."""
LEAST_EXPOSURE = 1e-4
"""The share of an atom that a sample is taken to show, whatever its gaps."""
LEAST_FIT, ANSCOMBE = 1e-15, 3 / 8
LEAST_SURPRISING = 1e-6
"""A count where there has never been one is as surprising as one in a million."""


def events_per_count(dispersion: Array) -> Array:
    """About log(dispersion) / (dispersion − 1)."""
    return 8 / ((dispersion**0.25 + 1) ** 2 * (dispersion**0.5 + 1))


def weigh(counts: Array, rates: Array, dispersion: Array, cutoff: Array) -> tuple[Array, Array]:
    """Return what is kept of each count, and the events that this probably took, over the rate.

    A count is kept unless its root is `cutoff` noise levels too high. The further past that, the less of its excess is.
    """
    xp = array_namespace(counts)
    counts = xp.where(xp.isnan(counts), 0.0, counts)
    root = xp.sqrt(rates + ANSCOMBE * dispersion) + cutoff / 2 * xp.sqrt(dispersion)
    room, excess = root * root - ANSCOMBE * dispersion - rates, counts - rates
    kept = xp.where(excess > room, rates + room * (room / xp.maximum(excess, room)) ** 2, counts)
    first, extra = xp.clip(kept, None, 1.0), dispersion - 1
    others = (kept - first) / (rates + extra / 2)
    return kept, first / rates + others * events_per_count(1 + others * extra)


def em_step(given: Array, prior: Array, exposure: Array, whole: Array) -> Array:
    """Return the codes that follow from the events that each atom was `given` in each sample.

    The prior sees the `whole` of an atom, and a sample only its `exposure`, so one in its gaps gets no large code."""
    xp = array_namespace(given)
    total = xp.sum(given, axis=1, keepdims=True)
    return (given + prior) * total / (total * exposure + xp.sum(prior) * whole)


def feature_sums(
    counts: Array, rates: Array, kept: Array, ratios: Array, codes: Array, worth: Array
) -> Array:
    """For each feature: the codes summed by events over rate; and then gaps, bursts, rates in gaps, what the counts
    add to the squared residuals of a matrix of zeros, and kept counts. A gap is just as expected."""
    xp = array_namespace(counts)
    is_gap = xp.isnan(counts)
    filled = xp.where(is_gap, rates, kept)
    terms = is_gap, kept < counts, xp.where(is_gap, rates, 0.0), filled * (filled - 2 * rates), kept
    sums = xp.stack([xp.sum(xp.astype(term, xp.float64), axis=0) for term in terms], axis=1)
    return xp.concat([xp.astype(xp.where(is_gap, worth, ratios).T @ codes, xp.float64), sums], axis=1)


def surprises(counts: Array, rates: Array) -> Array:
    """Half of each entry's deviance, less its rate. It is 0 for a count of 0, and the entries may have any shape."""
    xp = array_namespace(counts)
    logs = xp.log(counts / xp.maximum(rates, LEAST_SURPRISING) + 1e-30)
    return xp.where(xp.isnan(counts), -rates, counts * (logs - 1))

"""The reference kernels traced by JAX into whole programs, which run unchanged on a GPU or a CPU.

They take the steps of `learner.coder`. A shape is fixed once it is compiled, so the few samples that need more work
are taken a fixed number at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ormf.kernels import energy, reference, reference_counts
from ormf.kernels.reference import Array

_SOME_ROWS = 512


class Terms(NamedTuple):
    """A model as `learner.solvers.OwnGram` and `learner.coder.Coder` have it."""

    centre: Array
    noise: Array
    n_known: float
    basis: Array
    gains: Array
    atom_covariance: Array
    bias: Array
    variance: Array
    shared_variance: Array
    """`variance`, or zeros where no feature has a leverage to speak of."""
    prior: Array
    twice: Array
    """These two are `OwnGram.constants`."""
    first_clip: float
    limits: tuple[float, float, float, float]
    tail: float
    tolerance: float
    sweeps: int
    mostly: float
    rejected_share: float


class Rows(NamedTuple):
    """The state of the iteration, with a sample in each row."""

    z: Array
    u: Array
    clip: Array
    weights: Array
    variance: Array
    sums: Array
    diagonals: Array
    covariances: Array
    own: Array
    """Which samples have a Gram matrix of their own, and so `covariances` in place of `diagonals`."""


def _either(which: Array, chosen: Rows, other: Rows) -> Rows:
    rows: Rows = jax.tree.map(
        lambda a, b: a if a is b else jnp.where(which.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other
    )
    return rows


def _settle(terms: Terms, rows: Rows, is_done: Array, few: float, is_own: bool) -> Rows:
    """Sweep until only a `few` samples are unsettled. Mark those that need their own Gram matrix."""
    n_known = terms.n_known
    pairs = reference.pair_products(terms.basis) if is_own else None

    def sweep(state: tuple[Rows, Array, Array, Array, int]) -> tuple[Rows, Array, Array, Array, int]:
        before, u, clip, is_done, number = state
        variance = before.variance if is_own else terms.shared_variance
        influence, weights, sums = reference.weigh(
            before.z, u @ terms.basis, before.weights, variance, clip, terms.tail
        )
        mean_weight, after = (
            sums[:, 1:2] / n_known,
            before._replace(u=u, clip=clip, weights=weights, sums=sums),
        )
        gradient = reference.code_gradient(
            u, influence, mean_weight, terms.basis, terms.atom_covariance, terms.bias
        )
        if pairs is None:
            lacks = (sums[:, 0] < terms.mostly * n_known) | (sums[:, 4] > 0)
            after = after._replace(diagonals=1 / (1 + mean_weight * terms.gains), own=lacks)
            step = gradient * after.diagonals
        else:
            lacks, grams = False, weights @ pairs.T + terms.prior[:, 0] + mean_weight * terms.prior[:, 1]
            step, covariances = reference.solve(grams, gradient)
            # A sample that is cut short may have just taken back entries that it does not fit yet.
            widened = jnp.maximum(clip, jnp.max(jnp.abs(influence), axis=1) / 2)
            after = after._replace(
                covariances=covariances, variance=jnp.abs(covariances @ (terms.twice * pairs)), clip=widened
            )
        size = jnp.abs(jnp.vecdot(step, gradient))
        wanted, is_settled = reference.narrow(clip, sums, size, size < terms.tolerance, terms.limits)
        return _either(is_done, before, after), u + step, wanted, is_done | is_settled | lacks, number + 1

    def goes_on(state: tuple[Rows, Array, Array, Array, int]) -> Array:
        return (state[4] < terms.sweeps) & ((jnp.sum(~state[3]) > few) | (state[4] < 2))

    rows, _, _, is_done, _ = jax.lax.while_loop(goes_on, sweep, (rows, rows.u, rows.clip, is_done, 0))
    return rows if is_own else rows._replace(own=rows.own | (~is_done & (jnp.sum(~is_done) > few)))


def _on_rows(which: Array, work: Callable[[Rows, Array], Rows], rows: Rows) -> Rows:
    """Replace these rows by `work(some of them, which of those are only padding)`."""
    count, size = len(which), min(_SOME_ROWS, len(which))

    def some(state: tuple[Rows, Array]) -> tuple[Rows, Array]:
        rows, left = state
        (places,) = jnp.nonzero(left, size=size, fill_value=count)
        part = work(jax.tree.map(lambda each: each.at[places].get(mode="clip"), rows), places == count)
        changed = jax.tree.map(
            lambda whole, each: whole.at[places].set(each, mode="drop"), rows[1:], part[1:]
        )
        return Rows(rows.z, *changed), left.at[places].set(False, mode="drop")

    done: Rows = jax.lax.while_loop(lambda state: state[1].any(), some, (rows, which))[0]
    return done


def _regress(terms: Terms, z: Array, clip: float, is_padding: Array, few: float) -> Rows:
    count, rank, zeros = len(z), len(terms.basis), partial(jnp.zeros, dtype=jnp.float32)
    cold = Rows(
        z,
        zeros((count, rank)),
        zeros(count) + clip,
        zeros(z.shape),
        zeros(z.shape) + terms.variance,
        zeros((count, 5)),
        zeros((count, rank)),
        zeros((count, len(terms.prior))),
        jnp.zeros(count, bool),
    )
    rows = _settle(terms, cold, is_padding, few, is_own=False)
    return _on_rows(rows.own, lambda part, is_done: _settle(terms, part, is_done, 0.0, is_own=True), rows)


@jax.jit
def code(terms: Terms, batch: Array, count: int, few: float) -> Rows:
    """Code the first `count` samples. The others are padding."""
    is_padding, z = jnp.arange(len(batch)) >= count, reference.standardise(batch, terms.centre, terms.noise)
    z = jnp.where(is_padding[:, None], jnp.nan, z)
    rows = _regress(terms, z, terms.first_clip, is_padding, few)

    def reconsidered(part: Rows, is_padding: Array) -> Rows:
        second = _regress(terms, part.z, terms.limits[1], is_padding, 0.0)
        costs = (reference.heavy_tailed_cost(part.z, each.u, terms.basis) for each in (second, part))
        better = part._replace(u=second.u, clip=second.clip, weights=second.weights, sums=second.sums)
        return _either(next(costs) < next(costs) - 1, better, part)

    doubtful = reference.has_many_outliers(rows.sums[:, 0], rows.sums[:, 1], terms.rejected_share)
    return _on_rows(doubtful & (jnp.sum(doubtful) > few), reconsidered, rows)


@jax.jit
def summarise(
    rows: Rows, basis: Array, u: Array, row_weight: Array, scaled_codes: Array
) -> tuple[Array, ...]:
    """Return the weighted sums of the shared and of the own covariances, and the last two of `summaries.from_sums`."""
    influence = jnp.where(rows.weights > 0, rows.weights * (rows.z - u @ basis), 0.0)
    sums = reference.column_sums(rows.z, influence, rows.weights, rows.variance, row_weight)
    return (
        (row_weight * ~rows.own) @ rows.diagonals,
        (row_weight * rows.own) @ rows.covariances,
        scaled_codes.T @ influence,
        sums,
    )


@jax.jit
def split(
    rows: Rows, terms: Terms, batch: Array, u: Array, spread: Array, scales: tuple[Array, Array, Array]
) -> tuple[Array, ...]:
    """Return the outliers, the sums of `reference.split`, the energies, and the fit's variance in half precision."""
    fit, (features, typical, limits) = u @ terms.basis, scales
    sums, positions = (
        energy.reference_sums(rows.z, fit, features),
        energy.reference_positions(rows.z, fit, features),
    )
    energies = energy.per_entry(sums, jnp.sum(energy.energy(u), axis=1), positions, typical)
    variance = jnp.minimum(rows.variance, 6e4).astype(jnp.float16)
    return *reference.split(batch, fit, terms.centre, terms.noise, spread, limits), energies, variance


@partial(jax.jit, static_argnames="size")
def listed(values: Array, size: int) -> tuple[Array, Array]:
    """Return the flat places and the values of the first `size` entries that are not zero."""
    (places,) = jnp.nonzero(values.ravel(), size=size)
    return places.astype(jnp.int32), values.ravel()[places]


@partial(jax.jit, static_argnames="n_listed")
def code_counts(
    counts: Array, model: tuple[Array, ...], limits: tuple[int, float, float], n_listed: int
) -> tuple[Array, ...]:
    """Take the steps of `counts.code_counts` from a cold start. Return the codes, the sums for each feature, each
    sample's surprises in events, the number of bursts, and the places of the first `n_listed` among the non-zeros.

    The `model` is the atoms, the dispersions, the events per count, the events in each atom, and the prior."""
    (atoms, dispersion, worth, whole, prior), (sweeps, tolerance, cutoff) = model, limits
    is_gap, trusting = jnp.isnan(counts), reference_counts.TRUSTING_SWEEPS
    exposure = jnp.maximum(whole - (is_gap * worth) @ atoms.T, reference_counts.LEAST_EXPOSURE * whole)

    def weighed(codes: Array, cutoff: Array) -> tuple[Array, ...]:
        rates = codes @ atoms + reference_counts.LEAST_FIT
        return rates, *reference_counts.weigh(counts, rates, dispersion, cutoff)

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        codes, ahead, run, is_done, number = state
        ratios = weighed(ahead, jnp.float32(jnp.where(number < trusting, reference.LARGEST, cutoff)))[2]
        new = reference_counts.em_step(ahead * (ratios @ atoms.T), prior, exposure, whole)
        metric = (new - codes) / (new + codes + 1e-30) * exposure
        moved, along = (jnp.sum(metric * (new - each), axis=1, keepdims=True) for each in (codes, ahead))
        ahead, run = (
            jnp.maximum(new + run / (run + 3) * (new - codes), new / 2),
            jnp.where(along < 0, 0, run + 1),
        )
        is_settled = (moved < tolerance) & (number > trusting)
        return jnp.where(is_done, codes, new), ahead, run, is_done | is_settled, number + 1

    first = (jnp.where(is_gap, 0, counts) @ worth)[:, None] / (len(atoms) * exposure)
    none = jnp.zeros_like(first[:, :1])
    start = first, first, none, none > 0, 0
    codes = jax.lax.while_loop(lambda state: (state[4] < sweeps) & ~state[3].all(), sweep, start)[0]
    rates, kept, ratios = weighed(codes, cutoff)
    sums = reference_counts.feature_sums(counts, rates, kept, ratios, codes, worth)
    surprises = jnp.sum(reference_counts.surprises(counts, rates) * worth, axis=1, dtype=jnp.float64)
    (bursts,) = jnp.nonzero((kept < counts).ravel(), size=n_listed)
    return (
        codes,
        sums,
        surprises,
        jnp.sum(kept < counts),
        jnp.cumsum(counts != 0, dtype=jnp.int32)[bursts] - 1,
    )

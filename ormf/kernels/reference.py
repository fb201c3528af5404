"""The kernels in plain array code: the definition that `fused` is held to, and what a GPU runs.

All of them take a minibatch (samples × features, where a non-finite entry is a gap), its codes, the atoms
(rank × features) and each feature's noise level. A residual z, in noise levels, pulls on the fit with

    ψ(z) = sign(z) · min(|z|, clip, max(0, reject − |z|))

where `clip` and `reject` are given for each sample. With `reject` infinite this is the Huber function,
z − soft(z, clip), which is what is left of the loss once S has been solved for.
"""

from __future__ import annotations

from typing import Any

from array_api_compat import array_namespace

Array = Any  # of any library that follows the array API

# One wild entry counts as this many noise levels at most, which keeps a sum of squares finite.
LARGEST_SCORE = 1e12
_TINY = 1e-30


def _standardise(batch: Array, codes: Array, atoms: Array, noise: Array) -> tuple[Array, Array]:
    """Residuals in noise levels, zero at the gaps, and where the batch is observed."""
    xp = array_namespace(batch)
    values = xp.astype(batch, xp.float32, copy=False)
    observed = xp.isfinite(values)
    residual = xp.where(observed, values - codes @ atoms, 0.0)
    return residual / noise, xp.astype(observed, xp.float32)


def _pull_size(size: Array, clip: Array, reject: Array) -> Array:
    xp = array_namespace(size)
    return xp.minimum(xp.minimum(size, clip[:, None]), xp.clip(reject[:, None] - size, 0.0, None))


def _weights(size: Array, observed: Array, clip: Array, reject: Array) -> Array:
    """ψ(z) / z, the weight of each entry in the least squares problem that has the same gradient."""
    xp = array_namespace(size)
    size = xp.clip(size, _TINY, None)
    return observed * _pull_size(size, clip, reject) / size


def sweep(
    batch: Array,
    rows: Array,
    codes: Array,
    atoms: Array,
    noise: Array,
    metric: Array,
    clip: Array,
    reject: Array,
) -> tuple[Array, Array, Array]:
    """For each of `rows`: the pull on its codes, Σ min(z², clip²), and how many entries took part.

    `metric` is each feature's weight in the fit; a feature of weight zero takes no part.
    """
    xp = array_namespace(batch)
    z, observed = _standardise(xp.take(batch, rows, axis=0), codes, atoms, noise)
    size, live = xp.abs(z), xp.astype(metric > 0, xp.float32)
    pull = xp.copysign(_pull_size(size, clip, reject), z) * (noise * metric)
    return pull @ atoms.T, xp.minimum(size, clip[:, None]) ** 2 @ live, observed @ live


def curvature(
    batch: Array,
    rows: Array,
    codes: Array,
    atoms: Array,
    noise: Array,
    metric: Array,
    clip: Array,
    reject: Array,
) -> Array:
    """For each of `rows`: the Gram matrix of the atoms, with each entry weighted as that sample weighs it."""
    xp = array_namespace(batch)
    z, observed = _standardise(xp.take(batch, rows, axis=0), codes, atoms, noise)
    weights = _weights(xp.abs(z), observed, clip, reject) * metric
    return xp.stack([weights @ (atoms * atoms[k, :]).T for k in range(atoms.shape[0])], axis=1)


def summarise(
    batch: Array,
    codes: Array,
    atoms: Array,
    noise: Array,
    clip: Array,
    reject: Array,
    gains: Array,
    trust: Array,
) -> tuple[Array, Array]:
    """For each feature: `gains`ᵀ times the pull of its residuals, and five sums over the samples.

    The sums are: observed entries; entries past twice the sample's `clip`; the loss; and, with each sample
    counted by its `trust`, the weights and the weighted z².
    """
    xp = array_namespace(batch)
    z, observed = _standardise(batch, codes, atoms, noise)
    size = xp.abs(z)
    pull = _pull_size(size, clip, reject)
    capped = xp.minimum(size, reject[:, None])
    inner = xp.minimum(size, clip[:, None])
    sums = [
        xp.sum(observed, axis=0),
        xp.sum(xp.astype(size > 2 * clip[:, None], xp.float32), axis=0),
        xp.sum(inner * (2 * capped - inner), axis=0),
        trust @ _weights(size, observed, clip, reject),
        trust @ (pull * capped),
    ]
    return (gains.T @ xp.copysign(pull, z)) * noise, xp.stack(sums)


def split(
    batch: Array, codes: Array, atoms: Array, noise: Array, cutoff: float, unit: float
) -> tuple[Array, Array]:
    """The outliers (residuals past `cutoff` noise levels), and six sums for each sample.

    The sums are: observed entries; outliers; infinite entries; z²; and over the entries that are not
    outliers, the squared residual and the squared value, both in `unit`s.
    """
    xp = array_namespace(batch)
    z, observed = _standardise(batch, codes, atoms, noise)
    values = xp.astype(batch, xp.float32, copy=False)
    residual = xp.where(observed > 0, values - codes @ atoms, 0.0)
    is_outlier = xp.abs(z) > cutoff
    regular = (observed > 0) & ~is_outlier
    terms = [
        observed,
        xp.astype(is_outlier, xp.float32),
        xp.astype(xp.isinf(values), xp.float32),
        xp.clip(xp.abs(z), None, LARGEST_SCORE) ** 2,
        (xp.where(regular, residual, 0.0) / unit) ** 2,
        (xp.where(regular, values, 0.0) / unit) ** 2,
    ]
    return xp.where(is_outlier, residual, 0.0), xp.stack([xp.sum(term, axis=1) for term in terms], axis=1)

"""A learner as named arrays and back, also from the arrays of older store formats."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.errors import OrmfError
from ormf.learner.backends import Backend
from ormf.learner.choosing import learner_type, likelihood_for
from ormf.learner.domain import Domain
from ormf.learner.likelihoods.gaussian import Gaussian
from ormf.learner.likelihoods.poisson import Poisson
from ormf.learner.misfits import Misfits
from ormf.learner.model import Model
from ormf.learner.online import Learner
from ormf.learner.summaries import Summaries
from ormf.settings import LearnerSettings

Arrays = dict[str, np.ndarray]
T = TypeVar("T")

_FROM_SETTINGS = ("settings", "likelihood", "prior", "loss", "constraint", "backend", "coder_type")
_SPARSE_PARTS = ("data", "indices", "indptr", "shape")
_FORMAT_2_NAMES = {"most": "max_rank", "least": "min_rank"}
_FORMAT_2_GAUSSIAN = {
    "model.uncertainty": "model.posterior_covariance",
    "model.doubt": "model.atom_covariance",
    "model.rejected": "model.rejected_share",
    "summaries.slope": "summaries.neg_gradient",
}
_FORMAT_2_POISSON = {
    "model.noise": "model.dispersion",
    "summaries.slope": "summaries.surplus",
    "summaries.freedom": "summaries.rates",
    **dict.fromkeys(
        ["model.uncertainty", "model.doubt", "model.rejected", "model.regimes", "model.floor"], ""
    ),
}


def to_arrays(part: Any, prefix: str = "") -> Arrays:
    arrays: Arrays = (
        {prefix + "likelihood.name": np.array(part.likelihood.name)} if isinstance(part, Learner) else {}
    )
    for name in (each.name for each in fields(part) if each.name not in _FROM_SETTINGS):
        value = getattr(part, name)
        if issparse(value):
            arrays |= {f"{prefix}{name}.{each}": np.asarray(getattr(value, each)) for each in _SPARSE_PARTS}
        elif value is None:
            continue
        elif is_dataclass(value):
            arrays |= to_arrays(value, f"{prefix}{name}.")
        else:
            arrays[prefix + name] = np.asarray(value)
    return arrays


def values_under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the fields that `to_arrays` put directly under `prefix`."""
    found = {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
    return {name: each if each.ndim else each.item() for name, each in found.items() if "." not in name}


def restored(kind: type[T], prefix: str, arrays: Mapping[str, np.ndarray]) -> T:
    """Undo `to_arrays` for a dataclass of arrays, numbers and such dataclasses. A missing field takes its default."""
    values = values_under(prefix, arrays)
    for name, hint in get_type_hints(kind).items():
        part = next((each for each in (hint, *get_args(hint)) if is_dataclass(each)), None)
        if isinstance(part, type) and any(key.startswith(f"{prefix}{name}.") for key in arrays):
            values[name] = restored(part, f"{prefix}{name}.", arrays)
    return kind(**values)


def upgraded(arrays: Arrays, is_poisson: bool) -> Arrays:
    """Give the arrays of format 2 their present names. Counts then borrowed the fields of the Gaussian model."""
    names = _FORMAT_2_NAMES | (_FORMAT_2_POISSON if is_poisson else _FORMAT_2_GAUSSIAN)
    renamed = {names.get(name, name).replace("gauge.", "calibration."): each for name, each in arrays.items()}
    renamed.pop("", None)
    if is_poisson and "model.floor" in arrays:
        renamed["model.unit"] = arrays["model.floor"][0]
    return renamed | {"likelihood.name": np.array(Poisson.name if is_poisson else Gaussian.name)}


def _keeping(settings: LearnerSettings, noise: str) -> LearnerSettings:
    if settings.noise not in ("auto", noise):
        raise OrmfError(
            f"The stored model has {noise} noise, not {settings.noise}; leave --noise out, "
            "or give --overwrite to start over."
        )
    return replace(settings, noise=noise)


def from_arrays(settings: LearnerSettings, backend: type[Backend], arrays: Arrays) -> Learner:
    if "likelihood.name" not in arrays:
        arrays = upgraded(arrays, bool(arrays.get("settings.is_poisson")))
    settings = _keeping(settings, str(arrays["likelihood.name"]))
    n_features, misfits = len(arrays["model.known"]), values_under("misfits.", arrays)
    if "rows" not in misfits:
        *parts, shape = (arrays[f"misfits.rows.{each}"] for each in _SPARSE_PARTS)
        misfits["rows"] = csr_array(tuple(parts), tuple(shape))
    likelihood = likelihood_for(settings, n_features, backend)
    return learner_type(settings, n_features)(
        settings,
        likelihood,
        likelihood.restored(**values_under("model.", arrays)),
        likelihood.summaries_type(**values_under("summaries.", arrays)),
        Misfits(**misfits),
        domain=restored(Domain, "domain.", arrays),
        **values_under("", arrays),
    )


def from_format_1(settings: LearnerSettings, backend: type[Backend], old: Arrays, max_rank: int) -> Learner:
    """That format kept means where this one keeps sums, with codes in a `unit`, and had no priors."""
    settings, (unit, n_steps, n_seen) = _keeping(settings, Gaussian.name), old["scalars"][:3]
    atoms, noise, floor, mean_weight = (
        old[name].astype(np.float64) for name in ("atoms", "noise", "floor", "presence")
    )
    (rank, n_features), mean, known = atoms.shape, old["mean"] * unit, old["count"] > 0
    # Its mean and moments were averaged with unlike weights, so their difference may be slightly negative.
    values, axes = np.linalg.eigh(old["moments"] * unit**2 - np.outer(mean, mean))
    covariance = (axes * np.maximum(values, 0)) @ axes.T
    count = max(float(n_steps if settings.exact else n_seen), 1)
    neg_gradient = old["slack"] * unit**2 * count if len(old["slack"]) else np.zeros_like(atoms)
    weight, likelihood = count * mean_weight * known, likelihood_for(settings, n_features, backend)
    summaries = Summaries(
        count, mean, covariance * count, weight, weight, neg_gradient, weight * noise**2, weight
    )
    model = replace(
        Model.certain(atoms, noise, floor, known).with_codes(mean, covariance), rejected_share=0.0
    )
    return learner_type(settings, n_features)(
        settings,
        likelihood,
        likelihood.restored(**vars(model)),
        summaries,
        Misfits.none(n_features),
        max_rank=settings.rank or max(max_rank, rank),
        min_rank=rank,
        n_seen=int(n_seen),
        n_steps=int(n_steps),
        evidence=old["strengths"],
    )

"""A learner as named arrays and back, also from the arrays of store format 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.device import Device
from ormf.errors import OrmfError
from ormf.learner import learner_type, method_for
from ormf.learner.model import Model
from ormf.learner.online import Learner
from ormf.learner.review import Misfits
from ormf.learner.summaries import Summaries
from ormf.learner.watch import Watch
from ormf.settings import LearnerSettings

Arrays = dict[str, np.ndarray]

_NOT_STORED = ("settings", "method")
_SPARSE_PARTS = ("data", "indices", "indptr", "shape")


def to_arrays(part: Any, prefix: str = "") -> Arrays:
    arrays: Arrays = {}
    if isinstance(part, Learner):
        arrays["settings.is_poisson"] = np.array(part.settings.noise == "poisson")
    for name in (each.name for each in fields(part) if each.name not in _NOT_STORED):
        value = getattr(part, name)
        if issparse(value):
            arrays |= {f"{prefix}{name}.{each}": np.asarray(getattr(value, each)) for each in _SPARSE_PARTS}
            continue
        arrays |= (
            to_arrays(value, f"{prefix}{name}.")
            if is_dataclass(value)
            else {prefix + name: np.asarray(value)}
        )
    return arrays


def values_under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The fields that `to_arrays` put directly under `prefix`."""
    found = {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
    return {name: each if each.ndim else each.item() for name, each in found.items() if "." not in name}


def _keeping(settings: LearnerSettings, noise: str) -> LearnerSettings:
    if settings.noise not in ("auto", noise):
        raise OrmfError(
            f"The stored model has {noise} noise, not {settings.noise}; leave --noise out, "
            "or give --overwrite to start over."
        )
    return replace(settings, noise=noise)


def from_arrays(settings: LearnerSettings, device: Device, arrays: Arrays) -> Learner:
    settings = _keeping(settings, "poisson" if arrays.get("settings.is_poisson") else "gaussian")
    n_features, misfits = len(arrays["model.noise"]), values_under("misfits.", arrays)
    if "rows" not in misfits:
        *parts, shape = (arrays[f"misfits.rows.{each}"] for each in _SPARSE_PARTS)
        misfits["rows"] = csr_array(tuple(parts), tuple(shape))
    return learner_type(settings, n_features)(
        settings,
        Model(method_for(settings, n_features, device), **values_under("model.", arrays)),
        Summaries(**values_under("summaries.", arrays)),
        Misfits(**misfits),
        **values_under("", arrays),
    )


def watch_from_arrays(settings: LearnerSettings, device: Device, arrays: Arrays) -> Watch:
    learner = {name.removeprefix("learner."): each for name, each in arrays.items() if "." in name}
    return Watch(from_arrays(settings, device, learner), **values_under("", arrays))


def from_format_1(settings: LearnerSettings, device: Device, old: Arrays, most: int) -> Learner:
    """That format kept means where this one keeps sums, with codes in a `unit`, and had no priors."""
    settings, (unit, n_steps, n_seen) = _keeping(settings, "gaussian"), old["scalars"][:3]
    atoms, noise, floor, presence = (
        old[name].astype(np.float64) for name in ("atoms", "noise", "floor", "presence")
    )
    (rank, n_features), kind = atoms.shape, learner_type(settings, atoms.shape[1])
    mean, known = old["mean"] * unit, old["count"] > 0
    # Its mean and moments were averaged with unlike weights, so their difference may be slightly negative.
    values, axes = np.linalg.eigh(old["moments"] * unit**2 - np.outer(mean, mean))
    covariance = (axes * np.maximum(values, 0)) @ axes.T
    count = max(float(n_steps if settings.exact else n_seen), 1)
    slope = old["slack"] * unit**2 * count if len(old["slack"]) else np.zeros_like(atoms)
    weight = count * presence * known
    summaries = Summaries(count, mean, covariance * count, slope, weight, weight, weight * noise**2, weight)
    model = Model.certain(method_for(settings, n_features, device), atoms, noise, floor, known)
    model = replace(model.with_codes(mean, covariance), rejected=0.0)
    counts = {"n_seen": int(n_seen), "n_steps": int(n_steps)}
    learner = kind(
        settings, model, summaries, Misfits.none(n_features), settings.rank or max(most, rank), rank
    )
    return replace(learner, evidence=old["strengths"], **counts)  # type: ignore[arg-type]

"""OME-Zarr: the finest level of an image's pyramid, as (frame, [z,] y, x[, channel])."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.times import seconds_in
from ormf.pipeline.sources.views import rearranged

_DIMS = {"t": "frame", "c": "channel"}


def images(groups: Mapping[str, Any], fields: Mapping[str, Field], var: str | None) -> dict[str, Field]:
    """The images among a store's arrays. Coarser levels and label images are there only if `var` asks."""
    found = {}
    for path, group in groups.items():
        ome = group.attrs.get("ome", group.attrs)
        if not isinstance(ome, Mapping) or ("labels" in path.split("/") and var is None):
            continue
        for pyramid in ome.get("multiscales", [])[:1] if isinstance(ome.get("multiscales"), list) else []:
            for level in pyramid.get("datasets", [])[: None if var else 1]:
                if (name := posixpath.join(path, level["path"])) in fields:
                    found[name] = _image(fields[name], pyramid, level)
    return found


def _placement(n_axes: int, *owners: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """The step and the origin along each axis, after the transformations of each owner in turn."""
    steps, origins = np.ones(n_axes), np.zeros(n_axes)
    transformations = [each for owner in owners for each in owner.get("coordinateTransformations", [])]
    for each in transformations:
        scale = np.asarray(each.get("scale", 1))
        steps, origins = steps * scale, origins * scale + each.get("translation", 0)
    return (steps, origins) if transformations else None


def _image(stored: Field, pyramid: Mapping[str, Any], level: Mapping[str, Any]) -> Field:
    axes = pyramid.get("axes", "tczyx")
    axes = [axis if isinstance(axis, Mapping) else {"name": axis} for axis in axes]  # as before version 0.4
    dims = [_DIMS.get(axis["name"].lower(), axis["name"]) for axis in axes]
    placement = _placement(len(axes), level, pyramid)
    kept = [n for n, size in enumerate(stored.shape) if size > 1]
    if "frame" in dims and len(kept) < 3:  # a movie that has only begun
        kept = sorted({*kept, dims.index("frame")})
    if "frame" in (dims[n] for n in kept):
        kept.sort(key=lambda n: dims[n] == "channel")
    attrs, coords = dict(stored.attrs), {}
    for n in kept:
        if placement and (unit := axes[n].get("unit")):
            factor, unit = (
                (seconds, "s") if dims[n] == "frame" and (seconds := seconds_in(unit)) else (1, unit)
            )
            step, origin = (float(each[n]) * factor for each in placement)
            places = origin + np.arange(stored.shape[n]) * step
            coords["time" if dims[n] == "frame" else dims[n]] = Field(places, (dims[n],), {"units": unit})
            attrs |= {"frame_rate": 1 / step} if unit == "s" and step else {}
    named = replace(stored, dims=tuple(dims[n] for n in kept), attrs=attrs, coords=coords)
    if kept == list(range(len(dims))):
        return named
    chunks = stored.chunks and tuple(stored.chunks[n] for n in kept)
    return replace(named, array=rearranged(stored.array, kept), chunks=chunks, read_into=None)

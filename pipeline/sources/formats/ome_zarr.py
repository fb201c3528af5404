"""OME-Zarr: the finest level of an image's pyramid, as (frame, [z,] y, x[, channel])."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.views import rearranged

_DIMS = {"t": "frame", "c": "channel"}
_IN_SECONDS = {"second": 1.0, "millisecond": 1e-3, "minute": 60.0, "hour": 3600.0}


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
                    found[name] = _image(fields[name], pyramid.get("axes", "tczyx"), level)
    return found


def _image(stored: Field, axes: Any, level: Mapping[str, Any]) -> Field:
    axes = [axis if isinstance(axis, Mapping) else {"name": axis} for axis in axes]  # as before version 0.4
    dims = [_DIMS.get(axis["name"].lower(), axis["name"]) for axis in axes]
    steps = next((t["scale"] for t in level.get("coordinateTransformations", []) if "scale" in t), None)
    kept = [n for n, size in enumerate(stored.shape) if size > 1]
    if "frame" in dims and len(kept) < 3:  # a movie that has only begun
        kept = sorted({*kept, dims.index("frame")})
    if "frame" in (dims[n] for n in kept):
        kept.sort(key=lambda n: dims[n] == "channel")
    attrs, coords = dict(stored.attrs), {}
    for n in kept:
        if steps and (unit := axes[n].get("unit")):
            name = "time" if dims[n] == "frame" else dims[n]
            step, unit = (steps[n] * _IN_SECONDS[unit], "s") if unit in _IN_SECONDS else (steps[n], unit)
            coords[name] = Field(np.arange(stored.shape[n]) * float(step), (dims[n],), {"units": unit})
            attrs |= {"frame_rate": 1 / step} if unit == "s" and step else {}
    named = replace(stored, dims=tuple(dims[n] for n in kept), attrs=attrs, coords=coords)
    if kept == list(range(len(dims))):
        return named
    chunks = stored.chunks and tuple(stored.chunks[n] for n in kept)
    return replace(named, array=rearranged(stored.array, kept), chunks=chunks, read_into=None)

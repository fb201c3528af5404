"""What was taken as time, as labels and as features, in words."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ormf.pipeline.sources.base import Source
from ormf.pipeline.sources.matching import listed
from ormf.pipeline.sources.tables.names import is_time_name
from ormf.pipeline.sources.times import calendar_of


def describe_reading(source: Source) -> dict[str, str]:
    layout, roles = source.layout, source.status.roles
    sizes = ", ".join(f"{dim}: {size:,}" for dim, size in layout.features.items())
    features = roles.get("Features") or f"{source.variable or ''} ({sizes})".lstrip()
    if any(part.seconds for part in source.parts):  # whose coordinates would take decoding
        return {"Time axis": "each frame's own time", "Labels": "clip, clip_frame", "Features": features}
    dim, steps = next(iter(layout.samples.items()))
    first, last = (source.sample_coords(at, at + 1) if steps else {} for at in (0, steps - 1))
    times = sorted((name for name in first if _is_time(name, first[name])), key=lambda name: name != dim)
    time = f"none was found; the samples are in the input's order{'' if roles else f', along {dim}'}"
    for name in times[:1]:
        time = ", in ".join([roles.get("Time", name), *filter(None, [first[name].attrs.get("units")])])
        if first[name].dtype.kind == "M" and name in last:
            ends = (np.datetime_as_string(each[name].values.flat[0], "s") for each in (first, last))
            time += ", from {} to {}".format(
                *(each.replace("NaT", "no time").replace("T", " ") for each in ends)
            )
    labels = roles.get("Labels", listed([name for name in first if name not in times]))
    facts = {"Time axis": time, "Labels": labels or "none", "Features": features}
    return facts | ({"Left out": roles["Left out"]} if roles.get("Left out") else {})


def _is_time(name: str, labels: xr.Variable) -> bool:
    return bool(calendar_of(labels) or (is_time_name(name) and labels.dtype.kind in "iufm"))

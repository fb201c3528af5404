"""HyperSpy's files: a sample for each position of the scan. They are plain HDF5, so HyperSpy is not needed."""

from __future__ import annotations

import posixpath
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.fields import Field, text_of
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5
from ormf.pipeline.sources.variables import choose_one, open_array

_UNSET = ("", "_None_", "<undefined>")


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    signals = dict(hdf5.open_root(file, resources)["Experiments"])
    shapes = {name: group["data"].shape for name, group in signals.items()}
    signal = signals[choose_one(shapes, shapes, request.var, file.label)]
    stored = hdf5.as_field(signal["data"])
    axes = [signal[f"axis-{number}"] for number in range(len(stored.shape))]
    scanned = [number for number, axis in enumerate(axes) if axis.attrs.get("navigate")]
    dims: list[str] = []
    for number, (axis, size) in enumerate(zip(axes, stored.shape, strict=True)):
        name, units = text_of(axis.attrs, "name"), text_of(axis.attrs, "units")
        if name in _UNSET or name in dims:
            name = f"{'navigation' if number in scanned else 'signal'}_{number}"
        dims.append(name)
        values = axis.get("axis", axis.attrs.get("axis"))  # where its steps are uneven
        if values is None and "scale" in axis.attrs:
            values = axis.attrs["offset"] + axis.attrs["scale"] * np.arange(size)
        if values is not None:
            stored.coords[name] = Field(values, (name,), {} if units in _UNSET else {"units": units})
    stored.dims = tuple(dims)
    asked = request.sample_dims or tuple(dims[number] for number in scanned)
    source = open_array(stored, replace(request, sample_dims=asked), file.label)
    source.variable = posixpath.basename(signal.name) if len(signals) > 1 else None
    return source

"""What GDAL and GeoTIFF add to a TIFF: bands, nodata, a mask, a scale and a place on the map."""

from __future__ import annotations

import itertools
import logging
import math
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ormf.pipeline.sources.boxes import Box, extent, overlap, within
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.packing import Packing
from ormf.pipeline.sources.views import View

_ROLES = {"scale": "scale_factor", "offset": "add_offset", "unittype": "units"}
_RGB, _YCBCR = 2, 6  # values of the photometric tag
_PIXEL_IS_POINT, _USER_DEFINED = 2, 32767  # values of GeoTIFF's keys

# tifffile complains of a nodata that it cannot cast, and takes 0 instead. The tag is read here.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def has_bands(page: Any) -> bool:
    """Whether the values of a pixel are measurements, rather than a colour and its transparency."""
    n_bands = page.samplesperpixel - sum(map(bool, page.extrasamples))
    is_photograph = page.photometric in (_RGB, _YCBCR) and not page.is_geotiff
    return page.imagedepth == 1 and n_bands > (3 if is_photograph else 1)


def bands(page: Any) -> Field:
    """As (band, y, x), of which only the tiles or strips that are asked for are decoded."""
    shape = page.samplesperpixel, page.imagelength, page.imagewidth
    tile = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, shape[2])
    chunks, handle = (page.shaped[-1], *tile), page.parent.filehandle
    counts = [math.ceil(size / chunk) for size, chunk in zip(shape, chunks, strict=True)]

    def read(box: Box) -> np.ndarray:
        out = np.full(extent(box), page.nodata, page.dtype)
        spans = (range(side.start // n, -(-side.stop // n)) for side, n in zip(box, chunks, strict=True))
        for place in itertools.product(*spans):
            if size := page.databytecounts[number := int(np.ravel_multi_index(place, counts))]:
                handle.seek(page.dataoffsets[number])
                values = page.decode(handle.read(size), number, jpegtables=page.jpegtables)[0]
                whole = tuple(slice(at * n, (at + 1) * n) for at, n in zip(place, chunks, strict=True))
                both = overlap(whole, box)
                out[within(both, box)] = np.moveaxis(values[0], -1, 0)[within(both, whole)]
        return out

    n_bands = shape[0] - sum(map(bool, page.extrasamples[-1:]))  # without alpha
    dims = ("channel" if n_bands == 3 else "band", "y", "x")  # three also serve as a picture's colours
    return Field(View((n_bands, *shape[1:]), page.dtype, read), dims, chunks=chunks)


def described(stored: Field, page: Any, mask: Any) -> Field:
    """`stored` as its `page` describes it. `mask` is a page that is 0 where there are no values, or None."""
    dims = stored.dims or ()
    axis = next((dims.index(dim) for dim in ("band", "channel") if dim in dims), None)
    own: list[dict[str, Any]] = [_nodata(page) for _ in range(1 if axis is None else stored.shape[axis])]
    for item in ElementTree.fromstring(page.tags.valueof("GDAL_METADATA") or "<none/>").iter("Item"):
        name, band = _ROLES.get(item.get("role", "")), int(item.get("sample", 0))
        if name and item.text and band < len(own):
            own[band][name] = item.text if name == "units" else float(item.text)
    if all(each == own[0] for each in own) and mask is None:
        return _placed(replace(stored, attrs=stored.attrs | own[0]), page)
    packings = [Packing.of(stored.dtype, each) for each in own]
    is_valid = None if mask is None else bands(mask).array

    def read(box: Box) -> np.ndarray:
        numbers, out = stored.array[box], np.empty(extent(box))
        for band, packing in enumerate(packings[slice(None) if axis is None else box[axis]]):
            where: Any = ... if axis is None else (*[slice(None)] * axis, band)
            packing.unpack(numbers[where], out[where])
        if is_valid is not None:
            at = dims.index("y")
            is_gap = is_valid[(slice(None), *box[at : at + 2])][0] == 0
            np.copyto(out, np.nan, where=is_gap.reshape(is_gap.shape + (1,) * (len(dims) - at - 2)))
        return out

    units = {each.get("units") for each in own}
    attrs = stored.attrs | ({"units": units.pop()} if len(units) == 1 and any(units) else {})
    return _placed(replace(stored, array=View(stored.shape, np.float64, read), attrs=attrs), page)


def _nodata(page: Any) -> dict[str, Any]:
    """The page takes it too, for the tiles that a sparse file leaves out."""
    try:
        mark = float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:
        return {}
    marks = [mark]
    # Programs write the lowest float with too few digits, or give that of a wider type.
    if page.dtype.kind == "f" and math.inf > abs(mark) > 0.99999 * (most := float(np.finfo(page.dtype).max)):
        marks = [math.copysign(most, mark), math.copysign(min(most, abs(mark)), mark)]
    gaps = Packing.of(page.dtype, {"missing_value": marks}).gaps
    page.nodata = gaps[0] if gaps else mark if page.dtype.kind == "f" else 0
    return {"_FillValue": gaps[0], **({"missing_value": gaps[1]} if len({*gaps}) > 1 else {})} if gaps else {}


def _placed(stored: Field, page: Any) -> Field:
    """With the centres of its pixels, and its projection if that has an EPSG code."""
    step, tie = (page.tags.valueof(name, ()) for name in ("ModelPixelScaleTag", "ModelTiepointTag"))
    matrix, keys = page.tags.valueof("ModelTransformationTag"), page.geotiff_tags or {}
    if len(step) and len(tie) == 6:
        axes = {"x": (tie[3] - tie[0] * step[0], step[0]), "y": (tie[4] + tie[1] * step[1], -step[1])}
    elif matrix and not matrix[1] and not matrix[4]:
        axes = {"x": (matrix[3], matrix[0]), "y": (matrix[7], matrix[5])}
    else:
        return stored
    is_projected = "ProjectedCSTypeGeoKey" in keys
    centre = 0 if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT else 0.5
    for (dim, (edge, size)), name in zip(axes.items(), ("longitude", "latitude"), strict=True):
        attrs = {"standard_name": f"projection_{dim}_coordinate" if is_projected else name} if keys else {}
        places = edge + (np.arange(stored.shape[(stored.dims or ()).index(dim)]) + centre) * size
        stored.coords[dim] = Field(places, (dim,), attrs | {"axis": dim.upper()})
    code = int(keys.get("ProjectedCSTypeGeoKey" if is_projected else "GeographicTypeGeoKey", _USER_DEFINED))
    if code != _USER_DEFINED:
        stored.coords["crs"] = Field(np.zeros((), np.int32), (), {"spatial_ref": f"EPSG:{code}"})
        stored.attrs["grid_mapping"] = "crs"
    return stored

import av
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from report.report_data import CLIP_TIMES, HOSTILE, moving_square

from ormf.pipeline import factorize, separate


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A CSV of rank 2 with hostile labels and two planted outliers, and its result."""
    folder, rng = tmp_path_factory.mktemp("table"), np.random.default_rng(0)
    values = rng.normal(size=(600, 2)) @ rng.normal(size=(2, 10)) + 0.01 * rng.normal(size=(600, 10))
    values[123, 0] += 40
    values[456, 1] -= 25
    rows = [f"row {number}" for number in range(600)]
    rows[123], rows[456] = HOSTILE[0], HOSTILE[1]
    columns = [*HOSTILE, *(f"sensor {number}" for number in range(10 - len(HOSTILE)))]
    frame = pd.DataFrame(values, pd.Index(rows, name="id"), columns)
    frame.to_csv(folder / "table.csv")
    factorize(folder / "table.csv", folder / "table.zarr")
    return frame, folder / "table.zarr"


@pytest.fixture(scope="session")
def field(tmp_path_factory):
    """Daily maps with land, stored longitude first, and their result."""
    folder, rng = tmp_path_factory.mktemp("field"), np.random.default_rng(1)
    values = np.tensordot(rng.normal(size=(80, 2)), rng.normal(size=(2, 12, 9)), 1)
    values += 0.01 * rng.normal(size=values.shape)
    values[:, :3, :2] = np.nan
    values[40, 7, 5] += 30
    coords = {
        "time": pd.date_range("2020-01-01", periods=80),
        "lon": ("lon", np.arange(12) * 2.5 + 100, {"units": "degrees_east"}),
        "lat": ("lat", 40 - np.arange(9) * 5.0, {"units": "degrees_north"}),
    }
    data = xr.DataArray(values, coords, ("time", "lon", "lat"), "sst", {"units": "K"})
    data.to_zarr(folder / "input.zarr", consolidated=False)
    factorize(folder / "input.zarr", folder / "field.zarr")
    return data, folder / "field.zarr"


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A lossless clip of odd size with uneven times: its frames, true masks and result."""
    folder, (frames, masks) = tmp_path_factory.mktemp("clip"), moving_square()
    with av.open(folder / "clip.mkv", "w") as movie:
        stream = movie.add_stream("ffv1", 1000, height=frames.shape[1], width=frames.shape[2], pix_fmt="bgr0")
        for pixels, time in zip(frames, CLIP_TIMES, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = round(1000 * time)
            movie.mux(stream.encode(frame))
        movie.mux(stream.encode())
    separate(folder / "clip.mkv", folder / "clip.zarr")
    return frames, masks, folder / "clip.zarr"

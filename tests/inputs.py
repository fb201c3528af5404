"""An input for each job, in each format, written by the format's usual library."""

import av
import h5py
import numpy as np
import pandas as pd
import scipy.io
import tifffile
import xarray as xr
import zarr
from PIL import Image


def _table(data):
    return pd.DataFrame(data).add_prefix("sensor ")


def _hdf5(path, data):
    with h5py.File(path, "w") as file:
        file["readings"] = data


def _anndata(path, data):
    import anndata

    anndata.AnnData(data).write_h5ad(path)


MATRIX_WRITERS = {
    "npy": np.save,
    "zarr": lambda path, data: zarr.create_array(path, data=data, chunks=(256, data.shape[1])),
    "nc": lambda path, data: xr.DataArray(data, dims=("time", "place"), name="readings").to_netcdf(path),
    "h5": _hdf5,
    "h5ad": _anndata,
    "mat": lambda path, data: scipy.io.savemat(path, {"readings": data}),
    "tif": lambda path, data: tifffile.imwrite(path, data.reshape(len(data), 10, -1), compression="zlib"),
    "parquet": lambda path, data: _table(data).to_parquet(path),
    "csv": lambda path, data: _table(data).to_csv(path, index=False),
}


def write_matrix(path, data):
    MATRIX_WRITERS[path.suffix[1:]](path, data)
    return path


def write_video(path, frames):
    with av.open(path, "w") as container:
        (height, width), options = frames[0].shape[:2], {"crf": "16", "preset": "veryfast"}
        stream = container.add_stream("libx264", rate=25, options=options, height=height, width=width)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return path


def write_noisy_image(path, side):
    """Stripes, with a tenth of the pixels black or white. Returns the clean stripes."""
    y, x = np.mgrid[:side, :side]
    clean = (128 + 90 * np.sin(x / 3 + y / 7)).astype(np.uint8)
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(clean.shape) < 0.1, rng.choice([0, 255], clean.shape), clean)
    Image.fromarray(noisy.astype(np.uint8)).save(path)
    return clean


def write_clubs(path, n_nodes):
    """An edge list of clubs of 20 nodes, within which half of the pairs are linked, and a few links besides."""
    rng = np.random.default_rng(0)
    pairs = np.argwhere(np.tri(20, k=-1)) + np.arange(0, n_nodes, 20)[:, None, None]
    edges = np.r_[pairs[rng.random(pairs.shape[:2]) < 0.5], rng.integers(n_nodes, size=(n_nodes // 4, 2))]
    pd.DataFrame(edges, columns=["source", "target"]).to_csv(path, index=False)
    return path

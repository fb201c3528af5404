"""`modes()` beside xeofs on monthly sea temperature, with and without latitude weights.

python benchmarks/modes.py DATA    # holds matrices/hadisst.nc
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
import xeofs
from support import row

from ormf.pipeline import factorize, open_result


def main(data: Path) -> None:
    path = data / "matrices/hadisst.nc"
    row("Weights", "Mode", "Correlation of patterns", "Of scores", "Share", "xeofs's")
    with tempfile.TemporaryDirectory() as folder, xr.open_dataarray(path) as field:
        factorize(path, f"{folder}/out.zarr")
        result = open_result(f"{folder}/out.zarr")
        for name, weights in (("none", None), ("√cos(lat)", np.sqrt(np.cos(np.deg2rad(result["lat"]))))):
            peer = xeofs.single.EOF(4, use_coslat=weights is not None, solver="full").fit(field, "time")
            modes = result.modes(weights).sel(mode=[1, 2, 3, 4]).compute()
            patterns = abs(xr.corr(modes["patterns"], peer.components(), ("lat", "lon")))
            scores = abs(xr.corr(modes["scores"], peer.scores(), "time"))
            figures = patterns, scores, modes["explained_variance_ratio"], peer.explained_variance_ratio()
            for mode in modes["mode"].values:
                row(name, mode, *(f"{float(each.sel(mode=mode)):.4f}" for each in figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

import tracemalloc

import numpy as np
import pandas as pd
import xarray as xr

from ormf.pipeline import export, factorize, open_result
from ormf.pipeline.store.schema import encode_labels


def test_one_long_label_does_not_widen_the_others():
    labels = xr.Variable("row", np.array(["x" * 5000, *["ok"] * 5000], object))
    tracemalloc.start()
    stored, peak = encode_labels(labels, {})[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stored.tolist() == labels.values.tolist() and peak < 1e6


def test_dates_before_1678_come_back_as_dates(tmp_path):
    days, values = np.datetime64("1659-01-01") + np.arange(20), np.random.default_rng(0).normal(size=(20, 3))
    factorize(pd.DataFrame(values).assign(date=days.astype(str)), tmp_path / "out.zarr", rank=1)
    np.testing.assert_array_equal(open_result(tmp_path / "out.zarr").date, days)
    export(tmp_path / "out.zarr", tmp_path / "scores.csv")
    assert pd.read_csv(tmp_path / "scores.csv").date[1] == "1659-01-02 00:00:00"

import tracemalloc

import numpy as np
import xarray as xr

from ormf.pipeline.store.schema import encode_labels


def test_one_long_label_does_not_widen_the_others():
    labels = xr.Variable("row", np.array(["x" * 5000, *["ok"] * 5000], object))
    tracemalloc.start()
    stored, peak = encode_labels(labels, {})[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stored.tolist() == labels.values.tolist() and peak < 1e6

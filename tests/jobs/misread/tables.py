"""The tables behind `stores.tar.xz`, which the release that wrote format 2 read differently.

To make the stores again, run this file with that release, in an empty folder.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

TIMES = pd.date_range("2025-03-13", periods=72, freq="h")
_RANDOM = np.random.RandomState(0)  # whose stream never changes
VALUES = (_RANDOM.randn(72, 1) * [3, -2, 5, 1] + [10, 30, 50, 70] + _RANDOM.randn(72, 4) / 10).round(2)
LABELS = {
    "twelve-hour": {"time": TIMES.strftime("%m/%d/%Y %I:%M:%S %p")},
    "date-and-time": {"Date": TIMES.strftime("%Y-%m-%d"), "Time": TIMES.strftime("%H:%M")},
    "epoch": {"time": (TIMES - pd.Timestamp(0)) // pd.Timedelta("1ms")},
    "newest-first": {"time": TIMES},
    "trailing-comma": {"time": TIMES},
}


def write(folder, kind, days):
    """A file for each day, with the same size and time whenever it is written."""
    (folder / kind).mkdir(exist_ok=True)
    frame = pd.DataFrame(LABELS[kind]).join(pd.DataFrame(VALUES, columns=list("abcd")))
    for day in days:
        rows = frame[24 * day : 24 * day + 24][:: -1 if kind == "newest-first" else 1]
        header, *lines = rows.to_csv(index=False).splitlines()
        path, ending = folder / kind / f"{day}.csv", ",\n" if kind == "trailing-comma" else "\n"
        path.write_bytes(f"{header}\n{ending.join(lines)}{ending}".encode())
        os.utime(path, (1.7e9, 1.7e9))
    return folder / kind


if __name__ == "__main__":
    from ormf.pipeline import factorize

    for kind in LABELS:
        factorize(write(Path.cwd(), kind, [0, 1]), f"{kind}.zarr", rank=2)
        shutil.rmtree(kind)
        Path(f".{kind}.zarr.lock").unlink(missing_ok=True)
    shutil.make_archive(str(Path(__file__).with_name("stores")), "xztar")

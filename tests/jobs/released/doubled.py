"""The histories behind `doubled.tar.xz`, in whose stores the release that wrote format 2 took rows twice.

To make them again, run this file with that release, in an empty folder.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

_RANDOM = np.random.RandomState(0)  # whose stream never changes
TABLE = pd.DataFrame(
    (_RANDOM.randn(120, 1) * [3, -2, 5, 1] + [10, 30, 50, 70] + _RANDOM.randn(120, 4) / 10).round(2),
    pd.date_range("2025-03-13", periods=120, freq="h", name="time"),
    list("abcd"),
)
_DAYS = {f"d{day}": TABLE[24 * day : 24 * day + 24] for day in range(4)}
_WRONG = TABLE[24:48] + [0, 9, 0, 0]  # noqa: RUF005
HISTORIES = {
    "rolling": [{"e1": TABLE[:48]}, {"e2": TABLE[24:72]}, {"e3": TABLE[48:96]}],
    "merged": [_DAYS, {"all": TABLE[:72], "d3": TABLE[72:96]}],
    "kept": [_DAYS, _DAYS | {"all": TABLE[:72]}],
    "split": [{"all": TABLE[:96]}, _DAYS],
    "reissued": [_DAYS | {"d1": _WRONG}, {name.replace("d1", "d1_v2"): day for name, day in _DAYS.items()}],
    "sites": [{"north": TABLE[:96], "south": TABLE[:96] + 1}],
}
"""The files that each folder had for each run."""
FIRST = {"first": TABLE.shift(-120, "h")[-4:]}
"""One more, since that release refused a folder in which no file had stayed."""


def write(folder, files):
    """With the same sizes and times whenever they are written."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, table in files.items():
        table.to_csv(folder / f"{name}.csv", lineterminator="\n")
        os.utime(folder / f"{name}.csv", (1.7e9, 1.7e9))
    return folder


if __name__ == "__main__":
    from ormf.pipeline import factorize

    for name, runs in HISTORIES.items():
        for files in runs:
            factorize(write(Path(name), files | FIRST), f"{name}.zarr", rank=2)
        shutil.rmtree(name)
        Path(f".{name}.zarr.lock").unlink(missing_ok=True)
    shutil.make_archive(str(Path(__file__).with_name("doubled")), "xztar")

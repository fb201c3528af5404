"""Every job through the Python function, the flow and the command, beside a plain read of the same input.

    python benchmarks/interfaces.py [--sizes small large] [--jobs factorize] [--formats csv] [--ways command]

The plain read is the format's usual library reading all of the input into memory. The function and the flow run
in this process, with libraries and kernels loaded, and the flow on a server that is already up; a flow also writes
the report. The command is a new process. `rerun` is the command again, with nothing new. Inputs are in the page cache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from support import plant, row, seconds  # also puts the tests' helpers on the path

# isort: split
import av
import dask.array
import h5py
import inputs
import numpy as np
import pandas as pd
import scipy.io
import tifffile
import xarray as xr
from PIL import Image

import ormf.flows
from ormf.flows.server import local_server
from ormf.pipeline.catalog import JOBS, TOOLS
from ormf.video.scene import generate_scene


@dataclass(frozen=True)
class Size:
    matrix: tuple[int, int]
    video: tuple[int, int, int]
    image_side: int
    n_nodes: int


SIZES = {
    "tiny": Size((300, 40), (40, 48, 64), 48, 100),
    "small": Size((2000, 200), (150, 120, 160), 256, 1000),
    "large": Size((40_000, 1000), (600, 480, 640), 1024, 50_000),
}
WAYS = ("function", "flow", "command", "rerun")
ENTRIES = {entry.identifier: entry for entry in (*JOBS.values(), TOOLS["report"], TOOLS["export"])}


def _read_hdf5(path: Path, name: str) -> Any:
    with h5py.File(path) as file:
        return file[name][:]


def _read_video(path: Path) -> None:
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            frame.to_ndarray(format="rgb24")


READERS: dict[str, Callable[[Path], Any]] = {
    "npy": np.load,
    "zarr": lambda path: dask.array.from_zarr(str(path)).compute(),
    "nc": xr.load_dataset,
    "h5": partial(_read_hdf5, name="readings"),
    "h5ad": partial(_read_hdf5, name="X"),
    "mat": scipy.io.loadmat,
    "tif": tifffile.imread,
    "parquet": pd.read_parquet,
    "csv": pd.read_csv,
    "mp4": _read_video,
    "png": lambda path: np.asarray(Image.open(path)),
    "result": lambda path: xr.open_zarr(path).load(),
}


@dataclass(frozen=True)
class Case:
    job: str
    format: str
    paths: tuple[Path, ...]
    """The job's arguments before its output."""
    output_suffix: str
    input: Path


def cases(job: str, size: Size, formats: list[str], folder: Path) -> Iterator[Case]:
    """Inputs and models are made when a job first needs them, and shared by the jobs that follow."""

    def made(name: str, write: Callable[[Path], object]) -> Path:
        if not (folder / name).exists():
            write(folder / name)
        return folder / name

    def matrix(suffix: str) -> Path:
        return made(f"in.{suffix}", lambda path: inputs.write_matrix(path, _planted(size.matrix)))

    def model(learn: str, source: Path) -> Path:
        return made(f"{learn}.zarr", partial(ENTRIES[learn].function, source))

    if job == "factorize":
        yield from (Case(job, each, (matrix(each),), "zarr", matrix(each)) for each in formats)
    elif job == "apply":
        yield Case(job, "zarr", (model("factorize", matrix("zarr")), matrix("zarr")), "zarr", matrix("zarr"))
    elif job in ("report", "export"):
        result = model("factorize", matrix("zarr"))
        yield Case(job, "result", (result,), "html" if job == "report" else "csv", result)
    elif job == "separate":
        video = made("in.mp4", lambda path: inputs.write_video(path, generate_scene(*size.video)[0]))
        yield Case(job, "mp4", (video,), "zarr", video)
    elif job == "denoise":
        image = made("in.png", lambda path: inputs.write_noisy_image(path, size.image_side))
        yield Case(job, "png", (image,), "png", image)
    else:
        graph = made("edges.csv", lambda path: inputs.write_clubs(path, size.n_nodes))
        if job == "network_learn":
            yield Case(job, "csv", (graph,), "zarr", graph)
        else:
            pairs = (graph,) if job == "network_score" else ()
            yield Case(job, "csv", (model("network_learn", graph), graph, *pairs), "csv", graph)


@cache
def _planted(shape: tuple[int, int]) -> np.ndarray:
    return plant(*shape, rank=5, outliers=0.02).data


def measure(case: Case, way: str, repeats: int, folder: Path) -> float | None:
    """Seconds, or None where the job cannot be run in this way."""
    entry = ENTRIES[case.job]
    outputs = (folder / "outputs" / f"{number}.{case.output_suffix}" for number in count())

    def command(*paths: Path) -> None:
        words = [sys.executable, "-P", "-m", "ormf.flows", *entry.name.split(), *paths]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

    if (way == "flow" and entry.name not in JOBS) or (way == "rerun" and case.output_suffix != "zarr"):
        return None
    run = getattr(ormf.flows, case.job) if way == "flow" else entry.function if way == "function" else command
    (folder / "outputs").mkdir()
    try:
        if way == "rerun":
            entry.function(*case.paths, output := next(outputs))
            return seconds(lambda: run(*case.paths, output), repeats)
        return seconds(lambda: run(*case.paths, next(outputs)), repeats)
    finally:
        shutil.rmtree(folder / "outputs")


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path])) / 1e6


def start_prefect(stack: ExitStack, home: str, port: int) -> None:
    """A server of its own. Only this process is told of it, so that the commands run without Prefect."""
    os.environ.update(PREFECT_HOME=home, PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    stack.enter_context(temporary_settings({PREFECT_API_URL: stack.enter_context(local_server(port))}))
    stack.callback(EventsWorker.drain_all)
    stack.callback(APILogWorker.drain_all)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    for name, choices in (("jobs", ENTRIES), ("formats", inputs.MATRIX_WRITERS), ("ways", WAYS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--repeats", type=int, default=1, help="report the median of so many timings")
    parser.add_argument("--folder", help="where to write for the while (default: the temporary folder)")
    parser.add_argument("--port", type=int, default=4271, help="of the Prefect server")
    given = parser.parse_args()
    os.environ.pop("PREFECT_API_URL", None)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=given.folder))).resolve()
        if "flow" in given.ways:
            start_prefect(stack, str(scratch / "prefect"), given.port)
        row("Size", "Job", "Input", "MB", "Plain read, s", *(f"{way}, s (× read)" for way in given.ways))
        row(*["---"] * (5 + len(given.ways)))
        # The first round is not shown: it compiles the kernels and loads the libraries.
        for number, size in enumerate(["tiny", *given.sizes]):
            (folder := scratch / str(number)).mkdir()
            ways = given.ways if number else sorted({"function"} | {"flow"} & set(given.ways))
            for job in given.jobs:
                for case in cases(job, SIZES[size], given.formats, folder):
                    read = seconds(partial(READERS[case.format], case.input), max(given.repeats, 3))
                    timings = [measure(case, way, given.repeats if number else 1, folder) for way in ways]
                    cells = ["" if each is None else f"{each:.2f} ({each / read:,.1f})" for each in timings]
                    if number:
                        row(size, job, case.format, megabytes(case.input), read, *cells)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()

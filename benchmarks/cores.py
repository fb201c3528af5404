"""What caps a job on many cores, measured on few: `python benchmarks/cores.py FOLDER [NAME ...]`.

The GIL's share is the time in which py-spy finds it held, over the job's CPU time. The tasks run one by one, since with
more threads than cores one that holds the GIL is often off its core. For the longest chain, the job plans
for 64 cores, and its tasks then run one by one and are timed. Work outside any task is all on the chain.
"""

import argparse
import graphlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import dask.core
import dask.local
import dask.system
import dask.threaded
from dask._task_spec import convert_legacy_graph

from ormf.kernels import threads
from ormf.pipeline.engine import ahead

CORES, SAMPLES_A_SECOND = 64, 200


class Chain:
    """A clock that stands still while a task is off the longest chain."""

    aside = 0.0

    def now(self) -> float:
        return time.process_time() - self.aside

    def timed(self, task: Callable[[], object]) -> tuple[object, float]:
        began = self.now()
        return task(), self.now() - began

    def share_out(self, work: Callable[[int, int], object], n_items: int, piece: int, n_entries: int) -> None:
        busy = [0.0] * threads.worthwhile(-(-n_items // piece), n_entries)
        for start in range(0, n_items, piece):
            seconds = self.timed(partial(work, start, min(start + piece, n_items)))[1]
            busy[busy.index(min(busy))] += seconds
        self.aside += sum(busy) - max(busy)

    def run_ranges(
        self, work: Callable[[int, int], object], n_items: int, n_entries: int | None = None
    ) -> None:
        count = threads.worthwhile(n_items, n_entries)
        busy = [
            self.timed(partial(work, n_items * k // count, n_items * (k + 1) // count))[1]
            for k in range(count)
        ]
        self.aside += sum(busy) - max(busy)

    def get(self, graph: dict, keys: list, **_: object) -> list:
        tasks = convert_legacy_graph(graph)
        needs = {key: task.dependencies for key, task in tasks.items()}
        left = {key: len(users) + (key in keys) for key, users in dask.core.reverse_dict(needs).items()}
        results, ends = {}, {}
        for key in graphlib.TopologicalSorter(needs).static_order():
            inputs, longest = {each: results[each] for each in needs[key]}, max(ends.values(), default=0)
            results[key], seconds = self.timed(partial(tasks[key], inputs))
            ends[key] = seconds + max((ends[each] for each in needs[key]), default=0)
            self.aside += seconds - max(ends[key] - longest, 0)
            for each in needs[key]:
                left[each] -= 1
                results[each] = results[each] if left[each] else None
        return [results[key] for key in keys]


class InTurn:
    """A pool whose tasks run at once. Only the longest is on the chain, since nothing but the end waits for them."""

    def __init__(self, chain: Chain, *_: object, **__: object) -> None:
        self.chain, self.longest = chain, 0.0

    def submit(self, function: Callable[..., object], *arguments: object) -> Future:
        result, seconds = self.chain.timed(partial(function, *arguments))
        self.chain.aside, self.longest = self.chain.aside + seconds, max(self.longest, seconds)
        (future := Future()).set_result(result)
        return future

    def shutdown(self) -> None:
        self.chain.aside -= self.longest


def jobs(folder: Path) -> dict[str, Callable[[bool], Callable[[], object]]]:
    """Each makes an input of a GB or more, or a small one of its kind, and returns the work on it."""
    import numpy as np
    import zarr
    from reading import write_files
    from support import plant, write_matrix

    from ormf import ORMF, pipeline

    def job(path: Path | str, run: Callable[..., object] = pipeline.factorize) -> Callable[[], object]:
        shutil.rmtree(folder / "out.zarr", ignore_errors=True)
        return partial(run, path, folder / "out.zarr")

    def matrix(n: int, d: int, is_large: bool) -> Callable[[], object]:
        path = folder / f"{(n := n if is_large else n // 16)}x{d}.zarr"
        return job(path if path.exists() else write_matrix(path, n, d, (2**21 // d, d), rank=6, whole=False))

    def repeated(name: str, make: Callable[[], np.ndarray], times: int) -> Path:
        if not (path := folder / f"{name}-{times}.zarr").exists():
            block = make()
            chunks = (2**21 // block[0].size, *block.shape[1:])
            array = zarr.create_array(path, shape=(0, *block.shape[1:]), chunks=chunks, dtype=block.dtype)
            for _ in range(times):
                array.append(block)
        return path

    rng = np.random.default_rng(0)

    def gaps() -> np.ndarray:
        return np.where(rng.random((8192, 2048)) < 0.2, np.nan, plant(8192, 2048, 6).data).astype("f4")

    def counts() -> np.ndarray:
        return rng.poisson(rng.gamma(0.5, 2, (8192, 6)) @ rng.gamma(0.3, 1, (6, 2048))).astype("f4")

    def frames() -> np.ndarray:
        clip = np.kron(rng.integers(40, 200, (30, 40, 3)), np.ones((16, 16, 1))) + rng.normal(
            0, 2, (100, 480, 640, 3)
        )
        for k, frame in enumerate(clip):
            frame[200:280, 6 * k : 6 * k + 40] = 250
        return clip.astype(np.uint8)

    def files(suffix: str, is_large: bool) -> Callable[[], object]:
        return job(write_files(folder, suffix, 96 if is_large else 4, 14_400, 100))

    return {
        "wide": partial(matrix, 100_000, 8000),
        "tall": partial(matrix, 3_000_000, 100),
        **{suffix: partial(files, suffix) for suffix in ("parquet", "csv", "nc")},
        "gaps": lambda is_large: job(repeated("gaps", gaps, 16 if is_large else 1)),
        "counts": lambda is_large: job(repeated("counts", counts, 16 if is_large else 1)),
        "fit": lambda is_large: partial(
            ORMF().fit, np.tile(plant(8192, 2048, 6).data, (1 + 15 * is_large, 1))
        ),
        "video": lambda is_large: job(repeated("frames", frames, 24 if is_large else 1), pipeline.separate),
    }


def measure(folder: Path, name: str, what: str) -> float:
    chain = Chain()
    ahead.ThreadPoolExecutor = partial(InTurn, chain)
    if what == "chain":
        dask.system.CPU_COUNT, threads._cores = CORES, lambda: CORES
        threads.share_out, threads.run_ranges, dask.threaded.get = (
            chain.share_out,
            chain.run_ranges,
            chain.get,
        )
    else:
        dask.system.CPU_COUNT, threads._cores = 1, lambda: 1
        dask.threaded.get = lambda graph, keys, **_: dask.local.get_sync(graph, keys)
    make = jobs(folder)[name]
    make(False)()  # loads the kernels
    work, began = make(True), time.process_time()
    if what == "chain":
        return 1 / chain.timed(work)[1] * (time.process_time() - began)
    with tempfile.NamedTemporaryFile() as stacks:
        record = f"py-spy record --gil --nonblocking -f raw -r {SAMPLES_A_SECOND} -p {os.getpid()} -o"
        spy = subprocess.Popen([*record.split(), stacks.name], stdout=subprocess.PIPE, text=True)
        spy.stdout.readline()
        work()
        seconds = time.process_time() - began
        spy.send_signal(signal.SIGINT)
        samples = re.search(r"Samples: (\d+) Errors: (\d+)", spy.communicate()[0]).groups()
    return sum(map(int, samples)) / SAMPLES_A_SECOND / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with room for 12 GB")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", choices=["gil", "chain"], help="one figure of one input, in this process")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.only:
        sys.exit(print(measure(given.folder, *given.names, given.only)))
    print("| Input | CPU time that holds the GIL | Work over the longest chain |")
    for name in given.names or jobs(given.folder):
        gil, chain = (
            float(subprocess.check_output([sys.executable, __file__, given.folder, name, "--only", each]))
            for each in ("gil", "chain")
        )
        print(f"| {name} | {gil:.1%} | {chain:.1f} |", flush=True)

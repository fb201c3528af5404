"""A wide matrix on one and on two single-threaded workers, and what travels for each minibatch."""

import argparse
import pickle
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from distributed import LocalCluster
from support import row, seconds, write_matrix

from ormf.pipeline import events, factorize
from ormf.pipeline.jobs.sharded import RemoteShards


class Traffic(events.Listener):
    """Counts from the end of the first minibatch to the end of the last, which leaves out the start."""

    def __init__(self) -> None:
        self.running, self.marks = Counter[str](), list[Counter[str]]()

    def progress(self, progress: events.Progress) -> None:
        if progress.phase == "learning":
            self.marks.append(self.running.copy())

    def per_minibatch(self, name: str) -> float:
        return (self.marks[-2][name] - self.marks[0][name]) / (len(self.marks) - 2)


def main(n: int, d: int, folder: Path) -> None:
    source = write_matrix(folder / "in.zarr", n, d, (32, 2**15), "uint8", rank=8)
    small = write_matrix(folder / "small.zarr", 96, 2**17, (32, 2**15), "uint8", rank=8)
    send, timings = RemoteShards.map, []
    row("Workers", "Seconds", "Speed-up", "Round trips a minibatch", "Bytes a worker and minibatch")
    for n_workers in (1, 2):
        traffic = Traffic()

        def counted(shards: RemoteShards, *call: Any, traffic: Traffic = traffic) -> list[Any]:
            answers = send(shards, *call)
            traffic.running.update(trips=1, bytes=len(pickle.dumps(call)) + len(pickle.dumps(answers[0])))
            return answers

        with LocalCluster(
            n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster:
            options = {"cluster": cluster.scheduler_address, "rank": 8, "overwrite": True}
            factorize(small, folder / "out.zarr", **options)  # loads the kernels on every worker
            with patch.object(RemoteShards, "map", counted), events.listening(traffic):
                timings.append(
                    seconds(lambda options=options: factorize(source, folder / "out.zarr", **options))
                )
        row(
            n_workers,
            timings[-1],
            timings[0] / timings[-1],
            traffic.per_minibatch("trips"),
            round(traffic.per_minibatch("bytes")),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=768)
    parser.add_argument("--features", type=int, default=2**19)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(given.samples, given.features, Path(temporary))

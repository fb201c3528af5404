"""Atoms and variables that come later, tried with a job that is plain linear algebra."""

import numpy as np
import pytest
from stores import load, rebuilt

from ormf import OrmfError
from ormf.pipeline import open_result, verify
from ormf.pipeline.budget import Cost
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.store.fields import Plan
from ormf.pipeline.store.schema import FEATURES, Variable

RNG = np.random.default_rng(0)
RANKS = np.repeat([1, 1, 3, 3, 6, 11], 20)
DATA = (RNG.normal(size=(120, 11)) * (np.arange(11) < RANKS[:, None])) @ RNG.normal(size=(11, 16))


class Spanning(Job):
    """Its atoms span all that it has seen. A segment is 20 samples."""

    kind, options_type = "span", StoreOptions

    def settings(self):
        return {}

    def plans(self):
        return [Plan(8, 8, 6)]

    def cost(self, plan):
        return Cost(0, 0, 0)

    @property
    def rank(self):
        return len(self.state["atoms"])

    def learn(self, start, stop):
        stop, atoms = min(start + 20, stop), self.state.get("atoms", np.empty((0, 16)))
        rows = self.source.read(start, stop)
        _, sizes, directions = np.linalg.svd(rows - rows @ atoms.T @ atoms, full_matrices=False)
        self.state = {"atoms": np.vstack([atoms, directions[sizes > 1e-3]])}
        yield Learned(stop, True, new_version=self.rank > len(atoms))

    def write_version(self, slots):
        slots["dictionary_history"].write(self.state["atoms"][None])

    def encode(self, start, stop, batch):
        values = {"codes": batch @ self.state["atoms"].T, "outlier_score": np.ones(len(batch))}
        values |= {"outliers": np.zeros_like(batch)}
        return Encoded(start, stop, values | ({"pair": np.ones((len(batch), 2))} if self.is_large else {}))

    @property
    def is_large(self):
        return bool(self.state) and self.rank > 3

    def variables(self):
        outliers = Variable("sample", (FEATURES,), "int8", "none", codec=("zstd", 1, "bitshuffle"))
        pair = Variable("sample", (("side", 2),), "float16", "late", earlier=(7, 8))
        return {"outliers": outliers, "pair": pair if self.is_large else None}


@pytest.mark.parametrize("stops", [[120], [40, 60, 100, 120]])
def test_the_rank_rises_and_old_rows_keep_their_meaning(tmp_path, stops):
    output = tmp_path / "out.zarr"
    for stop in stops:
        run_job(Spanning, DATA[:stop], output, StoreOptions())
    result = load(output)
    np.testing.assert_allclose(rebuilt(result), DATA, atol=1e-4)
    np.testing.assert_array_equal(np.count_nonzero(result.codes, axis=1), RANKS)
    np.testing.assert_array_equal(result.dictionary_history.any("feature").sum("atom"), [1, 3, 6, 11])
    np.testing.assert_array_equal(result.dictionary, result.dictionary_history[-1])
    np.testing.assert_array_equal(result.pair, [(7, 8)] * 80 + [(1, 1)] * 40)
    lazy = open_result(output)
    np.testing.assert_allclose(lazy.low_rank, DATA, atol=1e-4)
    assert (result.outliers.dtype, lazy.outliers.dtype) == (np.int8, np.float32)
    verify(output)


def test_growing_leaves_old_chunks_alone_and_a_lost_one_shows(tmp_path):
    output = tmp_path / "out.zarr"
    run_job(Spanning, DATA[:40], output, StoreOptions())
    chunk = output / "dictionary_history" / "c.0.0.0"
    before = chunk.stat()
    run_job(Spanning, DATA, output, StoreOptions())
    assert (chunk.stat().st_ino, chunk.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    chunk.with_name("c.0.1.0").unlink()
    with pytest.raises(OrmfError, match=r"dictionary_history/c\.0\.1\.0 is missing"):
        verify(output)

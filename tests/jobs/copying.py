"""A job whose result is its input, and whose state is the list of rows that it has learned."""

import numpy as np
import pandas as pd

from ormf.batches import batches
from ormf.pipeline import open_result
from ormf.pipeline.budget import Cost
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Plan
from ormf.pipeline.store.schema import FEATURES, Variable
from ormf.pipeline.store.states import StateFolder


class Copying(Job):
    """All is outliers, with gaps as 0. A row is known by the whole part of its first value."""

    kind, options_type, rank = "matrix", StoreOptions, 1

    def settings(self):
        return {}

    def plans(self):
        batch = 8 * self.source.layout.line
        return [Plan(batch, batch, 3)]

    def cost(self, plan):
        return Cost(0, 0, 0)

    def variables(self):
        return {"noise_history": Variable("version", (FEATURES,), "float32", "none")}

    def describe(self, details):
        details.outlier_cutoff = 1.0

    def learn(self, start, stop):
        for first, last in batches(start, stop, self.plan.batch):
            rows = np.floor(self.source.read(first, last)[:, 0])
            self.state = {"rows": np.append(self.state.get("rows", []), rows), "width": np.array(self.width)}
            yield Learned(last, last == stop, new_version=False)

    @property
    def width(self):
        assert self.state.get("width", self.source.layout.n_features) == self.source.layout.n_features
        return self.source.layout.n_features

    def add_features(self, count):
        self.state["width"] = np.array(self.width + count)

    def write_version(self, slots):
        slots["dictionary_history"].write(np.zeros((1, 1, self.width)))
        slots["noise_history"].write(np.zeros((1, self.width)))

    def encode(self, start, stop, batch):
        codes = np.zeros((len(batch), 1))
        return Encoded(
            start,
            stop,
            {"codes": codes, "outlier_score": codes[:, 0], "outliers": np.nan_to_num(batch)},
        )


def copy(input, output, **options):
    return run_job(Copying, input, output, StoreOptions(**options))


def learned(output):
    commit = Commit.at(output)
    return sorted(StateFolder(commit.place, commit.record.position.state).read("state")["rows"].tolist())


def copied(output):
    return open_result(output).outliers.to_pandas()


def rows(start, stop, columns="abcd"):
    """Row n is at minute n, and has n + 1 in its first column."""
    numbers = np.arange(start, stop)
    values = {name: numbers + 1 + (ord(name) - ord("a")) / 16 for name in columns}
    return pd.DataFrame(values, pd.DatetimeIndex(numbers.astype("M8[m]").astype("M8[ns]"), name="time"))


def assert_holds(output, table):
    found = copied(output)
    assert list(found.index) == list(table.index)
    assert sorted(found.columns) == sorted(table.columns)
    np.testing.assert_array_equal(found[table.columns], table.fillna(0))

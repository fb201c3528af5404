"""The loop over a stream, and the rules of its steps."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import plant, relative_error
from planted_counts import plant_counts

from ormf.learner import stream
from ormf.learner.choosing import start_learner
from ormf.learner.likelihoods.gaussian import Gaussian
from ormf.learner.shards import ShardSteps, rejoined
from ormf.settings import LearnerSettings

SETTINGS = LearnerSettings(noise="gaussian")


@dataclass
class Rows:
    values: np.ndarray

    def read(self, start, stop):
        return self.values[start:stop]

    def read_rows(self, rows):
        return self.values[rows]


@dataclass
class Columns:
    """Shards in this process, whose handles are the values themselves."""

    values: np.ndarray
    count: int

    def read(self, rows):
        return np.array_split(self.values[rows], self.count, axis=1)

    def each(self, function, *inputs):
        return [function(*(e[k] if isinstance(e, list) else e for e in inputs)) for k in range(self.count)]

    def one(self, function, *inputs):
        return function(*inputs)

    def total(self, parts):
        return reduce(add, parts)

    def fetch(self, handles):
        return handles


def learned(steps, *edges):
    progress = stream.Progress()
    for start, stop in zip((0, *edges), edges, strict=False):
        *_, (_, progress) = stream.learn(steps, progress, start, stop)
    return progress


def gaussian(n, d, rank, seed=0):
    rng = np.random.default_rng(seed)
    clean = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    return clean + rng.normal(0, 0.1, clean.shape), clean


@pytest.fixture(scope="module", params=["gaussian", "poisson"])
def learner_and_samples(request):
    data = plant(n=500, d=40, gaps=0.1).data if request.param == "gaussian" else plant_counts(500, 60, 3).data
    learner = start_learner(LearnerSettings(noise=request.param), data[:300])
    if (
        request.param == "gaussian"
    ):  # learning does not wait for a batch's last samples, which ties them together
        learner = replace(
            learner, model=replace(learner.model, loss=replace(learner.model.loss, learns_noise=False))
        )
    return learner, data[300:]


@settings(max_examples=10)
@given(st.permutations(range(200)), st.lists(st.integers(1, 199), min_size=1, max_size=4, unique=True))
def test_summaries_add_however_the_samples_are_cut_and_ordered(learner_and_samples, order, cuts):
    learner, samples = learner_and_samples
    whole = learner.digest(samples).summaries
    total = reduce(add, map(learner.digest, np.split(samples[order], sorted(cuts)))).summaries
    for name, expected in vars(whole).items():
        if (learner.likelihood.name, name) != (
            "poisson",
            "squares",
        ):  # each batch caps these by its own rates
            np.testing.assert_allclose(getattr(total, name), expected, atol=0.002 * np.abs(expected).max())


def test_thinned_samples_count_for_those_that_they_were_drawn_from(monkeypatch):
    data, digested, digester = gaussian(40_000, 16, 1)[0], [], Gaussian.digester
    monkeypatch.setattr(
        Gaussian,
        "digester",
        lambda *given: lambda batch: digested.append(len(batch)) or digester(*given)(batch),
    )
    learner = learned(
        stream.Steps(stream.Course(SETTINGS, 256, 512), stream.InProcess(Rows(data))), 40_000
    ).learner
    assert sum(digested) < 15_000
    assert learner.n_seen == 40_000
    assert learner.summaries.count == pytest.approx(40_000, rel=0.05)


def test_a_review_that_finds_nothing_is_not_repeated_at_every_step(monkeypatch):
    data, reviews, rng = gaussian(3000, 30, 2)[0], [], np.random.default_rng(1)
    learner = start_learner(SETTINGS, data[:2000])
    monkeypatch.setattr(Gaussian, "review", lambda *_: reviews.append(1))
    for batch in np.split(data[2000:], 10):
        learner = replace(learner.step(batch + rng.normal(0, 0.3, batch.shape)), summaries=learner.summaries)
    assert 1 <= len(reviews) <= 3


def test_a_few_samples_that_are_wild_as_a_whole_are_a_surprise():
    data = gaussian(4000, 60, 2)[0]
    learner = start_learner(SETTINGS, data[:2000])
    assert learner.surprise(learner.digest(data[2000:]).misfits).max() < learner.threshold
    data[-4:] += 30 * np.random.default_rng(1).normal(size=60)
    assert learner.surprise(learner.digest(data[2000:]).misfits).max() > learner.threshold


def test_shards_grow_as_one_learner_does():
    data, clean = gaussian(1200, 300, 2)
    late = gaussian(1200, 300, 1, seed=1)[1] * (np.arange(1200) >= 800)[:, None]
    steps = ShardSteps(stream.Course(SETTINGS, 64, 600, max_rank=8), Columns(data + late, 3), 300)
    assert learned(steps, 700, 1200).learner.model.rank == 3
    encoder = rejoined([(each.learner, slice(None)) for each in steps.shards]).encoder
    assert relative_error(encoder.codes(data + late) @ encoder.dictionary, clean + late) < 0.02

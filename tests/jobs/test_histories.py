"""Whatever is done to a folder's files, the result is a plain dictionary from time to row."""

import os
import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from jobs.copying import assert_holds, copied, copy, learned, rows
from stores import as_test, disk_full, dying_at_write

from ormf.pipeline import verify

CHOICE = st.randoms(use_true_random=True)
DEATHS = st.lists(st.integers(0, 120), max_size=2)


class Nights(RuleBasedStateMachine):
    """Runs die at any write, and the input changes before the next. Row n is at minute n."""

    @initialize()
    def begin(self):
        self.root = Path(tempfile.mkdtemp())
        self.folder, self.output = self.root / "days", self.root / "out.zarr"
        self.folder.mkdir()
        self.truth, self.files, self.unseen, self.clock = {}, {}, set(), count(1)
        self.stopped, self.passed_over = [], set()
        for day in (3, 4, 5, 6):
            self.deliver(day, "abcd")
        self.night([])

    def write(self, minutes, name=None):
        """A file with the latest version of these rows, and the columns that any of them has."""
        now = next(self.clock)
        name, minutes = name or f"part-{now}.csv", sorted(set(minutes))
        table = pd.DataFrame([self.truth[each] for each in minutes]).rename_axis("time")
        table.to_csv(self.folder / name)
        os.utime(self.folder / name, (now, now))
        self.files[name] = minutes
        self.unseen.add(name)

    def remove(self, name):
        (self.folder / name).unlink()
        return self.files.pop(name)

    def seen(self):
        return sorted(self.files.keys() - self.unseen)

    def invent(self, minutes, columns):
        for each in set(minutes) - self.truth.keys():
            self.truth[each] = rows(each, each + 1, columns).iloc[0]
            # A stopped run knows what it has learned by spans of time, so it may take a row in a gap for learned.
            self.passed_over |= {each + 1 for first, last in self.stopped if first < each < last}

    def change(self, minutes):
        for each in minutes:
            self.truth[each] = self.truth[each].copy()
            self.truth[each]["c"] += 1

    @rule(day=st.integers(0, 12), columns=st.sampled_from(["abcd", "dcba", "acd", "abcde", "fabc"]))
    def deliver(self, day, columns):
        if minutes := set(range(10 * day, 10 * day + 10)) - self.truth.keys():
            self.invent(minutes, columns)
            self.write(minutes)

    @rule(first=st.integers(0, 110), length=st.integers(1, 25))
    def overlap(self, first, length):
        self.invent(range(first, first + length), "abcd")
        self.write(range(first, first + length))

    @rule(choice=CHOICE, keeps=st.booleans())
    def merge(self, choice, keeps):
        names = choice.sample(sorted(self.files), min(len(self.files), 3))
        minutes = [each for name in names for each in (self.files[name] if keeps else self.remove(name))]
        self.write(minutes, choice.choice([None, names[0]]))

    @rule(choice=CHOICE, keeps=st.booleans())
    def split(self, choice, keeps):
        name = choice.choice(sorted(self.files))
        minutes = self.files[name] if keeps else self.remove(name)
        for part in np.array_split(minutes, min(len(minutes), 3)):
            self.write(part.tolist())

    @rule(choice=CHOICE)
    def rename(self, choice):
        old, new = choice.choice(sorted(self.files)), f"moved-{next(self.clock)}.csv"
        (self.folder / old).rename(self.folder / new)
        self.files[new] = self.files.pop(old)
        self.unseen.add(new)

    @precondition(seen)
    @rule(choice=CHOICE, is_renamed=st.booleans())
    def correct(self, choice, is_renamed):
        name = choice.choice(self.seen())
        minutes = self.remove(name)
        self.change(choice.sample(minutes, len(minutes) // 4))
        self.write(minutes, None if is_renamed else name)

    @rule(choice=CHOICE, how=st.sampled_from(["version", "version beside it", "any name"]), deaths=DEATHS)
    def reissue(self, choice, how, deaths):
        """Every row changes. Among other changes of the same night, that could as well be a second site."""
        if self.unseen:
            self.night([])
        name = choice.choice(self.seen())
        self.change(minutes := self.files[name] if "beside" in how else self.remove(name))
        self.write(minutes, None if how == "any name" else name.replace(".", f"_v{next(self.clock)}."))
        self.night(deaths)

    @precondition(lambda self: len(self.seen()) > 2)
    @rule(choice=CHOICE)
    def delete(self, choice):
        self.remove(choice.choice(self.seen()))

    @rule(write=st.integers(0, 120))
    def die(self, write):
        with (
            patch("ormf.pipeline.engine.loop.COMMIT_SECONDS", 0),
            suppress(OSError),
            dying_at_write(write, disk_full()),
        ):
            copy(self.folder, self.output)
        self.stopped += [(own[0], own[-1]) for name, own in self.files.items() if name in self.unseen]
        found = copied(self.output)
        assert found.index.is_monotonic_increasing
        np.testing.assert_array_equal(found.index.values.astype("M8[m]").astype(int) + 1, found["a"])
        assert found.index.is_unique
        assert set(self.complete.index) <= set(found.index)

    @rule(deaths=DEATHS)
    def night(self, deaths):
        for write in deaths:
            self.die(write)
        copy(self.folder, self.output)
        self.complete, self.unseen = pd.DataFrame(self.truth.values()).sort_index(), set()
        assert_holds(self.output, self.complete)
        found, self.stopped = learned(self.output), []
        assert found == [each for each in self.complete["a"] if each in found or each not in self.passed_over]
        verify(self.output)

    def teardown(self):
        shutil.rmtree(self.root)


TestNights = as_test(Nights, runs=3, steps=16)

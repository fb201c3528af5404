"""A run that dies at any write must end, when run again, exactly as one that never died."""

import json
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import xarray as xr
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from planted import plant, relative_error
from stores import (
    ORMF,
    KillAfter,
    Killed,
    as_test,
    assert_same_arrays,
    disk_full,
    dying_at_write,
    load,
    rebuilt,
    save,
    snapshot,
)

from ormf.pipeline import events, factorize, separate, verify
from ormf.pipeline.store import places
from ormf.pipeline.store.record import read_record
from ormf.video.scene import generate_scene

TRUTH = plant(n=900, d=150, rank=2, outliers=0.02)
OPTIONS = {"rank": 2, "half_life": 256}  # which makes minibatches of 64


def assert_consistent(output):
    root = output / "zarr.json"
    if encoded := root.exists() and json.loads(root.read_text())["attributes"]["position"]["encoded"]:
        result = load(output)
        assert len(result.codes) == encoded
        assert relative_error(rebuilt(result), TRUTH.clean[: len(result.codes)]) < 0.02
        assert np.isfinite(result.outliers).all()
        np.testing.assert_array_equal(result.dictionary, result.dictionary_history[-1])


class Nights(RuleBasedStateMachine):
    """The model is a second store, on which the same runs are never disturbed."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.output, self.model, self.length = self.folder / "out.zarr", self.folder / "model.zarr", 0

    @rule(more=st.integers(0, 150), deaths=st.lists(st.integers(0, 40), max_size=3), reencode=st.booleans())
    def night(self, more, deaths, reencode):
        self.length = max(self.length + more, 100)
        data, options = TRUTH.data[: self.length], OPTIONS | {"reencode": reencode}
        with patch("ormf.pipeline.engine.loop.COMMIT_SECONDS", 0):
            for number in deaths:
                with suppress(OSError), dying_at_write(number, disk_full()):
                    factorize(data, self.output, **options)
                assert_consistent(self.output)
            factorize(data, self.output, **options)
        factorize(data, self.model, **options)

    @invariant()
    def equals_the_model(self):
        if self.length:
            assert_same_arrays(self.output, self.model)
            xr.testing.assert_equal(xr.open_zarr(self.output, consolidated=False), load(self.model))

    def teardown(self):
        shutil.rmtree(self.folder)


TestNights = as_test(Nights, runs=4, steps=4)


def test_a_full_disk_at_each_write_of_an_append(tmp_path, commit_often):
    factorize(TRUTH.data[:120], tmp_path / "base.zarr", **OPTIONS)
    whole = shutil.copytree(tmp_path / "base.zarr", tmp_path / "whole.zarr")
    factorize(TRUTH.data[:140], whole, **OPTIONS)
    for number in count():
        output = shutil.copytree(tmp_path / "base.zarr", tmp_path / f"{number}.zarr")
        try:
            with dying_at_write(number, disk_full()):
                factorize(TRUTH.data[:140], output, **OPTIONS)
            break
        except OSError:
            assert_consistent(output)
        factorize(TRUTH.data[:140], output, **OPTIONS)
        assert_same_arrays(output, whole)
    assert number > 20


def test_an_input_that_grows_before_the_resume_makes_the_same_segments(tmp_path, commit_often):
    for stop in (300, 500):
        factorize(TRUTH.data[:stop], tmp_path / "whole.zarr", **OPTIONS)
    with pytest.raises(Killed), events.listening(KillAfter(2)):
        factorize(TRUTH.data[:300], tmp_path / "out.zarr", **OPTIONS)
    factorize(TRUTH.data[:500], tmp_path / "out.zarr", **OPTIONS)
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "whole.zarr")


def test_a_video_resumes_to_the_bit(tmp_path, commit_often):
    frames = generate_scene(560, 48, 64, seed=1)[0]
    separate(frames, tmp_path / "whole.zarr")
    for _ in range(30):
        with suppress(Killed), events.listening(KillAfter(3)):
            separate(frames, tmp_path / "out.zarr")
            break
    assert load(tmp_path / "out.zarr").sizes["minibatch"] > 1
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "whole.zarr")
    verify(tmp_path / "out.zarr", frames)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_lock_and_loses_nothing(tmp_path, number):
    source, output = save(tmp_path / "in.zarr", np.tile(TRUTH.data, (5, 1))), tmp_path / "out.zarr"
    before = snapshot(source)
    run = subprocess.Popen(
        [*ORMF, "factorize", source, output, "--rank=2", "--half-life=256"], stderr=subprocess.PIPE
    )
    while not (output / "state").exists():
        assert run.poll() is None
        time.sleep(0.01)
    run.send_signal(number)
    message = run.communicate()[1].decode()
    if number != signal.SIGKILL:
        assert run.returncode == 130
        assert "Traceback" not in message
        assert read_record(places.place_of(output)).position.learned > 0
    factorize(source, output, **OPTIONS)
    factorize(source, tmp_path / "whole.zarr", **OPTIONS)
    assert_same_arrays(output, tmp_path / "whole.zarr")
    assert snapshot(source) == before

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ormf.pipeline import factorize
from ormf.pipeline.report import views
from ormf.pipeline.report.views import View
from ormf.pipeline.results import series, stored
from ormf.pipeline.results.series import BINS, Envelope
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.results.summary import percent


@settings(max_examples=30)
@given(st.integers(1, 5000), st.integers(50, 3000))
def test_an_envelope_holds_the_extremes_of_each_stretch(length, block):
    values, envelope = np.random.default_rng(length).normal(size=length), Envelope(length)
    for start in range(0, length, block):
        envelope.add(start, values[start : start + block])
    bins = np.arange(length) * min(length, BINS) // length
    stretches = np.split(values, np.flatnonzero(np.diff(bins)) + 1)
    for found, reduce in (envelope.low, np.min), (envelope.high, np.max), (envelope.mean, np.mean):
        np.testing.assert_allclose(found[:, 0], list(map(reduce, stretches)), atol=1e-12)
    np.testing.assert_array_equal(bins[envelope.positions], np.arange(len(stretches)))


def test_a_long_result_keeps_its_lone_spike_and_has_few_codes_read(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(70_000, 1)) * np.ones(6) + 0.01 * rng.normal(size=(70_000, 6))
    values[43_210, 2] += 5
    factorize(values, tmp_path / "out.zarr", rank=1)
    monkeypatch.setattr(stored, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(series, "_MOST_CODE_BLOCKS", 2)
    result = Stored.at(tmp_path / "out.zarr")
    scores, every = series.read_scores(result, 3), result["outlier_score"][:]
    assert [sample for sample, _ in scores.unusual] == np.argsort(-every)[:3].tolist()
    assert scores.unusual[0][0] == 43_210 and scores.envelope.high[43_210 // 70, 0] == every.max()
    codes = series.read_codes(result)
    assert codes.is_partial and 0.2 < np.isfinite(codes.envelope.mean).mean() < 0.4


def test_a_map_has_latitude_down_and_land_left_out(field):
    data, path = field
    view = View(Stored.at(path))
    with view.stored.input() as source:
        split = view.split(40, source)
    assert view.form == "map" and split.is_true_input
    np.testing.assert_allclose(split.input, data[40].T, rtol=1e-6)
    np.testing.assert_allclose(split.low_rank + split.outliers, data[40].T, atol=0.1)
    assert np.isnan(view.atoms([0])[0][:2, :3]).all()


def test_a_shrunken_or_cropped_view_keeps_a_lone_outlier(field, monkeypatch):
    result = Stored.at(field[1])
    split = View(result, side=4).split(40, None)
    assert split.outliers.shape == split.input.shape == (3, 4)
    assert split.outliers[1, 2] == pytest.approx(30, abs=0.1)
    monkeypatch.setattr(views, "_MOST_PIXELS", 72)
    assert View(result).left_out == "Shown: the first 6 of 9 along lat."
    assert View(result).split(40, None).outliers[5, 7] == pytest.approx(30, abs=0.1)


def test_what_is_only_close_to_all_or_none_is_not_rounded_to_it():
    texts = {0: "0%", 1: "100%", 0.9771: "97.7%", 0.99978: "99.978%", 0.0022: "0.22%", 1e-9: "<0.001%"}
    assert {share: percent(share) for share in texts} == texts

"""`separate`, from an input to a store."""

import time
import tracemalloc

import numpy as np
import pytest
import xarray as xr
import zarr
from footage import STILL, X, Y, disc, film, separate_in_steps
from PIL import Image

from ormf.errors import OrmfError
from ormf.pipeline import apply, open_result, separate, verify
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.jobs import video as video_job
from ormf.pipeline.jobs.video import VideoJob
from ormf.pipeline.options import SeparateOptions
from ormf.pipeline.sources import open_source
from ormf.video.events import link_events
from ormf.video.scene import generate_scene


@pytest.fixture(scope="module")
def street():
    return generate_scene(420, 60, 80)


@pytest.fixture(scope="module")
def store(street, tmp_path_factory):
    folder = tmp_path_factory.mktemp("street")
    np.save(folder / "street.npy", street[0])
    separate(folder / "street.npy", folder / "out.zarr")
    return folder / "out.zarr"


def f_measure(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def test_the_store_rebuilds_the_input(street, store):
    frames, truth = street
    result = open_result(store)
    assert xr.open_zarr(store)["mask"].dtype == bool
    assert (result["transform"] == np.eye(3)).all()
    assert result["trusted"].all()
    assert f_measure(result["mask"].values, truth) > 0.9
    assert np.abs(frames - (result["low_rank"] + result["outliers"]).values).mean() < 2
    np.testing.assert_array_equal(
        result["objects"][..., 4].sum(axis=1), result["mask"].values.sum(axis=(1, 2))
    )
    assert max(event.size for event in link_events([result["objects"].values])) > 60
    assert "match" in verify(store).facts["Samples"]


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_version_is_stored_only_when_the_background_changes(tmp_path):
    shadow = np.exp(-((X - 20) ** 2 + (Y - 15) ** 2) / 400)[..., None]
    frames, _ = film(1300, lambda time: STILL * (1 - shadow * max(time - 1030, 0) / 2000))
    separate(frames, tmp_path / "out.zarr")
    result = open_result(tmp_path / "out.zarr")
    assert not result["dictionary_version"][:1024].any()
    assert result["dictionary_version"][-1] > 0
    assert np.abs(result["low_rank"][-1] - frames[-1]).values[disc(15, 20)].mean() < 3
    assert disk_bytes(tmp_path / "out.zarr/dictionary_history") < result["dictionary_history"].nbytes / 4


def test_the_state_is_a_fraction_of_the_arrays_that_it_holds(store):
    n_atoms, n_cells = open_result(store).sizes["atom"], 60 * 80
    (state,) = store.glob("state/*/state.npz")
    assert state.stat().st_size < 4 * (2 * 3 * n_atoms + 7) * n_cells / 4


def test_only_masks_are_kept(street, store, tmp_path):
    separate(store.parent / "street.npy", tmp_path / "out.zarr", keep="masks")
    small, whole = open_result(tmp_path / "out.zarr"), open_result(store)
    assert "outliers" not in small
    assert small.sizes["atom"] == 1
    for name in ("mask", "objects", "outlier_score"):
        np.testing.assert_array_equal(small[name], whole[name])
    assert np.abs(small["low_rank"] - whole["low_rank"]).mean() < 6
    verify(tmp_path / "out.zarr")
    apply(tmp_path / "out.zarr", street[0][300:340], tmp_path / "applied.zarr")
    np.testing.assert_array_equal(
        open_result(tmp_path / "applied.zarr")["mask"][1:-1], whole["mask"][301:339]
    )


@pytest.mark.parametrize("axes", [(1,), (4,), (1, 4)])
def test_axes_of_length_one_do_not_count(street, tmp_path, axes):
    frames, truth = street[0][:40], street[1][:40]
    separate(np.expand_dims(frames, axes), tmp_path / "out.zarr")
    assert f_measure(open_result(tmp_path / "out.zarr")["mask"].values, truth) > 0.9


def test_a_run_that_is_stopped_at_every_step_gives_the_same_store(store, tmp_path, monkeypatch):
    monkeypatch.setattr(video_job, "_BATCH_VALUES", 0)  # small minibatches give more places to stop
    assert separate_in_steps(store.parent / "street.npy", tmp_path / "out.zarr") > 10
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), xr.open_zarr(store))


def test_frames_that_are_added_later(street, tmp_path):
    frames, truth = street
    for count in (100, 101, 110, 200):
        np.save(tmp_path / "street.npy", frames[:count])
        separate(tmp_path / "street.npy", tmp_path / "out.zarr")
    masks = xr.open_zarr(tmp_path / "out.zarr")["mask"].values
    assert f_measure(masks[100:], truth[100:200]) > 0.9


def test_a_model_applied_to_other_frames(street, store, tmp_path):
    apply(store, street[0][300:340], tmp_path / "out.zarr")
    expected = xr.open_zarr(store)["mask"][301:339]
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "out.zarr")["mask"][1:-1], expected)


def test_a_region_as_a_box_or_an_image(street, tmp_path):
    frames, truth = street[0][:60], street[1][:60]
    region = np.zeros((60, 80), bool)
    region[38:, 10:50] = True
    Image.fromarray(region).save(tmp_path / "road.png")
    separate(frames, tmp_path / "box.zarr", roi="10, 38, 40, 99")
    separate(frames, tmp_path / "image.zarr", roi=str(tmp_path / "road.png"))
    by_box, by_image = (xr.open_zarr(tmp_path / name)["mask"].values for name in ("box.zarr", "image.zarr"))
    np.testing.assert_array_equal(by_box, by_image)
    assert not by_box[:, ~region].any()
    assert f_measure(by_box, truth & region) > 0.9


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 20), {}, "use factorize"),
        ((5, 3, 20, 20), {}, "up to 4 channels"),
        ((5, 8, 8), {"roi": "1,2,3"}, "X,Y,WIDTH,HEIGHT"),
        ((5, 8, 8), {"roi": "9,0,3,3"}, "holds no pixel"),
        ((5, 8, 8), {"roi": "missing.png"}, "missing.png"),
        ((5, 8, 8), {"keep": "mask"}, "all or masks"),
        ((5, 8, 8), {"rank": 0}, "rank"),
        ((5, 8, 8), {"absorb_after": 0}, "number of frames"),
        ((5, 8, 8), {"device": "cuda"}, "CPU only"),
    ],
)
def test_refusals(tmp_path, shape, options, message):
    with pytest.raises(OrmfError, match=message):
        separate(np.zeros(shape, np.uint8), tmp_path / "out.zarr", **options)
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("chunk", [1, 16])
def test_each_frame_is_read_once_where_a_segment_fits(tmp_path, monkeypatch, chunk):
    frames = np.tile(generate_scene(100, 18, 24)[0], (16, 1, 1, 1))
    path = tmp_path / ("in.npy" if chunk == 1 else "in.zarr")
    np.save(path, frames) if chunk == 1 else zarr.create_array(path, data=frames, chunks=(chunk, 18, 24, 3))
    reads, read = [], Arranged.read
    monkeypatch.setattr(Arranged, "read", lambda view, *at: reads.extend(range(*at[:2])) or read(view, *at))
    prompt = VideoJob.read

    def sometimes_late(job, start, *others):
        time.sleep(0.1 * (start in (1088, 1216)))
        return prompt(job, start, *others)

    monkeypatch.setattr(VideoJob, "read", sometimes_late)
    separate(path, tmp_path / "out.zarr")
    assert (np.bincount(reads)[1056:-1] == 1).all()


@pytest.mark.parametrize("which", [0, -1], ids=["fastest", "smallest"])
def test_memory_stays_within_the_formula(tmp_path, monkeypatch, which):
    frames = generate_scene(50, 90, 120)[0].repeat(6, axis=1).repeat(6, axis=2)
    separate(frames[:3], tmp_path / "first.zarr")  # so that compiling is not counted
    plans, cost, promised = VideoJob.plans, VideoJob.cost, []
    monkeypatch.setattr(VideoJob, "plans", lambda job: [list(plans(job))[which]])
    monkeypatch.setattr(VideoJob, "cost", lambda *given: promised.append(cost(*given)) or promised[-1])
    tracemalloc.start()
    separate(frames, tmp_path / "out.zarr", rank=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert promised[-1].memory / 4 < peak < promised[-1].memory


@pytest.mark.parametrize(("height", "width", "budget"), [(1080, 1920, 1.5e9), (2160, 3840, 4.5e9)])
def test_large_frames_have_a_plan_within_a_few_gigabytes(height, width, budget):
    with open_source(np.broadcast_to(np.uint8(0), (5000, height, width, 3))) as source:
        job = VideoJob(source, SeparateOptions())
        assert min(job.cost(plan).memory for plan in job.plans()) < budget

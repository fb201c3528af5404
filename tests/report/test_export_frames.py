import numpy as np
import pytest
from PIL import Image
from report.report_data import CLIP_TIMES, play

from ormf.errors import OrmfError
from ormf.pipeline import events, factorize, open_result
from ormf.pipeline.exports.export import export
from ormf.pipeline.results import stored


@pytest.mark.parametrize("what", ["foreground", "background", "mask", "side-by-side"])
def test_a_movie_shows_the_truth_at_the_clips_own_times(clip, tmp_path, what):
    frames, masks, path = clip
    export(path, tmp_path / "out.mp4", what=what)
    pixels, times, _ = play(tmp_path / "out.mp4")
    foreground, background = (
        frames * masks[..., None],
        np.broadcast_to(frames[:20].mean(axis=0), frames.shape),
    )
    truth = {"foreground": foreground, "background": background, "mask": 255 * masks[..., None]}.get(
        what, np.concatenate([frames, background, foreground], axis=2)
    )
    assert pixels.shape == (60, 50, truth.shape[2] + 1, 3)
    assert np.abs(pixels[:, :-1, :-1] - truth)[20:40].mean() < 4
    np.testing.assert_allclose(times, CLIP_TIMES, atol=1e-5)
    data = (tmp_path / "out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize("name", ["foreground.mp4", "events.csv", "dictionary.parquet"])
def test_an_export_is_repeated_to_the_same_file(clip, tmp_path, name):
    export(clip[2], tmp_path / name)
    first = (tmp_path / name).read_bytes()
    export(clip[2], tmp_path / name)
    assert (tmp_path / name).read_bytes() == first


def test_an_array_is_scaled_and_takes_a_given_rate(field, tmp_path):
    outcome = export(field[1], tmp_path / "background.mp4")
    assert "--fps" in outcome.notes[0] and play(tmp_path / "background.mp4")[2] == pytest.approx(80 / 25)
    export(field[1], tmp_path / "background.mp4", fps=8)
    pixels, _, duration = play(tmp_path / "background.mp4")
    assert duration == pytest.approx(10)
    assert np.corrcoef(pixels[:, 3:12, :9, 0].ravel(), field[0][:, 3:].values.ravel())[0, 1] > 0.9


def test_a_stand_in_for_the_input_is_named(clip, tmp_path):
    factorize(clip[0][:8], tmp_path / "out.zarr", rank=1)
    outcome = export(tmp_path / "out.zarr", tmp_path / "side by side.mp4")
    assert outcome.facts["Left to right"].startswith("background + outliers")


def test_masks_go_to_a_folder_exactly(clip, tmp_path):
    export(clip[2], tmp_path / "frames", what="background")
    export(clip[2], tmp_path / "frames")
    paths = sorted((tmp_path / "frames").iterdir())
    assert paths[7].name == "mask_000007.png" and [path.name for path in tmp_path.iterdir()] == ["frames"]
    masks = np.array([Image.open(path) for path in paths])
    np.testing.assert_array_equal(masks, 255 * open_result(clip[2])["mask"])


def test_nothing_else_is_overwritten(clip, tmp_path):
    (tmp_path / "truth").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "truth" / "mask_000000.png")
    (tmp_path / "mine.mp4").write_bytes(clip[2].with_suffix(".mkv").read_bytes())
    (tmp_path / "notes").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for output in *tmp_path.iterdir(), f"{clip[2]}/", clip[2] / "more", clip[2].parent:
        with pytest.raises(OrmfError):
            export(clip[2], output)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("name", ["out.mp4", "frames"])
def test_a_stopped_export_leaves_the_earlier_one(clip, tmp_path, name, monkeypatch):
    class Stopper(events.Listener):
        def progress(self, progress):
            events.stop_requested.set()

    monkeypatch.setattr(stored, "_BLOCK_VALUES", 1)
    export(clip[2], tmp_path / name, what="mask")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    try:
        with events.listening(Stopper()), pytest.raises(events.Stopped):
            export(clip[2], tmp_path / name, what="background")
    finally:
        events.stop_requested.clear()
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before

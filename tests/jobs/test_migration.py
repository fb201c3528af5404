"""What earlier releases stored opens whole, serves as a model and takes more input."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jobs.released import doubled, inputs
from PIL import Image
from planted import relative_error
from stores import load, rebuilt, snapshot

from ormf import OrmfError
from ormf.batches import dense
from ormf.pipeline import apply, denoise, factorize, networks, open_result, separate, verify
from ormf.pipeline.store import checksums
from ormf.pipeline.store.commit import Commit

DATA, CLEAN = inputs.matrix()


@pytest.fixture
def released(tmp_path, request):
    version = getattr(request, "param", 1)
    with tarfile.open(Path(inputs.__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return lambda name: tmp_path / f"{name}.zarr"


both_formats = pytest.mark.parametrize("released", [1, 2], indirect=True)


def assert_keeps(store, old):
    """Every old value, in the corner of what has grown since."""
    old = old.drop_vars([name for name in old if f"{name}_history" in old])
    new = load(store)
    corner = new[list(old)].isel({dim: slice(size) for dim, size in old.sizes.items()})
    xr.testing.assert_equal(corner, old)
    assert new.attrs["format_version"] == 3


@pytest.mark.parametrize("name", [*inputs.MATRIX_OPTIONS, *inputs.SAMPLED, "days", "stopped", "video"])
def test_it_opens_whole_and_unchanged(released, name):
    before, result = snapshot(released(name)), open_result(released(name)).load()
    assert result.drop_vars(["low_rank", "fills", "fill_error"], errors="ignore").equals(load(released(name)))
    assert np.isfinite(result.low_rank).all()
    if name != "days":  # its input is elsewhere
        verify(released(name))
    assert snapshot(released(name)) == before


@pytest.mark.parametrize(
    ("name", "options"), [*inputs.MATRIX_OPTIONS.items(), ("stopped", {"half_life": 256})]
)
def test_a_matrix_is_a_model_and_goes_on(released, name, options):
    store, old = released(name), load(released(name))
    allowed = 1.5 * relative_error(rebuilt(old), CLEAN[: old.sizes["sample"]])
    apply(store, DATA[200:], released("applied"))
    assert relative_error(open_result(released("applied")).low_rank, CLEAN[200:]) < allowed
    for stop in (290, 300):
        figures = factorize(DATA[:stop], store, **options).figures
        assert (figures["samples"], figures["corrected_samples"]) == (stop, 0)
    assert relative_error(open_result(store).low_rank[120:], CLEAN[120:]) < allowed
    assert_keeps(store, old)
    verify(store, DATA)


@pytest.mark.parametrize("released", [2], indirect=True)
@pytest.mark.parametrize("name", [*inputs.FORMAT_2, "stopped"])
def test_format_2_opens_whole_is_a_model_and_goes_on(released, name):
    data, options = inputs.FORMAT_2.get(name, (DATA, {"half_life": 256}))
    store, old, before = released(name), load(released(name)), snapshot(released(name))
    known, values = open_result(store).low_rank.values, dense(data)
    allowed = 1.5 * relative_error(known, values[: len(known)])
    verify(store, data[:200] if name != "stopped" else data[:280])
    apply(store, data[200:], released("applied"))
    assert snapshot(store) == before
    assert relative_error(open_result(released("applied")).low_rank, values[200:]) < allowed
    figures = factorize(data, store, **options).figures
    assert (figures["samples"], figures["corrected_samples"]) == (300, 0)
    assert relative_error(open_result(store).low_rank[200:], values[200:]) < allowed
    assert_keeps(store, old)
    verify(store, data)


def test_other_data_is_still_refused(released):
    with pytest.raises(OrmfError, match="overwrite"):
        factorize(DATA[::-1], released("matrix"))


@both_formats
def test_a_video_is_a_model_and_goes_on(released):
    (frames, masks), store, old = inputs.video(), released("video"), load(released("video"))
    apply(store, frames[60:], released("applied"))
    assert separate(frames, store).figures["new_samples"] == 30
    for found in (load(released("applied")).mask, load(store).mask[60:]):
        assert np.mean(found.values != masks[60:]) < 0.02
    assert_keeps(store, old)
    verify(store, frames)


def test_patches_and_motifs_serve_as_dictionaries(released, tmp_path):
    clean = inputs.write_image(tmp_path / "noisy.png")
    denoise(tmp_path / "noisy.png", tmp_path / "restored.png", dictionary=str(released("image")))
    assert np.abs(np.asarray(Image.open(tmp_path / "restored.png"), float) - clean).mean() < 2
    (tmp_path / "pairs.csv").write_text("source,target\n0,1\n0,29\n")
    graph = inputs.write_graph(tmp_path / "clubs.csv")
    networks.score(released("network"), graph, tmp_path / "pairs.csv", tmp_path / "scores.csv")
    inside, across = np.loadtxt(tmp_path / "scores.csv", delimiter=",", skiprows=1)[:, 2]
    assert inside > across + 0.2
    rebuilding = networks.reconstruct(released("network"), graph, tmp_path / "rebuilt.csv")
    assert rebuilding.figures["jaccard"] > 0.8


@pytest.mark.parametrize("kind", inputs.SAMPLED)
def test_learning_patches_or_motifs_is_finished_and_not_repeated(released, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    inputs.write_image("noisy.png"), inputs.write_graph("clubs.csv")
    whole = load(released(kind))
    for store in released(kind), released(f"stopped-{kind}"):
        record = store / "zarr.json"  # as if it had been made here
        record.write_text(record.read_text().replace("/tmp/example", tmp_path.as_posix()))
        inputs.SAMPLED[kind](store)
        verify(store)
    assert load(released(kind)).equals(whole)
    assert relative_error(rebuilt(load(released(f"stopped-{kind}"))), rebuilt(whole)) < 0.05


def test_verify_misses_no_file_of_its_state(released):
    next(released("matrix").glob("state/*/features-*")).unlink()
    with pytest.raises(OrmfError, match="missing"):
        verify(released("matrix"))


@both_formats
def test_a_folder_goes_on_after_a_move_retention_and_a_correction(released, tmp_path):
    store, old, folder = (
        released("days"),
        load(released("days")),
        inputs.write_days(tmp_path / "days", range(1, 6)),
    )
    table = pd.read_csv(folder / "day-2.csv")
    table.loc[7, "s3"] += 40
    table.to_csv(folder / "day-2.csv", index=False)
    figures = factorize(folder, store).figures
    assert (figures["new_samples"], figures["corrected_samples"]) == (100, 1)
    result = open_result(store)
    assert relative_error(result.low_rank, CLEAN) < 0.02
    assert result.outliers[107, 3] == pytest.approx(40, abs=3)
    assert set(result.Shift.values) == {"early"}
    assert_keeps(store, old)
    verify(store)


@both_formats
def test_rows_whose_files_are_gone_give_no_incident(released, tmp_path):
    factorize(folder := inputs.write_days(tmp_path / "days", range(4)), released("days"))
    for file in folder.iterdir():
        file.unlink()
    outcome = factorize(inputs.write_days(folder, range(4, 6)), released("days"))
    assert outcome.figures["new_samples"] == 100 and not outcome.alerts


@pytest.mark.parametrize("name", doubled.HISTORIES)
@pytest.mark.parametrize("has_checksums", [True, False], ids=["format 2", "from format 1"])
def test_rows_that_were_taken_twice_are_put_right(tmp_path, name, has_checksums):
    with tarfile.open(Path(doubled.__file__).with_suffix(".tar.xz")) as archive:
        archive.extractall(tmp_path, [each for each in archive if name in each.name], filter="data")
    store, files = tmp_path / f"{name}.zarr", doubled.HISTORIES[name][-1] | doubled.FIRST
    before, commit = open_result(store).sizes["time"], Commit.at(store)
    if not has_checksums:
        (sums := commit.record.array(commit.place, checksums.NAME)).write(np.zeros(sums.shape, "u4"), (0,))
    expected = pd.concat(files.values()) if name == "sites" else doubled.TABLE[:96]
    expected = pd.concat([*doubled.FIRST.values(), expected[expected.index >= doubled.TABLE.index[0]]])
    outcome = factorize(doubled.write(tmp_path / name, files), store, rank=2)
    assert (outcome.figures["new_samples"], outcome.figures["corrected_samples"]) == (0, 0)
    notes = [note for note in outcome.notes if "twice" in note]
    assert (before > len(expected)) == (name != "sites") == bool(notes)
    assert all(note.startswith(f"{before - len(expected)} sample(s)") for note in notes)
    result = open_result(store)
    np.testing.assert_array_equal(result.time, expected.index)
    np.testing.assert_allclose(result.low_rank + result.outliers, expected, atol=0.9)
    assert not factorize(tmp_path / name, store, rank=2).notes
    verify(store)

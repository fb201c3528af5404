"""Nothing that people ordinarily do to a store, or with --overwrite, loses a result or a file of theirs."""

import os
import stat
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from planted import plant
from stores import KillAfter, Killed, assert_same_arrays, disk_full, dying_at_write, load, save, snapshot

from ormf import OrmfError
from ormf.pipeline import events, factorize, open_result, verify
from ormf.pipeline.store.places import place_of
from ormf.pipeline.store.states import StateFolder

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")

DATA = plant(n=300, d=40, rank=2).data


@pytest.fixture
def output(tmp_path):
    factorize(DATA[:200], tmp_path / "out.zarr", rank=2)
    return tmp_path / "out.zarr"


def test_the_old_result_stays_until_the_new_one_is_whole(output, tmp_path, commit_often):
    old, options = load(output), {"rank": 3, "half_life": 256, "overwrite": True}
    source = save(tmp_path / "in.zarr", DATA, rows=50)
    with pytest.raises(Killed), events.listening(KillAfter(2)):
        factorize(source, output, **options)
    Path(source, "c/2/0").write_bytes(b"corrupt")
    with pytest.raises(OrmfError, match="damaged"):
        factorize(source, output, **options)
    xr.testing.assert_equal(load(output), old)
    verify(output, DATA)


def test_an_overwrite_that_was_stopped_is_resumed(output, tmp_path, commit_often):
    options = {"rank": 3, "half_life": 256}
    with pytest.raises(Killed), events.listening(KillAfter(2)):
        factorize(DATA, output, overwrite=True, **options)
    for store in (output, tmp_path / "fresh.zarr"):
        factorize(DATA, store, **options)
    assert_same_arrays(output, tmp_path / "fresh.zarr")


def test_an_overwrite_that_dies_at_any_write_leaves_one_result_or_the_other(output, tmp_path):
    table = pd.DataFrame(DATA[:60, :8], columns=list("abcdefgh"))
    factorize(table, tmp_path / "fresh.zarr", rank=1)
    old, new, seen = load(output), load(tmp_path / "fresh.zarr"), set()
    for number in count(20):  # the writes before go to the draft, as the next few do
        with suppress(OSError), dying_at_write(number, disk_full()):
            factorize(table, output, rank=1, overwrite=True)
        found = open_result(output).drop_vars(["low_rank", "fills", "fill_error"]).load()
        assert all(each.equals(old) or each.equals(new) for each in (found, load(output)))
        seen.add(found.equals(new))
        if found.equals(new):
            break
    assert seen == {False, True}
    factorize(table, output, rank=1)
    assert_same_arrays(output, tmp_path / "fresh.zarr")
    assert len(snapshot(output)) == len(snapshot(tmp_path / "fresh.zarr"))


def test_overwriting_spares_the_users_files(output):
    mine = [
        output / "notes.txt",
        output / "figures" / "0.png",
        output / "codes" / "key.txt",
        output / "state" / "why",
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    factorize(DATA, output, rank=3, overwrite=True)
    factorize(DATA, output, rank=3)
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert load(output).sizes["sample"] == 300


def test_a_store_is_not_overwritten_from_itself(output, tmp_path):
    np.save(output / "in.npy", DATA)
    (tmp_path / "link").symlink_to(output)
    before = snapshot(output)
    views = [
        open_result(output).low_rank,
        xr.open_zarr(output, chunks=None).outliers,
        zarr.open(output)["codes"],
    ]
    for input in (*views, tmp_path / "link" / "outliers", tmp_path / "link" / "in.npy"):
        with pytest.raises(OrmfError, match="overlaps the input"):
            factorize(input, output, overwrite=True)
    assert snapshot(output) == before


def test_a_lost_chunk_is_not_papered_over(output):
    (output / "codes" / "c.0.0").unlink()
    for action in (lambda: factorize(DATA, output, rank=2), lambda: verify(output)):
        with pytest.raises(OrmfError, match=r"codes/c\.0\.0 .*is missing"):
            action()


def test_verify_misses_no_file_of_the_state(output):
    for file in (
        *output.glob("state/*/*.npz"),
        *output.glob("state/checksums/*"),
        output / "state/record.json",
    ):
        content = file.read_bytes()
        file.unlink()
        with pytest.raises(OrmfError, match=f"{file.name}.* is missing"):
            verify(output)
        file.write_bytes(content)


def test_a_lost_record_is_restored_from_the_root(output):
    (output / "state/record.json").unlink()
    assert factorize(DATA, output, rank=2).figures["new_samples"] == 100
    verify(output, DATA)


def test_a_store_goes_on_after_others_have_consolidated_it_or_added_to_it(output):
    zarr.consolidate_metadata(output)
    assert factorize(DATA[:250], output, rank=2).figures["new_samples"] == 50
    xr.Dataset({"checked": ("sample", np.ones(250))}, attrs={"owner": "me"}).to_zarr(output, mode="a")
    assert open_result(output).checked.sum() == 250
    assert factorize(DATA, output, rank=2).figures["new_samples"] == 50
    result = load(output)
    np.testing.assert_array_equal(result.checked, [1] * 250 + [np.nan] * 50)
    assert (result.attrs["owner"], result.attrs["producer"]) == ("me", "ormf")
    verify(output, DATA)


def test_no_two_names_are_one_on_a_disk_that_ignores_case(tmp_path):
    labels = {
        name: name for name in ("State", "CODES", "site", "Site", "a b", "a_b", "zarr.json", "aux", "Codes.")
    }
    for stop in (200, 300):
        factorize(pd.DataFrame(DATA[:stop]).assign(**labels), tmp_path / "out.zarr", rank=2)
    names = [path.name.lower().rstrip(".") for path in (tmp_path / "out.zarr").iterdir()]
    assert len(set(names)) == len(names)
    assert "aux" not in names
    result = load(tmp_path / "out.zarr")
    assert {each.values[-1] for each in result.coords.values() if each.size == 300} == set(labels)


def test_a_state_holds_its_arrays_and_nothing_else(tmp_path):
    folder = StateFolder(place_of(tmp_path), "name")
    folder.write("state", {"file": np.arange(3)})
    assert list(folder.read("state")) == ["file"]
    with pytest.raises(ValueError, match="Object arrays"):
        folder.write("state", {"objects": np.array([{}])})
    with (tmp_path / "state/name/old.npz").open("wb") as file:  # as NumPy 2.1 made it
        np.savez(file, atoms=np.ones(2), allow_pickl_=False)
    path = tmp_path / "state/name/old.npz"
    path.write_bytes(path.read_bytes().replace(b"allow_pickl_", b"allow_pickle"))
    assert list(folder.read("old")) == ["atoms"]


@pytest.mark.skipif(os.name != "posix", reason="only there are folders synced")
@pytest.mark.parametrize("options", [{"rank": 2}, {"rank": 3, "overwrite": True}])
def test_a_commit_names_only_what_would_outlast_a_loss_of_power(output, monkeypatch, options):
    """A disk keeps a file's content once that is synced, and its name once its folder is."""
    synced, unsure, commits = set(), set(), []
    real = {name: getattr(os, name) for name in ("replace", "link", "mkdir", "unlink")}

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            unsure.difference_update(
                [path for path in list(unsure) if path.parent.stat().st_ino == status.st_ino]
            )
        else:
            synced.add((status.st_ino, status.st_size))

    def replace(draft, path):
        status = Path(draft).stat()
        synced.remove((status.st_ino, status.st_size))
        if Path(path) in (output / "state/record.json", output / "zarr.json"):
            assert not [each for each in unsure if each.name != "zarr.json" and "draft" not in each.parts]
            commits.append(Path(path).name)
        real["replace"](draft, path)
        unsure.add(Path(path))

    def creating(name):
        def create(*paths, **keywords):
            real[name](*paths, **keywords)
            unsure.add(Path([path for path in paths if not isinstance(path, int)][-1]))

        return create

    def unlink(path, **keywords):
        if not str(path).endswith((".partial", ".lock")):
            assert not unsure & {output / "state/record.json", output / "zarr.json"}
        real["unlink"](path, **keywords)

    patches = {"fsync": fsync, "replace": replace, "unlink": unlink, "link": creating("link")}
    with monkeypatch.context() as patch:
        for name, function in (patches | {"mkdir": creating("mkdir")}).items():
            patch.setattr(os, name, function)
        factorize(DATA, output, **options)
    assert commits[:2] == ["record.json", "zarr.json"]
    assert load(output).sizes["sample"] == 300

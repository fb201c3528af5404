import imagecodecs
import numpy as np
import pytest
import tifffile
import xarray as xr
from PIL import Image, ImageCms
from scipy import ndimage

from ormf.errors import OrmfError
from ormf.pipeline import events, verify
from ormf.pipeline.jobs.images.denoising import denoise
from ormf.pipeline.sources import read_image


@pytest.fixture(autouse=True)
def _in_a_folder_with_short_learning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ormf.pipeline.jobs.images.denoising._MINIBATCHES", 4)


@pytest.fixture
def clean(scene):
    return np.rint(255 * scene).astype(np.uint8)


def save(name, pixels, **options):
    Image.fromarray(pixels).save(name, **options)
    return name


def corrupt(clean, kind="salt and pepper"):
    rng, top = np.random.default_rng(0), np.iinfo(clean.dtype).max
    impulses = (
        rng.integers(0, top + 1, clean.shape) if kind == "random" else top * rng.integers(0, 2, clean.shape)
    )
    return np.where(rng.random(clean.shape) < 0.1, impulses, clean).astype(clean.dtype)


def gain(restored, noisy, clean):
    """In dB, over a 3×3 median filter."""
    errors = [
        np.mean((each.astype(float) - clean) ** 2)
        for each in (ndimage.median_filter(noisy, 3, axes=(0, 1)), restored)
    ]
    return 10 * np.log10(errors[0] / errors[1])


@pytest.mark.parametrize(("kind", "least"), [("salt and pepper", 15), ("random", 8)])
def test_impulses_go_and_the_outliers_say_where(clean, kind, least):
    noisy = corrupt(clean, kind)
    denoise(save("in.png", noisy), "out.png", outliers="outliers.png")
    restored = read_image("out.png")
    assert gain(restored, noisy, clean) > least
    assert np.mean((restored == clean)[noisy == clean]) > 0.98
    np.testing.assert_array_equal(read_image("outliers.png"), np.abs(noisy.astype(int) - restored))


def test_a_clean_image_comes_back_as_it_was(clean):
    outcome = denoise(save("in.png", clean), "out.png")
    np.testing.assert_array_equal(read_image("out.png"), clean)
    assert outcome.facts["Impulses"] == "none found"


@pytest.mark.parametrize("name", ["out.png", "out.TIF"])
@pytest.mark.parametrize(("channels", "top"), [(1, 65535), (1, 4095), (3, 65535), (4, 255), (4, 65535)])
def test_depth_colour_and_transparency_are_kept(scene, name, channels, top):
    layers = np.dstack([scene, 0.8 * scene + 0.1, 1 - scene, scene])[20:70, 50:100, :channels]
    clean = np.rint(top * layers).astype(np.uint8 if top == 255 else np.uint16)
    noisy = corrupt(clean)
    if name.endswith("png"):
        imagecodecs.imwrite("in.png", noisy.squeeze())
    else:
        tifffile.imwrite("in.tif", noisy.squeeze(), photometric="rgb" if channels > 1 else None)
    source = "in.png" if name.endswith("png") else "in.tif"
    denoise(source, name, rank=32)
    restored = np.atleast_3d(read_image(name, alpha=True))
    assert restored.dtype == clean.dtype
    assert gain(restored[..., :3], noisy[..., :3], clean[..., :3]) > 10
    np.testing.assert_array_equal(restored[..., 3:], noisy[..., 3:])
    denoise(source, name, dry_run=True)  # knows the file as its own


@pytest.mark.parametrize("name", ["out.png", "out.jpg", "out.tif"])
def test_the_colour_profile_is_kept(clean, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    denoise(save("in.png", np.dstack([clean[:20, :20]] * 3), icc_profile=profile), name, rank=8)
    assert Image.open(name).info["icc_profile"] == profile
    denoise("in.png", name, dry_run=True)


@pytest.mark.parametrize("box", [np.s_[:6], np.s_[:, 30:36], np.s_[:3]])
def test_an_image_one_patch_across(clean, box):
    noisy = corrupt(clean)[box]
    denoise(save("in.png", noisy), "out.png", rank=32)
    assert gain(read_image("out.png"), noisy, clean[box]) > 3


@pytest.mark.parametrize("value", [0, 128])
def test_a_blank_image(value):
    denoise(save("in.png", np.full((8, 9), value, np.uint8)), "out.png", rebuild=True)
    assert (read_image("out.png") == value).all()


def test_masked_pixels_are_filled_whatever_they_held(clean):
    holes = np.random.default_rng(0).random(clean.shape) < 0.3
    holes[70:90, 10:30] = holes[50:52] = True
    save("mask.png", holes)
    for value in (0, 200):
        outcome = denoise(
            save("in.png", np.where(holes, np.uint8(value), clean)), f"{value}.png", mask="mask.png"
        )
    filled = read_image("0.png")
    np.testing.assert_array_equal(filled, read_image("200.png"))
    np.testing.assert_array_equal(filled[~holes], clean[~holes])
    assert np.abs(filled.astype(int) - clean)[holes].mean() < 4
    assert outcome.figures["filled"] == holes.sum()


def test_the_store_holds_the_dictionary_that_was_used(clean):
    save("in.png", corrupt(clean))
    denoise("in.png", "plain.png", rank=40)
    denoise("in.png", "stored.png", rank=40, store="atoms.zarr")
    denoise("in.png", "reused.png", dictionary="atoms.zarr")
    result = xr.open_zarr("atoms.zarr")
    assert result["dictionary"].sizes == {"atom": 40, "y": 6, "x": 6}
    assert result.attrs["kind"] == "image"
    verify("atoms.zarr")
    for name in ("stored.png", "reused.png"):
        np.testing.assert_array_equal(read_image(name), read_image("plain.png"))
    save("in.png", clean)
    with pytest.raises(OrmfError, match="has changed"):
        denoise("in.png", "stored.png", rank=40, store="atoms.zarr")
    denoise("in.png", "stored.png", rank=40, store="atoms.zarr", overwrite=True)


def test_an_image_is_rebuilt_best_from_a_dictionary_like_its_own(clean):
    stripes = np.tile(np.uint8([60, 60, 200, 200]), (40, 10))
    save("in.png", clean)
    errors = []
    for teacher in (save("mirror.png", clean[::-1, ::-1]), save("stripes.png", stripes)):
        denoise("in.png", "out.png", dictionary=teacher, rebuild=True, rank=32)
        errors.append(np.abs(read_image("out.png").astype(int) - clean).mean())
    assert 0 < errors[0] < 1 < errors[1] / 2


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("in.png", {}, "in use"),
        ("photo.png", {}, "not an earlier output"),
        ("out.png", {"outliers": "out.png"}, "in use"),
        ("out.png", {"outliers": "photo.png"}, "not an earlier output"),
        ("out.png", {"store": "photo.png"}, "photo.png"),
        ("out.png", {"mask": "photo.png"}, "same size"),
        ("out.png", {"mask": "white.png"}, "every pixel"),
        ("out.png", {"dictionary": "photo.png"}, "colour"),
        ("out.png", {"dictionary": "missing.zarr"}, "does not exist"),
        ("out.png", {"memory": "100MB"}, r"needs \d+MB of memory and 100MB"),
        ("out.png", {"patch_size": 40}, "patch size"),
        ("out.png", {"rank": 0}, "rank"),
        ("out.xyz", {}, ".png"),
        (".", {}, "not a plain file"),
    ],
)
def test_refusals_leave_every_file_as_it_was(clean, tmp_path, output, options, cause):
    save("in.png", clean)
    save("photo.png", np.dstack([clean[:9]] * 3))
    save("white.png", np.ones(clean.shape, bool))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OrmfError, match=cause):
        denoise("in.png", output, **options)
    assert {path: path.read_bytes() for path in before} == before
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.zeros((2, 50), "u1"), "too small"),
        (np.zeros((9, 9), "f4"), "16-bit"),
        (np.zeros((5, 9, 9), "u1"), "several"),
    ],
)
def test_what_is_no_picture_is_refused(pixels, cause):
    tifffile.imwrite("in.tif", pixels)
    with pytest.raises(OrmfError, match=cause):
        denoise("in.tif", "out.png")


def test_a_dry_run_and_a_stopped_run_write_nothing(clean, tmp_path):
    outcome = denoise(save("in.png", clean), "out.png", store="atoms.zarr", dry_run=True, memory="1GB")
    assert outcome.figures["peak_memory"] < 1e9
    events.stop_requested.set()
    try:
        with pytest.raises(events.Stopped):
            denoise("in.png", "out.png")
    finally:
        events.stop_requested.clear()
    assert [path.name for path in tmp_path.iterdir()] == ["in.png"]

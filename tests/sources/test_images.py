from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from sources.source_checks import age, check, refused

from ormf.errors import OrmfError
from ormf.pipeline.sources import open_source, read_image
from ormf.pipeline.sources.formats import images

DEEP = np.random.default_rng(3).integers(0, 2**16, (12, 7, 9, 4), dtype=np.uint16)
FRAMES = (DEEP >> 8).astype(np.uint8)


def save(folder, frames, suffix="png"):
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(folder / f"frame_{number}.{suffix}")


@pytest.mark.parametrize("suffix", ["png", "TIF", "bmp"])
def test_a_folder_is_read_in_natural_order_without_its_strays(tmp_path, suffix):
    save(tmp_path, FRAMES[..., :3], suffix)
    for stray in "Thumbs.db", ".DS_Store", f"._frame_1.{suffix}", "notes.txt", "labels.csv", "cover.jpg":
        (tmp_path / stray).write_text("stray")
    (tmp_path / "thumbnails").mkdir()
    source = check(tmp_path, FRAMES[..., :3])
    assert (source.layout.samples, source.layout.features) == ({"frame": 12}, {"y": 7, "x": 9, "channel": 3})
    assert source.found_coords["file"].tolist() == [f"frame_{n}.{suffix}" for n in range(1, 13)]


@pytest.mark.parametrize("frames", [FRAMES, DEEP], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize(
    ("stored", "kept"), [(0, 0), (slice(2), 0), (slice(3), slice(3)), (slice(4), slice(3))]
)
def test_depths_and_alpha(tmp_path, frames, stored, kept):
    pixels = np.ascontiguousarray(frames[0][..., stored])
    (tmp_path / "x.png").write_bytes(imagecodecs.png_encode(pixels))
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    tifffile.imwrite(
        tmp_path / "x.tif",
        pixels,
        photometric="rgb" if channels > 2 else "minisblack",
        extrasamples=["unassalpha"] if channels in (2, 4) else None,
    )
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(read_image(file), frames[0][..., kept], strict=True)
        np.testing.assert_array_equal(read_image(file, alpha=True), pixels, strict=True)
        assert check(file, frames[:1][..., kept]).layout.dtype == frames.dtype


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif"])
def test_palettes_and_bilevel_images(tmp_path, suffix):
    colour, grey = Image.fromarray(FRAMES[0, ..., :3]), Image.fromarray(FRAMES[0, ..., 0])
    for image, mode in (colour.quantize(20), "RGB"), (grey.quantize(20), "L"), (grey.convert("1"), "L"):
        image.save(tmp_path / f"x.{suffix}")
        check(tmp_path / f"x.{suffix}", np.asarray(image.convert(mode))[None])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(FRAMES[0, ..., :3]).save(tmp_path / "x.jpg", exif=exif)
    with Image.open(tmp_path / "x.jpg") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(read_image(tmp_path / "x.jpg"), expected)
    assert tuple(check(tmp_path / "x.jpg", expected[None]).layout.features.values()) == expected.shape


def test_a_frame_of_another_size_or_a_broken_one_is_named(tmp_path):
    save(tmp_path, FRAMES[..., 0])
    Image.fromarray(FRAMES[0, :5, :, 0]).save(tmp_path / "frame_4.png")
    refused(tmp_path, r"frame_4.png cannot be joined to frame_1.png: its size is \(y 5, x 9\), not \(y 7")
    (tmp_path / "frame_4.png").write_bytes((tmp_path / "frame_3.png").read_bytes()[:60])
    age(tmp_path, 3600)
    assert "frame_4.png" in check(tmp_path, np.delete(FRAMES[..., 0], 3, axis=0)).alerts[0]
    with pytest.raises(OrmfError, match="frame_4"):
        read_image(tmp_path / "frame_4.png")


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_half_written_last_frame_waits(tmp_path, suffix, share):
    save(tmp_path, np.tile(FRAMES[:3, ..., :3], (1, 5, 5, 1)), suffix)
    last = tmp_path / f"frame_3.{suffix}"
    last.write_bytes(last.read_bytes()[: int(last.stat().st_size * share)])
    with open_source(tmp_path) as source:
        assert source.layout.n_samples == 2
        assert "not fully written" in source.notes[0]


def test_known_frames_are_counted_without_being_opened(tmp_path, monkeypatch):
    save(tmp_path, FRAMES[..., 0])
    with open_source(tmp_path) as source:
        known = source.parts
    opened, header = [], images._header
    monkeypatch.setattr(images, "_header", lambda handle: opened.append(handle.name) or header(handle))
    with open_source(tmp_path, known_parts=known) as source:
        assert source.parts == known
    assert {Path(name).name for name in opened} == {"frame_1.png", "frame_12.png"}


def test_a_glob_over_folders_and_a_folder_of_two_kinds(tmp_path):
    for day, frames in ("day 9", FRAMES[:5]), ("day 10 [b]", FRAMES[5:]):
        (tmp_path / day).mkdir()
        save(tmp_path / day, frames[..., 0])
    assert check(tmp_path / "*" / "*.png", FRAMES[..., 0]).parts[0].name == "day 9/frame_1.png"
    assert check(tmp_path / "day 10 [b]", FRAMES[5:, ..., 0]).parts[0].name == "frame_1.png"
    save(tmp_path / "day 9", FRAMES[:5, ..., 0], "tif")
    refused(tmp_path / "day 9", "mixes .png and .tif")


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}, {"truncate": True}])
def test_tiff_stacks(tmp_path, options):
    tifffile.imwrite(tmp_path / "grey.tif", DEEP[..., 0], **options)
    assert check(tmp_path / "grey.tif", DEEP[..., 0]).layout.features == {"y": 7, "x": 9}
    planes = np.moveaxis(FRAMES[..., :3], 3, 1)
    tifffile.imwrite(tmp_path / "planes.tif", planes, photometric="rgb", planarconfig="separate", **options)
    check(tmp_path / "planes.tif", FRAMES[..., :3])


def test_a_tiff_written_a_frame_at_a_time_is_one_stack(tmp_path):
    for frame in DEEP[..., 0]:
        tifffile.imwrite(tmp_path / "x.tif", frame, append=True)
    check(tmp_path / "x.tif", DEEP[..., 0])


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_hyperstack_has_its_channels_last(tmp_path, kind):
    stack = DEEP[..., 0].reshape(2, 3, 2, 7, 9)
    tifffile.imwrite(tmp_path / "x.tif", stack, metadata={"axes": "TZCYX", "finterval": 0.5}, **{kind: True})
    source = check(tmp_path / "x.tif", np.moveaxis(stack, 2, -1))
    assert source.layout.features == {"z": 3, "y": 7, "x": 9, "channel": 2}
    assert kind == "ome" or source.layout.attrs == {"frame_rate": 2}


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"imagej": True}, {"metadata": None}, {"truncate": True}]
)
def test_a_truncated_stack_is_refused(tmp_path, options):
    frames = np.random.default_rng(0).integers(0, 2**16, (12, 40, 40), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "x.tif", frames, **options)
    (tmp_path / "x.tif").write_bytes((tmp_path / "x.tif").read_bytes()[:24000])
    refused(tmp_path / "x.tif", "ends before its last image")


def test_a_file_that_fails_to_open_during_a_run_can_be_tried_again(tmp_path):
    save(tmp_path, FRAMES[..., 0])
    with open_source(tmp_path) as source:
        (tmp_path / "frame_5.png").rename(tmp_path / "away")
        with pytest.raises(OSError, match="frame_5"):
            source.read(3, 6)
        (tmp_path / "away").rename(tmp_path / "frame_5.png")
        np.testing.assert_array_equal(source.read(3, 6), FRAMES[3:6, ..., 0].reshape(3, -1))


def test_a_tiff_appended_in_uneven_batches_is_one_stack(tmp_path):
    for rows in slice(5), slice(5, 11), slice(11, 12):
        tifffile.imwrite(tmp_path / "grey.tif", DEEP[rows, ..., 0], append=True)
        tifffile.imwrite(tmp_path / "rgb.tif", FRAMES[rows, ..., :3], append=True, photometric="rgb")
    check(tmp_path / "grey.tif", DEEP[..., 0])
    check(tmp_path / "rgb.tif", FRAMES[..., :3])


def header(kind, count):
    """The tags of the first page of a stack that is to have `count` frames."""
    if kind == "ome":
        xml = tifffile.OmeXml()
        xml.addimage("uint16", (count, 7, 9), (count, 1, 1, 7, 9, 1), axes="TYX")
        return {"description": xml.tostring(declaration=True)}
    if kind == "imagej":
        return {"description": f"ImageJ=1.54\nimages={count}\nframes={count}\n"}
    return {"description": f'{{"shape": [{count}, 7, 9]}}'}


@pytest.mark.parametrize("kind", ["ome", "imagej", "shaped"])
@pytest.mark.parametrize("promised", [5, 1000])
@pytest.mark.parametrize("options", [{"contiguous": True}, {}, {"compression": "zlib"}])
def test_the_pages_count_where_the_header_disagrees(tmp_path, kind, promised, options):
    with tifffile.TiffWriter(tmp_path / "x.tif") as writer:
        for number, frame in enumerate(DEEP[..., 0]):
            writer.write(frame, metadata=None, **options, **({} if number else header(kind, promised)))
    check(tmp_path / "x.tif", DEEP[..., 0])


def test_ome_channels_in_separate_files_are_channels(tmp_path):
    files = "".join(
        f'<TiffData FirstC="{c}" FirstT="{t}" IFD="{t}" PlaneCount="1">'
        f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
        for t in range(12)
    )
    for c in range(2):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{c}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZTC" Type="uint16" SizeX="9" SizeY="7" '
            f'SizeZ="1" SizeC="2" SizeT="12">{files}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"c{c}.ome.tif", DEEP[..., c], description=xml, metadata=None)
    for input in tmp_path, tmp_path / "c1.ome.tif":
        assert check(input, DEEP[..., :2]).layout.features == {"y": 7, "x": 9, "channel": 2}
    (tmp_path / "c0.ome.tif").unlink()
    check(tmp_path, DEEP[..., 1])


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_every_frame_of_an_animation(tmp_path, suffix):
    first, *later = map(Image.fromarray, FRAMES[..., :3])
    first.save(tmp_path / f"1.{suffix}", save_all=True, append_images=later[:-1], lossless=True)
    later[-1].save(tmp_path / f"2.{suffix}", lossless=True)
    check(tmp_path / f"1.{suffix}", FRAMES[:-1, ..., :3])
    check(tmp_path, FRAMES[..., :3])
    with pytest.raises(OrmfError, match="animation"):
        read_image(tmp_path / f"1.{suffix}")


def test_16_bit_colour_keeps_its_depth(tmp_path):
    pixels = np.ascontiguousarray(DEEP[0, ..., :3])
    (tmp_path / "x.ppm").write_bytes(b"P6 9 7 65535\n" + pixels.astype(">u2").tobytes())
    (tmp_path / "x.jp2").write_bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True))
    for file in tmp_path.iterdir():
        assert check(file, pixels[None]).layout.dtype == np.uint16
        np.testing.assert_array_equal(read_image(file), pixels)

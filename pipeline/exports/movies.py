"""Frames as an MP4 that ordinary players open, or as a folder of PNG files."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO

import av
import numpy as np
from PIL import Image, PngImagePlugin

from ormf.errors import OrmfError
from ormf.pipeline.output_files import replacing_folder
from ormf.pipeline.results import footage
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.store.atomic import replacing

_MARK = "ormf export"
_TICKS = 120_000  # in a second: a whole number for a frame at 24, 25, 30 or 60, and at 1000/1001 of these
_LONGEST_SIDE = 4096  # the most that hardware decoders of H.264 take
_SLOWEST_STEP = 2.0  # seconds; further apart, the times are those of a time lapse
_SMPTE_170M, _BT_709, _LIMITED_RANGE = 6, 1, 1  # FFmpeg's numbers; it converts colours by the first
_FRAME_NAME = re.compile(r"[a-z-]+_\d+\.png")
_PNG_HEAD = 256


def timing(stored: Stored, fps: float | None, frames: range) -> tuple[Iterator[float], float | None]:
    """When each of `frames` is shown, and the mean rate: None if the source has no timing to follow."""
    rate, ends = stored.record.input.attrs.get("frame_rate"), np.array([frames[0], frames[-1]])
    for name in footage.frame_labels(stored) if fps is None else ():
        span = footage.seconds_by(stored, name, ends)
        if span is None or name in footage.PLACE_IN_FOLDER:  # a movie does not wait between recordings
            continue
        if span[1] > span[0] and (rate or (span[1] - span[0]) / (len(frames) - 1) <= _SLOWEST_STEP):
            lines = stored.blocks(name, frames.start, frames.stop)
            blocks = (footage.seconds_by(stored, name, each) - span[0] for each in lines)
            return itertools.chain.from_iterable(blocks), (len(frames) - 1) / (span[1] - span[0])
    rate = fps or rate
    return (frame / float(rate or footage.USUAL_RATE) for frame in range(len(frames))), rate and float(rate)


def title_of(path: Path) -> str | None:
    """None unless the file is a movie of ours."""
    try:
        with path.open("rb") as file, av.open(file, "r", format="mp4") as movie:
            return movie.metadata.get("title", "") if movie.metadata.get("comment") == _MARK else None
    except (av.FFmpegError, UnicodeError):
        return None


def write_movie(
    path: Path, frames: Iterable[np.ndarray], times: Iterable[float], rate: float | None, title: str = ""
) -> str:
    """Returns the size of the picture."""
    rate = rate or footage.USUAL_RATE
    tick, pts = Fraction(1, _TICKS), -1
    # The index goes first, so that a browser can play the file as it loads. For that, FFmpeg needs a name.
    with (
        replacing(path) as file,
        av.open(file.name, "w", format="mp4", container_options={"movflags": "+faststart"}) as movie,
    ):
        movie.metadata.update(comment=_MARK, title=title)
        # With no B-frames, packets come in the frames' own order and uneven times keep their true length.
        settings = {"crf": "18", "preset": "veryfast", "bf": "0"}
        settings["x264-params"] = "cpu-independent=1"  # or, with AVX-512, stale memory changes the file
        stream = movie.add_stream("libx264", Fraction(rate).limit_denominator(1001), settings)
        codec = stream.codec_context
        codec.pix_fmt, codec.time_base, stream.time_base = "yuv420p", tick, tick
        codec.colorspace, codec.color_range = _SMPTE_170M, _LIMITED_RANGE
        codec.color_primaries = codec.color_trc = _BT_709

        def put(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = round(_TICKS / rate)  # only the last frame's is used
                movie.mux(packet)

        for pixels, time in zip(frames, times, strict=True):
            height, width, channels = pixels.shape
            if height % 2 or width % 2:  # yuv420p has a colour for each two pixels
                pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if pts < 0:
                shrink = min(_LONGEST_SIDE / max(pixels.shape), 1)
                codec.height, codec.width = (
                    2 * max(round(side * shrink / 2), 1) for side in pixels.shape[:2]
                )
            frame = av.VideoFrame.from_ndarray(np.repeat(pixels, 3 // channels, axis=2), "rgb24")
            frame = frame.reformat(
                codec.width, codec.height, "yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG"
            )
            frame.pts = pts = max(round(np.nan_to_num(time) * _TICKS), pts + 1)
            frame.time_base = tick
            put(frame)
        put(None)
        return f"{codec.width}×{codec.height}"


def check_folder(folder: Path) -> None:
    """Refuse anything but an empty folder or earlier frames."""
    if folder.exists() and not (folder.is_dir() and all(map(_is_our_frame, _visible(folder)))):
        raise OrmfError(f"{folder} holds something other than exported frames; choose a new folder.")


def _visible(folder: Path) -> Iterator[Path]:
    return (path for path in folder.iterdir() if path.name not in (".DS_Store", "Thumbs.db"))


def _is_our_frame(path: Path) -> bool:
    if not (_FRAME_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        return is_our_png(file.read(_PNG_HEAD))


def is_our_png(head: bytes) -> bool:
    return _MARK.encode() in head[:_PNG_HEAD]


def write_png(file: Path | IO[bytes], pixels: np.ndarray) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _MARK)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(file, "png", pnginfo=text, compress_level=3)


def write_folder(folder: Path, frames: Iterable[np.ndarray], what: str, count: int) -> None:
    """The frames appear all at once, in the place of any earlier ones."""
    digits = max(len(str(count - 1)), 6)
    with replacing_folder(folder) as draft:
        for number, pixels in enumerate(frames):
            write_png(draft / f"{what}_{number:0{digits}}.png", pixels)
        check_folder(folder)

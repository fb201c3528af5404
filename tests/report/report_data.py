import base64
import re
from xml.etree import ElementTree

import av
import numpy as np

HOSTILE = [
    "<script>document.title='ran'</script>",
    '=HYPERLINK("x","y")',
    r"$\bad{$ and $x^$",
    "<img src=x onerror=alert(1)>",
    "{{ 7*7 }} 温度\x07",
]
CLIP_TIMES = np.r_[np.arange(30) * 0.04, 1.7 + np.arange(30) * 0.1]


def moving_square():
    """60 frames of 49 × 65, in which a red square crosses from frame 20 to frame 39."""
    rng, (y, x) = np.random.default_rng(2), np.mgrid[:49, :65]
    frames = np.stack([60 + y, 90 + x, 200 - x], axis=2) + rng.normal(size=(60, 49, 65, 3))
    masks = np.zeros(frames.shape[:3], bool)
    for step in range(20):
        masks[20 + step, 18:32, 4 + 2 * step : 18 + 2 * step] = True
    frames[masks] = 240, 30, 30
    return frames.round().astype(np.uint8), masks


def play(path):
    with av.open(path) as movie:
        codec, frames = movie.streams.video[0].codec_context, list(movie.decode(video=0))
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        pixels = np.array([frame.to_ndarray(format="rgb24") for frame in frames], float)
        return pixels, [frame.time for frame in frames], movie.duration / av.time_base


def drawn_words(page):
    """The text inside a page's drawings, each of which must be well-formed."""
    drawings = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page)
    roots = [ElementTree.fromstring(base64.b64decode(each)) for each in drawings]
    return ["".join(each.itertext()) for root in roots for each in root.findall(".//{*}text")]

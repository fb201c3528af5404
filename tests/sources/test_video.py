import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from sources.source_checks import age, check, coords, refused, values

from ormf.pipeline.sources import QUIET_SECONDS, open_source
from ormf.pipeline.sources.formats import video


def numbered(number, size=(32, 64)):
    """A frame whose number is written in eight stripes, over noise that makes each packet count."""
    stripes = np.repeat([(number >> bit) & 1 for bit in range(8)], size[1] // 8) * 180
    noise = np.random.default_rng(number // 4).integers(20, 50, size)
    return np.repeat((stripes + noise).astype(np.uint8)[..., None], 3, axis=2)


def numbers(frames):
    stripes = frames.reshape(len(frames), 32, 8, -1).mean(axis=(1, 3)) > 128
    return (stripes @ 2 ** np.arange(8)).tolist()


def write(path, frames, times=None, codec="libx264", size=(32, 64), pixels="yuv420p", tags=None, **muxing):
    with av.open(path, "w", options=muxing) as container:
        container.metadata.update(tags or {})
        settings = {"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, 25, settings, height=size[0], width=size[1], pix_fmt=pixels)
        stream.codec_context.gop_size = 12
        if codec in ("libx264", "mpeg2video", "mpeg4"):
            stream.codec_context.max_b_frames = 2
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for place, number in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(numbered(number, size))
            frame.pts = place if times is None else times[place]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


CLIPS = {
    "h264.mp4": {},
    "fragmented.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "h264.mkv": {},
    "h264.ts": {},
    "h264.avi": {},
    "raw.h264": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg2.mpg": {"codec": "mpeg2video"},
    "mpeg2.ts": {"codec": "mpeg2video"},
    "mjpeg.AVI": {"codec": "mjpeg", "pixels": "yuvj420p"},
}


@pytest.mark.parametrize("name", CLIPS)
def test_every_frame_comes_once_and_seeks_are_exact(tmp_path, name):
    path = write(tmp_path / name, range(90), **CLIPS[name])
    frames = decoded(path)
    assert numbers(frames) == list(range(90))
    source = check(path, frames)
    assert source.layout.features == {"y": 32, "x": 64, "channel": 3}
    assert source.layout.attrs["frame_rate"] == pytest.approx(25)
    np.testing.assert_allclose(source.found_coords["time"], np.arange(90) / 25, atol=1e-9)
    assert not source.notes
    with open_source(path) as source:
        for number in range(89, -1, -3):
            np.testing.assert_array_equal(source.read(number, number + 1)[0], frames[number].ravel())


@pytest.mark.parametrize("name", [name for name in CLIPS if name != "raw.h264"])
def test_going_back_decodes_little(tmp_path, monkeypatch, name):
    source = open_source(write(tmp_path / name, range(240), **CLIPS[name]))
    decode, seen = video.decode, []
    monkeypatch.setattr(video, "decode", lambda *args: (seen.append(1) or frame for frame in decode(*args)))
    for number in 230, 200, 170:
        assert numbers(source.read(number, number + 1)) == [number]
    assert len(seen) < 170


def test_looking_ahead_is_linear_where_there_is_no_seeking(tmp_path, monkeypatch):
    source = open_source(write(tmp_path / "x.h264", range(200)))
    decode, seen = video.decode, []
    monkeypatch.setattr(video, "decode", lambda *args: (seen.append(1) or frame for frame in decode(*args)))
    for start in range(0, 200, 20):
        assert numbers(source.read_rows(range(start, start + 20, 4))) == list(range(start, start + 20, 4))
        assert numbers(source.read(start, start + 20)) == list(range(start, start + 20))
    assert len(seen) <= 400


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_changing_frame_rate_gives_true_times(tmp_path, suffix):
    times = np.cumsum([0] + [40] * 15 + [100] * 10 + [17] * 14).tolist()
    with open_source(write(tmp_path / f"x.{suffix}", range(40), times)) as source:
        assert numbers(source.read(0, 40)) == list(range(40))
        np.testing.assert_allclose(coords(source)["time"], np.array(times) / 1000, atol=1e-9)
        assert not source.notes


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_turns_and_mirroring_are_applied(tmp_path, swapped, signs):
    path = write(tmp_path / "x.mp4", range(5))
    frames, matrix = decoded(path), np.diag(signs)[:: -1 if swapped else 1]
    data = bytearray(path.read_bytes())
    (a, b), (c, d) = matrix << 16
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    y, x = np.mgrid[:32, :64]
    new_x, new_y = np.moveaxis(np.stack([x, y], -1) @ matrix, -1, 0)  # as ISO 14496-12 defines it
    shown = np.empty((5, np.ptp(new_y) + 1, np.ptp(new_x) + 1, 3))
    shown[:, new_y - new_y.min(), new_x - new_x.min()] = frames
    assert check(path, shown).layout.features["y"] == shown.shape[1]


@pytest.mark.parametrize(("pixels", "dtype"), [("gray", np.uint8), ("gray16le", np.uint16)])
def test_grey_video_has_no_channels(tmp_path, pixels, dtype):
    with open_source(write(tmp_path / "x.mkv", range(3), codec="ffv1", pixels=pixels)) as source:
        assert (source.layout.features, source.layout.dtype) == ({"y": 32, "x": 64}, dtype)
        assert numbers(source.read(0, 3) / (np.iinfo(dtype).max // 255)) == [0, 1, 2]


def test_clips_equal_one_joined_clip(tmp_path):
    lossless = {"codec": "ffv1", "pixels": "bgr0"}
    (tmp_path / "clips").mkdir()
    for name, frames in ("clip_1", range(3)), ("clip_2", range(3, 53)), ("clip_10", range(53, 54)):
        write(tmp_path / "clips" / f"{name}.mkv", frames, **lossless)
    whole = write(tmp_path / "whole.mkv", range(54), **lossless)
    source = check(tmp_path / "clips", values(whole))
    np.testing.assert_allclose(source.found_coords["time"], np.arange(54) / 25)
    assert source.layout.attrs["frame_rate"] == 25


def test_known_clips_are_not_decoded(tmp_path, monkeypatch):
    for number in range(3):
        write(tmp_path / f"{number}.mp4", range(10 * number, 10 * number + 10))
    known, lone = open_source(tmp_path).parts, open_source(tmp_path / "0.mp4").parts
    scanned, scan = [], video.scan
    monkeypatch.setattr(video, "scan", lambda file: scanned.append(file.name) or scan(file))
    assert open_source(tmp_path, known_parts=known).layout.n_samples == 30
    assert open_source(tmp_path / "0.mp4", known_parts=lone).layout.n_samples == 10
    assert not scanned
    write(tmp_path / "3.mp4", range(30, 40))
    source = open_source(tmp_path, known_parts=known)
    assert numbers(source.read(30, 40)) == list(range(30, 40))
    np.testing.assert_allclose(source.sample_coords(30, 40)["time"], np.arange(30, 40) / 25)
    assert scanned == ["3.mp4"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("x.mp4", {"movflags": "faststart"}), ("x.mkv", {}), ("x.ts", {}), ("x.avi", {"codec": "mpeg4"})],
)
def test_a_truncated_video_gives_its_frames_and_a_note(tmp_path, name, options):
    path = write(tmp_path / name, range(90), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10 | 1])  # inside a packet
    with open_source(path) as source:
        count = source.layout.n_samples
        assert 8 < count < 70
        assert numbers(source.read(0, count))[: count - 4] == list(range(count - 4))
        assert "cut short" in source.notes[0]


def test_a_longer_sound_track_is_no_damage_and_hides_none(tmp_path):
    path = tmp_path / "x.mkv"
    with av.open(write(tmp_path / "silent.mkv", range(90))) as silent, av.open(path, "w") as container:
        pictures, sound = (
            container.add_stream_from_template(silent.streams[0]),
            container.add_stream("mp2", 48000),
        )
        for packet in silent.demux():
            if packet.size:
                packet.stream = pictures
                container.mux(packet)
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 2 * 48000 * 5), np.int16))
        samples.sample_rate, samples.pts = 48000, 0
        container.mux(sound.encode(samples) + sound.encode())
    assert not check(path, decoded(path)).notes
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in open_source(path).notes[0]


def test_damage_in_the_middle_is_stepped_over(tmp_path):
    path = write(tmp_path / "x.mp4", range(90))
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 1500] = bytes(1500)
    path.write_bytes(data)
    frames = values(path)
    assert numbers(frames)[-20:] == list(range(70, 90))
    assert "damaged" in check(path, frames).notes[0]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_half_written_last_clip_waits(tmp_path, suffix):
    write(tmp_path / f"1.{suffix}", range(10))
    last = write(tmp_path / f"2.{suffix}", range(10, 70))
    data = last.read_bytes()
    last.write_bytes(data[: len(data) // 2])
    (tmp_path / f"3.part.{suffix}").write_bytes(data)
    source = open_source(tmp_path)
    assert source.layout.n_samples == 10
    assert "not fully written" in source.notes[0]
    assert "temporary name" in source.notes[1]
    age(last, QUIET_SECONDS + 1)
    source = open_source(tmp_path)
    assert f"2.{suffix}" in (*source.alerts, *source.notes)[0]
    assert (source.layout.n_samples > 10) == (suffix == "mkv")  # an MP4 has its index at its end
    last.write_bytes(data)
    assert numbers(values(tmp_path)) == list(range(70))


def test_a_change_of_size_is_scaled_to_the_first(tmp_path):
    first, second = write(tmp_path / "1.ts", range(9)), write(tmp_path / "2.ts", range(9, 18), size=(64, 128))
    assert numbers(values(tmp_path)) == list(range(18))
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert numbers(values(first)) == list(range(18))
    assert "scaled" in check(first, values(first)).notes[-1]
    refused(second, "leave out --sample-dim", sample_dims=["y"])


def test_a_recorder_s_folder(tmp_path):
    names = ["2024-05-01/night_23.59.58.rec", "2024-05-02/day_09.05.00.rec", "2024-05-02/a_10.00.00.rec"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path / "x.mp4", range(10 * number, 10 * number + 10)).rename(tmp_path / name)
        (tmp_path / name).with_suffix(".idx").write_text("an index\n" * 100)
        (tmp_path / name).with_suffix(".jpg").write_text("a snapshot")
    (tmp_path / "2024-05-01/cut_12.00.00.rec").write_bytes((tmp_path / names[0]).read_bytes()[:900])
    age(tmp_path, 3600)
    with open_source(tmp_path) as source:
        assert numbers(source.read(0, 30)) == list(range(30))
        assert "cut_12.00.00.rec" in source.alerts[0]
        found = coords(source)
    np.testing.assert_allclose(found["time"], np.arange(30) / 25)
    assert (found["clip"][::10].tolist(), found["clip_frame"].tolist()) == (names, [*range(10)] * 3)
    clock = ["2024-05-01T23:59:58.04", "2024-05-02T09:05:00.04", "2024-05-02T10:00:00.04"]
    np.testing.assert_array_equal(found["clock"][1::10], np.array(clock, "M8[us]"))
    assert numbers(values(tmp_path / names[0])) == list(range(10))


def test_the_clock_comes_from_tags_where_the_name_has_no_time(tmp_path):
    write(tmp_path / "b.mp4", range(3), tags={"creation_time": "2024-05-01T09:05:00Z"})
    write(tmp_path / "a.mp4", range(3, 6), tags={"creation_time": "2024-05-02T09:05:00Z"})
    with open_source(tmp_path) as source:
        assert numbers(source.read(0, 6)) == list(range(6))
        assert coords(source)["clock"][3] == np.datetime64("2024-05-02T09:05")
    assert "clock" not in coords(open_source(write(tmp_path / "c.mp4", range(3))))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="makes a named pipe")
def test_pipes_and_streams_are_refused_unopened(tmp_path):
    os.mkfifo(tmp_path / "live.ts")
    for input in tmp_path / "live.ts", "-", "rtsp://ann:secret@127.0.0.1/door":
        assert "secret" not in refused(input, "record it to a folder of clips")
    write(tmp_path / "1.ts", range(3))
    assert numbers(values(tmp_path)) == [0, 1, 2]


def test_spliced_recordings_keep_time_going_forwards(tmp_path):
    first, second = write(tmp_path / "1.ts", range(60)), write(tmp_path / "2.ts", range(60, 120))
    first.write_bytes(first.read_bytes() + second.read_bytes())
    np.testing.assert_allclose(check(first, decoded(first)).found_coords["time"], np.arange(120) / 25)


def test_tags_need_not_be_utf_8(tmp_path):
    path = write(tmp_path / "x.avi", range(5), codec="mpeg4")
    frames = decoded(path)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    check(path, frames)

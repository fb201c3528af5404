"""Two days of a recorder's folder, taken in by a job file's job after each clip."""

import shutil
from dataclasses import dataclass
from datetime import datetime, timedelta

import av
import cv2
import numpy as np
import pandas as pd
import pytest
from known_paths import particles
from PIL import Image
from report.report_data import drawn_words, play
from scipy import ndimage

from ormf.errors import OrmfError
from ormf.flows.job_file import read_job_file
from ormf.pipeline import export, open_result, separate, write_report
from ormf.pipeline.report.views import View
from ormf.pipeline.results.stored import Stored
from ormf.video.scene import generate_scene

RATE, LENGTH, SHAPE = 10, 60, (72, 96)
YARD = 120 + ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 150, (*SHAPE, 3)), (2, 2, 0))
NIGHT = 0.4 * YARD.mean(axis=2, keepdims=True)


def write_clip(path, frames, times=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as movie:
        options = {"crf": "16", "preset": "ultrafast"}
        stream = movie.add_stream("libx264", RATE, options, height=SHAPE[0], width=SHAPE[1])
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else times[number]
            movie.mux(stream.encode(frame))
        movie.mux(stream.encode())


@dataclass
class Clip:
    start: str
    visitor: range = range(0)
    """The frames of this clip in which something crosses the yard. They may reach into its neighbours."""
    night: range = range(0)

    @property
    def name(self):
        return f"{datetime.fromisoformat(self.start):%Y-%m-%d/yard_%Y%m%d_%H%M%S}.mp4"

    def record(self, folder, top=30):
        frames = np.random.default_rng(list(self.start.encode())).normal(0, 1.5, (LENGTH, *YARD.shape))
        for time, pixels in enumerate(frames):
            pixels += NIGHT if time in self.night else YARD
            if time in self.visitor:
                left = 10 + 2 * (time - self.visitor.start)
                pixels[top : top + 14, left : left + 14] = 200 if time in self.night else (240, 30, 30)
        write_clip(folder / self.name, frames.clip(0, 255).astype(np.uint8))


CLIPS = [
    Clip("2024-05-01 09:00:00"),
    Clip("2024-05-01 09:05:00", range(20, 45)),
    Clip("2024-05-01 12:00:00", range(50, 80)),  # one visit in two clips, and so in two runs
    Clip("2024-05-01 12:00:06", range(-10, 20)),
    Clip("2024-05-01 20:30:00", night=range(25, 60)),
    Clip("2024-05-02 02:10:00", range(30, 50), night=range(60)),
    Clip("2024-05-02 07:00:00"),
    Clip("2024-05-02 09:05:00", range(40, 70)),  # two visits that would be one but for the gap
    Clip("2024-05-02 15:00:00", range(-20, 10)),
]
VISITS = [
    (datetime.fromisoformat(clip.start) + timedelta(seconds=max(clip.visitor.start, 0) / RATE), clip.name)
    for clip in CLIPS
    if clip.visitor and clip is not CLIPS[3]
]


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    """The recorder keeps its last four clips, and the visits' clips are exported after each run."""
    folder, alerts = tmp_path_factory.mktemp("recorder"), []
    (folder / "job.toml").write_text(
        'job = "separate"\nevery = "5m"\ninput = "camera"\noutput = "yard.zarr"\nkeep = "masks"\n'
    )
    job = read_job_file(folder / "job.toml")
    for number, clip in enumerate(CLIPS):
        clip.record(folder / "camera")
        if number >= 4:
            (folder / "camera" / CLIPS[number - 4].name).unlink()
        alerts += job.entry.function(**job.parameters).alerts
        export(folder / "yard.zarr", folder / "clips")
    return folder, alerts


def test_each_visit_alerts_once_with_its_time_and_clip_and_nightfall_does_not(recorder):
    assert len(recorder[1]) == len(VISITS)
    for alert, (time, name) in zip(recorder[1], VISITS, strict=True):
        assert str(time) in alert and name in alert


def test_each_visit_is_one_event_at_its_true_time(recorder, tmp_path):
    export(recorder[0] / "yard.zarr", tmp_path / "events.csv")
    found = pd.read_csv(tmp_path / "events.csv", parse_dates=["first_clock", "last_clock"])
    assert list(zip(found["first_clock"], found["first_clip"], strict=True)) == VISITS
    lengths = (found["last_clock"] - found["first_clock"]).dt.total_seconds()
    assert lengths.tolist() == pytest.approx([2.4, 2.9, 1.9, 1.9, 0.9])


def test_clips_outlive_the_recordings_and_stop_at_gaps(recorder, tmp_path):
    paths = sorted((recorder[0] / "clips").iterdir())
    assert [path.name for path in paths] == [f"{time:%Y-%m-%d_%H-%M-%S}.mp4" for time, _ in VISITS]
    movies = [play(path)[0] for path in paths]
    assert list(map(len, movies)) == [60, 70, 50, 40, 30]
    is_red = (np.abs(movies[1] - [240, 30, 30]).max(axis=3) < 40).any(axis=(1, 2))
    assert np.flatnonzero(is_red).tolist() == list(range(20, 50))
    again = export(recorder[0] / "yard.zarr", tmp_path / "clips")
    assert again.facts["Clips"].startswith("3 written") and "2 visit(s) have no clip" in again.notes[0]
    (tmp_path / "clips" / paths[-1].name).write_text("mine")
    with pytest.raises(OrmfError, match="not an exported clip"):
        export(recorder[0] / "yard.zarr", tmp_path / "clips")


def test_the_overlay_outlines_the_input_and_does_not_wait_between_recordings(recorder, tmp_path):
    outcome = export(recorder[0] / "yard.zarr", tmp_path / "overlay.mp4")
    pixels, _, duration = play(tmp_path / "overlay.mp4")
    assert duration == pytest.approx(len(CLIPS) * LENGTH / RATE) and "300 frames" in outcome.notes[0]
    frame = pixels[7 * LENGTH + 50]  # the visitor is at 30:44, 30:44
    changed = np.abs(frame - YARD).max(axis=2) > 40
    assert np.abs(frame[33:41, 33:41] - [240, 30, 30]).mean() < 10
    assert changed[44, 30:44].mean() > 0.7 and changed[16:27, 28:40].mean() > 0.3  # the outline, the number
    assert not changed[50:].any() and not changed[:, 50:].any()


def test_the_background_is_the_empty_yard_by_day(recorder, tmp_path):
    for _ in range(2):
        export(recorder[0] / "yard.zarr", tmp_path / "background.png")
    assert np.abs(np.asarray(Image.open(tmp_path / "background.png")) - YARD).mean() < 5


def test_the_report_shows_when_and_where(recorder, tmp_path):
    write_report(recorder[0] / "yard.zarr", tmp_path / "report.html", unusual=1, line="<b>$gate:40,0,40,72")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<td>&lt;b&gt;$gate</td><td>right</td><td>4</td>" in page
    stored = Stored.at(recorder[0] / "yard.zarr")
    with stored.input() as source:
        assert [View(stored).split(frame, source).is_true_input for frame in (90, 470)] == [False, True]
    assert "Timeline" in page and "Where activity is" in page and "12:00" in drawn_words(page)
    assert all(f"<td>{time}</td><td>{name}</td>" in page for time, name in VISITS)


def test_masks_alone_give_no_pictures_of_the_input(tmp_path):
    CLIPS[1].record(tmp_path / "camera")
    separate(tmp_path / "camera", tmp_path / "yard.zarr", keep="masks")
    shutil.rmtree(tmp_path / "camera")
    for name in "overlay.mp4", "clips", "foreground.mp4", "outliers.csv":
        with pytest.raises(OrmfError, match="masks"):
            export(tmp_path / "yard.zarr", tmp_path / name)
    export(tmp_path / "yard.zarr", tmp_path / "background.png")
    write_report(tmp_path / "yard.zarr", tmp_path / "report.html", unusual=1)


def test_only_what_enters_the_region_alerts(tmp_path):
    CLIPS[1].record(tmp_path / "camera", top=5)
    CLIPS[7].record(tmp_path / "camera", top=50)
    (alert,) = separate(tmp_path / "camera", tmp_path / "yard.zarr", roi="0,40,96,32").alerts
    assert "the region at 2024-05-02 09:05:04" in alert


def test_a_clip_that_comes_late_alerts_and_takes_its_place_in_time(tmp_path):
    alerts = []
    for clip in CLIPS[0], CLIPS[7], CLIPS[1]:
        clip.record(tmp_path / "camera")
        alerts += separate(tmp_path / "camera", tmp_path / "yard.zarr").alerts
    assert len(alerts) == 2 and str(VISITS[0][0]) in alerts[1]
    assert open_result(tmp_path / "yard.zarr").events()["first_clock"].tolist() == [
        VISITS[0][0],
        VISITS[3][0],
    ]
    export(tmp_path / "yard.zarr", tmp_path / "clips")
    first = play(min((tmp_path / "clips").iterdir()))[0]
    assert np.abs(first[20, 33:41, 13:21] - [240, 30, 30]).mean() < 10
    write_report(tmp_path / "yard.zarr", tmp_path / "report.html", unusual=1)


def cluttered(n_frames, *visitors, n_drops=3):
    """The yard with a recorder's clock, rain and a fluttering leaf. Visitors are ranges of frames."""
    rng = np.random.default_rng(0)
    frames = (YARD + rng.normal(0, 1.5, (n_frames, *YARD.shape))).clip(0, 255).astype(np.uint8)
    for time, pixels in enumerate(frames):
        minutes, seconds = divmod(9 * 60 + 52 + time // RATE, 60)
        cv2.putText(pixels, f"{minutes:02}:{seconds:02}", (2, 11), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255,) * 3)
        for y, x in rng.integers(0, SHAPE, (n_drops, 2)):
            pixels[y : y + 8, x : x + 2] = 235
        if time % 15 < 6:
            pixels[60 + time % 2 : 65, 80 : 84 + time % 3] = 10
        for lane, visitor in enumerate(visitors):
            if time in visitor:
                top, left = 22 + 20 * (lane % 2), 4 + 2 * (time - visitor.start)
                pixels[top : top + 14, left : left + 14] = (240, 30, 30)
                pixels[top + 4 : top + 8, left + 17 : left + 20] = (
                    240,
                    30,
                    30,
                )  # a hand, apart from the rest
    return frames


def test_clutter_is_no_event_and_silences_no_visit(tmp_path):
    visitors = range(50, 85), range(70, 105), range(150, 185)
    write_clip(tmp_path / "camera/yard_20240501_090000.mp4", cluttered(210, *visitors))
    alerts = separate(tmp_path / "camera", tmp_path / "yard.zarr").alerts
    assert [float(alert.split()[-2]) for alert in alerts] == pytest.approx([5, 15], abs=0.11)
    events = open_result(tmp_path / "yard.zarr").events()
    assert events["first_frame"].tolist() == pytest.approx([each.start for each in visitors], abs=1)
    export(tmp_path / "yard.zarr", tmp_path / "clips")
    assert [len(play(path)[0]) for path in sorted((tmp_path / "clips").iterdir())] == pytest.approx(
        [95, 75], abs=2
    )


def test_a_visit_that_has_barely_begun_alerts_once_in_the_next_run(tmp_path):
    frames, alerts = cluttered(110, range(58, 93)), []
    for second, part in zip((0, 6, 8), np.split(frames, [60, 80]), strict=True):
        write_clip(tmp_path / f"camera/yard_20240501_09000{second}.mp4", part)
        alerts.append(len(separate(tmp_path / "camera", tmp_path / "yard.zarr").alerts))
    assert alerts == [0, 1, 0]


def test_an_alert_has_the_true_time_when_the_frame_rate_drops(tmp_path):
    times = np.r_[np.arange(40), 40 + 4 * np.arange(40)].tolist()
    write_clip(tmp_path / "camera/yard.mkv", cluttered(80, range(45, 75), n_drops=0), times)
    for input in "camera", "camera/yard.mkv":
        (alert,) = separate(tmp_path / input, tmp_path / "yard.zarr", overwrite=True).alerts
        assert alert.endswith("after 6.0 s")


def test_crossings_are_listed_and_counted(recorder, tmp_path):
    lines = ["gate: 40,72, 40,0", "=door:0,60,96,60"]
    outcome = export(recorder[0] / "yard.zarr", tmp_path / "crossings.csv", line=lines)
    assert outcome.facts["Line gate"] == "0 left, 4 right" and outcome.facts["Line =door"] == "0 up, 0 down"
    found = pd.read_csv(tmp_path / "crossings.csv", parse_dates=["clock"])
    assert list(found)[:4] == ["line", "direction", "track", "frame"]
    assert found["track"].tolist() == [1, 2, 3, 4] and set(found["direction"]) == {"right"}
    assert found["clock"].tolist() == [time + timedelta(seconds=1.2) for time, _ in VISITS[:4]]
    assert export(recorder[0] / "yard.zarr", tmp_path / "crossings.csv", line=lines[1]).figures["rows"] == 0

    export(recorder[0] / "yard.zarr", tmp_path / "overlay.mp4", line="g:40,40,40,72")
    pixels = play(tmp_path / "overlay.mp4")[0].astype(int)
    assert (pixels[0, 45:, 40, 0] - pixels[0, 45:, 40, 2]).mean() > 60  # the line is yellow


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("crossings.csv", (), "give --line"),
        ("crossings.csv", "0,0,5,5", "NAME:X1,Y1,X2,Y2"),
        ("crossings.csv", "a:5,5,5,5", "two different points"),
        ("overlay.mp4", "a:0,80,90,80", "outside the 96×72 frames"),
        ("crossings.csv", ["a:0,0,5,5", "a:1,1,9,9"], "name of its own"),
        ("events.csv", "a:0,0,5,5", "no effect"),
    ],
)
def test_lines_that_are_refused(recorder, tmp_path, name, line, message):
    with pytest.raises(OrmfError, match=message):
        export(recorder[0] / "yard.zarr", tmp_path / name, line=line)
    assert not list(tmp_path.iterdir())


def test_only_something_far_larger_is_news_in_a_crowd(tmp_path):
    frames = particles(0, 90, 120, 160, radius=2)[0]
    for time in range(40, 70):
        frames[time, 40:70, 4 * time - 150 :][:, :30] = 0
    assert separate(frames, tmp_path / "out.zarr").alerts == ("something entered the scene at frame 40",)


def test_a_busy_street_does_not_alert(tmp_path):
    frames = generate_scene(120, *SHAPE)[0]
    for hour, part in enumerate(np.split(frames, 2), 10):
        write_clip(tmp_path / "camera" / f"street_20240501_{hour}0000.mp4", part)
        assert not separate(tmp_path / "camera", tmp_path / "street.zarr").alerts

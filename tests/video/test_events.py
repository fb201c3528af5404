from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_paths import idf1, objects_of, particles, street

from ormf.video import tracks
from ormf.video.crossings import Line
from ormf.video.events import Event, link_events
from ormf.video.tracking.counts import LONGEST_GAP
from ormf.video.tracks import link_tracks


def table(n_frames, *paths):
    """A path maps frames to the top left corner of a 10 × 10 object."""
    objects = np.zeros((n_frames, 4, 5), np.int32)
    for frame in range(n_frames):
        corners = [path[frame] for path in paths if frame in path]
        for place, (y, x) in enumerate(corners):
            objects[frame, place] = y, x, y + 10, x + 10, 80
    return objects


def points(found):
    """Rows of (track, frame, y, x)."""
    boxes = ((n, *row) for n, rows in enumerate(found) for row in rows[:, :5])
    return np.array([(n, t, (y0 + y1 - 1) / 2, (x0 + x1 - 1) / 2) for n, t, y0, x0, y1, x1 in boxes])


def test_two_objects_apart_are_two_events():
    upper, lower = {t: (0, 3 * t) for t in range(5, 20)}, {t: (40 + t, 7) for t in range(10, 40)}
    assert list(link_events([table(40, upper, lower)])) == [
        Event(5, 19, 0, 15, 10, 67, 80),
        Event(10, 39, 50, 7, 89, 17, 80),
    ]


def test_objects_that_pass_close_by_stay_two_events():
    rightwards, leftwards = {t: (0, 3 * t) for t in range(30)}, {t: (11, 90 - 3 * t) for t in range(4, 30)}
    assert list(link_events([table(30, rightwards, leftwards)])) == [
        Event(0, 29, 0, 0, 10, 97, 80),
        Event(4, 29, 11, 3, 21, 88, 80),
    ]


def test_a_piece_of_an_object_is_no_event():
    objects = table(30, {t: (20, 2 * t) for t in range(30)})
    objects[5:25, 1] = [(16, 2 * t + 3, 18, 2 * t + 7, 8) for t in range(5, 25)]
    assert list(link_events([objects])) == [Event(0, 29, 20, 0, 30, 68, 80)]


def test_what_stays_in_place_is_no_event_however_it_jumps_or_flickers():
    rng = np.random.default_rng(0)
    still, hopping = dict.fromkeys(range(90), (0, 0)), {t: (30, 8 * (t // 20 % 2)) for t in range(90)}
    objects = table(90, still, hopping, dict.fromkeys(range(90), (60, 30)))
    objects[:, 2, :4] += rng.integers(-3, 4, (90, 4))
    assert not list(link_events([objects]))


def test_heavy_rain_is_no_event_and_hides_none():
    rng, masks = np.random.default_rng(0), np.zeros((150, 120, 160), bool)
    for time, mask in enumerate(masks):
        for y, x in rng.integers(0, mask.shape, (25, 2)):
            mask[y : y + 10, x : x + 2] = True
        mask[50:66, 2 * time - 100 : 2 * time - 84] |= 60 <= time < 100
    (event,) = link_events([objects_of(masks)])
    assert abs(event.start - 60) <= 1 and abs(event.end - 99) <= 1


def test_a_speck_must_go_further_among_large_things():
    objects = table(40, {t: (0, t // 2) for t in range(40)})
    assert len(list(link_events([objects]))) == 1
    objects[:, 1] = [(300, 10 * t, 450, 10 * t + 150, 20_000) for t in range(40)]
    assert [event.size for event in link_events([objects])] == [20_000]


def test_a_short_gap_is_bridged_and_a_flicker_is_dropped():
    frames = [*range(5), *range(5 + LONGEST_GAP, 25), *range(50, 56), 90, 91, 92]
    events = link_events([table(100, {t: (5, 9 + 3 * (t % 50)) for t in frames}, {99: (90, 300)})])
    assert [(event.start, event.end) for event in events] == [(0, 24), (50, 55)]


def test_cars_that_come_out_of_one_far_speck_keep_their_own_growing_boxes():
    masks, boxes = np.zeros((110, 200, 300), bool), np.zeros((2, 110, 4), int)
    for car, time in np.ndindex(2, 110):
        near = np.exp(max(time - 30 * car, 0) / 30)
        boxes[car, time] = np.minimum(np.rint(near * np.array([12, 16, 18, 26])), [200, 300, 200, 300])
        top, left, bottom, right = boxes[car, time]
        masks[time, top:bottom, left:right] = True
    masks[:, 60:64, 90:94] = True  # a speck that both drive over
    found = sorted(link_tracks([objects_of(masks)]), key=len)
    assert len(found) == 2
    for rows, true in zip(found, boxes, strict=True):
        near = rows[rows[:, 5] > 2000]
        assert len(near) > 10 and np.abs(near[:, 1:5] - true[near[:, 0]]).max() <= 4


def test_colours_tell_two_who_turn_back_from_two_who_pass():
    masks = np.zeros((80, 30, 110), bool)
    for time, mask in enumerate(masks):
        left = 5 + min(time, 79 - time, 39)
        mask[5:20, left : left + 12] = mask[5:20, 98 - left : 110 - left] = True
    objects = objects_of(masks)
    objects[30:50, 0], objects[30:50, 1] = (5, 35, 20, 75, 360), 0
    for later in (0, 1):
        colours = np.zeros((80, 64, 6), np.uint8)
        colours[:50, 0] = colours[50:, later] = 200
        first, _ = link_tracks([np.dstack([objects, colours])])
        assert first[-1, 2] == (5, 93)[later]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ((50, 0, 50, 40), [(23, "right"), (78, "left")]),
        ((50, 40, 50, 0), [(23, "right"), (78, "left")]),
        ((50, 30, 50, 90), []),
        ((0, 65, 65, 0), [(24, "down"), (77, "up")]),
    ],
)
def test_crossings(line, expected):
    lefts = 100 - np.abs(2 * np.arange(100) - 100)
    track = np.c_[np.arange(100), np.full(100, 10), lefts, np.full(100, 20), lefts + 10]
    assert list(Line("gate", *line).crossings(track)) == expected


def test_something_that_dithers_on_a_line_crosses_it_once():
    lefts = np.r_[np.arange(30, 45), [46, 44] * 10, np.arange(47, 60)]
    track = np.c_[np.arange(len(lefts)), 0 * lefts, lefts, 0 * lefts + 10, lefts + 10]
    assert list(Line("gate", 50, 0, 50, 40).crossings(track)) == [(35, "right")]


def test_objects_that_cross_keep_their_tracks():
    masks = np.zeros((90, 30, 110), bool)
    for time, mask in enumerate(masks):
        mask[5:20, 5 + time : 17 + time] = mask[8:23, 95 - time : 107 - time] = True
    rightwards, leftwards = link_tracks([objects_of(masks)])
    np.testing.assert_array_equal(rightwards[:, :3], [[time, 5, 5 + time] for time in range(90)])
    np.testing.assert_array_equal(leftwards[:, :3], [[time, 8, 95 - time] for time in range(90)])
    assert np.flatnonzero(leftwards[:, 6]).tolist() == list(range(39, 52))


@pytest.mark.parametrize("post", [4, 30, 60])
def test_an_object_keeps_its_track_behind_a_post(post):
    masks = np.zeros((90, 20, 200), bool)
    for time, mask in enumerate(masks):
        mask[5:15, 2 * time : 20 + 2 * time] = True
    masks[..., 80 : 80 + post] = False
    assert list(link_events([objects_of(masks)])) == [Event(0, 89, 5, 0, 15, 198, 200)]


def test_objects_that_come_into_view_together_get_a_track_each():
    masks = np.zeros((60, 20, 200), bool)
    for time, mask in enumerate(masks):
        mask[5:15, 2 * time : 30 + 2 * time] = mask[5:15, 30 + 2 * time + 2 * (time > 10) : 60 + 2 * time] = (
            True
        )
    assert [(event.start, event.end) for event in link_events([objects_of(masks)])] == [(0, 59)] * 2


def test_a_small_fast_object_is_one_event():
    objects = np.array([[[9, 10 * time, 11, 10 * time + 3, 6]] for time in range(30)])
    assert list(link_events([objects])) == [Event(0, 29, 9, 0, 11, 293, 6)]


@pytest.mark.parametrize(("scene", "within"), [(street, 10), (particles, 3.5)])
def test_tracks_follow_known_paths(scene, within):
    _, masks, paths = scene(20, n_frames=200)
    found = link_tracks([objects_of(masks)])
    assert idf1(paths, points(found), within) > 0.9


def test_tracks_go_on_from_one_window_to_the_next(monkeypatch):
    _, masks, paths = particles(20, n_frames=200)
    monkeypatch.setattr(tracks, "WINDOW", 64)
    monkeypatch.setattr(tracks, "OVERLAP", 32)
    found = list(link_tracks([objects_of(masks)]))
    assert idf1(paths, points(found), 3.5) > 0.9
    assert all((np.diff(rows[:, 0]) > 0).all() for rows in found)
    assert np.diff([rows[0, 0] for rows in found]).min() >= 0


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 1000), st.lists(st.integers(0, 120), max_size=6))
def test_chunks_do_not_matter(seed, edges):
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 90, (4, 2))
    paths = [{t: (y, 2 * (t - first)) for t in range(first, first + 30)} for first, y in starts.tolist()]
    objects = table(120, *paths)
    with mock.patch.multiple(tracks, WINDOW=40, OVERLAP=20):
        whole = list(link_events([objects]))
        assert whole and list(link_events(np.split(objects, sorted(edges)))) == whole

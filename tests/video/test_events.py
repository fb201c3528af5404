import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_paths import idf1, objects_of, particles, street

from ormf.video.events import Event, link_events
from ormf.video.tracks import LONGEST_GAP, link_tracks


def table(n_frames, *paths):
    """A path maps frames to the top left corner of a 10 × 10 object."""
    objects = np.zeros((n_frames, 4, 5), np.int32)
    for frame in range(n_frames):
        corners = [path[frame] for path in paths if frame in path]
        for place, (y, x) in enumerate(corners):
            objects[frame, place] = y, x, y + 10, x + 10, 80
    return objects


def test_two_objects_apart_are_two_events():
    upper, lower = {t: (0, 3 * t) for t in range(5, 20)}, dict.fromkeys(range(10, 40), (50, 7))
    assert list(link_events([table(40, upper, lower)])) == [
        Event(5, 19, 0, 15, 10, 67, 80),
        Event(10, 39, 50, 7, 60, 17, 80),
    ]


def test_objects_that_pass_close_by_stay_two_events():
    rightwards, leftwards = {t: (0, 3 * t) for t in range(30)}, {t: (11, 90 - 3 * t) for t in range(4, 30)}
    assert list(link_events([table(30, rightwards, leftwards)])) == [
        Event(0, 29, 0, 0, 10, 97, 80),
        Event(4, 29, 11, 3, 21, 88, 80),
    ]


def test_a_piece_of_an_object_is_no_event():
    objects = table(20, dict.fromkeys(range(20), (20, 20)))
    objects[5:15, 1] = 17, 23, 20, 27, 10
    assert len(list(link_events([objects]))) == 1


def test_a_short_gap_is_bridged_and_a_flicker_is_dropped():
    frames = [0, 1, 2, 3 + LONGEST_GAP, 50, 51, 52, 90]
    events = link_events([table(100, dict.fromkeys(frames, (5, 5)))])
    assert [(event.start, event.end) for event in events] == [(0, 3 + LONGEST_GAP), (50, 52)]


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
    assert [event.end for event in link_events([objects_of(masks)])] == [59, 59]


def test_the_mask_tells_on_which_diagonal_two_objects_lie():
    masks = np.zeros((24, 40, 40), bool)
    heights = np.r_[[15] * 10, 14, 13, 12, 11, 10, 10, [10] * 8]
    for time, mask in enumerate(masks):
        mask[15:25, 10:20] = mask[heights[time] : heights[time] + 10, 20 + (time not in range(8, 20)) :][
            :, :10
        ] = True
    still, rising = link_tracks([objects_of(masks)], masks)
    assert set(still[:, 1]) == {15} and rising[:, 1].tolist() == heights.tolist()


def test_a_small_fast_object_is_one_event():
    objects = np.array([[[9, 10 * time, 11, 10 * time + 3, 6]] for time in range(30)])
    assert list(link_events([objects])) == [Event(0, 29, 9, 0, 11, 293, 6)]


@pytest.mark.parametrize(("scene", "within"), [(street, 10), (particles, 3.5)])
def test_tracks_follow_known_paths(scene, within):
    _, masks, paths = scene(20, n_frames=200)
    tracks = enumerate(link_tracks([objects_of(masks)], masks))
    found = [
        (n, t, (y0 + y1 - 1) / 2, (x0 + x1 - 1) / 2)
        for n, rows in tracks
        for t, y0, x0, y1, x1 in rows[:, :5]
    ]
    assert idf1(paths, np.array(found), within) > 0.9


@settings(max_examples=30)
@given(st.integers(0, 1000), st.lists(st.integers(0, 120), max_size=6))
def test_chunks_do_not_matter(seed, edges):
    rng = np.random.default_rng(seed)
    paths = [{t: rng.integers(0, 60, 2) for t in rng.integers(0, 120, 30).tolist()} for _ in range(4)]
    objects = table(120, *paths)
    assert list(link_events(np.split(objects, sorted(edges)))) == list(link_events([objects]))

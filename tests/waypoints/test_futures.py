"""Targets from stored labels and poses, worked out by hand."""

import math

import numpy as np
import pytest

from onav.data import futures
from onav.formats.deferred import Deferred, at_steps
from onav.spec.streams import Stream

STOP, FORWARD, LEFT, RIGHT = range(4)
QUARTER = math.pi / 2
# It goes 1 m, turns left by a quarter, goes 1 m twice, and stops.
WALK = np.array([FORWARD, LEFT, FORWARD, FORWARD, STOP])
GPS = np.array([[0, 0], [1, 0], [1, 0], [1, -1], [1, -2]], np.float32)
POSES = futures.planar_poses(GPS, np.array([0, 0, QUARTER, QUARTER, QUARTER]))


def test_waypoints_are_ahead_and_left_of_the_step_and_end_at_the_stop():
    made = futures.waypoints(POSES, WALK, WALK, horizon=3, spacing=1)
    expected = [[1, 0, 0], [1, 0, QUARTER], [1, 1, QUARTER]]
    np.testing.assert_allclose(made["waypoints"][0], expected, atol=1e-6)
    np.testing.assert_allclose(made["waypoints"][2], [[1, 0, 0], [2, 0, 0], [0, 0, 0]], atol=1e-6)
    assert made["is_known"].sum(1).tolist() == [3, 3, 2, 1, 0]
    assert made["stops"][2:].tolist() == [[0, 0, 1], [0, 1, -1], [1, -1, -1]]


def test_a_stop_between_two_waypoints_is_the_last_one():
    made = futures.waypoints(POSES, WALK, WALK, horizon=3, spacing=3)
    expected = [[1, 1, QUARTER], [1, 2, QUARTER], [0, 0, 0]]
    np.testing.assert_allclose(made["waypoints"][0], expected, atol=1e-6)
    assert made["stops"][0].tolist() == [0, 0, 1]


def test_a_recording_that_just_ends_has_no_stop_and_nothing_past_its_end():
    made = futures.waypoints(POSES[:4], WALK[:4], WALK[:4], horizon=2, spacing=2)
    assert made["is_known"].sum(1).tolist() == [1, 1, 0, 0]
    assert made["stops"].max() == 0


def test_nothing_is_taught_through_an_action_that_was_not_the_label():
    labels = np.array([FORWARD, RIGHT, FORWARD, FORWARD, STOP])
    assert futures.waypoints(POSES, labels, WALK, 3, 1)["is_known"].sum(1).tolist() == [
        1,
        0,
        2,
        1,
        0,
    ]
    assert futures.chunks(labels, WALK, 3).tolist() == [
        [FORWARD, RIGHT, -1],
        [RIGHT, -1, -1],
        [FORWARD, FORWARD, STOP],
        [FORWARD, STOP, -1],
        [STOP, -1, -1],
    ]


def test_a_heading_counts_on_where_the_compass_wraps():
    turning = np.full(6, LEFT)
    compass = np.array([0, 1, 2, 3, 4 - math.tau, 5 - math.tau])
    poses = futures.planar_poses(np.zeros((6, 2)), compass)
    headings = futures.waypoints(poses, turning, turning, 5, 1)["waypoints"][0, :, 2]
    np.testing.assert_allclose(headings, [1, 2, 3, 4, 5], atol=1e-6)


def test_no_waypoint_lies_beyond_a_jump_of_the_pose():
    poses = POSES + np.array([0, 0, 0, 50, 50])[:, None] * [1, 0, 0]
    assert futures.waypoints(poses, WALK, WALK, 3, 1)["is_known"].sum(1).tolist() == [2, 1, 0, 1, 0]


def test_a_policy_that_skips_looks_at_the_start_where_it_must_and_within_its_stride():
    is_shown = np.isin(np.arange(200), [6, 199])
    assert futures.looks(is_shown[:12], 4, None).tolist() == [0, 4, 6, 10]
    looks = futures.looks(is_shown, 4, np.random.default_rng(0))
    assert {0, 6, 199} <= set(looks) and set(np.diff(looks)) == {1, 2, 3, 4}


@pytest.mark.parametrize("is_divisible", [True, False])
def test_chosen_steps_of_a_deferred_stream_are_read_only_when_asked_for(is_divisible):
    read = []

    def fill(first, out):
        read.extend(range(first, first + len(out)))
        out[:] = np.arange(first, first + len(out))

    stream = Deferred.of(fill, 50, Stream("int64", ()), is_divisible)
    chosen = at_steps(stream[10:], np.array([0, 3, 3, 4, 9, 30]))
    assert not read
    assert np.asarray(chosen[1:5]).tolist() == [13, 13, 14, 19]
    assert read == ([13, 14, 19] if is_divisible else list(range(13, 20)))

import math

import numpy as np
import pytest

from onav.data.trail import short_moves, trail

FORWARD, LEFT = 1, 2
AHEAD, TO_THE_LEFT, BEHIND, TO_THE_RIGHT = 0, 3, 6, 9


def rows(gps, compass, actions):
    """[T, four ranges then faced then blocked, direction]."""
    collided = short_moves(np.array(gps), np.array(actions), 0.25)
    return trail(np.array(gps), np.array(compass), collided).reshape(-1, 6, 12)


def test_the_way_it_came_lies_behind_and_turns_with_it():
    # It walks 2 m to the start's right, and then turns left, to face as it did at the start.
    gps = [(0, 0.25 * step) for step in range(9)] + [(0, 2)]
    seen = rows(gps, [-math.pi / 2] * 9 + [0], [FORWARD] * 8 + [LEFT])
    assert not seen[0].round(6).any()
    assert seen[8, :4, BEHIND] == pytest.approx([1, 1, 2 / 3.5, 2 / 5.5], abs=1e-5)
    assert seen[9, :4, TO_THE_LEFT] == pytest.approx(seen[8, :4, BEHIND], abs=1e-5)
    assert seen[9, :4, TO_THE_RIGHT] == pytest.approx(0, abs=1e-5)
    assert seen[9, 4, [TO_THE_RIGHT, AHEAD, TO_THE_LEFT]] == pytest.approx([1, 0, 0], abs=1e-5)
    assert not seen[:, 5].any()


@pytest.mark.parametrize("reached", [0.25, 0.4])
def test_a_move_that_fell_short_marks_its_direction(reached):
    gps = [(0, 0), (0.25, 0), (reached, 0), (reached, 0)]
    blocked = rows(gps, [0, 0, 0, math.pi / 2], [FORWARD, FORWARD, LEFT])[:, 5]
    assert not blocked[:2].any()
    assert (blocked[2].argmax(), blocked[3].argmax()) == (AHEAD, TO_THE_RIGHT)


def test_a_jump_in_odometry_is_no_collision():
    assert not rows([(0, 0), (0.6, 0), (0.85, 0)], [0] * 3, [FORWARD] * 2)[:, 5].any()


def test_a_step_depends_on_no_later_one():
    random = np.random.default_rng(0)
    path = (random.normal(size=(30, 2)), random.normal(size=30), random.random(30) < 0.3)
    whole = trail(*path)
    assert whole.min() > -1e-6 and whole.max() < 1 + 1e-6
    for last in (0, 7, 29):
        gps, compass, collided = (part[: last + 1] for part in path)
        np.testing.assert_array_equal(trail(gps, compass, collided[:-1], last), whole[[last]])

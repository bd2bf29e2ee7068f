import math

import pytest

from onav.spec.pose import Pose, gps_and_compass, wrap_angle
from onav.spec.sensors import was_blocked
from onav.tasks.task import path_length, score
from tests.helpers import HABITAT, read_gz

TRACES = read_gz(HABITAT / "traces.json.gz")


@pytest.mark.parametrize("trace", TRACES, ids=lambda t: f"{t['scene']}-{t['kind']}")
def test_equal_habitat_labs_on_its_recorded_poses_and_distances(trace):
    states = trace["states"]
    poses = [Pose(tuple(state["position"]), tuple(state["rotation"])) for state in states]
    for step, state in enumerate(states):
        gps, compass = gps_and_compass(poses[0], poses[step])
        assert gps == pytest.approx(state["gps"], abs=1e-5)
        assert wrap_angle(compass - state["compass"]) == pytest.approx(0, abs=1e-5)
        scores = score(
            float(states[0]["distance_to_goal"]),
            float(state["distance_to_goal"]),
            path_length(poses[: step + 1]),
            stopped=step > 0 and trace["actions"][step - 1] == 0,
            success_distance=0.1,
        )
        for name, value in scores._asdict().items():
            expected = float(state[name])
            assert value == (pytest.approx(expected, abs=1e-5) if math.isfinite(expected) else None)


def test_success_needs_strictly_less_than_the_distance():
    assert score(1.0, 0.1, 1.0, True, 0.1).success == 0
    assert score(1.0, 0.0999, 1.0, True, 0.1).success == 1


def test_starting_on_the_goal_divides_by_nothing():
    assert score(0.0, 0.0, 0.0, True, 0.1) == (1, 1, 1, 0)
    assert score(0.0, 0.05, 0.5, True, 0.1) == (1, 0, 0, 0.05)


def test_only_a_move_or_turn_that_changes_nothing_is_blocked():
    here = ((1.0, 2.0), math.pi)
    assert was_blocked(1, here, ((1.0, 2.0), -math.pi))
    assert not was_blocked(1, here, ((1.003, 2.0), math.pi))
    assert was_blocked(1, here, ((1.003, 2.0), math.pi), tolerance=0.01)
    assert not was_blocked(4, here, here)

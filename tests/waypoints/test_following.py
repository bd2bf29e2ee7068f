"""Waypoints and velocities in an evaluation: following them, storing them and showing them."""

import json
import math

import imageio_ffmpeg
import numpy as np
import pytest

import onav
from benchmarks.following import follow
from onav.sim.steering import Steering
from onav.spec.protocol import load_protocol
from tests.helpers import HERE, json_lines

STOP, FORWARD, LEFT, RIGHT = range(4)
TURN = math.radians(30)


def commands_to(path, protocol="hm3d-small", wall=math.inf):
    """Follow waypoints in the open, or with a wall so many metres ahead."""
    protocol = load_protocol(protocol)
    steering = Steering(protocol)
    x = y = heading = 0.0
    commands = []
    for command in steering.commands_for(onav.Waypoints(np.array(path, float))):
        commands.append(command)
        if isinstance(command, onav.Velocity):
            metres, radians = 0.1 * command.linear, 0.1 * command.angular
        else:
            metres, radians = (
                0.25 * (command == FORWARD),
                TURN * {LEFT: 1, RIGHT: -1}.get(command, 0),
            )
        x = min(wall, x + metres * math.cos(heading))
        y += metres * math.sin(heading)
        heading += radians
        steering.locate((x, -y), math.remainder(heading, math.tau))
    return commands, (x, y, heading), steering


@pytest.mark.parametrize(
    ("path", "actions"),
    [
        ([[0.25, 0, 0], [9, 9, 0]], [FORWARD]),
        ([[0, 0, -TURN]], [RIGHT]),
        ([[0, 0, 7 * TURN]], [LEFT] * 7),
        ([[0, 0.5, 2 * TURN]], [LEFT, LEFT, LEFT, FORWARD, FORWARD, RIGHT]),
        ([[0.05, 0, 0], [0.1, 0, 0], [0.15, 0, 0]], [FORWARD]),
        ([[0, 0, -0.01]], [RIGHT]),
    ],
)
def test_discrete_actions_lead_to_the_first_waypoint_that_needs_one(path, actions):
    assert commands_to(path)[0] == actions


@pytest.mark.parametrize("target", [(0.25, 0, 0), (0, 0, -TURN), (-0.4, 0.7, 1.0), (1, -0.1, 0)])
def test_velocities_lead_to_a_waypoint_within_the_protocols_speeds(target):
    commands, pose, _ = commands_to([target], "hm3d-small-velocity")
    assert pose == pytest.approx(target, abs=0.07)
    assert all(0 <= each.linear <= 0.3 and abs(each.angular) <= 0.45 for each in commands)


def test_a_collision_hands_back_to_the_agent_whose_hesitation_is_then_a_turn():
    commands, _, steering = commands_to([[2, 0, 0]], wall=0.3)
    assert commands == [FORWARD, FORWARD]
    hesitant = onav.Waypoints(np.array([[0.05, 0, 0], [0.2, 0, -0.1]]))
    assert next(steering.commands_for(hesitant)) == RIGHT
    assert next(steering.commands_for(onav.Waypoints(np.array([[0.25, 0, 0]])))) == FORWARD


@pytest.mark.parametrize("way", ["actions", "velocities"])
def test_the_demonstrators_own_poses_lead_to_the_goal_and_are_drawn(way, houses, tmp_path):
    scenes = houses / "scenes"
    onav.record(houses / "val", scenes, tmp_path / "demos", noise=0, limit=3, runtime=HERE)
    out = tmp_path / "out"
    summary = follow(tmp_path / "demos", scenes, out, way, 1, HERE)
    assert (summary["success"], summary["waypoints_followed_by"]) == (1, way)
    assert f"waypoints by {way}" in onav.report([out], tmp_path / "table.md")

    traces = json.loads((out / "paths.json").read_text())["traces"]
    for trace in traces:  # Where it was told to go, it went.
        told = np.array([point for each in trace["predicted"] for point in each["path"]])
        gaps = np.linalg.norm(told[:, None] - np.array(trace["path"]), axis=2).min(1)
        assert len(told) > len(trace["predicted"]) and gaps.max() < 0.13
    onav.report([out], tmp_path / "page.html")
    first = next(each["path"] for each in traces[0]["predicted"] if len(each["path"]) > 1)
    assert json.dumps(first, separators=(",", ":")) in (tmp_path / "page.html").read_text()


class Scripted:
    """Gives one answer three times, and then stops."""

    def __init__(self, kind, values):
        self._kind = getattr(onav, kind)
        self._values = values

    def reset(self, goal):
        self._left = 3

    def act(self, observations):
        self._left -= 1
        return self._kind(*self._values) if self._left >= 0 else "stop"


def evaluated(houses, out, protocol, kind, *values, **options):
    where = ("tests.waypoints.test_following.Scripted", houses / "val", houses / "scenes", out)
    agent_options = {"kind": kind, "values": list(values)}
    onav.evaluate(
        *where, protocol=protocol, agent_options=agent_options, limit=1, runtime=HERE, **options
    )
    return json.loads((out / "paths.json").read_text())["traces"][0]


def has_orange(video):
    frames = imageio_ffmpeg.read_frames(video)
    next(frames)
    pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(-1, 3).astype(int)
    return (np.abs(pixels - [0xEA, 0x58, 0x0C]).max(1) < 30).sum() > 20


def test_a_users_waypoints_are_followed_and_filmed(houses, tmp_path):
    path = [[0, 0, 2 * TURN], [1, 1, 0], [2, 0, 0]]
    trace = evaluated(houses, tmp_path / "out", "hm3d-small", "Waypoints", path, videos=1)
    assert trace["actions"] == "2222220"
    assert [each["step"] for each in trace["predicted"]] == [0, 2, 4]
    assert has_orange(tmp_path / "out" / trace["video"])
    (film,) = onav.film(tmp_path / "out", houses / "val", houses / "scenes", height=480)
    assert has_orange(film)


def test_a_users_velocities_are_held_stored_and_filmed(houses, tmp_path):
    out = tmp_path / "out"
    trace = evaluated(houses, out, "hm3d-small-velocity", "Velocity", 0.1, 0.2, 0, False, 0.2)
    assert trace["velocities"] == [[0.1, 0.2, 0, False]] * 6 + [[0, 0, 0, True]]
    assert json_lines(out / "episodes.jsonl")[0]["steps"] == 7
    (film,) = onav.film(out, houses / "val", houses / "scenes", height=240)
    assert imageio_ffmpeg.count_frames_and_secs(film)[0] == 7


@pytest.mark.parametrize(
    ("protocol", "answer", "message"),
    [
        ("hm3d-small", ("Velocity", 0.1, 0), "protocol has discrete actions"),
        ("hm3d-small-velocity", ("Velocity", 0.1, 25), "radians a second"),
        ("hm3d-small", ("Waypoints", [[0.25, 0, 30]]), "metres and radians"),
        ("hm3d-small", ("Waypoints", [[0.25, 0, 0]], 0.02), "True or False"),
        ("hm3d-small", ("Waypoints", [[0.25, 0]]), "x, y and heading"),
    ],
)
def test_an_answer_that_cannot_be_meant_is_refused(protocol, answer, message, houses, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        evaluated(houses, tmp_path / "out", protocol, *answer)

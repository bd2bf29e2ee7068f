"""Velocities in both simulators, and in Habitat beside habitat-lab's own `velocity_control`."""

import json
import math
from contextlib import closing

import msgspec
import numpy as np
import pytest

import onav
from onav.sim.actor import Randomness
from onav.sim.environment import Environment
from onav.sim.experts.baselines import script_named
from onav.sim.following import Following
from onav.sim.jobs.runtime import open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import load_protocol
from onav.spec.velocity_control import VelocityControl
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import FLAT_EPISODES, HERE, SCENES, run_with_habitat_lab

CHALLENGE = load_protocol("hm3d-small-velocity")
TEN_DEGREES = math.radians(10)
HABITAT_LABS = VelocityControl(
    time_step=1.0,
    linear_range=(0, 0.25),
    angular_range=(-TEN_DEGREES, TEN_DEGREES),
    stop_below=(0.025, math.radians(1)),
)


def episodes_in(simulator, split, scenes):
    listed = read_split(split).episodes
    simulator.load(next(iter(find_scenes(listed, scenes).values())))
    file = EpisodeFile(listed[0].file)
    return [file.episode(position) for position in range(len(file))]


def started(simulator):
    return Environment(simulator, episodes_in(simulator, FLAT_EPISODES, SCENES)[0])


def test_a_step_moves_ahead_then_turns_and_keeps_to_the_ranges():
    with closing(open_simulator(HERE, CHALLENGE, (), None)) as simulator:
        played = started(simulator)
        played.step(onav.Velocity(0.2, 0.4))
        seen = played.observe([])
        assert (*seen.gps, seen.compass) == pytest.approx((0.02, 0, 0.04), abs=1e-6)
        for _ in range(20):
            played.step(onav.Velocity(-1, -9, pitch=9))
        seen = played.observe([])
        assert (*seen.gps, seen.compass) == pytest.approx((0.02, 0, 0.04 - 0.9), abs=1e-6)
        assert played.poses[-1].tilt == 0.43 and not played.stopped
        played.step(onav.Velocity(0, 0, stop=True))
        assert played.stopped and not any(played.collisions)


def test_speeds_below_habitat_labs_thresholds_are_a_stop():
    protocol = msgspec.structs.replace(CHALLENGE, velocity_control=HABITAT_LABS)
    with closing(open_simulator(HERE, protocol, (), None)) as simulator:
        played = started(simulator)
        played.step(onav.Velocity(0.01, 0.02))
        assert not played.stopped
        played.step(onav.Velocity(0.02, 0.01))
        assert played.stopped and played.poses[-1] == played.poses[-2]


def test_the_challenges_protocol_has_its_speeds_and_its_body():
    challenge = load_protocol("hm3d-2023")
    assert challenge.velocity_control == CHALLENGE.velocity_control
    assert (challenge.velocity_control.linear_range, challenge.max_steps) == ((0, 0.3), 1000)
    assert challenge.without_task() == load_protocol("hm3d-2023-discrete").without_task()


def test_demonstrations_are_not_recorded_with_velocities(houses, tmp_path):
    with pytest.raises(onav.OnavError, match="recorded and replayed with discrete actions"):
        where = (houses / "val", houses / "scenes", tmp_path)
        onav.record(*where, protocol="hm3d-small-velocity", runtime=HERE)


def state_of(played):
    seen = played.observe([])
    scores = played.scores()
    return {
        "position": played.poses[-1].position,
        "rotation": played.poses[-1].rotation,
        "odometry": (*seen.gps, seen.compass),
        "collided": played.collisions[-1],
        "is_over": played.done,
        **scores._asdict(),
    }


def driven(simulator, episode, random):
    """It drives at random, and so into walls. Then a script steers it to the goal."""
    played = Environment(simulator, episode)
    control = simulator.protocol.velocity_control
    states = []
    for _ in range(round(40 / control.time_step)):
        linear = control.linear_range[1] * random.uniform(0.5, 1)
        played.step(onav.Velocity(linear, random.uniform(*control.angular_range)))
        states.append(state_of(played))
    actor = Following(script_named("shortest-path", simulator.protocol), simulator.protocol)
    actor.begin(0, played, Randomness(0))
    while not played.done:
        played.step(actor.decide({0: played.observe([])})[0].action)
        states.append(state_of(played))
    return [velocity[:2] for velocity in played.actions], states


@pytest.mark.habitat
@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.parametrize("control", [HABITAT_LABS, CHALLENGE.velocity_control], ids=["lab", "2023"])
def test_habitat_labs_env_gives_the_same_poses_collisions_and_metrics(control, sliding, tmp_path):
    """This habitat-lab stops only by low speeds, so the challenge's speeds get its thresholds."""
    control = msgspec.structs.replace(control, stop_below=HABITAT_LABS.stop_below)
    protocol = msgspec.structs.replace(
        CHALLENGE, velocity_control=control, sliding=sliding, max_steps=1500
    )
    houses = tmp_path / "houses"
    onav.make_houses(houses, train=0, val=1, episodes_per_house=3)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "scene_datasets").symlink_to(houses / "scenes")
    with closing(open_simulator(onav.Runtime(), protocol, (), None)) as simulator:
        if simulator.card().no_sliding_workaround:
            pytest.skip("this habitat-sim stops at walls differently from 0.3.3")
        episodes = episodes_in(simulator, houses / "val", houses / "scenes")
        random = np.random.default_rng(0)
        velocities, own = zip(*(driven(simulator, e, random) for e in episodes), strict=True)

    job = msgspec.to_builtins(protocol) | {"episodes": velocities}
    (tmp_path / "job.json").write_text(json.dumps(job))
    arguments = (houses / "val" / "val.json.gz", "data/scene_datasets", -1, "job.json", "lab.json")
    run_with_habitat_lab("habitat_lab_velocities.py", *arguments, cwd=tmp_path)
    lab = json.loads((tmp_path / "lab.json").read_text())

    steps = [pair for pairs in zip(own, lab, strict=True) for pair in zip(*pairs, strict=True)]
    for found, expected in steps:
        for name, value in expected.items():
            # habitat-lab keeps its last distance after a move of under 0.1 mm.
            tolerance = 2e-4 if name in ("distance_to_goal", "soft_spl") else 1e-5
            assert found[name] == pytest.approx(value, abs=tolerance), name
    assert sum(found["collided"] for found, _ in steps) > 20
    assert any(found["success"] for found, _ in steps)

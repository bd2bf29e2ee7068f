"""Both back ends against what habitat-lab 0.3.3 recorded. Habitat must match it; the built-in
simulator, whose navmesh is its own, must come close."""

import math
import shutil
from contextlib import closing

import msgspec
import numpy as np
import pytest

from onav import OnavError, Runtime
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import SceneFiles, find_scenes
from onav.spec.actions import Action
from onav.spec.pose import Pose, tilt_change, wrap_angle
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import FLAT_EPISODES, HABITAT, SCENES, read_gz

SENSORS = ("rgb", "depth", "semantic")
TRACES = {(t["scene"], t["episode_id"]): t for t in read_gz(HABITAT / "traces.json.gz")}
SMALL = load_protocol("hm3d-small")
PROTOCOL = msgspec.structs.replace(
    SMALL, camera=msgspec.structs.replace(SMALL.camera, width=128, height=96)
)


@pytest.fixture(
    scope="module",
    params=[
        "builtin",
        pytest.param("habitat", marks=pytest.mark.habitat),
        pytest.param(
            "habitat", marks=[pytest.mark.habitat, pytest.mark.gpu], id="habitat on a GPU"
        ),
    ],
)
def simulator(request):
    """Only the tests that are run with `-m gpu` see a GPU."""
    with closing(
        open_simulator(Runtime(sim=request.param), PROTOCOL, SENSORS, gpu_of(0))
    ) as opened:
        yield opened


def is_builtin(simulator):
    return simulator.card().name == "builtin"


def episodes(simulator):
    """Each reference episode that the back end can load, with its trace, in its loaded scene."""
    split = read_split(HABITAT / "episodes")
    for key, scene in find_scenes(split.episodes, SCENES).items():
        if is_builtin(simulator) and "split" in scene.file.name:
            with pytest.raises(OnavError, match=r"ramps.*--sim habitat"):
                simulator.load(scene)
            continue
        simulator.load(scene)
        for listed in (e for e in split.episodes if (e.scene_id, e.scene_config) == key):
            episode = EpisodeFile(listed.file).episode(listed.position)
            yield episode, TRACES[episode.scene, episode.episode_id]


def test_frames_at_the_recorded_poses(simulator):
    frames, compared = np.load(HABITAT / "frames.npz"), 0
    for episode, trace in episodes(simulator):
        prefix = f"{episode.scene}/{episode.episode_id}/"
        for step in {int(key.split("/")[2]) for key in frames if key.startswith(prefix)}:
            state = trace["states"][step]
            tilt = sum(tilt_change(action, 30) for action in trace["actions"][:step])
            seen = simulator.observe(
                Pose(tuple(state["position"]), tuple(state["rotation"]), tilt), SENSORS
            )
            rgb, depth, semantic = (
                frames[f"{prefix}{step}/{sensor}"].squeeze() for sensor in SENSORS
            )
            metres, share = (0.005, 0.99) if is_builtin(simulator) else (0.001, 0.999)
            assert np.mean(4.5 * np.abs(seen["depth"] - depth) <= metres) >= share
            assert np.mean(np.abs(seen["rgb"].astype(int) - rgb).max(axis=2) <= 1) >= share
            assert np.mean(seen["semantic"] == semantic) >= share
            compared += 1
    assert compared >= 8


def test_a_further_camera_sees_what_the_main_one_would_from_its_place(simulator):
    change = msgspec.structs.replace
    wide = change(PROTOCOL.camera, width=80, height=40, hfov_degrees=100, elevation=0.5)
    cameras = {
        "back": change(PROTOCOL.camera, yaw_degrees=180),
        "left_down": change(PROTOCOL.camera, yaw_degrees=90, pitch_degrees=-20),
        "wide": wide,
    }
    runtime, (episode, _) = Runtime(sim=simulator.card().name), next(episodes(simulator))
    (scene,) = find_scenes(read_split(FLAT_EPISODES).episodes, SCENES).values()

    def observe(protocol, pose):
        frames = list(protocol.frame_sources)
        with closing(open_simulator(runtime, protocol, frames, gpu_of(0))) as another:
            another.load(scene)
            return another.observe(pose, frames)

    pose = episode.start._replace(tilt=tilt_change(Action.LOOK_UP, 10))
    seen = observe(change(PROTOCOL, cameras=cameras), pose)
    left_down = pose.facing(pose.yaw + math.pi / 2)._replace(tilt=-pose.tilt)
    expected = {
        "": simulator.observe(pose, SENSORS),
        "back_": simulator.observe(
            pose.facing(pose.yaw + math.pi)._replace(tilt=pose.tilt), SENSORS
        ),
        "left_down_": simulator.observe(left_down, SENSORS),
        "wide_": observe(change(PROTOCOL, camera=wide), pose),
    }
    for camera, frames in expected.items():
        for sensor in SENSORS:
            alike = np.isclose(seen[camera + sensor], frames[sensor], atol=1e-3)
            assert alike.mean() > 0.99, camera + sensor
    assert np.isclose(seen["back_depth"], seen["depth"], atol=1e-3).mean() < 0.8


def test_geodesic_distances_at_the_recorded_poses(simulator):
    close = {"rel": 0.03, "abs": 0.05} if is_builtin(simulator) else {"abs": 1e-3}
    for episode, trace in episodes(simulator):
        simulator.set_goal(0, episode.goal.view_points)
        measured = [simulator.distance(0, tuple(state["position"])) for state in trace["states"]]
        assert measured == pytest.approx(
            [float(s["distance_to_goal"]) for s in trace["states"]], **close
        )


def test_playing_the_traces(simulator):
    # The built-in navmesh and 0.3.4's workaround both stop at walls a little differently.
    exact = not is_builtin(simulator) and not simulator.card().no_sliding_workaround
    played = 0
    for episode, trace in episodes(simulator):
        if not exact and any(state["collided"] for state in trace["states"]):
            continue
        environment = Environment(simulator, episode)
        for action, state in zip(trace["actions"], trace["states"][1:], strict=True):
            assert not environment.done
            environment.step(action)
            pose, seen = environment.poses[-1], environment.observe(())
            assert pose.position == pytest.approx(state["position"], abs=1e-3)
            assert abs(np.dot(pose.rotation, state["rotation"])) == pytest.approx(1, abs=1e-5)
            assert seen.gps == pytest.approx(state["gps"], abs=1e-3)
            assert abs(wrap_angle(seen.compass - state["compass"])) < 1e-3
            assert environment.collisions[-1] == state["collided"] or action not in (1, 2, 3)
            scores = environment.scores()._asdict()
            for name in scores if exact else ["success"]:
                expected = float(state[name])
                assert scores[name] == (
                    pytest.approx(expected, abs=1e-3) if math.isfinite(expected) else None
                )
        assert environment.done
        played += 1
    assert played == 12 if exact else played >= 6


def test_a_wall_stops_the_agent_without_sliding_or_pinning_it(simulator):
    episode, _ = next(episodes(simulator))
    for degrees in range(7, 360, 15):
        pose = start = episode.start.facing(math.radians(degrees))
        for _ in range(60):
            pose, collided = simulator.move(pose, Action.MOVE_FORWARD)
        assert collided
        dx, _, dz = np.subtract(pose.position, start.position)
        assert abs(wrap_angle(math.atan2(-dx, -dz) - start.yaw)) < 0.01
        back, _ = simulator.move(pose.facing(start.yaw + math.pi), Action.MOVE_FORWARD)
        assert math.dist(back.position, pose.position) > 0.2


def test_a_scene_without_annotations_renders_and_says_so(simulator, tmp_path):
    episode, _ = next(episodes(simulator))
    assert simulator.has_semantics
    annotated = simulator.observe(episode.start, SENSORS)
    bare = shutil.copy(SCENES / episode.scene_id, tmp_path / "bare.glb")
    simulator.load(SceneFiles(bare, None))
    seen = simulator.observe(episode.start, SENSORS)
    assert not simulator.has_semantics and not seen["semantic"].any()
    np.testing.assert_allclose(seen["depth"], annotated["depth"], atol=1e-3)


def test_the_floor_plan_holds_the_start_and_not_the_goal_object(simulator):
    episode, _ = next(episodes(simulator))
    navigable, (left, top) = simulator.floor_plan(episode.start.position[1])
    (x, _, z), (bed_x, _, bed_z) = episode.start.position, episode.goal.positions[0]
    assert navigable[int((z - top) * 10), int((x - left) * 10)]
    if is_builtin(simulator):  # Habitat's plan also takes in the navmesh on top of the bed.
        assert not navigable[int((bed_z - top) * 10), int((bed_x - left) * 10)]

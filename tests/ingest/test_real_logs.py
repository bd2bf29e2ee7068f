"""What goes wrong in robots' logs, and what the writer takes beyond discrete actions."""

import numpy as np
import pytest

import onav
from benchmarks.sources.drives import made_up, poses_of
from onav.data.corpus import Stored
from onav.formats.dataset import Dataset
from onav.ingest.motion_checks import check_motion
from onav.spec.protocol import load_protocol
from onav.spec.streams import VELOCITIES
from tests.helpers import HERE, REAL, needs_real_episodes, read_gz
from tests.importing.helpers import arc, poses_in
from tests.vlm.models import small_vlm

ACTIONS = np.array(([1] * 6 + [2] * 3 + [1] * 5 + [3] * 2 + [1] * 4 + [2] * 2) * 2 + [0])
POSES = poses_of(ACTIONS)[:-1]
SLOW = arc(len(POSES), metres=0.015, radians=0.005)
RGB = made_up(POSES).pixels
COMMANDS = np.column_stack([0.5 * (ACTIONS == 1), 1.05 * np.diff(poses_of(ACTIONS)[:, 2]) / 0.525])


def repeating(values, first, last):
    values = values.copy()
    values[first:last] = values[first]
    return values


def from_step(step, change):
    return POSES + np.outer(np.arange(len(POSES)) > step, change)


def slipping(step, radians):
    """The robot turns unasked, and goes on the way that it then faces."""
    turns = np.diff(POSES[:, 2]) + radians * (np.arange(len(POSES) - 1) == step)
    yaw = np.append(0, np.cumsum(turns))
    place = np.append(0, np.cumsum(0.25 * (ACTIONS == 1)[:-1] * np.exp(1j * yaw[:-1])))
    return np.column_stack([place.real, place.imag, yaw])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"poses": poses_of(ACTIONS)[1:]}, "a row early.*first at step 5"),
        ({"poses": np.vstack([POSES[:1], POSES[:-1]])}, "a row late.*first at step 6"),
        ({"poses": slipping(11, 0.4)}, "yaw changes under MOVE_FORWARD at step 11"),
        ({"poses": from_step(12, (2, 0, 0))}, "pose jumps at step 12"),
        ({"poses": repeating(POSES, 1, 5)}, "odometry stalls: poses 1 to 4"),
        ({"poses": repeating(POSES, 27, None)}, "odometry stalls: poses 27 to 44"),
        ({"rgb": repeating(RGB, 10, 15)}, "rgb camera stalls: frames 10 to 14"),
        ({"actions": None, "poses": repeating(POSES, 1, 5)}, "odometry stalls: poses 1 to 4"),
        ({"actions": None, "poses": from_step(12, (3, 0, 0))}, "jumps by .* after pose 12"),
        ({"actions": None, "poses": repeating(SLOW * (0, 0, 9), 9, 20)}, "poses 9 to 19"),
        ({"actions": None, "poses": SLOW, "rgb": repeating(RGB, 9, 40)}, "frames 9 to 39"),
        ({"actions": COMMANDS, "poses": repeating(POSES, 30, None)}, "stalls: poses 30 to 44"),
        ({"actions": COMMANDS * 0, "seconds": 0.5}, "asks for 0 times"),
        ({"actions": COMMANDS * (40, 1), "poses": SLOW}, "would cover a step"),
        ({"actions": COMMANDS * (1, -1)}, "angular velocity goes against its poses"),
        ({"actions": COMMANDS * (1, 57.3)}, "at step 6. They must be .* radians a second"),
        ({"actions": COMMANDS * (10, 1), "seconds": 0.5}, "linear velocity asks for 10 times"),
        ({"actions": COMMANDS, "poses": None}, "need its poses, or the `seconds`"),
        ({"actions": np.ones((len(ACTIONS), 3))}, "a linear and an angular velocity"),
        ({"instruction": "Go on."}, "takes no instruction. The first demonstration had none"),
    ],
)
def test_each_fault_is_named_with_its_step(change, complaint, tmp_path):
    sound = {"actions": ACTIONS, "poses": POSES, "rgb": RGB}
    with onav.DemonstrationWriter(tmp_path, like="frames") as writer:
        writer.add(**sound)
        with pytest.raises(onav.OnavError, match=f"Demonstration 1: .*{complaint}"):
            writer.add(**sound | change)


def test_noise_collisions_and_bare_walls_are_no_faults(tmp_path):
    noisy = POSES + np.random.default_rng(0).normal(0, [0.01, 0.01, 0.02], POSES.shape)
    blocked = np.insert(np.arange(len(ACTIONS)), 3, [3] * 6)
    with onav.DemonstrationWriter(tmp_path, like="frames") as writer:
        writer.add(actions=ACTIONS[:, None], poses=noisy, rgb=RGB)
        writer.add(actions=ACTIONS[blocked], poses=POSES[blocked], rgb=RGB[blocked])
        writer.add(actions=ACTIONS, poses=POSES, rgb=np.full_like(RGB, 90))
        ahead = 0.3 * np.column_stack([np.cos(POSES[:, 2]), np.sin(POSES[:, 2]), 0 * POSES[:, 2]])
        writer.add(actions=ACTIONS, poses=POSES + ahead, rgb=RGB)
    assert onav.inspect(tmp_path)["episodes"] == 4


@needs_real_episodes
def test_every_real_path_of_r2r_passes_though_many_slide_along_walls():
    folder = REAL / "r2r_v1-3/val_seen"
    truths = read_gz(folder / "val_seen_gt.json.gz")
    protocol = load_protocol("r2r")
    for episode in read_gz(folder / "val_seen.json.gz")["episodes"]:
        truth = truths[str(episode["episode_id"])]
        actions = np.array(truth["actions"])
        x, _, z = np.array(truth["locations"])[np.append(0, np.cumsum(actions == 1))[:-1]].T
        _, sine, _, cosine = episode["start_rotation"]
        yaw = 2 * np.arctan2(sine, cosine) + poses_of(actions, 15)[:-1, 2]
        check_motion(np.column_stack([-z, -x, yaw]), actions, protocol)
        if actions.max() == 1:  # It never turns, so a shift cannot show.
            continue
        with pytest.raises(ValueError, match="a row early"):
            check_motion(np.column_stack([-z, -x, yaw])[1:], actions[:-1], protocol)


def test_velocities_are_stored_encoded_and_learned(tmp_path):
    """The robot is asked for more than it does, so its commands differ from its poses' speeds."""
    commands, rgb = np.tile([1.0, 0.4], (20, 1)), RGB[:20]
    with onav.DemonstrationWriter(tmp_path / "frames", like="frames") as writer:
        writer.add(actions=commands, poses=arc(20), seconds=[0.25] * 15 + [0.6] * 5, rgb=rgb)
    onav.encode(tmp_path / "frames", tmp_path / "data", config="tiny-waypoints", runtime=HERE)
    head = {"class_path": "onav.policies.VelocityHead"}
    settings = {"policy.action_head": head, "hindsight.hidden": 0.9, "batch_size": 1}
    options = {"overrides": settings, "steps": 60, "devices": 1}
    agent = onav.load_agent(
        onav.train("tiny-waypoints", tmp_path / "data", tmp_path / "run", **options)
    )
    agent.reset("no goal")
    linear, angular, *_, seconds = agent.act({"rgb": rgb[0]})
    assert (linear, angular, seconds) == pytest.approx((1, 0.4, 0.25), abs=0.08)


def test_poses_and_seconds_stand_in_for_each_other(tmp_path):
    commands = np.tile([0.8, 0.2], (20, 1))
    with onav.DemonstrationWriter(tmp_path, like="tiny-waypoints") as writer:
        writer.add(actions=commands, poses=arc(20), rgb=RGB[:20])
        writer.add(actions=commands, seconds=0.25, rgb=RGB[:20])
    dataset = Dataset(tmp_path)
    for entry in dataset.entries:
        np.testing.assert_allclose(dataset.read(entry)[VELOCITIES][0], [0.8, 0.2, 0.25], rtol=1e-3)
        np.testing.assert_allclose(poses_in(dataset, entry), arc(20), atol=1e-3)


def test_the_frames_recipe_takes_instructions_at_any_size(models, tmp_path):
    texts = ["Pass the snake_plant, and stop.", "Turn left."]
    with (
        pytest.raises(ConnectionError),
        onav.DemonstrationWriter(tmp_path / "data", like="frames") as writer,
    ):
        writer.add(instruction=texts[0], actions=ACTIONS, rgb=RGB)
        raise ConnectionError
    with onav.DemonstrationWriter(tmp_path / "data", like="frames") as writer:
        with pytest.raises(onav.OnavError, match="it has no instruction"):
            writer.add(actions=ACTIONS, rgb=RGB)
        writer.add(instruction=texts[1], actions=ACTIONS, rgb=RGB)
    dataset = Dataset(tmp_path / "data")
    assert [Stored(dataset, entry).goal_text("goal_text") for entry in dataset.entries] == texts
    assert onav.inspect(dataset.folder)["task"] == "vln" and list(dataset.codecs) == ["rgb"]
    settings = small_vlm(models / "idefics3")
    onav.train("tiny-vlm", dataset.folder, tmp_path / "run", overrides=settings, steps=1)

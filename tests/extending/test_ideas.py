"""Tasks, sensors, transforms, inputs and losses of users' own, and their mistakes."""

from pathlib import Path

import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from tests.helpers import FLAT_DEMOS, HERE, SCENES, features, losses, read_gz, write_gz

pytestmark = pytest.mark.usefixtures("here")


def idea(name, **options):
    return {"class_path": f"tests.extending.ideas.{name}", **options}


def pack(demos=FLAT_DEMOS, protocol=None, **overrides):
    options = {"protocol": protocol, "overrides": overrides, "limit": 2, "runtime": HERE}
    onav.pack(demos, SCENES, "shards", **options)
    return Dataset(Path("shards"))


def train(out="run", steps=1, **overrides):
    return onav.train("tiny-gru", "shards", out, overrides=overrides, steps=steps, devices=1)


def test_a_task_with_a_file_format_of_its_own():
    episodes = read_gz(FLAT_DEMOS)["episodes"][:2]
    for episode in episodes:
        episode["target"] = episode["reference_replay"][-1]["agent_state"]["position"]
        del episode["object_category"], episode["goals"]
    demos = write_gz(Path("points.json.gz"), {"episodes": episodes, "hint": 2})
    Path("points.yaml").write_text(f"base: hm3d-small\ntask: {idea('GoToPoint')}")
    assert onav.inspect(demos, protocol="points.yaml")["episodes"] == 2

    dataset = pack(demos, "points.yaml")
    for entry in dataset.entries:
        arrays = dataset.read(entry)
        assert entry.success and arrays["point"][-1, 0] < 0.01 < arrays["point"][0, 0]
        assert arrays["hint"].tolist() == [2] * entry.steps and arrays["hint"].strides == (0,)
    policy = train(policy={"inputs": ["point", "hint", "previous_action"]})
    assert load_policy(policy).weights["tokens.parts.hint.weight"].shape == (3, 32)
    assert onav.evaluate(policy, demos, SCENES, "scores", runtime=HERE)["episodes"] == 2
    expert = onav.evaluate(
        "shortest-path", demos, SCENES, "e", protocol="points.yaml", runtime=HERE
    )
    assert expert["success"] == 1

    del episodes[1]["target"]
    write_gz(demos, {"episodes": episodes, "hint": 2})
    with pytest.raises(onav.OnavError, match=r"episodes\[1\].*GoToPoint needs 'target'"):
        onav.evaluate(policy, demos, SCENES, "again", runtime=HERE)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mine", {"value": [1, 2]}, r"sensor mine in episode .* shape \(\), not \(2,\)"),
        ("mine", {"value": "nan"}, "not finite"),
        ("mine", {"value": 0.5, "dtype": "uint8"}, "values that uint8 cannot"),
        ("mine", {"dtype": "float64"}, "a stream that cannot be"),
        ("mine", {"kind": None}, "must declare a kind"),
        ("mine", {"kind": "mask"}, r"uint8 of shape \(h, w, channels\)"),
        ("mine", {"kind": "category"}, "has `classes`"),
        ("mine", {"needs": ["back_rgb"]}, "No camera of the protocol gives back_rgb"),
        ("mine", {"valeu": 1}, "valeu"),
        ("gps", {}, "onav uses the name gps"),
        ("Left/Eye", {}, "small letters"),
    ],
)
def test_a_sensors_mistake_is_named(name, options, message):
    with pytest.raises(onav.OnavError, match=message):
        pack(sensors={name: idea("Constant", **options)})


def test_a_stream_is_mirrored_only_if_it_says_how():
    pack(sensors={"mine": idea("Constant"), "mask": {"class_path": "onav.GoalMask"}})
    train(augmentation={"mirror": True}, policy={"inputs": ["rgb", "mask", "goal"]})
    with pytest.raises(onav.OnavError, match=r"mine cannot be mirrored.*mirrored\(values\)"):
        train("other", augmentation={"mirror": True}, policy={"inputs": ["rgb", "mine", "goal"]})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("LooksAhead", "acting agent another derived"),
        ("ForgetsToRemember", "acting agent another derived"),
        ("Random", "acting agent another derived"),
        ("DropsAStep", "DropsAStep: derived must be numbers of shape"),
        ("Undeclared", "returned other, which it must declare"),
        ("Misspelt", "reads gsp.*Did you mean gps"),
    ],
)
def test_a_transforms_mistake_is_named_before_training(transform, message):
    features(Path("shards"), [9, 9])
    with pytest.raises(onav.OnavError, match=message):
        train(transforms=[idea(transform)], policy={"inputs": ["derived"]})
    assert not Path("run/metrics.jsonl").exists()


def test_an_augmentation_draws_the_same_however_the_batch_is_cut():
    features(Path("shards"), [9, 4, 7, 3])
    usual = {"steps": 3, "policy": {"dropout": 0}}
    train("plain", **usual)
    train("whole", transforms=[idea("Shake")], **usual)
    train("cut", transforms=[idea("Shake")], step_budget=5, loader_workers=2, **usual)
    assert losses(Path("cut")) == pytest.approx(losses(Path("whole")), rel=1e-5)
    assert losses(Path("plain")) != pytest.approx(losses(Path("whole")), rel=1e-5)
    assert not load_policy(Path("whole")).card.transforms  # Acting needs none of it.


@pytest.mark.parametrize("frozen", [False, True])
def test_batch_norm_gets_a_warning_unless_it_is_frozen(frozen, caplog):
    features(Path("shards"), [9, 4, 6])
    inputs = [idea("Normalised", streams=["gps"], frozen=frozen)]
    validation = {"demonstrations": 1, "every_steps": 1}
    weights = load_policy(train(steps=2, policy={"inputs": inputs}, validation=validation)).weights
    assert ("gps.layers.1 is a BatchNorm" in caplog.text) != frozen
    assert weights["tokens.parts.gps.layers.1.running_mean"].any() != frozen


def test_an_inputs_mistake_is_named():
    features(Path("shards"), [9, 4])
    with pytest.raises(onav.OnavError, match=r"must give \[N, 32\].*gave \[13, 2\]"):
        train(policy={"inputs": [idea("TooNarrow", streams=["gps"])]})
    with pytest.raises(onav.OnavError, match="a `name` of its own"):
        train(policy={"inputs": ["gps", idea("Normalised", streams=["gps"])]})
    with pytest.raises(onav.OnavError, match="The dataset has no back_rgb"):
        train(policy={"inputs": ["back_rgb"]})


def test_a_losss_mistake_is_named():
    pack(losses={"mine": idea("Reduced")})
    with pytest.raises(onav.OnavError, match="Do not reduce it"):
        train(losses={"mine": idea("Reduced")})
    with pytest.raises(onav.OnavError, match=r"no targets for the other task.*losses.other.weight"):
        train("other", losses={"other": idea("Reduced")})


def test_a_recording_gives_further_cameras_and_what_only_a_simulator_could():
    Path("two.yaml").write_text("base: hm3d-small\ncameras: {back: {yaw_degrees: 180}}")
    sensors = {"nearest": idea("Nearest"), "mask": {"class_path": "onav.GoalMask"}}
    Path("robot.yaml").write_text(f"base: tiny-gru\nprotocol: two.yaml\nsensors: {sensors}")
    frames = {"rgb": np.zeros((2, 48, 64, 3), np.uint8), "depth": np.full((2, 48, 64), 2.0)}
    poses = [[0, 0, 0], [0.25, 0, 0]]
    recording = {"goal": "bed", "actions": [1, 0], "poses": poses, **frames}
    back, mask = np.full((2, 48, 64), 2.75), np.full((2, 48, 64), 255)
    with onav.DemonstrationWriter("shards", like="robot.yaml") as writer:
        for streams, message in (
            ({"mask": mask}, "back_depth"),
            ({"back_depth": back}, "give mask in streams"),
            ({"back_depth": back, "mask": mask, "maks": mask}, "streams has maks"),
        ):
            with pytest.raises(onav.OnavError, match=message):
                writer.add(**recording, streams=streams)
        writer.add(**recording, streams={"back_depth": back, "mask": mask})
    dataset = Dataset(Path("shards"))
    arrays = dataset.read(dataset.entries[0])
    assert arrays["nearest"].tolist() == [0.5, 0.5] and (arrays["mask"] == 255).all()

from pathlib import Path

import msgspec
import pytest

from onav import OnavError, Transform
from onav.encoders import Encoder
from onav.encoders.weights import weights_to_be_loaded
from onav.policies import VLM, Policy, PolicySpec
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.spec.streams import Stream
from onav.support.components import build, import_class, resolve, with_defaults
from tests.helpers import ROOT

SHIPPED = sorted(path.stem for path in ROOT.glob("configs/recipes/*.yaml"))


@pytest.mark.parametrize(
    "name", [*SHIPPED, *sorted(ROOT.glob("benchmarks/**/*.yaml"))], ids=lambda n: Path(n).name
)
def test_every_recipe_builds_its_policy(name):
    recipe = load_recipe(name)
    if recipe.policy["class_path"] == "onav.policies.VLM":
        resolve(recipe.policy, VLM)  # The tests of that class train these.
        return
    streams = {"rgb": Stream("uint8", (48, 64, 3)), "depth": Stream("uint8", (48, 64, 1))}
    for sensor, encoder in filter(all, recipe.encoders.items()):
        if with_defaults(encoder, Encoder).get("output") == "tokens":
            streams[sensor] = Stream("float16", (2, 3, 8), "tokens")
        elif "SmallFrames" not in encoder["class_path"]:
            streams[sensor] = Stream("float16", (2048,))
        else:
            size = with_defaults(encoder, Encoder)
            shape = (size["height"], size["width"], 1 if sensor == "depth" else 3)
            streams[sensor] = Stream("uint8", shape)
    for transform in recipe.transforms:
        streams |= import_class(transform["class_path"], Transform).writes
    with weights_to_be_loaded():
        policy = build(
            recipe.policy,
            Policy,
            PolicySpec(streams, ("bed",), load_protocol(recipe.protocol).max_steps),
        )
    assert policy.width == recipe.policy.get("width", 6 if name == "furnished" else 512)


def test_the_protocols_are_the_challenges():
    for name in ("mp3d-2021", "hm3d-2022"):
        protocol = load_protocol(name)
        assert msgspec.structs.astuple(protocol.body) == (0.88, 0.18, 0.2, 0.2)
        assert msgspec.structs.astuple(protocol.camera) == (640, 480, 79, 0.88, 0.5, 5, 0, 0)
        assert msgspec.structs.astuple(protocol)[2:8] == (0.25, 30, 30, False, 500, 0.1)
    tall = load_protocol("hm3d-2023-discrete")
    assert msgspec.structs.astuple(tall.body) == (1.41, 0.17, 0.1, 0.05)
    assert msgspec.structs.astuple(tall.camera)[:4] == (480, 640, 42, 1.31)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it(encoding, tmp_path):
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 9\n")
    text = "# é\nbase: tiny-gru\nprotocol: short.yaml\n"
    text += "optimizer:\n  learning_rate: 3e-4\nbatch_size: '4'\n"
    (tmp_path / "my recipe.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    recipe = load_recipe(tmp_path / "my recipe.yaml", {"policy.dropout": 0})
    assert (recipe.optimizer.learning_rate, recipe.batch_size) == (3e-4, 4)
    assert (recipe.policy["class_path"], recipe.policy["dropout"]) == ("onav.policies.GRU", 0)
    assert load_protocol(recipe.protocol).max_steps == 9


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("batch_sise: 3", "no setting batch_sise. Did you mean batch_size"),
        (
            "optimizer: {learning_rte: 1}",
            "no setting optimizer.learning_rte. Did you mean learning_rate",
        ),
        ("frames: {width: 32}", "frames has settings for each name, as in frames.NAME.SETTING"),
        ("batch_size: 0", "batch_size: expected `int` >= 1"),
        ("optimizer: {learning_rate: .inf}", "finite"),
        ("precision: fp16", "Choose from: auto, bf16, float32"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("policy:\n\twidth: 3", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(text, complaint, tmp_path):
    (tmp_path / "r.yaml").write_text(f"base: tiny-gru\n{text}")
    with pytest.raises(OnavError, match=complaint):
        load_recipe(tmp_path / "r.yaml")


def test_a_recipe_cannot_be_its_own_base(tmp_path):
    (tmp_path / "r.yaml").write_text("base: r.yaml")
    with pytest.raises(OnavError, match="its own base"):
        load_recipe(tmp_path / "r.yaml")


def test_no_override_is_lost_to_another():
    given = {"policy.width": 64, "policy.class_path": "onav.policies.LSTM", "schedule.epochs": 2}
    recipe = load_recipe("tiny-gru", given)
    assert recipe.policy == {"class_path": "onav.policies.LSTM", "width": 64}
    assert (recipe.schedule.epochs, recipe.schedule.steps) == (2, None)


def test_a_protocol_is_looked_for_beside_the_recipe_that_names_it(tmp_path):
    for folder, steps in (("lab", 11), ("mine", 22)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "robot.yaml").write_text(f"base: hm3d-small\nmax_steps: {steps}")
    (tmp_path / "lab" / "shared.yaml").write_text("base: tiny-gru\nprotocol: robot.yaml")
    (tmp_path / "mine" / "run.yaml").write_text("base: ../lab/shared.yaml")
    assert load_protocol(load_recipe(tmp_path / "mine" / "run.yaml").protocol).max_steps == 11

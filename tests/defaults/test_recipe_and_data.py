"""What a recipe says about the data is true of it, or else the command stops."""

import shutil
from pathlib import Path

import pytest

import onav
from onav.spec.recipe import load_recipe
from tests.defaults.under_a_cap import refusal_under_a_cap
from tests.helpers import (
    DATA,
    FLAT_DEMOS,
    FLAT_EPISODES,
    HERE,
    SCENES,
    same_weights,
)

BRIEF = {"schedule.steps": 1}
SMALL = {"encoders.rgb": {"width": 16, "height": 12}, "encoders.depth": {"width": 16, "height": 12}}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(text, name="mine.yaml"):
    Path(name).write_text(text)
    return name


def train(config, data, out="run", **overrides):
    return onav.train(config, data, out, overrides=overrides, steps=1, devices=1)


def pack(config, out="shards", **overrides):
    onav.pack(FLAT_DEMOS, SCENES, out, config=config, overrides=overrides, limit=2, runtime=HERE)
    return out


def test_a_recipe_that_names_another_encoder_is_refused_with_both_values(packed):
    mine = recipe(
        "base: tiny-gru\nprotocol: mp3d-2021\npacking: {blocked_steps: keep}\n"
        "encoders: {rgb: {class_path: onav.encoders.Transformers, name: facebook/dinov2-small}}"
    )
    with pytest.raises(onav.OnavError) as refusal:
        train(mine, packed)
    for line in (
        f"protocol.camera.width: 640 in mine.yaml, 64 in {packed}",
        "encoders.rgb.class_path: 'onav.encoders.Transformers' in mine.yaml, 'onav.encoders.Small",
        "packing.blocked_steps: 'keep' in mine.yaml, 'drop' in",
    ):
        assert line in str(refusal.value)
    assert not Path("run").exists()


def test_to_name_a_class_is_to_choose_its_defaults(packed):
    mine = recipe("base: tiny-gru\nencoders: {rgb: {class_path: onav.encoders.SmallFrames}}")
    with pytest.raises(onav.OnavError, match=r"encoders\.rgb\.width: 64 in mine\.yaml, 16 in"):
        train(mine, packed)


def test_only_a_recipe_for_any_dataset_gives_way_and_options_can_agree(packed):
    train("tiny-gru", packed, "tiny")
    with pytest.raises(onav.OnavError, match=r"encoders\.rgb\.width: 32 in houses-transformer, 16"):
        train("houses-gru", packed)
    train("houses-gru", packed, **SMALL)


def test_encode_refuses_another_protocol_or_size_and_what_the_frames_cannot_undo(frames):
    def encode(config, **overrides):
        onav.encode(frames, "out", config=config, overrides=overrides, runtime=HERE)

    with pytest.raises(onav.OnavError, match=r"protocol\.camera\.width: 640 in mp3d-rim, 64 in"):
        encode("mp3d-rim")
    with pytest.raises(onav.OnavError, match=r"frames\.rgb\.width: 32 as an option, 64 in"):
        encode("tiny-gru", **{"frames.rgb.width": 32})
    with pytest.raises(onav.OnavError, match=r"packing\.replay: 'action' as an option, 'auto' in"):
        encode("tiny-gru", **{"packing.replay": "action"})
    assert not Path("out").exists()
    encode("tiny-gru", **{"protocol": "hm3d-small", "packing.blocked_steps": "drop"})


def test_local_weights_must_be_those_that_made_the_features():
    import safetensors.torch

    for name in ("vit", "other"):
        shutil.copytree(DATA / "release_2" / "models" / "vit", name)
    weights = safetensors.torch.load_file("other/model.safetensors")
    changed = {name: values + 1 for name, values in weights.items()}
    safetensors.torch.save_file(changed, "other/model.safetensors", {"format": "pt"})
    encoder = "{class_path: onav.encoders.Transformers, name: tiny-vit, weights: vit}"
    mine = recipe(f"base: tiny-gru\nencoders: {{rgb: {encoder}}}")
    data = pack(mine)
    train(mine, data, "same")
    with pytest.raises(onav.OnavError, match=r"encoders\.rgb\.weights: 'other \("):
        train(mine, data, **{"encoders.rgb.weights": "other"})
    with pytest.raises(onav.OnavError, match="There is no folder nowhere"):
        train(mine, data, **{"encoders.rgb.weights": "nowhere"})


LOSS = """
import onav
from torch import nn
from onav.policies import Loss

class Capped(Loss):
    stream = onav.Stream("float32", ())

    def __init__(self, spec, *, cap: float = 20):
        super().__init__(spec)
        self.cap = cap

    def target(self, state):
        return min(state.distance_to_goal, self.cap)

    def build(self, policy):
        self.head = nn.Linear(policy.width, 1)

    def forward(self, features, target):
        return (self.head(features)[:, 0] - target).square()
"""


def test_targets_that_a_loss_would_no_longer_give_are_refused():
    Path("capped_loss.py").write_text(LOSS)
    mine = recipe("base: tiny-gru\nlosses: {distance: {class_path: capped_loss.Capped}}")
    data = pack(mine)
    with pytest.raises(onav.OnavError, match=r"cap: 20 in shards, 1\.0 now"):
        train(mine, data, **{"losses.distance.cap": 1})
    onav.train(mine, data, "run", overrides={"losses.distance.cap": 1} | BRIEF, allow_edits=True)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("schedule: {steps: 3, epochs: 2}", {}, "schedule.epochs in mine.yaml has no effect"),
        ("policy: {inputs: [depth, goal], rgb_width: 8}", {}, "policy.rgb_width in mine.yaml"),
        ("policy: {join: sum, depth_width: 8}", {}, "policy.depth_width in mine.yaml"),
        ("policy: {inputs: [rgb], zero_pose: true}", {}, "on a policy that reads no pose"),
        ("policy: {inputs: [rgb]}", {"augmentation.pose_noise": 1}, "--augmentation.pose_noise"),
        ("seed: 0", {"backbone.frames_at_once": 64}, "--backbone.frames_at_once has no effect"),
        ("seed: 0", {"frames.rgb.width": 224}, "since the data never held such frames"),
        ("seed: 0", {"wandb.project": "lab"}, "while wandb.mode is disabled"),
        ("seed: 0", {"cuda_graphs": True}, "--cuda_graphs has no effect but on RIM"),
        ("seed: 0", {"losses.distnce.weight": 0}, "losses.distnce has no class_path"),
        ("seed: 0", {"sensors.msk": None}, "no such entry to remove"),
        ("seed: 0", {"dagger.rounds": 2}, "is an option of `onav dagger`"),
        ("scoring: {episodes: nowhere, scenes: .}", {}, "scoring.episodes names nowhere"),
        (
            "transforms: [{class_path: tests.extending.ideas.Negative}]\npolicy: {inputs: [depth]}",
            {},
            "since the policy reads nothing that it changes",
        ),
    ],
)
def test_a_setting_without_effect_is_refused_before_any_work(text, options, message, packed):
    with pytest.raises(onav.OnavError, match=message):
        train(recipe(f"base: tiny-gru\n{text}"), packed, **options)
    assert not Path("run").exists()


def test_a_setting_that_a_later_layer_switches_off_may_stay(packed):
    mine = recipe(
        "base: tiny-gru\nschedule: {epochs: 2}\npolicy: {rgb_width: 8}\nwandb: {project: x}"
    )
    assert load_recipe(mine).schedule.steps is None
    train(mine, packed, **BRIEF, **{"policy.inputs": ["depth", "goal"]})


def test_a_runs_config_starts_the_same_run_and_an_idle_edit_of_it_is_refused(packed):
    idle = {"schedule.steps": 3, "policy.inputs": ["depth", "goal"]}
    first = train("houses-gru", packed, **SMALL, **idle)
    for name in ("config.yaml", "protocol.yaml"):
        shutil.copy(Path("run", name), name)
    assert same_weights(first, train("config.yaml", packed, "again"))
    edited = Path("config.yaml").read_text().replace("  epochs: 7.0", "  epochs: 50")
    with pytest.raises(onav.OnavError, match=r"schedule\.epochs in mine\.yaml has no effect"):
        train(recipe(edited), packed, "edited")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 4}, "--batch_size is an option of `onav train`, and not of `pack`"),
        ({"frames.rgb.width": 32}, "since encoders.rgb runs ahead"),
        ({"frames.semantic.width": 64000}, "the limit is"),
    ],
)
def test_pack_refuses_what_it_would_not_read(options, message):
    with pytest.raises(onav.OnavError, match=message):
        pack("tiny-gru", **options)
    assert not Path("shards").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1.0}, "--temperature has no effect without --policy"),
        ({"lanes": 8}, "--lanes has no effect without --policy"),
        ({"policy": "furnished", "noise": 0.15}, "--noise is for a demonstrator that acts alone"),
        ({"policy": "furnished", "greedy": True, "temperature": 1.0}, "no effect with --greedy"),
    ],
)
def test_record_never_takes_a_default_value_for_none(options, message):
    with pytest.raises(onav.OnavError, match=message):
        onav.record(FLAT_EPISODES, SCENES, "out", runtime=HERE, **options)


@pytest.mark.parametrize(
    "option",
    [
        "--policy.width=51200",
        "--policy.layers=400",
        "--batch_size=100000000",
        "--loader_workers=99999",
    ],
)
def test_a_number_with_zeros_too_many_is_refused_at_once(option, packed, tmp_path):
    command = ("train", "--config", "tiny-gru", "--data", packed, "--out", tmp_path / "run", option)
    assert "and the limit is" in refusal_under_a_cap(*command)


def test_a_temperature_of_1_is_not_taken_for_none(run):
    with pytest.raises(onav.OnavError, match="add --sample"):
        onav.load_agent(run, temperature=1.0)
    with pytest.raises(onav.OnavError, match="add --sample"):
        onav.export(run, "exported", temperature=1.0)


def test_datasets_of_different_rules_mix_unless_the_recipe_would_be_false_of_one():
    for name, rules in (
        ("strict", {"failed": "leave-out"}),
        ("lax", {"failed": "keep", "inserted_objects": "keep"}),
    ):
        onav.pack(FLAT_DEMOS, SCENES, name, overrides={"packing": rules, **SMALL}, runtime=HERE)
    mine = recipe("base: tiny-gru\npacking: {failed: leave-out, inserted_objects: leave-out}")
    with pytest.raises(onav.OnavError, match=r"failed: 'leave-out' in mine\.yaml, 'keep' in lax$"):
        train(mine, ["strict", "lax"])
    train(mine, ["strict", "lax"], "kept", **{"packing.failed": "keep"})
    train(mine, ["strict", "lax"], "filtered", **{"subset.only_successful": True})


def test_a_config_of_release_2_does_not_ask_for_failures_to_be_kept():
    old = DATA / "release_2" / "runs" / "trail" / "config.yaml"
    assert "failed: keep" in old.read_text()
    assert load_recipe(old).packing.failed == "auto"


def test_a_refusal_names_the_shipped_protocol_that_the_data_has(packed):
    with pytest.raises(onav.OnavError, match="protocol: 'mp3d-2021' as an option, 'hm3d-small' in"):
        train("tiny-gru", packed, protocol="mp3d-2021")


def test_settings_of_frames_that_would_not_hold_are_refused(frames):
    with pytest.raises(onav.OnavError, match=r"frames\.depth is null"):
        train("tiny-gru", frames, **{"frames.depth": None})
    with pytest.raises(onav.OnavError, match="on a policy that reads no colour"):
        train("tiny-gru", frames, **{"policy.inputs": ["depth"], "augmentation.blur": 2})
    never_tuned = {"backbone.frozen_steps": 10, "schedule.decay": "linear"}
    with pytest.raises(onav.OnavError, match="covers all 10 steps"):
        train("tiny-finetune", frames, **never_tuned)

"""A real ResNet-18 inside the policy, frozen or tuned."""

from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

import onav
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe
from onav.training.request import Request
from onav.training.setup import Setup
from tests.forked import fork_command, run_program
from tests.helpers import HERE, losses, same_weights, steps_logged, wait_until
from tests.training.many_runs import run_on_ranks

PREFIX = "tokens.backbones.encoders.rgb.model."
NO_AUGMENTATION = {"augmentation": {"jitter": [0, 0, 0, 0], "shift": 0, "crop": 1, "blur": 0}}


@pytest.fixture(scope="module")
def data(once, houses, demos):
    """Short demonstrations, since every frame goes through the backbone."""

    def make(folder):
        folder.mkdir()
        (folder / "short.yaml").write_text("base: hm3d-small\nmax_steps: 14")
        options = {"protocol": folder / "short.yaml", "limit": 5, "runtime": HERE}
        settings = {"packing.overlong": "cut"}
        onav.pack(
            demos,
            houses / "scenes",
            folder / "frames",
            config="frames",
            overrides=settings,
            **options,
        )

    return once("short frames", make) / "frames"


def train(data, out, steps=2, init=None, **overrides):
    options = {"steps": steps, "init": init, "devices": 1}
    return onav.train("tiny-finetune", data, out, overrides=overrides, **options)


def changed_weights(policy):
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).state_dict()
    weights = load_policy(policy).weights
    return {
        name for name, was in pretrained.items() if not torch.equal(weights[PREFIX + name], was)
    }


def test_ranks_and_budgets_give_the_same_losses(data, tmp_path):
    usual = {"window": 9, "batch_size": 3, "augmentation": {"mirror": True, "draw_per": "step"}}
    usual |= {"optimizer.epsilon": 1e-4}  # Or Adam turns a gradient's rounding into a whole step.
    small = usual | {"step_budget": 6, "backbone.frames_at_once": 4, "loader_workers": 2}
    train(data, tmp_path / "one", 4, **usual)
    train(data, tmp_path / "one small", 4, **small)
    train(data, tmp_path / "plain", 1, **usual | NO_AUGMENTATION)
    request = Request(load_recipe("tiny-finetune", usual), (data,), tmp_path / "two", 4)
    other = replace(request, recipe=load_recipe("tiny-finetune", small), out=tmp_path / "two small")
    run_on_ranks([request, other], 2)
    expected = losses(tmp_path / "one")
    for name in ("one small", "two", "two small"):
        assert losses(tmp_path / name) == pytest.approx(expected, rel=2e-5), name
    assert losses(tmp_path / "plain")[0] != pytest.approx(expected[0], rel=2e-5)
    assert "conv1.weight" in changed_weights(tmp_path / "two small")


def test_a_killed_run_resumes_to_the_same_bits(data, tmp_path):
    options = ["--config", "tiny-finetune", "--data", data, "--steps", 7, "--devices", 1]
    options += [
        "--checkpoints.every_steps",
        2,
        "--backbone.frozen_steps",
        3,
        "--policy.dropout",
        0.1,
    ]
    for step in (3, 5):  # Before the backbone has an optimizer's state, and after.
        process = fork_command("train", *options, "--out", tmp_path / "killed")
        wait_until(lambda step=step: steps_logged(tmp_path / "killed") >= step, process)
        process.kill()
        process.communicate()
        assert not (tmp_path / "killed" / "policy").exists()
    settings = {"backbone.frozen_steps": 3, "policy.dropout": 0.1}
    for name in ("killed", "calm"):
        train(data, tmp_path / name, 7, **settings)
    assert same_weights(tmp_path / "killed", tmp_path / "calm")
    assert losses(tmp_path / "killed") == losses(tmp_path / "calm")


def test_the_freeze_schedule_the_rate_and_frozen_statistics(data, tmp_path):
    backbone = {
        "frozen_steps": 2,
        "keep_frozen": ["model.conv1.*", "*layer1.*"],
        "learning_rate": 1e-5,
    }
    assert not changed_weights(train(data, tmp_path, 2, backbone=backbone))
    before = load_policy(tmp_path).weights[PREFIX + "layer4.0.conv1.weight"]
    changed = changed_weights(train(data, tmp_path, 3, backbone=backbone))
    assert {"bn1.weight", "layer2.0.conv1.weight"} <= changed and "conv1.weight" not in changed
    assert not any("layer1" in name or "running" in name or "tracked" in name for name in changed)
    after = load_policy(tmp_path).weights[PREFIX + "layer4.0.conv1.weight"]
    # Adam's first step moves a weight by its learning rate.
    assert (after - before).abs().max() == pytest.approx(1e-5, rel=0.03)
    with pytest.raises(onav.OnavError, match=r"layer9\* matches no weight.*model.conv1.weight"):
        train(data, tmp_path / "other", backbone={"keep_frozen": ["layer9*"]})


def test_one_setting_runs_a_backbone_ahead_frozen_or_tuned(data, tmp_path):
    ahead = {"backbone.mode": "ahead"}
    onav.encode(data, tmp_path / "features", config="tiny-finetune", overrides=ahead, runtime=HERE)
    first = train(tmp_path / "features", tmp_path / "ahead", 3, **ahead, **NO_AUGMENTATION)
    frozen = train(data, tmp_path / "frozen", 3, backbone={"mode": "frozen"}, **NO_AUGMENTATION)
    assert losses(tmp_path / "frozen") == pytest.approx(losses(tmp_path / "ahead"), rel=1e-3)
    assert not changed_weights(frozen)
    scores = onav.validate(first, tmp_path / "features"), onav.validate(frozen, data)
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=1e-3)

    train(data, tmp_path / "tuned", 1, init=first, batch_size=5, **NO_AUGMENTATION)
    assert losses(tmp_path / "tuned") == pytest.approx([scores[0]["loss"]], rel=1e-3)
    with pytest.raises(onav.OnavError, match="needs rgb frames"):
        train(tmp_path / "features", tmp_path / "no")
    with pytest.raises(onav.OnavError, match="Jitter, shift, crop and blur need frames"):
        train(tmp_path / "features", tmp_path / "no", **ahead)


def test_activation_checkpointing_holds_one_chunk_of_frames(data):
    def bytes_held(frames_at_once):
        recipe = load_recipe("tiny-finetune", {"backbone.frames_at_once": frames_at_once})
        setup, held = Setup(Request(recipe, (data,), Path("unused"))), {}
        setup.objective.policy.tokens.backbones.is_learning = True
        weights = {p.data_ptr() for p in setup.objective.parameters()}

        def keep(tensor):
            held[tensor.data_ptr()] = tensor
            return tensor

        own = setup.loader(0).load(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            setup.objective(own.finish(own.micro_batches[0]))
        return sum(tensor.nbytes for place, tensor in held.items() if place not in weights)

    assert bytes_held(7) < bytes_held(56) / 5


def test_acting_and_resuming_need_no_network(data, houses, tmp_path):
    run = tmp_path / "run"
    train(data, run, 1)
    program = f"""
import onav
onav.train("tiny-finetune", {str(data)!r}, {str(run)!r}, steps=2, devices=1)
here = onav.Runtime(sim="builtin", workers=0)
episodes, scenes = {str(houses / "train")!r}, {str(houses / "scenes")!r}
out = {str(tmp_path / "scores")!r}
onav.evaluate({str(run)!r}, episodes, scenes, out, limit=1, lanes=1, runtime=here)
"""
    run_program(program, offline=True)


def test_other_weights_or_another_backbone_do_not_continue_a_run(data, tmp_path):
    model, file = timm.create_model("resnet18", num_classes=1000), tmp_path / "own.pth"
    torch.save(model.state_dict(), file)
    train(data, tmp_path / "run", 1, encoders={"rgb": {"weights": str(file)}})
    assert torch.equal(
        load_policy(tmp_path / "run").weights[PREFIX + "conv1.weight"], model.conv1.weight
    )
    with pytest.raises(onav.OnavError, match=r"backbones.rgb.size"):
        train(data, tmp_path / "run", encoders={"rgb": {"weights": str(file), "size": 32}})
    torch.save(timm.create_model("resnet18").state_dict(), file)
    with pytest.raises(onav.OnavError, match=r"backbones.rgb.weights"):
        train(data, tmp_path / "run", encoders={"rgb": {"weights": str(file)}})


def test_local_weights_that_init_would_replace_are_refused(data, tmp_path):
    first, file = train(data, tmp_path / "first", 1), tmp_path / "own.pth"
    torch.save(timm.create_model("resnet18").state_dict(), file)
    with pytest.raises(onav.OnavError, match=r"--encoders\.rgb\.weights has no effect"):
        train(data, tmp_path / "second", 1, first, encoders={"rgb": {"weights": str(file)}})
    with pytest.raises(onav.OnavError, match="names another backbone"):
        train(data, tmp_path / "third", 1, first, encoders={"rgb": {"name": "resnet18.tv_in1k"}})


def test_a_backbone_that_crops_is_not_asked_about_the_whole_frame(data, tmp_path):
    settings = {"auxiliary.categories": 1}
    onav.encode(data, tmp_path / "data", config="tiny-finetune", overrides=settings, runtime=HERE)
    cropping = {"rgb": {"preprocessing": "timm", "size": 48}}
    with pytest.raises(onav.OnavError, match="about what it crops away"):
        train(tmp_path / "data", tmp_path / "run", 1, **settings, encoders=cropping)
    train(tmp_path / "data", tmp_path / "run", 1, **settings)


def test_the_goal_attends_over_two_cameras_that_share_a_backbone(houses, demos, tmp_path):
    protocol = tmp_path / "two.yaml"
    protocol.write_text("base: hm3d-small\nmax_steps: 6\ncameras: {back: {yaw_degrees: 180}}")
    encoder = load_recipe("tiny-finetune").encoders["rgb"] | {"output": "tokens"}
    attention = {"class_path": "onav.policies.PatchAttention", "streams": ["rgb", "back_rgb"]}
    settings = {
        "encoders": {"rgb": encoder, "back_rgb": encoder},
        "policy.inputs": [attention, "goal"],
    }
    packing = {"encoders": settings["encoders"], "packing.overlong": "cut"}
    options = {"overrides": packing, "limit": 2, "runtime": HERE}
    places = (demos, houses / "scenes", tmp_path / "frames")
    onav.pack(*places, config="tiny-finetune", protocol=protocol, **options)
    policy = load_policy(train(tmp_path / "frames", tmp_path / "run", **settings)).build()
    assert list(policy.tokens.backbones.encoders) == ["rgb"]

    module, tokens = policy.tokens.parts["rgb_back_rgb"], torch.randn(2, 1, 2, 2, 512)
    goals = torch.randn(2, 1, 32)
    with torch.no_grad():
        found = module(goals[0], *tokens)
        for other in (
            module(goals[1], *tokens),
            module(goals[0], *tokens.flip(0)),
            module(goals[0], *tokens.flip(3)),
        ):
            assert not torch.allclose(other, found, atol=1e-4)
    scores = onav.evaluate(
        tmp_path / "run", demos, houses / "scenes", tmp_path / "e", limit=1, runtime=HERE
    )
    assert scores["episodes"] == 1

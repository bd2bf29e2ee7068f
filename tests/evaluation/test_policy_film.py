"""`onav film --policy` shows the inputs and the probabilities that the evaluation had."""

import json

import imageio_ffmpeg
import numpy as np
import pytest
import torch

import onav
from onav.acting.runner import PolicyRunner
from onav.acting.shown_inputs import InputViewer
from onav.acting.tower_frames import as_the_tower_sees
from onav.encoders.vlm.base_model import BaseModel
from onav.evaluation.video import Video
from onav.policies.saved import load_policy
from tests.helpers import HERE
from tests.vlm.models import small_vlm

CHUNKS = {"class_path": "onav.policies.ChunkHead", "skips": True}
FLOW = {"class_path": "onav.policies.FlowHead"}


@pytest.fixture
def refilm(houses, tmp_path, monkeypatch):
    """Evaluate three episodes together and film the last alone. Both must decide alike."""
    decisions = {}
    shown = []
    add = Video.add
    show = InputViewer.show

    def noting_decisions(video, played, seen, decision, *rest):
        decisions.setdefault(video._path.name, []).append(decision)
        add(video, played, seen, decision, *rest)

    def noting_inputs(viewer, received):
        shown.append({each.name: each.values for each in show(viewer, received)})
        return show(viewer, received)

    monkeypatch.setattr(Video, "add", noting_decisions)
    monkeypatch.setattr(InputViewer, "show", noting_inputs)

    def call(policy, rules="max_steps: 20", base="hm3d-small", sim="builtin", **options):
        (tmp_path / "rules.yaml").write_text(f"base: {base}\n{rules}")
        where = (houses / "val", houses / "scenes")
        options |= {"protocol": tmp_path / "rules.yaml", "limit": 3, "videos": 3, "seed": 4}
        runtime = onav.Runtime(sim=sim, workers=0)
        onav.evaluate(policy, *where, tmp_path / "eval", runtime=runtime, **options)
        last = json.loads((tmp_path / "eval" / "episodes.jsonl").read_text().splitlines()[-1])
        name = f"{last['scene']}/{last['episode_id']}"
        (video,) = onav.film(
            tmp_path / "eval", *where, policy=policy, only=name, height=240, runtime=HERE
        )
        assert imageio_ffmpeg.count_frames_and_secs(video)[0] == last["steps"]
        np.testing.assert_equal(decisions[video.name], decisions["00002.mp4"])
        return decisions[video.name], shown

    return call


def restless(run, name, every=1):
    """Barely trained, a policy might stop at once."""
    saved = load_policy(run)
    saved.weights[name][::every] -= 20
    saved.save(run / "restless")
    return run / "restless"


@pytest.mark.parametrize("sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)])
def test_sampling_with_a_temperature_and_the_mask(refilm, run, sim, monkeypatch):
    batches = []
    batch = PolicyRunner._batch
    monkeypatch.setattr(PolicyRunner, "_batch", lambda *a: batches.append(batch(*a)) or batches[-1])
    decisions, shown = refilm(run, "max_steps: 60", sim=sim, sample=True, temperature=0.5)
    assert any(each.probabilities[1] == 0 for each in decisions) and len(shown) < len(decisions)
    np.testing.assert_array_equal(shown[-1]["rgb"], batches[-1].streams["rgb"][0, 0])
    assert shown[-1]["depth"].shape == (12, 16)


@pytest.mark.parametrize(
    ("base", "rules"),
    [("hm3d-small", "forced_stop: {after_steps: 6}"), ("hm3d-small-velocity", "max_steps: 30")],
)
def test_a_forced_stop_and_velocity_control(refilm, run, base, rules, caplog):
    decisions, _ = refilm(run, rules, base, sample=True, temperature=0.5)
    assert len(decisions) in (7, 30) and "chooses otherwise" not in caplog.text


@pytest.mark.parametrize(
    ("head", "bias", "every", "options"),
    [
        (CHUNKS, "head.logits.bias", 6, {"sample": True, "agent_options": {"execute": 3}}),
        (FLOW, "head.stops.bias", 1, {}),
    ],
)
def test_chunks_and_waypoints(refilm, packed, head, bias, every, options, tmp_path):
    settings = {"policy.action_head": head}
    onav.train("tiny-gru", packed, tmp_path / "run", steps=1, overrides=settings, devices=1)
    decisions, shown = refilm(restless(tmp_path / "run", bias, every), **options)
    assert len(shown) < len(decisions)
    assert (decisions[0].waypoints is not None) == (head is FLOW)


def test_a_segmenter_is_shown_with_its_input_and_its_planes(refilm):
    _, (first, *_) = refilm("furnished-transformer", "max_steps: 4", lanes=2)
    assert first["rgb into Segmenter"].shape == (48, 64, 3)
    assert first["rgb out of Segmenter"].shape == (24, 32, 2)
    assert first["rgb, plane 2 of 2"].shape == (24, 32) and first["trail"].shape == (72,)


def test_a_vision_language_model(refilm, models, frames, tmp_path):
    settings = small_vlm(models / "idefics3") | {"batch_size": 1}
    policy = onav.train("tiny-vlm", frames, tmp_path / "r", overrides=settings, steps=1, devices=1)
    _, (first, *_) = refilm(policy, "max_steps: 4", sample=True, lanes=2)
    height, width, _ = first["rgb into the vision tower"].shape
    assert height == width and isinstance(first["goal_text"], str)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", "qwen3_vl"])
def test_a_towers_frame_gives_the_pixels_that_the_tower_gets(family, models):
    base = BaseModel(str(models / family), None, None, 4)
    frame = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)

    def processed(image, **options):
        images = [torch.tensor(image).movedim(2, 0)]
        return base.processor.image_processor(images, return_tensors="pt", **options).pixel_values

    seen = as_the_tower_sees(base, frame)
    assert seen.shape != frame.shape
    torch.testing.assert_close(processed(seen, do_resize=False), processed(frame))


def test_another_policy_or_other_choices_are_refused(run, houses, tmp_path, cli):
    where = (houses / "val", houses / "scenes")
    onav.evaluate(
        run, *where, tmp_path / "own", limit=1, sample=True, temperature=0.5, runtime=HERE
    )
    onav.evaluate("random", *where, tmp_path / "random", limit=1, runtime=HERE)

    def error(folder, *options):
        places = ("--episodes", where[0], "--scenes", where[1], "--workers=0", "--height=240")
        status, _, said = cli("film", tmp_path / folder, *places, *options)
        assert status == 1 and not list(tmp_path.rglob("*.mp4*"))
        return said

    assert "is not the policy that" in error("own", "--policy", "furnished")
    assert "is not the trained policy" in error("own", "--policy", "random")
    assert "Leave it out" in error("random", "--policy", run)
    assert "go with --policy" in error("own", "--agent_options", "{execute: 2}")
    summary = tmp_path / "own" / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"seed": 1}))
    assert "chooses otherwise than in the evaluation" in error("own", "--policy", run)

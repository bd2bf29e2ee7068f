"""Transforms in torch and declared frame operations, through training, acting and export."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import onav
from onav.data.pipeline import Pipeline
from onav.data.trail import Trail
from onav.encoders import Encoder
from onav.spec.protocol import load_protocol
from onav.spec.streams import HEIGHT, STEP_STREAMS
from tests.helpers import HERE, ROOT

PAGE = (ROOT / "docs" / "extending.md").read_text()
EXAMPLE = re.search(r"```python\n(# my_exportable.py\n.*?)```", PAGE, re.DOTALL)[1]
PROTOCOL = load_protocol("hm3d-small")


class Negative(onav.TorchTransform):
    """It has no memory, and changes its stream in place."""

    reads = ("rgb",)

    def forward(self, streams, memory):
        return {"rgb": streams["rgb"].bitwise_not_()}, memory


class Faulty(onav.TorchTransform):
    reads = ("gps",)

    def __init__(self, spec, *, fault: str):
        super().__init__(spec)
        self.fault = fault

    def initial_memory(self):
        return torch.zeros(1, 2) if self.fault == "bare" else (torch.zeros(1, 2),)

    def forward(self, streams, memory):
        if self.fault == "alone":
            return streams
        return streams, memory if self.fault == "bare" else (streams["gps"],)


class LowerHalf(Encoder):
    def frame_operations(self):
        return [
            {"do": "crop", "top": 24, "left": 0, "height": 24, "width": 64},
            {"do": "resize", "width": 8, "height": 3, "method": "lanczos"},
        ]

    def forward(self, batch):
        return batch.flatten(1) / 255


def walk(steps, start=0):
    random = np.random.default_rng(0)
    pose = np.array([start, start, 0.0])
    for _ in range(steps):
        pose = pose + random.normal(0, 0.3, 3)
        blocks = random.integers(256, size=(6, 8, 3), dtype=np.uint8)
        rgb = blocks.repeat(8, axis=0).repeat(8, axis=1)  # Averaging them down rounds nothing.
        yield {"rgb": rgb, "gps": pose[:2], "compass": pose[2:]}


def logits_along(agent, observations):
    agent.reset("bed")
    logits = []
    for seen in observations:
        agent.act(seen)
        logits.append(agent.logits if hasattr(agent, "logits") else agent._runner.proposed(0))
    return np.array(logits)[:, :4]  # It never saw a look, so those are ruled out.


def exported_agent(folder):
    return runpy.run_path(f"{folder}/onav_agent.py")["Agent"](folder)


def test_one_class_serves_training_acting_and_export(houses, demos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_exportable.py").write_text(EXAMPLE)
    encoders = {"encoders.rgb": {"class_path": f"{__name__}.LowerHalf"}}
    onav.pack(demos, houses / "scenes", "shards", overrides=encoders, runtime=HERE)
    settings = {
        "transforms": [{"class_path": "my_exportable.Motion"}],
        "policy.inputs": ["rgb", "motion", "goal"],
        "batch_size": 2,
    }
    run = onav.train("tiny-gru", "shards", "run", overrides=settings, steps=2, devices=1)
    scores = onav.evaluate(run, houses / "val", houses / "scenes", "scores", limit=2, runtime=HERE)
    assert scores["episodes"] == 2

    agent = onav.load_agent(run)
    expected = logits_along(agent, walk(12))
    np.testing.assert_allclose(logits_along(agent, walk(12, start=4)), expected, atol=1e-5)
    still = (seen | {"gps": np.zeros(2)} for seen in walk(12))
    assert abs(logits_along(agent, still) - expected).max() > 1e-3

    onav.export(run, "out")
    exported = exported_agent("out")
    for _ in range(2):  # The second episode must begin with a fresh memory.
        np.testing.assert_allclose(logits_along(exported, walk(12, start=4)), expected, atol=1e-5)


def test_one_without_memory_is_exported_too(packed, tmp_path):
    settings = {"transforms": [{"class_path": f"{__name__}.Negative"}]}
    settings["policy.inputs"] = ["rgb", "goal"]
    run = onav.train("tiny-gru", packed, tmp_path / "run", overrides=settings, steps=1, devices=1)
    onav.export(run, tmp_path / "out")
    found = logits_along(exported_agent(tmp_path / "out"), walk(4))
    np.testing.assert_allclose(found, logits_along(onav.load_agent(run), walk(4)), atol=1e-5)

    plain = shutil.copytree(run, tmp_path / "plain")
    card = json.loads((plain / "config.json").read_text())
    (plain / "config.json").write_text(json.dumps(card | {"transforms": []}))
    negatives = (seen | {"rgb": 255 - seen["rgb"]} for seen in walk(4))
    np.testing.assert_allclose(found, logits_along(onav.load_agent(plain), negatives), atol=1e-5)


def test_one_that_changes_a_backbones_frames_is_refused(frames, tmp_path):
    settings = {"transforms": [{"class_path": f"{__name__}.Negative"}], "batch_size": 1}
    settings |= {"backbone": {"mode": "frozen"}, "encoders.rgb.size": 32}
    run = onav.train("tiny-finetune", frames, tmp_path / "run", overrides=settings, steps=1)
    with pytest.raises(onav.OnavError, match="changes rgb before its backbone"):
        onav.export(run, tmp_path / "out")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("alone", "and then the memory"), ("bare", "as a tuple"), ("growing", "same shapes")],
)
def test_a_fault_in_one_is_named(fault, message):
    faulty = {"class_path": f"{__name__}.Faulty", "fault": fault}
    pipeline = Pipeline(onav.DataSpec(PROTOCOL, {}), [faulty]).towards(["gps"])
    for run in (lambda x: pipeline.whole(x, None), lambda x: pipeline.step(x, {})):
        with pytest.raises(onav.OnavError, match=message):
            run({"gps": np.zeros((3, 2), np.float32)})


@pytest.mark.parametrize("by_floor", [False, True])
def test_the_trails_compiled_loop_gives_what_its_forward_defines(by_floor):
    random = np.random.default_rng(0)
    steps = 530  # It remembers 500.
    gps = random.normal(0, 0.2, (steps, 2)).cumsum(0).astype(np.float32)
    path = {
        "gps": gps + np.float32(random.normal(0, 0.1, gps.shape)),
        "exact_gps": gps,
        "compass": np.float32(random.uniform(-3, 3, steps)),
        "previous_action": random.integers(1, 4, steps),
        HEIGHT: np.float32(3 * np.sin(np.arange(steps) / 20)),
    }
    streams = STEP_STREAMS | {"exact_gps": STEP_STREAMS["gps"]}
    trail = Trail(onav.DataSpec(PROTOCOL, streams), by_floor=by_floor)
    path = {name: path[name] for name in trail.reads}
    in_torch = onav.TorchTransform.stepper_for_episode(trail, None)
    pieces = np.split(np.arange(steps), [1, 2, 40, *range(100, steps, 60)])
    found = [in_torch({name: x[piece] for name, x in path.items()})["trail"] for piece in pieces]
    expected = trail.apply(path, None)["trail"]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)
    assert expected.max(0).min() > 0.5

"""Each example of docs/extending.md, through pack, train on two ranks, and eval."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import onav
from onav.cli.main import main
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from tests.helpers import ROOT, json_lines
from tests.test_docs import blocks

QUICKLY = {
    "pack": ["--limit=12", "--workers=0"],
    "train": ["--steps=3"],
    "eval": ["--limit=2", "--workers=1", "--sample"],
}
FILE = re.compile(r"```\w+\n(# (\S+)\n.*?)```", re.DOTALL)
SECTIONS = (ROOT / "docs" / "extending.md").read_text().split("\n## ")


def write_files():
    for text, name in FILE.findall("".join(SECTIONS)):
        Path(name).write_text(text)


@pytest.fixture
def example(here, capfd):
    def run(name, *more):
        write_files()
        for line in blocks("extending.md")[0][1].replace("back", name).splitlines():
            _, command, *arguments = shlex.split(line)
            own = more if command == "pack" else ()
            status = main([command, *arguments, *QUICKLY[command], *own])
            err = capfd.readouterr().err
            assert status == 0 and (command != "train" or "2 cpu rank(s)" in err), err
        assert summary_of(name)["episodes"] == 2
        dataset = Dataset(here / name / "shards")
        return [dataset.read(entry) for entry in dataset.entries]

    return run


def summary_of(name):
    return json.loads(Path(name, "scores", "summary.json").read_text())


def versions(name):
    """Of the dataset, the checkpoint, the policy and the evaluation."""
    files = (f"{name}/shards/manifest.json", f"{name}/run/policy/config.json")
    dataset, policy = (json.loads(Path(file).read_text())["version"] for file in files)
    checkpoint = torch.load(f"{name}/run/checkpoints/step-00000003.ckpt")["version"]
    return dataset, checkpoint, policy, summary_of(name)["version"]


def logits_after(name, *steps):
    agent = onav.load_agent(f"{name}/run")
    agent.reset(goal=agent.goals[0])
    usual = {
        "rgb": np.zeros((48, 64, 3), np.uint8),
        "depth": np.ones((48, 64, 1), np.float32),
        "gps": np.zeros(2),
        "compass": np.zeros(1),
    }
    for given in steps:
        agent.act(usual | given)
    return agent._runner._lanes[0].proposed.tolist()


def assert_is_read(name, stream, one, another):
    assert logits_after(name, {stream: one}) == logits_after(name, {stream: one})
    assert logits_after(name, {stream: one}) != logits_after(name, {stream: another})


def test_each_example_has_at_most_30_lines():
    sizes = [sum(text.count("\n") for text, _ in FILE.findall(section)) for section in SECTIONS]
    assert max(sizes) <= 30 and np.count_nonzero(sizes) == 8


def test_a_camera_facing_backwards(example):
    for demonstration in example("back"):
        assert demonstration["back_rgb"].shape == demonstration["rgb"].shape
        assert not np.array_equal(demonstration["back_rgb"], demonstration["rgb"])
    black = np.zeros((48, 64, 3), np.uint8)
    assert_is_read("back", "back_rgb", black, black + 200)
    with pytest.raises(onav.OnavError, match="back_rgb"):
        logits_after("back", {})


def test_a_semantic_mask(example):
    stored = example("mask", "--sensors.shipped.class_path=onav.GoalMask")
    masks = [each["goal_pixels"] for each in stored]
    # Most demonstrations end beside their goal, and many start out of its sight.
    assert sum(mask[-1].any() for mask in masks) > 6 > sum(mask[0].any() for mask in masks)
    assert all(np.array_equal(each["goal_pixels"], each["shipped"]) for each in stored)
    empty = np.zeros((48, 64, 1), np.uint8)
    assert_is_read("mask", "goal_pixels", empty, empty + 255)
    assert "shipped" not in onav.load_agent("mask/run").observation_names


def test_a_loss_on_the_distance_to_the_goal(example):
    targets = [each["target_distance"] for each in example("distance")]
    assert np.median([target[-1] for target in targets]) < 0.1
    assert all(target[0] > 0.5 and np.abs(np.diff(target)).max() < 0.3 for target in targets)
    lines = json_lines("distance/run/metrics.jsonl")
    for line in lines:
        assert line["loss"] == pytest.approx(line["action_loss"] + 0.5 * line["distance_loss"])
    assert lines[-1]["distance_loss"] < lines[0]["distance_loss"]
    assert not any("heads" in name for name in load_policy(Path("distance/run")).weights)


def test_transforms(example):
    assert "motion" not in example("motion")[0]
    card = load_policy(Path("motion/run")).card
    assert card.transforms == [{"class_path": "my_transforms.Motion"}]

    def after(first, second):
        return logits_after("motion", {"gps": np.array(first)}, {"gps": np.array(second)})

    assert after([0, 0], [0.25, 0]) == after([4, 4], [4.25, 4]) != after([0, 0], [0, 0.25])


def test_an_input_module(example):
    example("waves")
    weights = load_policy(Path("waves/run")).weights
    assert weights["tokens.parts.gps.mix.weight"].shape == (24, 24)
    stayed = logits_after("waves", {}, {})  # An agent counts the pose from its first one.
    assert stayed == logits_after("waves", {}, {})
    assert stayed != logits_after("waves", {}, {"gps": np.ones(2)})


def test_a_task(example):
    ranges = [each["range"] for each in example("beacon")]
    assert np.median([each[-1] for each in ranges]) < np.median([each[0] for each in ranges])
    farthest = [
        line["task_scores"]["farthest"] for line in json_lines("beacon/scores/episodes.jsonl")
    ]
    mean = summary_of("beacon")["all"]["metrics"]["farthest"]["mean"]
    assert mean == pytest.approx(np.mean(farthest)) and mean > 0
    assert_is_read("beacon", "range", 1.0, 5.0)


def test_a_callback(example):
    example("watched")
    with Path("watched/run/lightning_logs/version_0/metrics.csv").open() as stream:
        norms = [float(row["weight_norm"]) for row in csv.DictReader(stream) if row["weight_norm"]]
    weights = load_policy(Path("watched/run")).build().parameters()
    assert len(norms) == 3
    assert norms[-1] == pytest.approx(torch.cat([w.flatten() for w in weights]).norm().item())
    assert versions("watched") == (3, 3, 3, 2)

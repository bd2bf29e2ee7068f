"""A policy is kept to the actions that it has been shown."""

import numpy as np
import pytest

import onav
from onav.acting.export.onav_agent import Agent as ExportedAgent
from onav.policies.saved import load_policy
from onav.spec.actions import Action
from tests.helpers import HERE, read_gz

STOP, FORWARD, LEFT, RIGHT, UP, DOWN = Action
BLIND = "base: tiny-gru\nencoders: {rgb: null, depth: null}\npolicy: {inputs: [goal]}\n"


class LookingUp(onav.Transform):
    training_only = True
    reads = ("labels",)

    def apply(self, arrays, random):
        return {"labels": np.full_like(arrays["labels"], UP)}


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "blind.yaml").write_text(BLIND)

    def call(name, shown, init=None, **overrides):
        data = tmp_path / f"{name}-data"
        with onav.DemonstrationWriter(data, like=tmp_path / "blind.yaml") as writer:
            writer.add(goal="bed", actions=shown)
        options = {"overrides": overrides, "init": init, "steps": 1, "devices": 1}
        return onav.train(tmp_path / "blind.yaml", data, tmp_path / name, **options)

    return call


def sampled_by(agent):
    agent.reset("bed")
    return {agent.act({"gps": np.zeros(2), "compass": np.zeros(1)}) for _ in range(200)}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {STOP, FORWARD, LEFT}),
        ({"augmentation.mirror": True}, {STOP, FORWARD, LEFT, RIGHT}),
        ({"actions": "all"}, set(Action)),
        ({"transforms": [{"class_path": f"{__name__}.LookingUp"}]}, set(Action)),
    ],
    ids=["by default", "mirrored", "asked", "relabelled"],
)
def test_an_agent_samples_only_what_training_taught(overrides, expected, clone):
    policy = clone("run", [FORWARD, LEFT], **overrides)
    assert sampled_by(onav.load_agent(policy, sample=True, temperature=50)) == expected


def test_it_keeps_those_of_the_policy_that_it_starts_from(clone):
    second = clone("second", [FORWARD], init=clone("first", [DOWN]))
    assert load_policy(second).card.actions == ("STOP", "MOVE_FORWARD", "LOOK_DOWN")


def test_an_export_is_kept_to_them_too(clone, tmp_path):
    onav.export(clone("run", [FORWARD, UP]), tmp_path / "out", sample=True, temperature=50)
    assert sampled_by(ExportedAgent(tmp_path / "out")) == {STOP, FORWARD, UP}


def test_a_learner_never_looks_about_and_so_is_never_taught_to(run, houses, tmp_path):
    options = {"policy": run, "temperature": 50, "limit": 12, "runtime": HERE}
    onav.record(houses / "train", houses / "scenes", tmp_path, **options)
    episodes = [each for file in tmp_path.glob("content/*") for each in read_gz(file)["episodes"]]
    steps = [step for episode in episodes for step in episode["reference_replay"]]
    named = {step[key] for step in steps for key in ("action", "label") if key in step}
    assert named == {"STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT"}

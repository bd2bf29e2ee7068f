"""The examples of docs/policies.md, through training on two ranks, evaluation and export."""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import onav
from onav.cli.main import main
from tests.helpers import HERE, ROOT, json_lines, losses

PAGE = (ROOT / "docs" / "policies.md").read_text()
FILES = {name: text for text, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL)}
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "").splitlines()
QUICKLY = {"train": ["--steps=6", "--batch_size=3"], "eval": ["--workers=1"], "export": []}
FOUR = {"policy.action_head.class_path": "my_heads.FourActions"}
REFLEX = {"policy.class_path": "my_models.DepthReflex"}


@pytest.fixture
def folder(here, packed, monkeypatch):
    monkeypatch.syspath_prepend(here)
    (here / "shards").symlink_to(packed)
    for name, text in FILES.items():
        (here / name).write_text(text)
    return here


def follow_the_manual(run, capfd, *more):
    """Run the commands whose first run is this one. Return what they logged."""
    logged = ""
    for line in COMMANDS:
        if re.search(r"(--out|--policy) runs/(\w+)", line)[2] == run:
            _, command, *arguments = shlex.split(line)
            status = main([command, *arguments, *QUICKLY[command], *more * (command == "train")])
            logged += capfd.readouterr().err
            assert status == 0, logged
    return logged


def train(out, overrides, recipe="tiny-gru", **options):
    overrides = {"batch_size": 3, **overrides}
    return onav.train(recipe, "shards", out, overrides=overrides, **{"steps": 2, **options})


def weights_of(policy):
    return safetensors.numpy.load_file(Path(policy, "model.safetensors"))


def walk(steps, blocked=()):
    """Yield made-up observations. At a step that is `blocked`, the pose has not changed."""
    random = np.random.default_rng(0)
    pose = np.zeros(3)
    for step in range(steps):
        if step not in blocked:
            pose = pose + random.normal(0, 0.3, 3)
        yield {
            "rgb": random.integers(256, size=(48, 64, 3), dtype=np.uint8),
            "depth": random.random((48, 64, 1), np.float32),
            "gps": pose[:2],
            "compass": pose[2:],
        }


def actions_of(agent, observations):
    agent.reset("bed")
    return [agent.act(each) for each in observations]


def exported_agent(export, **changes):
    return runpy.run_path(f"{export}/onav_agent.py")["Agent"](export, **changes)


def test_each_example_is_short_and_names_nothing_private():
    assert len(FILES) == 3
    for text in FILES.values():
        assert text.count("\n") <= 43
        assert not re.search(r"\b_[a-z]", text)
        assert set(re.findall(r"from (onav\S*) import", text)) == {"onav.policies"}


def test_a_memory(folder, capfd):
    assert "LeakyMemory" in follow_the_manual("leaky", capfd)


def test_a_head_that_predicts_four_actions(folder, capfd):
    assert "2 cpu rank(s)" in follow_the_manual("four", capfd, "--policy.dropout=0")
    train("alone", FOUR | {"policy.dropout": 0}, "tiny-transformer", steps=6)
    assert losses(Path("runs/four")) == pytest.approx(losses(Path("alone")), rel=1e-4)
    assert onav.validate("runs/four", "shards")["loss"] < 0.9 * losses(Path("alone"))[0]

    summary = json.loads(Path("results/four/summary.json").read_text())
    assert summary["episodes"] == 4 and summary["heuristics"]["agent_options"] == {"execute": 2}
    with pytest.raises(onav.OnavError, match="execute"):
        onav.evaluate(
            "runs/four", "houses/val", "houses/scenes", "results/four", limit=4, runtime=HERE
        )

    with pytest.raises(onav.OnavError, match="execute"):
        onav.export("runs/four", "exports/four", agent_options={"execute": 3})

    how = {"sample": True, "mask_blocked": True}
    agent = onav.load_agent("runs/four", agent_options={"execute": 2}, **how)
    actions = actions_of(agent, walk(30, blocked=(5, 12, 13)))
    assert actions_of(exported_agent("exports/four", **how), walk(30, (5, 12, 13))) == actions
    assert len(set(actions)) > 2

    logged = follow_the_manual("one", capfd)
    assert re.search("Taken from .*tokens.parts.frames.* blocks", logged)
    assert "Starting afresh: head." in logged


def test_a_whole_policy_with_its_own_loss(folder, capfd):
    assert "2 cpu rank(s)" in follow_the_manual("reflex", capfd)
    train("alone", REFLEX | {"step_budget": 20}, steps=6)
    lines = json_lines("runs/reflex/metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(losses(Path("alone")), rel=1e-4)
    for line in lines:
        assert line["loss"] == pytest.approx(line["action_loss"] + line["heading_loss"])
    assert onav.validate("runs/reflex", "shards")["action_loss"] < 0.9 * lines[0]["action_loss"]
    assert json.loads(Path("results/reflex/summary.json").read_text())["episodes"] == 4

    agent = onav.load_agent("runs/reflex", insist=True)
    assert agent.observation_names == ("depth",)
    assert actions_of(exported_agent("exports/reflex"), walk(30)) == actions_of(agent, walk(30))
    agent.reset("a goal that it never learned")
    assert agent.act(next(walk(1))) in range(6)
    with pytest.raises(onav.OnavError, match="proposes actions and no logits"):
        onav.load_agent("runs/reflex", sample=True)
    with pytest.raises(onav.OnavError, match="takes no options"):
        onav.load_agent("runs/reflex", agent_options={"execute": 2})


SCRIPTED = """
import pathlib
import torch
import onav
from onav.policies import BasePolicy, Losses, Proposal

class Turns(onav.Transform):
    reads = ("labels",)
    writes = {"turns": onav.Stream("float32", ())}

    def apply(self, arrays, random):
        return {"turns": arrays["labels"] == 2}

class Counter(BasePolicy):
    '''It proposes three actions that tell the step at which it was asked.'''
    learns_from = ("turns",)

    def __init__(self, spec, *, fault: str = ""):
        super().__init__(spec)
        self.fault = fault
        self.fetched = torch.nn.Linear(1, 1)
        self.other = torch.nn.Linear(1, 1)

    def load_pretrained(self):
        with pathlib.Path("fetches").open("a") as log:
            log.write("x")
        torch.nn.init.constant_(self.fetched.weight, 7)

    def compute_loss(self, batch, memory):
        assert torch.equal(batch.targets["turns"], (batch.targets["labels"] == 2).float())
        turns = batch.targets["turns"][..., None]
        errors = (self.fetched(turns) + self.other(turns) - 100)[..., 0].square()
        faults = {"mean": Losses(errors.mean()), "bare": errors, "name": Losses({"mine": errors})}
        return faults.get(self.fault, Losses(errors))

    def choose_actions(self, steps, memory, *, api_key: str = ""):
        chunk = (1 + steps.index % 2).repeat(1, 3)
        return Proposal(logits=torch.nn.functional.one_hot(chunk, 6) * 9.0 + torch.arange(6))

class Echo(Counter):
    '''It draws an action, and takes it two steps later. Its memory shifts along.'''
    proposes_actions = True

    def initial_memory(self, rows):
        return torch.ones(rows, dtype=torch.int64), torch.ones(rows, dtype=torch.int64) * 2

    def compute_loss(self, batch, memory):
        return super().compute_loss(batch, memory)._replace(memory=memory)

    def choose_actions(self, steps, memory, *, draws: bool = False):
        newest = torch.randint(1, 4, memory[0].shape) if draws else memory[0] * 0 + 3
        return Proposal(actions=memory[1], memory=(newest, memory[0]))

class Ticker(Counter):
    '''It counts its steps in place, and walks into walls.'''

    def initial_memory(self, rows):
        return (torch.zeros(rows, dtype=torch.int64),)

    def compute_loss(self, batch, memory):
        return super().compute_loss(batch, memory)._replace(memory=memory)

    def choose_actions(self, steps, memory):
        memory[0].add_(1)
        assert all((memory[0] == steps.index[:, 0] + 1)[steps.compass[:, 0] != 0])
        logits = torch.tensor([[0.0, 9, 8, 7, 0, 0]] * len(steps.lengths))
        return Proposal(logits=logits, memory=memory)

class Summing(Counter):
    def compute_loss(self, batch, memory):
        gps = batch.steps.gps.abs().sum(-1) + batch.steps.compass.abs() + 1
        seen = gps.sum(1, keepdim=True).expand_as(gps) if self.fault else gps.cumsum(1)
        return Losses(self.other(seen[..., None])[..., 0].square())

class Shadowed(Counter):
    def __init__(self, spec):
        super().__init__(spec)
        self.backbones = torch.nn.Linear(1, 1)

class Mute(Counter):
    choose_actions = BasePolicy.choose_actions

class Unlisted(Counter):
    reads = "gps"
"""
COUNTER = {
    "policy.class_path": "scripted.Counter",
    "transforms": [{"class_path": "scripted.Turns"}],
}


@pytest.fixture
def scripted(folder):
    (folder / "scripted.py").write_text(SCRIPTED)


def test_a_proposal_is_followed_until_an_action_is_blocked(scripted):
    policy = train("run", COUNTER | {"augmentation.mirror": True, "validation.scenes": 1})
    assert "accuracy" not in onav.validate(policy, "shards")
    agent = onav.load_agent(policy, mask_blocked=True)
    assert actions_of(agent, walk(9)) == [1, 1, 1, 2, 2, 2, 1, 1, 1]
    # Its second action is blocked, so it takes the next best. Then it is asked at its step 2.
    assert actions_of(agent, walk(9, blocked=[2])) == [1, 1, 5, 1, 1, 1, 2, 2, 2]


def test_a_memory_that_shifts_is_kept_and_draws_follow_from_the_seed(scripted):
    policy = train("run", COUNTER | {"policy.class_path": "scripted.Echo"})
    assert actions_of(onav.load_agent(policy), walk(4)) == [2, 1, 3, 3]

    def drawn(seed):
        torch.seed()
        agent = onav.load_agent(policy, seed=seed, agent_options={"draws": True})
        return actions_of(agent, walk(30))

    assert drawn(0) == drawn(0) != drawn(1)
    assert set(drawn(0)[2:]) == {1, 2, 3}


def test_a_blocked_lane_keeps_a_memory_that_is_written_in_place(scripted):
    policy = train("run", COUNTER | {"policy.class_path": "scripted.Ticker"})
    options = {"limit": 3, "lanes": 3, "mask_blocked": True, "runtime": HERE}
    onav.evaluate(policy, "houses/val", "houses/scenes", "scores", **options)
    assert all(line["collisions"] for line in json_lines("scores/episodes.jsonl"))


def test_pretrained_weights_load_once_and_groups_have_their_own_rates(scripted):
    settings = COUNTER | {"optimizer.learning_rate": 1e-6, "optimizer.learning_rates.other": 0.1}
    before = weights_of(train("run", settings, steps=1))
    after = weights_of(train("run", settings, steps=2))
    onav.load_agent("run")
    assert Path("fetches").read_text() == "x"
    assert after["fetched.weight"] == pytest.approx(7, abs=1e-4)
    assert after["other.bias"] - before["other.bias"] > 1e-3
    with pytest.raises(onav.OnavError, match="no such group. Did you mean other"):
        train("misspelt", COUNTER | {"optimizer.learning_rates.othre": 0.1})


def test_a_private_acting_option_stays_out_of_the_results(scripted):
    options = {"limit": 1, "agent_options": {"api_key": "hunter2"}, "runtime": HERE}
    onav.evaluate(train("run", COUNTER), "houses/val", "houses/scenes", "scores", **options)
    stored = [file.read_bytes() for file in Path("scores").rglob("*") if file.is_file()]
    assert any(b"api_key" in each for each in stored)
    assert not any(b"hunter2" in each for each in stored)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy.fault": "mean"}, "Do not reduce it over steps"),
        ({"policy.fault": "bare"}, r"must return Losses\("),
        ({"policy.fault": "name"}, "gave the losses mine"),
        ({"policy.class_path": "scripted.Shadowed"}, "submodule backbones, a name that onav uses"),
        ({"policy.class_path": "scripted.Mute"}, "Mute must define choose_actions"),
        ({"policy.class_path": "scripted.Unlisted"}, "reads must be a tuple"),
        ({"policy.class_path": "scripted.Summing"}, "set `recurrent = False`"),
        ({"policy.class_path": "scripted.Summing", "policy.fault": "all"}, "on later steps"),
        ({"transforms": []}, "learns from turns, which the data lacks"),
        ({"auxiliary.map": 1}, "Counter is none"),
        ({"policy.class_path": "onav.policies.GRU", "policy.inputs": ["labels"]}, "has no labels"),
        ({"policy.class_path": "onav.policies.GRU", "policy.inputs": ["turns"]}, "has no turns"),
    ],
)
def test_a_fault_in_a_policy_is_named(changes, message, scripted):
    with pytest.raises(onav.OnavError, match=message):
        train("run", COUNTER | changes)


def test_init_takes_the_parts_that_fit_only_when_asked(folder):
    gru = train("gru", {"policy.width": 64})
    settings = {"policy.width": 64, "optimizer.learning_rate": 1e-9}
    with pytest.raises(onav.OnavError, match="Add --init_parts"):
        train("refused", settings, "tiny-transformer", init=gru)
    options = {"init": gru, "init_parts": True}
    transformer = train("transformer", settings, "tiny-transformer", **options)
    card = json.loads((transformer / "config.json").read_text())
    taken = card["training"]["settings"]["init_parts"]
    assert {"tokens.parts.frames", "tokens.parts.goal", "head"} <= set(taken)
    theirs = weights_of(gru)
    for name, weight in weights_of(transformer).items():
        is_same = name in theirs and np.allclose(weight, theirs[name], atol=1e-6)
        assert is_same == name.startswith(tuple(taken)), name
    with pytest.raises(onav.OnavError, match="No part of .* fits"):
        train("none", REFLEX | {"policy.width": 32}, **options)


def test_a_part_that_meant_something_else_is_not_taken_although_its_shapes_fit(folder):
    theirs = {"policy.heads": 2, "policy.inputs": ["gps", "goal"]}
    own = {"policy.heads": 4, "policy.inputs": ["goal", "previous_action"]}
    initial = train("theirs", theirs, "tiny-transformer")
    policy = train("own", own, "tiny-transformer", init=initial, init_parts=True)
    card = json.loads((policy / "config.json").read_text())
    assert card["training"]["settings"]["init_parts"] == ["tokens.parts.goal", "head"]

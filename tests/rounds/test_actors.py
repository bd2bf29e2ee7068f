"""Every kind of actor acts in every role, with policies that propose actions and no logits."""

import csv
import json
from contextlib import closing

import pytest

import onav
from onav.acting.policy_actor import PolicyActor
from onav.evaluation.several import evaluate_several
from onav.formats.evaluation import actions_in
from onav.policies.saved import load_policy
from onav.sim.experts.baselines import script_named
from onav.sim.experts.labelling import Labelled
from onav.sim.experts.noise import Noisy
from onav.sim.jobs.runtime import devices_of, open_simulator
from onav.sim.jobs.units import cut_into_units
from onav.sim.rollout import rollout
from onav.spec.actions import Action
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import HERE, json_lines
from tests.rounds.policies import ZIGZAG, Zigzag, spelt
from tests.rounds.test_labelling import steps_of

_, FORWARD, LEFT, RIGHT, _, _ = Action


@pytest.fixture(scope="session")
def zigzag(once, short):
    overrides = ZIGZAG | {"checkpoints.snapshot_every_steps": 1}
    return once(
        "zigzag",
        lambda out: onav.train("tiny-gru", short, out, overrides=overrides, steps=2, devices=1),
    )


def proposals_for(taken, turn=LEFT):
    """Return what Zigzag proposes along these actions. It starts again when it is overruled."""
    proposals = []
    ahead = []
    for action in taken:
        ahead = ahead or [turn, FORWARD, FORWARD]
        proposals.append(ahead.pop(0))
        if proposals[-1] != action:
            ahead = []
    return proposals


def actions_played(evaluation):
    traces = json.loads((evaluation / "paths.json").read_text())["traces"]
    return [actions_in(trace["actions"]) for trace in traces]


@pytest.mark.parametrize("role", ["demonstrator", "expert"])
def test_a_trained_policy_gives_labels(role, zigzag, houses):
    saved = load_policy(zigzag)
    split = read_split(houses / "val", 4, None, saved.card.inputs.protocols)
    policy = PolicyActor(zigzag, saved, split, 2, {}, learns_goals=True)
    actor = Noisy(policy, 0.3)
    if role == "expert":
        actor = Labelled(script_named("random", split.protocol), policy, 0.5)
    decisions = {}

    def watch(index, environment, seen, decision):
        decisions.setdefault(index, []).append(decision)

    (unit,) = cut_into_units(split, houses / "scenes", None, 4)
    episodes = list(map(EpisodeFile(unit.file).episode, unit.positions))
    frames = actor.frames_needed(split.protocol)
    actor.prepare(devices_of(HERE, 0))
    with closing(open_simulator(HERE, split.protocol, frames, None)) as simulator:
        simulator.load(unit.scene)
        with actor.playing() as actors:
            assert len(list(rollout(simulator, actors, episodes, frames, 0, watch))) == 4
    assert sum(each.label is not None for steps in decisions.values() for each in steps) > 5
    for steps in decisions.values():
        labels = [each.action if each.label is None else each.label for each in steps]
        assert labels == proposals_for([each.action for each in steps])


def test_a_policy_without_logits_is_recorded_greedily(zigzag, houses, tmp_path):
    where = (houses / "train", houses / "scenes", tmp_path)
    options = {"policy": zigzag, "expert_probability": 0.3, "limit": 4, "runtime": HERE}
    with pytest.raises(onav.OnavError, match="proposes actions and no logits"):
        onav.record(*where, temperature=1, **options)
    assert onav.record(*where, **options)["corrected_steps"] > 0
    assert not json.loads((tmp_path / "job.json").read_text())["acting"]["sample"]
    for steps in steps_of(tmp_path):
        taken = [Action[step["action"]] for step in steps]
        for step, action, proposal in zip(steps, taken, proposals_for(taken), strict=True):
            assert action == proposal or "label" not in step


def test_dagger_takes_a_policy_without_logits_unless_a_temperature_is_asked_for(
    short, houses, tmp_path
):
    where = ("tiny-gru", short, houses / "train", houses / "scenes", tmp_path)
    settings = ZIGZAG | {"schedule.steps": 1, "dagger.episodes": 2}
    options = {"rounds": 1, "devices": 1, "runtime": HERE}
    with pytest.raises(onav.OnavError, match="proposes actions and no logits"):
        onav.run_dagger(*where, overrides=settings | {"dagger.temperature": 0.5}, **options)
    assert not any(tmp_path.iterdir())
    result = onav.run_dagger(*where, overrides=settings, **options)
    assert result["policy"] and result["rounds"][0]["corrected_steps"] > 0


def test_dagger_starts_from_the_parts_of_another_kind_of_policy(short, novice, houses, tmp_path):
    where = ("tiny-transformer", short, houses / "train", houses / "scenes", tmp_path)
    settings = {"schedule.steps": 1, "batch_size": 2, "dagger.episodes": 1}
    options = {"overrides": settings, "rounds": 1, "devices": 1, "runtime": HERE}
    with pytest.raises(onav.OnavError, match="--init_parts needs --init"):
        onav.run_dagger(*where, init_parts=True, **options)
    with pytest.raises(onav.OnavError, match="Add --init_parts"):
        onav.run_dagger(*where, init=novice, **options)
    policy = onav.run_dagger(*where, init=novice, init_parts=True, **options)["policy"]
    assert "tokens.parts.goal" in load_policy(policy).card.training.settings["init_parts"]


def test_each_of_several_agents_takes_its_own_options(zigzag, novice, houses, tmp_path):
    agents = [str(zigzag), str(novice), "tests.agents_for_tests.Playback", "random"]
    protocol = load_policy(zigzag).card.inputs.protocol
    (tmp_path / "p.yaml").write_text(f"base: hm3d-small\nmax_steps: {protocol.max_steps}\n")
    options = {"episodes": houses / "val", "scenes": houses / "scenes", "limit": 1}
    options |= {"protocol": tmp_path / "p.yaml", "runtime": HERE}
    out = tmp_path / "all"
    with pytest.raises(onav.OnavError, match="No agent .* takes tunr .* Did you mean turn"):
        evaluate_several(agents, out, agent_options={"tunr": 3, "actions": [2]}, **options)
    assert not out.exists()
    own = {"turn": 3, "actions": [2]}
    turning, plain, played_back, _ = evaluate_several(agents, out, agent_options=own, **options)
    assert actions_played(turning)[0][:4] == [RIGHT, FORWARD, FORWARD, RIGHT]
    assert json.loads((plain / "summary.json").read_text())["heuristics"]["agent_options"] == {}
    assert actions_played(played_back) == [[LEFT, Action.STOP]]


def test_snapshots_take_acting_options(zigzag, houses, tmp_path):
    where = (zigzag, houses / "val", houses / "scenes", tmp_path)
    lines = onav.evaluate_snapshots(*where, agent_options={"turn": 3}, limit=1, runtime=HERE)
    assert len(lines) == 2
    assert [actions_played(each)[0][0] for each in tmp_path.glob("step-*")] == [RIGHT, RIGHT]
    with pytest.raises(onav.OnavError, match="agent_options.turn: 3 there, 2 now"):
        onav.evaluate_snapshots(*where, limit=1, runtime=HERE)


def test_a_report_keeps_other_acting_options_apart(zigzag, houses, tmp_path):
    """The prompts are withheld from the results, and change no action."""
    chosen = [{}, {"turn": 3}, {"prompt": "Go Left"}, {"prompt": "Go Right"}, {"turn": 2}]
    folders = [tmp_path / f"e{number}" for number in range(len(chosen))]
    for folder, own in zip(folders, chosen, strict=True):
        where = (zigzag, houses / "val", houses / "scenes", folder)
        onav.evaluate(*where, agent_options=own, limit=1, runtime=HERE)
    onav.report(folders, tmp_path / "table.csv")
    assert len(list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))) == 4


def test_a_task_shows_its_goal_as_text_under_a_name_of_its_own(houses, tmp_path):
    protocol = tmp_path / "p.yaml"
    task = "task: {class_path: tests.rounds.policies.Captioned}"
    protocol.write_text(f"base: hm3d-small\nmax_steps: 12\n{task}\n")
    where = (houses / "val", houses / "scenes")
    options = {"protocol": protocol, "limit": 3, "runtime": HERE}
    packing = {"config": "tiny-gru", "overrides": {"packing.failed": "keep"}}
    onav.record(*where, tmp_path / "demos", **packing, **options)
    overrides = {"policy.class_path": "tests.rounds.policies.Speller", "augmentation.mirror": False}
    data = tmp_path / "demos" / "rendered"
    policy = onav.train("tiny-gru", data, tmp_path / "run", overrides=overrides, steps=1, devices=1)

    Zigzag.builds = 0
    agent = onav.load_agent(policy)
    assert Zigzag.builds == 1 and agent.observation_names == ()
    agent.reset("any words at all")
    assert [agent.act({}) for _ in range(12)] == spelt("any words at all", 12)

    onav.evaluate(policy, *where, tmp_path / "itself", **options)
    wrapped = {"agent_options": {"policy": str(policy)}, **options}
    onav.evaluate("tests.rounds.policies.Loaded", *where, tmp_path / "wrapped", **wrapped)
    goals = [line["goal"] for line in json_lines(tmp_path / "itself" / "episodes.jsonl")]
    expected = [spelt(f"find the {goal}", 12) for goal in goals]
    assert actions_played(tmp_path / "itself") == actions_played(tmp_path / "wrapped") == expected

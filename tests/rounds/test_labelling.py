"""A policy acts, and an expert labels."""

import json
import math
from contextlib import closing

import numpy as np
import pytest
import torch

import onav
from onav.acting.runner import PolicyRunner
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from onav.sim.actor import Actor
from onav.sim.experts.baselines import script_named
from onav.sim.experts.labelling import Labelled
from onav.sim.jobs.runtime import open_simulator
from onav.sim.jobs.units import cut_into_units
from onav.sim.rollout import rollout
from onav.spec.actions import Action, Decision
from onav.spec.recipe import load_recipe
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.tasks.task import task_of
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import HERE, read_gz
from tests.reruns.commands import results

_, FORWARD, LEFT, RIGHT, UP, DOWN = Action


class Puppet(Actor):
    def begin(self, lane, environment, randomness):
        self.environment = environment

    def decide(self, observations):
        return {0: Decision(self.action)}


def play(episodes, scenes, choose, expert="frontier", runtime=HERE, limit=6, takeover=None):
    """The learner does `choose(environment)`, and obeys the expert where that is None.

    Returns each finished environment, the expert's label of each step, and its success.
    """
    split = read_split(episodes, limit, spread=True)
    script, labels, played = script_named(expert, split.protocol), {}, []

    class Meddling(Labelled):
        def decide(self, observations):
            forced = choose(self._learner.environment)
            self._expert_probability = float(forced is None)
            self._learner.action = forced
            return super().decide(observations)

    def watch(index, environment, seen, decision):
        label = decision.action if decision.label is None else decision.label
        labels.setdefault(environment, []).append(label)

    frames = script.frames_needed(split.protocol)
    with closing(open_simulator(runtime, split.protocol, frames, None)) as simulator:
        for unit in cut_into_units(split, scenes, None, 99):
            simulator.load(unit.scene)
            file = EpisodeFile(unit.file, task_of(split.protocol))
            chosen = map(file.episode, unit.positions)
            actor = Meddling(Puppet(), script, 0, takeover)
            for _, ended in rollout(simulator, [actor], list(chosen), frames, 0, watch):
                played.append((ended, labels[ended], ended.scores().success))
    return played


def at_first(*actions):
    return lambda env: actions[len(env.actions)] if len(env.actions) < len(actions) else None


@pytest.mark.parametrize("expert", ["frontier", "shortest-path"])
def test_a_tilted_camera_is_levelled_and_does_not_spoil_the_search(expert, houses):
    mischief = at_first(DOWN, DOWN, *[LEFT] * 12, UP, UP, UP, *[RIGHT] * 12)
    for played, labels, success in play(houses / "val", houses / "scenes", mischief, expert):
        assert set(labels[1:16]) == {UP} and set(labels[17:30]) == {DOWN}
        assert success and played.poses[-1].is_level


def test_a_camera_that_has_gone_over_the_top_is_levelled_the_shorter_way(houses):
    for played, labels, success in play(houses / "val", houses / "scenes", at_first(*[UP] * 12)):
        assert set(labels[1:6]) == {DOWN} and set(labels[7:12]) == {UP}
        assert success and not {UP, DOWN} & set(played.actions[12:])


@pytest.mark.parametrize("expert", ["frontier", "shortest-path"])
def test_against_a_wall_the_advice_stays_to_turn(expert, houses):
    runs = play(houses / "val", houses / "scenes", at_first(*[FORWARD] * 60), expert)
    for played, labels, success in runs:
        places = [pose.position for pose in played.poses]
        stuck = [t for t in range(1, 60) if math.dist(places[t - 1], places[t]) < 0.001]
        assert len(stuck) > 10 and FORWARD not in {labels[t] for t in stuck}
        assert success


def test_a_learner_that_spins_gets_the_same_advice_every_time_round(houses):
    for _, labels, _ in play(houses / "val", houses / "scenes", at_first(*[LEFT] * 120)):
        assert labels[24:36] == labels[108:120]


def test_the_expert_takes_over_from_a_lost_learner_until_it_reaches_a_new_place(houses):
    for played, labels, _ in play(houses / "val", houses / "scenes", lambda _: LEFT, takeover=5):
        places = [tuple(np.floor_divide(pose.position, 0.75)) for pose in played.poses]
        found = [step for step, place in enumerate(places) if place not in places[:step]]
        for step, action in enumerate(played.actions):
            is_lost = step - max(each for each in found if each <= step) > 5
            assert action == (labels[step] if is_lost else LEFT)
        assert len(found) > 2


def test_under_a_takeover_a_stop_stands_only_where_it_is_right(houses):
    where = (houses / "val", houses / "scenes")
    eager = play(*where, lambda _: Action.STOP, takeover=20)
    alone = play(*where, lambda _: None)
    for played, labels, success in eager:
        assert success and labels == played.actions
    saved = [len(own[1]) - len(cut[1]) for own, cut in zip(alone, eager, strict=True)]
    assert min(saved) >= 0 and max(saved) > 0
    assert all(played.actions == [0] for played, _, _ in play(*where, lambda _: Action.STOP))


def after_missing_the_stop():
    """Walks on for 15 steps from where it first could have stopped, and then obeys."""
    arrivals = {}

    def choose(environment):
        step = len(environment.actions)
        if environment.distance() < environment.goal.success_distance:
            arrivals.setdefault(environment, step)
        since = step - arrivals.get(environment, step + 1)
        return ([LEFT] * 5 + [FORWARD] * 10)[since] if 0 <= since < 15 else None

    return choose


@pytest.mark.parametrize("sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)])
def test_after_a_missed_stop_the_expert_leads_back(sim, houses):
    runtime = onav.Runtime(sim=sim)
    runs = play(houses / "val", houses / "scenes", after_missing_the_stop(), runtime=runtime)
    assert all(success for _, _, success in runs)


@pytest.mark.parametrize("task", ["objectnav", "pointnav", "imagenav", "vln"])
def test_after_a_random_walk_every_expert_succeeds_and_never_advises_a_wrong_stop(task, tmp_path):
    onav.make_houses(tmp_path, train=2, val=0, episodes_per_house=3, task=task)
    chance, near = np.random.default_rng(0), {}

    def choose(environment):
        is_there = environment.distance() < environment.goal.success_distance
        near.setdefault(environment, []).append(is_there)
        allowed = list(task_of(environment.simulator.protocol).actions)[1:]
        return (
            int(chance.choice([*allowed, *[FORWARD] * 4])) if len(near[environment]) < 80 else None
        )

    for played, labels, success in play(tmp_path / "train", tmp_path / "scenes", choose):
        assert success
        assert all(near[played][t] for t, label in enumerate(labels) if label == Action.STOP)


def steps_of(recording):
    files = sorted(recording.glob("content/*"))
    return [e["reference_replay"][1:] for file in files for e in read_gz(file)["episodes"]]


@pytest.fixture
def record(houses, novice, tmp_path):
    def call(name, **options):
        options = {"policy": novice, "limit": 8, "runtime": HERE, **options}
        return onav.record(houses / "train", houses / "scenes", tmp_path / name, **options)

    return call


def test_the_expert_acts_as_often_as_asked(record, tmp_path):
    expert = {"demonstrator": "tests.rounds.experts.Alternating", "greedy": True, "limit": 24}
    tallies = [record(f"{p}", expert_probability=p, **expert) for p in (0, 0.5, 1)]
    never, half, always = (tally["corrected_steps"] / tally["steps"] for tally in tallies)
    assert never > 0.5 and 0.3 * never < half < 0.7 * never and always == 0
    for steps in steps_of(tmp_path / "0.5"):
        labels = [Action[step.get("label", step["action"])] for step in steps]
        assert labels == [LEFT, *(1 + Action[step["action"]] % 3 for step in steps[:-1])]


def test_the_policy_is_fed_what_training_on_the_recording_feeds_it(record, short, novice, tmp_path):
    """So it is told the expert's action as its previous one, whenever the expert acted."""
    small, seen, choose = {"width": 16, "height": 12}, [], PolicyRunner._choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            PolicyRunner, "_choose", lambda s, x: (seen.append(x.proposed), choose(s, x))[1]
        )
        overrides = {"encoders": {"rgb": small, "depth": small}}
        options = {"config": "tiny-gru", "overrides": overrides, "greedy": True}
        tally = record("mixed", expert_probability=0.7, limit=1, **options)
    assert 0 < tally["corrected_steps"] < tally["steps"]
    data = (tmp_path / "mixed" / "rendered", short)
    setup = Setup(Request(load_recipe("tiny-gru"), data, tmp_path, init=novice))
    setup.training = setup.training[:1]
    (batch,) = setup.loader(0).load(0).micro_batches
    with torch.no_grad():
        trained_on = load_policy(novice).build()(batch.steps).logits[0]
    np.testing.assert_allclose(np.array(seen)[:, :4], trained_on[:, :4], atol=1e-5)


def test_a_policys_failures_are_packed_with_their_labels(record, houses, short, tmp_path, caplog):
    rules = {"config": "tiny-gru", "overrides": {"packing.failed": "leave-out"}}
    tally = record("once", **rules)
    assert tally["successes"] < tally["demonstrations"] == 8
    protocol = short.parent / "short.yaml"
    later = tmp_path / "later"
    onav.pack(tmp_path / "once", houses / "scenes", later, protocol=protocol, runtime=HERE, **rules)
    assert "FAILED" not in caplog.text
    for dataset in (Dataset(tmp_path / "once" / "rendered"), Dataset(later)):
        for entry, steps in zip(dataset.entries, steps_of(tmp_path / "once"), strict=True):
            arrays = dataset.read(entry)
            assert arrays["actions"].tolist() == [Action[s["action"]] for s in steps]
            assert arrays["labels"].tolist() == [Action[s.get("label", s["action"])] for s in steps]

    # Recorded again by a demonstrator, they are ordinary demonstrations.
    onav.record(tmp_path / "once", houses / "scenes", tmp_path / "again", limit=1, runtime=HERE)
    assert "onav_relabelled" not in json.dumps(read_gz(next(tmp_path.glob("again/content/*"))))


def test_workers_and_stored_frames_change_no_action(record, tmp_path):
    options = {"expert_probability": 0.5, "lanes": 4}
    record("here", **options)
    record("workers", **options, runtime=onav.Runtime(sim="builtin", workers=2))
    record("frames", **options, config="frames")
    assert results(tmp_path / "here") == results(tmp_path / "workers")
    assert steps_of(tmp_path / "here") == steps_of(tmp_path / "frames")


def test_an_expert_of_the_users_demonstrates_with_its_options(record, tmp_path):
    expert = {"demonstrator": "tests.rounds.experts.Alternating", "policy": None, "noise": 0}
    record("own", **expert, demonstrator_options={"first": "TURN_RIGHT"}, limit=1)
    assert [s["action"] for s in steps_of(tmp_path / "own")[0][:2]] == [
        "TURN_RIGHT",
        "MOVE_FORWARD",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"demonstrator": "tests.rounds.experts.Mumbling"}, r"Mumbling in episode .*'left'"),
        ({"demonstrator": "onav.Sensor"}, "must be a subclass of Expert"),
        ({"demonstrator": "frontir"}, "Did you mean frontier"),
        ({"demonstrator_options": {"a": 1}}, "only to an expert given by its class path"),
        ({"expert_probability": 1.5}, "from 0 to 1"),
        ({"expert_probability": 0.5, "policy": None}, "no effect without --policy"),
        ({"takeover": 0}, "at least 1"),
        ({"noise": 0.3}, "not with --policy"),
        ({"protocol": "hm3d-2022"}, "was not trained for this"),
    ],
)
def test_what_cannot_be_recorded_is_explained(options, message, record):
    with pytest.raises(onav.OnavError, match=message):
        record("refused", **options)


def test_the_writer_takes_labels(tmp_path):
    (tmp_path / "blind.yaml").write_text("base: tiny-gru\nencoders: {rgb: null, depth: null}\n")
    shown = {"goal": "bed", "actions": [1, 1, 1], "poses": [[0, 0, 0], [0.25, 0, 0], [0.5, 0, 0]]}
    with onav.DemonstrationWriter(tmp_path / "out", like=tmp_path / "blind.yaml") as writer:
        for labels, message in (([1], "3 actions and 1 labels"), ([1, "NO_OP", 1], "label 1")):
            with pytest.raises(onav.OnavError, match=message):
                writer.add(**shown, labels=labels)
        writer.add(**shown, labels=["MOVE_FORWARD", "STOP", "TURN_LEFT"])
    dataset = Dataset(tmp_path / "out")
    arrays = dataset.read(dataset.entries[0])
    assert (arrays["actions"].tolist(), arrays["labels"].tolist()) == ([1, 1, 1], [1, 0, 2])

"""A trained policy as the demonstrator, or as the expert that labels."""

import json
import shutil

import pytest

import onav
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from onav.spec.actions import Action
from tests.helpers import HERE, read_gz
from tests.rounds.policies import ZIGZAG
from tests.rounds.test_labelling import steps_of


@pytest.fixture
def record(houses, tmp_path):
    def call(name, **options):
        options = {"limit": 4, "runtime": HERE, **options}
        return onav.record(houses / "train", houses / "scenes", tmp_path / name, **options)

    return call


def test_the_shipped_policy_demonstrates_by_its_name_and_is_not_called_scripted(record, tmp_path):
    tally = record("demos", demonstrator="furnished", lanes=2, config="tiny-gru", limit=2)
    assert tally["successes"] == 2
    made_by = Dataset(tmp_path / "demos" / "rendered").manifest.made_by["recorded_by"]
    assert made_by["demonstrating_policy"] == load_policy("furnished").fingerprint
    episodes = read_gz(next(tmp_path.glob("demos/content/*")))["episodes"]
    assert "scripted" not in json.dumps([made_by, episodes])
    assert any("label" in step for steps in steps_of(tmp_path / "demos") for step in steps)


def test_without_noise_it_does_what_the_policy_does_when_it_is_scored(
    record, novice, houses, tmp_path
):
    tally = record("demos", demonstrator=novice, noise=0)
    where = (houses / "train", houses / "scenes", tmp_path / "scores")
    scores = onav.evaluate(novice, *where, limit=4, runtime=HERE)
    assert tally["steps"] == 4 * scores["all"]["metrics"]["steps"]["mean"]


def test_as_its_own_expert_a_policy_corrects_exactly_what_it_did_not_think_likeliest(
    record, novice
):
    assert record("greedy", policy=novice, demonstrator=novice, greedy=True)["corrected_steps"] == 0
    assert record("sampled", policy=novice, demonstrator=novice)["corrected_steps"] > 0


def test_an_expert_that_proposes_several_steps_starts_anew_when_it_is_not_obeyed(
    record, novice, short, tmp_path
):
    expert = onav.train("tiny-gru", short, tmp_path / "zigzag", overrides=ZIGZAG, steps=1)
    record("labelled", policy=novice, demonstrator=str(expert), lanes=3)
    for steps in steps_of(tmp_path / "labelled"):
        place = 0
        for step in steps:
            assert Action[step.get("label", step["action"])] == [2, 1, 1][place]
            place = 0 if "label" in step else (place + 1) % 3


def test_expert_and_learner_each_read_their_own_sensor_of_one_name(
    record, demos, houses, short, tmp_path
):
    policies = []
    for action in (Action.TURN_LEFT, Action.TURN_RIGHT):
        folder = tmp_path / action.name
        sensor = {"class_path": "tests.rounds.policies.Hint", "action": int(action)}
        packing = {"sensors.hint": sensor, "packing.overlong": "cut"}
        options = {"protocol": short.parent / "short.yaml", "limit": 2, "runtime": HERE}
        onav.pack(demos, houses / "scenes", folder / "data", overrides=packing, **options)
        obedient = {"policy.class_path": "tests.rounds.policies.Obedient"}
        where = (folder / "data", folder / "run")
        policies.append(onav.train("tiny-gru", *where, overrides=obedient, steps=1))
    record("labelled", policy=policies[0], demonstrator=policies[1], limit=1)
    (steps,) = steps_of(tmp_path / "labelled")
    assert {(step["action"], step["label"]) for step in steps} == {("TURN_LEFT", "TURN_RIGHT")}


def test_dagger_takes_a_policy_as_its_expert_and_notices_another(novice, short, houses, tmp_path):
    expert = shutil.copytree(novice / "policy", tmp_path / "expert")
    overrides = {"schedule.steps": 1, "dagger": {"rounds": 1, "episodes": 2, "expert": str(expert)}}
    arguments = ("tiny-gru", short, houses / "train", houses / "scenes", tmp_path / "run")
    onav.run_dagger(*arguments, overrides=overrides, devices=1, runtime=HERE)
    stored = load_policy(tmp_path / "run").card.training.settings["dagger"]
    assert stored["expert"] == load_policy(novice).fingerprint
    shutil.rmtree(expert)
    shutil.copytree(novice / "snapshots" / "step-00000002", expert)
    with pytest.raises(onav.OnavError, match=r"dagger\.expert"):
        onav.run_dagger(*arguments, overrides=overrides, devices=1, runtime=HERE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"demonstrator": "furnishd"}, "Did you mean furnished"),
        ({"demonstrator": "runs/absent"}, "There is no policy at runs/absent"),
        ({"demonstrator": "furnished", "demonstrator_options": {"a": 1}}, "by its class path"),
        ({"demonstrator": "furnished", "protocol": "hm3d-2022"}, "was not trained for this"),
        ({"demonstrator": "furnished", "greedy": True}, "no effect without --policy"),
    ],
)
def test_what_cannot_demonstrate_is_explained(options, message, record):
    with pytest.raises(onav.OnavError, match=message):
        record("refused", **options)

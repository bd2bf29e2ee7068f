"""Every spelling of a goal is that goal, and a goal that a policy never learned is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onav
from onav.acting.export import onav_agent
from onav.formats.run import find_policy
from onav.policies.building import whole_pipeline
from onav.policies.inputs.goals import GoalVectors
from onav.policies.saved import load_policy
from onav.spec.goal_names import GoalNames, goal_key
from tests.helpers import HERE, features, json_lines, read_gz, same_weights, write_gz

SPELLINGS = [
    "tv_monitor",
    "TV monitor",
    " tv  monitor\t",
    "tv-monitor",
    "tv\N{EN DASH}monitor",
    "tv\N{NO-BREAK SPACE}monitor",
    "TVMonitor",
    "\N{FULLWIDTH LATIN SMALL LETTER T}v monitor\N{ZERO WIDTH SPACE}",
]
SEEN = {
    "rgb": np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8),
    "depth": np.full((48, 64, 1), 0.3, np.float32),
    "gps": np.zeros(2),
    "compass": np.zeros(1),
}


def train(data, out, steps=2, **overrides):
    return onav.train("tiny-gru", data, out, overrides=overrides, steps=steps, devices=1)


def logits_for(agent, goal):
    agent.reset(goal)
    agent.act(SEEN)
    return agent._runner.proposed(0).tolist()


def respelt(source, out, spell):
    """Copy the first file of a split, with `spell(number, name)` as each episode's goal."""
    content = read_gz(min((source / "content").iterdir()))
    table = content["goals_by_category"]
    for number, episode in enumerate(content["episodes"]):
        prefix = episode["scene_id"].rpartition("/")[2] + "_"
        name = episode["object_category"]
        episode["object_category"] = spell(number, name)
        table[prefix + episode["object_category"]] = table[prefix + name]
    return write_gz(out, content)


@pytest.mark.parametrize("key", [goal_key, onav_agent._goal_key])
def test_spellings_share_a_key_and_other_goals_do_not(key):
    assert set(map(key, SPELLINGS)) == {"tvmonitor"}
    assert key("cafe\N{COMBINING ACUTE ACCENT}") == key("CAFÉ") != key("cafe")


def test_a_stored_row_for_each_spelling_stays_its_own():
    names = GoalNames(["Bed", "bed", "sofa"])
    assert list(map(names.row, ["bed", "Bed", "BED", "Sofa", "cot"])) == [1, 0, 0, 2, None]


def test_two_datasets_spellings_train_one_row(tmp_path):
    first = features(tmp_path / "first", [5] * 4, goals=("bed", "tv_monitor"))
    alike = features(tmp_path / "alike", [6] * 4, goals=("bed", "tv_monitor"), seed=1)
    other = features(tmp_path / "other", [6] * 4, goals=("b-ed", "tv monitor"), seed=1)
    settings = {"auxiliary.categories": 1}
    mixed = train([first, other], tmp_path / "mixed", **settings)
    assert len(load_policy(mixed).card.trained_goals) == len(load_policy(mixed).card.goals) == 2
    assert same_weights(mixed, train([first, alike], tmp_path / "plain", **settings))
    without = train([first, other], tmp_path / "without", **{"subset.without_goals": ["BED"]})
    assert load_policy(without).card.goals == ("tv monitor",)


def test_a_file_of_vectors_may_spell_goals_otherwise(tmp_path):
    (tmp_path / "v.json").write_text(json.dumps({"Bed": [1, 0], "TV monitor": [0, 1]}))
    vectors = GoalVectors(tmp_path / "v.json").of(["tv_monitor", "bed"])
    assert vectors.tolist() == [[0, 1], [1, 0]]


def test_an_agent_takes_any_spelling(run):
    agent = onav.load_agent(run)
    usual = logits_for(agent, "tv_monitor")
    assert all(logits_for(agent, spelling) == usual for spelling in SPELLINGS)
    assert logits_for(agent, "bed") != usual


def test_episodes_score_the_same_in_any_spelling(run, houses, tmp_path):
    def played(name, spell):
        episodes = respelt(houses / "val", tmp_path / f"{name}.json.gz", spell)
        summary = onav.evaluate(run, episodes, houses / "scenes", tmp_path / name, runtime=HERE)
        assert "unseen_goals" not in summary
        return [each["distance_to_goal"] for each in json_lines(tmp_path / name / "episodes.jsonl")]

    assert played("upper", lambda _, name: name.upper()) == played("plain", lambda _, name: name)


@pytest.fixture(scope="module")
def held_out(once, packed):
    """A policy that has a row for every goal, and was trained on one demonstration."""
    return once("one goal", lambda out: train(packed, out, **{"subset.demonstrations": 1}))


def test_an_untrained_row_is_an_unknown_goal_to_an_agent(held_out):
    card = load_policy(held_out).card
    untrained = card.training.held_out_goals[0]
    agent = onav.load_agent(held_out)
    assert set(agent.goals) == card.trained_goals
    with pytest.raises(onav.OnavError, match=f"not trained to find {untrained}"):
        agent.reset(untrained)
    agent = onav.load_agent(held_out, insist=True)
    unknown = logits_for(agent, "unicorn")
    assert logits_for(agent, untrained) == unknown != logits_for(agent, agent.goals[0])


def test_commands_refuse_an_untrained_row_unless_told_to_go_on(held_out, packed, houses, tmp_path):
    where = (houses / "val", houses / "scenes", tmp_path / "out")
    overrides = {"subset.demonstrations": 1}

    def dagger(**options):
        return onav.run_dagger("tiny-gru", packed, *where, overrides=overrides, **options)

    for work in (
        lambda: onav.evaluate(held_out, *where, runtime=HERE),
        lambda: onav.record(*where, policy=held_out, runtime=HERE),
    ):
        with pytest.raises(onav.OnavError, match=r"--insist(.|\n)*was not in training"):
            work()
        assert not (tmp_path / "out").exists()
    with pytest.raises(onav.OnavError, match="not trained to find"):
        onav.validate(held_out, packed)
    assert onav.validate(held_out, packed, insist=True)["demonstrations"]
    assert dagger(dry_run=True)["stages_left"]  # Its rounds teach the goals that the data lacks.
    summary = onav.evaluate(held_out, *where, limit=2, insist=True, runtime=HERE)
    assert summary["policy"]["untrained_for"]


def test_an_exported_agent_knows_the_same_goals(held_out, tmp_path):
    card = load_policy(held_out).card
    (trained,) = card.trained_goals
    untrained = card.training.held_out_goals[0]
    onav.export(held_out, tmp_path / "plain")
    exported = onav_agent.Agent(tmp_path / "plain")
    with pytest.raises(ValueError, match=f"finds {trained}, and not {untrained}"):
        exported.reset(untrained)

    onav.export(held_out, tmp_path / "insisting", insist=True)
    exported = onav_agent.Agent(tmp_path / "insisting")
    agent = onav.load_agent(held_out, insist=True)
    for goal in (trained.upper(), untrained, "unicorn"):
        exported.reset(goal)
        exported.act(SEEN)
        np.testing.assert_allclose(exported.logits, logits_for(agent, goal), atol=1e-4)


def test_a_goal_that_routes_cannot_see_is_refused(houses, tmp_path):
    policy = shutil.copytree(find_policy(Path("furnished")), tmp_path / "policy")
    config = json.loads((policy / "config.json").read_text())
    config["goals"].append("fireplace")
    (policy / "config.json").write_text(json.dumps(config))
    agent = onav.load_agent(policy)
    assert "fireplace" not in agent.goals
    with pytest.raises(onav.OnavError, match="Routes cannot see it"):
        agent.reset("fireplace")
    episodes = respelt(houses / "val", tmp_path / "e.json.gz", lambda *_: "fireplace")
    with pytest.raises(onav.OnavError, match=r"--insist(.|\n)*Routes cannot see it"):
        onav.evaluate(policy, episodes, houses / "scenes", tmp_path / "out", runtime=HERE)


def test_dagger_refuses_to_teach_a_goal_that_routes_cannot_see(houses, demos, tmp_path):
    (weights,) = find_policy(Path("furnished")).glob("encoders/*")
    options = {"overrides": {"encoders.rgb.weights": str(weights)}, "limit": 1, "runtime": HERE}
    onav.pack(demos, houses / "scenes", tmp_path / "data", config="furnished", **options)
    episodes = respelt(houses / "val", tmp_path / "e.json.gz", lambda *_: "fireplace")
    where = ("furnished", tmp_path / "data", episodes, houses / "scenes", tmp_path / "run")
    with pytest.raises(onav.OnavError, match=r"--insist(.|\n)*Routes cannot see it"):
        onav.run_dagger(*where, dry_run=True)
    assert onav.run_dagger(*where, dry_run=True, insist=True)["stages_left"]


def test_routes_must_list_the_segmenters_categories():
    card = load_policy(Path("furnished")).card
    whole_pipeline(card).transforms[0].check_for_training()
    swapped = {"class_path": "onav.Routes", "categories": ["bed", "chair"]}
    with pytest.raises(onav.OnavError, match="the segmenter's chair for bed"):
        whole_pipeline(card, [swapped]).transforms[0].check_for_training()

"""`onav reinforce`: its rounds, its datasets, and going on after an interruption."""

import json
import shutil
import signal

import numpy as np
import pytest

import onav
from onav.data.corpus import Corpus
from onav.data.rollouts import advantages_in, groups_among, rewards_of
from onav.formats.dataset import Dataset
from onav.formats.run import snapshots_of, step_reached
from onav.policies.saved import load_policy
from onav.spec.actions import Action
from tests.forked import fork_command
from tests.helpers import HERE, habitat_python, json_lines, losses, same_weights, wait_until
from tests.reruns.commands import results

LEFT_TURNS = "tests.rounds.rewards.Share"
SETTINGS = {
    "reinforce": {"episodes": 4, "rollouts": 3, "rounds": 2, "epochs": 1, "lanes": 3},
    "reinforce.reward": LEFT_TURNS,
    "batch_size": 4,
    "schedule.decay": "linear",
}


@pytest.fixture
def reinforce(novice, houses):
    def call(out, settings={}, init=novice, **options):  # noqa: B006
        options = {"overrides": SETTINGS | settings, "devices": 1, "runtime": HERE, **options}
        return onav.reinforce("tiny-gru", init, houses / "train", houses / "scenes", out, **options)

    return call


@pytest.fixture
def finished(once, reinforce):
    return once("reinforce", reinforce)


def rounds_of(run):
    return [Dataset(folder) for folder in sorted(run.glob("rounds/*/rendered"))]


def test_each_episode_is_played_several_ways_and_each_play_has_its_reward(finished):
    for dataset in rounds_of(finished):
        groups = groups_among(Corpus([dataset.folder]).demonstrations)
        assert [len(group) for group in groups] == [3] * 4
        for group in groups:
            assert len({(each.entry.scene, each.entry.episode_id) for each in group}) == 1
            plays = [dataset.read(each.entry)["actions"].tolist() for each in group]
            shares = [play.count(Action.TURN_LEFT) / len(play) for play in plays]
            assert rewards_of(group).tolist() == shares
        assert any(np.ptp(rewards_of(group)) for group in groups)
        tally = json.loads((dataset.folder.parent / "tally.json").read_text())
        assert tally["mean_reward"] == pytest.approx(np.mean(list(map(rewards_of, groups))))


def test_each_round_is_played_by_the_policy_before_it_and_trains_on_itself_alone(finished, novice):
    players = [novice, *snapshots_of(finished).values()][:2]
    jobs = [each.manifest.made_by["recorded_by"] for each in rounds_of(finished)]
    assert [job["policy"] for job in jobs] == [load_policy(each).fingerprint for each in players]
    seen = [line["demo_steps"] for line in json_lines(finished / "metrics.jsonl")]
    sizes = []
    for dataset in rounds_of(finished):
        advantages = advantages_in(groups_among(Corpus([dataset.folder]).demonstrations))
        sizes.append(sum(each.steps if advantages[each.key] else 1 for each in dataset.entries))
    assert [sum(seen[:3]), sum(seen[3:])] == sizes


def test_a_round_is_an_ordinary_dataset_and_the_run_serves_as_a_policy(finished, houses, tmp_path):
    first, _ = rounds_of(finished)
    onav.verify(first.folder)
    assert onav.inspect(first.folder)["episodes"] == 12
    onav.train("tiny-gru", first.folder, tmp_path / "run", init=finished, steps=1, devices=1)
    scenes = {entry.scene for each in rounds_of(finished) for entry in each.entries}
    assert scenes <= set(load_policy(finished).card.training.scenes)
    where = (houses / "val", houses / "scenes", tmp_path / "scores")
    assert onav.evaluate(finished, *where, limit=2, runtime=HERE)["episodes"] == 2


def test_a_reward_of_scores_is_their_weighted_sum(reinforce, tmp_path):
    reward = {"reinforce.reward": {"success": 5, "steps": -0.5}}
    reinforce(tmp_path, reward, only="collect")
    (dataset,) = rounds_of(tmp_path)
    expected = [5 * entry.success - 0.5 * entry.steps for entry in dataset.entries]
    assert [entry.outcome.reward for entry in dataset.entries] == expected


def test_stage_by_stage_in_parts_and_in_workers_it_ends_the_same(reinforce, finished, tmp_path):
    stages = ["collect 1", "train 1", "collect 2", "train 2"]
    assert reinforce(tmp_path, dry_run=True)["stages_left"] == stages
    assert not any(tmp_path.iterdir())
    for _ in range(2):
        for part in (1, 0):
            runtime = onav.Runtime(sim="builtin", workers=part, part=(part, 2))
            assert reinforce(tmp_path, only="collect", runtime=runtime)["policy"] is None
        result = reinforce(tmp_path, only="train")
    assert result["policy"] == tmp_path / "policy" and same_weights(tmp_path, finished)
    assert results(tmp_path / "rounds") == results(finished / "rounds")


def test_ranks_and_the_step_budget_only_partition_an_update(reinforce, finished, tmp_path):
    for stage in ("collect", "train"):
        reinforce(tmp_path, {"step_budget": 16}, only=stage, devices=2)
    assert losses(tmp_path) == pytest.approx(losses(finished)[:3], abs=1e-5)


@pytest.mark.parametrize("learn_from", ["advantage", "best"])
def test_killed_in_collection_and_again_in_training_it_ends_with_the_same_weights(
    learn_from, novice, houses, tmp_path
):
    def command(out, **variables):
        return fork_command(
            *("reinforce", "--config", "tiny-gru", "--init", novice, "--out", tmp_path / out),
            *("--episodes", houses / "train", "--scenes", houses / "scenes", "--rounds", 2),
            *("--sim", "builtin", "--workers", 0, "--devices", 1, "--batch_size", 1),
            *("--checkpoints.every_steps", 7, "--reinforce.learn_from", learn_from),
            *("--reinforce", "{episodes: 4, rollouts: 2, reward: tests.rounds.rewards.Fatal}"),
            *("--reinforce.epochs", 5 if learn_from == "advantage" else 10),
            **variables,
        )

    run, calm = tmp_path / "run", command("calm")
    killed = command("run", DIE_IN=str(run / "rounds" / "01"))
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert any(run.glob("rounds/01/content/*")) and not any(run.glob("rounds/01/*/manifest.json"))
    killed = command("run")
    wait_until(lambda: step_reached(run) > 40, killed)
    killed.kill()
    killed.communicate()
    assert 40 < step_reached(run) < 80
    for process in (command("run"), calm):
        _, err = process.communicate()
        assert process.returncode == 0, err
    assert same_weights(run, tmp_path / "calm")
    assert [line["step"] for line in json_lines(run / "metrics.jsonl")] == list(range(1, 81))


def test_a_damaged_round_is_played_again(reinforce, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    next(run.glob("rounds/01/rendered/shards/*")).write_bytes(b"")
    shutil.rmtree(run / "rounds" / "02")
    shutil.rmtree(run / "policy")
    reinforce(run)
    assert results(run / "rounds") == results(finished / "rounds") and same_weights(run, finished)


def test_without_decay_a_run_can_be_given_more_rounds(reinforce, tmp_path):
    for name, rounds in (("grown", 1), ("grown", 2), ("whole", 2)):
        reinforce(tmp_path / name, {"schedule.decay": "none", "reinforce.rounds": rounds})
    assert same_weights(tmp_path / "grown", tmp_path / "whole")


def test_a_recipes_settings_for_cloning_stand_aside_and_its_named_scenes_stay_out(
    novice, short, houses, tmp_path
):
    held, other, *_ = sorted({entry.scene for entry in Dataset(short).entries})
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "base: tiny-gru\npacking: {failed: leave-out}\nauxiliary: {categories: 1}\n"
        f"validation: {{scenes: ['{held}'], every_steps: 3}}\nschedule: {{steps: 999}}\n"
        f"subset: {{fraction: 0.5, seed: 1, without_scenes: ['{other}']}}\n"
    )
    where = (novice, houses / "train", houses / "scenes", tmp_path / "run")
    overrides = SETTINGS | {"reinforce.rounds": 1}
    onav.reinforce(recipe, *where, overrides=overrides, devices=1, runtime=HERE)
    assert step_reached(tmp_path / "run") == 3
    assert not {held, other} & {entry.scene for entry in rounds_of(tmp_path / "run")[0].entries}


def test_a_runs_own_config_continues_it_at_the_same_rate_and_in_the_same_scenes(
    reinforce, novice, short, houses, tmp_path
):
    held, other, *_ = sorted({entry.scene for entry in Dataset(short).entries})
    filters = {"validation.scenes": [held], "subset.without_scenes": [other]}
    reinforce(tmp_path / "first", filters | {"reinforce.rounds": 1})
    for name in ("first", "again"):
        where = (novice, houses / "train", houses / "scenes", tmp_path / name)
        onav.reinforce(tmp_path / "first" / "config.yaml", *where, devices=1, runtime=HERE)
    assert same_weights(tmp_path / "again", tmp_path / "first")
    assert not {held, other} & {entry.scene for entry in rounds_of(tmp_path / "again")[0].entries}


@pytest.mark.parametrize("how", [{"only": "train"}, {"allow_edits": True}, {"dry_run": True}])
def test_rollouts_of_other_settings_are_never_trained_on(how, reinforce, novice, tmp_path):
    reinforce(tmp_path, only="collect")
    for setting, value in {"reward": "spl", "temperature": 0.5, "episodes": 3}.items():
        with pytest.raises(onav.OnavError, match=f"(?s)collected with other settings.*{setting}"):
            reinforce(tmp_path, {f"reinforce.{setting}": value}, **how)
    with pytest.raises(onav.OnavError, match=r"(?s)collected with other settings.*policy"):
        reinforce(tmp_path, init=snapshots_of(novice)[2], **how)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reinforce.rollouts": 1}, "reinforce.rollouts"),
        ({"reinforce.rollouts": 5000}, "the limit is 1,024"),
        ({"reinforce.reward": "steps"}, "less is better"),
        ({"reinforce.reward": {"spl": 0}}, "is not 0"),
        ({"reinforce.reward": {"spl": "much"}}, "reinforce.reward"),
        ({"reinforce.reward": "onav.Expert"}, "must be a subclass of Reward"),
        ({"reinforce.learn_from": "best", "reinforce.clip": 0.1}, "clip has no effect"),
        ({"schedule.steps": 5}, "where reinforce.epochs takes its place"),
        ({"optimizer.learning_rate": 0.1}, "where reinforce.learning_rate takes its place"),
        ({"validation.scenes": 2}, "unless it names the scenes"),
        ({"backbone.frozen_steps": 7}, "has no effect on rollouts"),
        ({"augmentation.mirror": True}, "has no effect on advantages"),
        (
            {"transforms": [{"class_path": "onav.data.transforms.Mirror"}]},
            "has no effect on advantages",
        ),
        ({"dagger.rounds": 2}, "is an option of `onav dagger`"),
        ({"policy.width": 24}, "is not built like"),
    ],
)
def test_what_cannot_work_is_refused_before_any_episode(settings, message, reinforce, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        reinforce(tmp_path, settings)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("reward", "message"),
    [("slp", "no score slp. Did you mean spl"), ("tests.rounds.rewards.Silent", "gave None in")],
)
def test_a_reward_that_fails_is_named_and_can_be_mended(reward, message, reinforce, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        reinforce(tmp_path, {"reinforce.reward": reward})
    assert reinforce(tmp_path, only="collect")["stages_left"][0] == "train 1"


def test_rollouts_that_all_do_equally_well_are_not_passed_off_as_learning(reinforce, tmp_path):
    with pytest.raises(onav.OnavError, match="nothing to learn from"):
        reinforce(tmp_path, {"reinforce.reward": "tests.rounds.rewards.Constant"})
    assert not (tmp_path / "policy").exists()


def test_its_settings_are_no_options_of_other_commands(short, houses, tmp_path):
    overrides = {"reinforce.rounds": 2}
    with pytest.raises(onav.OnavError, match="option of `onav reinforce`"):
        onav.train("tiny-gru", short, tmp_path, overrides=overrides)
    with pytest.raises(onav.OnavError, match="option of `onav reinforce`"):
        where = (short, houses / "train", houses / "scenes", tmp_path)
        onav.run_dagger("tiny-gru", *where, overrides=overrides)


@pytest.mark.habitat
def test_it_plays_in_habitat(reinforce, tmp_path):
    runtime = onav.Runtime(habitat_python=habitat_python(), workers=1)
    reinforce(tmp_path, {"reinforce.reward": "soft_spl", "reinforce.rounds": 1}, runtime=runtime)
    assert rounds_of(tmp_path)[0].manifest.made_by["recorded_by"]["simulator"]["name"] == "habitat"
    assert json_lines(tmp_path / "metrics.jsonl")[0]["kl_divergence"] < 1e-9

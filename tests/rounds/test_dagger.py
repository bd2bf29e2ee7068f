"""`onav dagger`."""

import shutil
import signal
import sys
from itertools import accumulate

import pytest

import onav
from onav.data.plan import Plan, Quota, favouring_newest
from onav.formats.dataset import Dataset
from onav.formats.run import scoring_lock, snapshots_of, step_reached
from onav.policies.saved import load_policy
from onav.support.files import locked
from onav.training.scorer import Scorer
from tests.forked import fork_command
from tests.helpers import HERE, habitat_python, json_lines, same_weights, wait_until

SETTINGS = {
    "schedule": {"steps": 3, "decay": "linear"},
    "validation.scenes": 2,
    "dagger.episodes": 8,
    "dagger.rounds": 2,
}


@pytest.fixture
def dagger(short, houses):
    def call(out, settings={}, **options):  # noqa: B006
        options = {"overrides": SETTINGS | settings, "devices": 1, "runtime": HERE, **options}
        if "rounds" in options:
            del options["overrides"]["dagger.rounds"]
        return onav.run_dagger(
            "tiny-gru", short, houses / "train", houses / "scenes", out, **options
        )

    return call


@pytest.fixture
def finished(once, dagger):
    return once("dagger", dagger)


def rounds_of(run):
    return [Dataset(folder) for folder in sorted(run.glob("rounds/*/rendered"))]


def test_a_run_serves_as_a_policy_and_each_round_is_an_ordinary_dataset(finished, short, tmp_path):
    origin, rounds = load_policy(finished).card.training, rounds_of(finished)
    assert origin.step == 9 and origin.rounds == [each.manifest.fingerprint for each in rounds]
    assert [len(each.entries) for each in rounds] == [8, 8]
    for each in rounds:
        onav.verify(each.folder)
    onav.train("tiny-gru", [short, *(r.folder for r in rounds)], tmp_path, steps=1, devices=1)


def test_each_round_is_played_by_the_policy_before_it_on_new_episodes(finished):
    jobs = [each.manifest.made_by["recorded_by"] for each in rounds_of(finished)]
    snapshots = [load_policy(path).fingerprint for path in snapshots_of(finished).values()]
    assert [job["policy"] for job in jobs] == snapshots[:2]
    assert [job["expert_probability"] for job in jobs] == [0.75, 0.75**2]
    first, second = ({(e.scene, e.episode_id) for e in r.entries} for r in rounds_of(finished))
    assert not first & second and len({scene for scene, _ in first}) == 4


def test_one_schedule_spans_the_rounds(finished):
    lines = json_lines(finished / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 10))
    rates = [line["learning_rate"] for line in lines[2:]]
    assert rates == pytest.approx([2e-3 * left / 7 for left in range(7, 0, -1)])


def test_each_round_begins_an_epoch_and_so_trains_on_all_that_it_collected(dagger, short, tmp_path):
    settings = {"schedule": {"epochs": 1}, "validation.scenes": 0, "batch_size": 7}
    settings["dagger.newest_weight"] = 1
    dagger(tmp_path, settings | {"callbacks": [{"class_path": "tests.training.callbacks.Diary"}]})
    lines, seen = json_lines(tmp_path / "metrics.jsonl"), {}
    for entry in json_lines(tmp_path / "diary-0.jsonl"):
        seen.setdefault(entry["epoch"], []).append(lines[entry["step"] - 1]["demo_steps"])
        assert entry["batch"] == len(seen[entry["epoch"]]) - 1
    sizes = [sum(e.steps for e in each.entries) for each in (Dataset(short), *rounds_of(tmp_path))]
    assert {epoch: sum(steps) for epoch, steps in seen.items()} == dict(
        enumerate(accumulate(sizes))
    )


@pytest.mark.parametrize(
    ("of_data", "earlier", "draws"),
    [([Quota(30, 30)], 0, [20, 0, 20]), ([Quota(4, 15), Quota(26, 15)], 20, [11, 11, 16, 22])],
)
def test_the_newest_round_is_drawn_more_often_in_an_epoch_of_the_same_length(
    of_data, earlier, draws
):
    quotas = favouring_newest(of_data, earlier, newest=10, weight=3)
    assert [quota.draws for quota in quotas] == draws
    count = 30 + earlier + 10
    members = Plan([1] * count, 8, 0, quotas=quotas).members(0)
    assert len(members) == count and sum(each >= count - 10 for each in members) == draws[-1]


def test_held_out_scenes_are_never_collected_and_validate_every_round(finished, short):
    held = {entry.scene for entry in Dataset(short).entries}
    held -= set(load_policy(finished).card.training.scenes)
    assert len(held) == 2
    assert not held & {entry.scene for each in rounds_of(finished) for entry in each.entries}
    scores = [x["validation"] for x in json_lines(finished / "metrics.jsonl") if "validation" in x]
    assert len(scores) == 3 and len({(x["demonstrations"], x["steps"]) for x in scores}) == 1


def test_filters_and_held_out_demonstrations_are_kept_out_of_the_rounds(dagger, short, tmp_path):
    settings = {"validation": {"scenes": 0, "demonstrations": 5}, "dagger.episodes": None}
    dagger(tmp_path, settings | {"subset.without_goals": ["bed"]}, rounds=1)
    (collected,) = rounds_of(tmp_path)
    held = json_lines(tmp_path / "metrics.jsonl")[-1]["validation"]["demonstrations"]
    others = [entry for entry in Dataset(short).entries if entry.goal != "bed"]
    assert len(collected.entries) == len(others) - held < len(others) < 36
    assert "bed" not in {entry.goal for entry in collected.entries}


def test_stage_by_stage_and_in_parts_it_ends_the_same(dagger, finished, tmp_path):
    assert dagger(tmp_path, dry_run=True)["stages_left"][:2] == ["train 0", "collect 1"]
    assert not any(tmp_path.iterdir())
    for _ in range(2):
        for _ in range(2):  # The second finds nothing to train.
            result = dagger(tmp_path, only="train")
        assert result["policy"] is None and result["stages_left"][0].startswith("collect")
        with pytest.raises(onav.OnavError, match="finish the run"):
            load_policy(tmp_path)
        for part in ((1, 2), (0, 2)):
            runtime = onav.Runtime(sim="builtin", workers=0, part=part)
            dagger(tmp_path, only="collect", runtime=runtime)
    assert dagger(tmp_path, only="train")["policy"] == tmp_path / "policy"
    assert same_weights(tmp_path, finished)


def test_killed_in_collection_and_again_in_training_it_ends_with_the_same_weights(
    short, houses, tmp_path
):
    def command(out, **variables):
        return fork_command(
            *("dagger", "--config", "tiny-gru", "--data", short, "--out", tmp_path / out),
            *("--episodes", houses / "train", "--scenes", houses / "scenes", "--rounds", 2),
            *("--sim", "builtin", "--workers", 0, "--devices", 1, "--batch_size", 2),
            *("--schedule", "{steps: 30, decay: linear}", "--checkpoints.every_steps", 7),
            *("--dagger", "{episodes: 8, expert: tests.rounds.experts.Fatal}"),
            **variables,
        )

    run, calm = tmp_path / "run", command("calm")
    killed = command("run", DIE_IN=str(run / "rounds" / "01"))
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert any(run.glob("rounds/01/content/*")) and not any(run.glob("rounds/01/*/manifest.json"))
    killed = command("run")
    wait_until(lambda: step_reached(run) > 30, killed)
    killed.kill()
    killed.communicate()
    assert 30 < step_reached(run) < 60
    for process in (command("run"), calm):
        _, err = process.communicate()
        assert process.returncode == 0, err
    assert same_weights(run, tmp_path / "calm")
    assert [line["step"] for line in json_lines(run / "metrics.jsonl")] == list(range(1, 91))


def test_a_damaged_round_is_collected_again_and_a_lost_export_is_made(dagger, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    next(run.glob("rounds/01/rendered/shards/*")).write_bytes(b"")
    shutil.rmtree(run / "rounds" / "02")
    shutil.rmtree(run / "policy")
    dagger(run)
    onav.verify(run / "rounds" / "01" / "rendered")
    assert same_weights(run, finished)


def test_without_decay_a_run_can_be_given_more_rounds(dagger, tmp_path):
    constant = {"schedule": {"steps": 2, "decay": "none"}}
    for name, rounds in (("grown", 1), ("grown", 2), ("whole", 2)):
        dagger(tmp_path / name, constant, rounds=rounds)
    assert same_weights(tmp_path / "grown", tmp_path / "whole")
    with pytest.raises(onav.OnavError, match="already past round 1"):
        dagger(tmp_path / "grown", constant, rounds=1)


def test_a_first_collection_that_fails_is_mended_without_training_again(dagger, finished, tmp_path):
    with pytest.raises(onav.OnavError, match="left"):
        dagger(tmp_path, {"dagger.expert": "tests.rounds.experts.Mumbling", "dagger.lanes": 2})
    assert dagger(tmp_path, dry_run=True)["stages_left"][0] == "collect 1"
    with pytest.raises(onav.OnavError, match="all_rounds.steps: 9 in the checkpoint, 12 now"):
        dagger(tmp_path, rounds=3)
    dagger(tmp_path)
    assert same_weights(tmp_path, finished)


def test_a_first_round_of_another_expert_is_never_trained_on(dagger, tmp_path):
    for stage in ("train", "collect"):
        dagger(tmp_path, only=stage)
    with pytest.raises(onav.OnavError, match="frontier.* there, .*shortest-path.* now"):
        dagger(tmp_path, {"dagger.expert": "shortest-path"}, only="train")


def test_a_run_goes_on_after_an_edit_only_when_asked_to(dagger, tmp_path, monkeypatch):
    module, run = tmp_path / "edited_policy.py", tmp_path / "run"
    module.write_text("import onav.policies\nclass Mine(onav.policies.GRU): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"policy.class_path": "edited_policy.Mine", "policy.width": 16}
    for stage in ("train", "collect"):
        dagger(run, settings, only=stage)
    module.write_text(module.read_text() + "UNUSED = 1\n")
    monkeypatch.delitem(sys.modules, "edited_policy")
    with pytest.raises(onav.OnavError, match="edited_policy changed .* with --allow_edits"):
        dagger(run, settings)
    assert dagger(run, settings, allow_edits=True)["policy"] == run / "policy"


def test_one_scorer_serves_the_rounds(dagger, houses, tmp_path, monkeypatch):
    starts = []
    monkeypatch.setattr(Scorer, "_start", lambda _: starts.append(step_reached(tmp_path)))
    scoring = {"episodes": str(houses / "val"), "scenes": str(houses / "scenes")}
    with locked(scoring_lock(tmp_path / "scores")):
        dagger(tmp_path, {"scoring": scoring})
    assert starts == [9]


@pytest.mark.parametrize("step", [4, 6], ids=["within a round", "at its end"])
def test_a_callback_that_stops_training_ends_the_rounds(step, dagger, tmp_path):
    stopper = {"class_path": "tests.training.callbacks.StopAt", "step": step}
    for _ in range(2):
        assert dagger(tmp_path, {"callbacks": [stopper]})["policy"] == tmp_path / "policy"
    assert load_policy(tmp_path).card.training.step == step and len(rounds_of(tmp_path)) == 1


def test_seeds_share_a_row_of_the_report(dagger, finished, houses, tmp_path):
    dagger(tmp_path / "other", {"seed": 1})
    for name, run in (("s0", finished), ("s1", tmp_path / "other")):
        onav.evaluate(
            run, houses / "val", houses / "scenes", tmp_path / name, limit=2, runtime=HERE
        )
    assert "s*" in onav.report([tmp_path / "s0", tmp_path / "s1"])


def test_a_policy_with_a_backbone_collects_frames(frames, houses, tmp_path):
    brief = {"rounds": 1, "episodes": 2, "expert_probability": 1, "lanes": 1}
    overrides = {"schedule.steps": 1, "batch_size": 1, "dagger": brief}
    where = (houses / "train", houses / "scenes", tmp_path / "run")
    onav.run_dagger("tiny-finetune", frames, *where, overrides=overrides, devices=1, runtime=HERE)
    (collected,) = rounds_of(tmp_path / "run")
    assert collected.manifest.inputs == Dataset(frames).manifest.inputs


def test_what_cannot_work_is_refused_before_any_training(dagger, short, houses, tmp_path):
    scenes = sorted({entry.scene for entry in Dataset(short).entries})
    one_house = next(houses.glob(f"train/content/*{scenes[0]}*"))
    with pytest.raises(onav.OnavError, match="leave no episode"):
        overrides = {"validation.scenes": scenes[:1]}
        onav.run_dagger(
            "tiny-gru", short, one_house, houses / "scenes", tmp_path, overrides=overrides
        )
    for settings, options, message in (
        ({"dagger.expert": "nobody.Here"}, {}, "Cannot import"),
        ({}, {"runtime": onav.Runtime(habitat_python="/no/python")}, "/no/python"),
        ({}, {"runtime": onav.Runtime(part=(0, 2))}, "needs --only collect"),
        ({}, {"rounds": 0}, "at least 1"),
    ):
        with pytest.raises(onav.OnavError, match=message):
            dagger(tmp_path, settings, **options)
    with pytest.raises(onav.OnavError, match="option of `onav dagger`"):
        onav.train("tiny-gru", short, tmp_path, overrides={"dagger.rounds": 2})
    assert not any(tmp_path.iterdir())


@pytest.mark.habitat
def test_it_collects_in_habitat(dagger, tmp_path):
    runtime = onav.Runtime(habitat_python=habitat_python(), workers=1)
    (tally,) = dagger(tmp_path, {"dagger.expert": "shortest-path"}, rounds=1, runtime=runtime)[
        "rounds"
    ]
    assert tally["demonstrations"] == 8 and 0 < tally["corrected_steps"] < tally["steps"]
    assert rounds_of(tmp_path)[0].manifest.made_by["recorded_by"]["simulator"]["name"] == "habitat"


def test_greedy_collection_switches_off_a_temperature_that_its_recipe_has(short, houses, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("base: tiny-gru\ndagger: {rounds: 1, episodes: 1, temperature: 0.5}")
    overrides = {"dagger.greedy": True, "schedule.steps": 1}
    where = (short, houses / "train", houses / "scenes", tmp_path / "run")
    assert onav.run_dagger(recipe, *where, overrides=overrides, devices=1, runtime=HERE)["policy"]

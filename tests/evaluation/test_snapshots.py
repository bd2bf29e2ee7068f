"""Scoring a run's snapshots, afterwards and while it trains, and several policies at once."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import onav
from onav.evaluation import snapshots
from onav.formats.run import scores_in
from onav.policies.saved import load_policy
from tests.forked import fork_command
from tests.helpers import (
    HERE,
    habitat_python,
    has_ended,
    json_lines,
    same_weights,
    steps_logged,
    wait_until,
)

ACTING = {"limit": 12, "sample": True, "runtime": HERE}


@pytest.fixture(scope="session")
def lenient(once, houses, demos):
    """A dataset under whose protocol any STOP near the goal succeeds, so that scores differ."""

    def make(folder):
        folder.mkdir()
        (folder / "p.yaml").write_text("base: hm3d-small\nmax_steps: 12\nsuccess_distance: 6\n")
        small = {"width": 16, "height": 12}
        overrides = {"encoders": {"rgb": small, "depth": small}, "packing.overlong": "cut"}
        options = {"protocol": folder / "p.yaml", "overrides": overrides, "runtime": HERE}
        onav.pack(demos, houses / "scenes", folder / "shards", **options)

    return once("lenient", make) / "shards"


@pytest.fixture
def scored(once, lenient, houses, tmp_path):
    """A copy of a run with snapshots at 2, 4 and 6, a final policy at 7, and their scores."""

    def make(run):
        overrides = {"checkpoints.snapshot_every_steps": 2}
        onav.train("tiny-gru", lenient, run, overrides=overrides, steps=7, devices=1)
        onav.evaluate_snapshots(run, houses / "val", houses / "scenes", run / "scores", **ACTING)

    return shutil.copytree(once("scored", make), tmp_path / "run")


@pytest.fixture
def score(houses):
    def call(run, out=None, **options):
        where = (houses / "val", houses / "scenes", out or run / "scores")
        return onav.evaluate_snapshots(run, *where, **ACTING | options)

    return call


def policy_at(run, step):
    return run / ("policy" if step == 7 else f"snapshots/step-{step:08d}")


def test_each_snapshot_has_an_ordinary_evaluation(scored, houses, tmp_path):
    lines = json_lines(scored / "scores" / "scores.jsonl")
    assert [line["step"] for line in lines] == [2, 4, 6, 7]
    where = (houses / "val", houses / "scenes", tmp_path / "alone")
    alone = onav.evaluate(policy_at(scored, 4), *where, **ACTING)
    assert (lines[1]["success"], lines[1]["spl"]) == (alone["success"], alone["spl"])
    assert json_lines(tmp_path / "alone" / "episodes.jsonl") == json_lines(
        scored / "scores" / "step-00000004" / "episodes.jsonl"
    )


@pytest.mark.parametrize("metric", ["success", "spl"])
def test_the_best_is_chosen_by_the_score_that_is_asked_for(metric, scored, score, monkeypatch):
    # Scores in which the two disagree, in place of playing.
    for step, success, spl in ((2, 0.5, 0.4), (4, 0.9, 0.3), (6, 0.9, 0.2), (7, 0.1, 0.1)):
        path = scored / "scores" / f"step-{step:08d}" / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"success": success, "spl": spl}))
    monkeypatch.setattr(snapshots, "evaluate", lambda *_, **__: {"success": 0})
    winner = {"success": 4, "spl": 2}[metric]
    assert [line["step"] for line in score(scored, best_by=metric) if line["best"]] == [winner]
    assert same_weights(scored / "scores" / "best", policy_at(scored, winner))
    assert load_policy(scored / "scores" / "best").card.training.chosen.by == metric


def test_a_policy_is_flagged_on_the_episodes_that_it_was_chosen_on(
    scored, houses, tmp_path, caplog
):
    (winner,) = (line.step for line in scores_in(scored / "scores") if line.best)
    loser = next(step for step in (2, 4) if step != winner)
    moved = shutil.copytree(scored / "scores" / "best", tmp_path / "elsewhere")
    for number, (policy, split, is_flagged) in enumerate(
        [
            (moved, "val", True),
            (policy_at(scored, winner), "val", True),
            (policy_at(scored, loser), "val", False),
            (moved, "train", False),
        ]
    ):
        caplog.clear()
        out = tmp_path / f"eval{number}"
        onav.evaluate(policy, houses / split, houses / "scenes", out, **ACTING | {"limit": 14})
        assert ("snapshots on 12 of these 14 episodes" in caplog.text) == is_flagged
        assert ("chosen on 12 of these" in onav.report(out)) == is_flagged
    table = onav.report(sorted(scored.glob("scores/step-*")))
    scores = table.partition("Differences in points")[0]
    (flagged,) = (line for line in scores.splitlines() if "chosen on" in line)
    assert flagged.startswith(f"step-{winner:08d}")


def test_the_scores_reach_the_pages_curves(scored, houses, tmp_path):
    out, lines = tmp_path / "test", scores_in(scored / "scores")
    onav.evaluate(scored / "scores" / "best", houses / "train", houses / "scenes", out, **ACTING)
    curves = json.loads((out / "training_curve.json").read_text())
    assert curves["success"] == [[line.step, line.success] for line in lines]
    assert curves["spl"] == [[line.step, line.spl] for line in lines] and curves["training"]
    for evaluations in ([out], sorted(scored.glob("scores/step-*"))):
        onav.report(evaluations, tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert "Loss and success by" in page and page.count('-success"') == 1


def test_a_snapshot_that_was_trained_again_is_scored_again_and_nothing_is_lost(scored, score):
    before = (scored / "scores" / "step-00000004" / "summary.json").read_bytes()
    saved = load_policy(policy_at(scored, 4))
    next(iter(saved.weights.values())).add_(0.01)
    saved.save(policy_at(scored, 4))
    assert score(scored)[1]["policy"] == saved.fingerprint
    (aside,) = scored.glob("scores/superseded/*/summary.json")
    assert aside.read_bytes() == before


def test_deleting_the_best_snapshot_loses_neither_its_score_nor_its_weights(
    scored, score, monkeypatch
):
    for step, success in ((2, 0.5), (4, 0.9), (6, 0.2), (7, 0.1)):
        path = scored / "scores" / f"step-{step:08d}" / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"success": success}))
    monkeypatch.setattr(snapshots, "evaluate", lambda *_, **__: {"success": 0})
    before, winner = score(scored), load_policy(policy_at(scored, 4)).fingerprint
    for step in (2, 4):
        shutil.rmtree(policy_at(scored, step))
        path = scored / "scores" / f"step-{step:08d}" / "job.json"
        job = json.loads(path.read_text())
        del job["heuristics"]["agent_options"]  # It was scored before there were any.
        path.write_text(json.dumps(job))
    assert score(scored) == before
    assert load_policy(scored / "scores" / "best").fingerprint == winner


def test_another_runs_scores_are_not_mixed_in(scored, score, lenient, tmp_path):
    onav.train("tiny-gru", lenient, tmp_path / "other", overrides={"seed": 1}, steps=2, devices=1)
    with pytest.raises(onav.OnavError, match="made with other settings"):
        score(tmp_path / "other", scored / "scores")
    with pytest.raises(onav.OnavError, match="has no snapshots"):
        score(tmp_path / "nothing")


def test_parts_give_the_same_scores(scored, score, tmp_path):
    for part in ((0, 2), (1, 2)):
        runtime = onav.Runtime(sim="builtin", workers=0, part=part)
        score(scored, tmp_path / "parts", runtime=runtime)
    assert scores_in(tmp_path / "parts") == scores_in(scored / "scores")


def test_a_follower_gives_up_on_a_run_that_has_died(scored, score):
    for name in ("policy", "scores"):
        shutil.rmtree(scored / name)
    with pytest.raises(onav.OnavError, match="unfinished, and has not been training for 0.1 s"):
        score(scored, follow=True, patience=0.1)
    assert [line.step for line in scores_in(scored / "scores")] == [2, 4, 6]


def test_a_snapshot_that_appears_during_scoring_is_scored_too(scored, score, monkeypatch, tmp_path):
    late, evaluate = policy_at(scored, 6).rename(tmp_path / "late"), snapshots.evaluate

    def slowly(*arguments, **options):
        with suppress(FileNotFoundError):
            late.rename(policy_at(scored, 6))
        return evaluate(*arguments, **options)

    monkeypatch.setattr(snapshots, "evaluate", slowly)
    lines = score(scored, tmp_path / "scores", follow=True, patience=0, limit=1)
    assert [line["step"] for line in lines] == [2, 4, 6, 7]


def test_several_policies_get_a_folder_each_and_one_table(scored, houses, cli, tmp_path):
    policies = [policy_at(scored, 2), scored / "policy", "random"]
    where = ["--episodes", houses / "val", "--scenes", houses / "scenes", "--out", tmp_path / "all"]
    where += ["--sim", "builtin", "--workers", 0, "--limit", 2]
    status, out, err = cli("eval", "--policy", *policies, *where)
    names = ["policy", "random", "snapshots-step-00000002"]
    assert status == 0 and sorted(path.name for path in tmp_path.glob("all/*")) == names
    assert all(name in out for name in names) and "2 of these policies are from" in err
    assert "twice" in cli("eval", "--policy", "random", "random", *where)[2]
    assert "goes with --snapshots" in cli("eval", "--policy", "random", "--follow", *where)[2]


def scoring(houses, **changes):
    where = {"episodes": str(houses / "val"), "scenes": str(houses / "scenes")}
    return where | {"sim": "builtin", "workers": 0, "limit": 3} | changes


def train(data, run, scoring, steps):
    return fork_command(
        *("train", "--config", "tiny-gru", "--data", data, "--out", run, "--devices", 1),
        *("--steps", steps, "--checkpoints.snapshot_every_steps", 20),
        *("--scoring", json.dumps(scoring)),
    )


def scorer_of(training):
    found = []

    def look():
        with suppress(psutil.Error):  # Libraries start short-lived children too.
            children = psutil.Process(training.pid).children()
            found.extend(child for child in children if "--snapshots" in child.cmdline())
        return found

    wait_until(look, training)
    return found[0]


def test_training_never_waits_for_its_scorer_which_then_finishes(lenient, houses, tmp_path):
    training = train(lenient, tmp_path, scoring(houses), 50)
    scorer = scorer_of(training)
    assert scorer.environ().get("PYTHONPATH") == psutil.Process(training.pid).environ().get(
        "PYTHONPATH"
    )
    scorer.suspend()
    try:
        _, err = training.communicate(timeout=300)
    finally:
        scorer.resume()
    assert training.returncode == 0 and f"The scorer, process {scorer.pid}, goes on" in err
    wait_until(lambda: has_ended(scorer))
    assert [line.step for line in scores_in(tmp_path / "scores")] == [20, 40, 50]
    assert {line.episodes for line in scores_in(tmp_path / "scores")} == {3}


def test_a_scorer_that_is_killed_is_named_and_replaced_and_changes_no_weight(
    lenient, houses, tmp_path
):
    run = tmp_path / "run"
    training = train(lenient, run, scoring(houses), 10**6)
    with ThreadPoolExecutor() as reading:
        output = reading.submit(training.communicate)
        try:
            killed = scorer_of(training)
            killed.kill()
            wait_until(lambda: not killed.is_running())
            second = scorer_of(training)
            wait_until(lambda: scores_in(run / "scores"))
        finally:
            training.terminate()
    assert training.returncode == 143
    assert "warning: The scorer ended with status -9" in output.result()[1]
    assert output.result()[1].count("The scorer ended") == 1
    wait_until(lambda: has_ended(second))
    onav.train("tiny-gru", lenient, tmp_path / "calm", steps=20, devices=1)
    assert same_weights(policy_at(run, 20), tmp_path / "calm")


def test_a_scorer_that_cannot_work_says_why_and_training_goes_on(lenient, houses, tmp_path):
    training = train(lenient, tmp_path, scoring(houses, sim="habitat", habitat_python="/no"), 10**6)
    try:
        wait_until(lambda: "onav eval --snapshots" in training.output()[1], training)
        warning, command, *_ = training.output()[1].partition("warning: The scorer")[2].splitlines()
        reached = steps_logged(tmp_path)
        wait_until(lambda: steps_logged(tmp_path) > reached + 2, training)
    finally:
        training.terminate()
        training.communicate()
    assert "status 1 (error: " in warning and "/no" in warning and "Training goes on" in warning
    assert command.strip().startswith("onav eval --snapshots") and training.returncode == 143


@pytest.mark.habitat
def test_the_scorer_works_in_habitat(lenient, houses, tmp_path):
    settings = scoring(houses, sim="habitat", habitat_python=str(habitat_python()), workers=1)
    training = train(lenient, tmp_path, settings, 20)
    scorer = scorer_of(training)
    training.communicate()
    wait_until(lambda: has_ended(scorer))
    assert [line.step for line in scores_in(tmp_path / "scores")] == [20]

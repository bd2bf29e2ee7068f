"""Reports never mislead."""

import csv
import json
import re
import shutil

import pytest

import onav
from tests.helpers import FLAT_DEMOS, FLAT_EPISODES, HERE, SCENES, json_lines, read_gz, write_gz

SHORT = "base: hm3d-small\nmax_steps: 6\n"


@pytest.fixture
def evaluate(tmp_path):
    def call(name, policy, protocol=SHORT, episodes=FLAT_EPISODES, scenes=SCENES, **options):
        (tmp_path / "protocol.yaml").write_text(protocol)
        options = {"protocol": tmp_path / "protocol.yaml", "limit": 2, "runtime": HERE} | options
        onav.evaluate(policy, episodes, scenes, tmp_path / name, **options)
        return tmp_path / name

    return call


def rows_of(*folders):
    onav.report(folders, path := folders[0].parent / "table.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def seeds_of(*folders):
    return [int(row["seeds"]) for row in rows_of(*folders)]


def test_runs_are_pooled_if_their_seeds_differ_and_nothing_else(evaluate, packed, tmp_path):
    def best(name, steps=2, **overrides):
        overrides |= {"validation": {"demonstrations": 1, "every_steps": 1}}
        run = tmp_path / "runs" / name
        onav.train("tiny-gru", packed, run, overrides=overrides, steps=steps, devices=1)
        return evaluate(name, run / "best")

    first = best("first")
    assert seeds_of(first, best("other seed", seed=1)) == [2]
    assert seeds_of(first, best("stopped sooner", steps=1)) == [1, 1]
    assert seeds_of(first, best("sooner with another seed", steps=1, seed=1)) == [1, 1]
    assert seeds_of(first, best("other batch", seed=1, batch_size=3)) == [1, 1]


def test_each_seed_may_start_from_a_policy_of_its_own(evaluate, packed, tmp_path):
    def tuned(name, seed, **of_init):
        start = tmp_path / "starts" / name
        onav.train("tiny-gru", packed, start, overrides={"seed": seed} | of_init, steps=1)
        run = tmp_path / "runs" / name
        onav.train("tiny-gru", packed, run, init=start, overrides={"seed": seed}, steps=1)
        return evaluate(name, run)

    first = tuned("first", 0)
    assert seeds_of(first, tuned("other seed", 1)) == [2]
    assert seeds_of(first, tuned("other start", 1, batch_size=3)) == [1, 1]


def test_a_seed_that_changes_nothing_is_no_second_seed(evaluate, run, caplog):
    assert seeds_of(*(evaluate(f"greedy{seed}", run, seed=seed) for seed in (0, 1))) == [1]
    assert "counted once" in caplog.text
    assert seeds_of(*(evaluate(f"random{seed}", "random", seed=seed) for seed in (0, 1))) == [2]


def test_results_that_differ_are_never_dropped_as_repeats(evaluate, tmp_path):
    first = evaluate("first", "shortest-path")
    other = shutil.copytree(first, tmp_path / "other")
    results = json_lines(other / "episodes.jsonl")
    results[0]["soft_spl"] /= 2
    (other / "episodes.jsonl").write_text("".join(json.dumps(line) + "\n" for line in results))
    assert seeds_of(first, other) == [1, 1]


def test_rows_show_the_settings_in_which_their_protocols_differ(evaluate):
    narrow = evaluate("narrow", "shortest-path", SHORT + "camera: {hfov_degrees: 60}")
    settings = [row["setting"] for row in rows_of(evaluate("wide", "shortest-path"), narrow)]
    assert "hfov_degrees 79" in settings[0] and "hfov_degrees 60" in settings[1]
    assert "max_steps" not in settings[0]


@pytest.mark.parametrize("ending", ["html", "md", "tex", "csv"])
def test_scores_on_training_scenes_are_marked(ending, evaluate, run, houses, tmp_path):
    out = tmp_path / f"report.{ending}"
    for split, is_marked in (("train", True), ("val", False)):
        folder = evaluate(split, run, episodes=houses / split, scenes=houses / "scenes", limit=12)
        for text in (onav.report(folder, out), out.read_text()):
            assert ("scored on training scenes" in text) == is_marked


def test_validation_loss_is_one_number_everywhere(evaluate, packed, tmp_path, cli):
    run = tmp_path / "run"
    _, _, err = cli(
        "train", "--config", "tiny-gru", "--data", packed, "--out", run, "--steps", 3,
        "--devices", 1, "--validation.scenes", 1, "--validation.every_steps", 1,
        "--auxiliary.map", 5,
    )  # fmt: skip
    printed = [float(loss) for loss in re.findall(r"Validation at step \d: loss ([\d.]+)", err)]
    curves = json.loads((evaluate("eval", run) / "training_curve.json").read_text())
    drawn = [loss for _, loss in curves["validation"]]
    assert len(drawn) == 3 and drawn == pytest.approx(printed, abs=1e-3)
    best = json.loads((run / "best" / "config.json").read_text())["training"]["step"]
    assert best == 1 + drawn.index(min(drawn))


def test_scenes_that_share_a_file_name_stay_distinct(evaluate, tmp_path):
    content = read_gz(FLAT_EPISODES)
    for folder, episode in zip("ab", content["episodes"], strict=False):
        shutil.copytree(SCENES / "houses/val/00000-flat", tmp_path / "scenes" / folder)
        episode.update(scene_id=f"{folder}/flat.basis.glb", scene_dataset_config=None)
    episodes = write_gz(tmp_path / "two.json.gz", content)
    out = evaluate("out", "random", episodes=episodes, scenes=tmp_path / "scenes")
    assert len(json.loads((out / "summary.json").read_text())["by_scene"]) == 2
    assert len(json.loads((out / "paths.json").read_text())["plans"]) == 2


def test_duplicates_are_named_and_spellings_of_a_goal_are_one_category(tmp_path, cli):
    content = read_gz(FLAT_DEMOS)
    first = content["episodes"][0]
    goal = first["object_category"]
    goals = content["goals_by_category"][f"flat.basis.glb_{goal}"]
    content["episodes"] += [
        first | {"episode_id": "copy"},
        first | {"object_category": goal.upper(), "goals": goals},
    ]
    demos = write_gz(tmp_path / "demos.json.gz", content)
    options = ["--scenes", SCENES, "--sim", "builtin", "--out", tmp_path / "out"]
    status, _, err = cli("pack", "--demos", demos, *options)
    assert status == 0 and re.search(r"1 duplicate .*episodes\[5\] repeats .*episodes\[0\]", err)
    categories = json.loads((tmp_path / "out" / "manifest.json").read_text())["categories"]
    assert goal in categories and goal.upper() not in categories
    summary = onav.evaluate("replay", demos, SCENES, tmp_path / "scores", runtime=HERE)
    assert len(summary["by_goal"]) == len({name.lower() for name in summary["by_goal"]})


def test_names_from_files_stay_text_in_the_terminal(tmp_path, cli):
    name, content = "bed\x1b[31m\nepisodes: 999", read_gz(FLAT_DEMOS)
    first = content["episodes"][0]
    goals = content["goals_by_category"][f"flat.basis.glb_{first['object_category']}"]
    content["episodes"] = [first | {"object_category": name, "goals": goals, "episode_id": name}]
    sound = write_gz(tmp_path / "sound.json.gz", content)
    content["episodes"][0]["scene_id"] = name
    faulty = write_gz(tmp_path / "faulty.json.gz", content)
    played = ["--scenes", SCENES, "--sim", "builtin", "--workers", 0, "--out"]
    for command in (
        ["inspect", sound],
        ["pack", "--demos", sound, *played, tmp_path / "shards"],
        ["inspect", tmp_path / "shards"],
        ["eval", "--policy", "replay", "--episodes", sound, *played, tmp_path / name],
        ["eval", "--policy", "replay", "--episodes", faulty, *played, tmp_path / "other"],
    ):
        shown = "".join(cli(*command)[1:])
        assert "\x1b" not in shown and "\nepisodes: 999" not in shown
        assert command[0] == "pack" or r"bed\x1b[31m\nepisodes: 999" in shown

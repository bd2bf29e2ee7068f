"""How episodes ended, what they saw and what they stopped at, and the confusion matrix."""

import json
import shutil

import numpy as np
import pytest

import onav
from onav.evaluation.failures import results_in
from onav.evaluation.wrong_stops import is_object
from onav.formats.dataset import Dataset
from onav.spec.actions import Action
from tests.helpers import DATA, FLAT_EPISODES, SCENES, json_lines, read_gz, write_gz

BOTH = ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)]
# The first episode starts 3.5 m from the bed's view points, facing it, with nothing in between.
NEARLY_TO_THE_BED = [1] * 12


def play(folder, actions, goals=("bed",), rules="", sim="builtin", scenes=SCENES, repeat=False):
    """Take the same actions from one start for each goal, and return the summary and results."""
    content = read_gz(FLAT_EPISODES)
    first = content["episodes"][0]
    content["episodes"] = [
        first | {"episode_id": str(number), "object_category": goal}
        for number, goal in enumerate(goals)
    ]
    episodes = write_gz(folder / "episodes.json.gz", content)
    (folder / "rules.yaml").write_text(rules or "base: hm3d-small")
    summary = onav.evaluate(
        "tests.agents_for_tests.Playback",
        episodes,
        scenes,
        folder / "eval",
        protocol=folder / "rules.yaml",
        agent_options={"actions": actions, "repeat": repeat},
        runtime=onav.Runtime(sim=sim, workers=0),
    )
    return summary, json_lines(folder / "eval" / "episodes.jsonl")


@pytest.mark.parametrize("sim", BOTH)
def test_a_wrong_stop_is_told_apart_from_what_was_seen_and_names_its_object(sim, tmp_path):
    summary, (bed, sofa, _) = play(tmp_path, NEARLY_TO_THE_BED, ("bed", "sofa", "sofa"), sim=sim)
    assert (bed["ending"], bed["sight"]) == ("wrong stop", "saw it and stayed")
    assert (sofa["ending"], sofa["sight"]) == ("wrong stop", "never saw the goal")
    assert sofa["stopped_at"] == bed["stopped_at"] | {"kind": "other object"}
    assert bed["stopped_at"]["distance"] == pytest.approx(1 + bed["distance_to_goal"], abs=0.25)
    assert summary["endings"] == {"wrong stop": 3}
    assert summary["sight_by_ending"]["wrong stop"]["never saw the goal"] == 2
    assert summary["wrong_stops"] == [
        {"goal": "sofa", "kind": "other object", "label": "bed", "episodes": 2},
        {"goal": "bed", "kind": "goal", "label": None, "episodes": 1},
    ]


@pytest.mark.parametrize(
    ("actions", "rules", "ending", "kind"),
    [
        ([1] * 2, "base: hm3d-small", "wrong stop", "nothing"),
        ([*NEARLY_TO_THE_BED, 5], "base: hm3d-small", "wrong stop", "goal"),
        (NEARLY_TO_THE_BED, "base: hm3d-small-velocity", "wrong stop", "goal"),
        ([1] * 20, "base: hm3d-small\nforced_stop: {after_steps: 12}", "forced stop", None),
        ([2] * 60, "base: hm3d-small\nforced_stop: {after_steps: 55}", "stuck", None),
        ([1] * 20, "base: hm3d-small\nmax_steps: 12", "out of steps", None),
        ([1] * 16, "base: hm3d-small", "success", None),
    ],
)
def test_only_a_stop_that_the_agent_chose_is_a_wrong_one(actions, rules, ending, kind, tmp_path):
    _, (result,) = play(tmp_path, actions, rules=rules)
    assert (result["ending"], (result["stopped_at"] or {}).get("kind")) == (ending, kind)


def test_a_synonym_of_the_goal_is_its_category_and_no_annotations_leave_it_unknown(tmp_path):
    scenes = shutil.copytree(SCENES, tmp_path / "scenes")
    (table,) = scenes.rglob("flat*.semantic.txt")
    table.write_text(table.read_text().replace('"bed"', '"Couch /w clutter"'))
    _, (result,) = play(tmp_path / "a", NEARLY_TO_THE_BED, ["sofa"], scenes=scenes)
    assert result["stopped_at"].items() >= {"kind": "same category", "label": "couch"}.items()
    table.unlink()
    _, (result,) = play(tmp_path / "b", NEARLY_TO_THE_BED, ["sofa"], scenes=scenes)
    assert (result["ending"], result["sight"], result["stopped_at"]) == ("wrong stop", None, None)


def test_the_building_is_no_object():
    building = ["wall", "Kitchen Wall", "wall panel", "floor /outside", "walls", "bath mat", ""]
    things = ["wall lamp", "floor lamp", "ceiling_lamp", "door frame", "picture", "glass", "tv"]
    assert list(filter(is_object, [*building, "unknown", *things])) == things


def test_eval_prints_the_failures_and_film_chooses_among_them(tmp_path, cli):
    play(tmp_path, NEARLY_TO_THE_BED, ("bed", "sofa", "sofa"))
    where = ("--episodes", tmp_path / "episodes.json.gz", "--scenes", SCENES, "--workers=0")
    agent = ("--policy", "tests.agents_for_tests.Playback", "--protocol", tmp_path / "rules.yaml")
    options = f"--agent_options={{actions: {NEARLY_TO_THE_BED}, repeat: false}}"
    _, out, _ = cli("eval", *where, *agent, options, "--sim=builtin", "--out", tmp_path / "eval")
    assert "wrong stop 3 2 0 1" in " ".join(out.split())
    assert "sought sofa, stopped at bed: 2\n" in out
    assert "sought bed, stopped at the goal, but too far: 1\n" in out

    def filmed(*choice):
        status, out, said = cli("film", tmp_path / "eval", *where, "--height=240", *choice)
        return said if status else [int(line.split("-")[-2]) for line in out.splitlines()]

    assert filmed("--outcome", "wrong stop") == [0, 1, 2]
    assert filmed("--outcome", "never saw the goal") == filmed("--stopped_at", "bed") == [1, 2]
    assert filmed("--outcome", "stopped too far") == filmed("--goal", "bed") == [0]
    assert "Did you mean bed?" in filmed("--stopped_at", "bad")


@pytest.mark.parametrize("max_steps", [13, 12])
def test_an_earlier_releases_cause_gives_the_ending_and_the_sight(max_steps, tmp_path):
    rules = f"base: hm3d-small\nmax_steps: {max_steps}"
    _, results = play(tmp_path, NEARLY_TO_THE_BED, ("bed", "sofa"), rules)
    later = ("ending", "sight", "stopped_at")
    lines = [{name: each[name] for name in each if name not in later} for each in results]
    (tmp_path / "eval" / "episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    worked_out = [(each.ending, each.sight) for each in results_in(tmp_path / "eval")]
    assert worked_out == [(each["ending"], each["sight"]) for each in results]


def test_the_page_of_release_1_shows_endings(tmp_path):
    onav.report(DATA / "release_1" / "finished" / "eval", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "What the failures saw" in page and '"ending":null' not in page


def test_validation_gives_a_confusion_matrix(run, packed, cli):
    scores = onav.validate(run, packed)
    confusion = scores["confusion"]
    labelled = np.sum([entry.label_counts for entry in Dataset(packed).entries], axis=0)
    assert {name: sum(row.values()) for name, row in confusion.items()} == {
        action.name: labelled[action] for action in Action if labelled[action]
    }
    right = sum(row[name] for name, row in confusion.items())
    assert right / scores["steps"] == pytest.approx(scores["accuracy"])

    _, out, _ = cli("validate", "--policy", run, "--data", packed)
    lines = [line.replace(",", "").split() for line in out.splitlines()]
    assert list(confusion) in lines and "None" not in out
    assert ["STOP", *map(str, confusion["STOP"].values())] in lines

    in_training = json_lines(run / "metrics.jsonl")[-1]["validation"]
    counted = sum(sum(row.values()) for row in in_training["confusion"].values())
    assert counted == in_training["steps"]

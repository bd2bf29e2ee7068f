"""R2R's files, metrics and leaderboard."""

import json
import math
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onav
from onav import OnavError
from onav.formats.dataset import Dataset
from onav.spec.pose import yaw_rotation
from onav.tasks.warping import ndtw
from tests.goals.conftest import evaluate
from tests.helpers import HERE, json_lines, read_gz, write_gz

PATHS = st.lists(st.tuples(*[st.floats(-5, 5)] * 3), min_size=1, max_size=5)


def test_ndtw_of_a_case_worked_on_paper():
    # The best alignment pairs (0, 0), (1, 1), (1, 2) and (2, 3), which are 0, 3, 5 and 4 m apart.
    reference = [(0, 0, 0), (4, 0, 0), (8, 0, 0), (20, 0, 0)]
    path = [(0, 0, 0), (4, 0, 3), (20, 4, 0)]
    assert ndtw(path, reference, 3) == pytest.approx(math.exp(-12 / (4 * 3)))


@given(PATHS, PATHS)
def test_ndtw_takes_the_cheapest_of_all_alignments(path, reference):
    def costs(i, j):
        gap = math.dist(path[i], reference[j])
        earlier = [(a, b) for a, b in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if min(a, b) >= 0]
        return [gap + cost for pair in earlier for cost in costs(*pair)] or [gap]

    cheapest = min(costs(len(path) - 1, len(reference) - 1))
    assert ndtw(path, reference, 3) == pytest.approx(math.exp(-cheapest / (3 * len(reference))))


def test_fastdtw_gives_what_its_package_does():
    steps = np.random.default_rng(10).normal(size=(2, 41, 3))
    path, reference = np.cumsum(steps, axis=1).tolist()
    # fastdtw 0.3.4 gives the first cost, and its exact `dtw` the second.
    for fast, cost in ((True, 227.166767), (False, 225.088174)):
        assert ndtw(path, reference[:30], 3, fast) == pytest.approx(math.exp(-cost / 90))


@pytest.fixture
def split(houses_for, tmp_path):
    """As R2R is released: one file, and its actions beside it."""
    episodes, truth = sorted((houses_for("vln") / "val" / "content").iterdir())
    (tmp_path / "val").mkdir()
    shutil.copy(truth, tmp_path / "val" / "val_gt.json.gz")
    return shutil.copy(episodes, tmp_path / "val" / "val.json.gz")


def test_the_gt_actions_are_demonstrations_and_follow_the_route(split, houses_for, tmp_path):
    scenes, truth = houses_for("vln") / "scenes", read_gz(split.with_name("val_gt.json.gz"))
    onav.pack(split.parent, scenes, tmp_path / "shards", runtime=HERE)
    dataset = Dataset(tmp_path / "shards")
    assert len(dataset.entries) == len(truth)
    for entry in dataset.entries:
        assert dataset.read(entry)["labels"].tolist() == truth[entry.episode_id]["actions"]
        assert entry.success and entry.drift < 1e-5
    onav.evaluate("replay", split, scenes, tmp_path / "out", runtime=HERE)
    for result in json_lines(tmp_path / "out" / "episodes.jsonl"):
        scores = result["task_scores"]
        assert (scores["ndtw"], scores["sdtw"], result["oracle_success"]) == (1, 1, 1)
        assert scores["navigation_error"] == result["distance_to_goal"] < 1


def test_a_changed_gt_file_is_no_stale_answer(split, houses_for, tmp_path):
    where = (split, houses_for("vln") / "scenes", tmp_path / "out")
    onav.evaluate("random", *where, runtime=HERE)
    truth = read_gz(split.with_name("val_gt.json.gz"))
    next(iter(truth.values()))["locations"][-1][0] += 1
    write_gz(split.with_name("val_gt.json.gz"), truth)
    with pytest.raises(OnavError, match="goal objects"):
        onav.evaluate("random", *where, runtime=HERE)


def test_another_splits_gt_file_is_refused(split, houses_for, tmp_path):
    truth = read_gz(split.with_name("val_gt.json.gz"))
    shuffled = dict(zip(truth, np.roll(list(truth.values()), 1), strict=True))
    write_gz(split.with_name("val_gt.json.gz"), shuffled)
    with pytest.raises(OnavError, match="starts elsewhere"):
        onav.evaluate("random", split, houses_for("vln") / "scenes", tmp_path / "o", runtime=HERE)


def test_actions_for_another_start_rotation_are_left_out(split, houses_for, tmp_path):
    content = read_gz(split)
    _, y, _, w = content["episodes"][0]["start_rotation"]
    content["episodes"][0]["start_rotation"] = yaw_rotation(2 * math.atan2(y, w) + math.radians(15))
    scenes = houses_for("vln") / "scenes"
    account = onav.pack(write_gz(split, content), scenes, tmp_path / "shards", runtime=HERE)
    assert account["left_out"] == {"locations that do not fit start_rotation": 1}


def test_recorded_demonstrations_keep_their_instructions(houses_for):
    def texts(folder):
        files = (path for path in folder.glob("content/*") if "_gt" not in path.name)
        return sorted(
            e["instruction"]["instruction_text"] for f in files for e in read_gz(f)["episodes"]
        )

    recorded = texts(houses_for("vln") / "demos")
    assert recorded == texts(houses_for("vln") / "train")
    assert all(re.fullmatch(r"((Turn \w+|Go straight) and [a-z ]+\. ?){2,4}", t) for t in recorded)


def test_a_split_without_goals_gives_trajectories(split, houses_for, policy_for, tmp_path, cli):
    content, scenes = read_gz(split), houses_for("vln") / "scenes"
    for episode in content["episodes"]:
        del episode["goals"], episode["reference_path"], episode["info"]
    secret = write_gz(tmp_path / "test" / "test.json.gz", content)
    assert onav.inspect(secret)["without_goals"] == 6
    where = ["--episodes", secret, "--scenes", scenes, "--sim=builtin", "--workers=0"]
    status, out, _ = cli(
        "eval", "--policy", policy_for("vln"), "--sample", *where, "--out", tmp_path / "a"
    )
    assert status == 0 and "predictions.json" in out and "Success" not in out
    predictions = json.loads((tmp_path / "a" / "predictions.json").read_text())
    assert [*predictions] == [episode["episode_id"] for episode in content["episodes"]]
    for episode in content["episodes"]:
        first, *_, last = steps = predictions[episode["episode_id"]]
        _, y, _, w = episode["start_rotation"]
        assert first["position"] == episode["start_position"]
        assert first["heading"] == pytest.approx(2 * math.atan2(y, w))
        assert not any(step["stop"] for step in steps[:-1]) and (last["stop"] or len(steps) == 501)
    for command in (["record"], ["eval", "--policy", "shortest-path"]):
        status, _, err = cli(*command, *where, "--out", tmp_path / "b")
        assert status == 1 and "has no goals" in err
    status, _, err = cli("report", tmp_path / "a")
    assert status == 1 and "predictions" in err


def test_an_agent_of_the_users_gets_the_instruction(houses_for, tmp_path):
    options = {"protocol": "houses-vln", "limit": 1}
    summary = evaluate(
        "tests.goals.test_instructions.Reader", houses_for("vln"), tmp_path, **options
    )
    assert summary["all"]["metrics"]["steps"]["mean"] == 2


class Reader:
    def reset(self, goal):
        self.goal, self.actions = goal, iter(["TURN_LEFT", "STOP"])

    def act(self, observations):
        is_told = observations["instruction"]["text"] == self.goal and " and " in self.goal
        return next(self.actions) if is_told else "STOP"

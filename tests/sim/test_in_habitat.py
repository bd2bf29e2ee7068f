"""The whole job on real habitat-sim."""

import json
import subprocess

import numpy as np
import psutil
import pytest

import onav
from benchmarks.habitat_lab import play
from onav.formats.dataset import Dataset
from tests.helpers import (
    HABITAT,
    SCENES,
    habitat_python,
    json_lines,
    run_command,
    start,
    wait_until,
)

pytestmark = pytest.mark.habitat
ONE = onav.Runtime(workers=0)


@pytest.fixture(scope="module")
def by_pose(once):
    return once("by_pose", lambda out: onav.pack(HABITAT / "demos", SCENES, out, runtime=ONE))


def require_exact_stepping(folder):
    if json.loads((folder / "job.json").read_text())["simulator"]["no_sliding_workaround"]:
        pytest.skip("this habitat-sim stops at walls differently from 0.3.3")


def test_the_demos_pack_train_on_two_ranks_and_are_evaluated(by_pose, tmp_path):
    assert onav.inspect(by_pose)["episodes"] == 8
    run_command(
        "train", "--config", "tiny-transformer", "--data", by_pose, "--out", tmp_path / "run",
        "--devices", 2, "--steps", 20,
    )  # fmt: skip
    summary = onav.evaluate(
        tmp_path / "run",
        HABITAT / "episodes",
        SCENES,
        tmp_path / "eval",
        runtime=onav.Runtime(workers=1),
    )
    assert (summary["episodes"], summary["unreachable"], summary["crashed"]) == (12, ["flat/8"], [])
    assert (summary["simulator"]["name"], summary["policy"]["step"]) == ("habitat", 20)


def test_replay_by_pose_and_by_action_agree_and_report_the_failure(by_pose, tmp_path):
    require_exact_stepping(by_pose)
    account = onav.pack(
        HABITAT / "demos", SCENES, tmp_path, overrides={"packing.replay": "action"}, runtime=ONE
    )
    assert (account["packed"], account["failed_replays_kept"], account["largest_drift"]) == (
        8,
        1,
        0,
    )
    assert [fate["episode_id"] for fate in account["left_out_failed_or_drifted"]] == [
        "FLAT:early_stop.4"
    ]
    first, second = Dataset(by_pose), Dataset(tmp_path)
    for a, b in zip(first.entries, second.entries, strict=True):
        for name, array in first.read(a).items():
            np.testing.assert_allclose(array, second.read(b)[name], atol=1e-6)


def test_a_wrong_sliding_setting_shows_as_drift(tmp_path, caplog):
    (tmp_path / "sliding.yaml").write_text("base: hm3d-small\nsliding: true")
    options = {"protocol": tmp_path / "sliding.yaml", "overrides": {"encoders.rgb": None}}
    account = onav.pack(HABITAT / "demos", SCENES, tmp_path / "out", **options, runtime=ONE)
    assert account["drifted"] >= 3 and account["largest_drift"] > 0.5
    assert "DRIFTED" in caplog.text


def test_a_killed_habitat_is_restarted_and_changes_nothing(houses, tmp_path):
    common = [
        "eval", "--policy", "frontier", "--episodes", houses / "val", "--scenes", houses / "scenes",
    ]  # fmt: skip
    run_command(*common, "--out", tmp_path / "calm", "--workers", 2)
    process = start(*common, "--out", tmp_path / "killed", "--workers", 1)
    wait_until(lambda: list(tmp_path.glob("killed/.work/*.json")), process)
    for child in psutil.Process(process.pid).children(recursive=True):
        if "habitat_worker" in " ".join(child.cmdline()):
            child.kill()
    assert "Restarted the simulator" in process.communicate()[1]
    results = json_lines(tmp_path / "killed" / "episodes.jsonl")
    assert results == json_lines(tmp_path / "calm" / "episodes.jsonl")
    assert np.mean([result["success"] for result in results]) > 0.85  # So the goals' ids are right.


def test_habitat_labs_env_gives_an_agent_the_same_metrics(run, houses, tmp_path):
    if subprocess.run([habitat_python(), "-c", "import habitat"], capture_output=True).returncode:
        pytest.skip("habitat-lab is not installed beside habitat-sim")
    onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / "eval", lanes=1, runtime=ONE)
    require_exact_stepping(tmp_path / "eval")
    ours = {
        (r["scene"], r["episode_id"]): r for r in json_lines(tmp_path / "eval" / "episodes.jsonl")
    }
    theirs = play(onav.load_agent(run), houses, tmp_path, 64, 48)
    assert theirs.keys() == ours.keys()
    for episode, metrics in theirs.items():
        for name in ("success", "spl", "soft_spl", "distance_to_goal", "steps"):
            assert ours[episode][name] == pytest.approx(metrics[name], abs=1e-5)


def test_the_demo_runs_through(tmp_path):
    assert "report.html" in run_command("demo", "--sim", "habitat", "--quick", "--out", tmp_path)
    assert (
        json.loads((tmp_path / "eval" / "summary.json").read_text())["simulator"]["name"]
        == "habitat"
    )


def test_the_doctor_finds_nothing_wrong():
    assert "test render: habitat 0.3" in run_command("doctor")

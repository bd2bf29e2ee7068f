"""Real worker processes, brought down from inside by the agent that they run."""

import json

import psutil
import pytest

import onav
from tests.helpers import HERE, has_ended, json_lines, start, wait_until

SABOTEUR = "tests.agents_for_tests.Saboteur"
WATCHED = onav.Runtime(sim="builtin", workers=1)


def evaluate(houses, out, runtime=WATCHED, limit=3, **options):
    where = (houses / "val", houses / "scenes", out)
    summary = onav.evaluate(
        SABOTEUR, *where, protocol="hm3d-small", limit=limit, agent_options=options, runtime=runtime
    )
    return summary, json_lines(out / "episodes.jsonl")


@pytest.fixture
def calm(houses, tmp_path):
    return evaluate(houses, tmp_path / "calm", HERE)[1]


@pytest.mark.new_interpreters
@pytest.mark.parametrize("hang", [False, True])
def test_a_worker_that_dies_or_hangs_once_is_replaced(hang, calm, houses, tmp_path, caplog):
    runtime = onav.Runtime(sim="builtin", workers=1, timeout=10 if hang else 600)
    options = {"goal": calm[1]["goal"], "hang": hang, "once_by": str(tmp_path / "marker")}
    assert evaluate(houses, tmp_path / "out", runtime, **options)[1] == calm
    assert ("no progress for 10 s" if hang else "status -9") in caplog.text


def test_an_episode_that_always_crashes_is_listed_and_stays_in_the_denominator(
    calm, houses, tmp_path
):
    with pytest.raises(onav.OnavError, match=r"1 episode\(s\) crashed"):
        evaluate(houses, tmp_path / "out", limit=2, goal=calm[0]["goal"])
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    results = json_lines(tmp_path / "out" / "episodes.jsonl")
    assert (results[0]["cause"], results[0]["success"], results[1]) == ("crashed", 0, calm[1])
    assert summary["crashed"] == [f"{calm[0]['scene']}/0"]
    assert (summary["all"]["episodes"], summary["reachable_only"]["episodes"]) == (2, 1)


def test_workers_do_not_outlive_a_killed_parent_which_holds_its_part(houses, tmp_path, cli):
    arguments = [
        "eval", "--policy", SABOTEUR, "--protocol", "hm3d-small", "--sim", "builtin",
        "--workers", 1,
    ]  # fmt: skip
    arguments += [
        "--episodes", houses / "val", "--scenes", houses / "scenes", "--out", tmp_path / "out",
    ]  # fmt: skip
    arguments += ["--agent_options", f"{{goal: any, hang: true, once_by: {tmp_path / 'marker'}}}"]
    process = start(*arguments)
    wait_until((tmp_path / "marker").exists, process)
    assert "Another process is working on part 0/1" in cli(*arguments)[2]
    assert "Part 0-of-1" in cli(*arguments, "--part", "1/2")[2]
    (worker,) = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()  # Returns once the worker too has let go of stderr.
    wait_until(lambda: has_ended(worker), seconds=30)  # Its files close a moment before it ends.
    assert cli(*arguments)[0] == 0


@pytest.mark.new_interpreters
def test_a_worker_that_never_starts_says_what_it_waits_for_and_is_named(
    houses, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("onav.jobs.pool.START_ALLOWANCE", 0)
    monkeypatch.setattr("onav.support.progress.FIRST_NOTICE_SECONDS", 0.1)
    caplog.set_level("INFO", "onav")
    others = set(psutil.Process().children())
    where = (houses / "val", houses / "scenes", tmp_path)
    with pytest.raises(onav.OnavError, match="Worker 0 did not start in 3 s.*--timeout"):
        onav.evaluate(
            "tests.agents_for_tests.SlowToLoad",
            *where,
            protocol="hm3d-small",
            runtime=onav.Runtime(sim="builtin", workers=1, timeout=3),
        )
    assert "Waiting for worker 0 to import" in caplog.text
    assert set(psutil.Process().children()) <= others

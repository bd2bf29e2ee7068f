import json
import resource
import shutil

import imageio_ffmpeg
import numpy as np
import pytest

import onav
from onav.formats.evaluation import VERSION
from onav.tasks.episode_file import EpisodeFile
from tests.helpers import (
    FLAT_DEMOS,
    FLAT_EPISODES,
    HERE,
    SCENES,
    json_lines,
    read_gz,
    start,
    wait_until,
    write_gz,
)

PLAYBACK = "tests.agents_for_tests.Playback"


@pytest.fixture
def evaluate(run, houses, tmp_path):
    def call(out="eval", policy=run, split="val", **options):
        options = {"limit": 2, "sample": True, "runtime": HERE} | options
        return onav.evaluate(policy, houses / split, houses / "scenes", tmp_path / out, **options)

    return call


def test_one_worker_several_parts_and_a_kill_give_the_same_episodes(run, houses, tmp_path, cli):
    command = ["eval", "--policy", run, "--episodes", houses / "val", "--scenes", houses / "scenes"]
    command += ["--sim", "builtin", "--sample", "--out"]
    assert cli(*command, tmp_path / "here", "--workers", 0)[0] == 0
    assert cli(*command, tmp_path / "several", "--workers", 2)[0] == 0
    assert cli(*command, tmp_path / "parts", "--workers", 0, "--part", "1/2")[:2] == (0, "")
    assert "holds no finished evaluation" in cli("report", tmp_path / "parts")[2]
    assert "Success" in cli(*command, tmp_path / "parts", "--workers", 0, "--part", "0/2")[1]
    process = start(*command, tmp_path / "killed", "--workers", 1)
    wait_until(lambda: list(tmp_path.glob("killed/.work/*.json")), process)
    process.kill()
    process.communicate()
    assert not (tmp_path / "killed" / "summary.json").exists()
    assert cli(*command, tmp_path / "killed", "--workers", 0)[0] == 0
    for name in ("episodes.jsonl", "summary.json"):
        outs = ("here", "several", "parts", "killed")
        assert len({(tmp_path / out / name).read_bytes() for out in outs}) == 1
    assert len(json_lines(tmp_path / "here" / "episodes.jsonl")) == 18


def test_an_episodes_result_depends_on_the_seed_and_not_on_its_company(
    evaluate, run, houses, tmp_path
):
    evaluate("all", limit=6)
    evaluate("reseeded", limit=6, seed=1)
    content = read_gz(min(houses.glob("val/content/*")))
    some = write_gz(tmp_path / "some.json.gz", {**content, "episodes": content["episodes"][:2:-1]})
    onav.evaluate(run, some, houses / "scenes", tmp_path / "some", sample=True, runtime=HERE)
    everyone, reseeded, reordered = (
        json_lines(tmp_path / out / "episodes.jsonl") for out in ("all", "reseeded", "some")
    )
    assert reordered == everyone[:2:-1] and reseeded != everyone


def test_the_summary_says_what_produced_it(evaluate, run, caplog):
    summary = evaluate(split="train", limit=12)
    assert (summary["policy"]["step"], summary["simulator"]["name"]) == (50, "builtin")
    assert summary["heuristics"] == {
        "sample": True,
        "mask_blocked": True,
        "odometry_tolerance": 1e-4,
        "temperature": 1,
        "compress_frames": True,
        "agent_options": {},
    }
    assert summary["version"] == VERSION
    assert set(summary["fingerprints"]) == {"policy", "episodes", "scenes", "protocol", "simulator"}
    assert summary["scenes_seen_in_training"] and "were in the training data" in caplog.text
    for breakdown in ("by_goal", "by_scene", "by_start_distance"):
        assert sum(group["episodes"] for group in summary[breakdown].values()) == 12
    checkpoint = evaluate("checkpoint", policy=max(run.glob("checkpoints/*")), mask_blocked=False)
    assert checkpoint["fingerprints"]["policy"] == summary["fingerprints"]["policy"]
    assert (
        not checkpoint["heuristics"]["mask_blocked"] and not checkpoint["scenes_seen_in_training"]
    )


def test_a_whole_split_is_listed_and_counted_in_one_pass(houses, tmp_path, monkeypatch):
    opened, open_file = [], EpisodeFile.__init__

    def counted(self, path, *arguments, **options):
        opened.append(path.name)
        open_file(self, path, *arguments, **options)

    monkeypatch.setattr(EpisodeFile, "__init__", counted)
    summary = onav.evaluate("random", houses / "val", houses / "scenes", tmp_path, runtime=HERE)
    assert opened.count("val.json.gz") == 1 and "episodes_in_split" not in summary


def test_a_folder_with_other_results_is_refused(evaluate, run, tmp_path):
    evaluate()
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 9")
    with pytest.raises(onav.OnavError, match="protocol.max_steps: 500 there, 9 now"):
        evaluate(protocol=tmp_path / "short.yaml")
    with pytest.raises(onav.OnavError, match=r"policy.name: 'Transformer' there, 'random' now"):
        evaluate(policy="random", sample=None)


def test_a_folder_from_before_a_setting_existed_continues_with_its_default(evaluate, tmp_path):
    first, job = evaluate(), tmp_path / "eval" / "job.json"
    settings = json.loads(job.read_text())
    del settings["heuristics"]["temperature"]
    job.write_text(json.dumps(settings))
    assert evaluate() == first
    with pytest.raises(onav.OnavError, match="heuristics.temperature: 1.0 there, 0.5 now"):
        evaluate(temperature=0.5)


def test_changed_scenes_or_an_agents_changed_weights_are_refused_too(tmp_path):
    scenes, weights = shutil.copytree(SCENES, tmp_path / "scenes"), tmp_path / "weights"
    agent = {"actions": [], "weights": str(weights)}
    options = {"protocol": "hm3d-small", "agent_options": agent, "limit": 1, "runtime": HERE}
    weights.write_text("old")
    onav.evaluate(PLAYBACK, FLAT_EPISODES, scenes, tmp_path / "eval", **options)
    weights.write_text("new")
    shutil.copy(next(scenes.rglob("split.basis.glb")), next(scenes.rglob("flat.basis.glb")))
    with pytest.raises(onav.OnavError, match=r"policy.fingerprint: [\s\S]*\n  scenes: "):
        onav.evaluate(PLAYBACK, FLAT_EPISODES, scenes, tmp_path / "eval", **options)


def test_another_camera_body_or_goal_needs_insisting(evaluate, run, tmp_path):
    (tmp_path / "p.yaml").write_text(
        "base: hm3d-small\ncamera: {width: 80}\nbody: {radius: 0.1}\nmax_steps: 5"
    )
    with pytest.raises(
        onav.OnavError, match=r"--insist.\n  body.radius: 0.18 in training, 0.1 now\n  camera.width"
    ):
        evaluate(protocol=tmp_path / "p.yaml")
    assert len(evaluate(protocol=tmp_path / "p.yaml", insist=True)["policy"]["untrained_for"]) == 2
    renamed = json.loads(json.dumps(read_gz(FLAT_EPISODES)).replace("bed", "piano"))
    where = (run, write_gz(tmp_path / "piano.json.gz", renamed), SCENES, tmp_path / "piano")
    with pytest.raises(onav.OnavError, match="the goal piano was not in training"):
        onav.evaluate(*where, limit=1, runtime=HERE)
    assert onav.evaluate(*where, limit=1, insist=True, sample=True, runtime=HERE)["episodes"] == 1


def test_an_unreachable_episode_is_listed_and_stays_in_the_one_denominator(tmp_path):
    content = read_gz(FLAT_DEMOS)
    sealed = {**read_gz(FLAT_EPISODES)["episodes"][8], "reference_replay": [{"action": "STOP"}] * 2}
    demos = write_gz(
        tmp_path / "d.json.gz", {**content, "episodes": [content["episodes"][0], sealed]}
    )
    summary = onav.evaluate("replay", demos, SCENES, tmp_path / "eval", runtime=HERE)
    direct, unreachable = json_lines(tmp_path / "eval" / "episodes.jsonl")
    assert [
        unreachable[k] for k in ("success", "spl", "soft_spl", "distance_to_goal", "steps")
    ] == [0, None, None, None, 1]
    assert (summary["unreachable"], summary["success"], summary["spl"]) == (
        ["flat/8"],
        0.5,
        direct["spl"] / 2,
    )
    assert summary["all"]["metrics"]["distance_to_goal"]["mean"] is None
    assert (
        summary["reachable_only"]["metrics"]["spl"]["mean"]
        == direct["spl"]
        == pytest.approx(0.878, abs=0.02)
    )


# The first episode starts 3.5 m from the bed, facing it, with nothing in between.
@pytest.mark.parametrize(
    ("actions", "options", "cause", "oracle"),
    [
        ([1] * 16, {}, None, 1),
        ([1] * 8, {}, "stopped too far", 0),
        ([1] * 16 + [2] * 6 + [1] * 10, {}, "saw it and left", 1),
        ([1], {"repeat": True}, "stuck", 1),
        ([1, 1], {"turned_away": True}, "never saw the goal", 0),
        ([1] * 10, {"max_steps": 10}, "out of steps", 0),
    ],
)
def test_each_failure_cause_from_a_scripted_episode(actions, options, cause, oracle, tmp_path):
    content = read_gz(FLAT_EPISODES)
    if options.get("turned_away"):
        _, y, _, w = content["episodes"][0]["start_rotation"]
        content["episodes"][0]["start_rotation"] = [0, w, 0, -y]
    (tmp_path / "p.yaml").write_text(
        f"base: hm3d-small\nmax_steps: {options.get('max_steps', 100)}"
    )
    agent = {"actions": actions, "repeat": options.get("repeat", False)}
    where = (write_gz(tmp_path / "e.json.gz", content), SCENES, tmp_path / "eval")
    onav.evaluate(
        PLAYBACK, *where, limit=1, protocol=tmp_path / "p.yaml", agent_options=agent, runtime=HERE
    )
    (result,) = json_lines(tmp_path / "eval" / "episodes.jsonl")
    assert (result["cause"], result["success"], result["oracle_success"]) == (
        cause,
        cause is None,
        oracle,
    )
    assert (result["collisions"] > 50) == (cause == "stuck")


def test_an_agent_that_answers_nonsense_is_told(tmp_path):
    with pytest.raises(onav.OnavError, match="act returned 9"):
        onav.evaluate(
            PLAYBACK,
            FLAT_EPISODES,
            SCENES,
            tmp_path,
            protocol="hm3d-small",
            agent_options={"actions": [9]},
            runtime=HERE,
        )


def test_a_video_has_a_frame_for_each_step_and_changes_no_result(evaluate, tmp_path):
    evaluate("filmed", videos=1)
    evaluate("plain")
    results = json_lines(tmp_path / "filmed" / "episodes.jsonl")
    assert results == json_lines(tmp_path / "plain" / "episodes.jsonl")
    (video,) = tmp_path.glob("filmed/videos/*")
    reader = imageio_ffmpeg.read_frames(str(video))
    width, height = next(reader)["size"]
    frames = [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]
    assert len(frames) == results[0]["steps"]
    assert all(panel.std() > 3 for panel in np.split(frames[0], [320, 640, 880], axis=1))


def test_a_video_that_cannot_be_written_whole_is_an_error(tmp_path):
    job = start(
        "eval", "--policy", "shortest-path", "--episodes", FLAT_EPISODES, "--scenes", SCENES,
        "--limit", 1, "--videos", 1, "--out", tmp_path, "--sim", "builtin", "--workers", 0,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16_384, 16_384)),
    )  # fmt: skip
    _, err = job.communicate(timeout=300)
    assert job.returncode == 1 and "could not write all of" in err and "Traceback" not in err
    assert not any(tmp_path.glob("videos/*")) and not (tmp_path / "summary.json").exists()

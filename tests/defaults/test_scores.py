"""A score is right, or there is none."""

import html
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onav
from onav.evaluation.summary import mean_of, proportion_of
from onav.formats.evaluation import actions_in
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.environment import Environment
from onav.sim.simulator import SimulatorCrash
from onav.spec.actions import MOVE_BACKWARD, NO_MOTION
from onav.tasks.split import read_split
from tests.helpers import (
    DATA,
    FLAT_DEMOS,
    FLAT_EPISODES,
    HERE,
    SCENES,
    json_lines,
    read_gz,
    write_gz,
)

RELEASE_2 = DATA / "release_2"


@pytest.fixture
def crashing(monkeypatch):
    """The simulator crashes whenever a function in this list is true of an episode."""
    rules = []
    step = Environment.step

    def unless_crashing(self, action):
        if any(rule(self.episode) for rule in rules):
            raise SimulatorCrash("It crashed.")
        step(self, action)

    monkeypatch.setattr(Environment, "step", unless_crashing)
    return rules


@pytest.fixture
def command(houses):
    """Three episodes, one from each house."""
    where = ["--episodes", houses / "val", "--scenes", houses / "scenes"]
    return ["eval", *where, "--limit=3", "--spread", "--sim=builtin", "--workers=0"]


@pytest.fixture
def in_first_house(houses):
    first = read_split(houses / "val", 1).episodes[0].scene_id
    return lambda episode: episode.scene_id == first


def test_a_crash_fails_and_is_marked_until_a_rerun_mends_it(
    crashing, command, in_first_house, tmp_path, cli
):
    command += ["--policy", "shortest-path", "--out"]
    out = tmp_path / "out"
    assert cli(*command, tmp_path / "calm")[0] == 0
    crashing.append(in_first_house)
    for _ in range(2):
        status, _, err = cli(*command, out)
        assert status == 1 and "1 episode(s) crashed" in err
    assert "1 crashed" in onav.report(out, columns=["success"])
    bare = shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns(".*"))
    crashing[:] = [lambda episode: not in_first_house(episode)]  # These are not played again.
    assert cli(*command, out)[0] == 0
    for name in ("summary.json", "episodes.jsonl"):
        assert (out / name).read_bytes() == (tmp_path / "calm" / name).read_bytes()
    assert cli(*command, bare)[0] == 1


def test_a_crash_fails_its_own_part_and_the_last(crashing, command, in_first_house, tmp_path, cli):
    command += ["--policy", "shortest-path", "--out", tmp_path, "--part"]
    crashing.append(in_first_house)
    assert [cli(*command, f"{part}/3")[0] for part in range(3)] == [1, 0, 1]
    crashing.clear()
    assert cli(*command, "0/3")[0] == 0
    assert json.loads((tmp_path / "summary.json").read_text())["success"] == 1


def test_a_crash_does_not_keep_further_policies_from_being_scored(
    crashing, command, in_first_house, tmp_path, cli
):
    command += ["--out", tmp_path, "--policy", "shortest-path", "random"]
    crashing.append(in_first_house)
    assert cli(*command)[0] == 1
    assert len(list(tmp_path.glob("*/summary.json"))) == 2
    crashing.clear()
    assert cli(*command)[0] == 0


def test_a_snapshot_is_not_scored_by_episodes_that_crashed(
    crashing, command, in_first_house, run, tmp_path, cli
):
    command += ["--snapshots", "--policy", run, "--sample", "--lanes=1", "--out", tmp_path]
    crashing.append(in_first_house)
    assert cli(*command)[0] == 1
    assert not (tmp_path / "best").exists() and not (tmp_path / "scores.jsonl").exists()
    crashing.clear()
    status, printed, _ = cli(*command)
    assert status == 0 and (tmp_path / "best").exists()
    assert "only 3 of the split's 18 episodes" in printed


def test_predictions_that_lack_an_episode_fail_until_they_are_whole(crashing, tmp_path):
    split = RELEASE_2 / "episodes" / "no-goals"
    where = ("random", split, RELEASE_2 / "houses" / "scenes", tmp_path)
    listed = read_split(split).episodes
    crashing.append(lambda episode: episode.episode_id == listed[0].episode_id)
    with pytest.raises(onav.OnavError, match="crashed"):
        onav.evaluate(*where, protocol="houses-vln", runtime=HERE)
    crashing.clear()
    onav.evaluate(*where, protocol="houses-vln", runtime=HERE)
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == len(listed)


@pytest.mark.parametrize("job", [onav.record, onav.pack])
def test_a_recording_or_a_packing_fails_until_its_crash_is_mended(job, tmp_path, monkeypatch):
    start = read_gz(FLAT_DEMOS)["episodes"][1]["start_position"]
    move = BuiltinSimulator.move_body

    def crash_at_one_start(self, pose, action):
        if list(pose.position) == start:
            raise SimulatorCrash("It crashed.")
        return move(self, pose, action)

    where = (FLAT_DEMOS, SCENES, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(onav.OnavError, match=r"1 .* crashed"):
        patch.setattr(BuiltinSimulator, "move_body", crash_at_one_start)
        job(*where, limit=2, runtime=HERE)
    job(*where, limit=2, runtime=HERE)
    assert onav.inspect(tmp_path)["episodes"] == 2


def lifted(path, episodes, share_of_view_points=1.0):
    """Five episodes, of which some seek a goal whose view points are 0.15 m above the floor."""
    content = read_gz(FLAT_DEMOS)
    goals = content["goals_by_category"]
    high = json.loads(json.dumps(goals["flat.basis.glb_bed"]))
    views = [view for goal in high for view in goal["view_points"]]
    for view in views[: round(share_of_view_points * len(views))]:
        view["agent_state"]["position"][1] += 0.15
    goals["flat.basis.glb_high bed"] = high
    for episode in content["episodes"][:episodes]:
        episode["object_category"] = "high bed"
    return write_gz(path, content)


@pytest.mark.parametrize("sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)])
def test_a_split_that_is_largely_off_the_navmesh_is_never_played(sim, tmp_path):
    split = lifted(tmp_path / "a.json.gz", 2)
    with pytest.raises(onav.OnavError, match="2 of the 5 episodes .* view points by 0.15 m"):
        onav.evaluate("replay", split, SCENES, tmp_path / "out", runtime=replace(HERE, sim=sim))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("job", [onav.record, onav.pack])
def test_nor_is_it_recorded_or_packed(job, tmp_path):
    with pytest.raises(onav.OnavError, match="too far off the navmesh"):
        job(lifted(tmp_path / "a.json.gz", 5), SCENES, tmp_path / "out", runtime=HERE)


@pytest.mark.parametrize(("episodes", "share"), [(1, 1.0), (5, 0.7)])
def test_a_few_such_episodes_or_view_points_are_played_and_marked(episodes, share, tmp_path):
    split = lifted(tmp_path / "a.json.gz", episodes, share)
    onav.evaluate("replay", split, SCENES, tmp_path / "out", runtime=HERE)
    assert f"{episodes} off the navmesh" in onav.report(tmp_path / "out")


def test_a_sample_of_scenes_cannot_condemn_a_sound_split(houses, tmp_path, monkeypatch):
    """One unit of the two that are sampled is off, and it holds a seventh of the episodes."""
    monkeypatch.setattr("onav.sim.jobs.navmesh_survey._SAMPLED_UNITS", 2)
    split = shutil.copytree(houses / "val", tmp_path / "val")
    first = min(split.glob("content/*"))
    content = read_gz(first)
    content["episodes"] = content["episodes"][:2]
    for episode in content["episodes"]:
        episode["start_position"][1] += 1
    write_gz(first, content)
    summary = onav.evaluate("random", split, houses / "scenes", tmp_path / "out", runtime=HERE)
    assert summary["off_navmesh"]["episodes"] == 2


def test_a_scene_that_crashes_the_survey_is_still_played(tmp_path, monkeypatch):
    load = BuiltinSimulator.load

    def crash_once(self, scene):
        monkeypatch.setattr(BuiltinSimulator, "load", load)
        raise SimulatorCrash("It crashed.")

    monkeypatch.setattr(BuiltinSimulator, "load", crash_once)
    assert onav.evaluate("replay", FLAT_DEMOS, SCENES, tmp_path, limit=1, runtime=HERE)["success"]


@pytest.mark.parametrize("kept", [6, 4])
def test_a_stray_copy_of_a_file_is_refused(kept, houses, tmp_path):
    split = shutil.copytree(houses / "val", tmp_path / "val")
    content = read_gz(max(split.glob("content/*")))
    write_gz(split / "content/z (1).json.gz", content | {"episodes": content["episodes"][:kept]})
    with pytest.raises(onav.OnavError, match=rf"z \(1\).json.gz and .* the same {kept} episode"):
        onav.inspect(split)
    with pytest.raises(onav.OnavError, match="Move the copy"):
        onav.evaluate("random", split, houses / "scenes", tmp_path / "out", limit=1, runtime=HERE)


def test_repeats_within_a_file_count_even_once_a_recording_has_parted_them(tmp_path, monkeypatch):
    content = read_gz(FLAT_EPISODES)
    split = write_gz(tmp_path / "a.json.gz", content | {"episodes": content["episodes"][:1] * 2})
    assert onav.evaluate("random", split, SCENES, tmp_path / "out", runtime=HERE)["episodes"] == 2
    monkeypatch.setattr("onav.ingest.record._EPISODES_PER_UNIT", 1)
    onav.record(split, SCENES, tmp_path / "demos", demonstrator="shortest-path", runtime=HERE)
    assert len({episode.file for episode in read_split(tmp_path / "demos").episodes}) == 2


def test_a_replay_takes_steps_backward(tmp_path):
    content = read_gz(FLAT_DEMOS)
    episode = content["episodes"][1]
    actions = [step["action"] for step in episode["reference_replay"]]
    after = actions.index("MOVE_FORWARD") + 1
    actions[after:after] = ["NO_OP", *["MOVE_BACKWARD", "MOVE_FORWARD"] * 4]
    content["episodes"] = [episode | {"reference_replay": [{"action": a} for a in actions]}]
    where = (write_gz(tmp_path / "a.json.gz", content), SCENES, tmp_path / "out")
    assert onav.evaluate("replay", *where, runtime=HERE)["success"] == 1
    assert json_lines(tmp_path / "out" / "episodes.jsonl")[0]["steps"] == len(actions) - 1
    (trace,) = json.loads((tmp_path / "out" / "paths.json").read_text())["traces"]
    assert actions_in(trace["actions"])[after - 1 : after + 2] == [NO_MOTION, MOVE_BACKWARD, 1]
    assert onav.film(tmp_path / "out", *where[:2], height=240, runtime=HERE)
    job = json.loads((tmp_path / "out" / "job.json").read_text())
    del job["replays actions beyond the six"]  # Release 2 wrote all the rest.
    (tmp_path / "out" / "job.json").write_text(json.dumps(job))
    with pytest.raises(onav.OnavError, match="beyond the six"):
        onav.evaluate("replay", *where, runtime=HERE)


def test_a_part_of_a_split_is_marked_in_every_format_whatever_the_columns(run, houses, tmp_path):
    policy = shutil.copytree(run / "policy", tmp_path / "policy")
    where = (houses / "val", houses / "scenes")
    onav.evaluate(policy, *where, tmp_path / "a", limit=2, sample=True, lanes=2, runtime=HERE)
    onav.evaluate("random", *where, tmp_path / "b", limit=2, runtime=HERE)
    folders = [tmp_path / "a", tmp_path / "b"]
    mark = "only 2 of the split's 18 episodes"
    for ending in ("md", "tex", "csv", "html"):
        out = tmp_path / f"report.{ending}"
        assert onav.report(folders, out, columns=["success"]).count(mark) == 2
        assert html.unescape(out.read_text()).count(mark) >= 2
    assert mark in onav.report(folders).partition("Differences in points")[2]
    assert mark in onav.write_model_card(policy, tmp_path / "a").read_text()


def test_one_content_file_is_a_part_and_a_limit_that_takes_all_is_none(houses, tmp_path):
    for name, split in (("file", min(houses.glob("val/content/*"))), ("all", houses / "val")):
        onav.evaluate("random", split, houses / "scenes", tmp_path / name, limit=18, runtime=HERE)
    assert "only 6 of the split's 18 episodes" in onav.report(tmp_path / "file")
    assert "Caution" not in onav.report(tmp_path / "all")


def test_one_scene_gives_no_interval_where_two_give_one():
    values = np.random.default_rng(0).integers(0, 2, 40).tolist()
    for estimate in (proportion_of, mean_of):
        assert estimate(values, ["a"] * 40).low is None
        assert estimate(values, ["a"] * 10 + ["b"] * 30).low is not None


def test_nor_does_a_stored_evaluation_of_one_scene_or_a_difference(tmp_path):
    old = DATA / "release_1" / "finished" / "eval"
    where = (DATA / "release_1" / "episodes", SCENES, tmp_path / "new")
    onav.evaluate("shortest-path", *where, runtime=HERE)
    table = onav.report([old, tmp_path / "new"], tmp_path / "page.html")
    assert "Differences in points" in table and "[" not in table
    page = (tmp_path / "page.html").read_text()
    assert "<small> [" not in page and 'class="interval"' not in page


@pytest.fixture
def variant(tmp_path):
    """A split of instructions, laid out as ETPNav keeps R2R's."""
    truth = min((RELEASE_2 / "episodes" / "vln").rglob("*_gt.json.gz"))
    episodes = truth.with_name(truth.name.replace("_gt.", "."))
    write_gz(tmp_path / "split" / "val_seen_gt.json.gz", read_gz(truth))
    return write_gz(tmp_path / "split" / "val_seen_bertidx.json.gz", read_gz(episodes))


def test_a_variant_of_a_split_finds_the_splits_gt_file(variant, tmp_path):
    scenes = RELEASE_2 / "houses" / "scenes"
    for number, path in enumerate((variant, variant.parent)):
        summary = onav.evaluate("replay", path, scenes, tmp_path / str(number), runtime=HERE)
        assert summary["all"]["metrics"]["ndtw"]["mean"] == 1
    with pytest.raises(onav.OnavError, match="holds the actions of a split"):
        onav.inspect(variant.with_name("val_seen_gt.json.gz"))


def test_a_missing_gt_file_is_named_and_marked(variant, tmp_path, caplog):
    variant.with_name("val_seen_gt.json.gz").unlink()
    scenes = RELEASE_2 / "houses" / "scenes"
    onav.evaluate("random", variant, scenes, tmp_path / "out", runtime=HERE)
    assert "val_seen_gt.json.gz" in caplog.text and "no nDTW" in onav.report(tmp_path / "out")


def test_the_page_links_each_video_to_its_own_episode(tmp_path):
    onav.evaluate("random", FLAT_EPISODES, SCENES, tmp_path / "out", limit=3, runtime=HERE)
    names = ["episode-00002-240p.mp4", "episode-00002-720p.mp4", "episode-00007-720p.mp4", "x.mp4"]
    (tmp_path / "out" / "videos").mkdir()
    for name in names:
        (tmp_path / "out" / "videos" / name).touch()
    onav.report(tmp_path / "out", tmp_path / "page.html")
    listed = (tmp_path / "page.html").read_text().partition('"episodes" type="application/json">')
    episodes = json.loads(listed[2].partition("</script>")[0])
    assert [[Path(link).name for link in each["videos"]] for each in episodes] == [
        [],
        [],
        names[:2],
    ]

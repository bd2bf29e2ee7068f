import copy
import json
import shutil

import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from tests.helpers import FLAT_DEMOS, HABITAT, HERE, SCENES, read_gz, start, wait_until, write_gz

CONTENT = read_gz(FLAT_DEMOS)
DIRECT, _, WANDER, _, EARLY_STOP = CONTENT["episodes"]


@pytest.fixture
def pack(tmp_path):
    def call(*episodes, protocol=None, auxiliary=None, **rules):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        demos = write_gz(out.with_suffix(".json.gz"), {**CONTENT, "episodes": list(episodes)})
        overrides = {"packing": rules, "auxiliary": auxiliary or {}}
        account = onav.pack(
            demos, SCENES, out, overrides=overrides, protocol=protocol, runtime=HERE
        )
        written = sum(max(0, len(e.get("reference_replay") or ()) - 1) for e in episodes)
        assert (
            written
            == account["steps_read"]
            == account["steps_packed"] + sum(account["steps_dropped"].values())
        )
        assert len(episodes) == account["packed"] + sum(account["left_out"].values())
        dataset = Dataset(out)
        assert sum(entry.steps for entry in dataset.entries) == account["steps_packed"]
        return account, [dataset.read(entry) for entry in dataset.entries]

    return call


def with_steps(episode, change):
    changed = copy.deepcopy(episode)
    change(changed["reference_replay"])
    return changed


def without_poses(episode):
    return with_steps(episode, lambda steps: [step.update(agent_state=None) for step in steps])


def test_each_stored_step_is_what_habitat_showed_before_its_action(pack):
    trace = next(t for t in read_gz(HABITAT / "traces.json.gz") if t["kind"] == "wander")
    _, (arrays,) = pack(WANDER)
    assert arrays["actions"].tolist() == arrays["labels"].tolist() == trace["actions"]
    np.testing.assert_allclose(
        arrays["gps"], [state["gps"] for state in trace["states"][:-1]], atol=1e-4
    )
    frames, compared = np.load(HABITAT / "frames.npz"), 0
    for step in (t for t in range(len(trace["actions"])) if f"flat/2/{t}/depth" in frames):
        halved = frames[f"flat/2/{step}/depth"].reshape(48, 2, 64, 2).mean(axis=(1, 3))
        assert np.mean(np.abs(arrays["depth"][step, ..., 0] / 255 - halved) < 0.01) > 0.9
        compared += 1
    assert compared


def test_without_poses_actions_are_replayed_and_drift_is_unknown(pack):
    (posed, (a,)), (unposed, (b,)) = pack(DIRECT), pack(without_poses(DIRECT))
    assert (posed["largest_drift"], unposed["largest_drift"], unposed["failed_replays_kept"]) == (
        0,
        None,
        0,
    )
    np.testing.assert_allclose(a["gps"], b["gps"], atol=1e-4)
    account, _ = pack(without_poses(DIRECT), DIRECT, replay="pose")
    assert account["left_out"] == {"agent_state is missing": 1}


def test_an_unusable_demonstration_is_left_out_and_accounted_for(pack, caplog):
    account, (arrays,) = pack(
        with_steps(DIRECT, lambda steps: steps.pop(0)),
        with_steps(DIRECT, lambda steps: steps[3].update(action="JUMP")),
        {**DIRECT, "start_rotation": [0, 0, 0, 0]},
        {**DIRECT, "object_category": "piano"},
        EARLY_STOP,
    )
    assert len(arrays["actions"]) == 6 and account["scenes"]["flat"]["left_out"] == {"unusable": 4}
    problems = [fate.get("problem", "") for fate in account["left_out_failed_or_drifted"][1:]]
    for problem, word in zip(problems, ("placeholder", "JUMP", "quaternion", "piano"), strict=True):
        assert word in problem
    assert "4 unusable demonstration(s) left out. First: " in caplog.text


def test_another_step_size_is_drift_by_pose_and_failure_by_action(pack, tmp_path, caplog):
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nforward_step: 0.2")
    account, _ = pack(DIRECT, protocol=tmp_path / "short.yaml")
    assert (account["largest_drift"], account["failed_replays_kept"]) == (
        pytest.approx(0.8, abs=1e-3),
        0,
    )
    assert "1 OF 1 REPLAYS DRIFTED" in caplog.text and "FAILED" not in caplog.text
    assert (
        pack(DIRECT, protocol=tmp_path / "short.yaml", replay="action")[0]["failed_replays_kept"]
        == 1
    )
    assert "1 OF 1 REPLAYS FAILED" in caplog.text


def test_by_default_failures_are_kept_and_inserted_objects_are_left_out(pack):
    inserted = {
        **DIRECT,
        "is_thda": True,
        "object_category": "fruit",
        "goals": [{"position": [0, 0, 0]}],
    }
    episodes = (DIRECT, EARLY_STOP, inserted, {**DIRECT, "reference_replay": None})
    account, _ = pack(*episodes)
    assert (account["packed"], account["failed_replays_kept"]) == (2, 1)
    assert (
        account["left_out"]
        == account["scenes"]["flat"]["left_out"]
        == {"inserted objects": 1, "no demonstration": 1}
    )
    account, _ = pack(*episodes, failed="leave-out", inserted_objects="keep")
    assert (account["packed"], account["left_out"]) == (
        2,
        {"failed replay": 1, "no demonstration": 1},
    )
    with pytest.raises(onav.OnavError, match="Every demonstration was left out"):
        pack(inserted)


def test_only_steps_that_changed_nothing_are_dropped_as_blocked(pack):
    (_, (kept,)), (account, (dropped,)) = pack(WANDER), pack(WANDER, blocked_steps="drop")
    still = (np.abs(np.diff(np.c_[kept["gps"], kept["compass"]], axis=0)) < 1e-4).all(axis=1)
    blocked = np.append(still & np.isin(kept["actions"][:-1], (1, 2, 3)), False)
    assert 0 < account["steps_dropped"]["blocked"] == blocked.sum() < 16  # It collides 16 times.
    for name in kept:
        np.testing.assert_array_equal(dropped[name], kept[name][~blocked])


def test_overlong_demonstrations(pack, tmp_path):
    (tmp_path / "ten.yaml").write_text("base: hm3d-small\nmax_steps: 10")
    lengths = {
        rule: [
            len(a["actions"])
            for a in pack(DIRECT, EARLY_STOP, protocol=tmp_path / "ten.yaml", overlong=rule)[1]
        ]
        for rule in ("keep", "cut", "leave-out")
    }
    assert lengths == {"keep": [17, 6], "cut": [10, 6], "leave-out": [6]}


def test_unknown_actions(pack):
    detour = [{"action": name} for name in ("NO_OP", "MOVE_BACKWARD", "MOVE_FORWARD")]
    odd = with_steps(without_poses(DIRECT), lambda steps: steps.__setitem__(slice(3, 3), detour))
    assert pack(odd, DIRECT)[0]["left_out"] == {"unknown action": 1}
    account, (arrays,) = pack(odd, unknown_actions="drop-step")
    assert (account["steps_dropped"], account["failed_replays_kept"]) == ({"unknown action": 2}, 0)
    np.testing.assert_allclose(arrays["gps"][:4, 0], [0, 0.25, 0.25, 0.5], atol=1e-4)
    with pytest.raises(onav.OnavError, match="step 3 is not one of"):
        pack(odd, unknown_actions="refuse")


def test_a_stop_is_neither_invented_nor_passed(pack):
    _, (unfinished,) = pack(with_steps(DIRECT, list.pop))
    assert unfinished["actions"].tolist() == [1] * 16
    account, _ = pack(with_steps(DIRECT, lambda steps: steps.extend(steps[1:3])))
    assert (account["steps_packed"], account["steps_dropped"]) == (17, {"after STOP": 2})


def test_shortest_paths_can_be_packed(pack, tmp_path):
    episode = {**DIRECT, "reference_replay": None, "shortest_paths": [[1] * 16 + [None]]}
    demos = write_gz(tmp_path / "paths.json.gz", {**CONTENT, "episodes": [episode]})
    with pytest.raises(onav.OnavError, match="packing.source"):
        onav.pack(demos, SCENES, tmp_path / "a", runtime=HERE)
    account = onav.pack(
        demos, SCENES, tmp_path / "a", overrides={"packing.source": "shortest_paths"}, runtime=HERE
    )
    assert (account["steps_packed"], account["failed_replays_kept"]) == (17, 0)


def test_the_auxiliary_targets(pack):
    tasks = dict.fromkeys(("view", "map", "categories", "segmentation"), 1)
    _, (arrays, wander) = pack(DIRECT, WANDER, auxiliary=tasks)
    np.testing.assert_allclose(
        arrays["target_view"],
        arrays["rgb"].reshape(-1, 6, 8, 8, 8, 3).mean((2, 4)) / 255 - 0.5,
        atol=0.01,
    )
    ids = np.load(HABITAT / "frames.npz")["flat/2/30/semantic"]
    expected = [np.isin(ids, of).mean() for of in ((12, 13), 15, 16, 18, 17, 14)]
    np.testing.assert_allclose(wander["target_categories"][30], expected, atol=0.004)
    assert sum(expected) > 0
    cells = np.stack([np.isin(ids, of) for of in ((12, 13), 15, 16, 18, 17, 14)], axis=-1)
    cells = cells.reshape(6, 16, 8, 16, 6).mean((1, 3))  # Habitat's frame is twice as fine.
    np.testing.assert_allclose(wander["target_segmentation"][30], cells, atol=0.12)
    assert cells.max() > 0.2
    assert arrays["target_categories"][-1, 1] > 0.02  # It ends at the bed.
    obstacles, explored = np.unpackbits(arrays["target_map"], axis=-1).transpose(1, 0, 2, 3)
    assert explored[0, :24].any() and not explored[0, 25:].any()  # Nothing behind is known yet.
    assert explored[-1, 24:39, 23:25].any(axis=1).all()  # The 4 m that it walked.
    assert not obstacles[-1, 24:39, 23:25].all(axis=1).any() and obstacles[-1].any()


def test_every_missing_scene_is_listed_before_any_work(tmp_path, cli):
    episodes = [{**DIRECT, "scene_id": f"{name}/flat.basis.glb"} for name in ("a", "b")]
    demos = write_gz(tmp_path / "d.json.gz", {**CONTENT, "episodes": [DIRECT, *episodes]})
    status, _, err = cli(
        "pack", "--demos", demos, "--scenes", SCENES, "--out", tmp_path / "out", "--sim", "builtin"
    )
    assert (status, err.splitlines()[1:]) == (1, ["  a/flat.basis.glb", "  b/flat.basis.glb"])
    assert not (tmp_path / "out").exists()


def test_one_process_workers_parts_and_a_kill_give_one_fingerprint(houses, demos, tmp_path, cli):
    scenes = shutil.copytree(houses / "scenes", tmp_path / "scènes à moi")
    onav.pack(demos, houses / "scenes", tmp_path / "here", runtime=HERE)
    command = ["pack", "--demos", demos, "--scenes", scenes, "--sim", "builtin", "--out"]

    for part in ("2/3", "0/3"):
        assert cli(*command, tmp_path / "parts", "--workers", 0, "--part", part)[:2] == (0, "")
    assert "not completely packed" in cli("inspect", tmp_path / "parts")[2]
    assert "packed: 36" in cli(*command, tmp_path / "parts", "--workers", 0, "--part", "1/3")[1]

    process = start(*command, tmp_path / "killed", "--workers", 1)
    wait_until(lambda: list(tmp_path.glob("killed/.work/*.json")), process)
    process.kill()
    process.communicate()
    assert "not completely packed" in cli("verify", tmp_path / "killed")[2]
    first = tmp_path / "killed" / "shards" / "000000.tar"
    written = first.stat().st_mtime_ns
    assert cli(*command, tmp_path / "killed", "--workers", 2)[0] == 0
    assert first.stat().st_mtime_ns == written

    listings = [
        {
            p.relative_to(out): p.read_bytes()
            for p in out.rglob("*")
            if p.is_file() and ".lock" not in str(p)
        }
        for out in (tmp_path / "here", tmp_path / "parts", tmp_path / "killed")
    ]
    assert listings[0] == listings[1] == listings[2]
    assert str(tmp_path) not in json.dumps(
        json.loads((tmp_path / "here" / "manifest.json").read_text())
    )
    _, _, err = cli(*command, tmp_path / "killed", "--packing.failed", "leave-out")
    assert "rules.failed: 'auto' there, 'leave-out' now" in err

import json
import os
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import onav
from benchmarks.sources.drives import made_up
from benchmarks.sources.lerobot import COLOUR, DEPTH, write_lerobot
from onav.formats.dataset import Dataset
from onav.spec.streams import VELOCITIES
from tests.export.test_hub import hub_of
from tests.helpers import run_command
from tests.importing.helpers import arc, files_of, imported, poses_in

STATE = "observation.state"


def drives_with_commands(count=5, size=(32, 24)):
    """Each has another length, and goes at 0.8 m/s and 0.2 rad/s."""
    lengths = range(9, 9 + count)
    return [made_up(arc(n), np.tile([0.8, 0.2], (n, 1)), size, seed=n) for n in lengths]


def edit_info(root, edit):
    info = json.loads((root / "meta/info.json").read_text())
    edit(info)
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_videos_as_lerobot_encodes_them_stay_in_step(version, tmp_path):
    drives = drives_with_commands(size=(64, 64))
    for drive in drives:
        drive.pixels[:] = 16 * np.arange(len(drive.poses))[:, None, None, None]
    source = write_lerobot(tmp_path / "robot", drives, version, "av1")
    _, dataset = imported("lerobot", source, tmp_path / "data", pose=STATE, action="action")
    for entry, drive in zip(dataset.entries, drives, strict=True):
        stored = dataset.read(entry)
        shades = np.asarray(stored["rgb"]).mean(axis=(1, 2, 3))
        np.testing.assert_allclose(shades, 16 * np.arange(entry.steps), atol=5)
        depth = dataset.codecs["depth"].decompress(files_of(dataset, entry, "depth")[-1])
        assert np.median(abs(0.5 + 4.5 * depth - drive.metres[-1])) < 0.002
        np.testing.assert_allclose(stored[VELOCITIES], np.tile([0.8, 0.2, 0.25], (entry.steps, 1)))


def test_the_user_says_what_the_features_mean(tmp_path, cli):
    drives = drives_with_commands(2)
    for drive in drives:  # These are Habitat's axes, and degrees.
        x, y, yaw = drive.poses.T
        drive.poses = np.column_stack([-y, 0 * x, -x, np.degrees(yaw)])
    source = write_lerobot(tmp_path / "robot", drives, "v3.0", "images")

    def edit(info):
        info["features"][STATE] |= {"shape": [4], "names": {"axes": ["a", "b", "c", "degrees"]}}
        info["features"]["observation.images.wrist"] = info["features"][COLOUR]

    edit_info(source, edit)
    shown = cli("inspect", source)[1]
    assert f"  {STATE}: float32 [4] a b c degrees" in shown and f"{DEPTH}: depth image" in shown
    for options, complaint in [
        ({}, "Name the robot's pose in --pose"),
        ({"pose": STATE}, "does not show a pose"),
        ({"pose": "observation.sate"}, "Did you mean observation.state"),
        ({"pose": f"{STATE}:0,1,9"}, "9 is none of the values"),
        ({"action": STATE}, "does not show how a base moves"),
        ({"action": "action"}, f"Name a camera in --rgb: {COLOUR} or"),
        ({"action": "action", "rgb": DEPTH}, "is depth"),
        ({"pose": f"{STATE}:a,c,degrees", "rgb": COLOUR}, "faulty poses"),
    ]:
        with pytest.raises(onav.OnavError, match=complaint):
            imported("lerobot", source, tmp_path / "data", **options)
    picked = {"pose": f"{STATE}:c*-1,0*-1,degrees*0.0174533", "cameras": {"back_rgb": COLOUR}}
    _, dataset = imported("lerobot", source, tmp_path / "data", rgb=COLOUR, rate=2, **picked)
    np.testing.assert_allclose(poses_in(dataset, dataset.entries[0]), arc(9)[::2], atol=1e-4)
    assert list(dataset.codecs) == ["back_rgb", "depth", "rgb"]

    # Without odometry, the poses are where the commands lead.
    _, dataset = imported("lerobot", source, tmp_path / "blind", rgb=COLOUR, action="action")
    np.testing.assert_allclose(poses_in(dataset, dataset.entries[0]), arc(9), atol=1e-3)


def test_a_missing_or_short_video_costs_only_its_episodes(tmp_path):
    source = write_lerobot(tmp_path / "robot", drives_with_commands(3), "v2.1", "lossless")
    first, _, last = sorted(source.glob(f"videos/*/{COLOUR}/*.mp4"))
    first.replace(last)
    account, dataset = imported("lerobot", source, tmp_path / "data", pose=STATE)
    assert account["left_out"] == {"missing file": 1, "frames and steps differ": 1}
    assert [entry.episode_id for entry in dataset.entries] == ["1"]


def test_a_path_in_its_index_cannot_lead_out_of_the_folder(tmp_path):
    source = write_lerobot(tmp_path / "robot", drives_with_commands(2), "v2.1", "images")
    edit_info(source, lambda info: info.update(data_path="../robot/" + info["data_path"]))
    with pytest.raises(onav.OnavError, match="stays inside"):
        imported("lerobot", source, tmp_path / "data", pose=STATE)


def test_from_the_hub_it_is_the_same_dataset(tmp_path):
    source = tmp_path / "hub/datasets/lab/robot"
    write_lerobot(source, drives_with_commands(3), "v3.0", "lossless")
    _, local = imported("lerobot", source, tmp_path / "local", pose=STATE)
    server = hub_of(tmp_path / "hub")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    variables = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home")}
    try:
        url = "hf://datasets/lab/robot"
        assert f"{STATE}: float32 [3] x y yaw" in run_command("inspect", url, env=variables)
        options = ("--pose", STATE, "--out", tmp_path / "data", "--workers", 1)
        run_command("import", "lerobot", url, *options, env=variables)
    finally:
        server.shutdown()
    assert Dataset(tmp_path / "data").manifest.fingerprint == local.manifest.fingerprint


def test_a_fault_costs_only_its_own_task_or_line(tmp_path):
    poses = arc(30)
    poses[15:, 0] += 5
    drives = [made_up(poses, np.ones(30), seed=seed) for seed in range(3)]
    source = write_lerobot(tmp_path / "robot", drives, "v2.1", "images")
    path = source / "data/chunk-000/episode_000000.parquet"
    table = pq.read_table(path).drop_columns("task_index")
    pq.write_table(table.append_column("task_index", [np.arange(30) // 10]), path)
    first, *_ = (source / "meta/episodes.jsonl").read_text().splitlines()
    (source / "meta/episodes.jsonl").write_text(f'{first}\n{{"episode_index": 1, "length": null}}')
    account, dataset = imported("lerobot", source, tmp_path / "data", pose=STATE)
    assert [bytes(dataset.read(e)["goal_text"][0, :11]) for e in dataset.entries] == [
        b"Take way 0.",
        b"Take way 2.",
    ]
    assert account["frames_dropped"] == {"jump in pose": 10}
    cut, unread = (each["problem"] for each in account["left_out_or_cut"])
    assert "from its frame 10" in cut and "before step 5" in cut and "Line 2" in unread

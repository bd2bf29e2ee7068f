"""The traps of StreamVLN's, InternData's and GNM's layouts."""

import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import webdataset
from PIL import Image

import onav
from benchmarks.sources.drives import as_png, made_up, put
from benchmarks.sources.lerobot import write_lerobot
from benchmarks.sources.loose_frames import write_gnm, write_streamvln, write_vln_ce, write_vln_n1
from onav.data.corpus import Stored
from onav.formats.dataset import Dataset
from onav.ingest.importing.pickles import read_numbers
from onav.policies.saved import load_policy
from onav.spec.protocol import load_protocol
from onav.support.frame_operations import as_jpeg
from tests.importing.helpers import (
    ACTIONS,
    HERE,
    arc,
    files_of,
    frame_numbers,
    imported,
    poses_in,
    walks,
)
from tests.vlm.models import small_vlm


def texts_of(dataset):
    return [Stored(dataset, entry).goal_text("goal_text") for entry in dataset.entries]


def edit_annotations(root, edit):
    annotations = json.loads((root / "annotations.json").read_text())
    edit(annotations)
    (root / "annotations.json").write_text(json.dumps(annotations))


@pytest.mark.parametrize("first_number", [0, 1])
def test_streamvlns_labels_are_shifted_back_under_its_own_protocol(first_number, tmp_path, cli):
    drives = walks(2)
    source = write_streamvln(tmp_path / "R2R", drives, first_number)
    (source / "images/house0_r2r_000000/rgb/._001.jpg").write_text("A Mac made this.")
    account, dataset = imported("streamvln", source, tmp_path / "data")
    assert (account["files_copied"], account["files_encoded"]) == (24, 0)
    for entry, drive in zip(dataset.entries, drives, strict=True):
        assert files_of(dataset, entry) == drive.jpegs and entry.scene == drive.scene
        np.testing.assert_array_equal(dataset.read(entry)["labels"], ACTIONS)
    about = onav.inspect(tmp_path / "data")
    assert (about["protocol"], about["without_poses"]) == ("r2r-streamvln", 2)
    assert not about["encoders_and_protocol_assumed"]
    for path in (source, source / "annotations.json"):
        assert "read by: onav import streamvln\nepisodes: 2" in cli("inspect", path)[1]


def test_several_instructions_share_one_copy_of_their_frames(tmp_path):
    first, second = walks(2)
    first.instructions = ["Go left.", "बाएँ जाओ।"]
    source = write_streamvln(tmp_path / "R2R", [first, second])

    def edit(annotations):
        annotations.append(annotations[0] | {"id": 7, "instructions": "Turn, then stop."})
        annotations.append(annotations[1])

    edit_annotations(source, edit)
    account, dataset = imported("streamvln", source, tmp_path / "data")
    assert (account["episodes"], account["demonstrations"], account["steps"]) == (2, 4, 24)
    onav.encode(tmp_path / "data", tmp_path / "again", config="tiny-waypoints", runtime=HERE)
    for each in (dataset, Dataset(tmp_path / "again")):
        assert texts_of(each) == ["Go left.", "बाएँ जाओ।", "Turn, then stop.", "Take way 1."]
        assert [files_of(each, entry) for entry in each.entries[:3]] == [first.jpegs] * 3
        shard = each.folder / "shards/000000.tar"
        assert shard.read_bytes().count(first.jpegs[5]) == 1
    samples = list(webdataset.WebDataset([str(shard)], shardshuffle=False).decode("rgb8"))
    assert samples[2]["json"]["files_of"] == samples[0]["__key__"]


def test_bad_episodes_are_accounted_for_and_stop_no_other(tmp_path, caplog):
    drives = walks(9)
    drives[7].jpegs[4:9] = [drives[7].jpegs[3]] * 5
    source = write_streamvln(tmp_path / "R2R", drives)
    frames = sorted(source.glob("images/*/rgb"))
    shutil.rmtree(frames[0])
    (frames[1] / "005.jpg").unlink()
    (frames[2] / "003.jpg").write_bytes(drives[2].jpegs[2][:700])

    def edit(annotations):
        annotations[3]["actions"] = ACTIONS.tolist()
        annotations[4]["actions"][3] = 9
        annotations[5]["video"] = "../../elsewhere"
        del annotations[6]["actions"]

    edit_annotations(source, edit)
    account, dataset = imported("streamvln", source, tmp_path / "data")
    assert [entry.episode_id for entry in dataset.entries] == ["8"]
    problems = [(each["left_out"], each["problem"]) for each in account["left_out_or_cut"]]
    expected = [
        ("no frames", "holds no frames"),
        ("frames and steps differ", "without number 5"),
        ("damaged frame", "rgb frame 2"),
        ("faulty actions", "do not begin with -1"),
        ("faulty actions", "step 2 is 9"),
        ("unreadable", "stays inside"),
        ("unreadable", "`actions`"),
        ("stalled camera", "frames 3 to 8"),
    ]
    for (reason, problem), (wanted, part) in zip(problems, expected, strict=True):
        assert reason == wanted and part in problem
    assert str(tmp_path) not in (tmp_path / "data/account.json").read_text()
    assert "Some episodes were left out" in caplog.text


def test_annotations_alone_are_refused_with_what_they_lack(tmp_path):
    source = write_streamvln(tmp_path / "ScaleVLN", walks(2))
    shutil.rmtree(source / "images")
    with pytest.raises(onav.OnavError, match="no frames: 2, such as 0: .*rgb holds no frames"):
        imported("streamvln", source, tmp_path / "data")
    with pytest.raises(onav.OnavError, match="looks like what `onav import streamvln` reads"):
        imported("gnm", source, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_jpegs_are_encoded_again_only_for_another_size_or_quality(tmp_path):
    (drive,) = walks(1)
    drive.jpegs = [as_jpeg(frame, 92) for frame in drive.pixels]
    source = write_streamvln(tmp_path / "R2R", [drive])
    for number, (settings, copied, stored) in enumerate(
        [
            ({}, 12, (32, 92)),
            ({"frames.rgb.quality": 92}, 12, (32, 92)),
            ({"frames.rgb.quality": 60}, 0, (32, 60)),
            ({"frames.rgb.width": 16}, 0, (16, 75)),
        ]
    ):
        account, dataset = imported("streamvln", source, tmp_path / f"{number}", overrides=settings)
        codec = dataset.codecs["rgb"]
        assert (account["files_copied"], (codec.width, codec.settings.quality)) == (copied, stored)
        corners = np.asarray(dataset.read(dataset.entries[0])["rgb"])[:, :6, :6]
        np.testing.assert_allclose(corners.mean(axis=(1, 2, 3)), np.arange(12), atol=3)


def test_interndatas_views_instructions_and_parts(tmp_path):
    drives = walks(2)
    drives[0].instructions = ["One.", "Two."]
    source = write_vln_ce(tmp_path / "all/vln_ce/r2r", drives)
    for folder in source.glob("*/videos/*/*.125cm_0deg"):
        shutil.copytree(folder, str(folder).replace("125cm_0deg", "60cm_15deg"))
    _, level = imported("interndata", source, tmp_path / "level")
    assert texts_of(level) == ["One.", "Two.", "Take way 1."]
    assert onav.inspect(level.folder)["protocol"] == "r2r-internvla"
    options = {"rgb": "60cm_15deg", "overrides": {"frames.depth": None}}
    _, low = imported("interndata", source, tmp_path / "low", **options)
    camera = low.manifest.inputs.protocol.camera
    assert (camera.elevation, camera.pitch_degrees, list(low.codecs)) == (0.6, -15, ["rgb"])
    with pytest.raises(onav.OnavError, match="choose from 125cm_0deg, 60cm_15deg"):
        imported("interndata", source, tmp_path / "none", rgb="60cm_30deg")

    other = write_vln_n1(tmp_path / "all/vln_n1", [made_up(arc(12))])
    _, dataset = imported("interndata", other, tmp_path / "n1")
    camera = dataset.manifest.inputs.protocol.camera
    assert (camera.elevation, camera.pitch_degrees, camera.hfov_degrees) == (0.6, -15, 90)
    with pytest.raises(onav.OnavError, match="both vln_ce and vln_n1"):
        imported("interndata", tmp_path / "all", tmp_path / "both")


def test_interndatas_poses_that_are_out_of_step_are_found(tmp_path):
    drives = walks(2)
    drives[0].poses = np.vstack([drives[0].poses[1:], drives[0].poses[-1:]])
    account, _ = imported("interndata", write_vln_ce(tmp_path / "r2r", drives), tmp_path / "data")
    (outcome,) = account["left_out_or_cut"]
    assert outcome["episode"] == "house0/0" and "a row early" in outcome["problem"]


def test_what_internnavs_own_converter_writes(tmp_path):
    (drive,) = walks(1)
    drive.instructions = [json.dumps({"instruction": "Go on."})]
    drive.actions = np.array(drive.shifted_actions)
    root = write_lerobot(tmp_path / "r2r/17DRP5sb8fy/000577", [drive], "v2.1", "images")
    for step, jpeg in enumerate(drive.jpegs, start=1):
        put(root / f"videos/chunk-000/{step:03d}.jpg", jpeg)
    _, dataset = imported("interndata", tmp_path / "r2r", tmp_path / "data")
    (entry,) = dataset.entries
    assert (entry.scene, texts_of(dataset)) == ("17DRP5sb8fy", ["Go on."])
    assert files_of(dataset, entry) == drive.jpegs
    np.testing.assert_array_equal(dataset.read(entry)["labels"], ACTIONS)


POSES = arc(12)
PICKLED = {
    "lists": {"position": POSES[:, :2].tolist(), "yaw": POSES[:, 2].tolist()},
    "lists of arrays": {"position": list(POSES[:, :2]), "yaw": list(POSES[:, 2]), "more": ["a"]},
    "columns": {"position": np.asfortranarray(POSES[:, :2], ">f4"), "yaw": POSES[:, 2:]},
    "objects": {"position": POSES[:, :2].astype(object), "yaw": POSES[:, 2].astype(object)},
}


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("form", PICKLED)
def test_gnms_pickles_hold_lists_or_arrays(form, protocol, tmp_path):
    (tmp_path / "poses.pkl").write_bytes(pickle.dumps(PICKLED[form], protocol))
    position, yaw = read_numbers(tmp_path / "poses.pkl", ("position", "yaw"))
    np.testing.assert_allclose(np.column_stack([position, yaw]), POSES, atol=1e-6)


def test_a_pickle_runs_nothing_and_cannot_fill_the_memory(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = write_gnm(tmp_path / "gnm", [made_up(POSES, seed=seed) for seed in range(3)])
    (source / "house0_0/traj_data.pkl").write_bytes(pickle.dumps({"position": Trap()}))
    endless = [[[0.0] * 10_000] * 10_000] * 10_000
    (source / "house1_1/traj_data.pkl").write_bytes(pickle.dumps({"position": endless}))
    account, dataset = imported("gnm", source, tmp_path / "data")
    first, second = (each["problem"] for each in account["left_out_or_cut"])
    assert "would run posix.mkdir" in first and "rows of up to" in second
    assert len(dataset.entries) == 1 and not (tmp_path / "ran").exists()


def test_gnm_needs_no_option_to_train_waypoints(tmp_path, cli):
    drives = [made_up(arc(14), seed=seed) for seed in range(3)]
    source = write_gnm(tmp_path / "gnm/recon", drives)
    for step, frame in enumerate(drives[2].pixels):  # Another dataset's frames are square.
        buffer = io.BytesIO()
        Image.fromarray(np.pad(frame, ((4, 4), (0, 0), (0, 0)))).save(buffer, "JPEG", quality=95)
        put(source / "house2_2" / f"{step}.jpg", buffer.getvalue())
    put(source / "house1_1/14.jpg", as_png(drives[1].pixels[0]))
    status, out, _ = cli("import", "gnm", source.parent, "--out", tmp_path / "data", "--workers", 0)
    assert status == 0 and "frames dropped: without a pose 1" in out
    dataset = Dataset(tmp_path / "data")
    assert files_of(dataset, dataset.entries[0]) == drives[0].jpegs
    cropped = np.asarray(dataset.read(dataset.entries[2])["rgb"])
    np.testing.assert_allclose(cropped[:, 2, 2, 0], np.arange(14), atol=6)
    np.testing.assert_allclose(poses_in(dataset, dataset.entries[0]), arc(14), atol=1e-5)
    policy = onav.train("tiny-waypoints", dataset.folder, tmp_path / "run", steps=2, devices=1)
    assert np.isfinite(onav.validate(policy, dataset.folder)["waypoint_error"])

    put(tmp_path / "train/traj_names.txt", "house1_1\r\nabsent_0\r\n")
    account, dataset = imported("gnm", source.parent, tmp_path / "split", split=tmp_path / "train")
    assert [entry.episode_id for entry in dataset.entries] == ["recon/house1_1"]
    assert account["left_out_or_cut"][0]["episode"] == "absent_0"


def test_a_trajectory_without_a_goal_is_cut_around_what_is_wrong(tmp_path):
    poses = arc(40)
    poses[10:, :2] += 5
    drive = made_up(poses)
    source = write_gnm(tmp_path / "gnm", [drive])
    for step in range(21, 25):
        put(source / f"house0_0/{step}.jpg", drive.jpegs[20])
    put(source / "house0_0/32.jpg", "")
    account, dataset = imported("gnm", source, tmp_path / "data")
    parts = [range(10), range(10, 21), range(25, 32), range(33, 40)]
    assert frame_numbers(dataset, drive) == list(map(list, parts))
    assert account["cuts"] == {"jump in pose": 1, "stalled camera": 1, "damaged frame": 1}
    assert account["frames_dropped"] == {"stalled camera": 4, "damaged frame": 1}
    with pytest.raises(onav.OnavError, match="it has a goal, and a jump in pose before step 10"):
        imported("gnm", source, tmp_path / "whole", goal="dock")
    # A folder in which nothing was kept takes another try.
    assert imported("gnm", source, tmp_path / "whole")[0] == account


def test_a_missing_file_of_vln_n1_puts_no_episode_out_of_step(tmp_path):
    drives = [made_up(arc(12), seed=seed) for seed in (0, 0, 1, 2)]
    source = write_vln_n1(tmp_path / "vln_n1", drives)
    next(source.glob("*/house0/videos/*/*rgb/episode_000000_003.jpg")).unlink()
    next(source.glob("*/house1/meta/episodes_stats.jsonl")).write_text("")
    account, dataset = imported("interndata", source, tmp_path / "data")
    assert account["left_out"] == {"missing file": 2, "unreadable": 1}
    assert [entry.scene for entry in dataset.entries] == ["house2"]


def test_a_pickle_cannot_claim_a_large_memo(tmp_path):
    (tmp_path / "poses.pkl").write_bytes(b"\x80\x02}r" + (2**25).to_bytes(4, "little") + b".")
    with pytest.raises(ValueError, match="far larger than its file"):
        read_numbers(tmp_path / "poses.pkl", ())


def test_r2r_vlm_trains_on_streamvlns_data_and_keeps_its_protocol(models, tmp_path):
    imported("streamvln", write_streamvln(tmp_path / "R2R", walks(2)), tmp_path / "data")
    settings = small_vlm(models / "qwen2_5_vl") | {"batch_size": 2, "loader_workers": 0}
    options = {"overrides": settings, "steps": 1, "devices": 1}
    policy = onav.train("r2r-vlm", tmp_path / "data", tmp_path / "run", **options)
    assert load_policy(policy).card.inputs.protocol == load_protocol("r2r-streamvln")

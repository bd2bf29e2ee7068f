import numpy as np
import pytest
import shapely

import onav
from benchmarks.sources.drives import made_up, poses_of
from benchmarks.sources.loose_frames import write_gnm
from onav.ingest.importing.follower import follow
from onav.ingest.velocities import commanded_poses
from onav.spec.protocol import load_protocol
from tests.importing.helpers import frame_numbers, imported


def drive_of(commands, seconds):
    return commanded_poses(np.column_stack([commands, np.full(len(commands), seconds)]))


@pytest.mark.parametrize("protocol", ["hm3d-small", "r2r"])
@pytest.mark.parametrize("seconds", [1 / 30, 0.25, 0.7])
def test_a_replay_stays_near_a_long_winding_path(protocol, seconds):
    protocol = load_protocol(protocol)
    random = np.random.default_rng(0)
    stretches = np.column_stack([random.choice([0, 0.3, 0.6], 60), random.normal(0, 0.4, 60)])
    poses = drive_of(np.repeat(stretches, round(3 / seconds), axis=0), seconds)
    actions, frames, _, end, drift = follow(poses, protocol)
    replay = poses_of(actions, protocol.turn_degrees)
    distances = shapely.distance(shapely.LineString(poses[:, :2]), shapely.points(replay[:, :2]))
    assert end == len(poses) and drift == pytest.approx(distances.max()) and drift < 0.2
    assert np.linalg.norm(replay[-1, :2] - poses[-1, :2]) < 0.25
    # Each action labels a frame that was taken about where the replay stands.
    errors = replay[:-1] - poses[frames]
    assert np.linalg.norm(errors[:, :2], axis=1).max() < 0.25 + 0.6 * seconds
    assert np.median(np.abs(errors[:, 2])) < np.radians(protocol.turn_degrees) / 2
    # It does not zigzag.
    needed = np.abs(np.diff(poses[:, 2])).sum() / np.radians(protocol.turn_degrees)
    assert np.sum(actions != 1) < 1.3 * needed


def test_reversing_cuts_a_run_and_teaches_no_stop(tmp_path):
    drive = made_up(drive_of(np.repeat([[1, 0], [-1, 0], [1, 0]], [20, 3, 20], axis=0), 0.25))
    source = write_gnm(tmp_path / "gnm", [drive])
    account, dataset = imported("gnm", source, tmp_path / "data", discrete_actions=True)
    assert frame_numbers(dataset, drive) == [list(range(20)), list(range(23, 42))]
    assert [entry.label_counts[:2] for entry in dataset.entries] == [(0, 20), (0, 19)]
    assert account["cuts"] == {"reversing or moving sideways": 1} and account["largest_drift"] == 0
    with pytest.raises(onav.OnavError, match="reverses or moves sideways before step 23"):
        imported("gnm", source, tmp_path / "other", discrete_actions=True, goal="dock")


def test_sparse_frames_come_twice_and_no_step_looks_blocked(tmp_path):
    drive = made_up(drive_of(np.tile([1.5, 0.0], (20, 1)), 0.25))
    source = write_gnm(tmp_path / "gnm", [drive])
    _, dataset = imported("gnm", source, tmp_path / "data", discrete_actions=True)
    (numbers,) = frame_numbers(dataset, drive)
    assert len(numbers) == 28 and set(numbers) == set(range(19))
    stored = dataset.read(dataset.entries[0])
    np.testing.assert_allclose(np.diff(stored["gps"][:, 0]), 0.25)
    assert not stored["context"][:, -1].any()

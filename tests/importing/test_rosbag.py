import errno
import struct
from pathlib import Path

import numpy as np
import pytest

import onav
from benchmarks.sources.bags import Messages, Received
from benchmarks.sources.drives import as_png, depth_png, made_up
from onav.ingest.importing import ros_topics, rosbag
from onav.ingest.importing.ros_images import picture_in
from onav.spec.motions import seen_from
from onav.spec.streams import VELOCITIES
from tests.importing.helpers import frame_numbers, imported, poses_in

ROS2 = Messages("mcap")
CAMERA = "/camera/image_raw/compressed"
FRAMES = made_up(np.zeros((250, 3)))


def on_arc(seconds):
    """The robot goes at 0.5 m/s and turns at 0.4 rad/s, so its yaw passes half a turn."""
    yaw = 0.4 * seconds
    return np.array([1.25 * np.sin(yaw), 1.25 - 1.25 * np.cos(yaw), yaw])


def camera(seconds, messages=ROS2, offset=0.0):
    """Frame n is taken at n / 10 + 0.013 s, and arrives 0.2 s later."""
    times = enumerate(np.arange(seconds * 10) / 10 + 0.013)
    return [
        Received(time + 0.2, CAMERA, messages.compressed(time + offset, FRAMES.jpegs[number]))
        for number, time in times
    ]


def odometry(seconds, pose_at=on_arc, messages=ROS2):
    times = np.arange(seconds * 25) / 25
    return [Received(time, "/odom", messages.odometry(time, pose_at(time))) for time in times]


def import_bag(folder, received, messages=ROS2, **options):
    return imported("rosbag", messages.write(folder / "bag", received), folder / "data", **options)


def require_true_poses(dataset, pose_at=on_arc):
    for entry, numbers in zip(dataset.entries, frame_numbers(dataset, FRAMES), strict=True):
        true = np.array([pose_at(number / 10 + 0.013) for number in numbers])
        np.testing.assert_allclose(poses_in(dataset, entry), seen_from(true[0], true), atol=2e-3)


@pytest.mark.parametrize("storage", ["ros1", "sqlite3", "mcap"])
def test_stamps_bring_frames_poses_and_commands_to_one_clock(storage, tmp_path, cli):
    messages = Messages(storage)
    received = camera(12, messages) + odometry(12, messages=messages)
    received.append(Received(0, "/camera/camera_info", messages.camera_info(32, 24, 16)))
    for time in np.arange(80) / 10:
        received.append(Received(time, "/cmd_vel", messages.twist(0.5 + 0.1 * (time >= 4), 0.4)))
    account, dataset = import_bag(tmp_path, received, messages, rate=5)
    assert frame_numbers(dataset, FRAMES) == [list(range(0, 120, 2))]
    assert account["frames_dropped"] == {"between the chosen frames": 60}
    require_true_poses(dataset)
    velocities = dataset.read(dataset.entries[0])[VELOCITIES]
    expected = [[0.5, 0.4, 0.2], [0.5065, 0.4, 0.2], [0.6, 0.4, 0.2]]
    np.testing.assert_allclose(velocities[18:21], expected, atol=1e-4)
    assert np.isnan(velocities[45:, :2]).all()  # The last command has run out by then.
    assert dataset.manifest.inputs.protocol.camera.hfov_degrees == 90
    shown = cli("inspect", next(tmp_path.glob("bag*")))[1]
    assert "  /odom: nav_msgs/Odometry, 24.8 Hz" in shown and "jpeg compressed" in shown


def test_poses_come_through_a_chain_of_tf(tmp_path):
    received = camera(6)
    received.append(Received(0, "/tf_static", ROS2.tf(0, "base_footprint", "base_link", (0, 0, 1))))
    for time in np.arange(160) / 25:
        footprint = on_arc(time) - (0, 0, 1)
        received.append(Received(time, "/tf", ROS2.tf(time, "odom", "base_footprint", footprint)))
        received.append(Received(time, "/tf", ROS2.tf(time, "odom", "map", (3, -2, 0.7))))
    bag = ROS2.write(tmp_path / "bag", received)
    require_true_poses(imported("rosbag", bag, tmp_path / "data", pose="map:base_link")[1])
    with pytest.raises(onav.OnavError, match="It moves odom:base_footprint, odom:map"):
        imported("rosbag", bag, tmp_path / "other", pose="odom:arm")
    # By default it takes the frame that odom moves, which here does not face the way it goes.
    with pytest.raises(onav.OnavError, match="does not move the way that yaw points"):
        imported("rosbag", bag, tmp_path / "other")


def test_gaps_jumps_and_stalls_cut_a_run(tmp_path):
    def pose_at(seconds):
        stalled = 15 if 15 < seconds < 17 else seconds
        return on_arc(stalled) + np.array([0.6, 0, 0]) * (seconds > 11.97)

    received = [each for each in camera(20) if not 3 < each.seconds < 4.2]
    received += [each for each in odometry(21, pose_at) if not 7 < each.seconds < 8]
    account, dataset = import_bag(tmp_path, received, rate=10)
    ends = [(numbers[0], numbers[-1]) for numbers in frame_numbers(dataset, FRAMES)]
    assert ends == [(0, 27), (40, 69), (80, 119), (120, 150), (170, 199)]
    assert account["cuts"] == {"gap in time": 2, "jump in pose": 2}
    assert account["frames_dropped"] == {"without a pose": 10, "stalled odometry": 19}
    require_true_poses(dataset, pose_at)


def test_turns_on_the_spot_are_kept_and_long_waits_are_not(tmp_path):
    def pose_at(seconds):
        """It goes 1.5 m, turns by 1.5 rad, waits for 8 s, and goes 1.5 m."""
        yaw = 0.5 * np.clip(seconds - 3, 0, 3)
        on = 0.5 * max(0, seconds - 14)
        return np.array([0.5 * min(seconds, 3) + on * np.cos(yaw), on * np.sin(yaw), yaw])

    bag = ROS2.write(tmp_path / "bag", camera(17) + odometry(18, pose_at))
    _, by_rate = imported("rosbag", bag, tmp_path / "rate", rate=2)
    assert frame_numbers(by_rate, FRAMES) == [[*range(0, 81, 5), *range(145, 170, 5)]]
    _, by_distance = imported("rosbag", bag, tmp_path / "distance", distance=0.5)
    assert frame_numbers(by_distance, FRAMES) == [[0, 10, 20, 36, 42, 48, 54, 60, 150, 160]]
    require_true_poses(by_distance, pose_at)


def test_a_camera_with_a_clock_of_its_own_is_refused_with_the_cure(tmp_path):
    received = camera(4, offset=3600) + odometry(5)
    with pytest.raises(onav.OnavError, match=r"rgb are \+3,599.8 s from .*--clock received"):
        import_bag(tmp_path, received)
    _, dataset = imported("rosbag", tmp_path / "bag", tmp_path / "data", clock="received")
    require_true_poses(dataset, lambda seconds: on_arc(seconds + 0.2))


def test_a_simulation_that_restarts_its_clock_gives_two_runs(tmp_path):
    once = camera(4) + odometry(5)
    again = [each._replace(seconds=each.seconds + 6) for each in once]
    _, dataset = import_bag(tmp_path, once + again, rate=10)
    first, second = frame_numbers(dataset, FRAMES)
    assert first == list(range(40)) and second == first[-len(second) :] and len(second) > 35
    require_true_poses(dataset)


def test_a_long_bag_is_shared_out_and_loses_no_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(rosbag, "_LONGEST_STRETCH", 9 * 10**9)
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 50")
    received = camera(24) + odometry(25)
    account, dataset = import_bag(tmp_path, received, rate=10, protocol=tmp_path / "short.yaml")
    assert account["episodes"] == len(dataset.manifest.shards) == 3 and len(dataset.entries) == 6
    assert np.concatenate(frame_numbers(dataset, FRAMES)).tolist() == list(range(240))
    require_true_poses(dataset)


def test_a_bag_says_what_it_lacks_and_stops_no_other(tmp_path):
    second = [each._replace(topic="/back/compressed") for each in camera(2)]
    for name, received in {
        "blind": odometry(2),
        "lost": camera(2),
        "sound": camera(2) + odometry(3),
        "two_eyed": camera(2) + second + odometry(3),
    }.items():
        ROS2.write(tmp_path / "bags" / name, received)
    (tmp_path / "bags/cut.mcap").write_bytes(
        next(tmp_path.glob("*/sound/*.mcap")).read_bytes()[:999]
    )
    (tmp_path / "bags/sound/metadata.yaml").unlink()  # As a recorder that is killed leaves it.
    account, dataset = imported("rosbag", tmp_path / "bags", tmp_path / "data")
    assert [entry.scene for entry in dataset.entries] == ["sound/sound.mcap"]
    blind, cut, lost, two_eyed = account["left_out_or_cut"]
    assert "no colour camera" in blind["problem"] and cut["left_out"] == "unreadable"
    assert "no topic of odometry" in lost["problem"]
    assert two_eyed["problem"] == f"name one in --rgb: /back/compressed or {CAMERA}"
    cameras = {"rgb": CAMERA, "cameras": {"back_rgb": "back/compressed"}}
    _, dataset = imported("rosbag", tmp_path / "bags/two_eyed", tmp_path / "both", **cameras)
    assert list(dataset.codecs) == ["back_rgb", "rgb"]


ORANGE = np.tile(np.uint8([200, 120, 40]), (8, 8, 1))
METRES = np.linspace(0.5, 4, 64).reshape(8, 8)


@pytest.mark.parametrize(
    "message",
    [
        ROS2.image(0, ORANGE, "rgb8", padding=3),
        ROS2.image(0, np.dstack([ORANGE[..., ::-1], ORANGE[..., :1]]), "bgra8"),
        ROS2.image(0, np.tile(np.uint8([[200, 120], [120, 40]]), (4, 4)), "bayer_rggb8"),
        ROS2.image(0, np.tile(np.uint8([[132, 81], [132, 169]]), (8, 4, 1)), "yuv422_yuy2"),
        ROS2.image(0, np.tile(np.uint8([[81, 132], [169, 132]]), (8, 4, 1)), "yuv422"),
        ROS2.compressed(0, as_png(ORANGE[..., ::-1].copy()), "rgb8; png compressed rgb8"),
    ],
)
def test_colour_encodings(message):
    np.testing.assert_allclose(picture_in(message, as_depth=False), ORANGE, atol=3)


@pytest.mark.parametrize(
    "message",
    [
        ROS2.image(0, np.rint(METRES * 1000).astype(">u2"), "16UC1", padding=2),
        ROS2.image(0, METRES.astype(np.float32), "32FC1"),
        ROS2.compressed(0, depth_png(METRES), "16UC1; png compressed"),
        ROS2.compressed(0, bytes(12) + depth_png(METRES), "16UC1; compressedDepth png"),
        ROS2.compressed(
            0,
            struct.pack("<iff", 0, 10_100, -1009) + depth_png(10_100 / METRES - 1009, 1),
            "32FC1; compressedDepth",
        ),
    ],
)
def test_depth_encodings(message):
    np.testing.assert_allclose(picture_in(message, as_depth=True), METRES, atol=1e-3)


def straight(speed_at):
    """Return the pose at any time of a robot that has this speed along x."""
    times = np.arange(0, 30, 0.01)
    metres = np.append(0, np.cumsum(speed_at(times)[:-1]) * 0.01)
    return lambda seconds: np.array([np.interp(seconds, times, metres), 0, 0])


def test_a_dash_after_parking_and_a_short_reverse_are_sound(tmp_path):
    pose_at = straight(lambda time: 5.0 * ((time > 20) & (time < 21.5)) - 1.0 * (time > 22.5))
    received = [each for each in camera(25) if not 22 < each.seconds < 23] + odometry(26, pose_at)
    account, dataset = import_bag(tmp_path, received, rate=10)
    assert account["cuts"] == {"gap in time": 1} and len(dataset.entries) == 2
    assert set(range(201, 215)) < set(frame_numbers(dataset, FRAMES)[0])


def test_commands_that_the_robot_does_not_follow_are_no_labels(tmp_path):
    def commands(until):
        times = np.arange(120) / 10
        return [
            Received(t, "/cmd_vel", ROS2.twist(*np.multiply((0.5, 0.4), t < until))) for t in times
        ]

    for name, until, known in (("joystick", 0, 0), ("takeover", 8, 80)):
        received = camera(12) + odometry(13) + commands(until)
        account, dataset = import_bag(tmp_path / name, received, rate=10)
        linear = dataset.read(dataset.entries[0])[VELOCITIES][:-1, 0]
        assert np.isfinite(linear).sum() == known and account["commands_dropped"] >= 119 - known
    with pytest.raises(onav.OnavError, match="linear velocity asks for 0 times"):
        imported("rosbag", tmp_path / "joystick/bag", tmp_path / "named", action="/cmd_vel")


def test_a_recorders_clock_that_is_set_forward_makes_no_empty_episodes(tmp_path):
    received = [
        each._replace(seconds=each.seconds + 86_400 * (each.seconds > 4))
        for each in camera(8) + odometry(9)
    ]
    account, _ = import_bag(tmp_path, received, rate=10)
    assert account["episodes"] == account["imported"] == 2 and account["steps"] > 75


def test_a_failing_disk_shows_through_the_librarys_own_error(tmp_path, monkeypatch):
    def failing(path, *arguments, **options):
        if path == bag:
            raise OSError(errno.EIO, "Input/output error")
        return sound(path, *arguments, **options)

    sound = Path.open
    bag = Messages("ros1").write(tmp_path / "bag", camera(1, Messages("ros1")))
    monkeypatch.setattr(ros_topics, "refuse_lfs_pointer", id)  # It would meet the error first.
    monkeypatch.setattr(Path, "open", failing)
    with pytest.raises(OSError, match="Input/output"):
        imported("rosbag", bag, tmp_path / "data")


def test_a_namespaced_robot_with_slow_depth_needs_no_option(tmp_path, caplog):
    received = camera(6)
    for time in np.arange(160) / 25:
        moved = ROS2.tf(time, "r1/odom", "r1/base_link", on_arc(time))
        received.append(Received(time, "/r1/tf", moved))
        received.append(Received(time, "/r1/cmd_vel_unstamped", ROS2.twist(0.5, 0.4)))
    for time in np.arange(12) / 2:
        depth = ROS2.image(time, np.float32(METRES + time / 10), "32FC1")
        received.append(Received(time, "/r1/depth", depth))
    caplog.set_level("INFO", "onav")
    account, dataset = import_bag(tmp_path, received, rate=5)
    assert (account["frames_a_second"], list(dataset.codecs)) == (5, ["rgb"])
    assert (
        "commands from /r1/cmd_vel_unstamped, poses from tf's r1/odom:r1/base_link" in caplog.text
    )
    account, dataset = imported("rosbag", tmp_path / "bag", tmp_path / "both", depth="/r1/depth")
    assert account["frames_a_second"] == 2
    assert dataset.codecs["depth"].stream.shape == (24, 32, 1)

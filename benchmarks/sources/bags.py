"""Bags of ROS 1, and of ROS 2 with sqlite or MCAP."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from benchmarks.sources.drives import Drive

RECORDERS_START = 1_700_000_000
"""The recorder's clock shows this when the robot's shows 100 s, as in a simulation."""
_ROBOTS_START = 100


class Received(NamedTuple):
    seconds: float
    topic: str
    message: Any


class Messages:
    """Makes the messages of one generation of ROS. Times are seconds from the recording's start."""

    def __init__(self, storage: str) -> None:
        self.storage = storage
        self.is_ros1 = storage == "ros1"
        self.store = get_typestore(Stores.ROS1_NOETIC if self.is_ros1 else Stores.ROS2_HUMBLE)
        if self.is_ros1:
            definition = "geometry_msgs/TransformStamped[] transforms"
            self.store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))

    def new(self, name: str, *fields: Any) -> Any:
        return self.store.types[name.replace("/", "/msg/")](*fields)

    def header(self, seconds: float, frame: str = "camera") -> Any:
        stamp = divmod(round((_ROBOTS_START + seconds) * 1e9), 10**9)
        sequence = [0] if self.is_ros1 else []
        time = self.new("builtin_interfaces/Time", *stamp)
        return self.new("std_msgs/Header", *sequence, time, frame)

    def image(self, seconds: float, values: np.ndarray, encoding: str, padding: int = 0) -> Any:
        height, width = values.shape[:2]
        rows = np.ascontiguousarray(values).reshape(height, -1).view(np.uint8)
        rows = np.pad(rows, ((0, 0), (0, padding)))
        layout = (encoding, int(values.dtype.byteorder == ">"), rows.shape[1])
        header = self.header(seconds)
        return self.new("sensor_msgs/Image", header, height, width, *layout, rows.ravel())

    def compressed(self, seconds: float, data: bytes, kind="rgb8; jpeg compressed bgr8") -> Any:
        content = np.frombuffer(data, np.uint8)
        return self.new("sensor_msgs/CompressedImage", self.header(seconds), kind, content)

    def camera_info(self, width: int, height: int, focal_length: float) -> Any:
        intrinsic = np.array([focal_length, 0, width / 2, 0, focal_length, height / 2, 0, 0, 1])
        optics = ("plumb_bob", np.zeros(5), intrinsic, np.eye(3).ravel(), np.zeros(12))
        region = self.new("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        size = (self.header(0), height, width)
        return self.new("sensor_msgs/CameraInfo", *size, *optics, 0, 0, region)

    def _rotation(self, yaw: float) -> Any:
        yaw = math.remainder(yaw, math.tau)
        return self.new("geometry_msgs/Quaternion", 0, 0, math.sin(yaw / 2), math.cos(yaw / 2))

    def twist(self, linear: float, angular: float) -> Any:
        vectors = (self.new("geometry_msgs/Vector3", *v) for v in ((linear, 0, 0), (0, 0, angular)))
        return self.new("geometry_msgs/Twist", *vectors)

    def odometry(self, seconds: float, pose: Iterable[float]) -> Any:
        x, y, yaw = pose
        point = self.new("geometry_msgs/Point", x, y, 0)
        placed = self.new("geometry_msgs/Pose", point, self._rotation(yaw))
        return self.new(
            "nav_msgs/Odometry",
            self.header(seconds, "odom"),
            "base_link",
            self.new("geometry_msgs/PoseWithCovariance", placed, np.zeros(36)),
            self.new("geometry_msgs/TwistWithCovariance", self.twist(0, 0), np.zeros(36)),
        )

    def tf(self, seconds: float, parent: str, child: str, pose: Iterable[float]) -> Any:
        x, y, yaw = pose
        shift = self.new("geometry_msgs/Vector3", x, y, 0)
        transform = self.new("geometry_msgs/Transform", shift, self._rotation(yaw))
        header = self.header(seconds, parent)
        stamped = self.new("geometry_msgs/TransformStamped", header, child, transform)
        return self.new("tf2_msgs/TFMessage", [stamped])

    def of_drive(self, drive: Drive, rate: float = 4, raw: bool = False) -> Iterator[Received]:
        """Give a drive's messages. Frames arrive later than the next pose does."""
        for step, pose in enumerate(drive.poses):
            seconds = step / rate
            late = seconds + 0.3
            yield Received(seconds, "/odom", self.odometry(seconds, pose))
            if raw:
                colour = self.image(seconds, drive.pixels[step, ..., ::-1], "bgr8", padding=2)
                yield Received(late, "/camera/image_raw", colour)
            else:
                colour = self.compressed(seconds, drive.jpegs[step])
                yield Received(late, "/camera/image_raw/compressed", colour)
            depth = self.image(seconds, drive.metres[step].astype(np.float32), "32FC1")
            yield Received(late, "/depth/image_raw", depth)

    def write(self, path: Path, received: Iterable[Received]) -> Path:
        """Write a bag. A list is put in order, and any other messages must come in order."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.is_ros1:
            path = path.with_suffix(".bag")
            writer = rosbag1.Writer(path)
        else:
            plugin = rosbag2.StoragePlugin[self.storage.upper()]
            writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
        serialize = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        if isinstance(received, list):
            received = sorted(received, key=lambda each: each.seconds)
        connections = {}
        with writer:
            for seconds, topic, message in received:
                kind = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, kind, typestore=self.store)
                time = RECORDERS_START * 10**9 + round(seconds * 1e9)
                writer.write(connections[topic], time, serialize(message, kind))
        return path


def write_bags(root: Path, drives: list[Drive], storage: str, raw: bool = False) -> Path:
    messages = Messages(storage)
    for number, drive in enumerate(drives):
        messages.write(root / f"drive_{number}", list(messages.of_drive(drive, raw=raw)))
    return root

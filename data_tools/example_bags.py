"""Write ROS 2 bags of a made-up robot: python data_tools/example_bags.py OUT

A scripted driver wanders among pillars, and steers around them. The bags go into OUT/train
and OUT/test. It needs the extra `import`.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from onav.support.extras import missing_extra

try:
    from rosbags.rosbag2 import StoragePlugin, Writer
    from rosbags.typesys import Stores, get_typestore
except ModuleNotFoundError:
    raise SystemExit(missing_extra("import", "Writing bags")) from None

TYPES = get_typestore(Stores.ROS2_HUMBLE)
WIDTH = 160
HEIGHT = 120
FOCAL_LENGTH = 96.0
TICKS_A_SECOND = 20
PILLAR_RADIUS = 0.25


def new(name: str, *fields: Any) -> Any:
    return TYPES.types[name.replace("/", "/msg/")](*fields)


def draw_pillars(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return their places, as complex numbers, and their colours."""
    grid = np.mgrid[-10:11:2, -10:11:2].reshape(2, -1).T
    pillars = (grid + random.uniform(-0.3, 0.3, grid.shape)) @ [1, 1j]
    colours = random.integers(0, 200, (len(pillars), 3))
    return pillars, colours


def view(pillars: np.ndarray, colours: np.ndarray) -> bytes:
    """Draw pillars that are given as complex numbers: so far ahead, and so far to the left."""
    frame = np.full((HEIGHT, WIDTH, 3), 215, np.uint8)
    frame[HEIGHT // 2 :] = (120, 105, 90)
    for index in np.argsort(-pillars.real):
        if pillars[index].real > 0.1:
            scale = FOCAL_LENGTH / pillars[index].real
            middle = WIDTH / 2 - pillars[index].imag * scale
            columns = abs(np.arange(WIDTH) - middle) < PILLAR_RADIUS * scale
            rows = abs(np.arange(HEIGHT) - HEIGHT / 2) < 0.6 * scale
            frame[np.ix_(rows, columns)] = colours[index]
    return bytes(simplejpeg.encode_jpeg(frame, 80))


def steer(goal: complex, pillars: np.ndarray) -> tuple[float, float]:
    """Return the linear and the angular velocity. The goal pulls, and near pillars push."""
    nearness = np.clip(1 - abs(pillars), 0, None) * (pillars.real > 0)
    angle = np.angle(goal) - 4 * (nearness * np.sign(pillars.imag)).sum()
    return 0.5 * max(0.0, math.cos(angle)), float(np.clip(1.5 * angle, -0.8, 0.8))


def drive(seed: int, seconds: int) -> Iterator[tuple[int, str, Any]]:
    """Yield each message with its nanoseconds and its topic."""
    random = np.random.default_rng(seed)
    pillars, colours = draw_pillars(random)
    place = goal = 0j
    yaw = 0.0
    for tick in range(seconds * TICKS_A_SECOND):
        while abs(goal - place) < 1:
            goal = complex(*random.uniform(-6, 6, 2))
        seen = (np.append(pillars, goal) - place) * np.exp(-1j * yaw)
        linear, angular = steer(seen[-1], seen[:-1])

        time = 1_700_000_000 * 10**9 + tick * 10**9 // TICKS_A_SECOND
        header = new(
            "std_msgs/Header", new("builtin_interfaces/Time", *divmod(time, 10**9)), "odom"
        )
        speeds = new("geometry_msgs/Vector3", linear, 0, 0)
        twist = new("geometry_msgs/Twist", speeds, new("geometry_msgs/Vector3", 0, 0, angular))
        point = new("geometry_msgs/Point", place.real, place.imag, 0)
        rotation = new("geometry_msgs/Quaternion", 0, 0, math.sin(yaw / 2), math.cos(yaw / 2))
        pose = new("geometry_msgs/Pose", point, rotation)
        placed = new("geometry_msgs/PoseWithCovariance", pose, np.zeros(36))
        moving = new("geometry_msgs/TwistWithCovariance", twist, np.zeros(36))
        yield time, "/odom", new("nav_msgs/Odometry", header, "base_link", placed, moving)
        yield time, "/cmd_vel", twist
        if tick % 2 == 0:
            jpeg = np.frombuffer(view(seen[:-1], colours), np.uint8)
            image = new("sensor_msgs/CompressedImage", header, "jpeg", jpeg)
            yield time, "/camera/image_raw/compressed", image

        place += linear / TICKS_A_SECOND * np.exp(1j * yaw)
        yaw += angular / TICKS_A_SECOND


def write_bag(path: Path, messages: Iterator[tuple[int, str, Any]]) -> None:
    connections = {}
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        for time, topic, message in messages:
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=TYPES)
            writer.write(connections[topic], time, TYPES.serialize_cdr(message, kind))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=int, default=300, help="The length of each bag.")
    options = parser.parse_args()
    for number, split in enumerate(["train"] * 12 + ["test"]):
        bag = options.out / split / f"drive_{number}"
        bag.parent.mkdir(parents=True, exist_ok=True)
        if not bag.exists():
            write_bag(bag, drive(number, options.seconds))
        print(bag)

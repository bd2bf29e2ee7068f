"""A bag's topics, and which of them are the cameras, the pose and the velocity commands."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from onav.ingest.importing.ros_images import IMAGE_TYPES, encoding_of, is_depth
from onav.ingest.importing.source import Choices, Unusable
from onav.support.files import refuse_lfs_pointer

TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
_ODOMETRY = "nav_msgs/msg/Odometry"
_POSE_TYPES = (
    _ODOMETRY,
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
)
_TWIST_TYPES = ("geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped")
_CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
_BODIES = ("base_link", "base_footprint")
_TF_MESSAGES_LOOKED_AT = 500
_AMPLE_RATE = 9.0
"""At so many frames a second, nearly every colour frame has one close to it."""
_CURE = "`onav inspect` lists its topics"


class Bag:
    """An open bag. Times are nanoseconds on the recorder's clock."""

    def __init__(self, reader: AnyReader) -> None:
        self._reader = reader
        self.start = reader.start_time
        self.end = reader.end_time
        self.types = {each.topic: each.msgtype for each in reader.connections if each.msgcount}

    def topics_of(self, types: Sequence[str]) -> list[str]:
        return sorted(topic for topic, kind in self.types.items() if kind in types)

    def rate(self, topic: str) -> float:
        count = sum(each.msgcount for each in self._reader.connections if each.topic == topic)
        return float(count * 1e9 / (self.end - self.start))

    def raw_messages(
        self, topics: Sequence[str], start: int | None = None, stop: int | None = None
    ) -> Iterator[tuple[str, int, bytes]]:
        connections = [each for each in self._reader.connections if each.topic in topics]
        if connections:  # With none, the reader would give every topic.
            with closing(self._reader.messages(connections, start, stop)) as messages:
                for connection, time, data in messages:
                    yield connection.topic, time, data

    def decode(self, topic: str, data: bytes) -> Any:
        return self._reader.deserialize(data, self.types[topic])

    def first_messages(self, topic: str, count: int = 1) -> list[Any]:
        messages = zip(range(count), self.raw_messages([topic]), strict=False)
        return [self.decode(topic, data) for _, (_, _, data) in messages]

    def transforms(self) -> list[tuple[str, str]]:
        """Return each parent and child that move against each other early in the bag."""
        edges = {
            edge_of(transform)
            for topic in self.topics_of(TF_TYPES)
            if not is_static(topic)
            for message in self.first_messages(topic, _TF_MESSAGES_LOOKED_AT)
            for transform in message.transforms
        }
        return sorted(edges)

    def describe(self, topic: str) -> str:
        text = f"{self.types[topic].replace('/msg/', '/')}, {self.rate(topic):.3g} Hz"
        if self.types[topic] in IMAGE_TYPES:
            text += f", {encoding_of(self.first_messages(topic)[0])}"
        return text


@cache
def _usual_types() -> Any:
    return get_typestore(Stores.LATEST)


@contextmanager
def open_bag(path: Path) -> Iterator[Bag]:
    refuse_lfs_pointer(path)
    with AnyReader([path], default_typestore=_usual_types()) as reader:
        if not reader.message_count:
            raise Unusable("no frames", "it holds no messages")
        yield Bag(reader)


def is_static(topic: str) -> bool:
    return topic.endswith("_static")


def edge_of(transform: Any) -> tuple[str, str]:
    return transform.header.frame_id.lstrip("/"), transform.child_frame_id.lstrip("/")


class Topics(NamedTuple):
    """What is read from a bag."""

    cameras: dict[str, str]
    pose: str | tuple[str, str]
    """This is a topic, or else a fixed frame and the robot's frame in tf."""
    commands: str | None

    def __str__(self) -> str:
        pose = self.pose if isinstance(self.pose, str) else f"tf's {':'.join(self.pose)}"
        roles = {"depth": None} | self.cameras | {"poses": pose, "commands": self.commands}
        return ", ".join(
            f"{role} from {topic}" if topic else f"no {role}"
            for role, topic in reversed(roles.items())
        )


def chosen_topics(bag: Bag, choices: Choices) -> Topics:
    """Return the user's choices. A role that only one topic fits needs none."""
    return Topics(_cameras(bag, choices), _pose(bag, choices.pose), _commands(bag, choices.action))


def _given(bag: Bag, topic: str, types: Sequence[str], option: str) -> str:
    fitting = bag.topics_of(types)
    for spelling in (topic, f"/{topic}", topic.lstrip("/")):
        if spelling in fitting:
            return spelling
    problem = f"it has no topic {topic} for --{option}"
    if topic in bag.types:
        problem = f"{topic} is {bag.types[topic]}, and --{option} takes {' or '.join(types)}"
    raise Unusable("missing topic", f"{problem}. These would fit: {', '.join(fitting) or 'none'}")


def _require_single(fitting: Mapping[str, Sequence[str]]) -> None:
    """Refuse to choose among the topics that fit an option."""
    open_choices = [
        f"one in --{option}: {' or '.join(topics)}"
        for option, topics in fitting.items()
        if len(topics) > 1
    ]
    if open_choices:
        raise Unusable("several topics fit", f"name {', and '.join(open_choices)}")


def _only(fitting: Sequence[str], option: str) -> str | None:
    _require_single({option: fitting})
    return fitting[0] if fitting else None


def _cameras(bag: Bag, choices: Choices) -> dict[str, str]:
    named = {"rgb": choices.rgb, "depth": choices.depth, **(choices.cameras or {})}
    cameras = {
        name: _given(bag, topic, IMAGE_TYPES, "cameras" if "_" in name else name)
        for name, topic in named.items()
        if topic
    }
    images = bag.topics_of(IMAGE_TYPES)
    # A compressed topic lies under its raw one, and shows the same.
    distinct = [each for each in images if not any(t.startswith(f"{each}/") for t in images)]
    free = [topic for topic in distinct if topic not in cameras.values()]
    depths = [topic for topic in free if is_depth(bag.first_messages(topic)[0])]
    fitting = {"rgb": [topic for topic in free if topic not in depths]}
    if choices.wants_depth:
        # Colour frames that have no depth are dropped, so a slow topic must be named.
        rate = min([_AMPLE_RATE, *(0.9 * bag.rate(t) for t in images if t not in depths)])
        fitting["depth"] = [topic for topic in depths if bag.rate(topic) >= rate]
    fitting = {name: topics for name, topics in fitting.items() if name not in cameras}
    _require_single(fitting)
    cameras |= {name: topics[0] for name, topics in fitting.items() if topics}
    if "rgb" not in cameras:
        raise Unusable(
            "no frames",
            "it has no colour camera, as a topic of sensor_msgs/Image or CompressedImage. Its "
            f"topics are {', '.join(sorted(bag.types))}",
        )
    return cameras


def _pose(bag: Bag, choice: str | None) -> str | tuple[str, str]:
    if choice and ":" in choice:
        fixed, _, moving = choice.partition(":")
        return fixed.lstrip("/"), moving.lstrip("/")
    if choice:
        return _given(bag, choice, _POSE_TYPES, "pose")
    odometry = _only(bag.topics_of([_ODOMETRY]), "pose")
    if odometry:
        return odometry
    for parent, child in bag.transforms():
        if parent.rpartition("/")[2] == "odom" and child.rpartition("/")[2] in _BODIES:
            return parent, child
    topic = _only(bag.topics_of(_POSE_TYPES), "pose")
    if topic is None:
        raise Unusable(
            "no poses",
            "it has no topic of odometry or poses. For tf, name a fixed frame and the robot's, as "
            f"in --pose odom:base_link. {_CURE}",
        )
    return topic


def _commands(bag: Bag, choice: str | None) -> str | None:
    if choice:
        return _given(bag, choice, _TWIST_TYPES, "action")
    # Other topics of this type may be measurements, or commands that were overruled.
    twists = bag.topics_of(_TWIST_TYPES)
    if "/cmd_vel" in twists:
        return "/cmd_vel"
    fitting = [topic for topic in twists if re.search(r"cmd_vel(_unstamped|_stamped)?$", topic)]
    return _only(fitting, "action")


def field_of_view(bag: Bag, camera: str) -> float | None:
    """Return the horizontal degrees, if a camera_info lies beside the camera's topic."""
    beside = [
        t for t in bag.topics_of([_CAMERA_INFO]) if camera.startswith(t.rpartition("/")[0] + "/")
    ]
    if not beside:
        return None
    (info,) = bag.first_messages(max(beside, key=len))
    focal_length = (info.k if hasattr(info, "k") else info.K)[0]
    if not (focal_length > 0 and info.width):
        return None
    return round(math.degrees(2 * math.atan(info.width / 2 / focal_length)), 0)

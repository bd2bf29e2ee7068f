"""What a stretch of a bag says, as arrays over time: the frames' stamps, poses and commands."""

from array import array
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from onav.ingest.importing.ros_topics import TF_TYPES, Bag, Topics, edge_of, is_static
from onav.ingest.importing.source import Unusable
from onav.jobs.children import still_working

Edge = tuple[str, str]
"""This is a parent and its child in tf."""


class Series(NamedTuple):
    """The messages of one topic or transform, in the order in which they were received."""

    received: np.ndarray
    """These are the recorder's nanoseconds."""
    stamps: np.ndarray
    """These are the sender's nanoseconds. A message that has no stamp has 0."""
    values: np.ndarray
    """A pose has x, y, z and a quaternion, a command its two speeds, and a frame nothing."""

    def only(self, rows: np.ndarray) -> "Series":
        return Series(self.received[rows], self.stamps[rows], self.values[rows])


class Link(NamedTuple):
    """One transform on the way from the fixed frame to the robot."""

    series: Series
    is_static: bool = False
    is_inverted: bool = False


class Survey(NamedTuple):
    cameras: dict[str, Series]
    chain: list[Link]
    commands: Series | None


class _Collector:
    """Gathers a series in flat arrays, which take a tenth of the memory that lists would."""

    def __init__(self) -> None:
        self._times = array("q")
        self._values = array("d")

    def add(self, received: int, message: Any, values: tuple[float, ...] = ()) -> None:
        stamp = 0
        if hasattr(message, "header"):
            stamp = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
        self._times.extend((received, stamp))
        self._values.extend(values)

    def series(self) -> Series:
        received, stamps = np.array(self._times, np.int64).reshape(-1, 2).T
        width = len(self._values) // max(1, len(stamps))
        return Series(received, stamps, np.array(self._values).reshape(len(stamps), width))


def _pose_values(position: Any, rotation: Any) -> tuple[float, ...]:
    return (position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w)


def survey(bag: Bag, topics: Topics, start: int, stop: int) -> Survey:
    """Read all that was received in that time, but for the frames' pixels."""
    of_tf = [] if isinstance(topics.pose, str) else bag.topics_of(TF_TYPES)
    wanted = [*topics.cameras.values(), *(topic for topic in of_tf if not is_static(topic))]
    wanted += [topic for topic in (topics.pose, topics.commands) if isinstance(topic, str)]
    collected: dict[str | Edge, _Collector] = defaultdict(_Collector)
    _collect(bag, topics, bag.raw_messages(wanted, start, stop), collected)
    cameras = {name: collected[topic].series() for name, topic in topics.cameras.items()}
    commands = collected[topics.commands].series() if topics.commands else None
    if isinstance(topics.pose, str):
        return Survey(cameras, [Link(collected[topics.pose].series())], commands)

    static: dict[str | Edge, _Collector] = defaultdict(_Collector)
    _collect(bag, topics, bag.raw_messages(list(filter(is_static, of_tf))), static)
    links = {edge: Link(each.series(), is_static=True) for edge, each in static.items()}
    links |= {edge: Link(each.series()) for edge, each in collected.items()}
    edges = {edge: link for edge, link in links.items() if isinstance(edge, tuple)}
    return Survey(cameras, _chain(edges, *topics.pose), commands)


def _collect(
    bag: Bag, topics: Topics, messages: Any, collected: dict[str | Edge, _Collector]
) -> None:
    for topic, received, data in messages:
        still_working()
        message = bag.decode(topic, data)
        if bag.types[topic] in TF_TYPES:
            for each in message.transforms:
                values = _pose_values(each.transform.translation, each.transform.rotation)
                collected[edge_of(each)].add(received, each, values)
        elif topic == topics.pose:
            pose = getattr(message.pose, "pose", message.pose)
            collected[topic].add(received, message, _pose_values(pose.position, pose.orientation))
        elif topic == topics.commands:
            twist = getattr(message, "twist", message)
            collected[topic].add(received, message, (twist.linear.x, twist.angular.z))
        else:
            collected[topic].add(received, message)


def _chain(edges: dict[Edge, Link], fixed: str, moving: str) -> list[Link]:
    """Return the links from `fixed` up to the two frames' nearest common parent, and then down."""
    parents = {child: parent for parent, child in edges}

    def lineage(frame: str) -> list[str]:
        frames = [frame]
        while frames[-1] in parents and parents[frames[-1]] not in frames:
            frames.append(parents[frames[-1]])
        return frames

    above_fixed = lineage(fixed)
    above_moving = lineage(moving)
    up = [
        edges[parent, child]._replace(is_inverted=True)
        for child, parent in pairwise(above_fixed)
        if child not in above_moving
    ]
    down = [
        edges[parent, child]
        for parent, child in pairwise(reversed(above_moving))
        if child not in above_fixed
    ]
    if above_fixed[-1] != above_moving[-1] or all(link.is_static for link in up + down):
        moves = ", ".join(":".join(edge) for edge, link in edges.items() if not link.is_static)
        raise Unusable(
            "no poses", f"tf does not move {moving} against {fixed}. It moves {moves or 'nothing'}"
        )
    return up + down

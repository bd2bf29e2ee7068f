"""Bags of ROS 1 and ROS 2. An episode is a stretch of one, so a long bag takes no more memory."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.ros_clock import SECOND, synchronised
from onav.ingest.importing.ros_images import picture_in
from onav.ingest.importing.ros_series import survey
from onav.ingest.importing.ros_topics import Bag, chosen_topics, field_of_view, open_bag
from onav.ingest.importing.source import Listed, Picture, Recording, Source, Unusable
from onav.ingest.importing.walking import bags_under, visible_in
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError, log
from onav.support.limits import FIELD_OF_VIEW

_LONGEST_STRETCH = 300 * SECOND
_MARGIN = 3 * SECOND
"""The poses and commands of a stretch's first and last frames may lie so far outside it."""
_MENDING = "If its recorder was cut off, mend it with `mcap recover` or `rosbag reindex`"
_MOST_UNCHECKED_STRETCHES = 24
"""A bag that spans more may have had its clock set in mid-recording, and be empty in most."""


class _Stretch(NamedTuple):
    bag: str
    start: int
    stop: int


class RosBags(Source):
    """Its place is one bag, or a folder of them."""

    episodes_per_shard = 1
    usual_rate = 4.0

    def listing(self) -> list[Listed]:
        episodes = [episode for bag in bags_under(self.folder) for episode in self._stretches(bag)]
        if not episodes:
            raise OnavError(f"{self.place} holds no bag: no .bag, .mcap or .db3 file.")
        return episodes

    def _stretches(self, path: Path) -> list[Listed]:
        relative = path.relative_to(self.folder).as_posix()
        name = path.resolve().name if relative == "." else relative
        try:
            with unusable_if_failing(), open_bag(path) as bag:
                start = bag.start
                spans = [(start, bag.end)] if self.choices.goal else list(_spans_of(bag))
        except Unusable as fault:
            return [Listed(name, name, 1, problem=f"{fault}. {_MENDING}")]
        return [
            Listed(
                scene=name,
                name=f"{name}@{(first - start) // SECOND}s" if len(spans) > 1 else name,
                cost=1 + (last - first) // SECOND,
                details=_Stretch(relative, first, last),
            )
            for first, last in spans
        ]

    def files(self, episode: Listed) -> list[str | Path]:
        path = self.folder / episode.details.bag
        return list(visible_in(path)) if path.is_dir() else [path]

    def read(self, episode: Listed) -> Iterator[Recording]:
        relative, start, stop = episode.details
        path = self.folder / relative
        with open_bag(path) as bag:
            topics = chosen_topics(bag, self.choices)
            surveyed = survey(bag, topics, max(0, start - _MARGIN), stop + _MARGIN)
        for run in synchronised(surveyed, start, stop, self.choices.clock != "received"):
            cameras = {
                name: partial(
                    _pictures,
                    path,
                    topic,
                    name,
                    surveyed.cameras[name].received,
                    run.messages[name],
                )
                for name, topic in topics.cameras.items()
            }
            yield Recording(
                frame_numbers=np.arange(len(run.poses)),
                cameras=cameras,
                poses=run.poses,
                velocities=run.velocities,
                gaps=run.gaps,
                dropped=run.dropped,
            )

    def first_pictures(self, episode: Listed) -> dict[str, Picture]:
        with open_bag(self.folder / episode.details.bag) as bag:
            topics = chosen_topics(bag, self.choices)
            pictures = {
                name: picture_in(bag.first_messages(topic)[0], name.endswith("depth"))
                for name, topic in topics.cameras.items()
            }
        log.info(f"Reading {topics}.")
        return pictures

    def protocol(self, episode: Listed) -> tuple[Protocol, bool]:
        protocol, is_assumed = super().protocol(episode)
        with open_bag(self.folder / episode.details.bag) as bag:
            degrees = field_of_view(bag, chosen_topics(bag, self.choices).cameras["rgb"])
        if degrees and degrees <= FIELD_OF_VIEW.most:
            camera = msgspec.structs.replace(protocol.camera, hfov_degrees=degrees)
            protocol = msgspec.structs.replace(protocol, camera=camera)
        return protocol, is_assumed

    def overview(self) -> dict[str, Any]:
        episodes = self.listing()
        readable = [episode.details for episode in episodes if episode.details]
        if not readable:
            raise OnavError(f"{episodes[0].name} cannot be read: {episodes[0].problem}.")
        with open_bag(self.folder / readable[0].bag) as bag:
            topics = {topic: bag.describe(topic) for topic in sorted(bag.types)}
            transforms = [":".join(edge) for edge in bag.transforms()]
        bags = len({episode.scene for episode in episodes})
        return {
            "bags": bags,
            "unreadable": len(episodes) - len(readable) or None,
            "seconds": round(sum(each.stop - each.start for each in readable) / SECOND),
            "topics_are_of": readable[0].bag if bags > 1 else None,
            "topics": topics,
            "moving_in_tf": ", ".join(transforms) or None,
        }


def _spans_of(bag: Bag) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of equal stretches that hold all of its messages."""
    count = math.ceil((bag.end - bag.start) / _LONGEST_STRETCH)
    length = -((bag.start - bag.end) // count)
    start = bag.start
    while start < bag.end:
        if count > _MOST_UNCHECKED_STRETCHES:
            _, start, _ = next(bag.raw_messages(list(bag.types), start), ("", bag.end - 1, b""))
        yield start, min(start + length, bag.end)
        start += length


def _pictures(
    path: Path,
    topic: str,
    name: str,
    received: np.ndarray,
    messages: np.ndarray,
    numbers: np.ndarray,
) -> Iterator[Picture]:
    """Read some frames again. `messages` has each frame's place among the times in `received`."""
    wanted = messages[numbers].tolist()
    start = int(received[wanted[0]])
    place = int(np.searchsorted(received, start)) - 1
    with open_bag(path) as bag:
        stream = bag.raw_messages([topic], start, int(received[wanted[-1]]) + 1)
        data = b""
        for later in wanted:
            for _ in range(later - place):
                _, _, data = next(stream)
            place = later
            yield picture_in(bag.decode(topic, data), name.endswith("depth"))

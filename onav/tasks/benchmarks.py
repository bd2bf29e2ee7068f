"""Telling which benchmark a file's episodes belong to, and how a protocol departs from it."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from onav.spec.protocol import Protocol, load_protocol, shipped_protocols
from onav.support.fingerprints import differences
from onav.tasks.raw_file import RawFile

_EITHER_BODY = ("hm3d-2022", "hm3d-2023-discrete", "hm3d-2023")
_OBJECTNAV_PROTOCOLS = {
    r"(^|/)houses/": (),
    r"(^|/)hm3d[_-]v0\.2/": _EITHER_BODY,
    r"(^|/)hm3d([_-]v0\.1)?/": ("hm3d-2022",),
    r"(^|/)\d{5}-(\w{11})/\2\.basis\.glb": _EITHER_BODY,
    r"(^|/)(mp3d|gibson\w*)/": ("mp3d-2021",),
    r"(^|/)hssd[\w-]*/|^\d{9}(_\d{9})?$": ("hssd",),
    r"(^|/)ai2thor-hab/|ProcTHOR": ("procthor",),
}
"""The first pattern that fits an episode's scene or its dataset config gives the protocols."""
_FIELDS_THAT_ONAV_WRITES = {
    *("episode_id", "scene_id", "start_position", "start_rotation"),
    *("info", "goals", "object_category"),
}
_WITH_VARIANTS = ("r2r", "rxr")
"""Papers run these benchmarks under protocols of their own, which are named as r2r-navila is."""
_CAMERAS = ("camera", "cameras", "depth_camera", "task")
"""These parts of a protocol decide only what an agent sees. A task's options size its image."""


class Departure(msgspec.Struct, frozen=True):
    """A benchmark's episodes were played with these `settings` unlike its `protocol`."""

    protocol: str
    settings: list[str]


def is_in_a_benchmarks_scene(file: RawFile) -> bool:
    return bool(_protocols_of_scene(file.loosely(0)))


def objectnav_protocols(file: RawFile) -> list[str]:
    """Name the protocols that the file's benchmark is run under. Other files have none."""
    episode = file.loosely(0)
    names = _protocols_of_scene(episode)
    if not names or _is_generated(episode):
        return []
    if "hm3d-2022" not in names:
        return names
    if "children_object_categories" in episode:
        return ["hm3d-ovon"]
    if not file.goal_table:  # OVON's files have no table, and neither has a bare list.
        return [*names, "hm3d-ovon"]
    return names


def _protocols_of_scene(episode: dict[str, Any]) -> list[str]:
    written = (episode.get("scene_id"), episode.get("scene_dataset_config"))
    paths = [str(path).replace("\\", "/") for path in written if path]
    for pattern, names in _OBJECTNAV_PROTOCOLS.items():
        if any(re.search(pattern, path) for path in paths):
            return list(names)
    return []


def _is_generated(episode: dict[str, Any]) -> bool:
    """Return True for what `onav episodes` writes. Every benchmark's episodes have more fields."""
    fields = episode.keys() - {"reference_replay", "onav_relabelled"}
    info = episode.get("info")
    has_only_a_distance = isinstance(info, dict) and list(info) == ["geodesic_distance"]
    return fields == _FIELDS_THAT_ONAV_WRITES and has_only_a_distance


def departure_from(benchmarks: Sequence[str], protocol: Protocol) -> Departure | None:
    """Compare `protocol` with the nearest of `benchmarks`. Return None if it is one of them."""
    nearest = min(_departures(benchmarks, protocol), key=_distance, default=None)
    if nearest is None or not nearest.settings:
        return None
    return nearest


def name_among(benchmarks: Sequence[str], protocol: Protocol) -> str | None:
    """Return the name of the benchmarks' protocol that has these rules, if any has."""
    names = [each.protocol for each in _departures(benchmarks, protocol) if not each.settings]
    with_same_episodes = [name for name in names if load_protocol(name) == protocol]
    return next(iter(with_same_episodes + names), None)


def _distance(departure: Departure) -> int:
    return len(departure.settings)


def _departures(benchmarks: Sequence[str], protocol: Protocol) -> list[Departure]:
    names = list(benchmarks)
    for benchmark in benchmarks:
        if benchmark in _WITH_VARIANTS:
            names += [name for name in shipped_protocols() if name.startswith(f"{benchmark}-")]
    return [Departure(name, _differing(load_protocol(name), protocol)) for name in names]


def has_same_rules(first: Protocol, second: Protocol) -> bool:
    """Return True if they differ at most in what the agent sees."""
    return all(name.partition(".")[0] in _CAMERAS for name in _differing(first, second))


def _differing(first: Protocol, second: Protocol) -> list[str]:
    found = differences(first.for_any_episodes(), second.for_any_episodes())
    return [name for name, _, _ in found]

"""The imported formats by name. Nothing here needs their libraries, which are an extra."""

from collections.abc import Callable
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onav.ingest.importing import walking
from onav.ingest.importing.source import Choices, Source
from onav.support.errors import OnavError
from onav.support.extras import require_extra
from onav.support.storage import Place, open_storage

Kind = Literal["streamvln", "interndata", "lerobot", "gnm", "rosbag"]

_OF_POSES = ("distance", "discrete_actions")
_OF_ROBOTS = ("rgb", "depth", "cameras", "pose", "action", "rate", "goal", *_OF_POSES)


class Format(NamedTuple):
    description: str
    reader: str
    """This is the name of its `Source`, in the module that has the format's name."""
    is_at: Callable[[Path], Any]
    options: tuple[str, ...] = ()
    """Of the options that only some formats have, these apply to it."""
    libraries: tuple[str, ...] = ()


def _has_annotations(place: Path) -> bool:
    for file in walking.annotation_files(place)[:1]:
        with file.open("rb") as stream:
            beginning = stream.read(1 << 14)
        return b'"video"' in beginning and b'"instructions"' in beginning
    return False


def _has_scenes_with_loose_frames(place: Path) -> bool:
    scenes = islice(walking.scenes_under(place), 1)
    patterns = ("videos/*/*/*.jpg", "videos/*/*.jpg", "meta/pointcloud.ply")
    return any(any(scene.glob(pattern)) for scene in scenes for pattern in patterns)


FORMATS: dict[str, Format] = {
    "streamvln": Format("StreamVLN's trajectories", "StreamVLN", _has_annotations),
    "interndata": Format(
        "InternData-N1",
        "InternData",
        _has_scenes_with_loose_frames,
        ("rgb", *_OF_POSES),
        ("pyarrow",),
    ),
    "lerobot": Format(
        "a LeRobot dataset",
        "LeRobot",
        lambda place: (place / walking.LEROBOT_INFO).is_file(),
        _OF_ROBOTS,
        ("pyarrow", "av"),
    ),
    "gnm": Format(
        "GNM's trajectories",
        "GNM",
        lambda place: any(walking.trajectories_under(place)),
        ("split", "goal", *_OF_POSES),
    ),
    "rosbag": Format(
        "ROS bags",
        "RosBags",
        lambda place: any(walking.bags_under(place)),
        ("clock", *_OF_ROBOTS),
        ("rosbags", "av"),
    ),
}


def kind_at(place: Place) -> str | None:
    """Return the format that a quick look shows there. Only LeRobot's can be at a URL."""
    if isinstance(place, Path):
        return next((kind for kind, each in FORMATS.items() if each.is_at(place)), None)
    try:
        open_storage(place).size(walking.LEROBOT_INFO)
    except FileNotFoundError:
        return None
    return "lerobot"


def open_source(kind: str, place: Place, choices: Choices) -> Source:
    if isinstance(place, Path) and not place.exists():
        raise OnavError(f"There is no {place}. Check the path.")
    if not isinstance(place, Path) and kind != "lerobot":
        raise OnavError(f"{place} is a URL, and only `lerobot` reads those. Download it first.")
    require_extra("import", f"Reading {FORMATS[kind].description}", *FORMATS[kind].libraries)
    module = import_module(f"{__package__}.{kind}")
    source: Source = getattr(module, FORMATS[kind].reader)(place, choices)
    return source

"""Finding each format's files under the folder that the user names."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

ANNOTATIONS = "annotations.json"
GNM_POSES = "traj_data.pkl"
LEROBOT_INFO = "meta/info.json"
EPISODES = "meta/episodes.jsonl"
STATISTICS = "meta/episodes_stats.jsonl"
_BAG_ENDINGS = (".bag", ".mcap", ".db3")
_DEEPEST = 5
"""No format lies deeper in its download. This also ends a walk through links that form a loop."""


def visible_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _under(root: Path, is_wanted: Callable[[Path], bool], depth: int = _DEEPEST) -> Iterator[Path]:
    """Yield the wanted paths in order of their names, and look no further inside those."""
    if is_wanted(root):
        yield root
    elif depth and root.is_dir() and os.access(root, os.R_OK):
        for path in visible_in(root):
            if not (path.is_symlink() and root.resolve().is_relative_to(path.resolve())):
                yield from _under(path, is_wanted, depth - 1)


def annotation_files(place: Path) -> list[Path]:
    """StreamVLN's generator writes a file for each process, and leaves it to users to join them."""
    if place.is_file():
        return [place]
    if (place / ANNOTATIONS).is_file():
        return [place / ANNOTATIONS]
    return sorted(place.glob("annotations_[0-9]*.json"))


def trajectories_under(root: Path) -> Iterator[Path]:
    return _under(root, lambda path: os.path.lexists(path / GNM_POSES))


def scenes_under(root: Path) -> Iterator[Path]:
    return _under(root, lambda path: any(os.path.isfile(path / n) for n in (EPISODES, STATISTICS)))


def bags_under(root: Path) -> Iterator[Path]:
    """A bag of ROS 2 is a folder. If its recorder was killed, only its files are bags."""

    def is_bag(path: Path) -> bool:
        if os.path.isfile(path / "metadata.yaml"):
            return any(set(file.suffixes) & set(_BAG_ENDINGS) for file in path.iterdir())
        return path.suffix in _BAG_ENDINGS and path.is_file()

    return _under(root, is_bag)

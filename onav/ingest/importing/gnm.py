"""The trajectories of GNM, ViNT and NoMaD: a folder of numbered frames, with traj_data.pkl."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from onav.ingest.importing.image_files import colour_files, frames_in_a_row, numbered_images
from onav.ingest.importing.pickles import read_numbers
from onav.ingest.importing.source import Listed, Recording, Source
from onav.ingest.importing.walking import GNM_POSES, trajectories_under
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.json_files import read_text

_SPLIT = "traj_names.txt"
_BYTES_PER_STEP = 24


class GNM(Source):
    """Its place is one trajectory, a dataset of them, or a folder of such datasets."""

    crops_frames = True

    def listing(self) -> list[Listed]:
        episodes = [self._listed(folder) for folder in trajectories_under(self.folder)]
        if not episodes:
            raise OnavError(f"No folder in {self.place} has a {GNM_POSES}.")
        if self.choices.split is None:
            return episodes
        return _in_split(episodes, self.choices.split)

    def _listed(self, folder: Path) -> Listed:
        relative = folder.relative_to(self.folder).as_posix()
        name = folder.resolve().name if relative == "." else relative
        # The parts that were cut from one bag are numbered, and show the same place.
        scene = re.sub(r"(?<=.)_[0-9]+$", "", name)
        size = (folder / GNM_POSES).lstat().st_size
        return Listed(scene, name, 1 + size // _BYTES_PER_STEP, relative)

    def _images(self, episode: Listed) -> dict[int, str]:
        folder = self.folder / episode.details
        return numbered_images(folder) or numbered_images(folder / "rgb")

    def read(self, episode: Listed) -> Iterator[Recording]:
        folder = self.folder / episode.details
        poses = _poses(*read_numbers(folder / GNM_POSES, ("position", "yaw")))
        images = self._images(episode)
        dropped: Counter[str] = Counter()
        if 0 in images and len(images) > len(poses):  # Its own loader never reads the others.
            dropped["without a pose"] = len(images) - len(poses)
            images = dict(islice(images.items(), len(poses)))
        yield Recording(
            frame_numbers=np.arange(len(poses)),
            cameras={"rgb": colour_files(frames_in_a_row(images, len(poses), folder))},
            poses=poses,
            dropped=dropped,
        )

    def files(self, episode: Listed) -> list[str | Path]:
        return [self.folder / episode.details / GNM_POSES, *self._images(episode).values()]


def _poses(position: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    steps = yaw.size
    if position.shape not in ((steps, 2), (steps, 3)) or yaw.shape not in ((steps,), (steps, 1)):
        raise ValueError(
            f"position must be [T, 2] and yaw [T], and they are {position.shape} and {yaw.shape}"
        )
    return np.column_stack([position[:, :2], yaw, np.zeros(steps)])


def _in_split(episodes: list[Listed], split: Path) -> list[Listed]:
    """Return the episodes that a split names. A name that has no folder is an unusable one."""
    if split.is_dir():
        split = split / _SPLIT
    names = {line.strip() for line in read_text(split, limits.NAMES_SIZE).splitlines()} - {""}
    chosen = [each for each in episodes if {each.name, Path(each.name).name} & names]
    if not chosen:
        raise OnavError(f"{split} names none of the trajectories, such as {episodes[0].name}.")
    absent = names - {name for each in chosen for name in (each.name, Path(each.name).name)}
    problem = f"the split names it, and no such folder has a {GNM_POSES}"
    return chosen + [Listed("", name, 1, problem=problem) for name in sorted(absent)]

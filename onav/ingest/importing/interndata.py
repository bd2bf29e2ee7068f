"""InternData-N1: a dataset in the shape of LeRobot's for each scene, with frames as loose files.

Its two parts differ in what `action` means and in the unit of depth. In the VLN-CE part an action
is discrete, and depth is in millimetres. In the VLN-N1 part it is the camera's pose, and depth is
in tenths of a millimetre.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from onav.ingest.importing.image_files import (
    MILLIMETRE,
    colour_files,
    depth_files,
    frames_in_a_row,
    numbered_images,
    open_image,
)
from onav.ingest.importing.source import (
    Listed,
    Recording,
    Source,
    Unusable,
    labels_of_shifted,
    poses_facing,
)
from onav.ingest.importing.streamvln import scene_of_folder
from onav.ingest.importing.tables import numbers_in, read_table, whole_numbers
from onav.ingest.importing.walking import EPISODES, STATISTICS, scenes_under, visible_in
from onav.spec.protocol import Protocol, load_protocol
from onav.support.errors import OnavError
from onav.support.json_files import each_json_line

_SEPARATOR = "<INSTRUCTION_SEP>"
_EPISODES_PER_CHUNK = 1000
_IMAGES = "observation.images"
_VIEW = re.compile(r"([0-9]+)cm_([0-9]+)deg")
"""A view of the VLN-CE part has the camera's height, and the degrees by which it looks down."""
_LEVEL_VIEW = "125cm_0deg"


class _Episode(msgspec.Struct, frozen=True, gc=False):
    """An episode of the VLN-CE part."""

    episode_index: int
    length: int
    tasks: tuple[str, ...] = ()


class _Images(msgspec.Struct, frozen=True, gc=False):
    min: int
    max: int


class _Statistics(msgspec.Struct):
    image_index: _Images


class _Trajectory(msgspec.Struct, frozen=True, gc=False):
    """An episode of the VLN-N1 part. It finds its files by their places among its scene's."""

    episode_index: int
    images: _Images
    tables_in_scene: int
    frames_in_scene: int

    @property
    def length(self) -> int:
        return self.images.max - self.images.min + 1


def _views_in(scene: Path) -> list[str]:
    folders = scene.glob(f"videos/*/{_IMAGES}.rgb.*cm_*deg")
    return sorted({folder.name.rpartition(".")[2] for folder in folders})


def _entries_of(scene: Path) -> Sequence[_Episode | _Trajectory | OnavError]:
    """Return a scene's episodes. Only in the VLN-N1 part are frames in a folder without a view."""
    if _views_in(scene) or not any(scene.glob(f"videos/*/{_IMAGES}.rgb")):
        return list(each_json_line((scene / EPISODES).read_bytes(), _Episode, EPISODES))
    lines = list(each_json_line((scene / STATISTICS).read_bytes(), _Statistics, STATISTICS))
    ends = [line.image_index.max for line in lines if isinstance(line, _Statistics)]
    totals = (len(lines), max(ends, default=0) + 1)
    return [
        _Trajectory(number, line.image_index, *totals) if isinstance(line, _Statistics) else line
        for number, line in enumerate(lines)
    ]


@lru_cache(maxsize=4)
def _sorted_files(folder: Path, changed_at: int) -> list[str]:
    """A folder may hold the frames of a whole scene, so its listing is kept while it is valid."""
    return [f"{folder}/{name}" for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def _files_in(folder: Path) -> list[str]:
    return _sorted_files(folder, folder.stat().st_mtime_ns)


class InternData(Source):
    """Its place is one scene, or any folder of scenes of one part."""

    def listing(self) -> list[Listed]:
        episodes = [
            episode for scene in scenes_under(self.folder) for episode in self._of_scene(scene)
        ]
        if not episodes:
            raise OnavError(
                f"No folder in {self.place} lists episodes in {EPISODES}. If it holds an archive "
                "for each scene, unpack those first."
            )
        parts = {type(episode.details[1]) for episode in episodes if episode.details}
        if len(parts) > 1:
            raise OnavError(
                f"{self.place} holds scenes of both vln_ce and vln_n1, which have other cameras "
                "and actions. Import each into a dataset of its own."
            )
        if not _VIEW.fullmatch(self._view):
            raise OnavError(f"--rgb must be one of the views, such as {_LEVEL_VIEW}.")
        if _Trajectory in parts and self.choices.rgb:
            raise OnavError("--rgb chooses among the views of vln_ce, and vln_n1 has only one.")
        return episodes

    def _of_scene(self, scene: Path) -> list[Listed]:
        relative = scene.relative_to(self.folder).as_posix()
        path = scene.absolute()
        # InternNav's converter writes a dataset for each episode, under the scene's folder.
        name = scene_of_folder(path.parent.name if _is_converted(scene) else path.name)
        prefix = path.name if relative == "." else relative
        try:
            entries = _entries_of(scene)
        except (OnavError, FileNotFoundError) as error:
            return [Listed.of_fault(name, prefix, error)]
        if not entries:
            return [Listed(name, prefix, 1, problem="its meta/ lists no episodes with frames")]
        return [
            Listed.of_fault(name, prefix, each)
            if isinstance(each, OnavError)
            else Listed(name, f"{prefix}/{each.episode_index}", each.length, (relative, each))
            for each in entries
        ]

    def has_discrete_actions(self, episodes: list[Listed]) -> bool:
        return any(isinstance(each.details[1], _Episode) for each in episodes if each.details)

    def _paths(self, episode: Listed) -> tuple[Path, dict[str, list[str]]]:
        """Return the file of an episode's table, and those of its frames by camera."""
        relative, details = episode.details
        scene = self.folder / relative
        if isinstance(details, _Trajectory):
            table, frames = _paths_of_trajectory(scene, details)
        else:
            table, frames = _paths_of_episode(scene, details, self._view)
        if not self.choices.wants_depth:
            frames.pop("depth", None)
        return table, frames

    @property
    def _view(self) -> str:
        return (self.choices.rgb or _LEVEL_VIEW).rpartition(".")[2]

    def files(self, episode: Listed) -> list[str | Path]:
        table, frames = self._paths(episode)
        return [table, *(path for paths in frames.values() for path in paths)]

    def read(self, episode: Listed) -> Iterator[Recording]:
        _, details = episode.details
        file, frames = self._paths(episode)
        table = read_table(file)
        for name, paths in frames.items():
            if len(paths) != table.num_rows:
                problem = f"its table has {table.num_rows} rows, and its {name} {len(paths)} frames"
                raise Unusable("frames and steps differ", problem)
        is_trajectory = isinstance(details, _Trajectory)
        cameras = {"rgb": colour_files(frames["rgb"])}
        if "depth" in frames:
            unit = MILLIMETRE / 10 if is_trajectory else MILLIMETRE
            cameras["depth"] = depth_files(frames["depth"], unit)
        numbers = np.arange(table.num_rows)
        if is_trajectory:
            yield Recording(frame_numbers=numbers, cameras=cameras, poses=_poses_in_action(table))
        else:
            yield Recording(
                frame_numbers=numbers,
                cameras=cameras,
                goals=_instructions_in(details.tasks),
                poses=_poses_of_any_view(table),
                actions=labels_of_shifted(whole_numbers(numbers_in(table, "action"), "action")),
            )

    def protocol(self, episode: Listed) -> tuple[Protocol, bool]:
        replace = msgspec.structs.replace
        protocol = load_protocol("r2r-internvla")
        if isinstance(episode.details[1], _Trajectory):
            camera = replace(protocol.camera, **self._camera_of_trajectory(episode))
            assumed, _ = super().protocol(episode)
            return replace(assumed, camera=camera), True
        view = _VIEW.fullmatch(self._view)
        assert view is not None
        camera = replace(
            protocol.camera, elevation=int(view[1]) / 100, pitch_degrees=float(-int(view[2]))
        )
        return replace(protocol, camera=camera), False

    def _camera_of_trajectory(self, episode: Listed) -> dict[str, Any]:
        """Return the settings of one trajectory's camera. Others have other heights and pitches."""
        file, frames = self._paths(episode)
        table = read_table(file)
        focal_length = numbers_in(table, "observation.camera_intrinsic")[0, 0]
        mount = _matrices(table, "observation.camera_extrinsic")[0]
        width, height = open_image(Path(frames["rgb"][0]).read_bytes()).size
        return {
            "width": width,
            "height": height,
            "hfov_degrees": round(math.degrees(2 * math.atan(width / 2 / focal_length)), 1),
            "elevation": max(0.01, round(float(mount[2, 3]), 2)),
            "pitch_degrees": round(math.degrees(math.asin(np.clip(-mount[2, 2], -1, 1))), 1) + 0.0,
        }

    def overview(self) -> dict[str, Any]:
        views = _views_in(next(scenes_under(self.folder)))
        return super().overview() | {"views for --rgb": ", ".join(views) or None}


def _is_converted(scene: Path) -> bool:
    return any(scene.glob("videos/chunk-000/*.jpg"))


def _paths_of_episode(
    scene: Path, episode: _Episode, view: str
) -> tuple[Path, dict[str, list[str]]]:
    chunk = f"chunk-{episode.episode_index // _EPISODES_PER_CHUNK:03d}"
    stem = f"episode_{episode.episode_index:06d}"
    table = scene / "data" / chunk / f"{stem}.parquet"
    videos = scene / "videos" / chunk
    frames = {}
    for name, ending in (("rgb", "jpg"), ("depth", "png")):
        folder = videos / f"{_IMAGES}.{name}.{view}"
        if folder.is_dir():
            steps = range(min(episode.length, len(_files_in(folder)) + 1))
            frames[name] = [f"{folder}/{stem}_{step}.{ending}" for step in steps]
    if "rgb" in frames:
        return table, frames
    if view == _LEVEL_VIEW and _is_converted(scene):
        return table, {"rgb": frames_in_a_row(numbered_images(videos), episode.length, videos)}
    problem = f"there is no {videos}/{_IMAGES}.rgb.{view}"
    if _views_in(scene):
        problem += f". For --rgb, choose from {', '.join(_views_in(scene))}"
    raise Unusable("no frames", problem)


def _paths_of_trajectory(scene: Path, episode: _Trajectory) -> tuple[Path, dict[str, list[str]]]:
    chunks = visible_in(scene / "data")
    tables = [table for chunk in chunks for table in _files_in(chunk)]
    _require_all(tables, episode.tables_in_scene, "tables")
    frames = {}
    for name in ("rgb", "depth"):
        folders = [scene / "videos" / chunk.name / f"{_IMAGES}.{name}" for chunk in chunks]
        if name == "rgb" or folders[0].is_dir():
            paths = [path for folder in folders for path in _files_in(folder)]
            _require_all(paths, episode.frames_in_scene, f"{name} frames")
            frames[name] = paths[episode.images.min : episode.images.max + 1]
    return Path(tables[episode.episode_index]), frames


def _require_all(paths: list[str], count: int, what: str) -> None:
    if len(paths) < count:
        raise Unusable(
            "missing file",
            f"its scene has {len(paths):,} of its {count:,} {what}. They are found by their order, "
            "so any that is missing would put the others out of step",
        )


def _instructions_in(tasks: tuple[str, ...]) -> tuple[str, ...]:
    text = tasks[0] if tasks else ""
    with suppress(ValueError, TypeError, KeyError):  # InternNav's converter wraps it in JSON.
        text = str(json.loads(text)["instruction"])
    return tuple(part.strip() for part in text.split(_SEPARATOR) if part.strip())


def _matrices(table: pa.Table, name: str) -> np.ndarray:
    values = numbers_in(table, name)
    if values.shape[1] != 16:
        raise ValueError(f"{name} must be a 4 by 4 matrix, and has {values.shape[1]} values")
    return values.reshape(-1, 4, 4)


def _poses_of_any_view(table: pa.Table) -> np.ndarray | None:
    """Return the body's poses from the first one on. Every view's camera stands above those."""
    for name in sorted(table.column_names):
        view = _VIEW.fullmatch(name.removeprefix("pose."))
        if view is None:
            continue
        cos = math.cos(math.radians(int(view[2])))
        sin = math.sin(math.radians(int(view[2])))
        # The columns are the body's axes, as a camera has them with x right, y down and z ahead.
        body_in_camera = np.eye(4)
        body_in_camera[:3, :3] = np.array([[0, -1, 0], [-sin, 0, -cos], [cos, 0, -sin]])
        bodies = _matrices(table, name) @ body_in_camera
        bodies = np.linalg.inv(bodies[0]) @ bodies
        return poses_facing(bodies[:, :3, 3], ahead=bodies[:, :3, 0])
    return None


def _poses_in_action(table: pa.Table) -> np.ndarray:
    """Return the poses of a body that has y ahead, on which the camera has its extrinsic."""
    cameras = _matrices(table, "action")
    mount = _matrices(table, "observation.camera_extrinsic")[0]
    ahead = (cameras[:, :3, :3] @ np.linalg.inv(mount[:3, :3]))[:, :, 1]
    return poses_facing(cameras[:, :3, 3], ahead)

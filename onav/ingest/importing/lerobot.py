"""LeRobot's datasets of versions 2 and 3, read without its package."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from onav.ingest.assumed_protocol import with_instructions
from onav.ingest.importing import lerobot_features as features
from onav.ingest.importing import lerobot_index as index
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.image_files import MILLIMETRE, depth_in
from onav.ingest.importing.runs import longest_silence
from onav.ingest.importing.source import (
    Choices,
    Listed,
    Picture,
    Recording,
    Source,
    Unusable,
    labels_of_shifted,
)
from onav.ingest.importing.tables import numbers_in, read_rows_of, whole_numbers
from onav.ingest.importing.videos import frames_at, metres_in
from onav.ingest.velocities import check_finite, velocity_rows
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError
from onav.support.storage import Place, Storage, open_storage

_MOST_TASKS_SHOWN = 3


class LeRobot(Source):
    """Its place is the folder that holds meta/info.json, or such a folder's URL."""

    def __init__(self, place: Place, choices: Choices) -> None:
        super().__init__(place, choices)
        self._opened_storage: Storage | None = None
        self._info = index.read_info(self._storage)
        self._open_files: dict[str, tuple[str, IO[bytes]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open_files": {}, "_opened_storage": None}

    @property
    def _storage(self) -> Storage:
        self._opened_storage = self._opened_storage or open_storage(self.place)
        return self._opened_storage

    @cached_property
    def _cameras(self) -> dict[str, str]:
        return features.chosen_cameras(self._info.features, self.choices)

    @cached_property
    def _pose(self) -> features.Values | None:
        choice = self.choices.pose
        return features.chosen_pose(self._info.features, choice) if choice else None

    @cached_property
    def _action(self) -> features.Values | None:
        choice = self.choices.action
        return features.chosen_action(self._info.features, choice) if choice else None

    @cached_property
    def _tasks(self) -> dict[int, str]:
        return index.read_tasks(self._storage, self._info)

    def listing(self) -> list[Listed]:
        if not (self._pose or self._action):
            raise OnavError(
                "Name the robot's pose in --pose, or its action in --action, or both. "
                f"`onav inspect` shows more of the features: {', '.join(self._info.features)}."
            )
        keys = self._cameras.values()
        videos = [key for key in keys if self._info.features[key].dtype == "video"]
        scene = str(self.place).rpartition("/")[2].partition("@")[0]
        if isinstance(self.place, Path):
            scene = self.place.resolve().name
        try:
            with unusable_if_failing():
                episodes = index.read_episodes(self._storage, self._info, videos)
                if not self._tasks:
                    raise ValueError("it has no readable task")
                return [_listed(scene, each) for each in episodes]
        except Unusable as fault:
            raise OnavError(f"The index of {self.place} cannot be read: {fault}.") from None

    def has_discrete_actions(self, episodes: list[Listed]) -> bool:
        return self._action is not None and len(self._action.places) == 1

    def shared_details(self) -> Any:
        return self._info, sorted(self._tasks.items())

    def files(self, episode: Listed) -> list[str | Path]:
        if not isinstance(self.place, Path):
            return []
        names = [episode.details.table, *(video.file for video in episode.details.videos.values())]
        return [self._storage.path(name) for name in names]

    def _open(self, role: str, name: str) -> IO[bytes]:
        """Open a file in place of the last one in its role. The next episode may lie in it too."""
        last_name, file = self._open_files.get(role, (None, None))
        if file is None or last_name != name:
            if file:
                self._open_files.pop(role)[1].close()
            file = self._storage.open(name)
            self._open_files[role] = (name, file)
        return file

    def close(self) -> None:
        while self._open_files:
            _, (_, file) = self._open_files.popitem()
            file.close()

    def read(self, episode: Listed) -> Iterator[Recording]:
        details: index.Episode = episode.details
        columns = ["timestamp", "task_index"]
        columns += [values.feature for values in (self._pose, self._action) if values]
        columns += [key for key in self._cameras.values() if key not in details.videos]
        table = read_rows_of(self._open("table", details.table), details.index, columns)
        if table.num_rows != details.length or not details.length:
            problem = f"it should have {details.length:,} rows, and has {table.num_rows:,}"
            raise Unusable("frames and steps differ", problem)
        times = numbers_in(table, "timestamp")[:, 0]
        cameras = {
            name: partial(self._pictures, name, details, table, times) for name in self._cameras
        }
        recording = Recording(
            frame_numbers=np.arange(len(times)), cameras=cameras, **self._motion(table, times)
        )
        # Each stretch with a task of its own is a demonstration of that task.
        tasks = whole_numbers(numbers_in(table, "task_index"), "task_index")
        changes = np.flatnonzero(np.diff(tasks)) + 1
        for start, end in pairwise([0, *changes.tolist(), len(tasks)]):
            if tasks[start] not in self._tasks:
                raise ValueError(f"its task {tasks[start]} is not among the readable ones in meta/")
            text = self._tasks[tasks[start]].strip()
            yield recording.with_goal(text, start, end)

    def _motion(self, table: pa.Table, times: np.ndarray) -> dict[str, Any]:
        """Return a recording's poses, actions, velocities and gaps."""
        motion: dict[str, Any] = {}
        if self._pose:
            motion["poses"] = features.as_poses(
                self._pose.of(numbers_in(table, self._pose.feature))
            )
        commands = None
        if self._action:
            commands = self._action.of(numbers_in(table, self._action.feature))
            if commands.shape[1] == 1:
                return motion | {"actions": _labels(whole_numbers(commands, self._action.feature))}
            check_finite(commands)
        period = 1 / self._info.fps
        seconds = np.diff(times, append=times[-1] + period)
        if not (seconds > 0).all():
            raise ValueError(f"its timestamps do not rise after step {(seconds > 0).argmin()}")
        gaps = np.flatnonzero(seconds > longest_silence(period)) + 1
        return motion | {
            "velocities": velocity_rows(commands, seconds, len(times), longest=np.inf),
            "gaps": tuple(gaps.tolist()),
        }

    def _pictures(
        self,
        name: str,
        episode: index.Episode,
        table: pa.Table,
        times: np.ndarray,
        numbers: np.ndarray,
    ) -> Iterator[Picture]:
        key = self._cameras[name]
        feature = self._info.features[key]
        is_depth = name.endswith("depth")
        if key in episode.videos:
            video = episode.videos[key]
            tolerance = 0.4 / self._info.fps
            for frame in frames_at(
                self._open(name, video.file), video.start + times[numbers], tolerance
            ):
                if is_depth:
                    yield metres_in(frame, feature.info or {})
                else:
                    yield frame.to_ndarray(format="rgb24")
        elif feature.dtype == "image":
            for number in numbers.tolist():
                image = table[key][number].as_py()
                data = image["bytes"] or self._storage.whole(image["path"])
                yield depth_in(data) if is_depth else data
        else:
            shape = [side for side in feature.shape if side > 1]
            unit = 1 if feature.dtype.startswith("float") else MILLIMETRE
            for number in numbers.tolist():
                yield numbers_in(table.slice(number, 1), key).reshape(shape) * unit

    def protocol(self, episode: Listed) -> tuple[Protocol, bool]:
        protocol, is_assumed = super().protocol(episode)
        return with_instructions(protocol), is_assumed

    def overview(self) -> dict[str, Any]:
        tasks = []
        with suppress(Unusable), unusable_if_failing():
            tasks = list(self._tasks.values())
        return {
            "version": self._info.codebase_version,
            "episodes": self._info.total_episodes,
            "frames_a_second": self._info.fps,
            "tasks": len(tasks),
            "first_tasks": " | ".join(tasks[:_MOST_TASKS_SHOWN]) or None,
            "features": {name: str(feature) for name, feature in self._info.features.items()},
        }


def _listed(scene: str, episode: index.Episode | OnavError) -> Listed:
    if isinstance(episode, OnavError):
        return Listed.of_fault(scene, "an entry", episode)
    return Listed(scene, str(episode.index), episode.length or 1, episode)


def _labels(actions: np.ndarray) -> np.ndarray:
    """Return discrete labels. Datasets that were made from StreamVLN's keep its shift."""
    return labels_of_shifted(actions) if actions[0] == -1 else actions

"""What the files under a LeRobot dataset's meta/ say, in versions 2 and 3."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from onav.ingest.importing.tables import read_table
from onav.ingest.importing.walking import EPISODES, LEROBOT_INFO
from onav.support.errors import OnavError
from onav.support.json_files import each_json_line, parse_json
from onav.support.storage import Storage

_TASKS = "meta/tasks.jsonl"


class Feature(msgspec.Struct):
    dtype: str
    shape: list[int] = []
    names: list[Any] | dict[str, Any] | None = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")

    @property
    def is_depth(self) -> bool:
        flags = (self.info or {}) | (self.video_info or {})
        return bool(flags.get("is_depth_map") or flags.get("video.is_depth_map"))

    @property
    def value_names(self) -> list[str]:
        """Return a name for each value, or none. Some datasets put the list under a heading."""
        names = self.names
        if isinstance(names, dict):
            names = next(iter(names.values()), None)
        if isinstance(names, list) and [len(names)] == self.shape:
            return list(map(str, names))
        return []

    def __str__(self) -> str:
        kind = f"depth {self.dtype}" if self.is_depth else self.dtype
        return " ".join([kind, str(self.shape), *self.value_names])


class Info(msgspec.Struct):
    codebase_version: str
    fps: float
    features: dict[str, Feature]
    total_episodes: int
    data_path: str
    video_path: str | None = None
    chunks_size: int = 1000

    @property
    def joins_episodes(self) -> bool:
        """Return True for version 3, in which a file holds many episodes."""
        return self.codebase_version.startswith("v3")


class Video(msgspec.Struct, frozen=True, gc=False):
    file: str
    start: float
    """The episode begins so many seconds into the file."""


class Episode(msgspec.Struct, frozen=True, gc=False):
    index: int
    length: int
    table: str
    videos: dict[str, Video]


class _Line(msgspec.Struct):
    episode_index: int
    length: int


class _Task(msgspec.Struct):
    task_index: int
    task: str


def read_info(storage: Storage) -> Info:
    try:
        info = parse_json(storage.whole(LEROBOT_INFO), Info, storage.path(LEROBOT_INFO))
    except FileNotFoundError:
        raise OnavError(
            f"{storage.place} is no LeRobot dataset: it has no {LEROBOT_INFO}."
        ) from None
    if not info.codebase_version.startswith(("v2.", "v3.")):
        raise OnavError(
            f"{storage.place} is LeRobot {info.codebase_version}, and onav reads versions 2 and 3."
        )
    if not (info.fps > 0 and info.chunks_size > 0):
        raise OnavError(f"{storage.path(LEROBOT_INFO)}: fps and chunks_size must be positive.")
    return info


def _filled(template: str | None, **values: object) -> str:
    """Fill in a template of a path. It comes from a file, so it may name only plain values."""

    def fill(field: re.Match[str]) -> str:
        return format(values[field[1]], field[2] or "")

    return re.sub(r"\{(\w+)(?::(0?[0-9]?d))?\}", fill, template or "")


def read_tasks(storage: Storage, info: Info) -> dict[int, str]:
    """Return the text of each task that is readable."""
    if not info.joins_episodes:
        lines = each_json_line(storage.whole(_TASKS), _Task, _TASKS)
        return {each.task_index: each.task for each in lines if isinstance(each, _Task)}
    with storage.open("meta/tasks.parquet") as stream:
        table = read_table(stream).to_pydict()
    # The text is the index of a pandas table, whose column has a name only in newer datasets.
    texts = table.get("task") or table["__index_level_0__"]
    return dict(zip(table["task_index"], map(str, texts), strict=True))


def read_episodes(storage: Storage, info: Info, videos: list[str]) -> Iterator[Episode | OnavError]:
    """Yield each episode with the places of these features' videos, or else its line's fault."""
    if info.joins_episodes:
        yield from _episodes_in_tables(storage, info, videos)
        return
    for line in each_json_line(storage.whole(EPISODES), _Line, EPISODES):
        if isinstance(line, OnavError):
            yield line
            continue
        index = line.episode_index
        place = {"episode_index": index, "episode_chunk": index // info.chunks_size}
        files = {key: Video(_filled(info.video_path, video_key=key, **place), 0) for key in videos}
        yield Episode(index, line.length, _filled(info.data_path, **place), files)


def _episodes_in_tables(storage: Storage, info: Info, videos: list[str]) -> Iterator[Episode]:
    columns = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    for key in videos:
        columns += [f"videos/{key}/{n}" for n in ("chunk_index", "file_index", "from_timestamp")]

    def place(row: dict[str, Any], of: str) -> dict[str, int]:
        return {name: row[f"{of}/{name}"] for name in ("chunk_index", "file_index")}

    found = 0
    number = 0
    while found < info.total_episodes:
        chunk, file = divmod(number, info.chunks_size)
        with storage.open(f"meta/episodes/chunk-{chunk:03d}/file-{file:03d}.parquet") as stream:
            rows = read_table(stream, columns).to_pylist()
        for row in rows:
            files = {
                key: Video(
                    _filled(info.video_path, video_key=key, **place(row, f"videos/{key}")),
                    row[f"videos/{key}/from_timestamp"],
                )
                for key in videos
            }
            table = _filled(info.data_path, **place(row, "data"))
            yield Episode(row["episode_index"], row["length"], table, files)
        found += len(rows)
        number += 1

"""A dataset that grows a demonstration at a time, and loses none when its writer is cut off."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD, MANIFEST_FILE, Entry, WrittenShard
from onav.formats.shards import Sample, write_shard
from onav.jobs.outputs import WORK_FOLDER
from onav.support.files import atomic_file, draft_beside, write_json
from onav.support.json_files import read_json

_FILES = "files of steps"


class Journal:
    """Keeps each demonstration in a file of its own, until there are enough for a shard."""

    def __init__(self, folder: Path) -> None:
        """Take up whatever an earlier writer left in the dataset's folder."""
        self._folder = folder
        self._work = folder / WORK_FOLDER
        receipts = sorted(self._work.glob("shard-*.json"))
        self.shards = [read_json(path, WrittenShard) for path in receipts]
        self._in_shards = sum(len(shard.entries) for shard in self.shards)
        self._loose: list[Sample] = []
        while self._path(len(self)).exists():
            self._loose.append(_read_sample(self._path(len(self))))

    def __len__(self) -> int:
        return self._in_shards + len(self._loose)

    @property
    def is_closed(self) -> bool:
        return (self._folder / MANIFEST_FILE).exists() and not any(self._work.glob("shard-*.json"))

    def has(self, scene: str, episode_id: str, goal: str) -> bool:
        """Return True if a demonstration with these names has been added."""
        entries = [entry for shard in self.shards for entry in shard.entries]
        known: list[Entry | Sample] = [*entries, *self._loose]
        names = (scene, episode_id, goal)
        return any((each.scene, each.episode_id, each.goal) == names for each in known)

    def _path(self, number: int) -> Path:
        return self._work / f"demonstration-{number:08d}.npz"

    def add(self, sample: Sample) -> None:
        if len(self._loose) >= DEMONSTRATIONS_PER_SHARD:
            self.flush()
        _write_sample(self._path(len(self)), sample)
        self._loose.append(sample)

    def flush(self) -> None:
        """Move the loose demonstrations into a shard."""
        if self._loose:
            number = f"{len(self.shards):06d}"
            shard = write_shard(self._folder, number, self._loose)
            write_json(self._work / f"shard-{number}.json", shard)
            self.shards.append(shard)
            self._in_shards += len(self._loose)
            self._loose = []
        for path in self._work.glob("demonstration-*.npz"):
            path.unlink()

    def close(self) -> None:
        """Delete the journal's files, once the manifest lists all that they did."""
        # They go all at once, since a part of them would pass for the whole.
        closed = draft_beside(self._work)
        self._work.rename(closed)
        for path in closed.glob("shard-*.json"):
            path.unlink()
        if any(closed.iterdir()):  # Any other file is the user's.
            closed.rename(self._work)
        else:
            closed.rmdir()


def _write_sample(path: Path, sample: Sample) -> None:
    arrays: dict[str, Any] = dict(sample.arrays)
    names = msgspec.json.encode((sample.scene, sample.episode_id, sample.goal))
    arrays["names"] = np.frombuffer(names, np.uint8)
    if sample.files:
        arrays[_FILES] = np.frombuffer(msgspec.msgpack.encode(sample.files), np.uint8)
    with atomic_file(path) as stream:
        np.savez(stream, **arrays)


def _read_sample(path: Path) -> Sample:
    with np.load(path) as stored:
        arrays = dict(stored)
    scene, episode_id, goal = msgspec.json.decode(arrays.pop("names").tobytes())
    files = {}
    if _FILES in arrays:
        files = msgspec.msgpack.decode(arrays.pop(_FILES).tobytes())
    return Sample(scene, episode_id, goal, arrays, files=files)

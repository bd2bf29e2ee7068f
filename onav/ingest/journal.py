"""A dataset that grows a demonstration at a time, and loses none when its writer is cut off."""

from pathlib import Path

import msgspec
import numpy as np

from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD, MANIFEST_FILE, WrittenShard
from onav.formats.shards import Sample, write_shard
from onav.jobs.outputs import WORK_FOLDER
from onav.support.files import atomic_file, draft_beside, write_json
from onav.support.json_files import read_json

_FILES = "files of steps"


class Journal:
    """Each demonstration is a file of its own until there are enough for a shard."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._work = folder, folder / WORK_FOLDER
        self.shards = [read_json(p, WrittenShard) for p in sorted(self._work.glob("shard-*.json"))]
        self._in_shards = sum(len(shard.entries) for shard in self.shards)
        self._loose: list[Sample] = []
        while (path := self._path(len(self))).exists():
            with np.load(path) as stored:
                arrays = dict(stored)
            scene, episode_id, goal = msgspec.json.decode(arrays.pop("names").tobytes())
            packed = arrays.pop(_FILES, None)
            files = {} if packed is None else msgspec.msgpack.decode(packed.tobytes())
            self._loose.append(Sample(scene, episode_id, goal, arrays, files=files))

    def __len__(self) -> int:
        return self._in_shards + len(self._loose)

    @property
    def is_closed(self) -> bool:
        return (self._folder / MANIFEST_FILE).exists() and not any(self._work.glob("shard-*.json"))

    @property
    def names(self) -> list[tuple[str, str, str]]:
        """Scene, episode id and goal of each demonstration."""
        packed = [(e.scene, e.episode_id, e.goal) for shard in self.shards for e in shard.entries]
        return packed + [(each.scene, each.episode_id, each.goal) for each in self._loose]

    def _path(self, number: int) -> Path:
        return self._work / f"demonstration-{number:08d}.npz"

    def add(self, sample: Sample) -> None:
        if len(self._loose) >= DEMONSTRATIONS_PER_SHARD:
            self.flush()
        others = {"names": msgspec.json.encode((sample.scene, sample.episode_id, sample.goal))}
        others |= {_FILES: msgspec.msgpack.encode(sample.files)} if sample.files else {}
        as_arrays = {name: np.frombuffer(data, np.uint8) for name, data in others.items()}
        with atomic_file(self._path(len(self))) as stream:
            np.savez(stream, **sample.arrays | as_arrays)  # type: ignore[arg-type]
        self._loose.append(sample)

    def flush(self) -> None:
        if self._loose:
            number = f"{len(self.shards):06d}"
            shard = write_shard(self._folder, number, self._loose)
            write_json(self._work / f"shard-{number}.json", shard)
            self.shards.append(shard)
            self._in_shards, self._loose = len(self), []
        for path in self._work.glob("demonstration-*.npz"):
            path.unlink()

    def close(self) -> None:
        """Once the manifest holds it all."""
        closed = draft_beside(self._work)  # All at once: a part would pass for the whole.
        self._work.rename(closed)
        for path in closed.glob("shard-*.json"):
            path.unlink()
        if any(closed.iterdir()):  # The user's.
            closed.rename(self._work)
        else:
            closed.rmdir()

"""One demonstration as it is stored, and the writer of a shard of them."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onav.formats.manifest import TABLE, Entry, ShardCard, WrittenShard, shard_name
from onav.formats.npy import as_npy
from onav.formats.tar import Tar, pieces_of
from onav.spec.actions import Action, inflections
from onav.spec.episode import Outcome
from onav.spec.streams import HEIGHT, Arrays
from onav.support.digests import remember_written
from onav.support.files import atomic_file


@dataclass(frozen=True)
class Sample:
    """One demonstration, ready to be written to a shard."""

    scene: str
    episode_id: str
    goal: str
    arrays: Arrays
    """The actions, labels, streams and targets. Each is [T, ...], or [1, ...] if per episode."""
    success: bool | None = None
    drift: float | None = None
    files: Mapping[str, Sequence[bytes]] = field(default_factory=dict)
    """The streams that have a file for each step, under names such as rgb.jpg."""
    shares_files: bool = False
    """If so, files that equal those of the sample before it in its shard are not stored again."""
    outcome: Outcome | None = None

    @property
    def steps(self) -> int:
        """Return its length. It has actions, or poses, or both."""
        return len(self.arrays["actions" if "actions" in self.arrays else "gps"])


def step_arrays(
    actions: np.ndarray, labels: np.ndarray, gps: np.ndarray, compass: np.ndarray
) -> Arrays:
    """Return the arrays that every sample has, in their stored types."""
    arrays: Arrays = {
        "actions": actions.astype(np.int8),
        "labels": labels.astype(np.int8),
        "gps": gps.astype(np.float32),
        "compass": compass.astype(np.float32),
    }
    for name in ("gps", "compass"):
        faults = np.argwhere(~np.isfinite(arrays[name]))
        if len(faults):
            raise ValueError(f"its {name} is not finite at step {faults[0][0]}")
    return arrays


class _StoredFiles(NamedTuple):
    """One stream's files of the sample with this key, and the table that lists them."""

    key: str
    contents: Sequence[bytes]
    table: np.ndarray


class ShardWriter:
    """Appends samples to a tar file in WebDataset's layout. `open_shard` makes one."""

    def __init__(self, number: str, tar: Tar) -> None:
        self._number = number
        self._tar = tar
        self._latest: dict[str, _StoredFiles] = {}
        self.written = WrittenShard(cards={}, entries=[])
        """What the index and the manifest need. It is complete once the shard is closed."""

    def add(self, sample: Sample) -> None:
        # WebDataset ends a key at its first dot, so no name of the user's goes into it.
        key = f"{self._number}-{len(self.written.entries):05d}"
        names = {"scene": sample.scene, "episode_id": sample.episode_id, "goal": sample.goal}
        arrays = dict(sample.arrays)
        for member, contents in sample.files.items():
            stored = self._latest.get(member)
            may_share = sample.shares_files and len(contents) > 1
            if may_share and stored and stored.contents == contents:
                names["files_of"] = stored.key
            else:
                stored = self._latest[member] = self._add_files(key, member, contents)
            arrays[member.partition(".")[0] + TABLE] = stored.table
        members = {f"{name}.npy": as_npy(array) for name, array in arrays.items()}
        members["json"] = json.dumps(names).encode()

        offset = self._tar.size
        pieces = [pieces_of(f"{key}.{name}", members[name]) for name in sorted(members)]
        data = b"".join(chain.from_iterable(pieces))
        self._tar.write([data])

        has_actions = "actions" in arrays
        labels = arrays.get("labels", np.zeros(0, np.int8))
        changes = inflections(arrays["actions"], labels).sum() if has_actions else 0
        entry = Entry(
            key=key,
            shard=shard_name(self._number),
            offset=offset,
            size=len(data),
            crc32=zlib.crc32(data),
            steps=sample.steps,
            scene=sample.scene,
            episode_id=sample.episode_id,
            goal=sample.goal,
            label_counts=tuple(np.bincount(labels, minlength=len(Action)).tolist()),
            inflections=int(changes),
            success=sample.success,
            drift=sample.drift,
            has_poses="gps" in arrays,
            has_actions=has_actions,
            changes_floor=HEIGHT in arrays,
            outcome=sample.outcome,
        )
        self.written.entries.append(entry)

    def _add_files(self, key: str, member: str, contents: Sequence[bytes]) -> _StoredFiles:
        """Write a stream's files in a row, so that a window is one range."""
        name, _, extension = member.partition(".")
        rows = []
        for step, data in enumerate(contents):
            pieces = pieces_of(f"{key}.{name}.{step:05d}.{extension}", data)
            rows.append((self._tar.size + len(pieces[0]), len(data), zlib.crc32(data)))
            self._tar.write(pieces)
        return _StoredFiles(key, contents, np.array(rows, np.int64))


@contextmanager
def open_shard(folder: Path, number: str) -> Iterator[ShardWriter]:
    """Write a shard of a dataset. It appears only once it is whole, and only if it has a sample."""
    name = shard_name(number)
    path = folder / name
    with atomic_file(path) as stream:
        tar = Tar(stream)
        shard = ShardWriter(number, tar)
        yield shard
        digest = tar.finish()
        card = ShardCard(tar.size, digest)
    if shard.written.entries:
        shard.written.cards[name] = card
        remember_written(path, card.sha256)
    else:
        path.unlink()


def write_shard(folder: Path, number: str, samples: Iterable[Sample]) -> WrittenShard:
    """Write samples that need no more encoding as one shard."""
    with open_shard(folder, number) as shard:
        for sample in samples:
            shard.add(sample)
    return shard.written
